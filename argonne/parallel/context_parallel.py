"""Context parallelism, as in DeepSpeed-Ulysses. Each rank holds a chunk of every sequence.

Attention alone needs whole sequences, so an all-to-all trades positions for heads before it, and another trades back.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from argonne.model.fast import FastAttention, FastEmbedding, Smear
from argonne.model.gpt import Attention, KVCache, LayerInputs
from argonne.parallel.mesh import Group, Mesh, rank_in, size_of
from argonne.parallel.sharding import all_to_all, mix_in


def apply_cp(stage: nn.Module, mesh: Mesh) -> None:
    """Also lets a smear reach across the edge of a chunk, which `tp` makes too. It has gathered the keys, though."""
    for module in stage.modules():
        if isinstance(module, Attention) and mesh.cp_group:
            vars(module)["attend"] = partial(_attend_to_whole_sequences, mesh, module.attend)
        if isinstance(module, FastAttention) and mesh.cp_group:
            mix_in(module.key_smear, _AcrossChunks, mesh=mesh, group=mesh.cp_group)
        if isinstance(module, FastEmbedding) and mesh.sequence_group:
            mix_in(module.smear, _AcrossChunks, mesh=mesh, group=mesh.sequence_group)


class _AcrossChunks(Smear):
    mesh: Mesh
    group: Group

    def row_before(self, x: Tensor, cache: KVCache | None) -> Tensor:
        """The last row of the rank before. What the first rank gets stands before position 0, and is masked."""
        if self.mesh.generating:
            return super().row_before(x, cache)
        last_row = x[:, -1:]
        last_rows = all_to_all(last_row.expand(size_of(self.group), *last_row.shape), self.group)
        return last_rows[rank_in(self.group) - 1]


def chunk_of(inputs: LayerInputs, mesh: Mesh) -> LayerInputs:
    """The positions of this rank's hidden states, and the rotary tables for its queries, which `tp` has gathered."""
    positions = inputs.positions.chunk(mesh.cp * mesh.tp, dim=1)[rank_in(mesh.sequence_group)]
    tables = {"rope": inputs.rope, "extra_ropes": inputs.extra_ropes}
    own_tables = tree_map_only(Tensor, lambda table: table.chunk(mesh.cp, dim=1)[mesh.cp_rank], tables)
    return inputs._replace(positions=positions, **own_tables)


def repeat_heads(x: Tensor, ranks: int) -> Tensor:
    """Repeat grouped key or value heads, if need be, until they divide among the ranks."""
    repeats = ranks // math.gcd(x.shape[1], ranks)
    if repeats == 1:
        return x
    return x.repeat_interleave(repeats, dim=1)


def _attend_to_whole_sequences(
    mesh: Mesh,
    attend: Callable,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    dropout: float,
    causal: bool,
    **options: Any,
) -> Tensor:
    if mesh.generating:
        return attend(q, k, v, mask, dropout, causal, **options)
    cp = mesh.cp
    qkv = [repeat_heads(x, cp).unflatten(1, (cp, -1)).movedim(1, 0) for x in (q, k, v)]
    x = all_to_all(torch.cat(qkv, dim=2), mesh.cp_group)  # [cp, batch, heads / cp, time / cp, head_dim]
    q, k, v = x.movedim(0, 2).flatten(2, 3).split([x.shape[2] for x in qkv], dim=1)
    y = attend(q, k, v, mask, dropout, mask is None, **options)  # [batch, heads / cp, time, head_dim]
    y = all_to_all(y.unflatten(2, (cp, -1)).movedim(2, 0), mesh.cp_group)
    return y.movedim(0, 1).flatten(1, 2)  # [batch, heads, time / cp, head_dim]
