"""Finding the best of many outlines, while cutting and simulating only those that could be it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from argonne.planner.estimate import HEADROOM, Estimate
from argonne.planner.partition import balanced_cuts, partition
from argonne.planner.plan import Plan, Schedule, is_zero_bubble, runnable_count, stages_per_worker

MARGIN = 1.025  # of plans this close to the fastest, the simplest is taken
_PRECISION = 1.005  # the search ends once no outline could be this much faster than the best so far


@dataclass(frozen=True)
class Outline:
    """A plan that lacks its cuts and its accumulation steps."""

    base: Estimate  # it has all but the schedule, so that the schedules share its sums
    schedule: Schedule

    @cached_property
    def plan(self) -> Plan:
        return replace(self.base.plan, schedule=self.schedule)

    @cached_property
    def ideal_seconds(self) -> float:
        """Its step with equal stages, one run of the schedule, and the least waiting for other replicas."""
        plan = self.base.plan
        totals = self.base.totals
        once = totals.passes
        micro_batches = -(-self.base.work.batch_size // (plan.dp * plan.micro_batch_size))
        lead = totals.forward if is_zero_bubble(self.schedule) and not plan.fsdp else once
        bubble = lead * (plan.pp - 1) / stages_per_worker(self.schedule)
        return (once * max(micro_batches, plan.pp) + bubble + totals.update) / plan.pp + self.base.least_replica_seconds

    @cached_property
    def least_memory_utilization(self) -> float:
        return self.base.least_memory_utilization(self.schedule)

    @cached_property
    def smallest(self) -> Estimate:
        """Its plan that needs the least memory, or one that fits."""
        return self._with_cuts(min(self.plan.pp, self.plan.micro_batches))

    @cached_property
    def fitted(self) -> Estimate | None:
        """Its plan with the fewest of 1, 2, 4... accumulation steps that fit. Each adds a bubble, and saves buffers."""
        if not self.smallest.fits:
            return None
        longer = (self._with_cuts(count) for count in self._longer_counts())
        return next((estimate for estimate in longer if estimate.fits), self.smallest)

    def _longer_counts(self) -> Iterator[int]:
        count = self.plan.micro_batches
        while count > self.plan.pp:
            yield count
            count = -(-count // 2)

    @cached_property
    def _balanced(self) -> Plan:
        stages = self.plan.pp * stages_per_worker(self.schedule)
        return replace(self.plan, cuts=balanced_cuts(tuple(self.base.costs.passes.tolist()), stages))

    def _with_cuts(self, micro_batches: int) -> Estimate:
        """The fastest cuts for a schedule of this length, or if those don't fit, the fastest that do."""
        plan = replace(self._balanced, micro_batches=runnable_count(self.schedule, self.plan.pp, micro_batches))
        balanced = replace(self.base, plan=plan)
        if balanced.fits or plan.pp == 1:
            return balanced
        cuts = partition(balanced.costs.passes, len(plan.stages), balanced.reaches())
        if cuts is None:
            return balanced
        uneven = replace(balanced, plan=replace(plan, cuts=cuts))
        return min(balanced, uneven, key=lambda estimate: estimate.memory_utilization)

    def under(self, cutoff: float) -> Estimate | None:
        """Its plan, if that fits and has a step of less than `cutoff` seconds. The cheapest tests come first."""
        if self.ideal_seconds >= cutoff or self.fitted is None or self.fitted.least_step_seconds >= cutoff:
            return None
        return self.fitted if self.fitted.step_seconds < cutoff else None


def fastest_fitting(outlines: Sequence[Outline], cutoff: float = math.inf) -> Estimate | None:
    """The first plan that is within `MARGIN` of the fastest, among those that fit and are under `cutoff` seconds."""
    outlines = [outline for outline in outlines if outline.least_memory_utilization <= 1 - HEADROOM]
    fastest = math.inf
    for outline in sorted(outlines, key=lambda outline: outline.ideal_seconds):
        estimate = outline.under(min(cutoff, fastest / _PRECISION))
        if estimate:
            fastest = estimate.step_seconds
    close = (outline.under(min(cutoff, MARGIN * fastest)) for outline in outlines)
    return next(filter(None, close), None)


def nearest_to_fitting(outlines: Sequence[Outline]) -> Estimate:
    by_floor = sorted(outlines, key=lambda outline: outline.least_memory_utilization)
    nearest = by_floor[0].smallest
    for outline in by_floor:
        if outline.least_memory_utilization >= nearest.memory_utilization:
            break
        nearest = min(nearest, outline.smallest, key=lambda estimate: estimate.memory_utilization)
    return nearest
