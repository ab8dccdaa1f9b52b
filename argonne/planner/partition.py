"""Cutting a model into stages, so that the slowest stage is as fast as it can be.

A model's parts are the embedding, then each block's attention and MLP, then the head.
"""

from functools import lru_cache
from itertools import pairwise

import numpy as np

from argonne.errors import UserError
from argonne.model.config import ArgonneConfig
from argonne.planner.cost_model import Costs, distinct_costs, speeds_of
from argonne.planner.hardware import parse_hardware
from argonne.planner.plan import Plan
from argonne.planner.workload import Workload

MAX_LAYERS = 1024
_ONE_GPU = Plan(1, 1, False, "1f1b", (), 8, 1, False, "cuda", 1, "bf16", False)


def max_stages(config: ArgonneConfig) -> int:
    """Each sublayer can be a stage, and so can the head. The embedding has too little work to be one."""
    return 2 * config.n_layer + 1


def require_parts(config: ArgonneConfig, stages: int, fix: str) -> None:
    """Refuse a model that has too few parts for so many stages, or more than can be planned."""
    if config.n_layer > MAX_LAYERS:
        raise UserError(f"n_layer is {config.n_layer:,}, but a model may have at most {MAX_LAYERS:,} layers.")
    if stages > max_stages(config):
        raise UserError(
            f"{stages} stages are more than the model has parts: {max_stages(config)}, counting each layer's "
            f"attention and MLP, and the head. {fix}"
        )


def running_sums(values: np.ndarray) -> np.ndarray:
    """Entry i is `sum(values[:i])`."""
    return np.concatenate([[0], np.cumsum(values)])


def partition(seconds: np.ndarray, stages: int, reaches: list[np.ndarray] | None = None) -> tuple[int, ...] | None:
    """The cuts that minimise the slowest stage's time, and among those the most even.

    `reaches[s][i]` is as far as stage s has the memory to go, if it starts at part i. Returns None if no split fits.
    """
    sums = running_sums(seconds)
    reaches = reaches or [np.full(len(sums), len(seconds))] * stages
    farthest = 0
    for in_memory in reaches:
        farthest = in_memory[farthest]
    if farthest < len(seconds):
        return None
    even = sums[-1] / stages
    slack = seconds.max()
    while True:  # a tight bound leaves few places for each cut
        cuts = _partition_within(sums, reaches, even + slack)
        if cuts or even + slack > sums[-1]:
            return cuts
        slack *= 4


@lru_cache(maxsize=256)
def balanced_cuts(seconds: tuple[float, ...], stages: int) -> tuple[int, ...]:
    """The best cuts where memory sets no limit."""
    cuts = partition(np.array(seconds), stages)
    assert cuts is not None
    return cuts


def _partition_within(sums: np.ndarray, reaches: list[np.ndarray], bound: float) -> tuple[int, ...] | None:
    """The best cuts among those that keep each stage within `bound` seconds."""
    parts = len(sums) - 1
    in_time = np.searchsorted(sums, sums + bound, side="right") - 1
    latest = [0]
    for in_memory in reaches:
        latest.append(min(in_time[latest[-1]], in_memory[latest[-1]]))
    earliest = np.searchsorted(sums, sums[-1] - bound * np.arange(len(reaches), -1, -1)).clip(min=2)
    earliest[0] = 0  # the next cut is at 2 or later, so that the embedding is never alone
    if (earliest > latest).any():
        return None
    first_starts = np.searchsorted(sums, sums - bound)  # for each end

    choices = []  # for each stage: a row for each place where it could end, with its starts and their seconds
    slowest = np.full(parts + 1, np.inf)  # by where the stages so far end
    slowest[0] = 0
    for stage, in_memory in enumerate(reaches):
        ends = np.arange(earliest[stage + 1], latest[stage + 1] + 1)
        first = np.maximum(first_starts[ends], earliest[stage])
        width = max(1, (np.minimum(ends - 1, latest[stage]) - first).max() + 1)
        starts = np.minimum(first[:, None] + np.arange(width), ends[:, None] - 1)
        cost = np.where(ends[:, None] <= in_memory[starts], sums[ends, None] - sums[starts], np.inf)
        choices.append((ends, starts, cost))
        slowest = _by_end(ends, np.maximum(slowest[starts], cost).min(axis=1), parts)
    if slowest[-1] > bound:
        return None

    squares = [_by_end(np.array([0]), np.zeros(1), parts)]  # the least sum of them, before each stage
    for ends, starts, cost in choices:
        cost[cost > slowest[-1] * (1 + 1e-9)] = np.inf
        squares.append(_by_end(ends, (squares[-1][starts] + cost**2).min(axis=1), parts))
    cuts = [parts]
    for (ends, starts, cost), before in zip(choices[::-1], squares[-2::-1], strict=True):
        row = cuts[-1] - ends[0]
        cuts.append(int(starts[row, (before[starts[row]] + cost[row] ** 2).argmin()]))
    return tuple(reversed(cuts))


def _by_end(ends: np.ndarray, values: np.ndarray, parts: int) -> np.ndarray:
    everywhere = np.full(parts + 1, np.inf)
    everywhere[ends] = values
    return everywhere


def split_model(config: ArgonneConfig, stages: int) -> list[range]:
    """Each stage's range of parts, balanced for identical GPUs."""
    require_parts(config, stages, "Use fewer devices.")
    speeds = speeds_of(parse_hardware("A100"), "bf16", 1, stages, None)._replace(launch=0.0)
    work = Workload(config, config.block_size, 1)
    costs = Costs(*distinct_costs(work, _ONE_GPU, speeds)[:, work.distinct_index])
    cuts = balanced_cuts(tuple(costs.passes), stages)
    return [range(start, stop) for start, stop in pairwise(cuts)]


def describe_parts(parts: range, config: ArgonneConfig) -> str:
    """A range of parts in words, such as `embedding, layers 0-3, attention 4`."""
    first, last = max(parts.start, 1), min(parts.stop, 2 * config.n_layer + 1)  # layer n is parts 2n + 1 and 2n + 2
    whole = range(first // 2, (last - 1) // 2)
    words = [
        (parts.start == 0, "embedding"),
        (first < last and first % 2 == 0, f"MLP {first // 2 - 1}"),
        (len(whole) == 1, f"layer {whole.start}"),
        (len(whole) > 1, f"layers {whole.start}-{whole.stop - 1}"),
        (first < last and last % 2 == 0, f"attention {last // 2 - 1}"),
        (parts.stop > last, "head"),
    ]
    return ", ".join(word for present, word in words if present)
