"""A CPU's stand-in for a CUDA graph, with the same limits.

It records each operator with the very tensors that it touched, so Python numbers and addresses are frozen. A capture
leaves no result behind, and one that reads a value on the host raises.

A pool is taken at its worst. A tensor is alive from the capture that makes it to the last one that uses it, and a
replay of any other graph in its pool writes over it.
"""

from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from argonne.kernels.fp8 import fp8_backward
from argonne.kernels.fused_linear import linear_backward

aten = torch.ops.aten
HOST_READS = {aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default, aten.masked_select.default}
# A real graph holds the kernels that these launch, and not their Python.
CUSTOM_OPS = {
    torch.ops.argonne.linear_backward.default: linear_backward,
    torch.ops.argonne.fp8_backward.default: fp8_backward,
}
LAST_USE = {}  # by a storage's address: the number of the last capture that touched it


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


class NoHostReads(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        masked = func is aten.index.Tensor and any(index.dtype == torch.bool for index in tensors_in(args[1]))
        if func in HOST_READS or masked:
            raise RuntimeError(f"{func} waits for the device")
        return func(*args, **kwargs or {})


class Recorder(TorchDispatchMode):
    replays = captures = 0

    def __init__(self, after=None):
        super().__init__()
        self.calls, self.overwritten = [], []
        self.made = {}  # the storages that it took from its pool, by address
        self.intact = []  # the addresses of those that nothing has written over since its last replay
        self.pool = after.pool if after else []
        self.pool.append(self)
        Recorder.captures += 1
        self.number = Recorder.captures

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in CUSTOM_OPS:
            with self:
                return CUSTOM_OPS[func](*args)
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
        self.overwritten += [(tensor, tensor.clone()) for tensor in tensors_in(written)]
        result = func(*args, **kwargs)
        inputs = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(given)}
        new = [None if tensor.untyped_storage().data_ptr() in inputs else tensor for tensor in tensors_in(result)]
        self.made |= {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors_in(new)}
        for tensor in tensors_in([given, result]):
            LAST_USE[tensor.untyped_storage().data_ptr()] = self.number
        if written or any(tensor is not None for tensor in new):
            self.calls.append((func, args, kwargs, new))
        return result

    def undo(self):
        with torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
            for tensor, before in reversed(self.overwritten):
                tensor.copy_(before)
            for tensor in tensors_in([new for *_, new in self.calls]):
                if tensor.is_floating_point():
                    tensor.fill_(torch.nan)

    def replay(self):
        Recorder.replays += 1
        for other in self.pool:
            if other is not self:
                other.lose_what_was_dead_in(self.number)
        self.intact = list(self.made)
        with torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
            for func, args, kwargs, new in self.calls:
                for static, value in zip(new, tensors_in(func(*args, **kwargs)), strict=True):
                    if static is not None:
                        static.copy_(value)

    def lose_what_was_dead_in(self, capture):
        alive = {address for address in self.intact if self.number < capture <= LAST_USE[address]}
        for address in set(self.intact) - alive:
            self.made[address].fill_(0xFF)  # a NaN in every floating-point type
        self.intact = list(alive)


@contextmanager
def capture(after=None):
    with NoHostReads(), Recorder(after) as recorder:
        yield recorder
    recorder.undo()


def warm_up(forbid_sync=False):
    return NoHostReads() if forbid_sync else nullcontext()


def install(set_attribute):
    """`set_attribute` is `setattr`, or `monkeypatch.setattr`."""
    from argonne.kernels import cuda_graph

    set_attribute(cuda_graph, "capture", capture)
    set_attribute(cuda_graph, "warm_up", warm_up)
