"""The head's matmul and the cross-entropy, fused and run in chunks of tokens, so that the full logits never exist."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from argonne.batch import IGNORE
from argonne.kernels import is_stock
from argonne.kernels.fused_linear import FusedLinear
from argonne.model.config import chunk_rows
from argonne.model.edit import same_code
from argonne.model.gpt import Head, LayerInputs
from argonne.model.losses import add_loss, own_loss, record
from argonne.model.token_rows import LinearWithRows

Softmax = Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor, Tensor]]


def softmax_with_gradient(
    logits: Tensor, targets: Tensor, z_loss: float, join_shards: Callable[[Tensor], Tensor] | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each token's cross-entropy and log-sum-exp in fp32, and the logits' gradient in their own dtype.

    The gradient is that of the cross-entropy plus `z_loss` times the square of the log-sum-exp.

    For a shard of the vocabulary, `join_shards` turns its [tokens, 1] log-sum-exp into the whole one. A negative target
    lies in another shard, which alone reports that token.
    """
    columns = targets.clamp(min=0)[:, None]
    is_here = (targets >= 0).float()[:, None]
    log_probabilities = logits.log_softmax(dim=-1, dtype=torch.float32)
    log_z = logits.gather(1, columns) - log_probabilities.gather(1, columns)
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


class _LinearCrossEntropy(torch.autograd.Function):
    """Computes each chunk's gradients in the forward pass, while its logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        changes: Tensor | None,  # [tokens, len(ids)], added to the logits of `ids`
        ids: Tensor,
        padded: Tensor,
        targets: Tensor,
        token_weights: Tensor,
        softmax: Softmax,
        z_loss: float,
        rows: int,
    ) -> Tensor:
        vocab, total = len(weight), x.new_zeros((), dtype=torch.float32)
        dx, dweight = torch.empty_like(x) if x.requires_grad else None, None
        dchanges = None if changes is None else torch.empty_like(changes)
        for start in range(0, len(x), rows):
            chunk = slice(start, start + rows)
            logits = x[chunk].to(padded.dtype) @ padded.T
            logits[:, vocab:] = -torch.inf
            if changes is not None:
                logits.index_add_(1, ids, changes[chunk].to(logits.dtype))
            losses, log_z, dlogits = softmax(logits, targets[chunk], z_loss)
            total += losses @ token_weights[chunk]
            if z_loss:
                record("z_loss", z_loss * log_z.square() @ token_weights[chunk])
            if dx is not None:
                dx[chunk] = (dlogits @ padded) * token_weights[chunk, None]
            if dchanges is not None:
                dchanges[chunk] = dlogits[:, ids] * token_weights[chunk, None]
            if weight.requires_grad:
                wgrad = (dlogits.T @ (x[chunk] * token_weights[chunk, None]).to(padded.dtype))[:vocab]
                dweight = wgrad.float() if dweight is None else dweight.add_(wgrad)
            del logits, dlogits  # before the next chunk's are allocated
        ctx.save_for_backward(dx, dweight, dchanges)
        return total

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if saved is None else saved * dloss for saved in ctx.saved_tensors), *[None] * 7


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    padded: Tensor,
    targets: Tensor,
    scale: Tensor | float = 1.0,
    softmax: Softmax = softmax_with_gradient,
    skip_unlabelled: bool = False,
    z_loss: float = 0.0,
    logit_changes: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None,
    rows: int | None = None,
) -> Tensor:
    """`scale` times the cross-entropy of `x @ weight.T`, summed over the labelled tokens.

    The matmuls use `padded`, which is `weight` in the compute dtype, perhaps with more rows. `skip_unlabelled` saves
    the work on the other tokens, at the cost of a host sync. `logit_changes` is that of a `LinearWithRows`.
    A `z_loss` is in the gradient, and is recorded apart. `rows` is the tokens in a chunk.
    """
    x, targets = x.flatten(0, -2), targets.flatten()
    labelled = targets != IGNORE
    if skip_unlabelled and labelled.any() and not labelled.all():
        x, targets, labelled = x[labelled], targets[labelled], labelled[labelled]
    if not torch.is_grad_enabled():
        x, weight = x.detach(), weight.detach()
    ids, changes = logit_changes(x) if logit_changes else (None, None)
    rows = rows or chunk_rows(len(weight), x.is_cuda)
    with torch.autocast(x.device.type, enabled=False):
        return _LinearCrossEntropy.apply(
            x, weight, changes, ids, padded.detach(), targets.clamp(min=0), labelled * scale, softmax, z_loss, rows
        )


def fused_head_loss(output: Any, x: Tensor, targets: Tensor, **options: Any) -> Tensor:
    """`linear_cross_entropy` for the head's `output` layer."""
    padded = output.padded_weight if isinstance(output, FusedLinear) else output.weight
    if isinstance(output, LinearWithRows):
        options["logit_changes"] = output.logit_changes
    return linear_cross_entropy(x, output.weight, padded, targets, **options)


def head_loss(head: Any, x: Tensor, targets: Tensor, scale: Tensor | float = 1.0, **options: Any) -> Tensor:
    """`scale` times the summed cross-entropy of `head(x)`. A head that the user has changed makes its full logits."""
    if can_fuse(head):
        return fused_head_loss(head.output, head.features(x), targets, scale=scale, **options)
    logits = head(x).float()
    logits = _add_z_loss(logits, logits, options["z_loss"]) if options.get("z_loss") else logits
    targets = targets.flatten().to(logits.device)
    return scale * F.cross_entropy(logits.flatten(0, -2), targets, ignore_index=IGNORE, reduction="sum")


def own_head_loss(head: Any, x: Tensor, inputs: LayerInputs, scale: Tensor | float, z_loss: float) -> Tensor:
    """`scale` times the sum of the head's own `loss`."""
    assert inputs.targets is not None
    losses = own_loss(head, x, inputs, inputs.targets != IGNORE)
    losses = _add_z_loss(losses, head(x).float(), z_loss) if z_loss else losses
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
    labelled, rows = targets != IGNORE, chunk_rows(vocab, x.is_cuda)
    results = []
    for hidden, ids in zip(x[labelled.to(x.device)].split(rows), targets[labelled].split(rows), strict=True):
        logits = output(hidden).float()
        ids = ids.to(logits.device)
        logprobs = logits.gather(1, ids[:, None])[:, 0] - logits.logsumexp(dim=1)
        results.append(torch.stack([logprobs, logits.argmax(dim=1) == ids], dim=1).to(targets.device))
    return targets.new_zeros(*targets.shape, 2, dtype=torch.float32).index_put_((labelled,), torch.cat(results))


def last_logits(head: Any, x: Tensor, ends_in_matmul: bool) -> Tensor:
    """The last position's [batch, vocab] logits. Unless the head ends in its matmul, it may read any position."""
    return head.output(head.features(x)[:, -1]) if ends_in_matmul else head(x)[:, -1]


def ends_in_matmul(head: nn.Module) -> bool:
    """Whether the head is `output(features(x))` and no more. An edit, such as a cap on the logits, must be run."""
    return is_stock(head, Head) and same_code(Head.forward, _plain_forward)


def can_fuse(head: Any) -> bool:
    linear = ends_in_matmul(head) and is_stock(head.output, nn.Linear, FusedLinear, LinearWithRows)
    return linear and head.output.bias is None


def _plain_forward(self: Head, x: Tensor) -> Tensor:
    return self.output(self.features(x))
