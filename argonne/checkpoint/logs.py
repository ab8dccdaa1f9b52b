"""Reading a run's logs, which may still be growing. This imports neither torch nor numpy."""

import json
import math
import os
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO

TIMELINE_FORMAT = 1

LogEntry = dict[str, Any]


def as_json(value: Any) -> Any:
    """Plain data for strict JSON. NaN and infinity become None, and what JSON has no type for becomes text."""
    return json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)


def read_log(out: Path, name: str, first: int = 0, last: float = math.inf) -> list[LogEntry]:
    """The intact entries of a log such as `metrics`, from step `first` to `last`. It reads little else of the file."""
    with suppress(FileNotFoundError, NotADirectoryError), (out / f"{name}.jsonl").open("rb") as file:
        seek_step(file, first)
        return list(takewhile(lambda entry: entry["step"] <= last, intact_entries(file)))
    return []


def seek_step(file: BinaryIO, step: float) -> int:
    """Go past the whole lines of earlier steps, by a binary search. Returns that offset."""

    def seek_line(offset: int) -> int:
        file.seek(offset)
        if offset:
            file.readline()
        return file.tell()

    def next_step(offset: int) -> float:
        seek_line(offset)
        whole_lines = (line for line in file if line.endswith(b"\n"))
        return next((entry["step"] for entry in intact_entries(whole_lines)), math.inf)

    size = file.seek(0, os.SEEK_END)
    return seek_line(bisect_left(range(size), step, key=next_step))


def intact_entries(lines: Iterable[bytes]) -> Iterator[LogEntry]:
    for line in lines:
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            entry = json.loads(line.decode("utf-8-sig", "replace"))
            if 0 <= entry["step"] < 1e15:
                yield entry | {"step": int(entry["step"])}


def latest(entries: Iterable[LogEntry]) -> LogEntry:
    """The last value of each key."""
    return {key: value for entry in entries for key, value in entry.items()}


def scan_log(path: Path) -> tuple[list[LogEntry], list[int]]:
    """A log's entries, and the numbers of its damaged lines. A half-written last line is neither."""
    entries = []
    damaged = []
    with suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            intact = list(intact_entries([line]))
            entries += intact
            if not intact and line.strip() and line.endswith(b"\n"):
                damaged.append(number)
    return entries, damaged
