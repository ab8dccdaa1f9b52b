"""What every reader shares: file formats, decompression, records, and the count of skipped records."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from argonne.console import format_bytes, log, plural
from argonne.data.options import TOKEN_FORMATS, Format
from argonne.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

File = Path | str  # a local file, or a URL

_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines"), "jsonl"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    ".json": "json",
    ".csv": "csv",
}
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")

COLUMNAR = ("arrow", "parquet")  # an offset in these is a row's index
TABLES = (*COLUMNAR, "jsonl", "json", "csv", "tsv")
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}

MAX_RECORD_BYTES = 128_000_000

_MAX_NOTES = 10  # a folder of a thousand unusual files must not flood the log


class BadRow(Exception):
    """What is wrong with a row. The caller adds where it is."""


class ReadError(UserError):
    """A disk or network error, which may be worth a retry."""


def as_file(name: str) -> File:
    return name if "://" in name else Path(name)


def suffix_of(file: File) -> str:
    """The lower-case suffix, ignoring a compression suffix such as `.gz`."""
    name = PurePosixPath(str(file).lower())
    return (name.with_suffix("") if name.suffix in _COMPRESSED else name).suffix


def format_of(file: File, given: Format | None = None) -> Format:
    """--format if it is `given`, else what the suffix says. Token files count as text: `is_token_file` tells them."""
    if given and given not in TOKEN_FORMATS:
        return given
    return _FORMATS.get(suffix_of(file), "text")


@contextmanager
def open_raw(file: File) -> Iterator[BinaryIO]:
    """Open a file without decompressing it. Read and decompression errors become a UserError that names it."""
    try:
        with file.open("rb") if isinstance(file, Path) else _open_url(file) as raw:
            yield raw
    except (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise damaged(file, error) from error
    except OSError as error:
        if error.errno is None and isinstance(file, Path):  # raised by a decompressor, not by the OS
            raise damaged(file, error) from error
        raise ReadError(f"{file} could not be read: {error.strerror or error}") from error
    except Exception as error:
        if isinstance(file, Path) or isinstance(error, UserError):
            raise
        raise ReadError(f"{file} could not be read: {error!r}") from error  # each HTTP client has errors of its own


def _open_url(url: str) -> BinaryIO:
    import fsspec

    system, path = fsspec.core.url_to_fs(url)
    return system.open(path, "rb")


def damaged(file: File, cause: object) -> UserError:
    return UserError(f"{file} is truncated or damaged ({cause}). Copy or download it again.")


def stored_size(file: File) -> int:
    with open_raw(file) as raw:
        return raw.seek(0, io.SEEK_END)


def decompress(raw: BinaryIO, file: File) -> Any:
    """Wrap a file that was just opened in the decompressor that its first bytes call for, if any."""
    head = raw.read(16)
    raw.seek(0)
    if head.startswith(b"\x1f\x8b"):
        return gzip.open(raw)
    if head.startswith(b"\xfd7zXZ\0"):
        return lzma.open(raw)
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", head):
        return bz2.open(raw)
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", head):
        return zstd.open(raw, options={zstd.DecompressionParameter.window_log_max: 31})  # as `zstd --long=31` needs
    if len(head) < 10 and str(file).lower().endswith(_COMPRESSED):
        raise damaged(file, "it ends inside its header")
    return raw


def read_head(file: Path) -> bytes:
    """A file's first bytes, decompressed. What is not a regular file has none."""
    if not file.is_file():
        return b""
    with open_raw(file) as raw:
        return decompress(raw, file).read(4096)


@dataclass(slots=True)
class Record:
    """A row of a table, or a JSON value."""

    values: dict[str, Any]
    file: File
    offset: int  # with `number`, lets the reader resume at this record
    number: int  # its line or row number, from 1
    unit: str = "line"

    @property
    def where(self) -> str:
        return f"{self.file}, {self.unit} {self.number}"


def too_large(where: str) -> UserError:
    return UserError(
        f"{where}: a row may take at most {format_bytes(MAX_RECORD_BYTES)}. "
        "Split it, or save it as a text file, which may have any size."
    )


@dataclass
class SkipCounter:
    """Counts the records that a reader skips, and logs what it assumes about the input."""

    skip_bad_rows: bool = False
    quiet: bool = False  # for peeking at records that will be read again
    by_reason: Counter[str] = field(default_factory=Counter)
    notes: set[str] = field(default_factory=set)

    def bad_record(self, where: str, problem: str | Exception) -> None:
        problem = str(problem).rstrip(".")
        if not self.skip_bad_rows:
            raise UserError(f"{where}: {problem}. Repair the row, or pass --skip-bad-rows.")
        self.by_reason["broken"] += 1
        self.note(f"skipping {where}: {problem}")

    def note(self, message: str) -> None:
        """Log a message, unless it has been logged already."""
        if not self.quiet and message not in self.notes and len(self.notes) < _MAX_NOTES:
            self.notes.add(message)
            log(message)


def describe_skips(skipped: Mapping[str, int]) -> str:
    total = sum(skipped.values())
    return f"skipped {plural(total, 'row')}: {list_reasons(skipped)}" if total else "skipped nothing"


def list_reasons(skipped: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in sorted(skipped.items()))
