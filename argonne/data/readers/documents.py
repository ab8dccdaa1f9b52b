"""From files to documents: choosing the shard, and splitting long documents into chunks."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from unicodedata import category

import numpy as np

from argonne.data.options import ReadOptions
from argonne.data.readers.base import COLUMNAR, TABLES, BadRow, File, Record, SkipCounter, format_of, stored_size
from argonne.data.readers.columns import MASK_COLUMNS, choose_column, columns_of, content_of, is_packed
from argonne.data.readers.csv import read_csv
from argonne.data.readers.json import is_array, read_json
from argonne.data.readers.text import TextFile, open_text
from argonne.data.readers.token_files import is_token_file, read_token_file
from argonne.data.readers.warc import read_wet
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
    verbatim: bool = False  # ids from a packed sequence, which get no begin or end token

    @property
    def size(self) -> int:
        return len(self.content) - OVERLAP_CHARS * self.start.inside


def split_document(
    blocks: Iterable[tuple[str, int, int]], start: FileOffset, tokenizer: Tokenizer | None, version: int
) -> Iterator[Chunk]:
    """Split one document into chunks whose tokens, concatenated, equal those of the whole.

    `blocks` are (text, offset, line number). The cuts don't depend on where one block ends and the next begins.
    """
    text = ""  # from the start of the block in which the next chunk begins
    origins: list[tuple[int, int, int]] = []  # each of its blocks' length, offset and line
    begin = start.skip
    inside = start.inside

    def chunk(end: int, last: bool) -> Chunk:
        _, offset, number = origins[0]
        return Chunk(text[begin:end], FileOffset(offset=offset, number=number, skip=begin, inside=inside), last)

    ahead = CHUNK_CHARS  # from `begin` to where a cut is sought
    for block, offset, number in blocks:
        origins.append((len(block), offset, number))
        text += block
        while True:
            while len(origins) > 1 and origins[0][0] <= begin:
                length, _, _ = origins.pop(0)
                text = text[length:]
                begin -= length
            if begin + ahead + _SEARCH_CHARS + OVERLAP_CHARS > len(text):
                break
            if cut := _find_cut(text, begin + ahead, tokenizer, version, anywhere=ahead > _LONGEST_WORD):
                yield chunk(cut, last=False)
                begin = cut - OVERLAP_CHARS
                inside = True
                ahead = 0
            ahead += CHUNK_CHARS
    if begin < len(text):
        yield chunk(len(text), last=True)


def _find_cut(text: str, probe: int, tokenizer: Tokenizer | None, version: int, anywhere: bool) -> int | None:
    """Find a position after `probe` where cutting the text doesn't change the tokens before it.

    Any word boundary works for a tokenizer that we train, so its chunks are the same before and after training it.
    """
    word_ends = (match.start() for match in _WORD_END.finditer(text, probe, probe + _SEARCH_CHARS))
    if version > 2:
        word_ends = (cut for cut in word_ends if not _is_joined(text[cut - 1], text[cut]))
    for cut in range(probe, probe + _SEARCH_CHARS) if anywhere else islice(word_ends, _TRIES):
        if tokenizer is None:
            return cut
        before = tokenizer.encode(text[cut - OVERLAP_CHARS : cut])
        if tokenizer.encode(text[cut - OVERLAP_CHARS : cut + OVERLAP_CHARS])[: len(before)] == before:
            return cut
    return None


def _is_joined(before: str, after: str) -> bool:
    """A combining mark belongs to its letter, and a line break to the punctuation before it."""
    if after in "\r\n":
        return category(before)[0] not in "LMN"
    return category(after)[0] == "M"


def read_records(
    file: File,
    skips: SkipCounter,
    reading: ReadOptions,
    columns: Collection[str] = (),
    offset: int = 0,
    number: int = 1,
) -> Iterator[Record]:
    """Yield a file's records in order, starting at the one with this `offset` and `number`.

    A malformed record is an error unless `skips` allows it. Columns not in `columns`, ignoring case, may be left out.
    """
    file_format = format_of(file, reading.format)
    wanted = {name.strip().lower() for name in columns}
    if file_format in COLUMNAR:
        from argonne.data.readers.arrow import read_arrow  # pyarrow is slow to import

        yield from read_arrow(file, file_format, wanted, offset)
        return
    with open_text(file, skips, reading) as source:
        if source.is_warc:
            yield from read_wet(source, offset, number)
        elif file_format == "text":
            raise UserError(f"{file} is plain text, which has no columns. Use JSON Lines, JSON, CSV, Parquet or Arrow.")
        elif file_format in ("csv", "tsv"):
            yield from read_csv(source, wanted, offset, number)
        else:
            yield from read_json(source, wanted, offset, number)


def seekable_length(file: File, reading: ReadOptions) -> int:
    """The range of offsets to which reading can jump: a table's rows, a plain file's bytes, or else 0."""
    file_format = format_of(file, reading.format)
    if file_format in COLUMNAR:
        from argonne.data.readers.arrow import count_rows

        return count_rows(file, file_format)
    with open_text(file, SkipCounter(quiet=True), reading) as source:
        return stored_size(file) if source.is_plain and not is_array(source) else 0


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
    start = start or FileOffset()
    skips = skips or SkipCounter(reading.skip_bad_rows, quiet=True)
    document = start.document
    first = reading.skip_documents
    end = first + reading.max_documents if reading.max_documents else None
    for index in range(start.file, stop or len(files)):
        for chunk in _read_file(files[index], start, reading, tokenizer, skips):
            chunk.start = chunk.start._replace(file=index, document=document)
            if document >= first:
                if tokenizer and reading.version > 2 and isinstance(chunk.content, str):
                    tokenizer.check_characters(chunk.content, files[index])
                yield chunk
            if chunk.last:
                document += 1
                if document == first:  # what was skipped so far belongs to an earlier shard
                    skips.by_reason.clear()
                if document == end:
                    return
        start = FileOffset()


def no_documents(name: str, reading: ReadOptions) -> UserError:
    if reading.skip_documents:
        return UserError(f"{name} has no documents after the first {reading.skip_documents}. Lower --skip-documents.")
    return UserError(f"{name} has no documents: all of it is empty or broken. Check --data and --text-column.")


def with_column(files: Sequence[File], reading: ReadOptions) -> ReadOptions:
    """Note the column of a source's first table, which its other tables must then have too."""
    if reading.text_column or reading.version < 3:
        return reading
    tables = (file for file in files if format_of(file, reading.format) in TABLES)
    columns = (_column_of(file, reading, SkipCounter(quiet=True)) for file in tables)
    return replace(reading, column=next(filter(None, columns), None))


def _column_of(file: File, reading: ReadOptions, skips: SkipCounter) -> str | None:
    quiet = SkipCounter(reading.skip_bad_rows or skips.skip_bad_rows, quiet=True)
    first_records = read_records(file, quiet, reading, columns_of(reading.text_column or "text"))
    column = choose_column(file, first_records, reading.text_column, skips)
    if column and reading.column and column.strip().lower() != reading.column.strip().lower():
        raise UserError(
            f"{file} has its text in {column!r}, and an earlier file in {reading.column!r}. Name only the files to "
            "read, or give each kind as a --data item with a --mix weight."
        )
    return column


def _read_text(source: TextFile, start: FileOffset, tokenizer: Tokenizer | None) -> Iterator[Chunk]:
    if not source.head:
        source.skips.by_reason["empty"] += 1
    version = source.reading.version
    end_token = tokenizer.decode([tokenizer.end_id]) if tokenizer else ""
    for blocks in source.documents(start.offset, start.number, end_token):
        for chunk in split_document(blocks, start, tokenizer, version):
            is_blank = chunk.last and not chunk.start.inside and str(chunk.content).isspace()
            if version < 3 or not is_blank:
                yield chunk
        start = FileOffset()


def _read_file(
    file: File, start: FileOffset, reading: ReadOptions, tokenizer: Tokenizer | None, skips: SkipCounter
) -> Iterator[Chunk]:
    """The caller numbers the chunks' files and documents."""
    if is_token_file(file, reading):
        assert tokenizer  # none is trained on a token file
        for ids, offset, last in read_token_file(Path(file), reading, tokenizer, start.offset):
            if not offset and ids[-1] != tokenizer.end_id:
                skips.note(f"no document ends in the first {len(ids):,} ids of {file}, so they count as one")
            yield Chunk(ids, FileOffset(offset=offset), last, verbatim=True)
        return
    if format_of(file, reading.format) == "text":
        with open_text(file, skips, reading) as source:
            if not source.is_warc:
                yield from _read_text(source, start, tokenizer)
                return
    column = _column_of(file, reading, skips) or reading.text_column or "text"
    columns = columns_of(column)
    packed = False
    if re.search("ids|token", column.lower()):
        columns += MASK_COLUMNS
        first_records = read_records(file, SkipCounter(skip_bad_rows=True, quiet=True), reading, columns)
        packed = is_packed(first_records, column, reading, tokenizer)

    for record in read_records(file, skips, reading, columns, start.offset, start.number):
        try:
            content = content_of(record, column, reading, tokenizer)
        except BadRow as problem:
            skips.bad_record(record.where, problem)
            continue
        if content is None:
            skips.by_reason["empty"] += 1
        elif len(content) > CHUNK_CHARS and isinstance(content, str):
            yield from split_document([(content, record.offset, record.number)], start, tokenizer, reading.version)
            start = FileOffset()
        else:
            yield Chunk(content, FileOffset(offset=record.offset, number=record.number), verbatim=packed)
