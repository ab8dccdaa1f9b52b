"""Generating from a static cache and a graph: on a CPU with a recorder in the graph's place, and on a GPU."""

import pytest
import torch

from argonne.inference.graphed import can_capture, graphed_forward
from tests.inference.models import tiny_model
from tests.inference.test_generate import continuations, sliding_window
from tests.kernels import recorder
from tests.model.models import each_kind, random_ids, tiny_gpt


@each_kind
@pytest.mark.parametrize("prompts", [[[8, 3, 5]], [[8, 3], [1, 2, 3, 4, 5, 6, 7]]])
def test_replayed_tokens_are_the_uncached_ones(kind, prompts, monkeypatch):
    recorder.install(monkeypatch.setattr)
    model, before = tiny_gpt(kind).eval(), recorder.Recorder.replays
    forward = graphed_forward(model, lambda ids, *rest: model.head(model.hidden_states(ids, None, *rest)[0][:, -1]))
    assert continuations(model, prompts, 20, forward) == [sliding_window(model, prompt, 20) for prompt in prompts]
    assert recorder.Recorder.replays - before == 16 - max(map(len, prompts))  # until the context is full


def test_a_hooked_or_replaced_module_keeps_the_model_out_of_a_graph():
    class Own(torch.nn.Linear):
        pass

    stock, hooked, replaced = (tiny_gpt("classic") for _ in range(3))
    hooked.blocks[0].mlp.up.register_forward_hook(lambda *_: None)
    replaced.blocks[0].mlp.up = Own(2, 2)
    assert [can_capture(model) for model in (stock, tiny_gpt(), hooked, replaced)] == [True, True, False, False]


@pytest.mark.gpu
@each_kind
def test_a_gpu_generates_the_cpu_s_tokens(kind, capsys):
    model, ids = tiny_model(kind), random_ids(2, 3)
    expected = model.generate(ids, 12, temperature=0)
    assert torch.equal(model.cuda().generate(ids, 12, temperature=0), expected)
    assert "without a CUDA graph" not in capsys.readouterr().err
