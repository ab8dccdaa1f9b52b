"""Exact deduplication: finding the documents or conversations that repeat an earlier one, and dropping them.

They are compared by 64-bit hashes, which are read in blocks and sorted on disk. Memory holds a bit for each document.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from argonne.console import log_if_large
from argonne.data.store.base import FILES, StoreT, StoreWriter
from argonne.data.store.cache import cached_array
from argonne.data.store.checksums import CheckedArray
from argonne.data.store.tokens import (
    DOCUMENT,
    DOCUMENTS,
    IDS,
    VAL_SPANS,
    Counts,
    TokenManifest,
    TokenStore,
    ValSelector,
    keep_tokenizer,
)
from argonne.data.store.write import arrays_of, finish_store
from argonne.errors import UserError
from argonne.files import require_space, write_json

BLOCK_DOCUMENTS = 1 << 17  # a multiple of 8

_MAX_BUCKETS = 1024  # one is sorted at a time, in under half a bit for each document of the whole
_COPIED_TOKENS = 1 << 21
_NUMBERED = np.dtype([("hash", "<u8"), ("number", "<i8")])

Table = CheckedArray | np.ndarray  # an entry with a "hash" for each document of a store


@dataclass(frozen=True)
class Repeats:
    """A store's documents, and a packed bit mask of those that repeat an earlier one."""

    table: Table
    bits: np.ndarray

    def count(self) -> int:
        return int.from_bytes(self.bits.data, "big").bit_count()

    def mask(self, start: int, count: int) -> np.ndarray:
        return np.unpackbits(self.bits[start // 8 :], count=count).view(bool)

    def documents(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield blocks of a token store's documents as (hashes [n], bounds [n + 1], is_first [n])."""
        end = 0
        for start, block in _blocks(self.table):
            yield block["hash"], np.append(end, block["end"]), ~self.mask(start, len(block))
            end = block["end"][-1]


def find_repeats(tables: Sequence[Table], key: list, cache: Path) -> list[Repeats]:
    """Find the entries whose hash came before, in any of the tables. `key` identifies their content."""
    offsets = np.cumsum([0, *(len(table) // 8 + 1 for table in tables)])  # in bytes of the mask
    count = sum(map(len, tables))
    buckets = min(_MAX_BUCKETS, count // BLOCK_DOCUMENTS + 1)
    edges = np.linspace(0, 2.0**64, buckets, endpoint=False).astype(np.uint64)[1:]

    def find(folder: Path | None) -> np.ndarray:
        log_if_large("sorting the documents' hashes, to find repeated ones", count * _NUMBERED.itemsize)
        bits = np.zeros(offsets[-1], np.uint8)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            for table, offset in zip(tables, offsets, strict=False):
                for start, block in _blocks(table):
                    numbers = 8 * offset + start + np.arange(len(block))
                    distinct = _mark_repeats(np.rec.fromarrays([block["hash"], numbers], _NUMBERED), bits)
                    for bucket, entries in enumerate(np.split(distinct, distinct["hash"].searchsorted(edges))):
                        with Path(scratch, str(bucket)).open("ab") as file:
                            file.write(entries.data)
            for path in Path(scratch).iterdir():
                _mark_repeats(np.fromfile(path, _NUMBERED), bits)
        return bits

    if buckets == 1:  # it is quick, and so a store can be trained on with a read-only cache
        bits = find(None)
    else:
        folder = cache / "duplicates"
        bits = cached_array(folder, key, partial(find, folder))
    return list(map(Repeats, tables, np.split(bits, offsets[1:])))


def _mark_repeats(entries: np.ndarray, bits: np.ndarray) -> np.ndarray:
    """Set the bit of each entry whose hash came before. Returns the others, sorted by hash."""
    _, firsts = np.unique(entries["hash"], return_index=True)
    byte, bit = np.divmod(np.delete(entries["number"], firsts), 8)
    np.bitwise_or.at(bits, byte, (128 >> bit).astype(np.uint8))
    return entries[firsts]


def _blocks(table: Table) -> Iterator[tuple[int, np.ndarray]]:
    return ((start, table[start : start + BLOCK_DOCUMENTS]) for start in range(0, len(table), BLOCK_DOCUMENTS))


def drop_repeats(
    stores: dict[str, StoreT], all_repeats: list[Repeats], key_of: Callable, copy: Callable, cache: Path
) -> dict[str, StoreT]:
    """Each store itself, or else a cached copy without its repeats, which `copy(store, repeats, folder)` writes.

    The copy depends on the stores so far, and `key_of` gives their part of its key.
    """
    result = {}
    so_far = []
    for (name, store), repeats in zip(stores.items(), all_repeats, strict=True):
        so_far.append(store)
        if repeats.count() == len(repeats.table):
            raise UserError(f"--dedup leaves nothing of {name}: all of it is in an earlier source. Leave it out.")
        if repeats.bits.any():
            store = store.cached(cache, ["dedup", *key_of(so_far)], partial(copy, store, repeats))
        result[name] = store
    return result


def find_duplicates(stores: Sequence[TokenStore], cache: Path) -> list[Repeats]:
    return find_repeats([store.documents(cache) for store in stores], content_key(stores), cache)


def count_duplicates(stores: Sequence[TokenStore], cache: Path) -> int:
    if len(stores) == 1 and stores[0].manifest.duplicates is not None:
        return stores[0].manifest.duplicates
    return sum(repeats.count() for repeats in find_duplicates(stores, cache))


def without_duplicates(stores: dict[str, TokenStore], cache: Path) -> dict[str, TokenStore]:
    def key_of(so_far: list[TokenStore]) -> list:
        return [content_key(so_far), vars(so_far[-1].manifest.reading)]

    return drop_repeats(stores, find_duplicates(list(stores.values()), cache), key_of, _copy, cache)


def content_key(stores: Sequence[TokenStore]) -> list:
    return [
        (store.manifest.sha256, store.manifest.counts.documents, (store.folder / DOCUMENTS).exists())
        for store in stores
    ]


def _copy(store: TokenStore, repeats: Repeats, folder: Path) -> TokenManifest:
    """Write a store of the documents that repeat none, with their validation candidates."""
    tokenizer = store.tokenizer()
    all_ids = store.ids()
    candidates = store.memmap(VAL_SPANS).reshape(-1, 2)
    counts = Counts(skipped=store.manifest.counts.skipped)
    manifest = replace(store.manifest, counts=counts, shards=[], duplicates=0)
    size = len(all_ids) * np.dtype(manifest.id_type).itemsize
    require_space(folder, size, "the store without duplicates", "Free some space.")
    writer = StoreWriter(folder, arrays_of(manifest))
    file_starts = np.array(store.files["starts"])
    new_starts = np.zeros_like(file_starts)
    for hashes, bounds, keep in repeats.documents():
        for start in range(bounds[0], bounds[-1], _COPIED_TOKENS):
            stop = min(start + _COPIED_TOKENS, bounds[-1])
            ids = all_ids[start:stop][keep.repeat(np.diff(bounds.clip(start, stop)))]
            writer.append(IDS, ids)
            counts.text_bytes += int(tokenizer.byte_lengths[ids].sum())
        lengths = np.diff(bounds)
        ends = counts.tokens + np.cumsum(lengths * keep)  # in the copy
        spans, owners = spans_within(candidates, bounds)
        shifts = ends - bounds[1:]
        spans = (spans + shifts[owners, None])[keep[owners]]
        writer.append(VAL_SPANS, spans)
        writer.append(DOCUMENTS, np.rec.fromarrays([hashes, ends], DOCUMENT)[keep])
        new_starts += np.append(0, ends - counts.tokens)[bounds[:-1].searchsorted(file_starts)]
        counts.add(lengths[keep], spans)
        counts.tokens = int(ends[-1])
    counts.reserve = ValSelector(seen=counts.tokens, spared=counts.spare_tokens)
    write_json(folder / FILES, store.files | {"starts": new_starts.tolist()})
    keep_tokenizer(tokenizer, folder)
    return finish_store(folder, manifest)


def spans_within(spans: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Those of the sorted spans that start in a block of documents, and the index of each one's document."""
    first, last = spans[:, 0].searchsorted(bounds[[0, -1]])
    spans = spans[first:last]
    owners = bounds.searchsorted(spans[:, 0], "right") - 1
    return np.minimum(spans, bounds[owners + 1, None]), owners
