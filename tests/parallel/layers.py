"""Edits that read more than the hidden states, or reshape them, for the tests of what reaches every stage."""

import runpy
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import argonne

EXAMPLES = Path(__file__).parents[2] / "examples" / "plugins"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["edit_model"]


class Reader(nn.Module):
    """Adds a row for each id and a skip from the embedding, and a loss that reads the targets."""

    def __init__(self, attention, config):
        super().__init__()
        self.stock = attention
        self.table = nn.Embedding(config.vocab_size, config.n_embd)
        self.skip = nn.Parameter(torch.full((config.n_embd,), 2.0))

    def forward(self, x, inputs):
        x = self.stock(x + 0.1 * self.table(inputs.ids) + self.skip * inputs.embeddings, inputs)
        if inputs.targets is None:
            return x
        return argonne.add_loss(x, 0.1 * (x[..., 0] - inputs.targets % 3).square(), "probe")


def read_everything(model, layers=(1, -1)):
    for layer in layers:
        model.blocks[layer].attention = Reader(model.blocks[layer].attention, model.config)


class Streams(nn.Module):
    """A block whose hidden states are [2, batch, time, n_embd + 3]."""

    def __init__(self, block, first, last):
        super().__init__()
        self.stock, self.first, self.last = block, first, last

    def forward(self, x, inputs):
        if self.first:
            x = F.pad(torch.stack([x, -0.5 * x]), (0, 3), value=0.3)
        y = self.stock(x[0, ..., :-3] + x[1, ..., 3:], inputs)
        return y if self.last else torch.stack([F.pad(y, (0, 3)), x[0].sin()])


def reshape(model):
    for layer, block in enumerate(model.blocks):
        model.blocks[layer] = Streams(block, layer == 0, layer == len(model.blocks) - 1)


def read_weights(model):
    """Uses a linear layer's weight, and not the layer."""
    for block in model.blocks:
        block.mlp.register_forward_hook(lambda mlp, _, x: x + F.linear(F.linear(x, mlp.up.weight), 9 * mlp.down.weight))
