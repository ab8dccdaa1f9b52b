"""From a record to a document: its text column, a template over several, or its token ids without their padding."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from argonne.batch import IGNORE
from argonne.data.options import ReadOptions, parse_template
from argonne.data.readers.base import MAX_RECORD_BYTES, BadRow, File, Record, SkipCounter, too_large
from argonne.data.readers.csv import parse_cell
from argonne.data.tokenizer import Tokenizer
from argonne.errors import UserError

MASK_COLUMNS = ("attention_mask", "labels")  # these say which token ids are not to be trained on

_PROBE_RECORDS = 100
_SHORTEST_CONTEXT = 128
_NOT_TEXT = "0123456789 \t\r\n.,:/+-"


def columns_of(column: str) -> list[str]:
    """The names in a template, or else the column itself."""
    return [name for _, name in parse_template(column) if name] or [column]


def choose_column(file: File, records: Iterable[Record], given: str | None, skips: SkipCounter) -> str | None:
    """Use --text-column, else `text`, else `input_ids`, else the only column that holds text. No rows give None."""
    column = given or "text"
    missing = columns_of(column)
    seen: dict[str, bool] = {}  # each column, and whether it has held text
    for record in islice(records, _PROBE_RECORDS):
        for name, value in record.values.items():
            seen[name] = seen.get(name) or (isinstance(value, str) and bool(value.strip(_NOT_TEXT)))
        missing = [name for name in missing if _match(name, seen) is None]
        if not missing:
            break
    if not seen:
        return None
    if not missing:
        return column

    names = ", ".join(map(repr, seen))
    if given:
        raise UserError(
            f"{file} has no column {missing[0]!r}. Give --text-column one of: {names}. "
            "If the files' columns differ, give each kind as a --data item, with a column and a --mix weight for each."
        )
    ids = _match("input_ids", seen)
    candidates = [ids] if ids else [name for name in seen if seen[name]]
    if not candidates:
        raise UserError(
            f"{file} has no text column among {names}. Name one with --text-column; for chats, use finetune."
        )
    first, *others = candidates
    if others:
        raise UserError(
            f"{file} has no column 'text', and several hold text: {', '.join(map(repr, candidates))}. "
            f"Choose one with --text-column, or join several: --text-column '{{{first}}}\\n{{{others[0]}}}'."
        )
    skips.note(f"there is no column 'text': reading the column {first!r}")
    return first


def content_of(
    record: Record, column: str, reading: ReadOptions, tokenizer: Tokenizer | None
) -> str | np.ndarray | None:
    """A record's text or token ids, or None if it is empty. Raises BadRow if it is broken."""
    if not record.values:
        return None
    is_template = "{" in column and parse_template(column)
    value = _fill(column, record) if is_template else _cell(column, record)
    if value in (None, "", []):
        return None
    if isinstance(value, list) or column.lower() == "input_ids":
        return _token_ids(record, value, reading, tokenizer)
    if not isinstance(value, str | bytes):
        raise BadRow(f"its {column!r} is of type {type(value).__name__}, not text")
    if len(value) > MAX_RECORD_BYTES:
        raise too_large(record.where)
    try:
        if isinstance(value, bytes):
            return value.decode()
        if not value.isascii():
            value.encode()  # rejects a lone surrogate
    except UnicodeError:
        raise BadRow(f"its {column!r} is not valid Unicode") from None
    return value


def is_packed(records: Iterable[Record], column: str, reading: ReadOptions, tokenizer: Tokenizer | None) -> bool:
    """Whether the rows are ids that were cut from one sequence, wherever its documents end.

    Such rows have one length, but for the last. They have end tokens inside them, or are too many to be so by chance.
    """
    if tokenizer is None or reading.version < 3:
        return False
    rows = []
    for record in islice(records, _PROBE_RECORDS):
        with suppress(BadRow):  # it is reported when it is read
            content = content_of(record, column, reading, tokenizer)
            if isinstance(content, str):
                return False
            if content is not None:
                rows.append(content)
    if len({len(ids) for ids in rows[:-1]}) != 1:
        return False
    has_ends_inside = any(tokenizer.end_id in ids[1:-1] for ids in rows)
    return has_ends_inside or (len(rows) == _PROBE_RECORDS and len(rows[0]) >= _SHORTEST_CONTEXT)


def _cell(column: str, record: Record) -> Any:
    name = _match(column, record.values)
    if name is None:
        raise BadRow(f"it has no {column!r}")
    return record.values[name]


def _fill(template: str, record: Record) -> str:
    """A null cell is empty text, and so is the whole template if all its cells are."""
    text = ""
    has_content = False
    for before, name in parse_template(template):
        value = name and _cell(name, record)
        if isinstance(value, list | dict | bytes):
            raise BadRow(f"its {name!r} is not text")
        text += before
        if value not in (None, "") and value == value:  # pandas writes NaN for an empty cell
            text += str(value)
            has_content = True
    return text if has_content else ""


def _token_ids(record: Record, value: Any, reading: ReadOptions, tokenizer: Tokenizer | None) -> np.ndarray | None:
    ids = _as_integers(value)
    if ids is None or ids.dtype == bool:
        raise BadRow("it holds neither text nor a list of token ids")
    if tokenizer is None:
        raise UserError(f"{record.file} holds token ids. Give --tokenizer the tokenizer that made them.")
    if reading.version > 1:
        ids = _without_padding(ids, record, reading, tokenizer)
    if not len(ids):
        return None
    for id_ in (ids.min(), ids.max()):
        if not 0 <= id_ < tokenizer.vocab_size:
            raise BadRow(f"id {id_} is outside the tokenizer's vocabulary of {tokenizer.vocab_size}")
    return ids.astype(np.uint32)


def _without_padding(ids: np.ndarray, record: Record, reading: ReadOptions, tokenizer: Tokenizer) -> np.ndarray:
    mask, labels = (_as_integers(record.values.get(_match(name, record.values) or name)) for name in MASK_COLUMNS)
    if mask is not None and len(mask) != len(ids):
        raise BadRow(f"it has {len(ids)} ids, and an attention_mask of {len(mask)}")
    if labels is None or len(labels) != len(ids):
        labels = np.zeros_like(ids)
    ignored = labels == IGNORE
    keep = _is_unpadded(ids, ignored, tokenizer) if mask is None else mask != 0
    if mask is None and reading.version > 2:  # the first of the end tokens is no padding, and a packed row needs it
        keep[1:] |= keep[:-1] & (ids[1:] == tokenizer.end_id)
    # Collators also ignore an end token that equals the pad token, and shifted labels have one too few.
    if np.count_nonzero(ignored & keep & (ids != tokenizer.end_id)) > 1 and not reading.text_column:
        raise UserError(
            f"{record.where}: its labels leave out more than padding, and pretraining scores every token. Use "
            "finetune on the conversations, or pass --text-column input_ids to train on those tokens too."
        )
    return ids[keep]


def _is_unpadded(ids: np.ndarray, ignored: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """Infer a missing attention mask. Padding is one id repeated at either end: the pad token, or labelled -100."""
    keep = np.ones(len(ids), bool)
    for step in (1, -1):
        edge = ids[::step][0]
        is_end = edge == tokenizer.end_id
        is_pad = edge == tokenizer.pad_id and edge != tokenizer.begin_id
        if is_end:
            is_pad = step == -1  # every document gets one end token back
        run = np.logical_and.accumulate((ids == edge)[::step] & (ignored[::step] | is_pad))
        if is_pad or is_end or run.sum() > 1:
            keep[::step] &= ~run
    return keep


def _as_integers(value: Any) -> np.ndarray | None:
    """A list of whole numbers, which a CSV cell holds as text."""
    value = parse_cell(value)
    return np.array(value) if isinstance(value, list) and set(map(type, value)) in ({int}, {bool}) else None


def _match(wanted: str, names: dict[str, Any]) -> str | None:
    if wanted in names:
        return wanted
    return next((name for name in names if name.strip().lower() == wanted.strip().lower()), None)
