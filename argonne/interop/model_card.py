"""The model card of an exported folder, made from the run's own settings and metrics."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import yaml

from argonne.console import first_few, format_count, printable
from argonne.interop.families import hf_family
from argonne.model.config import ArgonneConfig

MARK = "<!-- Written by Argonne. Remove this line to keep your edits when the model is exported here again. -->"

# A card may be published, so it shows these settings and no others, and no path on the user's machine.
_SETTINGS = (
    *("data", "preset", "steps", "epochs", "tokens", "batch_size", "optimizer", "lr", "lr_schedule", "warmup_steps"),
    *("weight_decay", "dropout", "precision", "seed", "pp", "dp", "tp", "cp", "ep"),
    *("lora_rank", "lora_alpha", "quantize", "unfreeze"),
)
_METRICS = {
    "step": "Steps",
    "tokens": "Tokens seen",
    "loss": "Training loss",
    "val_loss": "Validation loss",
    "val_ppl": "Validation perplexity",
    "val_bpb": "Validation bits per byte",
}
_STOCK = "Exported by Argonne as a stock `{}`. It loads without Argonne or remote code."
_WITH_CODE = "Exported by Argonne with its own code. transformers loads it without Argonne, by running the `.py` files."
_USAGE = """```python
from transformers import AutoModelForCausalLM, AutoTokenizer

name = "..."  # this folder, or its Hub id
model = AutoModelForCausalLM.from_pretrained(name{0})
tokenizer = AutoTokenizer.from_pretrained(name{0})
output = model.generate(**tokenizer("Once upon a time", return_tensors="pt"), max_new_tokens=20)
print(tokenizer.decode(output[0]))
```"""


@dataclass(frozen=True)
class CardFacts:
    """What a model card says about the run that trained the model."""

    settings: dict[str, Any]  # config.yaml's values
    metrics: dict[str, Any]  # the last training log entry, merged with the last evaluation's
    base_model: str | None = None
    averaged: tuple[str, ...] = ()  # the names of the models that this one is the mean of


def model_card(
    config: ArgonneConfig, dtype: str, has_tokenizer: bool, facts: CardFacts | None, edit: Mapping[str, Any]
) -> str:
    """`edit` has the rows that a plugin adds to the model's table, or changes."""
    facts = facts or CardFacts({}, {})
    header: dict[str, Any] = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["argonne"]}
    base = facts.base_model
    if base and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@.+)?(?<!\.pth)", base) and not os.path.exists(base):
        header["base_model"] = base.partition("@")[0]
    elif base:
        base = PurePath(base).name
    shape: dict[str, Any] = {
        "Parameters": config.parameter_count,
        "Layers": config.n_layer,
        "Width": config.n_embd,
        "Attention heads": config.n_head,
        "Key and value heads": config.n_kv_head,
        "Experts": f"{config.experts_per_token} of {config.n_experts} for each token" if config.n_experts else None,
        "Context": config.block_size,
        "Sliding window": config.window or None,
        "Vocabulary": config.vocab_size,
        "Stored as": dtype,
        "Started from": base,
        "Average of": _file_names(facts.averaged),
        **edit,
    }
    has_code = config.arch == "fast" or edit
    training = {name: facts.settings.get(name) for name in _SETTINGS}
    for name in ("data", "unfreeze"):
        training[name] = _file_names(training[name] or ())
    usage = _USAGE.format(", trust_remote_code=True" if has_code else "")
    sections = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        MARK,
        f"# A language model of {format_count(shape['Parameters'])} parameters",
        _WITH_CODE if has_code else _STOCK.format(hf_family(config).class_name),
        usage if has_tokenizer else "It was saved without a tokenizer.",
        _table("Model", shape),
        _table("Training", training),
        _table("Results", {label: facts.metrics.get(name) for name, label in _METRICS.items()}),
    ]
    return "\n\n".join(section for section in sections if section) + "\n"


def _file_names(paths: Iterable[str]) -> str:
    return first_few([PurePath(path).name for path in paths], 10)


def _table(title: str, values: dict[str, Any]) -> str:
    rows = [f"| {_cell(name)} | {_cell(value)} |" for name, value in values.items() if value not in (None, "")]
    return "\n".join([f"## {title}", "", "| | |", "|---|---|", *rows]) if rows else ""


def _cell(value: Any) -> str:
    """Format a number, or escape text so that Markdown shows it literally."""
    if type(value) is int:
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:.5g}"
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    text = " ".join(printable(text).encode(errors="replace").decode().split())
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"&#{ord(match[0])};", text)
