"""`--skip-steps`. A skipped step keeps its number and its batch, so every other step has the batch that it had."""

import re
from collections.abc import Iterable, Sequence

from argonne.errors import UserError


def step_range(text: str) -> range:
    match = re.fullmatch(r"(\d{1,15})(?:-(\d{1,15}))?", text)
    if match:
        first, last = map(int, match.groups(default=match[1]))
        if 1 <= first <= last:
            return range(first, last + 1)
    raise UserError(f"--skip-steps has {text!r}, but takes FIRST-LAST or one step, counted from 1, such as 154-157.")


def is_skipped(step: int, ranges: Iterable[str]) -> bool:
    return any(step in step_range(text) for text in ranges)


def first_trained(asked: Iterable[str], skipped: Sequence[str], last_step: int) -> int | None:
    """The first step in `asked` that a run has trained on, if it has got to `last_step` and passed over `skipped`."""
    past = (step for steps in map(step_range, asked) for step in range(steps.start, min(steps.stop, last_step + 1)))
    return min((step for step in past if not is_skipped(step, skipped)), default=None)
