"""A parameter's shards, under tensor or expert parallelism and under FSDP, and making a module communicate."""

import math
from dataclasses import dataclass
from functools import cache
from types import EllipsisType
from typing import Any

import torch
import torch.distributed._functional_collectives as funcol
from torch import Tensor, nn

from argonne.checkpoint.format import shard_suffix
from argonne.parallel.mesh import Group, rank_in


@dataclass(frozen=True)
class Placement:
    """`shards` split a parameter along `dim`. `replicas` hold the same shard, so its gradient is summed over them."""

    replicas: Group = None
    shards: Group = None
    dim: int = 0

    def of(self, full: Tensor) -> Tensor:
        """This rank's shard. The last is shorter if the size doesn't divide."""
        if self.shards is None:
            return full
        return full.chunk(self.shards.size(), self.dim)[self.shards.rank()]

    @property
    def suffix(self) -> str:
        """What follows a tensor's name in a checkpoint's part."""
        if self.shards is None:
            return ""
        return shard_suffix(self.dim, self.shards.rank())


@dataclass(frozen=True)
class Shard:
    """Some rows of this rank's parameter, or of a buffer. Under FSDP they are all the rows that it holds."""

    parameter: Any
    placement: Placement = Placement()
    rows: slice | EllipsisType = ...

    @property
    def weight(self) -> Tensor:
        return to_local(self.parameter)[self.rows]

    @property
    def grad(self) -> Tensor:
        return to_local(self.parameter.grad)[self.rows]

    @property
    def is_trained(self) -> bool:
        return isinstance(self.parameter, nn.Parameter) and self.parameter.requires_grad

    def of(self, full: Tensor) -> Tensor:
        """The same rows of a tensor of the shape that the parameter has in one process."""
        own = self.placement.of(full)
        if is_dtensor(self.parameter):
            mesh = self.parameter.device_mesh
            own = rows_of(own, mesh.get_coordinate()[-1], mesh.shape[-1])
        return own[self.rows]

    def is_in_copy(self, index: int) -> bool:
        """Whether this belongs to that replica's copy, or to that one of HSDP's, counting round and round."""
        if not is_dtensor(self.parameter):
            return rank_in(self.placement.replicas) == index
        mesh = self.parameter.device_mesh
        return mesh.ndim == 1 or mesh.get_coordinate()[0] == index % mesh.shape[0]


Placements = dict[Tensor, Placement]  # by parameter
Shards = dict[str, Shard]  # by name


def is_dtensor(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")  # importing the class takes a second


def to_local(tensor: Any) -> Tensor:
    """This rank's shard of a DTensor, or all of a plain tensor, as a detached view."""
    if is_dtensor(tensor):
        with torch.no_grad():
            tensor = tensor.to_local()
    return tensor.detach()


def rows_of(full: Tensor, rank: int, ranks: int) -> Tensor:
    """The rows that FSDP gives one of so many ranks. The last ones may get fewer, or none."""
    rows = math.ceil(len(full) / ranks)
    return full[rank * rows :][:rows]


def from_full(full: Tensor, parameter: Any) -> Tensor:
    """A full tensor as a DTensor, if `parameter` is one: sharded alike if it has the same shape, or else replicated."""
    if not is_dtensor(parameter):
        return full
    from torch.distributed.tensor import distribute_tensor

    placements = parameter.placements if full.shape == parameter.shape else None
    return distribute_tensor(full, parameter.device_mesh, placements, src_data_rank=None)


def mix_in(module: nn.Module, mixin: type, **attributes: Any) -> None:
    """Put `mixin` in front of the module's class. Unlike a wrapper it keeps names, and unlike a hook it compiles."""
    module.__class__ = _subclass(mixin, type(module))  # type: ignore[arg-type]
    vars(module).update(attributes)


@cache
def _subclass(mixin: type, base: type) -> type:
    return type(mixin.__name__.lstrip("_") + base.__name__, (mixin, base), {})


def all_to_all(x: Tensor, group: Any, received: list[int] | None = None, sent: list[int] | None = None) -> Tensor:
    """Send each rank its share of the rows, by default equal ones. The backward pass sends the gradients back."""
    return funcol.wait_tensor(funcol.all_to_all_single_autograd(x.contiguous(), received, sent, group))
