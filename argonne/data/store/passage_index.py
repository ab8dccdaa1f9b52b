"""A store's index of its passages, from which a run finds its hold-out without reading the tokens."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np

from argonne.console import log_if_large
from argonne.data.store.cache import cached_array
from argonne.data.store.checksums import CheckedArray, in_pieces
from argonne.data.store.holdout import LOWEST, PASSAGE_BYTES, Holdout
from argonne.data.store.passages import PASSAGE, Piece, candidates, stored_pieces, tables_of
from argonne.data.store.tokens import TokenStore
from argonne.data.tokenizer import Tokenizer
from argonne.errors import UserError

PASSAGES = "passages.bin"  # a PASSAGE for each one of at most PASSAGE_BYTES, in order
LOWEST_PASSAGES = "lowest.bin"  # if there are more than LOWEST: those with the lowest hashes

_CACHED_TOKENS = 5_000_000  # a smaller store is quick to read, and so needs no cache that can be written


def write_index(folder: Path, tables: Iterable[np.ndarray]) -> None:
    """Index the store that is being written in `folder`."""
    with (folder / PASSAGES).open("wb") as file:
        for table in tables:
            file.write(table.data)
    written = CheckedArray(folder / PASSAGES, PASSAGE)
    if len(written) > LOWEST:
        candidates(in_pieces(written), Holdout()).tofile(folder / LOWEST_PASSAGES)


def store_passages(store: TokenStore, tokenizer: Tokenizer, size: int, cache: Path) -> Iterator[np.ndarray]:
    """A store's passages, in blocks. They come from its tokens if its index is missing, damaged or for another size."""
    tokens = store.manifest.counts.tokens
    with suppress(UserError):
        index = CheckedArray(store.folder / PASSAGES, PASSAGE)
        if size == PASSAGE_BYTES and sum(table["tokens"].sum() for table in in_pieces(index)) == tokens:
            return in_pieces(index)
    log_if_large(f"hashing the text of {store.folder}", 2 * tokens)
    return tables_of(_pieces(store, cache), tokenizer, size)


def merged_passages(shards: Sequence[TokenStore], tokenizer: Tokenizer, cache: Path) -> Iterator[np.ndarray]:
    """Shards that share a document are read again, so that its passages are those that it has when read whole."""
    tokens = 0
    joined = []
    for shard in shards:
        joined.append(shard)
        own_tokens = shard.manifest.counts.tokens
        if own_tokens and own_tokens not in shard.documents(cache)[-1:]["end"]:
            continue
        if len(joined) == 1:
            tables = store_passages(shard, tokenizer, PASSAGE_BYTES, cache)
        else:
            tables = tables_of(chain.from_iterable(_pieces(one, cache) for one in joined), tokenizer)
        for table in tables:
            table["start"] += tokens
            yield table
        tokens += sum(one.manifest.counts.tokens for one in joined)
        joined = []


def store_candidates(store: TokenStore, tokenizer: Tokenizer, holdout: Holdout, cache: Path) -> np.ndarray:
    """The `candidates` of a store. Where they take a long pass, that is made once."""
    size = holdout.passage_bytes
    if size == PASSAGE_BYTES and not holdout.left_out:
        with suppress(UserError):
            lowest = CheckedArray(store.folder / LOWEST_PASSAGES, PASSAGE)
            if len(lowest) == LOWEST:
                return lowest[:]

    def find() -> np.ndarray:
        return candidates(store_passages(store, tokenizer, size, cache), holdout)

    if store.manifest.counts.tokens <= _CACHED_TOKENS or (size == PASSAGE_BYTES and _has_short_index(store)):
        return find()
    key = [store.manifest.sha256, store.manifest.counts.documents, store.manifest.tokenizer, size, holdout.left_out]
    return cached_array(cache / "holdouts", key, find)


def _has_short_index(store: TokenStore) -> bool:
    """Whether its index is sound, and quick to read."""
    with suppress(UserError):
        return CheckedArray(store.folder / PASSAGES, PASSAGE)[:LOWEST]["tokens"].sum() == store.manifest.counts.tokens
    return False


def _pieces(store: TokenStore, cache: Path) -> Iterator[Piece]:
    return stored_pieces(store.read_in_order(), store.documents(cache))
