"""Frozen linear layers held in 4 or 8 bits.

bitsandbytes packs and unpacks the matrices, and the matmul is ours: a matrix is unpacked once in the forward pass and
once in the backward pass, and never kept. bitsandbytes' own 4-bit layer is avoided because on some CPUs it
repacks itself at the first evaluation, and passes no gradient afterwards.
"""

import logging
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from argonne.errors import import_extra

_BLOCK = 64  # NF4 weights that share a scale
_SCALE_BLOCK = 256  # scales that share a scale of their own: the double quantization


@cache
def load_bitsandbytes() -> ModuleType:
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it recommends kernels that we don't call
    return import_extra("bitsandbytes.functional", "--quantize")


def pack(weight: Tensor, method: str) -> list[Tensor]:
    """Quantize a matrix. Returns its codes, followed by their scales."""
    bnb = load_bitsandbytes()
    if method == "int8":  # one scale for each row
        codes, scales, _ = bnb.int8_vectorwise_quant(weight.half() if weight.is_cuda else weight.float())
        return [codes, scales / 127]
    # As one row, because the CPU kernels want each row to be whole blocks.
    row = torch.nn.functional.pad(weight.flatten(), (0, -weight.numel() % _BLOCK))[None]
    codes, state = bnb.quantize_4bit(row, blocksize=_BLOCK, compress_statistics=True, quant_type="nf4")
    return [codes, state.absmax, state.state2.absmax, state.state2.code, state.offset]


def unpack(packed: list[Tensor], method: str, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    if method == "int8":
        codes, scales = packed
        return torch.mul(codes, scales[:, None], out=codes.new_empty(rows, columns, dtype=dtype))
    bnb = load_bitsandbytes()
    codes, scale_codes, scale_scales, table, offset = packed
    scales = bnb.dequantize_blockwise(scale_codes, absmax=scale_scales, code=table, blocksize=_SCALE_BLOCK) + offset
    state = bnb.QuantState(scales, (1, 2 * codes.numel()), blocksize=_BLOCK, quant_type="nf4", dtype=dtype)
    return bnb.dequantize_4bit(codes, state).flatten()[: rows * columns].view(rows, columns)


# A custom op is opaque to torch.compile, which would otherwise save the unpacked matrix for the backward.
@torch.library.custom_op("argonne::packed_matmul", mutates_args=())
def _matmul(x: Tensor, packed: list[Tensor], method: str, width: int, backward: bool) -> Tensor:
    """`x` times the packed matrix's transpose, or `backward` times the matrix itself. `width` is the result's."""
    if backward:
        return x @ unpack(packed, method, x.shape[-1], width, x.dtype)
    return x @ unpack(packed, method, width, x.shape[-1], x.dtype).T


_matmul.register_fake(lambda x, packed, method, width, backward: x.new_empty(*x.shape[:-1], width))


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, packed, ctx.method, _, ctx.is_backward = inputs
    ctx.width = x.shape[-1]
    ctx.save_for_backward(*packed)


def _backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    packed = list(ctx.saved_tensors)
    dx = _matmul(dy, packed, ctx.method, ctx.width, not ctx.is_backward)
    return dx, [None] * len(packed), None, None, None


_matmul.register_autograd(_backward, setup_context=_save_for_backward)


class QuantizedLinear(nn.Module):
    """What a frozen linear layer becomes, with or without an adapter. Once the weight has values, call `quantize`."""

    method: str
    out_features: int
    weight: Tensor
    bias: Tensor | None
    adapter: nn.Module

    def quantize(self) -> None:
        for index, tensor in enumerate(pack(self.weight, self.method)):
            self.register_buffer(f"packed_{index}", tensor, persistent=False)
        del self.weight

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        y = _matmul(x, list(self.buffers(recurse=False)), self.method, self.out_features, False)
        if self.bias is not None:
            y = y + self.bias.to(y.dtype)
        if hasattr(self, "adapter"):
            y = y + self.adapter(x)
        return y
