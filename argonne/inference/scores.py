"""How well a model predicts a text. Importing this does not import torch."""

import math
from dataclasses import dataclass

from argonne.batch import IGNORE, Batch
from argonne.data.tokenizer import Tokenizer

NOT_CAUSAL = "not causal: the model reads later tokens"  # stands beside each score of such a model


@dataclass(frozen=True)
class Score:
    """Totals over the scored tokens, so that the scores of several batches can be added."""

    loss: float = 0.0  # in nats
    tokens: int = 0
    bytes: int = 0  # of the UTF-8 text that the tokens stand for

    @staticmethod
    def of(loss: float, batch: Batch, tokenizer: Tokenizer) -> "Score":
        scored = batch.targets != IGNORE
        lengths = tokenizer.count_bytes(batch.inputs, batch.targets * scored)
        return Score(loss, batch.labelled, int(lengths[scored].sum()))

    def __add__(self, other: "Score") -> "Score":
        return Score(self.loss + other.loss, self.tokens + other.tokens, self.bytes + other.bytes)

    def metrics(self) -> dict[str, float]:
        """Nats per token, perplexity and bits per byte. A mean over nothing is NaN."""
        loss = self.loss / self.tokens if self.tokens else math.nan
        return {
            "val_loss": loss,
            "val_ppl": math.inf if loss > 709 else math.exp(loss),  # exp raises where a float overflows
            "val_bpb": self.loss / math.log(2) / self.bytes if self.bytes else math.nan,
        }
