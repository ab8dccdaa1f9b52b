"""The `fast` design: `modern`, with three additions that teach more for each token and add no matmul.

The smeared embedding and the value embeddings come from the modded-nanogpt speedrun and from nanochat. Smeared keys are
from "In-context Learning and Induction Heads" (Olsson et al., 2022).
"""

import torch
from torch import Tensor, nn

from argonne.model.config import VALUE_SCALE, ArgonneConfig
from argonne.model.gpt import GPT, Attention, Embedding, LayerInputs
from argonne.model.kv_cache import KVCache


class Smear(nn.Module):
    """Adds the previous position's vector to each position's, times a weight for each channel.

    A document's first token has no previous one.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))

    def forward(self, x: Tensor, positions: Tensor, cache: KVCache | None) -> Tensor:
        previous = torch.cat([self.row_before(x, cache), x[:, :-1]], dim=1)  # like x: [batch, time, ..., width]
        follows = (positions > 0).view(*positions.shape, *[1] * (x.dim() - 2))
        return torch.addcmul(x, previous, (follows * self.weight).to(x.dtype))

    def row_before(self, x: Tensor, cache: KVCache | None) -> Tensor:
        """The vector before x's first, which in generation the last call has left in the cache."""
        zeros = torch.zeros_like(x[:, :1])
        if cache is None:
            return zeros
        kept = cache.states.setdefault(self, zeros)
        before = kept.clone()
        kept.copy_(x[:, -1:])
        return before


class FastEmbedding(Embedding):
    """The first layer sees each token together with the one before it."""

    def __init__(self, config: ArgonneConfig) -> None:
        super().__init__(config)
        self.smear = Smear(config.n_embd)  # `initial_value` starts it at 0

    def forward(self, ids: Tensor, inputs: LayerInputs) -> Tensor:
        return self.smear(super().forward(ids, inputs), inputs.positions, inputs.cache)


class FastAttention(Attention):
    """A key also tells of the token before it, so one head can find an earlier match and copy what followed.

    In some layers, each token's values gain a row of a table.
    """

    def __init__(self, config: ArgonneConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.key_smear = Smear(config.head_dim)  # `initial_value` starts it at 1
        width = config.n_kv_head * config.head_dim
        self.value_table = nn.Embedding(config.vocab_size, width) if layer in config.table_layers else None

    def project(self, h: Tensor, inputs: LayerInputs) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = super().project(h, inputs)
        k = self.key_smear(k, inputs.positions, inputs.cache)
        if self.value_table is not None:
            v = v.add(self.value_table(inputs.ids).view_as(v).to(v.dtype), alpha=VALUE_SCALE)
        return q, k, v


def make_fast(model: GPT) -> None:
    """Edit a `modern` model, as a plugin's `edit_model` would."""
    tokens = model.embedding.tokens  # which a tied head shares
    model.embedding = FastEmbedding(model.config)
    model.embedding.tokens = tokens
    for layer, block in enumerate(model.blocks):
        block.attention = FastAttention(model.config, layer)
