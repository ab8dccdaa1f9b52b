"""From files to documents: which column holds them, which rows count, and which of them make the shard."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from argonne.data.cutting import PASSAGE_CHARS, Passage, Place, cut_up
from argonne.data.forms import row as limits
from argonne.data.forms.opening import File, form_of
from argonne.data.forms.row import Row
from argonne.data.forms.text import open_text
from argonne.data.ledger import Ledger
from argonne.data.options import DataOptions
from argonne.data.rows import read_rows
from argonne.data.tokenizer import Tokenizer
from argonne.errors import UserError

_FIRST_ROWS = 100  # a column is chosen by these
_NUMBER = re.compile(r"[\d\s.,:/+-]*")


@dataclass(frozen=True)
class Reading:
    """The options that decide which documents a list of files gives."""

    text_column: str | None = None
    skip_documents: int = 0
    max_documents: int | None = None
    skip_bad_rows: bool = False

    @staticmethod
    def of(options: DataOptions) -> "Reading":
        skip, most = options.skip_documents or 0, options.max_documents
        return Reading(options.text_column, skip, most, bool(options.skip_bad_rows))

    @property
    def whole(self) -> "Reading":
        """The same, of all the documents and not a shard."""
        return replace(self, skip_documents=0, max_documents=None)

    @property
    def is_shard(self) -> bool:
        return bool(self.skip_documents or self.max_documents)

    def ledger(self, quiet: bool = False) -> Ledger:
        return Ledger(self.skip_bad_rows, quiet)


def read_passages(
    files: Sequence[File],
    reading: Reading,
    tokenizer: Tokenizer | None,
    ledger: Ledger,
    start: Place | None = None,
    stop: int | None = None,
) -> Iterator[Passage]:
    """In order, from the first or from the one at `start`, up to the file `stop`.

    There is no tokenizer while one is being trained.
    """
    start = start or Place()
    document, first = start.document, reading.skip_documents
    end = first + reading.max_documents if reading.max_documents else None
    for index in range(start.file, stop or len(files)):
        place = start if index == start.file else Place(index, document=document)
        read = _from_text if form_of(files[index]) == "text" else _from_rows
        for passage in read(files[index], place, reading, tokenizer, ledger):
            if document >= first:
                yield passage
            if passage.last:
                document += 1
                if document == first:  # what was skipped so far belongs to an earlier shard
                    ledger.skipped.clear()
                if document == end:
                    return


def no_documents(name: str, reading: Reading) -> UserError:
    if reading.skip_documents:
        return UserError(f"{name} has no documents after the first {reading.skip_documents}. Lower --skip-documents.")
    return UserError(f"{name} has no documents: all of it is empty or broken. Check --data and --text-column.")


def _from_text(
    file: File, start: Place, reading: Reading, tokenizer: Tokenizer | None, ledger: Ledger
) -> Iterator[Passage]:
    with open_text(file, ledger) as source:
        if not source.head:
            ledger.skipped["empty"] += 1
        yield from cut_up(source.chunks(start.offset, start.number), start, tokenizer)


def _from_rows(
    file: File, start: Place, reading: Reading, tokenizer: Tokenizer | None, ledger: Ledger
) -> Iterator[Passage]:
    column = _choose_column(file, reading, ledger)
    index, document, resumed_inside = start.file, start.document, start.inside
    for row in read_rows(file, ledger, [column], start.offset, start.number):
        content = _content(row, column, tokenizer, ledger)
        if content is None:
            continue
        place = start if resumed_inside else Place(index, row.offset, row.number, document)
        if len(content) > PASSAGE_CHARS and isinstance(content, str):
            yield from cut_up([(content, row.offset, row.number)], place, tokenizer)
        else:
            yield Passage(content, place)
        document, resumed_inside = document + 1, False


def _content(row: Row, column: str, tokenizer: Tokenizer | None, ledger: Ledger) -> str | np.ndarray | None:
    """A row's text or ids. None if the row is skipped, which is counted."""
    name = column if column in row.values else _match(column, list(row.values))
    value = row.values.get(name or column)
    if name is None and row.values:
        ledger.bad_row(row.where, f"it has no {column!r}")
    elif value is None or value == "" or value == []:
        ledger.skipped["empty"] += 1
    elif isinstance(value, list) or column.lower() == "input_ids":
        return _token_ids(row, value, tokenizer, ledger)
    elif not isinstance(value, str | bytes):
        ledger.bad_row(row.where, f"its {column!r} is of type {type(value).__name__}, not text")
    elif len(value) > limits.MAX_ROW_BYTES:
        raise limits.too_large(row.where)
    else:
        try:
            text = value.decode() if isinstance(value, bytes) else value
            return text if text.isascii() or text.encode() else None  # JSON can spell half a character
        except UnicodeError:
            ledger.bad_row(row.where, f"its {column!r} is not valid Unicode")
    return None


def _token_ids(row: Row, value: Any, tokenizer: Tokenizer | None, ledger: Ledger) -> np.ndarray | None:
    if isinstance(value, str):  # as CSV holds a list
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, list) or set(map(type, value)) != {int}:
        ledger.bad_row(row.where, "it holds neither text nor a list of token ids")
        return None
    if tokenizer is None:
        raise UserError(f"{row.file} holds token ids. Give --tokenizer the tokenizer that made them.")
    for id_ in (min(value), max(value)):
        if not 0 <= id_ < tokenizer.vocab_size:
            ledger.bad_row(row.where, f"id {id_} is outside the tokenizer's vocabulary of {tokenizer.vocab_size}")
            return None
    return np.array(value, dtype=np.uint32)


def _choose_column(file: File, reading: Reading, ledger: Ledger) -> str:
    wanted = reading.text_column or "text"
    seen: dict[str, list[Any]] = {}
    for row in islice(read_rows(file, Ledger(ledger.skip_bad_rows, quiet=True), [wanted]), _FIRST_ROWS):
        if name := _match(wanted, list(row.values)):
            return name
        for name, value in row.values.items():
            seen.setdefault(name, []).append(value)
    if not seen:
        return wanted
    columns = ", ".join(map(repr, seen))
    if reading.text_column:
        raise UserError(f"{file} has no column {wanted!r}. Give --text-column one of: {columns}.")
    ids = _match("input_ids", list(seen))
    candidates = [ids] if ids else [name for name, values in seen.items() if any(map(_is_text, values))]
    if len(candidates) == 1:
        ledger.note(f"there is no column 'text': reading the column {candidates[0]!r}")
        return candidates[0]
    if candidates:
        listed = ", ".join(map(repr, candidates))
        raise UserError(f"{file} has no column 'text', and several hold text: {listed}. Choose with --text-column.")
    raise UserError(f"{file} has no text column among {columns}. Name one with --text-column; for chats, use finetune.")


def _match(wanted: str, names: list[str]) -> str | None:
    if wanted in names:
        return wanted
    return next((name for name in names if name.strip().lower() == wanted.strip().lower()), None)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and not _NUMBER.fullmatch(value)
