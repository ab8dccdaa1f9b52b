"""Expert parallelism. Each rank holds some of a layer's experts, and an all-to-all brings them their tokens."""

from typing import Any

import torch
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from torch import Tensor, nn

from argonne.model.experts import Experts, MoE
from argonne.parallel.mesh import Mesh
from argonne.parallel.sharding import Placement, Placements, all_to_all, mix_in


def apply_ep(stage: nn.Module, mesh: Mesh) -> Placements:
    """Also lets the balancing loss see whole sequences, where tensor or context parallelism splits them."""
    placements: Placements = {}
    for module in stage.modules():
        if isinstance(module, MoE) and mesh.sequence_group:
            mix_in(module, _SequenceParallel, mesh=mesh)
        if isinstance(module, Experts) and mesh.ep_group:
            mix_in(module, ExpertParallel, mesh=mesh)
            placements |= dict.fromkeys(module.parameters(), Placement(mesh.expert_replicas, mesh.ep_group))
    return placements


class ExpertParallel(Experts):
    mesh: Mesh

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        group: Any = self.mesh.ep_group
        sent = counts.view(group.size(), -1)
        received = all_to_all(sent, group)  # [ep, this rank's experts]
        sent_rows, received_rows = torch.stack([sent, received]).sum(dim=2).tolist()  # a host sync, which NCCL needs
        x = all_to_all(x, group, received_rows, sent_rows)  # sorted by sender, and then by expert
        experts = torch.repeat_interleave(received.flatten(), output_size=len(x)) % received.shape[1]
        order = experts.argsort(stable=True)
        counts = received.sum(dim=0)
        counts[-1] += 1  # a row of zeros, so that no matmul is empty
        y = super().forward(F.pad(x[order], (0, 0, 0, 1)), counts)
        return all_to_all(y[order.argsort()], group, sent_rows, received_rows)


class _SequenceParallel(MoE):
    mesh: Mesh

    def sum_over_sequence(self, x: Tensor) -> Tensor:
        group: Any = self.mesh.sequence_group
        return funcol.wait_tensor(funcol.all_reduce(super().sum_over_sequence(x), "sum", group))
