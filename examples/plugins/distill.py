"""Distillation from a teacher with the same tokenizer. The teacher is neither saved nor exported.

python -m argonne.train --data text/ --tokenizer big/final \
    --plugin examples/plugins/distill.py --plugin-args teacher=big/final
"""

import torch
import torch.nn.functional as F
from torch import nn

import argonne


class DistillingHead(nn.Module):
    def __init__(self, head, teacher, share):
        super().__init__()
        self.stock, self.share = head, share
        self.teacher = argonne.training_only(teacher.requires_grad_(False))

    def forward(self, x):
        return self.stock(x)

    def loss(self, x, inputs):
        with torch.no_grad():
            positions = None if inputs.mask is None else inputs.positions
            taught = self.teacher(inputs.ids, positions=positions)[0].float().softmax(dim=-1)
        logprobs = self.stock(x).float().log_softmax(dim=-1)  # [batch, time, vocab]
        hard = F.nll_loss(logprobs.flatten(0, 1), inputs.targets.flatten(), reduction="none").view_as(inputs.targets)
        return torch.lerp(hard, -(taught * logprobs).sum(dim=-1), self.share)


def edit_model(model, teacher, share=0.5):
    model.head = DistillingHead(model.head, argonne.ArgonneModel.from_pretrained(teacher), share)
