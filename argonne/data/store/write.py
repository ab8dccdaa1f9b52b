"""Tokenizing text into a token store, on every core, in constant memory, and resuming if it was interrupted."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from tqdm import tqdm

from argonne.console import format_bytes, format_count, is_interactive, log, throttled
from argonne.data.loader import map_ahead
from argonne.data.readers.base import SkipCounter, format_of
from argonne.data.readers.documents import Chunk, FileOffset, no_documents, read_chunks
from argonne.data.store.base import PROGRESS, Arrays, StoreWriter, read_versioned, write_versioned
from argonne.data.store.cache import fingerprint_files
from argonne.data.store.checksums import sha256_of
from argonne.data.store.inputs import Input
from argonne.data.store.tokenize import Encoded, encode, estimate_size, id_type, in_batches
from argonne.data.store.tokens import DOCUMENT, DOCUMENTS, IDS, TOKENIZER, VAL_SPANS, Counts, TokenManifest, TokenStore
from argonne.data.tokenizer import Tokenizer
from argonne.data.tokenizer.files import save_tokenizer
from argonne.errors import UserError
from argonne.files import remove, require_space

SAVE_EVERY_S = 10.0

_ENCODERS = 2  # so that the tokenizer works on one batch while the previous one is converted to an array


@dataclass
class _Progress:
    """The content of progress.json."""

    following: tuple[int | bool, ...] | None = FileOffset()  # the first chunk that is not yet stored, if any
    document_start: int = 0  # the token at which the unfinished document starts
    counts: Counts = field(default_factory=Counts)
    document_hash: int = 0  # of the unfinished document so far


@dataclass(frozen=True)
class _Batch:
    chunks: list[Chunk]
    following: Chunk | None
    skipped: dict[str, int]  # all that was skipped before `following`


def tokenize_text(source: Input, tokenizer: Tokenizer, cache: Path) -> TokenStore:
    """Return the cached store for these files, options and tokenizer, tokenizing them first if there is none."""
    key = [fingerprint_files(source.files, cache), source.reading.key, tokenizer.fingerprint]
    return TokenStore.cached(cache, key, partial(_write_store, source, tokenizer))


def _write_store(source: Input, tokenizer: Tokenizer, folder: Path) -> TokenManifest:
    manifest = TokenManifest(id_type(tokenizer), "", tokenizer.fingerprint, source.reading.selection, Counts())
    progress = _load_progress(folder, manifest)
    initial = progress.counts
    chars = _announce(source, tokenizer, folder.with_suffix(""), initial.tokens)
    writer = StoreWriter(folder, arrays_of(manifest, initial))
    began = saved = time.monotonic()
    with _progress_bar(chars, initial.reserve.seen) as show:
        try:
            for batch, encoded in _encode_ahead(source, tokenizer, progress):
                progress = _advance(writer, progress, batch, encoded)
                show(progress.counts.reserve.seen)
                if time.monotonic() - saved >= SAVE_EVERY_S:
                    writer.save_progress(progress)
                    saved = time.monotonic()
        except KeyboardInterrupt:
            writer.save_progress(progress)
            raise
    counts = progress.counts
    if not counts.documents:
        raise no_documents(source.name, source.reading)
    speed = (counts.text_bytes - initial.text_bytes) / (time.monotonic() - began)
    log(f"tokenized {format_bytes(counts.text_bytes)} at {speed / 1e6:.1f} MB/s")
    return finish_store(folder, manifest, counts, tokenizer)


def arrays_of(manifest: TokenManifest, counts: Counts) -> Arrays:
    """All the files that a store is written with."""
    return replace(manifest, counts=counts).arrays() | {DOCUMENTS: (DOCUMENT, counts.documents)}


def finish_store(folder: Path, manifest: TokenManifest, counts: Counts, tokenizer: Tokenizer) -> TokenManifest:
    """Save the tokenizer beside the arrays, and return their manifest."""
    save_tokenizer(tokenizer, folder)
    write_versioned(folder / TOKENIZER, tokenizer)
    return replace(manifest, sha256=sha256_of(folder / IDS), counts=counts)


def _load_progress(folder: Path, manifest: TokenManifest) -> _Progress:
    """An interrupted attempt's progress, if its files hold all that it claims. Otherwise start over."""
    with suppress(UserError, FileNotFoundError):
        progress = read_versioned(folder / PROGRESS, _Progress)
        arrays = arrays_of(manifest, progress.counts)
        if all((folder / name).stat().st_size >= length * dtype.itemsize for name, (dtype, length) in arrays.items()):
            log(f"resuming after the {format_count(progress.counts.tokens)} tokens of an earlier attempt")
            return progress
    remove(folder / PROGRESS)
    return _Progress()


def _announce(source: Input, tokenizer: Tokenizer, folder: Path, tokens_done: int) -> int:
    """Log the store's estimated size, and refuse one that won't fit. Returns the estimated characters."""
    chars, tokens = estimate_size(source.files, source.reading, tokenizer)
    width = np.dtype(id_type(tokenizer)).itemsize
    fix = "Free some space, choose another --cache-dir, or use --streaming."
    require_space(folder, width * (tokens - tokens_done), "the token store", fix)
    name = source.name
    if len(source.files) > 1:
        formats = Counter(format_of(file, source.reading.format) for file in source.files)
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in formats.items())
        name += f" (files: {kinds})"
    log(f"tokenizing {name} into {folder}, which will take about {format_bytes(width * tokens)}")
    return chars


def _encode_ahead(source: Input, tokenizer: Tokenizer, progress: _Progress) -> Iterator[tuple[_Batch, Encoded]]:
    """Yield batches in order, reading and encoding the next ones while the caller writes."""
    if progress.following:
        skips = SkipCounter(source.reading.skip_bad_rows, by_reason=Counter(progress.counts.skipped))
        chunks = read_chunks(source.files, source.reading, tokenizer, FileOffset._make(progress.following), skips)
        batches = (_Batch(batch, following, dict(skips.by_reason)) for batch, following in in_batches(chunks))
        yield from map_ahead(lambda batch: (batch, encode(batch.chunks, tokenizer)), batches, _ENCODERS)


def _advance(writer: StoreWriter, before: _Progress, batch: _Batch, encoded: Encoded) -> _Progress:
    """Write a batch, and return the progress after it. That is a copy, so Ctrl-C can't save half of it."""
    counts = deepcopy(before.counts)
    digest = before.document_hash
    ids = encoded.ids.data
    spans = []
    documents = []
    for chunk, (start, end) in zip(batch.chunks, pairwise(encoded.bounds), strict=True):
        if counts.reserve.select(chunk.size):
            spans.append((counts.tokens + start, counts.tokens + end))
        digest = xxhash.xxh3_64_intdigest(ids[start:end], digest)  # equal documents have equal chunks
        if chunk.last:
            documents.append((digest, counts.tokens + end))
            digest = 0
    writer.append(IDS, ids)
    writer.append(VAL_SPANS, spans)
    writer.append(DOCUMENTS, documents)
    starts = [before.document_start, *(end for _, end in documents)]
    counts.add(np.diff(starts), spans)
    counts.tokens += len(ids)
    counts.text_bytes += encoded.text_bytes
    counts.skipped = batch.skipped
    return _Progress(batch.following.start if batch.following else None, starts[-1], counts, digest)


@contextmanager
def _progress_bar(estimated: int, initial: int) -> Iterator[Callable[[int], None]]:
    """Show the characters done and the time left: as a bar in a terminal, and as an occasional line in a log."""
    style: dict[str, Any] = {"unit": "char", "unit_scale": True, "initial": initial}
    began = time.monotonic()
    log_progress = throttled()

    def show(chars: int) -> None:
        bar.total = max(estimated, 1.01 * chars)
        bar.update(chars - bar.n)
        if bar.disable:
            log_progress(tqdm.format_meter(chars, bar.total, time.monotonic() - began, 0, "tokenizing", **style))

    with tqdm(desc="tokenizing", total=estimated, leave=False, delay=1, disable=not is_interactive(), **style) as bar:
        yield show
