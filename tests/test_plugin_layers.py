"""Layers and heads that read ids, targets and the embedding's output: the examples, and the guards around them."""

import json
import shutil
from functools import cache, partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
import yaml
from torch import nn

import argonne
from argonne import ArgonneConfig, ArgonneModel, evaluate, export, report
from argonne.checkpoint.load import read_checkpoint
from argonne.errors import UserError
from argonne.launch.run import run_from_keywords
from argonne.model.build import build_model
from argonne.model.noise import fixed_logits, same_logits
from argonne.model.tuning import Tuning
from argonne.plugin import with_args
from tests.model.models import random_ids, tiny_gpt
from tests.parallel.layers import EXAMPLES, example, read_everything
from tests.runs import TINY, assert_same_training, column, train

slow = pytest.mark.slow
READER = "from tests.parallel.layers import read_everything as edit_model"
LAYOUTS = {
    "three stages": {"pp": 3, "pp_schedule": "1f1b", "micro_batch_size": 2},
    "two by two": {"pp": 2, "dp": 2, "pp_schedule": "zero-bubble", "micro_batch_size": 1},
    "compiled": {"pp": 2, "pp_schedule": "zero-bubble", "compile": True, "activation_checkpointing": True},
}


@pytest.fixture(scope="module")
def teacher(story, tmp_path_factory):
    return train(story, tmp_path_factory.mktemp("teacher") / "run", n_layer=1, dropout=0.2, tie_embeddings=True).out


@pytest.fixture(scope="module")
def flags_of(request, tmp_path_factory):
    (reader := tmp_path_factory.mktemp("reader") / "reader.py").write_text(READER)

    def flags(name):
        own = {"plugin": reader if name == "reader" else EXAMPLES / f"{name}.py", "checkpoint_every": 5}
        if name == "distill":
            own["plugin_args"] = [f"teacher={request.getfixturevalue('teacher') / 'final'}"]
        return own | {"n_layer": 4, "zero_init": False, "tie_embeddings": True}

    return flags


@pytest.fixture(scope="module")
def alone(story, flags_of, tmp_path_factory):
    return cache(lambda name: train(story, tmp_path_factory.mktemp(name) / "run", **flags_of(name)).out)


@slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [(name, layout) for name in ("multi_token", "distill", "soft_cap", "reader") for layout in list(LAYOUTS)[:2]]
    + [("reader", "compiled")],
)
def test_a_layout_equals_one_process(story, flags_of, alone, tmp_path, name, layout):
    assert_same_training(train(story, tmp_path, **flags_of(name), **LAYOUTS[layout]).out, alone(name))


@slow
def test_a_block_s_table_is_trained_by_adamw(alone):
    state = read_checkpoint(alone("reader") / "checkpoint_step_10.pth").optimizer
    assert "blocks.3.attention.table.weight/exp_avg_sq" in state
    assert "blocks.3.attention.stock.query.weight/momentum" in state


def test_a_teacher_is_neither_saved_nor_exported_and_the_stored_arguments_find_it_again(story, alone, tmp_path):
    run, plugin = alone("distill"), EXAMPLES / "distill.py"
    weights = read_checkpoint(run / "checkpoint_step_10.pth").weights
    assert not any("teacher" in name for name in weights)
    assert yaml.safe_load((run / "config.yaml").read_text())["plugin_args"][0].startswith("teacher=")
    model, _ = argonne.load(run, plugin=plugin)
    assert model.head.stock.output.weight is model.embedding.tokens.weight
    assert not model.train().head.teacher.training

    assert export.main([str(run), "--plugin", str(plugin), "--out", str(tmp_path)]) == 0
    ids = torch.arange(16)[None]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits
    torch.testing.assert_close(theirs, model.eval()(ids)[0], atol=1e-4, rtol=0)


@slow
def test_a_resume_takes_the_stored_arguments_and_refuses_others(story, flags_of, alone, tmp_path):
    shutil.copy(alone("distill") / "checkpoint_step_5.pth", tmp_path)
    flags = flags_of("distill") | {"plugin_args": None}
    with pytest.raises(UserError, match=r"no share in --plugin-args, not share=0\.1"):
        train(story, tmp_path, **flags | {"plugin_args": {"share": 0.1}})
    assert_same_training(train(story, tmp_path, **flags).out, alone("distill"), after=5)


@pytest.fixture
def stock(tmp_path):
    torch.manual_seed(0)
    config = ArgonneConfig(50, 8, 2, 2, 16, arch="modern", qk_norm=True, tie_embeddings=True)
    model = ArgonneModel(config)
    model.head.norm.weight.data.fill_(100)
    model.save_pretrained(tmp_path / "stock")
    return tmp_path / "stock"


def test_the_examples_losses_are_their_formulas(stock):
    ids, targets = torch.randint(50, (2, 3, 8), generator=torch.Generator().manual_seed(0))
    plain = ArgonneModel.from_pretrained(stock)
    logits, loss = plain(ids, targets)

    def edited(name, *args):
        return ArgonneModel.from_pretrained(stock, plugin=with_args(example(name), args)).train()

    capped = F.cross_entropy(2 * (logits / 2).tanh().mT, targets)
    assert edited("soft_cap", "cap=2")(ids, targets)[1].item() == pytest.approx(capped.item())
    entropy = torch.distributions.Categorical(logits=logits).entropy().mean()  # it is its own teacher
    distilled = edited("distill", f"teacher={stock}", "share=0.25")(ids, targets)[1]
    assert distilled.item() == pytest.approx((0.75 * loss + 0.25 * entropy).item())

    example("multi_token")(plain.train())
    x, _ = plain.hidden_states(ids)
    later = F.cross_entropy(plain.head.stock(x + plain.head.ahead(x))[:, :-1].mT, targets[:, 1:], reduction="sum")
    assert plain(ids, targets)[1].item() == pytest.approx((loss + 0.3 * later / targets.numel()).item())
    assert plain.eval()(ids, targets)[1] == loss


@slow
@pytest.mark.parametrize("flags", [{"plugin": EXAMPLES / "soft_cap.py"}, {"tie_embeddings": False}], ids=str)
def test_a_tied_model_starts_a_run_with_its_head_wrapped_or_untied(story, teacher, tmp_path, flags):
    common = {name: TINY[name] for name in ("batch_size", "threads", "precision", "eval_tokens")}
    out = run_from_keywords(data=story, init_from=teacher, out=tmp_path, steps=1, lr=1e-9, pp=2, **common, **flags).out
    assert column(out, "val_loss")[1] == pytest.approx(column(teacher, "val_loss")[10], abs=0.02)
    weights = read_checkpoint(out / "checkpoint_step_1.pth").weights
    assert sum(weight.shape == (300, 32) for weight in weights.values()) == (1 if "plugin" in flags else 2)


@slow
def test_code_that_a_plugin_imports_may_change_only_if_the_model_stays_the_same(story, tmp_path):
    (plugin := tmp_path / "mine.py").write_text(
        "import runpy\nedit_model = runpy.run_path(__file__ + '.layers')['edit']"
    )
    layers, source = tmp_path / "mine.py.layers", "def edit(model): model.blocks[1].mlp.register_forward_hook({})"
    layers.write_text(source.format("lambda _, inputs, x: x + x.sin()"))
    out = train(story, tmp_path / "run", plugin=plugin).out

    def again():
        plugin.write_text(plugin.read_text() + "\n")  # a process runs a file's text once
        return plugin

    layers.write_text(source.format("lambda _, inputs, y: y.sin() + y"))
    argonne.load(out, plugin=again())
    layers.write_text(source.format("lambda _, inputs, x: x + x.tanh()"))
    for attempt in (lambda: argonne.load(out, plugin=again()), lambda: train(story, out, plugin=again(), steps=12)):
        with pytest.raises(UserError, match="makes another model"):
            attempt()


def plan(edit_model=None, **flags):
    run_from_keywords(preset="toy", dry_run=True, hardware="H100", edit_model=edit_model, **flags)


class Convolved(nn.Module):
    def __init__(self, stock, padding):
        super().__init__()
        self.stock, self.padding, self.conv = stock, padding, nn.Conv1d(128, 128, 3, groups=128)
        self.gain = nn.Parameter(torch.zeros(()))  # which hides the leak from the first step

    def forward(self, *arguments):
        x = self.stock(*arguments)
        return x + self.gain * self.conv(F.pad(x.detach().mT, self.padding)).mT


def convolve(name, padding):
    return lambda model: model.set_submodule(name, Convolved(model.get_submodule(name), padding))


def hook(name, function):
    return lambda model: model.get_submodule(name).register_forward_hook(function)


def pool_chunks(mlp, inputs, x):
    whole = x.shape[1] // 32 * 32
    means = x[:, :whole].unflatten(1, (-1, 32)).mean(dim=2).repeat_interleave(32, dim=1)
    return x + F.pad(means, (0, 0, 0, x.shape[1] - whole))


def keep_ids_in_a_global(model):
    kept, table = {}, nn.Embedding(1024, 128)
    model.blocks[2].mlp.table = table
    model.embedding.register_forward_pre_hook(lambda _, arguments: kept.update(ids=arguments[0]))
    model.blocks[2].mlp.register_forward_hook(lambda mlp, _, x: x + mlp.table(kept["ids"]))


def keep_states_on_a_module(model):
    first = model.blocks[0].mlp
    first.register_forward_hook(lambda mlp, _, x: setattr(mlp, "kept", x))
    model.blocks[2].mlp.register_forward_hook(lambda mlp, _, x: x + first.kept)


def borrow_a_parameter(model):
    norm = model.blocks[0].mlp.norm
    model.blocks[2].mlp.register_forward_hook(lambda mlp, _, x: norm(x))


@pytest.mark.parametrize(
    ("edit_model", "message"),
    [
        (convolve("blocks.1.mlp", (1, 1)), r"blocks\.1\.mlp is not causal.*model\.causal = False"),
        (convolve("embedding", (1, 1)), "embedding is not causal"),
        (hook("head", lambda _, inputs, y: y - y.mean(dim=1, keepdim=True)), "head is not causal"),
        (hook("blocks.0.attention", lambda _, given, x: x + given[1].targets[..., None]), "attention is not causal"),
        (hook("blocks.0.mlp", lambda mlp, _, x: x.flip(1) if mlp.training else x), "mlp is not causal"),
        (hook("blocks.1", lambda _, inputs, x: x + x.roll(-1, dims=1)), r"blocks\.1 is not causal"),
        (hook("blocks.0.mlp", pool_chunks), "mlp is not causal"),
        (keep_ids_in_a_global, r"blocks\.2\.mlp depends on more than.*inputs\.ids"),
        (keep_states_on_a_module, r"blocks\.2\.mlp depends on more than"),
        (borrow_a_parameter, r"computes with blocks\.0\.mlp\.norm\.weight"),
    ],
)
def test_a_part_that_would_give_false_scores_is_refused(edit_model, message):
    with pytest.raises(UserError, match=message):
        plan(edit_model)


def anneal(model):
    def scale(mlp, _, x):
        mlp.calls += 1
        mlp.seen.add_(1)
        mlp.average.data.add_(1)
        if mlp.training:
            x.register_hook(torch.neg)
        return F.dropout(x) * mlp.calls * mlp.seen * mlp.average * torch.rand((), generator=mlp.generator)

    model.blocks[1].mlp.calls, model.blocks[1].mlp.generator = 0, torch.Generator()
    model.blocks[1].mlp.average = nn.Parameter(torch.ones(()), requires_grad=False)
    model.blocks[1].mlp.register_buffer("seen", torch.zeros(()))
    model.blocks[1].mlp.register_forward_hook(scale)


@pytest.mark.parametrize("edit_model", [convolve("blocks.1.mlp", (2, 0)), anneal])
def test_a_part_may_look_back_and_keep_state_of_its_own(edit_model, capsys):
    plan(edit_model)
    assert "could not be tried" not in capsys.readouterr().err


@slow
def test_a_model_that_is_meant_to_read_ahead_says_so_beside_each_score(story, teacher, tmp_path, capsys):
    source = (
        "def edit_model(model):\n  model.causal = False\n  model.head.register_forward_hook(lambda *a: a[2].flip(1))"
    )
    (plugin := tmp_path / "ahead.py").write_text(source)
    out = train(story, tmp_path / "run", plugin=plugin).out
    assert "bits per byte (not causal" in capsys.readouterr().err
    evaluate.main([str(out), "--plugin", str(plugin), "--data", str(story), "--json"])
    assert json.loads(capsys.readouterr().out)["causal"] is False
    report.main([str(out), str(teacher), "--json"])
    assert [(run["rank"], run.get("causal")) for run in json.loads(capsys.readouterr().out)] == [
        (1, None),
        (None, False),
    ]


@pytest.mark.parametrize("function", ["edit_model", "on_step"])
@pytest.mark.parametrize("asked", [None, True])
def test_a_plugin_s_python_gets_cuda_graphs_only_if_asked(capsys, function, asked):
    plan(**{function: lambda *_: None}, cuda_graphs=asked, json=True)
    assert json.loads(capsys.readouterr().out)["cuda_graphs"] == bool(asked)


def test_each_function_gets_the_arguments_that_it_names_as_the_types_of_its_defaults():
    def edit_model(model, window=128, name="a", gated=False, layers=None):
        return window, name, gated, layers

    args = ["window=64", "name=007", "gated=true", "layers=[1, 2]", "other=1"]
    assert with_args(edit_model, args)(None) == (64, "007", True, [1, 2])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["windwo=3"], "windwo, which no function"),
        (["window"], "KEY=VALUE"),
        (["window=1", "window=2"], "twice"),
        ({"window": "wide"}, "must be a number"),
    ],
)
def test_bad_plugin_arguments_are_named(args, message):
    with pytest.raises(UserError, match=message):
        plan(lambda model, window=128: None, plugin_args=args)


def test_a_run_s_config_does_not_ask_for_cuda_graphs_around_a_plugin(capsys, tmp_path):
    (tmp_path / "config.yaml").write_text("zero_init: true\nrope_theta: 10000\nshard_above: 1\ncuda_graphs: true")
    plan(lambda model: None, config=tmp_path / "config.yaml", json=True)
    assert not json.loads(capsys.readouterr().out)["cuda_graphs"]


def test_a_window_that_an_edit_sets_counts_also_inside_a_wrapper():
    def edit(model):
        read_everything(model, layers=[1])
        model.blocks[0].attention.window = model.blocks[1].attention.stock.window = 3

    edited, flagged, ids = tiny_gpt(), tiny_gpt(window=3), random_ids(2, 16)
    for model, change in ((edited, edit), (flagged, partial(read_everything, layers=[1]))):
        torch.manual_seed(0)
        change(model)
    torch.testing.assert_close(edited(ids)[0], flagged(ids)[0])


class Product(nn.Module):
    def forward(self, gate, up):
        return gate.relu() * up


def logits_of(edit):
    config = ArgonneConfig(50, 32, 2, 2, 128, arch="modern", n_experts=2)
    return fixed_logits(build_model(config, Tuning(), 0, edit))


@pytest.mark.parametrize(
    "edit",
    [
        partial(example("soft_cap"), cap=200),
        lambda model: setattr(model.blocks[1].mlp.experts, "activation", Product()),
        lambda model: setattr(model.blocks[0].attention, "window", 16),
    ],
)
def test_the_stored_logits_show_a_small_change(edit):
    assert not same_logits(logits_of(edit), logits_of(None))


def test_an_edit_draws_the_same_from_numpy_each_time():
    def edit(model):
        model.head.register_buffer("shift", torch.from_numpy(np.random.randn(50)).float())
        model.head.register_forward_hook(lambda head, _, logits: logits + head.shift)

    assert logits_of(edit) == logits_of(edit)


@slow
def test_a_branch_may_give_other_arguments(alone, tmp_path):
    flags = {"plugin": EXAMPLES / "soft_cap.py", "plugin_args": ["cap=30"], "steps": 11}
    out = run_from_keywords(branch_from=alone("soft_cap"), out=tmp_path, **flags).out
    assert argonne.load(out, plugin=flags["plugin"])[0].head.cap == 30


@slow
def test_a_layer_that_hooks_its_gradient_trains_on_two_stages(story, tmp_path):
    def edit_model(model):
        def reverse(mlp, _, x):
            if mlp.training:
                x.register_hook(lambda gradient: gradient / 2)

        model.blocks[0].mlp.register_forward_hook(reverse)

    one, two = (train(story, tmp_path / f"pp{pp}", pp=pp, edit_model=edit_model).out for pp in (1, 2))
    assert_same_training(two, one)
