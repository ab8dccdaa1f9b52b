"""Fitting whole examples into as few rows as will hold them."""

from bisect import bisect_left, insort

import numpy as np

from argonne.data.batch import IGNORE, Batch
from argonne.data.chat.labels import Example
from argonne.data.chat.store import Store
from argonne.errors import UserError


def pack(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Each example's row, by best-fit decreasing: the longest first, each into the fullest row that has room."""
    rows = np.empty(len(lengths), dtype=np.int64)
    rows_with: dict[int, list[int]] = {}  # by their free space
    spaces: list[int] = []  # the keys of `rows_with`, in order; never more than `capacity` of them
    count = 0
    order = np.argsort(-lengths, kind="stable")
    for example, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        place = bisect_left(spaces, length)
        if place == len(spaces):
            row, space = count, capacity
            count += 1
        else:
            space = spaces[place]
            row = rows_with[space].pop()
            if not rows_with[space]:
                del rows_with[space], spaces[place]
        rows[example] = row
        if left := space - length:
            if left not in rows_with:
                insort(spaces, left)
            rows_with.setdefault(left, []).append(row)
    return rows


class PackedRows:
    """Some of a store's examples, packed."""

    def __init__(self, store: Store, chosen: np.ndarray, block_size: int) -> None:
        lengths = store.table["length"][chosen] - 1  # the last token is a target only
        if lengths.max() > block_size:
            raise UserError(f"these conversations were prepared for a larger --block-size than {block_size}.")
        rows = pack(lengths, block_size)
        self._store, self._examples = store, chosen[np.argsort(rows, kind="stable")]
        self._starts = np.concatenate([[0], np.cumsum(np.bincount(rows))])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, row: int) -> list[Example]:
        return [self._store.example(number) for number in self._examples[self._starts[row] : self._starts[row + 1]]]


def places_taken(row: list[Example]) -> int:
    return sum(len(example.ids) - 1 for example in row)


def make_batch(rows: list[list[Example]], block_size: int, pad_id: int) -> Batch:
    """Positions start again at each example, and at the padding."""
    inputs = np.full((len(rows), block_size), pad_id, dtype=np.int64)
    targets, positions = np.full_like(inputs, IGNORE), np.empty_like(inputs)
    for row, examples in enumerate(rows):
        start = 0
        for example in examples:
            end = start + len(example.ids) - 1
            inputs[row, start:end] = example.ids[:-1]
            np.copyto(targets[row, start:end], example.ids[1:], where=example.labelled[1:])
            positions[row, start:end] = np.arange(end - start)
            start = end
        positions[row, start:] = np.arange(block_size - start)
    return Batch(inputs, targets, positions)
