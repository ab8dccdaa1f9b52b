"""How long a plan's step will take, and how much memory each of its workers will need."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from argonne.planner.communication import backward_waits, exchanges_of, gather_waits, part_traffic
from argonne.planner.cost_model import (
    Costs,
    Speeds,
    distinct_costs,
    muon_scratch,
    residual_bytes,
    speeds_of,
)
from argonne.planner.hardware import Hardware
from argonne.planner.links import Collective, Operation
from argonne.planner.partition import running_sums
from argonne.planner.plan import Plan, Schedule, is_zero_bubble, runs_in_rounds, stage_ranks, stages_per_worker
from argonne.planner.simulator import Kind, Span, in_flight, run_seconds, simulate
from argonne.planner.workload import Workload

HEADROOM = 0.08  # the share of the free memory that a plan leaves for this estimate's errors

_RUNTIME = {"cpu": 275e6, "cuda": 1.5e9}  # torch itself; on a GPU its context and workspaces
_COMMUNICATOR = 0.6e9  # NCCL's buffers, which torch's allocator never sees
_COMPILER = 200e6
_DISTRIBUTED = 80e6  # importing the schedules or FSDP
_FRAGMENTATION = 1.1
_GLOO_CALL = 4e-4  # seconds to send or receive, which a CPU worker can't spend on computing
_GLOO_FSDP = 7  # how much slower gloo gathers and scatters than it sends
_HIDDEN = 0.9  # the most of a reduction that the last backward pass hides, since the last bucket comes after it


@dataclass(frozen=True)
class Estimate:
    work: Workload
    hardware: Hardware
    plan: Plan
    measured_flops: float | None = None  # a CPU thread's FLOP/s, in place of the nominal figure

    @cached_property
    def speeds(self) -> Speeds:
        plan = self.plan
        return speeds_of(self.hardware, plan.precision, plan.threads, plan.workers, self.measured_flops)

    @cached_property
    def _distinct_costs(self) -> np.ndarray:
        return distinct_costs(self.work, self.plan, self.speeds)

    @cached_property
    def costs(self) -> Costs:
        return Costs(*self._distinct_costs[:, self.work.distinct_index])

    @cached_property
    def totals(self) -> Costs:
        """Each of the costs, summed over the whole model."""
        return Costs(*(self._distinct_costs @ self.work.distinct_counts))

    @cached_property
    def _ranks(self) -> list[int]:
        return stage_ranks(self.plan.schedule, self.plan.pp)

    @property
    def _runs(self) -> int:
        return self.plan.accumulation_steps(self.work.batch_size)

    def by_stage(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.plan.cuts[:-1])

    def by_worker(self, values: np.ndarray) -> np.ndarray:
        """Sum a value for each stage into one for each pipeline rank."""
        return np.bincount(self._ranks, values)

    @cached_property
    def _send_bytes(self) -> int:
        """The bytes that one micro-batch carries from stage to stage."""
        tokens = self.plan.micro_batch_size * self.work.block_size // (self.plan.cp * self.plan.tp)
        width = self.work.edit.sent_width if self.work.edit else self.work.config.n_embd
        return residual_bytes(self.plan.precision) * tokens * width

    @cached_property
    def _action_seconds(self) -> dict[Kind, list[float]]:
        forward, backward, wgrad = (self.by_stage(seconds) for seconds in self.costs[:3])
        if not self.plan.splits_backward:
            backward, wgrad = backward + wgrad, 0 * wgrad
        return {"forward": forward.tolist(), "backward": backward.tolist(), "weights": wgrad.tolist()}

    @cached_property
    def _scheduled_seconds(self) -> dict[Kind, list[float]]:
        """Each action's length, with the time that a CPU spends on sending and receiving."""
        seconds = dict(self._action_seconds)
        if not self.plan.on_gpu:
            for kind in ("forward", "backward"):
                seconds[kind] = (seconds[kind] + _GLOO_CALL * self._neighbours).tolist()
        return seconds

    @cached_property
    def _transfers(self) -> list[float]:
        """The seconds of a send from each stage to the next, in the pipeline where the two are farthest apart."""
        size = self.plan.ranks_per_stage
        transfers = []
        for pair in pairwise(self._ranks):
            first = min(pair) * size
            last = (max(pair) + 1) * size - 1 if pair[0] != pair[1] else first
            transfers.append(self.speeds.links.send_seconds(self._send_bytes, first, last))
        return transfers

    @property
    def timelines(self) -> list[list[Span]]:
        plan = self.plan
        return simulate(plan.schedule, plan.pp, plan.micro_batches, self._scheduled_seconds, self._transfers)

    @cached_property
    def busy_seconds(self) -> np.ndarray:
        """Each pipeline rank's forward and backward work in a step."""
        return self.by_worker(self.by_stage(self.costs.passes)) * self.plan.micro_batches * self._runs

    @cached_property
    def _distinct_exchange_seconds(self) -> np.ndarray:
        """A row for each field of `Exchanges`, and a column for each distinct part."""
        links = self.speeds.links
        exchanges = [exchanges_of(self.work, part, self.plan) for part in self.work.distinct_parts]
        return np.array([[links.seconds(*collectives) for collectives in each] for each in exchanges]).T

    @property
    def _exchange_seconds(self) -> np.ndarray:
        return self._distinct_exchange_seconds[:, self.work.distinct_index]

    @cached_property
    def least_replica_seconds(self) -> float:
        """The mean rank's wait for its replicas, if computing hid all that it could. It needs no cuts."""
        totals = self.totals
        gather, regather, scatter, reduce, update = self._distinct_exchange_seconds @ self.work.distinct_counts
        backward = totals.backward + totals.wgrad
        one_run = max(gather - totals.forward, 0)
        one_run += scatter if self.plan.pp > 1 else max(regather + scatter - backward, 0)
        return (self._runs * one_run + max(reduce - backward, 0) + update) / self.plan.pp

    @cached_property
    def _fsdp_waits(self) -> np.ndarray:
        """Each part's seconds of waiting for FSDP, in one run of the schedule."""
        gather, regather, scatter, _, _ = self._exchange_seconds
        if not self.plan.on_gpu:  # a collective takes the cores that would compute
            return _GLOO_FSDP * (gather + regather + scatter)
        if self.plan.pp > 1:  # torch's schedules scatter a stage's gradients after its last backward pass
            return gather_waits(gather, self.costs) + scatter
        return gather_waits(gather, self.costs) + backward_waits(regather, scatter, self.costs)

    @cached_property
    def _tied_all_reduce(self) -> Collective:
        """The first and the last stage sum their gradients of a tied embedding, each for its own shard."""
        plan = self.plan
        copies = 2 if self.work.config.tie_embeddings and not self.plan.ends_share_rank else 1
        size = 4 * self.work.parts[-1].trained_matrices / plan.state_shards
        return Collective("all_reduce", size, copies, max(plan.pp - 1, 1) * plan.ranks_per_stage)

    @cached_property
    def _replica_seconds(self) -> float:
        """The time in a step that the slowest rank waits for its replicas, and for a tied embedding's other copy."""
        plan = self.plan
        links = self.speeds.links
        *_, reduce, update = self._exchange_seconds
        reducing = self.by_worker(self.by_stage(reduce))
        if plan.on_gpu and not (plan.fsdp and plan.pp > 1):
            backward = self.by_worker(self.by_stage(self.costs.backward + self.costs.wgrad))
            reducing -= np.minimum(_HIDDEN * reducing, backward)
        waiting = reducing + self.by_worker(self.by_stage(self._runs * self._fsdp_waits + update))
        return waiting.max() + links.seconds(self._tied_all_reduce) + 4 * links.latency * (plan.workers > 1)

    @cached_property
    def traffic(self) -> list[dict[Operation, int]]:
        """For each pipeline rank, the bytes that one of its workers puts through each operation in a step.

        They are an all-gather's outputs, and any other operation's inputs, with the worker's own share.
        """
        plan = self.plan
        sends = self._runs * plan.micro_batches * self._send_bytes * self._neighbours
        traffic: list[Counter[Operation]] = [Counter() for _ in range(plan.pp)]
        for stage, parts in enumerate(plan.stages):
            own = traffic[plan.rank_of_stage(stage)]
            own["send"] += int(sends[stage])
            for index in parts:
                own.update(part_traffic(self.work, self.work.parts[index], self.plan, self._runs, plan.micro_batches))
        if self._tied_all_reduce.ranks > 1:
            for own in (traffic[0], traffic[-1]):
                own["all_reduce"] += round(self._tied_all_reduce.bytes)
        return [dict(+own) for own in traffic]

    @cached_property
    def _gradient_seconds(self) -> float:
        plan = self.plan
        one_run = run_seconds(plan.schedule, plan.pp, plan.micro_batches, self._scheduled_seconds, self._transfers)
        return max(one_run * self._runs, self.busy_seconds.max()) + self._replica_seconds

    @cached_property
    def _update_seconds(self) -> float:
        return self.by_worker(self.by_stage(self.costs.update)).max()

    @cached_property
    def step_seconds(self) -> float:
        return float(self._gradient_seconds + self._update_seconds)

    @cached_property
    def least_step_seconds(self) -> float:
        """A lower bound on the step, which needs no simulation."""
        plan = self.plan
        forward = np.add(self._action_seconds["forward"], [*self._transfers, 0])
        backward = np.add(self._action_seconds["backward"], [*self._transfers, 0])
        # A rank idles until the first micro-batch comes, and unless it has deferred work, once the last has gone back.
        lead = (forward if plan.splits_backward else forward + backward)[: plan.pp]
        working = (self.busy_seconds + self._runs * (np.cumsum(lead) - lead)).max()
        # The first stage has only so many micro-batches on their way through the pipeline and back.
        trips = plan.micro_batches / in_flight(plan.schedule, plan.pp, plan.micro_batches).most[0]
        travelling = self._runs * trips * (forward + backward).sum()
        return max(working, travelling) + self._replica_seconds + self._update_seconds

    @property
    def tokens_per_second(self) -> float:
        return self.work.batch_size * self.work.block_size / self.step_seconds

    @property
    def mfu(self) -> float | None:
        """Model FLOPs utilization of the 16-bit peak, as in a run's metrics. None in fp32, or without a data sheet."""
        if not (gpu := self.hardware.gpu) or self.plan.precision == "fp32":
            return None
        return self.tokens_per_second * self.work.flops_per_token / (gpu.flops * self.plan.workers)

    @property
    def bubbles(self) -> list[float]:
        """The fraction of the forward and backward passes in which each pipeline rank is idle."""
        return np.maximum(1 - self.busy_seconds / self._gradient_seconds, 0).tolist()

    @cached_property
    def _in_flight(self) -> np.ndarray:
        """For each stage. A graph's slot is reserved even while the worker's other stage has its peak."""
        counts = in_flight(self.plan.schedule, self.plan.pp, self.plan.micro_batches)
        return np.array(counts.most if self.plan.cuda_graphs else counts.at_peak)

    @cached_property
    def _slot_bytes(self) -> np.ndarray:
        """What each part holds for one micro-batch in flight."""
        reserves_deferred = self.plan.cuda_graphs and self.plan.splits_backward
        return self.costs.activations + reserves_deferred * self.costs.deferred

    @cached_property
    def _neighbours(self) -> np.ndarray:
        """How many of each stage's neighbours are on another rank."""
        crossings = np.diff([self._ranks[0], *self._ranks, self._ranks[-1]]) != 0
        return crossings[:-1].astype(int) + crossings[1:]

    @cached_property
    def _buffers(self) -> np.ndarray:
        """A schedule holds a receive buffer for each of its micro-batches, on each side that has a neighbour."""
        plan = self.plan
        return stages_per_worker(plan.schedule) * self._neighbours * plan.micro_batches * self._send_bytes

    @cached_property
    def communicators(self) -> np.ndarray:
        """Each pipeline rank's NCCL communicators: one for each of its groups, and one for each send/recv peer."""
        plan = self.plan
        ends = np.arange(plan.pp) % max(plan.pp - 1, 1) == 0
        stage, tp, sequence = plan.ranks_per_stage, plan.tp, plan.cp * plan.tp
        # A group is its size and its ranks' stride. Those with the same members are one.
        members = {(plan.workers, 1), (plan.pp, stage), (stage, 1), (tp, 1), (plan.cp, tp), (plan.replicas, tp)}
        members |= {(sequence, 1), (plan.ep, 1), (stage // plan.ep, plan.ep), (plan.dp * (tp > 1), sequence)}
        if plan.fsdp:
            members |= {(plan.fsdp_shards, tp), (stage // plan.state_shards, plan.state_shards)}
            members |= {(plan.state_shards, 1), (plan.state_shards // plan.ep, plan.ep)}
        embedding_group = ends * (plan.pp > 2 and not self.plan.ends_share_rank)
        groups = sum(size > 1 for size, _ in members) + embedding_group
        ring = runs_in_rounds(plan.schedule)  # then the last rank also sends to the first
        return groups + np.minimum(2 - ends * (not ring), plan.pp - 1)

    @cached_property
    def _runtime(self) -> np.ndarray:
        plan = self.plan
        if plan.on_gpu:
            return _RUNTIME["cuda"] + _COMMUNICATOR * self.communicators
        imported = _COMPILER if plan.compile else _DISTRIBUTED if plan.pp * plan.tp > 1 or plan.fsdp else 0
        return np.full(plan.pp, _RUNTIME["cpu"] + imported)

    @cached_property
    def _muon_scratch(self) -> float:
        return muon_scratch(self.work, self.plan)

    @cached_property
    def memory(self) -> np.ndarray:
        """Each pipeline rank's peak, in bytes."""
        plan = self.plan
        costs = self.costs
        persistent = self.by_worker(self.by_stage(costs.state_bytes) + self._buffers)
        if self.plan.ends_share_rank and self.work.config.tie_embeddings:
            persistent[0] -= costs.state_bytes[0]
        scratch = np.maximum.reduceat(costs.scratch, plan.cuts[:-1])
        largest_scratch = np.zeros(plan.pp)
        np.maximum.at(largest_scratch, self._ranks, scratch)
        activations = self.by_worker(self._in_flight * self.by_stage(self._slot_bytes)) + largest_scratch
        if plan.cuda_graphs:  # each stage and the optimizer keep a pool for their scratch, and evaluation needs more
            working = activations + self.by_worker(scratch) + self._muon_scratch
            working[self._ranks[-1]] += (self._in_flight[-1] - 1) * costs.scratch[-1]  # each slot's pool has logits
        else:  # the optimizer reuses the activations' memory
            working = np.maximum(activations, self._muon_scratch)
        return self._runtime + _FRAGMENTATION * (persistent + working)

    def least_memory_utilization(self, schedule: Schedule) -> float:
        """About the least that a schedule needs with any cuts, which is when each rank is as full as the next."""
        plan = self.plan
        totals = self.totals
        state = totals.state_bytes
        if self.work.config.tie_embeddings:
            state *= self.work.parameter_count / (self.work.parameter_count + self.work.parts[0].parameters)
        if stages_per_worker(schedule) == 1:  # each rank has one micro-batch more in flight than the next
            held = 1 / sum(1 / (state + count * totals.activations) for count in range(1, plan.pp + 1))
        else:  # the mean rank has at least three for every four ranks
            deferred = totals.deferred * (plan.cuda_graphs and not plan.fsdp and is_zero_bubble(schedule))
            held = state / plan.pp + 0.75 * (totals.activations + deferred)
        if not plan.on_gpu:
            return (_RUNTIME["cpu"] + _FRAGMENTATION * held) * plan.workers / self.hardware.memory[0]
        groups = 2 * (plan.pp > 1) + (plan.ranks_per_stage > 1)
        return (_RUNTIME["cuda"] + _COMMUNICATOR * groups + _FRAGMENTATION * held) / self.hardware.most_free

    @cached_property
    def available(self) -> np.ndarray:
        """The free bytes at each pipeline rank: the least among its replicas."""
        plan, memory = self.plan, self.hardware.memory
        if not plan.on_gpu:
            return np.full(plan.pp, memory[0] / plan.workers)
        return np.array(memory[: plan.workers]).reshape(plan.pp, -1).min(axis=1)

    @cached_property
    def memory_utilization(self) -> float:
        """The largest ratio of needed to available memory. Above 1, the plan can't run."""
        return float((self.memory / self.available).max())

    @property
    def fits(self) -> bool:
        return self.memory_utilization <= 1 - HEADROOM

    def reaches(self) -> list[np.ndarray]:
        """For the partitioner: as far as each stage has the memory to go, from each part that it might start at."""
        plan = self.plan
        scratch = self.costs.scratch.max()
        usable = ((1 - HEADROOM) * self.available - self._runtime) / _FRAGMENTATION
        spare = (usable - scratch - plan.cuda_graphs * self._muon_scratch) / stages_per_worker(plan.schedule)
        limits = spare[self._ranks] - self._buffers - plan.cuda_graphs * scratch
        sums = running_sums(self.costs.state_bytes) + self._in_flight[:, None] * running_sums(self._slot_bytes)
        return [own.searchsorted(own + limit, "right") - 1 for own, limit in zip(sums, limits.clip(0), strict=True)]
