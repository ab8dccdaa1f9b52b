"""AdamW, and Muon for the blocks' matrices. State is keyed by parameter name, so any layout can resume any other."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from argonne.checkpoint.parts import read_share
from argonne.errors import first_line
from argonne.kernels import cuda_graph
from argonne.parallel.mesh import Mesh, size_of
from argonne.parallel.owners import Round, rounds_of
from argonne.parallel.sharding import Shard
from argonne.planner.cost_model import muon_stack_size
from argonne.planner.plan import Plan
from argonne.training.recipe import Recipe


def uses_muon(recipe: Recipe, name: str, parameter: nn.Parameter, tables: Collection[str] = ()) -> bool:
    is_matrix = parameter.ndim == 2 and ".mlp.router." not in name
    is_experts = parameter.ndim == 3 and ".experts." in name
    hidden = name.startswith("blocks.") and not recipe.is_embedding(name, tables)
    return recipe.optimizer == "muon" and hidden and (is_matrix or is_experts)


class Optimizer:
    """Updates this rank's shards of the parameters, and holds state for those alone."""

    def __init__(
        self, shards: dict[str, Shard], recipe: Recipe, mesh: Mesh, plan: Plan, tables: Collection[str] = ()
    ) -> None:
        """All the state is allocated here, so that an OOM shows at start-up. `tables` names the `nn.Embedding`s."""
        self._shards = shards
        self._recipe = recipe
        self._muon_dtype = torch.bfloat16 if plan.precision in ("bf16", "fp8") else torch.float32
        self._adamw_groups: dict[tuple[bool, float], list[str]] = defaultdict(list)  # by weight decay, and share of lr
        whole = {}  # the shapes of Muon's matrices, by whether this rank has them whole
        split = {}
        self.state: dict[str, dict[str, Tensor]] = {}
        for name, shard in shards.items():
            keys = ["momentum"]
            if not uses_muon(recipe, name, shard.parameter, tables):
                keys = ["exp_avg", "exp_avg_sq"]
                self._adamw_groups[shard.parameter.ndim > 1, recipe.lr_scale(name, tables)].append(name)
            elif _is_split(shard):
                split[name] = _whole_shape(shard)
            else:
                whole[name] = shard.weight.shape
            self.state[name] = {key: torch.zeros_like(shard.weight) for key in keys}
        self._muon_stacks = list(_stacks(whole))
        self._muon_rounds = rounds_of({name: shards[name] for name in split}, split, mesh.copy_group(plan))
        self._steps = {name: torch.zeros((), device=mesh.device) for name in shards}
        # Tensors, since a CUDA graph would freeze numbers.
        self._lr = torch.zeros((), device=mesh.device)
        self._grad_scale = torch.ones((), device=mesh.device)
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
        """Read this rank's shards of the saved tensors."""
        for name, shard in self._shards.items():
            self._steps[name].fill_(steps)
            for key, tensor in self.state[name].items():
                tensor.copy_(read_share(saved, f"{name}/{key}", shard.of))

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
                self.graph_error = first_line(error)

    def drop_graph(self) -> None:
        """Call this when the stages' graphs are dropped. The next graphed step captures anew."""
        self._graph = None

    @torch.no_grad()
    def _update(self) -> None:
        for (decays, lr_scale), names in self._adamw_groups.items():
            self._adamw_step(names, self._lr * lr_scale, self._recipe.weight_decay_at(lr_scale) * decays)
        for names in self._muon_stacks:
            updates = self._orthogonalize([self._direction(name) for name in names])
            self._apply_muon(names, updates)
        for each in self._muon_rounds:
            self._muon_by_owners(each)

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

    def _muon_by_owners(self, each: Round) -> None:
        """Each split matrix goes to its owner, and the pieces of its update come back."""
        wholes = each.gather([self._direction(name) for name in each.names])
        matrices = dict(zip(each.owned, wholes, strict=True))
        for names in _stacks({name: matrix.shape for name, matrix in matrices.items()}):
            updates = self._orthogonalize([matrices[name] for name in names])
            matrices.update(zip(names, updates, strict=True))
        self._apply_muon(each.names, each.scatter(list(matrices.values()), self._muon_dtype))

    def _direction(self, name: str) -> Tensor:
        """Nesterov momentum, in a new tensor, since `on_step` may still read the gradient."""
        beta = self._recipe.beta1
        grad = self._shards[name].grad.div_(self._grad_scale)
        momentum = self.state[name]["momentum"].lerp_(grad, 1 - beta)
        return grad.lerp(momentum, beta)

    def _orthogonalize(self, directions: list[Tensor]) -> Iterable[Tensor]:
        """They have one shape: that of a matrix, or of a stack of experts."""
        stack = torch.stack(directions)
        return orthogonalize(stack.flatten(0, -3), dtype=self._muon_dtype).reshape(stack.shape).unbind()

    def _apply_muon(self, names: list[str], updates: Iterable[Tensor]) -> None:
        decay = 1 - self._lr * self._recipe.weight_decay
        for name, update in zip(names, updates, strict=True):
            shard = self._shards[name]
            scale = 0.2 * max(_whole_shape(shard)[-2:]) ** 0.5  # matches the RMS of AdamW's updates, so one lr serves
            shard.weight.mul_(decay).addcmul_(update, self._lr, value=-scale)


def _is_split(shard: Shard) -> bool:
    """Whether other ranks have pieces of its matrix. A stack of experts is only ever split between its matrices."""
    has_pieces = hasattr(shard.parameter, "to_local") or shard.placement.shards is not None
    return has_pieces and shard.parameter.ndim == 2


def _whole_shape(shard: Shard) -> torch.Size:
    shape = list(shard.parameter.shape)
    shape[shard.placement.dim] *= size_of(shard.placement.shards)
    return torch.Size(shape)


def _stacks(shapes: Mapping[str, torch.Size]) -> Iterator[list[str]]:
    """The names in lists that are orthogonalized at once."""
    by_shape: dict[torch.Size, list[str]] = defaultdict(list)
    for name, shape in shapes.items():
        if shape.numel():  # FSDP may have more ranks than there are experts
            by_shape[shape].append(name)
    for shape, names in by_shape.items():
        count = muon_stack_size(shape.numel())
        for start in range(0, len(names), count):
            yield names[start : start + count]


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring each matrix's singular values near 1, by five Newton-Schulz steps with Keller Jordan's coefficients."""
    rows, columns = matrices.shape[1:]
    x = (matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-12)).to(dtype)
    if rows > columns:  # so that the Gram matrix is the smaller one
        x = x.mT
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x.mT if rows > columns else x
