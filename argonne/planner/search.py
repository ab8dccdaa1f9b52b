"""Choosing the layout with the shortest step that fits in memory, within what the user has fixed."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from itertools import chain, combinations, groupby, product
from typing import NamedTuple, TypeVar

from argonne.errors import UserError
from argonne.planner.cost_model import has_grouped_kernel
from argonne.planner.degrees import why_not_degrees
from argonne.planner.estimate import Estimate
from argonne.planner.hardware import Hardware, default_threads
from argonne.planner.partition import max_stages, require_parts
from argonne.planner.plan import DEGREES, Plan, Precision, Schedule, stages_per_worker
from argonne.planner.ranking import MARGIN, Outline, fastest_fitting, nearest_to_fitting
from argonne.planner.workload import Workload

T = TypeVar("T")

_SCHEDULES: tuple[Schedule, ...] = ("1f1b", "interleaved", "zero-bubble", "zero-bubble-v")  # GPipe never wins
_AXES_MARGIN = 1.1  # how much faster tp, cp or ep must be than stages and replicas alone
_LAYOUT = (*DEGREES, "fsdp", "fsdp_group", "schedule")
# The smallest change comes first.
_MEMORY_CHOICES = ("micro_batch_size", "cuda_graphs", "activation_checkpointing", "schedule", "fsdp_group", "fsdp")
_MAX_GPUS = 1024
_MAX_PP = 32  # unless --pp or --dp asks for more


@dataclass(frozen=True)
class Request:
    """The choices that the user has fixed. None leaves one to the planner."""

    precision: Precision
    compile: bool
    workers: int | None = None
    pp: int | None = None
    dp: int | None = None
    fsdp: bool | None = None
    schedule: Schedule | None = None
    micro_batch_size: int | None = None
    activation_checkpointing: bool | None = None
    threads: int | None = None
    cuda_graphs: bool | None = None
    tp: int | None = None
    cp: int | None = None
    ep: int | None = None
    fsdp_group: int | None = None  # implies fsdp


class _Axes(NamedTuple):
    tp: int = 1
    cp: int = 1
    ep: int = 1


def why_no_cuda_graphs(work: Workload, plan: Plan, hardware: Hardware | None = None) -> str | None:
    """What keeps a plan from using CUDA graphs, if anything does: on any GPU, or on this `hardware`."""
    if plan.device != "cuda":
        return "they need a GPU"
    if plan.fsdp:
        return "FSDP's hooks must run for every micro-batch"
    if plan.tp * plan.cp * plan.ep > 1:
        return "the collectives of tp, cp and ep are not captured"
    if work.edit and work.edit.host_sync:
        return work.edit.host_sync
    if work.own_python:
        return "a replay would skip the plugin's Python. --cuda-graphs asks for them anyway"
    if _lacks_grouped_kernel(work, plan.precision):
        return "the experts' grouped_mm waits for the device, except in bf16"
    if work.config.n_experts and hardware and not has_grouped_kernel(hardware, plan.precision):
        return f"grouped_mm loops over the experts on the {hardware.name}, and waits for the device"
    if work.tuning.quantize:
        return "bitsandbytes' kernels are not captured"
    if plan.activation_checkpointing and (work.config.dropout or (work.tuning.lora and work.tuning.lora.dropout)):
        return "activation checkpointing with dropout saves the RNG's state on the host"
    return None


def why_no_compile(work: Workload, precision: Precision) -> str | None:
    return "torch compiles the experts' grouped_mm only in bf16" if _lacks_grouped_kernel(work, precision) else None


def _lacks_grouped_kernel(work: Workload, precision: Precision) -> bool:
    return bool(work.config.n_experts) and precision in ("fp32", "fp16")


def why_no_fp8(work: Workload) -> str | None:
    if work.tuning.lora or not any(part.trained_matrices for part in work.parts[1:-1]):
        return "fp8 is for training the blocks' own matrices, which are frozen here. Use --precision bf16."
    if work.block_size % 16 or work.config.n_embd % 16:
        return "fp8 needs --block-size and --n-embd to be multiples of 16. Change them, or use --precision bf16."
    return None


def why_no_schedule(schedule: Schedule, hardware: Hardware) -> str | None:
    if schedule != "zero-bubble-v" or hardware.kind != "cpu":
        return None
    version = _torch_version()
    if [int(number) for number in re.findall(r"\d+", version)[:2]] >= [2, 13]:
        return None
    return f"on a CPU, zero-bubble-v needs torch 2.13, not {version}. Upgrade, or use --pp-schedule zero-bubble."


@cache
def _torch_version() -> str:
    return metadata.version("torch")


def choose_plan(work: Workload, hardware: Hardware, request: Request) -> Estimate:
    """The fastest plan that fits in memory. If none does, the one that comes nearest to fitting."""
    _refuse_what_cannot_run(work, hardware, request)
    outlines = list(_outlines(work, hardware, request, _given_axes(request)))
    if not outlines:
        raise UserError(_why_no_layout(work, hardware, request))
    plain = fastest_fitting(outlines)
    if plain and hardware.kind == "cpu":  # gloo's collectives are too slow to gain by more of them
        return plain
    others = _other_axes(work, hardware, request)
    best = plain
    for _, alike in groupby(others, math.prod):  # the least tp, cp and ep that fit
        if not best:
            more = [outline for axes in alike for outline in _outlines(work, hardware, request, axes)]
            best = fastest_fitting(more)
            outlines += more
    if not best:
        return nearest_to_fitting(outlines)
    best = _raise_axes(best, request, others)
    return plain if plain and plain.step_seconds < _AXES_MARGIN * best.step_seconds else best


def next_best(chosen: Estimate, request: Request, count: int) -> list[Estimate]:
    """The best plan of each other layout of the same workers: the `count` fastest that fit, in order.

    Their tp, cp and ep are the chosen plan's, or all 1.
    """
    request = replace(request, **dict.fromkeys(_LAYOUT), workers=chosen.plan.workers)  # type: ignore[arg-type]
    layouts: dict[str, list[Outline]] = {}
    for axes in dict.fromkeys([_Axes(), _given_axes(chosen.plan)]):
        for outline in _outlines(chosen.work, chosen.hardware, request, axes):
            layouts.setdefault(outline.plan.describe_layout(), []).append(outline)
    layouts.pop(chosen.plan.describe_layout(), None)
    best: list[Estimate] = []
    for outlines in layouts.values():
        cutoff = best[-1].step_seconds if len(best) == count else math.inf
        estimate = fastest_fitting(outlines, cutoff)
        if estimate:
            best = sorted([*best, estimate], key=lambda estimate: estimate.step_seconds)[:count]
    return best


def nearest_fit(work: Workload, hardware: Hardware, request: Request) -> tuple[Estimate, list[str]] | None:
    """A plan that fits, and the fewest fields of `request` that it must override. As a last resort it adds GPUs."""
    choices = [[name] for name in _MEMORY_CHOICES if getattr(request, name) is not None]
    if degrees := [name for name in DEGREES if getattr(request, name) is not None]:
        choices.append(degrees)  # they change together, since their product is fixed
    fixed = list(chain(*choices))

    def without(names: Iterable[str], hardware: Hardware, workers: int | None) -> Estimate:
        return choose_plan(work, hardware, replace(request, **dict.fromkeys(names), workers=workers))  # type: ignore[arg-type]

    workers = _workers(hardware, request)
    if without(fixed, hardware, workers).fits:
        for names in (list(chain(*some)) for size in range(len(choices) + 1) for some in combinations(choices, size)):
            if (estimate := without(names, hardware, workers)).fits:
                return estimate, names
    while hardware.kind == "cuda" and workers < _MAX_GPUS:
        workers = min(2 * workers, len(hardware.memory)) if workers < len(hardware.memory) else 2 * workers
        if workers > len(hardware.memory):
            hardware = replace(hardware, memory=(max(hardware.memory),) * workers)
        if (estimate := without(fixed, hardware, workers)).fits:
            given = {name: getattr(request, name) for name in (*fixed, "workers")}
            return estimate, [name for name in given if given[name] not in (None, getattr(estimate.plan, name))]
    return None


def _raise_axes(best: Estimate, request: Request, allowed: list[_Axes]) -> Estimate:
    """Raise tp, cp and ep one at a time, for as long as the step gets shorter."""
    while True:
        outlines: list[Outline] = []
        for axes in _next_up(_given_axes(best.plan), allowed):
            outlines += _outlines(best.work, best.hardware, request, axes)
        if best.plan.pp > 1:  # a higher degree leaves less for each rank to hold, so more stages would not help
            outlines = [outline for outline in outlines if outline.base.plan.pp <= best.plan.pp]
        faster = fastest_fitting(outlines, best.step_seconds / MARGIN)
        if not faster:
            return best
        best = faster


def _why_no_layout(work: Workload, hardware: Hardware, request: Request) -> str:
    axes = _given_axes(request)
    replicas = [str(dp * axes.cp) for _, dp in _degrees(work, hardware, request, axes)]
    if replicas:
        rule = f"--fsdp-group {request.fsdp_group} must divide the replicas, --dp times --cp: {' or '.join(replicas)}."
        return rule + (" And --ep must divide a group's workers." if axes.ep > 1 else "")
    return (
        f"--pp, --dp, --cp and --tp must multiply to {_workers(hardware, request)} workers, with no more stages "
        "than the model has parts" + (", and --ep must divide a stage's workers." if request.ep else ".")
    )


def _refuse_what_cannot_run(work: Workload, hardware: Hardware, request: Request) -> None:
    require_parts(work.config, request.pp or 1, "Lower --pp, or add layers.")
    if request.fsdp_group and request.fsdp is False:
        raise UserError("--fsdp-group sets the size of FSDP's groups, and --no-fsdp turns FSDP off. Drop one of them.")
    if request.schedule and (reason := why_no_schedule(request.schedule, hardware)):
        raise UserError(reason)
    if request.precision == "fp8" and (reason := why_no_fp8(work)):
        raise UserError(reason)
    if reason := why_not_degrees(work, request.precision, *_given_axes(request)):
        raise UserError(reason)
    if (request.fsdp or request.fsdp_group) and (what := _unshardable(work)):
        raise UserError(f"FSDP can't shard {what}. Drop --fsdp and --fsdp-group, and spread the model with --pp.")
    if request.pp and request.pp > 1 and request.schedule and stages_per_worker(request.schedule) > 1:
        fix = f"{request.schedule} gives each worker two stages: use --pp-schedule 1f1b, or lower --pp."
        require_parts(work.config, 2 * request.pp, fix)


def _unshardable(work: Workload) -> str | None:
    shapes = (pair for part in (work.edit.parts if work.edit else ()) for pair in part.shapes.items())
    scalars = (f"{name}, a scalar, unless you give it the shape [1]" for name, shape in shapes if not shape)
    return "quantized weights" if work.tuning.quantize else next(scalars, None)


def _workers(hardware: Hardware, request: Request) -> int:
    """The number of workers. By default there is one for each GPU, unless both pp and dp are given."""
    pp, dp, (tp, cp, ep) = request.pp, request.dp, _given_axes(request)
    gpus = len(hardware.memory) if hardware.kind == "cuda" else None
    group = 1 if gpus else request.fsdp_group or 1  # it adds workers on a CPU, but never leaves a GPU out
    given = (pp or 1) * (dp * cp * tp if dp else math.lcm(cp * tp, ep, group * tp))
    workers = request.workers or (given if not gpus or (pp and dp) else max(gpus // given, 1) * given)
    if gpus and workers > gpus:
        raise UserError(f"{workers} workers need a GPU each, and there are {gpus}. Lower --pp, --dp, --cp or --tp.")
    return workers


def _given_axes(given: Request | Plan) -> _Axes:
    return _Axes(given.tp or 1, given.cp or 1, given.ep or 1)


def _other_axes(work: Workload, hardware: Hardware, request: Request) -> list[_Axes]:
    """The degrees that the planner may add, smallest first. A group of tp or ep stays inside a node."""
    workers = _workers(hardware, request)
    divisors = tuple(n for n in range(1, workers + 1) if workers % n == 0)
    in_node = tuple(n for n in divisors if workers <= hardware.per_node or hardware.per_node % n == 0)
    every = product(_given_or(request.tp, in_node), _given_or(request.cp, divisors), _given_or(request.ep, in_node))
    allowed = (_Axes(*axes) for axes in every if not why_not_degrees(work, request.precision, *axes))
    return sorted(allowed, key=math.prod)[1:]  # the first is the given one


def _next_up(axes: _Axes, allowed: list[_Axes]) -> Iterator[_Axes]:
    """For each axis, its next degree, with the others as they are."""
    for name, degree in axes._asdict().items():
        yield from [other for other in allowed if other > axes and other._replace(**{name: degree}) == axes][:1]


def _degrees(work: Workload, hardware: Hardware, request: Request, axes: _Axes) -> Iterator[tuple[int, int]]:
    """The (pp, dp) pairs to consider."""
    workers = _workers(hardware, request)
    most = min(max_stages(work.config), workers if request.dp else _MAX_PP)
    for pp in _given_or(request.pp, tuple(range(1, most + 1))):
        dp, left_over = divmod(workers, pp * axes.cp * axes.tp)
        if not left_over and request.dp in (None, dp) and workers // pp % axes.ep == 0:
            yield pp, dp


def _shardings(
    work: Workload, hardware: Hardware, request: Request, dp: int, axes: _Axes
) -> list[tuple[bool, int | None]]:
    """The (fsdp, fsdp_group) pairs to consider. The planner's own group is the replicas in one node."""
    replicas = dp * axes.cp

    def is_group(size: int) -> bool:
        return replicas % size == 0 and size * axes.tp % axes.ep == 0

    if request.fsdp_group:
        return [(replicas > 1, request.fsdp_group if replicas > 1 else None)] if is_group(request.fsdp_group) else []
    if replicas == 1 or request.fsdp is False or _unshardable(work):
        return [(False, None)]
    shardings: list[tuple[bool, int | None]] = [(True, None)] if request.fsdp else [(False, None), (True, None)]
    in_node = hardware.per_node // axes.tp
    if hardware.kind == "cuda" and 1 < in_node < replicas and is_group(in_node):
        shardings.append((True, in_node))
    return shardings


def _outlines(work: Workload, hardware: Hardware, request: Request, axes: _Axes) -> Iterator[Outline]:
    """Every combination of the open choices, simplest first, with no accumulation and no cuts yet."""
    for pp, dp in _degrees(work, hardware, request, axes):
        threads = request.threads or default_threads(hardware, pp * dp * axes.cp * axes.tp)
        machine = hardware.kind, threads, request.precision, request.compile
        schedules = [
            schedule
            for schedule in _given_or(request.schedule, _SCHEDULES)
            if 1 < pp <= max_stages(work.config) // stages_per_worker(schedule)
            if not why_no_schedule(schedule, hardware)
        ]
        for graphs, checkpointing, (fsdp, group) in product(
            _given_or(request.cuda_graphs, (True, False)) if hardware.kind == "cuda" else [False],
            _given_or(request.activation_checkpointing, (False, True)),
            _shardings(work, hardware, request, dp, axes),
        ):
            plan = Plan(pp, dp, fsdp, "1f1b", (), 1, 1, checkpointing, *machine, **axes._asdict(), fsdp_group=group)
            if graphs and not why_no_cuda_graphs(work, plan, hardware):
                plan = replace(plan, cuda_graphs=True)
            elif graphs and not request.cuda_graphs:  # the loop comes to this plan when `graphs` is False
                continue
            sized = list(_micro_batch_sizes(Estimate(work, hardware, plan), request.micro_batch_size))
            for schedule, estimate in product(schedules or _SCHEDULES[:1], sized):
                yield Outline(estimate, schedule)


def _micro_batch_sizes(outline: Estimate, given: int | None) -> Iterator[Estimate]:
    """The outline at each size, up to the first that is plainly too large."""
    plan = outline.plan
    share = -(-outline.work.batch_size // plan.dp)
    sizes = (size for size in range(1, min(share, 256) + 1) if share % size == 0 or size.bit_count() == 1)
    for size in [min(given, share)] if given else sizes:
        count = -(-share // size) if plan.pp > 1 else 1
        estimate = replace(outline, plan=replace(plan, micro_batch_size=size, micro_batches=count))
        yield estimate
        if estimate.least_memory_utilization("1f1b") > 1:
            return


def _given_or(given: T | None, choices: tuple[T, ...]) -> tuple[T, ...]:
    return choices if given is None else (given,)
