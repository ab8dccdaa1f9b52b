"""Applying FSDP2. Each sublayer is a unit, and a stage is the root that holds its embedding and its head."""

from collections.abc import Collection, Iterable, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from argonne.model.experts import MoE
from argonne.parallel.devices import compute_dtype
from argonne.parallel.mesh import Mesh
from argonne.parallel.sharding import Placements
from argonne.parallel.stage import Stage
from argonne.planner.plan import Plan


class Sharder:
    """Shards a unit's parameters over its replicas. One that has other replicas is left to ZeRO-1."""

    def __init__(self, plan: Plan, mesh: Mesh, placements: Placements) -> None:
        self._plan = plan
        self._placements = placements
        self._dense = mesh.replica_group, mesh.fsdp_mesh(plan, stride=plan.tp)
        self._experts = mesh.expert_replicas, mesh.fsdp_mesh(plan, stride=plan.ep)

    def parameters_of(self, unit: nn.Module) -> set[Tensor]:
        """Those that sharding this unit would split. An inner unit has split its own already."""
        replicas, device_mesh = self._experts if isinstance(unit, MoE) else self._dense
        if device_mesh is None:
            return set()
        plain = (parameter for parameter in unit.parameters() if not hasattr(parameter, "to_local"))
        return {parameter for parameter in plain if self._placements[parameter].replicas is replicas}

    def shard_sublayer(self, sublayer: nn.Module) -> None:
        reshards = self._plan.pp == 1  # a pipeline would all-gather again for every micro-batch
        self._shard(sublayer, self.parameters_of(sublayer), reshards)

    def shard_stages(self, stages: Mapping[int, Stage]) -> None:
        """Call this once their sublayers are sharded. A root stays gathered, since its backward pass comes next."""
        last = stages[max(stages)]
        for stage in stages.values():
            own = self.parameters_of(stage)
            head = stage.head
            if stage.embedding is not None:
                # In a V the head is on this rank too. FSDP must see it, to keep a tied matrix one parameter. The
                # first stage is gathered before the last one runs, and is the last to finish its backward passes.
                stage.head = last.head
            self._shard(stage, own, reshards=False)
            stage.head = head
            if _is_unit(stage):
                _prefetch_forward(stage)
                _defer_all_reduce(stage)

    def _shard(self, unit: nn.Module, own: Collection[Tensor], reshards: bool) -> None:
        _, device_mesh = self._experts if isinstance(unit, MoE) else self._dense
        if device_mesh is None:
            return
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # importing it takes a second

        dtype = compute_dtype(self._plan.precision)
        sharded = fully_shard(
            unit,
            mesh=device_mesh,
            mp_policy=MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            reshard_after_forward=reshards,
            ignored_params={parameter for parameter in unit.parameters() if parameter not in own},
        )
        sharded.set_gradient_divide_factor(1)  # the loss is already a mean over the whole batch
        sharded.set_force_sum_reduction_for_comms(True)


def all_reduce_across_groups(stages: Iterable[Stage], enabled: bool) -> None:
    """Say whether the next run of the schedule ends the step. Until then, HSDP's groups each keep their own sums."""
    for stage in stages:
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


def _prefetch_forward(stage: Stage) -> None:
    """Each unit starts the next one's all-gather before it computes. FSDP does so by itself in the backward pass."""
    for unit, following in pairwise(_units(stage)):
        unit.set_modules_to_forward_prefetch([following])


def _units(stage: Stage) -> list[Any]:
    return [module for module in (stage, *stage.sublayers()) if _is_unit(module)]


def _is_unit(module: nn.Module) -> bool:
    return hasattr(module, "unshard")
