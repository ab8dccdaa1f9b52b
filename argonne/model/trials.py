"""Trying a model before a run, for the faults that give false scores without a word.

A part may read later tokens. It may depend on more than its arguments and its own state, and since a pipeline
interleaves micro-batches, read another's. Or the code may no longer be that which a stored run was trained with.
"""

import copy
import random
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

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
from argonne.model.edit import seeded
from argonne.model.gpt import GPT
from argonne.model.losses import AddedLoss, adding_losses
from argonne.model.noise import fixed_logits, noise_for_weights, random_ids, same_logits
from argonne.model.parts import can_cut, parts_of, takes_inputs
from argonne.model.tuning import Tuning
from argonne.plugin import PluginRecord, describe_error, reported

_SHORT = 16  # tokens
_IN_ARGUMENTS = "Read inputs.ids, inputs.targets or inputs.embeddings, or pass it on in the hidden states."


def check_parts(model: GPT, sublayers: Container[int] | None = None) -> bool:
    """Refuse a part that is not causal or not self-contained. Returns False, and warns, if it can't run on a CPU.

    With `sublayers`, which are indices in `parts_of`, the other attentions and MLPs are left out.
    """
    context = model.config.block_size
    affordable = max(_SHORT, min(256, 2 * 10**10 // model.config.parameter_count))
    for time in sorted({min(affordable, context), context}):
        try:
            with noise_for_weights(model):
                for training in (False, True):
                    with torch.set_grad_enabled(training):
                        _compare_two_batches(model.train(training), sublayers, time)
            return True
        except UserError:
            raise
        except Exception as error:  # a layer may need the whole context, or a GPU
            failure = describe_error(error)
    warn(f"the model could not be tried for reading later tokens, since it fails on a CPU: {failure}")
    return False


def check_source(config: ArgonneConfig, pipelined: bool) -> bool:
    """`check_parts` for an edit to argonne/model/ itself, on a narrow model of the same design.

    It also refuses an edit to a method of the whole model that this run would not call. Returns whether the model is
    seen to run its blocks in turn, and no more.
    """
    narrow = replace(config, vocab_size=64, block_size=_SHORT, n_embd=8 * config.n_head, head_dim=8, mlp_width=16)
    model = build_model(narrow, Tuning(), seed=0)
    if not check_parts(model):
        return False
    ids = random_ids(narrow, 2, _SHORT, "ids")
    targets = random_ids(narrow, 2, _SHORT, "targets")
    with noise_for_weights(model.eval()), seeded(0):
        hidden, _ = model.hidden_states(ids, targets)
        logits = model.head(hidden)
        if not all(map(_close, model(ids, targets), [logits, F.cross_entropy(logits.mT, targets)])):
            raise UserError(
                "GPT.forward is edited, but training runs the parts without it. Change the logits in Head.forward, "
                "and the loss in a method Head.loss(x, inputs)."
            )

        other_logits, _ = model(torch.cat([ids[:, :-1], targets[:, -1:]], dim=1), ids)  # with another last token
        if model.causal and not _close(other_logits[:, :-1], logits[:, :-1]):
            raise _not_causal("GPT.embed or GPT.hidden_states")

        inputs = model.embed(model.layer_inputs(ids, targets, None, None))
        x: Any = inputs.embeddings
        for block in model.blocks:
            x = block(x, inputs)
    in_turn = _close(hidden, x)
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


class _Part(TorchFunctionMode):
    """Runs a part from the same state each time. What it leaves behind stays until then, for other parts to find."""

    def __init__(self, model: GPT, name: str, module: nn.Module) -> None:
        self.name = name
        self.module = module
        own = set(module.parameters())
        self._others = {id(tensor): name for name, tensor in model.named_parameters() if tensor not in own}
        self._changes: list[tuple[dict[str, Any], str, dict[str, Any]]] = []  # a state, a key, and the state before

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Refuse to compute with another part's parameter."""
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):
            for value in tree_leaves((args, kwargs)):
                if id(value) in self._others:
                    raise UserError(
                        f"{self.name} computes with {self._others[id(value)]}, which may lie on another stage. "
                        f"{_IN_ARGUMENTS}"
                    )
        return result

    def run(self, function: Callable[..., Tensor], arguments: tuple[Any, ...], weights: Tensor | None) -> list[Tensor]:
        """Returns the output, followed by the added losses."""
        self.undo()
        states: list[Any] = []
        for module in self.module.modules():
            states += [vars(module), module._buffers, module._parameters]
        before = [(state, dict(state)) for state in states]
        for state in states:
            state |= {key: _copy_if_changeable(value) for key, value in state.items()}
        arguments = tree_map_only(Tensor, torch.clone, arguments)  # it may write to them
        added: list[AddedLoss] = []
        try:
            with seeded(0), adding_losses(weights, added), self:
                output = function(*arguments)
        finally:
            for state, old in before:
                self._changes += [(state, key, old) for key in state | old if state.get(key) is not old.get(key)]
        return [output.detach().requires_grad_(output.requires_grad), *(each.loss.detach() for each in added)]

    def undo(self) -> None:
        while self._changes:
            state, key, old = self._changes.pop()
            state.pop(key, None)
            if key in old:
                state[key] = old[key]


def _copy_if_changeable(value: Any) -> Any:
    """State that a forward pass may change in place is copied, so that the original can be put back."""
    if isinstance(value, nn.Parameter) and (value.requires_grad or value.numel() > 2**20):
        return value  # a small frozen one may be a moving average, but a teacher's matrices are not
    if isinstance(value, nn.Parameter | torch.Generator | random.Random | np.random.Generator):
        return copy.deepcopy(value)
    if isinstance(value, Tensor):
        return value.clone()
    return value


class _Call(NamedTuple):
    name: str
    repeat: Callable[[], list[Tensor]]
    results: list[Tensor]
    is_loss: bool = False


def _calls(model: GPT, parts: dict[int, _Part], ids: Tensor, targets: Tensor) -> Iterator[_Call]:
    """The model's forward pass, a part at a time."""
    inputs = model.layer_inputs(ids, targets, None, None)
    weights = torch.ones(ids.shape) if model.training else None
    x = ids
    for index, part in parts.items():
        if part.name == "head" and model.training and hasattr(model.head, "loss"):
            loss: Any = model.head.loss
            run = partial(part.run, loss, (x, inputs), weights)
            yield _Call(part.name, run, run(), is_loss=True)
        run = partial(part.run, part.module, (x, inputs) if takes_inputs(model, index) else (x,), weights)
        results = run()
        yield _Call(part.name, run, results)
        x = results[0]
        if index == 0:
            inputs = inputs._replace(embeddings=x)


def _compare_two_batches(model: GPT, sublayers: Container[int] | None, time: int) -> None:
    """Run two batches that begin alike, and differ from some position on and in all their targets."""
    vocab = model.config.vocab_size
    ids, targets, draws = (random_ids(model.config, 3, time, key) for key in ("ids", "targets", "changes"))
    shared = torch.arange(time) < torch.tensor([[1], [time // 2 - 1], [time - 1]])
    shifts = 1 + draws % max(vocab - 1, 1)
    other_ids = ids.where(shared, (ids + shifts) % vocab)
    other_targets = (targets + shifts) % vocab

    parts = {}
    for index, (name, module) in enumerate(parts_of(model, can_cut)):
        is_wanted = sublayers is None or index in sublayers or name in ("embedding", "head")
        if module is not None and is_wanted:
            parts[index] = _Part(model, name, module)
    try:
        first = list(_calls(model, parts, ids, targets))
        second = list(_calls(model, parts, other_ids, other_targets))
        for one, other in zip(first, second, strict=True):
            again = one.repeat()  # by now the parts before it have run the second batch
            if len(again) != len(one.results) or not all(map(_close, again, one.results)):
                raise UserError(
                    f"{one.name} depends on more than its arguments and its own state, such as what another "
                    f"layer or a hook has kept. Under a pipeline that is another micro-batch's. {_IN_ARGUMENTS}"
                )
            output = one.results[0]
            other_output = other.repeat()[0]
            must_be_causal = model.causal and not one.is_loss and output.shape[:2] == ids.shape
            if must_be_causal and not _close(output[shared], other_output[shared]):
                raise _not_causal(one.name)
    finally:
        for part in parts.values():
            part.undo()


def _not_causal(name: str) -> UserError:
    return UserError(
        f"{name} is not causal: its output depends on later tokens or on the targets, so its losses would be false. "
        "Make it look only back. If that is meant, set model.causal = False."
    )


def _close(found: Tensor, expected: Tensor) -> bool:
    """Equal up to rounding, which may change with the other rows of a matmul."""
    rms = expected.nan_to_num(0, 0, 0).float().square().mean().sqrt().item()
    return found.shape == expected.shape and torch.allclose(found, expected, rtol=1e-4, atol=1e-4 * rms, equal_nan=True)
