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
        self._shards, self._peak_lr, self._mesh = shards, lr, mesh
        self._groups: dict[str, dict[str, Any]] = {}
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
        self._first = {id(group): dict(group, lr=float(group["lr"])) for group in self._optimizer.param_groups}

    def step(self, lr: float, grad_scale: float, graphed: bool = False) -> None:
        if self._shards:
            torch._foreach_div_([shard.grad for shard in self._shards.values()], grad_scale)
            for group in self._optimizer.param_groups:
                group["lr"] = self._first[id(group)]["lr"] * (lr / self._peak_lr)
            self._optimizer.step()

    def drop_graph(self) -> None:
        """It has none."""

    def state_dict(self, names: Iterable[str]) -> dict[str, Tensor]:
        """This rank's shards of the named parameters' state, with what the optimizer has changed in their groups."""
        saved: dict[str, Tensor] = {}
        for name in names:
            parameter, group = self._shards[name].parameter, self._groups[name]
            first, tensors = self._first[id(group)], list[Any]()
            changed = {key: value for key, value in group.items() if key != "lr" and value is not first.get(key)}
            structure = json.dumps([self._optimizer.state[parameter], changed], default=partial(_key_of, name, tensors))
            encoded: Any = torch.tensor(list(structure.encode()), dtype=torch.uint8)
            for key, tensor in (*enumerate(tensors), (_STRUCTURE, encoded)):
                if hasattr(tensor, "to_local") and tensor.shape == parameter.shape:
                    saved[f"{name}/{key}"] = to_local(tensor.redistribute(placements=parameter.placements))  # type: ignore[attr-defined]
                    continue
                whole = tensor.full_tensor() if hasattr(tensor, "to_local") else tensor.detach()
                fsdp_mesh = getattr(parameter, "device_mesh", None)
                if fsdp_mesh is None or fsdp_mesh.get_coordinate()[-1] == 0:
                    saved[f"{name}/{key}"] = whole.contiguous()
        return saved

    def load_state_dict(self, saved: Mapping[str, Tensor], steps: int) -> None:
        for name, shard in self._shards.items():

            def read(node: dict[str, Any], name: str = name, parameter: Tensor = shard.parameter) -> Any:
                if set(node) != {"tensor", "on_cpu"}:
                    return node
                tensor = saved[f"{name}/{node['tensor']}"]
                tensor = tensor.to("cpu" if node["on_cpu"] else self._mesh.device, copy=True)
                return from_full(tensor, parameter) if tensor.ndim else tensor

            state, changed = json.loads(saved[f"{name}/{_STRUCTURE}"].numpy().tobytes(), object_hook=read)
            self._optimizer.state[shard.parameter] = state
            self._groups[name].update(changed)


def _key_of(name: str, tensors: list[Tensor], value: object) -> dict[str, Any]:
    if not isinstance(value, Tensor):
        raise UserError(f"the optimizer's state for {name} holds a {type(value).__name__}, which can't be saved.")
    tensors.append(value)
    return {"tensor": len(tensors) - 1, "on_cpu": value.is_cpu and not value.ndim}  # torch keeps step counts there
