"""The text that a validation scores, cut and hashed so that it doesn't depend on the tokenizer."""

import re
from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import xxhash

from argonne.data.tokenizer import Tokenizer

_TOKEN_END = re.compile(r"(?<=\S) |(?<=\n)\S")  # no usual tokenizer has a token that spans one of these places
_SEARCH_TOKENS = 1000


def tokens_within(arrays: Iterable[np.ndarray], tokenizer: Tokenizer, size: int) -> int:
    """How many of the first tokens spell at most `size` bytes, and end where any tokenizer's would."""
    pieces = []
    total = 0
    for piece in arrays:
        pieces.append(piece)
        total += tokenizer.byte_lengths[piece].sum()
        if total > size:
            break
    ids = np.concatenate(pieces)
    if total <= size:
        return len(ids)
    most = int(tokenizer.byte_lengths[ids].cumsum().searchsorted(size, "right"))
    for count in range(most, 0, -1)[:_SEARCH_TOKENS]:
        last, following = ids[count - 1 : count + 1]
        place = len(tokenizer.decode([last]))
        if last == tokenizer.end_id or _TOKEN_END.match(tokenizer.decode([last, following]), place):
            return count
    return max(most, 1)


def text_hash(sources: Iterable[np.ndarray], tokenizer: Tokenizer) -> str:
    """A hash of the documents that each source's ids spell, in whatever order they come."""
    hashes = []
    for ids in sources:
        is_special = (tokenizer.byte_lengths[ids] == 0) | (ids == tokenizer.end_id)
        for before, end in pairwise([-1, *np.flatnonzero(is_special), len(ids)]):
            text = tokenizer.decode(ids[before + 1 : end]).strip()
            if text:
                hashes.append(xxhash.xxh3_64_digest(text.encode()))
    return xxhash.xxh3_64_hexdigest(b"".join(sorted(hashes)))
