"""Tiny models for the tests of formats, ours and transformers'."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from argonne.interop.saved_model import SavedModel
from argonne.model.build import apply_design
from argonne.model.config import ArgonneConfig, LinearScaling, RopeScaling, Yarn
from argonne.model.gpt import GPT

FIXTURES = Path(__file__).parents[1] / "fixtures"
ORIGINAL = FIXTURES / "original-checkpoint"
CHECKPOINT = ORIGINAL / "checkpoint_step_300.pth"
IDS = torch.randint(300, (2, 48), generator=torch.Generator().manual_seed(0))

SIZES = {"vocab_size": 304, "block_size": 48, "n_layer": 2, "n_head": 4, "n_embd": 32}
_MODERN = {"arch": "modern", "n_kv_head": 2, "mlp_width": 40, "norm_eps": 1e-3}
VARIANTS = {
    "gpt2": {},
    "gpt2-tanh": {"gelu": "tanh", "mlp_width": 32, "norm_eps": 1e-3, "dropout": 0.25, "zero_init": True},
    "llama": _MODERN | {"rope_theta": 137.0, "dropout": 0.1, "zero_init": True},
    # Of the six frequencies, one is kept, one is blended and four are stretched.
    "llama-3": _MODERN | {"head_dim": 12, "rope_theta": 500.0, "rope_scaling": RopeScaling(8.0, 1.0, 4.0, 32)},
    "qwen2": _MODERN | {"qkv_bias": True, "head_dim": 6},
    "qwen3-yarn": _MODERN | {"qk_norm": True, "head_dim": 16, "rope_theta": 137.0, "rope_scaling": Yarn(3.0, 16)},
    "qwen3": _MODERN | {"qk_norm": True, "head_dim": 16, "rope_theta": 1e6},
    "qwen3-window": _MODERN | {"qk_norm": True, "n_layer": 3, "window": 5, "full_attention_every": 2},
    "qwen3_moe-window": _MODERN | {"qk_norm": True, "n_experts": 2, "window": 7},
    "qwen3_moe": _MODERN | {"qk_norm": True, "head_dim": 16, "n_experts": 11, "experts_per_token": 3},
    "qwen3_moe-top1": _MODERN | {"qk_norm": True, "n_experts": 2, "experts_per_token": 1},
}
_WINDOWS = _MODERN | {"n_layer": 4, "window": 5, "full_attention_every": 3, "rope_theta": 137.0}
FAMILIES = {  # those that need a design of their own
    "mistral": _MODERN | {"arch": "mistral", "head_dim": 12, "window": 5},
    "smollm3": _MODERN | {"arch": "smollm3", "n_layer": 5, "rope_theta": 137.0},
    "olmo2": _MODERN | {"arch": "olmo2", "rope_theta": 137.0},
    "olmo3": _WINDOWS | {"arch": "olmo3", "rope_scaling": Yarn(3.0, 16)},
    "gemma3_text": _WINDOWS
    | {"arch": "gemma3", "head_dim": 16, "query_scalar": 7, "window_rope_theta": 9, "rope_scaling": LinearScaling(3)},
}


def random_values(name, shape, generator):
    """Far from the initial values, so that a swapped norm or a dropped bias shows in the logits."""
    is_gain = name.endswith("weight") and len(shape) == 1
    return torch.randn(shape, generator=generator) * 0.25 + is_gain


def random_model(variant="llama", tokenizer=None, seed=0, **changes):
    config = ArgonneConfig(**SIZES | (VARIANTS | FAMILIES)[variant] | changes)
    generator = torch.Generator().manual_seed(seed)
    weights = {name: random_values(name, shape, generator) for name, shape in config.parameter_shapes().items()}
    return SavedModel(config, weights, tokenizer)


def gpt_of(saved):
    model = apply_design(GPT(saved.config))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(saved.weights[name])
    return model.eval().requires_grad_(False)


def logits_of(saved, ids=IDS):
    return gpt_of(saved)(ids)[0]


def assert_logits(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def assert_same_weights(first, second):
    torch.testing.assert_close(dict(first.weights), dict(second.weights), atol=0, rtol=0)


def edit_json(path, drop=(), **changes):
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: value for name, value in values.items() if name not in drop}))


def original_expected():
    expected = json.loads((ORIGINAL / "expected.json").read_text())
    return expected | {name: torch.tensor(expected[name]) for name in ("input_ids", "targets", "logits")}


def original_state():
    return torch.load(CHECKPOINT, weights_only=True)["model_state_dict"]


def write_original_folder(folder, pickled=False, without=()):
    """The checkpoint as the original's `save_pretrained` lays it out, less the tensors that start with `without`."""
    folder.mkdir()
    config = {"model_type": "argonne", "architectures": ["ArgonneModelParallel"], "torch_dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(config | original_expected()["config"]))
    state = {name: tensor for name, tensor in original_state().items() if not name.startswith(without)}
    if pickled:
        torch.save(state, folder / "pytorch_model.bin")
    else:
        save_file({name: tensor.clone() for name, tensor in state.items()}, folder / "model.safetensors")
    return folder
