"""Metrics, samples and events. Only rank 0 writes them, to the run's folder and to its supervisor."""

import json
import math
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from argonne.checkpoint.logs import TIMELINE_FORMAT, LogEntry, latest, read_log
from argonne.errors import UserError
from argonne.files import write_text
from argonne.planner.simulator import Span
from argonne.training.heartbeat import SupervisorPipe
from argonne.training.job import Job, Progress
from argonne.training.run_dir import append_log, rewind_log, write_plan

# fmt: off
_RESERVED = {
    "step", "loss", "lr", "grad_norm", "peak_memory", "idle", "tokens", "labelled_tokens", "tokens_per_s", "tflops",
    "mfu", "loss_scale", "expert_load", "elapsed_s", "val_loss", "val_ppl", "val_bpb", "sources", "tasks", "causal",
    "val_bytes", "val_text", "gpus", "loss_max", "grad_norm_max", "layers",
}
# fmt: on


class StepResult(NamedTuple):
    loss: float
    grad_norm: float  # before clipping
    lr: float
    skipped: bool


def own_metrics(values: Mapping[str, Any]) -> LogEntry:
    """A plugin's metrics as plain data. They may not take the names of ours."""
    for name in _RESERVED & values.keys():
        raise UserError(f"{name!r} is a metric of Argonne's own. Give yours another name.")
    try:
        return json.loads(json.dumps(values, default=_as_list))
    except (AttributeError, TypeError) as error:
        raise UserError(f"on_step's metrics must be numbers, text or tensors: {error}.") from error


def _as_list(tensor: Any) -> Any:
    """Under FSDP a parameter's statistic is a DTensor, of which each replica has only its part."""
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    return tensor.tolist()


class MetricsLogger:
    def __init__(self, job: Job, pipe: SupervisorPipe, rank: int) -> None:
        self._job = job
        self._pipe = pipe
        self._writes = rank == 0
        self._flops_per_token = job.work.flops_per_token
        self._tokens = 0  # this and the seconds are since the last training entry
        self._seconds = 0.0
        self.step = 0
        self.latest: LogEntry = {}

    @property
    def elapsed(self) -> float:
        return time.time() - self._job.clock_zero

    def rewind(self, step: int) -> tuple[bool, bool]:
        """Drop the entries after `step`. Returns whether that step's evaluation and its sample are logged already."""
        self.step = step
        if not self._writes:
            return False, False
        out = self._job.folder
        intervals = self._job.intervals
        rewind_log(out, "metrics", step or -1)  # step 0's may be of another model, which was never saved
        rewind_log(out, "samples", step)
        rewind_log(out, "events", math.inf)  # they did happen, so they all stay
        rewind_log(out, "cursors", math.inf)
        self._pipe.send("rewind", step=step)
        metrics = read_log(out, "metrics", step - max(intervals.log_every, intervals.eval_every))
        self.latest = latest(metrics)
        evaluated = any(entry["step"] == step and "val_loss" in entry for entry in metrics)
        return evaluated, bool(read_log(out, "samples", step))

    def count_step(self, step: int, loss: float, seconds: float) -> None:
        self.step = step
        self._tokens += self._job.recipe.step_tokens
        self._seconds += seconds
        if self._writes:
            self._pipe.send("step", step=step, loss=loss, seconds=seconds)

    def training_metrics(
        self, progress: Progress, result: StepResult, peak_memory: int, bubbles: list[float]
    ) -> LogEntry:
        """The speed is over the steps since the last entry, without their evaluations, samples and saves."""
        gpu = self._job.hardware.gpu
        plan = self._job.plan
        speed = self._tokens / self._seconds
        flops = speed * self._flops_per_token
        metrics: LogEntry = {
            "loss": result.loss,
            "lr": result.lr,
            "grad_norm": result.grad_norm,
            **progress.worst,
            "peak_memory": peak_memory,
            "idle": bubbles,
            "tokens": progress.tokens,
            "labelled_tokens": progress.labelled_tokens,
            "tokens_per_s": speed,
            "tflops": flops / 1e12,
        }
        if gpu and plan.precision != "fp32":  # of the 16-bit peak, under fp8 too
            metrics["mfu"] = flops / (gpu.flops * plan.workers)
        if progress.loss_scale:
            metrics["loss_scale"] = progress.loss_scale.value
        return metrics

    def log_training(self, step: int, metrics: LogEntry) -> None:
        self._tokens = 0
        self._seconds = 0.0
        self.log_metrics(step, metrics)

    def log_metrics(self, step: int, metrics: LogEntry) -> None:
        if self._job.plan.on_gpu:
            metrics = metrics | {"gpus": self._job.plan.workers}
        self.latest |= self._write("metrics", {"step": step, **metrics, "elapsed_s": round(self.elapsed, 3)})

    def log_sample(self, step: int, text: str) -> None:
        self._write("samples", {"step": step, "prompt": self._job.intervals.sample_prompt, "text": text})

    def log_event(self, step: int, event: str, detail: str) -> None:
        self._write("events", {"step": step, "event": event, "detail": detail})

    def log_cursor(self, progress: Progress, undone_to: int = 0) -> None:
        """Where the data stands, for `inspect`. After a rollback, `undone_to` is the step that the run had got to."""
        if self._writes:
            entry = {"step": progress.step, "run_id": self._job.run_id, "undone_to": undone_to}
            append_log(self._job.folder, "cursors", entry | {"cursor": progress.cursor})

    def log_plan(self, job: Job) -> None:
        """Store a plan that has changed during the run."""
        if self._writes:
            write_plan(job)
        self._pipe.beat(patient=True)  # new shapes may need compiling

    def log_timelines(self, step: int, timelines: list[list[Span]]) -> None:
        if self._writes and any(timelines):  # there are none if every step so far was skipped
            spans = [[span._asdict() for span in timeline] for timeline in timelines]
            stored = {"format": TIMELINE_FORMAT, "step": step, "workers": spans}
            write_text(self._job.folder / "timeline.json", json.dumps(stored))

    def _write(self, name: str, entry: LogEntry) -> LogEntry:
        if self._writes:
            entry = append_log(self._job.folder, name, entry)
            self._pipe.send(name, entry=entry)
        return entry
