"""When a run is saved, which checkpoints are kept, and the final model that it exports."""

import time
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from torch import Tensor

from argonne.checkpoint.format import Header, LogEntry, list_checkpoints, set_aside
from argonne.checkpoint.load import card_facts, model_of, newest_checkpoint, read_checkpoint
from argonne.checkpoint.save import AsyncSaver
from argonne.console import log, warn
from argonne.interop.hf_export import write_folder
from argonne.interop.peft import write_adapter
from argonne.model.noise import has_stock_source
from argonne.ownership import hold
from argonne.parallel.control import ControlGroup
from argonne.training.heartbeat import SupervisorPipe
from argonne.training.job import Job, Progress, TrainState, checkpoint_size
from argonne.training.run_dir import RunState, prune_checkpoints, read_save_seconds, write_save_seconds

_SLOW_DISK = 100e6  # bytes a second, assumed until a save has been timed


class Checkpointer:
    def __init__(self, job: Job, control: ControlGroup, pipe: SupervisorPipe) -> None:
        self._out, self._recipe, self._intervals, self._deadline = job.folder, job.recipe, job.intervals, job.deadline
        self._pipe, size = pipe, checkpoint_size(job.work)
        self.saver = AsyncSaver(job.folder, control.for_another_thread(), size, size > job.intervals.shard_above)
        self.saved_step: int | None = None
        self._saved_at = time.monotonic()
        earlier = control.broadcast_object(read_save_seconds(job.folder) if control.rank == 0 else None)
        self._first_save_seconds = earlier or size / _SLOW_DISK
        # A longer wsd run can go on from the start of the decay with no jump in the lr, so that step is always kept.
        self._decay_start = job.recipe.decay_start if job.recipe.lr_schedule == "wsd" else None

    def is_due(self, step: int) -> bool:
        every = self._intervals.checkpoint_every
        return step == self._recipe.steps or (every > 0 and (step % every == 0 or step == self._decay_start))

    def is_overdue(self, step_seconds: float) -> bool:
        """Whether `--checkpoint-minutes` would pass during the next step, by this rank's clock."""
        minutes = self._intervals.checkpoint_minutes
        return minutes > 0 and time.monotonic() + step_seconds - self._saved_at > 60 * minutes

    def is_out_of_time(self, step_seconds: float) -> bool:
        """Whether one more step might leave too little time for the running save, a last one, and the exit."""
        save_seconds = self.saver.seconds or self._first_save_seconds
        needed = 2 * step_seconds + (2 + self.saver.busy) * save_seconds + 1
        return self._deadline is not None and time.time() + needed > self._deadline

    def save(
        self,
        job: Job,
        progress: Progress,
        metrics: LogEntry,
        weights: Mapping[str, Tensor],
        optimizer: Mapping[str, Tensor],
    ) -> None:
        """Returns once the tensors are copied. The checkpoint is written in the background."""
        state = asdict(TrainState(job.run_id, job.recipe, job.data, job.plan, job.plan_key, progress))
        plugin = job.plugin.record() if job.plugin else None
        header = Header(
            progress.step, job.config, job.tokenizer, job.tuning, job.origin, job.settings, metrics, state, plugin
        )
        healthy = not progress.health.bad_steps  # else a rollback may yet need the older ones

        def on_written(path: Path) -> None:
            write_save_seconds(job.folder, self.saver.seconds)
            if job.pushes_checkpoints:
                hold(path)
            self._pipe.send("saved", path=str(path), step=header.step)
            if healthy:
                prune_checkpoints(job)

        self.wait()
        self.saved_step, self._saved_at = progress.step, time.monotonic()
        self.saver.save(header, weights, optimizer, on_written)

    def wait(self) -> None:
        self._pipe.beat(patient=True)
        self.saver.wait()

    def raise_if_failed(self) -> None:
        if not self.saver.busy:
            self.saver.wait()

    def rewind(self, step: int) -> str | None:
        """Returns the newest checkpoint up to `step`, and renames the later ones as diverged."""
        checkpoint = newest_checkpoint(self._out, before=step + 1)
        for later, path in list_checkpoints(self._out).items():
            if checkpoint is None or later > checkpoint.header.step:
                set_aside(path, "diverged")
        return str(checkpoint.path) if checkpoint else None

    def export_final(self, job: Job) -> None:
        """Write `final/` and `adapter/` from the last checkpoint, a tensor at a time to bound the memory."""
        checkpoint = read_checkpoint(list_checkpoints(self._out)[job.recipe.steps])
        if job.tuning.lora and (origin := job.origin):
            base = origin.source + (f"@{origin.revision}" if origin.revision else ""), origin.fingerprint
            write_adapter(self._out / "adapter", checkpoint.weights, job.config, job.tuning, job.tokenizer, *base)
        model = model_of(checkpoint, check=False)
        if checkpoint.header.edited:
            log("An edited model gets no final/. `export --plugin` writes one if the edit changes only training.")
        elif changed := sorted(set(model.weights) ^ set(job.config.parameter_shapes())):
            warn(f"final/ is not written: this model and its Hugging Face equivalent differ in {changed[0]}.")
        elif not has_stock_source(job.config):
            warn("final/ is not written: the code under argonne/model/ is edited, and has no Hugging Face equivalent.")
        else:
            write_folder(model, self._out / "final", facts=card_facts(checkpoint))
        prune_checkpoints(job)
        RunState(job.plan, job.plan_key, finished_step=job.recipe.steps).write(self._out)
