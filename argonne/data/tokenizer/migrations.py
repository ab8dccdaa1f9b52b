"""How the releases kept a new tokenizer off their hold-out, for their runs that had saved no checkpoint yet."""

from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Literal

from argonne.data.options import DataOptions
from argonne.data.store.tokens import MAX_VAL_SHARE, ValSelector

Places = Literal["nothing", "passages", "start"]  # part of the cache key; "passages" are ValSelector's chunks


def released_places(options: DataOptions) -> Places:
    if options.val_data:
        return "nothing"
    return "start" if options.streaming else "passages"


def sample_around(
    places: Places, chunks: Iterable[str], thin: Callable[[Iterable[str]], list[str]]
) -> tuple[list[str], int]:
    """A sample of all but the validation text, and the number of characters in all."""
    selector = ValSelector()
    texts = thin(text for text in chunks if not selector.select(len(text)) or places != "passages")
    size = sum(map(len, texts))
    margin = 2 * size // MAX_VAL_SHARE  # generous, since the validation split is measured in tokens, not yet known
    if places == "start":
        texts = between(texts, margin, size)
    elif places == "passages" and not selector.is_enough:
        texts = between(texts, 0, size - margin)
    return texts, selector.seen


def between(texts: list[str], start: int, stop: int) -> list[str]:
    """Keep the characters from `start` to `stop`, counted across the texts."""
    starts = accumulate(map(len, texts), initial=0)
    return [text[max(0, start - at) : max(0, stop - at)] for text, at in zip(texts, starts, strict=False)]
