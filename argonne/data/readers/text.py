"""Reading a file as text, whatever its encoding and line endings."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import BinaryIO

from argonne.data.options import ReadOptions
from argonne.data.readers.base import MAX_RECORD_BYTES, File, SkipCounter, decompress, format_of, open_raw, too_large
from argonne.errors import UserError

BLOCK_BYTES = 1 << 18
SAMPLE_BYTES = 1 << 18

_MARGIN = 0.04  # of chardet's confidence; a few words fit several code pages, and Windows-1252 is the commonest
_UNFINISHED = re.compile(rb"(\r|[\xc0-\xff]|[\xe0-\xff][\x80-\xbf]|[\xf0-\xff][\x80-\xbf]{2})\Z")


def detect_encoding(sample: bytes) -> str | None:
    """The encoding of a file's first bytes, or None if they are binary. A few bad bytes don't rule out UTF-8."""
    text, length = codecs.utf_8_decode(sample, "ignore", len(sample) < SAMPLE_BYTES)
    bad = length - len(text.encode())
    good = len(text) - len(text.encode("ascii", "ignore"))
    if sample.startswith(codecs.BOM_UTF8) or (bad <= good and sample.count(0) <= 1 + len(sample) // 1000):
        return "utf-8"
    import chardet

    lines = sample if b"\0" in sample else b"\n".join(line for line in sample.splitlines() if not line.isascii())
    guesses = chardet.detect_all(lines, ignore_threshold=True, compat_names=False)
    close = [guess["encoding"] for guess in guesses if guess["confidence"] > guesses[0]["confidence"] - _MARGIN]
    return "cp1252" if "cp1252" in close else guesses[0]["encoding"]


def _lines_end_with_cr(text: str, file_format: str) -> bool:
    first, newline, _ = text.partition("\n")
    if "\r\n" in text or (newline and file_format == "text"):
        return False
    if file_format in ("csv", "tsv") and "\r" in first:  # cells may hold LF where rows end with CR
        return True
    return text.count("\r") > text.count("\n")


class TextFile:
    """A text file, open to be read once. Offsets count decompressed bytes, as UTF-8 unless they are Windows-1252."""

    def __init__(self, file: File, raw: BinaryIO, skips: SkipCounter, reading: ReadOptions) -> None:
        self.file = file
        self.skips = skips
        self.reading = reading
        self.format = format_of(file, reading.format)
        self._raw = raw
        self._stream = io.BufferedReader(decompress(raw, file), SAMPLE_BYTES)
        head = self._stream.peek()
        encoding = None
        if reading.encoding:
            encoding = codecs.lookup(reading.encoding).name
        elif not head.isascii() or b"\0" in head:
            encoding = self._detect(head)
        if encoding and encoding not in ("utf-8", "cp1252"):
            decoder = codecs.getincrementaldecoder(encoding)()
            self._recode(lambda data: decoder.decode(data, not data).encode())
            encoding = "utf-8"
            head = self._stream.peek()
        if encoding:
            self.encoding = encoding

        self.start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
        text = head[self.start :].decode(encoding or "ascii", "replace").lstrip("\ufeff")
        if _lines_end_with_cr(text, self.format):
            self._recode(lambda data: data.replace(b"\r", b"\n"))
            text = text.replace("\r", "\n")
        self.head = text.replace("\r\n", "\n")

    @cached_property
    def encoding(self) -> str:
        """A file that starts as ASCII is judged by its first other bytes, wherever the reading starts."""
        with open_raw(self.file) as raw:
            stream = decompress(raw, self.file)
            while (block := stream.read(SAMPLE_BYTES)) and block.isascii():
                pass
            return self._detect((block + stream.read(SAMPLE_BYTES)).replace(b"\0", b" "))

    def _detect(self, sample: bytes) -> str:
        if (encoding := detect_encoding(sample)) is None:
            raise UserError(f"{self.file} is not text. Unpack or export it, or give a table its usual suffix.")
        if encoding.startswith("utf"):
            return encoding
        if sample.decode(encoding, "replace") != sample.decode("cp1252", "replace"):
            raise UserError(f"{self.file} is not UTF-8. It looks like {encoding}: if so, pass --encoding {encoding}.")
        self.skips.note(f"{self.file} is not UTF-8: reading it as Windows-1252, unless --encoding names another")
        return "cp1252"

    def lines(self, offset: int, number: int) -> Iterator[tuple[str, int, int]]:
        """Yield (line, offset, line number), starting at `offset`."""
        offset = self._seek(offset)
        while data := self._stream.readline(MAX_RECORD_BYTES + 1):
            if len(data) > MAX_RECORD_BYTES:
                raise too_large(f"{self.file}, line {number}")
            line, is_valid = self._decode(data, number)
            if is_valid:
                yield line, offset, number
            offset += len(data)
            number += 1

    def blocks(self, offset: int, number: int) -> Iterator[tuple[str, int, int]]:
        """Yield (text, offset, line number) in blocks of bounded size, starting at `offset`."""
        offset = self._seek(offset)
        while data := self._stream.read(BLOCK_BYTES):
            for _ in range(16):  # don't split a character or a CRLF
                if _UNFINISHED.search(data[-3:]):
                    data += self._stream.read(1)
            yield self._decode(data, number)[0], offset, number
            offset += len(data)
            number += data.count(b"\n")

    def expansion(self) -> float:
        """The approximate ratio of decompressed UTF-8 bytes to bytes on disk."""
        is_plain = self._stream.raw is self._raw
        return 1.0 if is_plain else len(self._stream.read(32 * BLOCK_BYTES)) / max(1, self._raw.tell())

    def _recode(self, recode: Callable[[bytes], bytes]) -> None:
        import pyarrow as pa

        recoded = pa.TransformInputStream(pa.input_stream(self._stream), lambda data: recode(bytes(data)))
        self._stream = io.BufferedReader(recoded, SAMPLE_BYTES)

    def _seek(self, offset: int) -> int:
        left = offset = max(offset, self.start)
        if self._stream.seekable():
            return self._stream.seek(offset)
        while left and (passed := self._stream.read(min(left, BLOCK_BYTES))):
            left -= len(passed)
        return offset

    def _decode(self, data: bytes, number: int) -> tuple[str, bool]:
        """The text without its bad bytes, and whether it had none."""
        encoding = "utf-8" if data.isascii() else self.encoding
        try:
            return data.decode(encoding).replace("\r\n", "\n"), True
        except UnicodeDecodeError as error:
            problem = f"byte 0x{data[error.start]:02x} is not valid {encoding} (--encoding names another)"
            self.skips.bad_record(f"{self.file}, line {number + data.count(10, 0, error.start)}", problem)
            return data.decode(encoding, "ignore").replace("\r\n", "\n"), False


@contextmanager
def open_text(file: File, skips: SkipCounter, reading: ReadOptions) -> Iterator[TextFile]:
    with open_raw(file) as raw:
        try:
            yield TextFile(file, raw, skips, reading)
        except UnicodeError as error:
            raise UserError(f"{file} is truncated, or needs another --encoding ({error})") from error
