"""Decoding with a CUDA graph and a static KV cache, since kernel launches dominate a token's time on a GPU."""

import copy

import torch
from torch import Tensor, nn

from argonne.console import warn
from argonne.errors import first_line
from argonne.inference.generate import Forward
from argonne.kernels import cuda_graph
from argonne.model import gpt
from argonne.model.build import EDITS
from argonne.model.gpt import GPT
from argonne.model.kv_cache import KVCache
from argonne.model.masks import dense_mask
from argonne.model.parts import is_stock

_MIN_TOKENS_TO_CAPTURE = 8  # still to generate; a capture takes about as long as three tokens


def can_capture(model: GPT) -> bool:
    """Whether the model is all stock modules. A replay would not run a hook, or the Python in a user's module."""
    _, *modules = model.modules()
    ours = {each.__module__ for each in (GPT, *EDITS.values(), nn.Linear, nn.Embedding, nn.Dropout)}
    others = nn.ModuleList, nn.GELU
    return all(is_stock(m, type(m)) and (type(m).__module__ in ours or type(m) in others) for m in modules)


class _StaticCache(KVCache):
    """A view of a filled cache with fixed shapes: it writes at an index on the device, and returns its whole length."""

    def __init__(self, cache: KVCache, index: Tensor) -> None:
        vars(self).update(vars(cache), length=0)
        self._index = index

    def extend(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return self.keys[layer].index_copy_(2, self._index, key), self.values[layer].index_copy_(2, self._index, value)


class _DecodeStep:
    """The model's forward pass for one new token of each sequence, captured for one cache."""

    def __init__(self, model: GPT, ids: Tensor, positions: Tensor, cache: KVCache) -> None:
        self.cache = cache
        self._ids = ids.clone()
        self._positions = positions.clone()
        self._index = torch.full((1,), cache.length, device=ids.device)
        static = copy.copy(model)
        static_cache = _StaticCache(cache, self._index)

        def static_mask(positions: Tensor, packed: bool, _: KVCache, window: int | None) -> Tensor:
            return dense_mask(gpt.is_visible, self._index, cache.capacity, positions, window)

        def next_logits() -> Tensor:
            x, _ = static.hidden_states(self._ids, None, self._positions, static_cache)
            return static.head(x)[:, -1]

        vars(static)["attention_mask"] = static_mask
        states = {owner: state.clone() for owner, state in cache.states.items()}
        with cuda_graph.warm_up():
            next_logits()
        for owner, state in states.items():  # the first replay runs the same token again
            cache.states[owner].copy_(state)
        with cuda_graph.capture() as self._graph:
            self._logits = next_logits()

    def __call__(self, ids: Tensor, positions: Tensor) -> Tensor:
        self._ids.copy_(ids)
        self._positions.copy_(positions)
        self._index.fill_(self.cache.length)
        self._graph.replay()
        return self._logits.clone()


def graphed_forward(model: GPT, eager: Forward) -> Forward:
    """A `forward` that replays a graph for each new token, and leaves prompts to `eager`."""
    step: _DecodeStep | None = None
    failed = False

    def forward(ids: Tensor, positions: Tensor | None, cache: KVCache) -> Tensor:
        nonlocal step, failed
        if failed or cache.length == 0 or ids.shape[1] > 1:
            return eager(ids, positions, cache)
        filled = torch.full_like(ids, cache.length) if positions is None else positions
        if step is None or step.cache is not cache:
            if cache.capacity - cache.length < _MIN_TOKENS_TO_CAPTURE:
                return eager(ids, positions, cache)
            step = None  # free the old graph first: freed after the new capture, it would free the workspace too
            try:
                step = _DecodeStep(model, ids, filled, cache)
            except RuntimeError as error:
                warn(f"generating goes on without a CUDA graph: {first_line(error)}")
                failed = True
                return eager(ids, positions, cache)
        return step(ids, filled)

    return forward
