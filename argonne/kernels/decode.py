"""Kernels for generating on a CPU, where a token is a few hundred matrix-vector products and much Python overhead."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from argonne.model.gpt import Attention, RMSNorm
from argonne.model.parts import is_ours, is_stock

M = TypeVar("M", bound=nn.Module)
Kernel = Callable[[Tensor], Tensor]

_STREAMS = 4  # the rows of a matrix that MKL reads at once
_UPCAST_FROM = 8  # tokens in a matmul; fewer don't repay casting the weight to fp32
_ZERO_AND_WIDE = {  # for each dtype: a zero of it, and the dtype in which to sum squares, if that is another
    dtype: (torch.zeros((), dtype=dtype, device="cpu"), torch.float32 if dtype.itemsize < 4 else None)
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
}


class _Inlined(partial[Tensor]):
    """Stands in for a module, and calls its kernel without the overhead of `Module.__call__`."""

    module: nn.Module

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)


def with_decode_kernels(module: M, emulated: bool) -> M:
    """A shallow copy of a model in eval mode, with a kernel for each stock module. It shares the model's parameters.

    `emulated` says that the CPU has no instructions for their dtype.
    """
    clone = object.__new__(type(module))
    vars(clone).update(vars(module))
    clone._modules = dict(module._modules)
    vars(clone).update(module._parameters)  # attribute look-up finds these before `Module.__getattr__`, which is slow
    for name, child in module._modules.items():
        if child is None or not is_stock(child, type(child)):
            continue
        if is_ours(child):
            child = clone._modules[name] = with_decode_kernels(child, emulated)
        if isinstance(child, nn.ModuleList):
            vars(clone)[name] = [vars(child).get(index, layer) for index, layer in child._modules.items()]
        elif kernel := _kernel(child, emulated):
            inlined = vars(clone)[name] = _Inlined(kernel)
            vars(inlined).update(vars(child), module=child)
    if isinstance(module, Attention) and module.attend is F.scaled_dot_product_attention:
        vars(clone)["attend"] = _attend
    if isinstance(module, RMSNorm) and module.rms_norm is F.rms_norm:
        vars(clone)["rms_norm"] = _rms_norm
    return clone


def _kernel(module: nn.Module, emulated: bool) -> Callable[..., Tensor] | None:
    if type(module) is nn.Linear:
        return _linear(module, emulated)
    if type(module) in (nn.Dropout, nn.Identity):
        return lambda x: x
    return module.forward if is_ours(module) or type(module) is nn.GELU else None


def _linear(layer: Any, emulated: bool) -> Kernel:
    weight = layer.weight
    bias = layer.bias
    rows, width = weight.shape

    def upcast(x: Tensor) -> Tensor:
        """An emulated 16-bit matmul accumulates in fp32 too, but far more slowly."""
        if x.numel() < _UPCAST_FROM * width:
            return F.linear(x, weight, bias)
        return F.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)

    plain_fp32 = type(weight) is nn.Parameter and weight.dtype == torch.float32
    if not plain_fp32 or rows % _STREAMS or rows == _STREAMS or not torch.backends.mkl.is_available():
        return upcast if emulated else layer.forward
    # Neighbouring rows are short, and starve the prefetcher; rows that lie a quarter of the matrix apart make four long
    # streams. A batched matmul also uses every thread, which `mv` does not on AMD.
    groups = weight.detach().unflatten(0, (_STREAMS, -1)).permute(1, 2, 0)  # [rows / 4, width, 4], a view
    expanded = (len(groups), 1, width)
    result = weight.new_empty(len(groups), 1, _STREAMS)
    in_order = result.permute(2, 1, 0)

    def matvec(x: Tensor) -> Tensor:
        if x.numel() != width:
            return F.linear(x, weight, bias)
        torch.bmm(x.expand(expanded), groups, out=result)
        y = in_order.reshape((1, 1, rows) if x.dim() == 3 else (*x.shape[:-1], rows))  # a copy
        return y if bias is None else y.add_(bias)

    return matvec


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """`F.rms_norm`, in two calls for a single vector."""
    width = shape[-1]
    if x.numel() != width or weight is None or eps is None:
        return torch.rms_norm(x, shape, weight, eps)
    zero, wide = _ZERO_AND_WIDE[x.dtype]
    length = torch.linalg.vector_norm(x, dtype=wide).item()
    return torch.addcmul(zero, x, weight, value=(length * length / width + eps) ** -0.5)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """For one token, the query heads that share a key head take the place of positions, so the cache is read once."""
    if q.shape[2] > 1 or attn_mask is not None or is_causal:
        return F.scaled_dot_product_attention(q, k, v, attn_mask, dropout_p, is_causal, **options)
    grouped = q.reshape(*k.shape[:2], -1, q.shape[3])
    return F.scaled_dot_product_attention(grouped, k, v, dropout_p=dropout_p, **options).reshape(q.shape)
