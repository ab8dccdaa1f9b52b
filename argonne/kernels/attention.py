"""Drop-in replacements for `F.scaled_dot_product_attention`, and the masks with which they skip what is masked."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from argonne.model.config import cpu_blocks, uses_blockwise_attention
from argonne.model.custom_op import define_op
from argonne.model.masks import MASK_BLOCK, MaskFunction, mask_rows


def gpu_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Pads the heads to a size that the fused kernels take, and gives a `block_mask` to FlexAttention."""
    head_dim = q.shape[-1]
    flex = attn_mask is not None and not isinstance(attn_mask, Tensor)
    options.setdefault("scale", head_dim**-0.5)
    padding = 16 - head_dim if flex and head_dim < 16 else -head_dim % 8
    if padding:
        q, k, v = (F.pad(x, (0, padding)) for x in (q, k, v))
    if flex:
        y = _flex_attention()(q, k, v, block_mask=attn_mask, **options)
    else:
        y = F.scaled_dot_product_attention(q, k, v, attn_mask, dropout_p, is_causal, **options)
    return y[..., :head_dim] if padding else y


def block_mask(is_visible: MaskFunction, positions: Tensor, window: int | None) -> Any:
    """The mask for FlexAttention, which skips the blocks that are masked whole. It has no backward pass on a CPU.

    `create_block_mask` gives the same, but by way of ten bytes for each pair of positions.
    """
    from torch.nn.attention.flex_attention import BlockMask

    batch, time = positions.shape

    def mask_mod(sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        position = positions[sequence, query] if batch > 1 else positions[0, query]
        return is_visible(query, key, position, window)

    counts = []  # of the visible pairs in each block
    for queries, rows in mask_rows(is_visible, positions, window):
        padded = F.pad(rows, (0, -time % MASK_BLOCK, 0, -len(queries) % MASK_BLOCK))
        blocks = padded.unflatten(3, (-1, MASK_BLOCK)).unflatten(2, (-1, MASK_BLOCK))
        counts.append(blocks.view(torch.uint8).sum(dim=5, dtype=torch.uint8).sum(dim=3))
    count = torch.cat(counts, dim=2)  # [batch, 1, query blocks, key blocks]
    full = count == MASK_BLOCK**2
    partial = (count > 0) & ~full
    return BlockMask.from_kv_blocks(*_listed(partial), *_listed(full), MASK_BLOCK, mask_mod, (time, time))


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """The count of each row's blocks, and indices that begin with theirs."""
    return blocks.sum(dim=-1).int(), blocks.int().argsort(dim=-1, descending=True, stable=True).int()


@cache
def _flex_attention() -> Callable[..., Tensor]:
    """FlexAttention is a fused kernel only once it is compiled."""
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention)


def cpu_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Skips the masked scores, which torch's CPU kernel computes. The mask may be `document_lengths` or a window."""
    if isinstance(attn_mask, list):
        # Each document is a call of its own. As [1, its length, heads, head_dim], it is a view of its batch.
        documents = (_swap(x).flatten(0, 1)[None].split(attn_mask, dim=1) for x in (q, k, v))
        outputs = []
        for document in zip(*documents, strict=True):
            query, key, value = map(_swap, document)
            outputs.append(_swap(F.scaled_dot_product_attention(query, key, value, None, dropout_p, True, **options)))
        return _swap(torch.cat(outputs, dim=1).view_as(_swap(q)))
    time = q.shape[2]
    window = attn_mask if isinstance(attn_mask, int) else None
    plain = (is_causal or window) and not dropout_p and "scale" not in options and q.dtype != torch.float16
    if plain and q.requires_grad and uses_blockwise_attention(time, q.dtype == torch.bfloat16):
        y, *_ = torch.ops.argonne.blockwise_attention(_swap(q), _swap(k), _swap(v), window or time)
        return _swap(y)
    if window:
        attn_mask = _band(time, window)
    return F.scaled_dot_product_attention(q, k, v, attn_mask, dropout_p, is_causal, **options)


def _swap(x: Tensor) -> Tensor:
    """From [batch, heads, time, head_dim] to [batch, time, heads, head_dim], or back."""
    return x.transpose(1, 2)


def document_lengths(mask: Tensor, positions: Tensor) -> Any:
    """The lengths of a batch's packed documents, if they are all that `mask` says and are worth a call each."""
    starts = positions == 0
    if not starts[:, 0].all() or 32 * starts.sum() > starts.numel():
        return mask
    document = starts.cumsum(dim=1)
    if not torch.equal(mask[:, 0], (document[:, :, None] == document[:, None, :]).tril()):
        return mask
    return starts.flatten().cumsum(dim=0).bincount()[1:].tolist()


def window_size(mask: Tensor, window: int) -> Any:
    """The size of a sliding window, if that is all that `mask` says and blockwise attention may take it."""
    time = mask.shape[-1]
    if uses_blockwise_attention(time, bf16=True) and (mask == _band(time, window)).all():
        return window
    return mask


def _band(time: int, window: int) -> Tensor:
    return torch.ones(time, time, dtype=torch.bool).tril().triu(1 - window)


# Blockwise causal attention, on [batch, time, heads, head_dim]: a block of queries reads only the keys that it can see.


def _by_head(x: Tensor, kv_heads: int) -> Tensor:
    """Reshape to [batch * kv_heads, time * group, head_dim]: the query heads that share a key head become more rows."""
    batch, _, _, head_dim = x.shape
    return x.unflatten(2, (kv_heads, -1)).transpose(1, 2).reshape(batch * kv_heads, -1, head_dim)


def _by_token(x: Tensor, batch: int, time: int) -> Tensor:
    """The inverse of `_by_head`, as a [batch, time, kv_heads, group, head_dim] view."""
    return x.view(batch, len(x) // batch, time, -1, x.shape[-1]).transpose(1, 2)


def blockwise_attention(q: Tensor, k: Tensor, v: Tensor, window: int) -> list[Tensor]:
    """Returns the output, followed by each block's attention weights for the backward pass."""
    batch, time, heads, head_dim = q.shape
    kv_heads = k.shape[2]
    group = heads // kv_heads
    y = q.new_empty(q.shape)
    q, k, v = (_by_head(x, kv_heads) for x in (q, k, v))
    weights = []
    for first, start, end in cpu_blocks(time, window):
        size = end - start
        hidden = q.new_full((size, size), -torch.inf)
        scores = (q[:, start * group : end * group] * head_dim**-0.5) @ k[:, first:end].mT
        scores[:, :, -size:] += hidden.triu(1).repeat_interleave(group, dim=0)  # the future
        if end > window:
            scores[:, :, :size] += hidden.tril(start - first - window).repeat_interleave(group, dim=0)  # the far past
        weights.append(torch.softmax(scores, dim=-1, out=scores))
        y[:, start:end].unflatten(2, (kv_heads, group)).copy_(_by_token(scores @ v[:, first:end], batch, size))
    return [y, *weights]


def blockwise_attention_backward(
    dy: Tensor, q: Tensor, k: Tensor, v: Tensor, window: int, saved: list[Tensor]
) -> list[Tensor]:
    batch, time, heads, head_dim = q.shape
    kv_heads = k.shape[2]
    group = heads // kv_heads
    scale = head_dim**-0.5
    dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
    dy, q, k, v = (_by_head(x, kv_heads) for x in (dy, q, k, v))
    for (first, start, end), weights in zip(cpu_blocks(time, window), saved, strict=True):
        rows = slice(start * group, end * group)
        dscores = torch.ops.aten._softmax_backward_data(dy[:, rows] @ v[:, first:end].mT, weights, -1, q.dtype)
        for total, term, factor in (
            (dq[:, start:end], dscores @ k[:, first:end], scale),
            (dk[:, first:end], dscores.mT @ q[:, rows], scale),
            (dv[:, first:end], weights.mT @ dy[:, rows], 1),
        ):
            total.unflatten(2, (kv_heads, -1)).add_(_by_token(term, batch, total.shape[1]), alpha=factor)
    return [dq, dk, dv]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    *qkv, ctx.window = inputs
    ctx.save_for_backward(*qkv, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _autograd_backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    q, k, v, *saved = ctx.saved_tensors
    return *torch.ops.argonne.blockwise_attention_backward(gradients[0], q, k, v, ctx.window, saved), None


# Neither reads a tensor's values on the host, so each gives its own shapes when it is run on fake tensors.
define_op(blockwise_attention, fake=blockwise_attention)
define_op(blockwise_attention_backward, fake=blockwise_attention_backward)
torch.library.register_autograd("argonne::blockwise_attention", _autograd_backward, setup_context=_save_for_backward)
