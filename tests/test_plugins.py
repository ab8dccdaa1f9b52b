import json
import re
import shutil
import signal
import subprocess
import sys
import time
from copy import deepcopy
from pathlib import Path

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import argonne
from argonne import ArgonneConfig, ArgonneModel, export, generate
from argonne.checkpoint.load import read_checkpoint
from argonne.errors import UserError
from argonne.job.plugins import refuse_patched_classes
from argonne.launch.run import run_from_keywords
from argonne.model import gpt
from argonne.plugin import Plugin
from tests.runs import TINY, as_arguments, assert_same_training, column, train

EXAMPLE = Path(__file__).parents[1] / "examples" / "plugin.py"
FLAGS = {"plugin": EXAMPLE, "z_loss": 1e-3, "checkpoint_every": 5}


@pytest.fixture(scope="module")
def alone(story, tmp_path_factory):
    return train(story, tmp_path_factory.mktemp("plugin") / "alone", **FLAGS).out


def halfway(run, out):
    out.mkdir()
    shutil.copy(run / "checkpoint_step_5.pth", out)
    return out


def assert_same_with_added_losses(out, reference, after=0):
    assert_same_training(out, reference, after)
    for name in ("sparsity", "z_loss"):
        expected = {step: value for step, value in column(reference, name).items() if step > after}
        assert len(expected) == 10 - after and column(out, name) == pytest.approx(expected, rel=1e-3)


def test_the_example_trains_its_own_layer_and_logs_its_loss_and_its_metrics(alone):
    checkpoint = read_checkpoint(alone / "checkpoint_step_10.pth")
    gain = checkpoint.weights["blocks.2.mlp.gain"]
    assert 0 < (gain - 0.1).abs().max() < 0.05
    assert column(alone, "blocks.2.mlp.gain") == {10: pytest.approx(gain.mean().item())}
    assert all(value > 0 for value in column(alone, "sparsity").values())
    assert checkpoint.header.plugin.functions == ("edit_model", "make_optimizer", "on_step")
    assert not (alone / "final").exists()


def test_two_stages_by_two_replicas_go_on_from_one_process_and_equal_it(story, alone, tmp_path):
    out = train(story, halfway(alone, tmp_path / "run"), **FLAGS, pp=2, dp=2).out
    assert_same_with_added_losses(out, alone, after=5)
    assert set(column(out, "blocks.0.mlp.gain")) == set(column(out, "blocks.2.mlp.gain")) == {10}


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"pp": 2, "dp": 2, "pp_schedule": "zero-bubble", "activation_checkpointing": True},
        {"dp": 2, "fsdp": True},
        {"pp": 2, "compile": True, "activation_checkpointing": True},
    ],
    ids=str,
)
def test_each_layout_equals_one_process_and_one_process_resumes_it(story, alone, tmp_path, layout):
    flags = FLAGS | {"shard_above": 10**9}
    assert_same_with_added_losses(train(story, tmp_path / "run", **flags, **layout).out, alone)
    assert column(tmp_path / "run", "blocks.2.mlp.gain") == pytest.approx(column(alone, "blocks.2.mlp.gain"), rel=1e-4)
    assert_same_with_added_losses(train(story, halfway(tmp_path / "run", tmp_path / "one"), **flags).out, alone, 5)
    if "fsdp" in layout:
        assert_same_with_added_losses(train(story, halfway(alone, tmp_path / "on"), **flags, **layout).out, alone, 5)


@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit(story, tmp_path):
    flags = FLAGS | {"pp": 2, "dp": 2, "steps": 60}
    whole, out = train(story, tmp_path / "whole", **flags).out, tmp_path / "killed"
    arguments = as_arguments(TINY | flags | {"data": story, "out": out})
    with subprocess.Popen([sys.executable, "-m", "argonne.train", *arguments]) as process:
        while not list(out.glob("checkpoint_step_*")) and process.poll() is None:
            time.sleep(0.01)
        for victim in [*psutil.Process(process.pid).children(), process]:
            victim.send_signal(signal.SIGKILL)
    assert not (out / "checkpoint_step_60.pth").exists()
    train(story, out, **flags)
    found, expected = (read_checkpoint(run / "checkpoint_step_60.pth") for run in (out, whole))
    torch.testing.assert_close(found.weights, expected.weights, rtol=0, atol=0)


@pytest.mark.slow
def test_a_branch_goes_on_with_the_plugin_s_layers_and_optimizer(alone, tmp_path):
    flags = {"branch_from": alone / "checkpoint_step_5.pth", "out": tmp_path / "branch"}
    with pytest.raises(UserError, match="--plugin"):
        run_from_keywords(**flags)
    runs = run_from_keywords(**flags, plugin=EXAMPLE).out, alone
    found, expected = (read_checkpoint(run / "checkpoint_step_10.pth") for run in runs)
    torch.testing.assert_close(found.weights, expected.weights, rtol=0, atol=0)


def test_a_finished_run_says_so_and_loads_with_its_plugin(story, alone, capsys):
    assert train(story, alone, **FLAGS).status == "finished"
    assert "checkpoint_step_10.pth" in capsys.readouterr().out
    assert generate.main([str(alone), "--plugin", str(EXAMPLE), "--max-new-tokens", "3"]) == 0
    model, _ = argonne.load(alone, plugin=EXAMPLE)
    assert type(model.blocks[0].mlp).__name__ == "SparseMLP"


def test_without_its_plugin_nothing_opens_the_model(story, alone, tmp_path):
    for attempt in (
        lambda: argonne.load(alone),
        lambda: export.main([str(alone), "--out", str(tmp_path / "folder")]),
        lambda: train(story, halfway(alone, tmp_path / "resumed"), z_loss=1e-3),
        lambda: run_from_keywords(data=story, out=tmp_path / "next", init_from=alone),
    ):
        with pytest.raises(UserError, match=r"examples/plugin\.py.*--plugin"):
            attempt()


def test_a_plugin_that_now_makes_another_model_is_refused(story, alone, tmp_path):
    (changed := tmp_path / "changed.py").write_text(EXAMPLE.read_text().replace("4 * width", "2 * width"))
    with pytest.raises(UserError, match=r"differs from the checkpoint's in blocks\.0\.mlp\.down\.weight"):
        train(story, halfway(alone, tmp_path / "run"), **FLAGS | {"plugin": changed})


@pytest.mark.slow
def test_fit_takes_local_functions_and_keeps_buffers_and_frozen_weights(story, tmp_path):
    class Shifted(nn.Module):
        """It mixes positions with no KV cache."""

        def __init__(self, mlp):
            super().__init__()
            self.inner, self.mix = mlp, nn.Parameter(torch.rand(()), requires_grad=False)
            self.register_buffer("sequences", torch.tensor(0))
            self.register_buffer("noise", torch.randn(32), persistent=False)

        def forward(self, x):
            self.sequences += len(x) * self.training
            return self.inner(x + 5 * self.mix * F.pad(x, (0, 0, 1, -1)) + 0.01 * self.noise)

    def edit_model(model):
        model.blocks[1].mlp = Shifted(model.blocks[1].mlp)

    def on_step(trainer, metrics):
        metrics["noise"] = dict(trainer.named_modules())["blocks.1.mlp"].noise

    flags = TINY | {"data": story, "out": tmp_path / "run", "micro_batch_size": 7, "seed": 3}
    model, tokenizer, metrics = argonne.fit(**flags, edit_model=edit_model, on_step=on_step)
    assert model.blocks[1].mlp.sequences == 70 and model.blocks[1].mlp.noise.tolist() == metrics[0]["noise"]
    ids = torch.tensor([tokenizer.encode("the miller")])
    generated = model.generate(ids, 8, temperature=0)
    greedy = model(generated[:, :-1])[0][..., : tokenizer.vocab_size].argmax(dim=-1)
    assert torch.equal(greedy[:, -8:], generated[:, -8:])


def test_an_edit_that_only_adds_a_loss_is_exported_and_one_that_changes_the_logits_is_not(tmp_path):
    def add(model):
        model.blocks[0].register_forward_hook(lambda _, inputs, x: argonne.add_loss(x, x.square().mean(-1), "size"))

    def change(model):
        model.blocks[0].mlp.activation = nn.Tanh()

    ArgonneModel(ArgonneConfig(50, 8, 1, 2, 16, dropout=0.0)).save_pretrained(tmp_path / "stock")
    model = ArgonneModel.from_pretrained(tmp_path / "stock", plugin=add)
    model.save_pretrained(tmp_path / "added")
    assert (tmp_path / "added" / "model.safetensors").read_bytes() == (
        tmp_path / "stock/model.safetensors"
    ).read_bytes()
    ids = torch.arange(8)[None]
    size = model.hidden_states(ids)[0].square().mean()
    torch.testing.assert_close(model.train()(ids, ids)[1], model.eval()(ids, ids)[1] + size)
    with pytest.raises(UserError, match="other logits"):
        ArgonneModel.from_pretrained(tmp_path / "stock", plugin=change).save_pretrained(tmp_path / "changed")


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [(gpt.MLP, "forward", lambda self, x: x), (gpt, "apply_rope", lambda x, cos, sin: x), (gpt, "MLP", Plugin)],
)
def test_fit_refuses_patched_classes(monkeypatch, story, owner, name, value):
    refuse_patched_classes()
    monkeypatch.setattr(owner, name, type("Mine", (), {}) if value is Plugin else value)
    with pytest.raises(UserError, match=rf"{name} is patched.*edit_model"):
        argonne.fit(data=story)


def test_the_docs_attention_with_an_open_gate_is_the_stock_one():
    names = {}
    exec(
        re.findall(r"```python\n(.*?)```", (EXAMPLE.parents[1] / "docs/extending.md").read_text(), re.DOTALL)[0], names
    )
    stock = ArgonneModel(ArgonneConfig(50, 8, 2, 4, 64, arch="modern", n_kv_head=2, qk_norm=True))
    names["edit_model"](gated := deepcopy(stock))
    for block in gated.blocks:
        for parameter in block.attention.gate.parameters():
            nn.init.zeros_(parameter)
    for positions in (None, torch.arange(8)[None] % 5):
        torch.testing.assert_close(*(model(torch.arange(8)[None], None, positions)[0] for model in (gated, stock)))


def test_a_changed_plugin_loads_only_if_it_makes_the_same_model(alone, tmp_path):
    (changed := tmp_path / "changed.py").write_text(EXAMPLE.read_text().replace("square()", "pow(2)"))
    argonne.load(alone, plugin=changed)
    changed.write_text(EXAMPLE.read_text().replace("relu()", "tanh()"))
    with pytest.raises(UserError, match="makes another model"):
        argonne.load(alone, plugin=changed)


def test_a_script_serves_as_a_plugin_once_its_fit_is_guarded(alone, tmp_path):
    (script := tmp_path / "script.py").write_text(f"{EXAMPLE.read_text()}\nargonne.fit(data='text')")
    with pytest.raises(UserError, match=r"script\.py calls fit\(\) as it loads"):
        argonne.load(alone, plugin=script)
    script.write_text(script.read_text().replace("argonne.fit(", "if __name__ == '__main__': argonne.fit("))
    assert type(argonne.load(alone, plugin=script)[0].blocks[0].mlp).__name__ == "SparseMLP"


def test_a_wrong_signature_is_refused_by_a_dry_run():
    def edit_model(model):
        model.blocks[0].attention = nn.Identity()

    with pytest.raises(UserError, match=r"blocks\.0\.attention\(x, inputs\) failed: TypeError"):
        run_from_keywords(preset="toy", dry_run=True, hardware="H100", edit_model=edit_model)


def plan(capsys, **flags):
    run_from_keywords(preset="125m", n_layer=2, dry_run=True, hardware="2xH100", **flags)
    return capsys.readouterr().out


def test_the_planner_counts_edited_experts_by_those_that_are_active(capsys):
    def widen(model):
        for layer, block in enumerate(model.blocks):
            block.mlp = gpt.Block(ArgonneConfig(**vars(model.config) | {"mlp_width": 1024}), layer).mlp

    fixed = {"json": True, "pp": 1, "ep": 1, "micro_batch_size": 8, "compile": True, "n_experts": 8}
    edited, stock = (
        json.loads(plan(capsys, **fixed, **flags))
        for flags in ({"edit_model": widen, "mlp_width": 64}, {"mlp_width": 1024})
    )
    flops = [found["mfu"] * found["step_seconds"] for found in (edited, stock)]
    assert edited["parameters"] == stock["parameters"] and flops[0] == pytest.approx(flops[1], rel=0.01)


def test_the_planner_counts_the_edited_model(capsys):
    def widen(model):
        for block in model.blocks:
            block.mlp = gpt.MLP(ArgonneConfig(**vars(model.config) | {"mlp_width": 16384}))

    fixed = {"json": True, "pp": 1, "micro_batch_size": 8, "compile": True, "cuda_graphs": False}
    edited, stock = (
        json.loads(plan(capsys, **fixed, **flags)) for flags in ({"edit_model": widen}, {"mlp_width": 16384})
    )
    assert edited["parameters"] == stock["parameters"]
    assert edited["step_seconds"] == pytest.approx(stock["step_seconds"], rel=0.1)
    assert edited["peak_memory"] == pytest.approx(stock["peak_memory"], rel=0.1)


def test_the_summary_does_not_name_an_optimizer_that_a_plugin_replaces(capsys):
    assert "the plugin's optimizer at lr" in plan(capsys, make_optimizer=torch.optim.SGD)


def test_a_layer_that_waits_for_the_device_gets_no_cuda_graphs(capsys):
    def edit_model(model):
        model.blocks[1].mlp.register_forward_hook(lambda _, inputs, x: x * (x.abs().max().item() > 0))

    assert "no CUDA graphs, since blocks.1.mlp can't run without reading the device" in plan(
        capsys, edit_model=edit_model, cuda_graphs=True
    )


def discard(model):
    model.blocks[0].mlp.register_forward_hook(lambda _, inputs, x: (argonne.add_loss(x, x.sum(-1), "lost"), x)[1])


@pytest.mark.parametrize(
    ("edit_model", "message"),
    [
        (lambda model: nn.init.zeros_(model.blocks[0].mlp.up.weight), "no storage yet"),
        (lambda model: model.blocks[0].mlp.up.weight.data.mul_(2), "no storage yet"),
        (lambda model: setattr(model.blocks[0], "mlp", deepcopy(model.blocks[1].mlp)), "has no value yet"),
        (lambda model: setattr(model.blocks[0], "mlp", model.blocks[1].mlp), "two stages can't share it"),
        (lambda model: setattr(model, "extra", nn.Linear(2, 2)), "no pipeline stage would hold extra.weight"),
        (lambda model: model.register_forward_hook(print), "whole model's own hooks"),
        (lambda model: model.blocks.__delitem__(0), "left 1 blocks of 2"),
        (lambda model: nn.Linear(2, 2), "returned another model"),
        (lambda model: model.blokcs, r"AttributeError.*blokcs.*line \d+, in <lambda>"),
        (discard, "'lost' would get no gradient"),
    ],
)
def test_an_edit_that_training_would_lose_is_refused(capsys, edit_model, message):
    with pytest.raises(UserError, match=message):
        plan(capsys, edit_model=edit_model)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"def on_step(:", "SyntaxError.*line 1"),
        (b"import torch", "defines none of"),
        (b"def edit_models(model): pass", "Did you mean edit_model"),
        (b"on_step = 3", "must be a function"),
        (b"\xff\xfe", "can't be read"),
    ],
)
def test_a_faulty_plugin_file_is_named(tmp_path, source, message):
    (tmp_path / "mine.py").write_bytes(source)
    with pytest.raises(UserError, match=message):
        run_from_keywords(data="unread.txt", plugin=tmp_path / "mine.py")
