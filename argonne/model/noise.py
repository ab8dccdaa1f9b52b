"""Running a model on the CPU with fixed noise for weights, so that its logits tell of its code alone."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from argonne.model.build import build_model, seed_for
from argonne.model.config import DESIGNS, ArgonneConfig
from argonne.model.edit import seeded, training_only_names
from argonne.model.gpt import GPT
from argonne.model.parts import parts_of
from argonne.model.tuning import Tuning

_LOGITS = 20  # their deviation: as large as a trained model's get, so that a cap on them shows
_TOLERANCE = 2e-4  # between two machines' logits, as a share of that

# The mean of `fixed_logits` and their last three, for a tiny model of each design, recorded from the unedited code.
_STOCK_LOGITS = {
    "classic": (6.9332, 8.5743, 20.7902, 7.9332),
    "modern": (-2.9264, 22.6425, 28.2822, 1.4624),
    "fast": (-15.2609, -25.695, -1.059, -40.2834),
    "experts": (-5.0008, -15.8071, 11.4684, 12.8376),
    "mistral": (0.8441, -43.4659, -14.1095, 28.2609),
    "smollm3": (0.8229, -41.7517, -15.9269, 26.6529),
    "olmo2": (-3.4992, -23.299, -6.9548, 31.8063),
    "olmo3": (-3.4992, -23.299, -6.9548, 31.8063),
    "gemma3": (-0.5174, -27.0401, -3.9715, -2.1793),
}


def _random_bytes(shape: Sequence[int], *keys: object) -> Tensor:
    """PCG64's raw stream is the same in every version of numpy."""
    count = math.prod(shape)
    words = np.random.PCG64(seed_for(*keys)).random_raw(count // 8 + 1)
    return torch.from_numpy(words.view(np.uint8)[:count]).view(tuple(shape))


def random_ids(config: ArgonneConfig, batch: int, time: int, key: str) -> Tensor:
    digits = _random_bytes((batch, time, 3), key).long()
    return (digits * torch.tensor([1, 2**8, 2**16])).sum(dim=-1) % config.vocab_size


def _noise(name: str, shape: torch.Size, in_head: bool) -> Tensor:
    """A vector lies around 1, so that no gain hides what it scales. A matrix keeps its input's size."""
    centred = _random_bytes(shape, name).float().sub_(127.5)
    if len(shape) > 1:
        fan_in = shape[-1] if "experts." in name else shape[1:].numel()
        return centred.div_(74 * fan_in**0.5)  # 74 is a random byte's deviation
    around_one = centred / 256 + 1
    if in_head and name.endswith("norm.weight"):
        return around_one * _LOGITS
    return around_one


@contextmanager
def noise_for_weights(model: GPT) -> Iterator[None]:
    """Every layer shares one layer's noise, which bounds the memory. Each module's attributes come back after."""
    noise = cache(_noise)
    _, kept = training_only_names(model)
    stand_ins: dict[Tensor | None, nn.Parameter] = {}
    for prefix, part in parts_of(model):
        if part is None:
            continue
        for name, parameter in part.named_parameters():
            if parameter.is_floating_point() and f"{prefix}.{name}" not in kept:
                value = noise(name, parameter.shape, prefix == "head")
                stand_ins.setdefault(parameter, nn.Parameter(value, parameter.requires_grad))
    before = {module: dict(vars(module)) for module in model.modules()}
    for module in before:
        module._parameters = {name: stand_ins.get(value, value) for name, value in module._parameters.items()}
        module._buffers = tree_map_only(Tensor, torch.clone, module._buffers)
    uses_onednn = torch.backends.mkldnn.enabled  # it would round matmuls on some CPUs, if the process allows TF32
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            yield
    finally:
        torch.backends.mkldnn.enabled = uses_onednn
        for module, attributes in before.items():
            vars(module).update(attributes)


def fixed_logits(model: GPT) -> tuple[float, ...]:
    """Four logits at each of the last 32 positions of a fixed input, which is shorter the larger the model."""
    config = model.config
    time = min(config.block_size, 512, max(16, 10**11 // config.parameter_count))
    with noise_for_weights(model), seeded(0):
        x, _ = model.eval().hidden_states(random_ids(config, 1, time, "ids"))
        return tuple(model.head(x)[0, -32:, :4].flatten().tolist())


def same_logits(found: Sequence[float], stored: Sequence[float]) -> bool:
    """An eighth may differ, since rounding can send a token to another expert."""
    if len(found) != len(stored):
        return False
    close = np.isclose(found, stored, rtol=0, atol=_TOLERANCE * _LOGITS, equal_nan=True)
    return bool(close.mean() >= 7 / 8)


def has_stock_source(config: ArgonneConfig) -> bool:
    """Whether the code under argonne/model/ still computes what a Hugging Face model of this design does."""
    tiny = partial(ArgonneConfig, vocab_size=16, block_size=512, n_layer=2, n_head=2, n_embd=16, mlp_width=16)
    designs: dict[str, ArgonneConfig] = {}
    if config.arch in DESIGNS:
        designs[config.arch] = tiny(arch=config.arch, n_layer=4, window=8, full_attention_every=2)
    else:
        designs[config.arch] = tiny(arch=config.arch, qk_norm=not config.classic)
    if config.n_experts:
        designs["experts"] = tiny(arch="modern", qk_norm=True, n_experts=2, experts_per_token=2)
    for name, design in designs.items():
        logits = fixed_logits(build_model(design, Tuning(), seed=0))
        if not same_logits([sum(logits) / len(logits), *logits[-3:]], _STOCK_LOGITS[name]):
            return False
    return True
