"""A real `train` command, driven from outside: start it, watch its folder and processes, and see what it leaves."""

import contextlib
import os
import random
import resource
import subprocess
import sys
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from argonne.checkpoint.format import MANIFEST
from argonne.checkpoint.logs import LogEntry, read_log
from argonne.files import TEMPORARY
from argonne.planner.hardware import child_environment
from tools.bench.ours import as_flags

PATIENCE = 180  # seconds, for anything to happen on a busy machine

TINY: dict[str, Any] = {
    "device": "cpu",
    "threads": 1,
    "compile": False,
    "vocab_size": 300,
    "n_layer": 2,
    "n_head": 2,
    "n_embd": 32,
    "block_size": 32,
    "dropout": 0.1,
    "batch_size": 4,
    "micro_batch_size": 2,
    "lr_schedule": "cosine",
    "warmup_steps": 2,
    "log_every": 1,
    "eval_tokens": 256,
}
_TIMINGS = ("elapsed_s", "tokens_per_s", "tflops", "mfu", "peak_memory", "idle")


def made_up_text(path: Path, words: int, seed: int = 0) -> Path:
    generator = random.Random(seed)
    lexicon = ["".join(generator.choices("aeiloprstu", k=generator.randint(2, 6))) for _ in range(200)]
    path.write_text(" ".join(generator.choices(lexicon, k=words)))
    return path


def _is_half_written(path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        if path.is_dir():
            return any(file.stat().st_size for file in path.iterdir()) and not (path / MANIFEST).exists()
        return path.stat().st_size > 0 and not zipfile.is_zipfile(path)  # a zip's directory comes last
    return False


class Run:
    """Its commands write only under `home`, which is also their working folder and so marks their processes."""

    def __init__(self, home: Path, options: Mapping[str, Any]) -> None:
        self.home, self.out = home.resolve(), home.resolve() / "out"
        self.options = {"out": self.out, "cache_dir": self.home / "cache", **options}
        self.users_files: dict[str, str] = {}  # what a user has written in `out`, by name
        (home / "scratch").mkdir(parents=True, exist_ok=True)

    def start(self, limits: Mapping[int, int] = {}, env: Mapping[str, str] = {}, **changes: Any) -> "Run":
        """`limits` are resource limits, such as `{resource.RLIMIT_DATA: bytes}`, which the workers inherit."""
        command = [sys.executable, "-m", "argonne.train", *as_flags(self.options | changes)]
        environment = child_environment() | {"TMPDIR": str(self.home / "scratch"), "OMP_NUM_THREADS": "1", **env}
        with (self.home / "output.txt").open("w") as output:
            self.process = subprocess.Popen(
                command, cwd=self.home, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        for kind, limit in limits.items():
            resource.prlimit(self.process.pid, kind, (limit, limit))
        return self

    def wait(self) -> int:
        return self.process.wait(PATIENCE)

    def wait_until(self, happened: Callable[[], object], pause: float = 0.005) -> bool:
        """False if the command ends first."""
        deadline = time.monotonic() + PATIENCE
        while not happened():
            if self.process.poll() is not None:
                return False
            if time.monotonic() > deadline:
                raise TimeoutError(f"nothing happened in {PATIENCE} s:\n{self.output}")
            time.sleep(pause)
        return True

    def wait_for_step(self, step: int) -> bool:
        """Rows from before a restart don't count."""
        path, since = self.out / "metrics.jsonl", time.time_ns()
        return self.wait_until(lambda: path.exists() and path.stat().st_mtime_ns > since and self.step >= step)

    def workers(self) -> list[psutil.Process]:
        """By rank, and only once all are started."""
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(self.process.pid).children()
            workers = [child for child in children if child.cmdline()[-1:] == ["argonne.launch.worker"]]
            if len(workers) == self.options.get("pp", 1) * self.options.get("dp", 1):
                return sorted(workers, key=lambda worker: os.readlink(f"/proc/{worker.pid}/fd/2"))  # logs/rankN.log
        return []

    @contextlib.contextmanager
    def paused(self) -> Iterator[list[psutil.Process]]:
        """Hold the workers still, so that what is seen in the folder is still so when a signal lands."""
        workers = self.workers()
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.suspend()
                self.wait_until(lambda: worker.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE), 0)  # noqa: B023
        try:
            yield workers
        finally:
            for worker in workers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.resume()

    def during_a_save(self, act: Callable[[list[psutil.Process]], object], mid_write: bool = False) -> bool:
        """Call `act` with the workers while a checkpoint is being saved. False if the run ends first.

        With `mid_write`, some of the checkpoint's bytes are on disk by then, and some are not.
        """

        def saving() -> bool:
            paths = self.out.glob(f".checkpoint_step_*[0-9s]{TEMPORARY}")  # not one that is being pruned
            return any(not mid_write or _is_half_written(path) for path in paths)

        while self.wait_for_step(1) and self.wait_until(saving, pause=0.0002):
            with self.paused() as workers:
                if workers and saving():
                    act(workers)
                    return True
        return False

    def survivors(self, seconds: float = 10) -> list[psutil.Process]:
        """Its processes that are still alive after so long. A killed one takes a moment to go."""
        deadline = time.monotonic() + seconds
        while True:
            alive = [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(self.home)]
            if not alive or time.monotonic() > deadline:
                return alive
            time.sleep(0.02)

    def end(self) -> None:
        for process in self.survivors(0):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        if hasattr(self, "process"):
            self.wait()

    def temporaries(self) -> list[Path]:
        scratch = [path for path in (self.home / "scratch").rglob("*") if not path.is_dir()]
        return [*scratch, *(path for path in self.home.rglob(f"*{TEMPORARY}") if path.name not in self.users_files)]

    @property
    def output(self) -> str:
        """Of the latest command."""
        return (self.home / "output.txt").read_text(errors="replace")

    @property
    def step(self) -> int:
        return max((row["step"] for row in read_log(self.out, "metrics")), default=0)

    @property
    def losses(self) -> list[float]:
        return [row["loss"] for row in read_log(self.out, "metrics") if "loss" in row]

    def events(self, kind: str | None = None) -> list[LogEntry]:
        return [row for row in read_log(self.out, "events") if kind in (None, row["event"])]

    def result(self) -> dict[str, Any]:
        """All that no fault may change."""
        rows = read_log(self.out, "metrics")
        return {
            "metrics": [{name: value for name, value in row.items() if name not in _TIMINGS} for row in rows],
            "samples": read_log(self.out, "samples"),
            "weights": (self.out / "final/model.safetensors").read_bytes(),
        }

    def differences(self, undisturbed: "Run") -> list[str]:
        """How this finished run falls short of one that met no fault."""
        ours, theirs = self.result(), undisturbed.result()
        users = {self.out / name: text for name, text in self.users_files.items()}
        return [
            *(f"the {name} differ from the undisturbed run's" for name in ours if ours[name] != theirs[name]),
            *(f"process {process.pid} is left" for process in self.survivors()),
            *(f"{path} is left" for path in self.temporaries()),
            *(f"{path} was lost" for path, text in users.items() if not path.exists() or path.read_text() != text),
        ]
