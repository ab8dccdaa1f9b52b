"""One rank's share of the model. Whatever the layout, it gives the gradients, losses and logits of one process."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from argonne.batch import Batch, ReplicaBatch
from argonne.errors import first_line
from argonne.kernels.fused_linear import Task, run_or_defer
from argonne.model import losses
from argonne.model.build import Materializer
from argonne.model.config import EMBEDDING
from argonne.model.edit import training_only_names
from argonne.model.gpt import GPT
from argonne.oom import oom_message
from argonne.parallel.boundaries import keeping_buffers
from argonne.parallel.casts import Casts
from argonne.parallel.devices import compute_dtype, manual_seed, release_memory
from argonne.parallel.fsdp import all_reduce_across_groups
from argonne.parallel.gradients import Gradients
from argonne.parallel.graphs import GraphedStage
from argonne.parallel.inference import InferenceEngine
from argonne.parallel.mesh import Mesh, all_reduce
from argonne.parallel.parallelize import apply_activation_checkpointing, parallelize
from argonne.parallel.timeline import Timeline
from argonne.planner.plan import Plan
from argonne.planner.simulator import max_in_flight

Schedule = Callable[..., list[Tensor]]  # runs some micro-batches, and on the last stage returns their losses


class Engine(InferenceEngine):
    _schedule: Schedule | None = None
    _graph_error: str | None = None

    def __init__(
        self,
        model: GPT,
        plan: Plan,
        mesh: Mesh,
        weights: Mapping[str, Tensor],
        seed: int,
        is_unsplit: Callable[[str, nn.Parameter], bool],
        z_loss: float = 0.0,
        has_plugin: bool = False,
        blocks_run_in_turn: bool = True,
    ) -> None:
        """`model` is on the meta device. Its parameters take their values from `weights`, or else from `seed`.

        `is_unsplit` says whether the optimizer needs a parameter whole on one rank. Unless `blocks_run_in_turn`, no
        gradient is known to be complete before the backward pass ends.
        """
        frozen_dtype = torch.float32 if plan.fsdp else compute_dtype(plan.precision)
        materializer = Materializer(model, weights, seed, mesh.device, frozen_dtype=frozen_dtype)
        stages, self.held = parallelize(model, plan, mesh, materializer)
        super().__init__(model.config, stages, plan, mesh)

        trained = {name: shard for name, shard in self.held.items() if shard.is_trained}
        self.parameters = {name: shard.parameter for name, shard in trained.items()}
        unsplit = {name for name, parameter in self.parameters.items() if is_unsplit(name, parameter)}
        tied_group = mesh.embedding_group(plan) if model.config.tie_embeddings else None
        self.gradients = Gradients(trained, mesh, tied_group, unsplit)
        self._casts = Casts(list(self.named_modules()), plan, self.gradients, has_plugin)

        self.timeline = Timeline(mesh.device)
        self._token_weight = torch.ones((), device=mesh.device)  # a tensor, since a graph would freeze a number
        for stage in stages.values():
            stage.loss_scale = self._token_weight
            stage.z_loss = z_loss
        self._overlaps = plan.ranks_per_stage > 1 and not plan.fsdp and blocks_run_in_turn
        if self._overlaps:
            self._watch_blocks()
        losses.totals.clear()

    def forward_backward(
        self, batch: Batch | ReplicaBatch, loss_scale: float = 1.0, seed: int = 0
    ) -> tuple[float, float]:
        """Leave the gradients of `loss_scale` times the mean loss in `gradients`. Returns the loss and their norm.

        `seed` is for dropout.
        """
        plan = self.plan
        runs = self._shard_batch(batch, plan.micro_batches * plan.micro_batch_size)
        ids, targets, *positions = (tensor[: plan.micro_batch_size] for tensor in runs[0])
        self._boundaries.prepare(ids, *positions)
        self._schedule = self._schedule or self._build_schedule(ids, targets, *positions)

        self.timeline.begin()
        manual_seed(self.mesh.device, seed)
        self.gradients.zero(micro_batches=len(runs) * plan.micro_batches)
        for total in losses.totals.values():
            total.zero_()
        self._loss_scale = loss_scale
        self._token_weight.fill_(loss_scale / max(batch.labelled, 1))

        loss = torch.zeros((), device=self.mesh.device)
        for tensors in runs:
            if plan.fsdp:
                all_reduce_across_groups(self.stages, enabled=tensors is runs[-1])
            for micro_batch_loss in self._schedule(*tensors):
                loss += micro_batch_loss.detach()

        totals = all_reduce(torch.stack([loss, self.gradients.finish()]), self.mesh.world_group)
        self.timeline.end()
        total_loss, squared_norm = totals.tolist()  # the step's only host sync
        return total_loss / loss_scale, squared_norm**0.5 / loss_scale

    def refresh_weights(self) -> None:
        """After an optimizer step, bring the weights that the forward pass reads up to date on every replica."""
        self._casts.refresh()

    def recast_weights(self) -> None:
        """Do the same after a plugin has changed the weights on every replica."""
        self._casts.recast()

    def added_losses(self) -> dict[str, float]:
        """The last step's mean of each auxiliary loss, summed over the layers. Every rank must call this."""
        own = {name: total.item() for name, total in losses.totals.items()}
        sums = Counter[str]()
        for totals in self.mesh.control.all_gather_object(own):
            sums.update(totals)
        return {name: sums[name] / self._loss_scale for name in sorted(sums)}

    def untrained_tensors(self) -> dict[str, Tensor]:
        """This rank's share of saving the buffers and the frozen parameters. Buffers are the first replica's."""
        skipped = set(self.parameters)
        if self.config.tie_embeddings and 0 not in self.stages:
            skipped.add(EMBEDDING)
        for stage in self.stages.values():
            skipped |= training_only_names(stage)[1]
        return {
            name + shard.placement.suffix: shard.weight.contiguous()
            for name, shard in self.held.items()
            if name not in skipped and shard.is_in_copy(0)
        }

    def named_modules(self) -> Iterator[tuple[str, nn.Module]]:
        for stage in self.stages.values():
            yield from stage.named_modules()

    def set_plan(self, plan: Plan) -> None:
        """Turn compiling or CUDA graphs off. A single rank, whose shapes no schedule fixes, can also back off."""
        for stage in self.stages.values():
            if plan.activation_checkpointing and not self.plan.activation_checkpointing:
                apply_activation_checkpointing(stage, plan)
            if not plan.compile:
                for compiled in stage.compiled:
                    compiled.error = "some rank could not compile"
        self.plan = plan
        self._schedule = None

    def failed_speedups(self) -> dict[str, str]:
        """The switches in the plan that have failed on this rank, each with its error."""
        errors = [("compile", compiled.error) for stage in self.stages.values() for compiled in stage.compiled]
        errors.append(("cuda_graphs", self._graph_error))
        return {name: error for name, error in errors if error and getattr(self.plan, name)}

    def _build_schedule(self, ids: Tensor, *labels: Tensor) -> Schedule:
        """The arguments are a micro-batch."""
        modules: Mapping[int, nn.Module] = self.stages
        if self.plan.cuda_graphs:
            try:
                modules = {index: self._capture(index, ids, *labels) for index in self.stages}
            except RuntimeError as error:
                if oom_message(error):
                    raise
                self._graph_error = first_line(error)
            release_memory()
        if self.plan.pp == 1:
            return partial(_run_single_stage, modules[0], self.timeline)
        from argonne.parallel.pipeline import Pipeline

        return Pipeline(self.stages, modules, self.plan, self.mesh, ids, self.timeline)

    def _capture(self, index: int, ids: Tensor, *labels: Tensor) -> GraphedStage:
        plan = self.plan
        stage = self.stages[index]
        examples = stage.noise_for(ids), ids, *labels
        self.gradients.zero(micro_batches=0)
        slots = max_in_flight(plan.schedule, plan.pp, index, plan.micro_batches)
        on_block_done = partial(self._on_block_done, index) if self._overlaps else None
        with keeping_buffers(stage):
            return GraphedStage(stage, examples, self.gradients.flat, slots, plan.splits_backward, on_block_done)

    def _watch_blocks(self) -> None:
        """Let the reduction of a block's gradients overlap the rest of the backward pass."""
        for index, stage in self.stages.items():
            for layer, block in stage.blocks.named_children():
                on_done = partial(self._on_block_done, index, int(layer))
                block.register_forward_pre_hook(partial(_watch_backward, on_done))

    def _on_block_done(self, index: int, layer: int) -> None:
        """At the tip of a V, both halves of a block may be on this rank. It is done when its attention is."""
        before = self.stages.get(index - 1)
        if before is None or not hasattr(before.blocks, str(layer)):
            self.gradients.on_block_done(layer)


def _run_single_stage(stage: nn.Module, timeline: Timeline, ids: Tensor, *labels: Tensor) -> list[Tensor]:
    with timeline.busy("forward", 0):
        loss = stage(ids, ids, *labels)
    with timeline.busy("backward", 0):
        loss.backward()
    return [loss.detach()]  # the nodes of its graph lie all over the heap, and would keep the holes from merging


def _watch_backward(on_done: Task, block: nn.Module, arguments: tuple) -> tuple:
    """A forward pre-hook that calls `on_done` when the backward pass has given the block all its gradients."""
    x, *rest = arguments
    if x.requires_grad:
        x = x.view_as(x)  # a stage's input is a buffer that is used again, and would keep the hook
        x.register_hook(lambda _: run_or_defer(on_done))
    return x, *rest
