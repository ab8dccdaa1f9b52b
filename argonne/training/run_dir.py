"""A run's folder: its lock, its logs, and the plan that it stores between commands."""

import errno
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from argonne.checkpoint.format import LogEntry, list_checkpoints, prune, read_log, set_aside
from argonne.console import log, warn
from argonne.errors import RunFailed, UserError
from argonne.files import is_disk_full, unused_name, write_text
from argonne.ownership import SETTINGS, is_run, others_files, release_all, remove_temporaries, sealed, settings_file
from argonne.planner.plan import Plan
from argonne.records import from_dict
from argonne.training.job import Job


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Hold the folder's lock, which the kernel drops if we die. A new folder that stays empty is removed again."""
    made = not os.path.exists(out)
    try:
        if others := others_files(out):
            raise UserError(
                f"{out} holds {', '.join(others)}, which Argonne did not write, under names that a run needs. "
                "Move them, or choose another --out."
            )
        out.mkdir(parents=True, exist_ok=True)
        if not os.access(out, os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, "it is read-only")
        descriptor = os.open(out / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        fix = "Make it writable, or copy it and give the copy as --out" if is_run(out) else "Choose another --out"
        raise UserError(f"{out} can't be the run's folder: {error.strerror}. {fix}.") from error
    with ExitStack() as stack:
        if made:  # after the lock is closed, since NFS keeps an open file's entry even once it is unlinked
            stack.callback(_remove_if_empty, out)
        stack.callback(os.close, descriptor)
        _lock(descriptor, out)
        identity = os.stat(out)
        try:
            remove_temporaries(out)
            release_all(out)
            yield
        except Exception:
            require_in_place(out, identity)
            raise
        finally:
            with suppress(OSError):
                if made and os.listdir(out) == [".lock"]:
                    (out / ".lock").unlink()


def _lock(descriptor: int, out: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            raise UserError(f"another run is using {out}. Wait for it, or choose another --out.") from error
        warn(f"{out} is on a file system without locks, so nothing keeps a second run out of it.")


def _remove_if_empty(out: Path) -> None:
    with suppress(OSError):
        out.rmdir()


def require_in_place(out: Path, identity: os.stat_result) -> None:
    """End the run if `out` is no longer the folder that had this `identity`. It may be another run's by now."""
    if not os.path.exists(out) or not os.path.samestat(os.stat(out), identity):
        raise RunFailed(f"{out} was moved or deleted during the run. To go on, give its new name as --out.")


def append_log(out: Path, name: str, entry: LogEntry) -> LogEntry:
    """Append to `NAME.jsonl`. Returns the entry as it was written."""
    entry = json.loads(json.dumps(entry), parse_constant=lambda _: None)  # JSON has no NaN or infinity
    try:
        with (out / f"{name}.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")
    except OSError as error:
        raise RunFailed(
            f"{out / name}.jsonl could not be written ({error.strerror}). The checkpoints are intact. "
            f"{'Free some of the disk or the quota' if is_disk_full(error) else 'Make it writable'}, "
            "then run the same command again."
        ) from error
    return entry


def rewind_logs(out: Path, step: int) -> None:
    """Drop the metrics and samples after `step`, which will be logged again. Events did happen, so they stay."""
    for name in ("metrics", "samples", "events"):
        entries = [entry for entry in read_log(out, name) if name == "events" or entry["step"] <= step]
        path, text = out / f"{name}.jsonl", "".join(json.dumps(entry) + "\n" for entry in entries)
        if not path.exists() or path.stat().st_size != len(text):
            write_text(path, text)


def best_step(out: Path, among: set[int]) -> int | None:
    entries = [
        entry for entry in read_log(out, "metrics") if entry["step"] in among and entry.get("val_loss") is not None
    ]
    return min(entries, key=lambda entry: entry["val_loss"])["step"] if entries else None


def prune_checkpoints(job: Job) -> None:
    """Beside the newest, keep the best, and the start of each wsd decay, from which a longer run goes on."""
    out, recipe = job.folder, job.recipe
    spared = {best_step(out, set(list_checkpoints(out)))}
    if recipe.lr_schedule == "wsd":
        shorter = (re.search(r"\.of-(\d+)-steps", name) for name in os.listdir(out))
        totals = {recipe.steps, *(int(match[1]) for match in shorter if match)}
        spared |= {replace(recipe, steps=total).decay_start for total in totals}
    prune(out, job.intervals.keep_checkpoints, {step for step in spared if step is not None})


def keep_shorter_run(out: Path, steps: int, resumed_at: int) -> None:
    """Rename what extending a run of `steps` would write over. The newest checkpoint goes last, in case of a kill."""
    label, later = f"of-{steps}-steps", [path for step, path in list_checkpoints(out).items() if step > resumed_at]
    for name in ("metrics.jsonl", "samples.jsonl") if later else ():
        if (out / name).exists():
            shutil.copyfile(out / name, unused_name(out / f"{name}.{label}"))
    paths = [path for path in (out / "final", out / "adapter", *reversed(later)) if path.exists()]
    if kept := [set_aside(path, label).name for path in paths]:
        log(f"The shorter run's end is kept as {', '.join(kept)}.")


@dataclass(frozen=True)
class RunState:
    """run.json. It is written when a plan is chosen or changed, and once the final model is exported."""

    plan: Plan
    plan_key: str
    finished_step: int | None = None
    format_version: int = 3

    def write(self, out: Path) -> None:
        write_text(out / "run.json", json.dumps(asdict(self), indent=2) + "\n")

    @staticmethod
    def read(out: Path) -> "RunState | None":
        """None if it is missing or unreadable, since all of it can be worked out again."""
        try:
            return from_dict(RunState, json.loads((out / "run.json").read_bytes()))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError, AttributeError) as error:
            warn(f"{out / 'run.json'} can't be read, and is ignored: {error}")
            return None


def write_plan(job: Job) -> None:
    """Write run.json, and the settings to config.yaml unless that file is the user's."""
    path = settings_file(job.folder)  # first, since run.json makes the folder a run's
    RunState(job.plan, job.plan_key).write(job.folder)
    if path:
        write_text(path, sealed(_as_yaml(job.settings)))


def seal_released_settings(out: Path, settings: dict[str, Any]) -> None:
    """0.1.0 wrote config.yaml with no checksum. It is ours if it says exactly what the checkpoint does."""
    if (path := out / SETTINGS).is_file() and path.read_bytes() == _as_yaml(settings).encode():
        write_text(path, sealed(_as_yaml(settings)))


def _as_yaml(settings: dict[str, Any]) -> str:
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
