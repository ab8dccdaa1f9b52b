"""From datasets to batches: shuffling, mixing, packing and prefetching.

A sequence of text is up to `block_size` targets and the token before them, so consecutive sequences overlap by one
token and each token is a target once. An end token is put before the very first.
"""

import hashlib
import queue
import struct
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from argonne.batch import IGNORE, Batch
from argonne.data.store.holdout import Holdout
from argonne.data.tokenizer import Tokenizer

T = TypeVar("T")
Cursor = dict[str, Any]  # the data loader's state, as plain JSON: where the next batch starts

_UINT64 = (1 << 64) - 1


class Row(NamedTuple):
    """A training sequence that is counted, and not yet read."""

    read: Callable[[], Any]
    tokens: int
    labelled: int
    files: Callable[[], list[str]]  # the one that each of its tokens came from, or else the source's name


Rows = Iterator[tuple[Row, Cursor]]  # endless, each with the cursor after it


class Dealt(NamedTuple):
    sequences: list[Any]  # one replica's
    labelled: int  # in the whole batch


def deal(rows: list[Row], replica: int, replicas: int) -> Dealt:
    """Read the rows that `Batch.for_replica` would take."""
    return Dealt([row.read() for row in rows[replica::replicas]], sum(row.labelled for row in rows))


@dataclass(frozen=True)
class Consumed:
    """How much of one source has been trained on."""

    tokens: int
    epochs: float


@dataclass(frozen=True)
class Dataset(ABC):
    """One source of a mix."""

    name: str
    holdout: Holdout | None = field(default=None, kw_only=True)  # None in a run of a release, which held out places

    @property
    @abstractmethod
    def train_tokens(self) -> int:
        """The tokens in one epoch, without padding."""

    @abstractmethod
    def sequences(self, tokenizer: Tokenizer, block_size: int, seed: int, cursor: Cursor) -> Rows:
        """The shuffled training sequences from `cursor` on."""

    def epochs(self, cursor: Cursor) -> float:
        return cursor.get("tokens", 0) / self.train_tokens


@dataclass(frozen=True)
class BatchSource(ABC):
    """A weighted mix of datasets, which is all that the trainer sees. Checkpoints store its fields and theirs."""

    sources: tuple[Dataset, ...]
    weights: tuple[float, ...]
    val_sources: tuple[Dataset, ...]  # from --val-data; without it, part of each source is held out
    version: int = field(default=1, kw_only=True)  # the DATA_VERSION that the run began with
    val_caps: tuple[int, ...] = field(default=(), kw_only=True)  # set by --branch-from, to keep the parent's hold-out
    paired: bool = field(default=True, kw_only=True)  # whether as many `val_sources` as `sources` go with them in order

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hash of the content and of how it is read. It doesn't depend on paths."""

    @abstractmethod
    def sequences_per_epoch(self, block_size: int) -> int:
        """The sequences in one pass over the training data. For a stream this is an estimate."""

    @abstractmethod
    def collate(self, sequences: list[Any], block_size: int, end_id: int) -> Batch:
        """Pad sequences with `end_id` and stack them."""

    @abstractmethod
    def decode(self, sequence: Any, tokenizer: Tokenizer) -> str:
        """A sequence's text, as `inspect` shows it."""

    @abstractmethod
    def val_sequences(self, source: Any, tokenizer: Tokenizer, block_size: int) -> Iterable[Any]:
        """One source's validation sequences, in a fixed order."""

    @property
    def streaming(self) -> bool:
        """Whether batches are tokenized during training, in which case one rank should read for all."""
        return False

    @property
    def holdout(self) -> Holdout | None:
        return self.sources[0].holdout

    @property
    def scored_sources(self) -> tuple[Any, ...]:
        return self.val_sources or self.sources

    @property
    def train_tokens(self) -> int:
        return sum(source.train_tokens for source in self.sources)

    @property
    def shares(self) -> list[float]:
        """The normalized weights, rounded so that 3:1 and 0.75:0.25 have the same fingerprint."""
        return [round(weight / sum(self.weights), 9) for weight in self.weights]

    def batches(
        self, tokenizer: Tokenizer, block_size: int, batch_size: int, seed: int, cursor: Cursor | None
    ) -> Iterator[tuple[Batch, Cursor]]:
        """The whole batch of each of `steps`."""
        for rows, after in self.steps(tokenizer, block_size, batch_size, seed, cursor):
            yield self.collate([row.read() for row in rows], block_size, tokenizer.end_id), after

    def steps(
        self, tokenizer: Tokenizer, block_size: int, batch_size: int, seed: int, cursor: Cursor | None
    ) -> Iterator[tuple[list[Row], Cursor]]:
        """Yield each step's rows forever, starting at `cursor`, with the cursor after them.

        Each sequence comes from the source that is furthest behind its weight, so the mix is right at every step.
        """
        cursors = self._cursors(cursor)
        iterators = self.sequences(tokenizer, block_size, seed, cursors)
        tokens = [at.get("tokens", 0) for at in cursors]
        start = (cursor or {}).get("mixed_from", [0] * len(tokens))  # a branch mixes by the tokens since it began

        def served(index: int) -> float:
            return (tokens[index] - start[index] + block_size / 2) / self.weights[index]

        while True:
            rows = []
            for _ in range(batch_size):
                index = min(range(len(tokens)), key=served)
                row, after = next(iterators[index])
                tokens[index] += row.tokens
                cursors[index] = after | {"tokens": tokens[index]}
                rows.append(row)
            yield rows, (cursor or {}) | {"sources": list(cursors)}

    def sequences(self, tokenizer: Tokenizer, block_size: int, seed: int, cursors: list[Cursor]) -> list[Rows]:
        """Each source's endless training sequences."""
        pairs = zip(self.sources, cursors, strict=True)
        return [source.sequences(tokenizer, block_size, seed, at) for source, at in pairs]

    def validation(self, tokenizer: Tokenizer, block_size: int, batch_size: int) -> Iterator[tuple[str, Batch]]:
        """Yield the validation batches, each with its source's name. A source's last batch may be smaller."""
        paired = self.paired and len(self.val_sources) == len(self.sources)
        for index, source in enumerate(self.scored_sources):
            name = (self.sources[index] if paired else source).name
            for sequences in batched(self.val_sequences(source, tokenizer, block_size), batch_size):
                yield name, self.collate(sequences, block_size, tokenizer.end_id)

    def consumed(self, cursor: Cursor) -> dict[str, Consumed]:
        """How much of each source comes before `cursor`."""
        pairs = zip(self.sources, self._cursors(cursor), strict=True)
        return {source.name: Consumed(at.get("tokens", 0), source.epochs(at)) for source, at in pairs}

    def _cursors(self, cursor: Cursor | None) -> list[Cursor]:
        return list(cursor["sources"]) if cursor else [{} for _ in self.sources]


def val_caps(weights: Sequence[float], eval_tokens: int, known: BatchSource | None) -> tuple[int, ...]:
    """The most tokens to hold out of each source: its share of `eval_tokens`, unless a resumed run has its own."""
    if known and len(known.val_caps) == len(weights):
        return known.val_caps
    return tuple(eval_tokens and max(1, int(eval_tokens * (weight / sum(weights)))) for weight in weights)


class Permutation:
    """A shuffle of range(size) that can be indexed anywhere and takes no memory.

    It is a Feistel network over the next power of four, applied repeatedly until the result is below `size`.
    """

    def __init__(self, size: int, *key: int) -> None:
        self._size = size
        self._bits = max(3, ((size - 1).bit_length() + 1) // 2)  # of each half; fewer would shuffle badly
        self._keys = struct.unpack("<8Q", hashlib.blake2b(repr(key).encode()).digest())

    def __getitem__(self, index: int) -> int:
        if not 0 <= index < self._size:
            raise IndexError(index)
        bits = self._bits
        while True:
            left, right = divmod(index, 1 << bits)
            for key in self._keys:
                mixed = (right ^ key) * 0x9E3779B97F4A7C15 & _UINT64
                mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 & _UINT64
                left, right = right, left ^ mixed >> 64 - bits
            index = left << bits | right
            if index < self._size:
                return index


def shuffled_epochs(size: int, seed: int, cursor: Cursor) -> Iterator[tuple[int, int, Cursor]]:
    """Yield (epoch, index, the cursor after it) forever, with range(size) shuffled anew in each epoch."""
    done = cursor.get("rows", 0)  # checkpoints call sequences "rows"
    for epoch in count(done // size):
        order = Permutation(size, seed, epoch)
        for position in range(done % size, size):
            done += 1
            yield epoch, order[position], {"rows": done}


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def map_ahead(function: Callable[[Any], T], items: Iterable, threads: int) -> Iterator[T]:
    """Like `map`, but work on the next `threads` items while the caller uses a result."""
    pending: deque = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()


def first_tokens(arrays: Iterable[np.ndarray], limit: int) -> Iterator[np.ndarray]:
    for ids in arrays:
        yield ids[:limit]
        limit -= len(ids)
        if limit <= 0:
            return


def pack_text(arrays: Iterable[np.ndarray], block_size: int, end_id: int) -> Iterator[np.ndarray]:
    """Concatenate token arrays and cut them into sequences, in order."""
    rest = np.array([end_id])
    for ids in arrays:
        rest = np.concatenate([rest, ids])
        while len(rest) > block_size:
            yield rest[: block_size + 1]
            rest = rest[block_size:]
    if len(rest) > 1:
        yield rest


def collate_text(sequences: list[np.ndarray], block_size: int, end_id: int, document_masks: bool) -> Batch:
    """Shift and pad sequences. With `document_masks`, positions restart after each end token."""
    inputs = np.full((len(sequences), block_size), end_id, dtype=np.int64)
    targets = np.full_like(inputs, IGNORE)
    for index, ids in enumerate(sequences):
        inputs[index, : len(ids) - 1] = ids[:-1]
        targets[index, : len(ids) - 1] = ids[1:]
    if not document_masks:
        return Batch(inputs, targets)
    columns = np.arange(block_size)
    starts = np.zeros_like(inputs)
    starts[:, 1:] = np.where(inputs[:, :-1] == end_id, columns[1:], 0)
    return Batch(inputs, targets, columns - np.maximum.accumulate(starts, axis=1))


class Prefetcher(Iterator[T]):
    """Reads an endless iterator ahead in a background thread, so that loading overlaps with training."""

    def __init__(self, items: Iterator[T], waits_on_close: bool = False) -> None:
        self._waits_on_close = waits_on_close
        self._ready: queue.SimpleQueue[T | Exception] = queue.SimpleQueue()
        self._wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._read, args=[items], daemon=True)

    def __next__(self) -> T:
        if self._thread.ident is None:
            self._thread.start()
            self._wanted.put(True)
        self._wanted.put(True)
        item = self._ready.get()
        if isinstance(item, Exception):
            raise item
        return item

    def close(self) -> None:
        """End the thread, once it has read the item that it was asked for."""
        self._wanted.put(False)
        if self._waits_on_close and self._thread.is_alive():
            self._thread.join()

    def _read(self, items: Iterator[T]) -> None:
        try:
            while self._wanted.get():
                self._ready.put(next(items))
        except Exception as error:
            self._ready.put(error)
