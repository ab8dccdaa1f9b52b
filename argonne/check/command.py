"""`argonne check`: train a tiny model under every layout and speed-up, and compare each with one plain process."""

import shutil
import tempfile
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from argonne.check.job import PLAIN, CheckJob, Variant, tiny_workload
from argonne.cli import parse
from argonne.console import format_duration, log, plural, printable
from argonne.job.plan import native_precision
from argonne.launch.supervisor import run_workers
from argonne.planner.hardware import Hardware, default_threads, detect
from argonne.planner.partition import split_model
from argonne.planner.plan import Plan, stages_per_worker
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

    @property
    def failed(self) -> bool:
        return self.text in ("MISMATCH", "FAILED")

    def record(self, error: float, fallbacks: dict[str, str]) -> None:
        tolerance = TOLERANCES[self.plan.precision]
        if not error <= tolerance:
            self.text = "MISMATCH"
            self.note = f"the error is {error:.2g}, and {self.plan.precision} allows {tolerance:g}"
        elif fallbacks:
            self.text = "fell back"
            self.note = "; ".join(f"it matches, but {name} went off: {why}" for name, why in fallbacks.items())
        else:
            self.text = f"ok {error:.0e}"


class Check:
    """Runs the cases in one set of workers, and prints each row when it is complete."""

    def __init__(self, cases: list[Case]) -> None:
        self.cases = cases
        self.waiting = deque(cases)
        self.columns = dict.fromkeys(case.speedup for case in cases)
        self.speeds = ""

    def run(self, hardware: Hardware, workers: int, logs: Path) -> None:
        """After a crash or a hang, new workers go on from the next layout."""
        _print_row("", self.columns)
        while True:
            job = asdict(CheckJob(hardware, [(case.plan, case.variant) for case in self.waiting]))
            failure = run_workers(_WORKER, job, workers, logs, _HANG_SECONDS, self._deliver, lambda: False)
            if failure is None or self.speeds:
                return
            note = f"worker {failure.rank} failed: {failure.message}"
            if not self.waiting:
                print(printable(f"\nThe speeds could not be measured, since {note}"))
                return
            case = self.waiting[0]
            case.text = "FAILED"
            case.note = note
            self.waiting = deque(other for other in self.waiting if other.layout != case.layout)
            self._print_layout(case.layout)

    def _deliver(self, message: Message) -> None:
        if message["kind"] == "speeds":
            self.speeds = message["text"]
        elif message["kind"] == "case":
            case = self.waiting.popleft()
            case.record(message["error"], message["fallbacks"])
            if not self.waiting or self.waiting[0].layout != case.layout:
                self._print_layout(case.layout)

    def _print_layout(self, layout: str) -> None:
        cells = {case.speedup: case.text for case in self.cases if case.layout == layout}
        _print_row(layout, (cells.get(column, "-") for column in self.columns))


def _print_row(title: str, cells: Iterable[str]) -> None:
    print(f"{title:<20}" + "".join(f"{cell:>14}" for cell in cells), flush=True)


def count_workers(hardware: Hardware) -> int:
    """Every GPU. One GPU is shared by four workers, which is enough for two stages times two replicas."""
    if hardware.kind == "cpu":
        return 4 if hardware.cores >= 4 else 2
    return len(hardware.memory) if len(hardware.memory) > 1 else 4


def list_cases(hardware: Hardware, workers: int) -> list[Case]:
    threads = default_threads(hardware, workers)
    precision = native_precision(hardware)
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


def main(argv: list[str] | None = None) -> int:
    began = time.monotonic()
    hardware = detect(parse(Flags, argv, "check").device)
    workers = count_workers(hardware)
    log(f"hardware: {hardware.describe()}")
    if hardware.kind == "cuda" and workers > len(hardware.memory):
        log(f"{workers} workers share the GPU. That tests NCCL's calls, over sockets, and no link.")
    log(f"Training on {workers} workers. A figure is the relative error beside one plain process. Compiling is slow.\n")
    cases = list_cases(hardware, workers)
    logs = Path(tempfile.mkdtemp("-argonne-check"))
    check = Check(cases)
    check.run(hardware, workers, logs)

    notes = "\n".join(f"{case.layout} ({case.speedup}): {case.note}" for case in cases if case.note)
    for paragraph in filter(None, (notes, check.speeds)):
        print(printable(f"\n{paragraph}"))
    failures = sum(case.failed for case in cases) + (not check.speeds)
    if failures:
        print(printable(f"\n{plural(failures, 'check')} failed. The workers' logs are in {logs}."))
        return 1
    shutil.rmtree(logs)
    print(f"\nAll {len(cases)} cases match, in {format_duration(time.monotonic() - began)}.")
    return 0
