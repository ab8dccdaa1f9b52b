"""A soft cap on the logits, as in Gemma 2. It changes the model, so whatever loads it needs this file too.

python -m argonne.train --data text/ --plugin examples/plugins/soft_cap.py --plugin-args cap=15
"""

from torch import nn


class CappedHead(nn.Module):
    def __init__(self, head, cap):
        super().__init__()
        self.stock, self.cap = head, cap

    def forward(self, x):
        return self.cap * (self.stock(x).float() / self.cap).tanh()


def edit_model(model, cap=15.0):
    model.head = CappedHead(model.head, cap)
