"""Writing a model as one GGUF file, which llama.cpp and Ollama run."""

import math
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import LlamaFileType
from torch import Tensor

from argonne import files
from argonne.console import log
from argonne.errors import UserError
from argonne.interop.exportable import (
    begin_writing,
    cast,
    check_exportable,
    check_writable,
    failures_reported,
    widest_dtype,
)
from argonne.interop.families import GEMMA3, MISTRAL, OLMO3, hf_family, hf_groups
from argonne.interop.gguf_tokenizer import add_tokenizer
from argonne.interop.saved_model import SavedModel, fold_embedding_norm
from argonne.model.config import ArgonneConfig, LinearScaling, RopeScaling, Yarn, all_but_every
from argonne.model.gpt import rope_frequencies
from argonne.ownership import GGUF_MARK, is_gguf_export

_ALWAYS_FP32 = ("position_embd.weight", "ffn_gate_inp.weight")  # as are all 1-D tensors
_TYPES = {
    "fp32": (Type.F32, LlamaFileType.ALL_F32),
    "bf16": (Type.BF16, LlamaFileType.MOSTLY_BF16),
    "fp16": (Type.F16, LlamaFileType.MOSTLY_F16),
    "q8_0": (Type.Q8_0, LlamaFileType.MOSTLY_Q8_0),
}
_HALVES = {torch.bfloat16: "bf16", torch.float16: "fp16"}


def write_gguf(model: SavedModel, path: Path, dtype: str | None = None) -> None:
    """Write `path`, one tensor at a time. `dtype` is fp32, bf16, fp16 or q8_0, and by default the weights' own."""
    model = fold_embedding_norm(model)
    config = model.config
    writer = gguf.GGUFWriter(None, _architecture(config))
    _check_destination(path)
    if model.tokenizer is None:
        raise UserError("a GGUF file holds its tokenizer, and this model has none. Put its tokenizer.json beside it.")
    writer.add_bool(GGUF_MARK, True)
    _add_hyperparameters(writer, config)
    add_tokenizer(writer, model.tokenizer, config.vocab_size)

    meta = check_exportable(model)
    wanted, file_type = _TYPES[dtype or _HALVES.get(widest_dtype(meta), "fp32")]
    writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    rope = _add_rope(writer, config)
    types = {}
    size = 0
    for name, tensor in chain(_tensors(config, meta), rope.items()):
        types[name] = kind = _type_of(name, tensor.shape, wanted)
        nbytes = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), nbytes, raw_dtype=kind)
        size += nbytes
    if wanted == Type.Q8_0 and (count := list(types.values()).count(Type.F16)):
        log(f"{count} matrices are written in fp16, since q8_0 needs rows that are a multiple of 32 wide.")
    if config.classic and config.gelu == "exact":
        log("GGUF's GPT-2 has only the tanh approximation of this model's GELU, so its logits will differ a little.")

    with failures_reported(path):
        begin_writing(path, size)
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.atomic(path) as temporary, closing(writer):
            writer.write_header_to_file(temporary)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, tensor in chain(_tensors(config, model.weights), rope.items()):
                writer.write_tensor_data(_encode(name, tensor, types[name]))


def _check_destination(path: Path) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a folder, but a GGUF model is one file. Give a name such as {path / 'model.gguf'}.")
    if path.exists() and not is_gguf_export(path):
        raise UserError(f"{path} is not a GGUF file that Argonne wrote, and it would be lost. Choose another --out.")
    check_writable(path.parent)


def _architecture(config: ArgonneConfig) -> str:
    """llama.cpp's name for the model's design. Raises a UserError for a variant that it doesn't implement."""
    if config.arch == "fast":
        raise UserError("llama.cpp has no design like --arch fast, so GGUF can't hold it. Export a folder instead.")
    family = hf_family(config)
    name = family.gguf
    assert name
    scaling = config.rope_scaling
    faults = {
        "has no sliding window": 0 < config.window < config.block_size and family.full_every is None,
        "needs n_head times head_dim to be n_embd": (
            name in ("qwen2", "olmo2") and config.n_head * config.head_dim != config.n_embd
        ),
        "lacks Llama 3's rotary scaling": name != "llama" and isinstance(scaling, RopeScaling),
        "scales a token's expert weights to a sum of 1, but this model has norm_topk_prob off": (
            config.n_experts and not config.norm_topk_prob
        ),
        "has no rotary positions in every fourth layer, unlike these no_rope_layers": (
            config.rope_layers and config.rope_layers[: config.n_layer] != all_but_every(4, config.n_layer)
        ),
        "has one rope_theta, but this model's sliding layers have another": (
            family is OLMO3 and config.window and config.window_rope_theta != config.rope_theta
        ),
        "needs a layer with full attention among the sliding ones": (
            config.window_rope_theta and all(map(config.window_of, range(config.n_layer)))
        ),
        "would give YaRN's attention_factor to the sliding layers too": (
            family is GEMMA3 and isinstance(scaling, Yarn) and _relative_attention_factor(scaling) != 1
        ),
    }
    for fault, applies in faults.items():
        if applies:
            raise UserError(f"llama.cpp's {name.title()} {fault}. Export a Hugging Face folder.")
    return name


def _add_hyperparameters(writer: gguf.GGUFWriter, config: ArgonneConfig) -> None:
    writer.add_vocab_size(config.vocab_size)
    context = config.block_size
    if hf_family(config) is MISTRAL and 0 < config.window < context:
        context = config.window
        log(f"llama.cpp has no sliding window for Mistral, so the file's context is one window: {context:,} tokens.")
    writer.add_context_length(context)
    if config.window and config.window_rope_theta:
        writer.add_sliding_window(config.window)
        writer.add_sliding_window_pattern(config.full_attention_every)
        writer.add_rope_freq_base_swa(config.window_rope_theta)
    writer.add_block_count(config.n_layer)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_head_count(config.n_head)
    writer.add_head_count_kv(config.n_kv_head)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    add_eps = writer.add_layer_norm_eps if config.classic else writer.add_layer_norm_rms_eps
    add_eps(config.norm_eps)
    if config.n_experts:
        writer.add_expert_count(config.n_experts)
        writer.add_expert_used_count(config.experts_per_token)
        writer.add_expert_feed_forward_length(config.mlp_width)
    # transformers would assume a context of 1,024 for GPT-2 and a head size of 128 for Qwen3. It reads these from
    # Llama's keys only, but does so in any file, and llama.cpp ignores another architecture's keys.
    if config.classic:
        writer.add_uint32("llama.context_length", config.block_size)
    elif config.qk_norm:
        writer.add_uint32("llama.rope.dimension_count", config.head_dim)


def _add_rope(writer: gguf.GGUFWriter, config: ArgonneConfig) -> dict[str, Tensor]:
    """Add the rotary settings. Returns those that the format stores as tensors."""
    if config.classic:
        return {}
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_theta)
    if isinstance(config.rope_scaling, Yarn):
        _add_yarn(writer, config.rope_scaling)
    elif isinstance(config.rope_scaling, LinearScaling):
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope_scaling.factor)
    elif config.rope_scaling:
        cpu = torch.device("cpu")
        plain = rope_frequencies(replace(config, rope_scaling=None), cpu)
        return {"rope_freqs.weight": plain / rope_frequencies(config, cpu)}
    return {}


def _add_yarn(writer: gguf.GGUFWriter, yarn: Yarn) -> None:
    usual = Yarn(yarn.factor, yarn.original_context)
    for name in ("beta_fast", "beta_slow", "truncate"):
        value = getattr(yarn, name)
        fixed = getattr(usual, name)
        if value != fixed:
            raise UserError(
                f"this model's YaRN has {name} {value}, but llama.cpp would use {fixed}. Export a Hugging Face folder."
            )
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(yarn.factor)
    writer.add_rope_scaling_orig_ctx_len(yarn.original_context)
    writer.add_rope_scaling_attn_factors(_relative_attention_factor(yarn))


def _relative_attention_factor(yarn: Yarn) -> float:
    """llama.cpp multiplies the usual factor by this."""
    return yarn.attention_factor / Yarn(yarn.factor, yarn.original_context).attention_factor


def _tensors(config: ArgonneConfig, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Our weights, named and joined as llama.cpp has them."""
    family = hf_family(config)
    architectures = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
    gguf_names = gguf.get_tensor_name_map(architectures[str(family.gguf)], config.n_layer)
    for theirs, names in hf_groups(config).items():
        module, _, kind = theirs.replace("*.", "").rpartition(".")  # its experts are stacked, as ours are
        tensor = torch.cat([weights[name] for name in names])
        if family is GEMMA3 and module.endswith("norm"):  # llama.cpp stores the gain
            tensor = tensor.float() + 1
            if module.endswith("q_norm"):
                tensor *= _query_gain(config)
        if family.gguf in ("llama", "smollm3") and module.endswith(("q_proj", "k_proj")):
            # llama.cpp's Llama rotates neighbouring channels together, where we pair a head's two halves.
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        yield f"{gguf_names[module]}.{kind}", tensor


def _query_gain(config: ArgonneConfig) -> float:
    """The file can't hold Gemma's `query_scalar`. llama.cpp assumes one, by whether the model has the 27B's layers."""
    assert config.query_scalar
    assumed = config.n_embd // config.n_head if config.n_layer == 62 else config.head_dim
    return (assumed / config.query_scalar) ** 0.5


def _type_of(name: str, shape: torch.Size, wanted: Type) -> Type:
    if len(shape) == 1 or name.endswith(_ALWAYS_FP32):
        return Type.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[wanted]
    return Type.F16 if shape[-1] % block_size else wanted


def _encode(name: str, tensor: Tensor, kind: Type) -> np.ndarray:
    if kind == Type.Q8_0:
        return gguf.quantize(tensor.float().numpy(), kind)
    dtype = {Type.F32: torch.float32, Type.BF16: torch.bfloat16, Type.F16: torch.float16}[kind]
    return cast(name, tensor, dtype).contiguous().view(torch.uint8).numpy()
