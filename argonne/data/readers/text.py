"""Reading a file as text, whatever its encoding and line endings."""

import codecs
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import BinaryIO

from argonne.data.options import ReadOptions
from argonne.data.readers.base import (
    MAX_RECORD_BYTES,
    File,
    SkipCounter,
    decompress,
    format_of,
    open_raw,
    read_head,
    too_large,
)
from argonne.errors import UserError

BLOCK_BYTES = 1 << 18
SAMPLE_BYTES = 1 << 18

_MARGIN = 0.04  # of chardet's confidence; a few words fit several code pages, and Windows-1252 is the commonest
_UNFINISHED = re.compile(rb"(\r|[\xc0-\xff]|[\xe0-\xff][\x80-\xbf]|[\xf0-\xff][\x80-\xbf]{2})\Z")
_LOOKAHEAD = 1 << 12  # past a block, for a separator that starts inside it
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
_NOT_PLAIN = {
    rb"%PDF-": "a PDF. Export it as text",
    rb"\{\\rtf": "RTF. Export it as text",
    rb"PK\x03\x04": "a zip archive, such as an EPUB or an Office file. Unpack it, or export it as text",
    rb"(?s:.{257})ustar[\0 ]": "a tar archive. Unpack it",
    rb"PAR1\x15": "Parquet. Pass --format parquet",
    rb'\{".*\}\r?\n\{"': "JSON Lines. Pass --format jsonl, or --format text to read it as it is",
}

Block = tuple[str, int, int]  # text, with the offset and the line number at which it starts


def is_text(file: Path) -> bool:
    head = read_head(file)
    return file.is_file() and detect_encoding(head) is not None and not head.startswith(b"%PDF")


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
        self.stream = io.BufferedReader(decompress(raw, file), SAMPLE_BYTES)
        head = self.stream.peek()
        self.is_warc = False
        if self.format == "text" and not reading.format and reading.version >= 3:
            self.is_warc = head.removeprefix(codecs.BOM_UTF8).startswith(b"WARC/1.")
            for magic, kind in _NOT_PLAIN.items():
                if re.match(magic, head):
                    raise UserError(f"{file} is not text, but {kind}.")
        encoding = None
        if self.is_warc:
            encoding = "utf-8"
        elif reading.encoding:
            encoding = codecs.lookup(reading.encoding).name
        elif not head.isascii() or b"\0" in head:
            encoding = self._detect(head)
        if encoding and encoding not in ("utf-8", "cp1252"):
            decoder = codecs.getincrementaldecoder(encoding)()
            self._recode(lambda data: decoder.decode(data, not data).encode())
            encoding = "utf-8"
            head = self.stream.peek()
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
            raise UserError(f"{self.file} is not text. Unpack or export it, or name its --format.")
        if encoding.startswith(("utf-16", "utf-32")) and self.reading.version >= 3:
            text = "".join(sample.decode(encoding, "ignore").split())
            if sum(not char.isprintable() for char in text) > 1 + len(text) // 100:
                raise UserError(f"{self.file} is not text. If it holds token ids, pass --format tokens.")
        if encoding.startswith("utf"):
            return encoding
        if sample.decode(encoding, "replace") != sample.decode("cp1252", "replace"):
            raise UserError(f"{self.file} is not UTF-8. It looks like {encoding}: if so, pass --encoding {encoding}.")
        self.skips.note(f"{self.file} is not UTF-8: reading it as Windows-1252, unless --encoding names another")
        return "cp1252"

    def lines(self, offset: int, number: int) -> Iterator[tuple[str, int, int]]:
        """Yield (line, offset, line number), starting at `offset`."""
        offset = self.seek(offset)
        while data := self.stream.readline(MAX_RECORD_BYTES + 1):
            if len(data) > MAX_RECORD_BYTES:
                raise too_large(f"{self.file}, line {number}")
            line, is_valid = self._decode(data, number)
            if is_valid:
                yield line, offset, number
            offset += len(data)
            number += 1

    def documents(self, offset: int, number: int, end_token: str = "") -> Iterator[Iterator[Block]]:
        """Yield each document's blocks. One ends at --separator, else at a line that is only an end token."""
        if given := self.reading.separator:
            pattern = re.escape(given).replace("\\\n", r"\r?\n")
        else:
            tokens = "|".join(re.escape(token) for token in (*_END_TOKENS, end_token) if token.strip())
            line = rf"\n(?:{tokens})[ \t]*\r?$"
            pattern = rf"(?m){line}(?:{line})*\n?"
        separator = re.compile(pattern.encode("ascii" if pattern.isascii() else self.encoding, "xmlcharrefreplace"))
        blocks = self._blocks(offset, number, separator if given or self.reading.version >= 3 else None)
        for _, group in groupby(blocks, itemgetter(0)):
            yield map(itemgetter(1), group)

    def blocks(self) -> Iterator[str]:
        """Yield all the text, in blocks of bounded size."""
        return (text for _, (text, _, _) in self._blocks(0, 1, None))

    def _blocks(self, offset: int, number: int, separator: re.Pattern | None) -> Iterator[tuple[int, Block]]:
        """Yield each block with its document's number. Where a block ends depends only on where it starts."""
        offset = self.seek(offset)
        reach = BLOCK_BYTES + _LOOKAHEAD
        data = self.stream.read(reach)
        at = 0
        if separator and offset == self.start and (first := separator.match(b"\n" + data)):  # on the file's first line
            at = first.end() - 1
            number += data.count(b"\n", 0, at)
        document = 0
        while True:
            if len(data) - at < reach and (more := self.stream.read(reach)):
                data = data[at:] + more
                offset += at
                at = 0
            if at >= len(data):
                return
            end = at + BLOCK_BYTES
            while end < at + BLOCK_BYTES + 16 and _UNFINISHED.search(data[max(at, end - 3) : end]):
                end += 1  # so as not to split a character or a CRLF
            stop = end
            found = separator and separator.search(data, at, at + reach)
            if found and found.start() < end:
                stop, end = found.span()
                stop -= data.endswith(b"\r", at, stop)
            yield document, (self._decode(data[at:stop], number)[0], offset + at, number)
            document += stop < end
            number += data.count(b"\n", at, end)
            at = end

    @property
    def is_plain(self) -> bool:
        """Whether offsets count the bytes on disk."""
        return self.stream.raw is self._raw

    def expansion(self) -> float:
        """The approximate ratio of decompressed UTF-8 bytes to bytes on disk."""
        return 1.0 if self.is_plain else len(self.stream.read(32 * BLOCK_BYTES)) / max(1, self._raw.tell())

    def _recode(self, recode: Callable[[bytes], bytes]) -> None:
        import pyarrow as pa

        recoded = pa.TransformInputStream(pa.input_stream(self.stream), lambda data: recode(bytes(data)))
        self.stream = io.BufferedReader(recoded, SAMPLE_BYTES)

    def seek(self, offset: int) -> int:
        left = offset = max(offset, self.start)
        if self.stream.seekable():
            return self.stream.seek(offset)
        while left and (passed := self.stream.read(min(left, BLOCK_BYTES))):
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
