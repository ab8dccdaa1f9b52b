"""Recovering from a divergence: back to earlier weights, and on with later data."""

import shlex
from dataclasses import replace

from argonne.errors import RunFailed
from argonne.training.checkpointer import Checkpointer
from argonne.training.divergence import MAX_ROLLBACKS, SKIPS_BEFORE_ROLLBACK, SPIKE_STEPS
from argonne.training.metrics import StepResult
from argonne.training.train_module import TrainModule


def has_diverged(module: TrainModule, result: StepResult) -> bool:
    """Log a skipped step or a spike that has ended or lasts. Returns whether to roll back."""
    health = module.progress.health
    scaler = module.progress.loss_scale
    if result.skipped:
        detail = "the gradient is not finite, so there is no update"
        if scaler:
            detail += f"; the loss scale is now {scaler.value:g}"
        module.logger.log_event(module.step, "skip", detail)
    lasts = health.high_steps >= SPIKE_STEPS
    if health.spike and (lasts or not health.high_steps or module.step == module.job.recipe.steps):
        steps, losses = zip(*health.spike, strict=True)
        health.spike.clear()
        detail = f"the loss rose from {health.mean:.3f} to {max(losses):.3f}"
        if len(steps) > 1:
            detail += f" in steps {steps[0]}-{steps[-1]}"
        hint = f"`argonne inspect {shlex.quote(module.job.out)} --step {steps[0]}` shows the text"
        module.logger.log_event(module.step if lasts else steps[0], "spike", f"{detail}. {hint}")
    if lasts:
        if module.job.intervals.rollback_spikes:
            return True
        health.reset_baseline()
    return health.skips >= SKIPS_BEFORE_ROLLBACK


def roll_back(module: TrainModule, checkpointer: Checkpointer) -> None:
    """Load the last checkpoint from before the divergence, and keep the data's cursor where it is."""
    diverged = module.progress
    rollbacks = diverged.health.rollbacks
    module.unload()
    checkpointer.wait()
    if rollbacks >= MAX_ROLLBACKS:
        raise RunFailed(
            f"the run diverged at step {diverged.step}, after {rollbacks} rollbacks. Its checkpoints are "
            "intact. Go on from one with --branch-from, another --out and a lower --lr, or look at the data."
        )
    module.load(checkpointer.rewind(diverged.step - diverged.health.bad_steps))
    progress = module.progress
    progress.cursor = diverged.cursor
    progress.health = replace(
        progress.health, skips=0, high_steps=0, spike=[], rollbacks=rollbacks + 1, rolled_back_at=diverged.step
    )
    module.logger.log_cursor(progress, undone_to=diverged.step)
    checkpointer.save(module)  # so that a resume skips the same batches
    detail = f"back to step {progress.step}, skipping {diverged.step - progress.step} batches"
    module.logger.log_event(diverged.step, "rollback", detail)
