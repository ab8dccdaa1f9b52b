"""From flags to a job: a new run or the one in `--out`, with its parallelism plan and its deadline."""

import hashlib
import importlib.util
import math
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import yaml

from argonne.checkpoint.format import list_checkpoints, read_log
from argonne.checkpoint.migrations import seal_released_settings
from argonne.console import format_bytes, format_duration, log, plural, printable, warn
from argonne.data.chat.conversations import Conversations
from argonne.data.readers.tasks import load_tasks
from argonne.errors import UserError
from argonne.files import require_space
from argonne.job.data_checks import check_data
from argonne.job.migrations import as_begun, as_its_release_wrote
from argonne.job.new_run import ResolvedConfig, from_model, from_scratch, sources_of
from argonne.job.plugins import with_plugin
from argonne.job.pushes import announce_pushes, check_pushes, push_finished
from argonne.job.summary import check_memory, dry_run_json, dry_run_text, summary
from argonne.planner.estimate import Estimate
from argonne.planner.hardware import Hardware, default_threads
from argonne.planner.plan import DEGREES, Plan, Precision
from argonne.planner.search import Request, choose_plan, why_no_compile, why_no_cuda_graphs
from argonne.planner.workload import Workload
from argonne.plugin import Plugin
from argonne.records import from_dict
from argonne.settings.flags import Flags, given, group, only
from argonne.settings.options import FinetuneOptions, MachineOptions, ModelOptions, SharedOptions
from argonne.training.job import Intervals, Job, checkpoint_size, workload
from argonne.training.run_dir import RunState, keep_shorter_run, write_plan

_COMPILE_SECONDS = {"cpu": 60, "cuda": 30}  # what compiling must save over a run to be on by default


@dataclass(frozen=True)
class Command:
    """What the user gave on the command line and in `--config`."""

    options: SharedOptions
    began: float  # Unix time
    plugin: Plugin | None = None
    launched: float | None = None  # when torchrun began, which may have restarted the command since

    @property
    def out(self) -> Path:
        return Path(self.options.run.out or ".")


@dataclass(frozen=True)
class Outcome:
    out: Path
    status: Literal["finished", "stopped", "planned"]
    step: int
    plugin: Plugin | None = None

    @property
    def exit_code(self) -> int:
        return 75 if self.status == "stopped" else 0


def resolve(command: Command, hardware: Hardware) -> Job | Outcome:
    """Returns an outcome if there is nothing to train. Unless it is a dry run, the caller holds the folder's lock."""
    options, out, dry_run = command.options, command.out, bool(command.options.run.dry_run)
    hardware = hardware.in_cluster(options.machine.network, options.machine.gpus_per_node)
    ends = deadline(options.supervision.time_limit, command.launched or command.began)
    check_trackers(options.supervision.track or ())
    check_pushes(options.supervision, out, dry_run)
    tasks = load_tasks(options.intervals.eval_tasks or ())  # before the data, which may take hours to tokenize
    resolved, state = _new_or_resumed(options, out, hardware), RunState.read(out) if out.is_dir() else None
    resolved = with_plugin(resolved, command.plugin)
    step = resolved.checkpoint.header.step if resolved.checkpoint else 0
    model = resolved.checkpoint.path if resolved.checkpoint and resolved.edit else out / "final"
    finished = state and state.finished_step == step == resolved.recipe.steps and model.exists()
    if finished and not dry_run:
        where = printable(str(model))
        print(f"This run finished at step {step}, and its model is in {where}. A larger --steps extends it.")
        push_finished(options.supervision, out, step, with_checkpoint=True)
        return Outcome(out, "finished", step)
    tasks = tasks or load_tasks(resolved.flags.get("eval_tasks", ()))  # a resumed run keeps its tasks
    check_data(resolved, tasks)

    work = workload(resolved.config, resolved.recipe, resolved.tuning, resolved.edit)
    work = replace(work, own_optimizer=bool(command.plugin and command.plugin.functions.make_optimizer))
    key, steps_left = _plan_key(options.machine, work, hardware), resolved.recipe.steps - step
    stored, machine = _stored_plan(resolved, state, key), options.machine
    if resolved.branching:
        from argonne.job.branch import begin_branch, parent_layout  # it imports torch

        stored, machine = parent_layout(resolved, machine, hardware)
    if _runs_own_python(resolved) and machine.cuda_graphs is None and hardware.kind == "cuda":
        log("A plugin's Python gets no CUDA graphs, since a replay would skip it. --cuda-graphs asks for them.")
        machine = replace(machine, cuda_graphs=False)
        stored = stored and replace(stored, cuda_graphs=False)
    plan = _with_compile_checked(stored or _new_plan(machine, work, hardware, steps_left), work, machine)
    plan = replace(plan, threads=options.machine.threads or default_threads(hardware, plan.workers))
    plan = replace(plan, deterministic=bool(options.machine.deterministic))
    estimate, request = Estimate(work, hardware, plan), _request(options.machine, plan.precision, plan.compile)
    # A stored plan may have run already, and a dry run on a CPU may be a login node that fills the caches for a job.
    check_memory(estimate, request, may_refuse=not stored and not (dry_run and hardware.kind == "cpu"))
    if dry_run:
        estimate = _calibrated(estimate)
        print((dry_run_json if options.run.json else dry_run_text)(resolved, estimate, request), flush=True)
        if limit := options.supervision.time_limit:
            jobs = math.ceil(steps_left * estimate.step_seconds / parse_duration(limit))
            log(f"time limit: {format_duration(parse_duration(limit))}, so about {plural(jobs, 'job')}")
        return Outcome(out, "planned", step)

    assert resolved.tokenizer and resolved.data
    intervals = _intervals(resolved)
    job = Job(
        out=str(out),
        run_id=resolved.run_id,
        config=resolved.config,
        tokenizer=resolved.tokenizer,
        tuning=resolved.tuning,
        origin=resolved.origin,
        data=resolved.data,
        recipe=resolved.recipe,
        intervals=intervals,
        hardware=hardware,
        plan=plan,
        plan_key=key,
        settings=_settings(resolved, intervals, plan),
        cache_dir=resolved.flags.get("cache_dir"),
        checkpoint=str(resolved.checkpoint.path) if resolved.checkpoint else None,
        clock_zero=command.began - _elapsed(resolved, out),
        deadline=ends,
        hang_timeout=options.supervision.hang_timeout,
        pushes_checkpoints=bool(options.supervision.push_checkpoints),
        profile=bool(options.run.profile),
        plugin=resolved.plugin,
        edit=resolved.edit,
        tasks=tasks,
    )
    log(summary(resolved, estimate))
    if ends:
        log(f"time limit: {format_duration(max(0, ends - time.time()))} left")
    _check_disk_space(job, step)
    announce_pushes(options.supervision, checkpoint_size(work))
    _prepare_folder(job, resolved)
    return begin_branch(job, resolved.checkpoint) if resolved.branching and resolved.checkpoint else job


def check_trackers(names: Iterable[str]) -> None:
    for name in names:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:  # no origin: a folder of logs with that name, not the package
            raise UserError(f"--track {name} needs {name}, which is not installed: pip install {name}")


def _runs_own_python(resolved: ResolvedConfig) -> bool:
    """Whether a plugin's code runs in the forward pass, or may change what that reads."""
    return bool(resolved.plugin and {"edit_model", "on_step"} & set(resolved.plugin.unbound.defined()))


def _prepare_folder(job: Job, resolved: ResolvedConfig) -> None:
    """The first changes to the run's folder, once nothing is left to refuse."""
    if checkpoint := resolved.checkpoint:
        seal_released_settings(job.folder, checkpoint.header.settings)
        if resolved.former_steps:
            keep_shorter_run(job.folder, resolved.former_steps, checkpoint.header.step)
    write_plan(job)
    if job.origin and job.tuning.unfrozen is not None:
        from argonne.checkpoint.load import keep_origin  # it imports torch

        keep_origin(job.origin, job.folder)


def _new_or_resumed(options: SharedOptions, out: Path, hardware: Hardware) -> ResolvedConfig:
    """Resume from the newest checkpoint in `out`, or else set up a new run."""
    flags, finetune, dry_run = given(options), isinstance(options, FinetuneOptions), options.run.dry_run
    of_preset = dry_run and "data" not in flags and "preset" in flags  # a plan for a preset, not for the run in --out
    if list_checkpoints(out) and not of_preset:
        from argonne.checkpoint.load import newest_checkpoint  # these import torch
        from argonne.job.resume import from_checkpoint

        if checkpoint := newest_checkpoint(out, resuming=not dry_run):
            return from_checkpoint(flags, checkpoint, finetune)
    if (out / "final").exists() and not dry_run:
        raise UserError(f"{out} holds a finished model but no checkpoint to go on from. Use another --out.")
    if "branch_from" in flags:
        from argonne.job.branch import from_parent

        return from_parent(flags, finetune)
    if finetune and "model" not in flags:
        raise UserError("there is no model to fine-tune. Give --model a checkpoint, a folder or a Hub id.")
    flags = flags if of_preset else as_begun(flags, out)
    return from_model(flags, finetune) if {"model", "init_from"} & set(flags) else from_scratch(flags, hardware)


def _stored_plan(resolved: ResolvedConfig, state: RunState | None, key: str) -> Plan | None:
    if state and state.plan_key == key:
        return state.plan
    saved = resolved.checkpoint.header.state if resolved.checkpoint else {}
    return from_dict(Plan, saved["plan"]) if saved.get("plan_key") == key else None


def _calibrated(estimate: Estimate) -> Estimate:
    """Scale a CPU's estimate by a timed matmul, since CPUs differ too much for a nominal speed. The plan stays."""
    if estimate.plan.device != "cpu":
        return estimate
    from argonne.parallel.devices import measure_matmul_flops

    return replace(estimate, measured_flops=measure_matmul_flops(estimate.plan.precision, threads=1))


def _intervals(resolved: ResolvedConfig) -> Intervals:
    flags, steps = resolved.flags, resolved.recipe.steps
    every = next((count for count in (100, 200, 500) if steps <= 6 * count), 1000)
    prompt = resolved.data.sample_prompt if isinstance(resolved.data, Conversations) else "Long long time ago, "
    defaults = {
        "log_every": 10 if steps >= 100 else 1,
        "eval_every": every,
        "sample_every": every,
        "sample_prompt": prompt,
        "checkpoint_every": every,
        "checkpoint_minutes": 0 if flags.get("checkpoint_every") == 0 else 15,
        "keep_checkpoints": 3,
        "shard_above": 8 * 10**9,
        "rollback_spikes": False,
    }
    return group(Intervals, defaults | flags)


def _settings(resolved: ResolvedConfig, intervals: Intervals, plan: Plan) -> Flags:
    """The contents of config.yaml. Checkpoints hold them and get shared, so uploads and `--on-exit` are left out."""
    settings = sources_of(resolved.flags) | only(ModelOptions, vars(resolved.config))
    settings |= given(resolved.recipe) | vars(intervals)
    settings = as_its_release_wrote(settings)
    settings |= {"plugin": resolved.flags["plugin"]} if "plugin" in resolved.flags else {}  # a resume never reads it
    if resolved.plugin and resolved.plugin.args:
        settings["plugin_args"] = resolved.plugin.args
    if tasks := resolved.flags.get("eval_tasks"):
        settings["eval_tasks"] = tasks
    machine = (*DEGREES, "fsdp", "micro_batch_size", "activation_checkpointing", "threads", "precision", "compile")
    settings |= {name: getattr(plan, name) for name in machine} | {"pp_schedule": plan.schedule}
    settings |= {"cuda_graphs": plan.cuda_graphs, "deterministic": plan.deterministic}
    settings |= {"fsdp_group": plan.fsdp_group} if plan.fsdp_group else {}
    return yaml.safe_load(yaml.safe_dump(settings, sort_keys=False))  # tuples become lists


def _elapsed(resolved: ResolvedConfig, out: Path) -> float:
    saved = resolved.checkpoint.header.state["progress"]["elapsed_s"] if resolved.checkpoint else 0.0
    return max([saved, *(entry["elapsed_s"] for entry in read_log(out, "metrics") if resolved.checkpoint)])


def _check_disk_space(job: Job, step: int) -> None:
    size, intervals = checkpoint_size(job.work), job.intervals
    count = 1 + ((job.recipe.steps - step) // intervals.checkpoint_every if intervals.checkpoint_every else 0)
    if intervals.keep_checkpoints:  # beside them: the best, the one being written, and wsd's last before the decay
        most = intervals.keep_checkpoints + (3 if job.recipe.lr_schedule == "wsd" else 2)
        most += 2 * job.pushes_checkpoints  # the one that is going up, and the next in line
        count = max(1, min(count, most - len(list_checkpoints(job.folder))))
    if job.plan.workers > 1 and size <= intervals.shard_above:
        count += 1  # the workers' parts, until they are merged
    total = count * size + 4 * job.config.parameter_count
    log(f"checkpoints: {format_bytes(size)} each, in {job.out}; up to {format_bytes(total)} with the final model")
    require_space(job.folder, total, "the checkpoints", "Lower --keep-checkpoints, or use another --out.")


def _plan_key(options: MachineOptions, work: Workload, hardware: Hardware) -> str:
    """A hash of the flags, devices and model shape that decide a plan. A stored plan is reused while it matches."""
    devices = hardware.name, len(hardware.memory), hardware.bf16, hardware.cores if hardware.kind == "cpu" else None
    shape = work.config.parameter_count, work.config.n_layer, work.block_size, work.batch_size, work.trained
    return hashlib.sha256(repr((given(options), devices, shape)).encode()).hexdigest()[:16]


def _request(options: MachineOptions, precision: Precision, compile: bool) -> Request:
    schedule = None if options.pp_schedule == "auto" else options.pp_schedule
    return Request(**only(Request, vars(options) | {"precision": precision, "schedule": schedule, "compile": compile}))


def _new_plan(options: MachineOptions, work: Workload, hardware: Hardware, steps: int) -> Plan:
    request = _request(options, _precision(options.precision or "auto", hardware), bool(options.compile))
    estimate = choose_plan(work, hardware, request)
    if options.compile is None and _can_gain_by_compiling(estimate):
        compiled = choose_plan(work, hardware, replace(request, compile=True))
        if (estimate.step_seconds - compiled.step_seconds) * steps > _COMPILE_SECONDS[hardware.kind]:
            estimate = compiled
    if request.cuda_graphs and (reason := why_no_cuda_graphs(work, estimate.plan, hardware)):
        warn(f"CUDA graphs are off: {reason}.")
    if request.fsdp and estimate.plan.dp * estimate.plan.cp == 1:
        warn("--fsdp has nothing to shard over one replica. Add --dp.")
    return estimate.plan


def _with_compile_checked(plan: Plan, work: Workload, options: MachineOptions) -> Plan:
    """Turn compiling off where it can't work. `--compile` turns it on again in a stored plan."""
    wanted = plan.compile or bool(options.compile)
    if wanted and (reason := why_no_compile(work, plan.precision)):
        warn(f"training goes on without compiling: {reason}.")
        wanted = False
    if wanted and plan.device == "cpu" and not _has_compiler():
        warn("training goes on without compiling, which needs a C++ compiler. Install g++, or name another in CXX.")
        wanted = False
    return replace(plan, compile=wanted)


def _has_compiler() -> bool:
    return shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")) is not None


def _precision(asked: str, hardware: Hardware) -> Precision:
    native: Precision = "bf16" if hardware.bf16 else "fp16" if hardware.kind == "cuda" else "fp32"
    if asked == "fp8" and hardware.kind == "cuda" and not hardware.fp8:
        raise UserError(
            f"fp8 needs an NVIDIA GPU of compute capability 8.9, not the {hardware.name}. Use --precision {native}."
        )
    if (asked == "bf16" and not hardware.bf16) or (asked in ("fp16", "fp8") and hardware.kind == "cpu"):
        warn(f"this hardware has no fast {asked}, which may run a hundred times slower than --precision {native}.")
    return native if asked == "auto" else asked  # type: ignore[return-value]


def _can_gain_by_compiling(estimate: Estimate) -> bool:
    if (estimate.plan.device, estimate.plan.precision) == ("cpu", "fp32"):
        return False  # nearly all of its time is in matmuls, which compiling leaves as they are
    work, precision = estimate.work, estimate.plan.precision
    return _has_compiler() and not work.tuning.quantize and not why_no_compile(work, precision)


def deadline(limit: str | None, began: float) -> float | None:
    """The Unix time by which the command must have ended, from `--time-limit` or else from SLURM."""
    if limit is not None:
        return began + parse_duration(limit)
    if (end := os.environ.get("SLURM_JOB_END_TIME", "")).isdigit():
        return float(end)
    if (job := os.environ.get("SLURM_JOB_ID")) and shutil.which("squeue"):  # before SLURM 23.02
        try:
            answer = subprocess.run(["squeue", "-h", "-j", job, "-o", "%L"], capture_output=True, text=True, timeout=20)
            left = answer.stdout.strip()
            return None if left == "UNLIMITED" else time.time() + parse_duration(left)
        except (subprocess.TimeoutExpired, UserError):
            warn("SLURM didn't say when this job ends. Give --time-limit.")
    return None


def parse_duration(text: str) -> float:
    """The seconds in `3h50m`, `90s`, a bare number, or SLURM's `[[days-]hours:]minutes:seconds`."""
    number = r"(\d+(?:\.\d+)?)"
    with_units = rf"(?:{number}d)?(?:{number}h)?(?:{number}m)?(?:{number}s)?"
    text = text.replace(" ", "").lower()
    match = re.fullmatch(with_units, f"{text}s" if re.fullmatch(number, text) else text)
    match = match or re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", text)
    parts = match.groups() if match else (0, 0, 0, 0)
    if seconds := sum(float(part or 0) * unit for part, unit in zip(parts, (86400, 3600, 60, 1), strict=True)):
        return seconds
    raise UserError(f"--time-limit is {text!r}, but must be a length of time such as 3h50m, 45m or 3:50:00.")
