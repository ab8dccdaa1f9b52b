"""This rank's share of the model and of its optimizer: loading them, and taking one training step."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn

from argonne.batch import ReplicaBatch
from argonne.checkpoint.load import Checkpoint, open_origin, read_checkpoint
from argonne.checkpoint.logs import LogEntry
from argonne.data.loader import Cursor
from argonne.errors import RunFailed
from argonne.interop.saved_model import LazyWeights, grow_vocabulary
from argonne.model.build import build_model, seed_for, table_names
from argonne.model.config import EMBEDDING, HEAD
from argonne.model.trials import check_source
from argonne.oom import oom_is_permanent, oom_message
from argonne.parallel.devices import release_memory
from argonne.parallel.engine import Engine
from argonne.parallel.mesh import Mesh
from argonne.planner.plan import Plan
from argonne.planner.simulator import Span
from argonne.plugin import Functions, reported
from argonne.records import from_dict
from argonne.training.divergence import LossScale
from argonne.training.expert_load import ExpertLoad
from argonne.training.job import Job, Progress
from argonne.training.layer_stats import LayerStats
from argonne.training.metrics import MetricsLogger, StepResult, own_metrics
from argonne.training.optimizer import Optimizer, uses_muon
from argonne.training.plugin_optimizer import PluginOptimizer
from argonne.training.recovery import explain_oom, needs_restart

T = TypeVar("T")


class TrainModule:
    """A plugin's `on_step` gets this as its `trainer`, for `step`, `rank`, `named_parameters` and `named_modules`."""

    optimizer: Optimizer | PluginOptimizer
    exited = False  # whether `on_step` has called `sys.exit(0)`, on any rank

    def __init__(self, job: Job, mesh: Mesh, logger: MetricsLogger) -> None:
        self.job = job  # its plan changes after an OOM, or if a speedup fails
        self.mesh = mesh
        self.control = mesh.control
        self.rank = mesh.control.rank
        self.logger = logger
        self.plugin = job.plugin.functions if job.plugin else Functions()
        # The command has tried only a plugin's model. Every rank has the same source, so one tries that.
        self._in_turn = self.control.broadcast_object(self.rank == 0 and check_source(job.config, job.plan.pp > 1))
        self.load(job.checkpoint)

    @property
    def step(self) -> int:
        return self.progress.step

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """The trained parameters of this rank's stages."""
        return iter(self.engine.parameters.items())

    def named_modules(self) -> Iterator[tuple[str, nn.Module]]:
        return self.engine.named_modules()

    def train_step(self, batch: ReplicaBatch, next_cursor: Cursor, is_logged: bool) -> StepResult:
        recipe = self.job.recipe
        progress = self.progress
        scaler = progress.loss_scale
        step = progress.step + 1
        lr = recipe.lr_at(step)
        loss_scale = scaler.value if scaler else 1.0
        dropout_seed = seed_for(recipe.seed, step, self.rank)

        self.expert_load.zero()
        loss, grad_norm = self.retry_on_oom(self.engine.forward_backward, batch, loss_scale, dropout_seed)
        skipped = not math.isfinite(loss + grad_norm)
        with self.layer_stats.measuring(loss_scale) if self.layer_stats and is_logged else nullcontext():
            if not skipped:
                clip = max(1.0, grad_norm / recipe.grad_clip) if recipe.grad_clip else 1.0
                self.optimizer.step(lr, loss_scale * clip, graphed=self.job.plan.cuda_graphs)
        if not skipped:
            self.engine.refresh_weights()
            progress.updates += 1
            progress.health.observe(step, loss)
        elif loss_scale == 1 or not math.isfinite(loss):  # else it is only the loss scale finding its level
            progress.health.skips += 1
        if scaler:
            scaler.update(overflowed=skipped)

        for name, value in (("loss_max", loss), ("grad_norm_max", grad_norm)):
            progress.worst[name] = float(np.maximum(value, progress.worst.get(name, value)))  # NaN wins
        progress.labelled_tokens += batch.labelled
        self.advance(next_cursor)
        return StepResult(loss, grad_norm, lr, skipped)

    def advance(self, next_cursor: Cursor) -> None:
        """Count a step, whether or not its batch was trained on."""
        self.progress.step += 1
        self.progress.cursor = next_cursor
        self.progress.tokens += self.job.recipe.step_tokens

    # What a step leaves to be logged. Every rank must call each of these.

    def metrics(self) -> LogEntry:
        added_losses = self.engine.added_losses()
        layers = self.layer_stats and self.layer_stats.take(added_losses)
        metrics = own_metrics(added_losses)
        if layers:
            metrics["layers"] = layers
        if self.job.config.n_experts:
            metrics["expert_load"] = self.expert_load.busiest()
        return metrics

    def timelines(self) -> list[list[Span]]:
        """One for each pipeline rank."""
        timelines = self.control.all_gather_object(self.engine.timeline.spans())
        return timelines[:: self.job.plan.ranks_per_stage]

    def run_on_step(self, metrics: LogEntry) -> LogEntry:
        """Call the plugin's `on_step`, if there is one. Returns what it added to the metrics, on any rank."""
        if not self.plugin.on_step:
            return {}
        before = {"step": self.step, **metrics}
        after = dict(before)
        self.engine.gradients.broadcast()
        with reported("on_step"):
            try:
                self.plugin.on_step(self, after)
            except SystemExit as request:
                if request.code:
                    raise
                self.exited = True
        self.engine.recast_weights()  # it may have changed some
        added = {name: value for name, value in after.items() if value is not before.get(name)}
        by_rank, exits = zip(*self.control.all_gather_object((own_metrics(added), self.exited)), strict=True)
        self.exited = any(exits)
        return dict(ChainMap(*by_rank))

    # Checkpoints

    def state_dicts(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The weights and the optimizer's state that this rank owns, and so saves."""
        owned = self.engine.gradients.owned
        shards = self.engine.gradients.shards
        weights = {name + shards[name].placement.suffix: shards[name].weight for name in owned}
        if self.job.tuning.unfrozen is None:  # else the frozen weights stay with the base model
            weights |= self.engine.untrained_tensors()
        return weights, self.optimizer.state_dict(owned)

    def load(self, path: str | None) -> None:
        """Build this rank's stages, optimizer and progress, from a checkpoint if there is one."""
        checkpoint = None
        progress = Progress()
        try:
            if path:
                checkpoint = read_checkpoint(Path(path))
                progress = from_dict(Progress, checkpoint.header.state["progress"])
            self._build(_starting_weights(self.job, checkpoint))
            if checkpoint:
                self.optimizer.load_state_dict(checkpoint.optimizer, progress.updates)
        except (RuntimeError, MemoryError) as error:
            message = oom_message(error)
            if message:
                raise RunFailed(explain_oom(self.job, self.rank, message, building=True)) from error
            raise
        if self.job.plan.precision != "fp16":
            progress.loss_scale = None
        elif progress.loss_scale is None:
            progress.loss_scale = LossScale()
        self.progress = progress
        self.control.barrier()  # a first send would time out while a slower stage is still loading

    def unload(self) -> None:
        del self.engine, self.optimizer, self.layer_stats
        release_memory()

    def _build(self, weights: ChainMap[str, Tensor]) -> None:
        job = self.job
        recipe = job.recipe
        mesh = self.mesh
        make_optimizer = self.plugin.make_optimizer
        model = build_model(job.config, job.tuning, recipe.seed, self.plugin.edit_model)
        tables = table_names(model)
        self.causal = model.causal

        def is_unsplit(name: str, parameter: nn.Parameter) -> bool:
            return bool(make_optimizer) or uses_muon(recipe, name, parameter, tables)

        self.engine = Engine(
            model, job.plan, mesh, weights, recipe.seed, is_unsplit, recipe.z_loss, bool(job.plugin), self._in_turn
        )
        self.expert_load = ExpertLoad(self.named_modules(), mesh)
        self.layer_stats = LayerStats(self.engine) if job.intervals.log_layers else None
        shards = self.engine.gradients.shards
        if make_optimizer:
            self.optimizer = PluginOptimizer(make_optimizer, shards, recipe.lr, mesh)
        else:
            self.optimizer = Optimizer(shards, recipe, mesh, job.plan, tables)

    # Changing the plan during a run

    def retry_on_oom(self, function: Callable[..., T], *arguments: Any) -> T:
        """A single rank backs off in place. Otherwise the OOM ends the worker, and its supervisor backs off."""
        while True:
            try:
                return function(*arguments)
            except (RuntimeError, MemoryError) as error:
                message = oom_message(error)
                smaller = self.job.plan.smaller()
                if not message or smaller is None or needs_restart(smaller) or oom_is_permanent(message):
                    raise
            release_memory()  # out here, the traceback no longer holds the failed pass's tensors
            self._set_plan(smaller)
            detail = f"out of memory; trying again with {smaller.describe_micro_batches()}"
            self.logger.log_event(self.step + 1, "backoff", detail)

    def failed_speedups(self) -> dict[str, str]:
        """The switches in the plan that have failed on this rank, each with its error."""
        errors = self.engine.failed_speedups()
        if self.job.plan.cuda_graphs and self.optimizer.graph_error:
            errors["cuda_graphs"] = self.optimizer.graph_error
        return errors

    def drop_failed_speedups(self) -> None:
        """Where compiling or CUDA graphs failed on any rank, all go on without."""
        errors = ChainMap(*self.control.all_gather_object(self.failed_speedups()))
        self._set_plan(replace(self.job.plan, **dict.fromkeys(errors, False)))  # type: ignore[arg-type]
        for name, error in errors.items():
            what = "compiling" if name == "compile" else "CUDA graphs"
            self.logger.log_event(self.step, "eager", f"training goes on without {what}: {error}")

    def _set_plan(self, plan: Plan) -> None:
        self.job = self.job.with_plan(plan)
        self.engine.set_plan(plan)
        self.optimizer.drop_graph()
        self.logger.log_plan(self.job)


def _starting_weights(job: Job, checkpoint: Checkpoint | None) -> ChainMap[str, Tensor]:
    """The checkpoint's weights, and then the starting model's. A checkpoint doesn't store the frozen ones."""
    sources: list[Any] = []
    if checkpoint:
        sources.append(checkpoint.weights)
    if job.origin and (checkpoint is None or job.tuning.unfrozen is not None):
        _, base = open_origin(job.origin, job.folder, check=False)
        weights = grow_vocabulary(base, job.tokenizer, job.recipe.seed).weights
        sources.append(weights)
        if base.config.tie_embeddings and not job.config.tie_embeddings:  # the head starts as a copy
            sources.append(LazyWeights({HEAD: lambda: weights[EMBEDDING]}))
    return ChainMap(*sources)
