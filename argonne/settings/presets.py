"""Models from a toy for a CPU to 7B parameters. Each exports as a stock Hugging Face model.

A preset is a shape and a length. Its batch, lr and warm-up follow from the rules in `training/recipe.py`.
"""

import math

from argonne.model.config import ArgonneConfig
from argonne.settings.flags import Flags, layered, only
from argonne.settings.options import ModelOptions

DEFAULTS: Flags = {
    "optimizer": "adamw",
    "lr_schedule": "cosine",
    "decay_share": 0.2,
    "min_lr_share": 0.0,
    "weight_decay": 0.1,
    "beta1": 0.9,
    "beta2": 0.95,
    "grad_clip": 1.0,
    "seed": 0,
}

_COLUMNS = ("n_layer", "n_head", "n_kv_head", "n_embd", "vocab_size", "block_size", "tokens")
_LADDER = {
    "toy": (3, 2, 2, 128, 1024, 128, 2e6),
    "10m": (6, 6, 6, 384, 4096, 512, 250e6),
    "40m": (8, 8, 8, 512, 32768, 1024, 1e9),
    "125m": (14, 6, 6, 768, 32768, 2048, 2.5e9),
    "350m": (28, 8, 4, 1024, 32768, 2048, 7e9),
    "1b": (20, 16, 8, 2048, 32768, 2048, 20e9),
    "3b": (28, 24, 8, 3072, 32768, 4096, 60e9),
    "7b": (36, 32, 8, 4096, 32768, 4096, 140e9),
}
LADDER = tuple(_LADDER)
_WITH_EXPERTS: dict[str, tuple[str, Flags]] = {  # a dense preset, and what changes in it. About a sixth is active
    "moe-1b": ("125m", {"mlp_width": 512, "tokens": 10**10}),
    "moe-7b": ("1b", {"mlp_width": 1024, "tokens": 60 * 10**9, "n_layer": 16, "block_size": 4096}),
}

_ARGONNE_1: Flags = {
    "arch": "classic",
    "n_layer": 12,
    "n_head": 12,
    "n_embd": 1296,
    "vocab_size": 12000,
    "block_size": 2048,
    "dropout": 0.1,
    "batch_size": 128,
    "epochs": 5,
    "lr": 3e-5,
    "lr_schedule": "constant",
    "warmup_steps": 0,
    "weight_decay": 0.01,
    "beta2": 0.999,
}


def preset(name: str) -> Flags:
    if name == "argonne-1":
        return dict(_ARGONNE_1)
    if name in _WITH_EXPERTS:
        dense, changes = _WITH_EXPERTS[name]
        return preset(dense) | {"n_experts": 64, "experts_per_token": 8} | changes
    flags: Flags = dict(zip(_COLUMNS, map(int, _LADDER[name]), strict=True))
    if name == "toy":  # tuned for bits per byte in two minutes of a CPU
        flags |= {"mlp_width": 256, "beta1": 0.85}
    return flags | {
        "arch": "modern",
        "qk_norm": True,
        "zero_init": True,
        "small_head_init": True,
        "tie_embeddings": False,
        "embedding_norm": True,
        "optimizer": "muon",
        "lr_schedule": "wsd" if flags["tokens"] >= 2e9 else "linear",
    }


def config_of(flags: Flags, vocab_size: int) -> ArgonneConfig:
    return ArgonneConfig(**only(ModelOptions, flags), vocab_size=vocab_size)


def with_fitting_heads(values: Flags, flags: Flags) -> Flags:
    """A preset's `values`, with more heads if a given width would make them wider than 128, or key heads need them."""
    width = (values | flags)["n_embd"]
    heads = values["n_head"]
    if width > 128 * heads and width % 128 == 0:
        heads = width // 128
    multiple = math.lcm(heads, flags.get("n_kv_head", 1))
    if width % (2 * multiple) == 0:
        heads = multiple
    if heads == values["n_head"]:
        return values
    grouped = values.get("n_kv_head", values["n_head"]) < values["n_head"]
    return values | {"n_head": heads, "n_kv_head": math.gcd(heads, values["n_kv_head"]) if grouped else heads}


def under_preset(flags: Flags) -> Flags:
    """Layer the flags over their named preset. `auto` is applied later, once the data is known."""
    if flags.get("preset", "auto") == "auto":
        return flags
    values = with_fitting_heads(preset(flags["preset"]), flags)
    if "tokenizer" in flags:
        del values["vocab_size"]
    return layered(values, flags)


def continuing(n_embd: int, block_size: int) -> Flags:
    """The defaults for `--init-from`: one epoch, at an lr low enough to keep what the model has learned."""
    return {"block_size": min(block_size, 2048), "epochs": 1, "lr": min(1e-3, 0.2 / n_embd), "longest_warmup": 100}


def finetuning(n_embd: int, block_size: int, adapters: bool) -> Flags:
    """The defaults for `finetune`. Narrower models take a higher lr."""
    lr = (2e-4 if adapters else 2e-5) * max(1.0, 1024 / n_embd)
    return {
        "block_size": min(block_size, 1024),
        "batch_size": 8,
        "epochs": 3,
        "lr": lr,
        "weight_decay": 0.0,
        "longest_warmup": 100,
    }
