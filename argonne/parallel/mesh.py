"""A rank's place in the layout, and the process groups that carry tensors."""

import math
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from argonne.parallel.control import ControlGroup
from argonne.planner.plan import Plan

_TIMEOUT = timedelta(hours=2)  # longer than the slowest stage takes to compile; the heartbeat notices a hang sooner

Group = dist.ProcessGroup | None  # a group of one rank is None


class Mesh:
    """The groups use NCCL on GPUs and gloo on CPUs. Those with the same members are one group."""

    def __init__(self, plan: Plan, control: ControlGroup, device: torch.device) -> None:
        self.control, self.device, self.on_gpu = control, device, device.type == "cuda"
        self.pp, self.dp, self.cp, self.tp, self.ep = plan.pp, plan.dp, plan.cp, plan.tp, plan.ep
        self._ranks = ranks = np.arange(plan.workers).reshape(plan.pp, plan.dp, plan.cp, plan.tp)
        self.pp_rank, self.dp_rank, self.cp_rank, self.tp_rank = np.argwhere(ranks == control.rank)[0].tolist()
        self._groups: dict[str, Group] = {}
        self._fsdp_meshes: dict[tuple[int, int], DeviceMesh] = {}
        self.world_group = self._group(ranks, 0, 1, 2, 3)
        self.pp_group = self._group(ranks, 0)
        self.stage_group = self._group(ranks, 1, 2, 3)
        self.cp_group, self.tp_group = self._group(ranks, 2), self._group(ranks, 3)
        self.replica_group = self._group(ranks, 1, 2)  # they hold the same shard of a tensor-parallel matrix
        self.sequence_group = self._group(ranks, 2, 3)  # they split each sequence, in the order of their ranks
        self.ep_group = self._group(ranks.reshape(plan.pp, -1, plan.ep), 2)
        self.expert_replicas = self._group(ranks.reshape(plan.pp, -1, plan.ep), 1)
        self.tp_mesh = self._device_mesh()["tp"] if plan.tp > 1 else None
        self.generating = False  # then tokens come one at a time, so every rank holds whole sequences
        # These follow from more than the degrees. They are made now, while no tensor has taken the memory.
        self.embedding_group(plan)
        self.copy_group(plan)
        for stride in (plan.tp, plan.ep):
            self.fsdp_mesh(plan, stride)

    def embedding_group(self, plan: Plan) -> Group:
        """The ranks that have this pipeline's embedding and its head, if those are two."""
        head_rank = plan.rank_of_stage(-1)
        return self._group(self._ranks[[0, head_rank]], 0) if head_rank else None

    def copy_group(self, plan: Plan) -> Group:
        """The ranks that hold one copy of a stage's split matrices between them."""
        return self._group(self._ranks.reshape(-1, plan.fsdp_shards * plan.tp), 1)

    def fsdp_mesh(self, plan: Plan, stride: int) -> DeviceMesh | None:
        """For weights that `stride` consecutive ranks have split already. Under HSDP it is [copies, shards]."""
        shards = plan.fsdp_shards * plan.tp // stride
        if not plan.fsdp or shards == 1:
            return None
        if (shards, stride) not in self._fsdp_meshes:
            self._fsdp_meshes[shards, stride] = self._new_fsdp_mesh(shards, stride)
        return self._fsdp_meshes[shards, stride]

    def _new_fsdp_mesh(self, shards: int, stride: int) -> DeviceMesh:
        ranks = self._ranks.reshape(self.pp, -1, shards, stride)
        within: Any = self._group(ranks, 2)
        across = self._group(ranks, 1)
        if across is None:
            return DeviceMesh.from_group(within, self.device.type)
        own = ranks[self.pp_rank, :, :, self.control.rank % stride].tolist()
        return DeviceMesh.from_group([across, within], self.device.type, own, mesh_dim_names=("copies", "shards"))

    def _group(self, ranks: np.ndarray, *dims: int) -> Group:
        """Make the groups that run along `dims` of `ranks`, as every rank must, and return the one that this is in."""
        rows = np.moveaxis(ranks, dims, range(-len(dims), 0))
        groups = rows.reshape(-1, math.prod(ranks.shape[dim] for dim in dims)).tolist()
        if len(groups[0]) > 1 and str(groups) not in self._groups:
            own = None
            for members in groups:
                group = dist.new_group(members, _TIMEOUT, "nccl" if self.on_gpu else "gloo")
                own = group if self.control.rank in members else own
            all_reduce(torch.zeros(1, device=self.device), own)  # NCCL must connect before its first batched send
            self._groups[str(groups)] = own
        return self._groups.get(str(groups))

    def _device_mesh(self) -> DeviceMesh:
        """The axes that have more than one rank, by name."""
        axes = {name: dim for dim, name in enumerate(("pp", "dp", "cp", "tp")) if self._ranks.shape[dim] > 1}
        groups: Any = [self._group(self._ranks, dim) for dim in axes.values()]
        return DeviceMesh.from_group(
            groups, self.device.type, self._ranks.squeeze().tolist(), mesh_dim_names=tuple(axes)
        )

    def dp_rank_of(self, rank: int) -> int:
        return rank // (self.cp * self.tp) % self.dp

    def global_rank(self, pp_rank: int) -> int:
        """The rank that has this place in this rank's pipeline."""
        stage_size = self.dp * self.cp * self.tp
        return self.control.rank + (pp_rank - self.pp_rank) * stage_size


def rank_in(group: Group) -> int:
    return 0 if group is None else group.rank()


def size_of(group: Group) -> int:
    return 1 if group is None else group.size()


def all_reduce(tensor: Tensor, group: Group) -> Tensor:
    """Sum in place over the group."""
    if group is not None:
        dist.all_reduce(tensor, group=group)
    return tensor
