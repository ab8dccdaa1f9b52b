"""An edit to any function or method of gpt.py is the model that trains, is evaluated and generates.

The reference is the plain model under the same edit, by plain autograd and with no cache.
"""

import inspect
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from argonne import ArgonneModel, add_loss
from argonne.batch import Batch
from argonne.errors import UserError
from argonne.inference.local import local_forward
from argonne.model import experts, gpt
from argonne.model.build import build_model
from argonne.model.config import ArgonneConfig
from argonne.model.losses import adding_losses
from argonne.model.trials import check_source
from argonne.model.tuning import Tuning
from argonne.parallel.control import ControlGroup
from argonne.parallel.engine import Engine
from argonne.parallel.mesh import Mesh
from argonne.planner.plan import Plan
from tests.model.models import assert_close, materialized, random_ids, randomize
from tests.runs import assert_same_training, train

MODERN = ArgonneConfig(50, 64, 2, 2, 16, arch="modern", qk_norm=True, mlp_width=16, embedding_norm=True)
CONFIGS = {
    "LayerNorm.forward": replace(MODERN, arch="classic", qk_norm=False),
    "MoE": replace(MODERN, n_experts=4, experts_per_token=2, norm_topk_prob=True),
}
IDS, TARGETS = random_ids(2, 64), random_ids(2, 64, seed=1)
DOCUMENTS = torch.arange(64).expand(2, 64) % 40


def bent(y):
    return y + 0.5 * y.sin()


def first_bent(values):
    return bent(values[0]), *values[1:]


def on_result(change):
    return lambda stock: lambda *arguments: change(stock(*arguments))


def then(change):
    """An edit to a constructor."""

    def edit(stock):
        def __init__(self, *arguments):
            stock(self, *arguments)
            change(self)

        return __init__

    return edit


def no_dropout_but_tanh(module):
    module.dropout = nn.Tanh()


def large_eps(norm):
    norm.eps = 1.0
    return norm


def windowed(stock):
    return lambda query, key, position, window: stock(query, key, position, window) & (query - key < 4)


def without_far_keys(stock):
    return lambda self, positions, packed, cache, window: stock(self, positions, packed, cache, 4)


BEND = on_result(bent)
EDITS = {
    "is_visible": windowed,
    "rope_tables": on_result(first_bent),
    "apply_rope": BEND,
    "normed_rows": BEND,
    "make_norm": on_result(large_eps),
    **{f"{name}.forward": BEND for name in ("RMSNorm", "LayerNorm", "Attention", "SwiGLU", "MLP", "Block")},
    **{f"{name}.forward": BEND for name in ("Embedding", "Head")},
    **{f"{name}.__init__": then(no_dropout_but_tanh) for name in ("Attention", "MLP", "Embedding")},
    "Block.__init__": then(lambda block: no_dropout_but_tanh(block.mlp)),
    "Head.__init__": then(lambda head: large_eps(head.norm)),
    "GPT.__init__": then(lambda model: no_dropout_but_tanh(model.embedding)),
    "Attention.project": on_result(first_bent),
    "Head.features": BEND,
    "GPT.layer_inputs": on_result(lambda inputs: inputs._replace(rope=first_bent(inputs.rope))),
    "GPT.attention_mask": without_far_keys,
    "GPT.embed": on_result(lambda inputs: inputs._replace(embeddings=bent(inputs.embeddings))),
    "GPT.hidden_states": on_result(first_bent),
}
OF_EXPERTS = {"MoE.dispatch": BEND, "MoE.combine": BEND}
TESTED_APART = {"GPT.forward"}


def apply(monkeypatch, name, edit=None):
    """Returns the config that has the edited part."""
    owner, _, attribute = name.rpartition(".")
    target = getattr(experts if owner == "MoE" else gpt, owner) if owner else gpt
    monkeypatch.setattr(target, attribute, (edit or (EDITS | OF_EXPERTS)[name])(getattr(target, attribute)))
    return CONFIGS.get(name) or CONFIGS.get(owner, MODERN)


def plain_results(config, positions=None):
    model = randomize(materialized(config))
    added = []
    with adding_losses(torch.full(IDS.shape, 1 / IDS.numel()), added):
        logits, loss = model(IDS, TARGETS, positions)
    sum((other.loss for other in added), loss).backward()
    norm = nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    return model, logits.detach(), [loss.item(), norm.item()]


def engine_of(model, compile=False):
    plan = Plan(1, 1, False, "1f1b", (0, 2 * model.config.n_layer + 2), 2, 1, False, "cpu", 1, "fp32", compile)
    mesh = Mesh(plan, ControlGroup(), torch.device("cpu"))
    return Engine(build_model(model.config, Tuning(), 0), plan, mesh, model.state_dict(), 0, lambda *_: False)


def batch_of(positions=None):
    return Batch(IDS.numpy(), TARGETS.numpy(), None if positions is None else np.asarray(positions))


@torch.no_grad()
def generated_logits(forward):
    """A prompt, and then a token at a time."""
    cache, logits = gpt.KVCache(64), []
    for piece in IDS[:1, :9].split([6, 1, 1, 1], dim=1):
        logits.append(forward(piece, None, cache))
        cache.length += piece.shape[1]
    return torch.stack(logits, dim=1)


def test_every_function_and_method_has_an_edit():
    own = {name: value for name, value in vars(gpt).items() if getattr(value, "__module__", "") == gpt.__name__}
    names = {name for name, value in own.items() if inspect.isfunction(value)}
    for name, cls in own.items():
        if inspect.isclass(cls) and not issubclass(cls, tuple):
            names |= {f"{name}.{key}" for key, member in vars(cls).items() if inspect.isfunction(member)} - {
                "RMSNorm.rms_norm",
                "LayerNorm.layer_norm",
            }
    assert names == EDITS.keys() | TESTED_APART


@pytest.mark.parametrize("name", EDITS | OF_EXPERTS)
def test_an_edit_is_trained_evaluated_and_sampled(monkeypatch, name):
    *_, stock = plain_results(CONFIGS.get(name) or CONFIGS.get(name.partition(".")[0], MODERN))
    config = apply(monkeypatch, name)
    model, logits, expected = plain_results(config)
    assert expected[0] != pytest.approx(stock[0], abs=1e-4)

    engine = engine_of(model)
    assert engine.forward_backward(batch_of()) == pytest.approx(expected, rel=1e-5)
    assert engine.summed_loss(batch_of()) / IDS.numel() == pytest.approx(expected[0], rel=1e-5)
    assert engine.forward_backward(batch_of(DOCUMENTS)) == pytest.approx(plain_results(config, DOCUMENTS)[2], rel=1e-5)
    for forward in (engine.next_logits, local_forward(model.eval())):
        assert_close(generated_logits(forward), logits[:1, 5:9])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "SwiGLU.forward" else pytest.mark.slow) for name in EDITS]
)
def test_an_edit_is_compiled(monkeypatch, name):
    """The edits pass through Dynamo and AOTAutograd, which could lose them. Inductor only lowers what those give."""
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile(function, dynamic=False, backend="aot_eager"))
    torch.compiler.reset()
    model, _, expected = plain_results(apply(monkeypatch, name))
    engine = engine_of(model, compile=True)
    assert engine.forward_backward(batch_of()) == pytest.approx(expected, rel=1e-5)
    assert not engine.failed_speedups()


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("KVCache.extend", on_result(first_bent)),
        ("KVCache.__init__", then(lambda cache: setattr(cache, "length", 1))),
    ],
)
def test_an_edit_to_the_cache_shows_in_generation(monkeypatch, name, edit):
    model, logits, _ = plain_results(MODERN)
    apply(monkeypatch, name, edit)
    assert not torch.allclose(generated_logits(local_forward(model.eval())), logits[:1, 5:9], atol=1e-3)


def test_a_loss_that_the_head_adds_is_trained_and_logged(monkeypatch):
    def forward(self, x):
        return self.output(self.features(add_loss(x, x.square().mean(dim=-1), "size")))

    monkeypatch.setattr(gpt.Head, "forward", forward)
    model, _, expected = plain_results(MODERN)
    engine = engine_of(model)
    assert engine.forward_backward(batch_of()) == pytest.approx(expected, rel=1e-5)
    assert engine.added_losses() == pytest.approx({"size": model.hidden_states(IDS)[0].square().mean().item()})


def sees_ahead(stock):
    return lambda *arguments: stock(*arguments) + F.pad(stock(*arguments), (0, 0, -1, 1))


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("GPT.forward", on_result(first_bent), "Head.forward"),
        ("GPT.hidden_states", EDITS["GPT.hidden_states"], "stages can't share it"),
        ("MLP.forward", sees_ahead, r"blocks\.0\.mlp is not causal"),
        ("Embedding.forward", sees_ahead, "embedding is not causal"),
        ("is_visible", on_result(torch.ones_like), r"blocks\.0\.attention is not causal"),
        ("GPT.embed", on_result(lambda it: it._replace(embeddings=it.embeddings.flip(1))), "GPT.embed or"),
    ],
)
def test_an_edit_that_a_run_would_lose_or_that_would_falsify_it_is_refused(monkeypatch, name, edit, message):
    check_source(MODERN, pipelined=True)
    apply(monkeypatch, name, edit)
    with pytest.raises(UserError, match=message):
        check_source(MODERN, pipelined=True)


@pytest.mark.parametrize(
    ("name", "edit"), [("SwiGLU.forward", BEND), ("Head.forward", on_result(lambda y: 50 * (y / 50).tanh()))]
)
def test_an_edited_design_is_not_exported_as_the_stock_one(monkeypatch, tmp_path, name, edit):
    with torch.autocast("cpu"):
        ArgonneModel(MODERN).save_pretrained(tmp_path / "stock")
    apply(monkeypatch, name, edit)
    with pytest.raises(UserError, match="is edited"):
        ArgonneModel(MODERN).save_pretrained(tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(
            model.blocks[0].mlp, "activation", type("Product", (nn.Module,), {"forward": _product})()
        ),
        lambda model: setattr(model.head.norm, "eps", 1.0),
        lambda model: model.blocks[1].register_forward_hook(lambda _, inputs, x: -x),
    ],
)
def test_a_model_that_was_changed_in_place_is_not_exported_as_a_stock_one(change, tmp_path):
    model = randomize(ArgonneModel(MODERN))
    change(model)
    with pytest.raises(UserError, match="other logits"):
        model.save_pretrained(tmp_path / "out")


def _product(self, gate, up):
    return gate * up


@pytest.mark.slow
def test_a_user_can_compile_the_whole_model_as_one_graph():
    model = randomize(ArgonneModel(MODERN)).eval()
    compiled = partial(torch.compile(model, fullgraph=True, backend="eager"))
    for time in (64, 9, 20):
        assert_close(compiled(IDS[:, :time])[0], model(IDS[:, :time])[0])


LOOPED = """
from argonne.model import gpt
def hidden_states(self, ids, targets=None, positions=None, cache=None, stock=gpt.GPT.hidden_states):
    x, inputs = stock(self, ids, targets, positions, cache)
    return next(iter(self.blocks))(x, inputs), inputs
gpt.GPT.hidden_states = hidden_states
"""


@pytest.mark.slow
def test_a_block_that_runs_twice_trains_on_replicas_as_in_one_process(story, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(LOOPED)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    flags = {"sample_every": 0, "zero_init": False}
    one, two = (train(story, tmp_path / f"dp{dp}", dp=dp, **flags).out for dp in (1, 2))
    assert_same_training(two, one)
    assert not (one / "final").exists()
