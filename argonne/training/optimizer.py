"""AdamW, and Muon for the blocks' matrices. State is keyed by parameter name, so any layout can resume any other."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from argonne.kernels import cuda_graph
from argonne.parallel.gradients import Shard
from argonne.parallel.mesh import Group, Mesh, map_over, size_of
from argonne.parallel.sharding import Placement, full_tensor
from argonne.planner.cost_model import muon_stack_size
from argonne.planner.plan import Plan
from argonne.training.recipe import Recipe


def uses_muon(recipe: Recipe, name: str, parameter: nn.Parameter, tables: Collection[str] = ()) -> bool:
    matrices = (parameter.ndim == 2 and ".mlp.router." not in name) or (parameter.ndim == 3 and ".experts." in name)
    hidden = name.startswith("blocks.") and not recipe.is_embedding(name, tables)
    return recipe.optimizer == "muon" and hidden and matrices


class Optimizer:
    """Updates this rank's shards of the parameters, and holds state for those alone."""

    def __init__(
        self, shards: dict[str, Shard], recipe: Recipe, mesh: Mesh, plan: Plan, tables: Collection[str] = ()
    ) -> None:
        """All the state is allocated here, so that an OOM shows at start-up. `tables` names the `nn.Embedding`s."""
        self._shards, self._recipe, self._mesh = shards, recipe, mesh
        self._muon_dtype = torch.bfloat16 if plan.precision in ("bf16", "fp8") else torch.float32
        self._adamw_groups: dict[tuple[bool, float], list[str]] = defaultdict(list)  # by weight decay, and share of lr
        self._muon_groups: dict[tuple[torch.Size, Placement], list[str]] = defaultdict(list)
        self.state: dict[str, dict[str, Tensor]] = {}
        for name, shard in shards.items():
            parameter, muon = shard.parameter, uses_muon(recipe, name, shard.parameter, tables)
            group = parameter.ndim > 1, recipe.lr_scale(name, tables)
            (self._muon_groups[parameter.shape, shard.placement] if muon else self._adamw_groups[group]).append(name)
            keys = ["momentum"] if muon else ["exp_avg", "exp_avg_sq"]
            self.state[name] = {key: torch.zeros_like(shard.weight) for key in keys}
        self._steps = {name: torch.zeros((), device=mesh.device) for name in shards}
        # Tensors, since a CUDA graph would freeze numbers.
        self._lr, self._grad_scale = torch.zeros((), device=mesh.device), torch.ones((), device=mesh.device)
        self._graph: Any = None
        self.graph_error: str | None = None

    def state_dict(self, names: Iterable[str]) -> dict[str, Tensor]:
        """This rank's shards of the named parameters' state."""
        return {
            f"{name}/{key}{self._shards[name].placement.suffix}": tensor
            for name in names
            for key, tensor in self.state[name].items()
        }

    def load_state_dict(self, saved: Mapping[str, Tensor], steps: int) -> None:
        """Take this rank's shards from full tensors."""
        for name, shard in self._shards.items():
            self._steps[name].fill_(steps)
            for key, tensor in self.state[name].items():
                tensor.copy_(shard.of(saved[f"{name}/{key}"]))

    def step(self, lr: float, grad_scale: float, graphed: bool = False) -> None:
        """The gradients are divided by `grad_scale`, which both removes the loss scale and clips them.

        If `graphed`, this step is captured as a CUDA graph once it has run, and later ones replay it.
        """
        self._lr.fill_(lr)
        self._grad_scale.fill_(grad_scale)
        if self._graph is not None:
            self._graph.replay()
            return
        with cuda_graph.warm_up() if graphed else nullcontext():
            self._update()
        if graphed and self._shards and self.graph_error is None:
            try:
                with cuda_graph.capture() as graph:
                    self._update()
                self._graph = graph
            except RuntimeError as error:
                self.graph_error = str(error).strip().partition("\n")[0]

    def drop_graph(self) -> None:
        """Call this when the stages' graphs are dropped. The next graphed step captures anew."""
        self._graph = None

    @torch.no_grad()
    def _update(self) -> None:
        for (decays, lr_scale), names in self._adamw_groups.items():
            self._adamw_step(names, self._lr * lr_scale, self._recipe.weight_decay_at(lr_scale) * decays)
        for (shape, placement), names in self._muon_groups.items():
            holders = self._holders(self._shards[names[0]]) if len(shape) == 2 else None
            count = muon_stack_size(shape.numel() * size_of(placement.shards), size_of(holders))
            for start in range(0, len(names), count):
                self._muon_step(names[start : start + count], holders)

    def _holders(self, shard: Shard) -> Group:
        """The ranks that each update a piece of this matrix."""
        return self._mesh.stage_group if hasattr(shard.parameter, "to_local") else shard.placement.shards

    def _adamw_step(self, names: list[str], lr: Tensor, weight_decay: float) -> None:
        adamw(
            [self._shards[name].weight for name in names],
            [self._shards[name].grad for name in names],
            [self.state[name]["exp_avg"] for name in names],
            [self.state[name]["exp_avg_sq"] for name in names],
            [],
            [self._steps[name] for name in names],
            fused=True,
            capturable=self._lr.is_cuda,
            grad_scale=self._grad_scale,
            amsgrad=False,
            beta1=self._recipe.beta1,
            beta2=self._recipe.beta2,
            lr=lr,
            weight_decay=weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def _muon_step(self, names: list[str], holders: Group) -> None:
        """`holders` gather the matrices, and divide the work. Experts are split between matrices, so they have none."""
        shards, beta, directions = [self._shards[name] for name in names], self._recipe.beta1, []
        for name, shard in zip(names, shards, strict=True):
            grad = shard.grad.div_(self._grad_scale)
            momentum = self.state[name]["momentum"].lerp_(grad, 1 - beta)
            direction = grad.lerp(momentum, beta)  # Nesterov momentum. `on_step` may still read the gradient
            directions.append(shard.placement.gather(full_tensor(direction, shard.parameter)) if holders else direction)
        function, stack = partial(orthogonalize, dtype=self._muon_dtype), torch.stack(directions)
        updates = map_over(holders, function, stack.flatten(0, -3), self._muon_dtype).reshape(stack.shape)
        scale = 0.2 * max(updates.shape[-2:]) ** 0.5  # matches the RMS of AdamW's updates, so that one lr serves both
        decay = 1 - self._lr * self._recipe.weight_decay
        for shard, update in zip(shards, updates, strict=True):
            shard.weight.mul_(decay).addcmul_(shard.of(update) if holders else update, self._lr, value=-scale)


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring each matrix's singular values near 1, by five Newton-Schulz steps with Keller Jordan's coefficients."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-12)).to(dtype)
    x = x.mT if tall else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x
