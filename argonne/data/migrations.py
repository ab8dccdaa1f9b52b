"""What only the runs of earlier releases need: their hold-out, which was a set of places.

A run keeps the `DATA_VERSION` that it began with, as `BatchSource.version` and `ReadOptions.version`. Version 1, of
release 0.1.0, reads all of a folder's splits and a row's padding, and may hold out a copy of a training document.
Version 2 leaves out the copies in the run's own sources.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Literal

import numpy as np

from argonne.data import stream
from argonne.data.loader import BatchSource, Cursor, Dataset, Rows, first_tokens
from argonne.data.readers.documents import Chunk, FileOffset, read_chunks
from argonne.data.store.cache import cached_arrays, load_arrays
from argonne.data.store.dataset import MemmapDataset
from argonne.data.store.duplicates import Repeats, content_key, find_duplicates, spans_within
from argonne.data.store.inputs import Input
from argonne.data.store.tokenize import encode, encode_all, in_batches
from argonne.data.store.tokens import VAL_SPANS, TokenStore, holdout_size
from argonne.data.stream import PLANNING_CHARS, SavedOffset, StreamingDataset, Unfinished
from argonne.data.tokenizer import Tokenizer
from argonne.errors import UserError

_ALL = 1 << 62

_HeldChunks = Counter[str | bytes]  # by a chunk's content: how many of its first tokens are held out


@dataclass(frozen=True, kw_only=True)
class ReleasedStore(MemmapDataset):
    """It holds out evenly spaced chunks, or its end."""

    kind: Literal["store"] = "store"  # type: ignore[assignment]
    holdout: None = None
    spans: tuple[str, int] | None = None  # if documents repeat: the file of the mix's hold-out, and this source's index

    def held_spans(self, tokenizer: Tokenizer) -> np.ndarray:
        return self._spans_of("held")

    def untrained_spans(self, tokenizer: Tokenizer) -> np.ndarray:
        return self._spans_of("untrained")

    def _spans_of(self, part: str) -> np.ndarray:
        if self.spans is None:
            return _val_spans(self.store, self.held)
        path, index = self.spans
        return load_arrays(Path(path))[f"{part}{index}"]


@dataclass(frozen=True, kw_only=True)
class ReleasedStream(StreamingDataset):
    """It holds out its start."""

    kind: Literal["stream"] = "stream"  # type: ignore[assignment]
    holdout: None = None
    split: SavedOffset  # the chunk in which training starts
    split_tokens: int  # how many tokens of that chunk are held out

    @property
    def start(self) -> FileOffset:
        return FileOffset._make(self.split)

    def held_spans(self, tokenizer: Tokenizer) -> np.ndarray:
        return np.array([[0, self.held]])

    def sample(self, tokenizer: Tokenizer) -> np.ndarray:
        pieces = encode_all(self.chunks_from(self.first, tokenizer), tokenizer, PLANNING_CHARS)
        return np.concatenate(list(first_tokens(pieces, self.held)))

    def train_ids(self, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
        skipped = self.split_tokens
        for ids in encode_all(self.chunks_from(self.split, tokenizer), tokenizer, PLANNING_CHARS):
            yield ids[skipped:]
            skipped = 0

    @stream.with_retries
    def held_chunks(self, tokenizer: Tokenizer) -> _HeldChunks:
        held = _HeldChunks()
        for chunk in self.chunks_from(self.first, tokenizer):
            if self._is_split(chunk):
                held.setdefault(_key(chunk), self.split_tokens)
                break
            held[_key(chunk)] = _ALL
        return held

    def select(
        self, held: _HeldChunks, chunks: list[Chunk], text: stream.Tokenized, rest: Unfinished, tokenizer: Tokenizer
    ) -> tuple[np.ndarray, Unfinished]:
        """Chunks in `held` are skipped wherever they occur. Without any, only the stream's own hold-out is skipped."""
        keep = np.ones(len(text.ids), bool)
        for chunk, (start, end) in zip(chunks, pairwise(text.bounds), strict=True):
            count = held[_key(chunk)] if held else self._is_split(chunk) * self.split_tokens
            keep[start:end][:count] = False
        return np.flatnonzero(keep), rest

    def _is_split(self, chunk: Chunk) -> bool:
        """Line numbers don't count, since release 0.1.0 got them wrong in `{"data": [...]}`."""
        return chunk.start._replace(number=0) == self.start._replace(number=0)


Released = ReleasedStore | ReleasedStream


def released_sequences(
    data: BatchSource, tokenizer: Tokenizer, block_size: int, seed: int, cursors: list[Cursor]
) -> list[Rows]:
    """Streams skip copies of any stream's held-out text as they read. Stores excluded theirs when prepared."""
    held = _HeldChunks()  # the streams share it, and it is complete before any of them is read
    sequences = []
    for source, cursor in zip(data.sources, cursors, strict=True):
        if isinstance(source, ReleasedStream):
            if data.version > 1:
                held |= source.held_chunks(tokenizer)
            sequences.append(source.sequences(tokenizer, block_size, seed, cursor, partial(source.select, held)))
        else:
            sequences.append(source.sequences(tokenizer, block_size, seed, cursor))
    return sequences


def released_sources(
    inputs: Sequence[Input[TokenStore]],
    caps: Sequence[int],
    previous: Sequence[Dataset],
    tokenizer: Tokenizer,
    cache: Path,
    has_duplicates: bool = False,
) -> tuple[Released, ...]:
    """Each source holds out at most its cap of tokens."""
    sources: dict[str, Released] = {}
    for item, cap in zip(inputs, caps, strict=True):
        if item.store:
            sources[item.name] = _store(item.store, item.name, cap, cache)
        else:
            sources[item.name] = _stream(item, tokenizer, cap, cache, previous)
    if has_duplicates:
        stores = [source for source in sources.values() if isinstance(source, ReleasedStore)]
        sources |= {source.name: source for source in _without_leaks(stores, cache)}
    for source in sources.values():
        if source.train_tokens < 1:
            raise UserError(
                f"there is too little text in {source.name} to train on, beside its hold-out. Give more data."
            )
    return tuple(sources.values())


def _stream(
    source: Input, tokenizer: Tokenizer, val_cap: int, cache: Path, previous: Sequence[Dataset]
) -> ReleasedStream:
    """Find where the held-out tokens end in the files."""
    plan = stream.open_stream(source, tokenizer, cache, previous, val_cap)
    if isinstance(plan, ReleasedStream):
        return plan
    tokens = plan.tokens
    distinct = _distinct_share(source, tokenizer) if val_cap and source.reading.version > 1 else 1
    held = holdout_size(round(tokens * distinct), val_cap)
    starts = []  # of each chunk, in the files
    bounds = [0]  # and in tokens
    for batch, following in in_batches(plan.chunks_from(plan.first, tokenizer), PLANNING_CHARS):
        starts += [chunk.start for chunk in batch]
        bounds += [bounds[-1] + end for end in encode(batch, tokenizer).bounds[1:]]
        if following is None:  # everything has been read, so the count is exact
            tokens = bounds[-1]
            held = min(holdout_size(round(tokens * distinct), val_cap), tokens - 1)
        if bounds[-1] > held:
            break
    index = bisect_right(bounds, held) - 1
    last_file, last_documents = stream.end_of_shard(source, tokenizer, starts[index])
    plan = replace(plan, tokens=max(tokens, bounds[-1]), held=held, last_file=last_file, last_documents=last_documents)
    fields = {name: value for name, value in vars(plan).items() if name not in ("kind", "holdout")}
    return ReleasedStream(**fields, split=tuple(starts[index]), split_tokens=held - bounds[index])


def _distinct_share(source: Input, tokenizer: Tokenizer) -> float:
    """The distinct fraction of the first window. It scales the hold-out, whose copies are also lost to training."""
    window, _ = next(in_batches(read_chunks(source.files, source.reading, tokenizer), stream.WINDOW_CHARS))
    return sum({_key(chunk): chunk.size for chunk in window}.values()) / sum(chunk.size for chunk in window)


def _key(chunk: Chunk) -> str | bytes:
    return chunk.content if isinstance(chunk.content, str) else chunk.content.tobytes()


def _store(store: TokenStore, name: str, val_cap: int, cache: Path) -> ReleasedStore:
    counts = store.manifest.counts
    if counts.reserve.is_enough:
        val_cap = min(val_cap, counts.spare_tokens)
    held = holdout_size(counts.tokens, val_cap)
    identity = store.manifest.sha256
    return ReleasedStore(
        name, folder=str(store.folder), identity=identity, tokens=counts.tokens, held=held, cache=str(cache)
    )


def _val_spans(store: TokenStore, tokens: int) -> np.ndarray:
    """[n, 2] starts and ends of evenly spaced validation candidates, which hold `tokens` in all."""
    counts = store.manifest.counts
    if not tokens or not counts.reserve.is_enough:
        return np.array([[counts.tokens - tokens, counts.tokens]])
    candidates = store.memmap(VAL_SPANS).reshape(-1, 2)
    count = -(-tokens * len(candidates) // counts.spare_tokens)
    while True:
        spans = candidates[np.arange(count) * len(candidates) // count]
        totals = np.diff(spans).cumsum()
        if totals[-1] >= tokens:
            break
        count = min(len(candidates), count + count // 16 + 1)
    last = totals.searchsorted(tokens)
    spans[last, 1] -= totals[last] - tokens
    return spans[: last + 1]


def _without_leaks(sources: Sequence[ReleasedStore], cache: Path) -> Iterator[ReleasedStore]:
    """Choose each source's hold-out among distinct documents, and exclude its copies from every source's training."""

    def compute() -> dict[str, np.ndarray]:
        own_repeats = [find_duplicates([source.store], cache)[0] for source in sources]
        chosen = list(map(_hold_out, sources, own_repeats))
        pieces = np.concatenate(chosen)[:, 2:]
        arrays = {}
        for index, repeats in enumerate(own_repeats):
            arrays[f"held{index}"] = chosen[index][:, :2]
            arrays[f"untrained{index}"] = _occurrences(repeats, pieces)
        return arrays

    key = [content_key([source.store for source in sources]), [source.held for source in sources]]
    path = cached_arrays(cache / "holdouts", key, compute)
    spans = load_arrays(path)
    for index, source in enumerate(sources):
        held = _total(spans[f"held{index}"])
        yield replace(source, spans=(str(path), index), held=held, copies=_total(spans[f"untrained{index}"]) - held)


def _total(spans: np.ndarray) -> int:
    return int(np.diff(spans).sum())


def _hold_out(source: ReleasedStore, repeats: Repeats) -> np.ndarray:
    """[n, 5] pieces to hold out: start and end in the store, the document's hash, and start and end in the document."""
    counts = source.store.manifest.counts
    distinct = sum(int(np.diff(bounds)[is_first].sum()) for _, bounds, is_first in repeats.documents())
    tokens = holdout_size(distinct, source.held)

    def of_first_occurrences(candidates: np.ndarray) -> np.ndarray:
        found = []
        for hashes, bounds, is_first in repeats.documents():
            spans, owners = spans_within(candidates, bounds)
            found.append(np.c_[spans, hashes.view(np.int64)[owners], spans - bounds[owners, None]][is_first[owners]])
        return np.concatenate(found)

    wanted = min(counts.spare_tokens, tokens * counts.tokens // distinct) if counts.reserve.is_enough else 0
    rows = of_first_occurrences(_val_spans(source.store, wanted))
    if 2 * _total(rows[:, :2]) < tokens:  # too few candidates, so the end of the distinct text is held out
        last = []
        ahead = distinct - tokens
        for _, bounds, is_first in repeats.documents():
            starts = bounds[:-1][is_first]
            ends = bounds[1:][is_first]
            beyond = np.cumsum(ends - starts) - ahead
            last.append(np.c_[np.maximum(starts, ends - beyond), ends][beyond > 0])
            ahead -= (ends - starts).sum()
        rows = of_first_occurrences(np.concatenate(last))
    lengths = rows[:, 1] - rows[:, 0]
    excess = lengths.cumsum() - tokens
    rows[:, [1, 4]] -= excess.clip(0)[:, None]
    return rows[excess < lengths]


def _occurrences(repeats: Repeats, pieces: np.ndarray) -> np.ndarray:
    """[n, 2] sorted, disjoint spans that cover every copy in a store of pieces: (document hash, start, end)."""
    pieces = pieces[pieces[:, 0].argsort()]
    found = []
    for hashes, bounds, _ in repeats.documents():
        low, high = (pieces[:, 0].searchsorted(hashes.view(np.int64), side) for side in ("left", "right"))
        owners = np.arange(len(hashes)).repeat(high - low)
        matched = low[owners] + np.arange(len(owners)) - owners.searchsorted(owners)
        found.append(np.minimum(bounds[owners, None] + pieces[matched, 1:], bounds[owners + 1, None]))
    spans = np.concatenate(found)
    starts, ends = spans[spans[:, 0].argsort()].T
    ends = np.maximum.accumulate(ends)
    starts[1:] = np.maximum(starts[1:], ends[:-1])
    return np.c_[starts, ends][starts < ends]
