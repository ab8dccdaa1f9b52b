"""From files to documents: choosing the shard, and splitting long documents into chunks."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from argonne.data.options import ReadOptions
from argonne.data.readers.base import File, Record, SkipCounter, format_of
from argonne.data.readers.columns import MASK_COLUMNS, choose_column, columns_of, content_of
from argonne.data.readers.csv import read_csv
from argonne.data.readers.json import read_json
from argonne.data.readers.text import open_text
from argonne.data.tokenizer import Tokenizer
from argonne.errors import UserError

CHUNK_CHARS = 1 << 14
OVERLAP_CHARS = 48  # repeated from the previous chunk, since tokenizers treat the start of a text specially

_SEARCH_CHARS = 1 << 10
_TRIES = 8
_LONGEST_WORD = 1 << 20
_WORD_END = re.compile(r"(?<=\S)(?=[ \n])|(?<=[^\W_])(?=\W)|(?<=[a-zA-Z])(?=[0-9])")


class FileOffset(NamedTuple):
    """Where a chunk starts, so that reading can resume there. Stored in checkpoints as a plain tuple."""

    file: int = 0
    offset: int = 0  # of the record, or of the block of a text file
    number: int = 1  # the line or row number there
    document: int = 0  # how many came before this one
    skip: int = 0  # characters from `offset`
    inside: bool = False  # whether it continues a document


@dataclass(slots=True)
class Chunk:
    """A document, or a part of a long one."""

    content: str | np.ndarray  # text, including the overlap, or token ids
    start: FileOffset
    last: bool = True  # whether it ends its document

    @property
    def size(self) -> int:
        return len(self.content) - OVERLAP_CHARS * self.start.inside


def split_document(
    blocks: Iterable[tuple[str, int, int]], start: FileOffset, tokenizer: Tokenizer | None
) -> Iterator[Chunk]:
    """Split one document into chunks whose tokens, concatenated, equal those of the whole.

    `blocks` are (text, offset, line number). The cuts don't depend on where one block ends and the next begins.
    """
    text, begin, inside = "", start.skip, start.inside
    origins: list[tuple[int, int, int]] = []  # each block's index in `text`, its offset and its line

    def chunk(end: int, last: bool) -> Chunk:
        index, offset, number = next(origin for origin in reversed(origins) if origin[0] <= begin)
        position = FileOffset(start.file, offset, number, start.document, begin - index, inside)
        return Chunk(text[begin:end], position, last)

    probe = begin + CHUNK_CHARS
    for block, offset, number in blocks:
        if 0 < begin <= len(text):
            first = max(at for at, origin in enumerate(origins) if origin[0] <= begin)
            origins = [(index - begin, *rest) for index, *rest in origins[first:]]  # type: ignore[misc]
            text, probe, begin = text[begin:], probe - begin, 0
        origins.append((len(text), offset, number))
        text += block
        while probe + _SEARCH_CHARS + OVERLAP_CHARS <= len(text):
            if cut := _find_cut(text, probe, tokenizer, anywhere=probe - begin > _LONGEST_WORD):
                yield chunk(cut, last=False)
                begin, inside, probe = cut - OVERLAP_CHARS, True, cut - OVERLAP_CHARS
            probe += CHUNK_CHARS
    if begin < len(text):
        yield chunk(len(text), last=True)


def _find_cut(text: str, probe: int, tokenizer: Tokenizer | None, anywhere: bool) -> int | None:
    """Find a position after `probe` where cutting the text doesn't change the tokens before it.

    Any word boundary works for a tokenizer that we train, so its chunks are the same before and after training it.
    """
    word_ends = (match.start() for match in _WORD_END.finditer(text, probe, probe + _SEARCH_CHARS))
    for cut in range(probe, probe + _SEARCH_CHARS) if anywhere else islice(word_ends, _TRIES):
        if tokenizer is None:
            return cut
        before = tokenizer.encode(text[cut - OVERLAP_CHARS : cut])
        if tokenizer.encode(text[cut - OVERLAP_CHARS : cut + OVERLAP_CHARS])[: len(before)] == before:
            return cut
    return None


def read_records(
    file: File,
    skips: SkipCounter,
    columns: Collection[str] = (),
    offset: int = 0,
    number: int = 1,
    encoding: str | None = None,
) -> Iterator[Record]:
    """Yield a file's records in order, starting at the one with this `offset` and `number`.

    A malformed record is an error unless `skips` allows it. Columns not in `columns`, ignoring case, may be left out.
    """
    file_format, wanted = format_of(file), {name.strip().lower() for name in columns}
    if file_format == "text":
        raise UserError(f"{file} is plain text, which has no columns. Use JSON Lines, JSON, CSV, Parquet or Arrow.")
    if file_format in ("arrow", "parquet"):
        from argonne.data.readers.arrow import read_arrow  # pyarrow is slow to import

        yield from read_arrow(file, wanted, offset)
        return
    with open_text(file, skips, encoding) as source:
        yield from (read_csv if file_format in ("csv", "tsv") else read_json)(source, wanted, offset, number)


def read_chunks(
    files: Sequence[File],
    reading: ReadOptions,
    tokenizer: Tokenizer | None,
    start: FileOffset | None = None,
    skips: SkipCounter | None = None,
    stop: int | None = None,
) -> Iterator[Chunk]:
    """Yield the shard's chunks in order, from `start` up to the file with index `stop`.

    `tokenizer` is None while one is being trained. Without `skips`, nothing is logged.
    """
    start, skips = start or FileOffset(), skips or SkipCounter(reading.skip_bad_rows, quiet=True)
    document, first = start.document, reading.skip_documents
    end = first + reading.max_documents if reading.max_documents else None
    for index in range(start.file, stop or len(files)):
        position = start if index == start.file else FileOffset(index, document=document)
        for chunk in _read_file(files[index], position, reading, tokenizer, skips):
            if document >= first:
                yield chunk
            if chunk.last:
                document += 1
                if document == first:  # what was skipped so far belongs to an earlier shard
                    skips.by_reason.clear()
                if document == end:
                    return


def no_documents(name: str, reading: ReadOptions) -> UserError:
    if reading.skip_documents:
        return UserError(f"{name} has no documents after the first {reading.skip_documents}. Lower --skip-documents.")
    return UserError(f"{name} has no documents: all of it is empty or broken. Check --data and --text-column.")


def _read_file(
    file: File, start: FileOffset, reading: ReadOptions, tokenizer: Tokenizer | None, skips: SkipCounter
) -> Iterator[Chunk]:
    if format_of(file) == "text":
        with open_text(file, skips, reading.encoding) as source:
            if not source.head:
                skips.by_reason["empty"] += 1
            yield from split_document(source.blocks(start.offset, start.number), start, tokenizer)
        return
    quiet, wanted = SkipCounter(skips.skip_bad_rows, quiet=True), columns_of(reading.text_column or "text")
    column = choose_column(
        file, read_records(file, quiet, wanted, encoding=reading.encoding), reading.text_column, skips
    )
    columns = [*columns_of(column), *(MASK_COLUMNS if "ids" in column.lower() or "token" in column.lower() else ())]
    index, document, resumed_inside = start.file, start.document, start.inside
    for record in read_records(file, skips, columns, start.offset, start.number, reading.encoding):
        content = content_of(record, column, reading, tokenizer, skips)
        if content is None:
            continue
        position = start if resumed_inside else FileOffset(index, record.offset, record.number, document)
        if len(content) > CHUNK_CHARS and isinstance(content, str):
            yield from split_document([(content, record.offset, record.number)], position, tokenizer)
        else:
            yield Chunk(content, position)
        document, resumed_inside = document + 1, False
