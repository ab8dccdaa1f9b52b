"""A decoder-only transformer: GPT-2's design for `classic`, and Llama's for `modern`.

This is the one forward pass, for training, evaluation and generation. Kernels and parallelism are applied from outside.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from argonne.batch import IGNORE
from argonne.errors import UserError
from argonne.model.config import ArgonneConfig, Rope, Yarn
from argonne.model.experts import MoE
from argonne.model.kv_cache import KVCache
from argonne.model.losses import own_loss
from argonne.model.masks import dense_mask, is_causal, windows_of
from argonne.model.rope import rope_frequencies


class LayerInputs(NamedTuple):
    """All that a layer may read beside the hidden states. It is made once for each forward pass, on every stage."""

    ids: Tensor  # [batch, time]
    targets: Tensor | None  # [batch, time], already shifted; None in generation
    positions: Tensor  # [batch or 1, time]
    rope: tuple[Tensor, Tensor] | None  # cos and sin, each [batch or 1, time, 1, head_dim]
    mask: Tensor | None  # booleans [batch or 1, 1, time, keys], or None for plain causal attention
    window_masks: dict[int, Tensor | None]  # the same for each sliding window that a layer has
    cache: KVCache | None
    embeddings: Tensor | None = None  # the embedding's output, for the layers after it
    extra_ropes: tuple[tuple[Tensor, Tensor], ...] = ()  # like `rope`, for each of the config's `extra_ropes`


def is_visible(query: Tensor, key: Tensor, position: Tensor, window: int | None) -> Tensor:
    """The attention mask, for indices into a sequence: a query at position p sees itself and the p keys before it.

    So positions that restart from 0 keep packed documents apart, and hide the padding to the left of a prompt.
    """
    visible = (key <= query) & (query - key <= position)
    if window is not None:
        visible = visible & (query - key < window)
    return visible


def rope_tables(config: ArgonneConfig | Rope, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The cos and sin for `apply_rope`. The first half of sin is negated."""
    angles = positions[..., None, None] * rope_frequencies(config, positions.device)
    cos = angles.cos()
    sin = angles.sin()
    if isinstance(config.rope_scaling, Yarn):  # longer queries and keys keep attention sharp over more tokens
        cos *= config.rope_scaling.attention_factor
        sin *= config.rope_scaling.attention_factor
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary position embedding, which rotates channel i together with channel i + head_dim / 2."""
    swapped_halves = x.roll(x.shape[-1] // 2, dims=-1)
    return torch.addcmul(x * cos.type_as(x), swapped_halves, sin.type_as(x))


class RMSNorm(nn.RMSNorm):
    """Casts its weight to the input's dtype, which differs under mixed precision."""

    rms_norm = staticmethod(F.rms_norm)  # a kernel takes its place, with its signature

    def forward(self, x: Tensor) -> Tensor:
        return self.rms_norm(x, self.normalized_shape, self.weight.type_as(x), self.eps)


class LayerNorm(nn.LayerNorm):
    """Casts its weight and bias to the input's dtype, which differs under mixed precision."""

    layer_norm = staticmethod(F.layer_norm)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer_norm(x, self.normalized_shape, self.weight.type_as(x), self.bias.type_as(x), self.eps)


def normed_rows(x: Tensor) -> Tensor:
    """The embedding's norm. It has no weight, and acts on each token's row alone, so an export folds it in."""
    return F.normalize(x, dim=-1, eps=1e-6) * x.shape[-1] ** 0.5


def make_norm(config: ArgonneConfig, width: int) -> nn.Module:
    if config.classic:
        return LayerNorm(width, config.norm_eps)
    return RMSNorm(width, config.norm_eps)


class Attention(nn.Module):
    """Causal self-attention with grouped key and value heads. It includes its pre-norm and its residual connection."""

    attend = staticmethod(F.scaled_dot_product_attention)

    def __init__(self, config: ArgonneConfig, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.head_dim = config.head_dim
        self.window = config.window_of(layer)
        self.grouped = config.n_kv_head != config.n_head
        self.attention_dropout = config.dropout if config.classic else 0.0

        query_width = config.n_head * config.head_dim
        key_width = config.n_kv_head * config.head_dim
        bias = config.classic or config.qkv_bias
        self.norm = make_norm(config, config.n_embd)
        self.query = nn.Linear(config.n_embd, query_width, bias)
        self.key = nn.Linear(config.n_embd, key_width, bias)
        self.value = nn.Linear(config.n_embd, key_width, bias)
        self.query_norm = make_norm(config, config.head_dim) if config.qk_norm else None
        self.key_norm = make_norm(config, config.head_dim) if config.qk_norm else None
        self.output = nn.Linear(query_width, config.n_embd, bias=config.classic)
        self.output_norm = nn.Identity()  # the place for a norm after the sublayer
        self.dropout = nn.Dropout(config.dropout)

    def project(self, h: Tensor, inputs: LayerInputs) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and values, each [batch, time, heads, head_dim]."""
        batch, time, _ = h.shape
        shape = (batch, time, -1, self.head_dim)
        return self.query(h).view(shape), self.key(h).view(shape), self.value(h).view(shape)

    def forward(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        q, k, v = self.project(self.norm(x), inputs)
        if self.query_norm is not None and self.key_norm is not None:
            q = self.query_norm(q)
            k = self.key_norm(k)
        if inputs.rope is not None:
            q = apply_rope(q, *inputs.rope)
            k = apply_rope(k, *inputs.rope)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)  # [batch, heads, time, head_dim]
        if inputs.cache is not None:
            k, v = inputs.cache.extend(self.layer, k, v)

        dropout = self.attention_dropout if self.training else 0.0
        mask = inputs.mask if self.window is None else inputs.window_masks[self.window]
        causal = q.shape[2] > 1 and mask is None  # a single new token sees the whole cache
        y = self.attend(q, k, v, mask, dropout, causal, enable_gqa=self.grouped)
        y = y.transpose(1, 2).flatten(2)  # [batch, time, heads * head_dim]
        return x + self.dropout(self.output_norm(self.output(y)))


class SwiGLU(nn.Module):
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up


class MLP(nn.Module):
    """The feed-forward network, with GELU or SwiGLU. It includes its pre-norm and its residual connection."""

    def __init__(self, config: ArgonneConfig) -> None:
        super().__init__()
        self.norm = make_norm(config, config.n_embd)
        self.gate = None if config.classic else nn.Linear(config.n_embd, config.mlp_width, bias=False)
        self.up = nn.Linear(config.n_embd, config.mlp_width, bias=config.classic)
        if config.classic:
            self.activation: nn.Module = nn.GELU(approximate="tanh" if config.gelu == "tanh" else "none")
        else:
            self.activation = SwiGLU()
        self.down = nn.Linear(config.mlp_width, config.n_embd, bias=config.classic)
        self.output_norm = nn.Identity()
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(x)
        if self.gate is None:
            h = self.dropout(self.activation(self.up(h)))  # [batch, time, mlp_width]
        else:
            h = self.activation(self.gate(h), self.up(h))
        return x + self.dropout(self.output_norm(self.down(h)))


class Block(nn.Module):
    def __init__(self, config: ArgonneConfig, layer: int) -> None:
        super().__init__()
        self.attention = Attention(config, layer)
        if config.n_experts:
            self.mlp: nn.Module = MoE(config, make_norm(config, config.n_embd), SwiGLU())
        else:
            self.mlp = MLP(config)

    def forward(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        return self.mlp(self.attention(x, inputs))


class Embedding(nn.Module):
    """Token embeddings, plus learned position embeddings for `classic`."""

    def __init__(self, config: ArgonneConfig) -> None:
        super().__init__()
        self.tokens = nn.Embedding(config.vocab_size, config.n_embd)
        self.normed = config.embedding_norm
        self.positions = nn.Embedding(config.block_size, config.n_embd) if config.classic else None
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, ids: Tensor, inputs: LayerInputs) -> Tensor:
        x = self.tokens(ids)  # [batch, time, n_embd]
        if self.normed:
            x = normed_rows(x)
        if self.positions is not None:
            x = x + self.positions(inputs.positions)
        return self.dropout(x)


class Head(nn.Module):
    """The final norm, and the projection to the vocabulary."""

    def __init__(self, config: ArgonneConfig) -> None:
        super().__init__()
        self.norm = make_norm(config, config.n_embd)
        self.output = nn.Linear(config.n_embd, config.vocab_size, bias=False)

    def features(self, x: Tensor) -> Tensor:
        """All that comes before the matmul. While `forward` does no more than this, that is fused with the loss."""
        return self.norm(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.features(x))  # [batch, time, vocab]


class GPT(nn.Module):
    residual_dtype: torch.dtype | None = None  # of the hidden states between blocks; by default the embedding's
    causal = True  # False says that a layer is meant to read later tokens

    def __init__(self, config: ArgonneConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = Embedding(config)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.n_layer))
        self.head = Head(config)
        if config.tie_embeddings:
            self.head.output.weight = self.embedding.tokens.weight

    def layer_inputs(
        self, ids: Tensor, targets: Tensor | None, positions: Tensor | None, cache: KVCache | None
    ) -> LayerInputs:
        """The inputs for [batch, time] ids, which follow those in the cache."""
        start = cache.length if cache else 0
        end = start + ids.shape[1]
        packed = positions is not None
        if end > self.config.block_size and (self.config.classic or not packed):
            raise UserError(f"{end} tokens don't fit the model's context of {self.config.block_size}.")
        if positions is None:
            positions = torch.arange(start, end, device=ids.device)[None]
        positions = positions.to(ids.device)
        rope = None if self.config.classic else rope_tables(self.config, positions)
        extra_ropes = tuple(rope_tables(each, positions) for each in self.config.extra_ropes)
        mask = self.attention_mask(positions, packed, cache, None)
        window_masks = {size: self.attention_mask(positions, packed, cache, size) for size in windows_of(self.blocks)}
        return LayerInputs(ids, targets, positions, rope, mask, window_masks, cache, extra_ropes=extra_ropes)

    def attention_mask(
        self, positions: Tensor, packed: bool, cache: KVCache | None, window: int | None
    ) -> Tensor | None:
        """A layer's mask, or None where attention needs none. `packed` says that the positions may restart."""
        start = cache.length if cache else 0
        end = start + positions.shape[1]
        fits_sdpa = start == 0 or end == start + 1  # `is_causal` is for a whole sequence, and one token sees all
        if fits_sdpa and not packed and is_causal(is_visible, end, window, positions.device):
            return None
        queries = torch.arange(start, end, device=positions.device)
        return dense_mask(is_visible, queries, end, positions, window)

    def embed(self, inputs: LayerInputs) -> LayerInputs:
        embeddings = self.embedding(inputs.ids, inputs)
        return inputs._replace(embeddings=embeddings.to(dtype=self.residual_dtype))

    def hidden_states(
        self, ids: Tensor, targets: Tensor | None = None, positions: Tensor | None = None, cache: KVCache | None = None
    ) -> tuple[Tensor, LayerInputs]:
        """The last block's output for [batch, time] ids, and the inputs that the layers had."""
        inputs = self.embed(self.layer_inputs(ids, targets, positions, cache))
        x: Any = inputs.embeddings
        for block in self.blocks:
            x = block(x, inputs)  # [batch, time, n_embd]
        return x, inputs

    def forward(
        self, idx: Tensor, targets: Tensor | None = None, positions: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the [batch, time, vocab] logits, and the mean loss over `targets`, which are already shifted.

        Training runs the parts without this method. To change the logits edit `Head`, and for a loss give it `loss`.
        """
        idx = idx.to(next(self.embedding.parameters()).device)
        if targets is not None:
            targets = targets.to(idx.device).reshape(idx.shape)
        x, inputs = self.hidden_states(idx, targets, positions)
        logits = self.head(x)
        if targets is None:
            return logits, None
        if self.training and hasattr(self.head, "loss"):
            labelled = targets != IGNORE
            return logits, own_loss(self.head, x, inputs, labelled).sum() / labelled.sum()
        targets = targets.to(logits.device).flatten()
        return logits, F.cross_entropy(logits.flatten(0, 1).float(), targets, ignore_index=IGNORE)
