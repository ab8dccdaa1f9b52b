"""Building a model on the meta device, and then giving storage and values to all of it or to one module at a time."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product, zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from argonne.errors import UserError
from argonne.model.config import EMBEDDING, HEAD, ArgonneConfig
from argonne.model.edit import Edit, apply_edit, seeded, stock_name, tied_names, training_only_names
from argonne.model.fast import make_fast
from argonne.model.gemma3 import make_gemma3
from argonne.model.gpt import GPT, Block, Embedding, Head
from argonne.model.lora import Adapter, LoRALinear, initial_adapter_value
from argonne.model.olmo import make_olmo
from argonne.model.parts import can_cut, named_tensors, parts_of
from argonne.model.quantization import QuantizedLinear
from argonne.model.smollm3 import make_smollm3
from argonne.model.token_rows import EmbeddingWithRows, LinearWithRows, TokenRows
from argonne.model.tuning import ROWS, Tuning

EDITS = {"fast": make_fast, "smollm3": make_smollm3, "olmo2": make_olmo, "olmo3": make_olmo, "gemma3": make_gemma3}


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
        return torch.full(shape, min(1.0, 192 / config.n_embd)) - config.design.norm_offset
    if name.endswith(("norm.weight", ".key_smear.weight")):
        return torch.ones(shape) - config.design.norm_offset
    ends_a_sublayer = name.endswith(("attention.output.weight", ".down.weight"))
    if name.endswith(("bias", ".smear.weight")) or (config.zero_init and ends_a_sublayer):
        return torch.zeros(shape)
    return torch.empty(shape).normal_(std=0.02, generator=generator)


class _SkipNormalInit(TorchFunctionMode):
    """On the meta device `nn.init.normal_` does nothing but import torch's compiler, which takes seconds."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.init.normal_:
            return kwargs["tensor"]
        return func(*args, **kwargs or {})


@contextmanager
def on_meta_device() -> Iterator[None]:
    with torch.device("meta"), _SkipNormalInit():
        yield


def apply_design(model: GPT) -> GPT:
    """gpt.py builds the other designs as `modern`, and this edits that. Call it after the constructor."""
    if model.config.arch in EDITS:
        EDITS[model.config.arch](model)
    return model


def stock_model(config: ArgonneConfig) -> GPT:
    """The design with no edit and no adapter, on the meta device."""
    with on_meta_device():
        return apply_design(GPT(config))


def init_added_tensors(model: GPT, seed: int) -> None:
    """Give a parameter or buffer that was added to gpt.py the value that its module's constructor gives it.

    The meta device forgets that value, so the block, embedding or head that holds it is built again on the CPU.
    """
    config = model.config
    added = named_tensors(model).keys() - {HEAD, *config.parameter_shapes()}
    constructors: dict[str, Any] = {"embedding": Embedding, "head": Head}
    for layer in range(config.n_layer):
        constructors[f"blocks.{layer}"] = partial(Block, layer=layer)
    for prefix, constructor in constructors.items():
        names = {name for name in added if name.startswith(f"{prefix}.")}
        if names:
            with seeded(seed_for(seed, prefix)), torch.device("cpu"):
                values = named_tensors(constructor(config), prefix)
            for name in names:
                owner, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(owner), attribute, values[name])
            added -= names
    if added:
        raise UserError(f"no pipeline stage would hold {min(added)}. Move it into the embedding, a block or the head.")


def edited_parts(model: GPT, ignored_hook: object = None) -> set[int]:
    """The indices of those `parts_of` the model that differ from the design's in a class, a hook or an attribute."""

    def describe(module: nn.Module) -> object:
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        attributes = {name: repr(value) for name, value in vars(module).items() if not name.startswith("_")}
        del attributes["training"]
        return type(module), attributes, any(hook is not ignored_hook for hook in hooks)

    def describe_parts(whole: GPT) -> Iterator[object]:
        for _, part in parts_of(whole, can_cut):
            yield None if part is None else list(map(describe, part.modules()))

    pairs = zip_longest(describe_parts(model), describe_parts(stock_model(model.config)))
    return {index for index, (found, expected) in enumerate(pairs) if found != expected}


def stored_tensors(model: GPT) -> dict[str, Tensor]:
    """The parameters and persistent buffers, each once. A tied head goes by the embedding's name, on any stage."""
    tied = tied_names(model)
    tensors = model.state_dict(keep_vars=True)
    first_names: dict[Tensor, str] = {}
    for name, tensor in tensors.items():
        if name in tied and tensors.get(tied[name], tensor) is tensor:  # unless the user has untied them since
            name = tied[name]
        first_names.setdefault(tensor, name)
    return {name: tensor for tensor, name in first_names.items()}


def saved_tensors(model: GPT) -> dict[str, Tensor]:
    """What a checkpoint holds of `stored_tensors`: all but a frozen `training_only` module's."""
    _, unsaved = training_only_names(model)
    return {name: tensor for name, tensor in stored_tensors(model).items() if name not in unsaved}


def table_names(model: GPT) -> set[str]:
    """The parameters whose rows are looked up, wherever in the model they lie."""
    modules = model.named_modules()
    return {f"{name}.weight" for name, module in modules if isinstance(module, nn.Embedding | nn.EmbeddingBag)}


def build_model(config: ArgonneConfig, tuning: Tuning, seed: int, edit: Edit | None = None) -> GPT:
    """A model on the meta device, with the adapters, frozen weights and quantized layers that `tuning` asks for."""
    model = stock_model(config)
    init_added_tensors(model, seed)
    if edit:
        apply_edit(model, edit, seed)
    _add_adapters(model, tuning)
    for name, parameter in model.named_parameters():
        if not tuning.trains(name):
            parameter.requires_grad_(False)
    for layer in model.blocks.modules():
        if tuning.quantize and isinstance(layer, nn.Linear) and not layer.weight.requires_grad:
            _convert(layer, QuantizedLinear, method=tuning.quantize)
    return model


def _add_adapters(model: GPT, tuning: Tuning) -> None:
    if tuning.lora:
        for block, target in product(model.blocks, tuning.lora.targets):
            layer: Any = block.get_submodule(target)
            _convert(layer, LoRALinear, adapter=Adapter(layer, tuning.lora))
    rows = {name: TokenRows(tuning.token_ids, model.config.n_embd) for name in tuning.row_parameters(model.config)}
    if EMBEDDING in rows:
        _convert(model.embedding.tokens, EmbeddingWithRows, adapter=rows[EMBEDDING])
    head = tied_names(model).get(HEAD, HEAD)
    if head in rows:
        _convert(model.head.output, LinearWithRows, adapter=rows[head])


def _convert(layer: nn.Module, new_class: type, **attributes: Any) -> None:
    """Change a layer's class in place, so that its parameters keep their names."""
    layer.__class__ = new_class
    for name, value in attributes.items():
        setattr(layer, name, value)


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
        own = {*module.parameters(), *module.buffers()}
        for name, parameter in self.model.named_parameters():
            if parameter not in own:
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
        for name, buffer in self.model.named_buffers():
            if buffer in own and name in self.weights:
                buffer.data = self.weights[name].clone()
        module.to(self.device)
        for layer in module.modules():
            if isinstance(layer, QuantizedLinear):
                layer.quantize()

    def stored_name(self, name: str) -> str:
        name = tied_names(self.model).get(name, name)
        if name in self.weights:
            return name
        return stock_name(self.model, name)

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
