"""The run that a command goes on from: its own on a resume, or its parent in a branch. This imports torch late."""

import glob
import os
import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from argonne.checkpoint.format import Origin, list_checkpoints
from argonne.checkpoint.migrations import without_question
from argonne.console import log, warn
from argonne.data.tokenizer.files import load_tokenizer
from argonne.data.tokenizer.settings import is_same_tokenizer
from argonne.errors import UserError
from argonne.hub import is_dataset
from argonne.job.origin import FREE_IN_MODEL, FROM_SCRATCH_ONLY, find_origin, starting_model
from argonne.model.config import Yarn
from argonne.records import from_dict
from argonne.settings.finetune import TuningOptions, resolve_tuning
from argonne.settings.flags import LENGTHS, Flags, batch_size_of, flag_name, given, group, names, only
from argonne.settings.options import IntervalOptions, ModelOptions, OptimizationOptions, sources_of
from argonne.training.job import Progress, TrainState
from argonne.training.recipe import Recipe, rescaled_batch_size
from argonne.training.run_dir import RunState, cwd_hash
from argonne.training.skipped_steps import first_trained, step_range

if TYPE_CHECKING:
    from argonne.checkpoint.load import Checkpoint

_MODEL = {*names(ModelOptions), "preset", "vocab_size"}

# The settings that a command may repeat, and may not change. The tokenizer, the starting model, the fine-tuning method
# and a resumed run's data can't change either, but are known by their content, so a flag may name them otherwise.
FIXED = {
    "resume": {*_MODEL, *names(OptimizationOptions), "yarn", "branch_from"}.difference(LENGTHS),
    # The optimizer's state is the parent's, and another seed would shuffle the data anew.
    "branch": {*_MODEL, "optimizer", "seed", "chat_template", "add_tokens"}.difference(FREE_IN_MODEL),
}


def find_stored_run(flags: Flags, finetune: bool, may_resume: bool) -> "StoredRun | None":
    out = Path(flags["out"])
    dry_run = flags.get("dry_run")
    if may_resume and list_checkpoints(out):
        from argonne.checkpoint.load import newest_checkpoint

        checkpoint = newest_checkpoint(out, resuming=not dry_run)
        assert checkpoint
        return StoredRun(checkpoint, finetune, branching=False)
    if (out / "final").exists() and not dry_run:
        raise UserError(f"{out} holds a finished model but no checkpoint to go on from. Use another --out.")
    if "branch_from" not in flags:
        return None
    from argonne.checkpoint.load import Checkpoint, locate, newest_checkpoint, verify

    source = flags["branch_from"]
    found = locate(source, check=False)
    if isinstance(found, Path) and not found.exists() and "config" in flags:  # the parent has pruned it
        own_copy = Path(flags["config"]).expanduser().with_name(found.name)
        if own_copy in list_checkpoints(own_copy.parent).values():
            found = locate(own_copy, check=False)
    if isinstance(found, Checkpoint):
        folder = found.path.parent
        if folder == Path(source).expanduser():
            trained = _first_trained(flags, found)
            if trained:
                found = newest_checkpoint(folder, before=trained, resuming=False) or found
            flags["branch_from"] = str(found.path)  # config.yaml must name this step, whatever the parent does next
        return StoredRun(verify(found), finetune, branching=True)
    if not found.exists():
        raise UserError(f"--branch-from {source} does not exist. Give a checkpoint, or a run's folder.")
    raise UserError(
        f"--branch-from needs a checkpoint with its optimizer's state, and {source} has none. "
        f"To start from weights alone, use {_weights_flag(finetune)}."
    )


def _names_checkpoint(given: str, stored: str) -> bool:
    """Whether `given` is that checkpoint or its run's folder. They are compared by name, since they may be gone."""
    checkpoint = Path(stored).expanduser()
    return Path(given).expanduser().resolve() in (checkpoint.resolve(), checkpoint.parent.resolve())


def _first_trained(flags: Flags, checkpoint: "Checkpoint") -> int | None:
    header = checkpoint.header
    return first_trained(flags.get("skip_steps", ()), header.settings.get("skip_steps", ()), header.step)


def _weights_flag(finetune: bool) -> str:
    return "--model" if finetune else "--init-from"


def _identities(data: Any, field: str) -> list[str]:
    return [source.identity for source in getattr(data, field)]


class StoredRun:
    def __init__(self, checkpoint: "Checkpoint", finetune: bool, branching: bool) -> None:
        self.checkpoint = checkpoint
        self.branching = branching
        self.folder = checkpoint.path.parent
        self.weights_flag = _weights_flag(finetune)
        stored, state = without_question(checkpoint.header.settings, checkpoint.header.state)
        self.state = from_dict(TrainState, state)
        self.settings: Flags = {name: tuple(it) if isinstance(it, list) else it for name, it in stored.items()}
        if finetune != (self.state.data.kind == "conversations"):
            other = "train" if finetune else "finetune"
            if branching:
                remedy = f"start from its weights alone with {self.weights_flag}"
                raise UserError(f"{checkpoint.path} is from `{other}`. Use that, or {remedy}.")
            raise UserError(f"{self.folder} holds a run of `{other}`. Use that, or another --out.")

    def refuse(self, difference: str, remedy: str = "leave the setting as it was") -> NoReturn:
        if self.branching:
            raise UserError(
                f"{self.checkpoint.path} is from a run with {difference}, which a branch can't change: it keeps its "
                "parent's tokenizer, shape, optimizer and seed. Drop the flag, or start from its weights alone with "
                f"{self.weights_flag}."
            )
        out = self.folder
        raise UserError(
            f"{out} holds a run with {difference}. To go on with that run, {remedy}. To start over, use another --out. "
            f"There, --branch-from {out} would go on from this run, and {self.weights_flag} {out} would take its "
            "weights alone."
        )

    def inherited(self, changes: Flags) -> Flags:
        """The settings that hold unless the command changes them. A longer context keeps the tokens a step."""
        recipe = self.state.recipe
        flags = sources_of(self.settings) | only(IntervalOptions, self.settings) | given(recipe)
        block_size = changes.get("block_size", recipe.block_size)
        flags["batch_size"] = rescaled_batch_size(recipe.batch_size, recipe.block_size, block_size)
        if self.branching:
            flags.pop("yarn", None)  # it was about the parent's own context
            if self.state.data.val_sources and (flags | changes)["data"] != flags["data"]:
                flags.setdefault("val_data", flags["data"])  # the parent validated on its folders' own splits
        return flags

    def allowed_changes(self, flags: Flags) -> Flags:
        """Refuse a flag that contradicts the run. Returns those that take the place of its settings."""
        fixed = FIXED["branch" if self.branching else "resume"]
        self._compare_settings({name: value for name, value in flags.items() if name in fixed})
        self._compare_method(flags)
        self._compare_tokenizer(flags.get("tokenizer"))
        changes = {name: value for name, value in flags.items() if name not in fixed}
        if not starting_model(flags):
            changes.pop("revision", None)
        if not self.branching:
            self._drop_missing_data(changes)
        if "skip_steps" in changes:
            changes["skip_steps"] = self._with_past_skips(changes)
        return changes

    def _with_past_skips(self, changes: Flags) -> tuple[str, ...]:
        """The given ranges replace only those that are still to come."""
        trained = _first_trained(changes, self.checkpoint)
        if trained:
            remedy = "No earlier one is left, so start a new run"
            if min(list_checkpoints(self.folder), default=trained) < trained:
                remedy = f"To go on from an earlier one, give --branch-from {self.folder}"
            raise UserError(
                f"--skip-steps has step {trained}, which {self.checkpoint.path} is trained on already. {remedy}, "
                "with that --skip-steps and another --out."
            )
        step = self.state.progress.step
        past = [text for text in self.settings.get("skip_steps", ()) if step_range(text).start <= step]
        return tuple(dict.fromkeys([*past, *changes["skip_steps"]]))

    def _compare_settings(self, asked: Flags) -> None:
        header = self.checkpoint.header
        config = header.config
        recipe = self.state.recipe
        values = {"preset": "auto", "vocab_size": config.vocab_size, "yarn": isinstance(config.rope_scaling, Yarn)}
        values |= self.settings | only(ModelOptions, vars(config)) | vars(recipe)
        values["embedding_lr"] = recipe.embedding_lr or recipe.lr * recipe.embedding_lr_multiple
        if "batch_tokens" in asked:
            asked["batch_size"] = batch_size_of({"block_size": recipe.block_size} | asked)
            del asked["batch_tokens"]
        for name, value in asked.items():
            before = values.get(name)
            if value == before or (name, value) == ("preset", "auto") or (header.origin and name in FROM_SCRATCH_ONLY):
                continue
            if before is None:
                self.refuse(f"no {flag_name(name)}")
            if name != "branch_from" or not _names_checkpoint(value, str(before)):
                self.refuse(f"{flag_name(name)} {before}, not {value}")

    def _compare_method(self, flags: Flags) -> None:
        if not only(TuningOptions, flags):
            return
        header = self.checkpoint.header
        now = resolve_tuning(group(TuningOptions, self.settings | flags), header.config, grown=False)
        then = header.tuning
        differing = set(now.unfrozen or ()) ^ set(then.unfrozen or ())
        if "add_tokens" in self.settings:
            differing.difference_update(header.config.vocabulary_matrices)
        if differing or now.lora != then.lora or now.quantize != then.quantize:
            before = [f"{flag_name(name)} {value}" for name, value in only(TuningOptions, header.settings).items()]
            self.refuse(f"another fine-tuning method ({' '.join(before) or 'all the weights'})")

    def _compare_tokenizer(self, source: str | None) -> None:
        if not source or "add_tokens" in self.settings:
            return
        if source == self.settings.get("tokenizer") and not os.path.exists(source):
            return  # the checkpoint has its own copy, so a Hub id needs no network
        if not is_same_tokenizer(load_tokenizer(source), self.checkpoint.header.tokenizer):
            self.refuse(f"another tokenizer than {source}")

    def require_own_files(self, flags: Flags, changes: Flags, data: Any, prepare: Callable[[Flags], Any]) -> None:
        """From another working directory, a relative path that a branch inherits may name other files."""
        state = RunState.read(self.folder)
        if state and state.cwd_hash == cwd_hash():
            return
        for name, field in {"data": "sources", "val_data": "val_sources"}.items():
            expected = _identities(self.state.data, field)
            relative = [item for item in flags.get(name, ()) if not os.path.isabs(os.path.expanduser(item))]
            if name in changes or all(map(is_dataset, relative)) or _identities(data, field) == expected:
                continue
            as_parent_read, _ = prepare(self.settings | {"cache_dir": flags.get("cache_dir")})
            if _identities(as_parent_read, field) != expected:
                words = shlex.join([flag_name(name), *flags[name]])
                raise UserError(
                    f"{self.checkpoint.path} is from a run with {words}, which in {Path.cwd()} gives other text. "
                    f"Give {flag_name(name)} the parent's files, or give {words} to branch on these."
                )

    def _drop_missing_data(self, changes: Flags) -> None:
        """A resume gets past a path that matches nothing, by its token store, but must not store that path."""
        for name in {"data", "val_data"}.intersection(changes, self.settings):
            before = self.settings[name]
            paths = [os.path.expanduser(item) for item in changes[name] if item not in before and not is_dataset(item)]
            missing = [path for path in paths if not os.path.exists(path) and not glob.glob(path, recursive=True)]
            if missing:
                warn(f"no file matches {missing[0]}, so the run keeps its {flag_name(name)} {' '.join(before)}.")
                del changes[name]

    def find_origin(self, flags: Flags) -> Origin | None:
        """Where the run's starting model lies now. It is known by its fingerprint, so it may have moved."""
        from argonne.checkpoint.load import open_origin
        from argonne.interop.bases import kept_base

        header = self.checkpoint.header
        origin = header.origin
        source = starting_model(flags)
        as_before = source == starting_model(self.settings) and flags.get("revision") == self.settings.get("revision")
        if source and not as_before:
            if origin is None:
                self.refuse("no starting model")
            named, _ = find_origin(flags)
            if named.fingerprint != origin.fingerprint:
                self.refuse(f"another starting model: {origin.source}, not {source}")
            return named
        if origin and header.tuning.unfrozen is not None:
            place, _ = open_origin(origin, self.folder, check=True)
            if place != str(kept_base(Path(flags["out"]), origin.fingerprint)):
                return replace(origin, source=place)
        return origin

    def change_length(self, new: Recipe) -> Progress:
        """Where a resume goes on. Extending a wsd run rewinds it to the start of its decay, if that was saved."""
        from argonne.checkpoint.load import newest_checkpoint

        out = self.folder
        old = self.state.recipe
        step = self.state.progress.step
        start = old.decay_start
        if new.steps < step:
            raise UserError(f"{out} is at step {step}, beyond {new.steps}. Ask for more, or use another --out.")
        if old.lr_schedule == "wsd" and step > start and new.steps > old.steps and start in list_checkpoints(out):
            earlier = newest_checkpoint(out, before=start + 1, resuming=False)
            if earlier and earlier.header.step == start:
                log(f"Extending from {old.steps} to {new.steps} steps, from step {start}, where the decay began.")
                self.checkpoint = earlier
                return from_dict(Progress, earlier.header.state["progress"])
        if new.steps != old.steps:
            log(
                f"Going on to {new.steps} steps instead of {old.steps}, on the schedule for the new total. "
                f"The lr jumps {self.describe_lr(new)}."
            )
        return self.state.progress

    def describe_lr(self, new: Recipe) -> str:
        step = self.state.progress.step
        return f"from {self.state.recipe.lr_at(max(step, 1)):.3g} at step {step} to {new.lr_at(step + 1):.3g}"
