"""The schedules' orders, bubbles and micro-batches in flight."""

from dataclasses import asdict
from itertools import accumulate
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from argonne.errors import UserError
from argonne.planner import search
from argonne.planner.hardware import Hardware
from argonne.planner.plan import Plan, is_zero_bubble, runnable_count, stages_per_worker
from argonne.planner.simulator import in_flight, order, run_seconds, simulate
from argonne.records import from_dict
from tests.planner.test_planner import SMALL, plan_for

TWO_STAGES = ["interleaved", "zero-bubble", "zero-bubble-v"]
CPU = Hardware("cpu", "CPU", (10**12,), 8, False)


def equal_stages(stages):
    """Every action takes a second, and sends take no time."""
    return dict.fromkeys(["forward", "backward", "weights"], [1.0] * stages), [0.0] * stages


@given(st.sampled_from(["gpipe", "1f1b", "interleaved"]), st.integers(2, 5), st.integers(1, 4))
def test_equal_stages_give_the_textbook_bubble(schedule, pp, rounds):
    local = stages_per_worker(schedule)
    length = run_seconds(schedule, pp, pp * rounds, *equal_stages(pp * local))
    assert length == pytest.approx(2 * (local * pp * rounds + pp - 1))


@given(st.integers(2, 6), st.integers(0, 100))
def test_a_full_v_idles_only_until_the_first_micro_batch_arrives(pp, more):
    count = 2 * pp - 1 + more
    assert run_seconds("zero-bubble-v", pp, count, *equal_stages(2 * pp)) == pytest.approx(6 * count + pp - 1)


@given(st.sampled_from(TWO_STAGES), st.integers(2, 6), st.integers(1, 40))
def test_every_runnable_count_plays_out(schedule, pp, wanted):
    count = runnable_count(schedule, pp, wanted)
    actions = {len(timeline) for timeline in simulate(schedule, pp, count, *equal_stages(2 * pp))}
    assert count >= wanted and actions == {2 * count * (3 if is_zero_bubble(schedule) else 2)}


@pytest.mark.parametrize("schedule", ["1f1b", *TWO_STAGES])
@pytest.mark.parametrize(("pp", "wanted"), [(2, 100), (3, 77), (8, 130)])
def test_a_long_schedule_is_judged_well_by_its_first_rounds(schedule, pp, wanted):
    count = runnable_count(schedule, pp, wanted)
    stages = pp * stages_per_worker(schedule)
    uneven = [1 + 0.1 * (stage % 3) for stage in range(stages)]
    timings = dict.fromkeys(["forward", "backward", "weights"], uneven), [0.3] * stages
    whole = max(timeline[-1].end for timeline in simulate(schedule, pp, count, *timings))
    assert run_seconds(schedule, pp, count, *timings) == pytest.approx(whole, rel=0.02)

    actions = [action for pp_rank in range(pp) for action in order(schedule, pp, pp_rank, count)]
    change = {"forward": 1, "weights" if is_zero_bubble(schedule) else "backward": -1}
    most = [max(accumulate(change.get(a.kind, 0) for a in actions if a.stage == stage)) for stage in range(stages)]
    assert in_flight(schedule, pp, count).most == most


def test_early_stages_keep_more_in_flight():
    assert in_flight("1f1b", 4, 16).at_peak == [4, 3, 2, 1]
    assert in_flight("gpipe", 4, 64).at_peak == [64] * 4


@pytest.mark.parametrize("pp", [2, 3, 4, 8])
def test_the_v_has_torch_s_order_and_placement(pp):
    from torch.distributed.pipelining import ScheduleZBVZeroBubble

    kinds = {"FORWARD": "forward", "BACKWARD_INPUT": "backward", "BACKWARD_WEIGHT": "weights"}
    plan = Plan(pp, 1, False, "zero-bubble-v", tuple(range(2 * pp + 1)), 1, pp, False, "cpu", 1, "fp32", False)
    for count in range(1, 3 * pp + 2):
        schedule = SimpleNamespace(pp_group_size=pp, num_stages=2 * pp, _n_microbatches=count)
        for pp_rank in range(pp):
            actions = filter(None, ScheduleZBVZeroBubble._calculate_single_rank_operations(schedule, pp_rank))
            expected = [(kinds[a.computation_type.name], a.stage_index, a.microbatch_index) for a in actions]
            assert order("zero-bubble-v", pp, pp_rank, count) == expected
            assert plan.stages_of(pp_rank) == sorted({stage for _, stage, _ in expected})
            assert {plan.rank_of_stage(stage) for _, stage, _ in expected} == {pp_rank}


def test_the_v_is_kept_from_a_cpu_with_an_older_torch(monkeypatch):
    def weighed():
        request = search.Request("fp32", False, pp=2, micro_batch_size=1)
        work = plan_for(SMALL, CPU, 4, pp=1).work
        return {outline.schedule for outline in search._outlines(work, CPU, request, search._Axes())}

    monkeypatch.setattr(search, "_torch_version", lambda: "2.13.0+cpu")
    assert "zero-bubble-v" in weighed()
    monkeypatch.setattr(search, "_torch_version", lambda: "2.11.0+cu130")
    assert weighed() == {"1f1b", "interleaved", "zero-bubble"}
    with pytest.raises(UserError, match=r"needs torch 2\.13, not 2\.11\.0"):
        plan_for(SMALL, CPU, pp=2, schedule="zero-bubble-v")
    assert plan_for(SMALL, "2xH100", 4, pp=2, schedule="zero-bubble-v").plan.schedule == "zero-bubble-v"


def test_a_plan_that_was_stored_without_a_group_shards_over_all_replicas():
    stored = asdict(Plan(1, 4, True, "1f1b", (0, 6), 1, 1, False, "cpu", 1, "fp32", False))
    del stored["fsdp_group"]
    assert from_dict(Plan, stored).fsdp_shards == 4
