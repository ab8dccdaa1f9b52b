"""Dividing a source's files into the parts that become its shards.

They follow from the input alone, and a part depends on few files, so a new file leaves the other shards as they are.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np

from argonne.console import log
from argonne.data.options import ReadOptions
from argonne.data.readers.base import COLUMNAR, SkipCounter, format_of
from argonne.data.readers.documents import Chunk, FileOffset, read_chunks, seekable_length
from argonne.data.readers.token_files import is_token_file
from argonne.data.store.cache import Stamps, cached_array, digest_of, require_unchanged
from argonne.data.tokenizer import Tokenizer

SHARD_BYTES = 256_000_000  # a larger file is cut
GROUP_BYTES = 4_000_000  # smaller files share a shard of about this size
UNGROUPED_FILES = 64  # except for the first ones

_FILE_BYTES = 2000  # what opening a file costs, in bytes that could be tokenized instead
_BLOCK_BYTES = 1 << 24


@dataclass(frozen=True)
class Part:
    """Some files, or a stretch of one."""

    stamps: Stamps
    hashes: Sequence[tuple[str, str]]
    reading: ReadOptions
    tokenizer: str  # its fingerprint
    start: FileOffset = FileOffset()  # noqa: RUF009
    stop: FileOffset | None = None
    share: float = 1.0  # of the files' bytes

    @property
    def files(self) -> list[Path]:
        return list(self.stamps)

    @property
    def size(self) -> float:
        return self.share * sum(size for size, _, _ in self.stamps.values())

    @cached_property
    def in_place(self) -> list[Path]:
        """Other tools' token files, whose ids stay where they are. Only a choice of their documents is copied."""
        return [file for file in self.files if not self.reading.is_shard and is_token_file(file, self.reading)]

    @property
    def key(self) -> list:
        """Its shard's key in the cache, which for whole files is that of a store of them."""
        stretch = [self.start, self.stop] if self.share < 1 else []
        paths = map(os.path.abspath, self.in_place)
        return [digest_of(self.hashes), self.reading.key, self.tokenizer, *stretch, *paths]

    def read(self, tokenizer: Tokenizer, start: FileOffset, skips: SkipCounter) -> Iterator[Chunk]:
        """Yield its chunks from `start` on. Rows that are skipped at a cut are counted by the part before it."""
        is_at_cut = start == self.start != FileOffset()
        for chunk in read_chunks(self.files, self.reading, tokenizer, start, skips):
            if is_at_cut:
                skips.by_reason.clear()
                is_at_cut = False
            if self.stop and (chunk.start.offset, chunk.start.skip) >= (self.stop.offset, self.stop.skip):
                return
            yield chunk
        if is_at_cut:
            skips.by_reason.clear()


def divide(whole: Part, tokenizer: Tokenizer, cache: Path) -> list[Part]:
    """--skip-documents and --max-documents count across the files, as did the hold-out before version 3."""
    if whole.reading.is_shard or whole.reading.version < 3:
        return [whole]
    stamps = list(whole.stamps.items())
    parts = []
    for first, last in pairwise([*_group_starts(whole), len(stamps)]):
        part = replace(whole, stamps=dict(stamps[first:last]), hashes=whole.hashes[first:last])
        is_cut = last - first == 1 and part.size > SHARD_BYTES and not part.in_place
        parts += _cut(part, tokenizer, cache) if is_cut else [part]
    return parts


def _group_starts(whole: Part) -> Iterator[int]:
    """A small file ends its group if its own hash says so, which keeps the later groups whatever comes before them."""
    has_ended = True
    in_place = set(whole.in_place)
    for index, ((file, (size, _, _)), (_, digest)) in enumerate(zip(whole.stamps.items(), whole.hashes, strict=True)):
        is_alone = index < UNGROUPED_FILES or size >= GROUP_BYTES or file in in_place
        if has_ended or is_alone:
            yield index
        has_ended = is_alone or int(digest, 16) % GROUP_BYTES < size + _FILE_BYTES


def _cut(part: Part, tokenizer: Tokenizer, cache: Path) -> list[Part]:
    def find() -> np.ndarray:
        cuts = np.array(list(_find_cuts(part, tokenizer)))
        require_unchanged(part.stamps)
        return cuts

    saved = cached_array(cache / "cuts", [part.key, SHARD_BYTES], find)
    cuts = [FileOffset._make([*numbers, bool(inside)]) for *numbers, inside in saved.tolist()]
    stretches = zip([part.start, *cuts], [*cuts, None], strict=True)
    return [replace(part, start=start, stop=stop, share=1 / (len(cuts) + 1)) for start, stop in stretches]


def _find_cuts(part: Part, tokenizer: Tokenizer) -> Iterator[FileOffset]:
    """Where reading can start, about SHARD_BYTES apart. A compressed file or a JSON array has no such place."""
    (file,) = part.files
    file_format = format_of(file, part.reading.format)
    length = seekable_length(file, part.reading)
    if file_format in COLUMNAR or not length:
        step = int(length * SHARD_BYTES / part.size) + 1
        return (FileOffset(offset=row) for row in range(step, length, step))
    log(f"looking for places to cut {file} into shards")
    return _line_starts(file) if file_format in ("json", "jsonl") else _chunk_starts(part, tokenizer)


def _line_starts(file: Path) -> Iterator[FileOffset]:
    cut = 0
    number = 1
    with file.open("rb") as raw:
        while block := raw.read(min(SHARD_BYTES, _BLOCK_BYTES)) + raw.readline():
            number += block.count(b"\n")
            if raw.tell() - cut >= SHARD_BYTES and raw.peek(1):
                cut = raw.tell()
                yield FileOffset(offset=cut, number=number)


def _chunk_starts(part: Part, tokenizer: Tokenizer) -> Iterator[FileOffset]:
    """A cut waits for the end of a document, unless that is far off."""
    cut = 0
    for chunk in read_chunks(part.files, part.reading, tokenizer):
        if chunk.start.offset - cut >= SHARD_BYTES * (1 + chunk.start.inside / 4):
            cut = chunk.start.offset
            yield chunk.start
