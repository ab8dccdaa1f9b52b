"""What only the runs and stores of earlier releases need.

A run keeps the `DATA_VERSION` that it began with, as `BatchSource.version` and `ReadOptions.version`. Version 1, of
release 0.1.0, reads all of a folder's splits and a row's padding, and may hold out a copy of a training document.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from argonne.data.store.cache import cached_file
from argonne.data.store.dataset import MemmapDataset
from argonne.data.store.duplicates import Repeats, content_key, find_duplicates, spans_within
from argonne.data.store.tokens import holdout_size


def without_leaks(sources: Sequence[MemmapDataset], cache: Path) -> list[MemmapDataset]:
    """Choose each source's hold-out among distinct documents, and exclude its copies from every source's training."""

    def write(path: Path) -> None:
        own_repeats = [find_duplicates([source.store], cache)[0] for source in sources]
        chosen = list(map(_hold_out, sources, own_repeats))
        pieces = np.concatenate(chosen)[:, 2:]
        arrays = {}
        for index, repeats in enumerate(own_repeats):
            arrays[f"held{index}"] = chosen[index][:, :2]
            arrays[f"untrained{index}"] = _occurrences(repeats, pieces)
        with path.open("wb") as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]

    key = [content_key([source.store for source in sources]), [source.held for source in sources]]
    path = cached_file(cache / "holdouts", key, write)
    result = []
    for index, source in enumerate(sources):
        source = replace(source, spans=(str(path), index))
        held = _total(source.spans_of("held"))
        result.append(replace(source, held=held, copies=_total(source.spans_of("untrained")) - held))
    return result


def _total(spans: np.ndarray) -> int:
    return int(np.diff(spans).sum())


def _hold_out(source: MemmapDataset, repeats: Repeats) -> np.ndarray:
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
    rows = of_first_occurrences(source.store.val_spans(wanted))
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
