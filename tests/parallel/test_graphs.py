"""CUDA graphs on one rank, with a recorder in their place. test_engine.py runs them under the pipeline schedules."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from argonne.kernels import cuda_graph, fused_linear
from argonne.parallel.control import ControlGroup
from argonne.parallel.graphs import GraphedStage
from tests.kernels import recorder
from tests.parallel.scenarios import BATCH, CONFIG, PACKED, RECIPE, engine_for, optimizer_for, three_steps


@pytest.fixture(autouse=True)
def recorded(monkeypatch):
    recorder.install(monkeypatch.setattr)


def alone(**changes):
    return engine_for(ControlGroup(), 1, **{"micro_batch_size": 4, "micro_batches": 1} | changes)


@pytest.mark.parametrize("optimizer", [pytest.param("adamw", marks=pytest.mark.slow), "muon"])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"activation_checkpointing": True},
        {"config": replace(CONFIG, arch="classic", dropout=0.2)},
        {"precision": "bf16"},
        {"precision": "fp8", "config": replace(CONFIG, mlp_width=32)},
    ],
    ids=["fp32", "checkpointed", "dropout", "bf16", "fp8"],
)
def test_replayed_steps_are_ordinary_steps_though_the_batch_lr_and_loss_scale_change(changes, optimizer):
    recipe, before = replace(RECIPE, optimizer=optimizer), recorder.Recorder.replays
    graphed = alone(cuda_graphs=True, recipe=recipe, **changes)
    found, expected = three_steps(graphed, recipe), three_steps(alone(recipe=recipe, **changes), recipe)
    assert found == pytest.approx(expected, rel=5e-3 if "precision" in changes else 1e-5)
    assert not graphed.failed_speedups()
    assert recorder.Recorder.replays - before == 2 + 3 * 2 * 2 + 2  # the check, the micro-batches, the optimizer


def graphed_stage(slots, split_wgrads, on_block_done=None):
    engine = alone(cuda_graphs=True)
    examples = *[torch.from_numpy(BATCH.inputs)] * 2, torch.from_numpy(BATCH.targets)
    return GraphedStage(engine.stages[0], examples, engine.gradients.flat, slots, split_wgrads, on_block_done)


def test_zero_bubble_on_replicas_replays_its_graphs_in_the_order_of_their_capture():
    done = []
    graphed = graphed_stage(1, True, done.append)
    assert done == list(reversed(range(CONFIG.n_layer))) and len(graphed.free) == 1


@pytest.mark.parametrize("split_wgrads", [False, True])
def test_micro_batches_in_flight_share_one_pool_for_what_is_dead_after_a_backward_pass(split_wgrads):
    slots = graphed_stage(3, split_wgrads).free
    own_pools = {id(slot.forward.pool) for slot in slots}
    shared = [slot.segments[-1].backward for slot in slots]  # all of the backward pass, or the embedding's
    shared += [segment.wgrads for slot in slots for segment in slot.segments if segment.wgrads]
    assert len(shared) == (6 if split_wgrads else 3)
    assert len(own_pools) == 3 and len({id(graph.pool) for graph in shared} - own_pools) == 1
    assert all(graph.pool is shared[0].pool for graph in shared)


@pytest.mark.parametrize(("moved", "split_wgrads"), [("forward", False), ("backward", True)])
def test_activations_or_deferred_tensors_in_a_shared_pool_are_caught(monkeypatch, moved, split_wgrads):
    """Every pool is made one, or else only the graphs that defer weight gradients are moved to one."""
    shared = []

    @contextmanager
    def capture(after=None):
        is_moved = fused_linear._deferred is not None if moved == "backward" else after is None
        if is_moved:
            after = shared[0] if shared else None
        with recorder.capture(after) as graph:
            yield graph
        shared.extend([graph] * is_moved)

    monkeypatch.setattr(cuda_graph, "capture", capture)
    with pytest.raises(RuntimeError, match="differ from an ordinary pass"):
        graphed_stage(2, split_wgrads)


def test_document_masks_follow_each_batch():
    graphed, plain = alone(cuda_graphs=True), alone()
    for batch in (PACKED, replace(PACKED, positions=PACKED.positions[::-1] % 3)):
        assert graphed.forward_backward(batch) == pytest.approx(plain.forward_backward(batch), rel=1e-5)
    assert not graphed.failed_speedups()


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_step_reads_no_value_on_the_host_but_its_loss_and_norm(optimizer, monkeypatch):
    recipe, reads, tolist = replace(RECIPE, optimizer=optimizer), [], torch.Tensor.tolist
    engine = alone(cuda_graphs=True, precision="bf16", recipe=recipe)
    stepper = optimizer_for(engine, recipe)
    engine.forward_backward(PACKED)
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: reads.append(tensor.shape) or tolist(tensor))
    for _ in range(2):  # the optimizer's ordinary step, and its replay
        with recorder.NoHostReads():
            engine.forward_backward(PACKED)
            stepper.step(0.01, 1.0, graphed=True)
            engine.refresh_weights()
    assert reads == [(2,), (2,)]


def waits_for_the_device(model):
    model.blocks[1].mlp.register_forward_hook(lambda module, inputs, y: y * min(1.0, y.abs().max().item() + 1))


def changes_with_each_call(model):
    calls = []
    model.blocks[1].mlp.register_forward_hook(
        lambda module, inputs, y: calls.append(0) or (-y if len(calls) == 3 else y)
    )


@pytest.mark.parametrize(("edit", "error"), [(waits_for_the_device, "waits"), (changes_with_each_call, "differ")])
def test_what_cannot_be_captured_runs_without_graphs_and_says_why(edit, error):
    engine = alone(cuda_graphs=True, edit=edit)
    assert engine.forward_backward(BATCH) == pytest.approx(alone().forward_backward(BATCH), rel=1e-5)
    assert error in engine.failed_speedups()["cuda_graphs"]


def test_an_optimizer_replays_no_graph_that_was_dropped():
    engine = alone()
    optimizer, before = optimizer_for(engine), recorder.Recorder.replays
    for _ in range(2):
        optimizer.step(0.01, 1.0, graphed=True)
    optimizer.drop_graph()
    optimizer.step(0.01, 1.0)
    assert recorder.Recorder.replays - before == 1


def test_an_optimizer_whose_capture_fails_has_taken_its_step_and_says_why(monkeypatch):
    expected, engine = three_steps(alone()), alone()

    def fail():
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(cuda_graph, "capture", fail)
    optimizer = optimizer_for(engine)
    assert three_steps(engine, optimizer=optimizer, graphed=True) == expected
    assert "not permitted" in optimizer.graph_error
