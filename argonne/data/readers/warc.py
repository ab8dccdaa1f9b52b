"""The pages of a crawl's text extracts (WET)."""

from collections.abc import Iterator

from argonne.data.readers.base import MAX_RECORD_BYTES, Record, damaged, too_large
from argonne.data.readers.text import TextFile
from argonne.errors import UserError


def read_wet(source: TextFile, offset: int, number: int) -> Iterator[Record]:
    """Yield the pages from the first record at or after `offset`."""
    source.seek(offset)
    while line := source.stream.readline():
        if not line.startswith(b"WARC/1."):
            continue
        start = source.stream.tell() - len(line)
        headers = {}
        while (line := source.stream.readline()).strip():
            name, _, value = line.decode(errors="replace").partition(":")
            headers[name.lower()] = value.strip()
        if not line or not headers.get("content-length", "").isdecimal():
            raise damaged(source.file, f"record {number} has no Content-Length")
        length = int(headers["content-length"])
        kind = headers.get("warc-type")
        if kind not in ("conversion", "warcinfo"):
            raise UserError(
                f"{source.file} is a web archive (WARC) of {kind} records, and not their text. "
                "Give the crawl's WET files, or extract the text with datatrove."
            )
        if length > MAX_RECORD_BYTES:
            raise too_large(f"{source.file}, record {number}")
        page = source.stream.read(length)
        if len(page) < length:
            raise damaged(source.file, f"it ends inside record {number}")
        if source.stream.readline().strip():
            raise damaged(source.file, f"record {number} differs from its Content-Length, as after an edit")
        if kind == "conversion":
            yield Record({"text": page.replace(b"\r\n", b"\n")}, source.file, start, number, "record")
        number += 1
