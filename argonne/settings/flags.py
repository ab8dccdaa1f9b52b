"""Settings as one flat mapping of what was given, from the command line, a YAML file or keywords."""

import math
import re
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any, TypeVar, get_type_hints

from argonne.errors import UserError
from argonne.planner.plan import DEGREES
from argonne.records import from_settings, reject_unknown
from argonne.settings.yaml_file import read_yaml
from argonne.training.skipped_steps import step_range

T = TypeVar("T")
Flags = dict[str, Any]

LENGTHS = ("steps", "epochs", "tokens")
BATCHES = ("batch_size", "batch_tokens")

_ANY_BYTES = ("data", "val_data", "config", "on_exit")
_SIZES = ("block_size", "n_layer", "n_head", "n_kv_head", "n_embd", "mlp_width")
_LAYOUT = (*DEGREES, "workers", "micro_batch_size", "threads", "fsdp_group", "network", "gpus_per_node")
_POSITIVE = (*LENGTHS, *BATCHES, *_SIZES, *_LAYOUT, "lr", "embedding_lr", "hang_timeout", "rope_theta", "lora_alpha")
# Far beyond any real run's. A slip of a few zeros would otherwise take all the memory, or never reach a first step.
_MOST = {"vocab_size": 10**6, "batch_size": 10**6, "block_size": 10**7}
_MOST_TOKENS_A_STEP = 10**9


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def names(cls: Any) -> list[str]:
    """The names of the flags in a dataclass and in its nested groups."""
    found = []
    for name, hint in get_type_hints(cls).items():
        found += names(hint) if is_dataclass(hint) else [name]
    return found


def given(options: Any) -> Flags:
    flags: Flags = {}
    for name, value in vars(options).items():
        if is_dataclass(value):
            flags |= given(value)
        elif value is not None:
            flags[name] = value
    return flags


def only(cls: type, flags: Flags) -> Flags:
    return {name: flags[name] for name in names(cls) if name in flags}


def group(cls: type[T], flags: Flags) -> T:
    """Build `cls` and its nested groups from the flags that they have, checking each value's type."""
    values = {}
    for name, hint in get_type_hints(cls).items():
        if isinstance(hint, type) and is_dataclass(hint):
            values[name] = group(hint, flags)
        elif name in flags:
            values[name] = flags[name]
    return from_settings(cls, values)


def from_mapping(cls: type, values: Mapping[Any, Any]) -> Flags:
    flags = {str(name).replace("-", "_"): value for name, value in values.items()}
    reject_unknown(flags, names(cls))
    if isinstance(flags.get("plugin_args"), Mapping):
        flags["plugin_args"] = [f"{key}={value}" for key, value in flags["plugin_args"].items()]
    if isinstance(flags.get("time_limit"), int | float):  # seconds
        flags["time_limit"] = str(flags["time_limit"])
    if "skip_steps" in flags:
        flags["skip_steps"] = _as_ranges(flags["skip_steps"])
    return given(group(cls, flags))


def _as_ranges(steps: Any) -> Any:
    """In Python, a step may be a number."""
    if isinstance(steps, list | tuple | range):
        return list(map(_as_ranges, steps))
    return str(steps) if isinstance(steps, int) else steps


def with_config(cls: type, flags: Flags) -> Flags:
    """Layer the flags over their `--config` file, and check every value's range."""
    path = flags.get("config")
    if path:
        flags = layered(_read_config(cls, path), flags)
    for name, value in flags.items():
        for item in value if isinstance(value, tuple) else [value]:
            _check_text(name, item)
        if type(value) in (int, float):
            _check_number(name, value)
    for text in flags.get("skip_steps", ()):
        step_range(text)
    return flags


def _read_config(cls: type, path: str) -> Flags:
    values = read_yaml(path, "--config") or {}
    try:
        if not isinstance(values, dict):
            raise UserError("it must hold `flag: value` lines")
        flags = from_mapping(cls, values)
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    if is_a_run_s_settings(flags) and flags.get("cuda_graphs"):
        del flags["cuda_graphs"]  # there it is the planner's choice, and not the user's
    return flags


def is_a_run_s_settings(settings: Flags) -> bool:
    """Whether these come from a config.yaml that a run wrote."""
    return {"zero_init", "rope_theta", "shard_above"} <= settings.keys()


def layered(lower: Flags, upper: Flags) -> Flags:
    """Merge two sets of flags. `upper` wins, and drops the values in `lower` that depended on one it replaces."""
    changed = {name for name, value in upper.items() if value != lower.get(name)}
    outdated: set[str] = set()
    for alternatives in (LENGTHS, BATCHES):
        if upper.keys() & alternatives:
            outdated.update(alternatives)
    if "n_head" in upper:
        outdated.add("n_kv_head")
    if "n_embd" in changed:
        outdated.add("mlp_width")
    if "data" in changed and len(upper["data"]) != len(lower.get("data", ())):
        outdated.add("mix")
    if "n_experts" in changed and bool(upper["n_experts"]) != bool(lower.get("n_experts")):
        outdated |= {"mlp_width", "experts_per_token"}
    if upper.get("tie_embeddings"):  # an export with the norm folded in could not stay tied
        outdated.add("embedding_norm")
    if "arch" in lower and "arch" in changed and {lower["arch"], upper["arch"]} != {"modern", "fast"}:
        outdated |= {"n_experts", "experts_per_token", "embedding_norm", "window", "full_attention_every"}
        outdated |= {"n_kv_head", "mlp_width", "qk_norm", "zero_init", "rope_theta", "tie_embeddings"}
    return {name: value for name, value in lower.items() if name not in outdated} | upper


def batch_size_of(flags: Flags) -> int:
    """The sequences in a step, from whichever of `--batch-size` and `--batch-tokens` is there."""
    block_size = flags["block_size"]
    tokens = flags.get("batch_tokens") or flags["batch_size"] * block_size
    if tokens > min(_MOST_TOKENS_A_STEP, _MOST["batch_size"] * block_size):
        raise UserError(
            f"a step would have {tokens:,} tokens, but may have at most {_MOST_TOKENS_A_STEP:,}, in at most "
            f"{_MOST['batch_size']:,} sequences. Lower --batch-size or --batch-tokens."
        )
    if "batch_tokens" not in flags:
        return flags["batch_size"]
    if "batch_size" in flags:
        raise UserError("--batch-size and --batch-tokens both set the batch. Give one of them.")
    if tokens < block_size:
        raise UserError(
            f"--batch-tokens is {tokens}, but one sequence has {block_size}. Raise it, or lower --block-size."
        )
    return round(tokens / block_size)


def length_in_tokens(flags: Flags, epoch: int) -> float:
    """The shorter of `--tokens` and `--epochs` of this many tokens. 0 if neither is given."""
    return min(filter(None, (flags.get("tokens"), flags.get("epochs", 0) * epoch)), default=0)


def _check_text(name: str, value: Any) -> None:
    """Python passes on a command line's invalid bytes as surrogates, which tokenizers and safetensors refuse."""
    if isinstance(value, str) and name not in _ANY_BYTES and re.search(r"[\ud800-\udfff]", value):
        raise UserError(f"{flag_name(name)} is {value!a}, but must be valid UTF-8.")


def _check_number(name: str, value: float) -> None:
    if value > _MOST.get(name, math.inf):
        raise UserError(f"{flag_name(name)} is {value:,}, but must be at most {_MOST[name]:,}.")
    if name in ("decay_share", "min_lr_share"):
        fits = 0 <= value <= 1
        rule = "between 0 and 1"
    elif name in ("beta1", "beta2", "lora_dropout"):
        fits = 0 <= value < 1
        rule = "at least 0 and below 1"
    elif name in _POSITIVE:
        fits = value > 0
        rule = "above 0"
    else:
        fits = value >= 0
        rule = "at least 0"
    if not fits or not math.isfinite(value):
        raise UserError(f"{flag_name(name)} is {value}, but must be {rule}.")
