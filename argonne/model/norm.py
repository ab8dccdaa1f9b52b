"""LayerNorm for classic, RMSNorm for modern."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from argonne.model.config import ArgonneConfig


class _CpuRMSNorm(torch.autograd.Function):
    """torch has no fused RMSNorm for a CPU. Its steps make a dozen passes over the input, and keep a second copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """LayerNorm's fused backward for a mean of zero, plus the mean gradient that it takes away."""
        (x, weight, scale), gradient = ctx.saved_tensors, gradient.contiguous()
        for_x, for_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient,
            x,
            weight.shape,
            torch.zeros_like(scale),
            scale,
            weight,
            None,
            [True, ctx.needs_input_grad[1], False],
        )
        return for_x.add_((gradient @ weight)[..., None] * scale, alpha=1 / len(weight)), for_weight, None


class Norm(nn.Module):
    def __init__(self, config: ArgonneConfig, width: int) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.weight = nn.Parameter(torch.empty(width))
        self.bias = nn.Parameter(torch.empty(width)) if config.classic else None

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            if x.is_cpu and x.dtype != torch.float64 and not torch.compiler.is_compiling():
                return _CpuRMSNorm.apply(x.float(), self.weight.float(), self.eps).to(x.dtype)
            return F.rms_norm(x, self.weight.shape, self.weight.to(x.dtype), self.eps)
        return F.layer_norm(x, self.weight.shape, self.weight.to(x.dtype), self.bias.to(x.dtype), self.eps)
