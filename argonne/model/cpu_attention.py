"""Two short cuts for attention on a CPU, where torch's kernel computes all that a mask hides, and is slow in bf16."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from argonne.model.config import CPU_BLOCK, attends_by_blocks
from argonne.model.context import Context


def attend_on_cpu(q: Tensor, k: Tensor, v: Tensor, context: Context, dropout: float) -> Tensor | None:
    """Of [batch, heads, time, head_dim] tensors. None if neither short cut applies."""
    if not q.is_cpu or context.cache:
        return None
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if context.lengths is not None and len(context.positions) == len(q) and not torch.compiler.is_compiling():
        return _by_document(q, k, v, context.lengths.tolist(), dropout).transpose(1, 2)
    plain = context.mask is None and not dropout and q.dtype != torch.float16
    if plain and q.requires_grad and attends_by_blocks(q.shape[1], q.dtype == torch.bfloat16):
        return torch.ops.argonne.attend_by_blocks(q, k, v)[0].transpose(1, 2)
    return None


def _by_document(q: Tensor, k: Tensor, v: Tensor, lengths: list[int], dropout: float) -> Tensor:
    outputs = []
    for document in zip(*(x.flatten(0, 1)[None].split(lengths, dim=1) for x in (q, k, v)), strict=True):
        query, key, value = (x.transpose(1, 2) for x in document)
        y = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True, enable_gqa=True)
        outputs.append(y.transpose(1, 2))
    return torch.cat(outputs, dim=1).view(q.shape)


def _blocks(time: int) -> list[tuple[int, int]]:
    return [(start, min(start + CPU_BLOCK, time)) for start in range(0, time, CPU_BLOCK)]


def _by_head(x: Tensor, kv_heads: int) -> Tensor:
    """To [batch * kv_heads, time * group, head_dim]: the queries that share a key head become more rows."""
    batch, _, _, head_dim = x.shape
    return x.unflatten(2, (kv_heads, -1)).transpose(1, 2).reshape(batch * kv_heads, -1, head_dim)


def _by_token(x: Tensor, batch: int, time: int) -> Tensor:
    """The inverse, as a view with the heads in two dimensions."""
    return x.view(batch, len(x) // batch, time, -1, x.shape[-1]).transpose(1, 2)


def _by_blocks(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """A block of queries meets only the keys up to its end. Returns the result, then each block's weights."""
    (batch, time, heads, head_dim), kv_heads = q.shape, k.shape[2]
    group, results = heads // kv_heads, [q.new_empty(q.shape)]
    q, k, v = (_by_head(x, kv_heads) for x in (q, k, v))
    future = q.new_full((CPU_BLOCK, CPU_BLOCK), -torch.inf).triu_(1).repeat_interleave(group, dim=0)
    for start, end in _blocks(time):
        scores = (q[:, start * group : end * group] * head_dim**-0.5) @ k[:, :end].mT
        scores[:, :, start:] += future[: scores.shape[1], : end - start]
        results.append(torch.softmax(scores, dim=-1, out=scores))
        share = results[0][:, start:end].unflatten(2, (kv_heads, group))
        share.copy_(_by_token(scores @ v[:, :end], batch, end - start))
    return results


def _gradients(gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, kept: list[Tensor]) -> list[Tensor]:
    (batch, time, heads, head_dim), kv_heads = q.shape, k.shape[2]
    group, scale, (for_q, for_k, for_v) = heads // kv_heads, head_dim**-0.5, (x.new_zeros(x.shape) for x in (q, k, v))
    gradient, q, k, v = (_by_head(x, kv_heads) for x in (gradient, q, k, v))
    for (start, end), weights in zip(_blocks(time), kept, strict=True):
        rows = slice(start * group, end * group)
        for_scores = torch.ops.aten._softmax_backward_data(gradient[:, rows] @ v[:, :end].mT, weights, -1, q.dtype)
        for total, share, factor in (
            (for_q[:, start:end], for_scores @ k[:, :end], scale),
            (for_k[:, :end], for_scores.mT @ q[:, rows], scale),
            (for_v[:, :end], weights.mT @ gradient[:, rows], 1),
        ):
            total.unflatten(2, (kv_heads, -1)).add_(_by_token(share, batch, total.shape[1]), alpha=factor)
    return [for_q, for_k, for_v]


def _shapes(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    (batch, time, heads, _), kv_heads = q.shape, k.shape[2]
    weights = [q.new_empty(batch * kv_heads, (end - start) * heads // kv_heads, end) for start, end in _blocks(time)]
    return [q.new_empty(q.shape), *weights]


def _alike(gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, kept: list[Tensor]) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (q, k, v)]


def _keep(ctx: Any, inputs: tuple[Tensor, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor, ...]:
    q, k, v, *kept = ctx.saved_tensors
    return tuple(torch.ops.argonne.attend_by_blocks_backward(gradients[0], q, k, v, kept))


# As operators, so that a compiler leaves them whole. `custom_op` would import the compiler into every eager run.
for name, schema, function, shapes in (
    ("attend_by_blocks", "Tensor q, Tensor k, Tensor v", _by_blocks, _shapes),
    ("attend_by_blocks_backward", "Tensor gradient, Tensor q, Tensor k, Tensor v, Tensor[] kept", _gradients, _alike),
):
    torch.library.define(f"argonne::{name}", f"({schema}) -> Tensor[]")
    torch.library.impl(f"argonne::{name}", "cpu", function)
    torch.library.register_fake(f"argonne::{name}", shapes)
torch.library.register_autograd("argonne::attend_by_blocks", _backward, setup_context=_keep)
