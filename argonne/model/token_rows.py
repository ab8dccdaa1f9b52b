"""Training a few tokens' rows of a frozen embedding and head, and finding the tokens that need it.

A token that pretraining never saw has nearly the same row in the head as every other such token. No hidden state can
then give it a higher logit than the rest, so training the blocks alone never teaches the model to write it.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# As a share of the rows' RMS distance from their mean. The nearest row to <|im_end|> is 0.02 away in SmolLM2-135M,
# 0.19 in its Instruct model, and about 0.9 for an ordinary token.
_TOO_CLOSE = 1 / 8
_SKETCH_WIDTH = 32  # the nearest row is looked for in a random projection of this width
_CHUNK = 512


def untrained_tokens(head: Tensor, candidates: Sequence[int]) -> tuple[int, ...]:
    """Those of `candidates` whose row in `head` [vocab, n_embd] is too close to another row, their mean, or zero."""
    chunks = head.split(_CHUNK)  # so that a 16-bit head is never whole in fp32
    mean = torch.stack([chunk.float().sum(0) for chunk in chunks]).sum(0) / len(head)
    variance = sum((chunk - mean).square().sum() for chunk in chunks) / len(head)
    limit = _TOO_CLOSE * variance**0.5
    projection = torch.randn(head.shape[1], _SKETCH_WIDTH, generator=torch.Generator().manual_seed(0))
    sketch = torch.cat([(chunk - mean) @ projection for chunk in chunks])
    squares = sketch.square().sum(1)
    found = []
    for ids in torch.tensor(candidates, dtype=torch.int64).split(_CHUNK):
        distances = torch.addmm(squares, sketch[ids], sketch.T, alpha=-2)  # squared, less a constant for each id
        distances.scatter_(1, ids[:, None], torch.inf)  # a row is not its own neighbour
        nearest = head[distances.min(1).indices]
        rows = head[ids].float()
        gaps = torch.stack([rows - nearest, rows - mean, rows]).norm(dim=2)
        found += ids[gaps.amin(0) < limit].tolist()
    return tuple(found)


class TokenRows(nn.Module):
    """Trainable rows that stand in for some rows of a frozen matrix, as with PEFT's `trainable_token_indices`."""

    ids: Tensor

    def __init__(self, ids: Sequence[int], width: int) -> None:
        super().__init__()
        self.rows = nn.Parameter(torch.empty(len(ids), width, device="meta"))
        self.register_buffer("ids", torch.tensor(ids), persistent=False)

    def change_to(self, weight: Tensor) -> Tensor:
        return self.rows - weight[self.ids]


class EmbeddingWithRows(nn.Embedding):
    """What the embedding becomes when it is given trainable rows."""

    adapter: TokenRows

    def forward(self, ids: Tensor) -> Tensor:
        change = self.adapter.change_to(self.weight)
        one_hot = ids[..., None] == self.adapter.ids
        return super().forward(ids) + one_hot.to(change.dtype) @ change


class LinearWithRows(nn.Linear):
    """What the head's linear layer becomes when it is given trainable rows."""

    adapter: TokenRows

    def logit_changes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens' ids, and what their rows add to the frozen logits: [..., len(ids)]."""
        return self.adapter.ids, F.linear(x, self.adapter.change_to(self.weight))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).index_add(-1, *self.logit_changes(x))
