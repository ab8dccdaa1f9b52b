"""LoRA: a trainable low-rank update beside a frozen linear layer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from argonne.model.tuning import Lora


class Adapter(nn.Module):
    def __init__(self, layer: nn.Linear, lora: Lora) -> None:
        super().__init__()
        self.scale = lora.alpha / lora.rank
        self.dropout = lora.dropout
        self.a = nn.Parameter(torch.empty(lora.rank, layer.in_features, device="meta"))
        self.b = nn.Parameter(torch.empty(layer.out_features, lora.rank, device="meta"))

    def forward(self, x: Tensor) -> Tensor:
        x = F.dropout(x, self.dropout, self.training)
        return F.linear(F.linear(x, self.a) * self.scale, self.b)  # scaled where it is narrowest


class LoRALinear(nn.Linear):
    """What a linear layer becomes when it is given an adapter."""

    adapter: Adapter

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + self.adapter(x)


def initial_adapter_value(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    """`a` is uniform within 1 / √in, as in PEFT, and `b` is zero, so that training starts from the base model."""
    if name.endswith(".b"):
        return torch.zeros(shape)
    bound = shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=generator)
