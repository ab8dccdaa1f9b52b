"""A parameter's shards, under tensor or expert parallelism and under FSDP, and making a module communicate."""

from dataclasses import dataclass, field
from functools import cache
from types import EllipsisType
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import Tensor, nn

from argonne.checkpoint.format import shard_suffix
from argonne.parallel.mesh import Group, rank_in, size_of


@dataclass(frozen=True)
class Placement:
    """`shards` split a parameter along `dim`. `replicas` hold the same shard, so its gradient is summed over them."""

    replicas: Group = None
    shards: Group = None
    dim: int = 0

    def of(self, full: Tensor) -> Tensor:
        """This rank's shard. The last is shorter if the size doesn't divide."""
        return full if self.shards is None else full.chunk(size_of(self.shards), self.dim)[rank_in(self.shards)]

    def gather(self, shard: Tensor) -> Tensor:
        """The inverse of `of`, for shards of one size."""
        if self.shards is None:
            return shard
        shards = [shard.new_empty(shard.shape) for _ in range(size_of(self.shards))]
        dist.all_gather(shards, shard.contiguous(), self.shards)
        return torch.cat(shards, self.dim)

    @property
    def suffix(self) -> str:
        """What follows a tensor's name in a checkpoint's part."""
        return "" if self.shards is None else shard_suffix(self.dim, rank_in(self.shards))


Placements = dict[Tensor, Placement]  # by parameter


@dataclass(frozen=True)
class Shard:
    """Some rows of this rank's parameter. Under FSDP they are all the rows that it holds."""

    parameter: nn.Parameter
    placement: Placement = field(default_factory=Placement)
    rows: slice | EllipsisType = ...

    @property
    def weight(self) -> Tensor:
        return to_local(self.parameter)[self.rows]

    @property
    def grad(self) -> Tensor:
        return to_local(self.parameter.grad)[self.rows]

    def of(self, full: Tensor) -> Tensor:
        """The same rows of a tensor of the shape that the parameter has in one process."""
        return local_shard(self.placement.of(full), self.parameter)[self.rows]


def keep_own_shards(module: nn.Module, placements: Placements) -> None:
    for parameter in module.parameters():
        if (placement := placements[parameter]).shards:
            parameter.data = placement.of(parameter.data).clone(memory_format=torch.contiguous_format)


def to_local(tensor: Any) -> Tensor:
    """This rank's shard of a DTensor, or all of a plain tensor, as a detached view."""
    with torch.no_grad():
        return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()


def local_shard(full: Tensor, parameter: Any) -> Tensor:
    """This rank's shard of a full tensor, were it sharded as `parameter` is."""
    if not hasattr(parameter, "to_local"):
        return full
    mesh = parameter.device_mesh
    return rows_of(full, mesh.get_coordinate()[-1], mesh.shape[-1])


def rows_of(full: Tensor, rank: int, ranks: int) -> Tensor:
    """The rows that FSDP gives one of so many ranks. The last ones may get fewer, or none."""
    rows = -(-len(full) // ranks)
    return full[rank * rows : (rank + 1) * rows]


def is_in_copy(tensor: Any, index: int) -> bool:
    """Whether this rank's shard of a DTensor belongs to that one of HSDP's copies, counting round and round."""
    mesh = tensor.device_mesh
    return mesh.ndim == 1 or mesh.get_coordinate()[0] == index % mesh.shape[0]


def from_full(full: Tensor, parameter: Any) -> Tensor:
    """A full tensor as a DTensor, if `parameter` is one: sharded alike if it has the same shape, or else replicated."""
    if not hasattr(parameter, "to_local"):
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
