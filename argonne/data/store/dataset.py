"""A token store as a source of sequences. Checkpoints store the dataset's field names."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from argonne.data.loader import Cursor, Dataset, Row, Rows, shuffled_epochs
from argonne.data.store.tokens import TokenStore, holdout_size
from argonne.data.tokenizer import Tokenizer

_READ_TOKENS = 1 << 21
_GOLDEN = (5**0.5 - 1) / 2  # the fractional parts of its multiples are evenly spread


def dataset_of(store: TokenStore, name: str, val_cap: int) -> "MemmapDataset":
    """A store as a source, with at most `val_cap` tokens held out."""
    counts = store.manifest.counts
    if counts.reserve.is_enough:
        val_cap = min(val_cap, counts.spare_tokens)
    held = holdout_size(counts.tokens, val_cap)
    return MemmapDataset(name, str(store.folder), store.manifest.sha256, counts.tokens, held)


@dataclass(frozen=True)
class MemmapDataset(Dataset):
    """Sequences from a token store, in an order that depends only on the seed and the epoch."""

    folder: str
    identity: str  # the hash of its ids
    tokens: int
    held: int  # how many of them are held out
    kind: Literal["store"] = "store"
    copies: int = 0  # tokens that repeat held-out ones, and so are not trained on either
    spans: tuple[str, int] | None = None  # if documents repeat: the file of the mix's hold-out, and this source's index

    @property
    def store(self) -> TokenStore:
        return TokenStore(self.folder)

    @property
    def train_tokens(self) -> int:
        return self.tokens - self.held - self.copies

    def spans_of(self, part: str) -> np.ndarray:
        """[n, 2] spans of the tokens that are "held" out, or that are "untrained": those and their copies."""
        if self.spans is None:
            return self.store.val_spans(self.held)
        path, index = self.spans
        with np.load(path) as arrays:
            return arrays[f"{part}{index}"]

    def train_ids(self, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
        """Yield the training tokens in pieces, in the order of the files."""
        ids = _TrainTokens(self)
        for start in range(0, self.train_tokens, _READ_TOKENS):
            yield ids.read(start, min(_READ_TOKENS, self.train_tokens - start))

    def sequences(self, tokenizer: Tokenizer, block_size: int, seed: int, cursor: Cursor) -> Rows:
        ids = _TrainTokens(self)
        total = self.train_tokens

        def read(start: int, length: int) -> np.ndarray:
            sequence = ids.read(start - 1, length + 1)
            if not start:
                sequence[0] = tokenizer.end_id
            return sequence

        for epoch, index, after in shuffled_epochs(-(-total // block_size), seed, cursor):
            shift = int(epoch * _GOLDEN % 1 * min(block_size, total))  # each epoch cuts the text in new places
            start = index * block_size
            length = min(block_size, total - start)
            yield Row(partial(read, start + shift, length), length, labelled=length), after

    def val_ids(self, tokenizer: Tokenizer, first: int | None) -> Iterator[np.ndarray]:
        """Yield the held-out tokens, or for --val-data the `first` ones."""
        ids = self.store.ids()
        for start, stop in [(0, first)] if first else self.spans_of("held"):
            yield ids[start:stop]


class _TrainTokens:
    """The tokens outside the held-out spans, indexed as one circular array."""

    def __init__(self, source: MemmapDataset) -> None:
        self._ids = source.store.ids()
        spans = source.spans_of("untrained")
        self._held = np.append(0, np.diff(spans).cumsum())  # held-out tokens before each segment
        self._ends = np.append(spans[:, 0], source.tokens) - self._held  # each segment's end, in training tokens

    def read(self, start: int, length: int) -> np.ndarray:
        parts = []
        while length:
            start %= self._ends[-1]
            segment = self._ends.searchsorted(start, "right")
            size = min(length, self._ends[segment] - start)
            first = start + self._held[segment]
            parts.append(self._ids[first : first + size])
            start += size
            length -= size
        return np.concatenate(parts)
