"""What a run trains and how. New, resumed and branched runs all get there by `resolve_run`."""

import math
import uuid
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from argonne.checkpoint.format import Origin
from argonne.console import log
from argonne.data.chat.conversations import Conversations
from argonne.data.tokenizer import Tokenizer
from argonne.data.tokenizer.settings import with_longer_context
from argonne.errors import UserError
from argonne.interop.families import hf_family
from argonne.job.auto import auto_preset
from argonne.job.branch import branch_data, with_cool_down
from argonne.job.data import Data, data_of_model, prepare_data, resumed_data
from argonne.job.migrations import as_begun
from argonne.job.origin import adjusted, find_origin, own_tokenizer, starting_model, with_untrained_tokens
from argonne.job.stored import StoredRun, find_stored_run
from argonne.model.config import ArgonneConfig
from argonne.model.tuning import Tuning
from argonne.planner.hardware import Hardware
from argonne.planner.partition import require_parts
from argonne.planner.workload import EditedModel
from argonne.plugin import Plugin, PluginRecord
from argonne.settings.finetune import TuningOptions, resolve_tuning
from argonne.settings.flags import LENGTHS, Flags, batch_size_of, flag_name, group, layered, length_in_tokens, only
from argonne.settings.presets import DEFAULTS, config_of, continuing, finetuning, preset, under_preset
from argonne.training.job import Progress
from argonne.training.recipe import (
    Recipe,
    batch_size_for,
    embedding_lr_multiple_for,
    longest_warmup_for,
    lr_for,
    rescaled_batch_size,
)


@dataclass
class Run:
    """`flags` are the user's, over a stored run's settings or a preset's."""

    flags: Flags
    config: ArgonneConfig
    tokenizer: Tokenizer | None = None
    data: Data | None = None  # a dry run needs none
    tuning: Tuning = field(default_factory=Tuning)
    origin: Origin | None = None
    stored: StoredRun | None = None
    progress: Progress = field(default_factory=Progress)
    plugin: Plugin | None = None  # with the run's arguments
    origin_plugin: PluginRecord | None = None  # what the starting model was trained with
    edit: EditedModel | None = None
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])

    def __post_init__(self) -> None:
        """The recipe is the flags, with the rules' lr and warm-up where they have none."""
        flags = DEFAULTS | self.flags
        flags["batch_size"] = batch_size_of(flags)
        flags["steps"] = steps = self._last_step(flags)
        longest_warmup = flags.get("longest_warmup", longest_warmup_for(self.config.n_embd))
        flags.setdefault("warmup_steps", min(longest_warmup, steps // 10))
        flags.setdefault("lr", lr_for(flags["optimizer"], self.config, _batch_tokens(flags), steps))
        if self.config.embedding_norm and not self.origin:
            flags.setdefault("embedding_lr_multiple", embedding_lr_multiple_for(flags["optimizer"], self.config.n_embd))
        self.recipe = group(Recipe, flags)

    def _last_step(self, flags: Flags) -> int:
        """A branch's progress includes steps that had another batch or other data."""
        progress = self.progress
        rows = self.data and self.data.sequences_per_epoch(flags["block_size"])
        limits = [flags.get("steps", math.inf)]
        if "tokens" in flags:
            limits.append(progress.step + (flags["tokens"] - progress.tokens) / _batch_tokens(flags))
        if "epochs" in flags:  # with no data, a dry run plans for a thousand steps
            limits.append(progress.epoch_zero + flags["epochs"] * rows / flags["batch_size"] if rows else 1000)
        return math.ceil(min(limits))

    @property
    def steps_left(self) -> int:
        return self.recipe.steps - self.progress.step

    @property
    def resuming(self) -> bool:
        return self.stored is not None and not self.stored.branching

    @property
    def epochs(self) -> float:
        """The passes over the data by the run's end."""
        assert self.data
        sequences = (self.recipe.steps - self.progress.epoch_zero) * self.recipe.batch_size
        return sequences / self.data.sequences_per_epoch(self.recipe.block_size)


def _batch_tokens(flags: Flags) -> int:
    return flags["batch_size"] * flags["block_size"]


def resolve_run(flags: Flags, finetune: bool, hardware: Hardware) -> Run:
    """Go on from the checkpoint in `--out` or from `--branch-from`. Else start from a trained model or from scratch."""
    plans_a_preset = flags.get("dry_run") and "preset" in flags and "data" not in flags  # and not the run in --out
    stored = find_stored_run(flags, finetune, may_resume=not plans_a_preset)
    if stored:
        return _from_checkpoint(flags, stored)
    if not plans_a_preset:
        flags = as_begun(flags, Path(flags["out"]))
    if starting_model(flags):
        return _from_model(flags, finetune)
    if finetune:
        raise UserError("there is no model to fine-tune. Give --model a checkpoint, a folder or a Hub id.")
    return from_scratch(flags, hardware)


def _from_checkpoint(given: Flags, stored: StoredRun) -> Run:
    header = stored.checkpoint.header
    changes = stored.allowed_changes(given)
    origin = stored.find_origin(given)
    flags = layered(stored.inherited(changes), changes)
    config = adjusted(header.config, changes, yarn_by_default=True)
    tokenizer = header.tokenizer
    if config.block_size > header.config.block_size:
        tokenizer = with_longer_context(tokenizer, config.block_size)
    data, progress = (branch_data if stored.branching else resumed_data)(flags, tokenizer, stored)
    run = Run(flags, config, tokenizer, data, header.tuning, origin, stored, progress)
    if stored.branching:
        prepare = partial(prepare_data, tokenizer=tokenizer, known=stored.state.data)
        stored.require_own_files(flags, changes, data, prepare)
        run.recipe = with_cool_down(run.recipe, stored, changes)
    else:
        run.run_id = stored.state.run_id
        run.progress = stored.change_length(run.recipe)
    return run


def from_scratch(given: Flags, hardware: Hardware) -> Run:
    if given.get("yarn"):
        raise UserError("--yarn extends a trained model's context. Give --branch-from or --init-from, or drop it.")
    for name, value in only(TuningOptions, given).items():
        if value:
            raise UserError(f"{flag_name(name)} freezes a trained model's weights. Give --init-from, or drop it.")
    name = given.get("preset", "auto")
    flags = under_preset(given)
    # Before the data is read, refuse a shape that is impossible or can't be exported. Try auto's largest model.
    trial = config_of(layered(auto_preset(flags, 10**13, 1, hardware), flags) if name == "auto" else flags, 1)
    require_parts(trial, flags.get("pp", 1), "Lower --pp, or add layers.")
    if trial.arch != "fast":
        hf_family(trial)

    data, tokenizer = prepare_data(flags)
    vocab_size = flags.get("vocab_size", 32768)
    if tokenizer:
        vocab_size = max(tokenizer.vocab_size, 0 if "tokenizer" in flags else flags.get("vocab_size", 0))
    if name != "auto":
        defaults = flags | _default_batch(preset(name), given, data)
    elif data:
        defaults = auto_preset(flags, data.train_tokens, vocab_size, hardware)
    else:
        raise UserError("the auto preset needs the text to choose a size. Give --data, or a --preset.")
    flags = layered(defaults, given)
    return Run(flags, config_of(flags, vocab_size), tokenizer, data)


def _from_model(flags: Flags, finetune: bool) -> Run:
    """For `finetune` and `--init-from`. A preset then gives only its recipe."""
    origin, model = find_origin(flags)
    base = model.config
    tied = base.tie_embeddings and flags.get("tie_embeddings", True)  # an untied head starts as a copy
    config = adjusted(replace(base, tie_embeddings=tied), flags)
    tokenizer = own_tokenizer(model, flags)
    require_parts(config, flags.get("pp", 1), "Lower --pp.")
    method = group(TuningOptions, flags)
    tuning = resolve_tuning(method, config, grown=False)
    if tuning.quantize and not find_spec("bitsandbytes"):  # importing it here would initialise CUDA
        raise UserError("--quantize needs bitsandbytes, which is not installed: pip install bitsandbytes")
    if tuning.unfrozen is not None and tied != base.tie_embeddings:
        raise UserError("--no-tie-embeddings needs all the weights to train, since a frozen head is the base's.")

    if finetune:
        flags = layered(finetuning(config.n_embd, config.block_size, bool(tuning.lora)), flags)
    known_tokens = tokenizer.vocab_size
    data, tokenizer = prepare_data(flags, tokenizer, finetune, parent=data_of_model(origin, flags, tokenizer, finetune))
    if isinstance(data, Conversations):
        config = replace(config, vocab_size=max(config.vocab_size, tokenizer.vocab_size))
        tuning = resolve_tuning(method, config, grown=tokenizer.vocab_size > known_tokens)
        tuning = with_untrained_tokens(tuning, model, data, tokenizer)
        if config.rope_scaling == base.rope_scaling and config.rope_theta == base.rope_theta:
            trained_context = min(data.longest_example, config.block_size)  # packed examples each start at position 0
            config = replace(config, block_size=max(base.block_size, trained_context))
    else:
        flags = _under_continuing(flags, base, data, bool(tuning.lora))
    if config.block_size > base.block_size:
        tokenizer = with_longer_context(tokenizer, config.block_size)
    return Run(flags, config, tokenizer, data, tuning, origin, origin_plugin=model.plugin)


def _under_continuing(flags: Flags, base: ArgonneConfig, data: Data | None, adapters: bool) -> Flags:
    """Layer the flags over the defaults for `--init-from`."""
    values = continuing(base.n_embd, base.block_size)
    if flags.get("preset", "auto") != "auto":
        chosen = preset(flags["preset"])
        values = only(Recipe, chosen) | {name: chosen[name] for name in LENGTHS if name in chosen}
        values["block_size"] = min(values["block_size"], base.block_size)
    if adapters:  # they take the optimizer and the lr that they have in a fine-tune
        values |= {"optimizer": "adamw", "lr": finetuning(base.n_embd, base.block_size, adapters)["lr"]}
    flags = DEFAULTS | layered(values | _default_batch(values, flags, data), flags)
    log(
        f"--init-from takes the weights alone: the run starts at step 0, with a new optimizer ({flags['optimizer']}) "
        "and warm-up, and reads the data from its start. To go on from a checkpoint, use --branch-from."
    )
    return flags


def _default_batch(values: Flags, flags: Flags, data: Data | None) -> Flags:
    """The batch for a preset's `values` under the user's `flags`. `--steps` alone leaves the preset's own."""
    sizes = values["block_size"], (values | flags)["block_size"]
    if "batch_size" in values:
        return {"batch_size": rescaled_batch_size(values["batch_size"], *sizes)}
    epoch = data.train_tokens if data else 0
    return {"batch_size": batch_size_for(length_in_tokens(flags, epoch) or length_in_tokens(values, epoch), *sizes)}
