"""Choosing the next token from its logits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from argonne.errors import UserError

GREEDY_BELOW = 1e-6  # dividing by a smaller temperature could overflow


@dataclass(frozen=True)
class Sampling:
    """Temperature, top-k and top-p sampling, applied in that order."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int | None = None  # 0 keeps every token too
    top_p: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"temperature is {self.temperature}, but must be 0 (greedy) or a positive number.")
        if self.top_k is not None and self.top_k < 0:
            raise UserError(f"top_k is {self.top_k}, but must be 0 (no limit) or more.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UserError(f"top_p is {self.top_p}, but must be above 0 and at most 1 (no limit).")

    def choose(self, logits: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """An id for each row of [batch, vocab] logits. Without a generator, torch's global one draws."""
        if self.temperature < GREEDY_BELOW:
            return logits.max(dim=-1).indices
        ids = None  # of the candidates, once they are fewer than the vocabulary
        if self.top_k and self.top_k < logits.shape[-1]:
            logits, ids = logits.topk(self.top_k)
        weights = (logits.float() / self.temperature).softmax(dim=-1)
        if self.top_p is not None and self.top_p < 1:
            weights, kept = _nucleus(weights, self.top_p)
            ids = kept if ids is None else ids.gather(-1, kept)
        chosen = _draw(weights, generator)
        return (chosen if ids is None else ids.gather(-1, chosen))[:, 0]


def _nucleus(probabilities: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """The likeliest tokens that together reach `top_p`, and their indices. Rows that need fewer end in zeros."""
    # The tokens under this floor hold less than 1 - top_p between them, so they need no sorting.
    floor = (1 - top_p) / probabilities.shape[-1]
    count = int((probabilities >= floor).sum(dim=-1).max())
    likeliest, indices = probabilities.topk(max(count, 1))
    return likeliest.masked_fill(likeliest.cumsum(dim=-1) - likeliest >= top_p, 0), indices


def _draw(weights: Tensor, generator: torch.Generator | None) -> Tensor:
    """Sample by inverse CDF: one random number a row, where `multinomial` draws one for each vocabulary entry."""
    sums = weights.cumsum(dim=-1)
    uniform = torch.rand(len(sums), 1, generator=generator, device=generator.device if generator else "cpu")
    point = (1 - uniform.to(sums.device)) * sums[:, -1:]  # above 0, so it never falls on a weight of 0
    return torch.searchsorted(sums, point).clamp_(max=sums.shape[-1] - 1)  # a diverged model's NaN sorts last
