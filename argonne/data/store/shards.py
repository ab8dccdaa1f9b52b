"""From a source's files to its store: writing the shards that are missing, and merging them."""

import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from argonne.console import format_bytes, format_duration, is_interactive, log, plural, throttled
from argonne.data.readers.base import format_of
from argonne.data.readers.documents import no_documents
from argonne.data.store.cache import hash_files, load_or_build, require_unchanged, stamps_of
from argonne.data.store.checksums import DAMAGED, mark_damaged
from argonne.data.store.executors import Executor
from argonne.data.store.inputs import Input
from argonne.data.store.merge import merge
from argonne.data.store.migrations import released_store
from argonne.data.store.parts import Part, divide
from argonne.data.store.tokenize import estimate_size, id_type
from argonne.data.store.tokens import IDS, TokenStore, keep_tokenizer
from argonne.data.store.write import write_shard
from argonne.data.tokenizer import Tokenizer
from argonne.errors import UserError
from argonne.files import require_space
from argonne.ownership import is_store_folder

_JOBS = ".jobs"  # beside a store that is being written: the logs of its jobs, and the lock on all of the work


def tokenize_text(source: Input, tokenizer: Tokenizer, cache: Path, executor: Executor | None = None) -> TokenStore:
    """Return the cached store for these files, options and tokenizer, first tokenizing what no shard has yet."""
    stamps = stamps_of(source.files)
    whole = Part(stamps, hash_files(source.files, cache), source.reading, tokenizer.fingerprint)
    folder = TokenStore.place(cache, whole.key)

    def build() -> None:
        released = source.reading.version >= 3 and released_store(whole, tokenizer, cache)
        if released:
            shards = [released]
            names: list[Sequence] = [whole.files if len(whole.files) == 1 else [None]]
        else:
            parts = divide(whole, tokenizer, cache)
            shards = _write_shards(source, parts, tokenizer, folder, executor or Executor())
            names = [part.files for part in parts]
        require_unchanged(stamps)
        join = partial(merge, shards, names, tokenizer, cache, link=not is_store_folder(cache))
        TokenStore.cached(cache, whole.key, join)  # a single shard is the store already

    store = load_or_build(folder.with_suffix(_JOBS), lambda _: TokenStore.verified(folder), build)
    if not store.manifest.counts.documents:
        raise no_documents(source.name, source.reading)
    keep_tokenizer(tokenizer, folder)
    return store


def _write_shards(
    source: Input, parts: list[Part], tokenizer: Tokenizer, folder: Path, executor: Executor
) -> list[TokenStore]:
    """Each part's shard, for the store that goes in `folder`."""
    cache = folder.parents[1]
    places = [TokenStore.place(cache, part.key) for part in parts]
    if folder.exists():  # it is damaged, and so may any shard be
        for place in places:
            mark_damaged(place)
    missing = {place: part for place, part in zip(places, parts, strict=True) if not _is_written(place)}
    texts = {place: part for place, part in missing.items() if not part.in_place}
    if len(texts) < len(missing):
        log(f"indexing the token files of {source.name} into {folder}. Their ids are read in place.")
    if missing:
        largest_first = sorted(missing.values(), key=lambda part: -part.size)
        job = partial(_write_share, largest_first, tokenizer, cache)
        with _reported(source, tokenizer, folder, texts, parts) if texts else nullcontext():
            executor.run(job, len(missing), folder.with_suffix(_JOBS))
    return list(map(TokenStore, places))


def _write_share(parts: list[Part], tokenizer: Tokenizer, cache: Path, rank: int, jobs: int) -> None:
    """Write one job's share of the shards."""
    notes: set[str] = set()
    for part in parts[rank::jobs]:
        TokenStore.cached(cache, part.key, partial(write_shard, part, tokenizer, notes))


def _is_written(shard: Path) -> bool:
    """Its ids are read only if they are under suspicion, or a new file would cost a pass over all the others."""
    with suppress(UserError):
        open_shard = TokenStore.verified if (shard / DAMAGED).exists() else TokenStore
        open_shard(shard).require_shards()
        return True
    return False


@contextmanager
def _reported(
    source: Input, tokenizer: Tokenizer, folder: Path, missing: dict[Path, Part], parts: Sequence[Part]
) -> Iterator[None]:
    """Refuse shards that won't fit. Else log their estimated size, their progress and their speed."""
    width = np.dtype(id_type(tokenizer)).itemsize
    _, tokens = estimate_size(source.files, source.reading, tokenizer)
    size = width * tokens * sum(part.size for part in missing.values()) / max(1, sum(part.size for part in parts))
    fix = "Free some space, choose another --cache-dir or --store, or use --streaming."
    require_space(folder, size - _written_bytes(missing), "the token store", fix)
    name = source.name
    files = dict.fromkeys(file for part in missing.values() for file in part.files)
    if len(files) > 1:
        formats = Counter(format_of(file, source.reading.format) for file in files)
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in formats.items())
        name += f" (files: {kinds})"
    if len(parts) > 1:
        name += f", {len(missing):,} of {plural(len(parts), 'shard')},"
    log(f"tokenizing {name} into {folder}, which will take about {format_bytes(size)}")

    began = time.monotonic()
    finished = threading.Event()
    watcher = threading.Thread(target=_show_progress, args=(missing, width, size, finished))
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        watcher.join()
    text_bytes = sum(TokenStore(place).manifest.counts.text_bytes for place in missing)
    log(f"tokenized {format_bytes(text_bytes)} in {format_duration(time.monotonic() - began)}")


def _written_bytes(shards: dict[Path, Part]) -> int:
    total = 0
    for shard in shards:
        for folder in (shard.with_suffix(".partial"), shard):
            with suppress(OSError):
                total += (folder / IDS).stat().st_size
                break
    return total


def _show_progress(shards: dict[Path, Part], width: int, size: float, finished: threading.Event) -> None:
    """Show the tokens on disk, whichever job wrote them: as a bar in a terminal, and as an occasional line in a log."""
    style: dict[str, Any] = {"unit": " tokens", "unit_scale": True, "initial": _written_bytes(shards) // width}
    began = time.monotonic()
    log_progress = throttled()
    with tqdm(desc="tokenizing", leave=False, delay=1, disable=not is_interactive(), **style) as bar:
        while not finished.wait(0.5 + len(shards) / 200):
            tokens = _written_bytes(shards) // width
            bar.total = max(size / width, 1.01 * tokens)
            bar.update(tokens - bar.n)
            if bar.disable:
                log_progress(tqdm.format_meter(tokens, bar.total, time.monotonic() - began, 0, "tokenizing", **style))
