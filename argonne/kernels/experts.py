"""Kernels for a mixture of experts: its matmuls, and moving tokens to the experts and back."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from argonne.kernels.fused_linear import FusedLinear, accumulate_wgrad, run_or_defer
from argonne.model.custom_op import define_op
from argonne.model.experts import GroupedLinear, MoE
from argonne.model.parts import same_code


def _accumulate_wgrads(grad: Tensor, dy: Tensor, x: Tensor, ends: Tensor) -> None:
    if x.is_cpu:  # an expert at a time, while its gradient is in the cache
        cuts = ends[:-1].tolist()
        for tensors in zip(grad, dy.tensor_split(cuts), x.tensor_split(cuts), strict=True):
            accumulate_wgrad(*tensors)
    else:
        grad.data.add_(F.grouped_mm(dy.detach().T, x.detach(), offs=ends))


def grouped_backward(dy: Tensor, x: Tensor, ends: Tensor, weight: Tensor, grad: Tensor) -> Tensor:
    run_or_defer(partial(_accumulate_wgrads, grad, dy, x, ends))
    return F.grouped_mm(dy, weight, offs=ends)


define_op(grouped_backward, lambda dy, x, *_: dy.new_empty(x.shape))


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ends: Tensor, weight: Tensor, grad: Tensor) -> Tensor:
        ctx.save_for_backward(x, ends, weight, grad)
        return F.grouped_mm(x, weight.mT, offs=ends)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return torch.ops.argonne.grouped_backward(dy.contiguous(), *ctx.saved_tensors), None, None, None


class FusedGroupedLinear(GroupedLinear, FusedLinear):  # type: ignore[misc]
    """A `FusedLinear` for a stack of experts: it casts its weight once a step, and adds gradients in fp32."""

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:  # type: ignore[override]
        if self.main_grad is None or not torch.is_grad_enabled():
            return F.grouped_mm(x, self.compute_weight.mT, offs=ends)
        if not x.requires_grad:  # the first trainable layer of a fine-tune, whose backward pass would never run
            x = x.detach().requires_grad_()
        return _GroupedLinear.apply(x, ends, self.compute_weight, self.main_grad)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor, tokens: Tensor, slots: Tensor) -> Tensor:
        ctx.save_for_backward(slots)
        return h.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor, None, None]:
        return F.embedding_bag(ctx.saved_tensors[0], d_rows, mode="sum"), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, shares: Tensor, order: Tensor, slots: Tensor) -> Tensor:
        ctx.save_for_backward(rows, shares, order, slots)
        return F.embedding_bag(slots, rows, mode="sum", per_sample_weights=shares)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None, None]:
        rows, shares, order, slots = ctx.saved_tensors
        d_rows = dy.index_select(0, order // slots.shape[1])
        d_shares = torch.linalg.vecdot(d_rows, rows)[slots]
        return d_rows.mul_(shares.flatten()[order, None]), d_shares, None, None


class FusedMoE(MoE):
    """Moves rows by gathers alone. Autograd's gradient of an index is a scatter, which takes twice as long."""

    def dispatch(self, h: Tensor, order: Tensor, slots: Tensor) -> Tensor:
        return _Dispatch.apply(h, order // self.k, slots)

    def combine(self, rows: Tensor, shares: Tensor, order: Tensor, slots: Tensor) -> Tensor:
        return _Combine.apply(rows, shares, order, slots)


def has_plain_gathers() -> bool:
    """Whether `MoE` moves rows by just the indexing that `FusedMoE` stands for. An edit to it must be run."""
    if not same_code(MoE.dispatch, lambda self, h, order, slots: h[order // self.k]):
        return False
    return same_code(MoE.combine, lambda self, rows, shares, order, slots: (rows[slots] * shares[..., None]).sum(dim=1))
