"""The `auto` preset: a size and a length for the text and the hardware.

It goes by counts and never by timings, so that it picks the same model every time.
"""

import numpy as np

from argonne.model.config import ArgonneConfig
from argonne.planner.cost_model import speeds_of
from argonne.planner.hardware import Hardware
from argonne.planner.workload import Workload
from argonne.settings.flags import LENGTHS, Flags, batch_size_of, layered, length_in_tokens
from argonne.settings.presets import LADDER, config_of, preset, with_fitting_heads
from argonne.training.recipe import batch_size_for

TOKENS_PER_PARAMETER = 20
MOST_EPOCHS = 12
_WIDTHS = (*range(128, 512, 64), *range(512, 1024, 128), *range(1024, 2048, 256), *range(2048, 4097, 512))
_GPU_TOKENS = 32768  # a step's tokens for each GPU; with fewer, a small model leaves it waiting for kernel launches
_ENOUGH_STEPS = 1000
_FEWEST_STEPS = 50


def auto_preset(flags: Flags, tokens: int, vocab_size: int, hardware: Hardware) -> Flags:
    """The largest model that this many tokens and this hardware can train, adapted to the user's `flags`."""
    design: Flags = {name: flags[name] for name in ("n_experts", "experts_per_token") if name in flags}
    if flags.get("arch") == "fast":  # its tables take memory
        design["arch"] = "fast"
    configs = [config_of(layered(_at_width(width), design), vocab_size) for width in _WIDTHS]
    trainable = [config.n_embd for config in configs if _can_train(config, tokens, hardware)]
    values = _at_width(flags.get("n_embd") or max(trainable, default=_WIDTHS[0]))
    if "n_head" in flags and "n_embd" not in flags:  # round up, so that each head's size is even
        values["n_embd"] += -values["n_embd"] % (2 * flags["n_head"])
    values = with_fitting_heads(values, flags)
    while values["block_size"] > 32 and tokens < 8 * values["block_size"]:
        values["block_size"] //= 2

    config = config_of(layered(values, flags), vocab_size)
    budget = _token_budget(config, tokens, hardware)
    length = length_in_tokens(flags, tokens) or budget
    batch_size = batch_size_for(length, values["block_size"], config.block_size)
    full = _GPU_TOKENS * len(hardware.memory) if hardware.kind == "cuda" else 0
    while 2 * batch_size * config.block_size <= min(full, length / _ENOUGH_STEPS):
        batch_size *= 2
    values["batch_size"] = batch_size
    steps = round(budget / config.block_size / batch_size_of(layered(values, flags)))
    values = layered(values, {"steps": max(_FEWEST_STEPS, steps)})
    if flags.keys().isdisjoint(LENGTHS):  # text that is seen again and again gets memorised
        if budget > 2 * tokens:
            values["weight_decay"] = 0.6
        if budget > 8 * tokens:
            values["dropout"] = 0.1
    return values


def _at_width(width: int) -> Flags:
    """The nearest preset at this width, with a depth and a context between those of the presets on either side."""
    ladder = [preset(name) for name in LADDER]
    widths = [rung["n_embd"] for rung in ladder]
    values = min(ladder, key=lambda rung: abs(rung["n_embd"] - width))
    size = values["n_embd"] // values["n_head"]
    heads = max((count for count in range(1, width // size + 1) if width % (2 * count) == 0), default=1)
    most_kv = heads * values["n_kv_head"] // values["n_head"]
    del values["vocab_size"]
    shape = {
        "n_embd": width,
        "n_head": heads,
        "n_kv_head": max((count for count in range(1, most_kv + 1) if heads % count == 0), default=1),
        "n_layer": round(np.interp(width, widths, [rung["n_layer"] for rung in ladder])),
        "block_size": 2 ** round(np.interp(width, widths, np.log2([rung["block_size"] for rung in ladder]))),
    }
    return layered(values, shape)


def _can_train(config: ArgonneConfig, tokens: int, hardware: Hardware) -> bool:
    fits = 30 * config.parameter_count < sum(hardware.memory)
    return fits and _token_budget(config, tokens, hardware) >= TOKENS_PER_PARAMETER * _size(config)


def _size(config: ArgonneConfig) -> int:
    """The parameters that need tokens in proportion. Those that are only looked up do not."""
    return config.parameter_count - config.lookup_parameters


def _token_budget(config: ArgonneConfig, tokens: int, hardware: Hardware) -> float:
    """The tokens to train on: one epoch, or more if the model would be undertrained, as far as time allows."""
    wanted = max(tokens, min(MOST_EPOCHS * tokens, 5 * TOKENS_PER_PARAMETER * _size(config)))
    return min(wanted, _flops_budget(hardware, tokens) / Workload(config, config.block_size, 1).flops_per_token)


def _flops_budget(hardware: Hardware, tokens: int) -> float:
    """The FLOPs of a day on GPUs. On a CPU, of two minutes to an hour, by the size of the text."""
    if hardware.kind == "cuda":
        return 24 * 3600 * 0.55 * len(hardware.memory) * speeds_of(hardware, "bf16", 1, 1, None).matmul
    seconds = min(max(120, tokens * 2e-4), 3600)
    return seconds * 0.55 * speeds_of(hardware, "fp32", hardware.cores, 1, None).matmul
