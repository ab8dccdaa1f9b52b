"""Auxiliary losses, which any layer can add, and a head's own loss.

Under a pipeline such a loss can't travel to the last stage. So in training its gradient is injected where it arises,
when the backward pass reaches the hidden states that `add_loss` returned.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from argonne.errors import UserError
from argonne.model.custom_op import define_op


class AddedLoss(NamedTuple):
    name: str
    loss: Tensor
    hidden_states: Tensor  # what `add_loss` returned


@dataclass
class _Pass:
    """The forward pass that is running. It is not thread-local, since a GPU recomputes one in another thread."""

    token_weights: Tensor | None = None  # [batch, time]: the main loss's weight for each token, and 0 if unlabelled
    collected: list[AddedLoss] | None = None
    recomputed: bool = False


_pass = _Pass()

totals: dict[str, Tensor] = {}  # this rank's sum of each injected loss, which the engine zeroes and logs


def add_loss(x: Tensor, per_token_loss: Tensor, name: str) -> Tensor:
    """Add a [batch, time] loss to the training objective, averaged over the labelled tokens as the main loss is.

    Returns the hidden states `x`, which the layer must go on with. Losses of one name are summed, and logged under it.
    """
    weights = _pass.token_weights
    if weights is None:
        return x
    _require_per_token(per_token_loss, weights, f"the added loss {name!r}")
    loss = (per_token_loss.float() * weights).sum()
    if _pass.collected is None:
        return torch.ops.argonne.inject_loss(x, loss, name)
    x = x.clone()
    _pass.collected.append(AddedLoss(name, loss, x))
    return x


def own_loss(head: Any, x: Tensor, inputs: Any, labelled: Tensor) -> Tensor:
    """The [batch, time] loss of a head that has a `loss` method, in fp32, and 0 where a token is not `labelled`."""
    losses = head.loss(x, inputs)
    _require_per_token(losses, labelled, "the head's loss")
    return losses.float().where(labelled.to(losses.device), 0)


def _require_per_token(loss: Tensor, tokens: Tensor, what: str) -> None:
    if loss.shape != tokens.shape:
        raise UserError(
            f"{what} has shape {list(loss.shape)}, but must have a value for each token: "
            f"[batch, time], here {list(tokens.shape)}."
        )


def token_weights() -> Tensor | None:
    """The weight of each token in the running training pass, or None outside one."""
    return _pass.token_weights


def record(name: str, loss: Tensor) -> None:
    if name not in totals:
        totals[name] = torch.zeros((), device=loss.device)
    totals[name].add_(loss.detach())  # in place, since a CUDA graph holds the address


@contextmanager
def adding_losses(
    weights: Tensor | None, collected: list[AddedLoss] | None = None, recomputed: bool = False
) -> Iterator[None]:
    """Let a forward pass add losses. They go into `collected`, or without it their gradients are injected."""
    before = dict(vars(_pass))
    _pass.token_weights = weights
    _pass.collected = collected
    _pass.recomputed = recomputed
    try:
        yield
    finally:
        vars(_pass).update(before)


def recomputation_contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """Activation checkpointing's `context_fn`, so that a pass is recomputed with its own micro-batch's weights."""
    return nullcontext(), adding_losses(_pass.token_weights, recomputed=True)


def inject_loss(x: Tensor, loss: Tensor, name: str) -> Tensor:
    """Passes `x` on. In the backward pass, `loss` gets a gradient of 1."""
    if not _pass.recomputed:
        record(name, loss)
    return x.clone()


def _inject_backward(ctx: Any, dx: Tensor) -> tuple[Tensor, Tensor, None]:
    return dx, dx.new_ones((), dtype=torch.float32), None


if __package__ == "argonne.model":  # an export's copy of this file injects nothing, and may share our process
    define_op(inject_loss, lambda x, loss, name: torch.empty_like(x))
    torch.library.register_autograd("argonne::inject_loss", _inject_backward)
