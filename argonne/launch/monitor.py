"""A run as the user sees it: the bar or plain lines, the trackers, the uploads and the closing summary."""

import math
import os
import shlex
import time
from collections import Counter, deque
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from statistics import median_low
from typing import Any, Literal

from argonne.checkpoint.format import list_checkpoints
from argonne.checkpoint.logs import LogEntry, latest, read_log
from argonne.console import format_count, format_duration, in_notebook, is_interactive, log, plural, printable, warn
from argonne.inference.scores import NOT_CAUSAL
from argonne.inference.tasks import describe_task
from argonne.job.pushes import format_loss, push_finished
from argonne.job.resolve import Outcome
from argonne.launch.trackers import Trackers
from argonne.settings.options import SupervisionOptions
from argonne.training.heartbeat import OUT_OF_TIME, Message
from argonne.training.job import Job
from argonne.training.run_dir import append_log, prune_checkpoints, require_in_place

_PLAIN_LINE_SECONDS = 5


def append_event(out: Path, step: int, event: str, detail: str) -> LogEntry:
    return append_log(out, "events", {"step": step, "event": event, "detail": detail})


class Monitor:
    def __init__(self, job: Job, options: SupervisionOptions) -> None:
        self._job = job
        self._options = options
        self._out = job.folder
        self._identity = self._out.stat()
        self._trackers = Trackers(options.track or (), self._out, job.run_id, job.settings)
        self._uploader: Any = None
        if options.push_to_hub and options.push_checkpoints:
            from argonne.interop.upload import CheckpointUploader

            self._uploader = CheckpointUploader(options.push_to_hub, options.push_checkpoints, not options.public)
        self._bar: Any = None
        self._logged: set[str] = set()
        self._step_seconds: deque[float] = deque(maxlen=21)
        self._line_at = 0.0  # when the last plain line was logged
        self._loss: float | None = None
        self._out_of_time = False
        self.step = 0
        self.outcome: Outcome | None = None

    def deliver(self, message: Message) -> None:
        kind = message.pop("kind")
        if kind != "log":
            require_in_place(self._out, self._identity)
        getattr(self, f"_on_{kind}")(**message)

    def event(self, step: int, event: str, detail: str) -> None:
        """Log an event at a time when no worker is running to do so."""
        require_in_place(self._out, self._identity)
        self._on_events(append_event(self._out, step, event, detail))

    def __enter__(self) -> "Monitor":
        job = self._job
        name = os.path.basename(job.checkpoint or "")
        self.step = next((step for step, path in list_checkpoints(self._out).items() if path.name == name), 0)
        self._trackers.rewind(self.step)
        if job.parent:
            self.event(self.step, "branch", f"going on from {job.parent}")
        elif name:
            self.event(self.step, "resume", f"going on from {name}")
        compiling = "; the first step compiles, which can take minutes" if job.plan.compile else ""
        log(f"starting {plural(job.plan.workers, 'worker')}{compiling}")
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        outcome = self.outcome
        if self._bar is not None:
            self._bar.close()
        self._trackers.close(failed=outcome is None)
        if outcome:
            self._summarize(outcome)
        if self._uploader and raised is not KeyboardInterrupt:  # after a failure too, the last checkpoint goes up
            deadline = self._job.deadline
            self._uploader.close(timeout=deadline and max(0.0, deadline - time.time() - 10))
        if outcome and outcome.status == "finished":
            if self._uploader:  # the worker had to spare those that were still going up
                prune_checkpoints(self._job)
            push_finished(self._options, self._out, outcome.step, with_checkpoint=False)

    def _on_rewind(self, step: int) -> None:
        self.step = step
        self._trackers.rewind(step)
        if self._bar is None and is_interactive():
            self._bar = _progress_bar(self._job.recipe.steps, step)

    def _on_step(self, step: int, loss: float, seconds: float) -> None:
        self.step = step
        self._loss = loss
        self._step_seconds.append(seconds)
        if self._bar is not None:
            self._bar.set_postfix_str(self._status(), refresh=False)
            self._bar.update(step - self._bar.n)
        elif not self._line_at:  # the first logged step may be minutes away
            self._log_line()

    def _log_line(self) -> None:
        self._line_at = time.monotonic()
        log(f"step {self.step}/{self._job.recipe.steps}: {self._status()}")

    def _status(self) -> str:
        loss = f"loss {format_loss(self._loss)}"
        if len(self._step_seconds) == 1:  # the first step imports and compiles, so its time says nothing of the rest
            return loss
        recipe = self._job.recipe
        usual = median_low(self._step_seconds)
        speed = format_count(recipe.batch_size * recipe.block_size / usual)
        return f"{loss}, {speed} tokens/s, {format_duration((recipe.steps - self.step) * usual)} left"

    def _on_metrics(self, entry: LogEntry) -> None:
        self._trackers.metrics(entry)
        if "val_loss" in entry:
            log(f"step {entry['step']}: {_validation(entry)}")
            for name, source in entry.get("sources", {}).items():
                log(f"  {name}: {', '.join(_describe_source(source))}")
            for name, task in entry.get("tasks", {}).items():
                log(f"  {name}: {describe_task(task)}")
        elif self._line_at and time.monotonic() > self._line_at + _PLAIN_LINE_SECONDS:
            self._log_line()

    def _on_samples(self, entry: LogEntry) -> None:
        # A question that came from the data is in no setting, and stays on this machine.
        self._trackers.sample(entry["step"], self._job.settings.get("sample_prompt", ""), entry["text"])
        text = entry["prompt"] + ("\n" if self._job.data.kind == "conversations" else "") + entry["text"]
        log("\n".join(f"  | {line}" for line in text.split("\n")))

    def _on_events(self, entry: LogEntry) -> None:
        self._trackers.event(**entry)
        self._out_of_time |= entry["detail"] == OUT_OF_TIME
        write = log if entry["event"] in ("resume", "branch", "stop") else warn
        write(f"{entry['event']} at step {entry['step']}: {entry['detail']}")

    def _on_saved(self, path: str, step: int, healthy: bool) -> None:
        if self._uploader:
            self._uploader.submit(Path(path), f"Checkpoint at step {step}, loss {format_loss(self._loss)}", healthy)

    def _on_log(self, text: str) -> None:
        if text not in self._logged:  # every worker may log the same
            self._logged.add(text)
            log(text)

    def _on_ended(self, status: Literal["finished", "stopped"], step: int) -> None:
        """The second start that has no time for the same step is stuck, since a script would requeue it for ever."""
        self.outcome = Outcome(self._out, status, step)
        is_late = self._out_of_time or time.time() > (self._job.deadline or math.inf)  # the queue may signal first
        if status == "stopped" and is_late and not self._step_seconds:
            mark = self._out / f".no_time_at_step_{step}"
            if mark.exists():
                self.outcome = Outcome(self._out, "stuck", step)
            mark.touch()
            warn("this command took no step, since starting up used up the time limit.")

    def _summarize(self, outcome: Outcome) -> None:
        job = self._job
        out = self._out
        events = Counter(entry["event"] for entry in read_log(out, "events"))
        if events:
            counts = ", ".join(f"{count} {event}" for event, count in events.items())
            log(f"Events: {counts}. See {out / 'events.jsonl'}.")
        if outcome.status == "stopped":
            log(f"Stopped after step {outcome.step} of {job.recipe.steps}. Run the same command to go on.")
        if outcome.status != "finished":
            return
        last = latest(read_log(out, "metrics", outcome.step))
        print(f"Finished {outcome.step} steps in {format_duration(last['elapsed_s'])}: {_validation(last)}.")
        command = f"python -m argonne.generate {shlex.quote(job.out)}"
        if job.data.kind == "conversations":
            command += " --chat"
        if job.edit and job.plugin:
            command += f" --plugin {shlex.quote(job.plugin.name) if job.plugin.source else 'FILE.py'}"
        model = out / "final"
        if not model.is_dir():
            model = list_checkpoints(out)[outcome.step]
        print(printable(f"The model is in {model}. Try it: {command}"), flush=True)


def _progress_bar(steps: int, step: int) -> Any:
    if in_notebook() and find_spec("ipywidgets"):
        from tqdm.notebook import tqdm
    else:
        from tqdm import tqdm  # type: ignore[assignment]
    return tqdm(total=steps, initial=step, dynamic_ncols=True, bar_format="{l_bar}{bar}| {n}/{total}{postfix}")


def _describe_source(source: LogEntry) -> Iterator[str]:
    if "val_loss" in source:
        yield f"validation loss {format_loss(source['val_loss'])}"
    if "tokens" in source:
        yield f"{format_count(source['tokens'])} tokens, {source['epochs']:.2f} epochs"


def _validation(entry: LogEntry) -> str:
    if entry["val_loss"] is None and entry.get("val_bytes") == 0:
        return "no text to validate on"
    scores = f"validation loss {format_loss(entry['val_loss'])}, {format_loss(entry['val_bpb'])} bits per byte"
    return scores if entry.get("causal", True) else f"{scores} ({NOT_CAUSAL})"
