"""Reading a run's logs, which may still be growing. This imports neither torch nor numpy."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

TIMELINE_FORMAT = 1

LogEntry = dict[str, Any]


def as_json(value: Any) -> Any:
    """Plain data for strict JSON. NaN and infinity become None, and what JSON has no type for becomes text."""
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)


def read_log(out: Path, name: str) -> list[LogEntry]:
    """The intact entries of `metrics`, `samples`, `events` or `parent`."""
    entries, _ = scan_log(out / f"{name}.jsonl")
    return entries


def latest(entries: Iterable[LogEntry]) -> LogEntry:
    """The last value of each key."""
    return {key: value for entry in entries for key, value in entry.items()}


def scan_log(path: Path) -> tuple[list[LogEntry], list[int]]:
    """A log's entries, and the numbers of its damaged lines. A half-written last line is neither."""
    entries = []
    damaged = []
    with suppress(FileNotFoundError, NotADirectoryError), path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            try:
                entry = json.loads(line)
                if not 0 <= entry["step"] < 1e15:
                    raise ValueError
                entries.append(entry | {"step": int(entry["step"])})
            except (ValueError, KeyError, TypeError, RecursionError):
                if line.strip() and line.endswith("\n"):
                    damaged.append(number)
    return entries, damaged
