"""Passages, which are held out whole or not at all: a document, or a part of a long one that its content picks.

They are found in the text that the ids spell, so they are the same for any tokenizer and any file format.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from argonne.data.readers.documents import Chunk
from argonne.data.store.checksums import CheckedArray
from argonne.data.store.holdout import LOWEST, PASSAGE_BYTES, Holdout, hash_text
from argonne.data.store.tokenize import encode, in_batches
from argonne.data.tokenizer import Tokenizer

PASSAGE = np.dtype([("hash", "<u8"), ("start", "<i8"), ("tokens", "<u4"), ("bytes", "<u4")])
Piece = tuple[np.ndarray, np.ndarray]  # ids, and where documents end in them

_CONTEXT_BYTES = 32
_FACTORS = np.array([0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], np.uint64)


def find_cuts(text: bytes, start: int, end: int, size: int) -> Iterator[int]:
    """Where to cut `text[start:end]` into parts of at most `size` bytes. More text would only add cuts.

    Of the line ends in reach, or else the spaces, it takes the one that follows the bytes with the lowest hash. So
    two texts that differ only at their starts are soon cut in the same places.
    """
    while end - start > size:
        start += size // 8
        reach = np.frombuffer(text, np.uint8, size * 3 // 4, start)
        for separator in b"\n ":
            places = np.flatnonzero(reach == separator)
            if len(places):
                break
        else:
            places = np.arange(len(reach))
        contexts = np.ndarray(len(reach), f"V{_CONTEXT_BYTES}", text, start - _CONTEXT_BYTES, strides=(1,))
        hashes = contexts[places].view("<u8").reshape(len(places), -1) @ _FACTORS
        start += int(places[hashes.argmin()])
        yield start


def describe_passage(text: bytes, start: int = 0, stop: int = 0) -> tuple[int, int, int, int]:
    """A PASSAGE for the text of the tokens from `start` to `stop`."""
    return hash_text(text), start, stop - start, len(text.strip())


def find_passages(
    ids: np.ndarray, tokenizer: Tokenizer, size: int, lead: bytes = b"", ends: ArrayLike = ()
) -> tuple[np.ndarray, bytes]:
    """The passages that end in `ids`, and the `lead` for the ids after them. Documents end at end tokens and `ends`.

    A token belongs to the passage of its first byte. `lead` is the part of the token before `ids` that lay past a cut.
    """
    text = lead + b"".join(tokenizer.token_bytes[ids].tolist())
    offsets = np.append(len(lead), tokenizer.byte_lengths[ids]).cumsum()
    stops = np.union1d(np.flatnonzero(ids == tokenizer.end_id) + 1, ends).astype(int)
    stops = np.append(stops, len(ids))  # of the unfinished document, which may be empty
    bounds = [(0, 0)]  # in tokens, and in bytes
    for stop, end in zip(stops.tolist(), offsets[stops].tolist(), strict=True):
        bounds += [(int(offsets.searchsorted(cut)), cut) for cut in find_cuts(text, bounds[-1][1], end, size)]
        bounds.append((stop, end))
    bounds.pop()
    passages = [describe_passage(text[begin:end], start, stop) for (start, begin), (stop, end) in pairwise(bounds)]
    token, byte = bounds[-1]
    return np.array(passages, PASSAGE), text[byte : offsets[token]]


def split_passages(pieces: Iterable[Piece], tokenizer: Tokenizer, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield consecutive ids again, in pieces of whole passages, each with those passages."""
    rest = np.empty(0, np.uint16)
    lead = b""
    done = 0
    for piece, ends in pieces:
        ids = np.concatenate([rest, piece])
        passages, lead = find_passages(ids, tokenizer, size, lead, ends + len(rest))
        ids, rest = np.split(ids, [passages["tokens"].sum()])
        passages["start"] += done
        done += len(ids)
        yield ids, passages
    if len(rest):
        passages, _ = find_passages(rest, tokenizer, size, lead, ends=[len(rest)])
        passages["start"] += done
        yield rest, passages


def tables_of(pieces: Iterable[Piece], tokenizer: Tokenizer, size: int = PASSAGE_BYTES) -> Iterator[np.ndarray]:
    return (passages for _, passages in split_passages(pieces, tokenizer, size))


def hashes_within(tables: Iterable[np.ndarray], spans: ArrayLike) -> np.ndarray:
    """The hashes of the passages that have a token in any of the [n, 2] sorted spans."""
    firsts, lasts = np.transpose(spans)
    found = []
    for passages in tables:
        starts, ends = spans_of(passages).T
        found.append(passages["hash"][firsts.searchsorted(ends) > lasts.searchsorted(starts, "right")])
        if ends.max(initial=0) >= lasts[-1]:
            break
    return np.concatenate(found)


def encoded_pieces(chunks: Iterable[Chunk], tokenizer: Tokenizer, chars: int | None = None) -> Iterator[Piece]:
    for batch, _ in in_batches(chunks, chars):
        encoded = encode(batch, tokenizer)
        yield encoded.ids, encoded.ends


def stored_pieces(ids: Iterable[np.ndarray], documents: CheckedArray) -> Iterator[Piece]:
    """Packed rows and other tools' files can end without an end token, so the table of documents is needed."""
    tokens = 0
    ended = 0
    for piece in ids:
        ends = documents[ended : ended + len(piece)]["end"] - tokens
        ends = ends[ends <= len(piece)]
        tokens += len(piece)
        ended += len(ends)
        yield piece, ends


def trained_ids(ids: np.ndarray, passages: np.ndarray, holdout: Holdout) -> np.ndarray:
    """The ids of those passages that are trained on."""
    is_trained = holdout.trains_on(passages["hash"]).repeat(passages["tokens"])
    return ids[: len(is_trained)][is_trained]


def spans_of(passages: np.ndarray) -> np.ndarray:
    """[n, 2] starts and ends."""
    return np.c_[passages["start"], passages["start"] + passages["tokens"]]


def candidates(tables: Iterable[np.ndarray], holdout: Holdout) -> np.ndarray:
    """The `LOWEST` passages by hash, which any threshold chooses from, and then the others that are left out."""
    lowest = np.empty(0, PASSAGE)
    left_out = [lowest]
    for table in tables:
        is_left_out = holdout.leaves_out(table["hash"])
        left_out.append(table[is_left_out])
        lowest = np.concatenate([lowest, table[~is_left_out]])
        lowest = lowest[lowest["hash"].argsort(kind="stable")[:LOWEST]]
    return np.concatenate([lowest, *left_out])
