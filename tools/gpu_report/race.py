"""The report's race: `train` against torchtitan, each beside the target that it should reach."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from argonne.planner.hardware import Hardware, default_threads
from tools.bench.gpu import Match
from tools.bench.machine import MatmulPeak
from tools.bench.table import section, table
from tools.bench.train import Mode, Setup, run_mode
from tools.bench.workloads import Workload, generated_ids
from tools.gpu_report.redact import quote
from tools.gpu_report.tasks import Outcomes, Task, value_of, why_missing


@dataclass(frozen=True)
class Target:
    """The least that we should reach on an H100 or an H200: a ratio to torchtitan, or else a speed."""

    ratio: float = 0.0
    tokens_per_second: float = 0.0

    def judge(self, ours: float | None, theirs: float | None) -> str:
        goal = f"{self.ratio:.2f}x" if self.ratio else f"{self.tokens_per_second:,.0f} tokens/s"
        if ours is None or (self.ratio and theirs is None):
            return f"{goal}: unknown"
        least = max(self.tokens_per_second, self.ratio * (theirs or 0))
        return f"{goal}: {'met' if ours >= least else 'missed'}"


TARGETS = {
    Match("1b", 64, 8, "bf16"): Target(ratio=1.05),
    Match("1b", 64, 8, "fp8"): Target(ratio=1.05),
    Match("1b", 64, 2, "bf16"): Target(ratio=1.2),
    Match("10m", 32, 32, "bf16", optimizer="muon", log_every=40): Target(tokens_per_second=2.5e6),
}
_WARMUP = 3
_STEPS = 5
_METHOD = (
    f"Each contestant ran alone, on random ids. A speed is the median of {_STEPS} timings, after {_WARMUP} to warm up. "
    "Both use AdamW, except that our `10m` has its preset's Muon. torchtitan's Qwen3 runs in a bare loop, with its "
    "weights, gradients and AdamW in bf16, where ours are in fp32. The targets are for an H100 or an H200."
)
_HEADER = ("", "Tokens/s", "torchtitan's", "Ratio", "Target", "Peak GB", "torchtitan's")


@dataclass(frozen=True)
class Race:
    hardware: Hardware
    precisions: tuple[str, ...]
    work: Path
    quick: bool

    @property
    def matches(self) -> list[Match]:
        return [match for match in TARGETS if match.precision in self.precisions]

    def shared_tasks(self) -> list[Task]:
        """Each contestant fills its compile cache."""
        tasks = []
        for match in self.matches:
            workload = one_layer(match.workload(1, self.quick), match.micro_batch_size)
            generated_ids(workload.config.vocab_size, self.work)  # here, or the tasks would write them all at once
            setup = self._setup(match, warmup=1, steps=1, log_every=1)
            for mode in match.modes(self.quick):
                tasks.append(Task(f"compiling {_name(match, mode)}", partial(run_mode, mode, workload, setup)))
        return tasks

    def timed_tasks(self) -> list[Task]:
        tasks = []
        for match in self.matches:
            workload = match.workload(1, self.quick)
            log_every = min(match.log_every, 2) if self.quick else match.log_every
            setup = self._setup(match, _WARMUP, _STEPS, log_every)
            for mode in match.modes(self.quick):
                tasks.append(Task(_name(match, mode), partial(run_mode, mode, workload, setup)))
        return tasks

    def forget_autotuning(self) -> None:
        """Inductor picks among a kernel's configurations by timing them, which it must do again with the GPU idle."""
        for choice in self.work.rglob("*.best_config"):
            choice.unlink()

    def describe(self, outcomes: Outcomes) -> str:
        rows = [self._row(match, outcomes) for match in self.matches]
        notes = []
        for match in self.matches:
            our_mode, _ = match.modes(self.quick)
            result = value_of(outcomes, _name(match, our_mode))
            if result:
                notes += [f"{match}: {note}" for note in result.notes]
        plans = ["Our plans and events:", quote("\n".join(notes))] if notes else []
        return section("Against torchtitan", _METHOD, table(_HEADER, rows), *plans)

    def _row(self, match: Match, outcomes: Outcomes) -> tuple[str, ...]:
        tokens = match.workload(1, self.quick).tokens
        speeds: list[float | None] = []
        speed_cells = []
        memory_cells = []
        for mode in match.modes(self.quick):
            name = _name(match, mode)
            result = value_of(outcomes, name)
            if result is None:
                speeds.append(None)
                speed_cells.append(why_missing(outcomes, name))
                memory_cells.append("")
            else:
                speeds.append(tokens / result.step_seconds)
                speed_cells.append(f"{speeds[-1]:,.0f}")
                memory_cells.append(f"{result.memory / 1e9:.1f}")
        ours, theirs = speeds
        ratio = f"{ours / theirs:.2f}x" if ours and theirs else ""
        return str(match), *speed_cells, ratio, TARGETS[match].judge(ours, theirs), *memory_cells

    def _setup(self, match: Match, warmup: int, steps: int, log_every: int) -> Setup:
        threads = 1 if self.quick else default_threads(self.hardware, 1)
        unmeasured = MatmulPeak({}, [], self.hardware.bf16)  # it chooses a precision, and each match has its own
        device = self.hardware.kind
        return Setup(device, 1, threads, match.micro_batch_size, warmup, steps, unmeasured, self.work, log_every)


def one_layer(workload: Workload, micro_batch_size: int) -> Workload:
    """Both contestants compile one graph for all their layers, so one layer fills the cache, in far less memory."""
    return replace(workload, config=replace(workload.config, n_layer=1), batch_size=micro_batch_size)


def _name(match: Match, mode: Mode) -> str:
    return f"{mode.who} ({match})"
