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
_BACKENDS = {"cuda": "nccl", "cpu": "gloo"}

Group = dist.ProcessGroup | None  # a group of one rank is None


class Mesh:
    """Every rank must make the same groups, in the same order. Those with the same members are one group."""

    generating = False  # then tokens come one at a time, so every rank holds whole sequences

    def __init__(self, plan: Plan, control: ControlGroup, device: torch.device) -> None:
        self.control = control
        self.device = device
        ranks = self._ranks = np.arange(plan.workers).reshape(plan.pp, plan.dp, plan.cp, plan.tp)
        self.pp, self.dp, self.cp, self.tp = ranks.shape
        self.pp_rank, self.dp_rank, self.cp_rank, self.tp_rank = np.argwhere(ranks == control.rank)[0].tolist()
        self._groups: dict[str, Any] = {}
        self._fsdp_meshes: dict[Any, DeviceMesh] = {}
        self.world_group = self._group(ranks, 0, 1, 2, 3)
        self.pp_group = self._group(ranks, 0)
        self.stage_group = self._group(ranks, 1, 2, 3)
        self.cp_group = self._group(ranks, 2)
        self.tp_group = self._group(ranks, 3)
        self.replica_group = self._group(ranks, 1, 2)  # they hold the same shard of a tensor-parallel matrix
        self.sequence_group = self._group(ranks, 2, 3)  # they split each sequence, in the order of their ranks
        by_expert = ranks.reshape(plan.pp, -1, plan.ep)
        self.ep_group = self._group(by_expert, 2)
        self.expert_replicas = self._group(by_expert, 1)
        self.tp_mesh = DeviceMesh.from_group(self.tp_group, device.type) if self.tp_group else None
        # These follow from more than the degrees. They are made now, while no tensor has taken the memory.
        self.embedding_group(plan)
        self.copy_group(plan)
        self.fsdp_mesh(plan, plan.tp)
        self.fsdp_mesh(plan, plan.ep)

    def embedding_group(self, plan: Plan) -> Group:
        """The ranks that have this pipeline's embedding and its head, if those are two."""
        ends = sorted({0, plan.rank_of_stage(-1)})
        return self._group(self._ranks[ends], 0)

    def copy_group(self, plan: Plan) -> Group:
        """The ranks that hold one copy of a stage's split matrices between them."""
        return self._group(self._ranks.reshape(-1, plan.fsdp_shards * plan.tp), 1)

    def fsdp_mesh(self, plan: Plan, stride: int) -> DeviceMesh | None:
        """For weights that `stride` consecutive ranks have split already. Under HSDP it is [copies, shards]."""
        shards = plan.fsdp_shards * plan.tp // stride
        if not plan.fsdp or shards == 1:
            return None
        ranks = self._ranks.reshape(self.pp, -1, shards, stride)
        if ranks.shape not in self._fsdp_meshes:
            self._fsdp_meshes[ranks.shape] = self._new_fsdp_mesh(ranks, stride)
        return self._fsdp_meshes[ranks.shape]

    def dp_rank_of(self, rank: int) -> int:
        return rank // (self.cp * self.tp) % self.dp

    def _new_fsdp_mesh(self, ranks: np.ndarray, stride: int) -> DeviceMesh:
        within: Any = self._group(ranks, 2)
        across = self._group(ranks, 1)
        if across is None:
            return DeviceMesh.from_group(within, self.device.type)
        own = ranks[self.pp_rank, ..., self.control.rank % stride].tolist()
        return DeviceMesh.from_group([across, within], self.device.type, own, mesh_dim_names=("copies", "shards"))

    def _group(self, ranks: np.ndarray, *dims: int) -> Group:
        """Make the groups that run along `dims` of `ranks`, and return the one that this rank is in."""
        size = math.prod(ranks.shape[dim] for dim in dims)
        if size == 1:
            return None
        groups = np.moveaxis(ranks, dims, range(-len(dims), 0)).reshape(-1, size).tolist()
        key = str(groups)
        if key not in self._groups:
            own, _ = dist.new_subgroups_by_enumeration(groups, _TIMEOUT, _BACKENDS[self.device.type])
            all_reduce(torch.zeros(1, device=self.device), own)  # NCCL must connect before its first batched send
            self._groups[key] = own
        return self._groups[key]


def rank_in(group: Group) -> int:
    return 0 if group is None else group.rank()


def size_of(group: Group) -> int:
    return 1 if group is None else group.size()


def all_reduce(tensor: Tensor, group: Group) -> Tensor:
    """Sum in place over the group."""
    if group is not None:
        dist.all_reduce(tensor, group=group)
    return tensor
