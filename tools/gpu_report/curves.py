"""The report's loss curves: one short run in each precision, from the same weights and on the same batches."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from argonne.planner.hardware import Hardware
from tools.bench.recipe import write_corpus
from tools.bench.table import section, table
from tools.bench.train import train_with_notes
from tools.gpu_report.redact import quote
from tools.gpu_report.tasks import Outcomes, Task, value_of, why_missing

_FULL: dict[str, Any] = {"preset": "10m", "batch_size": 32, "steps": 500, "eval_every": 50, "eval_tokens": 200_000}
_QUICK: dict[str, Any] = {"preset": "toy", "batch_size": 4, "steps": 12, "eval_every": 4, "eval_tokens": 256}
_QUICK |= {"n_layer": 1, "n_embd": 32, "block_size": 32, "threads": 1}


@dataclass(frozen=True)
class Curve:
    losses: dict[int, float | None]  # on the validation text, by step. The log has None for one that is not finite
    notes: tuple[str, ...]

    def at(self, step: int) -> float:
        loss = self.losses.get(step)
        return math.nan if loss is None else loss


@dataclass(frozen=True)
class Curves:
    hardware: Hardware
    precisions: tuple[str, ...]  # the others are compared with the first
    work: Path
    quick: bool

    @property
    def recipe(self) -> dict[str, Any]:
        return _QUICK if self.quick else _FULL

    def shared_tasks(self) -> list[Task]:
        corpus = write_corpus(self.work / "site-packages.jsonl", 50_000 if self.quick else 30_000_000)
        options = self.recipe | {"data": corpus, "device": self.hardware.kind, "compile": not self.quick}
        options |= {"micro_batch_size": self.recipe["batch_size"], "sample_every": 0, "checkpoint_every": 0}
        return [
            Task(_name(precision), partial(train_curve, options | {"precision": precision}, self.work))
            for precision in self.precisions
        ]

    def describe(self, outcomes: Outcomes) -> str:
        curves = {precision: value_of(outcomes, _name(precision)) for precision in self.precisions}
        baseline = curves[self.precisions[0]]
        every = self.recipe["eval_every"]
        steps = range(every, self.recipe["steps"] + 1, every)
        columns = []
        notes = []
        for precision, curve in curves.items():
            if curve is None:
                columns.append([why_missing(outcomes, _name(precision))] * len(steps))
            else:
                columns.append([_cell(curve, baseline, step) for step in steps])
                notes += [f"{precision}: {note}" for note in curve.notes]
        method = (
            f"The validation loss of `{self.recipe['preset']}` on the Python source in site-packages, with "
            f"{self.recipe['batch_size']} sequences a step and one seed. In brackets is the difference from "
            f"{self.precisions[0]}."
        )
        losses = table(("Step", *self.precisions), zip(steps, *columns, strict=True))
        plans = ["The plans and events:", quote("\n".join(notes))] if notes else []
        return section("Loss curves", method, losses, *plans)


def train_curve(options: dict[str, Any], work: Path) -> Curve:
    run, notes = train_with_notes(options, work)
    return Curve({row["step"]: row["val_loss"] for row in run.evaluations}, notes)


def _cell(curve: Curve, baseline: Curve | None, step: int) -> str:
    loss = curve.at(step)
    if baseline is None or baseline is curve:
        return f"{loss:.4f}"
    return f"{loss:.4f} ({loss - baseline.at(step):+.4f})"


def _name(precision: str) -> str:
    return f"loss curve ({precision})"
