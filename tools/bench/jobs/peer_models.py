"""Argonne's architectures as each peer builds them, from the fields of an `ArgonneConfig`."""

from typing import Any

import torch
from torch import Tensor, nn


def transformers_model(shape: dict[str, Any]) -> Any:
    import transformers

    shared = {
        "vocab_size": shape["vocab_size"],
        "tie_word_embeddings": shape["tie_embeddings"],
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if shape["arch"] == "classic":
        config = transformers.GPT2Config(
            n_positions=shape["block_size"],
            n_layer=shape["n_layer"],
            n_head=shape["n_head"],
            n_embd=shape["n_embd"],
            activation_function="gelu",  # one kernel, where the default is a chain of them
            **dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), 0.0),
            **shared,
        )
    elif shape["arch"] != "modern":
        config = transformers.AutoConfig.for_model(**shape["config.json"] | shared, pad_token_id=None)
    else:
        if shape["n_experts"]:
            shared |= {"num_experts": shape["n_experts"], "num_experts_per_tok": shape["experts_per_token"]}
            shared |= {"moe_intermediate_size": shape["mlp_width"], "norm_topk_prob": shape["norm_topk_prob"]}
            shared |= {"experts_implementation": shape["experts_implementation"]}
        config = (transformers.Qwen3MoeConfig if shape["n_experts"] else transformers.LlamaConfig)(
            max_position_embeddings=shape["block_size"],
            num_hidden_layers=shape["n_layer"],
            num_attention_heads=shape["n_head"],
            num_key_value_heads=shape["n_kv_head"],
            hidden_size=shape["n_embd"],
            intermediate_size=shape["mlp_width"],
            **shared,
        )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa")


class TransformersLoss(nn.Module):
    def __init__(self, shape: dict[str, Any]) -> None:
        super().__init__()
        self.model = transformers_model(shape)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        return self.model(ids, labels=targets, shift_labels=targets, use_cache=False).loss


class _WithPositions(nn.Module):
    """LitGPT has no learned positions. With these, and rotary ones off, its GPT-NeoX is GPT-2."""

    def __init__(self, tokens: nn.Embedding, block_size: int) -> None:
        super().__init__()
        self.tokens = tokens
        self.positions = nn.Parameter(0.02 * torch.randn(block_size, tokens.embedding_dim))

    def forward(self, ids: Tensor) -> Tensor:
        return self.tokens(ids) + self.positions[: ids.shape[1]]


class LitGPTLoss(nn.Module):
    def __init__(self, shape: dict[str, Any], chunked: bool) -> None:
        import litgpt.utils

        super().__init__()
        classic = shape["arch"] == "classic"
        config = litgpt.Config(
            **{name: shape[name] for name in ("block_size", "n_layer", "n_head", "n_embd", "vocab_size")},
            padded_vocab_size=shape["vocab_size"],
            n_query_groups=shape["n_kv_head"],
            intermediate_size=shape["mlp_width"],
            parallel_residual=False,
            bias=classic,
            rotary_percentage=0.0 if classic else 1.0,
            norm_class_name="LayerNorm" if classic else "RMSNorm",
            mlp_class_name="GptNeoxMLP" if classic else "LLaMAMLP",
        )
        self.model = model = litgpt.GPT(config)
        model.apply(model._init_weights)
        if shape["tie_embeddings"]:
            model.lm_head.weight = model.transformer.wte.weight
        if classic:
            model.transformer.wte = _WithPositions(model.transformer.wte, shape["block_size"])
        self.chunk = 128 if chunked else 0  # the size that its own fine-tuning uses
        self.cross_entropy = litgpt.utils.chunked_cross_entropy

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        return self.cross_entropy(self.model(ids, lm_head_chunk_size=self.chunk), targets, chunk_size=self.chunk)


class TorchtitanLoss(nn.Module):
    """Its Qwen3, all in bf16. As in its own trainer, each block is compiled, and so is the loss."""

    def __init__(self, shape: dict[str, Any], fp8: bool, compile: bool) -> None:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
        from torchtitan.components.loss import cross_entropy_loss
        from torchtitan.models.qwen3 import Qwen3Model, Qwen3ModelArgs

        super().__init__()
        arguments = Qwen3ModelArgs(
            **{name: shape[name] for name in ("vocab_size", "head_dim", "qk_norm")},
            dim=shape["n_embd"],
            n_layers=shape["n_layer"],
            n_heads=shape["n_head"],
            n_kv_heads=shape["n_kv_head"],
            hidden_dim=shape["mlp_width"],
            max_seq_len=shape["block_size"],
            enable_weight_tying=shape["tie_embeddings"],
        )
        self.model = model = Qwen3Model(arguments)
        with torch.no_grad():  # as its trainer does, since it writes to the weights in place
            model.init_weights()
        model.bfloat16()
        if fp8:
            convert_to_float8_training(model.layers, config=Float8LinearConfig(emulate=model.rope_cache.is_cpu))
        for block in model.layers.values() if compile else ():
            block.compile(fullgraph=True)
        self.summed_loss = torch.compile(cross_entropy_loss, disable=not compile)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        return self.summed_loss(self.model(ids), targets) / targets.numel()
