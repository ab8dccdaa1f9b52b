"""A linear layer whose three matmuls run in fp8: e4m3 for weights and activations, and e5m2 for gradients."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from argonne.kernels.fused_linear import FusedLinear, run_or_defer
from argonne.model.custom_op import define_op

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2
ALIGNMENT = 16  # every dimension of an fp8 matmul must be a multiple of this


def to_fp8(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the tensor in fp8, and its one scale.

    The scale is a power of two, so that a value rounds alike whatever else is in its micro-batch.
    """
    largest = x.abs().amax().float().clamp(min=1e-20) / torch.finfo(dtype).max
    scale = ((largest.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)  # rounded up
    return (x.float() * scale.reciprocal()).to(dtype), scale


_scaled_mm = partial(torch._scaled_mm, out_dtype=torch.bfloat16)


def fp8_backward(
    dy: Tensor, dy_t: Tensor, dy_scale: Tensor, x_t: Tensor, x_scale: Tensor, w_t: Tensor, w_scale: Tensor, grad: Tensor
) -> Tensor:
    run_or_defer(lambda: grad.data.add_(_scaled_mm(dy_t, x_t.T, dy_scale, x_scale)))
    return _scaled_mm(dy, w_t.T, dy_scale, w_scale)


define_op(fp8_backward, lambda dy, dy_t, dy_scale, x_t, *_: dy.new_empty(len(dy), len(x_t), dtype=torch.bfloat16))


class _Fp8Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, w_t: Tensor, w_scale: Tensor, grad: Tensor) -> Tensor:
        x, x_scale = to_fp8(x, E4M3)
        ctx.save_for_backward(x, x_scale, w_t, w_scale, grad)
        return _scaled_mm(x, w.T, x_scale, w_scale, use_fast_accum=x.is_cuda)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, x_scale, *rest = ctx.saved_tensors
        dy, dy_scale = to_fp8(dy, E5M2)
        dx = torch.ops.argonne.fp8_backward(dy, dy.T.contiguous(), dy_scale, x.T.contiguous(), x_scale, *rest)
        return dx, None, None, None, None


class Fp8Linear(FusedLinear):
    """Its bf16 weight is quantized once a step, in both layouts. Evaluation and sampling stay in bf16."""

    def prepare(self, dtype: torch.dtype, row_multiple: int = 1) -> None:
        super().prepare(dtype, row_multiple)
        self.fp8_weight = torch.empty_like(self.compute_weight, dtype=E4M3)
        self.fp8_weight_t = self.fp8_weight.new_empty(self.weight.shape[::-1])
        self.fp8_scale = self.weight.new_empty(())
        self.quantize()

    def quantize(self) -> None:
        """In place, since CUDA graphs hold these addresses."""
        weight, scale = to_fp8(self.compute_weight, E4M3)
        self.fp8_weight.copy_(weight)
        self.fp8_weight_t.copy_(weight.T)
        self.fp8_scale.copy_(scale)

    def forward(self, x: Tensor) -> Tensor:
        if not x.requires_grad:
            return super().forward(x)
        weights = self.fp8_weight, self.fp8_weight_t, self.fp8_scale
        y = _Fp8Matmul.apply(x.bfloat16().flatten(0, -2), *weights, self.main_grad).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias.bfloat16()


class _GatheredFp8Matmul(torch.autograd.Function):
    """Saves the bf16 weight, which FSDP frees and gathers again. An fp8 copy would stay until the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        x, x_scale = to_fp8(x, E4M3)
        w, w_scale = to_fp8(weight, E4M3)
        ctx.save_for_backward(x, x_scale, weight)
        return _scaled_mm(x, w.T, x_scale, w_scale, use_fast_accum=x.is_cuda)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        x, x_scale, weight = ctx.saved_tensors
        dy, dy_scale = to_fp8(dy.contiguous(), E5M2)
        w_t, w_scale = to_fp8(weight.T.contiguous(), E4M3)
        dx = _scaled_mm(dy, w_t.T, dy_scale, w_scale)
        dweight = _scaled_mm(dy.T.contiguous(), x.T.contiguous().T, dy_scale, x_scale)
        return dx, dweight


class GatheredFp8Linear(nn.Linear):
    """An `Fp8Linear` for FSDP, which owns the weight and its gradient. The weight is quantized at each use."""

    def forward(self, x: Tensor) -> Tensor:
        if not x.requires_grad:
            return super().forward(x)
        y = _GatheredFp8Matmul.apply(x.bfloat16().flatten(0, -2), self.weight.bfloat16()).unflatten(0, x.shape[:-1])
        return y if self.bias is None else y + self.bias.bfloat16()
