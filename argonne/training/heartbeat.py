"""A worker's heartbeats and messages to its supervisor. Importing this does not import torch."""

import json
import os
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

OUT_OF_TIME = "the time limit is near"  # a stop event's detail
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)

Message = dict[str, Any]


@dataclass(frozen=True)
class Failure:
    """Why a worker ended. `memory` leads to a backoff, `crash` to a restart, and the others end the run."""

    kind: Literal["memory", "crash", "bad input", "fatal"]
    rank: int
    message: str
    time: float = 0.0
    step: int = 0


class SupervisorPipe:
    def __init__(self, deliver: Callable[[Message], None], stop_requested: Callable[[], bool]) -> None:
        self.stop_requested = stop_requested
        self._deliver = deliver
        self._lock = threading.RLock()

    def send(self, kind: str, **content: Any) -> None:
        with self._lock:  # the thread that writes checkpoints sends too
            self._deliver({"kind": kind, **content})

    def beat(self, patient: bool = False) -> None:
        """Send a heartbeat. After a `patient` one, the watchdog allows a long wait for the next."""
        self.send("beat", patient=patient)


def open_pipe(descriptor: int) -> SupervisorPipe:
    """Connect to the supervisor. From now on a stop signal only sets a flag, so that none can cut a save short."""
    received: set[int] = set()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: received.add(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    os.set_inheritable(descriptor, False)
    pipe = os.fdopen(descriptor, "w", buffering=1)
    return SupervisorPipe(lambda message: print(json.dumps(message), file=pipe), lambda: bool(received))


class Watchdog:
    """Says how long a worker may go without a heartbeat, from the longest gap so far."""

    PATIENT = 3600.0  # starting, compiling, and waiting for a disk
    USUAL = 600.0

    def __init__(self, timeout: float | None) -> None:
        self._given = timeout
        self._patient = True
        self._longest = 0.0
        self._last = time.monotonic()

    def beat(self, patient: bool) -> None:
        now = time.monotonic()
        if not self._patient:
            self._longest = max(self._longest, now - self._last)
        self._patient = patient
        self._last = now

    @property
    def step_timeout(self) -> float:
        return self._given or max(self.USUAL, 10 * self._longest)

    @property
    def timeout(self) -> float:
        if self._patient:
            return max(self.PATIENT, self.step_timeout)
        return self.step_timeout
