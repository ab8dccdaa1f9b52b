"""The trained model that a run starts from, and what its flags may change in it. Importing this imports no torch."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from argonne.checkpoint.format import Origin, list_checkpoints
from argonne.checkpoint.migrations import without_question
from argonne.console import log, plural
from argonne.data.chat.conversations import Conversations
from argonne.data.tokenizer import Tokenizer
from argonne.data.tokenizer.files import load_tokenizer
from argonne.data.tokenizer.settings import is_same_tokenizer
from argonne.errors import UserError
from argonne.hub import fetch_folder
from argonne.model.config import EMBEDDING, HEAD, ArgonneConfig, Yarn
from argonne.model.tuning import Tuning
from argonne.settings.flags import Flags, flag_name, only

if TYPE_CHECKING:
    from argonne.interop.saved_model import SavedModel

FROM_SCRATCH_ONLY = ("zero_init", "small_head_init", "embedding_norm")  # an export has these in its weights
FREE_IN_MODEL = ("block_size", "dropout", "rope_theta")  # no weight's shape depends on these, in a rotary model


def starting_model(flags: Flags) -> str | None:
    return flags.get("model") or flags.get("init_from")


def find_origin(flags: Flags) -> tuple[Origin, "SavedModel"]:
    from argonne.checkpoint.load import Checkpoint, locate, open_model
    from argonne.interop.saved_model import fingerprint

    source = str(starting_model(flags))
    revision = flags.get("revision")
    n_head = flags.get("n_head")
    found = locate(source)
    path = found.path if isinstance(found, Checkpoint) else found
    if path.resolve().is_relative_to(Path(flags["out"]).resolve()):
        raise UserError(
            f"{source} lies in --out {flags['out']}, which the new run would write over. Use another --out."
        )
    model = open_model(found if path.exists() else source, revision=revision, n_head=n_head, edited=True)
    if path.exists():
        source = str(path.absolute())
    else:  # the commit, since a branch may move before the run ends
        revision = fetch_folder(source, ["config.json"], revision).name
        source = source.partition("@")[0]
    return Origin(source, revision, n_head, fingerprint(model), model.multimodal, _runs_behind(path)), model


def _runs_behind(model: Path) -> dict[str, Any]:
    """The last `train` and the last `finetune` that made a model, whose hold-outs a new run must respect."""
    from argonne.checkpoint.load import read_checkpoint

    path = model.resolve()
    run = path.parent if path.name.partition(".")[0] in ("final", "adapter") else path
    for checkpoint in list_checkpoints(run).values() or [path]:
        with suppress(UserError, KeyError):  # it is another program's model, or weights alone
            header = read_checkpoint(checkpoint).header
            settings, state = without_question(header.settings, header.state)
            data = state["data"]
            earlier = header.origin.runs if header.origin else {}
            return earlier | {data["kind"]: {"settings": settings, "data": data}}
    return {}


def adjusted(config: ArgonneConfig, flags: Flags, yarn_by_default: bool = False) -> ArgonneConfig:
    """Apply the flags that a trained model allows to change: its dropout, and a rotary model's base and context."""
    free: Flags = {}
    for name, value in only(ArgonneConfig, flags).items():
        if name in FREE_IN_MODEL:
            free[name] = value
        elif name not in FROM_SCRATCH_ONLY and value != getattr(config, name):
            raise UserError(
                f"{flag_name(name)} is {value}, but the starting model's is {getattr(config, name)}. Drop the flag."
            )
    context = config.block_size
    free["block_size"] = asked = max(context, flags.get("block_size", 0))
    if config.classic and asked > context:
        raise UserError(f"--block-size is {asked}, but the model has learned {context} positions.")
    longer = replace(config, **free)
    stretched = longer.rope_theta != config.rope_theta or not isinstance(config.rope_scaling, Yarn | None)
    if asked > context and flags.get("yarn", yarn_by_default and not stretched):
        return replace(longer, rope_scaling=_yarn(config, asked))
    if flags.get("yarn") and not isinstance(config.rope_scaling, Yarn):
        raise UserError(f"--yarn needs a rotary model, and a --block-size beyond its context of {context}.")
    return longer


def _yarn(config: ArgonneConfig, block_size: int) -> Yarn:
    """A model that has YaRN already is stretched from the context that it first had."""
    scaling = config.rope_scaling or Yarn(1.0, config.block_size)
    if not isinstance(scaling, Yarn):
        raise UserError("the starting model has another rotary scaling, which YaRN can't be added to. Drop --yarn.")
    factor = block_size / scaling.original_context
    if factor <= scaling.factor:
        return scaling
    log(f"YaRN stretches the context from {scaling.original_context:,} to {block_size:,} tokens.")
    return replace(scaling, factor=factor, attention_factor=Yarn(factor, block_size).attention_factor)


def own_tokenizer(model: "SavedModel", flags: Flags) -> Tokenizer:
    source = flags.get("tokenizer")
    named = load_tokenizer(source) if source else None
    tokenizer = model.tokenizer or named
    if tokenizer is None:
        raise UserError("the starting model has no tokenizer with it. Name its tokenizer with --tokenizer.")
    if named and not is_same_tokenizer(named, tokenizer):
        raise UserError(f"--tokenizer {source} is not the one that the starting model learned. Drop the flag.")
    if tokenizer.vocab_size > model.config.vocab_size:
        raise UserError(
            f"the tokenizer has {tokenizer.vocab_size} tokens, and the model only {model.config.vocab_size}."
        )
    return tokenizer


def with_untrained_tokens(tuning: Tuning, model: "SavedModel", data: Conversations, tokenizer: Tokenizer) -> Tuning:
    """Also train the rows of the labelled tokens that a frozen head could never produce."""
    from argonne.model.token_rows import untrained_tokens

    head = EMBEDDING if model.config.tie_embeddings else HEAD
    if tuning.trains(head):
        return tuning
    ids = untrained_tokens(model.weights[head], data.labelled_ids())
    if ids:
        shown = " ".join(repr(tokenizer.decode([id_])) for id_ in ids[:5]) + " ..." * (len(ids) > 5)
        count = plural(len(ids), "token")
        log(f"training the rows of {count} that the answers have and the model never learned: {shown}")
    return replace(tuning, token_ids=ids)
