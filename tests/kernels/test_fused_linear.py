import pytest
import torch

from argonne.kernels.cross_entropy import head_loss
from argonne.kernels.fused_linear import FusedLinear, deferred_wgrads
from tests.model.models import assert_close, each_kind, loss_and_gradients, random_ids, tiny_gpt

IDS, TARGETS = random_ids(2, 8), random_ids(2, 8, seed=1)


def fuse(model, dtype):
    """Returns the fused layers."""
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    for layer in layers:
        layer.__class__ = FusedLinear
        layer.prepare(dtype, row_multiple=64 if layer is model.head.output else 1)
    return layers


def fused_loss_and_gradients(model):
    model.zero_grad(set_to_none=False)
    loss = head_loss(model.head, model.hidden_states(IDS)[0], TARGETS, 1 / TARGETS.numel())
    loss.backward()
    return {"loss": loss.detach()} | {name: parameter.grad for name, parameter in model.named_parameters()}


@each_kind
def test_fused_layers_give_the_plain_loss_and_gradients_step_after_step(kind):
    plain, fused = tiny_gpt(kind), tiny_gpt(kind)
    fuse(fused, torch.float32)
    for _ in range(2):
        assert_close(fused_loss_and_gradients(fused), loss_and_gradients(plain, plain(IDS, TARGETS)[1]))
        for model in (plain, fused):
            torch.optim.SGD(model.parameters(), lr=0.1).step()


@each_kind
def test_in_bf16_they_match_autocast_and_follow_the_weights(kind):
    plain, fused = tiny_gpt(kind), tiny_gpt(kind)
    layers = fuse(fused, torch.bfloat16)
    with torch.no_grad():
        for parameter in (*plain.parameters(), *fused.parameters()):
            parameter.mul_(-0.5)
    for layer in layers:
        layer.compute_weight.copy_(layer.weight.detach())
    with torch.autocast("cpu", torch.bfloat16):
        expected, found = loss_and_gradients(plain, plain(IDS, TARGETS)[1]), fused_loss_and_gradients(fused)
    assert_close(found, expected, atol=2e-3, rtol=3e-2)


@pytest.mark.parametrize("trained", ["blocks.0.mlp.up.weight", "blocks.1.attention.key.bias", "head.output.weight"])
def test_a_layer_above_frozen_ones_gets_its_gradient(trained):
    plain, fused = tiny_gpt("classic"), tiny_gpt("classic")
    for model in (plain, fused):
        model.requires_grad_(False).get_parameter(trained).requires_grad_()
    fuse(fused, torch.float32)
    assert_close(fused_loss_and_gradients(fused), loss_and_gradients(plain, plain(IDS, TARGETS)[1]))


def test_deferred_weight_gradients_arrive_only_when_they_are_run():
    plain, fused = tiny_gpt(), tiny_gpt()
    fuse(fused, torch.float32)
    with deferred_wgrads() as wgrads:
        found = fused_loss_and_gradients(fused)
    assert len(wgrads) == 14 and not found["blocks.0.mlp.up.weight"].any()
    for wgrad in wgrads:
        wgrad()
    assert_close(found, loss_and_gradients(plain, plain(IDS, TARGETS)[1]))


def test_the_padded_weight_is_never_stored():
    model = tiny_gpt()
    fuse(model, torch.float32)
    assert model.head.output.padded_weight.shape == (64, 24)
    assert_close(model.state_dict(), tiny_gpt().state_dict(), atol=0, rtol=0)
