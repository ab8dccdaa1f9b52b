"""A rank's fp32 gradients, and the shard of the parameters that it updates.

Plain replicas use ZeRO-1. Their gradients are reduced in buckets, each to the replica that owns it, while the last
backward pass still runs. The owner updates those weights, and broadcasts them in the dtype that the forward pass reads.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from argonne.model.tuning import TIED
from argonne.parallel.mesh import Group, Mesh, all_reduce, rank_in, size_of
from argonne.parallel.sharding import Shard, Shards, is_dtensor

_BUCKET_ELEMENTS = 2**23
_ALIGNMENT = 16  # elements, for the kernels


@dataclass
class _Bucket:
    """A range of the flat gradient buffer that one replica owns."""

    replicas: Group
    owner: int  # its rank among them
    layer: int  # the earliest block with a parameter in it
    shards: Shards
    start: int
    stop: int = 0

    @property
    def is_own(self) -> bool:
        return self.owner == rank_in(self.replicas)

    def broadcast(self, tensor: Tensor) -> None:
        dist.broadcast(tensor, group=self.replicas, group_src=self.owner)


class Gradients:
    def __init__(self, trained: Shards, mesh: Mesh, tied_group: Group, unsplit: set[str]) -> None:
        """`unsplit` names the parameters that the optimizer needs whole on one rank.

        `tied_group` is the ranks that each have a copy of a tied embedding.
        """
        self._is_only_rank = mesh.world_group is None
        self._tied_group = tied_group
        self._under_fsdp = {name: shard for name, shard in trained.items() if is_dtensor(shard.parameter)}
        plain = {name: shard for name, shard in trained.items() if name not in self._under_fsdp}
        self.flat = torch.zeros(sum(map(_aligned_size, plain.values())), device=mesh.device)
        buckets = _lay_out(self.flat, plain, unsplit)
        self._buckets = [bucket for bucket in buckets if bucket.replicas]  # the others need no communication
        self.shards = dict(self._under_fsdp)
        for bucket in buckets:
            if bucket.is_own:
                self.shards |= bucket.shards
        self._tied_across_stages = [name for name in TIED.values() if tied_group and name in self.shards]
        # Where several ranks update the same values, one counts them in the norm and saves them. HSDP's groups take
        # turns, and a tied embedding is the first stage's.
        copies = {name for turn, name in enumerate(self._under_fsdp) if not trained[name].is_in_copy(turn)}
        if mesh.pp_rank > 0:
            copies.update(self._tied_across_stages)
        self.owned = [name for name in self.shards if name not in copies]
        self.zero(micro_batches=0)

    def zero(self, micro_batches: int) -> None:
        """Begin a step in which each stage runs so many backward passes."""
        self.flat.zero_()
        for shard in self._under_fsdp.values():
            shard.parameter.grad = None
        self._micro_batches = micro_batches
        self._backward_counts = Counter[int]()
        self._waiting = deque(self._buckets)
        self._reductions: list[Any] = []

    def on_block_done(self, layer: int) -> None:
        """A backward pass has got through this block. After the last one, reduce the buckets that are now complete."""
        self._backward_counts[layer] += 1
        if self._backward_counts[layer] == self._micro_batches:
            self._reduce_down_to(layer)

    def finish(self) -> Tensor:
        """Complete the sums over the replicas and tied copies. Returns this rank's part of the squared norm."""
        self._reduce_down_to(-1)
        for reduction in self._reductions:
            reduction.wait()
        for name in self._tied_across_stages:
            all_reduce(self.shards[name].grad, self._tied_group)
        if not self.owned:
            return self.flat.new_zeros(())
        if self._is_only_rank:  # one kernel, and no Python for each parameter
            return torch.nn.utils.get_total_norm(self.flat.split(_BUCKET_ELEMENTS // 8)).square()
        return torch.nn.utils.get_total_norm([self.shards[name].grad for name in self.owned]).square()

    def broadcast_weights(self, casts: dict[Any, Tensor]) -> None:
        """Send each updated shard to the other replicas: in the dtype of its copy in `casts`, if it has one."""
        for bucket in self._buckets:
            shards = bucket.shards.values()
            weights = [casts.get(shard.parameter, shard.parameter).detach()[shard.rows] for shard in shards]
            as_bytes = [weight.view(-1).view(torch.uint8) for weight in weights]
            if bucket.is_own:
                bucket.broadcast(torch.cat(as_bytes))
                continue
            sizes = [len(part) for part in as_bytes]
            message = as_bytes[0].new_empty(sum(sizes))
            bucket.broadcast(message)
            torch._foreach_copy_(as_bytes, message.split(sizes))
            for shard, weight in zip(shards, weights, strict=True):
                if shard.parameter in casts:  # a layer may read the fp32 weight too
                    shard.weight.copy_(weight)

    def broadcast(self) -> None:
        """Give every replica the reduced gradients, which otherwise only their owners have."""
        for bucket in self._buckets:
            bucket.broadcast(self.flat[bucket.start : bucket.stop])

    def _reduce_down_to(self, layer: int) -> None:
        while self._waiting and self._waiting[0].layer >= layer:
            bucket = self._waiting.popleft()
            grads = self.flat[bucket.start : bucket.stop]
            self._reductions.append(dist.reduce(grads, group=bucket.replicas, async_op=True, group_dst=bucket.owner))


def _lay_out(flat: Tensor, shards: Shards, unsplit: set[str]) -> list[_Bucket]:
    """Put each `.grad` in `flat`. Returns the buckets, in the order in which the backward pass finishes them.

    Each group is divided evenly among the replicas. Muon's matrices are a group, which balances its work. The
    embedding is one, so that tied copies split alike.
    """
    groups = defaultdict[Any, Shards](dict)
    for name, shard in shards.items():
        kind = name if name in TIED.values() else name in unsplit
        groups[kind, shard.placement.replicas][name] = shard
    buckets = []
    offset = 0
    for (_, replicas), group in groups.items():
        for shard in group.values():
            shard.parameter.grad = flat.narrow(0, offset, shard.parameter.numel()).view_as(shard.weight)
            offset += _aligned_size(shard)
        bucket = None
        for owner, name, shard in _divide(group, size_of(replicas), unsplit):
            start = int(shard.grad.storage_offset())
            if bucket is None or bucket.owner != owner or start - bucket.start >= _BUCKET_ELEMENTS:
                bucket = _Bucket(replicas, owner, _layer_of(name), {}, start)
                buckets.append(bucket)
            bucket.shards[name] = shard
            bucket.stop = start + shard.grad.numel()
    return sorted(buckets, key=lambda bucket: -bucket.layer)


def _divide(group: Shards, replicas: int, unsplit: set[str]) -> Iterator[tuple[int, str, Shard]]:
    """Give each replica an equal, consecutive share of the group's elements. Yields each shard with its owner."""
    total = sum(shard.parameter.numel() for shard in group.values())
    start = 0
    for name, shard in group.items():
        size = shard.parameter.numel()
        if name in unsplit or shard.parameter.ndim < 2:
            yield (start + size // 2) * replicas // total, name, shard
        else:
            rows = len(shard.parameter)
            edges = [(total * rank // replicas - start) * rows // size for rank in range(replicas + 1)]
            for owner, (first, stop) in enumerate(pairwise(min(max(edge, 0), rows) for edge in edges)):
                if first < stop:
                    yield owner, name, replace(shard, rows=slice(first, stop))
        start += size


def _aligned_size(shard: Shard) -> int:
    size = shard.parameter.numel()
    return size + -size % _ALIGNMENT


def _layer_of(name: str) -> int:
    """A parameter's block. The embedding comes before every block, and the head after."""
    module, child, *_ = name.split(".")
    if module == "blocks":
        return int(child)
    return 2**31 if module == "head" else -1
