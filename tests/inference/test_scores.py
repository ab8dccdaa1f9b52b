import math

import numpy as np
import pytest
import torch

from argonne.batch import IGNORE, Batch
from argonne.inference.local import score
from argonne.inference.scores import Score
from tests.inference.spelling import byte_tokenizer
from tests.model.models import random_ids, tiny_gpt


def test_scores_add_as_sums_rather_than_as_means():
    row = (Score(1 * math.log(2), 1, 2) + Score(19 * math.log(2), 9, 38)).metrics()
    assert row == pytest.approx({"val_loss": math.log(4), "val_ppl": 4, "val_bpb": 0.5})


def test_an_empty_or_diverged_score_does_not_raise():
    assert all(map(math.isnan, Score().metrics().values()))
    assert all(map(math.isnan, Score(math.nan, 1, 1).metrics().values()))
    assert Score(1e4, 1, 1).metrics()["val_ppl"] == math.inf


def test_a_model_s_score_is_its_plain_loss_without_dropout():
    model, inputs = tiny_gpt("classic", dropout=0.5), random_ids(2, 4)
    targets, positions = np.array([[5, 0, 7, 8], [9, 10, IGNORE, IGNORE]]), np.array([[0, 1, 0, 1], [0, 1, 2, 3]])
    batches = [Batch(inputs[:1].numpy(), targets[:1], positions[:1]), Batch(inputs[1:].numpy(), targets[1:])]
    result = score(model, byte_tokenizer(), batches)
    assert model.training
    _, loss = model.eval()(inputs, torch.tensor(targets), torch.tensor(positions))
    assert (result.loss, result.tokens, result.bytes) == pytest.approx((6 * loss.item(), 6, 5))
