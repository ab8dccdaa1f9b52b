"""`python -m tools.gpu_report`: run the tasks, and write the report anew as each one ends."""

import argparse
import os
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from argonne.console import format_duration
from argonne.errors import UserError
from argonne.files import cache_folder, write_text
from argonne.planner.hardware import detect
from tools.bench.table import section, table
from tools.gpu_report.curves import Curves
from tools.gpu_report.node import Node
from tools.gpu_report.race import Race
from tools.gpu_report.redact import quote
from tools.gpu_report.tasks import Outcomes, Task, count_slots, run_tasks


@dataclass
class Report:
    path: Path
    preface: list[str]
    parts: list[Node | Race | Curves]
    task_count: int
    outcomes: Outcomes = field(default_factory=dict)
    began: float = field(default_factory=time.monotonic)

    @property
    def errors(self) -> dict[str, str]:
        return {name: outcome.error for name, outcome in self.outcomes.items() if outcome.error}

    def run(self, tasks: list[Task], slots: int) -> None:
        for name, outcome in run_tasks(tasks, slots):
            self.outcomes[name] = outcome
            self.write()
            status = "FAILED" if outcome.error else "done"
            print(f"[{len(self.outcomes)}/{self.task_count}] {name}: {status}", file=sys.stderr, flush=True)

    def write(self) -> None:
        elapsed = format_duration(time.monotonic() - self.began)
        summary = f"{len(self.outcomes)} of {self.task_count} tasks ended in {elapsed}, and {len(self.errors)} failed."
        paragraphs = ["# Argonne's GPU report", summary, *self.preface]
        paragraphs += [part.describe(self.outcomes) for part in self.parts]
        paragraphs += [section(f"Failed: {name}", quote(error)) for name, error in self.errors.items()]
        times = [(name, f"{outcome.seconds:.0f}") for name, outcome in self.outcomes.items()]
        paragraphs.append(section("Where the time went", table(("Task", "Seconds"), times)))
        write_text(self.path, "\n\n".join(paragraphs) + "\n")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_report", description="Report on the first visible GPU.")
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"), help="default: %(default)s")
    parser.add_argument("--quick", action="store_true", help="rehearse at tiny sizes, on the CPU if there is no GPU")
    options = parser.parse_args(argv)
    if options.out.is_dir() or not os.access(options.out.parent, os.W_OK):
        parser.error(f"{options.out} can't be written. Give --out a file in a folder that exists.")

    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible.partition(",")[0]
    os.environ.pop("TORCHINDUCTOR_CACHE_DIR", None)  # the race's caches must be those in `work`
    try:
        hardware = detect("auto")
    except UserError as error:
        parser.error(str(error))
    if hardware.kind == "cpu" and not options.quick:
        parser.error("torch finds no GPU. With --quick the report is rehearsed on the CPU.")

    preface = []
    if options.quick:
        preface.append("**A rehearsal**: the sizes are tiny, only `check` compiles, and the speeds mean nothing.")
    precisions: tuple[str, ...] = ("fp32", "bf16", "fp8")
    if hardware.kind == "cuda" and not hardware.fp8:
        precisions = ("fp32", "bf16")
        preface.append("This GPU has no fp8, so that is left out.")

    work = cache_folder() / "gpu-report"  # kept, for what the contestants compile
    work.mkdir(parents=True, exist_ok=True)
    node = Node(hardware)
    race = Race(hardware, precisions, work, options.quick)
    curves = Curves(hardware, precisions, work, options.quick)
    shared = [*node.shared_tasks(), *curves.shared_tasks(), *race.shared_tasks()]  # the longest first
    timed = race.timed_tasks()

    report = Report(options.out, preface, [node, race, curves], len(shared) + len(timed))
    report.write()
    print(f"Writing {options.out} as each of {report.task_count} tasks ends.", file=sys.stderr)
    try:
        report.run(shared, count_slots(hardware))
        race.forget_autotuning()
        report.run(timed, slots=1)
    except KeyboardInterrupt:
        print(f"Stopped. {options.out} has the tasks that had ended.", file=sys.stderr)
        return 130
    print(f"The report is {options.out}.", file=sys.stderr)
    return 1 if report.errors else 0


if __name__ == "__main__":
    sys.exit(main())
