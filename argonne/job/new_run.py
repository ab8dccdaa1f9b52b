"""The model, the data and the recipe of a new run, from its flags and its preset."""

import math
import uuid
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from argonne.checkpoint.format import Origin
from argonne.console import log, plural
from argonne.data.chat.conversations import Conversations, prepare_conversations
from argonne.data.chat.options import ChatOptions
from argonne.data.corpus import Corpus, prepare_corpus
from argonne.data.migrations import DATA_VERSION
from argonne.data.options import DataOptions
from argonne.data.tokenizer import Tokenizer
from argonne.data.tokenizer.files import load_tokenizer
from argonne.data.tokenizer.settings import with_longer_context
from argonne.errors import UserError
from argonne.hub import fetch_folder
from argonne.interop.families import hf_family
from argonne.job.auto import auto_preset
from argonne.model.config import EMBEDDING, HEAD, ArgonneConfig, RopeScaling, Yarn
from argonne.model.tuning import Tuning
from argonne.planner.hardware import Hardware
from argonne.planner.partition import require_parts
from argonne.planner.workload import EditedModel
from argonne.plugin import Plugin
from argonne.settings.finetune import TuningOptions, resolve_tuning
from argonne.settings.flags import LENGTHS, Flags, batch_size_of, flag_name, group, layered, only
from argonne.settings.options import ModelOptions
from argonne.settings.presets import DEFAULTS, continuing, finetuning, preset, under_preset
from argonne.training.job import Progress
from argonne.training.recipe import (
    Recipe,
    batch_size_for,
    embedding_lr_multiple_for,
    longest_warmup_for,
    lr_for,
    rescaled_batch_size,
)

if TYPE_CHECKING:
    from argonne.checkpoint.load import Checkpoint
    from argonne.interop.saved_model import SavedModel

FROM_SCRATCH_ONLY = ("zero_init", "small_head_init", "embedding_norm")  # an export has these in its weights


@dataclass(frozen=True)
class ResolvedConfig:
    """What a run trains and how, once the flags, the preset and any checkpoint have been merged."""

    flags: Flags
    config: ArgonneConfig
    recipe: Recipe
    tokenizer: Tokenizer | None = None  # a dry run needs no data
    data: Corpus | Conversations | None = None
    tuning: Tuning = field(default_factory=Tuning)
    origin: Origin | None = None
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    checkpoint: "Checkpoint | None" = None
    branching: bool = False  # the checkpoint is another run's, and has yet to be copied
    edit: EditedModel | None = None
    plugin: Plugin | None = None  # with the run's arguments
    former_steps: int | None = None  # the run's length, if this command changes it


def sources_of(flags: Flags) -> Flags:
    """The flags that name a run's starting point and its data, which config.yaml stores as they were given."""
    names = "preset", "init_from", "model", "revision", "branch_from", "yarn"
    starts = {name: flags[name] for name in names if name in flags}
    return starts | only(DataOptions, flags) | only(ChatOptions, flags) | only(TuningOptions, flags)


def from_scratch(flags: Flags, hardware: Hardware) -> ResolvedConfig:
    name, given, flags = flags.get("preset", "auto"), flags, under_preset(flags)
    if flags.get("yarn"):
        raise UserError("--yarn extends a trained model's context. Give --branch-from or --init-from, or drop it.")
    # Refuse an impossible shape before the data is read. For `auto`, check the largest model that it could pick.
    trial = layered(auto_preset(flags, 10**13, 1, hardware), flags) if name == "auto" else flags
    require_parts(_config(trial, 1), flags.get("pp", 1), "Lower --pp, or add layers.")
    hf_family(_config(trial, 1))  # and one that could not be exported at the end
    corpus, tokenizer, vocab_size = None, None, flags.get("vocab_size", 32768)
    if "data" in flags or not flags.get("dry_run"):
        corpus, tokenizer = prepare_corpus(group(DataOptions, flags), version=_data_version(flags))
        vocab_size = max(tokenizer.vocab_size, 0 if "tokenizer" in flags else flags.get("vocab_size", 0))
    if name != "auto":
        flags = layered(flags | _default_batch(preset(name), given, corpus), given)
    elif corpus:
        flags = layered(auto_preset(flags, corpus.train_tokens, vocab_size, hardware), flags)
    else:
        raise UserError("the auto preset needs the text to choose a size. Give --data, or a --preset.")
    config = _config(flags, vocab_size)
    recipe = make_recipe(flags, corpus, config, longest_warmup_for(config.n_embd))
    if config.embedding_norm:
        recipe = replace(recipe, embedding_lr_multiple=embedding_lr_multiple_for(recipe.optimizer, config.n_embd))
    return ResolvedConfig(flags, config, recipe, tokenizer, corpus)


def from_model(flags: Flags, finetune: bool) -> ResolvedConfig:
    """Start from a trained model, for `finetune` and `--init-from`. A preset then gives only its recipe."""
    origin, model = find_origin(flags["model" if finetune else "init_from"], flags)
    tied = model.config.tie_embeddings and flags.get("tie_embeddings", True)  # an untied head starts as a copy
    config, tokenizer = adjusted(replace(model.config, tie_embeddings=tied), flags), _own_tokenizer(model, flags)
    require_parts(config, flags.get("pp", 1), "Lower --pp.")
    data: Corpus | Conversations | None = None
    longest_warmup = 100
    tuning, text = Tuning(), replace(group(DataOptions, flags), tokenizer=None, vocab_size=None)
    if finetune:
        method = group(TuningOptions, flags)
        adapters = resolve_tuning(method, config, grown=False).lora is not None
        if method.quantize and not find_spec("bitsandbytes"):  # importing it here would initialise CUDA
            raise UserError("--quantize needs bitsandbytes, which is not installed: pip install bitsandbytes")
        flags = layered(finetuning(config.n_embd, config.block_size, adapters), flags)
        known = tokenizer.vocab_size
        chat, version = group(ChatOptions, flags), _data_version(flags)
        data, tokenizer = prepare_conversations(text, chat, tokenizer, flags["block_size"], version=version)
        config = replace(config, vocab_size=max(config.vocab_size, tokenizer.vocab_size))
        tuning = resolve_tuning(method, config, grown=tokenizer.vocab_size > known)
        if tuning.unfrozen is not None and tied != model.config.tie_embeddings:
            raise UserError("--no-tie-embeddings needs all the weights to train, since a frozen head is the base's.")
        tuning = _with_untrained_tokens(tuning, model, data, tokenizer)
        if (config.rope_scaling, config.rope_theta) == (model.config.rope_scaling, model.config.rope_theta):
            trained_context = min(data.longest_example, config.block_size)  # packed examples each start at position 0
            config = replace(config, block_size=max(model.config.block_size, trained_context))
    else:
        if "data" in flags or not flags.get("dry_run"):
            data, _ = prepare_corpus(text, tokenizer, version=_data_version(flags))
        values = continuing(config.n_embd, model.config.block_size)
        if flags.get("preset", "auto") != "auto":
            chosen, longest_warmup = preset(flags["preset"]), longest_warmup_for(config.n_embd)
            values = only(Recipe, chosen) | {name: chosen[name] for name in LENGTHS if name in chosen}
            values["block_size"] = min(values["block_size"], model.config.block_size)
        flags = layered(values | _default_batch(values, flags, data), flags)
    if config.block_size > model.config.block_size:
        tokenizer = with_longer_context(tokenizer, config.block_size)
    recipe = make_recipe(flags, data, config, longest_warmup)
    if not finetune:
        log(
            f"--init-from takes the weights alone: the run starts at step 0, with a new optimizer ({recipe.optimizer}) "
            "and warm-up, and reads the data from its start. To go on from a checkpoint, use --branch-from."
        )
    return ResolvedConfig(flags, config, recipe, tokenizer, data, tuning, origin)


def _data_version(flags: Flags) -> int:
    return 1 if flags.get("recipe_version") == 1 else DATA_VERSION


def _with_untrained_tokens(tuning: Tuning, model: "SavedModel", data: Conversations, tokenizer: Tokenizer) -> Tuning:
    """Also train the rows of the labelled tokens that a frozen head could never produce."""
    from argonne.model.token_rows import untrained_tokens  # this imports torch

    head = EMBEDDING if model.config.tie_embeddings else HEAD
    if tuning.trains(head) or not (ids := untrained_tokens(model.weights[head], data.labelled_ids(tokenizer))):
        return tuning
    shown = " ".join(repr(tokenizer.decode([id_])) for id_ in ids[:5]) + " ..." * (len(ids) > 5)
    log(f"training the rows of {plural(len(ids), 'token')} that the answers have and the model never learned: {shown}")
    return replace(tuning, token_ids=ids)


def find_origin(source: str, flags: Flags) -> tuple[Origin, "SavedModel"]:
    from argonne.checkpoint.load import Checkpoint, locate, open_model  # these import torch
    from argonne.interop.saved_model import fingerprint

    found, revision, n_head = locate(source), flags.get("revision"), flags.get("n_head")
    path = found.path if isinstance(found, Checkpoint) else found
    if Path(flags["out"]).resolve() in (path.resolve(), *path.resolve().parents):
        raise UserError(
            f"{source} lies in --out {flags['out']}, which the new run would write over. Use another --out."
        )
    model = open_model(found if path.exists() else source, revision=revision, n_head=n_head, edited=True)
    if path.exists():
        source = str(path.absolute())
    else:  # the commit, since a branch may move before the run ends
        source, revision = source.partition("@")[0], fetch_folder(source, ["config.json"], revision).name
    return Origin(source, revision, n_head, fingerprint(model)), model


def make_recipe(
    flags: Flags, data: Corpus | Conversations | None, config: ArgonneConfig, longest_warmup: int
) -> Recipe:
    """The flags, with the rules' lr and warm-up where they have none."""
    flags = DEFAULTS | flags | {"batch_size": batch_size_of(flags)}
    steps = count_steps(flags, data)
    lr = lr_for(flags["optimizer"], config, flags["batch_size"] * flags["block_size"], steps)
    return group(Recipe, {"lr": lr, "warmup_steps": min(longest_warmup, steps // 10)} | flags | {"steps": steps})


def _default_batch(values: Flags, flags: Flags, data: Corpus | Conversations | None) -> Flags:
    """The batch for a preset's `values` under the user's `flags`. `--steps` alone leaves the preset's own."""
    sizes = values["block_size"], (values | flags)["block_size"]
    if "batch_size" in values:
        return {"batch_size": rescaled_batch_size(values["batch_size"], *sizes)}
    epoch = data.train_tokens if data else 0
    lengths = [min(filter(None, (at.get("tokens"), at.get("epochs", 0) * epoch)), default=0) for at in (flags, values)]
    return {"batch_size": batch_size_for(lengths[0] or lengths[1], *sizes)}


def count_steps(flags: Flags, data: Corpus | Conversations | None, progress: Progress | None = None) -> int:
    """The last step. A branch's `progress` includes steps that had another batch or other data."""
    progress, limits = progress or Progress(), [flags["steps"]] if "steps" in flags else []
    rows = data.sequences_per_epoch(flags["block_size"]) if data else None
    if "tokens" in flags:
        limits.append(progress.step + (flags["tokens"] - progress.tokens) / (flags["batch_size"] * flags["block_size"]))
    if "epochs" in flags:  # with no data, a dry run plans for a thousand steps
        limits.append(progress.epoch_zero + flags["epochs"] * rows / flags["batch_size"] if rows else 1000)
    return math.ceil(min(limits))


def _config(flags: Flags, vocab_size: int) -> ArgonneConfig:
    return ArgonneConfig(**only(ModelOptions, flags), vocab_size=vocab_size)


def adjusted(config: ArgonneConfig, flags: Flags, yarn_by_default: bool = False) -> ArgonneConfig:
    """Apply the flags that a trained model allows to change: its dropout, and a rotary model's base and context."""
    free: Flags = {name: flags[name] for name in ("dropout", "rope_theta") if name in flags}
    if not config.classic:
        free["block_size"] = max(config.block_size, flags.get("block_size", 0))
    elif flags.get("block_size", 0) > config.block_size:
        raise UserError(
            f"--block-size is {flags['block_size']}, but the model has learned {config.block_size} positions."
        )
    for name, value in only(ArgonneConfig, flags).items():
        if name not in (*free, "block_size", *FROM_SCRATCH_ONLY) and value != getattr(config, name):
            raise UserError(
                f"{flag_name(name)} is {value}, but the starting model's is {getattr(config, name)}. Drop the flag."
            )
    longer = replace(config, **free)
    stretched = longer.rope_theta != config.rope_theta or isinstance(config.rope_scaling, RopeScaling)
    if longer.block_size > config.block_size and flags.get("yarn", yarn_by_default and not stretched):
        return replace(longer, rope_scaling=_yarn(config, longer.block_size))
    if flags.get("yarn") and not isinstance(config.rope_scaling, Yarn):
        raise UserError(f"--yarn needs a rotary model, and a --block-size beyond its context of {config.block_size}.")
    return longer


def _yarn(config: ArgonneConfig, block_size: int) -> Yarn:
    """A model that has YaRN already is stretched from the context that it first had."""
    if isinstance(scaling := config.rope_scaling, RopeScaling):
        raise UserError("the starting model has Llama 3's rotary scaling, which YaRN can't be added to. Drop --yarn.")
    scaling = scaling or Yarn(1.0, config.block_size)
    if (factor := block_size / scaling.original_context) <= scaling.factor:
        return scaling
    log(f"YaRN stretches the context from {scaling.original_context:,} to {block_size:,} tokens.")
    return replace(scaling, factor=factor, attention_factor=Yarn(factor, block_size).attention_factor)


def _own_tokenizer(model: "SavedModel", flags: Flags) -> Tokenizer:
    named = load_tokenizer(flags["tokenizer"]) if "tokenizer" in flags else None
    if named and model.tokenizer and named.fingerprint != model.tokenizer.fingerprint:
        raise UserError(
            f"--tokenizer {flags['tokenizer']} is not the one that the starting model learned. Drop the flag."
        )
    if (tokenizer := model.tokenizer or named) is None:
        raise UserError("the starting model has no tokenizer with it. Name its tokenizer with --tokenizer.")
    if tokenizer.vocab_size > model.config.vocab_size:
        raise UserError(
            f"the tokenizer has {tokenizer.vocab_size} tokens, and the model only {model.config.vocab_size}."
        )
    return tokenizer
