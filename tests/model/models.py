"""Tiny models of each kind, with weights large enough that every part of them matters."""

import dataclasses
from functools import partial

import pytest
import torch

from argonne.model.build import Materializer, apply_design, build_model, seed_for
from argonne.model.config import ArgonneConfig, RopeScaling
from argonne.model.gpt import GPT
from argonne.model.tuning import Tuning

_SIZE = {"vocab_size": 52, "block_size": 16, "n_layer": 2, "n_head": 4, "n_embd": 24, "dropout": 0.0}
KINDS = {
    "classic": ArgonneConfig(**_SIZE),
    "classic-tied": ArgonneConfig(**_SIZE | {"vocab_size": 51}, tie_embeddings=True, gelu="tanh"),
    "modern": ArgonneConfig(**_SIZE, arch="modern", n_kv_head=2, tie_embeddings=True),
    "modern-qk-norm": ArgonneConfig(**_SIZE, arch="modern", n_kv_head=1, head_dim=10, qk_norm=True, mlp_width=30),
    "fast": ArgonneConfig(**_SIZE, arch="fast", n_kv_head=2, qk_norm=True, window=5),
    "modern-biased": ArgonneConfig(**_SIZE, arch="modern", qkv_bias=True, rope_scaling=RopeScaling(8, 1, 4, 32)),
}
each_kind = pytest.mark.parametrize("kind", KINDS)
assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def randomize(model):
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(seed_for(name)))
        parameter.copy_(0.3 * noise + name.endswith("norm.weight"))
    return model


def tiny_gpt(kind="modern", **changes):
    with torch.random.fork_rng(devices=[]):
        return randomize(apply_design(GPT(dataclasses.replace(KINDS[kind], **changes))))


def materialized(config, tuning=None, weights=None, frozen_dtype=torch.float32, modules=lambda model: [model]):
    """A model as training builds it, with storage for `modules` alone."""
    model = build_model(config, tuning or Tuning(), seed=0)
    for module in modules(model):
        Materializer(model, weights or {}, 0, torch.device("cpu"), frozen_dtype=frozen_dtype)(module)
    return model


def random_ids(*shape, seed=0):
    return torch.randint(50, shape, generator=torch.Generator().manual_seed(seed))


def loss_and_gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {"loss": loss.detach()} | {name: parameter.grad for name, parameter in model.named_parameters()}
