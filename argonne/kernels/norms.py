"""Drop-in replacements for `F.rms_norm` and `F.layer_norm` in training, which keep less for the backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable


def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    if x.is_cpu and not torch.compiler.is_compiling() and len(shape) == 1 and weight is not None and eps is not None:
        return _to_autocast_dtype(_CpuRMSNorm.apply(x, weight.float(), eps))
    return _to_autocast_dtype(F.rms_norm(x, list(shape), weight, eps))


def layer_norm(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    return _to_autocast_dtype(F.layer_norm(x, *arguments, **options))


def _to_autocast_dtype(x: Tensor) -> Tensor:
    """Cast a norm's output once, or each linear layer that reads it would save a copy of its own."""
    return x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x


class _CpuRMSNorm(torch.autograd.Function):
    """torch has no fused RMSNorm for a CPU: its own makes a dozen passes over the input, and saves a second copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        rstd = torch.rsqrt(length.square() / len(weight) + eps)
        ctx.save_for_backward(x, weight, rstd)
        return (x * rstd).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """Use LayerNorm's fused backward with a mean of zero, and add back the mean gradient that it subtracts."""
        x, weight, rstd = ctx.saved_tensors
        dy = dy.contiguous()
        x = x.float()
        dx, dweight, _ = torch.ops.aten.native_layer_norm_backward(
            dy, x, weight.shape, torch.zeros_like(rstd), rstd, weight, None, [True, ctx.needs_input_grad[1], False]
        )
        return dx.add_((dy @ weight)[..., None] * rstd, alpha=1 / len(weight)), dweight, None
