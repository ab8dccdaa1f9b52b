"""Reading a step's batch again, from the last place in the data that the run recorded before it."""

from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from argonne.checkpoint.load import newest_checkpoint
from argonne.checkpoint.logs import read_log
from argonne.console import throttled
from argonne.data.loader import Cursor, Row
from argonne.data.stream import StreamingDataset
from argonne.errors import UserError
from argonne.job.data import Data, resumed_data
from argonne.job.stored import StoredRun
from argonne.records import from_dict
from argonne.training.job import Progress


class Place(NamedTuple):
    """Where the data stood after a step."""

    step: int
    cursor: Cursor | None


def batches_of(run: StoredRun, step: int) -> list[list[Row]]:
    """The rows of each batch that a step has had. A rollback undid all but the last."""
    places = _places_before(run, step)
    data = _find_data(run)
    recipe = run.state.recipe
    tokenizer = run.checkpoint.header.tokenizer
    log_progress = throttled()
    batches = []
    for place in places:
        steps = data.steps(tokenizer, recipe.block_size, recipe.batch_size, recipe.seed, place.cursor)
        for passed, _ in enumerate(islice(steps, step - 1 - place.step), place.step + 1):
            log_progress(f"reading the data up to step {step}: at {passed}")
        rows, _ = next(steps)
        batches.append(rows)
    return batches


def _places_before(run: StoredRun, step: int) -> list[Place]:
    """One for each time that the run took this step."""
    places: list[Place] = []
    for entry in read_log(run.folder, "cursors"):
        if entry.get("run_id") == run.state.run_id and entry["step"] < step:
            if places and step > entry["undone_to"]:
                places.pop()
            places.append(Place(entry["step"], entry["cursor"]))
    return places or [_unrecorded_place(run, step)]


def _unrecorded_place(run: StoredRun, step: int) -> Place:
    """A checkpoint or the run's start stands in for cursors.jsonl, unless a rollback has skipped batches since."""
    earlier = newest_checkpoint(run.folder, before=step, resuming=False)
    parent = run.settings.get("branch_from")
    if parent and not earlier:
        raise UserError(f"{run.folder} has no record of step {step}. It is a branch of {parent}: inspect that run.")
    progress = from_dict(Progress, earlier.header.state["progress"]) if earlier else Progress()
    if progress.health.rolled_back_at != run.state.progress.health.rolled_back_at:
        raise UserError(f"{run.folder} has skipped batches in a rollback, and has no record of step {step}'s.")
    return Place(progress.step, progress.cursor)


def _find_data(run: StoredRun) -> Data:
    """The run's stores or files where it left them, or else as a resume would find them."""
    if all(map(_is_unchanged, run.state.data.sources)):
        return run.state.data
    try:
        data, _ = resumed_data(run.inherited({}), run.checkpoint.header.tokenizer, run)
    except UserError as error:
        raise UserError(
            f"the data of {run.folder} is no longer as that run left it. Put its files back, and give this command "
            f"where you gave that one. A resume would say: {error}"
        ) from error
    return data


def _is_unchanged(source: Any) -> bool:
    with suppress(UserError):
        if isinstance(source, StreamingDataset):
            return source.is_unchanged
        return source.store.manifest.sha256 == source.identity
    return False
