import getpass
import os
import re
import socket
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import pytest

from argonne.planner.hardware import Hardware, parse_hardware
from tools.bench import ours
from tools.bench.measure import PEERS, ROOT, BenchError, run_command
from tools.bench.train import Result, our_options
from tools.gpu_report import __main__ as command
from tools.gpu_report import tasks
from tools.gpu_report.curves import Curve, Curves, train_curve
from tools.gpu_report.node import Node
from tools.gpu_report.race import Race
from tools.gpu_report.redact import redact
from tools.gpu_report.tasks import Outcome, Task

CPU = Hardware("cpu", "CPU", (16 * 10**9,), 2, False)
H100 = parse_hardware("H100")
PRECISIONS = ("fp32", "bf16", "fp8")


def cells(text, first):
    line = next(line for line in text.splitlines() if line.startswith(f"| {first} "))
    return [cell.strip() for cell in line.split("|")[2:-1]]


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        (f'File "{ROOT}/argonne/check.py", line 3', 'File "argonne/check.py", line 3'),
        ('File "/home/Ada King/env/lib/site-packages/torch/nn.py"', 'File "torch/nn.py"'),
        ("see /home/Ada King/runs/rank0.log", "see .../rank0.log"),
        ("--data /scratch/secret-project/ids.parquet", "--data .../ids.parquet"),
        ("in /home/Ada King", "in .../<user>"),
        ("no /tmp/torchinductor_ada", "no .../torchinductor_<user>"),
        ("gpu-07:12:34 [0] NCCL WARN gpu-07.lab.example", "<host>:12:34 [0] NCCL WARN <host>"),
        ("10.1.2.3<4000> and fe80::a00:27ff:fe4e:66a1", "<address><4000> and <address>"),
        ("adamw at 12:30:01, 3 GB/s, torch 2.13.0", "adamw at 12:30:01, 3 GB/s, torch 2.13.0"),
    ],
)
def test_paths_names_and_addresses_are_redacted(text, redacted, monkeypatch):
    monkeypatch.setenv("HOME", "/home/Ada King")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu-07.lab.example")
    assert redact(text) == redacted


@pytest.mark.parametrize(
    ("gpu", "host", "slots"), [(80, 500, 6), (24, 500, 2), (8, 500, 1), (80, 40, 3), (141, 500, 8)]
)
def test_tasks_side_by_side_fit_the_memory_and_the_cores(gpu, host, slots, monkeypatch):
    monkeypatch.setattr(tasks, "host_memory", lambda: host * 10**9)
    assert tasks.count_slots(replace(H100, memory=(gpu * 10**9,), cores=8)) == slots


def test_the_race_shows_speeds_targets_and_what_fell_back(tmp_path):
    race = Race(H100, PRECISIONS, tmp_path, quick=False)
    fell_back = ("step 1: training goes on without CUDA graphs: capture failed",)
    outcomes = [
        *(Outcome(Result(1.0, 40 * 10**9)), Outcome(Result(1.1, 30 * 10**9))),
        *(Outcome(Result(1.0)), Outcome(error="no fp8")),
        *(Outcome(Result(1.0, notes=fell_back)), Outcome(Result(1.1))),
        Outcome(Result(0.005)),
    ]
    names = [task.name for task in race.timed_tasks()]
    text = race.describe(dict(zip(names, outcomes, strict=False)))
    assert cells(text, "1b, micro-batch 8, bf16") == ["131,072", "119,156", "1.10x", "1.05x: met", "40.0", "30.0"]
    assert cells(text, "1b, micro-batch 8, fp8")[:4] == ["131,072", "failed", "", "1.05x: unknown"]
    assert cells(text, "1b, micro-batch 2, bf16")[2:4] == ["1.10x", "1.20x: missed"]
    assert cells(text, "10m, micro-batch 32, bf16")[:4] == ["3,276,800", "not run", "", "2,500,000 tokens/s: met"]
    assert f"1b, micro-batch 2, bf16: {fell_back[0]}" in text


def test_a_curve_is_compared_with_the_first(tmp_path):
    outcomes = {
        "loss curve (fp32)": Outcome(Curve({4: 3.0, 8: 2.0, 12: 1.0}, ())),
        "loss curve (bf16)": Outcome(error="no bf16"),
        "loss curve (fp8)": Outcome(Curve({4: 3.0, 8: 2.5, 12: None}, ())),
    }
    text = Curves(CPU, PRECISIONS, tmp_path, quick=True).describe(outcomes)
    assert cells(text, 8) == ["2.0000", "failed", "2.5000 (+0.5000)"]
    assert cells(text, 12)[2].startswith("nan")


@pytest.mark.parametrize(("words", "message"), [([], "finds no GPU"), (["--out", "no/such/folder.md"], "be written")])
def test_what_cannot_work_is_refused_at_once(words, message, monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(command, "detect", lambda device: CPU)
    with pytest.raises(SystemExit, match="2"):
        command.main(words)
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_task_that_fails_dies_or_hangs_costs_only_itself(tmp_path):
    pid_file = tmp_path / "pid"
    hang = (
        "import os, sys, time; os.setsid();"
        f"print(os.getpid(), file=open({str(pid_file)!r}, 'w'), flush=True);"
        "print('compiling a kernel', file=sys.stderr, flush=True); time.sleep(600)"
    )
    listed = [
        Task("hangs", partial(run_command, [sys.executable, "-c", hang]), timeout=8),
        Task("raises", partial(int, "x")),
        Task("dies", partial(os._exit, 1)),
        Task("versions", partial(str, "all is well")),
    ]
    report = command.Report(tmp_path / "report.md", [], [Node(CPU)], len(listed))
    report.run(listed, slots=2)
    text = report.path.read_text()
    assert "4 of 4 tasks ended" in text and "3 failed" in text and "all is well" in text
    assert re.search(r"Failed: hangs\n\n````text\nIt was stopped after 8 s.*\ncompiling a kernel", text, re.DOTALL)
    assert "ValueError: invalid literal" in text and "Its process died." in text
    assert str(tmp_path) not in text
    assert not psutil.pid_exists(int(pid_file.read_text()))


@pytest.mark.slow
def test_a_run_that_could_not_compile_says_why(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    options, _ = Curves(CPU, ("fp32",), tmp_path, quick=True).shared_tasks()[0].function.args
    with pytest.raises(BenchError, match=r"without compiling: torch\.compile is turned off"):
        train_curve(options | {"compile": True}, tmp_path)


@pytest.mark.slow
def test_our_compiling_tasks_are_planned_to_fit_their_share_of_a_gpu(tmp_path):
    for task in Race(H100, PRECISIONS, tmp_path, quick=False).shared_tasks()[::2]:
        options = our_options(*task.function.args) | {"hardware": "H100", "device": None}
        plan = ours.plan(options, tmp_path)
        assert plan["peak_memory"][0] < tasks.TASK_MEMORY, task.name


@pytest.mark.slow
def test_the_rehearsal_fills_every_part(tmp_path):
    if PEERS not in os.environ and not (ROOT / ".venv-peers").exists():
        pytest.skip("needs the peers' environment")
    out = tmp_path / "report.md"
    words = [sys.executable, "-m", "tools.gpu_report", "--quick", "--out", out]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    text = out.read_text()
    assert done.returncode == 0, text
    assert "not run" not in text and "cases match" in text and "torchtitan 0.2.2" in text
    assert len(re.findall(r"\| +[\d.]+x \|", text)) == 4
    first, last = (float(cells(text, step)[2].split()[0]) for step in (4, 12))
    assert last < first
    assert str(Path.home()) not in text and str(ROOT) not in text
