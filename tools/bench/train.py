"""Training speed and memory against the peers, each in every mode that might be its best."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from argonne.checkpoint.logs import read_log
from argonne.training.run_dir import RunState
from tools.bench import ours
from tools.bench.machine import MatmulPeak, measure_matmul
from tools.bench.measure import BenchError, cores, count_rounds, in_turns, run_job
from tools.bench.table import Figure, ratio, section, table
from tools.bench.workloads import CLASSIC, MODERN, Workload

US = "Argonne"


@dataclass(frozen=True)
class Mode:
    who: str
    compile: bool
    chunked: bool = False  # LitGPT's head and loss in chunks
    accumulate: bool = False  # in the micro-batches that our planner picks, but at least two
    micro_batch_size: int | None = None  # this one, and no smaller
    precision: str | None = None  # in place of the machine's fastest
    experts: str | None = None  # transformers' `experts_implementation`
    optimizer: str = "adamw"  # ours; the peers have only AdamW

    def __str__(self) -> str:
        details = ", chunked loss" * self.chunked + ", micro-batches" * self.accumulate
        details += f", {self.experts} experts" if self.experts else ""
        return f"{self.who}, {'compiled' if self.compile else 'eager'}{details}"


MODES = (
    Mode("transformers", compile=True),
    Mode("LitGPT", compile=True, chunked=True),
    Mode(US, compile=True),
    Mode("LitGPT", compile=True),
    Mode("transformers", compile=False),
    Mode("LitGPT", compile=False, chunked=True),
    Mode(US, compile=False),
    Mode("LitGPT", compile=False, chunked=True, accumulate=True),
    Mode(US, compile=False, accumulate=True),
    Mode("LitGPT", compile=True, chunked=True, accumulate=True),
    Mode(US, compile=True, accumulate=True),
)


@dataclass(frozen=True)
class Setup:
    device: str
    workers: int
    threads: int  # for each worker
    micro_batch_size: int  # the largest that a peer tries
    warmup: int
    steps: int  # timed, after the warm-up
    matmul: MatmulPeak
    work: Path
    log_every: int = 1  # counts as one step above. `train` logs whole milliseconds, too coarse for a short step


@dataclass(frozen=True)
class Result:
    step_seconds: float
    memory: int = 0  # on a CPU, above the process after its imports
    notes: tuple[str, ...] = ()  # our plan and our events


def our_options(mode: Mode, workload: Workload, setup: Setup) -> dict:
    steps = (setup.warmup + setup.steps) * setup.log_every
    options = workload.options(setup.work, steps) | {
        "log_every": setup.log_every,
        "optimizer": mode.optimizer,
        "device": setup.device,
        "threads": setup.threads,
        "precision": mode.precision or setup.matmul.precision,
        "compile": mode.compile,
    }
    if setup.device == "cpu":  # on GPUs the plan is part of what is measured
        options |= {"workers": setup.workers, "micro_batch_size": None if mode.accumulate else setup.micro_batch_size}
    return options | ({"micro_batch_size": mode.micro_batch_size} if mode.micro_batch_size else {})


def train_with_notes(options: dict, work: Path) -> tuple[ours.Run, tuple[str, ...]]:
    """One fresh run, with its plan and its events. If it fails, the error has its events and the end of its log."""
    with tempfile.TemporaryDirectory(dir=work) as folder:
        out = Path(folder) / "run"
        try:
            run = ours.train_in(out, options | {"max_restarts": 0}, work)
        except (BenchError, RuntimeError) as error:
            log = out / "logs/rank0.log"
            ending = log.read_text(errors="replace")[-3000:] if log.exists() else ""
            raise BenchError("\n".join([str(error), *_notes(out), ending])) from error
        return run, _notes(out)


def _notes(out: Path) -> tuple[str, ...]:
    """The plan as the run ended, and its events, such as CUDA graphs that failed."""
    state = RunState.read(out)
    plan = [state.plan.describe()] if state else []
    events = [f"step {entry['step']}: {entry['detail']}" for entry in read_log(out, "events")]
    return (*plan, *events)


def run_ours(mode: Mode, workload: Workload, setup: Setup) -> Result:
    run, notes = train_with_notes(our_options(mode, workload, setup), setup.work)
    workload.check_parameters(US, run.parameters)
    baseline = run.memory_after_imports if setup.device == "cpu" else 0
    step_seconds = run.step_seconds(setup.warmup) / setup.log_every
    return Result(step_seconds, run.peak_memory - baseline, notes)


def run_peer(mode: Mode, workload: Workload, setup: Setup) -> Result:
    job: dict[str, Any] = {
        "peer": mode.who,
        "compile": mode.compile,
        "chunked": mode.chunked,
        "shape": workload.shape | {"experts_implementation": mode.experts},
        "batch_size": workload.batch_size,
        "precision": mode.precision or setup.matmul.precision,
        "micro_batch_size": mode.micro_batch_size or setup.micro_batch_size,
        "device": setup.device,
        "workers": setup.workers,
        "warmup": setup.warmup * setup.log_every,
        "steps": setup.steps * setup.log_every,
    }
    while True:
        try:
            result = run_peer_job("tools.bench.jobs.peer_training", job, setup.threads, setup.work)
            break
        except BenchError as error:
            if "out of memory" not in str(error) or mode.micro_batch_size or job["micro_batch_size"] == 1:
                raise
            job["micro_batch_size"] //= 2
    workload.check_parameters(mode.who, result["parameters"])
    return Result(result["step_seconds"], result["memory"])


def run_mode(mode: Mode, workload: Workload, setup: Setup) -> Result:
    if mode.accumulate:
        planned = ours.plan(our_options(mode, workload, setup), setup.work)["micro_batch_size"]
        mode = replace(mode, micro_batch_size=min(planned, workload.batch_size // 2))
    return (run_ours if mode.who == US else run_peer)(mode, workload, setup)


def run_peer_job(module: str, job: dict, threads: int, work: Path) -> dict:
    """What a peer compiles is kept for the next round, as ours is."""
    return run_job(module, job, peer=True, threads=threads, env={"TORCHINDUCTOR_CACHE_DIR": work / "peers-compiled"})


def contest(modes: tuple[Mode, ...], run: Callable[[Mode], Result], rounds: int) -> dict[Mode, list[Result]]:
    """Every mode runs in every round: one slow minute must not decide which is a contestant's best."""
    results = in_turns({mode: partial(run, mode) for mode in modes}, rounds)
    return dict(sorted(results.items(), key=lambda item: str(item[0])))


def compare(workload: Workload, setup: Setup, quick: bool) -> str:
    modes = tuple(
        mode for mode in MODES if not (quick and mode.compile) and (setup.device == "cpu" or not mode.accumulate)
    )
    rounds = count_rounds(quick, 3 if setup.device == "cpu" else 1)
    results = contest(modes, partial(run_mode, workload=workload, setup=setup), rounds)
    speed = {mode: Figure([workload.tokens / run.step_seconds for run in runs]) for mode, runs in results.items()}
    memory = {mode: Figure([run.memory / 1e6 for run in runs]) for mode, runs in results.items()}
    fastest = max((speed[mode] for mode in modes if mode.who != US), key=lambda figure: figure.median)
    leanest = min((memory[mode] for mode in modes if mode.who != US), key=lambda figure: figure.median)
    peak_tokens = setup.workers * setup.matmul.peaks[setup.matmul.precision] / workload.flops * workload.tokens
    rows = [
        (
            mode,
            f"{speed[mode]:,.0f}",
            ratio(speed[mode], fastest),
            f"{speed[mode].median / peak_tokens:.0%}",
            f"{memory[mode]:,.0f}",
            ratio(memory[mode], leanest),
        )
        for mode in results
    ]
    header = ("", "Tokens/s", "To fastest peer", "Of matmul peak", "Peak MB", "To leanest peer")
    return f"**{workload.name}**: {workload}; {workload.batch_size} sequences a step.\n\n{table(header, rows)}"


def run(work: Path, quick: bool) -> str:
    matmul = measure_matmul("cpu", cores(), quick)
    setup = Setup("cpu", 1, cores(), CLASSIC.batch_size, warmup=1, steps=3, matmul=matmul, work=work)
    return section(
        "Training",
        f"AdamW, no dropout, one process with {cores()} threads, the whole batch at once unless it says micro-batches. "
        f"{matmul} Memory is the resident peak above the process after its imports.",
        *(compare(workload.shrunk() if quick else workload, setup, quick) for workload in (CLASSIC, MODERN)),
    )
