"""Text as a source of sequences, less its hold-out. Checkpoints store the datasets' field names."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from argonne.data.loader import Cursor, Dataset, Row, Rows, first_tokens, shuffled_epochs
from argonne.data.options import BYTES_PER_TOKEN
from argonne.data.scored_text import tokens_within
from argonne.data.store.holdout import Holdout
from argonne.data.store.passage_index import store_candidates, store_passages
from argonne.data.store.passages import spans_of
from argonne.data.store.tokens import TokenStore
from argonne.data.tokenizer import Tokenizer
from argonne.errors import UserError

DatasetT = TypeVar("DatasetT", bound="TextDataset")

_READ_TOKENS = 1 << 21
_GOLDEN = (5**0.5 - 1) / 2  # the fractional parts of its multiples are evenly spread


@dataclass(frozen=True, kw_only=True)
class TextDataset(Dataset):
    """A store or a stream."""

    identity: str  # a hash of the content
    tokens: int  # for a long stream, an estimate
    held: int = 0  # how many of them are scored
    copies: int = 0  # how many others are not trained on, being copies of text that is scored
    left_out: int = 0  # how many passages are in --val-data or --eval-tasks too
    cache: str | None = None  # the cache folder
    holdout: Holdout | None = field(default_factory=Holdout)

    @property
    def train_tokens(self) -> int:
        return self.tokens - self.held - self.copies

    @abstractmethod
    def sample(self, tokenizer: Tokenizer) -> Any:
        """The first ids, from which the held-out ones are taken. They can be sliced."""

    @abstractmethod
    def passages(self, tokenizer: Tokenizer, size: int) -> Iterator[np.ndarray]:
        """Yield all its passages in blocks, in the order of the files."""

    @abstractmethod
    def candidates(self, tokenizer: Tokenizer, holdout: Holdout) -> np.ndarray:
        """The `passages.candidates` of the sample."""

    @abstractmethod
    def train_ids(self, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
        """Yield the training tokens in pieces, in the order of the files."""

    def val_ids(self, tokenizer: Tokenizer, first: int | None) -> Iterable[np.ndarray]:
        """The held-out tokens, or for --val-data the `first` ones."""
        if first:
            return first_tokens(self.train_ids(tokenizer), first)
        if not self.held:
            return []
        ids = self.sample(tokenizer)
        return first_tokens((ids[start:stop] for start, stop in self.held_spans(tokenizer)), self.held)

    def held_spans(self, tokenizer: Tokenizer) -> np.ndarray:
        """One copy of each held-out passage. They come by hash, so that the order of the files changes no score."""
        assert self.holdout
        return _held_spans(self.candidates(tokenizer, self.holdout), self.holdout)

    def holding_out(self: DatasetT, holdout: Holdout, tokenizer: Tokenizer, eval_tokens: int) -> DatasetT:
        """This dataset under `holdout`. None of its text is scored if `eval_tokens` is 0."""
        if holdout == self.holdout:
            return self
        passages = self.candidates(tokenizer, holdout)
        ids = self.sample(tokenizer)
        spans = _held_spans(passages, holdout)
        held = int(np.diff(spans).sum()) if eval_tokens else 0
        if held and len(spans) == 1:  # one is held out however long it is
            held = tokens_within([ids[slice(*spans[0])]], tokenizer, eval_tokens * BYTES_PER_TOKEN)
        untrained = int(passages["tokens"][~holdout.trains_on(passages["hash"])].sum())
        if untrained == len(ids) == self.tokens:
            raise UserError(
                f"all of {self.name} is text that is scored, as --val-data, by --eval-tasks or as the hold-out, so "
                "none of it can be trained on. Give --data other text."
            )
        copies = min(self.tokens - 1, untrained * self.tokens // max(1, len(ids))) - held
        left_out = int(holdout.leaves_out(passages["hash"]).sum())
        return replace(self, holdout=holdout, held=held, copies=copies, left_out=left_out)


def _held_spans(passages: np.ndarray, holdout: Holdout) -> np.ndarray:
    held = passages[holdout.holds_out(passages["hash"])]
    _, firsts = np.unique(held["hash"], return_index=True)
    return spans_of(held[firsts])


@dataclass(frozen=True, kw_only=True)
class MemmapDataset(TextDataset):
    """Sequences from a token store, in an order that depends only on the seed and the epoch."""

    folder: str
    kind: Literal["tokens"] = "tokens"

    @property
    def store(self) -> TokenStore:
        return TokenStore(self.folder)

    def sample(self, tokenizer: Tokenizer) -> Any:
        return self.store.ids()

    def passages(self, tokenizer: Tokenizer, size: int) -> Iterator[np.ndarray]:
        return store_passages(self.store, tokenizer, size, Path(self.cache or ""))

    def candidates(self, tokenizer: Tokenizer, holdout: Holdout) -> np.ndarray:
        return store_candidates(self.store, tokenizer, holdout, Path(self.cache or ""))

    def untrained_spans(self, tokenizer: Tokenizer) -> np.ndarray:
        """[n, 2] starts and ends, in order."""
        assert self.holdout
        if self.train_tokens == self.tokens:
            return np.empty((0, 2), int)
        passages = self.candidates(tokenizer, self.holdout)
        return np.sort(spans_of(passages[~self.holdout.trains_on(passages["hash"])]), axis=0)

    def train_ids(self, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
        ids = _TrainTokens(self, tokenizer)
        for start in range(0, self.train_tokens, _READ_TOKENS):
            yield ids.read(start, min(_READ_TOKENS, self.train_tokens - start))

    def sequences(self, tokenizer: Tokenizer, block_size: int, seed: int, cursor: Cursor) -> Rows:
        ids = _TrainTokens(self, tokenizer)
        total = self.train_tokens

        def read(start: int, length: int) -> np.ndarray:
            sequence = ids.read(start - 1, length + 1)
            if not start:
                sequence[0] = tokenizer.end_id
            return sequence

        def files(start: int, length: int) -> list[str]:
            spans = ids.spans(start, length)
            return [ids.store.file_at(token) or self.name for span in spans for token in range(*span)]

        for epoch, index, after in shuffled_epochs(-(-total // block_size), seed, cursor):
            shift = int(epoch * _GOLDEN % 1 * min(block_size, total))  # each epoch cuts the text in new places
            start = index * block_size
            length = min(block_size, total - start)
            start += shift
            yield Row(partial(read, start, length), length, length, partial(files, start, length)), after


class _TrainTokens:
    """The tokens outside the held-out spans, indexed as one circular array."""

    def __init__(self, source: MemmapDataset, tokenizer: Tokenizer) -> None:
        self.store = source.store
        self._ids = self.store.ids()
        spans = source.untrained_spans(tokenizer)
        self._held = np.append(0, np.diff(spans).cumsum())  # held-out tokens before each segment
        self._ends = np.append(spans[:, 0], source.tokens) - self._held  # each segment's end, in training tokens

    def read(self, start: int, length: int) -> np.ndarray:
        return np.concatenate([self._ids[first:stop] for first, stop in self.spans(start, length)])

    def spans(self, start: int, length: int) -> Iterator[tuple[int, int]]:
        """Where these tokens lie in the store."""
        while length:
            start %= self._ends[-1]
            segment = self._ends.searchsorted(start, "right")
            size = min(length, self._ends[segment] - start)
            first = start + self._held[segment]
            yield first, first + size
            start += size
            length -= size
