"""`--branch-from`: a new run that goes on from another's checkpoint.

The branch begins by copying that checkpoint into its own folder, under its own settings. From then on it is a resumed
run like any other, and needs none of its parent's files.
"""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from argonne.checkpoint.format import Header, read_log
from argonne.checkpoint.load import Checkpoint, locate, verify
from argonne.checkpoint.save import copy_checkpoint
from argonne.console import log
from argonne.data.chat.conversations import Conversations
from argonne.data.corpus import Corpus
from argonne.data.loader import Cursor, Dataset, val_caps
from argonne.data.options import DEFAULT_EVAL_TOKENS
from argonne.data.tokenizer.settings import with_longer_context
from argonne.errors import UserError
from argonne.files import write_text
from argonne.job.new_run import ResolvedConfig, adjusted, count_steps, sources_of
from argonne.job.resume import Conflict, checked_header, prepare_again
from argonne.planner.hardware import Hardware
from argonne.planner.plan import Plan
from argonne.records import from_dict
from argonne.settings.flags import LENGTHS, Flags, batch_size_of, flag_name, given, group, layered, only
from argonne.settings.options import IntervalOptions, MachineOptions
from argonne.training.divergence import SpikeDetector
from argonne.training.job import Job, Progress, TrainState
from argonne.training.recipe import Recipe, rescaled_batch_size

Data = Corpus | Conversations

_FREE_IN_MODEL = ("block_size", "dropout", "rope_theta", "yarn")
# The optimizer's state is the parent's, and another seed would shuffle the data anew.
_FREE = {*_FREE_IN_MODEL, *Recipe.__dataclass_fields__, "batch_tokens", "branch_from"} - {"optimizer", "seed"}


def from_parent(flags: Flags, finetune: bool) -> ResolvedConfig:
    """The parent's settings under the flags, and its checkpoint with the progress that the branch starts from."""
    parent = _open_parent(flags["branch_from"], finetune)
    state = from_dict(TrainState, parent.header.state)
    header = _checked_parent(flags, parent, state, finetune)
    old, inherited = state.recipe, sources_of(header.settings) | only(IntervalOptions, header.settings)
    inherited.pop("yarn", None)  # it was about the parent's own context
    if state.data.val_sources and list((inherited | flags)["data"]) != list(inherited["data"]):
        inherited.setdefault("val_data", inherited["data"])  # the parent validated on its folders' own splits
    block_size = flags.get("block_size", old.block_size)
    batch_size = rescaled_batch_size(old.batch_size, old.block_size, block_size)
    own, flags = flags, layered(inherited | given(old) | {"batch_size": batch_size}, flags)
    flags["batch_size"] = batch_size_of(flags)

    config = adjusted(header.config, {name: own[name] for name in _FREE_IN_MODEL if name in own}, yarn_by_default=True)
    if config.block_size > header.config.block_size:
        header = replace(header, tokenizer=with_longer_context(header.tokenizer, config.block_size))
    data, origins = _branch_data(flags, header, state)
    progress = _starting_progress(state, data, origins, block_size, flags["batch_size"])
    recipe = group(Recipe, flags | {"steps": count_steps(flags, data, progress)})
    if recipe.steps <= (step := header.step):
        length = next((flag_name(name) for name in LENGTHS if name in own), "--steps")
        raise UserError(
            f"{parent.path} is at step {step}, after {progress.tokens:,} tokens, so the branch has nothing left to "
            f"train. Give a larger {length}, which counts from the parent's start."
        )
    if recipe.lr_schedule == "wsd" and recipe.decay_start < step and "decay_share" not in own:
        already_decaying = old.lr_schedule == "wsd" and old.decay_start < step
        recipe = recipe if already_decaying else replace(recipe, decay_share=1 - step / recipe.steps)
    log(
        f"Branching from {parent.path}. The lr goes from {old.lr_at(max(step, 1)):.3g} at step {step} "
        f"to {recipe.lr_at(step + 1):.3g}."
    )
    start = replace(parent, header=replace(header, config=config, state=header.state | {"progress": asdict(progress)}))
    return ResolvedConfig(
        flags, config, recipe, header.tokenizer, data, header.tuning, header.origin, checkpoint=start, branching=True
    )


def _open_parent(source: str, finetune: bool) -> Checkpoint:
    found = locate(source, check=False)
    if isinstance(found, Checkpoint):
        return verify(found)
    if not found.exists():
        raise UserError(f"--branch-from {source} does not exist. Give a checkpoint, or a run's folder.")
    raise UserError(
        f"--branch-from needs a checkpoint with its optimizer's state, and {source} has none. "
        f"To start from weights alone, use {'--model' if finetune else '--init-from'}."
    )


def _checked_parent(flags: Flags, parent: Checkpoint, state: TrainState, finetune: bool) -> Header:
    weights_alone = f"start from its weights alone with {'--model' if finetune else '--init-from'}"
    if finetune != (state.data.kind == "conversations"):
        raise UserError(f"{parent.path} is from `{'train' if finetune else 'finetune'}`. Use that, or {weights_alone}.")
    fixed = {name: value for name, value in flags.items() if name not in _FREE}
    try:
        header = checked_header(fixed, parent, state.recipe)
    except Conflict as conflict:
        raise UserError(
            f"{parent.path} is from a run with {conflict.difference}, which a branch can't change. "
            f"Drop the flag, or {weights_alone}."
        ) from None
    for name in ("chat_template", "add_tokens"):
        if name in flags and flags[name] not in (stored := header.settings.get(name), tuple(stored or ())):
            raise UserError(f"a branch keeps its parent's tokenizer. Drop {flag_name(name)}, or {weights_alone}.")
    return header


def _branch_data(flags: Flags, header: Header, state: TrainState) -> tuple[Data, list[int | None]]:
    """The data, and for each source its index among the parent's, if it is one of them.

    Such a source holds out what it did before, whatever its new weight. Else its order would change, and text would
    cross between training and validation.
    """
    old, eval_tokens = state.data, header.settings.get("eval_tokens", DEFAULT_EVAL_TOKENS)
    caps = val_caps(old.weights, 0 if old.val_sources else eval_tokens, old)
    known: dict[str, Any] = {"val_caps": caps}
    if list(flags["data"]) != header.settings["data"]:  # else a mistyped name would get the parent's token store
        known = {"sources": (), "val_caps": ()}
    if list(flags.get("val_data", ())) != header.settings.get("val_data", []):
        known["val_sources"] = ()
    data = prepare_again(flags, header.tokenizer, replace(old, **known), flags["block_size"])

    new_caps = val_caps(data.weights, 0 if data.val_sources else flags.get("eval_tokens", DEFAULT_EVAL_TOKENS), data)
    wanted = tuple(
        next((cap for before, cap in zip(old.sources, caps, strict=True) if _may_be_same(before, source)), new_cap)
        for source, new_cap in zip(data.sources, new_caps, strict=True)
    )
    if wanted != new_caps:
        data = prepare_again(flags, header.tokenizer, replace(data, val_caps=wanted), flags["block_size"])
    indices = {source.identity: index for index, source in enumerate(old.sources)}
    return data, [indices.get(source.identity) for source in data.sources]


def _may_be_same(one: Dataset, other: Dataset) -> bool:
    """A stream's identity depends on how much it holds out, so its files and its name count too."""
    return any(vars(one).get(name, one) == vars(other).get(name) for name in ("identity", "files", "name"))


def _starting_progress(
    state: TrainState, data: Data, origins: list[int | None], block_size: int, batch_size: int
) -> Progress:
    progress, old = state.progress, state.recipe
    before = progress.cursor["sources"] if progress.cursor else [{} for _ in state.data.sources]
    places = [{} if index is None else _rescaled(before[index], old.block_size, block_size) for index in origins]
    for source, index, place in zip(data.sources, origins, places, strict=True):
        where = (
            "is new, and is read from its start" if index is None else f"goes on from epoch {source.epochs(place):.2f}"
        )
        # Copies of what a new source holds out leave this one, and another count of sequences shuffles otherwise.
        resized = index is not None and source.train_tokens != state.data.sources[index].train_tokens
        log(f"{source.name} {where}{', shuffled anew since its training part has changed' if resized else ''}.")
    tokens = [place.get("tokens", 0) for place in places]
    same_data = (origins, data.shares, block_size) == (list(range(len(before))), state.data.shares, old.block_size)
    if not same_data:  # the loss has a new level, which is no spike
        progress = replace(progress, cursor={"sources": places, "mixed_from": tokens}, health=SpikeDetector())
    if not same_data or batch_size != old.batch_size:
        steps_read = sum(tokens) / data.train_tokens * data.sequences_per_epoch(block_size) / batch_size
        progress = replace(progress, epoch_zero=progress.step - steps_read)
    return progress


def _rescaled(place: Cursor, old_block_size: int, block_size: int) -> Cursor:
    """The same share of the epoch, in sequences of another length."""
    return place | {key: place[key] * old_block_size // block_size for key in ("rows", "used") if key in place}


def parent_layout(
    resolved: ResolvedConfig, options: MachineOptions, hardware: Hardware
) -> tuple[Plan | None, MachineOptions]:
    """The parent's plan if it suits the branch, since another rounds differently, and the options for a new one."""
    assert resolved.checkpoint
    header, recipe = resolved.checkpoint.header, resolved.recipe
    plan, old = from_dict(Plan, header.state["plan"]), from_dict(Recipe, header.state["recipe"])
    if plan.device != hardware.kind or not {"bf16": hardware.bf16, "fp8": hardware.fp8}.get(plan.precision, True):
        return None, options
    stored = header.settings | vars(plan) | {"workers": plan.workers, "device": options.device}
    suits = (
        (old.batch_size, old.block_size) == (recipe.batch_size, recipe.block_size)
        and all(value in (stored.get(name), "auto") for name, value in given(options).items())
        and (plan.device == "cpu" or plan.workers == len(hardware.memory))
    )
    return plan if suits else None, replace(options, precision=options.precision or plan.precision)


def begin_branch(job: Job, start: Checkpoint) -> Job:
    """Write the branch's first checkpoint, and its ancestors' metrics for the report."""
    folder, step = start.path.parent, start.header.step
    history = [entry for name in ("parent", "metrics") for entry in read_log(folder, name) if entry["step"] <= step]
    write_text(job.folder / "parent.jsonl", "".join(json.dumps(entry) + "\n" for entry in history))
    own = {name: value for name, value in asdict(job).items() if name in TrainState.__dataclass_fields__}
    header = replace(start.header, settings=job.settings, state=start.header.state | own)
    header = replace(header, plugin=job.plugin.record() if job.plugin else None)
    return replace(job, checkpoint=str(copy_checkpoint(start, header, Path(job.out))), parent=str(start.path))
