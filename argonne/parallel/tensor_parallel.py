"""Tensor parallelism with sequence parallelism, as in Megatron-LM.

Between sublayers each rank holds a chunk of every sequence. A sublayer all-gathers it after its norm, runs its share of
the heads or of the MLP's width, and reduce-scatters the output. The embedding and the head split the vocabulary.

DTensor moves the activations. The weights are plain shards, so that the kernels and fp8 run on them as they are.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from argonne.kernels.cross_entropy import fused_head_loss, linear_logprobs, softmax_with_gradient
from argonne.model.config import chunk_rows
from argonne.model.fast import FastAttention
from argonne.model.gpt import MLP, Attention, LayerInputs
from argonne.model.lora import LoRALinear
from argonne.parallel.context_parallel import repeat_heads
from argonne.parallel.mesh import Mesh
from argonne.parallel.sharding import Placement, Placements, mix_in


def apply_tp(stage: Any, mesh: Mesh, splits_vocabulary: bool) -> Placements:
    by_output, by_input = (Placement(mesh.replica_group, mesh.tp_group, dim) for dim in (0, 1))
    placements: Placements = {}
    for sublayer in stage.modules():
        if isinstance(sublayer, Attention):
            columns, row = [sublayer.query], sublayer.output
            if stage.config.n_kv_head % mesh.tp == 0:
                columns += [sublayer.key, sublayer.value]
            else:
                vars(sublayer)["attend"] = partial(_attend_with_own_heads, mesh, sublayer.attend)
            if isinstance(sublayer, FastAttention):
                mix_in(sublayer, _GatheredTokens, mesh=mesh)
                if sublayer.value_table is not None and sublayer.value in columns:
                    placements[sublayer.value_table.weight] = by_input
        elif isinstance(sublayer, MLP):
            columns, row = list(filter(None, (sublayer.gate, sublayer.up))), sublayer.down
        else:
            continue
        mix_in(sublayer.norm, _SequenceParallel, mesh=mesh)
        mix_in(row, _RowParallel, mesh=mesh)
        for column in columns:
            b = column.adapter.b if isinstance(column, LoRALinear) else None
            placements |= {tensor: by_output for tensor in (column.weight, column.bias, b) if tensor is not None}
        a = row.adapter.a if isinstance(row, LoRALinear) else None
        placements |= {tensor: by_input for tensor in (row.weight, a) if tensor is not None}

    vocab = stage.config.vocab_size
    width = -(-vocab // mesh.tp)
    own = range(vocab)[mesh.tp_rank * width :][:width]
    if splits_vocabulary and stage.embedding:
        mix_in(stage.embedding.tokens, _VocabParallel, mesh=mesh, first=own.start)
        placements[stage.embedding.tokens.weight] = by_output
    if splits_vocabulary and stage.head:
        mix_in(stage.head.output, _GatheredLogits, mesh=mesh, width=width, vocab=vocab)
        placements[stage.head.output.weight] = by_output
        stage.softmax = partial(_softmax, mesh, own.start, len(own))
        stage.head_loss = partial(_head_loss, mesh, softmax=stage.softmax, rows=chunk_rows(width, mesh.on_gpu))
        stage.head_logprobs = partial(_head_logprobs, mesh)
    return placements


def _gather(x: Tensor, mesh: Mesh) -> Tensor:
    """An all-gather along dim 1, which is time. Its backward pass is a reduce-scatter."""
    if mesh.generating:
        return x
    whole = DTensor.from_local(x, mesh.tp_mesh, [Shard(1)], run_check=False).redistribute(placements=[Replicate()])
    return whole.to_local(grad_placements=[Partial()])


def _scatter(x: Tensor, mesh: Mesh) -> Tensor:
    """A reduce-scatter along time, whose backward pass is an all-gather."""
    terms = DTensor.from_local(x, mesh.tp_mesh, [Partial()], run_check=False)
    return terms.redistribute(placements=[Replicate() if mesh.generating else Shard(1)]).to_local()


class _SequenceParallel(nn.Module):
    mesh: Mesh

    def forward(self, x: Tensor) -> Tensor:
        return _gather(super().forward(x), self.mesh)


class _GatheredTokens(FastAttention):
    """Its projections read the ids and positions of the sequence that its norm has gathered."""

    mesh: Mesh

    def project(self, h: Tensor, inputs: LayerInputs) -> tuple[Tensor, Tensor, Tensor]:
        ids, positions = (_gather(x.contiguous(), self.mesh) for x in (inputs.ids, inputs.positions))
        return super().project(h, inputs._replace(ids=ids, positions=positions))


class _RowParallel(nn.Module):
    mesh: Mesh
    bias = None  # hides the parameter from the matmul, which would add it once on each rank

    def forward(self, x: Tensor) -> Tensor:
        y, bias = _scatter(super().forward(x), self.mesh), self._parameters["bias"]
        return y if bias is None else y + bias.to(y.dtype)


class _VocabParallel(nn.Embedding):
    mesh: Mesh
    first: int

    def forward(self, ids: Tensor) -> Tensor:
        ids = _gather(ids, self.mesh) - self.first
        own = ids.clamp(0, len(self.weight) - 1)
        return _scatter(super().forward(own) * (own == ids)[..., None], self.mesh)


class _GatheredLogits(nn.Module):
    """For sampling and scoring. The loss never gathers its logits."""

    mesh: Mesh
    width: int
    vocab: int

    def forward(self, x: Tensor) -> Tensor:
        logits = super().forward(x)
        logits = F.pad(logits, (0, self.width - logits.shape[1]))
        return Placement(shards=self.mesh.tp_group, dim=1).gather(logits)[:, : self.vocab].contiguous()


def _attend_with_own_heads(
    mesh: Mesh, attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, *arguments: Any, **options: Any
) -> Tensor:
    """Key and value heads that don't divide among the ranks are computed by all, and each takes those that it needs."""
    k, v = (repeat_heads(x, mesh.tp).chunk(mesh.tp, dim=1)[mesh.tp_rank] for x in (k, v))
    return attend(q, k, v, *arguments, **options)


def _head_loss(mesh: Mesh, head: Any, x: Tensor, targets: Tensor, **options: Any) -> Tensor:
    return fused_head_loss(head.output, _gather(head.features(x), mesh), _gather(targets, mesh), **options)


def _head_logprobs(mesh: Mesh, head: Any, x: Tensor, targets: Tensor, vocab: int) -> Tensor:
    whole = linear_logprobs(head.output, _gather(head.features(x), mesh), _gather(targets, mesh), vocab)
    return whole.chunk(mesh.tp, dim=1)[mesh.tp_rank]


def _softmax(
    mesh: Mesh, first: int, width: int, logits: Tensor, targets: Tensor, z_loss: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`softmax_with_gradient` for a shard of the vocabulary. The ranks exchange one number for each token."""

    def join_shards(log_z: Tensor) -> Tensor:
        return _gather(log_z, mesh).logsumexp(dim=1, keepdim=True)

    columns = targets - first
    return softmax_with_gradient(logits, columns.where(columns < width, -1), z_loss, join_shards)
