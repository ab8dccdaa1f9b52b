"""Argonne's `fast` design for transformers 5: Qwen3, with smeared embeddings and keys, and value embeddings.

An export holds a copy of this file, which needs nothing of Argonne's. Argonne itself never imports it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, PreTrainedModel, Qwen3Config
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.qwen3.modeling_qwen3 import (
    Qwen3Attention,
    Qwen3DecoderLayer,
    Qwen3MLP,
    Qwen3RMSNorm,
    Qwen3RotaryEmbedding,
    rotate_half,
)


class ArgonneFastConfig(Qwen3Config):
    model_type = "argonne_fast"


class Smear(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor, follows: Tensor) -> Tensor:
        """`x` is [..., time, width], and `follows` is false where a document starts."""
        return x + F.pad(x, (0, 0, 1, -1)) * follows[..., None] * self.weight


class Attention(Qwen3Attention):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__(config, layer)
        if not config.qk_norm:
            self.q_norm = self.k_norm = nn.Identity()
        self.k_smear = Smear(config.head_dim)
        self.v_table = None
        if layer in config.table_layers:
            self.v_table = nn.Embedding(config.vocab_size, self.v_proj.out_features)

    def forward(self, h: Tensor, ids: Tensor, follows: Tensor, rope: Any, mask: Tensor, cache: Any) -> Tensor:
        """`follows` and `rope` cover the cached tokens too, whose keys are kept as they were before the smear."""
        values = self.v_proj(h)
        if self.v_table is not None:
            values = values + self.config.value_scale * self.v_table(ids)
        q, k, v = (
            x.unflatten(2, (-1, self.head_dim)).transpose(1, 2) for x in (self.q_proj(h), self.k_proj(h), values)
        )
        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx)
        q = rotate(self.q_norm(q), *rope)
        k = rotate(self.k_norm(self.k_smear(k, follows[:, None])), *rope)
        y = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        return self.o_proj(y.transpose(1, 2).flatten(2))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    last = slice(-x.shape[2], None)
    return x * cos[:, None, last] + rotate_half(x) * sin[:, None, last]


class MoE(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.gate = nn.Linear(config.hidden_size, config.num_experts, bias=False)
        self.experts = nn.ModuleList(Qwen3MLP(config) for _ in range(config.num_experts))

    def forward(self, h: Tensor) -> Tensor:
        shares, choices = self.gate(h).float().softmax(dim=-1).topk(self.config.num_experts_per_tok)
        if self.config.norm_topk_prob:
            shares = shares / shares.sum(dim=-1, keepdim=True)
        y = torch.zeros_like(h)
        for index, expert in enumerate(self.experts):
            chosen = choices == index
            tokens = chosen.any(dim=-1)
            y[tokens] += expert(h[tokens]) * shares[chosen][:, None].to(h.dtype)
        return y


class Layer(Qwen3DecoderLayer):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__(config, layer)
        self.self_attn = Attention(config, layer)
        if config.num_experts:
            self.mlp = MoE(config)

    def forward(self, x: Tensor, *inputs: Any) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), *inputs)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.smear = Smear(config.hidden_size)
        self.rotary_emb = Qwen3RotaryEmbedding(config)
        self.layers = nn.ModuleList(Layer(config, layer) for layer in range(config.num_hidden_layers))
        self.norm = Qwen3RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, ids: Tensor, is_token: Tensor | None, positions: Tensor | None, cache: Any) -> Tensor:
        time, past = ids.shape[1], 0 if cache is None else cache.get_seq_length()
        keys = torch.arange(past + time, device=ids.device)
        is_token = torch.ones_like(keys, dtype=torch.bool)[None] if is_token is None else is_token.bool()
        positions = (is_token.cumsum(dim=1) - 1).clamp(min=0)[:, past:] if positions is None else positions
        all_ids, all_positions = self.remember(ids, positions.expand_as(ids), cache)
        follows = all_positions > 0
        x = self.smear(self.embed_tokens(all_ids[:, -time - 1 :]), follows[:, -time - 1 :])[:, -time:]
        rope = self.rotary_emb(x, all_positions)
        distance = keys[past:, None] - keys
        visible = (distance >= 0) & (distance <= positions[..., None]) & (is_token[:, None] | (distance == 0))
        for layer, kind in zip(self.layers, self.config.layer_types, strict=True):
            mask = visible if kind == "full_attention" else visible & (distance < self.config.sliding_window)
            x = layer(x, ids, follows, rope, mask[:, None], cache)
        return self.norm(x)

    def remember(self, ids: Tensor, positions: Tensor, cache: Any) -> tuple[Tensor, Tensor]:
        """The ids and positions so far. They are one more layer of the cache, so that beam search reorders them."""
        if cache is None:
            return ids, positions
        if not isinstance(cache, DynamicCache):
            raise ValueError("this model generates with a DynamicCache only.")
        if cache.get_seq_length() == 0:  # a sliding layer would drop the key before its window
            cache.layers[:] = [DynamicLayer() for _ in range(len(self.layers) + 1)]
        ids, positions = cache.update(ids[:, None, :, None], positions[:, None, :, None], len(self.layers))
        return ids[:, 0, :, 0], positions[:, 0, :, 0]


class ArgonneFastForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = ArgonneFastConfig
    base_model_prefix = "model"
    _supports_sdpa = True
    _no_split_modules = ["Layer"]  # noqa: RUF012
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.model = Decoder(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embed_tokens

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        past_key_values: Any = None,  # the cache's name in the first releases of transformers 5
        **options: Any,
    ) -> Any:
        cache = past_key_values if cache is None else cache
        cache = DynamicCache() if use_cache and cache is None else cache
        logits = self.lm_head(self.model(input_ids, attention_mask, position_ids, cache)[:, -logits_to_keep:])
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **options)
        return CausalLMOutputWithPast(loss, logits, cache)
