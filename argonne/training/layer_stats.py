"""`--log-layers`: each block's weight, gradient and update norms and its output's RMS, whatever the layout."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from argonne.model import losses
from argonne.parallel.engine import Engine
from argonne.parallel.mesh import all_reduce
from argonne.parallel.stage import HalfBlock


class LayerStats:
    """Each rank adds up the squares of what it owns. The norms are of a block's trained parameters, taken together."""

    def __init__(self, engine: Engine) -> None:
        self._mesh = engine.mesh
        self._names = [f"layers/{layer}" for layer in range(engine.config.n_layer)]  # in `losses.totals`
        owned = [name for name in engine.gradients.owned if name.startswith("blocks.")]
        self._shards = [engine.gradients.shards[name] for name in owned]
        self._layers = torch.tensor([int(name.split(".")[1]) for name in owned], device=self._mesh.device)
        self._norms: dict[str, Tensor] = {}
        for stage in engine.stages.values():
            for layer, block in stage.blocks.named_children():
                if type(block) is not HalfBlock or block.mlp is not None:
                    block.register_forward_hook(partial(_record_output, self._names[int(layer)]))

    @contextmanager
    def measuring(self, loss_scale: float) -> Iterator[None]:
        """Put this around the optimizer's step, on every rank."""
        self._norms["grad_norm"] = self._by_block([shard.grad for shard in self._shards]) / loss_scale
        before = [shard.weight.clone() for shard in self._shards]
        yield
        weights = [shard.weight for shard in self._shards]
        self._norms["weight_norm"] = self._by_block(weights)
        self._norms["update_norm"] = self._by_block(list(map(Tensor.sub_, before, weights)))

    def take(self, added_losses: dict[str, float]) -> dict[str, list[float]]:
        """The figures, if this step was measured. The outputs' mean squares are taken out of `added_losses`."""
        rms = [added_losses.pop(name, math.nan) ** 0.5 for name in self._names]
        figures = {name: norms.tolist() for name, norms in self._norms.items()}
        self._norms.clear()
        return figures and figures | {"output_rms": rms}

    def _by_block(self, tensors: list[Tensor]) -> Tensor:
        squares = torch.zeros(len(self._names), device=self._mesh.device)
        if tensors:
            squares.index_add_(0, self._layers, torch.stack(torch._foreach_norm(tensors)).square())
        return all_reduce(squares, self._mesh.world_group).sqrt()


def _record_output(name: str, block: nn.Module, arguments: tuple, x: Any) -> None:
    """Averaged as an added loss is, so padding doesn't count. It runs in every step, since a CUDA graph replays it."""
    weights = losses.token_weights()
    if weights is not None and isinstance(x, Tensor) and x.shape[:2] == weights.shape:
        states = x.detach().reshape(*weights.shape, -1)
        squares = torch.linalg.vector_norm(states, dim=2, dtype=torch.float32).square()
        losses.record(name, (squares * weights).sum() / states.shape[2])
