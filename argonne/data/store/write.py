"""Tokenizing a part of the input into a shard, on every core, in constant memory, and resuming if interrupted."""

import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import xxhash

from argonne.console import format_count, log, throttled
from argonne.data.loader import first_tokens, map_ahead
from argonne.data.readers.base import SkipCounter
from argonne.data.readers.documents import Chunk, FileOffset
from argonne.data.readers.token_files import layout_of
from argonne.data.store.base import FILES, PROGRESS, Arrays, StoreWriter, read_versioned
from argonne.data.store.cache import digest_of, require_unchanged
from argonne.data.store.checksums import CheckedArray, TokenFile, in_pieces, sha256_of, write_checksums
from argonne.data.store.parts import Part
from argonne.data.store.passage_index import write_index
from argonne.data.store.passages import Piece, stored_pieces, tables_of
from argonne.data.store.tokenize import Encoded, encode, id_type, in_batches
from argonne.data.store.tokens import DOCUMENT, DOCUMENTS, IDS, VAL_SPANS, Counts, TokenManifest
from argonne.data.tokenizer import Tokenizer
from argonne.errors import UserError
from argonne.files import remove, write_json

SAVE_EVERY_S = 10.0

_ENCODERS = 2  # so that the tokenizer works on one batch while the previous one is converted to an array
_log_progress = throttled()


@dataclass
class _Progress:
    """The content of progress.json."""

    following: tuple[int | bool, ...] | None = FileOffset()  # the first chunk that is not yet stored, if any
    document_start: int = 0  # the token at which the unfinished document starts
    counts: Counts = field(default_factory=Counts)
    document_hash: int = 0  # of the unfinished document so far
    file_starts: tuple[int, ...] = ()  # the first token of each file so far


@dataclass(frozen=True)
class _Batch:
    chunks: list[Chunk]
    following: Chunk | None
    skipped: dict[str, int]  # all that was skipped before `following`


def write_shard(part: Part, tokenizer: Tokenizer, notes: set[str], folder: Path) -> TokenManifest:
    """Tokenize a part into `folder`. `notes` has what was logged about earlier parts."""
    manifest = TokenManifest(id_type(tokenizer), "", tokenizer.fingerprint, part.reading.selection, Counts())
    for file in part.in_place:
        layout = layout_of(file, part.reading, tokenizer)
        manifest.shards.append(TokenFile(os.path.abspath(file), layout.dtype, layout.tokens, layout.offset))
    progress = _load_progress(folder, manifest) or _first_progress(part)
    manifest.counts = progress.counts
    writer = StoreWriter(folder, arrays_of(manifest))
    skips = SkipCounter(part.reading.skip_bad_rows, by_reason=Counter(progress.counts.skipped), notes=notes)

    def save() -> None:
        require_unchanged(part.stamps)
        writer.save_progress(progress)

    def write() -> Iterator[Piece]:
        """Yield all of the shard's ids as they are stored, beginning with an earlier attempt's."""
        nonlocal progress
        if tokens := progress.counts.tokens:
            earlier = first_tokens(in_pieces(manifest.ids(folder)), tokens)
            yield from stored_pieces(earlier, CheckedArray(folder / DOCUMENTS, DOCUMENT))
        saved = time.monotonic()
        for batch, encoded in _encode_ahead(part, tokenizer, progress, skips):
            progress = _advance(writer, progress, batch, encoded)
            for shard in manifest.shards:
                _log_progress(f"indexing {shard.path}: {progress.counts.tokens / shard.tokens:.0%}")
            if time.monotonic() - saved >= SAVE_EVERY_S:
                save()
                saved = time.monotonic()
            yield encoded.ids, encoded.ends

    try:
        write_index(folder, tables_of(write(), tokenizer))
    except KeyboardInterrupt:
        save()
        raise
    for shard in manifest.shards:
        write_checksums(Path(shard.path), shard.offset, folder / shard.checksums)
    require_unchanged(part.stamps)
    progress.counts.skipped = dict(skips.by_reason)
    write_json(folder / FILES, {"names": list(map(str, part.files)), "starts": progress.file_starts})
    return finish_store(folder, replace(manifest, counts=progress.counts))


def arrays_of(manifest: TokenManifest) -> Arrays:
    """All the files that a store is written with."""
    arrays = manifest.arrays() | {DOCUMENTS: (DOCUMENT, manifest.counts.documents)}
    if not manifest.shards:
        arrays[IDS] = (np.dtype(manifest.id_type), manifest.counts.tokens)
    return arrays


def finish_store(folder: Path, manifest: TokenManifest) -> TokenManifest:
    """The manifest with the hash of the ids."""
    return replace(manifest, sha256=sha256_of(in_pieces(manifest.ids(folder))))


def _first_progress(part: Part) -> _Progress:
    """A document that began in an earlier shard is hashed with the part's key, which stands for its beginning."""
    return _Progress(part.start, document_hash=part.start.inside * int(digest_of(part.key)[:16], 16))


def _load_progress(folder: Path, manifest: TokenManifest) -> _Progress | None:
    """An interrupted attempt's progress, if its files hold all that it claims."""
    with suppress(UserError, FileNotFoundError):
        progress = read_versioned(folder / PROGRESS, _Progress)
        arrays = arrays_of(replace(manifest, counts=progress.counts))
        if all((folder / name).stat().st_size >= length * dtype.itemsize for name, (dtype, length) in arrays.items()):
            log(f"resuming after the {format_count(progress.counts.tokens)} tokens of an earlier attempt")
            return progress
    remove(folder / PROGRESS)
    return None


def _encode_ahead(
    part: Part, tokenizer: Tokenizer, progress: _Progress, skips: SkipCounter
) -> Iterator[tuple[_Batch, Encoded]]:
    """Yield batches in order, reading and encoding the next ones while the caller writes."""
    if progress.following:
        chunks = part.read(tokenizer, FileOffset._make(progress.following), skips)
        batches = (_Batch(batch, following, dict(skips.by_reason)) for batch, following in in_batches(chunks))
        yield from map_ahead(lambda batch: (batch, encode(batch.chunks, tokenizer)), batches, _ENCODERS)


def _advance(writer: StoreWriter, before: _Progress, batch: _Batch, encoded: Encoded) -> _Progress:
    """Write a batch, and return the progress after it. That is a copy, so Ctrl-C can't save half of it."""
    counts = deepcopy(before.counts)
    digest = before.document_hash
    file_starts = before.file_starts
    ids = encoded.ids.data
    spans = []
    documents = []
    for chunk, (start, end) in zip(batch.chunks, pairwise(encoded.bounds), strict=True):
        while len(file_starts) <= chunk.start.file:  # an empty file starts where the next one does
            file_starts += (counts.tokens + start,)
        if counts.reserve.select(chunk.size):
            spans.append((counts.tokens + start, counts.tokens + end))
        digest = xxhash.xxh3_64_intdigest(ids[start:end], digest)  # equal documents have equal chunks
        if chunk.last:
            documents.append((digest, counts.tokens + end))
            digest = 0
    if IDS in writer.arrays:
        writer.append(IDS, ids)
    writer.append(VAL_SPANS, spans)
    writer.append(DOCUMENTS, documents)
    starts = [before.document_start, *(end for _, end in documents)]
    counts.add(np.diff(starts), spans)
    counts.tokens += len(ids)
    counts.text_bytes += encoded.text_bytes
    counts.skipped = batch.skipped
    return _Progress(batch.following.start if batch.following else None, starts[-1], counts, digest, file_starts)
