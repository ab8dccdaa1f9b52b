"""Reading a run's folder, which may still be growing and may lack any of its files."""

import json
import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from argonne.checkpoint.logs import TIMELINE_FORMAT, LogEntry, latest, scan_log
from argonne.console import plural
from argonne.errors import UserError
from argonne.ownership import RESOLVED_SETTINGS, SETTINGS
from argonne.planner.simulator import Span
from argonne.plugin import split_args
from argonne.reporting.migrations import parameters_of, val_text_of, with_gpus

NOT_SET = "–"
SPAN_KINDS = {"forward": "forward", "backward": "backward", "weights": "weight gradients"}

_FILES = ("metrics.jsonl", "events.jsonl", "samples.jsonl", "config.yaml")
_NOT_INHERITED = ("tokens_per_s", "peak_memory")  # a branch may run on another machine
_LARGEST = 1e100  # beyond this a value counts as infinite, so that an axis's arithmetic can't overflow


class Curve(dict[float, float]):
    """Values by step, or by a total such as tokens, in order. Infinity stands for any that is not a finite number."""

    def add(self, step: float, value: Any) -> None:
        """After a rollback or a resume, a value replaces those at its step or later."""
        while self and next(reversed(self)) >= step:
            self.popitem()
        is_finite = type(value) in (int, float) and abs(value) < _LARGEST
        self[step] = value if is_finite else math.inf

    def finite(self) -> dict[float, float]:
        return {step: value for step, value in self.items() if math.isfinite(value)}

    @property
    def last(self) -> float:
        return next(reversed(self.values()), math.inf)

    def against(self, totals: "Curve") -> "Curve":
        """The values by a total, which is interpolated for a step that didn't log it. Later steps are left out."""
        known = {0: 0} | totals.finite()
        steps = list(known)
        result = Curve()
        for step, value in self.items():
            index = max(bisect_left(steps, step), 1)
            if index < len(steps):
                before, after = steps[index - 1 : index + 1]
                share = (step - before) / (after - before)
                result.add(max(known[before] * (1 - share) + known[after] * share, 0), value)
        return result

    def times(self, rates: Mapping[float, float]) -> "Curve":
        """Of a total: the running sum of what it has gained by each step of `rates`, times the rate there."""
        known = {step: value for step, value in self.finite().items() if step in rates}
        result = Curve()
        total = 0.0
        for step, (before, after) in zip(known, pairwise([0, *known.values()]), strict=True):
            total += (after - before) * rates[step]
            result.add(step, total)
        return result


class Event(NamedTuple):
    step: int
    name: str
    detail: str


class Run:
    def __init__(self, folder: Path, name: str) -> None:
        _require_run(folder)
        self.folder = folder
        self.name = name
        self.problems: list[str] = []  # what could not be read

        inherited = self._read_log("parent.jsonl")
        entries = self._read_log("metrics.jsonl")
        self._parent = _curves_of(inherited)
        self.curves = _curves_of(entries)
        self.step = max((max(curve) for curve in self.curves.values()), default=0)
        self.causal = "causal" not in self.curves  # else its scores can't be compared with any other run's
        if self.curves["val_bytes"].last == 0 and not self.curves["val_loss"].finite():  # there was nothing to score
            self.curves["val_loss"] = self.curves["val_bpb"] = Curve()
        self.events = [
            Event(entry["step"], _text(entry, "event"), _text(entry, "detail"))
            for entry in self._read_log("events.jsonl")
        ]
        self.samples: dict[int, dict[str, str]] = defaultdict(dict)  # by step, and then by prompt
        for entry in self._read_log("samples.jsonl"):
            self.samples[entry["step"]][_text(entry, "prompt")] = _text(entry, "text")

        settings = RESOLVED_SETTINGS if (folder / RESOLVED_SETTINGS).exists() else SETTINGS
        self.settings = self._read_file(settings, _parse_settings) or {}
        self.text = _text(latest(inherited + entries), "val_text") or val_text_of(self.settings)
        self.timeline = self._read_file("timeline.json", _parse_timeline)
        self._state = self._read_file("run.json", lambda content: with_gpus(json.loads(content))) or {}
        self.plugin_hash = _text(self._state, "plugin_hash")
        self._add_costs()

    @property
    def status(self) -> str:
        if self._state.get("finished_step") == self.step:  # else the run was made longer after it finished
            return "finished"
        if self.events and self.events[-1].name == "stop" and self.events[-1].step >= self.step:
            return "stopped"
        return "unfinished"

    def setting(self, name: str) -> str:
        value = self.settings.get(name)
        if value in (None, []):
            return NOT_SET
        if isinstance(value, list):
            return ", ".join(map(str, value))
        return str(value).lower() if isinstance(value, bool) else str(value)

    def join_to_parent(self, others: Sequence["Run"]) -> None:
        """Start a branch's curves where they leave its parent's, or at step 0 if no other run shows that part."""
        for key, joined in self._parent.items():
            if key in _NOT_INHERITED:
                continue
            end = max(joined.items())
            if any(end in other.curves[key].items() for other in others):
                joined = Curve([end])
            for step, value in self.curves[key].items():
                joined.add(step, value)
            self.curves[key] = joined
            self.step = max(self.step, *joined)

    def count_parameters(self) -> None:
        """Each count becomes a curve of one point, so that it is shown as any other figure is."""
        counts = self._state
        if "parameters" not in counts:
            try:
                counts = parameters_of(self.folder)
            except UserError as error:
                self.problems.append(f"checkpoint: its parameters are not counted, because {error}")
        for key in ("parameters", "non_embedding_parameters"):
            if counts.get(key):
                self.curves[key].add(0, counts[key])

    def _add_costs(self) -> None:
        """FLOPs and GPU-hours are summed entry by entry, since a branch or a resume may change their rates.

        Like the tokens and the time, a branch's include its ancestors'.
        """

        def whole(key: str) -> Curve:
            return Curve(sorted((self._parent.get(key, Curve()) | self.curves[key]).items()))

        tokens = self.curves["tokens"] = whole("tokens")
        seconds = self.curves["elapsed_s"] = whole("elapsed_s")
        speeds = whole("tokens_per_s").finite()
        tflops = whole("tflops").finite()
        self.curves["flops"] = tokens.times({at: tflops[at] * 1e12 / speeds[at] for at in tflops if speeds.get(at)})
        gpus = whole("gpus").finite()
        if "gpus" in self._state:  # for the entries of earlier releases
            gpus = dict.fromkeys(seconds, self._state["gpus"]) | gpus
        self.curves["gpu_hours"] = seconds.times({step: count / 3600 for step, count in gpus.items()})

    def _read_log(self, name: str) -> list[LogEntry]:
        entries, damaged = scan_log(self.folder / name)
        if damaged:
            lines = plural(len(damaged), "line")
            self.problems.append(f"{name}: left out {lines} with no JSON object and step, from line {damaged[0]} on")
        return entries

    def _read_file(self, name: str, parse: Callable[[bytes], Any]) -> Any:
        """Returns None if the file is missing, or can't be parsed."""
        try:
            return parse((self.folder / name).read_bytes())
        except FileNotFoundError:
            pass
        except UserError as error:
            self.problems.append(f"{name}: left out, because {error}")
        except (yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError):
            self.problems.append(f"{name}: left out, because it is damaged")
        return None


def _tell_plugins_apart(runs: list[Run]) -> None:
    """A plugin that was edited between two runs is another setting, though its path is the same."""
    versions = {(run.setting("plugin"), run.plugin_hash) for run in runs if run.plugin_hash}
    counts = Counter(name for name, _ in versions)
    for run in runs:
        if run.plugin_hash and counts[run.setting("plugin")] > 1:
            run.settings["plugin"] = f"{run.setting('plugin')} ({run.plugin_hash[:8]})"


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Read each folder once. A run's name is the shortest end of its path that is unique among them."""
    given = {folder.resolve(): folder for folder in folders}
    runs = []
    try:
        for path, folder in given.items():
            depth = 1
            while any(other != path and other.parts[-depth:] == path.parts[-depth:] for other in given):
                depth += 1
            runs.append(Run(folder, str(Path(*path.parts[-depth:]))))
        _tell_plugins_apart(runs)
        for run in runs:
            run.join_to_parent([other for other in runs if other is not run])
            run.count_parameters()
    except OSError as error:
        raise UserError(f"can't read {error.filename or folder}: {error.strerror}") from error
    return runs


def names_under(group: str, runs: Iterable[Run]) -> list[str]:
    """The names that any of the runs has logged under `sources`, `tasks` or `layers`."""
    keys = [key for run in runs for key, curve in run.curves.items() if curve and key.startswith(f"{group}/")]
    return list(dict.fromkeys(key.partition("/")[2].rpartition("/")[0] for key in keys))


def _curves_of(entries: list[LogEntry]) -> dict[str, Curve]:
    """A curve for each of a log's keys. A nested one is named by its path, as in `tasks/NAME/acc`."""
    curves: dict[str, Curve] = defaultdict(Curve)

    def add(step: int, name: str, value: Any) -> None:
        if isinstance(value, list) and name.startswith("layers/"):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            for key, inner in value.items():
                add(step, f"{name}/{key}", inner)
        else:
            curves[name].add(step, value)

    for entry in entries:
        for name, value in entry.items():
            add(entry["step"], name, value)
    return curves


def _require_run(folder: Path) -> None:
    if any((folder / name).exists() for name in _FILES):
        return
    fix = "Give the folder that was train's --out."
    if any(folder.glob("*/metrics.jsonl")):
        fix = f"For the runs in it, give {folder}/*/"
    elif (folder.parent / "metrics.jsonl").exists() and folder.exists():
        fix = f"Did you mean {folder.parent}?"
    cause = "is not a run's folder: it has no metrics.jsonl" if folder.exists() else "does not exist"
    raise UserError(f"{folder} {cause}. {fix}")


def _text(entry: LogEntry, key: str) -> str:
    return str(entry.get(key) or "")


def _parse_settings(content: bytes) -> dict[str, Any]:
    """Each of a plugin's arguments becomes a setting of its own, so that it can be swept."""
    settings = {str(key): value for key, value in (yaml.safe_load(content) or {}).items()}
    args = split_args(settings.pop("plugin_args", None) or ())
    return settings | {f"plugin_args.{key}": _number_or_text(text) for key, text in args.items()}


def _number_or_text(text: str) -> float | str:
    for kind in int, float:
        with suppress(ValueError):
            return kind(text)
    return text


def _parse_timeline(content: bytes) -> tuple[int, list[list[Span]]] | None:
    """The step, and each worker's spans."""
    stored = json.loads(content)
    if stored["format"] > TIMELINE_FORMAT:
        raise UserError(f"format {stored['format']} needs a newer Argonne")
    workers = [[Span(**span) for span in spans] for spans in stored["workers"]]
    for spans in workers:
        if not all(span.kind in SPAN_KINDS and -_LARGEST < span.start <= span.end < _LARGEST for span in spans):
            raise ValueError
    return (int(stored["step"]), workers) if any(workers) else None
