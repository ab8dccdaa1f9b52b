"""Mirroring a run's settings, metrics, samples and events to TensorBoard and Weights & Biases."""

import html
import math
import os
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml

from argonne.checkpoint.format import read_log
from argonne.console import log, printable, warn

_SECTIONS = {
    "val_loss": "val/loss",
    "val_ppl": "val/ppl",
    "val_bpb": "val/bpb",
    "tokens_per_s": "speed/tokens_per_s",
    "tflops": "speed/tflops",
    "mfu": "speed/mfu",
    "idle": "speed/idle",
    "elapsed_s": "speed/elapsed_s",
    "peak_memory": "memory/peak_bytes",
    "expert_load": "expert_load",
    "sources": "sources",
    "tasks": "tasks",
}


class _TensorBoard:
    def __init__(self, out: Path, settings: dict[str, Any]) -> None:
        self.folder, self.settings = out / "tensorboard", settings
        self.writer: Any = None
        self.events = [(entry["step"], entry["event"], entry["detail"]) for entry in read_log(out, "events")]

    def rewind(self, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.close()
        self.writer = SummaryWriter(self.folder, purge_step=step + 1)  # hides the steps that will be taken again
        self.text(step, "settings", yaml.safe_dump(self.settings, allow_unicode=True))
        self._write_events([event for event in self.events if event[0] > step])  # they happened, hidden steps or not

    def event(self, step: int, name: str, detail: str) -> None:
        """The default reader drops a tag's entries from the step that is written onward, so those are written again."""
        self.events.append((step, name, detail))
        self._write_events([event for event in self.events if event[0] >= step and event[1] == name])

    def _write_events(self, events: list[tuple[int, str, str]]) -> None:
        for (step, name), same in groupby(sorted(events, key=lambda event: event[:2]), lambda event: event[:2]):
            self.text(step, f"events/{name}", printable("\n".join(detail or name for *_, detail in same)))

    def numbers(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)
        self.writer.flush()  # a failed worker exits without closing anything

    def text(self, step: int, name: str, text: str) -> None:
        self.writer.add_text(name, textwrap.indent(text, "    ", lambda line: True), step)  # a Markdown code block
        self.writer.flush()

    def close(self, failed: bool = False) -> None:
        if self.writer is not None:
            self.writer.close()


class _WandB:
    def __init__(self, out: Path, run_id: str, settings: dict[str, Any]) -> None:
        import wandb

        def start(**overrides: Any) -> Any:
            return wandb.init(
                project=os.environ.get("WANDB_PROJECT", "argonne"),
                name=os.environ.get("WANDB_NAME", out.absolute().name),
                id=run_id,
                resume="allow",
                reinit="create_new",  # a notebook may have a run of its own open
                dir=out,
                settings=wandb.Settings(silent=True, console="off", init_timeout=30, finish_timeout=60),
                **overrides,
            )

        try:
            needs_key = wandb.run is None and wandb.setup().settings.mode == "online"
            if needs_key and not wandb.login(prompt=False, verify=False):  # a batch job can't answer a prompt
                raise wandb.Error("you are not logged in. Run `wandb login`, then `wandb sync` to upload this run.")
            self.run = start()
        except wandb.Error as error:
            warn(f"wandb is logging offline: {str(error).strip()}")
            self.run = start(mode="offline")
        self.as_html = wandb.Html
        self.run.config.update(settings, allow_val_change=True)
        # W&B drops entries whose own step goes backward, as ours does after a rollback, so ours is a column.
        self.run.define_metric("*", step_metric="step")
        log(f"W&B: offline, in {out / 'wandb'}" if self.run.offline else f"W&B: {self.run.url}")

    def rewind(self, step: int) -> None:
        """W&B keeps the abandoned entries, and its curves double back."""

    def numbers(self, step: int, values: dict[str, float]) -> None:
        self.run.log({"step": step, **values})

    def text(self, step: int, name: str, text: str) -> None:
        page = f'<meta charset="utf-8"><pre style="white-space: pre-wrap">{html.escape(text)}</pre>'
        self.run.log({"step": step, name: self.as_html(page, inject=False)})

    def event(self, step: int, name: str, detail: str) -> None:
        self.text(step, f"events/{name}", printable(detail or name))

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


class Trackers:
    """No method raises: a tracker that fails is dropped with a warning, and the run's own files have everything."""

    def __init__(self, names: Iterable[str], out: Path, run_id: str, settings: dict[str, Any]) -> None:
        self._open: dict[str, _TensorBoard | _WandB] = {}
        for name in dict.fromkeys(names):
            try:
                self._open[name] = _WandB(out, run_id, settings) if name == "wandb" else _TensorBoard(out, settings)
            except Exception as error:
                _warn_dropped(name, error)

    def rewind(self, step: int) -> None:
        """Tell the trackers that the run goes on after `step`, at every start and after a rollback."""
        self._each(lambda tracker: tracker.rewind(step))

    def metrics(self, entry: Mapping[str, Any]) -> None:
        self._each(lambda tracker: tracker.numbers(entry["step"], _named_numbers(entry)))

    def sample(self, step: int, prompt: str, text: str) -> None:
        self._each(lambda tracker: tracker.text(step, "samples", printable(prompt + text)))

    def event(self, step: int, event: str, detail: str) -> None:
        self._each(lambda tracker: tracker.event(step, event, detail))

    def close(self, failed: bool = False) -> None:
        self._each(lambda tracker: tracker.close(failed))
        self._open.clear()

    def _each(self, call: Callable[[_TensorBoard | _WandB], None]) -> None:
        for name, tracker in list(self._open.items()):
            try:
                call(tracker)
            except Exception as error:
                del self._open[name]
                _warn_dropped(name, error)


def _warn_dropped(name: str, error: Exception) -> None:
    warn(f"{name} failed, so the run goes on without it: {type(error).__name__}: {error}")


def _named_numbers(entry: Mapping[str, Any]) -> dict[str, float]:
    """An entry of metrics.jsonl under names such as train/loss, speed/idle/0 and sources/web/val_loss."""
    columns = ((_SECTIONS.get(key, f"train/{key}"), value) for key, value in entry.items() if key != "step")
    return dict(pair for name, value in columns for pair in _flatten(name, value))


def _flatten(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten(f"{name}/{key}", item)
    elif isinstance(value, int | float) and math.isfinite(value):
        yield name, value
