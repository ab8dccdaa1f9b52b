"""One rank's share of the model. Whatever the layout, it gives the gradients, losses and logits of one process."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from argonne.batch import IGNORE, Batch, ReplicaBatch
from argonne.errors import first_line
from argonne.kernels.fp8 import Fp8Linear
from argonne.kernels.fused_linear import FusedLinear, Task, run_or_defer
from argonne.model import losses
from argonne.model.build import Materializer, stored_tensors
from argonne.model.config import EMBEDDING
from argonne.model.edit import training_only_names
from argonne.model.gpt import GPT, KVCache
from argonne.oom import oom_message
from argonne.parallel.boundaries import Boundaries, keeping_buffers
from argonne.parallel.devices import Timeline, compute_dtype, manual_seed, release_memory, to_device
from argonne.parallel.fsdp import all_reduce_across_groups
from argonne.parallel.gradients import Gradients
from argonne.parallel.graphs import GraphedStage
from argonne.parallel.mesh import Mesh, all_reduce, rank_in, size_of
from argonne.parallel.parallelize import apply_activation_checkpointing, parallelize
from argonne.parallel.sharding import is_in_copy, to_local
from argonne.planner.plan import Plan
from argonne.planner.simulator import max_in_flight


class Engine:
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

        `is_unsplit` says whether the optimizer needs a parameter whole on one rank. A plugin may read any weight in
        full precision, so with one the replicas exchange them in fp32, and not in the compute dtype. Unless
        `blocks_run_in_turn`, no gradient is known to be complete before the backward pass ends.
        """
        self.config, self.plan, self.mesh = model.config, plan, mesh
        self.timeline = Timeline(mesh.device)
        dtype = compute_dtype(plan.precision)
        frozen_dtype = torch.float32 if plan.fsdp else dtype
        self.stages = parallelize(
            model, plan, mesh, Materializer(model, weights, seed, mesh.device, frozen_dtype=frozen_dtype)
        )
        self._boundaries = Boundaries(self.stages, len(plan.stages), mesh)
        self.tensors = {name: t for stage in self.stages.values() for name, t in stored_tensors(stage).items()}
        self.parameters = {
            name: t for name, t in self.tensors.items() if isinstance(t, nn.Parameter) and t.requires_grad
        }
        self.placements = {name: place for stage in self.stages.values() for name, place in stage.placements.items()}
        unsplit = {name for name, parameter in self.parameters.items() if is_unsplit(name, parameter)}
        tied_group = mesh.embedding_group(plan) if model.config.tie_embeddings else None
        self.gradients = Gradients(self.parameters, self.placements, mesh, tied_group, unsplit)
        self._prepare_linears(dtype, has_plugin)
        self._overlaps = plan.ranks_per_stage > 1 and not plan.fsdp and blocks_run_in_turn
        self._loss_scale = torch.ones((), device=mesh.device)  # a tensor, since a graph would freeze a number
        for index, stage in self.stages.items():
            stage.loss_scale, stage.z_loss = self._loss_scale, z_loss
            for layer, block in stage.blocks.named_children() if self._overlaps else ():
                on_done = partial(self._on_block_done, index, int(layer))
                block.register_forward_pre_hook(partial(_watch_backward, on_done))
        self._schedule: Callable[..., list[Tensor]] | None = None
        self._graph_error: str | None = None
        losses.totals.clear()

    def forward_backward(
        self, batch: Batch | ReplicaBatch, loss_scale: float = 1.0, seed: int = 0
    ) -> tuple[float, float]:
        """Leave the gradients of `loss_scale` times the mean loss in `gradients`. Returns the loss and their norm.

        `seed` is for dropout.
        """
        plan = self.plan
        if isinstance(batch, Batch):
            batch = self._own_rows(batch)
        chunks = list(self._shard_batch(batch, plan.micro_batches * plan.micro_batch_size))
        ids, _, *positions = (tensor[: plan.micro_batch_size] for tensor in chunks[0])
        self._boundaries.prepare(ids, *positions)
        self._schedule = self._schedule or self._build_schedule(*chunks[0])
        self.timeline.begin()
        manual_seed(self.mesh.device, seed)
        self.gradients.zero(micro_batches=len(chunks) * plan.micro_batches)
        for total in losses.totals.values():
            total.zero_()
        self._scale = loss_scale
        self._loss_scale.fill_(loss_scale / max(batch.labelled, 1))
        loss = torch.zeros((), device=self.mesh.device)
        for run, tensors in enumerate(chunks, 1):
            if plan.fsdp:
                all_reduce_across_groups(self.stages.values(), enabled=run == len(chunks))
            for micro_batch_loss in self._schedule(*tensors):
                loss += micro_batch_loss.detach()
        totals = all_reduce(torch.stack([loss, self.gradients.finish()]), self.mesh.world_group)
        self.timeline.end()
        total_loss, squared_norm = totals.tolist()  # the step's only host sync
        return total_loss / loss_scale, squared_norm**0.5 / loss_scale

    @torch.no_grad()
    def refresh_weights(self) -> None:
        """After an optimizer step, bring the weights that the forward pass reads up to date on every replica."""
        if self._own_casts:
            torch._foreach_copy_(*self._own_casts)
        self.gradients.broadcast_weights(self._casts)
        self.recast_weights()

    @torch.no_grad()
    def recast_weights(self) -> None:
        """Remake the copies of the weights that this rank has in fp32."""
        for linear in self._shared_linears:
            linear.compute_weight.copy_(linear.weight)
        for linear in self._fp8_linears:
            linear.quantize()

    def added_losses(self) -> dict[str, float]:
        """The last step's mean of each auxiliary loss, summed over the layers. Every rank must call this."""
        sums = Counter[str]()
        for own in self.mesh.control.all_gather_object({name: t.item() for name, t in losses.totals.items()}):
            sums.update(own)
        return {name: total / self._scale for name, total in sorted(sums.items())}

    def untrained_tensors(self) -> dict[str, Tensor]:
        """This rank's share of saving the buffers and the frozen parameters. Buffers are the first replica's."""
        copy = EMBEDDING if self.config.tie_embeddings and 0 not in self.stages else None
        unsaved = {name for stage in self.stages.values() for name in training_only_names(stage)[1]}
        return {
            name + self.placements[name].suffix: to_local(tensor).contiguous()
            for name, tensor in self.tensors.items()
            if name not in self.parameters and name != copy and name not in unsaved
            if (is_in_copy(tensor, 0) if hasattr(tensor, "to_local") else rank_in(self.placements[name].replicas) == 0)
        }

    def summed_loss(self, batch: Batch) -> float:
        loss = torch.zeros((), device=self.mesh.device, dtype=torch.float64)
        with self._inference():
            for tensors in self._shard_batch(self._own_rows(batch), self.plan.micro_batch_size):
                if (micro_batch_loss := self._pipeline_forward(*tensors)) is not None:
                    loss += micro_batch_loss
        return all_reduce(loss, self.mesh.world_group).item()

    def token_logprobs(self, batch: Batch, micro_batch_size: int) -> np.ndarray:
        """[batch, time, 2] on every rank: each target's log-probability, and 1 if it is the argmax. 0 where ignored."""
        (count, time), dp = batch.inputs.shape, self.plan.dp
        size = min(micro_batch_size, -(-count // dp))
        shards, own = size_of(self.mesh.sequence_group), rank_in(self.mesh.sequence_group)
        results = torch.zeros(
            -(-count // (size * dp)), size, dp, shards, -(-time // shards), 2, device=self.mesh.device
        )
        with self._inference():
            for index, tensors in enumerate(self._shard_batch(self._own_rows(batch), size)):
                if (result := self._pipeline_forward(*tensors, per_token=True)) is not None:
                    results[index, :, self.mesh.dp_rank, own] = result
        return all_reduce(results, self.mesh.world_group).flatten(3, 4).flatten(0, 2)[:count, :time].cpu().numpy()

    def next_logits(self, ids: Tensor, positions: Tensor | None, cache: KVCache) -> Tensor:
        """The last position's logits, broadcast to every rank so that all of them sample the same token."""
        with self._inference(generating=True):
            logits = self._pipeline_forward(ids, None, positions, cache=cache)
        if logits is None:
            logits = torch.empty(len(ids), self.config.vocab_size, device=self.mesh.device)
        if self.mesh.world_group is not None:
            with_head = self.plan.rank_of_stage(-1) * self.plan.ranks_per_stage
            dist.broadcast(logits, with_head, self.mesh.world_group)
        return logits

    def set_plan(self, plan: Plan) -> None:
        """Turn compiling or CUDA graphs off. A single rank, whose shapes no schedule fixes, can also back off."""
        for stage in self.stages.values():
            if plan.activation_checkpointing and not self.plan.activation_checkpointing:
                apply_activation_checkpointing(stage, plan)
            for compiled in () if plan.compile else stage.compiled:
                compiled.error = compiled.error or "another rank could not compile"
        self.plan, self._schedule = plan, None

    def failed_speedups(self) -> dict[str, str]:
        """The switches in the plan that have failed on this rank, each with its error."""
        compiled = (compiled for stage in self.stages.values() for compiled in stage.compiled)
        errors = {"compile": next((c.error for c in compiled if c.error), None), "cuda_graphs": self._graph_error}
        return {name: error for name, error in errors.items() if error and getattr(self.plan, name)}

    def _prepare_linears(self, dtype: torch.dtype, has_plugin: bool) -> None:
        """Make each `FusedLinear`'s compute-dtype weight, and sort out how `refresh_weights` will update it."""
        linears = {name: module for name, module in self.named_modules() if isinstance(module, FusedLinear)}
        for name, linear in linears.items():  # a GPU's matmuls want the vocabulary padded
            linear.prepare(dtype, row_multiple=64 if name == "head.output" and self.plan.device == "cuda" else 1)
        uses = Counter(id(p) for _, module in self.named_modules() for p in module.parameters(recurse=False))
        names = {id(parameter): name for name, parameter in self.parameters.items()}
        cast = [linear for linear in linears.values() if linear.weight.dtype != dtype]
        # A weight that another module reads too, as a tied embedding does, is broadcast in fp32 and cast afterwards.
        self._shared_linears = [linear for linear in cast if has_plugin or uses[id(linear.weight)] > 1]
        self._casts = {
            names[id(linear.weight)]: linear.compute_weight for linear in cast if linear not in self._shared_linears
        }
        own = [
            (self._casts[n][shard.rows], shard.weight) for n, shard in self.gradients.shards.items() if n in self._casts
        ]
        self._own_casts: Any = [list(tensors) for tensors in zip(*own, strict=True)]
        self._fp8_linears = [linear for linear in linears.values() if isinstance(linear, Fp8Linear)]

    def _on_block_done(self, index: int, layer: int) -> None:
        """At the tip of a V, both halves of a block may be on this rank. It is done when its attention is."""
        before = self.stages.get(index - 1)
        if before is None or not hasattr(before.blocks, str(layer)):
            self.gradients.on_block_done(layer)

    def named_modules(self) -> Iterator[tuple[str, nn.Module]]:
        return (pair for stage in self.stages.values() for pair in stage.named_modules())

    def _own_rows(self, batch: Batch) -> ReplicaBatch:
        return batch.for_replica(self.mesh.dp_rank, self.mesh.dp)

    def _shard_batch(self, batch: ReplicaBatch, size: int) -> Iterator[tuple[Tensor, ...]]:
        """This rank's inputs, targets and positions, `size` sequences at a time, padded with unlabelled tokens.

        The positions stay whole where the ranks split a sequence, since attention's mask is made from them.
        """
        mesh = self.mesh
        rows = batch.rows
        shards = size_of(mesh.sequence_group)
        runs = -(-batch.batch_size // (size * mesh.dp))  # the same on every replica
        missing = (0, runs * size - len(rows.inputs)), (0, -rows.inputs.shape[1] % shards)

        def own(array: np.ndarray, padding: int, whole: bool = False) -> Tensor:
            padded = np.pad(array, missing, constant_values=padding)
            chunk = padded if whole else np.hsplit(padded, shards)[rank_in(mesh.sequence_group)]
            return to_device(np.ascontiguousarray(chunk, np.int64), mesh.device)

        tensors = [own(rows.inputs, 0), own(rows.targets, IGNORE)]
        tensors += [] if rows.positions is None else [own(rows.positions, 0, whole=True)]
        return zip(*(tensor.split(size) for tensor in tensors), strict=True)

    def _build_schedule(self, ids: Tensor, *labels: Tensor) -> Callable[..., list[Tensor]]:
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
        from argonne.parallel.pipeline import build_schedule

        return build_schedule(self.stages, modules, self.plan, self.mesh, ids.shape[1], self.timeline)

    def _capture(self, index: int, ids: Tensor, targets: Tensor, positions: Tensor | None = None) -> GraphedStage:
        stage, plan, size = self.stages[index], self.plan, self.plan.micro_batch_size
        x = stage.new_message(stage.received, ids.device).normal_().requires_grad_() if stage.received else ids[:size]
        examples = x, ids[:size], targets[:size], None if positions is None else positions[:size]
        self.gradients.zero(micro_batches=0)
        slots = max_in_flight(plan.schedule, plan.pp, index, plan.micro_batches)
        on_block_done = partial(self._on_block_done, index) if self._overlaps else None
        with keeping_buffers(stage):
            return GraphedStage(stage, examples, self.gradients.flat, slots, plan.splits_backward, on_block_done)

    def _pipeline_forward(
        self, ids: Tensor, targets: Tensor | None, positions: Tensor | None = None, **keywords: KVCache | bool
    ) -> Tensor | None:
        """A forward pass by plain sends, which take any shape. Only the last stage's rank gets the result."""
        self._boundaries.prepare(ids, positions)
        x = ids
        for index, stage in self.stages.items():
            if stage.received and index - 1 not in self.stages:
                x = stage.new_message(stage.received, self.mesh.device)
                dist.recv(x, self._rank_of_stage(index - 1), self.mesh.pp_group)
            x = stage(x, ids, targets, positions, **keywords)
            if stage.head is not None:
                return x
            if index + 1 not in self.stages:
                dist.send(x, self._rank_of_stage(index + 1), self.mesh.pp_group)
        return None

    def _rank_of_stage(self, index: int) -> int:
        return self.mesh.global_rank(self.plan.rank_of_stage(index))

    @contextmanager
    def _inference(self, generating: bool = False) -> Iterator[None]:
        self.mesh.generating = generating
        for stage in self.stages.values():
            stage.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.mesh.generating = False
            for stage in self.stages.values():
                stage.train()
                if self.plan.fsdp:
                    stage.reshard_all()


def _run_single_stage(stage: nn.Module, timeline: Timeline, ids: Tensor, *labels: Tensor) -> list[Tensor]:
    with timeline.busy("forward", 0):
        loss = stage(ids, ids, *labels)
    with timeline.busy("backward", 0):
        loss.backward()
    return [loss]


def _watch_backward(on_done: Task, block: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """A forward pre-hook that calls `on_done` when the backward pass has given the block all its gradients."""
    x, *rest = arguments
    if x.requires_grad:
        x = x.view_as(x)  # a stage's input is a buffer that is used again, and would keep the hook
        x.register_hook(lambda _: run_or_defer(on_done))
    return x, *rest
