"""The planner's predictions beside what the same layouts measure and what torchtitan publishes, and its own speed."""

import resource
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from argonne.model.config import ArgonneConfig
from argonne.planner import cost_model
from argonne.planner.hardware import parse_hardware
from argonne.planner.plan import Precision
from argonne.planner.search import Request, choose_plan
from tools.bench import ours
from tools.bench.measure import count_rounds, in_turns
from tools.bench.table import Figure, section, table
from tools.bench.workloads import Workload, shape

WARMUP, STEPS = 1, 3
WORKLOADS = (
    Workload("Deep", shape("modern", 8, 4, 128, 128, 2048), batch_size=32),
    Workload("Large vocabulary", shape("classic", 4, 4, 256, 128, 16000), batch_size=8),
    Workload("Wide", shape("modern", 4, 8, 512, 64, 2048, n_kv_head=2), batch_size=8),
)
CHOICE = "Its own choice"
LAYOUTS: dict[str, dict[str, Any]] = {
    "One worker": {"pp": 1, "dp": 1},
    "Two replicas": {"pp": 1, "dp": 2},
    **{
        f"Two stages, {schedule}": {"pp": 2, "dp": 1, "pp_schedule": schedule}
        for schedule in ("gpipe", "1f1b", "interleaved", "zero-bubble")
    },
}
LARGE_PLANS: list[dict[str, Any]] = [
    {"preset": "7b", "hardware": "64xH100"},
    {"preset": "7b", "hardware": "64xH100", "network": 10},
    {"preset": "1b", "hardware": "64xH100", "n_layer": 200},
    {"preset": "1b", "hardware": "5120xH100"},
    {"preset": "7b", "hardware": "5120xH100", "n_layer": 200},
    {"preset": "moe-7b", "hardware": "512xH100"},
    {"preset": "moe-7b", "hardware": "720x4090", "n_layer": 100, "batch_size": 5040},
    {"preset": "1b", "hardware": "256xH100", "n_layer": 200, "pp": 128},
]


class Published(NamedTuple):
    """One of torchtitan's runs of Llama 3.1 8B under FSDP, with two sequences on each GPU."""

    hardware: str
    compile: bool
    precision: Precision
    tokens_per_gpu: int  # a second


LLAMA_8B = ArgonneConfig(128256, 8192, 32, 32, 4096, arch="modern", n_kv_head=8, mlp_width=14336)
TORCHTITAN = (
    Published("8xH100-HBM2e", False, "bf16", 5762),
    Published("8xH100-HBM2e", True, "bf16", 6667),
    Published("8xH100-HBM2e", True, "fp8", 8532),
    Published("128xH100-HBM2e", False, "bf16", 5605),
    Published("128xH100-HBM2e", True, "bf16", 6514),
    Published("128xH100-HBM2e", True, "fp8", 8380),
    Published("32xH200", True, "fp8", 10938),
    Published("64xH200", True, "fp8", 10753),
)


def llama_tokens_per_gpu(run: Published) -> float:
    """The prediction for that run. Activation checkpointing stands in for torchtitan's selective kind."""
    hardware = parse_hardware(run.hardware)
    gpus = len(hardware.memory)
    layout: dict[str, Any] = {"pp": 1, "dp": gpus, "tp": 1, "cp": 1, "fsdp_group": gpus}
    request = Request(run.precision, run.compile, micro_batch_size=2, activation_checkpointing=True, **layout)
    work = cost_model.Workload(LLAMA_8B, LLAMA_8B.block_size, 2 * gpus)
    return choose_plan(work, hardware, request).tokens_per_second / gpus


def torchtitan_table() -> str:
    rows = []
    for run in TORCHTITAN:
        predicted = llama_tokens_per_gpu(run)
        figures = f"{run.tokens_per_gpu:,}", f"{predicted:,.0f}", f"{predicted / run.tokens_per_gpu - 1:+.0%}"
        rows.append((f"{run.hardware}, {run.precision}{', compiled' if run.compile else ''}", *figures))
    return table(("Llama 3.1 8B, tokens/s a GPU", "torchtitan", "Planner", "Difference"), rows)


def planning_time_table(plans: list[dict[str, Any]], work: Path) -> str:
    """The CPU time of a whole `--dry-run`, with Python's start."""
    rows = []
    for flags in plans:
        before = _children_seconds()
        ours.plan(flags, work)
        command = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in flags.items())
        rows.append((f"`{command}`", f"{_children_seconds() - before:.1f}"))
    return table(("`train --dry-run`", "CPU seconds"), rows)


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


@dataclass(frozen=True)
class Trial:
    plan: dict[str, Any]
    runs: list[ours.Run]

    @property
    def seconds(self) -> Figure:
        return Figure([run.step_seconds(WARMUP) for run in self.runs])

    @property
    def megabytes(self) -> Figure:
        return Figure([run.peak_memory / 1e6 for run in self.runs])

    @property
    def errors(self) -> tuple[float, float]:
        """Of the predicted step time and memory, as shares of the measured ones."""
        predicted_megabytes = max(self.plan["peak_memory"]) / 1e6
        return self.plan["step_seconds"] / self.seconds.median - 1, predicted_megabytes / self.megabytes.median - 1

    def cells(self) -> tuple[str, ...]:
        time_error, memory_error = self.errors
        return (
            self.plan["micro_batch_size"],
            *(f"{self.plan['step_seconds']:.3f}", f"{self.seconds:.3f}", f"{time_error:+.0%}"),
            *(f"{max(self.plan['peak_memory']) / 1e6:,.0f}", f"{self.megabytes:,.0f}", f"{memory_error:+.0%}"),
            *(ours.shares(self.plan["idle"]), ours.shares(self.runs[-1].idle(WARMUP))),
        )


def try_layouts(workload: Workload, work: Path, rounds: int) -> tuple[dict[str, Trial], str]:
    """Every layout's trial, and the name of the one that the planner picks for two workers."""
    shared = workload.options(work, WARMUP + STEPS) | {"device": "cpu", "threads": 1, "compile": False}
    options = {name: shared | layout for name, layout in LAYOUTS.items()}
    plans = {name: ours.plan(flags, work) for name, flags in options.items()}
    choice = ours.plan(shared | {"workers": 2}, work)
    layout = ("pp", "dp", "fsdp", "schedule", "micro_batch_size")
    chosen = next((name for name, plan in plans.items() if all(plan[key] == choice[key] for key in layout)), CHOICE)
    if chosen == CHOICE:
        options[CHOICE], plans[CHOICE] = shared | {"workers": 2}, choice
    runs = in_turns({name: partial(ours.train, flags, work) for name, flags in options.items()}, rounds)
    return {name: Trial(plans[name], runs[name]) for name in options}, chosen


def run(work: Path, quick: bool) -> str:
    header = ("", "Micro-batch", "Step s, plan", "measured", "error", "MB, plan", "measured", "error")
    paragraphs, errors = [], []
    for workload in [WORKLOADS[0].shrunk()] if quick else WORKLOADS:
        trials, chosen = try_layouts(workload, work, count_rounds(quick, 1))
        best = min(trials, key=lambda name: trials[name].seconds.median)
        slowdown = trials[chosen].seconds.median / trials[best].seconds.median
        errors += [trial.errors for trial in trials.values()]
        paragraphs += [
            f"**{workload.name}**: {workload}; {workload.batch_size} sequences a step.",
            table((*header, "Bubble, plan", "measured"), [(name, *trial.cells()) for name, trial in trials.items()]),
            f"Chosen for two workers: {chosen.lower()}, at {slowdown:.2f}x the step of the best ({best.lower()}).",
        ]
    time_error, memory_error = (max(column, key=abs) for column in zip(*errors, strict=True))
    return section(
        "Planner",
        "One thread a worker, eager. Memory is the resident peak of the largest worker. "
        f"The worst errors are {time_error:+.0%} in step time and {memory_error:+.0%} in memory.",
        *paragraphs,
        torchtitan_table(),
        planning_time_table(LARGE_PLANS[:1] if quick else LARGE_PLANS, work),
    )
