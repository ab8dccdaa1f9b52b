"""An `ArgonneConfig` in Hugging Face's terms: its config.json, both ways, and its tensors' names. Imports no torch."""

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from argonne import records
from argonne.console import warn
from argonne.errors import UserError
from argonne.model.config import VALUE_SCALE, ArgonneConfig, RopeScaling, Yarn

FORMAT = 1  # of the "argonne" entry, which holds the settings that Hugging Face's config has no field for
ORIGINAL_TYPE = "argonne"
FAST_TYPE = "argonne_fast"
MODELING_FILE = "modeling_argonne_fast.py"  # for transformers to run, and never for us
CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    FAST_TYPE: "ArgonneFastForCausalLM",
}

# Our module: (GPT-2's name, Llama's and Qwen's name). Those inside a block are relative to it.
MODULES = {
    "embedding.tokens": ("transformer.wte", "model.embed_tokens"),
    "embedding.positions": ("transformer.wpe", None),
    "embedding.smear": (None, "model.smear"),
    "attention.norm": ("ln_1", "input_layernorm"),
    "attention.query": ("attn.c_attn", "self_attn.q_proj"),
    "attention.key": ("attn.c_attn", "self_attn.k_proj"),
    "attention.value": ("attn.c_attn", "self_attn.v_proj"),
    "attention.query_norm": (None, "self_attn.q_norm"),
    "attention.key_norm": (None, "self_attn.k_norm"),
    "attention.key_smear": (None, "self_attn.k_smear"),
    "attention.value_table": (None, "self_attn.v_table"),
    "attention.output": ("attn.c_proj", "self_attn.o_proj"),
    "mlp.norm": ("ln_2", "post_attention_layernorm"),
    "mlp.gate": (None, "mlp.gate_proj"),
    "mlp.up": ("mlp.c_fc", "mlp.up_proj"),
    "mlp.down": ("mlp.c_proj", "mlp.down_proj"),
    "mlp.router": (None, "mlp.gate"),
    "mlp.experts.gate": (None, "mlp.experts.*.gate_proj"),  # a tensor for each expert; * stands for its index
    "mlp.experts.up": (None, "mlp.experts.*.up_proj"),
    "mlp.experts.down": (None, "mlp.experts.*.down_proj"),
    "head.norm": ("transformer.ln_f", "model.norm"),
    "head.output": ("lm_head", "lm_head"),
}

_REQUIRED: Any = object()
# Our field: (Hugging Face's field, what transformers assumes when it is absent).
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
    "vocab_size": ("vocab_size", _REQUIRED),
    "block_size": ("max_position_embeddings", 2048),
    "n_layer": ("num_hidden_layers", _REQUIRED),
    "n_head": ("num_attention_heads", _REQUIRED),
    "n_kv_head": ("num_key_value_heads", None),
    "head_dim": ("head_dim", None),
    "n_embd": ("hidden_size", _REQUIRED),
    "mlp_width": ("intermediate_size", _REQUIRED),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "tie_embeddings": ("tie_word_embeddings", False),
}
_QWEN2_FIELDS = _LLAMA_FIELDS | {"block_size": ("max_position_embeddings", 32768)}
_MOE_FIELDS = {
    "n_kv_head": ("num_key_value_heads", 4),
    "mlp_width": ("moe_intermediate_size", 768),
    "n_experts": ("num_experts", 128),
    "experts_per_token": ("num_experts_per_tok", 8),
    "norm_topk_prob": ("norm_topk_prob", False),
}
_FAST_FIELDS = {
    "qk_norm": ("qk_norm", _REQUIRED),
    "n_experts": ("num_experts", _REQUIRED),
    "experts_per_token": ("num_experts_per_tok", _REQUIRED),
    "norm_topk_prob": ("norm_topk_prob", _REQUIRED),
}
_FIELDS: dict[str, Mapping[str, tuple[str, Any]]] = {
    "gpt2": _GPT2_FIELDS,
    "llama": _LLAMA_FIELDS,
    "qwen2": _QWEN2_FIELDS,
    "qwen3": _QWEN2_FIELDS | {"head_dim": ("head_dim", 128)},
    "qwen3_moe": _QWEN2_FIELDS | _MOE_FIELDS,
    FAST_TYPE: _QWEN2_FIELDS | _FAST_FIELDS,
    ORIGINAL_TYPE: {
        name: (name, getattr(ArgonneConfig(), name))
        for name in ("vocab_size", "block_size", "n_layer", "n_head", "n_embd", "dropout")
    },
}
_ROPE_SCALINGS: dict[str, Any] = {"llama3": RopeScaling, "yarn": Yarn}  # by `rope_type`
_ROPE_NAMES = {"original_context": "original_max_position_embeddings"}  # their other fields have transformers' names
_GELUS = dict.fromkeys(("gelu", "gelu_python"), "exact") | dict.fromkeys(
    ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"), "tanh"
)
_OWN_FIELDS = {"classic": ("zero_init", "qkv_bias", "rope_theta"), "modern": ("zero_init", "dropout", "gelu")}
_OWN_FIELDS["fast"] = _OWN_FIELDS["modern"]

# Fields that we implement at one value only, which is transformers' default.
_FIXED = {
    "add_cross_attention": False,
    "attention_bias": False,
    "decoder_sparse_step": 1,
    "hidden_act": "silu",
    "is_causal": True,
    "is_encoder_decoder": False,
    "mlp_bias": False,
    "mlp_only_layers": [],
    "partial_rotary_factor": 1,
    "pruned_heads": {},
    "rope_interleaved": False,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "use_mrope": False,
    "use_sliding_window": False,
}
# Fields that don't change what the model computes: bookkeeping, other tasks' heads, defaults for sampling.
_HARMLESS = re.compile(
    r"""_.* | .*_version | .*_token_id | (torch_)?dtype | architectures | model_type | use_cache | initializer_range
    | summary_.* | output_.* | return_dict.* | id2label | label2id | problem_type | finetuning_task | is_decoder
    | task_specific_params | tokenizer_class | transformers\.js_config | is_llama_config | unsloth_.* | n_ctx
    | n_special | predict_special_tokens | pretraining_tp | reorder_and_upcast_attn | gradient_checkpointing
    | torchscript | use_bfloat16 | tf_legacy_loss | tie_encoder_decoder | chunk_size_feed_forward | use_flash_attn
    | (min|max)_(length|new_tokens) | max_sequence_length | do_sample | temperature | top_[kp] | typical_p | .*_penalty
    | num_beam.* | early_stopping | num_return_sequences | .*no_repeat_ngram_size | remove_invalid_values | min_p
    | bad_words_ids | .*suppress_tokens | prefix | (attn|cache)_implementation | name_or_path | num_labels""",
    re.VERBOSE,
)


def hf_family(config: ArgonneConfig) -> str:
    """The `model_type` of the Hugging Face equivalent. Raises a UserError if there is none."""
    if config.classic:
        return "gpt2"
    if config.arch == "fast":
        return FAST_TYPE
    if config.qk_norm and config.qkv_bias:
        raise UserError(
            "no stock Hugging Face model has both qk_norm and qkv_bias, so this one can't be exported. "
            "Turn one of them off."
        )
    if config.n_experts and not config.qk_norm:
        raise UserError("a model with experts exports as Qwen3-MoE, which has QK-norm. Turn qk_norm on.")
    if config.window and not (config.qk_norm or config.qkv_bias):
        raise UserError("a model with a window exports as Qwen3, which has QK-norm. Turn qk_norm on.")
    if config.n_experts and config.full_attention_every:
        raise UserError("Qwen3-MoE has a window in every layer or in none. Drop full_attention_every.")
    if config.n_experts:
        return "qwen3_moe"
    if config.qk_norm or config.qkv_bias:
        return "qwen3" if config.qk_norm else "qwen2"
    if config.n_embd % config.n_head:
        raise UserError(
            f"Hugging Face's Llama needs n_head ({config.n_head}) to divide n_embd ({config.n_embd}), "
            "so this model can't be exported. Change one of them, or turn qk_norm on."
        )
    return "llama"


def split_name(name: str) -> tuple[str | None, str, str]:
    """Split `blocks.3.mlp.up.bias` into ("3", "mlp.up", ".bias"), or `head.norm` into (None, "head.norm", "")."""
    match = re.fullmatch(r"(?:blocks\.(\d+)\.)?(\w+\.(?:experts\.)?\w+)(.*)", name)
    if not match:
        raise KeyError(name)
    return match[1], match[2], match[3]


def hf_name(config: ArgonneConfig, name: str) -> str:
    """Hugging Face's name for one of our parameters or modules. In GPT-2, query, key and value share a name."""
    layer, module, rest = split_name(name)
    gpt2, llama = MODULES[module]
    theirs, blocks = (gpt2, "transformer.h") if config.classic else (llama, "model.layers")
    if theirs is None:
        raise KeyError(name)
    return f"{theirs}{rest}" if layer is None else f"{blocks}.{layer}.{theirs}{rest}"


def expert_names(config: ArgonneConfig, theirs: str) -> list[str]:
    """Expand the * in a Hugging Face name into a name for each expert. Empty if `theirs` has no *."""
    return [theirs.replace("*", str(expert)) for expert in range(config.n_experts) if "*" in theirs]


def hf_groups(config: ArgonneConfig) -> dict[str, list[str]]:
    """For each Hugging Face tensor, the parameters of ours that it concatenates: GPT-2's c_attn is q, k and v."""
    groups: dict[str, list[str]] = {}
    for name in config.parameter_shapes():
        groups.setdefault(hf_name(config, name), []).append(name)
    return groups


def is_transposed(config: ArgonneConfig, name: str) -> bool:
    """Whether Hugging Face stores this parameter as [in, out], as GPT-2's Conv1D layers do."""
    return config.classic and name.startswith("blocks.") and name.endswith(".weight") and ".norm." not in name


def to_hf_config(config: ArgonneConfig) -> dict[str, Any]:
    family = hf_family(config)
    values: dict[str, Any] = {"architectures": [CLASSES[family]], "model_type": family}
    values |= {theirs: getattr(config, ours) for ours, (theirs, _) in _FIELDS[family].items()}
    own = {"argonne": {"format": FORMAT} | {name: getattr(config, name) for name in _OWN_FIELDS[config.arch]}}
    if config.classic:
        activation = "gelu" if config.gelu == "exact" else "gelu_new"
        dropouts = {"embd_pdrop": config.dropout, "attn_pdrop": config.dropout}
        return values | {"activation_function": activation} | dropouts | own
    if config.window:
        values |= {"use_sliding_window": True, "sliding_window": config.window}
        values |= {} if family == "qwen3_moe" else {"max_window_layers": 0, "layer_types": _layer_types(config)}
    if family == FAST_TYPE:
        module = MODELING_FILE.removesuffix(".py")
        classes = {"AutoConfig": "ArgonneFastConfig", "AutoModelForCausalLM": CLASSES[family]}
        values |= _fast_design(config) | {"auto_map": {auto: f"{module}.{name}" for auto, name in classes.items()}}
    rope: dict[str, Any] = {"rope_type": "default"}
    scaling = None
    if config.rope_scaling:
        kind = next(kind for kind, cls in _ROPE_SCALINGS.items() if isinstance(config.rope_scaling, cls))
        fields = {_ROPE_NAMES.get(name, name): value for name, value in vars(config.rope_scaling).items()}
        rope = scaling = {"rope_type": kind} | fields
    # transformers 4 reads `rope_theta` and `rope_scaling`, and transformers 5 `rope_parameters`.
    theta = {"rope_theta": float(config.rope_theta)}
    return values | {"hidden_act": "silu", **theta, "rope_scaling": scaling, "rope_parameters": rope | theta} | own


def _fast_design(config: ArgonneConfig) -> dict[str, Any]:
    """What the modelling file reads from config.json, and our own code has built in."""
    return {"table_layers": sorted(config.table_layers), "value_scale": VALUE_SCALE}


def _layer_types(config: ArgonneConfig) -> list[str]:
    return ["sliding_attention" if config.window_of(layer) else "full_attention" for layer in range(config.n_layer)]


def from_hf_config(values: Mapping[str, Any], where: str) -> ArgonneConfig:
    """Read a config.json. A field that Argonne doesn't implement raises a UserError that starts with `where`."""
    try:
        return _read(dict(values))
    except UserError as error:
        raise UserError(f"{where}: {error}") from error


def _read(left: dict[str, Any]) -> ArgonneConfig:
    """Each reader pops the fields that it understands from `left`. What remains must be harmless."""
    family = left.get("model_type")
    if not isinstance(family, str) or family not in _FIELDS:
        raise UserError(f"model_type is {family!r}, but Argonne loads only: {', '.join(_FIELDS)}.")
    if family == "qwen3_moe":
        left |= {"num_experts": left.pop("num_local_experts")} if "num_local_experts" in left else {}  # transformers 5
        for name in ("intermediate_size", "router_aux_loss_coef"):  # for dense layers, and for its own training
            left.pop(name, None)
    ours = {}
    for name, (theirs, default) in _FIELDS[family].items():
        if (value := left.pop(theirs, default)) is _REQUIRED:
            raise UserError(f"{theirs} is missing.")
        if value is not None or default is not None:
            ours[name] = value
    if family == "gpt2":
        ours |= _read_gpt2(left, ours["dropout"])
    elif family == ORIGINAL_TYPE:
        for name in ("auto_map", "tie_word_embeddings"):  # we run our own code, and the script never tied
            left.pop(name, None)
    else:
        ours |= _read_llama(left, family, ours)
    ours |= _read_own(left.pop("argonne", {"format": FORMAT}), ours.get("arch", "classic"))
    design = {}
    if family == FAST_TYPE:
        left.pop("auto_map", None)  # we run our own code
        design = {name: left.pop(name, None) for name in ("table_layers", "value_scale")}
    changed = {name: value for name, value in left.items() if value not in (None, _FIXED.get(name))}
    _refuse({name: value for name, value in changed.items() if not _HARMLESS.fullmatch(name)})
    config = records.from_dict(ArgonneConfig, ours)
    _refuse({name: value for name, value in design.items() if value != _fast_design(config)[name]})
    _check_numbers(config)
    if isinstance(yarn := config.rope_scaling, Yarn) and config.block_size == yarn.original_context:
        # Qwen's instructions add YaRN to config.json, and leave max_position_embeddings as it was.
        return dataclasses.replace(config, block_size=round(max(1, yarn.factor) * config.block_size))
    return config


def _check_numbers(config: ArgonneConfig) -> None:
    """Refuse the values that would give NaN logits instead of an error."""
    numbers = {_FIELDS["gpt2" if config.classic else "llama"]["norm_eps"][0]: config.norm_eps}
    numbers["rope_theta"] = config.rope_theta
    if scaling := config.rope_scaling:
        numbers["the rotary scaling's factor"] = scaling.factor
    if isinstance(scaling, Yarn):
        numbers |= {_ROPE_NAMES.get(name, name): value for name, value in vars(scaling).items() if name != "truncate"}
        numbers["rope_theta - 1"] = config.rope_theta - 1
    elif scaling:
        numbers["high_freq_factor - low_freq_factor"] = scaling.high_freq_factor - scaling.low_freq_factor
    for name, number in numbers.items():
        if not 0 < number < math.inf:
            raise UserError(f"{name} is {number}, but must be a finite number above 0.")


def _read_gpt2(left: dict[str, Any], dropout: float) -> dict[str, Any]:
    activation = left.pop("activation_function", "gelu_new")
    if str(activation) not in _GELUS:
        _refuse({"activation_function": activation})
    for name in ("embd_pdrop", "attn_pdrop"):
        if (rate := left.pop(name, 0.1)) != dropout:
            warn(f"the model's {name} is {rate}, but Argonne has one dropout rate: its resid_pdrop, {dropout}.")
    return {"gelu": _GELUS[activation]}


def _read_llama(left: dict[str, Any], family: str, ours: dict[str, Any]) -> dict[str, Any]:
    if rate := left.pop("attention_dropout", 0):
        warn(f"the model's attention_dropout is {rate}, but Argonne trains and exports it with none.")
    if left.get("hidden_act") == "swish":  # another name for SiLU
        del left["hidden_act"]
    if family == "qwen2":  # which has its biases whatever this says
        left.pop("attention_bias", None)
    window = _read_window(left, family, ours)
    if window is not None:
        for name in ("use_sliding_window", "sliding_window", "max_window_layers", "layer_types"):
            left.pop(name, None)
    rope = _read_rope(left, ours["block_size"])
    modern = {"arch": "modern", "qkv_bias": family == "qwen2", "qk_norm": "qwen3" in family}
    return ({"arch": "fast"} if family == FAST_TYPE else modern) | rope | (window or {})


def _read_window(values: Mapping[str, Any], family: str, ours: dict[str, Any]) -> dict[str, int] | None:
    """Our fields for the window, or None if its layers follow no pattern of ours. The defaults are transformers'."""
    window: Any = values.get("sliding_window")
    first, kinds = 0, values.get("layer_types")
    if family != "llama":
        window = values.get("sliding_window", 4096) if values.get("use_sliding_window") else None
        first = 0 if family.endswith("moe") else values.get("max_window_layers", 28)
    try:
        layers = range(ours["n_layer"])
        if kinds is None:
            kinds = ["sliding_attention" if window and layer >= first else "full_attention" for layer in layers]
        if all(kind == "full_attention" for kind in kinds) or window >= ours["block_size"]:
            return {}
        every = kinds.index("full_attention") + 1 if "full_attention" in kinds else 0
        pattern = ["full_attention" if every and (layer + 1) % every == 0 else "sliding_attention" for layer in layers]
        is_implemented = family != "llama" and not (every and family.endswith("moe"))
        fits = is_implemented and kinds == pattern and window > 0
        return {"window": window, "full_attention_every": every} if fits else None
    except (TypeError, AttributeError):  # not a number or not a list, which the refusal then shows
        return None


def _read_rope(left: dict[str, Any], context: Any) -> dict[str, Any]:
    field = "rope_scaling" if left.get("rope_scaling") else "rope_parameters"  # the older name wins in transformers too
    given = left.get(field) or {}
    for name in ("rope_scaling", "rope_parameters"):
        left.pop(name, None)
    if not isinstance(given, dict):
        raise UserError(f"{field} is {given!r}, but must be a mapping.")
    rope = dict(given)
    ours = {"rope_theta": rope.pop("rope_theta", left.pop("rope_theta", 10000.0))}
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    if kind == "yarn":  # where transformers has a default for a missing or null field
        rope = {name: value for name, value in rope.items() if value is not None or name == "truncate"}
        rope.setdefault("original_max_position_embeddings", context)
    if cls := _ROPE_SCALINGS.get(str(kind)):
        names = {name: _ROPE_NAMES.get(name, name) for name in cls.__dataclass_fields__}
        try:
            ours["rope_scaling"] = records.from_dict(
                cls, {name: rope.pop(it) for name, it in names.items() if it in rope}
            )
        except UserError as error:
            raise UserError(f"{field} = {json.dumps(given, default=str)[:200]}: {error}.") from error
    elif kind != "default":
        _refuse({field: given})
    _refuse({f"{field}.{name}": value for name, value in rope.items() if value != _FIXED.get(name)})
    return ours


def _read_own(own: Any, arch: str) -> dict[str, Any]:
    """Read the "argonne" entry that our own exports add to config.json."""
    if not isinstance(own, dict) or not isinstance(own.get("format"), int):
        raise UserError('its "argonne" entry needs a whole number as its format. Correct it, or remove the entry.')
    if own["format"] > FORMAT:
        raise UserError(f"a newer Argonne wrote it (format {own['format']}; this one reads {FORMAT}). Upgrade Argonne.")
    records.reject_unknown(own, ["format", *_OWN_FIELDS[arch]])
    return {name: value for name, value in own.items() if name != "format"}


def _refuse(fields: Mapping[str, Any]) -> None:
    if fields:
        listed = ", ".join(f"{name} = {json.dumps(value, default=str)[:120]}" for name, value in fields.items())
        raise UserError(
            f"Argonne doesn't implement {listed}. Use another model, or, if you know that it makes no difference "
            "to this one, remove it from config.json in a local copy."
        )
