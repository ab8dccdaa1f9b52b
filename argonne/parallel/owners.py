"""Work that needs a split tensor whole. Each tensor has one owner, and an all-to-all moves many tensors' pieces."""

from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor

from argonne.parallel.mesh import Group, rank_in, size_of
from argonne.parallel.sharding import Shards, rows_of
from argonne.planner.cost_model import MUON_ROUND_BYTES


class Round:
    """The tensors that one all-to-all moves. The ranks of `group` hold one copy of each between them."""

    def __init__(self, by_owner: list[list[str]], shards: Shards, shapes: dict[str, torch.Size], group: Group) -> None:
        self.names = [name for names in by_owner for name in names]
        self.owned = by_owner[rank_in(group)]
        self._shards = shards
        self._shapes = shapes
        self._group = group
        self._device = shards[self.names[0]].weight.device
        self._sizes_by_owner = [sum(shards[name].weight.numel() for name in names) for names in by_owner]
        wholes = [torch.empty(shapes[name], device="meta") for name in self.owned]
        self._sizes_by_holder = [sum(map(torch.numel, pieces)) for pieces in self._pieces_by_holder(wholes)]

    def gather(self, pieces: list[Tensor]) -> list[Tensor]:
        """From this rank's piece of each of `names` to the whole of each of `owned`, in fp32."""
        received = self._all_to_all(pieces, self._sizes_by_owner, self._sizes_by_holder, torch.float32)
        wholes = [received.new_empty(self._shapes[name]) for name in self.owned]
        targets = list(chain(*self._pieces_by_holder(wholes)))
        if targets:
            torch._foreach_copy_(targets, _split_like(received, targets))
        return wholes

    def scatter(self, wholes: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """The inverse of `gather`, for tensors of `dtype`."""
        pieces = list(chain(*self._pieces_by_holder(wholes)))
        received = self._all_to_all(pieces, self._sizes_by_holder, self._sizes_by_owner, dtype)
        return _split_like(received, [self._shards[name].weight for name in self.names])

    def _pieces_by_holder(self, wholes: list[Tensor]) -> list[list[Tensor]]:
        """Consecutive ranks hold the chunks of tensor or expert parallelism, and FSDP divides each chunk's rows."""
        holders = size_of(self._group)
        by_holder: list[list[Tensor]] = [[] for _ in range(holders)]
        for name, whole in zip(self.owned, wholes, strict=True):
            placement = self._shards[name].placement
            chunks = whole.chunk(size_of(placement.shards), placement.dim)
            for holder, pieces in enumerate(by_holder):
                fsdp_rank, chunk = divmod(holder, len(chunks))
                pieces.append(rows_of(chunks[chunk], fsdp_rank, holders // len(chunks)))
        return by_holder

    def _all_to_all(
        self, tensors: list[Tensor], sent_sizes: list[int], received_sizes: list[int], dtype: torch.dtype
    ) -> Tensor:
        sent = torch.empty(sum(sent_sizes), dtype=dtype, device=self._device)
        if tensors:
            torch._foreach_copy_(_split_like(sent, tensors), tensors)
        received = sent.new_empty(sum(received_sizes))
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, self._group)
        return received


def rounds_of(shards: Shards, shapes: dict[str, torch.Size], group: Group) -> list[Round]:
    """Deal the tensors out, the largest first and each to the rank that has the least. `shapes` are the whole ones."""
    owners = range(size_of(group))
    loads = [0] * len(owners)
    rounds: list[list[list[str]]] = []  # the names, by round and by owner
    for name in sorted(shards, key=lambda name: -shapes[name].numel()):
        owner = loads.index(min(loads))
        loads[owner] += shapes[name].numel()
        for by_owner in rounds:
            elements = sum(shapes[other].numel() for other in (*by_owner[owner], name))
            if not by_owner[owner] or 4 * elements <= MUON_ROUND_BYTES:
                break
        else:
            by_owner = [[] for _ in owners]
            rounds.append(by_owner)
        by_owner[owner].append(name)
    return [Round(by_owner, shards, shapes, group) for by_owner in rounds]


def _split_like(flat: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
