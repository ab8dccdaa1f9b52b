"""How evenly each layer's router spread a step's tokens over its experts."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from argonne.model.experts import MoE
from argonne.parallel.mesh import Mesh


class ExpertLoad:
    def __init__(self, named_modules: Iterable[tuple[str, nn.Module]], mesh: Mesh) -> None:
        self._control = mesh.control
        self._counts = {}  # by layer
        for name, module in named_modules:
            if isinstance(module, MoE) and name.startswith("blocks."):  # not a teacher's, in the head
                module.counts = torch.zeros(module.n_experts, device=mesh.device)
                self._counts[int(name.split(".")[1])] = module.counts

    def zero(self) -> None:
        for counts in self._counts.values():
            counts.zero_()

    def busiest(self) -> list[float]:
        """For each layer, its busiest expert's tokens over the mean. Every rank must call this."""
        own = {layer: counts.cpu().numpy() for layer, counts in self._counts.items()}
        totals: Any = Counter()
        for theirs in self._control.all_gather_object(own):
            totals.update(theirs)
        return [round(float(counts.max() / counts.mean()), 3) for _, counts in sorted(totals.items())]
