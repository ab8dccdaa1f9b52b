"""The head's matmul and the cross-entropy, fused and run in chunks of tokens, so that the full logits never exist."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from argonne.batch import IGNORE
from argonne.kernels.fused_linear import FusedLinear, accumulate_wgrad
from argonne.model.config import chunk_rows
from argonne.model.gpt import Head, LayerInputs
from argonne.model.losses import add_loss, own_loss, record
from argonne.model.parts import is_stock, same_code
from argonne.model.token_rows import LinearWithRows

Softmax = Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor, Tensor]]


def softmax_with_gradient(
    logits: Tensor, targets: Tensor, z_loss: float, join_shards: Callable[[Tensor], Tensor] | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each token's cross-entropy and log-sum-exp in fp32, and the logits' gradient in their own dtype.

    The gradient is that of the cross-entropy plus `z_loss` times the square of the log-sum-exp. It may be written
    over the logits.

    For a shard of the vocabulary, `join_shards` turns its [tokens, 1] log-sum-exp into the whole one. A negative target
    lies in another shard, which alone reports that token.
    """
    columns = targets.clamp(min=0)[:, None]
    is_here = (targets >= 0).float()[:, None]
    target_logits = logits.gather(1, columns)
    log_probabilities = _log_softmax(logits)
    log_z = target_logits - log_probabilities.gather(1, columns)
    if join_shards:
        whole_log_z = join_shards(log_z)
        log_probabilities += log_z - whole_log_z
        log_z = whole_log_z
    chosen = log_probabilities.gather(1, columns)
    scale = 1 + 2 * z_loss * log_z
    dlogits = log_probabilities.exp_()
    if z_loss:
        dlogits *= scale
    # The targets' entries are written after the cast, so that a compiled kernel never stores the fp32 values.
    dchosen = chosen.exp() * scale - is_here
    dlogits = dlogits.to(logits.dtype).scatter_(1, columns, dchosen.to(logits.dtype))
    return (-chosen * is_here).flatten(), (log_z * is_here).flatten(), dlogits


def _log_softmax(logits: Tensor) -> Tensor:
    """In fp32, and on a CPU in place. The compiler places its own results."""
    if not logits.is_cpu or torch.compiler.is_compiling():
        return logits.log_softmax(dim=-1, dtype=torch.float32)
    logits = logits.float()
    return torch.log_softmax(logits, dim=-1, out=logits)


class _WithGradients(torch.autograd.Function):
    """Joins a loss to the graph, with gradients for its inputs that have been computed already."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor | None], *inputs: Tensor | None) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(None if saved is None else saved * dloss for saved in ctx.saved_tensors)


def fused_head_loss(
    output: Any,
    x: Tensor,
    targets: Tensor,
    scale: Tensor | float = 1.0,
    softmax: Softmax = softmax_with_gradient,
    skip_unlabelled: bool = False,
    z_loss: float = 0.0,
    rows: int | None = None,
) -> Tensor:
    """`scale` times the cross-entropy of `output(x)`, summed over the labelled tokens.

    Each chunk of `rows` tokens gets its gradients now, while its logits are at hand. `skip_unlabelled` saves the work
    on the other tokens, at the cost of a host sync. A `z_loss` is in the gradient, and is recorded apart.
    """
    x = x.flatten(0, -2)
    targets = targets.flatten()
    labelled = targets != IGNORE
    if skip_unlabelled and labelled.any() and not labelled.all():
        x = x[labelled]
        targets = targets[labelled]
    token_weights = (targets != IGNORE) * scale
    ids, changes = output.logit_changes(x) if isinstance(output, LinearWithRows) else (None, None)

    weight = output.weight
    padded = getattr(output, "padded_weight", weight)  # a FusedLinear's: in the compute dtype, perhaps with more rows
    vocab = len(weight)
    rows = rows or chunk_rows(vocab, x.is_cuda)
    total = x.new_zeros((), dtype=torch.float32)
    needs_dweight = torch.is_grad_enabled() and weight.requires_grad
    dx = torch.empty_like(x) if torch.is_grad_enabled() and x.requires_grad else None
    dchanges = None if changes is None else torch.empty_like(changes)
    dweight = None
    # One for all the chunks, since glibc can't fit an aligned block into the hole that one of the same size has left.
    buffer = padded.new_empty(min(rows, len(x)), len(padded))
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        for start in range(0, len(x), rows):
            chunk = slice(start, start + rows)
            shares = token_weights[chunk]
            logits = torch.mm(x[chunk].to(padded.dtype), padded.T, out=buffer[: len(shares)])
            logits[:, vocab:] = -torch.inf
            if ids is not None and changes is not None:
                logits.index_add_(1, ids, changes[chunk].to(logits.dtype))
            losses, log_z, dlogits = softmax(logits, targets[chunk].clamp(min=0), z_loss)
            total += losses @ shares
            if z_loss:
                record("z_loss", z_loss * log_z.square() @ shares)
            if dx is not None:
                dx[chunk] = (dlogits @ padded) * shares[:, None]
            if dchanges is not None:
                dchanges[chunk] = dlogits[:, ids] * shares[:, None]
            if needs_dweight:
                weighted = (x[chunk] * shares[:, None]).to(padded.dtype)
                if dweight is None:
                    dweight = (dlogits.T @ weighted).float()
                else:
                    accumulate_wgrad(dweight, dlogits, weighted)
            del dlogits  # before the next chunk's are allocated
    if dweight is not None:
        dweight = dweight[:vocab]
    return _WithGradients.apply(total, [dx, dweight, dchanges], x, weight, changes)


def head_loss(head: Any, x: Tensor, targets: Tensor, scale: Tensor | float = 1.0, **options: Any) -> Tensor:
    """`scale` times the summed cross-entropy of `head(x)`. A head that the user has changed makes its full logits."""
    if can_fuse(head):
        return fused_head_loss(head.output, head.features(x), targets, scale, **options)
    logits = head(x).float()
    if options.get("z_loss"):
        logits = _add_z_loss(logits, logits, options["z_loss"])
    targets = targets.flatten().to(logits.device)
    return scale * F.cross_entropy(logits.flatten(0, -2), targets, ignore_index=IGNORE, reduction="sum")


def own_head_loss(head: Any, x: Tensor, inputs: LayerInputs, scale: Tensor | float, z_loss: float) -> Tensor:
    """`scale` times the sum of the head's own `loss`."""
    assert inputs.targets is not None
    losses = own_loss(head, x, inputs, inputs.targets != IGNORE)
    if z_loss:
        losses = _add_z_loss(losses, head(x).float(), z_loss)
    return scale * losses.sum()


def _add_z_loss(x: Tensor, logits: Tensor, weight: float) -> Tensor:
    return add_loss(x, weight * logits.logsumexp(dim=-1).square(), "z_loss")


def head_logprobs(head: Any, x: Tensor, targets: Tensor, vocab: int) -> Tensor:
    """`linear_logprobs` for a head. One that the user has changed makes its full logits."""
    if ends_in_matmul(head):
        return linear_logprobs(head.output, head.features(x), targets, vocab)
    return linear_logprobs(nn.Identity(), head(x), targets, vocab)


def linear_logprobs(output: nn.Module, x: Tensor, targets: Tensor, vocab: int) -> Tensor:
    """[batch, time, 2]: each target's log-probability, and 1 if it is the argmax. Both are 0 where it is ignored.

    `output` makes the logits of the labelled tokens alone, a chunk at a time.
    """
    labelled = targets != IGNORE
    rows = chunk_rows(vocab, x.is_cuda)
    results = []
    for hidden, ids in zip(x[labelled.to(x.device)].split(rows), targets[labelled].split(rows), strict=True):
        logits = output(hidden).float()
        ids = ids.to(logits.device)
        logprobs = -F.cross_entropy(logits, ids, reduction="none")
        results.append(torch.stack([logprobs, logits.argmax(dim=1) == ids], dim=1).to(targets.device))
    return targets.new_zeros(*targets.shape, 2, dtype=torch.float32).index_put_((labelled,), torch.cat(results))


def last_logits(head: Any, x: Tensor, ends_in_matmul: bool) -> Tensor:
    """The last position's [batch, vocab] logits. Unless the head ends in its matmul, it may read any position."""
    return head.output(head.features(x)[:, -1]) if ends_in_matmul else head(x)[:, -1]


def ends_in_matmul(head: nn.Module) -> bool:
    """Whether the head is `output(features(x))` and no more. An edit, such as a cap on the logits, must be run."""
    return is_stock(head, Head) and same_code(Head.forward, lambda self, x: self.output(self.features(x)))


def can_fuse(head: Any) -> bool:
    linear = ends_in_matmul(head) and is_stock(head.output, nn.Linear, FusedLinear, LinearWithRows)
    return linear and head.output.bias is None
