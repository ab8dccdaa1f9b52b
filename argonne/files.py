"""Atomic writes, reading JSON files, the cache folder, and checking for disk space."""

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from typing import Any

from argonne.console import format_bytes
from argonne.errors import UserError

TEMPORARY = ".tmp"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary name for a file or a folder, then sync what was written there and rename it to `path`."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}{TEMPORARY}")
    remove(temporary)
    try:
        yield temporary
        publish(temporary, path)
    finally:
        remove(temporary)


def publish(temporary: Path, path: Path) -> None:
    """Sync a finished file or folder and rename it to `path`, replacing what is there."""
    for item in (*temporary.rglob("*"), temporary):
        sync(item)
    replaced = path.with_name(f".{path.name}.replaced{TEMPORARY}")
    if path.is_dir():  # a rename can't replace a folder that has files in it
        remove(replaced)
        path.rename(replaced)
    temporary.replace(path)
    sync(path.parent)
    remove(replaced)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Path, values: object) -> None:
    write_text(path, json.dumps(values, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object, in any Unicode encoding. Returns {} if the file doesn't exist."""
    if not os.path.lexists(path):
        return {}
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} can't be read as JSON: {error}. Correct it, or copy it again.") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold a JSON object, but holds a {type(values).__name__}.")
    return values


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def unused_name(path: Path) -> Path:
    """`path` if nothing has that name, else the first of `path-2`, `path-3` and so on that is free."""
    numbered = (path.with_name(f"{path.name}-{number}") for number in count(2))
    return next(other for other in chain([path], numbered) if not os.path.lexists(other))


def cache_folder(chosen: str | Path | None = None) -> Path:
    """`--cache-dir`, else ARGONNE_CACHE, else the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "argonne"
    return Path(chosen or os.environ.get("ARGONNE_CACHE") or default).expanduser().absolute()


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def describe_os_error(error: OSError) -> str:
    fix = "Free some of the disk or the quota" if is_disk_full(error) else "Check the path and its permissions"
    return f"{error.filename}: {error.strerror}. {fix}, then run the same command again."


def free_space(path: Path) -> int:
    """Free bytes on the disk that holds `path`, or will once it is made."""
    path = path.absolute()
    return shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free


def require_space(path: Path, needed: float, what: str, fix: str) -> None:
    if needed > (free := free_space(path)):
        raise UserError(
            f"{what} will take about {format_bytes(needed)} in {path}, which has {format_bytes(free)} free. {fix}"
        )
