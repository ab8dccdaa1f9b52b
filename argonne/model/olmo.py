"""The design of OLMo 2 and 3: `modern`, with each sublayer's norm after it, and one QK-norm over all the heads.

OLMo 3 adds sliding windows, whose layers have rotary positions of their own.
"""

from typing import Any

from torch import Tensor, nn

from argonne.model.gpt import GPT, Attention, LayerInputs, RMSNorm


class AllHeadsNorm(RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.flatten(-2)).view_as(x)  # [batch, time, heads, head_dim]


class WindowAttention(Attention):
    """Its rotary positions have their own base, and are never stretched."""

    def forward(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        return super().forward(x, inputs._replace(rope=inputs.extra_ropes[0]))


def make_olmo(model: GPT) -> None:
    config = model.config
    block: Any
    for layer, block in enumerate(model.blocks):
        if config.window_of(layer) and config.extra_ropes:
            block.attention = WindowAttention(config, layer)
        attention = block.attention
        attention.query_norm = AllHeadsNorm(attention.query.out_features, config.norm_eps)
        attention.key_norm = AllHeadsNorm(attention.key.out_features, config.norm_eps)
        for sublayer in block.children():
            sublayer.output_norm = sublayer.norm
            sublayer.norm = nn.Identity()
