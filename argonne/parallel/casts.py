"""The copies of the weights that the forward pass reads, in the compute dtype and in fp8."""

from collections import Counter
from typing import Any

import torch

from argonne.kernels.fp8 import Fp8Linear
from argonne.kernels.fused_linear import FusedLinear
from argonne.parallel.devices import compute_dtype
from argonne.parallel.gradients import Gradients
from argonne.planner.plan import Plan


class Casts:
    """A weight's owner casts it, and broadcasts the copy.

    One that something else may read, as a tied embedding or a plugin does, is broadcast in fp32 and cast afterwards.
    """

    def __init__(self, modules: list[tuple[str, Any]], plan: Plan, gradients: Gradients, has_plugin: bool) -> None:
        dtype = compute_dtype(plan.precision)
        readers = Counter(parameter for _, module in modules for parameter in module.parameters(recurse=False))
        self._gradients = gradients
        self._fp8_linears = [module for _, module in modules if isinstance(module, Fp8Linear)]
        self._cast_afterwards = []
        self._cast_by_owner = {}  # each copy, by its weight
        for name, module in modules:
            if not isinstance(module, FusedLinear):
                continue
            pads_vocabulary = name == "head.output" and plan.device == "cuda"  # a GPU's matmuls want that
            module.prepare(dtype, row_multiple=64 if pads_vocabulary else 1)
            if module.weight.dtype == dtype:
                continue
            if has_plugin or readers[module.weight] > 1:
                self._cast_afterwards.append(module)
            else:
                self._cast_by_owner[module.weight] = module.compute_weight
        own = [shard for shard in gradients.shards.values() if shard.parameter in self._cast_by_owner]
        self._own_weights = [shard.weight for shard in own]
        self._own_copies = [self._cast_by_owner[shard.parameter][shard.rows] for shard in own]

    @torch.no_grad()
    def refresh(self) -> None:
        if self._own_copies:
            torch._foreach_copy_(self._own_copies, self._own_weights)
        self._gradients.broadcast_weights(self._cast_by_owner)
        self.recast()

    @torch.no_grad()
    def recast(self) -> None:
        """Remake the copies that each replica makes for itself."""
        for linear in self._cast_afterwards:
            linear.compute_weight.copy_(linear.weight)
        for linear in self._fp8_linears:
            linear.quantize()
