"""When a rank was busy during a step. On a GPU it records CUDA events, so it never waits for the device."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from argonne.planner.simulator import Kind, Span


class Timeline:
    def __init__(self, device: torch.device) -> None:
        self._on_cpu = device.type == "cpu"
        self.begin()

    def begin(self) -> None:
        self._start = self._end = self._record_event()
        self._events: list[Any] = []

    @contextmanager
    def busy(self, kind: Kind, stage: int) -> Iterator[None]:
        start = self._record_event()
        with torch.profiler.record_function(f"{kind} of stage {stage}"):
            yield
        self._events.append((kind, stage, start, self._record_event()))

    def end(self) -> None:
        self._end = self._record_event()

    def spans(self) -> list[Span]:
        """Valid once the device has finished the step."""
        return [Span(kind, stage, self._seconds(start), self._seconds(end)) for kind, stage, start, end in self._events]

    def bubble(self) -> float:
        """The fraction of the step in which this rank was idle."""
        busy = sum(span.end - span.start for span in self.spans())
        return max(0.0, 1 - busy / self._seconds(self._end))

    def _record_event(self) -> Any:
        if self._on_cpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _seconds(self, event: Any) -> float:
        if self._on_cpu:
            return event - self._start
        return self._start.elapsed_time(event) / 1000
