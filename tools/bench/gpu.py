"""The training comparison on every GPU of this machine. `--quick` rehearses it on two CPU workers if there is none."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from argonne.model.config import ArgonneConfig
from argonne.planner.hardware import detect
from argonne.settings.flags import only
from argonne.settings.presets import preset
from tools.bench.machine import measure_matmul
from tools.bench.measure import BenchError, cores, count_rounds
from tools.bench.table import Figure, ratio, section, table
from tools.bench.train import US, Mode, Setup, compare, contest, run_mode
from tools.bench.workloads import Workload, shape

# Batches are for each device. GPT-2's vocabulary is rounded up to a multiple of 64, which the peers' kernels want.
WORKLOADS = (
    Workload("GPT-2 124M", shape("classic", 12, 12, 768, 1024, 50304, tie_embeddings=True), batch_size=64),
    Workload("argonne-1", shape("classic", 12, 12, 1296, 2048, 12000), batch_size=32),
    Workload("Modern 1B", shape("modern", 22, 32, 2048, 2048, 32768, n_kv_head=4, mlp_width=5632), batch_size=32),
)


@dataclass(frozen=True)
class Match:
    """Argonne and torchtitan on a preset's shape, at one micro-batch and in one precision."""

    preset: str
    batch_size: int  # for each device
    micro_batch_size: int
    precision: str
    optimizer: str = "adamw"  # ours
    log_every: int = 1

    def __str__(self) -> str:
        return f"{self.preset}, micro-batch {self.micro_batch_size}, {self.precision}"

    def workload(self, workers: int, quick: bool) -> Workload:
        config = ArgonneConfig(**only(ArgonneConfig, preset(self.preset)))
        workload = Workload(self.preset, config, self.batch_size * workers)
        return workload.shrunk() if quick else workload

    def modes(self, quick: bool) -> tuple[Mode, Mode]:
        """Ours, and then torchtitan's."""
        theirs = Mode("torchtitan", not quick, micro_batch_size=self.micro_batch_size, precision=self.precision)
        return replace(theirs, who=US, optimizer=self.optimizer), theirs


MATCHES = (
    Match("1b", 64, 8, "bf16"),
    Match("1b", 64, 8, "fp8"),
    Match("1b", 64, 2, "bf16"),
    Match("1b", 64, 2, "fp8"),
    Match("1b", 64, 1, "bf16"),
    Match("125m", 64, 16, "bf16"),
    Match("125m", 64, 2, "bf16"),
    Match("10m", 32, 32, "bf16", log_every=40),
)


def against_torchtitan(setup: Setup, quick: bool) -> str:
    has_fp8 = setup.device == "cpu" or detect("cuda").fp8
    rows = []
    for match in MATCHES[1:3] if quick else MATCHES:
        if match.precision == "fp8" and not has_fp8:
            continue
        workload = match.workload(setup.workers, quick)
        own_setup = replace(setup, log_every=match.log_every)
        cells = _match(match.modes(quick), workload, own_setup, count_rounds(quick, 1))
        rows.append((match.preset, match.micro_batch_size, match.precision, *cells))
    return table(("Preset", "Micro-batch", "Precision", "Tokens/s", "torchtitan's", "Ratio"), rows)


def _match(modes: tuple[Mode, ...], workload: Workload, setup: Setup, rounds: int) -> tuple[str, str, str]:
    try:
        results = contest(modes, partial(run_mode, workload=workload, setup=setup), rounds)
    except BenchError as error:
        if "out of memory" not in str(error):
            raise
        return "out of memory", "", ""
    ours, theirs = (Figure([workload.tokens / run.step_seconds for run in results[mode]]) for mode in modes)
    return f"{ours:,.0f}", f"{theirs:,.0f}", ratio(ours, theirs)


def run(work: Path, quick: bool) -> str:
    gpus = measure_matmul("cpu", 1, True).gpus
    if not gpus and not quick:
        raise BenchError("torch finds no GPU. With --quick this suite is rehearsed on the CPU.")
    device, workers = ("cuda", len(gpus)) if gpus else ("cpu", 2)
    threads = max(1, cores() // workers)
    matmul = measure_matmul(device, threads, quick)
    tables = []
    for workload in WORKLOADS:
        setup = Setup(device, workers, threads, workload.batch_size, 3, 2 if quick else 8, matmul, work)
        workload = replace(workload, batch_size=workload.batch_size * workers)
        tables.append(compare(workload.shrunk() if quick else workload, setup, quick))
    tables += [
        "**Against torchtitan**, at the same micro-batch. It keeps its weights, gradients and AdamW in bf16.",
        against_torchtitan(setup, quick),
    ]
    devices = ", ".join(f"{count} x {name}" for name, count in Counter(gpus).items()) or "No GPU: two CPU workers"
    method = "The peers run as replicas, on the largest micro-batch that fits. Argonne runs on its own plan."
    return section("Training on GPUs", f"{devices}. AdamW, no dropout. {matmul} {method}", *tables)
