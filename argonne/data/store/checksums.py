"""A CRC-32 for each block of a store's file, so that checking costs in proportion to what is read."""

import hashlib
import os
import weakref
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from argonne.errors import UserError

BLOCK_BYTES = 1 << 15
CHECK_WHOLE_BYTES = 256_000_000  # a larger token file is checked a block at a time, as training reads it


def damaged(path: Path, cause: object) -> UserError:
    return UserError(
        f"{path} is truncated or damaged ({cause}). Copy the store again, or rerun the command that made it."
    )


def read_blocks(path: Path, size: int = 1 << 20) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(size):
            yield block


def sha256_of(*paths: Path) -> str:
    """The SHA-256 of the files, concatenated."""
    digest = hashlib.sha256()
    for path in paths:
        for block in read_blocks(path):
            digest.update(block)
    return digest.hexdigest()


def write_checksums(path: Path) -> None:
    crcs = map(zlib.crc32, read_blocks(path, BLOCK_BYTES))
    np.fromiter(crcs, "<u4").tofile(f"{path}.crc")


class CheckedArray:
    """An array on disk whose slices are compared with their checksums, if it has any.

    It reads with `pread`, since every page of a memory map that is touched stays resident.
    """

    def __init__(self, path: Path, dtype: np.dtype) -> None:
        self._path = path
        self._dtype = dtype
        self._per_block = BLOCK_BYTES // dtype.itemsize
        self._last_bad = Path(f"{path}.bad")
        self.nbytes = path.stat().st_size
        self._fd = os.open(path, os.O_RDONLY)  # held open, so that a run outlives a purge of its cache
        weakref.finalize(self, os.close, self._fd)
        self.crcs = np.empty(0)
        with suppress(FileNotFoundError, ValueError):  # they are missing or cut short
            self.crcs = np.asarray(np.memmap(f"{path}.crc", "<u4", "r", shape=-(-self.nbytes // BLOCK_BYTES)))

    def __len__(self) -> int:
        return self.nbytes // self._dtype.itemsize

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        blocks = range(start // self._per_block, -(-stop // self._per_block))
        values = np.frombuffer(b"".join(map(self._read_block, blocks)), self._dtype)
        return values[start % self._per_block :][: max(0, stop - start)].copy()

    def check_whole(self) -> None:
        for block in range(len(self.crcs)):
            self._read_block(block)

    def check_last_bad(self) -> None:
        """Check the block that was last found bad, if any, so that a cached store gets rebuilt."""
        if self._last_bad.is_file() and (start := self._last_bad.read_text()).isdigit():
            self._read_block(int(start) // self._per_block)

    def _read_block(self, block: int) -> bytes:
        offset = block * BLOCK_BYTES
        content = os.pread(self._fd, BLOCK_BYTES, offset)
        if len(content) < min(BLOCK_BYTES, self.nbytes - offset):
            raise damaged(self._path, "it shrank while it was being read")
        if block < len(self.crcs) and zlib.crc32(content) != self.crcs[block]:
            with suppress(OSError):  # in a read-only store, the block is found again when it is next read
                self._last_bad.write_text(str(block * self._per_block))
            raise damaged(self._path, f"the block at byte {offset} fails its checksum")
        return content
