"""A run's folder: its lock, its logs, and the plan that it stores between commands."""

import errno
import fcntl
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from heapq import nsmallest
from operator import itemgetter
from pathlib import Path

import yaml

from argonne.checkpoint.format import list_checkpoints, prune, set_aside
from argonne.checkpoint.logs import LogEntry, as_json, intact_entries, read_log, seek_step
from argonne.console import log, warn
from argonne.errors import RunFailed, UserError
from argonne.files import is_disk_full, unused_name, write_json, write_text
from argonne.ownership import is_run, keep, others_files, release_all, remove_temporaries, sealed, settings_file
from argonne.planner.plan import Plan
from argonne.records import from_dict
from argonne.training.job import Job


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Hold the folder's lock, which the kernel drops if we die. A new folder that stays empty is removed again."""
    made = not os.path.exists(out)
    try:
        others = others_files(out)
        if others:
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
    try:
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
    finally:
        os.close(descriptor)
        if made:  # only now, since NFS keeps an open file's entry even once it is unlinked
            with suppress(OSError):
                out.rmdir()


def _lock(descriptor: int, out: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            raise UserError(f"another run is using {out}. Wait for it, or choose another --out.") from error
        warn(f"{out} is on a file system without locks, so nothing keeps a second run out of it.")


def is_in_use(out: Path) -> bool:
    """Whether another command holds the folder's lock."""
    try:
        with (out / ".lock").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno == errno.EAGAIN
    return False


def require_in_place(out: Path, identity: os.stat_result) -> None:
    """End the run if `out` is no longer the folder that had this `identity`. It may be another run's by now."""
    if not os.path.exists(out) or not os.path.samestat(os.stat(out), identity):
        raise RunFailed(f"{out} was moved or deleted during the run. To go on, give its new name as --out.")


def append_log(out: Path, name: str, entry: LogEntry) -> LogEntry:
    """Append to `NAME.jsonl`. Returns the entry as it was written."""
    entry = as_json(entry)
    path = out / f"{name}.jsonl"
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")
    except OSError as error:
        fix = "Free some of the disk or the quota" if is_disk_full(error) else "Make it writable"
        raise RunFailed(
            f"{path} could not be written ({error.strerror}). The checkpoints are intact. {fix}, "
            "then run the same command again."
        ) from error
    return entry


def rewind_log(out: Path, name: str, step: float) -> None:
    """Drop the entries after `step`, and a line that a kill cut short."""
    with (out / f"{name}.jsonl").open("ab+") as file:
        end = seek_step(file, step + 1)
        out_of_order = [entry for entry in intact_entries(file) if entry["step"] <= step]
        file.truncate(end)
    for entry in out_of_order:
        append_log(out, name, entry)


def prune_checkpoints(job: Job) -> None:
    """Beside the newest, keep the best, and the start of each wsd decay, from which a longer run goes on."""
    out = job.folder
    saved = list_checkpoints(out)
    entries = [entry for step in sorted(saved) for entry in read_log(out, "metrics", step, step)]
    scored = [entry for entry in entries if entry.get("val_loss") is not None]
    spared = {entry["step"] for entry in nsmallest(1, scored, key=itemgetter("val_loss"))}
    if job.recipe.lr_schedule == "wsd":
        shorter = re.findall(r"\.of-(\d+)-steps", " ".join(os.listdir(out)))
        spared |= {replace(job.recipe, steps=int(steps)).decay_start for steps in (job.recipe.steps, *shorter)}
    spared.update(filter(job.intervals.is_milestone, saved))  # a copy of the folder may lack their hidden marks
    prune(out, job.intervals.keep_checkpoints, spared)


def keep_shorter_run(out: Path, steps: int, resumed_at: int) -> None:
    """Rename what extending a run of `steps` would write over. The newest checkpoint goes last, in case of a kill."""
    label = f"of-{steps}-steps"
    later = [path for step, path in list_checkpoints(out).items() if step > resumed_at]
    if resumed_at == steps and not (out / "final").exists():  # as after edit_model, so this is the model's only copy
        keep(out, steps)
        log(f"The shorter run's end is kept, as the checkpoint of step {steps}.")
    for path in (out / "metrics.jsonl", out / "samples.jsonl"):
        if later and path.exists():
            shutil.copyfile(path, unused_name(Path(f"{path}.{label}")))
    kept = [set_aside(path, label).name for path in (out / "final", out / "adapter", *reversed(later)) if path.exists()]
    if kept:
        log(f"The shorter run's end is kept as {', '.join(kept)}.")


def cwd_hash() -> str:
    return hashlib.sha256(os.getcwdb()).hexdigest()


@dataclass(frozen=True)
class RunState:
    """run.json. It is written when a plan is chosen or changed, and once the final model is exported."""

    plan: Plan
    plan_key: str
    finished_step: int | None = None
    format_version: int = 3
    parameters: int | None = None  # these two are for the report
    non_embedding_parameters: int | None = None
    cwd_hash: str | None = None  # tells a branch whether the run's relative paths name the same files
    plugin_hash: str | None = None  # tells the report of an edit to the plugin between two runs

    @staticmethod
    def write(job: Job, finished_step: int | None = None) -> None:
        total = job.work.parameter_count
        rest = total - job.config.embedding_parameters
        state = RunState(job.plan, job.plan_key, finished_step, parameters=total, non_embedding_parameters=rest)
        hashes = {"cwd_hash": cwd_hash(), "plugin_hash": job.plugin and job.plugin.record().digest}
        write_json(job.folder / "run.json", asdict(state) | hashes)

    @staticmethod
    def read(out: Path) -> "RunState | None":
        """None if it is missing or unreadable, since all of it can be worked out again."""
        try:
            return from_dict(RunState, json.loads((out / "run.json").read_bytes()))
        except (FileNotFoundError, ValueError, TypeError, AttributeError):
            return None


def write_plan(job: Job) -> None:
    """Write run.json, and the settings to config.yaml unless that file is the user's."""
    path = settings_file(job.folder)  # first, since run.json makes the folder a run's
    RunState.write(job)
    if path:
        write_text(path, sealed(yaml.safe_dump(job.settings, sort_keys=False, allow_unicode=True)))
