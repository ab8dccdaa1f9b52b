"""Duplicate conversations: dropping them for --dedup."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import xxhash

from argonne.data.chat.store import TABLE, UNUSED, ExampleManifest, ExampleStore, append_examples
from argonne.data.loader import batched
from argonne.data.store.base import FILES, StoreWriter
from argonne.data.store.duplicates import Repeats, drop_repeats, find_repeats
from argonne.files import write_json


def without_duplicates(stores: dict[str, ExampleStore], cache: Path) -> dict[str, ExampleStore]:
    """Each store itself, or else a cached copy without the examples that repeat an earlier one of any store."""
    repeats = find_repeats(list(map(_hashes, stores.values())), _key(stores.values()), cache)
    return drop_repeats(stores, repeats, _key, _copy, cache)


def _hashes(store: ExampleStore) -> np.ndarray:
    examples = map(store.example, range(store.manifest.examples))
    hashes = (xxhash.xxh3_64_intdigest(example.ids.tobytes() + example.labelled.tobytes()) for example in examples)
    return np.fromiter(hashes, [("hash", "<u8")])


def _key(stores: Iterable[ExampleStore]) -> list:
    return [part for store in stores for part in (store.manifest.recipe, store.manifest.sha256)]


def _copy(store: ExampleStore, repeats: Repeats, folder: Path) -> ExampleManifest:
    manifest = replace(store.manifest, texts=0)
    kept = np.flatnonzero(~repeats.mask(0, manifest.examples)).tolist()
    entries = store.memmap(TABLE)[kept]
    writer = StoreWriter(folder, replace(manifest, examples=0, tokens=0).arrays())
    for examples in batched(map(store.example, kept), 1024):
        append_examples(writer, examples)
    writer.append(TABLE, entries)
    write_json(folder / FILES, store.files | {"starts": np.searchsorted(kept, store.files["starts"]).tolist()})
    (folder / UNUSED).write_text("\n".join(store.unused()), encoding="utf-8")
    return replace(
        manifest,
        sha256=writer.combined_sha256(),
        examples=len(kept),
        tokens=int(entries["length"].sum()),
        dropped=manifest.dropped | {"repeated": repeats.count()},
    )
