"""Reading a run's folder, which may still be growing and may lack any of its files."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from argonne.errors import UserError
from argonne.ownership import RESOLVED_SETTINGS, SETTINGS
from argonne.records import from_dict

TIMELINE_FORMAT = 1
_FILES = ("metrics.jsonl", "events.jsonl", "samples.jsonl", "config.yaml")
_LARGEST = 1e100  # beyond this a value counts as infinite, so that an axis's arithmetic can't overflow

Point = tuple[int, float | None]  # a step and its value; None where that was not finite


@dataclass
class Curve:
    points: list[Point] = field(default_factory=list)

    def add(self, step: int, value: float | None) -> None:
        """Append a point. After a rollback or a resume, it replaces those at its step or later."""
        while self.points and self.points[-1][0] >= step:
            self.points.pop()
        self.points.append((step, value))

    def values(self) -> list[float]:
        return [value for _, value in self.points if value is not None]

    @property
    def last(self) -> float | None:
        return self.points[-1][1] if self.points else None


@dataclass(frozen=True)
class Event:
    step: int
    name: str
    detail: str


@dataclass(frozen=True)
class Sample:
    step: int
    prompt: str
    text: str


@dataclass(frozen=True)
class Span:
    kind: str
    stage: int
    start: float
    end: float


@dataclass(frozen=True)
class Timeline:
    step: int
    workers: list[list[Span]]


@dataclass
class Run:
    name: str
    folder: Path
    curves: defaultdict[str, Curve] = field(default_factory=lambda: defaultdict(Curve))  # by metrics.jsonl's keys
    sources: defaultdict[str, Curve] = field(default_factory=lambda: defaultdict(Curve))  # a mix's validation losses
    tasks: dict[str, dict[str, Curve]] = field(default_factory=dict)  # by name, then acc, acc_norm and examples
    events: list[Event] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    timeline: Timeline | None = None
    causal: bool = True  # else its scores can't be compared with any other run's
    finished_step: int | None = None
    problems: list[str] = field(default_factory=list)  # what could not be read

    @property
    def step(self) -> int:
        return max((curve.points[-1][0] for curve in self.curves.values() if curve.points), default=0)

    @property
    def status(self) -> str:
        if self.finished_step == self.step:  # else the run was made longer after it finished
            return "finished"
        stopped = self.events and self.events[-1].name == "stop" and self.events[-1].step >= self.step
        return "stopped" if stopped else "unfinished"


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Read each folder once. A run's name is the shortest end of its path that is unique among them."""
    paths = list({folder.resolve(): folder for folder in folders}.items())
    runs = []
    for path, given in paths:
        depth = 1
        while any(other != path and other.parts[-depth:] == path.parts[-depth:] for other, _ in paths):
            depth += 1
        runs.append(read_run(given, str(Path(*path.parts[-depth:]))))
    for run in runs:
        _join_to_parent(run, runs)
    return runs


def _join_to_parent(run: Run, runs: Sequence[Run]) -> None:
    """Start a branch's curves where they leave its parent's, or at step 0 if no other run shows that part."""
    entries = list(_log_entries(run, "parent.jsonl"))
    for key in ("loss", "val_loss", "val_bpb", "lr", "grad_norm"):
        if history := [(entry["step"], _number(entry[key])) for entry in entries if key in entry]:
            shown = any(history[-1] in other.curves[key].points for other in runs if other is not run)
            own, run.curves[key] = run.curves[key], Curve(history[-1:] if shown else history)
            for point in own.points:
                run.curves[key].add(*point)


def read_run(folder: Path, name: str) -> Run:
    run = Run(name, folder)
    try:
        _require_run(folder)
        _read_logs(run)
        settings = RESOLVED_SETTINGS if (folder / RESOLVED_SETTINGS).exists() else SETTINGS
        with _optional_file(run, settings, "it is not a YAML mapping") as path:
            run.settings = {str(key): value for key, value in (yaml.safe_load(path.read_bytes()) or {}).items()}
        with _optional_file(run, "timeline.json") as path:
            _read_timeline(run, json.loads(path.read_bytes()))
        with _optional_file(run, "run.json") as path:
            run.finished_step = json.loads(path.read_bytes())["finished_step"]
    except OSError as error:
        raise UserError(f"can't read {error.filename or folder}: {error.strerror}") from error
    return run


def _require_run(folder: Path) -> None:
    if any((folder / name).exists() for name in _FILES):
        return
    nearby = [path.parent for path in sorted(folder.glob("*/metrics.jsonl"))]
    if (folder.parent / "metrics.jsonl").exists() and folder.exists():
        nearby = [folder.parent]
    fix = f"Did you mean {' '.join(map(str, nearby[:3]))}?" if nearby else "Give the folder that was train's --out."
    cause = "is not a run's folder: it has no metrics.jsonl" if folder.exists() else "does not exist"
    raise UserError(f"{folder} {cause}. {fix}")


def _log_entries(run: Run, name: str) -> Iterator[dict[str, Any]]:
    """The entries of a JSON Lines file. Damaged lines are skipped, and reported in `run.problems`."""
    if not (run.folder / name).exists():
        return
    damaged = []
    with (run.folder / name).open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            try:
                entry = json.loads(line)
            except (ValueError, RecursionError):
                if not line.endswith("\n"):  # being written at this moment
                    break
                entry = None
            if isinstance(entry, dict) and (step := _number(entry.get("step"))) is not None and step >= 0:
                yield entry | {"step": int(step)}
            elif line.strip():
                damaged.append(number)
    if damaged:
        where = f"line {damaged[0]}" if len(damaged) == 1 else f"{len(damaged)} lines, from line {damaged[0]} on"
        run.problems.append(f"{name}: left out {where}, where a JSON object with a step was expected")


def _number(value: Any) -> float | None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return float(value) if is_number and abs(value) < _LARGEST else None


def _text(entry: dict[str, Any], key: str) -> str:
    return "" if entry.get(key) is None else str(entry[key])


def _by_name(value: Any) -> list[tuple[str, dict[str, Any]]]:
    return [pair for pair in value.items() if isinstance(pair[1], dict)] if isinstance(value, dict) else []


def _read_logs(run: Run) -> None:
    for entry in _log_entries(run, "metrics.jsonl"):
        step, sources, tasks = entry.pop("step"), entry.pop("sources", None), entry.pop("tasks", None)
        run.causal &= entry.pop("causal", True) is not False
        for key, value in entry.items():
            run.curves[key].add(step, _number(value))
        for name, source in _by_name(sources):
            run.sources[name].add(step, _number(source.get("val_loss")))
        for name, task in _by_name(tasks):
            curves = run.tasks.setdefault(name, {key: Curve() for key in ("acc", "acc_norm", "examples")})
            for key, curve in curves.items():
                curve.add(step, _number(task.get(key)))
    for entry in _log_entries(run, "events.jsonl"):
        run.events.append(Event(entry["step"], _text(entry, "event"), _text(entry, "detail")))
    # If a step was taken twice, its later sample replaces the earlier one.
    samples = {(it["step"], _text(it, "prompt")): _text(it, "text") for it in _log_entries(run, "samples.jsonl")}
    run.samples = sorted((Sample(*key, text) for key, text in samples.items()), key=lambda sample: sample.step)


@contextmanager
def _optional_file(run: Run, name: str, damage: str = "it is damaged") -> Iterator[Path]:
    """Yield the file's path. Ignore a missing file, and report one that fails to parse in `run.problems`."""
    try:
        yield run.folder / name
    except FileNotFoundError:
        return
    except (yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        run.problems.append(f"{name}: left out, because {damage}")


def _read_timeline(run: Run, stored: Any) -> None:
    if stored["format"] > TIMELINE_FORMAT:
        run.problems.append(f"timeline.json: left out, because format {stored['format']} needs a newer Argonne")
        return
    timeline = from_dict(Timeline, {"step": stored["step"], "workers": stored["workers"]})
    if not all(-_LARGEST < span.start <= span.end < _LARGEST for spans in timeline.workers for span in spans):
        raise ValueError("a span ends before it starts")
    run.timeline = timeline if any(timeline.workers) else None
