"""Records from CSV and TSV."""

import ast
import csv
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import chain, dropwhile, islice
from typing import Any

from argonne.data.readers.base import MAX_RECORD_BYTES, Record, SkipCounter, too_large
from argonne.data.readers.migrations import took_quotes_as_text
from argonne.data.readers.text import TextFile, open_text
from argonne.errors import UserError

_USUAL_NAMES = {"text", "content", "input_ids", "messages", "prompt", "question", "instruction", "response", "answer"}
_SEPARATORS = "\t;|,"  # by preference, since a column's name may hold a comma
_NO_SEPARATOR = "\udfff"  # for a single column, whose commas need no quotes; no decoded text holds a lone surrogate
_TITLE_ROWS = 20
_SAMPLE_ROWS = 5000
_NOT_A_NAME = re.compile(r"[\d.,-]+|.*\w\w[.!?]|.{65,}|(\S+\s+){5}.*", re.DOTALL)
_NUMPY_REPR = re.compile(  # a string, which is kept; a gap that lacks its comma; or what wraps a nested array
    r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|((?<=[]})\d])\s+(?=[\[{\d-]))|array(?=\()|,\s*dtype=\w+"""
)


def read_csv(source: TextFile, names: Collection[str], offset: int, number: int) -> Iterator[Record]:
    """Yield the rows under the header. `names` are expected lower-case column names, which help to find it."""
    if not source.head.strip():
        return
    csv.field_size_limit(MAX_RECORD_BYTES)
    header, header_line, dialect = _find_header(source, {*names, *_USUAL_NAMES})
    may_be_joined = dialect.delimiter in ("\t", _NO_SEPARATOR)  # by a script that quotes nothing
    quoted_cell = re.compile(f'(?<![^{dialect.delimiter}])"[^{dialect.delimiter}\n]*')
    quotes_are_text = cache(partial(_quotes_are_text, source, header, dialect, quoted_cell))
    starts: list[tuple[int, int]] = []  # of the lines in the record that is being read

    def body() -> Iterator[str]:
        for line, start, line_number in source.lines(offset, number):
            if line_number > header_line:
                starts.append((start, line_number))
                if may_be_joined and '"' in line and quoted_cell.search(line) and quotes_are_text():
                    line = quoted_cell.sub(lambda cell: '"' + cell[0].replace('"', '""') + '"', line)
                yield line

    for cells in _parse(body(), dialect):
        where = f"{source.file}, line {starts[0][1]}"
        if isinstance(cells, csv.Error):
            if "field limit" in str(cells):
                raise too_large(where)
            if "end of data" in str(cells):
                raise UserError(f"{where}: a quote opens here and never closes. The file may be truncated.")
            source.skips.bad_record(where, f"its quotes or line ends are not valid CSV ({cells})")
        elif not any(cell.strip() for cell in cells):
            source.skips.by_reason.update(["empty"] if cells else [])
        elif len(cells) > 1 and [cell.strip() for cell in cells] == header:  # from concatenated files
            source.skips.by_reason["repeated header"] += 1
        elif _fits(cells, header):
            yield Record(dict(zip(header, cells, strict=False)), source.file, *starts[0])
        else:
            source.skips.bad_record(where, f"it has {len(cells)} cells, but the header has {len(header)}")
        starts.clear()


def parse_cell(cell: Any) -> Any:
    """Parse a list or a mapping, in JSON or in the Python or numpy repr that pandas writes. Other cells are kept."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            python = _NUMPY_REPR.sub(lambda found: found[1] or ("," if found[2] else ""), cell.strip())
            return json.loads(json.dumps(ast.literal_eval(python)))
    return cell


def _fits(cells: list[str] | csv.Error, header: list[str]) -> bool:
    """Whether a row matches the header, apart from trailing empty cells, which spreadsheets add and drop."""
    return isinstance(cells, list) and not any(cells[len(header) :]) and not any(header[len(cells) :])


def _find_header(source: TextFile, names: set[str]) -> tuple[list[str], int, Any]:
    """The header's cells, line and dialect. It has one of `names`, or several cells like the rows under it."""

    def has_name(cells: Any) -> bool:
        return isinstance(cells, list) and any(cell.strip().lower() in names for cell in cells)

    lines = re.findall(".*\n?", source.head)
    filled = (index for index, line in enumerate(lines) if line.strip(f'{_SEPARATORS}" \r\n'))
    chosen = None
    for index in islice(filled, _TITLE_ROWS):
        dialect = _dialect_of(lines[index])
        cells, *rows = islice(filter(None, _parse(lines[index:], dialect)), _TITLE_ROWS)
        if isinstance(cells, list):
            header = [cell.strip() for cell in cells]
            line = index + 1 + "".join(cells).count("\n")
            fit = 2 * sum(_fits(row, header) for row in rows) > len(rows)
            spans = "" in header[1:] and fit and has_name(rows[0])  # headings over groups of columns
            if has_name(header) or (any(header[1:]) and fit and not spans):
                if chosen:
                    source.skips.note(f"{source.file}: taking line {line} as the header")
                chosen = header, line, dialect
                break
            chosen = chosen or (header, line, dialect)  # the first line serves if none is better
        if lines[index].count('"') % 2:  # what follows is inside a cell
            break

    if not chosen or (not has_name(chosen[0]) and any(map(_NOT_A_NAME.fullmatch, chosen[0]))):
        raise UserError(f"{source.file} has no header. Add a first line that names the columns, such as `text`.")
    for name in filter(None, chosen[0]):
        if chosen[0].count(name) > 1:
            raise UserError(f"{source.file} has two columns named {name!r}. Rename one of them.")
    return chosen


def _dialect_of(header_line: str) -> Any:
    unquoted = re.sub('"[^"]*"', "x", header_line)
    separator = next((mark for mark in _SEPARATORS if mark in unquoted), _NO_SEPARATOR)
    is_spaced = 0 < unquoted.count(f"{separator} ") == unquoted.count(separator)
    return csv.reader((), delimiter=separator, skipinitialspace=is_spaced).dialect


def _quotes_are_text(source: TextFile, header: list[str], dialect: Any, quoted_cell: re.Pattern) -> bool:
    """Whether cells were joined with no quoting. The first quoted cell that is more than a plain `"..."` decides.

    They were if its row is not valid CSV, or if that cell would swallow lines that are rows by themselves.
    """
    delimiter = dialect.delimiter
    with open_text(source.file, SkipCounter(skip_bad_rows=True, quiet=True), source.reading) as again:
        filled = (line for line, _, _ in again.lines(0, 1) if line.strip())
        lines = dropwhile(lambda line: not quoted_cell.search(line), filled)
        if source.reading.version < 3:
            sample = list(islice(lines, _SAMPLE_ROWS))
            as_csv = [_fits(row, header) for row in _parse(sample, dialect)]
            as_text = [_fits(line.rstrip("\n").split(delimiter), header) for line in sample]
            return took_quotes_as_text(sample, as_csv, as_text, len(header), len(sample) == _SAMPLE_ROWS)
        for line in islice(lines, _SAMPLE_ROWS):
            if not all(re.fullmatch('"[^"]*"', cell) for cell in quoted_cell.findall(line)):
                cells = next(_parse(chain([line], lines), dialect))
                if isinstance(cells, csv.Error) or not _fits(cells, header):
                    return True
                inside = "".join(cells)
                return 0 < inside.count(delimiter) == inside.count("\n") * (len(header) - 1) and '"' not in inside
    return False


def _parse(lines: Iterable[str], dialect: Any) -> Iterator[list[str] | csv.Error]:
    """Yield each row's cells, or the error if it is malformed."""
    rows = csv.reader(lines, dialect, strict=True)
    while True:
        try:
            yield from rows
            return
        except csv.Error as error:
            yield error
