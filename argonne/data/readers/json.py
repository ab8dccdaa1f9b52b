"""Records from JSON Lines, and from JSON arrays of any length."""

import json
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from argonne.data.readers.base import MAX_RECORD_BYTES, Record, format_of, read_head, too_large
from argonne.data.readers.text import BLOCK_BYTES, TextFile
from argonne.errors import UserError

MAX_DEPTH = 100

_TOO_DEEP = f"JSON may be nested at most {MAX_DEPTH} deep"
_WRAPPERS = ("data", "rows", "records", "items", "documents", "examples", "train")  # as in {"data": [record, ...]}
_RECORD_KEYS = ("text", "messages", "conversations")  # an object with one of these is a record, not a wrapper
_DECODER = json.JSONDecoder(strict=False)  # allows raw tabs and newlines in strings
_NOT_SPACE = re.compile(r"\S")

_DATA_KEY = re.compile(rf'"({"|".join(_WRAPPERS + _RECORD_KEYS)})"\s*:|^\{{.*\}}\s*\n\{{'.encode())

Row = tuple[Any, str, int]  # a value, its JSON text and its line number


def read_json(source: TextFile, names: Collection[str], offset: int, number: int) -> Iterator[Record]:
    """In an array, a record's offset is its index, since parsing can't start in the middle."""
    if is_array(source):
        rows: Iterator[tuple[int, Row]] = islice(enumerate(_parse_arrays(source, names)), offset, None)
    else:
        rows = _parse_lines(source, offset, number)
    for start, (value, text, line) in rows:
        record = Record(value if isinstance(value, dict) else {"text": value}, source.file, start, line)
        if len(text) > MAX_RECORD_BYTES:
            raise too_large(record.where)
        if not isinstance(value, dict | str | None):
            source.skips.bad_record(record.where, "a row must be a JSON object or a string")
        elif text.count("[") + text.count("{") > MAX_DEPTH and _is_deeper(value, MAX_DEPTH):
            source.skips.bad_record(record.where, _TOO_DEEP)
        else:
            yield record


def is_array(source: TextFile) -> bool:
    """Whether the file is JSON, and not JSON Lines. People use both suffixes for both, so the first line decides."""
    first, _, rest = source.head.strip().partition("\n")
    first = first.rstrip()
    if source.format == "jsonl":
        return first in ("[", "{") or (first.startswith("[") and not rest)
    return source.format == "json" and not (first.startswith("{") and first.endswith("}") and rest)


def is_settings(file: Path) -> bool:
    """Whether a file is one JSON object that is no row and wraps none, like package.json."""
    if format_of(file) != "json":
        return False
    head = read_head(file).lstrip()
    return head.startswith((b"{", b"//")) and not _DATA_KEY.search(head)


def _parse_lines(source: TextFile, offset: int, number: int) -> Iterator[tuple[int, Row]]:
    for line, start, line_number in source.lines(offset, number):
        text = line.lstrip("\ufeff").strip()  # concatenated files keep their BOMs
        try:
            if text:
                yield start, (_DECODER.decode(text), text, line_number)
        except (ValueError, RecursionError) as error:
            source.skips.bad_record(f"{source.file}, line {line_number}", _describe(error))


def _parse_arrays(source: TextFile, names: Collection[str]) -> Iterator[Row]:
    """Yield the items of each top-level array or wrapper, and any other value as it is."""
    scanner = _Scanner(source)
    while opening := scanner.peek():
        if opening == "[":
            yield from scanner.items()
        elif opening == "{":
            yield from _parse_object(scanner, names)
        else:
            yield scanner.value()


def _parse_object(scanner: "_Scanner", names: Collection[str]) -> Iterator[Row]:
    """Yield the rows that an object wraps, or else the object. A list that is too long to hold must be the rows."""
    line = scanner.line
    values: dict[str, Any] = {}
    held: list[Row] = []
    is_streamed = False
    for _ in scanner.members("}"):
        key = str(scanner.value()[0])
        scanner.expect(":")
        if key not in _WRAPPERS or scanner.peek() != "[":
            values[key] = scanner.value()[0]
            continue
        values[key] = []
        size = 0
        rows = scanner.items()
        for row in rows:
            values[key].append(row[0])
            held.append(row)
            size += len(row[1])
            if size > MAX_RECORD_BYTES // 8 and _is_wrapper(values, names):
                is_streamed = True
                yield from chain(held, rows)
    if not _is_wrapper(values, names):
        if is_streamed:
            raise UserError(f"it is unclear which of {', '.join(values)} in {scanner.file} is the data. Save it alone.")
        yield values, json.dumps(values, ensure_ascii=False), line
    elif not is_streamed:
        yield from held


def _is_wrapper(values: dict[str, Any], names: Collection[str]) -> bool:
    """An object that has one of the columns `names`, which its rows lack, is itself a row."""
    lists = [values[key] for key in _WRAPPERS if isinstance(values.get(key), list)]
    if len(lists) != 1:
        return False
    row_keys = {key.lower() for row in lists[0][:1] if isinstance(row, dict) for key in row}
    own_keys = {*_RECORD_KEYS, *({*names} - row_keys)}
    return own_keys.isdisjoint(map(str.lower, values))


def _is_deeper(value: Any, depth: int) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    return isinstance(value, list) and (depth == 0 or any(_is_deeper(item, depth - 1) for item in value))


def _describe(error: Exception, problem: str = "not valid JSON") -> str:
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    cause = getattr(error, "msg", str(error)).removesuffix(" at").removesuffix(" starting")  # a position would follow
    return f"it is {problem} ({cause})"


class _Scanner:
    """Feeds `json` one value at a time, so that an array takes about one item's memory.

    Streaming parsers refuse the NaN that Python writes, or turn a lone surrogate into `?`. `json` does neither.
    """

    def __init__(self, source: TextFile) -> None:
        self.file = source.file
        self._blocks = source.blocks()
        self._text = ""
        self._at = 0
        self.line = 1

    def peek(self) -> str:
        """Skip whitespace and return the next character, or an empty string at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def expect(self, mark: str) -> None:
        if self.peek() != mark:
            raise self._error(ValueError(f"expecting {mark!r}"), is_truncated=not self.peek())
        self._at += 1

    def members(self, closing: str) -> Iterator[None]:
        """Enter the array or the object that comes next, and stop before each of its members."""
        self._at += 1
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self.expect(",")
        self._at += 1

    def items(self) -> Iterator[Row]:
        return (self.value() for _ in self.members("]"))

    def value(self) -> Row:
        self.peek()
        while len(self._text) - self._at < 64 and self._read_more():  # a number that a block cuts would still parse
            pass
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if is_cut and len(self._text) - self._at > MAX_RECORD_BYTES:
                    raise too_large(f"{self.file}, line {self.line}") from None
                if not (is_cut and self._read_more()):
                    self._move(error.pos)
                    raise self._error(error, is_cut) from None
            except (ValueError, RecursionError) as error:  # a number of thousands of digits, or deep nesting
                raise self._error(error, is_truncated=False) from None
        row = value, self._text[self._at : end], self.line
        self._move(end)
        return row

    def _error(self, cause: Exception, is_truncated: bool) -> UserError:
        problem = _describe(cause, "truncated") if is_truncated else _describe(cause)
        return UserError(f"{self.file}, line {self.line}: {problem}")

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """About double the buffer, so that a long value is parsed only a few times. False if nothing is left."""
        held = self._text[self._at :]
        more = list(islice(self._blocks, 1 + len(held) // BLOCK_BYTES))
        if more:
            self._text = "".join([held, *more])
            self._at = 0
        return bool(more)
