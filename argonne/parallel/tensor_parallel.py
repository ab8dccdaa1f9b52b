"""Tensor parallelism with sequence parallelism, as in Megatron-LM.

Between sublayers each rank holds a chunk of every sequence. A sublayer all-gathers it after its norm, runs its share of
the heads or of the MLP's width, and reduce-scatters the output. The embedding and the head split the vocabulary.

DTensor moves the activations. The weights are plain shards, so that the kernels and fp8 run on them as they are.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from argonne.kernels.cross_entropy import fused_head_loss, linear_logprobs, softmax_with_gradient
from argonne.model.config import chunk_rows
from argonne.model.fast import FastAttention
from argonne.model.gpt import MLP, Attention, LayerInputs
from argonne.model.lora import LoRALinear
from argonne.model.olmo import AllHeadsNorm
from argonne.parallel.context_parallel import repeat_heads
from argonne.parallel.mesh import Mesh
from argonne.parallel.sharding import Placement, Placements, mix_in
from argonne.parallel.stage import Stage

Dims = dict[Tensor, int]  # along which each parameter is split


def apply_tp(stage: Stage, mesh: Mesh, splits_vocabulary: bool) -> Placements:
    dims: Dims = {}
    for sublayer in stage.modules():
        if isinstance(sublayer, Attention):
            dims |= _split_attention(sublayer, mesh, splits_keys=stage.config.n_kv_head % mesh.tp == 0)
        elif isinstance(sublayer, MLP):
            columns = list(filter(None, [sublayer.gate, sublayer.up]))
            dims |= _split_linears(sublayer.norm, columns, sublayer.down, mesh)
    if splits_vocabulary:
        dims |= _split_vocabulary(stage, mesh)
    return {parameter: Placement(mesh.replica_group, mesh.tp_group, dim) for parameter, dim in dims.items()}


def _split_attention(attention: Attention, mesh: Mesh, splits_keys: bool) -> Dims:
    columns = [attention.query]
    norms = [attention.query_norm]
    if splits_keys:
        columns += [attention.key, attention.value]
        norms.append(attention.key_norm)
    else:
        vars(attention)["attend"] = partial(_attend_with_own_heads, mesh, attention.attend)
    dims = _split_linears(attention.norm, columns, attention.output, mesh)
    for norm in norms:
        if isinstance(norm, AllHeadsNorm):
            vars(norm)["rms_norm"] = partial(_rms_norm_of_shards, mesh)
            dims[norm.weight] = 0
    if isinstance(attention, FastAttention):
        mix_in(attention, _GatheredTokens, mesh=mesh)
        if splits_keys and attention.value_table is not None:
            dims[attention.value_table.weight] = 1
    return dims


def _split_linears(norm: nn.Module, columns: list[Any], row: Any, mesh: Mesh) -> Dims:
    """The column-parallel layers are split by their outputs, and the row-parallel one by its inputs."""
    mix_in(norm, _SequenceParallel, mesh=mesh)
    mix_in(row, _RowParallel, mesh=mesh)
    dims = {row.weight: 1}
    if isinstance(row, LoRALinear):
        dims[row.adapter.a] = 1
    for column in columns:
        dims[column.weight] = 0
        if column.bias is not None:
            dims[column.bias] = 0
        if isinstance(column, LoRALinear):
            dims[column.adapter.b] = 0
    return dims


def _split_vocabulary(stage: Stage, mesh: Mesh) -> Dims:
    vocab = stage.config.vocab_size
    width = math.ceil(vocab / mesh.tp)
    first = mesh.tp_rank * width
    dims = {}
    if stage.embedding:
        mix_in(stage.embedding.tokens, _VocabParallel, mesh=mesh, first=first)
        dims[stage.embedding.tokens.weight] = 0
    if stage.head:
        mix_in(stage.head.output, _GatheredLogits, mesh=mesh, width=width, vocab=vocab)
        dims[stage.head.output.weight] = 0
        stage.softmax = partial(_softmax, mesh, first, min(width, vocab - first))
        rows = chunk_rows(width, mesh.device.type == "cuda")
        stage.head_loss = partial(_head_loss, mesh, softmax=stage.softmax, rows=rows)
        stage.head_logprobs = partial(_head_logprobs, mesh)
    return dims


def _gather(x: Tensor, mesh: Mesh) -> Tensor:
    """The whole sequence, which in generation every rank has already."""
    return x if mesh.generating else _all_gather(x, mesh)


def _all_gather(x: Tensor, mesh: Mesh) -> Tensor:
    """Along dim 1. Its backward pass is a reduce-scatter."""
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
        y = _scatter(super().forward(x), self.mesh)
        bias = self._parameters["bias"]
        if bias is None:
            return y
        return y + bias.to(y.dtype)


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
        logits = F.pad(logits, (0, self.width - logits.shape[1])).contiguous()
        shards = [torch.empty_like(logits) for _ in range(self.mesh.tp)]
        dist.all_gather(shards, logits, self.mesh.tp_group)
        return torch.cat(shards, dim=1)[:, : self.vocab].contiguous()


def _attend_with_own_heads(
    mesh: Mesh, attend: Callable, q: Tensor, k: Tensor, v: Tensor, *arguments: Any, **options: Any
) -> Tensor:
    """Key and value heads that don't divide among the ranks are computed by all, and each takes those that it needs."""
    k, v = (repeat_heads(x, mesh.tp).chunk(mesh.tp, dim=1)[mesh.tp_rank] for x in (k, v))
    return attend(q, k, v, *arguments, **options)


def _rms_norm_of_shards(mesh: Mesh, x: Tensor, shape: Sequence[int], weight: Tensor, eps: float) -> Tensor:
    """`F.rms_norm` for a shard of the channels. The ranks exchange one number for each token."""
    own = x.float().square().mean(dim=-1)[:, None]  # [batch, 1, time]
    mean_square = _all_gather(own, mesh).mean(dim=1)[..., None]
    return (x * torch.rsqrt(mean_square + eps) * weight).type_as(x)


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
