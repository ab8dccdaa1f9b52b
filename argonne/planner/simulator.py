"""Simulating torch's pipeline schedules, to predict their bubbles and the micro-batches that they keep in flight."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Literal, NamedTuple

from argonne.planner.plan import Schedule, is_zero_bubble, runs_in_rounds, stages_per_worker

Kind = Literal["forward", "backward", "weights"]

_SIMULATED_ROUNDS = 4  # a longer schedule only repeats its steady state
_SIMULATED_MICRO_BATCHES = 16
_NOT_YET = -1.0


class Action(NamedTuple):
    kind: Kind
    stage: int
    micro_batch: int


class Span(NamedTuple):
    """When a worker was busy, in seconds."""

    kind: Kind
    stage: int
    start: float
    end: float


@lru_cache(maxsize=1024)
def order(schedule: Schedule, pp: int, pp_rank: int, micro_batches: int) -> list[Action]:
    """A rank's actions: warm-up forwards, then a forward and a backward in turn, then the remaining backwards."""
    if schedule == "zero-bubble-v":
        return _v_order(pp, pp_rank, micro_batches)
    local, later = stages_per_worker(schedule), pp - 1 - pp_rank
    in_round = micro_batches // max(1, micro_batches // pp)

    def rounds(kind: Kind, stages: range) -> list[Action]:
        starts = range(0, micro_batches, in_round if local > 1 else micro_batches)
        return [
            Action(kind, stage, n) for start in starts for stage in stages for n in range(start, start + starts.step)
        ]

    stages = range(pp_rank, local * pp, pp)
    forwards, backwards = rounds("forward", stages), rounds("backward", stages[::-1])
    ahead = {
        "gpipe": micro_batches,
        "1f1b": later,
        "interleaved": in_round + 2 * later,
        "zero-bubble": in_round + later,
    }
    warm_up = min(ahead[schedule], len(forwards))
    weights = [action._replace(kind="weights") for action in backwards] if schedule == "zero-bubble" else []

    actions = forwards[:warm_up]
    for index, backward in enumerate(backwards):
        actions += [*forwards[warm_up + index : warm_up + index + 1], backward]
        if weights and index >= pp_rank:  # later ranks defer their weight gradients for longer
            actions.append(weights.pop(0))
    return actions + weights


def _v_order(pp: int, pp_rank: int, micro_batches: int) -> list[Action]:
    """ZB-V (Qi et al., 2024). A short schedule is the shortest full one, less the micro-batches that it lacks."""
    down = pp_rank
    up = 2 * pp - 1 - pp_rank
    below = pp - pp_rank  # this rank, and those nearer the V's tip
    full = max(micro_batches, 2 * pp - 1)

    def passes(stage: int) -> list[tuple[Kind, int]]:
        return [("forward", stage), ("backward", stage), ("weights", stage)]

    steps: list[tuple[Kind, int]] = []
    steps += [("forward", down)] * (2 * below - 1)
    steps += [("forward", up), ("forward", down)] * pp_rank
    steps += passes(up) * below
    steps += (passes(down) + passes(up)) * (full - pp)
    steps += [("backward", down), ("backward", up)] * pp_rank
    steps += [("backward", down), ("weights", down)] * below
    steps += [("weights", up)] * pp_rank
    steps += [("weights", down)] * pp_rank

    done: defaultdict[tuple[Kind, int], int] = defaultdict(int)
    actions = []
    for step in steps:
        if done[step] < micro_batches:
            actions.append(Action(*step, done[step]))
        done[step] += 1
    return actions


def _shortened(schedule: Schedule, pp: int, micro_batches: int) -> tuple[int, int]:
    """A count of micro-batches that reaches the same steady state, and how many of them make a round."""
    in_round = micro_batches // max(1, micro_batches // pp) if runs_in_rounds(schedule) else pp
    rounds = max(_SIMULATED_ROUNDS, _SIMULATED_MICRO_BATCHES // in_round)
    return micro_batches if schedule == "gpipe" else min(micro_batches, rounds * in_round), in_round


class InFlight(NamedTuple):
    """For each stage, its micro-batches between their forward pass and the end of their backward pass."""

    most: list[int]
    at_peak: list[int]  # at the moment when its rank's total peaks


def in_flight(schedule: Schedule, pp: int, micro_batches: int) -> InFlight:
    count, _ = _shortened(schedule, pp, micro_batches)
    return _in_flight(schedule, pp, count)


@cache
def _in_flight(schedule: Schedule, pp: int, micro_batches: int) -> InFlight:
    last = "weights" if is_zero_bubble(schedule) else "backward"
    stages = pp * stages_per_worker(schedule)
    counts = InFlight([0] * stages, [0] * stages)
    for pp_rank in range(pp):
        held: defaultdict[int, int] = defaultdict(int)
        peak = 0
        for kind, stage, _ in order(schedule, pp, pp_rank, micro_batches):
            if kind == last:
                held[stage] -= 1
            elif kind == "forward":
                held[stage] += 1
                counts.most[stage] = max(counts.most[stage], held[stage])
                if sum(held.values()) > peak:
                    peak = sum(held.values())
                    for own, count in held.items():
                        counts.at_peak[own] = count
    return counts


def max_in_flight(schedule: Schedule, pp: int, stage: int, micro_batches: int) -> int:
    return in_flight(schedule, pp, micro_batches).most[stage]


def simulate(
    schedule: Schedule, pp: int, micro_batches: int, seconds: Mapping[Kind, Sequence[float]], transfers: Sequence[float]
) -> list[list[Span]]:
    """Each worker's timeline for one run of the schedule.

    `seconds[kind][stage]` is an action's length, and `transfers[s]` a send's between stages s and s + 1.
    """
    start_times, _ = _play(schedule, pp, micro_batches, seconds, transfers)
    timelines = []
    for pp_rank, starts in enumerate(start_times):
        timed = zip(order(schedule, pp, pp_rank, micro_batches), starts, strict=True)
        timelines.append([Span(kind, stage, start, start + seconds[kind][stage]) for (kind, stage, _), start in timed])
    return timelines


def _play(
    schedule: Schedule, pp: int, micro_batches: int, seconds: Mapping[Kind, Sequence[float]], transfers: Sequence[float]
) -> tuple[list[list[float]], float]:
    """When each rank starts each action, and when the last one ends. An action waits for its input to arrive."""
    stages = len(seconds["forward"])
    arrivals = {kind: [[_NOT_YET] * micro_batches for _ in range(stages)] for kind in ("forward", "backward")}
    arrivals["forward"][0] = arrivals["backward"][-1] = [0.0] * micro_batches
    arrivals["weights"] = [[0.0] * micro_batches] * stages
    queues = [deque(order(schedule, pp, pp_rank, micro_batches)) for pp_rank in range(pp)]
    starts: list[list[float]] = [[] for _ in range(pp)]
    clocks = [0.0] * pp
    sweep = [*range(pp), *reversed(range(pp))]
    while any(queues):
        for pp_rank in sweep:
            queue = queues[pp_rank]
            now = clocks[pp_rank]
            while queue:
                kind, stage, micro_batch = queue[0]
                arrival = arrivals[kind][stage][micro_batch]
                if arrival == _NOT_YET:
                    break
                if arrival > now:
                    now = arrival
                queue.popleft()
                starts[pp_rank].append(now)
                now += seconds[kind][stage]
                if kind == "forward" and stage < stages - 1:
                    arrivals[kind][stage + 1][micro_batch] = now + transfers[stage]
                elif kind == "backward" and stage > 0:
                    arrivals[kind][stage - 1][micro_batch] = now + transfers[stage - 1]
            clocks[pp_rank] = now
    return starts, max(clocks)


def run_seconds(
    schedule: Schedule, pp: int, micro_batches: int, seconds: Mapping[Kind, Sequence[float]], transfers: Sequence[float]
) -> float:
    """How long one run of the schedule takes. A long one is extrapolated from its first rounds."""

    def length(count: int) -> float:
        return _play(schedule, pp, count, seconds, transfers)[1]

    count, in_round = _shortened(schedule, pp, micro_batches)
    if micro_batches <= 2 * count:
        return length(micro_batches)
    longer = length(count)
    each = (longer - length(count - in_round)) / in_round
    return longer + each * (micro_batches - count)


def picture(timelines: list[list[Span]], columns: int = 96) -> list[str]:
    """A line for each worker: F is forward, B backward, W wgrad, a dot idle. Its second stage is in lower case."""
    length, lines = max(timeline[-1].end for timeline in timelines), []
    for timeline in timelines:
        cells = ["."] * columns
        for span in timeline:
            for column in range(round(span.start / length * columns), round(span.end / length * columns)):
                cells[column] = span.kind[0].upper() if span.stage < len(timelines) else span.kind[0]
        lines.append("".join(cells))
    return lines
