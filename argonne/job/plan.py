"""A run's plan: the one that it has stored while that suits it, or else the planner's, if it fits in memory."""

import hashlib
import os
import shutil
import sys
from dataclasses import replace
from typing import Any

from argonne.console import format_bytes, warn
from argonne.errors import UserError
from argonne.job.run import Run
from argonne.planner.estimate import Estimate
from argonne.planner.hardware import Hardware, default_threads
from argonne.planner.plan import DEGREES, Plan, Precision
from argonne.planner.search import Request, choose_plan, nearest_fit, why_no_compile, why_no_cuda_graphs
from argonne.planner.workload import Workload
from argonne.settings.flags import Flags, flag_name, only
from argonne.settings.options import MachineOptions
from argonne.training.run_dir import RunState

_COMPILE_SECONDS = {"cpu": 60, "cuda": 30}  # what compiling must save over a run to be on by default


def plan_run(run: Run, hardware: Hardware, state: RunState | None) -> tuple[Estimate, Request, str]:
    """Returns the plan with its estimate, what the user has fixed of it, and the key that it is stored under."""
    work = _workload(run)
    asked = only(MachineOptions, run.flags)
    key = _plan_key(asked, work, hardware)
    stored = _stored_plan(run, state, key)
    if run.stored and run.stored.branching:
        stored = _parent_s_plan(run, asked, hardware)
    plan = stored or _new_plan(asked, work, hardware, run.steps_left)
    plan = replace(
        plan,
        compile=(plan.compile or asked.get("compile", False)) and _can_compile(plan, work),
        cuda_graphs=plan.cuda_graphs and not why_no_cuda_graphs(work, plan, hardware),
        threads=asked.get("threads") or default_threads(hardware, plan.workers),
        deterministic=asked.get("deterministic", False),
    )
    estimate = Estimate(work, hardware, plan)
    request = _request(asked, plan.precision, plan.compile)
    # A stored plan may have run already, and a dry run on a CPU may be a login node that fills the caches for a job.
    _check_memory(estimate, request, may_refuse=not (stored or (run.flags.get("dry_run") and hardware.kind == "cpu")))
    return estimate, request, key


def _workload(run: Run) -> Workload:
    recipe = run.recipe
    functions = set(run.plugin.unbound.defined() if run.plugin else ())
    own_python = bool(functions & {"edit_model", "on_step"}) and not run.flags.get("cuda_graphs")
    return Workload(
        run.config,
        recipe.block_size,
        recipe.batch_size,
        recipe.optimizer,
        run.tuning,
        run.edit,
        own_optimizer="make_optimizer" in functions,
        own_python=own_python,
    )


def _plan_key(asked: Flags, work: Workload, hardware: Hardware) -> str:
    """A hash of the flags, devices and model shape that decide a plan. A stored plan is reused while it matches."""
    devices = hardware.name, len(hardware.memory), hardware.bf16, hardware.cores if hardware.kind == "cpu" else None
    shape = work.config.parameter_count, work.config.n_layer, work.block_size, work.batch_size, work.trained
    return hashlib.sha256(repr((asked, devices, shape)).encode()).hexdigest()[:16]


def _stored_plan(run: Run, state: RunState | None, key: str) -> Plan | None:
    for record in (state, run.stored and run.stored.state):
        if record and record.plan_key == key:
            return record.plan
    return None


def _parent_s_plan(run: Run, asked: Flags, hardware: Hardware) -> Plan | None:
    """The parent's plan if it suits the branch, since another rounds differently. A new one keeps its precision."""
    assert run.stored
    plan = run.stored.state.plan
    old = run.stored.state.recipe
    if plan.device != hardware.kind or not {"bf16": hardware.bf16, "fp8": hardware.fp8}.get(plan.precision, True):
        return None
    parent = run.stored.settings | vars(plan) | {"workers": plan.workers, "device": asked.get("device")}
    same_flags = all(value in (parent.get(name), "auto") for name, value in asked.items())
    same_batch = old.batch_size == run.recipe.batch_size and old.block_size == run.recipe.block_size
    if same_flags and same_batch and (plan.device == "cpu" or plan.workers == len(hardware.memory)):
        return plan
    asked.setdefault("precision", plan.precision)
    return None


def _request(asked: Flags, precision: Precision, compile: bool) -> Request:
    values = asked | {"precision": precision, "compile": compile}
    if asked.get("pp_schedule") != "auto":
        values["schedule"] = asked.get("pp_schedule")
    return Request(**only(Request, values))


def _new_plan(asked: Flags, work: Workload, hardware: Hardware, steps: int) -> Plan:
    precision = _precision(asked.get("precision", "auto"), hardware)
    request = _request(asked, precision, asked.get("compile", False))
    estimate = choose_plan(work, hardware, request)
    # On a CPU these spend their time in matmuls, which compiling leaves as they are.
    all_matmuls = hardware.kind == "cpu" and (precision == "fp32" or work.config.n_experts)
    may_gain = not all_matmuls and not work.tuning.quantize and not why_no_compile(work, precision)
    if "compile" not in asked and may_gain and _has_compiler():
        compiled = choose_plan(work, hardware, replace(request, compile=True))
        if (estimate.step_seconds - compiled.step_seconds) * steps > _COMPILE_SECONDS[hardware.kind]:
            estimate = compiled
    plan = estimate.plan
    reason = why_no_cuda_graphs(work, plan, hardware)
    if request.cuda_graphs and reason:
        warn(f"CUDA graphs are off: {reason}.")
    if request.fsdp and plan.dp * plan.cp == 1:
        warn("--fsdp has nothing to shard over one replica. Add --dp.")
    return plan


def _can_compile(plan: Plan, work: Workload) -> bool:
    reason = why_no_compile(work, plan.precision)
    if not reason and plan.device == "cpu" and not _has_compiler():
        reason = "it needs a C++ compiler. Install g++, or name another in CXX"
    if reason:
        warn(f"training goes on without compiling: {reason}.")
    return not reason


def _has_compiler() -> bool:
    return shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")) is not None


def native_precision(hardware: Hardware) -> Precision:
    if hardware.bf16:
        return "bf16"
    return "fp16" if hardware.kind == "cuda" else "fp32"


def _precision(asked: Any, hardware: Hardware) -> Precision:
    native = native_precision(hardware)
    if asked == "fp8" and hardware.kind == "cuda" and not hardware.fp8:
        raise UserError(
            f"fp8 needs an NVIDIA GPU of compute capability 8.9, not the {hardware.name}. Use --precision {native}."
        )
    if (asked == "bf16" and not hardware.bf16) or (asked in ("fp16", "fp8") and hardware.kind == "cpu"):
        warn(f"this hardware has no fast {asked}, which may run a hundred times slower than --precision {native}.")
    return native if asked == "auto" else asked


def _check_memory(estimate: Estimate, request: Request, may_refuse: bool) -> None:
    """Refuse a plan that needs more than is free, and name the nearest that fits. One that leaves little may try."""
    if estimate.fits:
        return
    fullest = (estimate.memory / estimate.available).argmax()
    needs = format_bytes(estimate.memory[fullest])
    has = format_bytes(estimate.available[fullest])
    if estimate.memory_utilization > 1 and may_refuse:
        raise UserError(
            f"this does not fit in memory: with {estimate.plan.describe()}, a worker needs {needs} and has {has}.\n"
            + _way_to_fit(estimate, request)
        )
    warn(f"this may not fit in memory: a worker is expected to need {needs}, and has {has}.")


def _way_to_fit(estimate: Estimate, request: Request) -> str:
    hardware = estimate.hardware
    found = nearest_fit(estimate.work, hardware, request)
    if not found:
        where = "on a CPU with this memory" if hardware.kind == "cpu" else "on any number of these GPUs"
        return f"No plan fits {where}. Use a smaller model or --block-size."
    nearest, overruled = found
    plan = nearest.plan
    if set(DEGREES) & set(overruled):  # one alone may mean another number of workers
        axes = [name for name in DEGREES if getattr(plan, name) > 1]
        overruled = list(dict.fromkeys(["pp", "dp", *axes, *overruled]))
    changes = []
    if plan.workers > len(hardware.memory) and plan.device == "cuda":
        changes.append(f"on {plan.workers} of these GPUs")
    if overruled:
        changes.append("with " + " ".join(_flag(name, plan) for name in overruled))
    needs = format_bytes(nearest.memory.max())
    return f"The nearest plan that fits needs {needs}: {plan.describe()}. Run it {', '.join(changes)}"


def _flag(field: str, plan: Plan) -> str:
    """The flag that asks for this field of the plan."""
    value = getattr(plan, field)
    if field == "fsdp_group":
        return f"--fsdp-group {plan.fsdp_shards}" if plan.fsdp else "no --fsdp-group"
    if field == "schedule":
        return f"--pp-schedule {value}"
    if isinstance(value, bool):
        return flag_name(field if value else f"no_{field}")
    return f"{flag_name(field)} {value}"
