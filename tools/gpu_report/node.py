"""The report's part on the node: its hardware and versions, and `argonne check`."""

import os
import platform
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import argonne
from argonne.planner.hardware import Hardware
from tools.bench import machine
from tools.bench.measure import ROOT, BenchError, run_command
from tools.bench.table import section
from tools.gpu_report.redact import quote
from tools.gpu_report.tasks import Outcomes, Task, value_of, why_missing

_VERSIONS = "versions"
_CHECK = "check"
_TORCH_BUILD = "import torch; print(torch.version.cuda or torch.version.hip, torch.backends.cudnn.version(), sep=', ')"
_QUERIES = {
    "Commit": ["git", "describe", "--always", "--dirty"],
    "CUDA, cuDNN": [sys.executable, "-c", _TORCH_BUILD],
    "Driver, power limit": ["nvidia-smi", "--query-gpu=driver_version,power.limit", "--format=csv,noheader"],
}


@dataclass(frozen=True)
class Node:
    hardware: Hardware

    def shared_tasks(self) -> list[Task]:
        check = Task(_CHECK, partial(run_check, self.hardware.kind), timeout=900)
        return [check, Task(_VERSIONS, describe_versions)]

    def describe(self, outcomes: Outcomes) -> str:
        versions = value_of(outcomes, _VERSIONS) or f"Versions: {why_missing(outcomes, _VERSIONS)}"
        hardware = section("Hardware and versions", quote(f"{self.hardware.describe()}\n{versions}"))
        output = value_of(outcomes, _CHECK)
        if output is None:
            return f"{hardware}\n\n{section('Check', f'`argonne check`: {why_missing(outcomes, _CHECK)}.')}"
        method = "`argonne check` ran beside other tasks, so its matmul speeds may be low."
        return f"{hardware}\n\n{section('Check', method, quote(output))}"


def describe_versions() -> str:
    lines = [f"Argonne {argonne.__version__}, Python {platform.python_version()}, {platform.system()}"]
    for title, command in _QUERIES.items():
        try:
            answer = run_command(command).stdout.strip().partition("\n")[0]
        except (BenchError, OSError):
            answer = "unknown"
        lines.append(f"{title}: {answer}")
    return "\n".join([*lines, machine.describe()])


def run_check(device: str) -> str:
    """What `check` prints. If it fails or is stopped, the error has all that, and a traceback from each worker."""
    command = [sys.executable, "-m", "argonne.check", "--device", device]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"TMPDIR": folder}  # where it keeps its workers' logs
        done = subprocess.run(
            command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        if done.returncode:
            tracebacks = map(_first_traceback, sorted(Path(folder).glob("*/rank*.log")))
            distinct = dict.fromkeys(tracebacks)
            raise BenchError("\n".join([done.stdout, *distinct]))
    return done.stdout


def _first_traceback(log: Path) -> str:
    _, start, rest = log.read_text(errors="replace").partition("Traceback")
    return start + rest[:6000]
