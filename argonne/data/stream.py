"""Sequences straight from the files, tokenized during training.

The shuffle buffer is a window of text. A cursor holds the window's start and how many of its sequences were used, so
a resume tokenizes that one window again and nothing before it. Checkpoints store the dataclasses' field names.
"""

import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from itertools import chain, takewhile
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np

from argonne.console import log, warn
from argonne.data.loader import Cursor, Dataset, Permutation, Row, first_tokens
from argonne.data.options import ReadOptions
from argonne.data.readers.base import File, ReadError, SkipCounter, as_file, describe_skips
from argonne.data.readers.documents import Chunk, FileOffset, no_documents, read_chunks
from argonne.data.repair import record_broken_row, was_repaired
from argonne.data.store.cache import digest_of, fingerprint_quickly
from argonne.data.store.tokenize import encode, estimate_size, in_batches
from argonne.data.store.tokens import holdout_size
from argonne.data.tokenizer import Tokenizer
from argonne.errors import UserError
from argonne.records import from_dict

WINDOW_CHARS = 8 << 20
RETRY_WAITS_S = (1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0)

_PLANNING_CHARS = 1 << 18

T = TypeVar("T")
SavedOffset = tuple[int | bool, ...]
HeldChunks = dict[str | bytes, int]  # by a chunk's content: how many of its first tokens are held out

_ALL = 1 << 62


@dataclass(frozen=True)
class _Window:
    """Where a window starts."""

    previous: int  # the token before it
    epoch: int = 0
    window: int = 0  # its number in the epoch
    slot: int = 0  # its file's position in the epoch's shuffled order
    place: SavedOffset | None = None  # None means the file's first training chunk
    tokens: int = 0  # before it, in this epoch


@dataclass(frozen=True)
class StreamingDataset(Dataset):
    """Files that are read in a shuffled order each epoch. Their first tokens are held out."""

    files: tuple[str, ...]
    identity: str  # a hash of the content, the read options and the tokenizer
    reading: ReadOptions
    tokens: int  # an estimate
    held: int  # how many are held out
    first: SavedOffset  # the shard's first chunk
    split: SavedOffset  # the chunk in which training starts
    split_tokens: int  # how many tokens of that chunk are held out
    last_file: int
    last_documents: int | None  # how many documents of the last file belong to the shard; None means all
    kind: Literal["stream"] = "stream"
    repaired: str | None = None  # the hash since a broken row was repaired; `identity` stays the first one
    cache: str | None = None  # the cache folder, where `record_broken_row` writes

    @property
    def train_tokens(self) -> int:
        return max(1, self.tokens - self.held)

    def sequences(
        self, tokenizer: Tokenizer, block_size: int, seed: int, cursor: Cursor, held: HeldChunks | None = None
    ) -> Iterator[tuple[Row, Cursor]]:
        """Chunks in `held` are skipped wherever they occur. Without it, only the stream's own hold-out is skipped."""
        window = from_dict(_Window, cursor["mark"]) if cursor else _Window(tokenizer.end_id)
        used = cursor.get("used", 0)
        windows = self._windows_with_retries(tokenizer, seed, window, held)
        with ThreadPoolExecutor(1, thread_name_prefix="argonne-stream") as pool:
            ahead = pool.submit(next, windows)
            while True:
                window, ids = ahead.result()
                ahead = pool.submit(next, windows)
                saved = asdict(window) | {"place": list(window.place) if window.place else None}
                count = -(-(len(ids) - 1) // block_size)
                order = Permutation(count, seed, window.epoch, window.window)
                for index in range(used, count):
                    start, into = order[index] * block_size, min(len(ids) - 1, (index + 1) * block_size)
                    sequence = ids[start : start + block_size + 1]
                    length = len(sequence) - 1
                    yield Row(sequence.view, length, labelled=length), {"mark": saved, "used": index + 1, "into": into}
                used = 0

    def epochs(self, cursor: Cursor) -> float:
        if not cursor:
            return 0.0
        return cursor["mark"]["epoch"] + min(1.0, (cursor["mark"]["tokens"] + cursor["into"]) / self.train_tokens)

    @lru_cache(maxsize=64)  # noqa: B019  # every evaluation asks for these, and --eval-tokens bounds their total size
    def val_ids(self, tokenizer: Tokenizer, first: int | None) -> list[np.ndarray]:
        """The held-out tokens, or for --val-data the `first` ones."""

        def read() -> list[np.ndarray]:
            ids = (encode(batch, tokenizer).ids for batch, _ in in_batches(self._chunks_from(self.first, tokenizer)))
            return list(first_tokens(ids, first or self.held))

        return _with_retries(read)

    def held_chunks(self, tokenizer: Tokenizer) -> HeldChunks:
        def read() -> HeldChunks:
            chunks = self._chunks_from(self.first, tokenizer)
            whole = {_key(chunk): _ALL for chunk in takewhile(lambda chunk: not self._is_split(chunk), chunks)}
            return {_key(next(self._chunks_from(self.split, tokenizer))): self.split_tokens} | whole

        return _with_retries(read) if self.held else {}

    def train_ids(self, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
        """Yield the tokens after the hold-out in pieces, in the order of the files."""
        batches = in_batches(self._chunks_from(self.split, tokenizer), _PLANNING_CHARS)
        for index, (batch, _) in enumerate(batches):
            yield encode(batch, tokenizer).ids[0 if index else self.split_tokens :]

    def _chunks_from(self, start: SavedOffset, tokenizer: Tokenizer) -> Iterator[Chunk]:
        return read_chunks(self.open_files(), self.reading, tokenizer, FileOffset._make(start))

    def _is_split(self, chunk: Chunk) -> bool:
        """Whether training starts in this chunk."""
        # Line numbers are ignored: release 0.1.0 gave every record of `{"data": [...]}` the first line's.
        return chunk.start[:2] == self.split[:2] and chunk.start[3:] == self.split[3:]

    def open_files(self) -> list[File]:
        return [as_file(name) for name in self.files]

    def _windows_with_retries(
        self, tokenizer: Tokenizer, seed: int, window: _Window, held: HeldChunks | None
    ) -> Iterator[tuple[_Window, np.ndarray]]:
        skips, waits = SkipCounter(self.reading.skip_bad_rows), iter(RETRY_WAITS_S)
        while True:
            try:
                for ids, following in self._epoch_windows(tokenizer, seed, window, skips, held):
                    yield window, ids
                    window, waits = following, iter(RETRY_WAITS_S)
            except ReadError as error:
                _wait_or_give_up(error, waits)
            else:
                if skips.by_reason and window.epoch == 1:
                    log(f"{self.name}: {describe_skips(skips.by_reason)}")

    def _epoch_windows(
        self, tokenizer: Tokenizer, seed: int, window: _Window, skips: SkipCounter, held: HeldChunks | None
    ) -> Iterator[tuple[np.ndarray, _Window]]:
        """Yield the rest of an epoch: each window's ids, preceded by the previous token, and the next window."""
        split = FileOffset._make(self.split)
        shuffled = Permutation(self.last_file - split.file + 1, seed, window.epoch)
        order = [split.file + shuffled[slot] for slot in range(self.last_file - split.file + 1)]
        chunks = self._read_files(order[window.slot :], window.place, tokenizer, skips)
        chunks = record_broken_row(self, [*range(split.file), *order], chunks, tokenizer)
        found = False
        for buffer, following in in_batches(chunks, WINDOW_CHARS):
            parts = [np.array([window.previous], dtype=np.uint32)]
            for batch, _ in in_batches(buffer):
                encoded = encode(batch, tokenizer)
                keep, start = np.ones(len(encoded.ids), bool), 0
                for chunk, end in zip(batch, encoded.ends.tolist(), strict=True):
                    if count := held.get(_key(chunk), 0) if held else self._is_split(chunk) * self.split_tokens:
                        keep[start : min(end, start + count)] = False
                    start = end
                parts.append(encoded.ids[keep])
            ids, found = np.concatenate(parts), True
            tokens = window.tokens + len(ids) - 1
            if following is None:
                if not tokens:
                    raise UserError(f"all of {self.name} is a copy of held-out text, so none of it can be trained on")
                window = _Window(tokenizer.end_id, window.epoch + 1)
            else:
                slot = order.index(following.start.file)
                window = _Window(int(ids[-1]), window.epoch, window.window + 1, slot, tuple(following.start), tokens)
            yield ids, window
        if not found:
            raise UserError(f"{self.name} has changed while it was being streamed: it has nothing left to read")

    def _read_files(
        self, order: list[int], resume_at: SavedOffset | None, tokenizer: Tokenizer, skips: SkipCounter
    ) -> Iterator[Chunk]:
        files, split = self.open_files(), FileOffset._make(self.split)
        for index in order:
            start = FileOffset._make(resume_at) if resume_at else split if index == split.file else FileOffset(index)
            end = self.last_documents if index == self.last_file else None
            reading = replace(self.reading, skip_documents=0, max_documents=end)
            yield from read_chunks(files, reading, tokenizer, start, skips, stop=index + 1)
            resume_at = None


def _key(chunk: Chunk) -> str | bytes:
    return chunk.content if isinstance(chunk.content, str) else chunk.content.tobytes()


def _with_retries(read: Callable[[], T]) -> T:
    waits = iter(RETRY_WAITS_S)
    while True:
        try:
            return read()
        except ReadError as error:
            _wait_or_give_up(error, waits)


def _wait_or_give_up(error: ReadError, waits: Iterator[float]) -> None:
    """Sleep before a retry. Raise if none is left, or if the program is exiting and would wait for this thread."""
    if (wait := next(waits, None)) is None or not threading.main_thread().is_alive():
        raise error
    warn(f"{error}. Trying again in {wait:g} s.")
    time.sleep(wait)


def plan_stream(
    name: str,
    files: Sequence[File],
    reading: ReadOptions,
    tokenizer: Tokenizer,
    val_cap: int,
    cache: Path,
    previous: Sequence[Dataset],
) -> StreamingDataset:
    """Find where the shard and its validation tokens lie in the files, or reuse a resumed run's `previous` result."""
    names = tuple(str(file.absolute() if isinstance(file, Path) else file) for file in files)
    content = fingerprint_quickly(files, cache)

    def identity_with(reading: ReadOptions) -> str:
        return digest_of([content, reading.key, tokenizer.fingerprint, val_cap])

    identity = identity_with(reading)
    # No broken row gets past a stream that doesn't skip them, so turning skipping on changes nothing that was read.
    same = identity, identity_with(replace(reading, skip_bad_rows=not reading.skip_bad_rows))
    for plan in (plan for plan in previous if isinstance(plan, StreamingDataset)):
        moved = replace(plan, name=name, files=names, reading=reading, cache=str(cache))
        if (plan.repaired or plan.identity) in same:
            return moved
        same_options = replace(plan.reading, skip_bad_rows=reading.skip_bad_rows) == reading
        if same_options and len(names) == len(plan.files) and was_repaired(moved, tokenizer):
            log(f"{name} has changed since its broken row was met, but not in the part that was read before it.")
            return replace(moved, repaired=identity)
    chunks = read_chunks(files, reading, tokenizer)
    if (first := next(chunks, None)) is None:
        raise no_documents(name, reading)
    _, tokens = estimate_size(files, reading, tokenizer)
    distinct = _distinct_share(files, reading, tokenizer) if val_cap and reading.version > 1 else 1.0
    wanted = holdout_size(round(tokens * distinct), val_cap)
    bounds, starts = [0], []  # where each chunk starts, in tokens and in the files
    for batch, following in in_batches(chain([first], chunks), _PLANNING_CHARS):
        bounds += (encode(batch, tokenizer).ends + bounds[-1]).tolist()
        starts += [chunk.start for chunk in batch]
        if following is None:  # everything has been read, so the count is exact
            tokens = bounds[-1]
            wanted = min(holdout_size(round(tokens * distinct), val_cap), tokens - 1)
        if bounds[-1] > wanted:
            break
    index = bisect_right(bounds, wanted) - 1
    split = starts[index]
    last_file, last_documents = _end_of_shard(files, reading, tokenizer, split)
    return StreamingDataset(
        name=name,
        files=names,
        identity=identity,
        reading=reading,
        tokens=max(tokens, bounds[-1]),
        held=wanted,
        first=tuple(first.start),
        split=tuple(split),
        split_tokens=wanted - bounds[index],
        last_file=last_file,
        last_documents=last_documents,
        cache=str(cache),
    )


def _distinct_share(files: Sequence[File], reading: ReadOptions, tokenizer: Tokenizer) -> float:
    """The distinct fraction of the first window. It scales the hold-out, whose copies are also lost to training."""
    window, _ = next(in_batches(read_chunks(files, reading, tokenizer), WINDOW_CHARS))
    return sum({_key(chunk): chunk.size for chunk in window}.values()) / sum(chunk.size for chunk in window)


def _end_of_shard(
    files: Sequence[File], reading: ReadOptions, tokenizer: Tokenizer, split: FileOffset
) -> tuple[int, int | None]:
    """The index of the shard's last file, and how many of that file's documents the shard takes."""
    if not reading.max_documents:
        return len(files) - 1, None
    last, base = split, 0
    for chunk in read_chunks(files, reading, tokenizer, split):
        if chunk.start.file != last.file:
            base = chunk.start.document
        last = chunk.start
    return last.file, last.document + 1 - base
