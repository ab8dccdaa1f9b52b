import torch
import torch.nn.functional as F

from argonne.kernels.norms import rms_norm
from tests.model.models import assert_close, tiny_gpt


def test_the_hand_written_backward_pass_is_autograd_s_on_the_formula():
    mlp = tiny_gpt("modern").blocks[0].mlp
    mlp.norm.rms_norm = rms_norm
    x = (1 + torch.randn(2, 5, 24, generator=torch.Generator().manual_seed(0))).requires_grad_()
    normed = x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * mlp.norm.weight
    plain = x + (F.silu(normed @ mlp.gate.weight.T) * (normed @ mlp.up.weight.T)) @ mlp.down.weight.T
    found, expected = ((y, *torch.autograd.grad(y.sin().sum(), [x, *mlp.parameters()])) for y in (mlp(x), plain))
    assert_close(found, expected)
