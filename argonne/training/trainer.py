"""The training loop. Every rank runs it, for pretraining and fine-tuning, under every layout."""

import time
from contextlib import nullcontext
from typing import Literal, NamedTuple

from argonne.errors import UserError
from argonne.parallel.devices import peak_memory
from argonne.parallel.mesh import Mesh
from argonne.training.checkpointer import Checkpointer
from argonne.training.evaluator import Evaluator
from argonne.training.feed import Feed, StepBatch
from argonne.training.heartbeat import OUT_OF_TIME, SupervisorPipe
from argonne.training.job import Job
from argonne.training.metrics import MetricsLogger, StepResult
from argonne.training.profiling import step_profiler
from argonne.training.rollback import has_diverged, roll_back
from argonne.training.skipped_steps import is_skipped, step_range
from argonne.training.train_module import TrainModule


class SyncedFlags(NamedTuple):
    """What the ranks agree on once a step, since each has its own clock and gets its own signals."""

    signalled: float
    out_of_time: float
    save: float
    peak_memory: float
    bubbles: list[float]  # one for each pipeline rank

    def raise_if_stopped(self) -> None:
        if self.signalled:
            raise Stopped("a signal asked for it")
        if self.out_of_time:
            raise Stopped(OUT_OF_TIME)


class Stopped(Exception):
    """Ends the loop early, on every rank at once. The message is the reason."""


class Trainer:
    def __init__(
        self, job: Job, mesh: Mesh, feed: Feed, checkpointer: Checkpointer, logger: MetricsLogger, pipe: SupervisorPipe
    ) -> None:
        module = TrainModule(job, mesh, logger)
        self.module = module
        self.evaluator = Evaluator(module)
        self.batches = feed.start(module.progress.cursor)
        self.profiler = step_profiler(job, module.rank, module.step) if job.profile else None
        self.steps = job.recipe.steps
        self.intervals = job.intervals
        self.control = mesh.control
        self.checkpointer = checkpointer
        self.logger = logger
        self.pipe = pipe
        checkpointer.saved_step = module.step

    def train(self) -> Literal["finished", "stopped"]:
        stop_reason = None
        with self.profiler or nullcontext():
            try:
                self._loop()
            except Stopped as stop:
                stop_reason = str(stop)
            self.checkpointer.flush(self.module)
            self.batches.close()
        if stop_reason:
            self.logger.log_event(self.module.step, "stop", stop_reason)
            return "stopped"
        return "finished"

    def _loop(self) -> None:
        module = self.module
        self._start()
        while module.step < self.steps:
            if module.exited:
                raise Stopped("on_step called sys.exit")
            if is_skipped(module.step + 1, self.intervals.skip_steps):
                self._skip_step()
                flags = self._sync_flags()
            else:
                result, flags = self._take_step()
                if has_diverged(module, result):
                    roll_back(module, self.checkpointer)
                    self._start()
                    continue

            if flags.save or self.checkpointer.is_due(module.step):
                self.logger.log_timelines(module.step, module.timelines())
                self.logger.log_cursor(module.progress)
                self.checkpointer.save(module)
            flags.raise_if_stopped()
            self._evaluate_and_sample()

    def _take_step(self) -> tuple[StepResult, SyncedFlags]:
        module = self.module
        if self.profiler:
            self.profiler.step()
        step = module.step + 1
        is_logged = self._is_due(step, self.intervals.log_every)
        started = time.perf_counter()
        result = module.train_step(*self._next_batch(), is_logged)
        flags = self._sync_flags(time.perf_counter() - started)
        self.logger.count_step(step, result.loss, time.perf_counter() - started)
        if is_logged or module.plugin.on_step:
            self._log(result, flags, is_logged)
        return result, flags

    def _skip_step(self) -> None:
        _, next_cursor = self._next_batch()
        self.module.advance(next_cursor)
        for text in self.intervals.skip_steps:
            if step_range(text).start == self.module.step:
                self.logger.log_event(self.module.step, "skip", f"--skip-steps passes over {text}")

    def _start(self) -> None:
        """Get ready to go on from the step that was just loaded."""
        self.evaluator.warm_up()
        # The last command may have ended between this step's checkpoint and its evaluation or sample.
        evaluated, sampled = self.control.broadcast_object(self.logger.rewind(self.module.step))
        self.logger.log_cursor(self.module.progress)
        self._check_for_stop()
        self._evaluate_and_sample(evaluated, sampled)
        self.pipe.beat(patient=True)  # the first step may compile

    def _next_batch(self) -> StepBatch:
        try:
            return next(self.batches)
        except UserError:
            if self.module.job.data.streaming:  # every rank gets a stream's error, so a broken row need cost no step
                self.checkpointer.flush(self.module)
            raise

    def _log(self, result: StepResult, flags: SyncedFlags, is_logged: bool) -> None:
        module = self.module
        metrics = self.logger.training_metrics(module.progress, result, int(flags.peak_memory), flags.bubbles)
        metrics |= module.metrics()
        added = module.run_on_step(metrics)
        if is_logged:
            module.progress.worst.clear()
            self.logger.log_training(module.step, metrics | added)
        elif added:
            self.logger.log_metrics(module.step, added)

    def _evaluate_and_sample(self, evaluated: bool = False, sampled: bool = False) -> None:
        """Do whichever is due and not yet done."""
        step = self.module.step
        every = self.intervals.eval_every
        is_baseline = step == 0 and every and self.module.job.origin  # the model that the run starts from
        if not evaluated and (is_baseline or self._is_due(step, every) or step == self.steps):
            self.logger.log_metrics(step, self.evaluator.evaluate(after_batch=self._check_for_stop))
        if not sampled and self._is_due(step, self.intervals.sample_every):
            self.logger.log_sample(step, self.evaluator.sample())

    def _is_due(self, step: int, every: int) -> bool:
        return every > 0 and step > 0 and (step % every == 0 or step == self.steps)

    def _check_for_stop(self) -> None:
        self._sync_flags().raise_if_stopped()

    def _sync_flags(self, step_seconds: float = 0.0) -> SyncedFlags:
        """One all-reduce, which takes the largest of each flag. A heartbeat then says that every rank is alive."""
        module = self.module
        mesh = module.mesh
        self.checkpointer.raise_if_failed()
        own = [
            self.pipe.stop_requested(),
            self.checkpointer.is_out_of_time(step_seconds),
            self.checkpointer.is_overdue(step_seconds),
            bool(module.failed_speedups()),
            peak_memory(mesh.device),
        ]
        bubbles = [0.0] * mesh.pp
        if step_seconds:
            bubbles[mesh.pp_rank] = round(module.engine.timeline.bubble(), 4)
        signalled, out_of_time, save, speedup_failed, memory, *bubbles = self.control.all_reduce_max(own + bubbles)
        if speedup_failed:
            module.drop_failed_speedups()
        self.pipe.beat()
        return SyncedFlags(signalled, out_of_time, save, memory, bubbles)
