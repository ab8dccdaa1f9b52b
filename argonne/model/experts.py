"""A mixture of experts in Qwen3-MoE's design, which takes the place of a block's MLP.

No token is dropped, and no shape depends on the routing, so the host never waits for the device.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from argonne.model.config import ArgonneConfig
from argonne.model.losses import add_loss, token_weights

BALANCE_WEIGHT = 0.01  # of each layer's balancing loss, as in the Switch Transformer


class GroupedLinear(nn.Module):
    """A linear layer for each expert. Expert e takes the rows of `x` from `ends[e - 1]` up to `ends[e]`."""

    def __init__(self, n_experts: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.bias = None
        self.weight = nn.Parameter(nn.init.normal_(torch.empty(n_experts, out_features, in_features), std=0.02))

    def forward(self, x: Tensor, ends: Tensor) -> Tensor:
        return F.grouped_mm(x, self.weight.to(x.dtype).mT, offs=ends)


class Experts(nn.Module):
    """An MLP for each expert. The rows of `x` are sorted by expert, and `counts` says how many each one has."""

    def __init__(self, config: ArgonneConfig, activation: nn.Module) -> None:
        super().__init__()
        self.gate = GroupedLinear(config.n_experts, config.n_embd, config.mlp_width)
        self.up = GroupedLinear(config.n_experts, config.n_embd, config.mlp_width)
        self.activation = activation
        self.down = GroupedLinear(config.n_experts, config.mlp_width, config.n_embd)

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        ends = counts.cumsum(0, dtype=torch.int32)
        return self.down(self.activation(self.gate(x, ends), self.up(x, ends)), ends)


class MoE(nn.Module):
    """Sends each token to its top k experts, and mixes their outputs. It includes its pre-norm and its residual."""

    counts: Tensor | None  # each expert's tokens. The trainer gives it storage, and zeroes it before each step

    def __init__(self, config: ArgonneConfig, norm: nn.Module, activation: nn.Module) -> None:
        super().__init__()
        self.n_experts = config.n_experts
        self.k = config.experts_per_token
        self.norm_topk_prob = config.norm_topk_prob
        self.norm = norm
        self.router = nn.Linear(config.n_embd, config.n_experts, bias=False)
        self.experts = Experts(config, activation)
        self.dropout = nn.Dropout(config.dropout)
        self.register_buffer("counts", None, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(x)
        logits = self.router(h)
        probabilities = logits.float().softmax(dim=-1)  # [batch, time, n_experts]
        shares, choices = probabilities.topk(self.k)  # [batch, time, k]
        if self.norm_topk_prob:
            shares = shares / shares.sum(dim=-1, keepdim=True)
        chosen = torch.zeros_like(logits, dtype=torch.bool).scatter(-1, choices, True)

        order = choices.flatten().argsort(stable=True)  # a row for each choice, sorted by expert
        slots = order.argsort().view(-1, self.k)  # [batch * time, k]: each token's rows
        rows = self.dispatch(h.to(logits.dtype).flatten(0, -2), order, slots)  # autocast doesn't cover grouped_mm
        rows = self.experts(rows, chosen.flatten(0, -2).sum(dim=0))  # [batch * time * k, n_embd]
        y = self.combine(rows, shares.flatten(0, -2).to(rows.dtype), order, slots).view_as(x)
        return self.balance(x + self.dropout(y.to(x.dtype)), probabilities, chosen)

    def dispatch(self, h: Tensor, order: Tensor, slots: Tensor) -> Tensor:
        return h[order // self.k]

    def combine(self, rows: Tensor, shares: Tensor, order: Tensor, slots: Tensor) -> Tensor:
        return (rows[slots] * shares[..., None]).sum(dim=1)

    def balance(self, y: Tensor, probabilities: Tensor, chosen: Tensor) -> Tensor:
        """Add the Switch Transformer's balancing loss. It is taken for each sequence, so no layout changes it."""
        weights = token_weights()
        if weights is None:
            return y
        labelled = weights[..., None] != 0  # padding doesn't count
        counts = self.sum_over_sequence((chosen & labelled).float())
        if self.counts is not None:
            self.counts.add_(counts.sum(dim=(0, 1)))
        load = counts / counts.sum(dim=-1, keepdim=True).clamp(min=1)  # [batch, 1, n_experts]
        loss = BALANCE_WEIGHT * self.n_experts * (load * probabilities).sum(dim=-1)
        return add_loss(y, loss, "balance")

    def sum_over_sequence(self, x: Tensor) -> Tensor:
        """From [batch, time, n] to [batch, 1, n]. No gradient passes through it."""
        return x.sum(dim=1, keepdim=True)
