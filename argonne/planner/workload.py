"""What a step has to compute: the model's parts with their parameter counts, the batch and the optimizer."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from argonne.model.config import EMBEDDING, ArgonneConfig
from argonne.model.tuning import Tuning

Kind = Literal["embedding", "attention", "mlp", "head"]


class Part(NamedTuple):
    """A part's parameter counts."""

    kind: Kind
    matrices: int  # the parameters in its matmuls
    trained_matrices: int
    parameters: int
    trained: int
    active: float  # multiply-adds with weights for each token; equals `matrices` in a stock dense model
    saved: float = 1.0  # its activations, as a multiple of the stock part's
    experts: int = 0  # how many of its parameters are in experts
    tables: int = 0  # and in a block's tables, which are looked up
    window: int | None = None  # of an attention

    @property
    def is_sublayer(self) -> bool:
        return self.kind in ("attention", "mlp")

    @property
    def trained_active(self) -> float:
        return self.active * self.trained_matrices / self.matrices if self.matrices else 0.0


@dataclass(frozen=True)
class EditedPart:
    shapes: dict[str, tuple[int, ...]]
    frozen: tuple[str, ...]
    extra_flops: float  # in the forward pass, for each token, beyond the stock part's
    saved: float
    tables: tuple[str, ...] = ()


@dataclass(frozen=True)
class EditedModel:
    """The parts of a model after a plugin's `edit_model`."""

    parts: tuple[EditedPart, ...]
    host_sync: str | None  # where it reads a tensor's value on the host, if it does
    sent_width: int  # the most elements for each token that a part passes on, with the embedding's if that is read


@dataclass(frozen=True)
class Workload:
    config: ArgonneConfig
    block_size: int
    batch_size: int
    optimizer: str = "adamw"
    tuning: Tuning = field(default_factory=Tuning)
    edit: EditedModel | None = None
    own_optimizer: bool = False  # a plugin's
    own_python: bool = False  # a plugin's code runs in each step, and the user has not asked for CUDA graphs anyway

    @cached_property
    def parts(self) -> list[Part]:
        """The parts, in the order that they run. A tied matrix counts in both the embedding and the head."""
        config, shapes = self.config, self.config.parameter_shapes()
        owned: dict[str, dict[str, tuple[int, ...]]] = {}
        for name, shape in shapes.items():
            words = name.split(".")
            owned.setdefault(".".join(words[: 3 if words[0] == "blocks" else 1]), {})[name] = shape
        if config.tie_embeddings:
            owned["head"][EMBEDDING] = shapes[EMBEDDING]
        if lora := self.tuning.lora:
            for target in lora.targets:
                for layer in range(config.n_layer):
                    adapters = {f"{target}.adapter.ab": (lora.rank, sum(config.linear_shapes()[target]))}
                    owned[f"blocks.{layer}.{target.partition('.')[0]}"] |= adapters
        for name in self.tuning.row_parameters(config).values():
            owned[name.partition(".")[0]][name] = (len(self.tuning.token_ids), config.n_embd)
        trains, tables = self.tuning.trains, config.value_tables
        parts = [_count(name.rpartition(".")[2], shapes, trains, tables) for name, shapes in owned.items()]
        for layer in range(config.n_layer):
            parts[2 * layer + 1] = parts[2 * layer + 1]._replace(window=config.window_of(layer))
        idle = config.idle_parameters // config.n_layer
        parts = [part._replace(active=part.active - idle) if part.experts else part for part in parts]
        return list(map(_edited, parts, self.edit.parts)) if self.edit else parts

    @cached_property
    def distinct_parts(self) -> list[Part]:
        """Most parts are alike, so costs are worked out for these alone."""
        return list(dict.fromkeys(self.parts))

    @cached_property
    def distinct_index(self) -> np.ndarray:
        """Each part's place in `distinct_parts`."""
        return np.array([self.distinct_parts.index(part) for part in self.parts])

    @cached_property
    def distinct_counts(self) -> np.ndarray:
        return np.bincount(self.distinct_index)

    @cached_property
    def muon_elements(self) -> int:
        return sum(part.trained_matrices for part in self.parts if uses_muon(self, part))

    @cached_property
    def matrix_sizes(self) -> list[int]:
        """The elements in each of a block's matrices."""
        return [math.prod(shape) for shape in self.config.linear_shapes().values()]

    @cached_property
    def parameter_count(self) -> int:
        if self.edit is None:
            return self.config.parameter_count
        twice = self.config.tie_embeddings * self.config.vocab_size * self.config.n_embd
        return sum(part.parameters for part in self.parts) - twice

    @cached_property
    def trained(self) -> int:
        twice = self.config.tie_embeddings and self.tuning.trains(EMBEDDING)
        return sum(part.trained for part in self.parts) - twice * self.config.vocab_size * self.config.n_embd

    @cached_property
    def flops_per_token(self) -> float:
        """Forward and backward FLOPs, with causal attention at half of the square, and no recomputation."""
        keys = sum(mean_keys(self.block_size, part.window) for part in self.parts if part.kind == "attention")
        attention = 12 * self.config.n_head * self.config.head_dim * keys
        return attention + sum(4 * part.active + 2 * part.trained_active for part in self.parts)


def mean_keys(time: int, window: int | None) -> float:
    """The keys that a query sees, on average."""
    width = min(window or time, time)
    return width * (1 - width / time / 2)


def _count(
    kind: str, shapes: dict[str, tuple[int, ...]], trains: Callable[[str], bool], tables: Collection[str]
) -> Part:
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    matrices = {name for name, shape in shapes.items() if len(shape) >= 2 and kind != "embedding"} - set(tables)
    trained = set(filter(trains, shapes))
    groups = (matrices, matrices & trained, shapes, trained, matrices)
    part = Part(kind, *(sum(sizes[name] for name in names) for names in groups))  # type: ignore[arg-type]
    experts = sum(size for name, size in sizes.items() if ".mlp.experts." in name)
    return part._replace(experts=experts, tables=sum(sizes.get(name, 0) for name in tables))


def _edited(stock: Part, edit: EditedPart) -> Part:
    part = _count(stock.kind, edit.shapes, lambda name: name not in edit.frozen, edit.tables)
    return part._replace(active=stock.active + edit.extra_flops / 2, saved=edit.saved, window=stock.window)


def uses_muon(work: Workload, part: Part) -> bool:
    return work.optimizer == "muon" and part.is_sublayer
