"""Building a model on the meta device, and then giving storage and values to all of it or to one module at a time."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from argonne.errors import UserError
from argonne.model.config import EMBEDDING, HEAD, ArgonneConfig
from argonne.model.edit import Edit, apply_edit, named_tensors, parts_of, stock_name, tied_names, training_only_names
from argonne.model.fast import make_fast
from argonne.model.gpt import GPT, Block, Embedding, Head
from argonne.model.lora import LoRALinear, initial_adapter_value
from argonne.model.quantization import QuantizedLinear
from argonne.model.token_rows import EmbeddingWithRows, LinearWithRows, TokenRows
from argonne.model.tuning import ROWS, Tuning


def seed_for(*keys: object) -> int:
    """A seed that depends on the keys and on nothing else."""
    return int.from_bytes(hashlib.sha256(repr(keys).encode()).digest()[:7], "big")


def initial_value(config: ArgonneConfig, name: str, shape: torch.Size, seed: int) -> Tensor:
    """A stock parameter's initial value. It depends on the seed and the name alone, so every layout starts alike."""
    generator = torch.Generator().manual_seed(seed_for(seed, name))
    if ".adapter." in name:
        return initial_adapter_value(name, shape, generator)
    if name == "head.norm.weight" and config.small_head_init:
        # The first logits would grow with the width: under a tied head, a token's own is 0.02 times the width.
        return torch.full(shape, min(1.0, 192 / config.n_embd))
    if name.endswith(("norm.weight", ".key_smear.weight")):
        return torch.ones(shape)
    if name.endswith(("bias", ".smear.weight")) or (
        config.zero_init and name.endswith(("attention.output.weight", ".down.weight"))
    ):
        return torch.zeros(shape)
    return torch.empty(shape).normal_(std=0.02, generator=generator)


class _SkipNormalInit(TorchFunctionMode):
    """On the meta device `nn.init.normal_` does nothing but import torch's compiler, which takes seconds."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return kwargs["tensor"] if func is nn.init.normal_ else func(*args, **kwargs or {})


@contextmanager
def on_meta_device() -> Iterator[None]:
    with torch.device("meta"), _SkipNormalInit():
        yield


def apply_design(model: GPT) -> GPT:
    """gpt.py builds `fast` as `modern`, and this adds the rest. Call it on the meta device, after the constructor."""
    if model.config.arch == "fast":
        make_fast(model)
    return model


def init_added_tensors(model: GPT, seed: int) -> None:
    """Give a parameter or buffer that was added to gpt.py the value that its module's constructor gives it.

    The meta device forgets that value, so the block, embedding or head that holds it is built again on the CPU.
    """
    config, stock = model.config, {HEAD, *model.config.parameter_shapes()}
    constructors: dict[str, Callable[[], nn.Module]] = {"embedding": partial(Embedding, config)}
    constructors |= {f"blocks.{layer}": partial(Block, config, layer) for layer in range(config.n_layer)}
    constructors["head"] = partial(Head, config)
    added = [name for name in named_tensors(model) if name not in stock]
    if outside := [name for name in added if not name.startswith(("embedding.", "blocks.", "head."))]:
        raise UserError(f"no pipeline stage would hold {outside[0]}. Move it into the embedding, a block or the head.")
    for prefix, constructor in constructors.items():
        if names := [name for name in added if name.startswith(f"{prefix}.")]:
            with torch.random.fork_rng(devices=[]), torch.device("cpu"):
                torch.default_generator.manual_seed(seed_for(seed, prefix))
                values = named_tensors(constructor(), prefix)
            for name in names:
                owner, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(owner), attribute, values[name])


def edited_parts(model: GPT, ignored_hook: object = None) -> set[int]:
    """The indices of those `parts_of` the model that differ from the design's in a class, a hook or an attribute."""

    def describe(module: nn.Module) -> object:
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        attributes = {name: repr(value) for name, value in vars(module).items() if not name.startswith("_")}
        return type(module), [hook for hook in hooks if hook is not ignored_hook], attributes | {"training": None}

    def describe_parts(whole: GPT) -> list[object]:
        parts = [[] if part is None else list(map(describe, part.modules())) for _, part in parts_of(whole)]
        blocks = [describe(block) for block in whole.blocks for _ in range(2)]
        return list(zip(parts, [None, *blocks, None], strict=True))

    with on_meta_device():
        stock = describe_parts(apply_design(GPT(model.config)))
    pairs = zip_longest(describe_parts(model), stock)
    return {index for index, (found, expected) in enumerate(pairs) if found != expected}


def stored_tensors(model: GPT) -> dict[str, Tensor]:
    """The parameters and persistent buffers, each once. A tied head goes by the embedding's name, on any stage."""
    tied, tensors = tied_names(model), model.state_dict(keep_vars=True)
    first_names: dict[Tensor, str] = {}
    for name, tensor in tensors.items():
        is_still_tied = name in tied and tensors.get(tied[name], tensor) is tensor
        first_names.setdefault(tensor, tied[name] if is_still_tied else name)
    return {name: tensor for tensor, name in first_names.items()}


def saved_tensors(model: GPT) -> dict[str, Tensor]:
    """What a checkpoint holds of `stored_tensors`: all but a frozen `training_only` module's."""
    _, unsaved = training_only_names(model)
    return {name: tensor for name, tensor in stored_tensors(model).items() if name not in unsaved}


def table_names(model: GPT) -> set[str]:
    """The parameters whose rows are looked up, wherever in the model they lie."""
    tables = (name for name, module in model.named_modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
    return {f"{name}.weight" for name in tables}


def build_model(config: ArgonneConfig, tuning: Tuning, seed: int, edit: Edit | None = None) -> GPT:
    """A model on the meta device, with the adapters, frozen weights and quantized layers that `tuning` asks for."""
    with on_meta_device():
        model = apply_design(GPT(config))
    init_added_tensors(model, seed)
    if edit:
        apply_edit(model, edit, seed)
    if lora := tuning.lora:
        for block in model.blocks:
            for target in lora.targets:
                block.set_submodule(target, LoRALinear(block.get_submodule(target), lora))
    rows = {name: TokenRows(tuning.token_ids, config.n_embd) for name in tuning.row_parameters(config)}
    if EMBEDDING in rows:
        model.embedding.tokens = EmbeddingWithRows(model.embedding.tokens, rows[EMBEDDING])
    if head_rows := rows.get(EMBEDDING if config.tie_embeddings else HEAD):
        model.head.output = LinearWithRows(model.head.output, head_rows)
    for name, parameter in model.named_parameters():
        if not tuning.trains(name):
            parameter.requires_grad_(False)
    if tuning.quantize:
        for name, layer in list(model.blocks.named_modules()):
            if isinstance(layer, nn.Linear) and not layer.weight.requires_grad:
                model.blocks.set_submodule(name, QuantizedLinear(layer, tuning.quantize))
    return model


@dataclass(frozen=True)
class Materializer:
    """Gives storage to the modules of `model`, reading one stored tensor at a time.

    A parameter takes a copy of its tensor in `weights`, else the value that it has, else its `initial_value`.
    """

    model: GPT
    weights: Mapping[str, Tensor]
    seed: int
    device: torch.device
    dtype: torch.dtype = torch.float32
    frozen_dtype: torch.dtype = torch.float32  # of the matrices that don't train

    def __call__(self, module: nn.Module, unfilled: Collection[Tensor] = frozenset()) -> None:
        """The parameters in `unfilled` get storage alone."""
        wanted = {id(parameter) for parameter in module.parameters()}
        for name, parameter in self.model.named_parameters():
            if id(parameter) not in wanted:
                continue
            dtype = self.dtype if parameter.requires_grad or parameter.ndim < 2 else self.frozen_dtype
            if parameter in unfilled:
                value = torch.empty(parameter.shape, dtype=dtype, device=self.device)
            else:
                copy = self.is_stored(name)  # it may be mapped from a file that a live run is about to prune or replace
                value = self._value(name, parameter)
                value = value.to(self.device, dtype, copy=copy, memory_format=torch.contiguous_format)
            # Swapping keeps the object, and with it the tie between the embedding and the head.
            torch.utils.swap_tensors(parameter, nn.Parameter(value, parameter.requires_grad))
        wanted = {id(buffer) for buffer in module.buffers()}
        for name, buffer in self.model.named_buffers():
            if id(buffer) in wanted and name in self.weights:
                buffer.data = self.weights[name].clone()
        module.to(self.device)
        for layer in module.modules():
            if isinstance(layer, QuantizedLinear):
                layer.quantize()

    def stored_name(self, name: str) -> str:
        name = tied_names(self.model).get(name, name)
        return name if name in self.weights else stock_name(self.model, name)

    def is_stored(self, name: str) -> bool:
        return self.stored_name(name) in self.weights

    def is_drawn(self, name: str, parameter: Tensor) -> bool:
        return parameter.is_meta and not self.is_stored(name) and self.stored_name(name) not in ROWS.values()

    def draw(self, name: str, shape: torch.Size) -> Tensor:
        return initial_value(self.model.config, self.stored_name(name), shape, self.seed)

    def _value(self, name: str, parameter: nn.Parameter) -> Tensor:
        if self.is_drawn(name, parameter):
            return self.draw(name, parameter.shape)
        name = self.stored_name(name)
        if name in self.weights:
            value = self.weights[name].detach()
            require_shape(name, value, parameter.shape)
            return value
        for matrix, rows in ROWS.items():
            if rows == name:
                return self.weights[matrix][self.model.get_buffer(name.replace(".rows", ".ids")).cpu()]
        return parameter.detach()


def require_shape(name: str, stored: Tensor, shape: torch.Size) -> None:
    if stored.shape != shape:
        raise UserError(f"the stored {name} has shape {list(stored.shape)}, but this model needs {list(shape)}.")
