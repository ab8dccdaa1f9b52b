"""A linear layer that casts its weight once a step, and adds its weight gradient straight into the fp32 `.grad`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from argonne.model.custom_op import define_op

Task = Callable[[], object]

_deferred: list[Task] | None = None  # not thread-local, since a GPU's backward pass runs in another thread


@contextmanager
def deferred_wgrads() -> Iterator[list[Task]]:
    """Collect a backward pass's weight gradients as tasks, for a zero-bubble schedule to run later and in order."""
    global _deferred
    _deferred = []
    try:
        yield _deferred
    finally:
        _deferred = None


def run_or_defer(task: Task) -> None:
    """Run a task that computes weight gradients, or that must follow them."""
    if _deferred is None:
        task()
    else:
        _deferred.append(task)


@torch.no_grad()
def accumulate_wgrad(grad: Tensor, dy: Tensor, x: Tensor) -> None:
    """grad += dy.T @ x, inside the matmul where torch has a kernel for that."""
    grad = grad.data  # so that other micro-batches' saved tensors keep their version
    if dy.dtype == grad.dtype:
        torch.addmm(grad, dy.T, x, out=grad)
    elif dy.is_cuda:
        torch.addmm(grad, dy.T, x, out_dtype=torch.float32, out=grad)
    else:
        grad.add_(dy.T @ x)


def linear_backward(dy: Tensor, x: Tensor, weight: Tensor, grad: Tensor) -> Tensor:
    run_or_defer(partial(accumulate_wgrad, grad, dy, x))
    return dy @ weight


# An op, so that torch.compile keeps its side effect. Nothing in a graph reads `grad`, so the write is undeclared.
define_op(linear_backward, lambda dy, x, *_: dy.new_empty(x.shape))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, grad: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, grad)
        ctx.bias_trains = bias is not None and bias.requires_grad
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx = torch.ops.argonne.linear_backward(dy, *ctx.saved_tensors)
        dbias = dy.sum(dim=0) if ctx.bias_trains else None
        return dx, None, dbias, None


class FusedLinear(nn.Linear):
    """What an `nn.Linear` becomes in training. `prepare` must be called once its weight and `.grad` have storage."""

    padded_weight: Tensor  # the weight in the compute dtype, then rows of zeros. It is never saved
    compute_weight: Tensor  # a view of it without those rows, which the engine fills after each optimizer step
    main_grad: Tensor | None

    @torch.no_grad()
    def prepare(self, dtype: torch.dtype, row_multiple: int = 1) -> None:
        padding = -len(self.weight) % row_multiple
        self.padded_weight = (F.pad(self.weight, (0, 0, 0, padding)) if padding else self.weight.data).to(dtype)
        self.compute_weight = self.padded_weight[: len(self.weight)]
        if self.weight.dtype == dtype:  # there is nothing to cast, so the two share their storage
            self.weight.data = self.compute_weight
        self.main_grad = None if self.weight.grad is None else self.weight.grad.data

    def forward(self, x: Tensor) -> Tensor:
        weight = self.compute_weight
        x = x.to(weight.dtype)
        bias = None if self.bias is None else self.bias.to(weight.dtype)
        if self.main_grad is None or not torch.is_grad_enabled():
            return F.linear(x, weight, bias)
        if not x.requires_grad:  # the first trainable layer of a fine-tune, which `_Linear.backward` would never reach
            return F.linear(x, self.weight.to(weight.dtype), bias)
        return _Linear.apply(x.flatten(0, -2), weight, bias, self.main_grad).unflatten(0, x.shape[:-1])
