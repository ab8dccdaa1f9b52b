"""One store's examples, divided between training and validation."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np

from argonne.data.batch import Cursor
from argonne.data.chat.labels import Example
from argonne.data.chat.packing import PackedRows
from argonne.data.chat.store import Store, open_store
from argonne.data.holdout import holdout_size
from argonne.data.order import Permutation
from argonne.errors import UserError


@dataclass(frozen=True)
class Part:
    """A range of a store's examples, in order of rank."""

    first: int = 0
    examples: int = 0
    tokens: int = 0  # the places that they take in rows
    labels: int = 0


@dataclass(frozen=True)
class Source:
    name: str
    folder: str
    identity: str  # the hash of its examples
    training: Part
    validation: Part

    def open(self) -> Store:
        return open_store(Path(self.folder))

    def packed(self, part: Part, block_size: int) -> PackedRows:
        store = self.open()
        return PackedRows(store, members(store, part), block_size)

    def rows(self, block_size: int, seed: int, cursor: Cursor) -> Iterator[tuple[list[Example], Cursor]]:
        """Endless training rows, each with the cursor that follows it."""
        packed = self.packed(self.training, block_size)
        given = cursor.get("rows", 0)
        for epoch in count(given // len(packed)):
            order = Permutation(len(packed), seed, epoch)
            for place in range(given % len(packed), len(packed)):
                given += 1
                yield packed[order[place]], {"rows": given}


def members(store: Store, part: Part) -> np.ndarray:
    return np.argsort(store.table["rank"], kind="stable")[part.first : part.first + part.examples]


def for_training(name: str, store: Store, cap: int) -> Source:
    """Holds out whole examples of up to `cap` tokens in all, and at least one. With a `cap` of 0, none."""
    total, held = store.index.examples, 0
    if cap:
        if total < 2:
            raise UserError(f"{name} has one example, and one is held out. Give more data, or --val-data.")
        wanted = _fitting(store, holdout_size(store.index.tokens, cap))
        ranks = np.sort(store.table["rank"])
        with_copies = int(np.searchsorted(ranks, ranks[wanted - 1], side="right"))
        held = with_copies if 2 * with_copies <= total else min(wanted, total - 1)  # a copy would leak into training
    return Source(name, str(store.folder), store.index.sha256, _part(store, held, total), _part(store, 0, held))


def for_validation(name: str, store: Store, cap: int) -> Source:
    return Source(name, str(store.folder), store.index.sha256, Part(), _part(store, 0, _fitting(store, cap)))


def _fitting(store: Store, tokens: int) -> int:
    lengths = store.table["length"][members(store, Part(0, store.index.examples))] - 1
    return max(1, int(np.searchsorted(np.cumsum(lengths), tokens, side="right")))


def _part(store: Store, first: int, end: int) -> Part:
    entries = store.table[members(store, Part(first, end - first))]
    return Part(first, len(entries), int(entries["length"].sum()) - len(entries), int(entries["labels"].sum()))
