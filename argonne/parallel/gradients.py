"""A rank's fp32 gradients, and the shard of the parameters that it updates.

Plain replicas use ZeRO-1. Their gradients are reduced in buckets, each to the replica that owns it, while the last
backward pass still runs. The owner updates those weights, and broadcasts them in the dtype that the forward pass reads.
"""

from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from argonne.model.tuning import TIED
from argonne.parallel.mesh import Group, Mesh, all_reduce, rank_in, size_of
from argonne.parallel.sharding import Placement, Shard, is_in_copy

_BUCKET_ELEMENTS = 2**23
_ALIGNMENT = 16  # elements, for the kernels


@dataclass
class _Bucket:
    """A range of the flat gradient buffer that one replica owns."""

    replicas: Group
    owner: int  # its rank among them
    start: int
    stop: int
    layer: int  # the earliest block with a parameter in it
    shards: dict[str, Shard] = field(default_factory=dict)


class Gradients:
    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        placements: Mapping[str, Placement],
        mesh: Mesh,
        tied_group: Group,
        unsplit: Collection[str],
    ) -> None:
        """`unsplit` names the parameters that the optimizer needs whole on one rank.

        `tied_group` is the ranks that each have a copy of a tied embedding.
        """
        self._tied_group = tied_group
        self._mesh, self._buckets = mesh, list[_Bucket]()
        held = {name: Shard(parameter, placements[name]) for name, parameter in parameters.items()}
        self._fsdp_shards = {name: shard for name, shard in held.items() if hasattr(shard.parameter, "to_local")}
        plain = {name: shard for name, shard in held.items() if name not in self._fsdp_shards}
        self.flat = torch.zeros(sum(map(_aligned_size, plain.values())), device=mesh.device)
        self._fill_buckets(plain, unsplit)
        own = (bucket for bucket in self._buckets if bucket.owner == rank_in(bucket.replicas))
        self.shards = self._fsdp_shards | {name: shard for bucket in own for name, shard in bucket.shards.items()}
        self._tied_across_stages = [name for name in TIED.values() if tied_group and name in self.shards]
        # Where several ranks update the same values, one counts them in the norm and saves them. HSDP's groups take
        # turns, and a tied embedding is the first stage's.
        fsdp_shards = enumerate(self._fsdp_shards.items())
        copies = {name for index, (name, shard) in fsdp_shards if not is_in_copy(shard.parameter, index)}
        if mesh.pp_rank > 0:
            copies.update(self._tied_across_stages)
        self.owned = [name for name in self.shards if name not in copies]
        self.zero(micro_batches=0)

    def _fill_buckets(self, held: dict[str, Shard], unsplit: Collection[str]) -> None:
        """Lay the gradients out in `flat`, in groups that are each divided evenly among the replicas.

        Muon's matrices are a group, which balances its work. The embedding is one, so that tied copies split alike.
        """
        groups: dict[tuple[str, Group], dict[str, Shard]] = {}
        for name, shard in held.items():
            kind = name if name in TIED.values() else "unsplit" if name in unsplit else "rest"
            groups.setdefault((kind, shard.placement.replicas), {})[name] = shard
        offset = 0
        for (_, replicas), group in groups.items():
            offsets = dict(zip(group, accumulate(map(_aligned_size, group.values()), initial=offset), strict=False))
            offset += sum(map(_aligned_size, group.values()))
            for name, shard in group.items():
                shard.parameter.grad = self.flat[offsets[name] :][: shard.weight.numel()].view_as(shard.weight)
            bucket = None
            for owner, name, shard in _divide(group, size_of(replicas), unsplit):
                start = int(shard.grad.storage_offset())
                if bucket is None or bucket.owner != owner or start - bucket.start >= _BUCKET_ELEMENTS:
                    self._buckets.append(bucket := _Bucket(replicas, owner, start, start, _layer_of(name)))
                bucket.stop, bucket.shards[name] = start + shard.grad.numel(), shard
        self._buckets.sort(key=lambda bucket: -bucket.layer)  # the order in which the backward pass finishes them

    def zero(self, micro_batches: int) -> None:
        """Begin a step in which each stage runs so many backward passes."""
        self.flat.zero_()
        for shard in self._fsdp_shards.values():
            shard.parameter.grad = None
        self._micro_batches, self._backward_counts = micro_batches, Counter[int]()
        self._waiting = deque(bucket for bucket in self._buckets if bucket.replicas)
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
            return torch.zeros((), device=self._mesh.device)
        if self._mesh.control.size == 1:  # one kernel, and no Python for each parameter
            return torch.nn.utils.get_total_norm(self.flat.split(_BUCKET_ELEMENTS // 8)).square()
        return torch.nn.utils.get_total_norm([self.shards[name].grad for name in self.owned]).square()

    def broadcast_weights(self, casts: Mapping[str, Tensor]) -> None:
        """Send each updated shard to the other replicas: in the dtype of its copy in `casts`, if it has one."""
        for bucket in (bucket for bucket in self._buckets if bucket.replicas):
            targets = [casts[name][s.rows] if name in casts else s.weight for name, s in bucket.shards.items()]
            as_bytes = [target.view(-1).view(torch.uint8) for target in targets]
            sizes, own = [len(part) for part in as_bytes], bucket.owner == rank_in(bucket.replicas)
            message = torch.cat(as_bytes) if own else as_bytes[0].new_empty(sum(sizes))
            dist.broadcast(message, group=bucket.replicas, group_src=bucket.owner)
            if own:
                continue
            torch._foreach_copy_(as_bytes, message.split(sizes))
            for name in bucket.shards.keys() & casts.keys():  # a layer may read the fp32 weight too
                shard = bucket.shards[name]
                shard.weight.copy_(casts[name][shard.rows])

    def broadcast(self) -> None:
        """Give every replica the reduced gradients, which otherwise only their owners have."""
        for bucket in (bucket for bucket in self._buckets if bucket.replicas):
            dist.broadcast(self.flat[bucket.start : bucket.stop], group=bucket.replicas, group_src=bucket.owner)

    def _reduce_down_to(self, layer: int) -> None:
        while self._waiting and self._waiting[0].layer >= layer:
            bucket = self._waiting.popleft()
            grads = self.flat[bucket.start : bucket.stop]
            self._reductions.append(dist.reduce(grads, group=bucket.replicas, async_op=True, group_dst=bucket.owner))


def _divide(group: dict[str, Shard], dp: int, unsplit: Collection[str]) -> Iterator[tuple[int, str, Shard]]:
    """Give each replica an equal, consecutive share of the group's elements. Yields each shard with its owner."""
    total, start = sum(shard.parameter.numel() for shard in group.values()), 0
    for name, shard in group.items():
        parameter = shard.parameter
        if name in unsplit or parameter.ndim < 2:
            yield (start + parameter.numel() // 2) * dp // total, name, shard
        else:
            rows, width = len(parameter), parameter.numel() // len(parameter)
            edges = [min(max((total * rank // dp - start) // width, 0), rows) for rank in range(dp + 1)]
            for rank in range(dp):
                if edges[rank] < edges[rank + 1]:
                    yield rank, name, replace(shard, rows=slice(edges[rank], edges[rank + 1]))
        start += parameter.numel()


def _aligned_size(shard: Shard) -> int:
    return -(-shard.parameter.numel() // _ALIGNMENT) * _ALIGNMENT


def _layer_of(name: str) -> int:
    """A parameter's block. The embedding comes before every block, and the head after."""
    module, _, rest = name.partition(".")
    return int(rest.partition(".")[0]) if module == "blocks" else 2**31 if module == "head" else -1
