"""Drawing rows from several sources, so that each one's share of the tokens follows its weight."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from argonne.data.batch import Cursor
from argonne.errors import UserError

Row = TypeVar("Row")


def name_sources(groups: Sequence[Sequence[str]]) -> list[str]:
    """What messages and metrics call each group of --data items."""
    names = [group[0] if len(group) == 1 else f"{group[0]} and {len(group) - 1} more" for group in groups]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{repeated[0]} is given twice. Give it once, with the sum of its weights in --mix.")
    return names


def shares(weights: Sequence[float]) -> list[float]:
    """Rounded, so that 3 to 1 and 0.75 to 0.25 are the same mix."""
    return [round(weight / sum(weights), 9) for weight in weights]


def cursors_in(cursor: Cursor | None, sources: int) -> list[Cursor]:
    return list(cursor["sources"]) if cursor else [{} for _ in range(sources)]


def mix(
    sources: Sequence[Iterator[tuple[Row, Cursor]]],
    weights: Sequence[float],
    cursors: Sequence[Cursor],
    tokens_in: Callable[[Row], int],
    block_size: int,
    batch_size: int,
) -> Iterator[tuple[list[Row], Cursor]]:
    """Each batch's rows, and the cursor after them.

    The next row is from the source that is furthest behind. No chance is involved, so shares hold at any time.
    """
    cursors = list(cursors)
    given = [cursor.get("tokens", 0) for cursor in cursors]
    while True:
        rows = []
        for _ in range(batch_size):
            index = min(range(len(sources)), key=lambda index: (given[index] + block_size / 2) / weights[index])
            row, cursor = next(sources[index])
            given[index] += tokens_in(row)
            cursors[index] = cursor | {"tokens": given[index]}
            rows.append(row)
        yield rows, {"sources": list(cursors)}
