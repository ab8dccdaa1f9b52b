"""Keeping a run going: start its workers, watch them, and after a failure restart them from the last checkpoint."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from argonne.console import format_duration, log
from argonne.errors import RunFailed, UserError
from argonne.job.resolve import Outcome
from argonne.launch.monitor import Monitor
from argonne.launch.worker import WorkerEnv
from argonne.ownership import remove_temporaries
from argonne.planner.hardware import child_environment, oom_kill_count
from argonne.settings.options import SupervisionOptions
from argonne.training.heartbeat import STOP_SIGNALS, Failure, Message, Watchdog
from argonne.training.job import Job
from argonne.training.recovery import back_off
from argonne.training.run_dir import RunState

_MODULE = "argonne.launch.worker"
_TICK = 0.1  # seconds between looks at the workers
_Deliver = Callable[[Message], None]


def supervise(job: Job, options: SupervisionOptions, stop_requested: Callable[[], bool]) -> Outcome:
    """Run the job to its end. `--max-restarts` counts crashes since the last new checkpoint, but not OOM retries."""
    max_restarts = 3 if options.max_restarts is None else options.max_restarts
    restarts = 0
    logs = job.folder / "logs"
    with Monitor(job, options) as monitor:
        saved_step = monitor.step
        while True:
            try:
                failure = run_workers(
                    _MODULE, asdict(job), job.plan.workers, logs, job.hang_timeout, monitor.deliver, stop_requested
                )
            finally:
                remove_temporaries(job.folder)
            if monitor.outcome:  # all is saved, so a failure on the way out costs nothing
                return monitor.outcome
            if failure is None:
                raise RunFailed("the workers exited before the run's end. To stop it, call sys.exit(0) in on_step.")

            state = RunState.read(job.folder)  # the workers may have changed the plan
            job, cause = recover(job.with_plan(state.plan) if state else job, failure)
            previous = saved_step
            job, saved_step = _from_last_checkpoint(job)
            event = "backoff"
            if failure.kind == "crash":
                event = "restart"
                restarts = 1 if saved_step > previous else restarts + 1
                if restarts > max_restarts:
                    raise RunFailed(
                        f"{cause}\nIt was restarted {max_restarts} times without getting further. "
                        f"The same command goes on from step {saved_step}."
                    )
            repeated = max(0, monitor.step - saved_step)
            detail = f"{cause}; going on from step {saved_step}, which repeats {repeated} steps"
            monitor.event(monitor.step + 1, event, detail)
            monitor.step = saved_step
            if stop_requested():
                monitor.event(saved_step, "stop", "a signal asked for it")
                monitor.outcome = Outcome(job.folder, "stopped", saved_step)
                return monitor.outcome


def recover(job: Job, failure: Failure) -> tuple[Job, str]:
    """Returns the job to restart with, and what has happened. Raises if no restart would help. It stores a backoff."""
    if failure.kind == "bad input":
        raise UserError(failure.message)
    if failure.kind == "fatal":
        raise RunFailed(failure.message)
    if failure.kind == "crash":
        return job, f"worker {failure.rank} failed: {failure.message} (see {job.folder}/logs/rank{failure.rank}.log)"
    job = back_off(job, failure)
    return job, f"worker {failure.rank} ran out of memory; a restart uses {job.plan.describe_micro_batches()}"


def _from_last_checkpoint(job: Job) -> tuple[Job, int]:
    from argonne.checkpoint.load import newest_checkpoint  # it imports torch

    checkpoint = newest_checkpoint(job.folder)
    if checkpoint is None:
        return replace(job, checkpoint=None), 0
    return replace(job, checkpoint=str(checkpoint.path)), checkpoint.header.step


@dataclass
class _Worker:
    rank: int
    process: subprocess.Popen[bytes]
    pipe: int
    log: Path
    watchdog: Watchdog
    silence: float = 0.0  # seconds since its last heartbeat
    failure: Failure | None = None
    _unread: bytes = b""

    def messages(self) -> Iterator[Message]:
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self.pipe, 2**16):
                self._unread += data
        *lines, self._unread = self._unread.split(b"\n")
        for message in map(json.loads, lines):
            if message["kind"] == "beat":
                self.watchdog.beat(message["patient"])
                self.silence = 0.0
            elif message["kind"] == "failure":
                self.failure = Failure(**message["failure"])
            else:
                yield message


def run_workers(
    module: str, job: Any, size: int, logs: Path, timeout: float | None, deliver: _Deliver, stop: Callable[[], bool]
) -> Failure | None:
    """Run `module` in `size` processes until they end, fail or hang. Once `stop()` is true, they get SIGTERM."""
    workers: list[_Worker] = []
    logs.mkdir(exist_ok=True)
    try:
        with socket.create_server(("127.0.0.1", 0), backlog=size) as listener:
            for rank in range(size):
                reading, writing = os.pipe()
                os.set_blocking(reading, False)
                host = listener.fileno() if rank == 0 and size > 1 else None
                env = WorkerEnv(rank, size, os.getpid(), writing, listener.getsockname()[1], host)
                path = logs / f"rank{rank}.log"
                workers.append(_Worker(rank, _spawn(module, env, job, path), reading, path, Watchdog(timeout)))
                os.close(writing)
        return _watch(workers, deliver, stop)
    finally:
        for worker in workers:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.process.pid, signal.SIGKILL)  # its compiler's processes too
        for worker in workers:
            worker.process.wait()
            os.close(worker.pipe)


def _watch(workers: list[_Worker], deliver: _Deliver, stop_requested: Callable[[], bool]) -> Failure | None:
    """Deliver the workers' messages until all have ended well, or one has died or hung."""
    told = False
    kills_before = oom_kill_count()
    while True:
        if stop_requested() and not told:
            told = True
            for worker in workers:
                worker.process.send_signal(signal.SIGTERM)
            log("Stopping once this step is saved. A second Ctrl-C stops at once.")
        start = time.monotonic()
        time.sleep(_TICK)  # reading in ticks takes little from the workers' cores
        if any(worker.process.poll() for worker in workers):
            time.sleep(_TICK)  # a killed worker's sockets close before its exit shows
        codes = [worker.process.poll() for worker in workers]
        for worker in workers:
            worker.silence += min(time.monotonic() - start, 2 * _TICK)  # if we were suspended too, it is no hang
            for message in worker.messages():
                deliver(message)
        if any(codes):
            return _first_cause(workers, kills_before)
        if None not in codes:
            return None
        hang = _hang(workers)
        if hang:
            return hang


def _first_cause(workers: list[_Worker], kills_before: int) -> Failure:
    """Blame a worker that died with no report, else the first to fail. The rest only lost their connections."""
    for worker in workers:
        code = worker.process.returncode
        if code and worker.failure is None:
            if code == -signal.SIGKILL and oom_kill_count() > kills_before:
                return Failure("memory", worker.rank, "the kernel killed it for memory")
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            lines = [f"it {how}"]
            if code != -signal.SIGKILL:
                lines += worker.log.read_text(errors="replace").strip().splitlines()[-3:]
            return Failure("crash", worker.rank, "\n".join(lines))
    return min((worker.failure for worker in workers if worker.failure), key=lambda failure: failure.time)


def _hang(workers: list[_Worker]) -> Failure | None:
    running = [worker for worker in workers if worker.process.returncode is None]
    late = [worker for worker in running if worker.silence > worker.watchdog.step_timeout]
    if not late:
        return None
    for worker in running:
        if psutil.Process(worker.process.pid).status() == psutil.STATUS_STOPPED:
            return Failure("crash", worker.rank, "it hung: something has suspended it")
    worker = max(late, key=lambda worker: worker.silence - worker.watchdog.timeout)
    if worker.silence <= worker.watchdog.timeout:
        return None
    for other in workers:
        other.process.send_signal(signal.SIGUSR2)  # each writes its stack to its log
    time.sleep(0.5)
    return Failure("crash", worker.rank, f"it hung for {format_duration(worker.silence)}; the logs show where each was")


def _spawn(module: str, env: WorkerEnv, job: Any, log: Path) -> subprocess.Popen[bytes]:
    """Start a worker in a session of its own, so that a terminal's Ctrl-C reaches the supervisor alone."""
    loopback = "lo" if sys.platform == "linux" else "lo0"
    # glibc's caches of small blocks keep freed tensors from merging, which costs a CPU worker a fifth of its memory.
    heap = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"}
    environment = heap | child_environment() | {"GLOO_SOCKET_IFNAME": loopback}
    with tempfile.TemporaryFile() as stdin, log.open("ab") as output:
        stdin.write(json.dumps([vars(env), job]).encode())
        stdin.seek(0)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # inherited, until the worker has its handlers
        try:
            return subprocess.Popen(
                [sys.executable, "-m", module],
                stdin=stdin,
                stdout=output,
                stderr=output,
                pass_fds=[env.pipe] if env.listener is None else [env.pipe, env.listener],
                env=environment,
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
