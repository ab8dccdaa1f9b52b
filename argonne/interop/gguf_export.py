"""Writing a model as one GGUF file, which llama.cpp and Ollama run."""

import math
from contextlib import closing
from dataclasses import replace
from functools import reduce
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from argonne import files
from argonne.console import log, log_if_large
from argonne.errors import ArgonneError, UserError
from argonne.interop.gguf_tokenizer import add_tokenizer
from argonne.interop.hf_config import hf_family, split_name
from argonne.interop.hf_export import cast, check_exportable, check_writable
from argonne.interop.saved_model import SavedModel, fold_embedding_norm
from argonne.model.config import ArgonneConfig, RopeScaling, Yarn
from argonne.model.gpt import rope_frequencies
from argonne.ownership import GGUF_MARK, is_gguf_export

# Our module: llama.cpp's. Those inside a block are relative to it.
_MODULES = {
    "embedding.tokens": "token_embd",
    "embedding.positions": "position_embd",
    "attention.norm": "attn_norm",
    "attention.query": "attn_q",
    "attention.key": "attn_k",
    "attention.value": "attn_v",
    "attention.query_norm": "attn_q_norm",
    "attention.key_norm": "attn_k_norm",
    "attention.output": "attn_output",
    "mlp.norm": "ffn_norm",
    "mlp.gate": "ffn_gate",
    "mlp.up": "ffn_up",
    "mlp.down": "ffn_down",
    "mlp.router": "ffn_gate_inp",
    "mlp.experts.gate": "ffn_gate_exps",
    "mlp.experts.up": "ffn_up_exps",
    "mlp.experts.down": "ffn_down_exps",
    "head.norm": "output_norm",
    "head.output": "output",
}
_GPT2_MODULES = _MODULES | dict.fromkeys(("attention.query", "attention.key", "attention.value"), "attn_qkv")
_ALWAYS_FP32 = ("position_embd", "ffn_gate_inp")  # as are all 1-D tensors

_TYPES = {"fp32": Type.F32, "bf16": Type.BF16, "fp16": Type.F16, "q8_0": Type.Q8_0}
_STORED_TYPES = {torch.bfloat16: Type.BF16, torch.float16: Type.F16}
_FILE_TYPES = {
    Type.F32: gguf.LlamaFileType.ALL_F32,
    Type.BF16: gguf.LlamaFileType.MOSTLY_BF16,
    Type.F16: gguf.LlamaFileType.MOSTLY_F16,
    Type.Q8_0: gguf.LlamaFileType.MOSTLY_Q8_0,
}


def write_gguf(model: SavedModel, path: Path, dtype: str | None = None) -> None:
    """Write `path`, one tensor at a time. `dtype` is fp32, bf16, fp16 or q8_0, and by default the weights' own."""
    model = fold_embedding_norm(model)
    config = model.config
    if config.arch == "fast":
        raise UserError("llama.cpp has no design like --arch fast, so GGUF can't hold it. Export a folder instead.")
    _check_destination(path)
    if model.tokenizer is None:
        raise UserError("a GGUF file holds its tokenizer, and this model has none. Put its tokenizer.json beside it.")
    writer = gguf.GGUFWriter(None, _architecture(config))
    writer.add_bool(GGUF_MARK, True)
    _add_hyperparameters(writer, config)
    add_tokenizer(writer, model.tokenizer, config.vocab_size)

    meta = check_exportable(model, None)
    stored = reduce(torch.promote_types, (tensor.dtype for tensor in meta.values()))
    wanted = _TYPES[dtype] if dtype else _STORED_TYPES.get(stored, Type.F32)
    writer.add_file_type(_FILE_TYPES[wanted])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    groups, extras = _groups(config), _add_rope(writer, config)
    shapes = {name: torch.cat([meta[ours] for ours in group]).shape for name, group in groups.items()}
    shapes |= {name: tensor.shape for name, tensor in extras.items()}
    types = {name: _type_of(name, shape, wanted) for name, shape in shapes.items()}
    sizes = {name: math.prod(gguf.quant_shape_to_byte_shape(shapes[name], kind)) for name, kind in types.items()}
    if wanted == Type.Q8_0 and (count := list(types.values()).count(Type.F16)):
        log(f"{count} matrices are written in fp16, since q8_0 needs rows that are a multiple of 32 wide.")
    if config.classic and config.gelu == "exact":
        log("GGUF's GPT-2 has only the tanh approximation of this model's GELU, so its logits will differ a little.")

    try:
        files.require_space(path.parent, sum(sizes.values()), "the model", "Free some space, or use another disk.")
        log_if_large(f"writing {path}", sum(sizes.values()))
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.atomic(path) as temporary, closing(writer):
            for name, kind in types.items():
                writer.add_tensor_info(name, shapes[name], np.dtype(np.float32), sizes[name], raw_dtype=kind)
            writer.write_header_to_file(temporary)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name, kind in types.items():
                tensor = extras[name] if name in extras else _read(model, groups[name], writer.arch)
                writer.write_tensor_data(_encode(name, tensor, kind))
    except OSError as error:
        raise ArgonneError(f"the model can't be written to {path}: {error}") from error


def _check_destination(path: Path) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a folder, but a GGUF model is one file. Give a name such as {path / 'model.gguf'}.")
    if path.exists() and not is_gguf_export(path):
        raise UserError(f"{path} is not a GGUF file that Argonne wrote, and it would be lost. Choose another --out.")
    check_writable(path.parent)


def _architecture(config: ArgonneConfig) -> str:
    """llama.cpp's name for the model's design. Raises a UserError for a variant that it doesn't implement."""
    name = hf_family(config).replace("_", "")
    if config.window and config.window < config.block_size:
        raise UserError(f"llama.cpp's {name} has no sliding window. Export a Hugging Face folder.")
    if name == "qwen2" and config.n_head * config.head_dim != config.n_embd:
        raise UserError("llama.cpp's Qwen2 needs n_head times head_dim to be n_embd. Export a Hugging Face folder.")
    if name != "llama" and isinstance(config.rope_scaling, RopeScaling):
        raise UserError(f"llama.cpp's {name} lacks Llama 3's rotary scaling. Export a Hugging Face folder.")
    if config.n_experts and not config.norm_topk_prob:
        raise UserError(
            "llama.cpp always scales a token's expert weights to a sum of 1, but this model has norm_topk_prob off. "
            "Export a Hugging Face folder."
        )
    return name


def _add_hyperparameters(writer: gguf.GGUFWriter, config: ArgonneConfig) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.block_size)
    writer.add_block_count(config.n_layer)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_head_count(config.n_head)
    writer.add_head_count_kv(config.n_kv_head)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    (writer.add_layer_norm_eps if config.classic else writer.add_layer_norm_rms_eps)(config.norm_eps)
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
    if config.rope_scaling is None:
        return {}
    if isinstance(config.rope_scaling, Yarn):
        _add_yarn(writer, config.rope_scaling)
        return {}
    plain, scaled = (rope_frequencies(c, torch.device("cpu")) for c in (replace(config, rope_scaling=None), config))
    return {"rope_freqs.weight": plain / scaled}


def _add_yarn(writer: gguf.GGUFWriter, yarn: Yarn) -> None:
    usual = Yarn(yarn.factor, yarn.original_context)
    for name in ("beta_fast", "beta_slow", "truncate"):
        if (value := getattr(yarn, name)) != (fixed := getattr(usual, name)):
            raise UserError(
                f"this model's YaRN has {name} {value}, but llama.cpp would use {fixed}. Export a Hugging Face folder."
            )
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(yarn.factor)
    writer.add_rope_scaling_orig_ctx_len(yarn.original_context)
    writer.add_rope_scaling_attn_factors(yarn.attention_factor / usual.attention_factor)  # it multiplies the usual one


def _groups(config: ArgonneConfig) -> dict[str, list[str]]:
    """For each GGUF tensor, the parameters of ours that it concatenates."""
    groups: dict[str, list[str]] = {}
    for name in config.parameter_shapes():
        layer, module, rest = split_name(name)
        theirs = (_GPT2_MODULES if config.classic else _MODULES)[module] + rest
        groups.setdefault(theirs if layer is None else f"blk.{layer}.{theirs}", []).append(name)
    return groups


def _read(model: SavedModel, names: list[str], architecture: str) -> Tensor:
    tensor = torch.cat([model.weights[name].detach().cpu() for name in names])
    if architecture == "llama" and split_name(names[0])[1] in ("attention.query", "attention.key"):
        # llama.cpp's Llama rotates neighbouring channels together, where we pair a head's two halves.
        return tensor.unflatten(0, (-1, 2, model.config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    return tensor


def _type_of(name: str, shape: torch.Size, wanted: Type) -> Type:
    if len(shape) == 1 or name.split(".")[-2] in _ALWAYS_FP32:
        return Type.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[wanted]
    return Type.F16 if shape[-1] % block_size else wanted


def _encode(name: str, tensor: Tensor, kind: Type) -> np.ndarray:
    if kind == Type.Q8_0:
        return gguf.quantize(tensor.float().numpy(), kind)
    dtype = {Type.F32: torch.float32, Type.BF16: torch.bfloat16, Type.F16: torch.float16}[kind]
    return cast(name, tensor, dtype).contiguous().view(torch.uint8).numpy()
