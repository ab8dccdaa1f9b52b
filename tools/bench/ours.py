"""Running Argonne's commands as a user would, and reading the figures that a run leaves in its folder."""

import json
import math
import re
import statistics
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from safetensors import safe_open

from argonne.checkpoint.logs import read_log
from tools.bench.measure import BenchError, Finished, run_command


@dataclass(frozen=True)
class Run:
    steps: list[dict[str, Any]]  # the training rows of metrics.jsonl
    evaluations: list[dict[str, Any]]
    memory_after_imports: int
    parameters: int  # in final/
    wall_seconds: float

    def step_seconds(self, warmup: int) -> float:
        """The median time from one step's row to the next, so all that the loop does between steps counts too."""
        times = [row["elapsed_s"] for row in self.steps[warmup - 1 :]]
        return statistics.median(end - start for start, end in pairwise(times))

    def idle(self, warmup: int) -> list[float]:
        """Each pipeline worker's median idle share."""
        rows = [row["idle"] for row in self.steps[warmup:] if row.get("idle")]
        return [statistics.median(column) for column in zip(*rows, strict=True)]

    @property
    def peak_memory(self) -> int:
        return max(row["peak_memory"] for row in self.steps)


def as_flags(options: Mapping[str, object]) -> list[str]:
    """`{"n_layer": 6, "compile": False}` gives `--n-layer 6 --no-compile`. None leaves a flag out."""
    words = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            words += [f"--{flag}", str(value)]
    return words


def argonne(
    command: str, options: Mapping[str, object], *, threads: int | None = None, env: Mapping[str, object] | None = None
) -> Finished:
    return run_command([sys.executable, "-m", f"argonne.{command}", *as_flags(options)], threads=threads, env=env)


def train(options: Mapping[str, Any], work: Path, *, env: Mapping[str, object] | None = None) -> Run:
    """One fresh run. The token store and the compile cache stay in `work` for the next."""
    with tempfile.TemporaryDirectory(dir=work) as folder:
        return train_in(Path(folder) / "run", options, work, env=env)


def train_in(
    out: Path, options: Mapping[str, Any], work: Path, command: str = "train", env: Mapping[str, object] | None = None
) -> Run:
    options = {"out": out, "cache_dir": work / "cache", **options}
    done = argonne(command, options, threads=options.get("threads"), env=env)
    if options.get("compile") and not json.loads((out / "run.json").read_text())["plan"]["compile"]:
        raise RuntimeError(f"the run was to be compiled, but compiling failed. See {out / 'logs'}.")
    if options.get("micro_batch_size") and any(entry["event"] == "backoff" for entry in read_log(out, "events")):
        raise BenchError(f"the run was out of memory at micro-batch {options['micro_batch_size']}.")
    rows = read_log(out, "metrics")
    baseline = re.findall(r"memory after imports: (\d+)", (out / "logs/rank0.log").read_text())[-1]
    parameters = sum(map(count_parameters, (out / "final").glob("*.safetensors")))
    steps, evaluations = [row for row in rows if "loss" in row], [row for row in rows if "val_loss" in row]
    return Run(steps, evaluations, int(baseline), parameters, done.seconds)


def plan(options: Mapping[str, Any], work: Path) -> dict[str, Any]:
    """What `train --dry-run --json` predicts."""
    options = {"out": work / "planned", "cache_dir": work / "cache", **options, "dry_run": True, "json": True}
    return json.loads(argonne("train", options, threads=options.get("threads")).stdout)


def count_parameters(path: Path) -> int:
    with safe_open(path, "numpy") as file:
        names = file.keys()
        return sum(math.prod(file.get_slice(name).get_shape()) for name in names)


def shares(values: Sequence[float]) -> str:
    return ", ".join(f"{value:.0%}" for value in values)
