"""When a plan for GPUs has CUDA graphs, compiling and fp8."""

import json
import re
from dataclasses import replace

import pytest

from argonne import train
from argonne.errors import UserError
from argonne.model.config import ArgonneConfig
from argonne.model.tuning import Lora, Tuning
from argonne.planner.workload import Workload
from tests.planner.test_planner import LARGE, SMALL, plan_for

LORA = Tuning(Lora(8, 16, 0, ("attention.query",)), unfrozen=())


@pytest.fixture
def dry_run(capsys):
    def run(words):
        assert train.main(["--dry-run", *words.split()]) == 0
        return "".join(capsys.readouterr())

    return run


def test_graphs_are_the_default_and_gain_most_at_small_micro_batches():
    def gain(size):
        chosen, plain = (plan_for(SMALL, "H100", micro_batch_size=size, cuda_graphs=on) for on in (None, False))
        assert chosen.plan.cuda_graphs and not plain.plan.cuda_graphs
        return plain.step_seconds / chosen.step_seconds

    assert gain(1) > 2 and 1 <= gain(32) < 1.1


@pytest.mark.parametrize(
    ("config", "request_"),
    [
        (SMALL, {"dp": 2, "fsdp": True}),
        (SMALL, {"tuning": replace(LORA, quantize="nf4")}),
        (replace(SMALL, dropout=0.1), {"activation_checkpointing": True}),
    ],
)
@pytest.mark.parametrize("asked", [None, True])
def test_there_are_no_graphs_where_they_cannot_apply(config, request_, asked):
    assert not plan_for(config, "2xH100", cuda_graphs=asked, **request_).plan.cuda_graphs


def test_the_plan_says_why_it_has_no_graphs(dry_run):
    text = dry_run("--preset 125m --hardware 2xH100 --dp 2 --fsdp --cuda-graphs")
    assert "no CUDA graphs, since FSDP" in text and "warning: CUDA graphs are off" in text


def graphs_memory(schedule):
    """What graphs add on the last of four ranks, and the estimate with them."""
    graphed = plan_for(SMALL, "4xH100", 32, pp=4, schedule=schedule, micro_batch_size=2, cuda_graphs=True)
    return (graphed.memory - replace(graphed, plan=replace(graphed.plan, cuda_graphs=False)).memory)[-1], graphed


def test_micro_batches_in_flight_share_their_graphs_scratch():
    """The last stage has one in flight under 1F1B, and all 16 under GPipe. Each has the head's forward pass."""
    extra, graphed = graphs_memory("gpipe")
    assert extra - 1.1 * 15 * graphed.costs.scratch[-1] == pytest.approx(graphs_memory("1f1b")[0])
    assert graphs_memory("1f1b")[0] > 0


def test_each_slot_keeps_what_its_deferred_weight_gradients_read():
    extra, graphed = graphs_memory("zero-bubble-v")
    mlp = 2 * 2048 * (2 * SMALL.mlp_width + 768)  # the bf16 gradients of the outputs of gate, up and down
    assert graphed.costs.deferred[2] == mlp
    assert extra > 8 * graphed.by_stage(graphed.costs.deferred)[3:5].min() + graphs_memory("1f1b")[0] / 4


@pytest.mark.parametrize("gpu", ["A100", "5090", "MI300X"])
def test_experts_are_looped_over_where_grouped_mm_has_no_kernel(dry_run, gpu):
    text = dry_run(f"--preset moe-1b --hardware {gpu} --cuda-graphs")
    assert f"no CUDA graphs, since grouped_mm loops over the experts on the {gpu}" in text
    assert "warning: CUDA graphs are off" in text


def test_the_loop_over_experts_costs_most_at_small_micro_batches():
    sparse = replace(SMALL, n_experts=64, experts_per_token=4, mlp_width=512)

    def slowdown(size):
        kernel = plan_for(sparse, "H200", micro_batch_size=size, cuda_graphs=False)
        loop = replace(kernel)
        vars(loop)["speeds"] = kernel.speeds._replace(loops_over_experts=True)
        return loop.step_seconds / kernel.step_seconds

    assert slowdown(1) > 1.5 * slowdown(64) and slowdown(64) > 1
    assert plan_for(sparse, "H200").plan.cuda_graphs


def test_fp8_under_fsdp_quantizes_at_each_use_and_keeps_no_copies():
    def estimate(precision, fsdp):
        return plan_for(LARGE, "8xH200", pp=1, fsdp=fsdp, precision=precision, compile=True, micro_batch_size=1)

    assert estimate("fp8", True).step_seconds < estimate("bf16", True).step_seconds
    assert estimate("fp8", True).costs.forward[2] > estimate("fp8", False).costs.forward[2]
    assert estimate("fp8", True).costs.state_bytes[2] == estimate("bf16", True).costs.state_bytes[2]


def test_graphs_are_dropped_where_only_a_plan_without_them_fits():
    fixed = {"micro_batch_size": 16, "activation_checkpointing": False}
    graphed = plan_for(SMALL, "H100", **fixed)
    just_too_small = int(0.99 * graphed.memory_utilization * graphed.hardware.memory[0])
    plain = plan_for(SMALL, replace(graphed.hardware, memory=(just_too_small,)), **fixed)
    assert graphed.plan.cuda_graphs and not plain.plan.cuda_graphs and plain.memory_utilization <= 1


@pytest.mark.parametrize(
    ("words", "compiled"),
    [("--steps 10", False), ("--steps 10000", True), ("--steps 10 --compile", True), ("--no-compile", False)],
)
def test_compiling_is_the_default_once_the_run_repays_it(dry_run, words, compiled):
    assert json.loads(dry_run(f"--preset 125m --hardware H100 --json {words}"))["compile"] == compiled


@pytest.mark.parametrize(
    ("words", "compiled"),
    [
        ("--device cpu", True),
        ("--device cpu --n-experts 16", False),
        ("--device cpu --n-experts 16 --compile", True),
        ("--hardware H100 --n-experts 16", True),
    ],
)
def test_experts_compile_by_default_only_on_a_gpu(capsys, words, compiled):
    assert train.main(f"--dry-run --json --preset 10m --precision bf16 --steps 1000000 {words}".split()) == 0
    assert json.loads(capsys.readouterr().out)["compile"] == compiled


def test_zero_bubble_can_be_compiled():
    plan = plan_for(SMALL, "2xH100", pp=2, schedule="zero-bubble", compile=True).plan
    assert (plan.schedule, plan.compile) == ("zero-bubble", True)


def test_the_fp8_hint_is_near_what_an_h200_measured(dry_run):
    """There, a prototype of fp8 took `1b` from 78.6K tokens/s to 92.0K."""
    hint = re.search(r"--precision fp8 is predicted to be ([\d.]+)x", dry_run("--preset 1b --hardware H200"))
    assert float(hint[1]) == pytest.approx(92.0 / 78.6, abs=0.07)


@pytest.mark.parametrize(
    "words",
    [
        "--preset 1b --hardware A100",
        "--preset 10m --hardware H100",
        "--preset 1b --hardware H100 --precision fp8",
    ],
)
def test_there_is_no_fp8_hint_where_it_cannot_run_or_would_not_pay(dry_run, words):
    assert "--precision fp8" not in dry_run(words)


def test_fp8_is_refused_where_it_cannot_run(dry_run):
    with pytest.raises(UserError, match="not the A100"):
        dry_run("--preset 1b --hardware A100 --precision fp8")
    with pytest.raises(UserError, match="frozen"):
        plan_for(SMALL, "H100", precision="fp8", tuning=LORA)
    with pytest.raises(UserError, match="multiples of 16"):
        plan_for(replace(SMALL, block_size=1000), "H100", precision="fp8")


def test_value_tables_count_as_memory_and_traffic_but_not_as_compute():
    modern = ArgonneConfig(32768, 2048, 14, 6, 768, arch="modern", qk_norm=True)
    plain, fast = (Workload(config, 2048, 128, "muon") for config in (modern, replace(modern, arch="fast")))
    assert fast.trained - plain.trained == 3 * 32768 * 768 + 768 + 14 * 128
    assert (fast.flops_per_token, fast.muon_elements) == (plain.flops_per_token, plain.muon_elements)


def test_a_window_counts_the_keys_that_it_sees():
    full = ArgonneConfig(100, 1024, 4, 2, 128, arch="modern", qk_norm=True)
    windowed = replace(full, window=128, full_attention_every=4)
    skipped_keys = sum(max(query - 128, 0) for query in range(1024)) / 1024
    saved = Workload(full, 1024, 1).flops_per_token - Workload(windowed, 1024, 1).flops_per_token
    assert saved == pytest.approx(3 * 12 * 128 * skipped_keys, rel=0.01)
