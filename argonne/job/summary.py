"""Telling the user what will run: a few lines at the start, the whole plan for `--dry-run`, and whether it fits."""

import json
from dataclasses import replace

from argonne.console import format_bytes, format_count, format_duration, plural, printable, warn
from argonne.data.chat.conversations import Conversations
from argonne.errors import UserError
from argonne.job.new_run import ResolvedConfig
from argonne.planner.estimate import Estimate
from argonne.planner.partition import describe_parts
from argonne.planner.plan import DEGREES, Plan, is_zero_bubble
from argonne.planner.search import Request, nearest_fit, next_best, why_no_cuda_graphs, why_no_fp8
from argonne.planner.simulator import picture
from argonne.records import from_dict
from argonne.settings.flags import flag_name
from argonne.training.job import Progress

_OTHER_LAYOUTS = 3
_FAST_TOKENS = 0.5  # the share of `modern`'s tokens in which `fast` reaches its loss; see docs/performance.md


def summary(resolved: ResolvedConfig, estimate: Estimate) -> str:
    config, recipe, plan, work = resolved.config, resolved.recipe, estimate.plan, estimate.work
    picked = ", picked by auto" if resolved.flags.get("preset", "auto") == "auto" and not resolved.origin else ""
    progress = from_dict(Progress, resolved.checkpoint.header.state["progress"] if resolved.checkpoint else {})
    tokens = progress.tokens + (recipe.steps - progress.step) * recipe.batch_size * recipe.block_size
    length = f"{format_count(tokens)} tokens"
    if resolved.data:
        sequences = (recipe.steps - progress.epoch_zero) * recipe.batch_size
        epochs = sequences / resolved.data.sequences_per_epoch(recipe.block_size)
        length += f", {epochs:.2f} epochs"
    optimizer = "the plugin's optimizer" if work.own_optimizer else recipe.optimizer
    lines = [
        *([resolved.data.describe()] if resolved.data else []),
        f"model: {config.arch}, {work.parameter_count:,} parameters{picked}: {plural(config.n_layer, 'layer')}, "
        f"{plural(config.n_head, 'head')}, width {config.n_embd}, context {recipe.block_size}, "
        f"vocabulary {config.vocab_size}",
        f"recipe: {plural(recipe.steps, 'step')} of {plural(recipe.batch_size, 'sequence')} ({length}), "
        f"{optimizer} at lr {recipe.lr:.3g}, {recipe.lr_schedule} schedule, dropout {config.dropout:g}",
    ]
    if config.n_experts:
        active = work.parameter_count - config.idle_parameters
        lines.append(
            f"experts: {config.experts_per_token} of {config.n_experts} for each token, each {config.mlp_width} wide; "
            f"{active:,} parameters are active"
        )
    if plugin := resolved.flags.get("plugin"):
        lines.append(f"plugin: {plugin}")
    if isinstance(resolved.data, Conversations):
        lines.append(f"trainable: {work.trained:,} parameters ({work.trained / work.parameter_count:.2%})")
    lines += [f"hardware: {estimate.hardware.describe()}", f"layout: {plan.describe()}"]
    if plan.device == "cuda" and (reason := why_no_cuda_graphs(work, plan, estimate.hardware)):
        lines.append(f"  no CUDA graphs, since {reason}")
    return "\n".join(lines + (stage_table(estimate) if plan.pp > 1 or resolved.flags.get("dry_run") else []))


def stage_table(estimate: Estimate) -> list[str]:
    plan, work, rows = estimate.plan, estimate.work, [("worker", "parameters", "memory", "time", "layers")]
    for pp_rank in range(plan.pp):
        stages = [plan.stages[stage] for stage in plan.stages_of(pp_rank)]
        parameters = sum(work.parts[index].parameters for parts in stages for index in parts)
        share = estimate.busy_seconds[pp_rank] / estimate.busy_seconds.sum()
        runs = " + ".join(describe_parts(parts, work.config) for parts in stages)
        count = format_count(parameters if plan.pp > 1 else work.parameter_count)
        rows.append((str(pp_rank), count, format_bytes(estimate.memory[pp_rank]), f"{share:.0%}", runs))
    return [
        f"  {worker:>6}  {count:>10}  {memory:>8}  {share:>4}  {runs}" for worker, count, memory, share, runs in rows
    ]


def check_memory(estimate: Estimate, request: Request, may_refuse: bool) -> None:
    """Refuse a plan that needs more than is free, and name the nearest that fits. One that leaves little may try."""
    if estimate.fits:
        return
    fullest = int((estimate.memory / estimate.available).argmax())
    needs, has = format_bytes(estimate.memory[fullest]), format_bytes(estimate.available[fullest])
    if estimate.memory_utilization <= 1 or not may_refuse:
        warn(f"this may not fit in memory: a worker is expected to need {needs}, and has {has}.")
        return
    raise UserError(
        f"this does not fit in memory: with {estimate.plan.describe()}, a worker needs {needs} and has {has}.\n"
        + _way_to_fit(estimate, request)
    )


def _way_to_fit(estimate: Estimate, request: Request) -> str:
    if not (found := nearest_fit(estimate.work, estimate.hardware, request)):
        where = "on a CPU with this memory" if estimate.plan.device == "cpu" else "on any number of these GPUs"
        return f"No plan fits {where}. Use a smaller model or --block-size."
    nearest, overruled = found
    if set(DEGREES) & set(overruled):  # one alone may mean another number of workers
        axes = [name for name in DEGREES if getattr(nearest.plan, name) > 1]
        overruled = list(dict.fromkeys(["pp", "dp", *axes, *overruled]))
    changes = []
    if nearest.plan.workers > len(estimate.hardware.memory) and nearest.plan.device == "cuda":
        changes.append(f"on {nearest.plan.workers} of these GPUs")
    if overruled:
        changes.append("with " + " ".join(_flag(name, nearest.plan) for name in overruled))
    needs = format_bytes(nearest.memory.max())
    return f"The nearest plan that fits needs {needs}: {nearest.plan.describe()}. Run it {', '.join(changes)}"


def _flag(field: str, plan: Plan) -> str:
    """The flag that asks for this field of the plan."""
    if field == "fsdp_group":
        return f"--fsdp-group {plan.fsdp_shards}" if plan.fsdp else "no --fsdp-group"
    value = getattr(plan, field)
    name = "pp_schedule" if field == "schedule" else field
    if isinstance(value, bool):
        return flag_name(name if value else f"no_{name}")
    return f"{flag_name(name)} {value}"


def dry_run_text(resolved: ResolvedConfig, estimate: Estimate, request: Request) -> str:
    plan, steps = estimate.plan, _steps_left(resolved)
    lines = [summary(resolved, estimate)]
    if plan.pp > 1:
        lines += _schedule_picture(estimate)
    predicted = [
        f"{sum(estimate.bubbles) / plan.pp:.0%} idle",
        f"{format_duration(estimate.step_seconds)} a step",
        f"{format_count(estimate.tokens_per_second)} tokens/s",
        *([f"{estimate.mfu:.0%} MFU"] if estimate.mfu else []),
        f"{format_duration(steps * estimate.step_seconds)} for {plural(steps, 'step')}",
        *([f"{format_count(hours)} GPU-hours"] if (hours := _gpu_hours(estimate, steps)) else []),
    ]
    lines.append(f"predicted: {', '.join(predicted)}")
    if others := _other_layouts(estimate, request):
        lines += ["other layouts that fit:", *_layout_table(others, steps)]
    lines += _fp8_hint(estimate)
    lines += _fast_hint(resolved, estimate)
    if resolved.data and resolved.tokenizer:
        lines.append(resolved.data.preview(resolved.tokenizer))
    return printable("\n".join(lines))


def _steps_left(resolved: ResolvedConfig) -> int:
    return resolved.recipe.steps - (resolved.checkpoint.header.step if resolved.checkpoint else 0)


def _gpu_hours(estimate: Estimate, steps: int) -> float | None:
    return steps * estimate.step_seconds * estimate.plan.workers / 3600 if estimate.plan.device == "cuda" else None


def _other_layouts(chosen: Estimate, request: Request) -> list[Estimate]:
    nominal = replace(chosen, measured_flops=None)
    return [replace(chosen, plan=other.plan) for other in next_best(nominal, request, _OTHER_LAYOUTS)]


def _layout_table(estimates: list[Estimate], steps: int) -> list[str]:
    rows = [("tokens/s", "MFU", "GPU-hours", "memory", "layout")]
    for estimate in estimates:
        plan, hours = estimate.plan, _gpu_hours(estimate, steps)
        cost = f"{estimate.mfu:.0%}" if estimate.mfu else "-", format_count(hours) if hours else "-"
        layout = f"{plan.describe_layout()}, {plan.describe_micro_batches()}"
        rows.append((format_count(estimate.tokens_per_second), *cost, format_bytes(estimate.memory.max()), layout))
    return ["  {:>8}  {:>3}  {:>9}  {:>8}  {}".format(*row) for row in rows]


def _fp8_hint(estimate: Estimate) -> list[str]:
    plan = estimate.plan
    if plan.precision != "bf16" or not estimate.hardware.fp8 or why_no_fp8(estimate.work):
        return []
    fp8 = replace(estimate, plan=replace(plan, precision="fp8"))
    speedup = estimate.step_seconds / fp8.step_seconds
    pays = speedup >= 1.05 and fp8.fits
    return [f"--precision fp8 is predicted to be {speedup:.2f}x as fast, with noisier gradients."] if pays else []


def _fast_hint(resolved: ResolvedConfig, estimate: Estimate) -> list[str]:
    work = estimate.work
    is_new = not resolved.checkpoint and not resolved.origin
    if work.config.arch != "modern" or work.edit or not is_new:
        return []
    fast = replace(estimate, work=replace(work, config=replace(work.config, arch="fast")))
    share = _FAST_TOKENS * fast.step_seconds / estimate.step_seconds
    added = format_count(fast.work.parameter_count - work.parameter_count)
    return [
        f"--arch fast would reach this loss in about {share:.0%} of the time, going by small models. "
        f"It has {added} more parameters and no GGUF, and transformers needs trust_remote_code=True for it."
    ]


def _schedule_picture(estimate: Estimate) -> list[str]:
    """A long schedule is drawn with fewer micro-batches, or each would be less than a letter wide."""
    plan = estimate.plan
    drawn = replace(plan, micro_batches=min(plan.micro_batches, plan.pp * max(1, 8 // plan.pp)))
    second = "; lower case for a worker's second stage" if len(plan.stages) > plan.pp else ""
    weights = ", Weight gradients" if is_zero_bubble(plan.schedule) else ""
    fewer = f", drawn with {drawn.micro_batches} of its {plan.micro_batches} micro-batches" if drawn != plan else ""
    lines = picture(replace(estimate, plan=drawn).timelines)
    return [
        f"schedule{fewer} (Forward, Backward{weights}{second}):",
        *(f"  {pp_rank:>6}  {line}" for pp_rank, line in enumerate(lines)),
    ]


def dry_run_json(resolved: ResolvedConfig, estimate: Estimate, request: Request) -> str:
    def fields(estimate: Estimate) -> dict[str, object]:
        return vars(estimate.plan) | {
            "step_seconds": estimate.step_seconds,
            "idle": estimate.bubbles,
            "peak_memory": estimate.memory.tolist(),
            "traffic": estimate.traffic,
            "mfu": estimate.mfu,
            "gpu_hours": _gpu_hours(estimate, _steps_left(resolved)),
        }

    sizes = {"parameters": estimate.work.parameter_count, "steps": resolved.recipe.steps}
    others = [fields(other) for other in _other_layouts(estimate, request)]
    return json.dumps(fields(estimate) | sizes | {"other_layouts": others})
