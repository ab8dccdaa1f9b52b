"""Running the jobs that write shards: as local processes, or on a cluster."""

import multiprocessing
import os
import pickle
import re
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Annotated, Any, Literal

from tyro.conf import arg

from argonne.console import plural, printable
from argonne.errors import ArgonneError, UserError, import_extra
from argonne.files import remove, write_text
from argonne.records import Given

CLUSTER_JOBS = 64


@dataclass(frozen=True)
class Executor:
    """Where the shards are tokenized. Every choice gives the same store."""

    jobs: Given[int] = None
    """How many shards to tokenize at a time. By default one, on all cores, or 64 on a cluster."""
    executor: Literal["local", "slurm", "ray"] = "local"
    """What runs the jobs. slurm and ray need the `cluster` extra, and a shared file system."""
    executor_args: Annotated[Given[tuple[str, ...]], arg(metavar="KEY=VALUE...")] = None
    """sbatch's options, such as partition=cpu time=4:00:00, or for Ray cpus-per-task, mem-per-cpu-gb and time."""

    def check(self) -> None:
        if self.jobs is not None and self.jobs < 1:
            raise UserError(f"--jobs is {self.jobs}, but must be at least 1")
        if self.executor == "local" and self.executor_args:
            raise UserError("--executor-args is for a cluster. Give --executor slurm or --executor ray.")
        self._start()

    def _start(self) -> Callable[["Job", int], None]:
        """What starts the jobs and waits for them."""
        if self.executor == "local":
            return _run_locally
        import_extra("datatrove", f"--executor {self.executor}", "'argonne[cluster]'")
        from argonne.data.store.cluster import Ray, Slurm

        return (Slurm if self.executor == "slurm" else Ray)(self._settings())

    def run(self, work: Callable[[int, int], None], shards: int, logs: Path) -> None:
        """Call `work(rank, jobs)` in each job. `logs` is kept only if one fails."""
        is_local = self.executor == "local"
        jobs = min(shards, self.jobs or (1 if is_local else CLUSTER_JOBS))
        if is_local and jobs == 1:
            work(0, 1)
            return
        remove(logs)
        logs.mkdir()
        self._start()(Job(work, logs, Path.cwd()), jobs)
        for path in sorted(logs.glob("*.error")):
            raise UserError(path.read_text(encoding="utf-8"))
        if unfinished := jobs - len(list(logs.glob("*.done"))):
            where = "" if is_local else f" Their logs are in {logs}."
            raise ArgonneError(
                f"{unfinished} of {plural(jobs, 'job')} did not finish, perhaps for lack of time or memory.{where} "
                "The same command goes on where they stopped."
            )
        remove(logs)

    def _settings(self) -> dict[str, str]:
        settings = {}
        for word in self.executor_args or ():
            match = re.fullmatch(r"([a-z][a-z_-]*)=(.*)", word)
            if not match:
                raise UserError(f"--executor-args has {word!r}, but takes KEY=VALUE, such as cpus-per-task=16")
            settings[match[1].replace("_", "-")] = match[2]
        return settings


class Job:
    """A step of a datatrove pipeline, which reports its outcome in a file, as every executor can."""

    def __init__(self, work: Callable[[int, int], None], logs: Path, directory: Path) -> None:
        self._work = work
        self._directory = directory
        self.logs = logs

    def __call__(self, data: None, rank: int, jobs: int) -> None:
        os.chdir(self._directory)
        try:
            self._work(rank, jobs)
        except UserError as error:
            write_text(self.logs / f"{rank:05}.error", printable(str(error)))
            return
        (self.logs / f"{rank:05}.done").touch()


def _run_locally(job: Job, jobs: int) -> None:
    """The jobs share the cores, and the first that fails ends the others."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = max(1, cores // jobs)
    context = multiprocessing.get_context("spawn")
    content = pickle.dumps(job)
    processes = [context.Process(target=_work, args=(content, rank, jobs, threads)) for rank in range(jobs)]
    try:
        with ThreadPoolExecutor() as pool:  # starting one waits until it has imported the command
            list(pool.map(context.Process.start, processes))
        running: dict[Any, int] = {process.sentinel: rank for rank, process in enumerate(processes)}
        while running:
            ended = [running.pop(sentinel) for sentinel in wait(list(running))]
            if not all((job.logs / f"{rank:05}.done").exists() for rank in ended):
                break
    finally:
        for process in multiprocessing.active_children():
            if process in processes:
                process.terminate()
                process.join()


def _work(job: bytes, rank: int, jobs: int, threads: int) -> None:
    """The job is unpickled once its threads are set, since importing the tokenizing reads them."""

    def end_with_the_command() -> None:
        parent: Any = multiprocessing.parent_process()
        parent.join()
        os._exit(1)

    threading.Thread(target=end_with_the_command, daemon=True).start()
    os.environ["RAYON_NUM_THREADS"] = str(threads)
    with suppress(KeyboardInterrupt):
        pickle.loads(job)(None, rank, jobs)
