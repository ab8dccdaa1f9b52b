"""The frequencies of rotary positions, and the ways to stretch them over a longer context."""

import math
from functools import cache

import torch
from torch import Tensor

from argonne.model.config import ArgonneConfig, LinearScaling, Rope, Yarn


@cache
def rope_frequencies(config: ArgonneConfig | Rope, device: torch.device) -> Tensor:
    """Radians a position, for each pair of channels. Not a buffer, so that it stays in fp32 when the model is cast."""
    with torch.inference_mode(False):  # a table first made while generating must serve training too
        exponents = torch.arange(0, config.head_dim, 2).float() / config.head_dim
        frequencies = 1.0 / config.rope_theta**exponents
        scaling = config.rope_scaling
        if isinstance(scaling, LinearScaling):
            frequencies /= scaling.factor
        elif scaling:  # slow frequencies are divided by the factor, and fast ones are kept
            if isinstance(scaling, Yarn):
                kept = _kept_by_yarn(scaling, config.head_dim, config.rope_theta)
            else:
                turns = scaling.original_context * frequencies / (2 * math.pi)
                kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
            frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept.clamp(0, 1))
        return frequencies.to(device)


def _kept_by_yarn(yarn: Yarn, head_dim: int, theta: float) -> Tensor:
    """A ramp from 1 at the pair that turns `beta_fast` times in the original context, to 0 at `beta_slow` times."""
    fast, slow = (
        head_dim / 2 * math.log(yarn.original_context / (2 * math.pi * turns), theta)
        for turns in (yarn.beta_fast, yarn.beta_slow)
    )
    if yarn.truncate:
        fast = math.floor(fast)
        slow = math.ceil(slow)
    fast = max(fast, 0)
    slow = min(slow, head_dim - 1)
    return 1 - (torch.arange(head_dim // 2) - fast) / (slow - fast or 1e-3)
