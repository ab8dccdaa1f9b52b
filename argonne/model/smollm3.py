"""SmolLM3's design: `modern`, with no rotary positions in some layers."""

from torch import Tensor

from argonne.model.gpt import GPT, Attention, LayerInputs


class NoPEAttention(Attention):
    def forward(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        return super().forward(x, inputs._replace(rope=None))


def make_smollm3(model: GPT) -> None:
    assert model.config.rope_layers
    for layer, block in enumerate(model.blocks):
        if not model.config.rope_layers[layer]:
            block.attention = NoPEAttention(model.config, layer)
