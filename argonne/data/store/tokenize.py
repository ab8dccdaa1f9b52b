"""Tokenizing text into a token store, on every core, in constant memory, and resuming if it was interrupted."""

import os
import time
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xxhash
from tqdm import tqdm

from argonne.console import format_bytes, format_count, is_interactive, log, throttled
from argonne.data.options import ReadOptions
from argonne.data.readers.base import File, SkipCounter, format_of, stored_size
from argonne.data.readers.documents import OVERLAP_CHARS, Chunk, FileOffset, no_documents, read_chunks
from argonne.data.readers.json import has_lines
from argonne.data.readers.text import open_text
from argonne.data.store.base import PROGRESS, Arrays, StoreWriter, read_versioned, write_versioned
from argonne.data.store.cache import fingerprint_files
from argonne.data.store.tokens import DOCUMENT, DOCUMENTS, IDS, TOKENIZER, VAL_SPANS, Counts, TokenManifest, TokenStore
from argonne.data.tokenizer import Tokenizer
from argonne.data.tokenizer.files import save_tokenizer
from argonne.errors import UserError
from argonne.files import remove, require_space

T = TypeVar("T")

SAVE_EVERY_S = 10.0
BATCH_CHARS = min(16, max(1, (os.cpu_count() or 1) // 4)) << 20
MAX_SAMPLED_FILES = 20_000

_CHUNK_OVERHEAD = 32  # in characters, so that a batch of tiny documents is bounded too
_ENCODERS = 2  # so that the tokenizer works on one batch while the previous one is converted to an array
_MEASURED_FILES = 8
_HEAD_CHARS = 1 << 20
_TRIAL_CHARS = 1 << 16


@dataclass(frozen=True)
class Encoded:
    ids: np.ndarray  # the chunks concatenated, with their documents' begin and end tokens
    ends: np.ndarray  # of each chunk in `ids`
    text_bytes: int


def id_type(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"


def _cost(chunk: Chunk) -> int:
    return len(chunk.content) + _CHUNK_OVERHEAD


def in_batches(
    items: Iterable[T], chars: int | None = None, size_of: Callable[[Any], int] = _cost
) -> Iterator[tuple[list[T], T | None]]:
    """Yield batches of about `chars` characters, each with the item after it, or None at the end."""
    batch: list[T] = []
    size, chars = 0, chars or BATCH_CHARS
    for item in items:
        if size >= chars:
            yield batch, item
            batch, size = [], 0
        batch.append(item)
        size += size_of(item)
    if batch:
        yield batch, None


def encode(chunks: Sequence[Chunk], tokenizer: Tokenizer) -> Encoded:
    """Tokenize chunks, dropping each one's overlap and adding begin and end tokens around documents."""
    texts = [chunk.content for chunk in chunks if isinstance(chunk.content, str)]
    overlaps = [str(chunk.content[:OVERLAP_CHARS]) for chunk in chunks if chunk.start.inside]
    encodings = tokenizer.backend.encode_batch_fast(texts + overlaps, add_special_tokens=False)
    bodies, overlap_lengths = iter(encodings), map(len, encodings[len(texts) :])
    begin_id, end_id = tokenizer.begin_id, tokenizer.end_id
    ids, ends, text_bytes = array("I"), [], _utf8_length(texts) - _utf8_length(overlaps)
    for chunk in chunks:
        if not isinstance(chunk.content, str):
            ids.fromlist(_as_document(chunk.content.tolist(), tokenizer))
            text_bytes += int(tokenizer.byte_lengths[chunk.content].sum())
        elif chunk.start.inside:
            ids.fromlist(next(bodies).ids[next(overlap_lengths) :])
        else:
            if begin_id is not None:
                ids.append(begin_id)
            ids.fromlist(next(bodies).ids)
        if chunk.last:
            ids.append(end_id)
        ends.append(len(ids))
    return Encoded(np.asarray(ids).astype(id_type(tokenizer)), np.array(ends, dtype=np.int64), text_bytes)


def _as_document(ids: list[int], tokenizer: Tokenizer) -> list[int]:
    """Normalize pre-tokenized ids: add the begin token if it is missing, and drop a final end token."""
    opening = [] if tokenizer.begin_id in (None, ids[0]) else [tokenizer.begin_id]
    return opening + (ids[:-1] if ids[-1] == tokenizer.end_id else ids)


def _utf8_length(texts: list[str]) -> int:
    return sum(len(text) if text.isascii() else len(text.encode()) for text in texts)


def estimate_size(files: Sequence[File], reading: ReadOptions, tokenizer: Tokenizer | None) -> tuple[int, int]:
    """Estimate (characters, tokens) from the start of a few files. Without a tokenizer, tokens is 0."""
    sampled = evenly_spaced(files, MAX_SAMPLED_FILES if isinstance(files[0], Path) else _MEASURED_FILES)
    by_size = sorted(((stored_size(file), file) for file in sampled), key=lambda pair: -pair[0])
    measured = chars = documents = 0.0
    trial: list[Chunk] = []  # tokenized, to measure the tokens per character
    for size, file in evenly_spaced(by_size, _MEASURED_FILES):
        chunks = read_chunks([file], reading.whole, tokenizer)
        head, following = next(in_batches(chunks, _HEAD_CHARS), ([], None))
        seen = sum(chunk.size for chunk in head)
        scale = 1.0 if following is None else max(1.0, _scale(file, size, seen, following, reading.encoding))
        measured, chars = measured + size, chars + scale * seen
        documents += 0 if format_of(file) == "text" else scale * sum(chunk.last for chunk in head)
        trial_chunks = len(head) * _TRIAL_CHARS // max(1, seen) // min(len(files), _MEASURED_FILES)
        trial += evenly_spaced(head, max(1, trial_chunks))
    scale = sum(size for size, _ in by_size) * len(files) / len(by_size) / max(1, measured)
    chars, documents = chars * scale, max(1, documents * scale + sum(format_of(file) == "text" for file in files))
    if reading.is_shard:
        chars *= min(max(1, documents - reading.skip_documents), reading.max_documents or documents) / documents
    if tokenizer is None or not trial:
        return round(chars), 0
    return round(chars), round(chars * len(encode(trial, tokenizer).ids) / sum(item.size for item in trial))


def evenly_spaced(items: Sequence[T], count: int) -> Sequence[T]:
    """At most `count` of the items, starting with the first."""
    return items if len(items) <= count else [items[index * len(items) // count] for index in range(count)]


def _scale(file: File, size: int, seen: int, following: Chunk, encoding: str | None) -> float:
    """The ratio of a file's text to the `seen` characters that come before `following`."""
    file_format, offset = format_of(file), following.start.offset
    if file_format in ("arrow", "parquet"):
        from argonne.data.readers.arrow import count_rows

        return count_rows(file) / max(1, offset)
    with open_text(file, SkipCounter(quiet=True), encoding) as source:
        length = size * source.expansion()
        if file_format == "text" or offset < seen // 2 or (file_format in ("json", "jsonl") and not has_lines(source)):
            # The offset doesn't count the bytes that were read, so assume that they were all text.
            offset = seen * len(source.head.encode()) // max(1, len(source.head))
    return length / max(1, offset)


@dataclass
class _Progress:
    """The content of progress.json."""

    following: tuple[int | bool, ...] | None = tuple(FileOffset())  # the first chunk that is not yet stored
    document_start: int = 0  # the token at which the unfinished document starts
    counts: Counts = field(default_factory=Counts)
    document_hash: int = 0  # of the unfinished document so far


@dataclass(frozen=True)
class _PendingBatch:
    chunks: list[Chunk]
    following: Chunk | None
    skipped: dict[str, int]  # all that was skipped before `following`
    encoded: Future[Encoded]


def tokenize_text(
    name: str, files: Sequence[File], reading: ReadOptions, tokenizer: Tokenizer, cache: Path
) -> TokenStore:
    """Return the cached store for these files, options and tokenizer, tokenizing them first if there is none."""
    key = [fingerprint_files(files, cache), reading.key, tokenizer.fingerprint]
    return TokenStore.cached(cache, key, lambda partial: _write_store(partial, name, files, reading, tokenizer))


def _write_store(
    partial: Path, name: str, files: Sequence[File], reading: ReadOptions, tokenizer: Tokenizer
) -> TokenManifest:
    manifest = TokenManifest(id_type(tokenizer), "", tokenizer.fingerprint, reading.selection, Counts())
    progress = _load_progress(partial, manifest)
    chars, tokens = estimate_size(files, reading, tokenizer)
    folder, width = partial.with_suffix(""), np.dtype(manifest.id_type).itemsize
    needed = width * (tokens - progress.counts.tokens)
    require_space(folder, needed, "the token store", "Free some space, choose another --cache-dir, or use --streaming.")
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in Counter(map(format_of, files)).items())
    what = f"{name} (files: {kinds})" if len(files) > 1 else name
    log(f"tokenizing {what} into {folder}, which will take about {format_bytes(width * tokens)}")

    writer, initial = StoreWriter(partial, _arrays(manifest, progress.counts)), progress.counts
    began = saved = time.monotonic()
    with _progress_bar(chars, initial.reserve.seen) as show:
        try:
            for batch in _encode_ahead(files, reading, tokenizer, progress):
                advanced, spans, documents = _advance(progress, batch)
                writer.append(IDS, batch.encoded.result().ids)
                writer.append(VAL_SPANS, spans)
                writer.append(DOCUMENTS, documents)
                progress = advanced
                show(progress.counts.reserve.seen)
                if time.monotonic() - saved >= SAVE_EVERY_S:
                    writer.save_progress(progress)
                    saved = time.monotonic()
        except KeyboardInterrupt:
            writer.save_progress(progress)
            raise
    if not progress.counts.documents:
        raise no_documents(name, reading)
    speed = (progress.counts.text_bytes - initial.text_bytes) / max(1e-6, time.monotonic() - began)
    log(f"tokenized {format_bytes(progress.counts.text_bytes)} at {speed / 1e6:.1f} MB/s")
    save_store_tokenizer(tokenizer, partial)
    return replace(manifest, sha256=writer.hashes[IDS].hexdigest(), counts=progress.counts)


def save_store_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    save_tokenizer(tokenizer, folder)
    write_versioned(folder / TOKENIZER, tokenizer)


def _arrays(manifest: TokenManifest, counts: Counts) -> Arrays:
    return replace(manifest, counts=counts).arrays() | {DOCUMENTS: (DOCUMENT, counts.documents)}


def _load_progress(partial: Path, manifest: TokenManifest) -> _Progress:
    """An interrupted attempt's progress, if its files hold all that it claims. Otherwise start over."""
    with suppress(UserError, FileNotFoundError):
        progress = read_versioned(partial / PROGRESS, _Progress)
        arrays = _arrays(manifest, progress.counts)
        if all((partial / name).stat().st_size >= length * dtype.itemsize for name, (dtype, length) in arrays.items()):
            log(f"resuming after the {format_count(progress.counts.tokens)} tokens of an earlier attempt")
            return progress
    remove(partial / PROGRESS)
    return _Progress()


def _encode_ahead(
    files: Sequence[File], reading: ReadOptions, tokenizer: Tokenizer, progress: _Progress
) -> Iterator[_PendingBatch]:
    """Yield batches in order, reading and encoding the next ones while the caller writes."""
    if progress.following is None:
        return
    skips = SkipCounter(reading.skip_bad_rows, by_reason=Counter(progress.counts.skipped))
    chunks = read_chunks(files, reading, tokenizer, FileOffset._make(progress.following), skips)
    pending: deque[_PendingBatch] = deque()
    with ThreadPoolExecutor(_ENCODERS) as pool:
        for batch, following in in_batches(chunks):
            encoded = pool.submit(encode, batch, tokenizer)
            pending.append(_PendingBatch(batch, following, dict(skips.by_reason), encoded))
            if len(pending) > _ENCODERS:
                yield pending.popleft()
        yield from pending


def _advance(before: _Progress, batch: _PendingBatch) -> tuple[_Progress, np.ndarray, np.ndarray]:
    """The progress after a batch, its validation spans and documents. It copies, so Ctrl-C can't save half of it."""
    counts, document_start, encoded = deepcopy(before.counts), before.document_start, batch.encoded.result()
    bounds = counts.tokens + np.concatenate([[0], encoded.ends])
    selected = np.flatnonzero([counts.reserve.select(chunk.size) for chunk in batch.chunks])
    spans = np.stack([bounds[selected], bounds[selected + 1]], axis=1)
    counts.spare_spans += len(spans)
    counts.spare_tokens += int(np.diff(spans).sum())
    hashes, digest, ids, start = array("Q"), before.document_hash, encoded.ids.data, 0
    for chunk, end in zip(batch.chunks, encoded.ends.tolist(), strict=True):
        digest, start = xxhash.xxh3_64_intdigest(ids[start:end], digest), end  # equal documents have equal chunks
        if chunk.last:
            hashes.append(digest)
            digest = 0
    documents = np.empty(len(hashes), DOCUMENT)
    documents["hash"], documents["end"] = hashes, bounds[1:][[chunk.last for chunk in batch.chunks]]
    count_documents(counts, np.diff(documents["end"], prepend=document_start))
    document_start = int(documents["end"].max(initial=document_start))
    counts.tokens, counts.skipped = int(bounds[-1]), batch.skipped
    counts.text_bytes += encoded.text_bytes
    following = tuple(batch.following.start) if batch.following else None
    return _Progress(following, document_start, counts, digest), spans, documents


def count_documents(counts: Counts, lengths: np.ndarray) -> None:
    if len(lengths):
        counts.shortest = int(lengths.min(initial=counts.shortest or lengths[0]))
        counts.longest = int(lengths.max(initial=counts.longest))
        counts.lengths = (np.bincount(np.frexp(lengths - 1)[1], minlength=64) + counts.lengths).tolist()
        counts.documents += len(lengths)


@contextmanager
def _progress_bar(estimated: int, initial: int) -> Iterator[Callable[[int], None]]:
    """Show the characters done and the time left: as a bar in a terminal, and as an occasional line in a log."""
    style: dict[str, Any] = {"unit": "char", "unit_scale": True, "initial": initial}
    began, log_progress = time.monotonic(), throttled()

    def show(chars: int) -> None:
        bar.total = max(estimated, 1.01 * chars)
        bar.update(chars - bar.n)
        if bar.disable:
            log_progress(tqdm.format_meter(chars, bar.total, time.monotonic() - began, 0, "tokenizing", **style))

    with tqdm(desc="tokenizing", total=estimated, leave=False, delay=1, disable=not is_interactive(), **style) as bar:
        yield show
