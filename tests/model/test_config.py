import dataclasses

import pytest
import torch

from argonne.errors import UserError
from argonne.model.build import apply_design
from argonne.model.config import ArgonneConfig
from argonne.model.gpt import GPT
from argonne.records import from_dict
from tests.model.models import KINDS, each_kind


def test_the_defaults_are_the_originals():
    config = ArgonneConfig()
    assert (config.vocab_size, config.block_size, config.n_layer, config.n_head) == (12000, 2048, 24, 24)
    assert (config.n_embd, config.dropout, config.arch, config.tie_embeddings) == (1296, 0.1, "classic", False)


def test_argonne_1_has_the_originals_parameter_count():
    config = ArgonneConfig(n_layer=12, n_head=12)
    with torch.device("meta"):
        model = GPT(config)
    assert config.parameter_count == sum(parameter.numel() for parameter in model.parameters()) == 275_827_680


def test_smollm2s_shape_has_its_parameter_count():
    config = ArgonneConfig(49152, 8192, 30, 9, 576, arch="modern", n_kv_head=3, tie_embeddings=True)
    assert (config.mlp_width, config.dropout, config.parameter_count) == (1536, 0, 134_515_008)


@each_kind
def test_parameter_shapes_are_the_model_s(kind):
    shapes = {name: tuple(parameter.shape) for name, parameter in apply_design(GPT(KINDS[kind])).named_parameters()}
    assert KINDS[kind].parameter_shapes() == shapes


@each_kind
def test_a_config_survives_plain_data(kind):
    assert from_dict(ArgonneConfig, dataclasses.asdict(KINDS[kind])) == KINDS[kind]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"n_head": 5, "n_embd": 128}, "n_head 5 does not divide n_embd 128. Try n_embd 125 or 130"),
        ({"n_head": 8, "n_embd": 4}, r"Try n_embd 8\."),
        ({"n_layer": 0}, "n_layer is 0"),
        ({"block_size": 1.5}, "block_size is 1.5"),
        ({"mlp_width": -1}, "mlp_width is -1"),
        ({"arch": "llama"}, "one of: classic, modern, fast, mistral"),
        ({"arch": "olmo2", "n_experts": 4}, "'olmo2' can't have n_experts 4"),
        ({"arch": "gemma3", "qk_norm": False}, "'gemma3' can't have qk_norm False"),
        ({"arch": "modern", "query_scalar": 8}, "'modern' can't have query_scalar 8"),
        ({"dropout": 1.0}, "dropout is 1.0"),
        ({"dropout": float("nan")}, "dropout is nan"),
        ({"arch": "modern", "n_kv_head": 5}, "n_kv_head 5 does not divide n_head 24"),
        ({"n_kv_head": 12}, "use arch 'modern'"),
        ({"qk_norm": True}, "use arch 'modern'"),
        ({"arch": "modern", "n_head": 2, "n_embd": 6}, "even head size, not 3"),
    ],
)
def test_an_impossible_shape_is_named(fields, message):
    with pytest.raises(UserError, match=message):
        ArgonneConfig(**fields)
