"""`--branch-from`: a new run that goes on from another's checkpoint.

The branch begins by copying that checkpoint into its own folder, under its own settings. From then on it is a resumed
run like any other, and needs none of its parent's files.
"""

import json
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from argonne.checkpoint.logs import read_log
from argonne.console import log
from argonne.data.loader import Cursor
from argonne.data.options import DATA_VERSION
from argonne.data.tokenizer import Tokenizer
from argonne.errors import UserError
from argonne.files import write_text
from argonne.job.data import Data, parent_data, prepare_data
from argonne.job.migrations import branch_by_place
from argonne.job.stored import StoredRun
from argonne.settings.flags import LENGTHS, Flags, batch_size_of, flag_name
from argonne.training.divergence import SpikeDetector
from argonne.training.job import Job, Progress, TrainState
from argonne.training.recipe import Recipe


def branch_data(flags: Flags, tokenizer: Tokenizer, parent: StoredRun) -> tuple[Data, Progress]:
    """The data, and the place in it that the branch starts from."""
    known: Any = parent.state.data
    data = None
    if known.holdout is None:
        data = branch_by_place(flags, parent.settings, known, partial(prepare_data, tokenizer=tokenizer))
    if data is None:
        if flags["data"] != parent.settings["data"]:  # else a mistyped name would get the parent's token store
            known = replace(known, sources=(), version=DATA_VERSION)
        if flags.get("val_data") != parent.settings.get("val_data"):
            known = replace(known, val_sources=())
        old = parent_data(parent.state.data, parent.settings, flags, tokenizer)
        data, _ = prepare_data(flags, tokenizer, known=replace(known, val_caps=()), parent=old)
    if flags.get("val_data") == parent.settings.get("val_data"):  # its items belong to the parent's sources
        data = replace(data, paired=known.paired and flags["data"] == parent.settings["data"])
    return data, _starting_progress(parent.state, data, flags["block_size"], batch_size_of(flags))


def _starting_progress(parent: TrainState, data: Data, block_size: int, batch_size: int) -> Progress:
    progress = parent.progress
    old = parent.recipe
    identities = [source.identity for source in parent.data.sources]
    places: list[Cursor] = []
    for source in data.sources:
        if source.identity not in identities:
            log(f"{source.name} is new, and is read from its start.")
            places.append({})
            continue
        index = identities.index(source.identity)
        place = dict(progress.cursor["sources"][index] if progress.cursor else {})
        for key in place.keys() & {"rows", "used"}:  # the same share of the epoch, in sequences of another length
            place[key] = place[key] * old.block_size // block_size
        places.append(place)
        # Another hold-out changes the count of sequences, and so their order.
        resized = source.train_tokens != parent.data.sources[index].train_tokens
        shuffled = ", shuffled anew since its training part has changed" if resized else ""
        log(f"{source.name} goes on from epoch {source.epochs(place):.2f}{shuffled}.")

    tokens = [place.get("tokens", 0) for place in places]
    same_mix = [source.identity for source in data.sources] == identities and data.shares == parent.data.shares
    if not same_mix or block_size != old.block_size:  # the loss has a new level, which is no spike
        progress = replace(progress, cursor={"sources": places, "mixed_from": tokens}, health=SpikeDetector())
    elif batch_size == old.batch_size:
        return progress
    steps_read = sum(tokens) / data.train_tokens * data.sequences_per_epoch(block_size) / batch_size
    return replace(progress, epoch_zero=progress.step - steps_read)


def with_cool_down(recipe: Recipe, parent: StoredRun, changes: Flags) -> Recipe:
    """A wsd decay that would have begun before the branch begins at it instead, unless the parent was in one."""
    path = parent.checkpoint.path
    old = parent.state.recipe
    progress = parent.state.progress
    step = progress.step
    if recipe.steps <= step:
        length = next((name for name in LENGTHS if name in changes), "steps")
        raise UserError(
            f"{path} is at step {step}, after {progress.tokens:,} tokens, so the branch has nothing left to "
            f"train. Give a larger {flag_name(length)}, which counts from the parent's start."
        )
    if recipe.steps != old.steps:  # else the schedule is the parent's, step for step
        recipe = _by_tokens(recipe, old, step)
    if _is_decaying(recipe, step) and not _is_decaying(old, step) and "decay_share" not in changes:
        recipe = replace(recipe, decay_share=(recipe.steps - step) / (recipe.steps - recipe.step_shift))
    log(f"Branching from {path}. The lr goes {parent.describe_lr(recipe)}.")
    return recipe


def _by_tokens(recipe: Recipe, old: Recipe, step: int) -> Recipe:
    """Count the parent's part of the schedule in the branch's batches. wsd's shares are of the whole run."""
    start = recipe.warmup_steps if recipe.lr_schedule in ("linear", "cosine") else 0
    taken = max(0, step - start - old.step_shift)
    return replace(recipe, step_shift=old.step_shift + taken * (1 - old.step_tokens / recipe.step_tokens))


def _is_decaying(recipe: Recipe, step: int) -> bool:
    return recipe.lr_schedule == "wsd" and recipe.decay_start < step


def begin_branch(job: Job, parent: StoredRun, progress: Progress) -> Job:
    """Write the branch's first checkpoint, and its ancestors' metrics for the report."""
    from argonne.checkpoint.save import copy_checkpoint  # it imports torch

    history = read_log(parent.folder, "parent") + read_log(parent.folder, "metrics")
    lines = [json.dumps(entry) + "\n" for entry in history if entry["step"] <= progress.step]
    write_text(job.folder / "parent.jsonl", "".join(lines))
    start = parent.checkpoint
    header = replace(
        start.header,
        config=job.config,
        tokenizer=job.tokenizer,
        origin=job.origin,
        settings=job.settings,
        state=asdict(TrainState(job.run_id, job.recipe, job.data, job.plan, job.plan_key, progress)),
        plugin=job.plugin.record() if job.plugin else None,
    )
    return replace(job, checkpoint=str(copy_checkpoint(start, header, job.folder)), parent=str(start.path))
