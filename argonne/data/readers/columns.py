"""From a record to a document: its text column, a template over several, or its token ids without their padding."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from argonne.batch import IGNORE
from argonne.data.options import ReadOptions, parse_template
from argonne.data.readers.base import MAX_RECORD_BYTES, File, Record, SkipCounter, too_large
from argonne.data.readers.csv import parse_cell
from argonne.data.tokenizer import Tokenizer
from argonne.errors import UserError

MASK_COLUMNS = ("attention_mask", "labels")  # these say which token ids are not to be trained on

_PROBE_RECORDS = 100
_NOT_TEXT = "0123456789 \t\r\n.,:/+-"


def columns_of(column: str) -> list[str]:
    """The names in a template, or else the column itself."""
    return [name for _, name in parse_template(column) if name] or [column]


def choose_column(file: File, records: Iterable[Record], given: str | None, skips: SkipCounter) -> str:
    """Use --text-column, else `text`, else `input_ids`, else the only column that holds text."""
    missing = columns_of(given or "text")
    seen: dict[str, bool] = {}  # each column, and whether it has held text
    for record in islice(records, _PROBE_RECORDS):
        for name, value in record.values.items():
            seen[name] = seen.get(name) or (isinstance(value, str) and bool(value.strip(_NOT_TEXT)))
        if not (missing := [name for name in missing if _match(name, seen) is None]):
            return given or "text"
    if not seen:
        return given or "text"
    columns = ", ".join(map(repr, seen))
    if given:
        raise UserError(
            f"{file} has no column {missing[0]!r}. Give --text-column one of: {columns}. "
            "If the files' columns differ, give each kind as a --data item, with a column and a --mix weight for each."
        )
    ids = _match("input_ids", seen)
    candidates = [ids] if ids else [name for name, has_text in seen.items() if has_text]
    if len(candidates) == 1:
        skips.note(f"there is no column 'text': reading the column {candidates[0]!r}")
        return candidates[0]
    if candidates:
        template = "\\n".join(f"{{{name}}}" for name in candidates[:2])
        raise UserError(
            f"{file} has no column 'text', and several hold text: {', '.join(map(repr, candidates))}. "
            f"Choose one with --text-column, or join several: --text-column '{template}'."
        )
    raise UserError(f"{file} has no text column among {columns}. Name one with --text-column; for chats, use finetune.")


def content_of(
    record: Record, column: str, reading: ReadOptions, tokenizer: Tokenizer | None, skips: SkipCounter
) -> str | np.ndarray | None:
    """A record's text or token ids, or None if it is skipped and counted."""
    if "{" in column and record.values and (template := parse_template(column)):
        if (text := _fill(template, record, skips)) is None:
            return None
        record = replace(record, values={column: text})
    name = _match(column, record.values)
    value = record.values.get(name or column)
    if name is None and record.values:
        skips.bad_record(record.where, f"it has no {column!r}")
    elif value is None or value == "" or value == []:
        skips.by_reason["empty"] += 1
    elif isinstance(value, list) or column.lower() == "input_ids":
        return _token_ids(record, value, reading, tokenizer, skips)
    elif not isinstance(value, str | bytes):
        skips.bad_record(record.where, f"its {column!r} is of type {type(value).__name__}, not text")
    elif len(value) > MAX_RECORD_BYTES:
        raise too_large(record.where)
    else:
        try:
            text = value.decode() if isinstance(value, bytes) else value
            return text if text.isascii() or text.encode() else None  # encode() rejects lone surrogates
        except UnicodeError:
            skips.bad_record(record.where, f"its {column!r} is not valid Unicode")
    return None


def _fill(template: tuple[tuple[str, str | None], ...], record: Record, skips: SkipCounter) -> str | None:
    """A null cell is empty text, and so is the whole template if all its cells are. None if the record is broken."""
    cells = {}
    for name in filter(None, (name for _, name in template)):
        key = _match(name, record.values)
        if key is None or isinstance(value := record.values[key], list | dict | bytes):
            skips.bad_record(record.where, f"it has no {name!r}" if key is None else f"its {name!r} is not text")
            return None
        cells[name] = "" if value is None or value != value else str(value)  # pandas writes NaN for an empty cell
    return "".join(text + (cells[name] if name else "") for text, name in template) if any(cells.values()) else ""


def _token_ids(
    record: Record, value: Any, reading: ReadOptions, tokenizer: Tokenizer | None, skips: SkipCounter
) -> np.ndarray | None:
    if (ids := _as_integers(value)) is None or ids.dtype == bool:
        skips.bad_record(record.where, "it holds neither text nor a list of token ids")
        return None
    if tokenizer is None:
        raise UserError(f"{record.file} holds token ids. Give --tokenizer the tokenizer that made them.")
    if reading.version > 1:
        mask, labels = (_as_integers(record.values.get(_match(name, record.values) or name)) for name in MASK_COLUMNS)
        if mask is not None and len(mask) != len(ids):
            skips.bad_record(record.where, f"it has {len(ids)} ids, and an attention_mask of {len(mask)}")
            return None
        ignored = labels == IGNORE if labels is not None and len(labels) == len(ids) else np.zeros(len(ids), bool)
        keep = mask != 0 if mask is not None else _is_unpadded(ids, ignored, tokenizer)
        # Collators also ignore an end token that equals the pad token, and shifted labels have one too few.
        if np.count_nonzero(ignored & keep & (ids != tokenizer.end_id)) > 1 and not reading.text_column:
            raise UserError(
                f"{record.where}: its labels leave out more than padding, and pretraining scores every token. Use "
                "finetune on the conversations, or pass --text-column input_ids to train on those tokens too."
            )
        if not len(ids := ids[keep]):
            skips.by_reason["empty"] += 1
            return None
    for id_ in (ids.min(), ids.max()):
        if not 0 <= id_ < tokenizer.vocab_size:
            skips.bad_record(record.where, f"id {id_} is outside the tokenizer's vocabulary of {tokenizer.vocab_size}")
            return None
    return ids.astype(np.uint32)


def _is_unpadded(ids: np.ndarray, ignored: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """Infer a missing attention mask. Padding is one id repeated at either end: the pad token, or labelled -100."""
    keep = np.ones(len(ids), bool)
    for way in (slice(None), slice(None, None, -1)):
        edge, is_last = ids[way][0], way.step == -1
        is_pad = edge == tokenizer.pad_id and edge not in (tokenizer.end_id, tokenizer.begin_id)
        is_pad = is_pad or (is_last and edge == tokenizer.end_id)  # every document gets one end token back
        run = np.logical_and.accumulate((ids[way] == edge) & (ignored[way] | is_pad))
        if is_pad or run.sum() > 1 or edge == tokenizer.end_id:
            keep[way] &= ~run
    return keep


def _as_integers(value: Any) -> np.ndarray | None:
    """A list of whole numbers, which a CSV cell holds as text."""
    value = parse_cell(value) if isinstance(value, str) else value
    return np.array(value) if isinstance(value, list) and set(map(type, value)) in ({int}, {bool}) else None


def _match(wanted: str, names: dict[str, Any]) -> str | None:
    if wanted in names:
        return wanted
    return next((name for name in names if name.strip().lower() == wanted.strip().lower()), None)
