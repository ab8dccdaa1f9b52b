"""A plugin's torch optimizer, behind the methods of `Optimizer`. Its state is saved by parameter name."""

import json
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from argonne.errors import UserError
from argonne.parallel.mesh import Mesh
from argonne.parallel.sharding import Shard, from_full, to_local
from argonne.plugin import reported

_STRUCTURE = "structure"  # the key of a parameter's state as JSON, in which each tensor stands as its own key


class PluginOptimizer:
    """Plain replicas each get some of the parameters, whole. Under FSDP each gets all of them, as DTensors."""

    graph_error = None

    def __init__(self, make: Callable[..., Any], shards: dict[str, Shard], lr: float, mesh: Mesh) -> None:
        self._shards = shards
        self._peak_lr = lr
        self._device = mesh.device
        self._groups: dict[str, dict[str, Any]] = {}  # each parameter's
        if not shards:  # torch refuses an empty list
            return
        with reported("make_optimizer"):
            self._optimizer = make([(name, shard.parameter) for name, shard in shards.items()], lr)
        if not isinstance(self._optimizer, torch.optim.Optimizer):
            raise UserError(f"make_optimizer returned {self._optimizer!r}, but must return a torch.optim.Optimizer.")
        groups = {id(parameter): group for group in self._optimizer.param_groups for parameter in group["params"]}
        for name, shard in shards.items():
            if id(shard.parameter) not in groups:
                raise UserError(f"make_optimizer leaves out {name}. To freeze it, clear requires_grad in edit_model.")
            self._groups[name] = groups[id(shard.parameter)]
        self._initial = {name: dict(group, lr=float(group["lr"])) for name, group in self._groups.items()}

    def step(self, lr: float, grad_scale: float, graphed: bool = False) -> None:
        if self._shards:
            torch._foreach_div_([shard.grad for shard in self._shards.values()], grad_scale)
            for name, group in self._groups.items():
                group["lr"] = self._initial[name]["lr"] * (lr / self._peak_lr)
            self._optimizer.step()

    def drop_graph(self) -> None:
        """It has none."""

    def state_dict(self, names: Iterable[str]) -> dict[str, Tensor]:
        """This rank's shards of the named parameters' state, with what the optimizer has changed in their groups."""
        saved = {}
        for name in names:
            parameter = self._shards[name].parameter
            group = self._groups[name]
            initial = self._initial[name]
            changed = {key: value for key, value in group.items() if key != "lr" and value is not initial.get(key)}
            tensors: list[Tensor] = []
            structure = json.dumps([self._optimizer.state[parameter], changed], default=partial(_key_of, name, tensors))
            encoded = torch.tensor(list(structure.encode()), dtype=torch.uint8)
            for key, tensor in (*enumerate(tensors), (_STRUCTURE, encoded)):
                share = _own_share(tensor, parameter)
                if share is not None:
                    saved[f"{name}/{key}"] = share
        return saved

    def load_state_dict(self, saved: Mapping[str, Tensor], steps: int) -> None:
        def read(name: str, node: dict[str, Any]) -> Any:
            if set(node) != {"tensor", "on_cpu"}:
                return node
            tensor = saved[f"{name}/{node['tensor']}"].to("cpu" if node["on_cpu"] else self._device, copy=True)
            return from_full(tensor, self._shards[name].parameter) if tensor.ndim else tensor

        for name, shard in self._shards.items():
            structure = saved[f"{name}/{_STRUCTURE}"].numpy().tobytes()
            state, changed = json.loads(structure, object_hook=partial(read, name))
            self._optimizer.state[shard.parameter] = state
            self._groups[name].update(changed)


def _own_share(tensor: Any, parameter: Any) -> Tensor | None:
    """Under FSDP, state of the parameter's shape is saved in shards. The first rank saves the rest, whole."""
    if hasattr(tensor, "to_local"):
        if tensor.shape == parameter.shape:
            return to_local(tensor.redistribute(placements=parameter.placements))
        tensor = tensor.full_tensor()
    if hasattr(parameter, "to_local") and parameter.device_mesh.get_coordinate()[-1] > 0:
        return None
    return tensor.detach().contiguous()


def _key_of(name: str, tensors: list[Tensor], value: object) -> dict[str, Any]:
    if not isinstance(value, Tensor):
        raise UserError(f"the optimizer's state for {name} holds a {type(value).__name__}, which can't be saved.")
    tensors.append(value)
    return {"tensor": len(tensors) - 1, "on_cpu": value.is_cpu and not value.ndim}  # torch keeps step counts there
