import json
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from argonne.batch import IGNORE, Batch
from argonne.errors import UserError
from argonne.launch.supervisor import run_workers
from argonne.model.build import Materializer, build_model
from argonne.model.gpt import KVCache
from argonne.model.losses import add_loss
from argonne.model.tuning import Tuning
from argonne.parallel.control import ControlGroup
from argonne.parallel.stage import split
from argonne.planner.simulator import order
from tests.data.samples import own_tokenizer, prose, take
from tests.kernels import recorder
from tests.model.models import materialized
from tests.parallel.scenarios import (
    BATCH,
    CONFIG,
    MUON,
    READER_LAYOUTS,
    READERS,
    RECIPE,
    SHAPES,
    SHORT,
    current_on_every_replica,
    edit_and_hook,
    engine_for,
    optimizer_for,
    three_steps,
)
from tests.parallel.shares import FED, RELAY, corpus_in, one_step


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenarios")
    (folder / "text.txt").write_text(prose(2000))
    return folder


@pytest.fixture(scope="module")
def seen(tmp_path_factory, folder):
    logs, messages = tmp_path_factory.mktemp("logs"), []
    failure = run_workers("tests.parallel.scenarios", str(folder), 4, logs, None, messages.append, lambda: False)
    assert failure is None, [path.read_text() for path in logs.iterdir()]
    return sorted(messages, key=lambda message: message["rank"])


def test_stage_norms_three_and_four_make_five_and_clip_alike(seen):
    results = [worker["norms_three_and_four"] for worker in seen]
    assert [result["norm"] for result in results] == pytest.approx([5] * 4)
    assert [result["used"] for result in results] == pytest.approx([3 * 0.2, 0, 4 * 0.2, 0])


def test_every_rank_gets_the_plain_model_s_token_logprobs(seen):
    logits, targets = materialized(CONFIG)(torch.tensor(SHORT.inputs))[0], torch.tensor(SHORT.targets)
    logprobs = -F.cross_entropy(logits.mT, targets, reduction="none")
    expected = torch.stack([logprobs, logits.argmax(-1) == targets], dim=-1)
    assert expected[..., 1].any()
    for found in (layout for worker in seen for layout in worker["token_logprobs"]):
        torch.testing.assert_close(torch.tensor(found), expected)


def test_an_infinite_gradient_on_one_stage_reaches_every_worker(seen):
    assert {worker["overflow_on_one_stage"] for worker in seen} in ({"inf"}, {"nan"})


def test_tied_copies_stay_equal_on_two_stages_by_two_replicas(seen):
    copies = [worker["tied_copies"] for worker in seen]
    assert copies[0]["moved"]
    assert all(copy == copies[0] for copy in copies)


@pytest.mark.parametrize(("pp", "schedule"), SHAPES)
def test_transfers_pair_up_as_nccl_needs(seen, pp, schedule):
    """Between two workers, plain calls form one queue and batched calls another, and there are no tags."""
    calls = [worker["transfers"][f"{pp} {schedule}"]["calls"] for worker in seen]
    assert all(calls) and {tag for worker in calls for *_, tag in worker} == {0}

    def queue(rank, peer, batched):
        return [
            (kind, size) for kind, other, was_batched, size, _ in calls[rank] if (other, was_batched) == (peer, batched)
        ]

    for rank in range(4):
        for peer in range(4):
            mirrored = [({"send": "recv", "recv": "send"}[kind], size) for kind, size in queue(peer, rank, False)]
            assert queue(rank, peer, False) == mirrored
            sent = [size for kind, size in queue(rank, peer, True) if kind == "send"]
            assert sent == [size for kind, size in queue(peer, rank, True) if kind == "recv"]


@pytest.mark.parametrize(("pp", "schedule"), SHAPES)
def test_the_planner_knows_the_order_that_torch_runs(seen, pp, schedule):
    dp = 4 // pp
    for worker in seen:
        predicted = [[kind, stage] for kind, stage, _ in order(schedule, pp, worker["rank"] // dp, 8 // dp)]
        assert worker["transfers"][f"{pp} {schedule}"]["order"] == predicted


@pytest.mark.parametrize("rows", [1, 3, 8])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_uneven_labels_give_plain_autograd_s_gradients(rows, checkpointing):
    targets = np.where(np.arange(8) <= np.arange(8)[:, None], BATCH.targets, IGNORE)  # 1 to 8 labels a row
    engine = engine_for(
        ControlGroup(), 1, micro_batch_size=rows, micro_batches=1, activation_checkpointing=checkpointing
    )
    loss, norm = engine.forward_backward(Batch(BATCH.inputs, targets), loss_scale=64)

    plain = materialized(CONFIG)
    logits, _ = plain(torch.from_numpy(BATCH.inputs))
    expected = F.cross_entropy(logits.flatten(0, 1), torch.from_numpy(targets).flatten())
    expected.backward()
    gradients = {name: parameter.grad for name, parameter in plain.named_parameters()}
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    assert norm == pytest.approx(
        torch.cat([gradient.flatten() for gradient in gradients.values()]).norm().item(), rel=1e-5
    )
    torch.testing.assert_close({name: shard.grad / 64 for name, shard in engine.gradients.shards.items()}, gradients)


def test_hooks_fire_on_every_block_and_linear_layer_in_a_two_stage_step(seen):
    layers = [f"blocks.{layer}.{name}" for layer in range(4) for name in CONFIG.linear_shapes()]
    first, last = seen[0]["hooks_fired"], seen[2]["hooks_fired"]
    assert first and last
    assert sorted(first + last) == sorted([*(f"blocks.{layer}" for layer in range(4)), *layers, "head.output"])


def plain_loss_and_norm(edit):
    model = build_model(CONFIG, Tuning(), 0, edit)
    Materializer(model, {}, 0, torch.device("cpu"))(model)
    _, loss = model(torch.from_numpy(BATCH.inputs), torch.from_numpy(BATCH.targets))
    loss.backward()
    return [loss.item(), torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()]).item()]


def test_hooked_subclassed_and_replaced_modules_train_as_they_do_in_plain_pytorch(seen):
    expected = plain_loss_and_norm(edit_and_hook)
    for worker in seen:
        assert list(worker["edited_model"].values()) == [pytest.approx(expected, rel=1e-5)] * 3


@pytest.mark.slow
def test_one_hooked_layer_among_compiled_ones_keeps_its_hook():
    def edit(model):
        model.blocks[2].mlp.down.register_forward_hook(lambda layer, inputs, output: 50 * output)

    engine = engine_for(ControlGroup(), 1, edit=edit, micro_batch_size=8, micro_batches=1, compile=True)
    assert engine.forward_backward(BATCH) == pytest.approx(plain_loss_and_norm(edit), rel=1e-5)
    assert not engine.failed_speedups()


def test_a_stage_keeps_global_names_and_whole_blocks():
    model = build_model(CONFIG, Tuning(), seed=0)
    first, last = split(model, (0, 4, 10), torch.float32)
    assert first.get_submodule("blocks.0") is model.blocks[0] and last.get_submodule("blocks.3") is model.blocks[3]
    assert [*first.state_dict(), *last.state_dict()] == list(model.state_dict())


def test_a_hooked_block_that_must_be_cut_is_refused():
    model = build_model(CONFIG, Tuning(), seed=0)
    model.blocks[1].register_forward_hook(lambda *_: None)
    with pytest.raises(UserError, match="block 1 is hooked or replaced"):
        split(model, (0, 3, 4, 5, 10), torch.float32)


@pytest.fixture(scope="module")
def one_process():
    return three_steps(engine_for(ControlGroup(), 1, recipe=MUON, micro_batch_size=8), MUON)


@pytest.mark.parametrize(("pp", "schedule"), [(1, "1f1b"), *SHAPES])
def test_recorded_graphs_under_each_schedule_train_as_one_plain_process(seen, one_process, pp, schedule):
    for worker in seen:
        assert worker["graphed_schedules"][f"{pp} {schedule}"] == [pytest.approx(one_process, rel=1e-5), {}]


@pytest.mark.parametrize("recipe", [RECIPE, MUON], ids=["adamw", "muon"])
def test_four_replicas_each_hold_a_quarter_of_the_state_and_agree_on_the_weights(seen, recipe):
    results, shapes = [worker["zero_1"][recipe.optimizer] for worker in seen], CONFIG.parameter_shapes()
    muon = {name for name in shapes if recipe is MUON and name.startswith("blocks.") and len(shapes[name]) == 2}
    whole = {name: int(np.prod(shape)) * (1 if name in muon else 2) for name, shape in shapes.items()}
    assert sum((Counter(result["state"]) for result in results), Counter()) == whole
    assert [sum(result["state"].values()) for result in results] == pytest.approx(
        [sum(whole.values()) / 4] * 4, rel=0.02
    )
    assert all(result["state"][name] == whole[name] for result in results for name in muon & set(result["state"]))
    assert all(result["logits"] == results[0]["logits"] for result in results)
    alone = three_steps(engine_for(ControlGroup(), 1, recipe=recipe, precision="bf16"), recipe)
    assert results[0]["steps"] == pytest.approx(alone, rel=0.01)


def test_the_blocks_matrices_are_broadcast_in_bf16(seen):
    sizes = {
        name: np.prod(shape) * (2 if name.startswith("blocks.") and len(shape) == 2 else 4)
        for name, shape in CONFIG.parameter_shapes().items()
    }
    assert seen[0]["zero_1"]["muon"]["broadcast_bytes"] == sum(sizes.values())


def test_the_first_bucket_leaves_while_the_last_backward_pass_has_work_left(seen):
    """R is a bucket's reduce, and W a linear layer's weight gradient. The last ranks hold the last stages."""
    for name, order_of_calls in seen[0]["overlap"].items():
        before, _, after = order_of_calls.partition("R")
        assert "W" in before and "W" in after and "R" in after, name


def penalties(model, add=add_loss):
    for layer in (0, 3):
        model.blocks[layer].mlp.register_forward_hook(lambda _, inputs, x: add(x, 100 * x.square().mean(-1), "size"))


@pytest.mark.parametrize("changes", [{}, {"activation_checkpointing": True}, {"cuda_graphs": True}], ids=str)
@pytest.mark.parametrize("own_head", [False, True])
def test_added_losses_and_the_z_loss_give_plain_autograd_s_gradients(monkeypatch, changes, own_head):
    recorder.install(monkeypatch.setattr)
    targets = torch.from_numpy(np.where(np.arange(8) <= np.arange(8)[:, None], BATCH.targets, IGNORE))

    def edit(model):
        penalties(model)
        if own_head:
            model.head.register_forward_hook(lambda *_: None)

    engine = engine_for(ControlGroup(), 1, edit=edit, z_loss=0.1, micro_batch_size=3, **changes)
    loss, _ = engine.forward_backward(Batch(BATCH.inputs, targets.numpy()), loss_scale=64)

    plain, sizes, labelled = materialized(CONFIG), [], targets != IGNORE
    penalties(plain, lambda x, loss, name: sizes.append(loss[labelled].mean()))
    logits, expected = plain(torch.from_numpy(BATCH.inputs), targets)
    added = {"size": sum(sizes), "z_loss": 0.1 * logits.logsumexp(dim=-1)[labelled].square().mean()}
    sum(added.values(), expected).backward()
    assert loss == pytest.approx(expected.item()) and not engine.failed_speedups()
    assert engine.added_losses() == pytest.approx({name: value.item() for name, value in added.items()}, rel=1e-5)
    gradients = {name: shard.grad / 64 for name, shard in engine.gradients.shards.items()}
    torch.testing.assert_close(gradients, {name: parameter.grad for name, parameter in plain.named_parameters()})


@pytest.mark.parametrize("name", READERS)
def test_ids_targets_embeddings_and_any_shape_reach_every_stage(seen, name):
    engine = engine_for(ControlGroup(), 1, edit=READERS[name], micro_batch_size=8)
    steps, logits = three_steps(engine), engine.next_logits(torch.from_numpy(SHORT.inputs), None, KVCache(8))
    for worker in seen:
        for layout in READER_LAYOUTS:
            found = worker["what_reaches_the_stages"][f"{name} {layout}"]
            assert (found["steps"], found["failed"]) == (pytest.approx(steps, rel=1e-4), {}), layout
            torch.testing.assert_close(torch.tensor(found["logits"]), logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "tensors"), [("reader", [2, 2, 2, 0]), ("early reader", [2, 1, 1, 0]), ("soft_cap", [1, 1, 1, 0])]
)
def test_the_embedding_s_output_travels_only_as_far_as_it_is_read(seen, name, tensors):
    assert [worker["what_reaches_the_stages"][f"{name} 1f1b"]["sent"][0] for worker in seen] == tensors


def test_every_replica_has_the_current_weights_and_on_step_the_whole_gradient(seen):
    alone = current_on_every_replica(ControlGroup())
    for worker in seen:
        assert worker["current_on_every_replica"]["steps"] == pytest.approx(alone["steps"], rel=0.02)
        assert worker["current_on_every_replica"]["grad_norm"] == pytest.approx(alone["grad_norm"], rel=0.02)


def test_a_parameter_with_two_names_in_one_part_is_updated_once():
    def alias(model):
        model.head.also = model.head.norm

    assert three_steps(engine_for(ControlGroup(), 1, edit=alias)) == three_steps(engine_for(ControlGroup(), 1))


def test_each_layout_goes_on_from_another_s_checkpoint_as_one_process_does(seen):
    engine = engine_for(ControlGroup(), 1, recipe=MUON, micro_batch_size=8)
    optimizer = optimizer_for(engine, MUON)
    expected = [value for _ in RELAY for value in one_step(engine, optimizer)]
    for worker in seen:
        assert worker["relay"]["losses"] == pytest.approx(expected, rel=1e-4)


def test_under_fsdp_a_rank_reads_only_its_share_of_a_checkpoint(seen):
    sizes = {name: np.prod(shape) for name, shape in CONFIG.parameter_shapes().items()}
    matrices = sum(size for name, size in sizes.items() if name.startswith("blocks.") and "norm" not in name)
    whole = 3 * CONFIG.parameter_count - matrices  # the weights, and two moments or Muon's one
    for worker in seen:
        _, in_groups_of_two, _, _, on_four = worker["relay"]["read"]
        assert (in_groups_of_two, on_four) == pytest.approx((whole / 2, whole / 4), rel=0.05)


def test_under_fsdp_each_initial_value_is_drawn_once_and_is_one_process_s(seen):
    drawn = [worker["draws"]["elements"] for worker in seen]
    assert sum(drawn) == CONFIG.parameter_count
    assert drawn == pytest.approx([CONFIG.parameter_count / 4] * 4, rel=0.05)
    expected = {name: parameter.tolist() for name, parameter in materialized(CONFIG).named_parameters()}
    assert all(worker["draws"]["values"] == expected for worker in seen)


def test_hsdp_prefetches_and_all_reduces_once_and_muon_takes_two_collectives(seen):
    """G is an all-gather, F a sublayer, S a reduce-scatter, A an all-reduce and M an all-to-all."""
    sublayers = 2 * CONFIG.n_layer
    forward = "GG" + "GF" * (sublayers - 1) + "F"  # the root, and then always one sublayer ahead

    def backward(reduction):
        return "G" + ("G" + reduction) * (sublayers - 1) + 2 * reduction

    for worker in seen:
        assert worker["fsdp_calls"] == forward + backward("S") + forward + backward("SA") + "A" + "MM"


@pytest.mark.parametrize("streaming", [False, True])
def test_a_rank_gets_its_replica_s_rows_and_reads_no_others(seen, folder, streaming):
    steps = take(corpus_in(folder, streaming), own_tokenizer(), 3, FED.block_size, FED.batch_size)
    for worker in seen:
        found, replica = worker["feeding"][f"streaming {streaming}"], worker["rank"] % 2
        expected = [[batch.targets[replica::2].tolist(), 7, batch.labelled, after] for batch, after in steps]
        assert found["steps"] == json.loads(json.dumps(expected))
        rows_read = 0 if streaming else (3 + 1) * (4 - replica)  # one step is read ahead
        assert found["read"] == pytest.approx(rows_read * (FED.block_size + 1), abs=FED.block_size * (not streaming))
        assert worker["feeding"]["error"] == "row 7 is broken"


def test_every_other_rank_hears_of_a_failure_and_none_of_a_clean_end(seen):
    assert [worker["bad_news"] for worker in seen] == [[False, True]] * 3 + [[False, False]]


def test_a_micro_batch_s_graph_is_freed_before_the_next_begins():
    engine = engine_for(ControlGroup(), pp=1)
    graphs, alive = weakref.WeakSet(), []
    engine.stages[0].register_forward_pre_hook(lambda *_: alive.append(len(graphs)))
    engine.stages[0].register_forward_hook(lambda _stage, _inputs, loss: graphs.add(loss.grad_fn))
    engine.forward_backward(BATCH)
    assert alive == [0] * 8
