"""Applying FSDP2. Each sublayer is a unit, and a stage is the root that holds its embedding and its head."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from argonne.model.experts import MoE
from argonne.parallel.devices import compute_dtype
from argonne.parallel.mesh import Mesh
from argonne.parallel.sharding import Placements, is_dtensor
from argonne.parallel.stage import Stage, Stages
from argonne.planner.plan import Plan


class Sharder:
    """Shards a unit's parameters over its replicas. One that has other replicas is left to ZeRO-1."""

    def __init__(self, plan: Plan, mesh: Mesh, placements: Placements) -> None:
        self._plan = plan
        self._mesh = mesh
        self._placements = placements

    def parameters_of(self, unit: nn.Module) -> set[Tensor]:
        """Those that sharding this unit would split. An inner unit has split its own already."""
        replicas, device_mesh = self._replicas_of(unit)
        if device_mesh is None:
            return set()
        plain = (parameter for parameter in unit.parameters() if not is_dtensor(parameter))
        return {parameter for parameter in plain if self._placements[parameter].replicas is replicas}

    def shard_sublayer(self, sublayer: nn.Module) -> None:
        wholes = self.parameters_of(sublayer)
        self._shard(sublayer, wholes, reshards=self._plan.pp == 1)  # a pipeline would all-gather for every micro-batch
        for whole in wholes:  # FSDP has copied its rows, and `placements` would keep the rest alive
            whole.data = whole.new_empty(0)

    def shard_stages(self, stages: Stages) -> None:
        """Call this once their sublayers are sharded. A root stays gathered, since its backward pass comes next."""
        for stage in stages.values():
            own = self.parameters_of(stage)
            head = stage.head
            if stage.embedding is not None:
                # In a V the head is on this rank too. FSDP must see it, to keep a tied matrix one parameter. The
                # first stage is gathered before the last one runs, and is the last to finish its backward passes.
                stage.head = stages[max(stages)].head
            self._shard(stage, own, reshards=False)
            stage.head = head
            if _is_unit(stage):
                _defer_all_reduce(stage)
                for unit, following in pairwise(_units(stage)):  # in the backward pass FSDP prefetches by itself
                    unit.set_modules_to_forward_prefetch([following])

    def _replicas_of(self, unit: nn.Module) -> Any:
        """The group of the unit's replicas, and FSDP's mesh over them if there is one."""
        if isinstance(unit, MoE):
            return self._mesh.expert_replicas, self._mesh.fsdp_mesh(self._plan, self._plan.ep)
        return self._mesh.replica_group, self._mesh.fsdp_mesh(self._plan, self._plan.tp)

    def _shard(self, unit: nn.Module, own: set[Tensor], reshards: bool) -> None:
        _, device_mesh = self._replicas_of(unit)
        if device_mesh is None:
            return
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # importing it takes a second

        dtype = compute_dtype(self._plan.precision)
        sharded = fully_shard(
            unit,
            mesh=device_mesh,
            mp_policy=MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            reshard_after_forward=reshards,
            ignored_params=set(unit.parameters()) - own,
        )
        sharded.set_gradient_divide_factor(1)  # the loss is already a mean over the whole batch
        sharded.set_force_sum_reduction_for_comms(True)


def all_reduce_across_groups(stages: Stages, enabled: bool) -> None:
    """Say whether the next run of the schedule ends the step. Until then, HSDP's groups each keep their own sums."""
    for stage in stages.values():
        stage.all_reduces = enabled
        for unit in _units(stage):
            unit.set_requires_all_reduce(enabled, recurse=False)


def _defer_all_reduce(stage: Any) -> None:
    """torch's schedules turn the reduce-scatter on as each run ends, by a call that turns the all-reduce on too."""
    set_both = stage.set_requires_gradient_sync

    def set_reduce_scatter(enabled: bool) -> None:
        set_both(enabled)
        stage.set_requires_all_reduce(stage.all_reduces)

    stage.set_requires_gradient_sync = set_reduce_scatter


def _units(stage: Stage) -> list[Any]:
    return list(filter(_is_unit, [stage, *stage.sublayers()]))


def _is_unit(module: nn.Module) -> bool:
    return hasattr(module, "unshard")
