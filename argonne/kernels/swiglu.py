"""A SwiGLU that recomputes its SiLU in the backward pass, as the compiler would, and so saves one tensor fewer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from argonne.model.gpt import SwiGLU
from argonne.model.parts import same_code


def has_plain_swiglu() -> bool:
    return same_code(SwiGLU.forward, lambda self, gate, up: F.silu(gate) * up)


class FusedSwiGLU(SwiGLU):
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        if gate.shape != up.shape or gate.dtype != up.dtype:  # a product in place can't broadcast or promote
            return super().forward(gate, up)
        return _SwiGLU.apply(gate, up)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        dgate = dy * up
        torch.ops.aten.silu_backward(dgate, gate, grad_input=dgate)
        return dgate, F.silu(gate).mul_(dy)
