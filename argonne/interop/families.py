"""The Hugging Face model families that Argonne reads and writes, and their names for our tensors. Imports no torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from argonne.errors import UserError
from argonne.model.config import ArgonneConfig

T = TypeVar("T")
REQUIRED: Any = object()


@dataclass(frozen=True)
class Family:
    model_type: str
    class_name: str
    design: Mapping[str, Any]  # the fields of `ArgonneConfig` that the model_type implies
    fields: Mapping[str, tuple[str, Any]]  # our field: (config.json's, what transformers assumes when it is absent)
    ignored: tuple[str, ...] = ()  # the fields of config.json that make no difference to us in this family
    full_layers: int | None = None  # the default max_window_layers. None if the family has no use_sliding_window
    full_every: int | None = None  # the default `full_attention_every`, in a family whose window needs no such switch
    rope_theta: float = 1e4  # the default
    window_rope_theta: float | None = None  # the default, if the layers with a window have their own
    activation: tuple[str, str] = ("hidden_act", "silu")  # its field, and the one value that we implement
    gguf: str | None = None  # llama.cpp's name for it

    def holds(self, config: ArgonneConfig) -> bool:
        if config.n_experts and "n_experts" not in self.fields:
            return False
        return self.design.items() <= vars(config).items()


_GPT2_FIELDS = {
    "vocab_size": ("vocab_size", 50257),
    "block_size": ("n_positions", 1024),
    "n_layer": ("n_layer", 12),
    "n_head": ("n_head", 12),
    "n_embd": ("n_embd", 768),
    "mlp_width": ("n_inner", None),
    "dropout": ("resid_pdrop", 0.1),
    "norm_eps": ("layer_norm_epsilon", 1e-5),
    "tie_embeddings": ("tie_word_embeddings", True),
}
_LLAMA_FIELDS = {
    "vocab_size": ("vocab_size", REQUIRED),
    "block_size": ("max_position_embeddings", 2048),
    "n_layer": ("num_hidden_layers", REQUIRED),
    "n_head": ("num_attention_heads", REQUIRED),
    "n_kv_head": ("num_key_value_heads", None),
    "head_dim": ("head_dim", None),
    "n_embd": ("hidden_size", REQUIRED),
    "mlp_width": ("intermediate_size", REQUIRED),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "tie_embeddings": ("tie_word_embeddings", False),
}


def _llama_fields(**defaults: Any) -> dict[str, tuple[str, Any]]:
    return _LLAMA_FIELDS | {ours: (_LLAMA_FIELDS[ours][0], default) for ours, default in defaults.items()}


_QWEN_FIELDS = _llama_fields(block_size=32768)
_EXPERT_FIELDS = {
    "n_experts": ("num_experts", 128),
    "experts_per_token": ("num_experts_per_tok", 8),
    "norm_topk_prob": ("norm_topk_prob", False),
}

GPT2 = Family("gpt2", "GPT2LMHeadModel", {"arch": "classic"}, _GPT2_FIELDS, gguf="gpt2")
LLAMA = Family(
    "llama", "LlamaForCausalLM", {"arch": "modern", "qk_norm": False, "qkv_bias": False}, _LLAMA_FIELDS, gguf="llama"
)
QWEN2 = Family(
    "qwen2",
    "Qwen2ForCausalLM",
    design={"arch": "modern", "qkv_bias": True},
    fields=_QWEN_FIELDS,
    ignored=("attention_bias",),  # it has its biases whatever this says
    full_layers=28,
    gguf="qwen2",
)
QWEN3 = Family(
    "qwen3",
    "Qwen3ForCausalLM",
    design={"arch": "modern", "qk_norm": True},
    fields=_llama_fields(block_size=32768, head_dim=128),
    full_layers=28,
    gguf="qwen3",
)
QWEN3_MOE = Family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    design=QWEN3.design,
    fields=_QWEN_FIELDS
    | {"n_kv_head": ("num_key_value_heads", 4), "mlp_width": ("moe_intermediate_size", 768)}
    | _EXPERT_FIELDS,
    ignored=("intermediate_size", "router_aux_loss_coef"),  # for dense layers, and for its own training
    full_layers=0,
    gguf="qwen3moe",
)
MISTRAL = Family(
    "mistral",
    "MistralForCausalLM",
    design={"arch": "mistral"},
    fields=_llama_fields(block_size=131072, n_kv_head=8),
    full_every=0,
    gguf="llama",
)
SMOLLM3 = Family(
    "smollm3",
    "SmolLM3ForCausalLM",
    design={"arch": "smollm3"},
    fields=_llama_fields(block_size=32768, n_kv_head=4, tie_embeddings=True)
    | {"rope_layers": ("no_rope_layers", None)},
    rope_theta=2e6,
    gguf="smollm3",
)
OLMO2 = Family("olmo2", "Olmo2ForCausalLM", {"arch": "olmo2"}, _llama_fields(norm_eps=1e-5), gguf="olmo2")
OLMO3 = Family(
    "olmo3",
    "Olmo3ForCausalLM",
    design={"arch": "olmo3"},
    fields=OLMO2.fields,
    full_every=4,
    rope_theta=5e5,
    window_rope_theta=5e5,
    gguf="olmo2",
)
GEMMA3 = Family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    design={"arch": "gemma3"},
    fields=_llama_fields(vocab_size=262208, block_size=131072, n_head=8, n_kv_head=4, head_dim=256, tie_embeddings=True)
    | {"query_scalar": ("query_pre_attn_scalar", 256)},
    ignored=("hidden_act",),
    full_every=6,
    rope_theta=1e6,
    window_rope_theta=1e4,
    activation=("hidden_activation", "gelu_pytorch_tanh"),
    gguf="gemma3",
)
ORIGINAL = Family(
    "argonne",
    GPT2.class_name,
    design=GPT2.design,
    fields={name: (name, None) for name in ("vocab_size", "block_size", "n_layer", "n_head", "n_embd", "dropout")},
    ignored=("auto_map", "tie_word_embeddings"),  # the original script never tied
)
# A model is exported as the first of these that holds it.
_ALL = GPT2, LLAMA, QWEN2, QWEN3, QWEN3_MOE, MISTRAL, SMOLLM3, OLMO2, OLMO3, GEMMA3, ORIGINAL
FAMILIES = {family.model_type: family for family in _ALL}

# Gemma 3 with its vision tower. Less `TEXT_MODEL`, its tensors' names are the text model's, in transformers 4 and 5.
MULTIMODAL = "gemma3"
TEXT_MODEL = "language_model."
VISION = r".*(vision_tower|multi_modal_projector)\..*"

# Their names for our modules. Those inside a block are relative to it.
LLAMA_MODULES = {
    "blocks": "model.layers",
    "embedding.tokens": "model.embed_tokens",
    "embedding.smear": "model.smear",
    "attention.norm": "input_layernorm",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
    "attention.key_smear": "self_attn.k_smear",
    "attention.value_table": "self_attn.v_table",
    "attention.output": "self_attn.o_proj",
    "mlp.norm": "post_attention_layernorm",
    "mlp.gate": "mlp.gate_proj",
    "mlp.up": "mlp.up_proj",
    "mlp.down": "mlp.down_proj",
    "mlp.router": "mlp.gate",
    "mlp.experts.gate": "mlp.experts.*.gate_proj",  # a tensor for each expert; * stands for its index
    "mlp.experts.up": "mlp.experts.*.up_proj",
    "mlp.experts.down": "mlp.experts.*.down_proj",
    "head.norm": "model.norm",
    "head.output": "lm_head",
}
_POST_NORM_MODULES = LLAMA_MODULES | {
    "attention.output_norm": "post_attention_layernorm",
    "mlp.norm": "pre_feedforward_layernorm",
    "mlp.output_norm": "post_feedforward_layernorm",
}
_GPT2_MODULES = {
    "blocks": "transformer.h",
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


def hf_family(config: ArgonneConfig) -> Family:
    """The family of the Hugging Face equivalent. Raises a UserError if there is none."""
    if config.arch == "modern" and config.qk_norm and config.qkv_bias:
        raise UserError(
            "no stock Hugging Face model has both qk_norm and qkv_bias, so this one can't be exported. "
            "Turn one of them off."
        )
    family = next((family for family in FAMILIES.values() if family.holds(config)), None)
    if family is None:
        raise UserError("a model with experts exports as Qwen3-MoE, which has QK-norm. Turn qk_norm on.")
    name = family.class_name
    if config.window and family.full_layers is None and family.full_every is None:
        raise UserError(f"{name} has no sliding window. Drop it, or use Qwen3's design: arch 'modern' with qk_norm.")
    if family in (QWEN3_MOE, MISTRAL) and config.full_attention_every:
        raise UserError(f"{name} has a window in every layer or in none. Drop full_attention_every.")
    if family in (LLAMA, GEMMA3) and config.n_embd % config.n_head:
        raise UserError(
            f"{name} needs n_head ({config.n_head}) to divide n_embd ({config.n_embd}), so this model can't be "
            f"exported. Change one of them{', or turn qk_norm on' * (family is LLAMA)}."
        )
    return family


def rename(name: str, modules: Mapping[str, str]) -> str:
    """The name of one of our parameters or modules, by a table such as `LLAMA_MODULES`."""
    return re.sub(r"^blocks|(embedding|attention|mlp|head)(\.experts)?\.\w+", lambda match: modules[match[0]], name)


def hf_name(config: ArgonneConfig, name: str) -> str:
    if config.arch == "fast":  # transformers runs our own code for it
        return f"model.{name}"
    if "output_norm" in config.design.norms:
        return rename(name, _POST_NORM_MODULES)
    return rename(name, _GPT2_MODULES if config.classic else LLAMA_MODULES)


def text_tensors(tensors: Mapping[str, T]) -> dict[str, T]:
    """A multimodal model's tensors, or its adapter's, as its text model names them."""
    return {name.replace(TEXT_MODEL, ""): tensor for name, tensor in tensors.items() if not re.fullmatch(VISION, name)}


def hf_groups(config: ArgonneConfig) -> dict[str, list[str]]:
    """For each Hugging Face tensor, the parameters of ours that it concatenates: GPT-2's c_attn is q, k and v."""
    groups: dict[str, list[str]] = {}
    for name in config.parameter_shapes():
        groups.setdefault(hf_name(config, name), []).append(name)
    return groups


def is_transposed(config: ArgonneConfig, name: str) -> bool:
    """Whether Hugging Face stores this parameter as [in, out], as GPT-2's Conv1D layers do."""
    return config.classic and name.startswith("blocks.") and name.endswith(".weight") and ".norm." not in name
