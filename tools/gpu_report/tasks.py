"""Running the report's tasks, each in a process of its own, so that one that fails or hangs costs only itself."""

import contextlib
import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import psutil

from argonne.planner.hardware import Hardware, host_memory
from tools.bench.measure import BenchError

TASK_MEMORY = 12 * 10**9  # the most that a task takes when it runs beside others
_CLEAN_UP_SECONDS = 10


@dataclass(frozen=True)
class Task:
    name: str
    function: Callable[[], Any]  # it is pickled
    timeout: float = 360


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    error: str = ""
    seconds: float = 0.0


Outcomes = dict[str, Outcome]  # by the task's name. A task that has not ended is missing


def value_of(outcomes: Outcomes, name: str) -> Any:
    """What a task returned. None if it failed or has not ended."""
    return outcomes.get(name, Outcome()).value


def why_missing(outcomes: Outcomes, name: str) -> str:
    return "failed" if name in outcomes else "not run"


def count_slots(hardware: Hardware) -> int:
    """How many tasks fit side by side, in the GPU's memory, in the host's and on its cores."""
    memory = min(hardware.memory[0], host_memory())
    return max(1, min(memory // TASK_MEMORY, hardware.cores))


def run_tasks(tasks: Sequence[Task], slots: int) -> Iterator[tuple[str, Outcome]]:
    """Start the tasks in order, `slots` at a time, and yield each one's name and outcome as it ends."""
    pool = ThreadPoolExecutor(slots)
    try:
        names = {pool.submit(run_task, task): task.name for task in tasks}
        for future in as_completed(names):
            yield names[future], future.result()
    finally:
        pool.shutdown(cancel_futures=True)  # after a Ctrl-C, no more are started


def run_task(task: Task) -> Outcome:
    began = time.monotonic()
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(task.function, sender))
    process.start()
    sender.close()
    errors = []
    if not receiver.poll(task.timeout):
        errors.append(f"It was stopped after {task.timeout:g} s.")
        _kill_children(process.pid)  # the task then removes its files, and says what its command last printed
    value = None
    try:
        if receiver.poll(_CLEAN_UP_SECONDS):
            value, error = receiver.recv()
            errors.append(error)
    except EOFError:
        errors.append("Its process died.")
    _kill_children(process.pid)
    process.kill()
    process.join()
    return Outcome(value, "\n".join(errors).strip(), time.monotonic() - began)


def _serve(function: Callable[[], Any], sender: Connection) -> None:
    try:
        sender.send((function(), ""))
    except BenchError as error:
        sender.send((None, str(error)))
    except (Exception, KeyboardInterrupt):
        sender.send((None, traceback.format_exc()))


def _kill_children(pid: int | None) -> None:
    """Workers have process groups of their own, so a signal to one group would leave them on the GPU."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
