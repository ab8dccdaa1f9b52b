"""Forward passes through a rank's stages, for evaluation and sampling. Every rank must make the same calls."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from argonne.batch import IGNORE, Batch, ReplicaBatch
from argonne.model.config import ArgonneConfig
from argonne.model.gpt import KVCache
from argonne.parallel.boundaries import Boundaries
from argonne.parallel.devices import to_device
from argonne.parallel.mesh import Mesh, all_reduce, rank_in, size_of
from argonne.parallel.stage import Stages
from argonne.planner.plan import Plan


class InferenceEngine:
    def __init__(self, config: ArgonneConfig, stages: Stages, plan: Plan, mesh: Mesh) -> None:
        self.config = config
        self.stages = stages
        self.plan = plan
        self.mesh = mesh
        self._boundaries = Boundaries(stages, len(plan.stages), mesh.control)

    def summed_loss(self, batch: Batch) -> float:
        total = torch.zeros((), device=self.mesh.device, dtype=torch.float64)
        with self._evaluating():
            for tensors in self._shard_batch(batch, self.plan.micro_batch_size):
                loss = self._forward(*tensors)
                if loss is not None:
                    total += loss
        return all_reduce(total, self.mesh.world_group).item()

    def token_logprobs(self, batch: Batch, micro_batch_size: int) -> np.ndarray:
        """[batch, time, 2] on every rank: each target's log-probability, and 1 if it is the argmax. 0 where ignored."""
        mesh = self.mesh
        rows, time = batch.inputs.shape
        size = min(micro_batch_size, math.ceil(rows / mesh.dp))
        micro_batches = self._shard_batch(batch, size)
        chunks = size_of(mesh.sequence_group)
        results = torch.zeros(
            len(micro_batches), size, mesh.dp, chunks, math.ceil(time / chunks), 2, device=mesh.device
        )
        with self._evaluating():
            for index, tensors in enumerate(micro_batches):
                logprobs = self._forward(*tensors, per_token=True)
                if logprobs is not None:
                    results[index, :, mesh.dp_rank, rank_in(mesh.sequence_group)] = logprobs
        padded = all_reduce(results, mesh.world_group).flatten(3, 4).flatten(0, 2)
        return padded[:rows, :time].cpu().numpy()

    def next_logits(self, ids: Tensor, positions: Tensor | None, cache: KVCache) -> Tensor:
        """The last position's logits, broadcast to every rank so that all of them sample the same token."""
        with self._evaluating(generating=True):
            logits = self._forward(ids, None, positions, cache=cache)
        if logits is None:
            logits = torch.empty(len(ids), self.config.vocab_size, device=self.mesh.device)
        if self.mesh.world_group:
            head_rank = self.plan.rank_of_stage(-1) * self.plan.ranks_per_stage
            dist.broadcast(logits, head_rank, self.mesh.world_group)
        return logits

    def _shard_batch(self, batch: Batch | ReplicaBatch, size: int) -> list[tuple[Tensor, ...]]:
        """This rank's ids, targets and any positions, `size` sequences at a time, padded with unlabelled tokens."""
        mesh = self.mesh
        if isinstance(batch, Batch):
            batch = batch.for_replica(mesh.dp_rank, mesh.dp)
        rows = batch.rows
        count, time = rows.inputs.shape
        chunks = size_of(mesh.sequence_group)
        padded_count = size * math.ceil(batch.batch_size / (size * mesh.dp))  # the same on every replica
        padding = (0, padded_count - count), (0, -time % chunks)
        padded = np.pad(rows.inputs, padding), np.pad(rows.targets, padding, constant_values=IGNORE)
        arrays = [np.hsplit(array, chunks)[rank_in(mesh.sequence_group)] for array in padded]
        if rows.positions is not None:  # they stay whole, since attention's mask is made from them
            arrays.append(np.pad(rows.positions, padding))
        return list(zip(*(to_device(array, mesh.device).split(size) for array in arrays), strict=True))

    def _forward(
        self, ids: Tensor, targets: Tensor | None, positions: Tensor | None = None, **keywords: Any
    ) -> Tensor | None:
        """A forward pass by plain sends, which take any shape. Only the last stage's rank gets the result."""
        self._boundaries.prepare(ids, positions)
        x = ids
        for index, stage in self.stages.items():
            if stage.received and index - 1 not in self.stages:
                x = stage.new_message(stage.received, self.mesh.device)
                dist.recv(x, group=self.mesh.pp_group, group_src=self.plan.rank_of_stage(index - 1))
            x = stage(x, ids, targets, positions, **keywords)
            if stage.head is not None:
                return x
            if index + 1 not in self.stages:
                dist.send(x, group=self.mesh.pp_group, group_dst=self.plan.rank_of_stage(index + 1))
        return None

    @contextmanager
    def _evaluating(self, generating: bool = False) -> Iterator[None]:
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
