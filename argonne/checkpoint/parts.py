"""Reading tensors, or one rank's share of them, from the files that the ranks of any layout wrote."""

from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from argonne.checkpoint.format import split_suffix

Cut = Callable[[Tensor], Tensor]  # takes a whole tensor, and returns a view of a range along each of its dims


class _Piece(NamedTuple):
    file: Any
    key: str
    start: np.ndarray  # its corners in the whole tensor
    stop: np.ndarray


class JoinedParts(Mapping[str, Tensor]):
    """Whole tensors, read on access.

    A key in several files is concatenated on dim 0 in their order, and then keys with a `shard_suffix` on its dim.
    """

    def __init__(self, paths: list[Path]) -> None:
        self._files: dict[str, dict[str, list[Any]]] = {}  # by name, and then by key
        for path in paths:
            file = safe_open(path, "pt")
            for key in file.keys():  # noqa: SIM118 (not a dict)
                name, _, _ = split_suffix(key)
                self._files.setdefault(name, defaultdict(list))[key].append(file)

    def __getitem__(self, name: str) -> Tensor:
        return self.share(name, lambda whole: whole)

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def share(self, name: str, cut: Cut) -> Tensor:
        """`cut(self[name])`. The files are mapped, so only the bytes in that share are read."""
        pieces = self._pieces(name)
        first = pieces[0].file.get_tensor(pieces[0].key)
        if len(pieces) == 1:
            return cut(first)
        shape = np.max([piece.stop for piece in pieces], axis=0).tolist()
        wanted = cut(torch.empty(shape, device="meta"))
        share = first.new_empty(wanted.shape)
        if not share.numel():
            return share
        corner = np.array(np.unravel_index(int(wanted.storage_offset()), shape))
        for piece in pieces:
            start = np.maximum(piece.start, corner)
            stop = np.minimum(piece.stop, corner + wanted.shape)
            if (start < stop).all():
                overlap = piece.file.get_tensor(piece.key)[_box(start - piece.start, stop - piece.start)]
                share[_box(start - corner, stop - corner)] = overlap
        return share

    def _pieces(self, name: str) -> list[_Piece]:
        files = self._files[name]
        pieces: list[_Piece] = []
        for key in sorted(files, key=split_suffix):
            shapes = np.array([file.get_slice(key).get_shape() for file in files[key]], dtype=int)
            start = np.zeros_like(shapes[0])
            if pieces:
                _, dim, _ = split_suffix(key)
                start[dim] = pieces[-1].stop[dim]
            for file, shape in zip(files[key], shapes, strict=True):
                pieces.append(_Piece(file, key, start.copy(), start + shape))
                start[:1] += shape[:1]
        return pieces


def join_parts(files: list[Path]) -> tuple[JoinedParts, JoinedParts]:
    """The weights, and the optimizer's state."""
    weights = [path for path in files if path.name.startswith("weights")]
    optimizer = [path for path in files if not path.name.startswith("weights")]
    return JoinedParts(weights), JoinedParts(optimizer)


def read_share(tensors: Mapping[str, Tensor], name: str, cut: Cut) -> Tensor:
    """`cut(tensors[name])`, without joining the whole tensor if it is stored in parts."""
    if isinstance(tensors, ChainMap):
        tensors = next(source for source in tensors.maps if name in source)
    return tensors.share(name, cut) if isinstance(tensors, JoinedParts) else cut(tensors[name])


def _box(start: np.ndarray, stop: np.ndarray) -> tuple[slice, ...]:
    return tuple(map(slice, start.tolist(), stop.tolist()))
