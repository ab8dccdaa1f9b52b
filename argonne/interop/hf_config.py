"""An `ArgonneConfig` as Hugging Face's config.json, both ways. Imports no torch."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from argonne.console import warn
from argonne.errors import UserError
from argonne.interop.families import (
    FAMILIES,
    GEMMA3,
    GPT2,
    MULTIMODAL,
    OLMO3,
    ORIGINAL,
    REQUIRED,
    SMOLLM3,
    Family,
    hf_family,
)
from argonne.model.config import ArgonneConfig, LinearScaling, RopeScaling, Yarn, all_but_every
from argonne.records import from_dict, reject_unknown

FORMAT = 1  # of the "argonne" entry, which holds the settings that Hugging Face's config has no field for

_ROPE_SCALINGS: dict[str, Any] = {"llama3": RopeScaling, "yarn": Yarn, "linear": LinearScaling}  # by `rope_type`
_ORIGINAL_CONTEXT = "original_max_position_embeddings"  # a scaling's other fields have transformers' names
_WINDOW_FIELDS = ("use_sliding_window", "sliding_window", "max_window_layers", "layer_types")
_FULL, _SLIDING = "full_attention", "sliding_attention"
_EXACT_GELUS = ("gelu", "gelu_python")
_TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh")

# Fields that we implement at one value only, which is transformers' default.
_FIXED = {
    "add_cross_attention": False,
    "attention_bias": False,
    "decoder_sparse_step": 1,
    "is_causal": True,
    "is_encoder_decoder": False,
    "mlp_bias": False,
    "mlp_only_layers": [],
    "partial_rotary_factor": 1,
    "pruned_heads": {},
    "rope_interleaved": False,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "use_bidirectional_attention": False,
    "use_mrope": False,
}
# Fields that don't change what the model computes: bookkeeping, other tasks' heads, sampling, dropout.
_HARMLESS = re.compile(
    r"""_.* | .*_version | .*_token_id | (torch_)?dtype | architectures | model_type | use_cache | initializer_range
    | summary_.* | output_.* | return_dict.* | id2label | label2id | problem_type | finetuning_task | is_decoder
    | task_specific_params | tokenizer_class | transformers\.js_config | is_llama_config | unsloth_.* | n_ctx
    | n_special | predict_special_tokens | pretraining_tp | reorder_and_upcast_attn | gradient_checkpointing
    | torchscript | use_bfloat16 | tf_legacy_loss | tie_encoder_decoder | chunk_size_feed_forward | use_flash_attn
    | (min|max)_(length|new_tokens) | max_sequence_length | do_sample | temperature | top_[kp] | typical_p | .*_penalty
    | num_beam.* | early_stopping | num_return_sequences | .*no_repeat_ngram_size | remove_invalid_values | min_p
    | bad_words_ids | .*suppress_tokens | prefix | (attn|cache)_implementation | name_or_path | num_labels
    | vision_config | (image|boi|eoi)_token_index | mm_tokens_per_image
    | (embd|attn)_pdrop | attention_dropout""",
    re.VERBOSE,
)


def to_hf_config(config: ArgonneConfig) -> dict[str, Any]:
    family = hf_family(config)
    values: dict[str, Any] = {"architectures": [family.class_name], "model_type": family.model_type}
    values |= {theirs: getattr(config, ours) for ours, (theirs, _) in family.fields.items()}
    values |= _window_fields(config, family)
    if family is GPT2:
        values["activation_function"] = "gelu" if config.gelu == "exact" else "gelu_new"
        values["embd_pdrop"] = values["attn_pdrop"] = config.dropout
    else:
        values |= dict([family.activation]) | _rope_fields(config)
    values["argonne"] = {"format": FORMAT} | {name: getattr(config, name) for name in _own_fields(family)}
    return values


def _own_fields(family: Family) -> tuple[str, ...]:
    if family.design["arch"] == "classic":
        return "zero_init", "qkv_bias", "rope_theta"
    return "zero_init", "dropout", "gelu"


def _window_fields(config: ArgonneConfig, family: Family) -> dict[str, Any]:
    if family.full_every == 0:
        return {"sliding_window": config.window or None}
    if family.full_every:  # transformers wants a window, even if no layer has it
        return {"sliding_window": config.window or config.block_size, "layer_types": _layer_types(config)}
    values: dict[str, Any] = {}
    if config.window:
        values |= {"use_sliding_window": True, "sliding_window": config.window}
        if family.full_layers:
            values |= {"max_window_layers": 0, "layer_types": _layer_types(config)}
    return values


def _layer_types(config: ArgonneConfig) -> list[str]:
    return [_SLIDING if config.window_of(layer) else _FULL for layer in range(config.n_layer)]


def _rope_fields(config: ArgonneConfig) -> dict[str, Any]:
    """transformers 5 reads `rope_parameters`, and transformers 4 the others."""
    scaling = _rope_scaling(config)
    values: dict[str, Any] = {"rope_theta": float(config.rope_theta)}
    parameters = (scaling or {"rope_type": "default"}) | values
    if config.window_rope_theta:
        theta = values["rope_local_base_freq"] = float(config.window_rope_theta)
        parameters = {_FULL: parameters, _SLIDING: {"rope_type": "default", "rope_theta": theta}}
    return values | {"rope_scaling": scaling, "rope_parameters": parameters}


def _rope_scaling(config: ArgonneConfig) -> dict[str, Any] | None:
    for kind, cls in _ROPE_SCALINGS.items():
        if isinstance(config.rope_scaling, cls):
            scaling = {"rope_type": kind} | vars(config.rope_scaling)
            if cls is not LinearScaling:
                scaling[_ORIGINAL_CONTEXT] = scaling.pop("original_context")
            return scaling
    return None


def from_hf_config(values: Mapping[str, Any], where: str) -> ArgonneConfig:
    """Read a config.json. A field that Argonne doesn't implement raises a UserError that starts with `where`."""
    try:
        return _read(dict(values))
    except UserError as error:
        raise UserError(f"{where}: {error}") from error


def _read(left: dict[str, Any]) -> ArgonneConfig:
    """Each reader pops the fields that it understands from `left`. What remains must be harmless."""
    if left.get("model_type") == MULTIMODAL and isinstance(left.get("text_config"), dict):
        # The outer config says whether the head is tied.
        left = left.pop("text_config") | {"tie_word_embeddings": True} | left | {"model_type": GEMMA3.model_type}
    model_type = left.get("model_type")
    family = FAMILIES.get(str(model_type))
    if family is None:
        raise UserError(f"model_type is {model_type!r}, but Argonne loads only: {', '.join(FAMILIES)}.")
    ours = _read_fields(left, family)
    if family is GPT2:
        ours |= _read_gpt2(left)
    elif family is not ORIGINAL:
        ours |= _read_llama(left, family, ours["block_size"])
    ours |= _read_own(left.pop("argonne", {"format": FORMAT}), family)
    config = _with_window(from_dict(ArgonneConfig, ours), left, family)
    if family is SMOLLM3:
        interval = left.pop("no_rope_layer_interval", 4)
        if "rope_layers" not in ours:
            if not isinstance(interval, int) or interval < 1:
                _refuse({"no_rope_layer_interval": interval})
            config = replace(config, rope_layers=all_but_every(interval, config.n_layer))

    unread = [name for name in left if name not in family.ignored and not _HARMLESS.fullmatch(name)]
    _refuse({name: left[name] for name in unread if left[name] not in (None, _FIXED.get(name))})
    _check_numbers(config)
    yarn = config.rope_scaling
    if isinstance(yarn, Yarn) and config.block_size == yarn.original_context:
        # Qwen's instructions add YaRN to config.json, and leave max_position_embeddings as it was.
        return replace(config, block_size=round(max(1, yarn.factor) * config.block_size))
    return config


def _read_fields(left: dict[str, Any], family: Family) -> dict[str, Any]:
    if "n_experts" in family.fields and "num_local_experts" in left:  # as transformers 5 saves it
        left["num_experts"] = left.pop("num_local_experts")
    ours = dict(family.design)
    for name, (theirs, default) in family.fields.items():
        value = left.pop(theirs, default)
        if value is REQUIRED:
            raise UserError(f"{theirs} is missing.")
        if value is not None:
            ours[name] = value
        elif default is not None and name != "n_kv_head":  # for which null means one for each head
            raise UserError(f"{theirs} is null, but needs a value.")
    return ours


def _read_gpt2(left: dict[str, Any]) -> dict[str, Any]:
    activation = left.pop("activation_function", "gelu_new")
    if activation not in _EXACT_GELUS + _TANH_GELUS:
        _refuse({"activation_function": activation})
    return {"gelu": "exact" if activation in _EXACT_GELUS else "tanh"}


def _read_llama(left: dict[str, Any], family: Family, context: Any) -> dict[str, Any]:
    """The fields that all the families with rotary positions share."""
    name, activation = family.activation
    if str(left.get(name)).replace("swish", "silu") == activation:  # another name for it
        del left[name]
    ours = _read_window_rope(left, family) if family.window_rope_theta else {}
    field = "rope_scaling" if left.get("rope_scaling") else "rope_parameters"  # the older name wins in transformers too
    given = left.pop(field, None) or {}
    left.pop("rope_scaling", None)
    left.pop("rope_parameters", None)
    try:
        return ours | _read_rope(given, left.pop("rope_theta", family.rope_theta), context)
    except UserError as error:
        raise UserError(f"Argonne doesn't implement {field} = {json.dumps(given)[:200]}: {error}.") from error


def _read_window_rope(left: dict[str, Any], family: Family) -> dict[str, Any]:
    """Read the rotary base of the layers with a window. The other layers' settings stay, as Llama would have them."""
    plain = {"rope_type": "default", "rope_theta": left.pop("rope_local_base_freq", family.window_rope_theta)}
    given = left.get("rope_parameters")
    if isinstance(given, dict) and given.keys() <= {_FULL, _SLIDING}:
        full = given.get(_FULL) or {}
        sliding = given.get(_SLIDING) or {}
        if not isinstance(full, dict) or not isinstance(sliding, dict):
            _refuse({"rope_parameters": given})
        plain["rope_theta"] = sliding.get("rope_theta", plain["rope_theta"])
        if plain | sliding != plain:
            _refuse({"rope_parameters": {_SLIDING: sliding}})
        left["rope_parameters"] = full
        if isinstance(left.get("rope_scaling"), dict):
            left["rope_scaling"] = full | left["rope_scaling"]
    elif isinstance(given, dict) and given.get("rope_theta") != plain["rope_theta"]:  # it names no kind of layer
        _refuse({"rope_parameters": given})
    elif family is OLMO3 and left.get("rope_theta") not in (None, plain["rope_theta"]):
        warn(f"as in transformers 5, but not 4, the sliding layers keep a rope_theta of {plain['rope_theta']:g}.")
    return {"window_rope_theta": plain["rope_theta"]}


def _read_rope(given: Any, theta: float, context: Any) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise UserError("it must be a mapping")
    # transformers has a default for a field that is missing or null, but for `truncate`.
    rope = {name: value for name, value in given.items() if value not in (None, _FIXED.get(name)) or name == "truncate"}
    ours = {"rope_theta": rope.pop("rope_theta", theta)}
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    if cls := _ROPE_SCALINGS.get(str(kind)):
        if cls is not LinearScaling:
            rope["original_context"] = rope.pop(_ORIGINAL_CONTEXT, context)
        ours["rope_scaling"] = from_dict(cls, rope)
    elif kind != "default" or rope:
        raise UserError("it has only plain rotary positions, linear scaling, Llama 3's and YaRN")
    return ours


def _read_own(own: Any, family: Family) -> dict[str, Any]:
    """Read the "argonne" entry that our own exports add to config.json."""
    if not isinstance(own, dict) or not isinstance(own.get("format"), int):
        raise UserError('its "argonne" entry needs a whole number as its format. Correct it, or remove the entry.')
    ours = dict(own)
    if (version := ours.pop("format")) > FORMAT:
        raise UserError(f"a newer Argonne wrote it (format {version}; this one reads {FORMAT}). Upgrade Argonne.")
    reject_unknown(ours, _own_fields(family))
    return ours


def _with_window(config: ArgonneConfig, left: dict[str, Any], family: Family) -> ArgonneConfig:
    """Read the sliding window, whose layers must follow a pattern of ours. The defaults are transformers'."""
    given = {name: left.pop(name) for name in _WINDOW_FIELDS if name in left}
    always = family.full_every is not None
    window: Any = None
    if always or (family.full_layers is not None and given.get("use_sliding_window")):
        window = given.get("sliding_window", 4096)
    elif family.full_layers is None:
        window = given.get("sliding_window")
    first = given.get("max_window_layers", family.full_layers) if family.full_layers else 0
    if family is GEMMA3:
        given["sliding_window_pattern"] = left.pop("sliding_window_pattern", family.full_every)
    with suppress(TypeError, AttributeError, UserError):  # the refusal shows the value
        pattern = all_but_every(given.get("sliding_window_pattern", family.full_every), config.n_layer)
        slides = (window and layer >= first and pattern[layer] for layer in range(config.n_layer))
        kinds = given.get("layer_types") or [_SLIDING if each else _FULL for each in slides]
        if set(kinds) == {_FULL} or (window >= config.block_size and not always):
            return config
        every = kinds.index(_FULL) + 1 if _FULL in kinds else 0
        windowed = replace(config, window=window, full_attention_every=every)
        if hf_family(windowed) is family and _layer_types(windowed) == kinds:
            return windowed
    _refuse(given)
    return config


def _check_numbers(config: ArgonneConfig) -> None:
    """Refuse the values that would give NaN logits instead of an error."""
    eps_name = "layer_norm_epsilon" if config.classic else "rms_norm_eps"
    numbers: dict[str, Any] = {eps_name: config.norm_eps, "rope_theta": config.rope_theta}
    numbers |= {
        "the sliding layers' rope_theta": config.window_rope_theta,
        "query_pre_attn_scalar": config.query_scalar,
    }
    scaling = config.rope_scaling
    if isinstance(scaling, Yarn):
        numbers |= vars(scaling) | {"rope_theta - 1": config.rope_theta - 1}
        del numbers["truncate"]
    elif scaling:
        numbers["factor"] = scaling.factor
    if isinstance(scaling, RopeScaling):
        numbers["high_freq_factor - low_freq_factor"] = scaling.high_freq_factor - scaling.low_freq_factor
    for name, number in numbers.items():
        if number is not None and not 0 < number < math.inf:
            raise UserError(f"{name} is {number}, but must be a finite number above 0.")


def _refuse(fields: Mapping[str, Any]) -> None:
    if fields:
        listed = ", ".join(f"{name} = {json.dumps(value, default=str)[:120]}" for name, value in fields.items())
        raise UserError(
            f"Argonne doesn't implement {listed}. Use another model, or, if you know that it makes no difference "
            "to this one, remove it from config.json in a local copy."
        )
