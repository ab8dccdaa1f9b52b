"""The cache that runs share: content hashes for its keys, and a lock so that each entry is built once."""

import hashlib
import io
import json
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast
from zipfile import BadZipFile

import numpy as np
from numpy.typing import ArrayLike

from argonne.console import log, log_if_large
from argonne.data.readers.base import File, format_of, open_raw
from argonne.data.store.checksums import sha256_of
from argonne.errors import UserError
from argonne.files import atomic, is_disk_full, read_json, write_text

T = TypeVar("T")
Stamps = dict[Path, list[int]]

HASH_WHOLE_BYTES = 256_000_000

_BLOCK = 1 << 16
_SETTLED_S = 2  # a newer file could change without changing its time, on a coarse file system


def load_or_build(path: Path, load: Callable[[Path], T], build: Callable[[], None]) -> T:
    """Load a cache entry, building it first if `load` raises a UserError. Other runs wait for the one that builds."""
    with suppress(UserError):
        return load(path)
    from filelock import FileLock, Timeout  # slow to import

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(f"{path}.lock")
        try:
            acquired = lock.acquire(timeout=1)
        except Timeout:
            log(f"waiting for another run that is writing {path}")
            acquired = lock.acquire()
        with acquired:
            with suppress(UserError):
                return load(path)
            build()
            return load(path)
    except OSError as error:
        fix = "Free some space and run the command again, or choose" if is_disk_full(error) else "Choose"
        raise UserError(f"{path} can't be written: {error.strerror}. {fix} another --cache-dir.") from error


def cached_array(folder: Path, key: Any, compute: Callable[[], ArrayLike]) -> np.ndarray:
    """The array that `folder` has for `key`. It is computed if it is missing or damaged."""
    path = cached_arrays(folder, {"array": key}, lambda: {"array": compute()})
    return load_arrays(path)["array"]


def cached_arrays(folder: Path, key: Any, compute: Callable[[], dict[str, Any]]) -> Path:
    """The file in `folder` with the arrays for `key`. They are computed if it is missing or damaged."""

    def build() -> None:
        with atomic(path) as temporary, temporary.open("wb") as file:
            np.savez(file, **compute())

    path = folder / digest_of(key)[:24]
    load_or_build(path, load_arrays, build)
    return path


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            return dict(np.load(file))  # the zip's CRCs are checked
    except (OSError, ValueError, EOFError, BadZipFile) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Run the command again.") from error


def digest_of(value: Any) -> str:
    """The SHA-256 of a JSON-serializable value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def stamps_of(files: Iterable[File]) -> Stamps:
    """The sizes and times of local files. Take them before hashing, and `require_unchanged` after reading."""
    return {file: _stamp(file) for file in files if isinstance(file, Path)}


def require_unchanged(stamps: Stamps) -> None:
    """What was read may be kept only under its own hash."""
    for file, stamp in stamps.items():
        if _stamp(file) != stamp:
            raise UserError(f"{file} changed while it was being read. Run the command again once it is complete.")


def _stamp(file: Path) -> list[int]:
    state = file.stat()
    return [state.st_size, state.st_mtime_ns, state.st_ctime_ns]


def fingerprint_files(files: Sequence[File], cache: Path) -> str:
    """One hash of the files, in order."""
    return digest_of(hash_files(files, cache))


def hash_files(local_files: Sequence[File], cache: Path) -> list[tuple[str, str]]:
    """Each file's format, and the hash of its bytes. A file is read again only if its size or timestamps change."""
    files = cast(Sequence[Path], local_files)  # only a stream has remote files
    memo_path = cache / "hashes" / f"{digest_of(str(files[0].resolve().parent))[:32]}.json"
    memo = {}  # by path: [size, mtime, ctime, hash]
    with suppress(UserError):  # the files are simply hashed again
        memo = read_json(memo_path)
    stamps = stamps_of(files)
    names = {file: str(file.absolute()) for file in files}
    unknown = [file for file in stamps if memo.get(names[file], [])[:-1] != stamps[file]]
    if unknown:
        log_if_large("hashing the data, to look it up in the cache", sum(stamps[file][0] for file in unknown))
        settled_ns = (time.time() - _SETTLED_S) * 1e9
        with ThreadPoolExecutor() as pool:
            for file, digest in zip(unknown, pool.map(_hash_whole, unknown), strict=True):
                memo[names[file]] = [*stamps[file], digest]
        settled = {name: entry for name, entry in memo.items() if entry[1] < settled_ns}
        with suppress(OSError):  # a read-only cache is still usable
            memo_path.parent.mkdir(parents=True, exist_ok=True)
            write_text(memo_path, json.dumps(settled))
    return [(format_of(file), memo[names[file]][-1]) for file in files]


def fingerprint_quickly(files: Sequence[File], cache: Path) -> str:
    """Like `fingerprint_files`, but hash only the size and three blocks of large data, and a remote file's URL."""
    sizes = [file.stat().st_size for file in files if isinstance(file, Path)]
    if len(sizes) == len(files) and sum(sizes) <= HASH_WHOLE_BYTES:
        return fingerprint_files(files, cache)
    with ThreadPoolExecutor() as pool:
        return digest_of(list(pool.map(_format_and_sample, files)))


def _hash_whole(file: Path) -> str:
    with open_raw(file) as raw:
        return sha256_of(iter(lambda: raw.read(1 << 20), b""))


def _format_and_sample(file: File) -> tuple[str, str]:
    if not isinstance(file, Path):
        return format_of(file), file  # it includes the commit
    with open_raw(file) as raw:
        size = raw.seek(0, io.SEEK_END)
        digest = hashlib.sha256(str(size).encode())
        last = max(0, size - _BLOCK)
        for offset in (0, last // 2, last):
            raw.seek(offset)
            digest.update(raw.read(_BLOCK))
    return format_of(file), digest.hexdigest()
