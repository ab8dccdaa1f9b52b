"""Saving in the background. Each rank writes its own tensors, and rank 0 makes one checkpoint of them."""

import json
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from argonne.checkpoint.format import MANIFEST, Header, checkpoint_path, list_checkpoints
from argonne.checkpoint.load import Checkpoint, checksum, manifest_checksum
from argonne.checkpoint.parts import join_parts
from argonne.console import format_bytes
from argonne.errors import RunFailed
from argonne.files import TEMPORARY, atomic, free_space, publish, remove, sync
from argonne.oom import oom_message

T = TypeVar("T")
Tensors = Mapping[str, Tensor]


class Group(Protocol):
    @property
    def rank(self) -> int: ...

    def all_gather_object(self, value: T) -> list[T]: ...


class AsyncSaver:
    """Writes one checkpoint at a time, in a thread. Every rank makes the same calls, and only that thread uses `group`.

    `size` is a checkpoint's bytes, for the error on a full disk. `sharded` writes a folder in place of a .pth.
    """

    def __init__(self, out: Path, group: Group, size: int, sharded: bool) -> None:
        self._out = out
        self._group = group
        self._size = size
        self._sharded = sharded
        self.seconds = 0.0  # that the last save took, which every rank learns
        self._thread = ThreadPoolExecutor(1)
        self._saving: Future[None] = self._thread.submit(lambda: None)  # starts the thread while memory is plentiful

    def save(self, header: Header, weights: Tensors, optimizer: Tensors, on_written: Callable[[Path], None]) -> None:
        """Returns once the tensors are copied to the host. `on_written` is called later, on rank 0."""
        self.wait()
        began = time.monotonic()
        copied = False
        with suppress(RuntimeError, MemoryError):
            weights, optimizer = _on_host(weights), _on_host(optimizer)  # both or neither
            copied = True

        def write() -> None:
            path = self._write(header, weights, optimizer)
            self.seconds = time.monotonic() - began
            if self._group.rank == 0:
                on_written(path)

        self._saving = self._thread.submit(write)
        if not copied:  # there was no room, so training waits for the disk this once
            self.wait()

    def wait(self, timeout: float | None = None) -> None:
        """Wait for the save in progress, and raise its error if it failed."""
        self._saving.result(timeout)

    @property
    def busy(self) -> bool:
        return not self._saving.done()

    def _write(self, header: Header, weights: Tensors, optimizer: Tensors) -> Path:
        group = self._group
        path = checkpoint_path(self._out, header.step, self._sharded)
        parts = path.with_name(f".{path.name}.parts{TEMPORARY}")
        others_have_tensors = any(group.all_gather_object(bool(weights))[1:])
        checksums: dict[str, int] = {}
        if self._sharded or others_have_tensors:  # else rank 0 writes the .pth from memory
            with self._failing_together(path, parts):
                own = self._write_parts(parts, weights=weights, optimizer=optimizer)
            for other in group.all_gather_object(own):
                checksums |= other

        with self._failing_together(path, parts):
            if group.rank == 0 and self._sharded:
                _write_manifest(parts, header, checksums)
                publish(parts, path)
            elif group.rank == 0:
                if others_have_tensors:
                    weights, optimizer = join_parts([parts / name for name in checksums])
                _write_pth(path, header, weights, optimizer)
                remove(parts)
        return path

    def _write_parts(self, folder: Path, **tensors_by_kind: Tensors) -> dict[str, int]:
        folder.mkdir(exist_ok=True)
        checksums = {}
        for kind, tensors in tensors_by_kind.items():
            if tensors:
                path = folder / f"{kind}-{self._group.rank:05}.safetensors"
                save_file(dict(tensors), path)
                checksums[path.name] = 0
                if self._sharded:  # else it is only on its way into the .pth
                    sync(path)
                    checksums[path.name] = checksum(path)
        return checksums

    @contextmanager
    def _failing_together(self, path: Path, parts: Path) -> Iterator[None]:
        """A disk error on one rank is raised on all, once the parts are removed."""
        failure = None
        try:
            yield
        except (OSError, SafetensorError, RuntimeError) as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            if isinstance(cause, RuntimeError) and oom_message(cause):
                raise
            failure = getattr(cause, "strerror", None) or str(cause) or repr(cause)
        for reason in filter(None, self._group.all_gather_object(failure)):
            if self._group.rank == 0:
                remove(parts)
            self._group.all_gather_object(None)  # a barrier
            raise RunFailed(self._explain(path, reason))

    def _explain(self, path: Path, cause: str) -> str:
        older = ", ".join(path.name for path in list(list_checkpoints(self._out).values())[1:])
        unneeded = f" (a resume does not need {older})" if older else ""
        needed = self._size if self._sharded else 2 * self._size
        return (
            f"{path} could not be written ({cause}). Earlier checkpoints are intact. A save needs up to "
            f"{format_bytes(needed)}, and the disk shows {format_bytes(free_space(self._out))} free. "
            f"Free that much of the disk or the quota{unneeded}, then run the same command again."
        )


def copy_checkpoint(checkpoint: Checkpoint, header: Header, out: Path) -> Path:
    """Write the same tensors to another run's folder, under another header."""
    source = checkpoint.path
    path = checkpoint_path(out, header.step, sharded=source.is_dir())
    try:
        if source.is_dir():
            with atomic(path) as temporary:
                temporary.mkdir()
                for name in checkpoint.checksums:
                    shutil.copyfile(source / name, temporary / name)
                _write_manifest(temporary, header, checkpoint.checksums)
        else:
            _write_pth(path, header, checkpoint.weights, checkpoint.optimizer)
    except (OSError, RuntimeError) as error:
        raise RunFailed(f"{source} could not be copied to {out}: {error.__context__ or error}") from error
    return path


def _write_manifest(folder: Path, header: Header, checksums: dict[str, int]) -> None:
    manifest = header.as_stored() | {"files": checksums}
    (folder / MANIFEST).write_text(json.dumps(manifest | {"checksum": manifest_checksum(manifest)}))


def _on_host(tensors: Tensors) -> Tensors:
    """Copy the tensors to the CPU. From a GPU they go to pinned memory, which is faster and which torch reuses."""
    copies = {name: tensor.to("cpu", non_blocking=True, copy=True) for name, tensor in tensors.items()}
    if any(tensor.is_cuda for tensor in tensors.values()):
        torch.cuda.synchronize()
    return copies


def _write_pth(path: Path, header: Header, weights: Tensors, optimizer: Tensors) -> None:
    stored = {"weights": dict(weights), "optimizer": dict(optimizer), **header.as_stored()}
    with atomic(path) as temporary, temporary.open("wb") as file:  # through Python, so that errors keep their cause
        torch.save(stored, file)
