"""Scoring a benchmark task by log-likelihood, as lm-evaluation-harness does. The caller runs the model."""

import math
from array import array
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from argonne.batch import IGNORE, Batch
from argonne.console import warn
from argonne.data.readers.tasks import Example, Task
from argonne.data.tokenizer import Tokenizer

_MAX_PADDING = 0.25  # as a fraction of a sequence in a batch


class _Window(NamedTuple):
    """One sequence for the model: the ids that fit its context, and the one that follows them."""

    packed: bytes  # a large task has millions of ids, and every rank holds them
    scored: int  # how many ids at the end belong to the continuation

    @property
    def ids(self) -> np.ndarray:
        return np.frombuffer(self.packed, np.intc)


class Result(NamedTuple):
    """How the model did on one example."""

    logprobs: list[float]  # of each choice's continuation
    acc: bool
    acc_norm: bool


class EncodedTask:
    """A task as token ids. Run the model on `batches`, and give what it returns to `metrics`."""

    def __init__(self, task: Task, tokenizer: Tokenizer, block_size: int) -> None:
        self.name = task.name
        self._examples = task.examples
        self._windows_of: dict[tuple[str, str], list[_Window]] = {}
        encode_context = lru_cache(1)(tokenizer.encode_prompt)
        too_long = set()
        for index, example in enumerate(task.examples):
            for context, continuation in example.choices:
                # The two are encoded together, and a space at the context's end counts as the continuation's.
                known = encode_context(context.rstrip())
                whole = context + continuation
                ids = tokenizer.encode_prompt(whole) if context.strip() else known + tokenizer.encode(whole)
                scored = max(len(ids) - len(known), 1)
                self._windows_of[context, continuation] = list(_windows(ids, scored, block_size))
                if len(ids) > block_size + 1:
                    too_long.add(index)
        if too_long:
            warn(
                f"{task.name}: {len(too_long):,} of {len(task.examples):,} examples are longer than the context of "
                f"{block_size} tokens, so the model doesn't see their start."
            )
        distinct = dict.fromkeys(window for windows in self._windows_of.values() for window in windows)
        self._windows = sorted(distinct, key=lambda window: -len(window.packed))

    def batches(self, tokens: int) -> Iterator[Batch]:
        """Sequences of similar lengths, the longest first, padded on the right to about `tokens` in all."""
        start = 0
        while start < len(self._windows):
            time = len(self._windows[start].ids) - 1
            fitting = self._windows[start : start + max(tokens // time, 1)]
            windows = [window for window in fitting if len(window.ids) > time * (1 - _MAX_PADDING)]
            inputs = np.zeros((len(windows), time), np.int64)
            targets = np.full_like(inputs, IGNORE)
            for row, window in enumerate(windows):
                end = len(window.ids) - 1
                inputs[row, :end] = window.ids[:-1]
                targets[row, end - window.scored : end] = window.ids[-window.scored :]
            yield Batch(inputs, targets)
            start += len(windows)

    def results(self, outputs: Iterable[np.ndarray]) -> list[Result]:
        """Score each example. `outputs` has what `head_logprobs` returned for each of the batches."""
        sums = (row for output in outputs for row in output.sum(axis=1, dtype=np.float64).tolist())
        totals = dict(zip(self._windows, sums, strict=True))  # a log-probability, and a count of argmax tokens
        results = []
        for example in self._examples:
            choices = [self._windows_of[choice] for choice in example.choices]
            logprobs = [sum(totals[window][0] for window in windows) for windows in choices]
            greedy = all(totals[window][1] == window.scored for window in choices[example.gold])
            results.append(_judge(example, logprobs, greedy))
        return results

    def metrics(self, outputs: Iterable[np.ndarray]) -> dict[str, float | None]:
        """`acc`, `acc_norm` and `examples`. A diverged model's accuracies are None, not those of the first choice."""
        logprobs, acc, acc_norm = zip(*self.results(outputs), strict=True)
        if any(math.isnan(sum(choices)) for choices in logprobs):
            return {"acc": None, "acc_norm": None, "examples": len(acc)}
        return {"acc": sum(acc) / len(acc), "acc_norm": sum(acc_norm) / len(acc), "examples": len(acc)}


def _windows(ids: list[int], scored: int, block_size: int) -> Iterator[_Window]:
    """One window, truncated on the left. A continuation longer than the context takes several that overlap."""
    step = scored if scored <= block_size else (block_size + 1) // 2
    first = max(len(ids) - scored, 1)
    for end in range(len(ids), first, -step):
        start = max(end - block_size - 1, 0)
        yield _Window(array("i", ids[start:end]).tobytes(), min(step, end - first))


def _judge(example: Example, logprobs: list[float], greedy: bool) -> Result:
    if len(logprobs) == 1:
        return Result(logprobs, greedy, greedy)
    lengths = [len(continuation) - 1 for _, continuation in example.choices]  # without the space before it
    per_character = [total / length if length else -math.inf for total, length in zip(logprobs, lengths, strict=True)]
    return Result(logprobs, *(values.index(max(values)) == example.gold for values in (logprobs, per_character)))


def describe_task(metrics: dict[str, Any]) -> str:
    if metrics["acc"] is None:
        return "the log-likelihoods are not finite"
    line = "acc {acc:.4f}, acc_norm {acc_norm:.4f}, {examples:,} examples".format(**metrics)
    if metrics.get("overlap"):
        line += f", {metrics['overlap']:.1%} of which overlap the training text"
    return line
