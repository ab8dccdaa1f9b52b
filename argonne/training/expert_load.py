"""How evenly each layer's router spread a step's tokens over its experts."""

from collections.abc import Iterable

import torch
from torch import nn

from argonne.model.experts import MoE
from argonne.parallel.mesh import Mesh


class ExpertLoad:
    def __init__(self, named_modules: Iterable[tuple[str, nn.Module]], mesh: Mesh) -> None:
        self._mesh, self._counts = mesh, {}
        for name, module in named_modules:
            if isinstance(module, MoE) and name.startswith("blocks."):  # not a teacher's, in the head
                module.counts = torch.zeros(module.n_experts, device=mesh.device)
                self._counts[int(name.split(".")[1])] = module.counts

    def zero(self) -> None:
        for counts in self._counts.values():
            counts.zero_()

    def busiest(self) -> list[float]:
        """For each layer, its busiest expert's tokens over the mean. Every rank must call this."""
        totals: dict[int, torch.Tensor] = {}
        for own in self._mesh.control.all_gather_object({layer: n.tolist() for layer, n in self._counts.items()}):
            totals |= {layer: totals.get(layer, 0) + torch.tensor(counts) for layer, counts in own.items()}
        return [round((counts.max() / counts.mean()).item(), 3) for _, counts in sorted(totals.items())]
