"""Trying a model before a run, for the faults that give false scores without a word.

A part may read later tokens. It may depend on more than its arguments and its own state, and since a pipeline
interleaves micro-batches, read another's. Or the code may no longer be that which a stored run was trained with.
"""

import copy
import random
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from argonne.console import warn
from argonne.errors import UserError
from argonne.model.build import build_model
from argonne.model.config import ArgonneConfig
from argonne.model.edit import parts_of, seeded, takes_inputs
from argonne.model.gpt import GPT
from argonne.model.losses import AddedLoss, adding_losses
from argonne.model.noise import fixed_logits, noise_for_weights, random_ids, same_logits
from argonne.model.tuning import Tuning
from argonne.plugin import PluginRecord, describe_error, reported

_SHORT = 16  # tokens
_ABSENT = object()
_IN_ARGUMENTS = "Read inputs.ids, inputs.targets or inputs.embeddings, or pass it on in the hidden states."


class _RefuseOthersParameters(TorchFunctionMode):
    def __init__(self, name: str, others: dict[int, str]) -> None:
        super().__init__()
        self._name, self._others = name, others

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for value in tree_leaves((args, kwargs)) if isinstance(result, Tensor) else ():
            if id(value) in self._others:
                raise UserError(
                    f"{self._name} computes with {self._others[id(value)]}, which may lie on another stage. "
                    f"{_IN_ARGUMENTS}"
                )
        return result


@dataclass
class _Part:
    """Calls a part from the same state each time. What it leaves behind stays until then, for other parts to find."""

    name: str
    module: nn.Module
    others: dict[int, str]  # the names of the other parts' parameters, by id
    changes: list[tuple[dict[str, Any], str, Any]] = field(default_factory=list)  # where, the key, and its old value

    def __call__(self, function: Callable[..., Tensor], arguments: tuple[Any, ...], ids: Tensor) -> list[Tensor]:
        """Returns the output, followed by the added losses."""
        self.undo()
        modules = list(self.module.modules())
        states: list[Any] = [names for own in modules for names in (vars(own), own._buffers, own._parameters)]
        before = [(names, dict(names)) for names in states]
        for names in states:
            names.update({key: _copy_if_changeable(value) for key, value in names.items()})
        arguments = tree_map_only(Tensor, torch.clone, arguments)  # it may write to them
        added: list[AddedLoss] = []
        weights = torch.ones(ids.shape) if self.module.training else None
        try:
            with seeded(0), adding_losses(weights, added), _RefuseOthersParameters(self.name, self.others):
                output = function(*arguments)
            return [output.detach().requires_grad_(output.requires_grad), *(loss.loss.detach() for loss in added)]
        finally:
            self.changes = [
                (names, key, old.get(key, _ABSENT))
                for names, old in before
                for key in names.keys() | old.keys()
                if names.get(key, _ABSENT) is not old.get(key, _ABSENT)
            ]

    def undo(self) -> None:
        for names, key, old in self.changes:
            names.pop(key, None)
            names.update({} if old is _ABSENT else {key: old})
        self.changes = []


def _copy_if_changeable(value: Any) -> Any:
    """State that a forward pass may change in place is copied, so that the original can be put back."""
    if isinstance(value, nn.Parameter):  # a moving average, but not a teacher's large matrices
        return copy.deepcopy(value) if not value.requires_grad and value.numel() <= 2**20 else value
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, torch.Generator):
        return torch.Generator(value.device).set_state(value.get_state())
    return copy.deepcopy(value) if isinstance(value, random.Random | np.random.Generator) else value


@dataclass(frozen=True)
class _Call:
    part: _Part
    function: Callable[..., Tensor]
    arguments: tuple[Any, ...]
    results: list[Tensor]


def check_parts(model: GPT, sublayers: Container[int] | None = None) -> bool:
    """Refuse a part that is not causal or not self-contained. Returns False, and warns, if it can't run on a CPU.

    With `sublayers`, which are indices in `parts_of`, the other attentions and MLPs are left out.
    """
    failure = None
    affordable = max(_SHORT, min(256, 2 * 10**10 // model.config.parameter_count))
    for time in dict.fromkeys([min(affordable, model.config.block_size), model.config.block_size]):
        try:
            with noise_for_weights(model):
                for training in (False, True):
                    with torch.set_grad_enabled(training):
                        _check(model.train(training), _parts(model, sublayers), time)
            return True
        except UserError:
            raise
        except Exception as error:  # a layer may need the whole context, or a GPU
            failure = error
    assert failure is not None
    warn(f"the model could not be tried for reading later tokens, since it fails on a CPU: {describe_error(failure)}")
    return False


def check_source(config: ArgonneConfig, pipelined: bool) -> bool:
    """`check_parts` for an edit to argonne/model/ itself, on a narrow model of the same design.

    It also refuses an edit to a method of the whole model that this run would not call. Returns whether the model is
    seen to run its blocks in turn, and no more.
    """
    sizes = {"vocab_size": 64, "block_size": _SHORT, "n_embd": 8 * config.n_head, "head_dim": 8, "mlp_width": 16}
    model = build_model(replace(config, **sizes), Tuning(), seed=0)  # type: ignore[arg-type]
    if not check_parts(model):
        return False
    ids, targets = (random_ids(model.config, 2, _SHORT, key) for key in ("ids", "targets"))
    with noise_for_weights(model.eval()), seeded(0):
        hidden, _ = model.hidden_states(ids, targets)
        logits = model.head(hidden)
        if not _same(list(model(ids, targets)), [logits, F.cross_entropy(logits.mT, targets)]):
            raise UserError(
                "GPT.forward is edited, but training runs the parts without it. Change the logits in Head.forward, "
                "and the loss in a method Head.loss(x, inputs)."
            )
        changed_last = torch.cat([ids[:, :-1], targets[:, -1:]], dim=1)
        if model.causal and not _same([model(changed_last, ids)[0][:, :-1]], [logits[:, :-1]]):
            raise _not_causal("GPT.embed or GPT.hidden_states")
        inputs = model.embed(model.layer_inputs(ids, targets, None, None))
        x = reduce(lambda x, block: block(x, inputs), model.blocks, inputs.embeddings)
        in_turn = _same([hidden], [cast(Tensor, x)])
        if pipelined and not in_turn:
            raise UserError(
                "GPT.hidden_states does more than run the blocks in turn, so stages can't share it. Move the change "
                f"into the embedding, a block or the head, or use --pp 1. {_IN_ARGUMENTS}"
            )
    return in_turn


def logits_to_store(model: GPT) -> tuple[float, ...] | None:
    """None for a model that can't run on a CPU, of which `check_parts` has warned."""
    try:
        return fixed_logits(model)
    except Exception:
        return None


def require_stored_logits(model: GPT, stored: PluginRecord | None) -> None:
    """Refuse a plugin that no longer makes the model that a checkpoint's weights were trained in."""
    if stored is None or stored.logits is None:
        return
    with reported("the edited model"):
        found = fixed_logits(model)
    if not same_logits(found, stored.logits):
        raise UserError(
            f"this plugin makes another model than the checkpoint's, which {stored.name} made: a fixed input gives "
            "other logits. Give the plugin, its arguments and the files that it imports as they were. To train "
            "the new model from these weights, use --init-from and another --out."
        )


def _check(model: GPT, parts: dict[int, _Part], time: int) -> None:
    """Run two batches that begin alike, and differ from some position on and in all their targets."""
    ids, targets, changes = (random_ids(model.config, 3, time, key) for key in ("ids", "targets", "changes"))
    shared = torch.arange(time) < torch.tensor([[1], [time // 2 - 1], [time - 1]])
    vocab = model.config.vocab_size
    changes = 1 + changes % max(vocab - 1, 1)
    try:
        first = list(_calls(model, parts, ids, targets))
        other_ids, other_targets = ids.where(shared, (ids + changes) % vocab), (targets + changes) % vocab
        second = list(_calls(model, parts, other_ids, other_targets))
        for one, other in zip(first, second, strict=True):  # by now the parts before it have run the second batch
            if not _same(one.part(one.function, one.arguments, ids), one.results):
                raise UserError(
                    f"{one.part.name} depends on more than its arguments and its own state, such as what another "
                    f"layer or a hook has kept. Under a pipeline that is another micro-batch's. {_IN_ARGUMENTS}"
                )
            other.part(other.function, other.arguments, ids)
    finally:
        for part in parts.values():
            part.undo()
    outputs = {
        one.part.name: (one.results[0], other.results[0])
        for one, other in zip(first, second, strict=True)
        if one.function is one.part.module
    }
    for name, (output, other_output) in outputs.items() if model.causal else ():
        if output.shape[:2] == ids.shape and not _same([output[shared]], [other_output[shared]]):
            raise _not_causal(name)


def _not_causal(name: str) -> UserError:
    return UserError(
        f"{name} is not causal: its output depends on later tokens or on the targets, so its losses would be false. "
        "Make it look only back. If that is meant, set model.causal = False."
    )


def _parts(model: GPT, sublayers: Container[int] | None) -> dict[int, _Part]:
    units = parts_of(model)
    for layer, block in enumerate(model.blocks):
        if block._forward_hooks or block._forward_pre_hooks or "forward" in vars(block):  # its halves would skip those
            units[2 * layer + 1 : 2 * layer + 3] = [(f"blocks.{layer}", block), ("", None)]
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    parts = {}
    for index, (prefix, module) in enumerate(units):
        is_wanted = sublayers is None or index in sublayers or prefix in ("embedding", "head")
        if module is not None and is_wanted:
            own = set(map(id, module.parameters()))
            parts[index] = _Part(prefix, module, {key: name for key, name in names.items() if key not in own})
    return parts


def _calls(model: GPT, parts: dict[int, _Part], ids: Tensor, targets: Tensor) -> Iterator[_Call]:
    """The model's forward pass, a part at a time."""
    x, inputs = ids, model.layer_inputs(ids, targets, None, None)
    for index, part in parts.items():
        if part.module is model.head and model.training and hasattr(model.head, "loss"):
            loss: Any = model.head.loss
            yield _Call(part, loss, (x, inputs), part(loss, (x, inputs), ids))
        arguments = (x, inputs) if takes_inputs(model, index) else (x,)
        results = part(part.module, arguments, ids)
        yield _Call(part, part.module, arguments, results)
        x = results[0]
        inputs = inputs._replace(embeddings=x) if index == 0 else inputs


def _same(found: list[Tensor], expected: list[Tensor]) -> bool:
    """Up to rounding, which may change with the other rows of a matmul."""

    def close(a: Tensor, b: Tensor) -> bool:
        size = float(b.detach().nan_to_num(0, 0, 0).float().square().mean().sqrt())
        return a.shape == b.shape and torch.allclose(a, b, rtol=1e-4, atol=1e-4 * size, equal_nan=True)

    return len(found) == len(expected) and all(map(close, found, expected))
