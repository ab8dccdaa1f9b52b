"""Other programs' weight files: opening them without reading them, and accounting for every tensor in them."""

import pickle
import warnings
import zipfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from argonne.errors import UserError
from argonne.files import read_json

SAFETENSORS_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*.safetensors")
PICKLE_FILES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*.bin")

_FLOATS = ("F16", "BF16", "F32", "F64", "torch.float16", "torch.bfloat16", "torch.float32", "torch.float64")


@dataclass(frozen=True)
class Stored:
    """A tensor that is still in its file."""

    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], Tensor]


def find_weights(folder: Path) -> Path | None:
    """The folder's weight file or index, in the order that transformers prefers them."""
    names = (*SAFETENSORS_FILES[:2], *PICKLE_FILES[:2])
    return next((folder / name for name in names if (folder / name).is_file()), None)


def open_weights(folder: Path) -> dict[str, Stored]:
    if not (path := find_weights(folder)):
        raise UserError(
            f"{folder} has no weights: it needs model.safetensors, pytorch_model.bin, or an index of shards."
        )
    if path.suffix != ".json":
        return _open_file(path)
    places = read_json(path).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(shard, str) for shard in places.values()):
        raise UserError(f"{path} needs a weight_map from tensors' names to files' names.")
    tensors: dict[str, Stored] = {}
    for shard in sorted(set(places.values())):
        if Path(shard).name != shard:  # by name, not by where it leads: the Hub's cache is made of links
            raise UserError(f"{path} names the shard {shard!r}, but a shard must be a file in the same folder.")
        if not (folder / shard).is_file():
            raise UserError(f"{path} names the shard {shard!r}, which is missing. Copy or download the model again.")
        found = _open_file(folder / shard)
        if repeated := found.keys() & tensors.keys():
            raise UserError(f"{folder} has {_some(repeated)} in more than one shard. Copy or download the model again.")
        tensors |= found
    return tensors


def load_pickle(path: Path) -> Any:
    """A file from `torch.save`, memory-mapped if its format allows. Only tensors and plain data are accepted."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the pickle protocol of files that aren't torch's
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is not a checkpoint of tensors and plain data. Other pickles can run code, so Argonne doesn't "
            "load them. Give a checkpoint, a Hugging Face folder or a Hub id."
        ) from error
    except PermissionError as error:
        raise UserError(f"{path} can't be read: {error.strerror}.") from error
    except Exception as error:  # damaged bytes raise whatever the unpickler happens to trip over
        raise UserError(f"{path} is not a checkpoint, or is damaged or cut short. Copy it again.") from error


def from_state_dict(state: Any, path: Path) -> dict[str, Stored]:
    if not isinstance(state, dict) or not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in state.items()):
        raise UserError(f"{path} is not a checkpoint: it doesn't hold a model's tensors by name.")
    return {name: Stored(tuple(tensor.shape), str(tensor.dtype), tensor.detach) for name, tensor in state.items()}


def _open_file(path: Path) -> dict[str, Stored]:
    if path.suffix != ".safetensors":
        return from_state_dict(load_pickle(path), path)
    try:
        file = safe_open(path, framework="pt")  # held open, so the model outlives its folder being written over
    except (SafetensorError, OSError) as error:
        raise UserError(
            f"{path} can't be read ({error}). It may be cut short, or a Git LFS pointer: copy or download it again."
        ) from error
    slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    return {
        name: Stored(tuple(part.get_shape()), part.get_dtype(), partial(file.get_tensor, name))
        for name, part in slices.items()
    }


def unwrapped(name: str) -> str:
    """A tensor's name without what `torch.compile` and data parallelism put in it."""
    return ".".join(part for part in name.split(".") if part not in ("_orig_mod", "module"))


def merge_copy(tensors: dict[str, Stored], copy: str, name: str) -> bool:
    """Fold the tensor `copy` into `name`, which it stands in for if need be. Returns whether the two agree."""
    if copy not in tensors:
        return True
    spare = tensors.pop(copy)
    if tensors.setdefault(name, spare) is spare:
        return True
    first, second = tensors[name].read(), spare.read()
    return first.shape == second.shape and (first.data_ptr() == second.data_ptr() or torch.equal(first, second))


def account_for(tensors: Mapping[str, Stored], shapes: Mapping[str, tuple[int, ...]], where: Path) -> None:
    """Check that `tensors` are exactly the floating-point weights that `shapes` lists."""
    faults = []
    if missing := shapes.keys() - tensors.keys():
        faults.append(f"missing: {_some(missing)}")
    if extra := tensors.keys() - shapes.keys():
        faults.append(f"not part of this network: {_some(extra)}")
    shared = {name: tensors[name] for name in shapes if name in tensors}
    if wrong := [f"{n} {list(t.shape)}, not {list(shapes[n])}" for n, t in shared.items() if t.shape != shapes[n]]:
        faults.append(f"of another shape: {_some(wrong)}")
    if packed := [f"{name} ({stored.dtype})" for name, stored in shared.items() if stored.dtype not in _FLOATS]:
        faults.append(f"quantized: {_some(packed)}")
    if faults:
        raise UserError(
            f"the weights in {where} don't match the model's settings. Tensors {'. Tensors '.join(faults)}. "
            "Give a whole, unquantized language model with its own config."
        )


def _some(names: Iterable[str]) -> str:
    names = sorted(names)
    return "; ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
