"""Planning tensor, context and expert parallelism."""

import json
from dataclasses import replace

import pytest

from argonne import train
from argonne.errors import UserError
from argonne.model.config import ArgonneConfig
from argonne.planner.estimate import Estimate
from argonne.planner.hardware import Hardware, parse_hardware
from argonne.planner.plan import Plan
from argonne.planner.search import Request, choose_plan
from argonne.planner.workload import Workload

DENSE = ArgonneConfig(vocab_size=32768, block_size=8192, n_layer=2, n_head=16, n_embd=2048, arch="modern")
SPARSE = replace(DENSE, n_experts=32, experts_per_token=2, mlp_width=2048, norm_topk_prob=True)
CPU = Hardware("cpu", "CPU", (10**12,), 8, False)
ONE = Plan(1, 1, False, "1f1b", (0, 6), 1, 1, False, "cuda", 1, "bf16", True)
ATTENTION, MLP = 1, 2


def estimate_of(config, hardware="16xH100", **fields):
    return Estimate(Workload(config, config.block_size, 16), parse_hardware(hardware), replace(ONE, **fields))


def planned(config, hardware, batch_size=4, **request):
    hardware = parse_hardware(hardware) if isinstance(hardware, str) else hardware
    return choose_plan(Workload(config, config.block_size, batch_size), hardware, Request("bf16", True, **request))


def degrees(estimate):
    return tuple(getattr(estimate.plan, name) for name in ("pp", "dp", "cp", "tp", "ep"))


@pytest.mark.parametrize(
    ("config", "fields", "part", "bytes_each"),
    [  # fp32 weights and gradients and a bf16 copy, then AdamW's 8 bytes over the replicas
        (DENSE, {"tp": 4}, MLP, 18 / 4),
        (DENSE, {"cp": 4}, MLP, 10 + 8 / 4),
        (DENSE, {"dp": 2, "cp": 2, "tp": 2, "fsdp": True}, MLP, 16 / 8),
        (replace(DENSE, n_kv_head=2), {"tp": 4}, ATTENTION, 18 * (16 / 4 + 2) / (16 + 2)),
        (SPARSE, {"tp": 4}, MLP, 10 + 8 / 4),
        (SPARSE, {"dp": 8, "ep": 4}, MLP, (10 + 8 / 2) / 4),
        (SPARSE, {"dp": 8, "ep": 4}, ATTENTION, 10 + 8 / 8),
    ],
)
def test_a_rank_holds_its_share_of_the_state(config, fields, part, bytes_each):
    estimate = estimate_of(config, **fields)
    assert estimate.costs.state_bytes[part] / estimate.work.parts[part].parameters == pytest.approx(bytes_each, 0.01)


def test_the_residual_stream_is_split_by_cp_and_tp():
    estimate = estimate_of(DENSE, cp=2, tp=4, activation_checkpointing=True)
    assert estimate.costs.activations[MLP] == estimate._send_bytes == 2 * 8192 * 2048 / 8


@pytest.mark.parametrize(
    ("config", "fields", "part", "rows"),
    [  # the rows of bf16 hidden states that leave a rank
        (DENSE, {"tp": 4}, MLP, 2 * 8192 * 3 / 4),
        (DENSE, {"cp": 4}, ATTENTION, 4 * 2048 * 3 / 4),
        (DENSE, {"cp": 4}, MLP, 0),
        (SPARSE, {"dp": 4, "ep": 4}, MLP, 1.25 * 2 * 2 * 8192 * 3 / 4),
    ],
)
def test_a_slower_link_costs_the_collectives_bytes(config, fields, part, rows):
    fast, slow = estimate_of(config, **fields), estimate_of(config, **fields)
    for estimate, link in ((fast, 2e9), (slow, 1e9)):
        vars(estimate)["speeds"] = estimate.speeds._replace(launch=0, links=estimate.speeds.links._replace(node=link))
    assert (slow.costs.forward - fast.costs.forward)[part] == pytest.approx(rows * 2 * 2048 / 2e9)


def test_a_group_that_spans_nodes_is_slower():
    together = estimate_of(DENSE, tp=16)
    apart = replace(together, hardware=together.hardware.in_cluster(network=25, per_node=8))
    together = replace(together, hardware=together.hardware.in_cluster(network=25, per_node=16))
    assert apart.step_seconds > 2 * together.step_seconds


@pytest.mark.parametrize(
    ("hardware", "given", "expected"),
    [
        (CPU, {"ep": 2}, (1, 2, 1, 1, 2)),
        (CPU, {"tp": 2, "ep": 2}, (1, 1, 1, 2, 2)),
        (CPU, {"pp": 2, "cp": 2, "ep": 4}, (2, 2, 2, 1, 4)),
        ("8xH100", {"pp": 1, "dp": 2, "tp": 2, "ep": 1}, (1, 2, 1, 2, 1)),
        ("8xH100", {"pp": 1, "tp": 1, "cp": 2, "ep": 8}, (1, 4, 2, 1, 8)),
    ],
)
def test_given_degrees_are_kept_and_set_the_workers(hardware, given, expected):
    estimate = planned(SPARSE, hardware, **{"pp": 1} | given, cuda_graphs=True)
    assert degrees(estimate) == expected and not estimate.plan.cuda_graphs
    smaller = estimate.plan.smaller()
    assert degrees(backed_off := replace(estimate, plan=smaller)) == expected
    assert backed_off.memory.max() <= estimate.memory.max()


@pytest.mark.parametrize(
    ("config", "given", "words"),
    [
        (DENSE, {"tp": 3}, "must divide the model's 16 heads"),
        (DENSE, {"ep": 2}, "this one has none"),
        (DENSE, {"tp": 2, "workers": 3}, "must multiply to 3 workers"),
        (SPARSE, {"dp": 2, "pp": 2, "ep": 4}, "--ep must divide a stage's workers"),
    ],
)
def test_degrees_that_cannot_run_are_refused(config, given, words):
    with pytest.raises(UserError, match=words):
        planned(config, CPU, **given)


def test_an_axis_is_added_only_where_it_is_faster():
    assert degrees(planned(DENSE, "4xH100", batch_size=32)) == (1, 4, 1, 1, 1)
    chosen, plain = (planned(DENSE, "4xH100", batch_size=1, **given) for given in ({}, {"tp": 1, "cp": 1}))
    assert chosen.plan.cp * chosen.plan.tp > 1 and 1.1 * chosen.step_seconds <= plain.step_seconds


def test_tp_and_ep_stay_inside_a_node_even_where_nothing_else_fits():
    hardware, given = replace(parse_hardware("8xH100-9GB"), per_node=2), {"pp": 1, "cp": 1, "fsdp": False}
    wide = replace(SPARSE, block_size=512)
    across = planned(wide, hardware, **given)
    assert not across.fits and max(across.plan.tp, across.plan.ep) == 2
    assert planned(wide, replace(hardware, per_node=8, memory=(10**10,) * 8), **given).plan.ep > 2


def test_a_plugin_s_optimizer_keeps_whole_parameters():
    work = Workload(SPARSE, 8192, 1, own_optimizer=True)
    plan = choose_plan(work, parse_hardware("4xH100"), Request("bf16", True, pp=1)).plan
    assert (plan.tp, plan.ep) == (1, 1) and plan.cp > 1


def dry_run(capsys, arguments):
    assert train.main(["--dry-run", "--json", "--compile", "--preset", *arguments.split()]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_refusal_names_the_degrees_that_fit(capsys):
    arguments = "1b --n-layer 2 --block-size 524288 --hardware 4xH100-40GB --micro-batch-size 1"
    with pytest.raises(UserError, match=r"Run it with --pp 1 --dp 1 .*--[ct]p [24]") as refusal:
        dry_run(capsys, f"{arguments} --pp 1 --dp 4")
    plan = dry_run(capsys, f"{arguments} {str(refusal.value).rpartition('Run it with ')[2]}")
    assert max(plan["peak_memory"]) <= 0.92 * 40e9


@pytest.mark.slow
def test_7b_fits_a_context_of_131072_on_64_gpus(capsys):
    plan = dry_run(capsys, "7b --block-size 131072 --hardware 64xH100")
    assert max(plan["peak_memory"]) <= 0.92 * 80e9
    assert plan["pp"] * plan["dp"] * plan["cp"] * plan["tp"] == 64 and plan["tp"] <= 8
