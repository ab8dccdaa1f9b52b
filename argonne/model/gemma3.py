"""The design of Gemma 3's text model: `modern`, with norms on both sides of each sublayer, GeGLU and two scales.

As in OLMo 3, the layers with a sliding window have rotary positions of their own.
"""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from argonne.model.gpt import GPT, Embedding, LayerInputs, RMSNorm
from argonne.model.olmo import WindowAttention


class ZeroCentredNorm(RMSNorm):
    """Its gain is 1 plus its weight, times `scale`."""

    def __init__(self, width: int, eps: float, scale: float = 1.0) -> None:
        super().__init__(width, eps)
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        gain = (1 + self.weight.float()) * self.scale
        return self.rms_norm(x, self.normalized_shape, gain.type_as(x), self.eps)


class GeGLU(nn.Module):
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.gelu(gate, approximate="tanh") * up


class ScaledEmbedding(Embedding):
    def forward(self, ids: Tensor, inputs: LayerInputs) -> Tensor:
        return super().forward(ids, inputs) * self.tokens.embedding_dim**0.5


def make_gemma3(model: GPT) -> None:
    config = model.config
    assert config.query_scalar
    make_norm = partial(ZeroCentredNorm, eps=config.norm_eps)
    model.embedding.__class__ = ScaledEmbedding
    model.head.norm = make_norm(config.n_embd)
    block: Any
    for layer, block in enumerate(model.blocks):
        if config.window_of(layer):
            block.attention = WindowAttention(config, layer)
        # Attention divides its scores by the root of head_dim, where Gemma's has that of `query_scalar`.
        block.attention.query_norm = make_norm(config.head_dim, scale=(config.head_dim / config.query_scalar) ** 0.5)
        block.attention.key_norm = make_norm(config.head_dim)
        block.mlp.activation = GeGLU()
        for sublayer in block.children():
            sublayer.norm = make_norm(config.n_embd)
            sublayer.output_norm = make_norm(config.n_embd)
