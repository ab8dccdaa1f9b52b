"""What replicas exchange for each part of a model, and how much of that time their computing hides."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from argonne.planner.cost_model import MUON_ROUND_BYTES, Costs, axis_collectives, residual_bytes, shard_of
from argonne.planner.links import Collective, Operation
from argonne.planner.plan import Plan
from argonne.planner.workload import Part, Workload, uses_muon

_BUCKET_BYTES = 2**25  # of ZeRO-1's fp32 gradients
_IN_BACKWARD: dict[Operation, Operation] = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather"}


class Exchanges(NamedTuple):
    """A part's collectives among its replicas."""

    gather: list[Collective]  # FSDP's weights, in each accumulation step
    regather: list[Collective]  # the same again, for the backward pass
    scatter: list[Collective]  # FSDP's gradients, in each accumulation step
    reduce: list[Collective]  # the gradients, once a step
    update: list[Collective]  # in and after the optimizer's step


def exchanges_of(work: Workload, part: Part, plan: Plan) -> Exchanges:
    if part.kind == "embedding" and work.config.tie_embeddings and plan.ends_share_rank:
        return Exchanges([], [], [], [], [])  # the head has its matrix
    shard = shard_of(work, part, plan)
    own = shard.part
    muon_elements = own.trained_matrices if uses_muon(work, part) and not part.experts else 0

    def muon(pieces: float, holders: int) -> Collective:
        """A rank's pieces of split matrices go to their owners in fp32, and those of the updates come back."""
        rounds = 4 * pieces / MUON_ROUND_BYTES
        return Collective("all_to_all", (4 + residual_bytes(plan.precision)) * pieces, holders, calls=2 * rounds)

    if plan.fsdp and shard.shards > 1:
        gather = [Collective("all_gather", plan.itemsize * own.parameters, shard.shards, shard.stride)]
        reshards = plan.pp == 1 and part.is_sublayer
        scatter = [Collective("reduce_scatter", 4 * own.trained, shard.shards, shard.stride)]
        groups = shard.replicas // shard.shards
        across = Collective("all_reduce", 4 * own.trained / shard.shards, groups, shard.shards * shard.stride)
        update = [muon(muon_elements / shard.shards, shard.shards * plan.tp)]
        return Exchanges(gather, gather if reshards else [], scatter if own.trained else [], [across], update)

    buckets = 4 * own.trained / _BUCKET_BYTES
    reduce = Collective("reduce", 4 * own.trained, shard.replicas, shard.stride, buckets)
    is_tied_head = part.kind == "head" and work.config.tie_embeddings
    cast = 0 if is_tied_head or plan.fsdp else own.trained_matrices  # only `FusedLinear` keeps a cast
    weights = plan.itemsize * cast + 4 * (own.trained - cast)
    broadcast = Collective("broadcast", weights, shard.replicas, shard.stride, buckets)
    return Exchanges([], [], [], [reduce], [broadcast, muon(muon_elements / shard.replicas, plan.tp)])


def part_traffic(work: Workload, part: Part, plan: Plan, runs: int, micro_batches: int) -> Counter[Operation]:
    """The bytes in a part's collectives, for a step of so many `runs` of a schedule of `micro_batches`."""
    exchanges = exchanges_of(work, part, plan)
    forward = axis_collectives(work.config, shard_of(work, part, plan), plan)
    backward = [each._replace(operation=_IN_BACKWARD.get(each.operation, each.operation)) for each in forward]
    recomputed = forward if plan.activation_checkpointing and part.is_sublayer else []
    saves_output = work.config.dropout or "output_norm" in work.config.design.norms
    if not plan.compile and not saves_output:  # recomputing stops at the last tensor that is saved
        recomputed = [each for each in recomputed if each.operation != "reduce_scatter"]
    repeats = [
        (runs * micro_batches, forward + recomputed + backward),
        (runs, exchanges.gather + exchanges.regather + exchanges.scatter),
        (1, exchanges.reduce + exchanges.update),
    ]
    traffic: Counter[Operation] = Counter()
    for times, collectives in repeats:
        for collective in collectives:
            if collective.ranks > 1:
                traffic[collective.operation] += round(times * collective.bytes)
    return traffic


def gather_waits(gather: np.ndarray, costs: Costs) -> np.ndarray:
    """How long each part waits for its weights in a forward pass, given the seconds that each all-gather takes.

    A sublayer's is prefetched while the part before it computes. The embedding's and the head's come first.
    """
    waits = gather.copy()
    waits[1:-1] = np.maximum(gather[1:-1] - costs.forward[:-2], 0)
    return waits


def backward_waits(regather: np.ndarray, scatter: np.ndarray, costs: Costs) -> np.ndarray:
    """The same for one stage's backward pass, where a sublayer hides the next all-gather and the last reduce-scatter.

    Nothing is left to hide the first sublayer's reduce-scatter, or the embedding's and the head's.
    """
    in_flight = np.zeros_like(scatter)
    in_flight[1:] += regather[:-1]
    in_flight[:-2] += scatter[1:-1]
    waits = np.maximum(in_flight - costs.backward - costs.wgrad, 0)
    waits[[0, -1]] += scatter[[0, -1]]
    return waits
