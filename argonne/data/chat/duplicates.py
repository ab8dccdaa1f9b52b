"""Duplicate conversations: dropping them for --dedup, and counting those of --val-data that are trained on."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from argonne.console import log, plural, warn
from argonne.data.chat.store import IDS, LABELS, TABLE, UNUSED, ExampleManifest, ExampleStore
from argonne.data.loader import batched
from argonne.data.store.base import StoreWriter
from argonne.errors import UserError


def without_duplicates(stores: dict[str, ExampleStore], cache: Path) -> dict[str, ExampleStore]:
    """Each store itself, or else a cached copy without the examples that repeat an earlier one of any store."""
    result, seen, key = {}, set(), ["dedup"]
    for name, store in stores.items():
        kept = []
        for index in range(store.manifest.examples):
            example = store.example(index)
            if (digest := xxhash.xxh3_64_intdigest(example.ids.tobytes() + example.labelled.tobytes())) not in seen:
                seen.add(digest)
                kept.append(index)
        if not kept:
            raise UserError(f"--dedup leaves nothing of {name}: all of it is in an earlier source. Leave it out.")
        key += [store.manifest.recipe, store.manifest.sha256]
        is_whole = len(kept) == store.manifest.examples
        result[name] = store if is_whole else ExampleStore.cached(cache, key, partial(_copy, store, kept))
    return result


def _copy(store: ExampleStore, kept: list[int], folder: Path) -> ExampleManifest:
    manifest, entries = store.manifest, store.memmap(TABLE)[kept]
    writer = StoreWriter(folder, replace(manifest, examples=0, tokens=0).arrays())
    for examples in batched(map(store.example, kept), 1024):
        writer.append(IDS, np.concatenate([example.ids for example in examples]))
        writer.append(LABELS, np.concatenate([example.labelled for example in examples]))
    writer.append(TABLE, entries)
    (folder / UNUSED).write_text("\n".join(store.unused()), encoding="utf-8")
    sha256 = writer.combined_sha256()
    dropped = manifest.dropped | {"repeated": manifest.examples - len(kept)}
    return replace(manifest, sha256=sha256, examples=len(kept), tokens=int(entries["length"].sum()), dropped=dropped)


def report_leak(stores: Iterable[ExampleStore], val_stores: Iterable[ExampleStore]) -> None:
    """Log how many validation conversations are trained on. N-grams would also match the template's own text."""
    hashes, val_hashes = (
        np.concatenate([store.memmap(TABLE)["hash"] for store in group]) for group in (stores, val_stores)
    )
    leaked = int(np.isin(val_hashes, hashes).sum())
    message = f"{leaked:,} of {plural(len(val_hashes), 'validation conversation')} are also in the training data"
    if 2 * leaked > len(val_hashes):
        warn(f"{message}, so the validation loss will be too low. Give --val-data other conversations.")
    else:
        log(message)
