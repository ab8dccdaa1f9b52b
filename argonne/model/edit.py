"""Running a plugin's `edit_model`, and refusing an edit that training would lose."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from argonne.errors import UserError
from argonne.model.config import EMBEDDING
from argonne.model.gpt import GPT
from argonne.model.parts import named_tensors, parts_of
from argonne.model.tuning import TIED

M = TypeVar("M", bound=nn.Module)
Edit = Callable[[GPT], object]


def training_only(module: M) -> M:
    """Mark a module that only the training loss needs, such as a teacher or an extra head, and return it.

    It is not exported. If it is frozen it is not saved either, and it stays in evaluation mode.
    """
    vars(module).update(is_training_only=True, train=partial(_train_unless_frozen, module))
    return module


def _train_unless_frozen(module: nn.Module, mode: bool = True) -> nn.Module:
    frozen = [not parameter.requires_grad for parameter in module.parameters()]
    return type(module).train(module, mode and not (frozen and all(frozen)))


def training_only_names(model: nn.Module) -> tuple[set[str], set[str]]:
    """The names of the tensors that are not exported, and of those among them that are not saved."""
    unexported: set[str] = set()
    unsaved: set[str] = set()
    for prefix, module in model.named_modules():
        if "is_training_only" in vars(module):
            tensors = named_tensors(module, prefix)
            unexported.update(tensors)
            if not any(tensor.requires_grad for tensor in tensors.values()):
                unsaved.update(tensors)
    return unexported, unsaved


class _RefuseWritesToMeta(TorchFunctionMode):
    """A write to a tensor on the meta device does nothing, and says nothing."""

    def __init__(self, model: GPT) -> None:
        # Views share these too. Another model that is loading has its own.
        self._storages = {parameter.untyped_storage() for parameter in model.parameters()}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        in_place = name.endswith("_") and not name.endswith(("__", "requires_grad_"))
        if in_place or name == "__setitem__" or func == Tensor.data.__set__:  # type: ignore[attr-defined]
            target = args[0] if args else kwargs.get("tensor")
            if isinstance(target, Tensor) and target.is_meta and target.untyped_storage() in self._storages:
                raise UserError(
                    "edit_model writes to a stock parameter, which has no storage yet. "
                    "To choose its first value, put a new nn.Parameter in its place."
                )
        return func(*args, **kwargs)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's generator for the CPU, numpy's and Python's, and restore them after."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def apply_edit(model: GPT, edit: Edit, seed: int) -> None:
    """Edit a model on the meta device. New modules are made on the CPU, from the same random numbers on every rank."""
    stock: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    attributes = set(vars(model))
    embedding = model.embedding.tokens.weight
    with seeded(seed), torch.device("cpu"), _RefuseWritesToMeta(model):
        returned = edit(model)
    if isinstance(returned, nn.Module) and returned is not model:
        raise UserError("edit_model returned another model, but must change the one that it is given.")
    new_methods = [name for name, value in vars(model).items() if callable(value) and name not in attributes]
    if model._forward_hooks or model._forward_pre_hooks or new_methods:
        raise UserError("a pipeline never runs the whole model's own hooks or methods. Edit its blocks or its head.")
    if len(model.blocks) != model.config.n_layer:
        raise UserError(f"edit_model left {len(model.blocks)} blocks of {model.config.n_layer}. Use --n-layer.")
    for name, tensor in named_tensors(model).items():
        if tensor.is_meta and tensor not in stock:
            raise UserError(
                f"{name} was made from a stock parameter, which has no value yet. Make it from its shape, with "
                "torch.ones or a module's constructor."
            )
    if model.config.tie_embeddings:
        vars(model)["tied_names"] = _find_tied(model, embedding)
    _check_ownership(model)
    vars(model)["stock_names"] = {name: stock[p] for name, p in model.named_parameters() if p in stock}


def _find_tied(model: GPT, tied: Tensor) -> dict[str, str]:
    """The tied matrix may have moved into wrappers, or be a new one in the stock places."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    tied = parameters.get(EMBEDDING, tied)
    names = [name for name, parameter in parameters.items() if parameter is tied]
    if not {"embedding", "head"} <= {name.partition(".")[0] for name in names}:
        raise UserError("after edit_model, the embedding and the head share no matrix. Add --no-tie-embeddings.")
    return {name: EMBEDDING for name in names if name != EMBEDDING and not name.startswith("blocks.")}


def tied_names(model: GPT) -> dict[str, str]:
    """The other names of tied parameters, each with the one under which it is stored."""
    return vars(model).get("tied_names", TIED if model.config.tie_embeddings else {})


def is_edited(model: GPT) -> bool:
    return "stock_names" in vars(model)


def stock_name(model: GPT, name: str) -> str:
    """The name that a parameter had before an edit moved it, as into a wrapper."""
    return vars(model).get("stock_names", {}).get(name, name)


def _check_ownership(model: GPT) -> None:
    """Each tensor must lie in exactly one part, since any two parts may be on different ranks."""
    owners: dict[Tensor, str] = {}
    for prefix, part in parts_of(model):
        if part is None:
            continue
        for name, tensor in named_tensors(part, prefix).items():
            if tensor in owners and isinstance(tensor, nn.Parameter) and name not in tied_names(model):
                raise UserError(f"{owners[tensor]} is also {name}, but two stages can't share it. Give each its own.")
            owners.setdefault(tensor, name)
    for name, tensor in named_tensors(model).items():
        if tensor not in owners:
            raise UserError(
                f"no pipeline stage would hold {name}. Move it into the embedding, an attention, an MLP or the head."
            )
