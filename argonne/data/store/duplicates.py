"""Exact deduplication: finding duplicate documents, dropping them, and keeping held-out ones out of training.

Documents are compared by a 64-bit hash of their ids. The hashes are read in blocks and sorted on disk, so memory holds
one block, and a bit for each document.
"""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
import xxhash

from argonne.console import log_if_large
from argonne.data.store.base import StoreWriter
from argonne.data.store.cache import cached_file
from argonne.data.store.tokenize import count_documents, save_store_tokenizer
from argonne.data.store.tokens import (
    DOCUMENT,
    DOCUMENTS,
    IDS,
    VAL_SPANS,
    Counts,
    MemmapDataset,
    TokenManifest,
    TokenStore,
    ValSelector,
    holdout_size,
)
from argonne.errors import UserError
from argonne.files import require_space

BLOCK_DOCUMENTS = 1 << 17

_COPIED_TOKENS = 1 << 21
_NUMBERED = np.dtype([("hash", "<u8"), ("number", "<i8")])


def find_duplicates(stores: Sequence[TokenStore], cache: Path) -> np.ndarray:
    """A packed bit mask over the stores' documents, in order, set where one duplicates an earlier one."""
    indexes = [_index(store, cache) for store in stores]
    count = sum(map(_length, indexes))

    def numbered() -> Iterator[np.ndarray]:
        first = 0
        for block in chain.from_iterable(_read(index, DOCUMENT) for index in indexes):
            block = block.view(_NUMBERED)
            block["number"] = np.arange(first, first := first + len(block))
            yield block

    def find(scratch: Path) -> np.ndarray:
        bits = np.zeros(count // 8 + 1, np.uint8)
        for numbers in _repeated(numbered(), count, scratch):
            np.bitwise_or.at(bits, numbers >> 3, (128 >> (numbers & 7)).astype(np.uint8))
        return bits

    def write(path: Path) -> None:
        log_if_large("sorting the documents' hashes, to find repeated ones", count * _NUMBERED.itemsize)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            find(Path(scratch)).tofile(path)

    if count <= BLOCK_DOCUMENTS:  # it needs no disk, so a store can be trained on with a read-only cache
        return find(cache)
    return np.fromfile(cached_file(cache / "repeats", _key(stores), write), np.uint8)


def count_bits(bits: np.ndarray) -> int:
    return sum(int(np.unpackbits(bits[at : at + BLOCK_DOCUMENTS]).sum()) for at in range(0, len(bits), BLOCK_DOCUMENTS))


def _repeated(blocks: Iterable[np.ndarray], count: int, scratch: Path, used_bits: int = 0) -> Iterator[np.ndarray]:
    """Yield the numbers of entries whose hash came before. More than one block is bucketed on disk by hash prefix."""
    if count <= BLOCK_DOCUMENTS or used_bits > 56:
        blocks = [np.concatenate([*blocks, np.empty(0, _NUMBERED)])]
    bits, parts = min(8, (count // BLOCK_DOCUMENTS).bit_length() + 1), set()
    for block in blocks:
        block = block[np.argsort(block["hash"], kind="stable")]
        is_repeat = np.append(False, block["hash"][1:] == block["hash"][:-1])[: len(block)]
        yield block["number"][is_repeat]
        if len(block) < count:
            block = block[~is_repeat]
            keys, starts = np.unique(block["hash"] << np.uint64(used_bits) >> np.uint64(64 - bits), return_index=True)
            for key, entries in zip(keys, np.split(block, starts[1:]), strict=True):
                parts.add(part := scratch / f"{used_bits}-{key}")
                with part.open("ab") as file:
                    file.write(entries.data)
    for part in parts:
        yield from _repeated(_read(part, _NUMBERED), _length(part), scratch, used_bits + bits)
        part.unlink()


def without_duplicates(stores: dict[str, TokenStore], repeats: np.ndarray, cache: Path) -> dict[str, TokenStore]:
    """Each store itself, or else a cached copy without the documents that repeat an earlier one of any store."""
    result, first = {}, 0
    for position, (name, store) in enumerate(stores.items()):
        documents = partial(_documents, store, cache, repeats, first)
        count = _length(_index(store, cache))
        kept = sum(int(is_first.sum()) for _, _, is_first in documents())
        if not kept:
            raise UserError(f"--dedup leaves nothing of {name}: all of it is in an earlier source. Leave it out.")
        key = ["dedup", _key(list(islice(stores.values(), position + 1))), vars(store.manifest.reading)]
        result[name] = store if kept == count else TokenStore.cached(cache, key, partial(_copy, store, documents()))
        first += count
    return result


def _copy(store: TokenStore, documents: Iterator[tuple[np.ndarray, ...]], folder: Path) -> TokenManifest:
    """Write a store of the documents that are marked to be kept, with their validation candidates."""
    tokenizer, manifest, all_ids = store.tokenizer(), store.manifest, store.ids()
    require_space(folder, (store.folder / IDS).stat().st_size, "the store without duplicates", "Free some space.")
    counts = Counts(skipped=manifest.counts.skipped)
    writer = StoreWriter(folder, replace(manifest, counts=counts).arrays() | {DOCUMENTS: (DOCUMENT, 0)})
    for hashes, bounds, keep in documents:
        lengths = np.diff(bounds)
        ends = counts.tokens + np.cumsum(lengths * keep)
        for start in range(bounds[0], bounds[-1], _COPIED_TOKENS):
            stop = min(start + _COPIED_TOKENS, bounds[-1])
            ids = all_ids[start:stop][np.repeat(keep, np.diff(bounds.clip(start, stop)))]
            writer.append(IDS, ids)
            counts.text_bytes += int(tokenizer.byte_lengths[ids].sum())
        spans = store.memmap(VAL_SPANS).reshape(-1, 2) if manifest.counts.spare_spans else np.empty((0, 2), int)
        spans, owners = _within(spans, bounds)
        spans = (spans + (ends - bounds[1:])[owners, None])[keep[owners]]
        writer.append(VAL_SPANS, spans)
        writer.append(DOCUMENTS, np.rec.fromarrays([hashes[keep], ends[keep]], DOCUMENT))
        count_documents(counts, lengths[keep])
        counts.tokens, counts.spare_spans = int(ends[-1]), counts.spare_spans + len(spans)
        counts.spare_tokens += int(np.diff(spans).sum())
    counts.reserve = ValSelector(seen=counts.tokens, spared=counts.spare_tokens)
    save_store_tokenizer(tokenizer, folder)
    return replace(manifest, sha256=writer.hashes[IDS].hexdigest(), counts=counts)


def without_leaks(sources: Sequence[MemmapDataset], cache: Path) -> list[MemmapDataset]:
    """Choose each source's hold-out among distinct documents, and exclude its copies from every source's training."""
    stores = [TokenStore(source.folder) for source in sources]

    def write(path: Path) -> None:
        chosen = [_hold_out(store, source.held, cache) for store, source in zip(stores, sources, strict=True)]
        pieces = np.concatenate([pieces for _, pieces in chosen])
        arrays = {f"held{index}": spans for index, (spans, _) in enumerate(chosen)}
        arrays |= {f"untrained{index}": _occurrences(store, pieces, cache) for index, store in enumerate(stores)}
        with path.open("wb") as file:
            np.savez(file, **arrays)  # type: ignore[arg-type]

    path = cached_file(cache / "holdouts", [_key(stores), [source.held for source in sources]], write)
    result = []
    for index, source in enumerate(sources):
        source = replace(source, spans=(str(path), index))
        held, excluded = (int(np.diff(spans).sum()) for spans in source.val_and_excluded_spans())
        result.append(replace(source, held=held, copies=excluded - held))
    return result


def _hold_out(store: TokenStore, tokens: int, cache: Path) -> tuple[np.ndarray, np.ndarray]:
    """Choose up to `tokens` to hold out.

    Returns [n, 2] spans in the store, and the same as [n, 3] pieces: (document hash, start, end) within a document.
    """
    counts, documents = store.manifest.counts, partial(_documents, store, cache, find_duplicates([store], cache), 0)
    distinct = sum(int(np.diff(bounds)[is_first].sum()) for _, bounds, is_first in documents())
    tokens = holdout_size(distinct, tokens)

    def of_first_occurrences(candidates: np.ndarray) -> np.ndarray:
        found = []
        for hashes, bounds, is_first in documents():
            spans, owners = _within(candidates, bounds)
            found.append(np.c_[spans, hashes.view(np.int64)[owners], spans - bounds[owners, None]][is_first[owners]])
        return np.concatenate(found)

    wanted = min(counts.spare_tokens, tokens * counts.tokens // distinct) if counts.reserve.is_enough else 0
    rows = of_first_occurrences(store.val_spans(wanted) if wanted else np.empty((0, 2), int))
    if 2 * np.diff(rows[:, :2]).sum() < tokens:  # too few candidates, so the end of the distinct text is held out
        last, ahead = [], distinct - tokens
        for _, bounds, is_first in documents():
            starts, ends = bounds[:-1][is_first], bounds[1:][is_first]
            beyond = np.cumsum(ends - starts) - ahead
            last.append(np.c_[np.maximum(starts, ends - beyond), ends][beyond > 0])
            ahead -= int((ends - starts).sum())
        rows = of_first_occurrences(np.concatenate(last))
    excess = np.cumsum(lengths := rows[:, 1] - rows[:, 0]) - tokens
    rows[:, [1, 4]] -= excess.clip(0)[:, None]
    rows = rows[excess < lengths]
    return rows[:, :2], rows[:, 2:]


def _occurrences(store: TokenStore, pieces: np.ndarray, cache: Path) -> np.ndarray:
    """[n, 2] sorted, disjoint spans that cover every copy of `_hold_out`'s pieces in this store."""
    pieces, found = pieces[np.argsort(pieces[:, 0])], []
    for hashes, bounds, _ in _documents(store, cache):
        low, high = (np.searchsorted(pieces[:, 0], hashes.view(np.int64), side) for side in ("left", "right"))
        owners = np.repeat(np.arange(len(hashes)), high - low)
        matched = low[owners] + np.arange(len(owners)) - np.searchsorted(owners, owners)
        found.append(np.minimum(bounds[owners, None] + pieces[matched, 1:], bounds[owners + 1, None]))
    spans = np.concatenate(found)
    spans = spans[np.argsort(spans[:, 0])]
    spans[:, 1] = np.maximum.accumulate(spans[:, 1])
    spans[1:, 0] = np.maximum(spans[1:, 0], spans[:-1, 1])
    return spans[spans[:, 0] < spans[:, 1]]


def _within(spans: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Those of the sorted spans that start in a block of documents, and the index of each one's document."""
    spans = spans[slice(*np.searchsorted(spans[:, 0], bounds[[0, -1]]))]
    owners = np.searchsorted(bounds, spans[:, 0], "right") - 1
    return np.minimum(spans, bounds[owners + 1, None]), owners


def _documents(
    store: TokenStore, cache: Path, repeats: np.ndarray | None = None, first: int = 0
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield blocks of documents as (hashes [n], bounds [n + 1], is_first [n]). The store's bits start at `first`."""
    start = 0
    for block in _read(_index(store, cache), DOCUMENT):
        is_first, stop = np.ones(len(block), bool), first + len(block)
        if repeats is not None:
            is_first = np.unpackbits(repeats[first // 8 : stop // 8 + 1])[first % 8 :][: len(block)] == 0
        yield block["hash"], np.append(start, block["end"]), is_first
        first, start = stop, block["end"][-1]


def _index(store: TokenStore, cache: Path) -> Path:
    """The file of a store's documents. Release 0.1.0 wrote none, so there they are found by their end tokens."""
    if (own := store.folder / DOCUMENTS).is_file() and _length(own) == store.manifest.counts.documents:
        return own

    def write(path: Path) -> None:
        log_if_large(f"hashing the documents of {store.folder}", (store.folder / IDS).stat().st_size)
        end_id, digest, done = store.tokenizer().end_id, xxhash.xxh3_64(), 0
        with path.open("wb") as file:
            for ids in store.read_in_order():
                entries, start = [], 0
                for end in (np.flatnonzero(ids == end_id) + 1).tolist():
                    digest.update(ids[start:end].data)
                    entries.append((digest.intdigest(), done + end))
                    digest, start = xxhash.xxh3_64(), end
                digest.update(ids[start:].data)
                file.write(np.array(entries, DOCUMENT).data)
                done += len(ids)

    return cached_file(cache / "documents", store.manifest.sha256, write)


def _key(stores: Sequence[TokenStore]) -> list[tuple[str, int, bool]]:
    return [
        (store.manifest.sha256, store.manifest.counts.documents, (store.folder / DOCUMENTS).exists())
        for store in stores
    ]


def _read(path: Path, dtype: np.dtype) -> Iterator[np.ndarray]:
    with path.open("rb") as file:
        while len(block := np.fromfile(file, dtype, BLOCK_DOCUMENTS)):
            yield block


def _length(path: Path) -> int:
    return path.stat().st_size // DOCUMENT.itemsize
