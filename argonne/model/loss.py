"""The head's product and the cross-entropy together, a few rows at a time, so that the full logits never exist."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from argonne.model.config import chunk_rows

IGNORE = -100

Softmax = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def softmax_with_gradient(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's cross-entropy in fp32, and its gradient for the logits in their own dtype."""
    log_probabilities = logits.log_softmax(dim=-1, dtype=torch.float32)
    chosen = log_probabilities.gather(1, targets[:, None])
    gradient = log_probabilities.exp_().to(logits.dtype)
    return -chosen[:, 0], gradient.scatter_(1, targets[:, None], chosen.expm1().to(logits.dtype))


def softmax_for_compiler(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The same, with no step in place and no scatter, so that it compiles to one kernel."""
    wide = logits.float()
    total = wide.logsumexp(dim=-1, keepdim=True)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    gradient = (wide - total).exp() - is_target.float()
    return (total - wide.gather(1, targets[:, None]))[:, 0], gradient.to(logits.dtype)


class _ChunkedLoss(torch.autograd.Function):
    """Each chunk's gradients are taken on the way forward, while its logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, working: Tensor, targets: Tensor, shares: Tensor, softmax: Softmax
    ) -> Tensor:
        vocab, rows = weight.shape[0], chunk_rows(weight.shape[0], hidden.is_cuda)
        total = hidden.new_zeros((), dtype=torch.float32)
        for_hidden = torch.empty_like(hidden) if hidden.requires_grad else None
        for_weight = None
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            share = shares[chunk, None]
            logits = hidden[chunk].to(working.dtype) @ working.T
            logits[:, vocab:] = -torch.inf  # the working copy's padding
            losses, for_logits = softmax(logits, targets[chunk])
            total += losses @ shares[chunk]
            if for_hidden is not None:
                for_hidden[chunk] = (for_logits @ working) * share
            if weight.requires_grad:
                product = (for_logits.T @ (hidden[chunk] * share).to(working.dtype))[:vocab]
                for_weight = product.float() if for_weight is None else for_weight.add_(product)
            del logits, for_logits  # before the next chunk's are made
        ctx.save_for_backward(for_hidden, for_weight)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if saved is None else saved * gradient for saved in ctx.saved_tensors), None, None, None, None


def summed_loss(
    hidden: Tensor,
    weight: Tensor,
    working: Tensor,
    targets: Tensor,
    scale: Tensor | float = 1.0,
    softmax: Softmax = softmax_with_gradient,
) -> Tensor:
    """`scale` times the cross-entropy of `hidden @ weight.T`, summed over the labelled tokens.

    The products use `working`, which is `weight` in the compute dtype, perhaps with more rows.
    """
    hidden, targets = hidden.flatten(0, -2), targets.flatten()
    labelled = targets != IGNORE
    if not hidden.is_cuda and labelled.any() and not labelled.all():  # on a GPU, looking would stall the queue
        hidden, targets, labelled = hidden[labelled], targets[labelled], labelled[labelled]
    if not torch.is_grad_enabled():
        hidden, weight = hidden.detach(), weight.detach()
    with torch.autocast(hidden.device.type, enabled=False):
        return _ChunkedLoss.apply(hidden, weight, working.detach(), targets.clamp(min=0), labelled * scale, softmax)
