"""The settings of a run that has begun. They come from its checkpoint, and a flag that contradicts it is refused."""

import glob
import os
import shlex
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from argonne.checkpoint.format import Header, list_checkpoints
from argonne.checkpoint.load import Checkpoint, newest_checkpoint, open_origin
from argonne.console import log, warn
from argonne.data.chat.conversations import Conversations, prepare_conversations
from argonne.data.chat.options import ChatOptions
from argonne.data.corpus import Corpus, prepare_corpus
from argonne.data.options import DataOptions
from argonne.data.store.tokens import MemmapDataset, is_token_store
from argonne.data.tokenizer import Tokenizer
from argonne.data.tokenizer.files import load_tokenizer
from argonne.errors import UserError
from argonne.hub import is_dataset
from argonne.interop.bases import kept_base
from argonne.job.new_run import FROM_SCRATCH_ONLY, ResolvedConfig, count_steps, find_origin, sources_of
from argonne.model.config import Yarn
from argonne.records import from_dict
from argonne.settings.finetune import TuningOptions, resolve_tuning
from argonne.settings.flags import LENGTHS, Flags, batch_size_of, flag_name, group, layered, only
from argonne.settings.options import IntervalOptions, ModelOptions
from argonne.training.job import TrainState
from argonne.training.recipe import Recipe


def from_checkpoint(flags: Flags, checkpoint: Checkpoint, finetune: bool) -> ResolvedConfig:
    header, state, out = checkpoint.header, from_dict(TrainState, checkpoint.header.state), flags["out"]
    if finetune != (state.data.kind == "conversations"):
        raise UserError(f"{out} holds a run of `{'train' if finetune else 'finetune'}`. Use that, or another --out.")
    header = checked_header(flags, checkpoint, state.recipe)

    stored = sources_of(header.settings) | only(IntervalOptions, header.settings)
    given, flags = flags, layered(stored, _without_untrue(flags, stored))
    data = _same_data(flags, header, state)
    for name in {"data", "val_data"} & set(stored):  # a Hub dataset that wasn't found gets here too, by its store
        if any(is_dataset(item) and item not in stored[name] for item in flags[name]):
            flags[name] = stored[name]

    recipe = state.recipe
    if any(length in given for length in LENGTHS):
        sizes = {"block_size": recipe.block_size, "batch_size": recipe.batch_size}
        recipe = replace(recipe, steps=count_steps(given | sizes, data, state.progress))
    if recipe.steps < header.step:
        raise UserError(f"{out} is at step {header.step}, beyond {recipe.steps}. Ask for more, or use another --out.")
    resolved = ResolvedConfig(
        flags, header.config, recipe, header.tokenizer, data, header.tuning, header.origin, state.run_id, checkpoint
    )
    if recipe.steps == state.recipe.steps:
        return resolved
    checkpoint = _change_length(checkpoint, state.recipe, recipe)
    return replace(resolved, checkpoint=checkpoint, former_steps=state.recipe.steps)


def _without_untrue(flags: Flags, stored: Flags) -> Flags:
    """Drop the flags that a resume gets past, but that would make the stored settings untrue."""
    untrue = {"preset"} if "preset" in stored else set()  # it is the stored one, or `auto`
    if not {"model", "init_from"} & set(flags):
        untrue.add("revision")
    for name in ("data", "val_data"):
        new = [item for item in flags.get(name, ()) if item not in stored.get(name, [item]) and not is_dataset(item)]
        paths = map(os.path.expanduser, new)
        if missing := [path for path in paths if not os.path.exists(path) and not glob.glob(path, recursive=True)]:
            warn(f"no file matches {missing[0]}, so the run keeps its {flag_name(name)} {' '.join(stored[name])}.")
            untrue.add(name)
    return {name: value for name, value in flags.items() if name not in untrue}


class Conflict(UserError):
    """A flag contradicts the run that a checkpoint is from."""

    difference: str


def _refuse(flags: Flags, difference: str, remedy: str = "leave the setting as it was") -> NoReturn:
    out, start = flags["out"], "--model" if "model" in flags else "--init-from"
    conflict = Conflict(
        f"{out} holds a run with {difference}. To go on with that run, {remedy}. To start over, use another --out. "
        f"There, --branch-from {out} would go on from this run, and {start} {out} would take its weights alone."
    )
    conflict.difference = difference
    raise conflict


def checked_header(flags: Flags, checkpoint: Checkpoint, recipe: Recipe) -> Header:
    """Raises a Conflict if the flags contradict the run. The result says where its starting model lies now."""
    _compare_flags(flags, checkpoint.header, recipe)
    return _compare_origin(flags, checkpoint.header, checkpoint.path.parent)


def _compare_flags(flags: Flags, header: Header, recipe: Recipe) -> None:
    fixed = only(ModelOptions, vars(header.config)) | vars(recipe)
    fixed |= {
        "preset": header.settings.get("preset", "auto"),
        "vocab_size": header.settings.get("vocab_size", header.config.vocab_size),
        "embedding_lr": recipe.embedding_lr or recipe.lr * recipe.embedding_lr_multiple,
        "yarn": header.settings.get("yarn", isinstance(header.config.rope_scaling, Yarn)),
    }
    for name in FROM_SCRATCH_ONLY if header.origin else ():
        del fixed[name]
    parent = header.settings.get("branch_from")  # compared by name, since it may be gone
    if "branch_from" in flags and (parent is None or Path(flags["branch_from"]).resolve() != Path(parent).resolve()):
        _refuse(flags, f"--branch-from {parent}" if parent else "no --branch-from")
    if "batch_tokens" in flags:
        flags = flags | {"batch_size": batch_size_of({"block_size": recipe.block_size} | flags)}
    for name, value in fixed.items():
        if name != "steps" and flags.get(name, value) != value and (name, flags[name]) != ("preset", "auto"):
            _refuse(flags, f"{flag_name(name)} {value}, not {flags[name]}")
    if method := only(TuningOptions, flags):
        method = only(TuningOptions, header.settings) | method
        tuning = resolve_tuning(group(TuningOptions, method), header.config, grown=False)
        added = set(header.config.vocabulary_matrices) if "add_tokens" in header.settings else set()
        same = set(tuning.unfrozen or ()) | added == set(header.tuning.unfrozen or ()) | added
        if not same or (tuning.lora, tuning.quantize) != (header.tuning.lora, header.tuning.quantize):
            before = " ".join(
                f"{flag_name(name)} {value}" for name, value in only(TuningOptions, header.settings).items()
            )
            _refuse(flags, f"another fine-tuning method ({before or 'all the weights'})")
    source = flags.get("tokenizer")  # the checkpoint has its own copy, so a Hub id needs no network
    at_hand = source and (source != header.settings.get("tokenizer") or Path(source).exists())
    comparable = at_hand and "add_tokens" not in header.settings
    if comparable and load_tokenizer(flags["tokenizer"]).fingerprint != header.tokenizer.fingerprint:
        _refuse(flags, f"another tokenizer than {source}")


def _compare_origin(flags: Flags, header: Header, run: Path) -> Header:
    """Check the starting model by its fingerprint, so that it may have moved."""
    name = "model" if "model" in flags else "init_from"
    if name in flags and (flags[name], flags.get("revision")) != (
        header.settings.get(name),
        header.settings.get("revision"),
    ):
        if header.origin is None:
            _refuse(flags, "no starting model")
        origin, _ = find_origin(flags[name], flags)
        if origin.fingerprint != header.origin.fingerprint:
            _refuse(flags, f"another starting model: {header.origin.source}, not {flags[name]}")
        return replace(header, origin=origin)
    if header.origin and header.tuning.unfrozen is not None:
        place, _ = open_origin(header.origin, run, check=True)
        if place != str(kept_base(Path(flags["out"]), header.origin.fingerprint)):
            return replace(header, origin=replace(header.origin, source=place))
    return header


def prepare_again(
    flags: Flags, tokenizer: Tokenizer, known: Corpus | Conversations, block_size: int
) -> Corpus | Conversations:
    """The data that the flags name, for a run whose checkpoint has `tokenizer` and `known`."""
    text = replace(group(DataOptions, flags), tokenizer=None, vocab_size=None)
    if isinstance(known, Corpus):
        return prepare_corpus(text, tokenizer, known)[0]
    return prepare_conversations(text, group(ChatOptions, flags), tokenizer, block_size, known)[0]


def _same_data(flags: Flags, header: Header, state: TrainState) -> Corpus | Conversations:
    data = prepare_again(flags, header.tokenizer, state.data, state.recipe.block_size)
    if data.fingerprint != state.data.fingerprint:
        then, now = _data_flags(header.settings), _data_flags(flags)
        causes = [
            f"{flag_name(name)} was {then.get(name, 'not given')}, and is {value} now"
            for name, value in now.items()
            if value != then.get(name) and name not in ("data", "cache_dir")
        ]
        remedy = "leave the setting as it was" if causes else _way_to_the_old_text(state.data)
        causes = causes or ["the content of the files differs"]
        if state.data.train_tokens != data.train_tokens:
            causes.append(f"{state.data.train_tokens} tokens then, and {data.train_tokens} now")
        _refuse(flags, f"other data ({'; '.join(causes)})", remedy)
    return data


def _way_to_the_old_text(data: Corpus | Conversations) -> str:
    """The run's token stores, while they exist, still hold the text as it was."""
    words = []
    for flag, sources in (("--data", data.sources), ("--val-data", data.val_sources)):
        folders = [source.folder for source in sources if isinstance(source, MemmapDataset)]
        if len(folders) < len(sources) or not all(map(is_token_store, folders)):
            return "give it the files as they were"
        words += [flag, *folders] if folders else []
    return f"give it the files as they were, or their tokenized copy: {shlex.join(words)}"


def _data_flags(flags: Flags) -> dict[str, str]:
    """The data flags that were given, with their values as on a command line."""
    values = vars(group(DataOptions, flags)) | vars(group(ChatOptions, flags))
    words = {name: value if isinstance(value, tuple) else [value] for name, value in values.items() if name in flags}
    return {name: " ".join(str(word).removesuffix(".0") for word in value) for name, value in words.items()}


def _change_length(checkpoint: Checkpoint, old: Recipe, new: Recipe) -> Checkpoint:
    """The checkpoint to resume from. Extending a wsd run rewinds it to the start of its decay, if that was saved."""
    out, step, branch = checkpoint.path.parent, checkpoint.header.step, old.decay_start
    if old.lr_schedule == "wsd" and step > branch and new.steps > old.steps and branch in list_checkpoints(out):
        earlier = newest_checkpoint(out, before=branch + 1, resuming=False)
        if earlier and earlier.header.step == branch:
            log(f"Extending from {old.steps} to {new.steps} steps, from step {branch}, where the decay began.")
            return earlier
    log(
        f"Going on to {new.steps} steps instead of {old.steps}, on the schedule for the new total. The lr jumps "
        f"from {old.lr_at(max(step, 1)):.3g} at step {step} to {new.lr_at(step + 1):.3g}."
    )
    return checkpoint
