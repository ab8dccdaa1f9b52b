"""Plans for many nodes: what their collectives carry, how long those take, and what others have published."""

from dataclasses import replace

import pytest

from argonne.planner.estimate import Estimate
from argonne.planner.hardware import parse_hardware
from argonne.planner.links import Collective, links_of
from argonne.planner.partition import split_model
from argonne.planner.plan import Plan, stages_per_worker
from argonne.planner.workload import Workload
from tests.job.test_summary import planned
from tests.planner.test_planner import LARGE, SMALL, plan_for
from tools.bench.planner import TORCHTITAN, llama_tokens_per_gpu

EMBEDDING = SMALL.vocab_size * SMALL.n_embd
MATRICES = 12 * (4 * 768 * 768 + 3 * 768 * SMALL.mlp_width)
HIDDEN = 2 * 1024 * 768  # a sequence's bytes between sublayers


def estimate_of(config=SMALL, hardware=None, optimizer="adamw", pp=1, schedule="1f1b", **fields):
    """A step of 64 sequences, one at a time."""
    stages = split_model(config, pp * stages_per_worker(schedule))
    cuts = (0, *(parts.stop for parts in stages))
    plan = Plan(pp, 1, False, schedule, cuts, 1, 4 if pp > 1 else 1, False, "cuda", 1, "bf16", True)
    work = Workload(config, config.block_size, 64, optimizer)
    return Estimate(work, hardware or parse_hardware("64xH100"), replace(plan, **fields))


@pytest.mark.parametrize("published", [figure for figure in TORCHTITAN if figure.precision == "bf16"])
def test_the_planner_is_within_15_percent_of_torchtitan(published):
    assert llama_tokens_per_gpu(published) == pytest.approx(published.tokens_per_gpu, rel=0.15)


def test_7b_keeps_64_h100s_busy(capsys):
    assert planned(capsys, "--preset 7b --hardware 64xH100")["mfu"] >= 0.48


def test_fsdp_keeps_its_speed_over_many_nodes_unless_the_network_is_slow(capsys):
    arguments = "--preset 7b --pp 1 --fsdp --optimizer adamw --micro-batch-size 2"
    one_node = planned(capsys, f"{arguments} --hardware 8xH100")["mfu"]
    many = planned(capsys, f"{arguments} --hardware 64xH100")
    assert many["mfu"] > 0.95 * one_node and max(many["idle"]) < 0.05
    assert planned(capsys, f"{arguments} --hardware 64xH100 --fsdp-group 64 --network 10")["mfu"] < one_node / 3


def test_a_slow_network_gets_groups_of_a_node():
    def plan(network):
        hardware = parse_hardware("32xH100").in_cluster(network, per_node=4)
        return plan_for(LARGE, hardware, 1024, pp=1, fsdp=True, micro_batch_size=2, tp=1, cp=1).plan

    assert plan(50).fsdp_group == 4 and plan(1600).fsdp_group is None


def test_replicas_that_share_a_node_use_its_own_links():
    def step(network, **fields):
        hardware = parse_hardware("16xH100").in_cluster(network, per_node=8)
        estimate = estimate_of(hardware=hardware, **fields)
        return estimate._replica_seconds, estimate._transfers

    fast_replicas, fast_sends = step(400, pp=2, dp=8)
    slow_replicas, slow_sends = step(1, pp=2, dp=8)
    assert slow_replicas == fast_replicas and slow_sends[0] > 50 * fast_sends[0]
    assert step(1, dp=16)[0] > 50 * step(400, dp=16)[0]
    inside, across, inside_too = step(1, pp=4, dp=4)[1]
    assert inside == inside_too < across / 50


@pytest.mark.parametrize(
    ("collective", "seconds"),
    [  # a node's own links carry 315 GB/s, and each GPU's card 10 GB/s
        (Collective("all_gather", 1e12, 8), 7 / 8 * 1000 / 315),
        (Collective("all_gather", 1e12, 64), 63 / 64 * 1000 / 80),
        (Collective("all_reduce", 1e12, 8, stride=8), 2 * 7 / 8 * 1000 / 10),
        (Collective("broadcast", 1e12, 16, stride=4), 1000 / 20),
        (Collective("all_to_all", 1e12, 64), 56 / 64 * 1000 / 10),
        (Collective("all_reduce", 1e12, 1), 0),
    ],
)
def test_a_collective_leaves_a_node_by_its_members_cards(collective, seconds):
    links = links_of(parse_hardware("64xH100").in_cluster(100, None), 64)
    assert links.seconds(collective) == pytest.approx(seconds, rel=1e-3)


def test_zero_1_reduces_gradients_and_broadcasts_weights_once_a_step():
    parameters = SMALL.parameter_count
    cast = MATRICES + EMBEDDING  # with the head
    assert estimate_of(dp=8).traffic == [{"reduce": 4 * parameters, "broadcast": 4 * parameters - 2 * cast}]
    assert estimate_of().traffic == [{}]


@pytest.mark.parametrize("group", [None, 2])
def test_fsdp_s_traffic(group):
    parameters = SMALL.parameter_count
    blocks = parameters - 2 * EMBEDDING - 768
    runs = 64 // 8
    expected = {
        "all_gather": runs * 2 * (parameters + blocks),  # the blocks are gathered again for the backward pass
        "reduce_scatter": runs * 4 * parameters,
        "all_to_all": (4 + 2) * MATRICES / (group or 8),
    }
    if group:
        expected["all_reduce"] = 4 * parameters / group
    assert estimate_of(optimizer="muon", dp=8, fsdp=True, fsdp_group=group).traffic == [expected]


def test_a_v_sends_nothing_at_its_tip_and_holds_a_tied_embedding_once():
    tied = replace(SMALL, tie_embeddings=True)
    each = {"send": 3 * 64 * HIDDEN, "all_reduce": 4 * EMBEDDING}
    assert estimate_of(tied, pp=2, schedule="zero-bubble").traffic == [each, each]
    assert estimate_of(tied, pp=2, schedule="zero-bubble-v").traffic == [{"send": 2 * 64 * HIDDEN}] * 2
    saved = (
        estimate_of(pp=2, schedule="zero-bubble-v").memory - estimate_of(tied, pp=2, schedule="zero-bubble-v").memory
    )
    assert saved == pytest.approx([1.1 * 16 * EMBEDDING, 0])


def test_tp_s_traffic_counts_recomputed_passes():
    def gathered(checkpointing):
        return estimate_of(tp=2, activation_checkpointing=checkpointing).traffic[0]["all_gather"] / (64 * HIDDEN)

    assert gathered(False) == 2 * 24 + 2  # each sublayer's two passes, the head's forward and the embedding's backward
    assert gathered(True) == 3 * 24 + 2
