"""Logging and number formatting. Messages go to stderr, so that stdout holds only results."""

import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from typing import TextIO

from tqdm import tqdm

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\udc80-\udcff]")  # and a path's bytes that aren't UTF-8
_REORDERING = re.compile(r"[\u202a-\u202e\u2066-\u2069]")  # these show what follows them in another order
_listeners: list[Callable[[str], None]] = []


def printable(text: str) -> str:
    """Escape control characters, so that a user's text or a model's output can't control the terminal."""
    text = _REORDERING.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", text.replace("\r\n", "\n"))


def add_log_listener(listener: Callable[[str], None]) -> None:
    """Also send every logged message to `listener`. Workers use this, since their stderr is a log file."""
    _listeners.append(listener)


def log(message: str) -> None:
    for listener in _listeners:
        listener(message)
    try:
        tqdm.write(printable(message), file=sys.stderr)
        sys.stderr.flush()
    except OSError:  # the terminal has closed, or Ctrl-C has ended `tee`: no reason to lose a run
        silence(sys.stderr)


def silence(stream: TextIO) -> None:
    """Redirect a broken stream to /dev/null, or Python would fail on it again when it flushes at exit."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def log_if_large(doing: str, size: float) -> None:
    """Announce a read or write of more than 1 GB, which takes long enough to look like a hang."""
    if size > 1e9:
        log(f"{doing} ({format_bytes(size)})")


def warn(message: str) -> None:
    log(f"warning: {message}")


def throttled(seconds: float = 10) -> Callable[[str], None]:
    """Return a `log` that prints at most one message every `seconds`, and none in the first `seconds`."""
    last = time.monotonic()

    def throttled_log(message: str) -> None:
        nonlocal last
        if time.monotonic() - last >= seconds:
            last = time.monotonic()
            log(message)

    return throttled_log


def is_interactive() -> bool:
    """Whether a progress bar can redraw itself: in a terminal or a notebook, but not in a log file."""
    return sys.stderr.isatty() or in_notebook()


def in_notebook() -> bool:
    return type(sys.stderr).__module__.startswith("ipykernel")


def _scaled(value: float, units: tuple[str, ...]) -> str:
    for unit in units[:-1]:
        if abs(value) < 999.5:
            return f"{value:.3g}{unit}"
        value /= 1000
    return f"{value:.3g}{units[-1]}"


def format_count(count: float) -> str:
    return _scaled(count, ("", "K", "M", "B", "T"))


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def first_few(names: Sequence[str], most: int, separator: str = ", ") -> str:
    """The first `most` names, and a count of the rest."""
    shown = separator.join(names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def format_bytes(size: float) -> str:
    return _scaled(size, (" B", " kB", " MB", " GB", " TB", " PB"))


def format_duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.2g}s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s"
