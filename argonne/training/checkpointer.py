"""When a run is saved, which checkpoints are kept, and the final model that it exports."""

import time
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from argonne.checkpoint.format import Header, list_checkpoints, set_aside
from argonne.checkpoint.load import card_facts, model_of, newest_checkpoint, read_checkpoint
from argonne.checkpoint.save import AsyncSaver
from argonne.console import log, warn
from argonne.interop.exportable import NoEquivalent
from argonne.interop.hf_export import write_folder
from argonne.interop.peft import write_adapter
from argonne.ownership import hold, keep
from argonne.parallel.control import ControlGroup
from argonne.training.heartbeat import SupervisorPipe
from argonne.training.job import Job, TrainState, checkpoint_size
from argonne.training.run_dir import RunState, prune_checkpoints
from argonne.training.train_module import TrainModule

_SLOW_DISK = 100e6  # bytes a second, assumed until a save has been timed


class Checkpointer:
    def __init__(self, job: Job, control: ControlGroup, pipe: SupervisorPipe) -> None:
        size = checkpoint_size(job.work)
        self.saver = AsyncSaver(job.folder, control.for_another_thread(), size, size > job.intervals.shard_above)
        self.saved_step = 0
        self._job = job
        self._control = control
        self._pipe = pipe
        self._deadline = job.deadline
        self._saved_at = time.monotonic()

        # A checkpoint can't hold how long it took to write. The file is hidden, so that it is never taken for data.
        self._seconds_file = job.folder / "logs/.save_seconds"
        seconds = size / _SLOW_DISK
        with suppress(OSError, ValueError):
            seconds = float(self._seconds_file.read_text())
        self.saver.seconds = control.broadcast_object(seconds)

    def is_due(self, step: int) -> bool:
        recipe = self._job.recipe
        intervals = self._job.intervals
        if step == recipe.steps or intervals.is_milestone(step):
            return True
        every = intervals.checkpoint_every
        # A longer wsd run can go on from the start of the decay with no jump in the lr.
        starts_decay = recipe.lr_schedule == "wsd" and step == recipe.decay_start
        return every > 0 and (step % every == 0 or starts_decay)

    def is_overdue(self, step_seconds: float) -> bool:
        """Whether `--checkpoint-minutes` would pass during the next step, by this rank's clock."""
        minutes = self._job.intervals.checkpoint_minutes
        return minutes > 0 and time.monotonic() + step_seconds - self._saved_at > 60 * minutes

    def is_out_of_time(self, step_seconds: float) -> bool:
        """Whether one more step might leave too little time for the running save, a last one, and the exit."""
        needed = 2 * step_seconds + (2 + self.saver.busy) * self.saver.seconds + 1
        return self._deadline is not None and time.time() + needed > self._deadline

    def save(self, module: TrainModule) -> None:
        """Returns once this rank's tensors are copied. The checkpoint is written in the background."""
        job = module.job
        progress = replace(module.progress, elapsed_s=module.logger.elapsed)
        metrics = dict(module.logger.latest)
        state = asdict(TrainState(job.run_id, job.recipe, job.data, job.plan, job.plan_key, progress))
        plugin = job.plugin.record() if job.plugin else None
        header = Header(
            progress.step, job.config, job.tokenizer, job.tuning, job.origin, job.settings, metrics, state, plugin
        )
        healthy = not progress.health.bad_steps  # else a rollback may yet need the older ones

        def on_written(path: Path) -> None:
            with suppress(OSError):  # the next command then assumes a slow disk
                self._seconds_file.write_text(f"{self.saver.seconds}\n")
            if job.pushes_checkpoints:
                hold(path)
            self._pipe.send("saved", path=str(path), step=header.step, healthy=healthy)
            if healthy:
                prune_checkpoints(job)

        weights, optimizer = module.state_dicts()
        self.wait()
        self.saved_step = progress.step
        self._saved_at = time.monotonic()
        if self._control.rank == 0 and job.intervals.is_milestone(progress.step):  # first, in case of a kill
            with suppress(OSError):  # the save reports it
                keep(job.folder, progress.step)
        self.saver.save(header, weights, optimizer, on_written)

    def flush(self, module: TrainModule) -> None:
        """Returns once this step's checkpoint is on the disk."""
        if self.saved_step != module.step:
            self.save(module)
        self.wait()

    def wait(self) -> None:
        self._pipe.beat(patient=True)
        self.saver.wait()

    def raise_if_failed(self) -> None:
        if not self.saver.busy:
            self.saver.wait()

    def rewind(self, step: int) -> str | None:
        """Returns the newest checkpoint up to `step`, on every rank. The later ones are renamed as diverged."""
        out = self._job.folder
        found = None
        if self._control.rank == 0:
            checkpoint = newest_checkpoint(out, before=step + 1)
            for path in list_checkpoints(out).values():
                if checkpoint and path == checkpoint.path:
                    found = str(path)
                    break
                set_aside(path, "diverged")
        return self._control.broadcast_object(found)

    def export_final(self, job: Job) -> None:
        """Write `final/` and `adapter/` from the last checkpoint, a tensor at a time to bound the memory."""
        out = job.folder
        origin = job.origin
        checkpoint = read_checkpoint(list_checkpoints(out)[job.recipe.steps])
        if job.tuning.lora and origin:
            base = f"{origin.source}@{origin.revision}" if origin.revision else origin.source
            trained = checkpoint.weights, job.config, job.tuning, job.tokenizer
            write_adapter(out / "adapter", *trained, base, origin.fingerprint, origin.multimodal)
        if checkpoint.header.edited:
            log("An edited model gets no final/. `argonne export --plugin FILE` writes a folder for transformers.")
        else:
            try:
                write_folder(model_of(checkpoint, check=False), out / "final", facts=card_facts(checkpoint), run=out)
            except NoEquivalent as error:
                warn(f"final/ is not written: {error}")
        prune_checkpoints(job)
        RunState.write(job, finished_step=job.recipe.steps)
