"""Multi-token prediction: a small extra layer also predicts the token after the next. It is not exported.

python -m argonne.train --data text/ --plugin examples/plugins/multi_token.py --plugin-args weight=0.3
"""

import torch.nn.functional as F
from torch import nn

import argonne

IGNORE = -100


class MultiTokenHead(nn.Module):
    def __init__(self, head, width, weight):
        super().__init__()
        self.stock, self.weight = head, weight
        self.ahead = argonne.training_only(nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)))

    def forward(self, x):
        return self.stock(x)

    def loss(self, x, inputs):
        same_document = inputs.positions[:, 1:] > 0
        later_targets = F.pad(inputs.targets[:, 1:].where(same_document, IGNORE), (0, 1), value=IGNORE)
        next_loss = cross_entropy(self.stock(x), inputs.targets)
        return next_loss + self.weight * cross_entropy(self.stock(x + self.ahead(x)), later_targets)


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none").view_as(targets)


def edit_model(model, weight=0.3):
    model.head = MultiTokenHead(model.head, model.config.n_embd, weight)
