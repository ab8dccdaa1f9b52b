"""Which stock Hugging Face model is a network's twin, and what the twin calls each part. Does not import torch."""

import re
from typing import Literal

from argonne.errors import UserError
from argonne.model.config import ArgonneConfig

Family = Literal["gpt2", "llama", "qwen2", "qwen3"]

_GPT2 = {
    "embedding.tokens": "transformer.wte",
    "embedding.positions": "transformer.wpe",
    "attention.norm": "ln_1",
    "attention.query": "attn.c_attn",
    "attention.key": "attn.c_attn",
    "attention.value": "attn.c_attn",
    "attention.output": "attn.c_proj",
    "mlp.norm": "ln_2",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
    "head.norm": "transformer.ln_f",
    "head.output": "lm_head",
}
_LLAMA = {
    "embedding.tokens": "model.embed_tokens",
    "attention.norm": "input_layernorm",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
    "attention.output": "self_attn.o_proj",
    "mlp.norm": "post_attention_layernorm",
    "mlp.gate": "mlp.gate_proj",
    "mlp.up": "mlp.up_proj",
    "mlp.down": "mlp.down_proj",
    "head.norm": "model.norm",
    "head.output": "lm_head",
}


def hf_family(config: ArgonneConfig) -> Family:
    """The twin's `model_type`. A shape that has no twin is an error."""
    if config.classic:
        return "gpt2"
    if config.qk_norm and config.qkv_bias:
        raise UserError(
            "no stock Hugging Face model has both qk_norm and qkv_bias, so this one can't be exported. "
            "Turn one of them off."
        )
    if config.qk_norm or config.qkv_bias:
        return "qwen3" if config.qk_norm else "qwen2"
    if config.n_embd % config.n_head:
        raise UserError(
            f"Hugging Face's Llama needs n_head ({config.n_head}) to divide n_embd ({config.n_embd}), "
            "so this model can't be exported. Change one of them, or turn qk_norm on."
        )
    return "llama"


def split_name(name: str) -> tuple[str | None, str, str]:
    """`blocks.3.mlp.up.bias` is ("3", "mlp.up", ".bias"), and `head.norm` is (None, "head.norm", "")."""
    match = re.fullmatch(r"(?:blocks\.(\d+)\.)?(\w+\.\w+)(.*)", name)
    if not match:
        raise KeyError(name)
    return match[1], match[2], match[3]


def hf_name(config: ArgonneConfig, name: str) -> str:
    """The twin's name for one of our parameters or modules. GPT-2 keeps query, key and value in one."""
    layer, module, rest = split_name(name)
    modules, blocks = (_GPT2, "transformer.h") if config.classic else (_LLAMA, "model.layers")
    return f"{modules[module]}{rest}" if layer is None else f"{blocks}.{layer}.{modules[module]}{rest}"


def twin_groups(config: ArgonneConfig) -> dict[str, list[str]]:
    """Each of the twin's tensors, with those of ours that are its rows, in order: GPT-2's c_attn is q, k and v."""
    groups: dict[str, list[str]] = {}
    for name in config.parameter_shapes():
        groups.setdefault(hf_name(config, name), []).append(name)
    return groups


def is_transposed(config: ArgonneConfig, name: str) -> bool:
    """GPT-2's blocks hold their matrices as [in, out]."""
    return config.classic and name.startswith("blocks.") and name.endswith(".weight") and ".norm." not in name
