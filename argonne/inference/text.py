"""Turning ids into text as they arrive. Importing this does not import torch."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile, tee
from operator import itemgetter

from argonne.data.tokenizer import Tokenizer

_UNFINISHED = ("\ufffd", "\r")  # part of a UTF-8 character, or half of a CRLF


def stream_text(tokenizer: Tokenizer, ids: Iterable[int], prompt: Sequence[int] = ()) -> Iterator[str]:
    """Yield the text of `ids` in pieces of whole characters.

    Each piece is decoded after the one before it, since some tokenizers drop the space that opens a text.
    """
    before = list(prompt)
    waiting = []
    shown = len(tokenizer.decode(before))
    for id_ in ids:
        waiting.append(id_)
        piece = tokenizer.decode(before + waiting)[shown:]
        if piece and not piece.endswith(_UNFINISHED):
            yield piece
            before = waiting
            waiting = []
            shown = len(tokenizer.decode(before))
    if piece := tokenizer.decode(before + waiting)[shown:]:
        yield piece


def until_stop(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """Yield the text before the first of `stops` to be completed. Text that may be the start of one is held back."""
    held = ""
    for piece in pieces:
        held += piece
        found = [(held.find(stop) + len(stop), held.find(stop)) for stop in stops if stop in held]
        if found:
            _, start = min(found)
            held = held[:start]
            break
        safe = 0
        while safe < len(held) and not any(stop.startswith(held[safe:]) for stop in stops):
            safe += 1
        if safe:
            yield held[:safe]
        held = held[safe:]
    if held:
        yield held


def split_rows(steps: Iterable[list[int | None]], rows: int) -> list[Iterator[int]]:
    """Each row's ids from `generate`'s steps. Reading one row draws steps as needed, and keeps them for the others."""
    columns = (map(itemgetter(row), copy) for row, copy in enumerate(tee(steps, rows)))
    return [takewhile(lambda id_: id_ is not None, ids) for ids in columns]
