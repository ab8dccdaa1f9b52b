"""One row for each conversation, from files of any form."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from argonne.data.chat.messages import is_message
from argonne.data.chat.shapes import split_marked
from argonne.data.forms.opening import form_of
from argonne.data.forms.row import Row
from argonne.data.forms.text import open_text
from argonne.data.ledger import Ledger
from argonne.data.rows import read_rows


def conversation_rows(files: list[Path], ledger: Ledger) -> Iterator[Row]:
    for file in files:
        form = form_of(file)
        if form == "text":
            yield from _marked_rows(file, ledger)
        elif form in ("arrow", "parquet"):
            yield from (replace(row, values=_unpadded(row.values)) for row in read_rows(file, ledger))
        elif form in ("json", "jsonl"):
            yield from _gathered(read_rows(file, ledger))
        else:
            yield from read_rows(file, ledger)


def _marked_rows(file: Path, ledger: Ledger) -> Iterator[Row]:
    with open_text(file, ledger) as source:
        text = "".join(chunk for chunk, _, _ in source.chunks(0, 1))
    for index, (line, conversation) in enumerate(split_marked(text)):
        yield Row({"text": conversation}, file, index, line)


def _gathered(rows: Iterator[Row]) -> Iterator[Row]:
    """A file that is one bare list of messages reads as a row for each message."""

    def kind(row: Row) -> tuple[bool, Any]:
        values = row.values
        bare = is_message(values) and not values.keys().isdisjoint(("content", "value", "tool_calls"))
        return bare, values.get("conversation_id")

    for (bare, _), group in groupby(rows, kind):
        if bare:
            members = list(group)
            yield replace(members[0], values={"messages": [member.values for member in members]})
        else:
            yield from group


def _unpadded(values: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives every tool call the arguments of all the others, as nulls."""

    def without_nulls(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: without_nulls(item) for key, item in value.items() if item is not None}
        return [without_nulls(item) for item in value] if isinstance(value, list) else value

    return {name: without_nulls(value) for name, value in values.items()}
