"""Backing off after an OOM: a plan that needs less memory, or an explanation of why nothing fits."""

from argonne.console import format_bytes
from argonne.errors import RunFailed
from argonne.oom import process_memory_limit
from argonne.planner.estimate import Estimate
from argonne.planner.plan import Plan
from argonne.training.heartbeat import Failure
from argonne.training.job import Job
from argonne.training.run_dir import RunState


def needs_restart(smaller: Plan) -> bool:
    """Whether a backoff needs new processes. A single rank can retry in place, but not one whose peers are mid-step.

    Activation checkpointing imports torch's compiler, which fails in a process that has once reached its `ulimit`.
    An OOM inside a graph's capture may leave CUDA unusable.
    """
    limited = smaller.activation_checkpointing and process_memory_limit() is not None
    return smaller.workers > 1 or smaller.cuda_graphs or limited


def back_off(job: Job, failure: Failure) -> Job:
    """Returns the job with the next smaller plan, which is also stored for any later start to find."""
    smaller = job.plan.smaller()
    if smaller is None:
        raise RunFailed(explain_oom(job, failure.rank, failure.message, building=False))
    job = job.with_plan(smaller)
    RunState.write(job)
    return job


def explain_oom(job: Job, rank: int, message: str, building: bool) -> str:
    estimate = Estimate(job.work, job.hardware, job.plan)
    pp_rank = rank // job.plan.ranks_per_stage
    available = estimate.available[pp_rank]
    if job.plan.device == "cpu":
        available = min(available, process_memory_limit() or available)
    when = "for its weights and the optimizer's state" if building else f"even with {job.plan.describe_micro_batches()}"
    return (
        f"worker {rank} is out of memory {when} ({message}). We estimate that it needs "
        f"{format_bytes(estimate.memory[pp_rank])}, and it had {format_bytes(available)}. Spread the model over more "
        "devices with --pp or --fsdp, or free some memory, and the run goes on from its last checkpoint. "
        "Or start another with a smaller model or --block-size."
    )
