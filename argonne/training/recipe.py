"""A run's optimization hyperparameters, named as its flags are, the lr schedule, and the rules for their defaults."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from argonne.model.config import ArgonneConfig

OptimizerName = Literal["adamw", "muon"]
LrSchedule = Literal["cosine", "linear", "constant", "wsd"]

RECIPE_VERSION = 3  # a run keeps the version that it began under. 0.1.0 has 1, and 0.2.0 has 2


@dataclass(frozen=True)
class Recipe:
    block_size: int
    batch_size: int
    steps: int
    optimizer: OptimizerName
    lr: float
    lr_schedule: LrSchedule
    warmup_steps: int
    decay_share: float
    min_lr_share: float
    weight_decay: float
    beta1: float
    beta2: float
    grad_clip: float
    seed: int
    embedding_lr: float | None = None  # None is `embedding_lr_multiple` times `lr`
    z_loss: float = 0.0
    embedding_lr_multiple: float = 1.0  # this and those below are no flags
    step_shift: float = 0.0  # the steps that a branch's ancestors took, less what their tokens come to in its batches
    recipe_version: int = RECIPE_VERSION

    @property
    def step_tokens(self) -> int:
        return self.batch_size * self.block_size

    @property
    def decay_start(self) -> int:
        """The last step at the peak lr."""
        if self.lr_schedule == "wsd":
            return max(self.warmup_steps, self.steps - round(self.decay_share * (self.steps - self.step_shift)))
        if self.lr_schedule == "constant":
            return self.steps
        return self.warmup_steps + round(self.step_shift)

    def is_embedding(self, name: str, tables: Collection[str]) -> bool:
        """Whether AdamW trains this parameter at `embedding_lr`. `tables` names the model's `nn.Embedding`s."""
        return name.startswith("embedding.") or (name in tables and self.recipe_version >= 3)

    def lr_scale(self, name: str, tables: Collection[str]) -> float:
        """A parameter's lr, as a multiple of the schedule's."""
        if not self.is_embedding(name, tables):
            return 1.0
        if self.embedding_lr:
            return self.embedding_lr / self.lr
        return self.embedding_lr_multiple

    def weight_decay_at(self, lr_scale: float) -> float:
        """The rule's multiple of the lr adds no decay, which would soon erase the rows of rare tokens."""
        if self.embedding_lr:
            return self.weight_decay
        return self.weight_decay / lr_scale

    def lr_at(self, step: int) -> float:
        """Steps count from 1. The decay reaches its floor just after the last one, so that no step is wasted."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        start = self.decay_start
        done = max(0, step - start) / (self.steps + 1 - start)
        left = 1 - done
        if self.lr_schedule == "cosine":
            left = (1 + math.cos(math.pi * done)) / 2
        return self.lr * (1 - (1 - self.min_lr_share) * (1 - left))


# The rules start from `toy`, which is tuned: width 128, and 2M tokens in steps of 2,048, with Muon at 16e-3.


def batch_size_for(tokens: float, usual_block_size: int, block_size: int) -> int:
    """The sequences a step in a run of this many tokens. Its tokens a step grow as the length to the power 0.7."""
    doublings = min(math.floor(0.7 * math.log2(max(1, tokens / 2e6))), 11)
    batch_size = max(16, rescaled_batch_size(16 * 2**doublings, 128, usual_block_size))
    return rescaled_batch_size(batch_size, usual_block_size, block_size)


def rescaled_batch_size(batch_size: int, usual_block_size: int, block_size: int) -> int:
    """Fewer sequences if they are longer than usual, for the same tokens a step."""
    return max(1, round(batch_size * min(1, usual_block_size / block_size)))


def lr_for(optimizer: OptimizerName, config: ArgonneConfig, batch_tokens: int, steps: int) -> float:
    """The peak lr, to two digits. It falls with the width and a long run's length, and rises with the batch."""
    tokens = batch_tokens * max(steps, 1000)  # fewer steps are no reason for a higher lr
    highest = 2 if config.embedding_norm else 1  # in a short run, a model with a normed embedding takes twice the lr
    by_length = min(highest, (25e6 / tokens) ** (1 / 3))
    lr = min(0.02 * highest, 8e-3 * (128 / config.n_embd) * (batch_tokens / 2048) ** 0.5 * by_length)
    if optimizer == "adamw":
        lr *= 1 / 2 if config.embedding_norm else 3 / 8
    return float(f"{lr:.2g}")


def embedding_lr_multiple_for(optimizer: OptimizerName, n_embd: int) -> float:
    """For a normed embedding. A looked-up row has no fan-in, so its lr need not fall with the width."""
    multiple = min(max(n_embd / 64, 1), 8)
    if optimizer == "adamw":
        return multiple * 8 / 3
    return multiple


def longest_warmup_for(n_embd: int) -> int:
    return 20 if n_embd < 256 else n_embd // 2
