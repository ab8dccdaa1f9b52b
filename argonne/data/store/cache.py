"""The cache that runs share: content hashes for its keys, and a lock so that each entry is built once."""

import hashlib
import io
import json
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from argonne.console import log, log_if_large
from argonne.data.readers.base import File, format_of, open_raw
from argonne.errors import UserError
from argonne.files import atomic, is_disk_full, write_text

T = TypeVar("T")

HASH_WHOLE_BYTES = 256_000_000

_BLOCK = 1 << 16
_SETTLED_NS = 2 * 10**9  # a newer file could change without changing its time, on a coarse file system


def load_or_build(path: Path, load: Callable[[Path], T], build: Callable[[], None]) -> T:
    """Load a cache entry, building it first if `load` raises a UserError. Other runs wait for the one that builds."""
    with suppress(UserError):
        return load(path)
    from filelock import FileLock, Timeout  # slow to import

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_name(f"{path.name}.lock"))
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


def cached_file(folder: Path, key: Any, write: Callable[[Path], None]) -> Path:
    """The file in `folder` for `key`. If there is none, `write` makes it under another name first."""

    def find(path: Path) -> Path:
        if not path.is_file():
            raise UserError(f"{path} is missing")
        return path

    def build() -> None:
        with atomic(path) as temporary:
            write(temporary)

    return load_or_build(path := folder / digest_of(key)[:24], find, build)


def digest_of(value: Any) -> str:
    """The SHA-256 of a JSON-serializable value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def fingerprint_files(local_files: Sequence[File], cache: Path) -> str:
    """Hash each file's format and bytes, in order. A file is read again only if its size or timestamps change."""
    files = cast(Sequence[Path], local_files)  # only a stream has remote files
    memo_path = cache / "hashes" / f"{digest_of(str(files[0].resolve().parent))[:32]}.json"
    try:
        memo = json.loads(memo_path.read_bytes())
    except (OSError, ValueError):  # the files are simply hashed again
        memo = {}
    states = {file: file.stat() for file in files}
    stamps = {file: [state.st_size, state.st_mtime_ns, state.st_ctime_ns] for file, state in states.items()}
    names = {file: str(file.absolute()) for file in files}
    digests = {file: entry[-1] for file in files if (entry := memo.get(names[file], []))[:-1] == stamps[file]}
    unknown = [file for file in files if file not in digests]
    log_if_large("hashing the data, to look it up in the cache", sum(states[file].st_size for file in unknown))
    began = time.time_ns()
    with ThreadPoolExecutor() as pool:
        digests.update(zip(unknown, pool.map(_hash_whole, unknown), strict=True))
    if settled := [file for file in unknown if began - states[file].st_mtime_ns > _SETTLED_NS]:
        memo.update({names[file]: [*stamps[file], digests[file]] for file in settled})
        with suppress(OSError):  # a read-only cache is still usable
            memo_path.parent.mkdir(parents=True, exist_ok=True)
            write_text(memo_path, json.dumps(memo))
    return digest_of([(format_of(file), digests[file]) for file in files])


def fingerprint_quickly(files: Sequence[File], cache: Path) -> str:
    """Like `fingerprint_files`, but hash only the size and three blocks of large data, and a remote file's URL."""
    paths = [file for file in files if isinstance(file, Path)]
    if len(paths) == len(files) and sum(path.stat().st_size for path in paths) <= HASH_WHOLE_BYTES:
        return fingerprint_files(paths, cache)
    with ThreadPoolExecutor() as pool:
        return digest_of(list(zip(map(format_of, files), pool.map(_hash_blocks, files), strict=True)))


def _hash_whole(file: Path) -> str:
    digest = hashlib.sha256()
    with open_raw(file) as raw:
        while block := raw.read(16 * _BLOCK):
            digest.update(block)
    return digest.hexdigest()


def _hash_blocks(file: File) -> str:
    if not isinstance(file, Path):
        return file  # it includes the commit
    with open_raw(file) as raw:
        size = raw.seek(0, io.SEEK_END)
        digest = hashlib.sha256(str(size).encode())
        for offset in (0, max(0, (size - _BLOCK) // 2), max(0, size - _BLOCK)):
            raw.seek(offset)
            digest.update(raw.read(_BLOCK))
    return digest.hexdigest()
