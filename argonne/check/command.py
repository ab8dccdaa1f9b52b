"""`argonne check`: train a tiny model under every layout and speed-up, and compare each with one plain process."""

import shutil
import tempfile
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from argonne.check.job import PLAIN, CheckJob, Speeds, Variant, tiny_workload
from argonne.cli import parse
from argonne.console import format_duration, log, plural, printable
from argonne.launch.supervisor import run_workers
from argonne.planner.hardware import Hardware, default_threads, detect
from argonne.planner.partition import split_model
from argonne.planner.plan import Plan, Precision, stages_per_worker
from argonne.planner.search import why_no_cuda_graphs, why_no_fp8, why_no_schedule
from argonne.planner.workload import Workload
from argonne.training.heartbeat import Message

REST = "the workers that the other degrees leave"

# The table's rows and its columns, as fields of a `Plan`. What the devices or a layout don't allow is left out.
LAYOUTS: dict[str, dict[str, Any]] = {
    "each device alone": {},
    "replicas": {"dp": REST},
    "FSDP": {"dp": REST, "fsdp": True},
    "gpipe": {"pp": REST, "schedule": "gpipe"},
    "1f1b": {"pp": REST, "schedule": "1f1b"},
    "interleaved": {"pp": REST, "schedule": "interleaved"},
    "zero-bubble": {"pp": REST, "schedule": "zero-bubble"},
    "zero-bubble-v": {"pp": REST, "schedule": "zero-bubble-v"},
    "1f1b x replicas": {"pp": 2, "dp": REST},
    "1f1b x FSDP": {"pp": 2, "dp": REST, "fsdp": True},
    "FSDP in pairs": {"dp": REST, "fsdp": True, "fsdp_group": 2},
    "tp x replicas": {"tp": 2, "dp": REST},
    "cp x replicas": {"cp": 2, "dp": REST},
    "ep x replicas": {"ep": 2, "dp": REST},
    "document masks": {},
    "sliding windows": {},
    "1f1b with both": {"pp": REST, "schedule": "1f1b"},
    "1f1b, --arch fast": {"pp": REST, "schedule": "1f1b"},
}
VARIANTS = {
    "1f1b, --arch fast": Variant(fast=True),
    "document masks": Variant(documents=True),
    "sliding windows": Variant(windows=True),
    "1f1b with both": Variant(documents=True, windows=True),
}
SPEEDUPS: dict[str, dict[str, Any]] = {  # the precision is `train`'s default unless it is given
    "fp32": {"precision": "fp32"},
    "fp32, graphs": {"precision": "fp32", "cuda_graphs": True},
    "{precision}": {},
    "+ compile": {"compile": True},
    "+ graphs": {"compile": True, "cuda_graphs": True},
    "+ fp8": {"compile": True, "cuda_graphs": True, "precision": "fp8"},
}
_NOT_WITH_VARIANTS = ("{precision}", "+ fp8")  # each would compile the same attention again
TOLERANCES = {"fp32": 1e-3, "fp16": 0.02, "bf16": 0.08, "fp8": 0.3}

_WORKER = "argonne.check.worker"
_HANG_SECONDS = 300


@dataclass(frozen=True)
class Flags:
    """Test this machine: train a tiny model under every layout and speed-up, and time the matmuls and the links."""

    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""


@dataclass
class Case:
    """A cell of the table."""

    layout: str
    speedup: str
    plan: Plan
    variant: Variant
    text: str = "not run"
    note: str = ""
    failed: bool = False

    def record(self, error: float, fallbacks: dict[str, str]) -> None:
        tolerance = TOLERANCES[self.plan.precision]
        if not error <= tolerance:
            self.text, self.failed = "MISMATCH", True
            self.note = f"the error is {error:.2g}, and {self.plan.precision} allows {tolerance:g}"
        elif fallbacks:
            self.text = "fell back"
            self.note = "; ".join(f"it matches, but {name} went off: {why}" for name, why in fallbacks.items())
        else:
            self.text = f"ok {error:.0e}"


@dataclass
class Check:
    """Runs the cases in one set of workers, and prints each row when it is complete."""

    hardware: Hardware
    workers: int
    cases: list[Case]
    done: int = 0  # the cases that have ended
    speeds: list[Speeds] = field(default_factory=list)

    def run(self, logs: Path) -> None:
        """After a crash or a hang, new workers go on from the next layout."""
        print(self._line("", {case.speedup: case.speedup for case in self.cases}), flush=True)
        while True:
            remaining = [(case.plan, case.variant) for case in self.cases[self.done :]]
            job = asdict(CheckJob(self.hardware, remaining))
            failure = run_workers(_WORKER, job, self.workers, logs, _HANG_SECONDS, self._deliver, lambda: False)
            if failure is None or self.speeds:
                return
            note = f"worker {failure.rank} failed: {failure.message}"
            if self.done == len(self.cases):
                print(printable(f"\nThe speeds could not be measured, since {note}"))
                return
            case = self.cases[self.done]
            case.text, case.note, case.failed = "FAILED", note, True
            self._advance(sum(other.layout == case.layout for other in self.cases[self.done :]))

    def _deliver(self, message: Message) -> None:
        if message["kind"] == "speeds":
            self.speeds = [Speeds(**fields) for fields in message["speeds"]]
        else:
            self.cases[self.done].record(message["error"], message["fallbacks"])
            self._advance(1)

    def _advance(self, count: int) -> None:
        layout, self.done = self.cases[self.done].layout, self.done + count
        if all(case.layout != layout for case in self.cases[self.done :]):
            cells = {case.speedup: case.text for case in self.cases if case.layout == layout}
            print(self._line(layout, cells), flush=True)

    def _line(self, title: str, cells: dict[str, str]) -> str:
        columns = dict.fromkeys(case.speedup for case in self.cases)
        return f"{title:<20}" + "".join(f"{cells.get(column, '-'):>14}" for column in columns)


def count_workers(hardware: Hardware) -> int:
    """Every GPU. One GPU is shared by four workers, which is enough for two stages times two replicas."""
    if hardware.kind == "cpu":
        return 4 if hardware.cores >= 4 else 2
    return len(hardware.memory) if len(hardware.memory) > 1 else 4


def list_cases(hardware: Hardware, workers: int) -> list[Case]:
    threads = default_threads(hardware, workers)
    precision: Precision = "bf16" if hardware.bf16 else "fp16" if hardware.kind == "cuda" else "fp32"
    plain = Plan(1, 1, False, "1f1b", (), 2, 1, False, hardware.kind, threads, precision, False)
    cases: dict[tuple[str, str], Case] = {}
    for layout, degrees in LAYOUTS.items():
        variant = VARIANTS.get(layout, PLAIN)
        base = _lay_out(plain, degrees, tiny_workload(workers, variant=variant), workers)
        if base is None:
            continue
        work = tiny_workload(workers, base.ep > 1, variant)
        for speedup, switches in SPEEDUPS.items():
            if variant != PLAIN and speedup in _NOT_WITH_VARIANTS:
                continue
            plan = replace(base, **switches)
            if plan.precision == "fp8" and why_no_cuda_graphs(work, plan, hardware):  # fp8 needs no graphs
                plan = replace(plan, cuda_graphs=False)
            column = speedup.format(precision=precision)
            if _is_allowed(plan, work, hardware):
                cases[layout, column] = Case(layout, column, plan, variant)
    return list(cases.values())


def _lay_out(plain: Plan, degrees: dict[str, Any], work: Workload, workers: int) -> Plan | None:
    """None if the workers are too few for the layout, or don't divide."""

    def with_rest(rest: int) -> Plan:
        fields: dict[str, Any] = {name: rest if value == REST else value for name, value in degrees.items()}
        return replace(plain, **fields)

    rest, left_over = divmod(workers, with_rest(1).workers)
    plan = with_rest(rest)
    repeats_another_row = rest < 2 and REST in degrees.values() and plan.tp * plan.cp == 1
    if left_over or not rest or repeats_another_row or plan.ranks_per_stage % plan.ep:
        return None
    if plan.fsdp_group and (plan.dp == plan.fsdp_group or plan.dp % plan.fsdp_group):
        return None
    stages = split_model(work.config, plan.pp * stages_per_worker(plan.schedule))
    micro_batches = work.batch_size // (plan.dp * plan.micro_batch_size) if plan.pp > 1 else 1
    return replace(plan, cuts=(0, *(parts.stop for parts in stages)), micro_batches=micro_batches)


def _is_allowed(plan: Plan, work: Workload, hardware: Hardware) -> bool:
    if plan.precision == "fp8" and (not hardware.fp8 or why_no_fp8(work)):
        return False
    if why_no_schedule(plan.schedule, hardware):
        return False
    return not (plan.cuda_graphs and why_no_cuda_graphs(work, plan, hardware))


def describe_speeds(speeds: list[Speeds]) -> str:
    lines = []
    for device in speeds:
        matmuls = ", ".join(f"{flops / 1e12:.4g} in {precision}" for precision, flops in device.matmul_flops.items())
        link = "" if device.link is None else f"; {device.link / 1e9:.3g} GB/s to the next"
        lines.append(f"{device.name}: matmul TFLOP/s {matmuls}{link}")
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> int:
    began, hardware = time.monotonic(), detect(parse(Flags, argv, "check").device)
    workers = count_workers(hardware)
    log(f"hardware: {hardware.describe()}")
    if hardware.kind == "cuda" and workers > len(hardware.memory):
        log(f"{workers} workers share the GPU. That tests NCCL's calls, over sockets, and no link.")
    log(f"Training on {workers} workers. A figure is the relative error beside one plain process. Compiling is slow.\n")
    check, logs = Check(hardware, workers, list_cases(hardware, workers)), Path(tempfile.mkdtemp("-argonne-check"))
    check.run(logs)

    notes = [f"{case.layout} ({case.speedup}): {case.note}" for case in check.cases if case.note]
    for paragraph in filter(None, ("\n".join(notes), describe_speeds(check.speeds))):
        print(printable(f"\n{paragraph}"))
    failures = sum(case.failed for case in check.cases) + (not check.speeds)
    if failures:
        print(printable(f"\n{plural(failures, 'check')} failed. The workers' logs are in {logs}."))
        return 1
    shutil.rmtree(logs)
    print(f"\nAll {len(check.cases)} cases match, in {format_duration(time.monotonic() - began)}.")
    return 0
