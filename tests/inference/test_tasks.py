import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from argonne.batch import IGNORE
from argonne.data.readers.tasks import Example, Task, load_tasks
from argonne.inference.local import token_logprobs
from argonne.inference.tasks import EncodedTask
from argonne.kernels import cross_entropy
from tests.data.task_rows import write_rows
from tests.inference.models import reciting_model, tiny_model
from tests.inference.spelling import byte_tokenizer

MODEL = tiny_model().eval()  # a token is a byte, and the context holds 16
WORDS = st.text("abc ", max_size=12)


def question(query, *choices, gold=0):
    return Example(tuple((query, f" {choice}") for choice in choices), gold)


def run(model, *examples, tokens=64):
    task = EncodedTask(Task("quiz", examples), model.tokenizer, model.config.block_size)
    return task, [token_logprobs(model, batch) for batch in task.batches(tokens)]


def results(model, *examples, **options):
    task, outputs = run(model, *examples, **options)
    return task.results(outputs)


def plain_logprob(context, continuation):
    """From one unpadded sequence and its full logits."""
    start = [] if context.strip() else [MODEL.tokenizer.end_id]
    ids = torch.tensor(start + MODEL.tokenizer.encode(context + continuation))[-17:]
    logprobs = MODEL(ids[None, :-1])[0][0].log_softmax(-1).gather(1, ids[1:, None])
    return logprobs[-len((context + continuation).removeprefix(context.rstrip())) :].sum().item()


@given(st.lists(st.tuples(st.text("abc", max_size=20), WORDS, WORDS), min_size=1, max_size=4), st.integers(1, 80))
def test_any_batching_gives_each_choice_its_plain_logprob(rows, tokens):
    examples = [question(*row) for row in rows] + [question("ab ", "c", "a"), question(" ", "c", "a")]
    for example, result in zip(examples, results(MODEL, *examples, tokens=tokens), strict=True):
        assert result.logprobs == pytest.approx([plain_logprob(*choice) for choice in example.choices], abs=1e-3)


def test_the_head_sees_only_scored_tokens_a_chunk_at_a_time(monkeypatch):
    monkeypatch.setattr(cross_entropy, "chunk_rows", lambda *_: 3)
    shapes, example = [], question("abcabcabc", "abc", "cba")
    with MODEL.head.output.register_forward_hook(lambda head, inputs, logits: shapes.append(logits.shape)):
        (result,) = results(MODEL, example)
    assert shapes == [(3, 260), (3, 260), (2, 260)]
    assert result.logprobs == pytest.approx([plain_logprob(*choice) for choice in example.choices], abs=1e-3)


def test_batches_keep_to_their_tokens_and_are_mostly_not_padding():
    task, _ = run(MODEL, *(question("q" * length, "a", "b") for length in range(1, 15)))
    batches = list(task.batches(64))
    assert all(batch.inputs.size <= 64 for batch in batches) and max(len(batch.inputs) for batch in batches) > 4
    assert sum((batch.inputs != 0).sum() for batch in batches) > 0.75 * sum(batch.inputs.size for batch in batches)


def test_under_a_uniform_model_acc_takes_the_fewest_tokens_and_acc_norm_the_fewest_for_a_character():
    torch.nn.init.zeros_((model := tiny_model()).head.output.weight)
    task, outputs = run(model, *(question("q", "abcde", "雪", "", "ab", gold=gold) for gold in (0, 0, 2, 3)))
    assert task.results(outputs)[0].logprobs == pytest.approx([-math.log(260) * n for n in (6, 4, 1, 3)])
    assert task.metrics(outputs) == {"acc": 0.25, "acc_norm": 0.5, "examples": 4}


def test_a_single_continuation_is_right_if_every_token_is_the_argmax():
    tokenizer = byte_tokenizer()
    model = reciting_model(tokenizer, tokenizer.encode("x cat"))
    found = results(model, question("x", "cat"), question("x", "cab"), question("y", "cat"))
    assert [(result.acc, result.acc_norm) for result in found] == [(True, True), (False, False), (False, False)]


def test_a_continuation_longer_than_the_context_is_scored_whole_and_said(capsys):
    text = "the quick brown fox jumps over a lazy dog"
    task, _ = run(MODEL, question("Q:", text), question("Q:", "short"))
    rows = [row[row != IGNORE].tolist() for batch in task.batches(64) for row in batch.targets]
    assert sorted(id_ for row in rows for id_ in row) == sorted(MODEL.tokenizer.encode(f" {text} short"))
    assert "quiz: 1 of 2 examples are longer than the context of 16" in capsys.readouterr().err


def test_a_diverged_model_has_no_accuracy():
    torch.nn.init.constant_((model := tiny_model()).head.norm.weight, math.nan)
    task, outputs = run(model, question("q", "a", "b"))
    assert task.metrics(outputs) == {"acc": None, "acc_norm": None, "examples": 1}


def test_a_query_that_ends_in_a_space_is_scored_as_one_that_does_not(tmp_path):
    tokenizer = byte_tokenizer()
    model = reciting_model(tokenizer, tokenizer.encode(": y"))
    rows = [{"query": query, "choices": ["n", "y"], "gold": 1} for query in ("Answer:", "Answer: ")]
    (task,) = load_tasks([str(write_rows(tmp_path / "quiz.jsonl", rows))])
    plain, spaced = results(model, *task.examples)
    assert spaced == plain and spaced.acc
