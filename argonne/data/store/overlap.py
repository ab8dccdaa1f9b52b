"""Contamination checks: the 13-gram overlap of validation or benchmark text with the training text."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from argonne.console import log_if_large
from argonne.data.loader import batched, first_tokens
from argonne.data.store.cache import cached_file
from argonne.data.store.tokens import MemmapDataset
from argonne.data.stream import StreamingDataset
from argonne.data.tokenizer import Tokenizer

NGRAM = 13
SAMPLE_TOKENS = 2_000_000  # of each source, where it is not worth reading it all

_CACHED_TOKENS = 50_000_000
_BLOCK_TOKENS = 1 << 16  # small enough for the CPU's cache
_BASE = 0x9E3779B97F4A7C15


def overlapping(
    texts: Sequence[np.ndarray],
    sources: Sequence[MemmapDataset | StreamingDataset],
    tokenizer: Tokenizer,
    cache: Path,
    sample: bool = False,
) -> list[np.ndarray]:
    """For each text, a mask of its tokens that lie in an n-gram of the training text. A stream is always sampled."""
    blocks = (
        block
        for source in sources
        for block in _with_overlap(_training_ids(source, tokenizer, sample or isinstance(source, StreamingDataset)))
    )
    ids, ends = np.concatenate(texts), np.cumsum([len(text) for text in texts])
    tokens = 0 if sample else sum(source.tokens for source in sources if isinstance(source, MemmapDataset))

    def write(path: Path) -> None:
        log_if_large("looking for the validation text in the training text", 2 * tokens)
        _found(_hash_ngrams(ids), blocks).tofile(path)

    if tokens > _CACHED_TOKENS:
        key = [hashlib.sha256(ids.data).hexdigest(), [(source.identity, source.held) for source in sources]]
        found = np.fromfile(cached_file(cache / "overlaps", key, write), bool)
    else:
        found = _found(_hash_ngrams(ids), blocks)
    starts = np.flatnonzero(found)
    starts = starts[starts + NGRAM <= ends[np.searchsorted(ends, starts, "right")]]  # not those that span two texts
    covered = np.zeros(len(ids), bool)
    for shift in range(NGRAM):
        covered[starts + shift] = True
    return np.split(covered, ends[:-1])


def _training_ids(source: MemmapDataset | StreamingDataset, tokenizer: Tokenizer, sample: bool) -> Iterable[np.ndarray]:
    ids = source.train_ids(tokenizer)
    return first_tokens(ids, SAMPLE_TOKENS) if sample else ids


def _with_overlap(arrays: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Cut consecutive arrays into blocks that share NGRAM - 1 tokens, so that each n-gram is whole in one."""
    tail = np.empty(0, np.uint16)
    for ids in arrays:
        for start in range(0, len(ids), _BLOCK_TOKENS):
            yield (block := np.concatenate([tail, ids[start : start + _BLOCK_TOKENS]]))
            tail = block[1 - NGRAM :]


def _hash_ngrams(ids: np.ndarray) -> np.ndarray:
    """A polynomial hash, modulo 2**64, of the n-gram at each position."""
    ids, count = ids.astype(np.uint64), max(0, len(ids) - NGRAM + 1)
    hashes = np.zeros(count, np.uint64)
    for shift in range(NGRAM):
        hashes += ids[shift : shift + count]
        hashes *= np.uint64(_BASE)
    return hashes


def _found(hashes: np.ndarray, blocks: Iterable[np.ndarray]) -> np.ndarray:
    """A mask of the n-gram hashes that occur in the blocks."""
    distinct, inverse = np.unique(hashes, return_inverse=True)
    bits = min(27, len(distinct).bit_length() + 5)
    maybe = np.zeros(1 << bits, bool)  # a Bloom filter, so that most n-grams need no search
    seen = np.zeros(len(distinct), bool)
    maybe[distinct >> np.uint64(64 - bits)] = True
    threads = os.cpu_count() or 1
    with ThreadPoolExecutor(threads) as pool:
        for group in batched(blocks, 4 * threads):
            for indices in pool.map(partial(_search, distinct, maybe, bits), group):
                seen[indices] = True
    return seen[inverse]


def _search(distinct: np.ndarray, maybe: np.ndarray, bits: int, ids: np.ndarray) -> np.ndarray:
    hashes = _hash_ngrams(ids)
    hashes = np.sort(hashes[maybe[(hashes >> np.uint64(64 - bits)).view(np.int64)]])
    indices = np.searchsorted(distinct, hashes).clip(max=len(distinct) - 1)
    return indices[distinct[indices] == hashes]
