"""Settings as one flat mapping of what was given, from the command line, a YAML file or keywords."""

import dataclasses
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

from argonne.errors import UserError
from argonne.planner.plan import DEGREES
from argonne.records import from_settings, reject_unknown
from argonne.settings.yaml_file import read_yaml

T = TypeVar("T")
Flags = dict[str, Any]

LENGTHS = ("steps", "epochs", "tokens")
BATCHES = ("batch_size", "batch_tokens")

_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_AT_LEAST_ONE = ("steps", "tokens", "batch_size", "block_size", "workers", *DEGREES, "micro_batch_size", "threads")
_CLUSTER = ("fsdp_group", "network", "gpus_per_node")
_ANY_BYTES = ("data", "val_data", "config", "on_exit")
_SIZES = ("n_layer", "n_head", "n_kv_head", "n_embd", "mlp_width")
_POSITIVE = ("epochs", "batch_tokens", "lr", "embedding_lr", "hang_timeout", "rope_theta", "lora_alpha")


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def names(cls: type) -> list[str]:
    """The names of the flags in a dataclass and in its nested groups."""
    return list(_types(cls))


def _types(cls: type) -> dict[str, Any]:
    types: dict[str, Any] = {}
    for name, hint in get_type_hints(cls).items():
        types |= _types(hint) if isinstance(hint, type) and dataclasses.is_dataclass(hint) else {name: hint}
    return types


def given(options: Any) -> Flags:
    flags: Flags = {}
    for name, value in vars(options).items():
        flags |= given(value) if dataclasses.is_dataclass(value) else {} if value is None else {name: value}
    return flags


def only(cls: type, flags: Mapping[str, Any]) -> Flags:
    return {name: flags[name] for name in names(cls) if name in flags}


def group(cls: type[T], flags: Mapping[str, Any]) -> T:
    """Build `cls` and its nested groups from the flags that they have, checking each value's type."""
    values = {}
    for name, hint in get_type_hints(cls).items():
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            values[name] = group(hint, flags)
        elif name in flags:
            values[name] = flags[name]
    return from_settings(cls, values)


def from_mapping(cls: type, values: Mapping[Any, Any]) -> Flags:
    flags = {str(name).replace("-", "_"): value for name, value in values.items()}
    reject_unknown(flags, names(cls))
    if isinstance(args := flags.get("plugin_args"), Mapping):
        flags["plugin_args"] = [f"{key}={value}" for key, value in args.items()]
    if isinstance(flags.get("time_limit"), int | float):  # seconds
        flags["time_limit"] = str(flags["time_limit"])
    return given(group(cls, flags))


def with_config(cls: type, flags: Flags) -> Flags:
    """Layer the flags over their `--config` file, and check every number's range."""
    if path := flags.get("config"):
        try:
            values = read_yaml(Path(path).expanduser())
            if not isinstance(values, dict | None):
                raise UserError("it must hold `flag: value` lines")
            flags = layered(from_mapping(cls, _with_switches(cls, values or {})), flags)
        except OSError as error:
            raise UserError(f"--config {path} can't be read: {error.strerror}.") from error
        except (RecursionError, UserError) as error:
            raise UserError(f"{path}: {error}") from error
    _check_numbers(flags)
    _check_text(flags)
    return flags


def _with_switches(cls: type, values: dict[str, Any]) -> Flags:
    """Read YAML's words for true and false where a switch is expected. Elsewhere `no` is text."""
    switches = {name for name, hint in _types(cls).items() if hint in (bool, bool | None)}
    return {
        name: _SWITCHES.get(str(value).lower(), value) if name.replace("-", "_") in switches else value
        for name, value in values.items()
    }


def layered(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> Flags:
    """Merge two sets of flags. `upper` wins, and drops the values in `lower` that depended on one it replaces."""

    def changes(name: str) -> bool:
        return name in upper and upper[name] != lower.get(name)

    outdated = {
        *(LENGTHS if any(name in upper for name in LENGTHS) else ()),
        *(BATCHES if any(name in upper for name in BATCHES) else ()),
        *(["n_kv_head"] if "n_head" in upper else ()),
        *(["mlp_width"] if changes("n_embd") else ()),
        *(["mix"] if changes("data") and len(upper["data"]) != len(lower.get("data", ())) else ()),
    }
    if changes("n_experts") and bool(upper["n_experts"]) != bool(lower.get("n_experts")):
        outdated |= {"mlp_width", "experts_per_token"}
    if upper.get("tie_embeddings"):  # an export with the norm folded in could not stay tied
        outdated.add("embedding_norm")
    if "arch" in lower and changes("arch") and "classic" in (lower["arch"], upper["arch"]):
        outdated |= {"n_experts", "experts_per_token", "embedding_norm", "window", "full_attention_every"}
        outdated |= {"n_kv_head", "mlp_width", "qk_norm", "zero_init", "rope_theta", "tie_embeddings"}
    return {name: value for name, value in lower.items() if name not in outdated} | dict(upper)


def batch_size_of(flags: Mapping[str, Any]) -> int:
    """The sequences in a step, from whichever of `--batch-size` and `--batch-tokens` is there."""
    if "batch_tokens" not in flags:
        return flags["batch_size"]
    tokens, block_size = flags["batch_tokens"], flags["block_size"]
    if "batch_size" in flags:
        raise UserError("--batch-size and --batch-tokens both set the batch. Give one of them.")
    if tokens < block_size:
        raise UserError(
            f"--batch-tokens is {tokens}, but one sequence has {block_size}. Raise it, or lower --block-size."
        )
    return round(tokens / block_size)


def _check_text(flags: Flags) -> None:
    """Python passes on a command line's invalid bytes as surrogates, which tokenizers and safetensors refuse."""
    for name, value in flags.items():
        for text in (item for item in (value if isinstance(value, tuple) else [value]) if isinstance(item, str)):
            if name not in _ANY_BYTES and re.search(r"[\ud800-\udfff]", text):
                raise UserError(f"{flag_name(name)} is {text!a}, but must be valid UTF-8.")


def _check_numbers(flags: Flags) -> None:
    for name, value in flags.items():
        if isinstance(value, bool) or not isinstance(value, int | float):
            continue
        if name in ("decay_share", "min_lr_share"):
            fits, rule = 0 <= value <= 1, "between 0 and 1"
        elif name in ("beta1", "beta2", "lora_dropout"):
            fits, rule = 0 <= value < 1, "at least 0 and below 1"
        elif name in (*_AT_LEAST_ONE, *_CLUSTER, *_SIZES, *_POSITIVE):
            fits, rule = value > 0, "above 0"
        else:
            fits, rule = value >= 0, "at least 0"
        if not fits or not math.isfinite(value):
            raise UserError(f"{flag_name(name)} is {value}, but must be {rule}.")
