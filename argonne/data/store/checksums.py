"""A CRC-32 for each block of a store's file, so that checking costs in proportion to what is read."""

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

_CRC = np.dtype("<u4")


def damaged(path: Path, cause: object) -> UserError:
    return UserError(
        f"{path} is truncated or damaged ({cause}). Copy the store again, or rerun the command that made it."
    )


def write_checksums(path: Path) -> None:
    np.fromiter(_block_crcs(path), _CRC).tofile(f"{path}.crc")


def _block_crcs(path: Path) -> Iterator[int]:
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            yield zlib.crc32(block)


class CheckedArray:
    """An array on disk whose slices are compared with their checksums. Release 0.1.0's stores have none.

    It reads with `pread`, since every page of a memory map that is touched stays resident.
    """

    def __init__(self, path: Path, dtype: np.dtype) -> None:
        self._path, self._dtype, self._size = path, dtype, path.stat().st_size
        self._last_bad, self._per_block = Path(f"{path}.bad"), BLOCK_BYTES // dtype.itemsize
        self._fd = os.open(path, os.O_RDONLY)  # held open, so that a run outlives a purge of its cache
        weakref.finalize(self, os.close, self._fd)
        crcs, blocks = Path(f"{path}.crc"), -(-self._size // BLOCK_BYTES)
        self.has_checksums = blocks > 0 and crcs.is_file() and crcs.stat().st_size == blocks * _CRC.itemsize
        self._crcs = np.asarray(np.memmap(crcs, _CRC, "r")) if self.has_checksums else np.empty(0, _CRC)

    def __len__(self) -> int:
        return self._size // self._dtype.itemsize

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        values = np.frombuffer(b"".join(map(self._read_block, self._blocks(start, stop))), self._dtype)
        return values[start % self._per_block :][: max(0, stop - start)].copy()

    def check(self, whole: bool) -> None:
        """Check everything, or else only the block that was last found bad, so that a cached store gets rebuilt."""
        if whole:
            for block in self._blocks(0, len(self)) if self.has_checksums else ():
                self._read_block(block)
        elif self._last_bad.is_file() and (start := self._last_bad.read_text()).isdigit() and int(start) < len(self):
            self._read_block(int(start) // self._per_block)

    def _blocks(self, start: int, stop: int) -> range:
        return range(start // self._per_block, -(-stop // self._per_block))

    def _read_block(self, block: int) -> bytes:
        offset = block * BLOCK_BYTES
        content = os.pread(self._fd, BLOCK_BYTES, offset)
        if len(content) < min(BLOCK_BYTES, self._size - offset):
            raise damaged(self._path, "it shrank while it was being read")
        if self.has_checksums and zlib.crc32(content) != self._crcs[block]:
            with suppress(OSError):  # in a read-only store, the block is found again when it is next read
                self._last_bad.write_text(str(block * self._per_block))
            raise damaged(self._path, f"the block at byte {offset} fails its checksum")
        return content
