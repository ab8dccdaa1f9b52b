"""The training loop. Every rank runs it, for pretraining and fine-tuning, under every layout."""

import math
import time
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch

from argonne.batch import Batch, ReplicaBatch
from argonne.checkpoint.format import LogEntry
from argonne.checkpoint.load import Checkpoint, open_origin, read_checkpoint
from argonne.console import format_count, throttled
from argonne.data.chat.template import encode_chat_prompt
from argonne.data.loader import BatchSource, Cursor
from argonne.errors import RunFailed, UserError
from argonne.inference.generate import generate
from argonne.inference.sampling import Sampling
from argonne.inference.scores import Score
from argonne.inference.tasks import EncodedTask
from argonne.interop.saved_model import LazyWeights, grow_vocabulary
from argonne.model.build import build_model, seed_for, table_names
from argonne.model.config import EMBEDDING, HEAD
from argonne.model.trials import check_source
from argonne.oom import oom_is_permanent, oom_message
from argonne.parallel.devices import peak_memory, release_memory
from argonne.parallel.engine import Engine
from argonne.parallel.mesh import Mesh
from argonne.plugin import Functions, reported
from argonne.records import from_dict
from argonne.training.checkpointer import Checkpointer
from argonne.training.divergence import MAX_ROLLBACKS, SKIPS_BEFORE_ROLLBACK, SPIKE_STEPS, LossScale
from argonne.training.expert_load import ExpertLoad
from argonne.training.feed import Feed
from argonne.training.heartbeat import SupervisorPipe
from argonne.training.job import Job, Progress
from argonne.training.metrics import MetricsLogger, StepResult, own_metrics
from argonne.training.optimizer import Optimizer, uses_muon
from argonne.training.plugin_optimizer import PluginOptimizer
from argonne.training.profiling import step_profiler
from argonne.training.recovery import explain_oom, needs_restart

T = TypeVar("T")

_SAMPLE_TOKENS = 64


class SyncedFlags(NamedTuple):
    """What the ranks agree on once a step, since each has its own clock and gets its own signals."""

    stop: str | None  # the reason
    save: bool
    peak_memory: int
    bubbles: list[float]  # one for each pipeline rank


class Trainer:
    def __init__(
        self, job: Job, mesh: Mesh, feed: Feed, checkpointer: Checkpointer, logger: MetricsLogger, pipe: SupervisorPipe
    ) -> None:
        self.job, self.mesh, self.control = job, mesh, mesh.control
        self.checkpointer, self.logger, self.pipe = checkpointer, logger, pipe
        self.data: BatchSource = job.data
        self.feed = feed
        self.plugin = job.plugin.functions if job.plugin else Functions()
        self.tasks = [EncodedTask(task, job.tokenizer, job.config.block_size) for task in job.tasks]
        self._load(job.checkpoint)
        checkpointer.saved_step = self.progress.step
        self.profiler = step_profiler(job, self.control.rank, self.progress.step) if job.profile else None

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def rank(self) -> int:
        return self.control.rank

    def named_parameters(self) -> Iterator[tuple[str, torch.nn.Parameter]]:
        """The trained parameters of this rank's stages."""
        return iter(self.engine.parameters.items())

    def named_modules(self) -> Iterator[tuple[str, torch.nn.Module]]:
        return self.engine.named_modules()

    def train(self) -> Literal["finished", "stopped"]:
        with self.profiler or nullcontext():
            while (status := self._train_until_diverged()) == "diverged":
                self._roll_back()
        return status

    def _train_until_diverged(self) -> Literal["finished", "stopped", "diverged"]:
        progress, checkpointer = self.progress, self.checkpointer
        recipe = self.job.recipe
        self.warm_up()
        # The last command may have ended between this step's checkpoint and its evaluation or sample.
        evaluated, sampled = self.control.broadcast_object(self.logger.rewind(progress.step))
        stop = self._sync_flags().stop or self._evaluate_and_sample(evaluated, sampled)
        batches = self.feed.start(progress.cursor)
        self.pipe.beat(patient=True)  # the first step may compile

        while not stop and progress.step < recipe.steps:
            if self.profiler:
                self.profiler.step()
            started = time.perf_counter()
            result = self.train_step(*self._next_batch(batches))
            flags = self._sync_flags(time.perf_counter() - started)
            self.pipe.beat()
            self.logger.count_step(progress.step, result.loss, time.perf_counter() - started)
            self._log_step(result, flags)
            if self._has_diverged(result):
                batches.close()
                return "diverged"
            if flags.save or checkpointer.is_due(progress.step):
                timelines = self.control.all_gather_object(self.engine.timeline.spans())
                self.logger.log_timelines(progress.step, timelines[:: self.job.plan.ranks_per_stage])
                self.save()
            stop = flags.stop or self._evaluate_and_sample()

        if stop and checkpointer.saved_step != progress.step:
            self.save()
        checkpointer.wait()
        batches.close()
        if stop:
            self.logger.log_event(progress.step, "stop", stop)
        return "stopped" if stop else "finished"

    def train_step(self, batch: ReplicaBatch, next_cursor: Cursor) -> StepResult:
        progress, recipe, scaler = self.progress, self.job.recipe, self.progress.loss_scale
        step, loss_scale = progress.step + 1, scaler.value if scaler else 1.0
        seed = seed_for(recipe.seed, step, self.control.rank)
        self.expert_load.zero()
        loss, grad_norm = self._retry_on_oom(lambda: self.engine.forward_backward(batch, loss_scale, seed))
        result = StepResult(loss, grad_norm, recipe.lr_at(step), skipped=not math.isfinite(loss + grad_norm))
        if not result.skipped:
            clip = max(1.0, grad_norm / recipe.grad_clip) if recipe.grad_clip else 1.0
            self.optimizer.step(result.lr, loss_scale * clip, graphed=self.job.plan.cuda_graphs)
            self.engine.refresh_weights()
            progress.updates += 1
            progress.health.observe(step, loss)
        elif loss_scale == 1 or not math.isfinite(loss):  # else it is only the loss scale finding its level
            progress.health.skips += 1
        if scaler:
            scaler.update(overflowed=result.skipped)
        progress.step, progress.cursor = step, next_cursor
        progress.tokens += recipe.batch_size * recipe.block_size
        progress.labelled_tokens += batch.labelled
        return result

    def evaluate(self) -> dict[str, Any] | None:
        """Returns the validation metrics, or None if the run was told to stop first."""
        scores: dict[str, Score] = {}
        log_progress = throttled()

        def must_stop(doing: str) -> bool:
            if self.control.rank == 0:
                log_progress(f"step {self.progress.step}: evaluating, {doing}")
            stop = self._sync_flags().stop
            self.pipe.beat()
            return bool(stop)

        size = 8 * self.job.plan.workers * self.job.plan.micro_batch_size  # enough to keep a pipeline full
        for source, batch in self._validation_batches(size):
            scores[source] = scores.get(source, Score()) + self._score(batch)
            if must_stop(f"{format_count(sum(score.tokens for score in scores.values()))} tokens so far"):
                return None
        metrics: dict[str, Any] = sum(scores.values(), Score()).metrics()
        metrics |= {} if self.causal else {"causal": False}
        if len(consumed := self.data.consumed(self.progress.cursor or {})) > 1:
            losses = {name: score.loss / score.tokens for name, score in scores.items() if score.tokens}
            metrics["sources"] = {name: {"val_loss": losses.get(name), **vars(used)} for name, used in consumed.items()}
        for task in self.tasks:
            outputs = []
            for batch in task.batches(size * self.job.recipe.block_size):
                outputs.append(self._retry_on_oom(partial(self._token_logprobs, batch)))
                if must_stop(f"now on {task.name}"):
                    return None
            metrics.setdefault("tasks", {})[task.name] = task.metrics(outputs)
        return metrics

    def sample(self, tokens: int = _SAMPLE_TOKENS) -> str:
        """Continue the sample prompt. It has a generator of its own, so training's RNG is untouched."""
        job, tokenizer, prompt = self.job, self.job.tokenizer, self.job.intervals.sample_prompt
        if job.data.kind == "conversations":
            ids = encode_chat_prompt(tokenizer, [{"role": "user", "content": prompt}])
        else:
            ids = tokenizer.encode_prompt(prompt)
        half_context = job.config.block_size // 2 or 1

        def draw() -> list[int]:
            steps = generate(
                self.engine.next_logits,
                [ids[-half_context:]],
                max_new_tokens=min(_SAMPLE_TOKENS, half_context),
                sampling=Sampling(temperature=0.7),
                block_size=job.config.block_size,
                vocab_size=tokenizer.vocab_size,
                stop_ids={tokenizer.end_id, *tokenizer.stop_ids},
                generator=torch.Generator(self.mesh.device).manual_seed(seed_for(job.recipe.seed, self.progress.step)),
                device=self.mesh.device,
                use_cache=job.edit is None,
            )
            return [id_ for (id_,) in islice(steps, tokens) if id_ is not None]

        return tokenizer.decode(self._retry_on_oom(draw))

    def warm_up(self) -> None:
        """Run evaluation and sampling once, to hit any OOM at start-up."""
        for _, batch in islice(self._validation_batches(self.job.plan.micro_batch_size), 1):
            self._score(batch)
        for task in self.tasks:  # its longest sequence may be longer than training's
            for batch in islice(task.batches(1), 1):
                self._retry_on_oom(partial(self._token_logprobs, batch))
        if self.job.intervals.sample_every:
            self.sample(tokens=1)

    def save(self) -> None:
        """Start writing a checkpoint. Each rank contributes the tensors that it owns."""
        names, shards = self.engine.gradients.owned, self.engine.gradients.shards
        weights = {name + shards[name].placement.suffix: shards[name].weight for name in names}
        if self.job.tuning.unfrozen is None:  # else the frozen weights stay with the base model
            weights |= self.engine.untrained_tensors()
        progress = replace(self.progress, elapsed_s=self.logger.elapsed)
        self.checkpointer.save(self.job, progress, dict(self.logger.latest), weights, self.optimizer.state_dict(names))

    def _load(self, path: str | None) -> None:
        """Build this rank's stages, optimizer and progress, from a checkpoint if there is one."""
        job, recipe, seed = self.job, self.job.recipe, self.job.recipe.seed
        try:
            checkpoint = read_checkpoint(Path(path)) if path else None
            self.progress = progress = from_dict(Progress, checkpoint.header.state["progress"] if checkpoint else {})
            progress.loss_scale = (progress.loss_scale or LossScale()) if job.plan.precision == "fp16" else None
            model, make = build_model(job.config, job.tuning, seed, self.plugin.edit_model), self.plugin.make_optimizer
            in_turn = check_source(job.config, job.plan.pp > 1)  # the command has tried only a plugin's model
            self.causal, tables = model.causal, table_names(model)
            is_unsplit = (lambda name, parameter: True) if make else partial(uses_muon, recipe, tables=tables)
            weights = _starting_weights(job, checkpoint)
            self.engine = Engine(
                model, job.plan, self.mesh, weights, seed, is_unsplit, recipe.z_loss, bool(job.plugin), in_turn
            )
            self.expert_load = ExpertLoad(self.named_modules(), self.mesh)
            shards = self.engine.gradients.shards
            self.optimizer = (
                PluginOptimizer(make, shards, recipe.lr, self.mesh)
                if make
                else Optimizer(shards, recipe, self.mesh, job.plan, tables)
            )
            if checkpoint:
                self.optimizer.load_state_dict(checkpoint.optimizer, progress.updates)
        except (RuntimeError, MemoryError) as error:
            if message := oom_message(error):
                raise RunFailed(explain_oom(job, self.control.rank, message, building=True)) from error
            raise
        self.control.barrier()  # a first send would time out while a slower stage is still loading

    def _log_step(self, result: StepResult, flags: SyncedFlags) -> None:
        due, on_step = self._is_due(self.job.intervals.log_every), self.plugin.on_step
        if not due and not on_step:
            return
        metrics = self.logger.training_metrics(self.progress, result, flags.peak_memory, flags.bubbles)
        metrics |= own_metrics(self.engine.added_losses())
        if self.job.config.n_experts:
            metrics["expert_load"] = self.expert_load.busiest()
        added: LogEntry = {}
        if on_step:
            given = {"step": self.step, **metrics}
            self.engine.gradients.broadcast()
            with reported("on_step"):
                on_step(self, changed := dict(given))
            self.engine.recast_weights()  # it may have changed some
            own = own_metrics({name: value for name, value in changed.items() if value is not given.get(name)})
            added = dict(ChainMap(*self.control.all_gather_object(own)))
        if due:
            self.logger.log_training(self.step, metrics | added)
        elif added:
            self.logger.log_metrics(self.step, added)

    def _has_diverged(self, result: StepResult) -> bool:
        step, health, scaler = self.progress.step, self.progress.health, self.progress.loss_scale
        if result.skipped:
            scale = f"; the loss scale is now {scaler.value:g}" if scaler else ""
            self.logger.log_event(step, "skip", f"the gradient is not finite, so there is no update{scale}")
        if health.high_steps >= SPIKE_STEPS:
            detail = f"the loss is {result.loss:.3f}, and has been far above {health.mean:.3f} for {SPIKE_STEPS} steps"
            self.logger.log_event(step, "spike", detail)
            if self.job.intervals.rollback_spikes:
                return True
            health.reset_baseline()
        return health.skips >= SKIPS_BEFORE_ROLLBACK

    def _roll_back(self) -> None:
        """Go on with the weights from before the divergence, and the data from after it."""
        diverged, health = self.progress, self.progress.health
        del self.engine, self.optimizer
        release_memory()
        self.checkpointer.wait()
        if health.rollbacks >= MAX_ROLLBACKS:
            raise RunFailed(
                f"the run diverged at step {diverged.step}, after {health.rollbacks} rollbacks. Its checkpoints are "
                "intact. Go on from one with --branch-from, another --out and a lower --lr, or look at the data."
            )
        path = self.checkpointer.rewind(diverged.step - health.bad_steps) if self.control.rank == 0 else None
        self._load(self.control.broadcast_object(path))
        progress = self.progress
        progress.cursor = diverged.cursor
        progress.health = replace(
            progress.health, skips=0, high_steps=0, rollbacks=health.rollbacks + 1, rolled_back_at=diverged.step
        )
        self.save()  # so that a resume skips the same batches
        detail = f"back to step {progress.step}, skipping {diverged.step - progress.step} batches"
        self.logger.log_event(diverged.step, "rollback", detail)

    def _evaluate_and_sample(self, evaluated: bool = False, sampled: bool = False) -> str | None:
        """Do whichever is due and not yet done. Returns the reason if the run was told to stop meanwhile."""
        step, intervals = self.progress.step, self.job.intervals
        if not evaluated and (self._is_due(intervals.eval_every) or step == self.job.recipe.steps):
            if (metrics := self.evaluate()) is None:
                return self._sync_flags().stop or "the time limit is near"
            self.logger.log_metrics(step, metrics)
        if not sampled and self._is_due(intervals.sample_every):
            self.logger.log_sample(step, self.sample())
        return None

    def _is_due(self, every: int) -> bool:
        step = self.progress.step
        return every > 0 and step > 0 and (step % every == 0 or step == self.job.recipe.steps)

    def _sync_flags(self, step_seconds: float = 0.0) -> SyncedFlags:
        checkpointer, mesh = self.checkpointer, self.mesh
        checkpointer.raise_if_failed()
        bubbles = [0.0] * mesh.pp
        if step_seconds:
            bubbles[mesh.pp_rank] = round(self.engine.timeline.bubble(), 4)
        own = (
            self.pipe.stop_requested(),
            checkpointer.is_out_of_time(step_seconds),
            checkpointer.is_overdue(step_seconds),
        )
        signalled, late, save, failed, memory, *bubbles = self.control.all_reduce_max(
            [*own, bool(self._failed_speedups()), peak_memory(mesh.device), *bubbles]
        )
        if failed:
            self._drop_failed_speedups()
        stop = "a signal asked for it" if signalled else "the time limit is near" if late else None
        return SyncedFlags(stop, bool(save), int(memory), bubbles)

    def _failed_speedups(self) -> dict[str, str]:
        error = self.job.plan.cuda_graphs and self.optimizer.graph_error
        return self.engine.failed_speedups() | ({"cuda_graphs": error} if error else {})

    def _drop_failed_speedups(self) -> None:
        """Where compiling or CUDA graphs failed on any rank, all go on without, and the stored plan says so."""
        for name, error in ChainMap(*self.control.all_gather_object(self._failed_speedups())).items():
            self.job = self.job.with_plan(replace(self.job.plan, **{name: False}))  # type: ignore[arg-type]
            what = "compiling" if name == "compile" else "CUDA graphs"
            self.logger.log_plan(self.progress.step, self.job, "eager", f"training goes on without {what}: {error}")
        self._apply_plan()

    def _apply_plan(self) -> None:
        self.engine.set_plan(self.job.plan)
        self.optimizer.drop_graph()

    def _next_batch(self, batches: Iterator[T]) -> T:
        """Every rank gets a stream's error, so a broken row need cost no step."""
        try:
            return next(batches)
        except UserError:
            if self.data.streaming and self.checkpointer.saved_step != self.progress.step:
                self.save()
                self.checkpointer.wait()
            raise

    def _validation_batches(self, size: int) -> Iterator[tuple[str, Batch]]:
        """Every rank reads a token store for itself. A stream is tokenized by rank 0 alone."""
        batches = self.data.validation(self.job.tokenizer, self.job.recipe.block_size, size)
        return self.control.broadcast_items(batches) if self.data.streaming else batches

    def _score(self, batch: Batch) -> Score:
        return Score.of(self._retry_on_oom(lambda: self.engine.summed_loss(batch)), batch, self.job.tokenizer)

    def _token_logprobs(self, batch: Batch) -> np.ndarray:
        """A task's sequences are short, so a micro-batch takes as many as make up the tokens of training's."""
        tokens = self.job.plan.micro_batch_size * self.job.recipe.block_size
        return self.engine.token_logprobs(batch, max(tokens // batch.inputs.shape[1], 1))

    def _retry_on_oom(self, function: Callable[[], T]) -> T:
        """A single rank backs off in place. Otherwise the OOM ends the worker, and its supervisor backs off."""
        while True:
            try:
                return function()
            except (RuntimeError, MemoryError) as error:
                smaller, message = self.job.plan.smaller(), oom_message(error)
                if not message or smaller is None or needs_restart(smaller) or oom_is_permanent(message):
                    raise
            release_memory()  # out here, the traceback no longer holds the failed pass's tensors
            self.job = self.job.with_plan(smaller)
            self._apply_plan()
            detail = f"out of memory; trying again with {smaller.describe_micro_batches()}"
            self.logger.log_plan(self.progress.step + 1, self.job, "backoff", detail)
            self.pipe.beat(patient=True)  # the new shapes may need compiling


def _starting_weights(job: Job, checkpoint: Checkpoint | None) -> ChainMap[str, torch.Tensor]:
    """The checkpoint's weights, and then the starting model's. A checkpoint doesn't store the frozen ones."""
    sources: list[Any] = [checkpoint.weights] if checkpoint else []
    if job.origin and (checkpoint is None or job.tuning.unfrozen is not None):
        _, base = open_origin(job.origin, job.folder, check=False)
        weights = grow_vocabulary(base, job.tokenizer, job.recipe.seed).weights
        sources.append(weights)
        if base.config.tie_embeddings and not job.config.tie_embeddings:  # the head starts as a copy
            sources.append(LazyWeights({HEAD: lambda: weights[EMBEDDING]}))
    return ChainMap(*sources)
