"""`--log-layers`, against plain autograd on one process, and under each layout."""

import shutil

import pytest
import torch

import argonne
from argonne.batch import IGNORE
from argonne.checkpoint.load import read_checkpoint
from argonne.records import from_dict
from argonne.reporting.plots import Plots
from argonne.reporting.runs import read_runs
from argonne.training.job import TrainState
from tests.recovery.commands import pretrain, tune
from tests.runs import column, train

SHORT = {"steps": 3, "checkpoint_every": 1, "log_layers": True, "sample_every": 0, "eval_every": 0, "grad_clip": 0.1}
SGD = {"make_optimizer": lambda named, lr: torch.optim.SGD([parameter for _, parameter in named], lr)}


def plain_figures(out, step):
    """From the checkpoints on both sides of a step, and a backward pass over its batch."""
    before, after = (read_checkpoint(out / f"checkpoint_step_{at}.pth") for at in (step - 1, step))
    state = from_dict(TrainState, before.header.state)
    recipe = state.recipe
    model, tokenizer = argonne.load(before.path, device="cpu")
    batches = state.data.batches(tokenizer, recipe.block_size, recipe.batch_size, recipe.seed, state.progress.cursor)
    batch, _ = next(batches)
    ids, targets = torch.tensor(batch.inputs), torch.tensor(batch.targets)
    outputs = []
    for block in model.blocks:
        block.register_forward_hook(lambda block, arguments, x: outputs.append(x[targets != IGNORE]))
    model(ids, targets)[1].backward()

    def by_block(of):
        names = [[name for name, _ in block.named_parameters(f"blocks.{n}")] for n, block in enumerate(model.blocks)]
        return [torch.cat([of(name).flatten() for name in own]).norm().item() for own in names]

    return {
        "weight_norm": by_block(after.weights.__getitem__),
        "grad_norm": by_block(lambda name: model.get_parameter(name).grad),
        "update_norm": by_block(lambda name: after.weights[name] - before.weights[name]),
        "output_rms": [x.square().mean().sqrt().item() for x in outputs],
    }


def assert_same_figures(found, expected, tolerance=1e-4):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        assert found[name] == pytest.approx(values, rel=tolerance), name


@pytest.mark.parametrize(
    "flags", [{"activation_checkpointing": True}, pytest.param({"precision": "fp16"}, marks=pytest.mark.slow)], ids=str
)
def test_the_figures_are_plain_autograd_s_and_the_losses_stay(here, flags):
    flags = SHORT | {"n_layer": 2, "log_every": 2} | flags
    out = pretrain(**flags).out
    layers = column(out, "layers")
    assert list(layers) == [2, 3]
    assert_same_figures(layers[3], plain_figures(out, 3), 1e-2 if "precision" in flags else 1e-4)
    (run,) = read_runs([out])
    drawn = [[line.series.curve[3] for line in chart.lines] for chart in Plots([run], {run: "red"}).layers(run)]
    assert drawn == [layers[3][key] for key in ("weight_norm", "grad_norm", "update_norm", "output_rms")]
    plain = pretrain(**flags | {"log_layers": None, "out": "plain"}).out
    assert column(plain, "loss") == column(out, "loss") and not column(plain, "layers")


@pytest.mark.slow
def test_under_lora_the_norms_are_the_adapters(here):
    pretrain()
    out = tune(log_layers=True).out
    adapters = read_checkpoint(out / "checkpoint_step_4.pth").weights.values()
    layers = column(out, "layers")[4]
    assert layers["weight_norm"] == pytest.approx([torch.cat([*map(torch.flatten, adapters)]).norm().item()])
    assert layers["grad_norm"] == pytest.approx([column(out, "grad_norm")[4]])


@pytest.fixture(scope="module")
def alone(story, tmp_path_factory):
    return train(story, tmp_path_factory.mktemp("layers") / "alone", **SHORT).out


@pytest.mark.slow
def test_two_stages_times_two_replicas_give_one_worker_s_figures(story, alone, tmp_path):
    out = train(story, tmp_path, **SHORT, pp=2, dp=2).out
    cuts = read_checkpoint(out / "checkpoint_step_3.pth").header.state["plan"]["cuts"]
    assert cuts[1] % 2 == 0  # inside a block
    for step in (1, 2, 3):
        assert_same_figures(column(out, "layers")[step], column(alone, "layers")[step])
    assert_same_figures(column(out, "layers")[3], plain_figures(out, 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"dp": 2, "fsdp": True},
        {"dp": 4, "fsdp": True, "fsdp_group": 2},
        {"tp": 2, "cp": 2},
        {"pp": 2, "pp_schedule": "zero-bubble-v", "activation_checkpointing": True},
        {"compile": True},
    ],
    ids=str,
)
def test_every_layout_gives_them(story, alone, tmp_path, layout):
    shutil.copy(alone / "checkpoint_step_2.pth", tmp_path)
    out = train(story, tmp_path, **SHORT | layout).out
    assert_same_figures(column(out, "layers")[3], column(alone, "layers")[3])


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{"n_experts": 4, "ep": 2}, SGD], ids=["experts", "a plugin's optimizer"])
def test_so_do_split_experts_and_a_plugin_s_optimizer(story, tmp_path, flags):
    out = train(story, tmp_path, **SHORT | flags, dp=2).out
    found = column(out, "layers")[3]
    expected = plain_figures(out, 3)
    if "ep" in flags:  # the plain gradient lacks the balancing loss's
        assert found.pop("grad_norm") == pytest.approx(expected.pop("grad_norm"), rel=0.02)
    assert_same_figures(found, expected)
