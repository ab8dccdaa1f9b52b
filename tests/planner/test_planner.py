from dataclasses import replace
from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from argonne.errors import UserError
from argonne.model.config import ArgonneConfig
from argonne.model.tuning import Lora, Tuning
from argonne.planner import search
from argonne.planner.cost_model import muon_scratch, muon_stack_size
from argonne.planner.estimate import Estimate
from argonne.planner.hardware import parse_hardware
from argonne.planner.partition import describe_parts, partition, split_model
from argonne.planner.plan import Plan
from argonne.planner.ranking import MARGIN
from argonne.planner.search import Request, choose_plan, next_best
from argonne.planner.workload import Workload

SMALL = ArgonneConfig(vocab_size=32768, block_size=1024, n_layer=12, n_head=12, n_embd=768, arch="modern")
LARGE = ArgonneConfig(vocab_size=32768, block_size=2048, n_layer=32, n_head=32, n_embd=4096, arch="modern")


def plan_for(config, hardware, batch_size=256, tuning=None, **request):
    work = Workload(config, config.block_size, batch_size, tuning=tuning or Tuning())
    hardware = parse_hardware(hardware) if isinstance(hardware, str) else hardware
    return choose_plan(work, hardware, Request(**{"precision": "bf16", "compile": False} | request))


@given(st.lists(st.integers(1, 20), min_size=5, max_size=9), st.integers(1, 4))
def test_no_split_has_a_faster_slowest_stage(costs, stages):
    def slowest(cuts):
        return max(sum(costs[start:stop]) for start, stop in pairwise(cuts))

    every = [(0, *inner, len(costs)) for inner in combinations(range(2, len(costs)), stages - 1)]
    cuts = partition(np.array(costs, dtype=float), stages)
    assert cuts in every
    assert slowest(cuts) == min(map(slowest, every))


@given(st.lists(st.integers(1, 20), min_size=5, max_size=9), st.lists(st.integers(0, 6), min_size=1, max_size=4))
def test_no_split_that_fits_is_faster_or_more_even(costs, room):
    """Stage s has room for `room[s]` parts."""

    def rank(cuts):
        seconds = [sum(costs[start:stop]) for start, stop in pairwise(cuts)]
        return max(seconds), sum(each**2 for each in seconds)

    every = [(0, *inner, len(costs)) for inner in combinations(range(2, len(costs)), len(room) - 1)]
    fitting = [cuts for cuts in every if (np.diff(cuts) <= room).all()]
    reaches = [np.minimum(np.arange(len(costs) + 1) + parts, len(costs)) for parts in room]
    cuts = partition(np.array(costs, dtype=float), len(room), reaches)
    if fitting:
        assert cuts in fitting and rank(cuts) == min(map(rank, fitting))
    else:
        assert cuts is None


def test_a_model_with_too_many_layers_is_refused():
    with pytest.raises(UserError, match="12,288, but a model may have at most 1,024 layers"):
        plan_for(replace(SMALL, n_layer=12288), "H100")


@pytest.mark.parametrize(("layers", "stages"), [(5, 2), (12, 8), (2, 5)])
def test_no_layer_is_dropped_and_no_worker_is_idle(layers, stages):
    split = split_model(replace(SMALL, n_layer=layers), stages)
    assert [part for parts in split for part in parts] == list(range(2 * layers + 2))
    assert len(split) == stages and all(parts.stop > max(parts.start, 1) for parts in split)


def test_a_heavy_head_takes_layers_off_the_last_stage():
    first, last = split_model(ArgonneConfig(12000, 512, 6, 6, 384), 2)
    assert len(first) >= len(last) + 2


def test_parts_are_named():
    config = replace(SMALL, n_layer=4)
    assert describe_parts(range(6), config) == "embedding, layers 0-1, attention 2"
    assert describe_parts(range(6, 10), config) == "MLP 2, layer 3, head"
    assert describe_parts(range(9, 10), config) == "head"


def test_a_model_that_fits_gets_plain_replicas_on_every_gpu():
    plan = plan_for(SMALL, "8xA100").plan
    assert (plan.pp, plan.dp, plan.fsdp, plan.activation_checkpointing) == (1, 8, False, False)


@pytest.mark.slow
def test_a_model_that_does_not_fit_one_gpu_is_spread():
    estimate = plan_for(LARGE, "8xA100-40GB")
    assert estimate.plan.workers == 8 and (estimate.plan.pp > 1 or estimate.plan.fsdp)
    assert 16 * LARGE.parameter_count / 8 < estimate.memory.max() <= 40e9


def test_a_gpu_with_less_free_memory_gets_fewer_layers():
    even = plan_for(LARGE, "4xA100", pp=4, schedule="1f1b", micro_batch_size=1)
    hardware = replace(parse_hardware("4xA100"), memory=(80 * 10**9, 25 * 10**9, 80 * 10**9, 80 * 10**9))
    uneven = plan_for(LARGE, hardware, pp=4, schedule="1f1b", micro_batch_size=1)
    assert uneven.fits and len(uneven.plan.stages[1]) < len(even.plan.stages[1])


def test_frozen_and_quantized_weights_count_at_their_real_size():
    lora = Tuning(Lora(8, 16, 0, ("attention.query",)), unfrozen=())
    held = [
        plan_for(LARGE, "H100", tuning=tuning).costs.state_bytes.sum() / LARGE.parameter_count
        for tuning in (Tuning(), lora, replace(lora, quantize="nf4"))
    ]
    assert held == pytest.approx([18, 2, 0.58], rel=0.05)


def test_backing_off_ends_with_checkpointing_and_the_shortest_schedule():
    plan, seen = (
        plan_for(SMALL, "2xA100", batch_size=48, pp=2, schedule="1f1b", micro_batch_size=12, cuda_graphs=True).plan,
        [],
    )
    while plan:
        seen.append((plan.micro_batch_size, plan.micro_batches, plan.cuda_graphs, plan.activation_checkpointing))
        plan = plan.smaller()
    graphed = [(size, 4, True, False) for size in (12, 6, 3, 1)]
    assert seen == [*graphed, (1, 4, False, False), (1, 4, False, True), (1, 2, False, True)]


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        ({"fsdp_group": 4, "fsdp": False}, "Drop one of them"),
        ({"fsdp_group": 3, "pp": 4, "dp": 8}, "--fsdp-group 3 must divide the replicas, --dp times --cp: 8"),
        ({"fsdp_group": 3}, "must divide the replicas, --dp times --cp: 32 or 16"),
        ({"pp": 16, "schedule": "interleaved"}, "--pp-schedule 1f1b"),
        ({"pp": 26}, "more than the model has parts"),
        ({"pp": 8, "dp": 8}, "need a GPU each"),
    ],
)
def test_what_cannot_run_is_refused_with_a_way_on(request_, words):
    with pytest.raises(UserError, match=words):
        plan_for(SMALL, "32xH100", **request_)


@pytest.mark.parametrize("gigabytes", [12, 16, 20, 24, 32])
def test_a_plan_leaves_8_percent_free(gigabytes):
    assert plan_for(SMALL, f"2xA100-{gigabytes}GB", batch_size=64).memory.max() <= 0.92 * gigabytes * 1e9


@pytest.mark.parametrize(
    ("pp", "dp", "schedule", "counts"),
    [
        (1, 1, "1f1b", [0]),
        (1, 8, "1f1b", [1]),
        (2, 1, "interleaved", [2, 2]),  # the world, and the other rank
        (4, 2, "1f1b", [5, 5, 5, 5]),  # the world, pp and dp; then two neighbours, or one and the embedding's group
        (4, 2, "interleaved", [6, 5, 5, 6]),
        (4, 2, "zero-bubble-v", [4, 5, 5, 4]),  # a V's ends have one neighbour, and a tied embedding needs no group
    ],
)
def test_each_communicator_counts(pp, dp, schedule, counts):
    estimate = plan_for(SMALL, "8xH100", batch_size=16, pp=pp, dp=dp, schedule=schedule, micro_batch_size=1)
    assert estimate.communicators.tolist() == counts
    without = Estimate(estimate.work, estimate.hardware, estimate.plan)
    vars(without)["communicators"] = np.zeros(pp)
    assert estimate.memory - without.memory == pytest.approx([0.6e9 * count for count in counts])


def test_muon_s_scratch_is_capped_and_counted():
    work, matrix = Workload(LARGE, 2048, 64, "muon"), 4096 * LARGE.mlp_width
    assert [muon_stack_size(elements) for elements in (matrix, 1024 * 1024)] == [1, 8]  # 32 MiB of fp32
    sharded = Plan(1, 1024, True, "1f1b", (), 1, 1, False, "cuda", 1, "bf16", True)
    scratch = {shards: muon_scratch(work, replace(sharded, fsdp_group=shards)) for shards in (2, 8, 64, 1024)}
    assert 28 * matrix == scratch[1024] < scratch[64] < scratch[8] == scratch[2] < 4e9
    assert muon_scratch(replace(work, optimizer="adamw"), sharded) == 0
    plan = plan_for(LARGE, "64xA100", 64, pp=1, fsdp=True, activation_checkpointing=True).plan
    estimate = Estimate(work, parse_hardware("64xA100"), plan)
    assert estimate.memory[0] > 1.5e9 + 0.6e9 + estimate.costs.state_bytes.sum() + scratch[64]


def test_the_next_best_layouts_are_those_of_a_search_for_each():
    request = {"batch_size": 16, "micro_batch_size": 1, "fsdp": False, "cuda_graphs": True}
    chosen = plan_for(SMALL, "2xA100", **request)
    each = [plan_for(SMALL, "2xA100", **request | {"fsdp": True, "pp": 1})]
    for schedule in ("1f1b", "interleaved", "zero-bubble", "zero-bubble-v"):
        each.append(plan_for(SMALL, "2xA100", **request, pp=2, schedule=schedule))
    found = next_best(chosen, Request("bf16", False, micro_batch_size=1, cuda_graphs=True), 3)
    assert found == sorted(each, key=lambda estimate: estimate.step_seconds)[:3]


@pytest.mark.parametrize(("config", "gpus", "network"), [(SMALL, "4xH100", 1), (LARGE, "4xA100-48GB", 25)])
def test_the_search_skips_no_plan_that_is_clearly_faster(config, gpus, network):
    hardware = parse_hardware(gpus).in_cluster(network, per_node=2)
    request = Request("bf16", True, tp=1, cp=1)
    chosen = choose_plan(Workload(config, config.block_size, 16), hardware, request)
    outlines = search._outlines(chosen.work, hardware, request, search._Axes())
    every = [outline.fitted for outline in outlines if outline.fitted]
    assert all(estimate.least_step_seconds <= 1.001 * estimate.step_seconds for estimate in every)
    assert chosen.step_seconds <= 1.01 * MARGIN * min(estimate.step_seconds for estimate in every)
