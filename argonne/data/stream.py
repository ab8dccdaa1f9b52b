"""Sequences straight from the files, tokenized during training.

The shuffle buffer is a window of text. A cursor holds the window's start and how many of its sequences were used, so
a resume tokenizes that one window again and nothing before it. Checkpoints store the dataclasses' field names.

Repairing a broken row changes the files' fingerprint. So at such a row the stream saves a hash of what it has read,
and files that match it are the same stream.
"""

import json
import threading
import time
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from itertools import chain, pairwise, repeat
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from argonne.console import log, warn
from argonne.data.loader import Cursor, Dataset, Permutation, Row, Rows, first_tokens, map_ahead
from argonne.data.options import ReadOptions
from argonne.data.readers.base import File, ReadError, SkipCounter, as_file, describe_skips
from argonne.data.readers.documents import Chunk, FileOffset, no_documents, read_chunks
from argonne.data.store.cache import digest_of, fingerprint_quickly
from argonne.data.store.dataset import MemmapDataset
from argonne.data.store.inputs import Input
from argonne.data.store.tokenize import encode, encode_all, estimate_size, in_batches
from argonne.data.store.tokens import holdout_size
from argonne.data.tokenizer import Tokenizer
from argonne.errors import UserError
from argonne.files import read_json, write_text
from argonne.records import from_dict

WINDOW_CHARS = 8 << 20
RETRY_WAITS_S = (1, 2, 4, 8, 15, 30, 60)

_PLANNING_CHARS = 1 << 18
_ALL = 1 << 62

T = TypeVar("T")
SavedOffset = tuple[int | bool, ...]
HeldChunks = Counter[str | bytes]  # by a chunk's content: how many of its first tokens are held out


def _with_retries(read: Callable[..., T]) -> Callable[..., T]:
    """Call `read` again after a read error, unless the program is exiting and would wait for this thread."""

    def retrying(*arguments: Any) -> T:
        for wait in RETRY_WAITS_S:
            try:
                return read(*arguments)
            except ReadError as error:
                if not threading.main_thread().is_alive():
                    raise
                warn(f"{error}. Trying again in {wait} s.")
                time.sleep(wait)
        return read(*arguments)

    return retrying


@dataclass(frozen=True)
class _Window:
    """Where a window starts."""

    previous: int  # the token before it
    epoch: int = 0
    window: int = 0  # its number in the epoch
    slot: int = 0  # its file's position in the epoch's shuffled order
    place: list[int | bool] | None = None  # a FileOffset; None means the file's first training chunk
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
    cache: str | None = None  # the cache folder, where a broken row is noted

    @property
    def train_tokens(self) -> int:
        return max(1, self.tokens - self.held)

    def sequences(
        self, tokenizer: Tokenizer, block_size: int, seed: int, cursor: Cursor, held: HeldChunks | None = None
    ) -> Rows:
        """Chunks in `held` are skipped wherever they occur. Without it, only the stream's own hold-out is skipped."""
        first = from_dict(_Window, cursor["mark"]) if cursor else _Window(tokenizer.end_id)
        used = cursor.get("used", 0)
        windows = self._windows(tokenizer, seed, first, held)
        for window, ids in map_ahead(next, repeat(windows), threads=1):
            mark = asdict(window)
            count = -(-(len(ids) - 1) // block_size)
            order = Permutation(count, seed, window.epoch, window.window)
            for index in range(used, count):
                sequence = ids[order[index] * block_size :][: block_size + 1]
                length = len(sequence) - 1
                into = min(len(ids) - 1, (index + 1) * block_size)
                yield Row(sequence.view, length, labelled=length), {"mark": mark, "used": index + 1, "into": into}
            used = 0

    def epochs(self, cursor: Cursor) -> float:
        if not cursor:
            return 0.0
        return cursor["mark"]["epoch"] + min(1.0, (cursor["mark"]["tokens"] + cursor["into"]) / self.train_tokens)

    @lru_cache(maxsize=64)  # noqa: B019  # every evaluation asks for these, and --eval-tokens bounds their total size
    @_with_retries
    def val_ids(self, tokenizer: Tokenizer, first: int | None) -> list[np.ndarray]:
        """The held-out tokens, or for --val-data the `first` ones."""
        ids = encode_all(self._chunks_from(self.first, tokenizer), tokenizer)
        return list(first_tokens(ids, first or self.held))

    @_with_retries
    def held_chunks(self, tokenizer: Tokenizer) -> HeldChunks:
        held = HeldChunks()
        for chunk in self._chunks_from(self.first, tokenizer):
            if is_same_offset(chunk.start, self.split):
                held.setdefault(_key(chunk), self.split_tokens)
                break
            held[_key(chunk)] = _ALL
        return held

    def train_ids(self, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
        """Yield the tokens after the hold-out in pieces, in the order of the files."""
        skipped = self.split_tokens
        for ids in encode_all(self._chunks_from(self.split, tokenizer), tokenizer, _PLANNING_CHARS):
            yield ids[skipped:]
            skipped = 0

    def _open_files(self) -> list[File]:
        return [as_file(name) for name in self.files]

    def _chunks_from(self, start: SavedOffset, tokenizer: Tokenizer) -> Iterator[Chunk]:
        return read_chunks(self._open_files(), self.reading, tokenizer, FileOffset._make(start))

    def _windows(
        self, tokenizer: Tokenizer, seed: int, window: _Window, held: HeldChunks | None
    ) -> Iterator[tuple[_Window, np.ndarray]]:
        """Yield each window forever, with its ids, which begin with the token before it."""
        skips = SkipCounter(self.reading.skip_bad_rows)
        buffers: Iterator = iter(())

        @_with_retries
        def read() -> tuple[list[Chunk], Chunk | None]:
            nonlocal buffers
            buffer = next(buffers, None)
            if buffer is None:  # the epoch has ended, or a read error has closed its files
                buffers = in_batches(self._read_epoch(tokenizer, order, window, skips), WINDOW_CHARS)
                buffer = next(buffers, None)
            if buffer is None:
                raise UserError(f"{self.name} has changed while it was being streamed: it has nothing left to read")
            return buffer

        order = self._file_order(seed, window.epoch)
        while True:
            chunks, following = read()
            parts = [self._training_ids(batch, tokenizer, held) for batch, _ in in_batches(chunks)]
            ids = np.concatenate([np.array([window.previous], np.uint32), *parts])
            tokens = window.tokens + len(ids) - 1
            if not following and not tokens:
                raise UserError(f"all of {self.name} is a copy of held-out text, so none of it can be trained on")
            yield window, ids
            if following:
                slot = order.index(following.start.file)
                window = _Window(int(ids[-1]), window.epoch, window.window + 1, slot, list(following.start), tokens)
            else:
                if skips.by_reason and window.epoch == 0:
                    log(f"{self.name}: {describe_skips(skips.by_reason)}")
                window = _Window(tokenizer.end_id, window.epoch + 1)
                order = self._file_order(seed, window.epoch)

    def _file_order(self, seed: int, epoch: int) -> list[int]:
        first = self.split[0]
        count = self.last_file - first + 1
        shuffled = Permutation(count, seed, epoch)
        return [first + shuffled[slot] for slot in range(count)]

    def _training_ids(self, chunks: list[Chunk], tokenizer: Tokenizer, held: HeldChunks | None) -> np.ndarray:
        encoded = encode(chunks, tokenizer)
        keep = np.ones(len(encoded.ids), bool)
        for chunk, (start, end) in zip(chunks, pairwise(encoded.bounds), strict=True):
            count = held.get(_key(chunk)) if held else is_same_offset(chunk.start, self.split) * self.split_tokens
            if count:
                keep[start:end][:count] = False
        return encoded.ids[keep]

    def _read_epoch(
        self, tokenizer: Tokenizer, order: list[int], window: _Window, skips: SkipCounter
    ) -> Iterator[Chunk]:
        """Yield the chunks from `window` to the end of its epoch, whose files are in `order`."""
        files = self._open_files()
        split = FileOffset._make(self.split)
        starts = [split if index == split.file else FileOffset(index) for index in order[window.slot :]]
        if window.place:
            starts[0] = FileOffset._make(window.place)
        last = None
        try:
            for start in starts:
                end = self.last_documents if start.file == self.last_file else None
                reading = replace(self.reading, skip_documents=0, max_documents=end)
                for last in read_chunks(files, reading, tokenizer, start, skips, stop=start.file + 1):
                    yield last
        except UserError as error:
            if self.cache and not isinstance(error, ReadError):
                with suppress(OSError, UserError):  # the row's own error matters more
                    self._note_broken_row([*range(split.file), *order], last, tokenizer)
            raise

    def _note_broken_row(self, order: list[int], last: Chunk | None, tokenizer: Tokenizer) -> None:
        whole = order[: order.index(last.start.file)] if last else []
        places = [last.start] if last else []
        note = {"whole": whole, "places": places, "digest": self._digest(whole, places, tokenizer)}
        self._note_path.parent.mkdir(parents=True, exist_ok=True)
        write_text(self._note_path, json.dumps(note))

    def was_repaired(self, tokenizer: Tokenizer) -> bool:
        """Whether the stream met a broken row, and its files are now the same as far as it had read."""
        with suppress(UserError, KeyError):
            note = read_json(self._note_path)
            return self._digest(note["whole"], note["places"], tokenizer) == note["digest"]
        return False

    @property
    def _note_path(self) -> Path:
        return Path(self.cache or "", "repairs", f"{(self.repaired or self.identity)[:24]}.json")

    def _digest(self, whole: list[int], places: list, tokenizer: Tokenizer) -> str:
        """A hash of the `whole` files, and of the chunks at `places`, which differ if anything before has shifted."""
        files = self._open_files()
        found = [fingerprint_quickly([files[index] for index in whole], Path(self.cache or ""))] if whole else []
        for place in (self.first, self.split, *places):
            chunk = next(read_chunks(files, self.reading.whole, tokenizer, FileOffset._make(place)), None)
            found.append(digest_of(chunk and [chunk.start, _as_json(chunk)]))
        return digest_of(found)


TextDataset = MemmapDataset | StreamingDataset


def is_same_offset(one: tuple, other: tuple) -> bool:
    """Compare `FileOffset`s without their line numbers, which release 0.1.0 got wrong in `{"data": [...]}`."""
    return one[:2] == other[:2] and one[3:] == other[3:]


def _key(chunk: Chunk) -> str | bytes:
    return chunk.content if isinstance(chunk.content, str) else chunk.content.tobytes()


def _as_json(chunk: Chunk) -> str | list[int]:
    return chunk.content if isinstance(chunk.content, str) else chunk.content.tolist()


def plan_stream(
    source: Input, tokenizer: Tokenizer, val_cap: int, cache: Path, previous: Sequence[Dataset]
) -> StreamingDataset:
    """Find where the shard and its validation tokens lie in the files, or reuse a resumed run's `previous` result."""
    files = source.files
    reading = source.reading
    names = tuple(str(file.absolute() if isinstance(file, Path) else file) for file in files)
    content = fingerprint_quickly(files, cache)
    # No broken row gets past a stream that doesn't skip them, so turning skipping on changes nothing that was read.
    readings = [reading, replace(reading, skip_bad_rows=not reading.skip_bad_rows)]
    identities = [digest_of([content, one.key, tokenizer.fingerprint, val_cap]) for one in readings]
    for plan in previous:
        if isinstance(plan, StreamingDataset):
            moved = replace(plan, name=source.name, files=names, reading=reading, cache=str(cache))
            if (plan.repaired or plan.identity) in identities:
                return moved
            if plan.reading in readings and len(names) == len(plan.files) and moved.was_repaired(tokenizer):
                log(f"{moved.name} has changed since its broken row was met, but not in the part read before it.")
                return replace(moved, repaired=identities[0])

    chunks = read_chunks(files, reading, tokenizer)
    first = next(chunks, None)
    if first is None:
        raise no_documents(source.name, reading)
    _, tokens = estimate_size(files, reading, tokenizer)
    distinct = _distinct_share(source, tokenizer) if val_cap and reading.version > 1 else 1
    held = holdout_size(round(tokens * distinct), val_cap)
    starts = []  # of each chunk, in the files
    bounds = [0]  # and in tokens
    for batch, following in in_batches(chain([first], chunks), _PLANNING_CHARS):
        starts += [chunk.start for chunk in batch]
        bounds += [bounds[-1] + end for end in encode(batch, tokenizer).bounds[1:]]
        if following is None:  # everything has been read, so the count is exact
            tokens = bounds[-1]
            held = min(holdout_size(round(tokens * distinct), val_cap), tokens - 1)
        if bounds[-1] > held:
            break
    index = bisect_right(bounds, held) - 1
    last_file, last_documents = _end_of_shard(source, tokenizer, starts[index])
    return StreamingDataset(
        name=source.name,
        files=names,
        identity=identities[0],
        reading=reading,
        tokens=max(tokens, bounds[-1]),
        held=held,
        first=tuple(first.start),
        split=tuple(starts[index]),
        split_tokens=held - bounds[index],
        last_file=last_file,
        last_documents=last_documents,
        cache=str(cache),
    )


def _distinct_share(source: Input, tokenizer: Tokenizer) -> float:
    """The distinct fraction of the first window. It scales the hold-out, whose copies are also lost to training."""
    window, _ = next(in_batches(read_chunks(source.files, source.reading, tokenizer), WINDOW_CHARS))
    return sum({_key(chunk): chunk.size for chunk in window}.values()) / sum(chunk.size for chunk in window)


def _end_of_shard(source: Input, tokenizer: Tokenizer, split: FileOffset) -> tuple[int, int | None]:
    """The index of the shard's last file, and how many of that file's documents the shard takes."""
    if not source.reading.max_documents:
        return len(source.files) - 1, None
    last = split
    base = 0
    for chunk in read_chunks(source.files, source.reading, tokenizer, split):
        if chunk.start.file != last.file:
            base = chunk.start.document
        last = chunk.start
    return last.file, last.document + 1 - base
