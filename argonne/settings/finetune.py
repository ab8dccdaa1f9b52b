"""The flags that choose a fine-tuning method, and what they mean for a given model. This does not import torch."""

import difflib
import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from tyro.conf import arg

from argonne.errors import UserError
from argonne.interop.families import LLAMA_MODULES, hf_name, rename
from argonne.model.config import EMBEDDING, ArgonneConfig
from argonne.model.tuning import Lora, Tuning
from argonne.records import Given
from argonne.settings.yaml_file import read_yaml

DEFAULT_RANK = 16


@dataclass(frozen=True)
class TuningOptions:
    """What trains in a starting model. With none of these, everything does."""

    lora_rank: Given[int] = None
    """Train LoRA adapters of this rank and freeze the rest; 0 is no LoRA. Other LoRA flags or --quantize imply 16."""
    lora_alpha: Given[float] = None
    """The adapters' output is scaled by alpha / rank. Default: twice the rank."""
    lora_dropout: Given[float] = None
    """Dropout on the adapters' input. Default: 0."""
    lora_targets: Annotated[Given[tuple[str, ...]], arg(metavar="LAYER...")] = None
    """The layers to adapt, by Hugging Face name, such as q_proj v_proj. Default: every linear layer in the blocks."""
    quantize: Given[Literal["nf4", "int8"]] = None
    """Hold the blocks' frozen matrices in 4 or 8 bits (QLoRA). Needs bitsandbytes."""
    unfreeze: Annotated[Given[tuple[str, ...]], arg(metavar="PATTERN...")] = None
    """Train only these: patterns over Hugging Face names, such as 'layers.2[0-9].mlp', or a Spectrum YAML file."""


def resolve_tuning(options: TuningOptions, config: ArgonneConfig, grown: bool) -> Tuning:
    """`grown` says that the tokenizer has new tokens, whose rows must train under every method."""
    if options.quantize and config.n_experts:
        raise UserError("bitsandbytes can't quantize stacked experts, which are most of this model. Drop --quantize.")
    lora = _resolve_lora(options, config)
    if lora is None and not options.unfreeze:
        if options.quantize:
            raise UserError("--quantize applies to frozen weights, and none are. Add --lora-rank or --unfreeze.")
        return Tuning()
    names = _hf_names(config)
    unfrozen = {name for item in options.unfreeze or () for name in _unfrozen_by(item, names)}
    if grown:
        unfrozen |= set(config.vocabulary_matrices)
    if lora:
        _check_fits_adapter(unfrozen, lora, config)
    return Tuning(lora, options.quantize, tuple(name for name in config.parameter_shapes() if name in unfrozen))


def _resolve_lora(options: TuningOptions, config: ArgonneConfig) -> Lora | None:
    details = (options.lora_alpha, options.lora_dropout, options.lora_targets)
    implied = any(detail is not None for detail in details) or (options.quantize and not options.unfreeze)
    rank = DEFAULT_RANK if options.lora_rank is None and implied else options.lora_rank
    if not rank:
        return None
    alpha = 2.0 * rank if options.lora_alpha is None else options.lora_alpha
    targets = _resolve_targets(options.lora_targets or ("all-linear",), config)
    return Lora(rank, alpha, options.lora_dropout or 0.0, targets)


def _resolve_targets(given: Sequence[str], config: ArgonneConfig) -> tuple[str, ...]:
    layers = [layer for layer in config.linear_shapes() if not (config.n_experts and layer.startswith("mlp."))]
    stock = {layer: hf_name(config, layer) for layer in layers}
    chosen: set[str] = set()
    for word in " ".join(given).replace(",", " ").split() or [""]:
        found = {layer for layer in stock if word in _target_names(layer, stock[layer])}
        if not found:
            choices = " ".join(dict.fromkeys(name.rpartition(".")[2] for name in stock.values()))
            raise UserError(
                f"--lora-targets: {word!r} is not a linear layer of each block. Choose from: {choices}. "
                "To train the embedding, the head or the norms as well, name them in --unfreeze."
            )
        chosen |= found
    return tuple(layer for layer in stock if layer in chosen)


def _target_names(layer: str, theirs: str) -> tuple[str, ...]:
    """Llama's names work for GPT-2 too, where they select q, k and v one by one."""
    return "all-linear", theirs, *(name.rpartition(".")[2] for name in (theirs, LLAMA_MODULES[layer]))


def _hf_names(config: ArgonneConfig) -> list[tuple[str, str]]:
    """Pairs of a Hugging Face name and ours. A tied embedding answers to the head's name too."""
    names = [(hf_name(config, name), name) for name in config.parameter_shapes()]
    if config.arch == "fast":  # its export has our names, and Llama's serve too
        names += [(rename(name, LLAMA_MODULES), name) for _, name in names]
    return [*names, ("lm_head.weight", EMBEDDING)] if config.tie_embeddings else names


def _unfrozen_by(item: str, names: list[tuple[str, str]]) -> set[str]:
    if item.lower().endswith((".yaml", ".yml")):
        where, patterns = item, [(pattern, pattern) for pattern in _read_spectrum(item)]
    else:
        where, patterns = "--unfreeze", [(item, _as_expression(item))]
    found: set[str] = set()
    for pattern, expression in patterns:
        try:
            matches = {ours for stock, ours in names if re.search(expression, stock)}
        except re.error as error:
            raise UserError(f"{where}: {pattern!r} is not a regular expression: {error}.") from error
        if not matches:
            closest = difflib.get_close_matches(pattern, dict(names), n=3, cutoff=0)
            raise UserError(f"{where}: {pattern!r} matches no parameter. The closest are: {', '.join(closest)}.")
        found |= matches
    return found


def _as_expression(pattern: str) -> str:
    """A shell pattern stands for whole dotted words, so that `layers.1` leaves `layers.10` alone."""
    if re.search(r"[\^$\\|()+{]|^\.\*", pattern):  # a regular expression already
        return pattern
    return rf"(?:^|\.){fnmatch.translate(pattern.strip('.'))[:-2]}(?:\.|$)"  # less the anchor that fnmatch ends with


def _read_spectrum(path: str) -> list[str]:
    content = read_yaml(path, "--unfreeze")
    patterns = content.get("unfrozen_parameters") if isinstance(content, dict) else None
    if not isinstance(patterns, list) or not patterns:
        raise UserError(f"{path} needs `unfrozen_parameters:` followed by a list of regular expressions.")
    for pattern in patterns:
        if not isinstance(pattern, str) or not pattern:
            raise UserError(f"{path}: unfrozen_parameters holds {pattern!r}. Each entry must be a regular expression.")
    return patterns


def _check_fits_adapter(unfrozen: set[str], lora: Lora, config: ArgonneConfig) -> None:
    """PEFT's format holds a module either as an adapter or whole."""
    if any(".experts." in name or ".router." in name for name in unfrozen):
        raise UserError("an adapter can't hold experts or routers. Narrow --unfreeze, or use it without LoRA.")
    adapted = {hf_name(config, f"blocks.{i}.{target}") for i in range(config.n_layer) for target in lora.targets}
    whole = {hf_name(config, name).rpartition(".")[0] for name in unfrozen if name in config.parameter_shapes()}
    if both := sorted(whole & adapted):
        raise UserError(f"{both[0]} is both unfrozen and a LoRA target. Narrow --unfreeze or --lora-targets.")
    for stock, ours in _hf_names(config):
        if (module := stock.rpartition(".")[0]) in whole and ours not in unfrozen:
            raise UserError(f"with LoRA, --unfreeze takes whole modules, but leaves out {stock}. Unfreeze {module}.")
