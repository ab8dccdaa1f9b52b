"""What the stores of text and of conversations share: a folder of flat arrays with a JSON manifest.

The field names of manifests are stored formats.
"""

import hashlib
import json
import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np

from argonne.console import warn
from argonne.data.store.cache import digest_of, load_or_build
from argonne.data.store.checksums import (
    DAMAGED,
    CheckedArray,
    damaged,
    in_pieces,
    read_blocks,
    sha256_of,
    write_checksums,
)
from argonne.data.tokenizer import HF_SETTINGS
from argonne.errors import UserError
from argonne.files import publish, read_json, remove, sync, write_text
from argonne.ownership import remove_temporaries
from argonne.records import from_dict

T = TypeVar("T")
ManifestT = TypeVar("ManifestT", bound="Manifest")
StoreT = TypeVar("StoreT", bound="IndexedStore[Any]")
Arrays = dict[str, tuple[np.dtype, int]]  # each file's dtype and length

FORMAT = 1  # in cache keys, and the version of each file that has none of its own
CHECK_WHOLE_BYTES = 256_000_000  # a larger array is checked a block at a time, as it is read
FILES = "files.json"  # the name of each file that was read, and the token or conversation at which it starts
PROGRESS = "progress.json"  # in an unfinished store that can be resumed


class Manifest(Protocol):
    id_type: str

    def arrays(self) -> Arrays: ...


class IndexedStore(Generic[ManifestT]):
    """A folder of flat binary arrays and a JSON manifest. Opening it reads only the manifest and the files' sizes."""

    subfolder: ClassVar[str]  # of the cache
    manifest_name: ClassVar[str]
    manifest_type: type[ManifestT]
    version: ClassVar[int] = FORMAT

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self.manifest = read_versioned(self.folder / self.manifest_name, self.manifest_type, self.version)
        if self.manifest.id_type not in ("<u2", "<u4"):
            raise damaged(self.folder / self.manifest_name, f"ids of type {self.manifest.id_type}")
        for name, (dtype, length) in self.manifest.arrays().items():
            require_size(self.folder / name, length * dtype.itemsize)

    def memmap(self, name: str) -> np.ndarray:
        dtype, length = self.manifest.arrays()[name]
        return np.asarray(np.memmap(self.folder / name, dtype, "r") if length else [], dtype)

    @cached_property
    def files(self) -> dict[str, list]:
        """The "names" of the files that were read, and their "starts". The stores of earlier releases have none."""
        return read_json(self.folder / FILES) or {"names": [None], "starts": [0]}

    def file_at(self, index: int) -> str | None:
        return self.files["names"][bisect_right(self.files["starts"], index) - 1]

    @classmethod
    def verified(cls: type[StoreT], folder: str | Path) -> StoreT:
        """Open a store, and compare its small files with their checksums. Once damage was found, compare them all."""
        store = cls(folder)
        mark = store.folder / DAMAGED
        store._verify(math.inf if mark.exists() else CHECK_WHOLE_BYTES)
        with suppress(OSError):
            mark.unlink()
        return store

    def _verify(self, most_bytes: float) -> None:
        for name in self.manifest.arrays():
            array = CheckedArray(self.folder / name, np.dtype("u1"))
            if array.nbytes <= most_bytes:
                deque(in_pieces(array), 0)

    @classmethod
    def place(cls, cache: Path, key: list) -> Path:
        return cache / cls.subfolder / digest_of([FORMAT, *key])[:24]

    @classmethod
    def cached(cls: type[StoreT], cache: Path, key: list, write: Callable[[Path], Manifest]) -> StoreT:
        """Open the cache's store for `key`. If there is none, `write` fills a folder and returns its manifest."""
        folder = cls.place(cache, key)
        unfinished = folder.with_suffix(".partial")

        def build() -> None:
            if folder.exists():
                warn(f"the store {folder} is damaged, and will be rebuilt")
            unfinished.mkdir(exist_ok=True)
            remove_temporaries(unfinished, names=".+")
            try:
                manifest = write(unfinished)
                write_versioned(unfinished / cls.manifest_name, manifest, cls.version)
                for path in unfinished.glob("*.bin"):
                    write_checksums(path)
                remove(unfinished / PROGRESS)
                publish(unfinished, folder)
            finally:
                if not (unfinished / PROGRESS).exists():
                    remove(unfinished)

        return load_or_build(folder, cls.verified, build)


class StoreWriter:
    """Appends to a store's arrays. It first truncates each file to its length in `arrays`."""

    def __init__(self, folder: Path, arrays: Arrays) -> None:
        self._folder = folder
        self.arrays = arrays
        for name, (dtype, length) in arrays.items():
            with (folder / name).open("ab") as file:
                file.truncate(length * dtype.itemsize)

    def append(self, name: str, values: Any) -> None:
        dtype, _ = self.arrays[name]
        with (self._folder / name).open("ab") as file:
            file.write(np.asarray(values, dtype).tobytes())

    def combined_sha256(self) -> str:
        """One hash of all the arrays."""
        digests = "".join(sha256_of(read_blocks(self._folder / name)) for name in self.arrays)
        return hashlib.sha256(bytes.fromhex(digests)).hexdigest()

    def save_progress(self, progress: Any) -> None:
        """Sync the arrays, and then record how far they go."""
        for name in self.arrays:
            sync(self._folder / name)
        write_versioned(self._folder / PROGRESS, progress)


def require_size(path: Path, size: int) -> None:
    if not path.is_file():
        raise damaged(path, "it is missing")
    found = path.stat().st_size
    if found != size:
        raise damaged(path, f"it has {found} bytes, not {size}")


def write_versioned(path: Path, value: Any, version: int = FORMAT) -> None:
    """Write a dataclass as JSON, with the format's version. A tokenizer's `HF_SETTINGS` have files of their own."""
    values = {name: item for name, item in asdict(value).items() if name not in HF_SETTINGS}
    write_text(path, json.dumps({"format": version, **values}) + "\n")


def read_versioned(path: Path, cls: type[T], newest: int = FORMAT) -> T:
    try:
        values = json.loads(path.read_bytes())
        version = values.pop("format")
        if version <= newest:
            return from_dict(cls, values)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(path, error) from error
    raise UserError(f"{path} has format {version}, and this Argonne reads up to {newest}. Upgrade Argonne.")
