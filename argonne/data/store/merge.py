"""Joining shards into one store. Their ids stay where they are, and their indexes are concatenated."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from argonne.console import log_if_large
from argonne.data.store.base import FILES, StoreWriter
from argonne.data.store.cache import digest_of
from argonne.data.store.checksums import CheckedArray, TokenFile, in_pieces
from argonne.data.store.duplicates import find_repeats
from argonne.data.store.passage_index import merged_passages, write_index
from argonne.data.store.tokens import DOCUMENT, DOCUMENTS, Counts, TokenManifest, TokenStore
from argonne.data.store.write import arrays_of, finish_store
from argonne.data.tokenizer import Tokenizer
from argonne.files import write_json

HASHED_TOKENS = 10_000_000_000  # a larger store is known by its shards' hashes, so a new file needn't wait for all ids


def merge(
    shards: Sequence[TokenStore],
    names: Sequence[Sequence],
    tokenizer: Tokenizer,
    cache: Path,
    folder: Path,
    link: bool = False,
) -> TokenManifest:
    """Write the store of these shards. `names` has those of each one's files.

    With `link`, the folder gets hard links to the ids, so that it can be moved or copied by itself. It has no
    validation candidates, which only the runs of earlier releases use, and their stores are not merged.
    """
    token_files = [_seen_from(folder, shard.folder, file) for shard in shards for file in shard.manifest.token_files()]
    if link:
        token_files = [_linked(folder, index, file) for index, file in enumerate(token_files)]
    counts = Counts()
    manifest = replace(shards[0].manifest, counts=counts, shards=token_files)
    log_if_large("merging the shards", sum(file.size for file in token_files))
    writer = StoreWriter(folder, arrays_of(manifest))
    files: dict[str, list] = {"names": [], "starts": []}
    skipped = Counter[str]()
    document_start = 0
    for shard, own_names in zip(shards, names, strict=True):
        own = shard.manifest.counts
        for documents in in_pieces(shard.documents(cache)):
            documents["end"] += counts.tokens
            writer.append(DOCUMENTS, documents)
            counts.add(np.diff(documents["end"], prepend=document_start))
            document_start = documents["end"][-1]
        for name, start in zip(own_names, shard.files["starts"], strict=False):
            files["names"].append(name and str(name))
            files["starts"].append(counts.tokens + start)
        counts.tokens += own.tokens
        counts.text_bytes += own.text_bytes
        skipped.update(own.skipped)
    counts.skipped = dict(skipped)
    write_json(folder / FILES, files)
    write_index(folder, merged_passages(shards, tokenizer, cache))

    if counts.tokens <= HASHED_TOKENS:
        manifest = finish_store(folder, manifest)
    else:
        manifest.sha256 = digest_of([shard.manifest.sha256 for shard in shards])
    key = [(manifest.sha256, counts.documents, True)]
    (repeats,) = find_repeats([CheckedArray(folder / DOCUMENTS, DOCUMENT)], key, cache)
    return replace(manifest, duplicates=repeats.count())


def _seen_from(folder: Path, shard: Path, file: TokenFile) -> TokenFile:
    """Paths inside a shard stay relative, so that the stores can move together."""
    way = Path(os.path.relpath(shard.resolve(), folder.resolve()))
    return replace(file, path=str(way / file.path), checksums=str(way / file.checksums))


def _linked(folder: Path, index: int, file: TokenFile) -> TokenFile:
    """Another tool's file is left where it is, as is a shard on a file system without hard links."""
    (folder / "shards").mkdir(exist_ok=True)
    for field, suffix in {"path": "bin", "checksums": "bin.crc"}.items():
        source = getattr(file, field)
        target = f"shards/{index:05}.{suffix}"
        if not os.path.isabs(source):
            with suppress(OSError):
                os.link(folder / source, folder / target)
                file = replace(file, **{field: target})  # type: ignore[arg-type]
    return file
