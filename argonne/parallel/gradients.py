"""A worker's gradients: summed in fp32 over a step's passes, then over the replicas and the tied matrix's copies."""

import torch
from torch import Tensor, nn

from argonne.model.config import EMBEDDING
from argonne.parallel.mesh import Mesh
from argonne.parallel.sharding import local


class Gradients:
    def __init__(self, parameters: dict[str, nn.Parameter], mesh: Mesh, sharded: bool, tied: bool) -> None:
        self._parameters, self._mesh = parameters, mesh
        self._tied_across = tied and mesh.pp > 1 and EMBEDDING in parameters
        # What is counted in the norm, and saved, here. The pipeline's first stage speaks for the tied matrix.
        self.own = [name for name in parameters if not (self._tied_across and mesh.position > 0 and name == EMBEDDING)]
        if mesh.replica > 0 and not sharded:
            self.own = []

        self._flat = None  # one buffer under all the gradients, so that the replicas sum them in one call
        if not sharded:
            sizes = [-(-parameter.numel() // 16) * 16 for parameter in parameters.values()]  # aligned for the kernels
            self._flat = torch.zeros(sum(sizes), device=mesh.device)
            for parameter, share in zip(parameters.values(), self._flat.split(sizes), strict=True):
                parameter.grad = share[: parameter.numel()].view_as(parameter)

    def __getitem__(self, name: str) -> Tensor:
        return local(self._parameters[name].grad)

    def clear(self) -> None:
        if self._flat is not None:
            self._flat.zero_()
            return
        for parameter in self._parameters.values():
            parameter.grad = None

    def combine(self) -> Tensor:
        """Finish the sums, and return this worker's share of the squared norm."""
        if self._flat is not None and len(self._flat):
            self._mesh.sum(self._flat, self._mesh.replicas)
        if self._tied_across:
            self._mesh.sum(self[EMBEDDING], self._mesh.ends)
        if not self.own:
            return torch.zeros((), device=self._mesh.device)
        return torch.nn.utils.get_total_norm([self[name] for name in self.own]).square()
