"""From a command to a job: its run, its plan, its deadline, and its folder made ready."""

import json
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from argonne.checkpoint.format import list_checkpoints
from argonne.checkpoint.logs import read_log
from argonne.checkpoint.migrations import seal_released_settings
from argonne.console import format_bytes, format_duration, log, plural, printable
from argonne.data.chat.conversations import Conversations
from argonne.data.corpus import Corpus
from argonne.data.readers.tasks import load_tasks
from argonne.errors import UserError
from argonne.files import require_space
from argonne.job.branch import begin_branch
from argonne.job.data import warn_of_repeats
from argonne.job.migrations import as_its_release_wrote
from argonne.job.plan import plan_run
from argonne.job.plugins import attach_plugin, refuse_idle_flags
from argonne.job.pushes import check_pushes, push_finished
from argonne.job.run import Run, resolve_run
from argonne.job.summary import calibrated, dry_run_json, dry_run_text, summary
from argonne.job.time_limit import deadline, parse_duration
from argonne.planner.hardware import Hardware
from argonne.planner.plan import Plan
from argonne.plugin import OPTIMIZER_SETTINGS, Plugin
from argonne.settings.flags import Flags, given, group, only
from argonne.settings.options import (
    FinetuneOptions,
    IntervalOptions,
    MachineOptions,
    ModelOptions,
    SharedOptions,
    sources_of,
)
from argonne.training.job import Intervals, Job, checkpoint_size
from argonne.training.run_dir import RunState, keep_shorter_run, write_plan


@dataclass
class Command:
    """What the user gave on the command line and in `--config`."""

    options: SharedOptions
    began: float  # Unix time
    plugin: Plugin | None = None
    launched: float | None = None  # when torchrun began, which may have restarted the command since

    @property
    def out(self) -> Path:
        return Path(self.options.run.out or ".")

    @property
    def device(self) -> str:
        return self.options.machine.device or "auto"


@dataclass(frozen=True)
class Outcome:
    out: Path
    status: Literal["finished", "stopped", "stuck", "planned"]
    step: int
    plugin: Plugin | None = None

    @property
    def exit_code(self) -> int:
        return 75 if self.status == "stopped" else 0


def resolve(command: Command, hardware: Hardware) -> Job | Outcome:
    """Returns an outcome if there is nothing to train. Unless it is a dry run, the caller holds the folder's lock."""
    options = command.options
    supervision = options.supervision
    out = command.out
    dry_run = bool(options.run.dry_run)
    hardware = hardware.in_cluster(options.machine.network, options.machine.gpus_per_node)
    # These come before the data, which may take hours to tokenize.
    ends = deadline(supervision.time_limit, command.launched or command.began)
    check_trackers(supervision.track or ())
    check_pushes(supervision, out, dry_run)
    tasks = load_tasks(options.intervals.eval_tasks or ())

    run = resolve_run(given(options), isinstance(options, FinetuneOptions), hardware)
    attach_plugin(run, command.plugin)
    if run.plugin and run.plugin.unbound.make_optimizer:
        refuse_idle_flags(given(options), run.stored)
    step = run.progress.step
    state = RunState.read(out) if out.is_dir() else None
    model = run.stored.checkpoint.path if run.stored and run.edit else out / "final"
    if state and state.finished_step == step == run.recipe.steps and model.exists() and not dry_run:
        print(printable(f"This run finished at step {step}, and its model is in {model}. A larger --steps extends it."))
        push_finished(supervision, out, step, with_checkpoint=True)
        return Outcome(out, "finished", step)

    tasks = tasks or load_tasks(run.flags.get("eval_tasks", ()))  # a resumed run keeps its tasks
    if run.data and run.tokenizer and not run.resuming:
        warn_of_repeats(run.data, run.epochs)
    estimate, request, plan_key = plan_run(run, hardware, state)
    if dry_run:
        estimate = calibrated(estimate)
        print((dry_run_json if options.run.json else dry_run_text)(run, estimate, request), flush=True)
        if supervision.time_limit:
            limit = parse_duration(supervision.time_limit)
            jobs = math.ceil(run.steps_left * estimate.step_seconds / limit)
            log(f"time limit: {format_duration(limit)}, so about {plural(jobs, 'job')}")
        return Outcome(out, "planned", step)

    assert run.tokenizer and run.data
    settings = _settings(run, estimate.plan)
    prompt = {"sample_prompt": run.data.sample_prompt} if isinstance(run.data, Conversations) else {}
    job = Job(
        out=str(out),
        run_id=run.run_id,
        config=run.config,
        tokenizer=run.tokenizer,
        tuning=run.tuning,
        origin=run.origin,
        data=run.data,
        recipe=run.recipe,
        intervals=group(Intervals, prompt | settings),
        hardware=hardware,
        plan=estimate.plan,
        plan_key=plan_key,
        settings=settings,
        cache_dir=settings.get("cache_dir"),
        checkpoint=str(run.stored.checkpoint.path) if run.stored else None,
        clock_zero=command.began - _elapsed(run, out),
        deadline=ends,
        hang_timeout=supervision.hang_timeout,
        pushes_checkpoints=bool(supervision.push_checkpoints),
        profile=bool(options.run.profile),
        plugin=run.plugin,
        edit=run.edit,
        tasks=tasks,
    )
    log(summary(run, estimate))
    if ends:
        log(f"time limit: {format_duration(max(0, ends - time.time()))} left")
    size = checkpoint_size(estimate.work)
    _check_disk_space(job, size, run.steps_left)
    if supervision.push_checkpoints:
        log(
            f"uploads: {format_bytes(size)} for each checkpoint, to {supervision.push_to_hub}. Each deletes this "
            f"run's previous one there, so the Hub stores up to {format_bytes(2 * size)}."
        )
    return _prepare_folder(job, run)


def check_trackers(names: Iterable[str]) -> None:
    for name in names:
        spec = find_spec(name)
        if spec is None or spec.origin is None:  # no origin: a folder of logs with that name, not the package
            raise UserError(f"--track {name} needs {name}, which is not installed: pip install {name}")


def _settings(run: Run, plan: Plan) -> Flags:
    """The contents of config.yaml. Checkpoints hold them and get shared, so uploads and `--on-exit` are left out."""
    settings = sources_of(run.flags) | only(ModelOptions, vars(run.config)) | given(run.recipe) | _intervals(run)
    if run.plugin:  # a resume reads neither from here
        settings["plugin"] = run.plugin.name
        if run.plugin.args:
            settings["plugin_args"] = run.plugin.args
        if run.plugin.unbound.make_optimizer:
            settings = {name: value for name, value in settings.items() if name not in OPTIMIZER_SETTINGS}
    settings |= only(MachineOptions, given(plan) | {"pp_schedule": plan.schedule})
    del settings["device"]
    return json.loads(json.dumps(as_its_release_wrote(settings)))  # tuples become lists


def _intervals(run: Run) -> Flags:
    steps = run.recipe.steps
    every = next((count for count in (100, 200, 500) if steps <= 6 * count), 1000)
    defaults: Flags = {
        "log_every": 10 if steps >= 100 else 1,
        "eval_every": every,
        "sample_every": every,
        "checkpoint_every": every,
        "checkpoint_minutes": 0.0 if run.flags.get("checkpoint_every") == 0 else 15.0,
        "keep_checkpoints": 3,
        "shard_above": 8_000_000_000,
        "rollback_spikes": False,
    }
    if isinstance(run.data, Corpus):  # a fine-tune's is a question from its data, which must not be stored
        defaults["sample_prompt"] = "Long long time ago, "
    return only(IntervalOptions, defaults | run.flags)


def _elapsed(run: Run, out: Path) -> float:
    """The steps after the last checkpoint are taken again, but their time has been spent."""
    logged = [entry["elapsed_s"] for entry in read_log(out, "metrics", run.progress.step) if run.stored]
    return max([run.progress.elapsed_s, *logged])


def _check_disk_space(job: Job, size: int, steps: int) -> None:
    intervals = job.intervals
    count = 1
    if intervals.checkpoint_every:
        count += steps // intervals.checkpoint_every
    if intervals.keep_checkpoints:  # beside them: the best, the one being written, and wsd's last before the decay
        most = intervals.keep_checkpoints + 2 + (job.recipe.lr_schedule == "wsd")
        most += 2 * job.pushes_checkpoints  # the one that is going up, and the next in line
        count = max(1, min(count, most - len(list_checkpoints(job.folder))))
    if intervals.keep_every:
        count += job.recipe.steps // intervals.keep_every - (job.recipe.steps - steps) // intervals.keep_every
    if job.plan.workers > 1 and size <= intervals.shard_above:
        count += 1  # the workers' parts, until they are merged
    total = count * size + 4 * job.config.parameter_count
    log(f"checkpoints: {format_bytes(size)} each, in {job.out}; up to {format_bytes(total)} with the final model")
    fewer = "Raise --keep-every" if intervals.keep_every else "Lower --keep-checkpoints"
    require_space(job.folder, total, "the checkpoints", f"{fewer}, or use another --out.")


def _prepare_folder(job: Job, run: Run) -> Job:
    """The first changes to the run's folder, once nothing is left to refuse."""
    stored = run.stored
    if stored and not stored.branching:
        seal_released_settings(job.folder, stored.checkpoint.header.settings)
        former_steps = stored.state.recipe.steps
        if former_steps != job.recipe.steps:
            keep_shorter_run(job.folder, former_steps, run.progress.step)
    write_plan(job)
    if job.origin and job.tuning.unfrozen is not None:
        from argonne.checkpoint.load import keep_origin  # it imports torch

        keep_origin(job.origin, job.folder)
    return begin_branch(job, stored, run.progress) if stored and stored.branching else job
