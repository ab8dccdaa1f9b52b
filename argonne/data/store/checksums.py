"""Arrays on disk with a CRC-32 for each block, so that checking costs in proportion to what is read."""

import hashlib
import os
import weakref
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np

from argonne.errors import UserError

BLOCK_BYTES = 1 << 15
OPEN_SHARDS = 16  # the others are opened for each read, since a process may open only so many files
DAMAGED = "damaged"  # an empty file, which has a large store checked whole when it is next opened

_PIECE = 1 << 19  # values


def damaged(path: Path, cause: object) -> UserError:
    return UserError(
        f"{path} is truncated or damaged ({cause}). Copy the store again, or rerun the command that made it."
    )


def mark_damaged(folder: Path) -> None:
    with suppress(OSError):  # in a read-only store, the damage is found again when it is next read
        (folder / DAMAGED).touch()


def read_blocks(path: Path, size: int = 1 << 20, offset: int = 0) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(offset)
        while block := file.read(size):
            yield block


def sha256_of(blocks: Iterable) -> str:
    """The SHA-256 of bytes or arrays, concatenated."""
    digest = hashlib.sha256()
    for block in blocks:
        digest.update(block)
    return digest.hexdigest()


def write_checksums(path: Path, offset: int = 0, checksums: Path | None = None) -> None:
    crcs = map(zlib.crc32, read_blocks(path, BLOCK_BYTES, offset))
    np.fromiter(crcs, "<u4").tofile(checksums or f"{path}.crc")


class CheckedArray:
    """An array on disk whose slices are compared with their checksums, if it has any.

    It reads with `pread`, since every page of a memory map that is touched stays resident. Its files are held open, so
    that a run outlives a purge of its cache.
    """

    def __init__(self, path: Path, dtype: np.dtype, offset: int = 0, checksums: Path | None = None) -> None:
        self._path = path
        self._dtype = dtype
        self._offset = offset
        self._checksums = checksums or Path(f"{path}.crc")
        try:
            self._fd = self._open(path)
        except FileNotFoundError:
            raise damaged(path, "it is missing") from None
        self.nbytes = os.fstat(self._fd).st_size - offset
        self._crc_fd = None
        with suppress(FileNotFoundError):
            self._crc_fd = self._open(self._checksums)

    def __len__(self) -> int:
        return self.nbytes // self._dtype.itemsize

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        first, skipped = divmod(start * self._dtype.itemsize, BLOCK_BYTES)
        blocks = range(first, -(-stop * self._dtype.itemsize // BLOCK_BYTES))
        content = b"".join(map(self._read_block, blocks))
        return np.frombuffer(content[skipped:], self._dtype, max(0, stop - start)).copy()

    def _open(self, path: Path) -> int:
        fd = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, fd)
        return fd

    def _read_block(self, block: int) -> bytes:
        start = block * BLOCK_BYTES
        content = os.pread(self._fd, BLOCK_BYTES, self._offset + start)
        if len(content) < min(BLOCK_BYTES, self.nbytes - start):
            raise damaged(self._path, "it shrank while it was being read")
        expected = self._crc_fd and os.pread(self._crc_fd, 4, 4 * block)
        if expected and expected != zlib.crc32(content).to_bytes(4, "little"):
            mark_damaged(self._checksums.parent)
            raise damaged(self._path, f"the block at byte {self._offset + start} fails its checksum")
        return content


@dataclass(frozen=True)
class TokenFile:
    """Where one shard's ids are. A path is absolute, or relative to the store's folder. Stored in store.json."""

    path: str
    dtype: str
    tokens: int
    offset: int = 0  # the bytes of another tool's header
    checksums: str = "tokens.bin.crc"

    @property
    def is_foreign(self) -> bool:
        return os.path.isabs(self.path)

    @property
    def size(self) -> int:
        return self.offset + self.tokens * np.dtype(self.dtype).itemsize

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """If another tool's file is not as it was, that is no damage to the store."""
        try:
            yield
        except UserError as error:
            if not self.is_foreign:
                raise
            raise UserError(
                f"{self.path} is read in place, and has changed or moved. Put it back as it was, or give --data the "
                "token files where they are now."
            ) from error


class ShardedArray:
    """The ids of a store's shards, as one array."""

    def __init__(self, folder: Path, shards: Sequence[TokenFile], dtype: str) -> None:
        self._folder = folder
        self._shards = shards
        self._dtype = dtype
        self._starts = list(accumulate((shard.tokens for shard in shards), initial=0))
        self._held = list(map(self._open, shards[:OPEN_SHARDS]))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        pieces = [np.empty(0, self._dtype)]
        while start < stop:
            index = bisect_right(self._starts, start) - 1
            first = self._starts[index]
            pieces.append(self._read(index, slice(start - first, stop - first)))
            start += len(pieces[-1])
        return np.concatenate(pieces, dtype=self._dtype, casting="unsafe")

    def _read(self, index: int, span: slice) -> np.ndarray:
        shard = self._shards[index]
        try:
            with shard.blamed():
                array = self._held[index] if index < OPEN_SHARDS else self._open(shard)
                if len(array) != shard.tokens:
                    raise damaged(self._folder / shard.path, "its size has changed")
                return array[span]
        except UserError:
            mark_damaged(self._folder)
            raise

    def _open(self, shard: TokenFile) -> CheckedArray:
        folder = self._folder
        return CheckedArray(folder / shard.path, np.dtype(shard.dtype), shard.offset, folder / shard.checksums)


def in_pieces(array: CheckedArray | ShardedArray) -> Iterator[np.ndarray]:
    return (array[start : start + _PIECE] for start in range(0, len(array), _PIECE))
