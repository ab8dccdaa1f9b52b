from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from argonne.batch import Batch
from argonne.kernels.fp8 import E4M3, E5M2, Fp8Linear, GatheredFp8Linear, to_fp8
from argonne.parallel.control import ControlGroup
from tests.model.models import materialized
from tests.parallel.scenarios import CONFIG, engine_for

WIDE = replace(CONFIG, n_layer=2, n_embd=64, head_dim=32, mlp_width=128, block_size=32)
BATCH = Batch(*np.random.default_rng(0).integers(50, size=(2, 8, 32)))


def gradients(config=WIDE, size=8, **changes):
    engine = engine_for(ControlGroup(), 1, config=config, micro_batch_size=size, micro_batches=1, **changes)
    engine.forward_backward(BATCH)
    assert not engine.failed_speedups()
    return engine, torch.cat([parameter.grad.flatten() for parameter in engine.parameters.values()])


@given(st.sampled_from([E4M3, E5M2]), st.floats(-30, 30))
def test_a_tensor_of_any_size_comes_back_within_fp8_s_rounding(dtype, exponent):
    x = torch.linspace(0.1, 1, 64) * 2**exponent
    quantized, scale = to_fp8(x, dtype)
    assert scale.log2() == scale.log2().round()
    torch.testing.assert_close(quantized.float() * scale, x, rtol=torch.finfo(dtype).eps / 2, atol=0)


def test_zeros_stay_zeros():
    quantized, scale = to_fp8(torch.zeros(4), E4M3)
    assert not (quantized.float() * scale).any()


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("arch", ["modern", "classic"])
def test_gradients_are_within_15_percent_of_plain_fp32_autograd_s(arch, compiled):
    config = replace(WIDE, arch=arch)
    engine, found = gradients(config, precision="fp8", compile=compiled)
    plain = materialized(config)
    plain(torch.from_numpy(BATCH.inputs), torch.from_numpy(BATCH.targets))[1].backward()
    expected = torch.cat([parameter.grad.flatten() for parameter in plain.parameters()])
    assert 0.02 < (found - expected).norm() / expected.norm() < 0.15  # bf16 alone is within 0.02
    in_fp8 = {name for name, layer in engine.stages[0].named_modules() if isinstance(layer, Fp8Linear)}
    assert in_fp8 == {f"blocks.{layer}.{name}" for layer in range(2) for name in config.linear_shapes()}


def test_the_micro_batch_size_changes_far_less_than_fp8_does():
    whole, pieces = (gradients(size=size, precision="fp8")[1] for size in (8, 2))
    assert (whole - pieces).norm() < 0.01 * whole.norm()


def test_a_layer_whose_size_fp8_does_not_take_stays_in_bf16():
    engine, _ = gradients(replace(WIDE, mlp_width=120), precision="fp8")
    block = engine.stages[0].get_submodule("blocks.0")
    assert isinstance(block.attention.query, Fp8Linear) and not isinstance(block.mlp.up, Fp8Linear)


def test_a_layer_that_quantizes_at_each_use_computes_the_same_as_one_that_does_once():
    once, each_use = Fp8Linear(64, 128), GatheredFp8Linear(64, 128)
    each_use.load_state_dict(once.state_dict())
    once.weight.grad = torch.zeros_like(once.weight)
    once.prepare(torch.bfloat16)
    x, dy, results = torch.randn(2, 16, 64), torch.randn(2, 16, 128).bfloat16(), []
    for layer in (once, each_use):
        leaf = x.clone().requires_grad_()
        y = layer(leaf)
        y.backward(dy)
        results.append([y, leaf.grad, layer.weight.grad, layer.bias.grad])
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_fsdp_gets_fp8_in_every_block():
    engine = engine_for(ControlGroup(), 1, config=WIDE, precision="fp8", fsdp=True)
    in_fp8 = {name for name, layer in engine.named_modules() if isinstance(layer, GatheredFp8Linear)}
    assert in_fp8 == {f"blocks.{layer}.{name}" for layer in range(2) for name in WIDE.linear_shapes()}


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_fsdp_s_fp8_layer_keeps_no_copy_of_its_weight_for_the_backward_pass(compiled):
    layer, saved = GatheredFp8Linear(64, 128, bias=False, dtype=torch.bfloat16), []
    forward = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        forward(torch.randn(16, 64, requires_grad=True))
    large = [tensor.data_ptr() for tensor in saved if tensor.numel() == layer.weight.numel()]
    assert large == [layer.weight.data_ptr()]
