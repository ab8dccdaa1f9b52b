"""Mirroring a run's settings, metrics, samples and events to TensorBoard and Weights & Biases."""

import html
import math
import os
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from argonne.checkpoint.logs import LogEntry, read_log
from argonne.console import log, printable, warn

_SECTIONS = {
    "val_loss": "val/loss",
    "val_ppl": "val/ppl",
    "val_bpb": "val/bpb",
    "val_bytes": "val/bytes",
    "tokens_per_s": "speed/tokens_per_s",
    "tflops": "speed/tflops",
    "mfu": "speed/mfu",
    "gpus": "speed/gpus",
    "idle": "speed/idle",
    "elapsed_s": "speed/elapsed_s",
    "peak_memory": "memory/peak_bytes",
    "expert_load": "expert_load",
    "layers": "layers",
    "sources": "sources",
    "tasks": "tasks",
}


class _TensorBoard:
    def __init__(self, out: Path, settings: dict[str, Any]) -> None:
        self.folder = out / "tensorboard"
        self.settings = settings
        self.writer: Any = None
        self.events: defaultdict[str, list] = defaultdict(list)  # each name's steps and details
        for entry in read_log(out, "events"):
            self.events[entry["event"]].append((entry["step"], entry["detail"]))

    def rewind(self, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.close()
        self.writer = SummaryWriter(self.folder, purge_step=step + 1)  # hides the steps that will be taken again
        self.text(step, "settings", yaml.safe_dump(self.settings, allow_unicode=True))
        for name in self.events:  # they happened, hidden steps or not
            self._write_events(name, step + 1)

    def event(self, step: int, name: str, detail: str) -> None:
        self.events[name].append((step, detail))
        self._write_events(name, step)

    def _write_events(self, name: str, first: int) -> None:
        """The default reader drops a tag's entries from the step that is written onward, so all those are written."""
        events = self.events[name]
        for step in sorted({step for step, _ in events if step >= first}):
            self.text(step, f"events/{name}", "\n".join(detail or name for at, detail in events if at == step))

    def numbers(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)
        self.writer.flush()  # a failed worker exits without closing anything

    def text(self, step: int, name: str, text: str) -> None:
        code_block = textwrap.indent(printable(text), "    ", lambda line: True)
        self.writer.add_text(name, code_block, step)
        self.writer.flush()

    def close(self, failed: bool = False) -> None:
        if self.writer is not None:
            self.writer.close()


class _WandB:
    def __init__(self, out: Path, run_id: str, settings: dict[str, Any]) -> None:
        import wandb

        # Its metadata would hold the whole command line, and with it any key in --on-exit.
        options = wandb.Settings(silent=True, console="off", x_disable_meta=True, init_timeout=30, finish_timeout=60)

        def start(**overrides: Any) -> Any:
            return wandb.init(
                project=os.environ.get("WANDB_PROJECT", "argonne"),
                name=os.environ.get("WANDB_NAME", out.absolute().name),
                id=run_id,
                resume="allow",
                reinit="create_new",  # a notebook may have a run of its own open
                dir=out,
                settings=options,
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
        self.run.config.update(settings, allow_val_change=True)
        # W&B drops entries whose own step goes backward, as ours does after a rollback, so ours is a column.
        self.run.define_metric("*", step_metric="step")
        log(f"W&B: offline, in {out / 'wandb'}" if self.run.offline else f"W&B: {self.run.url}")

    def rewind(self, step: int) -> None:
        """W&B keeps the abandoned entries, and its curves double back."""

    def numbers(self, step: int, values: dict[str, float]) -> None:
        self.run.log({"step": step, **values})

    def text(self, step: int, name: str, text: str) -> None:
        from wandb import Html

        page = f'<meta charset="utf-8"><pre style="white-space: pre-wrap">{html.escape(printable(text))}</pre>'
        self.run.log({"step": step, name: Html(page, inject=False)})

    def event(self, step: int, name: str, detail: str) -> None:
        self.text(step, f"events/{name}", detail or name)

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


class Trackers:
    """No method raises: a tracker that fails is dropped with a warning, and the run's own files have everything."""

    def __init__(self, names: Iterable[str], out: Path, run_id: str, settings: dict[str, Any]) -> None:
        self._open: dict[str, _TensorBoard | _WandB] = {}
        for name in dict.fromkeys(names):
            with self._dropped_if_failing(name):
                self._open[name] = _WandB(out, run_id, settings) if name == "wandb" else _TensorBoard(out, settings)

    def rewind(self, step: int) -> None:
        """Tell the trackers that the run goes on after `step`, at every start and after a rollback."""
        self._each("rewind", step)

    def metrics(self, entry: LogEntry) -> None:
        """An entry of metrics.jsonl goes under names such as train/loss, speed/idle/0 and sources/web/val_loss."""
        numbers: dict[str, float] = {}
        for key, value in entry.items():
            if key != "step":
                numbers.update(_flatten(_SECTIONS.get(key, f"train/{key}"), value))
        self._each("numbers", entry["step"], numbers)

    def sample(self, step: int, prompt: str, text: str) -> None:
        self._each("text", step, "samples", prompt + text)

    def event(self, step: int, event: str, detail: str) -> None:
        self._each("event", step, event, detail)

    def close(self, failed: bool = False) -> None:
        self._each("close", failed)
        self._open.clear()

    def _each(self, method: str, *arguments: Any) -> None:
        for name, tracker in list(self._open.items()):
            with self._dropped_if_failing(name):
                getattr(tracker, method)(*arguments)

    @contextmanager
    def _dropped_if_failing(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._open.pop(name, None)
            warn(f"{name} failed, so the run goes on without it: {type(error).__name__}: {error}")


def _flatten(name: str, value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten(f"{name}/{key}", item)
    elif isinstance(value, int | float) and math.isfinite(value):
        yield name, value
