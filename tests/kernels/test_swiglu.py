import pytest
import torch
import torch.nn.functional as F

from argonne.kernels.swiglu import FusedSwiGLU
from argonne.model.gpt import SwiGLU
from argonne.parallel.parallelize import apply_kernels
from argonne.parallel.stage import split
from argonne.planner.plan import Plan
from tests.model.models import tiny_gpt

EAGER = Plan(1, 1, False, "1f1b", (), 1, 1, False, "cpu", 1, "fp32", False)


def activation_in_training():
    model = tiny_gpt("modern")
    (stage,) = split(model, (0, 2 * len(model.blocks) + 2), torch.float32)
    apply_kernels(stage, EAGER)
    return model.blocks[0].mlp.activation


@pytest.mark.parametrize(
    ("gate_width", "gate_dtype", "up_dtype"),
    [
        (37, torch.float32, torch.float32),
        (37, torch.bfloat16, torch.bfloat16),
        (37, torch.bfloat16, torch.float32),
        (1, torch.float32, torch.float32),
    ],
)
def test_the_kernel_has_the_formula_s_output_and_gradients_to_the_bit(gate_width, gate_dtype, up_dtype):
    generator = torch.Generator().manual_seed(0)
    gate = torch.randn(2, 5, gate_width, generator=generator).to(gate_dtype).requires_grad_()
    up = torch.randn(2, 5, 37, generator=generator).to(up_dtype).requires_grad_()
    outputs = FusedSwiGLU()(gate, up), F.silu(gate) * up
    found, expected = ((y, *torch.autograd.grad(y.sin().sum(), [gate, up])) for y in outputs)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_training_on_a_cpu_saves_only_the_inputs():
    activation = activation_in_training()
    inputs = [torch.ones(3, 8, requires_grad=True) for _ in range(2)]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.data_ptr()), lambda _: None):
        activation(*inputs)
    assert saved == [tensor.data_ptr() for tensor in inputs]


def test_an_edit_to_the_model_s_swiglu_is_what_trains(monkeypatch):
    monkeypatch.setattr(SwiGLU, "forward", lambda self, gate, up: F.relu(gate) * up)
    assert activation_in_training()(torch.tensor([-1.0, 2.0]), torch.tensor([3.0, 3.0])).tolist() == [0, 6]
