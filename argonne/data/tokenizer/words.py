"""Tokenizing a batch of texts. Most of its words are repeats, so each distinct one is tokenized only once."""

from array import array
from itertools import pairwise
from typing import Any

import numpy as np

from argonne.data.tokenizer import Tokenizer

SHORTEST_BATCH = 1 << 19  # characters; fewer don't repay importing pyarrow
_LONGEST_MEAN_WORD = 32  # bytes. Text without spaces, such as Chinese, repeats too little
_WORDS_IN_A_TEXT = 256  # the tokenizer's threads take a text each
_SPACE = ord(" ")


def encode_texts(texts: list[str], tokenizer: Tokenizer) -> list[array]:
    """The ids that `Tokenizer.encode` gives for each text."""
    is_long = sum(map(len, texts)) >= SHORTEST_BATCH
    by_words = is_long and tokenizer.splits_words and _encode_by_words(texts, tokenizer)
    return by_words or _encode_whole(texts, tokenizer)


def _encode_whole(texts: list[str], tokenizer: Tokenizer) -> list[array]:
    encodings = tokenizer.backend.encode_batch_fast(texts, add_special_tokens=False)
    return [array("I", encoding.ids) for encoding in encodings]


def _encode_by_words(texts: list[str], tokenizer: Tokenizer) -> list[array] | None:
    """None if the texts have few words, an added token, which may span words, or bytes that the vocabulary lacks."""
    encoded = [text.encode() for text in texts]
    data = b"".join(encoded)
    if any(token in data for token in tokenizer.added_texts):
        return None
    text_starts = np.cumsum([0, *map(len, encoded)])
    is_start = _word_starts(data)
    is_start[text_starts] = True
    word_starts = np.flatnonzero(is_start)
    if len(data) > _LONGEST_MEAN_WORD * len(word_starts):
        return None

    words = _to_arrow(word_starts, data).dictionary_encode()
    distinct_ids = _encode_words(words.dictionary, tokenizer)
    if distinct_ids is None:
        return None
    offsets, content = _from_arrow(distinct_ids.take(words.indices))
    bounds = offsets[word_starts.searchsorted(text_starts)]
    return [array("I", content[start:stop]) for start, stop in pairwise(bounds.tolist())]


def _encode_words(words: Any, tokenizer: Tokenizer) -> Any:
    """The bytes of each word's ids. The words are joined into texts where that leaves them as they are."""
    offsets, data = _from_arrow(words)
    begins_text = ~_word_starts(data)[offsets]
    begins_text[::_WORDS_IN_A_TEXT] = True
    texts = [data[start:stop].decode() for start, stop in pairwise(offsets[begins_text].tolist())]
    ids = np.frombuffer(b"".join(_encode_whole(texts, tokenizer)), np.uint32)

    token_starts = np.append(0, tokenizer.byte_lengths[ids].cumsum())
    first_tokens = token_starts.searchsorted(offsets)
    if token_starts[-1] != len(data) or (token_starts[first_tokens] != offsets).any():
        return None
    return _to_arrow(ids.itemsize * first_tokens, ids)


def _word_starts(text: bytes) -> np.ndarray:
    """A mask of some offsets in UTF-8 at which all `PRE_TOKENIZERS` split, whatever comes before and after.

    They lie between an ASCII letter or digit and other ASCII, and before a space that follows no whitespace.
    """
    codes = np.frombuffer(b"\0\0\0" + text + b"\x80", np.uint8)
    is_alphanumeric = ((codes | 0x20) - ord("a") < 26) | (codes - ord("0") < 10)
    current = codes[3:]
    leaves_word = is_alphanumeric[2:-1] & ~is_alphanumeric[3:] & (current < 0x80)
    # Beyond ASCII, whitespace is two bytes from C2, or three from E1, E2 or E3.
    may_follow_whitespace = (codes[2:-1] <= _SPACE) | (codes[1:-2] == 0xC2) | (codes[:-3] - 0xE1 < 3)
    return leaves_word | ((current == _SPACE) & ~may_follow_whitespace)


def _to_arrow(offsets: np.ndarray, content: Any) -> Any:
    """An array of the bytes between the offsets."""
    import pyarrow as pa

    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(content)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def _from_arrow(values: Any) -> tuple[np.ndarray, bytes]:
    _, index, content = values.buffers()
    offsets = np.frombuffer(index, np.int64, len(values) + 1)
    return offsets, content[: offsets[-1]].to_pybytes()
