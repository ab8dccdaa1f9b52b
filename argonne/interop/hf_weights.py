"""Hugging Face weight files: opening them lazily, checking them, and converting their tensors to ours and back."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache, partial
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from argonne.console import first_few
from argonne.errors import UserError
from argonne.files import read_json
from argonne.interop.families import hf_groups, hf_name, is_transposed, text_tensors
from argonne.interop.saved_model import LazyWeights
from argonne.model.config import EMBEDDING, ArgonneConfig

SAFETENSORS_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*.safetensors")
PICKLE_FILES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*.bin")

_FLOATS = ("F16", "BF16", "F32", "F64", "torch.float16", "torch.bfloat16", "torch.float32", "torch.float64")
# Causal masks and rotary tables, which older versions of transformers saved.
_BUFFERS = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")


class LazyTensor(NamedTuple):
    """A tensor's shape and dtype, and a function that reads it from its file."""

    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], Tensor]


class Source(NamedTuple):
    """Where one of Hugging Face's tensors comes from."""

    names: list[str]  # the parameters of ours that it concatenates
    shape: tuple[int, ...]
    expert: int | None = None  # its index in our stack of experts


def hf_sources(config: ArgonneConfig) -> dict[str, Source]:
    sources: dict[str, Source] = {}
    shapes = config.parameter_shapes()
    for theirs, names in hf_groups(config).items():
        rows, *rest = shapes[names[0]]
        if "*" in theirs:
            sources |= {theirs.replace("*", str(expert)): Source(names, tuple(rest), expert) for expert in range(rows)}
        elif is_transposed(config, names[0]):
            sources[theirs] = Source(names, (*rest, rows * len(names)))
        else:
            sources[theirs] = Source(names, (rows * len(names), *rest))
    return sources


def to_hf_weights(config: ArgonneConfig, weights: Mapping[str, Tensor]) -> LazyWeights:
    """Copies of our weights under Hugging Face's names. For GPT-2, q, k and v are joined, and matrices transposed."""
    sources = hf_sources(config)
    read_stack = lru_cache(1)(weights.__getitem__)

    def read(theirs: str) -> Tensor:
        names, _, expert = sources[theirs]
        if expert is not None:
            return read_stack(names[0])[expert].clone()
        joined = torch.cat([weights[name] for name in names])
        return joined.T.contiguous() if is_transposed(config, names[0]) else joined

    return LazyWeights.of(read, sources)


def from_hf_weights(config: ArgonneConfig, stored: Mapping[str, LazyTensor], where: Path) -> LazyWeights:
    """The inverse of `to_hf_weights`. Checks every name and shape first."""
    tensors = {strip_wrappers(name): tensor for name, tensor in stored.items() if not _BUFFERS.fullmatch(name)}
    tensors = text_tensors(tensors)
    prefix = "transformer." if config.classic else "model."
    if not any(name.startswith(prefix) for name in tensors):  # it was saved without its head
        tensors = {name if name == "lm_head.weight" else prefix + name: tensor for name, tensor in tensors.items()}
    if config.tie_embeddings and not merge_duplicate(tensors, "lm_head.weight", hf_name(config, EMBEDDING)):
        raise UserError(
            f"config.json in {where} ties the head to the embedding, but the two differ. "
            'Set "tie_word_embeddings": false.'
        )
    tensors = dict(chain.from_iterable(map(_unstacked, tensors.items())))
    sources = hf_sources(config)
    check_weights(tensors, {theirs: source.shape for theirs, source in sources.items()}, where)

    def read(name: str) -> Tensor:
        theirs = hf_name(config, name)
        if "*" in theirs:
            return torch.stack([tensors[theirs.replace("*", str(expert))].read() for expert in range(config.n_experts)])
        joined = tensors[theirs].read()
        if is_transposed(config, name):
            joined = joined.T
        names = sources[theirs].names
        return joined.chunk(len(names))[names.index(name)].contiguous()

    return LazyWeights.of(read, config.parameter_shapes())


def _unstacked(item: tuple[str, LazyTensor]) -> Iterator[tuple[str, LazyTensor]]:
    """transformers 5 holds a layer's experts in two stacks, and saves those with `save_original_format=False`."""
    name, stack = item
    match = re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)
    if not match or len(stack.shape) != 3:
        yield item
        return
    parts = match[2].split("_")
    experts, rows, columns = stack.shape
    shape = (rows // len(parts), columns)

    def read(expert: int, index: int) -> Tensor:
        return stack.read()[expert].chunk(len(parts))[index]

    for expert, (index, part) in product(range(experts), enumerate(parts)):
        yield f"{match[1]}.{expert}.{part}_proj.weight", LazyTensor(shape, stack.dtype, partial(read, expert, index))


def find_weights(folder: Path) -> Path | None:
    """The folder's weight file or index, in the order that transformers prefers them."""
    names = (*SAFETENSORS_FILES[:2], *PICKLE_FILES[:2])
    return next((folder / name for name in names if (folder / name).is_file()), None)


def open_weights(folder: Path) -> dict[str, LazyTensor]:
    """Every tensor of the folder's weight file or shards, unread."""
    if not (path := find_weights(folder)):
        raise UserError(
            f"{folder} has no weights: it needs model.safetensors, pytorch_model.bin, or an index of shards."
        )
    if path.suffix != ".json":
        return open_file(path)
    places = read_json(path).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(shard, str) for shard in places.values()):
        raise UserError(f"{path} needs a weight_map from tensors' names to files' names.")
    tensors: dict[str, LazyTensor] = {}
    for shard in sorted(set(places.values())):
        if Path(shard).name != shard:  # not resolved, since the Hub's cache is made of symlinks
            raise UserError(f"{path} names the shard {shard!r}, but a shard must be a file in the same folder.")
        if not (folder / shard).is_file():
            raise UserError(f"{path} names the shard {shard!r}, which is missing. Copy or download the model again.")
        found = open_file(folder / shard)
        if repeated := found.keys() & tensors.keys():
            raise UserError(f"{folder} has {min(repeated)} in more than one shard. Copy or download the model again.")
        tensors |= found
    return tensors


def load_pickle(path: Path) -> Any:
    """`torch.load` with `weights_only=True`, memory-mapped if the file's format allows."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the pickle protocol of files that aren't torch's
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is not a checkpoint that Argonne can load: it is damaged, or holds more than tensors and plain "
            "data. Such a pickle can run code. Give a checkpoint, a Hugging Face folder or a Hub id."
        ) from error
    except PermissionError as error:
        raise UserError(f"{path} can't be read: {error.strerror}.") from error
    except Exception as error:  # damaged bytes raise whatever the unpickler happens to trip over
        raise UserError(f"{path} is not a checkpoint, or is damaged or cut short. Copy it again.") from error


def from_state_dict(state: Any, path: Path) -> dict[str, LazyTensor]:
    if not isinstance(state, dict) or not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in state.items()):
        raise UserError(f"{path} is not a checkpoint: it doesn't hold a model's tensors by name.")
    return {name: LazyTensor(tuple(tensor.shape), str(tensor.dtype), tensor.detach) for name, tensor in state.items()}


def open_file(path: Path) -> dict[str, LazyTensor]:
    if path.suffix != ".safetensors":
        return from_state_dict(load_pickle(path), path)
    try:
        file = safe_open(path, framework="pt")  # held open, so it can still be read if the folder is overwritten
    except (SafetensorError, OSError) as error:
        raise UserError(
            f"{path} can't be read ({error}). It may be damaged, or a Git LFS pointer: copy or download it again."
        ) from error
    tensors = {}
    for name in file.keys():  # noqa: SIM118 (not a dict)
        part = file.get_slice(name)
        tensors[name] = LazyTensor(tuple(part.get_shape()), part.get_dtype(), partial(file.get_tensor, name))
    return tensors


def strip_wrappers(name: str) -> str:
    """Remove the prefixes that `torch.compile` and DistributedDataParallel add to a parameter's name."""
    return re.sub(r"\b(_orig_mod|module)\.", "", name)


def merge_duplicate(tensors: dict[str, LazyTensor], copy: str, name: str) -> bool:
    """Drop `copy`, or rename it to `name` if that is absent. Returns False if both exist and they differ."""
    if copy not in tensors:
        return True
    spare = tensors.pop(copy)
    if tensors.setdefault(name, spare) is spare:
        return True
    first = tensors[name].read()
    second = spare.read()
    return first.is_set_to(second) or torch.equal(first, second)


def check_weights(tensors: Mapping[str, LazyTensor], shapes: Mapping[str, tuple[int, ...]], where: Path) -> None:
    if mismatch := describe_mismatch(tensors, shapes):
        raise UserError(
            f"the weights in {where} don't match the model's config. {mismatch} "
            "Give a whole, unquantized language model with its own config."
        )


def describe_mismatch(tensors: Mapping[str, LazyTensor | Tensor], shapes: Mapping[str, tuple[int, ...]]) -> str:
    """A message that lists the missing, extra, misshapen and quantized tensors. Empty if `tensors` match `shapes`."""
    shared = [(name, tensors[name], shape) for name, shape in shapes.items() if name in tensors]
    faults: dict[str, Collection[str]] = {
        "missing": shapes.keys() - tensors.keys(),
        "not part of this architecture": tensors.keys() - shapes.keys(),
        "of another shape": [f"{n} {list(t.shape)}, not {list(shape)}" for n, t, shape in shared if t.shape != shape],
        "quantized": [f"{name} ({tensor.dtype})" for name, tensor, _ in shared if str(tensor.dtype) not in _FLOATS],
    }
    return " ".join(f"Tensors {fault}: {first_few(sorted(bad), 3, '; ')}." for fault, bad in faults.items() if bad)
