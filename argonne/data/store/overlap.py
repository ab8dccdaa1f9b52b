"""Contamination checks: the 13-gram overlap of validation or benchmark text with the training text."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from argonne.console import log_if_large
from argonne.data.loader import first_tokens, map_ahead
from argonne.data.store.cache import cached_array
from argonne.data.store.dataset import MemmapDataset, TextDataset
from argonne.data.tokenizer import Tokenizer

NGRAM = 13
SAMPLE_TOKENS = 2_000_000  # of each source, where it is not worth reading it all

_CACHED_TOKENS = 50_000_000
_BLOCK_TOKENS = 1 << 16  # small enough for the CPU's cache
_BASE = np.uint64(0x9E3779B97F4A7C15)


def overlapping(
    texts: Sequence[np.ndarray], sources: Sequence[TextDataset], tokenizer: Tokenizer, cache: Path, sample: bool = False
) -> list[np.ndarray]:
    """For each text, a mask of its tokens that lie in an n-gram of the training text. A stream is always sampled."""
    ids = np.concatenate(texts)
    ends = np.cumsum([len(text) for text in texts])
    read_whole = [source for source in sources if isinstance(source, MemmapDataset) and not sample]
    tokens = sum(source.tokens for source in read_whole)

    def blocks() -> Iterator[np.ndarray]:
        for source in sources:
            pieces = source.train_ids(tokenizer)
            yield from _with_overlap(pieces if source in read_whole else first_tokens(pieces, SAMPLE_TOKENS))

    def find() -> np.ndarray:
        log_if_large("looking for the validation text in the training text", 2 * tokens)
        return _found(ids, blocks())

    if tokens > _CACHED_TOKENS:
        key = [hashlib.sha256(ids.data).hexdigest(), [(source.identity, source.train_tokens) for source in sources]]
        found = cached_array(cache / "overlaps", key, find)
    else:
        found = find()
    starts = np.flatnonzero(found)
    starts = starts[starts + NGRAM <= ends[ends.searchsorted(starts, "right")]]  # not those that span two texts
    covered = np.zeros(len(ids), bool)
    for shift in range(NGRAM):
        covered[starts + shift] = True
    return np.split(covered, ends[:-1])


def _with_overlap(arrays: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Cut consecutive arrays into blocks that share NGRAM - 1 tokens, so that each n-gram is whole in one."""
    block = np.empty(0, np.uint16)
    for ids in arrays:
        for start in range(0, len(ids), _BLOCK_TOKENS):
            block = np.append(block[1 - NGRAM :], ids[start : start + _BLOCK_TOKENS])
            yield block


def _hash_ngrams(ids: np.ndarray) -> np.ndarray:
    """A polynomial hash, modulo 2**64, of the n-gram at each position."""
    ids = ids.astype(np.uint64)
    count = max(0, len(ids) - NGRAM + 1)
    hashes = np.zeros(count, np.uint64)
    for shift in range(NGRAM):
        hashes += ids[shift : shift + count]
        hashes *= _BASE
    return hashes


def _found(ids: np.ndarray, blocks: Iterable[np.ndarray]) -> np.ndarray:
    """A mask of the n-grams of `ids` that occur in the blocks."""
    distinct, inverse = np.unique(_hash_ngrams(ids), return_inverse=True)
    bits = min(27, len(distinct).bit_length() + 5)
    shift = np.uint64(64 - bits)
    maybe = np.zeros(1 << bits, bool)  # a Bloom filter, so that most n-grams need no search
    maybe[distinct >> shift] = True

    def search(block: np.ndarray) -> np.ndarray:
        hashes = _hash_ngrams(block)
        hashes = np.sort(hashes[maybe[(hashes >> shift).view(np.int64)]])
        indices = distinct.searchsorted(hashes).clip(max=len(distinct) - 1)
        return indices[distinct[indices] == hashes]

    seen = np.zeros(len(distinct), bool)
    for indices in map_ahead(search, blocks, os.cpu_count() or 1):
        seen[indices] = True
    return seen[inverse]
