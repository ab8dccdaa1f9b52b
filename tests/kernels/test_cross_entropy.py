from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from argonne.kernels.cross_entropy import fused_head_loss, head_loss, softmax_with_gradient
from argonne.model.config import chunk_rows
from argonne.model.gpt import IGNORE, Head
from tests.model.models import assert_close, each_kind, loss_and_gradients, random_ids, tiny_gpt

WIDE = 8200  # a vocabulary whose chunks are the smallest


def head_inputs(rows, vocab, ignored=0.0, device="cpu"):
    generator = torch.Generator().manual_seed(rows)
    hidden, weight = (torch.randn(count, 4, generator=generator).to(device).requires_grad_() for count in (rows, vocab))
    targets = torch.randint(vocab, (rows,), generator=generator)
    targets[torch.rand(rows, generator=generator) < ignored] = IGNORE
    return hidden, weight, targets.to(device)


def check_against_cross_entropy(hidden, weight, targets, padding=0, skip_unlabelled=False):
    output = SimpleNamespace(weight=weight, padded_weight=F.pad(weight, (0, 0, 0, padding)))
    chunked = fused_head_loss(output, hidden, targets, 0.25, skip_unlabelled=skip_unlabelled)
    plain = F.cross_entropy(hidden @ weight.T, targets, reduction="sum") / 4
    results = [(loss, *torch.autograd.grad(3 * loss, (hidden, weight))) for loss in (chunked, plain)]
    assert_close(*results)


@given(st.integers(1, 40), st.integers(1, 30), st.sampled_from([0, 0.5, 1]), st.integers(0, 9), st.booleans())
def test_the_chunked_loss_is_cross_entropy(rows, vocab, ignored, padding, skip_unlabelled):
    check_against_cross_entropy(*head_inputs(rows, vocab, ignored), padding, skip_unlabelled)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_several_chunks_and_a_short_last_one(device):
    rows = int(chunk_rows(WIDE, device == "cuda") * 2.5)
    check_against_cross_entropy(*head_inputs(rows, WIDE, 0.1, device), padding=56)


def test_the_full_logits_never_exist():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    hidden, weight, targets = head_inputs(1100, WIDE)
    with Sizes():
        fused_head_loss(SimpleNamespace(weight=weight), hidden, targets).backward()
    assert max(sizes) == chunk_rows(WIDE, False) * WIDE < 1100 * WIDE / 2


def test_the_chunks_share_one_buffer_of_logits_and_one_gradient_of_the_weight():
    large = []  # kept, so that no address is used twice

    class Large(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.numel() >= weight.numel():
                large.append(result)
            return result

    hidden, weight, targets = head_inputs(25, 100)
    with Large():
        fused_head_loss(SimpleNamespace(weight=weight), hidden, targets, rows=10)
    assert len({tensor.data_ptr() for tensor in large} - {weight.data_ptr()}) == 2


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_side_leaves_the_others_gradient_unchanged(frozen):
    *sides, targets = head_inputs(9, 11)
    sides[frozen].requires_grad_(False)
    (hidden, weight), trained = sides, sides[1 - frozen]
    plain = F.cross_entropy(hidden @ weight.T, targets, reduction="sum")
    chunked = fused_head_loss(SimpleNamespace(weight=weight), hidden, targets)
    assert_close(torch.autograd.grad(chunked, trained), torch.autograd.grad(plain, trained))


@each_kind
def test_the_heads_loss_gives_the_plain_paths_gradients(kind):
    model, ids, targets = tiny_gpt(kind), random_ids(3, 8), random_ids(3, 8, seed=1)
    targets[0, :4] = IGNORE
    plain = loss_and_gradients(model, model(ids, targets)[1])
    assert_close(loss_and_gradients(model, head_loss(model.head, model.hidden_states(ids)[0], targets, 1 / 20)), plain)


def test_rows_with_1_and_9_labels_give_equal_gradients_together_or_accumulated():
    model, ids, targets = tiny_gpt(), random_ids(2, 9), random_ids(2, 9, seed=1)
    targets[0, 1:] = IGNORE
    together = loss_and_gradients(model, model(ids, targets)[1])
    model.zero_grad()
    for row in (slice(0, 1), slice(1, 2)):
        head_loss(model.head, model.hidden_states(ids[row])[0], targets[row], 1 / 10).backward()
    for name, parameter in model.named_parameters():
        assert_close(parameter.grad, together[name])


@pytest.mark.parametrize("z_loss", [0, 0.3])
def test_the_softmax_gives_the_cross_entropy_and_its_gradient_whole_or_in_shards(z_loss):
    logits = torch.randn(6, 11, generator=torch.Generator().manual_seed(0)).requires_grad_()
    targets = torch.tensor([0, 10, 3, 3, 7, 1])
    losses = F.cross_entropy(logits, targets, reduction="none")
    log_z = logits.logsumexp(dim=-1)
    gradient = torch.autograd.grad((losses + z_loss * log_z**2).sum(), logits)
    assert_close(softmax_with_gradient(logits.detach().clone(), targets, z_loss), (losses, log_z, *gradient))

    shards = zip(logits.detach().split(7, dim=1), [targets.where(targets < 7, -1), targets - 7], strict=True)
    low, high = (softmax_with_gradient(*shard, z_loss, lambda _: log_z.detach()[:, None]) for shard in shards)
    assert_close((low[0] + high[0], low[1] + high[1], torch.cat([low[2], high[2]], dim=1)), (losses, log_z, *gradient))


@pytest.mark.parametrize(
    "change",
    [
        lambda head, _: head.output.register_forward_hook(lambda module, inputs, logits: logits / 2),
        lambda head, _: head.register_forward_pre_hook(lambda module, inputs: -inputs[0]),
        lambda head, _: setattr(head.output, "bias", torch.nn.Parameter(torch.arange(52.0))),
        lambda _, patch: patch.setattr(Head, "forward", lambda self, x: 2 * self.output(self.norm(x)).tanh()),
    ],
    ids=["hook on the linear layer", "hook on the head", "bias", "edited forward"],
)
def test_a_changed_head_is_run_as_it_is(change, monkeypatch):
    model, ids, targets = tiny_gpt(), random_ids(3, 8), random_ids(3, 8, seed=1)
    stock = model(ids, targets)[1].item()
    change(model.head, monkeypatch)
    expected = loss_and_gradients(model, model(ids, targets)[1])
    assert expected["loss"] != pytest.approx(stock, abs=0.01)
    assert_close(
        loss_and_gradients(model, head_loss(model.head, model.hidden_states(ids)[0], targets, 1 / 24)), expected
    )
