"""The mean of several models' weights."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from argonne.errors import UserError
from argonne.interop.saved_model import LazyWeights, SavedModel
from argonne.model.noise import same_logits

_TRAINING_ONLY = ("dropout", "zero_init", "small_head_init")
_LEAST_COSINE = 0.2  # between two relatives' embeddings. From unrelated initial weights it is about 0


def average(models: Sequence[SavedModel]) -> SavedModel:
    """The mean is taken a tensor at a time, on access. Whatever is not a float is the last model's."""
    last = models[-1]

    def read(name: str) -> Tensor:
        like = last.weights[name]
        if not like.is_floating_point():
            return like
        total = torch.zeros_like(like, dtype=torch.promote_types(like.dtype, torch.float32))
        for model in models:
            total += model.weights[name]
        return total.div_(len(models)).to(like.dtype)

    return replace(last, weights=LazyWeights.of(read, last.weights))


def require_related(first: SavedModel, second: SavedModel, names: str, same_run: bool) -> None:
    """Refuse two models whose mean would be no model at all."""
    differences = [
        f"{field} ({value} and {getattr(second.config, field)})"
        for field, value in vars(first.config).items()
        if value != getattr(second.config, field) and field not in _TRAINING_ONLY
    ]
    if len({model.tokenizer and model.tokenizer.fingerprint for model in (first, second)}) > 1:
        differences.append("the tokenizer")
    edits = [(model.plugin and model.plugin.logits) or () for model in (first, second)]
    if set(first.weights) != set(second.weights) or (any(edits) and not same_logits(*edits)):
        differences.append("what edit_model made of them")
    if differences:
        raise UserError(f"{names} can't be averaged, since they differ in {differences[0]}.")
    if same_run:
        return
    name = max(first.weights, key=lambda name: name.endswith("tokens.weight"))
    cosine = F.cosine_similarity(first.weights[name].float(), second.weights[name].float(), dim=-1).mean()
    if not cosine >= _LEAST_COSINE:
        raise UserError(
            f"{names} can't be averaged, since they were trained apart: their embeddings have a cosine of "
            f"{cosine:.2f}. Give checkpoints of one run, or branches or fine-tunes of one model."
        )
