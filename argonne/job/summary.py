"""Telling the user what will run: a few lines at the start, and the whole plan for `--dry-run`."""

import json
from collections.abc import Iterator
from dataclasses import replace

from argonne.console import format_bytes, format_count, format_duration, plural, printable
from argonne.job.run import Run
from argonne.planner.estimate import Estimate
from argonne.planner.partition import describe_parts
from argonne.planner.plan import is_zero_bubble
from argonne.planner.search import Request, next_best, why_no_cuda_graphs, why_no_fp8
from argonne.planner.simulator import picture

_OTHER_LAYOUTS = 3
_FAST_TOKENS = 0.5  # the share of `modern`'s tokens in which `fast` reaches its loss; see docs/performance.md
_STAGE_ROW = "  {:>6}  {:>10}  {:>8}  {:>4}  {}"
_LAYOUT_ROW = "  {:>8}  {:>3}  {:>9}  {:>8}  {}"


def summary(run: Run, estimate: Estimate) -> str:
    return "\n".join(_summary_lines(run, estimate))


def _summary_lines(run: Run, estimate: Estimate) -> Iterator[str]:
    config = run.config
    recipe = run.recipe
    plan = estimate.plan
    work = estimate.work
    length = f"{format_count(run.progress.tokens + run.steps_left * recipe.batch_size * recipe.block_size)} tokens"
    if run.data:
        yield run.data.describe()
        length += f", {run.epochs:.2f} epochs"
    picked = ", picked by auto" if run.flags.get("preset", "auto") == "auto" and not run.origin else ""
    yield (
        f"model: {config.arch}, {work.parameter_count:,} parameters{picked}: {plural(config.n_layer, 'layer')}, "
        f"{plural(config.n_head, 'head')}, width {config.n_embd}, context {recipe.block_size}, "
        f"vocabulary {config.vocab_size}"
    )
    optimizer = "the plugin's optimizer" if work.own_optimizer else recipe.optimizer
    yield (
        f"recipe: {plural(recipe.steps, 'step')} of {plural(recipe.batch_size, 'sequence')} ({length}), "
        f"{optimizer} at lr {recipe.lr:.3g}, {recipe.lr_schedule} schedule, dropout {config.dropout:g}"
    )
    if config.n_experts:
        yield (
            f"experts: {config.experts_per_token} of {config.n_experts} for each token, each {config.mlp_width} wide; "
            f"{work.parameter_count - config.idle_parameters:,} parameters are active"
        )
    if run.plugin:
        yield f"plugin: {run.plugin.name}"
    if run.origin:
        yield f"trainable: {work.trained:,} parameters ({work.trained / work.parameter_count:.2%})"
    yield f"hardware: {estimate.hardware.describe()}"
    yield f"layout: {plan.describe()}"
    reason = why_no_cuda_graphs(work, plan, estimate.hardware)
    if plan.device == "cuda" and reason:
        yield f"  no CUDA graphs, since {reason}"
    if plan.pp > 1 or run.flags.get("dry_run"):
        yield from _stage_table(estimate)


def _stage_table(estimate: Estimate) -> Iterator[str]:
    plan = estimate.plan
    work = estimate.work
    yield _STAGE_ROW.format("worker", "parameters", "memory", "time", "layers")
    for pp_rank, share in enumerate(estimate.busy_seconds / estimate.busy_seconds.sum()):
        stages = [plan.stages[stage] for stage in plan.stages_of(pp_rank)]
        parameters = sum(work.parts[index].parameters for parts in stages for index in parts)
        count = format_count(parameters if plan.pp > 1 else work.parameter_count)
        layers = " + ".join(describe_parts(parts, work.config) for parts in stages)
        yield _STAGE_ROW.format(pp_rank, count, format_bytes(estimate.memory[pp_rank]), f"{share:.0%}", layers)


def calibrated(estimate: Estimate) -> Estimate:
    """Scale a CPU's estimate by a timed matmul, since CPUs differ too much for a nominal speed. The plan stays."""
    if estimate.plan.device != "cpu":
        return estimate
    from argonne.parallel.devices import measure_matmul_flops  # it imports torch

    return replace(estimate, measured_flops=measure_matmul_flops(estimate.plan.precision, threads=1))


def dry_run_text(run: Run, estimate: Estimate, request: Request) -> str:
    steps = run.steps_left
    lines = [
        summary(run, estimate),
        *_schedule_picture(estimate),
        f"predicted: {', '.join(_predictions(estimate, steps))}",
        *_layout_table(_other_layouts(estimate, request), steps),
        *_hints(run, estimate),
    ]
    if run.data and run.tokenizer:
        lines.append(run.data.preview(run.tokenizer))
    return printable("\n".join(lines))


def _schedule_picture(estimate: Estimate) -> Iterator[str]:
    """A long schedule is drawn with fewer micro-batches, or each would be less than a letter wide."""
    plan = estimate.plan
    if plan.pp == 1:
        return
    drawn = replace(plan, micro_batches=min(plan.micro_batches, plan.pp * max(1, 8 // plan.pp)))
    fewer = f", drawn with {drawn.micro_batches} of its {plan.micro_batches} micro-batches" if drawn != plan else ""
    legend = "Forward, Backward"
    if is_zero_bubble(plan.schedule):
        legend += ", Weight gradients"
    if len(plan.stages) > plan.pp:
        legend += "; lower case for a worker's second stage"
    yield f"schedule{fewer} ({legend}):"
    for pp_rank, line in enumerate(picture(replace(estimate, plan=drawn).timelines)):
        yield f"  {pp_rank:>6}  {line}"


def _predictions(estimate: Estimate, steps: int) -> Iterator[str]:
    yield f"{sum(estimate.bubbles) / estimate.plan.pp:.0%} idle"
    yield f"{format_duration(estimate.step_seconds)} a step"
    yield f"{format_count(estimate.tokens_per_second)} tokens/s"
    if estimate.mfu:
        yield f"{estimate.mfu:.0%} MFU"
    yield f"{format_duration(steps * estimate.step_seconds)} for {plural(steps, 'step')}"
    hours = _gpu_hours(estimate, steps)
    if hours:
        yield f"{format_count(hours)} GPU-hours"


def _gpu_hours(estimate: Estimate, steps: int) -> float | None:
    return steps * estimate.step_seconds * estimate.plan.workers / 3600 if estimate.plan.device == "cuda" else None


def _other_layouts(chosen: Estimate, request: Request) -> list[Estimate]:
    nominal = replace(chosen, measured_flops=None)
    return [replace(chosen, plan=other.plan) for other in next_best(nominal, request, _OTHER_LAYOUTS)]


def _layout_table(estimates: list[Estimate], steps: int) -> Iterator[str]:
    if estimates:
        yield "other layouts that fit:"
        yield _LAYOUT_ROW.format("tokens/s", "MFU", "GPU-hours", "memory", "layout")
    for estimate in estimates:
        hours = _gpu_hours(estimate, steps)
        yield _LAYOUT_ROW.format(
            format_count(estimate.tokens_per_second),
            f"{estimate.mfu:.0%}" if estimate.mfu else "-",
            format_count(hours) if hours else "-",
            format_bytes(estimate.memory.max()),
            f"{estimate.plan.describe_layout()}, {estimate.plan.describe_micro_batches()}",
        )


def _hints(run: Run, estimate: Estimate) -> Iterator[str]:
    """Flags that would make this run faster."""
    work = estimate.work
    if estimate.plan.precision == "bf16" and estimate.hardware.fp8 and not why_no_fp8(work):
        fp8 = replace(estimate, plan=replace(estimate.plan, precision="fp8"))
        speedup = estimate.step_seconds / fp8.step_seconds
        if speedup >= 1.05 and fp8.fits:
            yield f"--precision fp8 is predicted to be {speedup:.2f}x as fast, with noisier gradients."
    if run.config.arch == "modern" and not (run.edit or run.stored or run.origin):
        fast = replace(estimate, work=replace(work, config=replace(run.config, arch="fast")))
        share = _FAST_TOKENS * fast.step_seconds / estimate.step_seconds
        added = format_count(fast.work.parameter_count - work.parameter_count)
        yield (
            f"--arch fast would reach this loss in about {share:.0%} of the time, going by small models. "
            f"It has {added} more parameters and no GGUF, and transformers needs trust_remote_code=True for it."
        )


def dry_run_json(run: Run, estimate: Estimate, request: Request) -> str:
    def fields(estimate: Estimate) -> dict[str, object]:
        return vars(estimate.plan) | {
            "step_seconds": estimate.step_seconds,
            "idle": estimate.bubbles,
            "peak_memory": estimate.memory.tolist(),
            "traffic": estimate.traffic,
            "mfu": estimate.mfu,
            "gpu_hours": _gpu_hours(estimate, run.steps_left),
        }

    others = [fields(other) for other in _other_layouts(estimate, request)]
    more = {"parameters": estimate.work.parameter_count, "steps": run.recipe.steps, "other_layouts": others}
    return json.dumps(fields(estimate) | more)
