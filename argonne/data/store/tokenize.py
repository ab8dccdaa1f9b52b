"""From chunks of text to ids, in batches, and how many of each there will be."""

import os
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from argonne.data.options import ReadOptions
from argonne.data.readers.base import COLUMNAR, File, SkipCounter, format_of, stored_size
from argonne.data.readers.documents import OVERLAP_CHARS, Chunk, read_chunks, seekable_length
from argonne.data.readers.json import is_array
from argonne.data.readers.text import open_text
from argonne.data.readers.token_files import is_token_file, layout_of
from argonne.data.tokenizer import Tokenizer
from argonne.data.tokenizer.words import encode_texts

T = TypeVar("T")

THREADS = int(os.environ.get("RAYON_NUM_THREADS") or 0) or os.cpu_count() or 1  # the tokenizer's
BATCH_CHARS = min(16, max(1, THREADS // 4)) << 20
MAX_SAMPLED_FILES = 20_000

_CHUNK_OVERHEAD = 32  # in characters, so that a batch of tiny documents is bounded too
_MEASURED_FILES = 8
_HEAD_CHARS = 1 << 20
_TRIAL_CHARS = 1 << 16


@dataclass(frozen=True)
class Encoded:
    ids: np.ndarray  # the chunks concatenated, with their documents' begin and end tokens
    bounds: list[int]  # where each chunk starts in `ids`, and where the last one ends
    text_bytes: int
    ends: np.ndarray  # of the documents


def id_type(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"


def _cost(chunk: Chunk) -> int:
    return len(chunk.content) + _CHUNK_OVERHEAD


def in_batches(
    items: Iterable[T], chars: int | None = None, size_of: Callable[[Any], int] = _cost
) -> Iterator[tuple[list[T], T | None]]:
    """Yield batches of about `chars` characters, each with the item after it, or None at the end."""
    batch: list[T] = []
    size = 0
    for item in items:
        if size >= (chars or BATCH_CHARS):
            yield batch, item
            batch = []
            size = 0
        batch.append(item)
        size += size_of(item)
    if batch:
        yield batch, None


def encode(chunks: Sequence[Chunk], tokenizer: Tokenizer) -> Encoded:
    """Tokenize chunks, dropping each one's overlap and adding begin and end tokens around documents."""
    texts = [chunk.content for chunk in chunks if isinstance(chunk.content, str)]
    overlaps = [str(chunk.content[:OVERLAP_CHARS]) for chunk in chunks if chunk.start.inside]
    encodings = encode_texts(texts + overlaps, tokenizer)
    bodies = iter(encodings)
    overlap_lengths = map(len, encodings[len(texts) :])
    text_bytes = _utf8_length(texts) - _utf8_length(overlaps)
    opening = [] if tokenizer.begin_id is None else [tokenizer.begin_id]
    ids = array("I")
    bounds = [0]
    for chunk in chunks:
        is_closed = not chunk.last
        if not isinstance(chunk.content, str):  # ids, which get the begin and end tokens that they lack
            if not chunk.verbatim and chunk.content[0] != tokenizer.begin_id:
                ids.fromlist(opening)
            ids.frombytes(chunk.content.tobytes())
            is_closed = chunk.verbatim or ids[-1] == tokenizer.end_id
            text_bytes += int(tokenizer.byte_lengths[chunk.content].sum())
        elif chunk.start.inside:
            ids += next(bodies)[next(overlap_lengths) :]
        else:
            ids.fromlist(opening)
            ids += next(bodies)
        if not is_closed:
            ids.append(tokenizer.end_id)
        bounds.append(len(ids))
    ends = np.array(bounds[1:], int)[[chunk.last for chunk in chunks]]
    return Encoded(np.asarray(ids, id_type(tokenizer)), bounds, text_bytes, ends)


def encode_all(chunks: Iterable[Chunk], tokenizer: Tokenizer, chars: int | None = None) -> Iterator[np.ndarray]:
    """The chunks' ids, tokenized `chars` characters at a time."""
    return (encode(batch, tokenizer).ids for batch, _ in in_batches(chunks, chars))


def _utf8_length(texts: list[str]) -> int:
    return sum(len(text.encode()) for text in texts)


def estimate_size(files: Sequence[File], reading: ReadOptions, tokenizer: Tokenizer | None) -> tuple[int, int]:
    """Estimate (characters, tokens) from the start of a few files. Without a tokenizer, tokens is 0."""
    sampled = evenly_spaced(files, MAX_SAMPLED_FILES if isinstance(files[0], Path) else _MEASURED_FILES)
    sizes = {file: stored_size(file) for file in sampled}
    measured = evenly_spaced(sorted(sampled, key=sizes.__getitem__, reverse=True), _MEASURED_FILES)
    chars = documents = 0.0
    trial: list[Chunk] = []  # tokenized, to measure the tokens per character
    for file in measured:
        chunks = read_chunks([file], reading.whole, tokenizer)
        head, following = next(in_batches(chunks, _HEAD_CHARS), ([], None))
        seen = sum(chunk.size for chunk in head)
        scale = max(1.0, _scale(file, sizes[file], seen, following, reading, tokenizer)) if following else 1.0
        chars += scale * seen
        documents += max(1, scale * sum(chunk.last for chunk in head))
        trial_chunks = len(head) * _TRIAL_CHARS // max(1, seen) // len(measured)
        trial += evenly_spaced(head, max(1, trial_chunks))
    total_size = sum(sizes[file] for file in sampled) * len(files) / len(sampled)
    scale = total_size / max(1, sum(sizes[file] for file in measured))
    chars *= scale
    if reading.is_shard:
        documents = max(1, documents * scale)
        chars *= min(max(1, documents - reading.skip_documents), reading.max_documents or documents) / documents
    if tokenizer is None or not trial:
        return round(chars), 0
    return round(chars), round(chars * len(encode(trial, tokenizer).ids) / sum(chunk.size for chunk in trial))


def evenly_spaced(items: Sequence[T], count: int) -> Sequence[T]:
    """At most `count` of the items, starting with the first."""
    return items if len(items) <= count else [items[index * len(items) // count] for index in range(count)]


def _scale(
    file: File, size: int, seen: int, following: Chunk, reading: ReadOptions, tokenizer: Tokenizer | None
) -> float:
    """The ratio of a file's text to the `seen` characters that come before `following`."""
    file_format = format_of(file, reading.format)
    offset = following.start.offset
    if file_format in COLUMNAR:
        return seekable_length(file, reading) / max(1, offset)
    if tokenizer and is_token_file(file, reading):
        return layout_of(Path(file), reading, tokenizer).tokens / seen
    with open_text(file, SkipCounter(quiet=True), reading) as source:
        length = size * source.expansion()
        if file_format == "text" or offset < seen // 2 or is_array(source):
            # The offset doesn't count the bytes that were read, so assume that they were all text.
            offset = seen * len(source.head.encode()) // max(1, len(source.head))
    return length / max(1, offset)
