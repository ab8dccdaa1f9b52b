"""Attention masks, made by evaluating the model's one mask function."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

MaskFunction = Callable[[Tensor, Tensor, Tensor, int | None], Tensor]  # `is_visible` in gpt.py

MASK_BLOCK = 128  # FlexAttention's default
_PAIRS_AT_ONCE = 2**22


def windows_of(blocks: Iterable[nn.Module]) -> list[int]:
    """The attentions' sliding windows, also inside wrappers. They are not kept, since a user may set one any time."""
    windows = []
    for block in blocks:
        attention: Any = getattr(block, "attention", block)
        if hasattr(attention, "window"):
            windows.append(attention.window)
        elif attention is not None:
            windows += [getattr(module, "window", None) for module in attention.modules()]
    return sorted({window for window in windows if isinstance(window, int) and window > 0})


def dense_mask(is_visible: MaskFunction, queries: Tensor, keys: int, positions: Tensor, window: int | None) -> Tensor:
    """Booleans [batch or 1, 1, len(queries), keys], for the queries at these indices and `positions`."""
    key = torch.arange(keys, dtype=queries.dtype, device=queries.device)
    visible = is_visible(queries[:, None], key, positions[..., None], window)
    return visible.expand(len(positions), len(queries), keys)[:, None]


def mask_rows(is_visible: MaskFunction, positions: Tensor, window: int | None) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield some whole blocks of queries at a time, with their dense mask, so that the square never exists."""
    time = positions.shape[1]
    rows = MASK_BLOCK * max(1, _PAIRS_AT_ONCE // (MASK_BLOCK * time))
    indices = torch.arange(time, dtype=torch.int32, device=positions.device)
    for queries, own_positions in zip(indices.split(rows), positions.int().split(rows, dim=1), strict=True):
        yield queries, dense_mask(is_visible, queries, time, own_positions, window)


def is_causal(is_visible: MaskFunction, time: int, window: int | None, device: torch.device) -> bool:
    """Whether each token of an unpacked sequence sees exactly itself and those before it."""
    rounded = 1
    while rounded < time:  # so that a growing cache, or a compiled model's dynamic length, has few shapes
        rounded *= 2
    return _constant_answer(is_visible, rounded, window, device)


def _constant_answer(is_visible: MaskFunction, time: int, window: int | None, device: torch.device) -> bool:
    return _is_causal(is_visible, time, window, device)


# What `torch.compiler.assume_constant_result` does, without importing the compiler into every eager run.
vars(_constant_answer)["_dynamo_marked_constant"] = True


@cache
def _is_causal(is_visible: MaskFunction, time: int, window: int | None, device: torch.device) -> bool:
    keys = torch.arange(time, dtype=torch.int32, device="cpu" if device.type == "meta" else device)
    rows = mask_rows(is_visible, keys[None], window)
    return all(torch.equal(mask[0, 0], keys <= queries[:, None]) for queries, mask in rows)
