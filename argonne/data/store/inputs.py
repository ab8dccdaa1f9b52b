"""From the data flags to what each source is read from: its files, or a store."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic

from argonne.console import log
from argonne.data.loader import BatchSource, Dataset
from argonne.data.options import DataOptions, ReadOptions
from argonne.data.readers.base import File, as_file
from argonne.data.readers.sources import find_files, has_validation_split, list_files
from argonne.data.store.base import StoreT
from argonne.data.store.given import is_store, open_store
from argonne.errors import MissingData, UserError
from argonne.files import cache_folder
from argonne.hub import is_dataset


@dataclass
class Input(Generic[StoreT]):
    """One source of a mix, before it is split into training and validation."""

    name: str
    reading: ReadOptions
    files: Sequence[File] = ()
    store: StoreT | None = None  # once it is tokenized


def with_validation_splits(options: DataOptions, known: BatchSource | None, version: int) -> DataOptions:
    """Without --val-data, if every --data item has a validation split, those are the validation data."""
    if options.val_data or version == 1:
        return options
    if known:
        has_splits = bool(known.val_sources)
    else:
        reading = ReadOptions.of(options, 0, version)
        has_splits = all(not is_store(item) and has_validation_split(item, reading) for item in options.data or ())
    return replace(options, val_data=options.data) if has_splits else options


def find_inputs(
    options: DataOptions,
    previous: Sequence[Dataset],
    store_type: type[StoreT],
    matches: Callable[[ReadOptions, Any], bool],
    version: int,
    validation: bool,
    split: str = "train",
) -> list[Input[StoreT]]:
    """The sources of --data, or of --val-data.

    A resumed run's store in `previous` stands in for files that are gone or on the Hub, if its manifest `matches`.
    """
    apart = bool(options.mix) or (validation and version >= 3)
    groups = _group(options.val_data if validation else options.data, apart)
    if validation:
        split = "validation"

    def reopen(before: Dataset | None, reading: ReadOptions) -> StoreT | None:
        if folder := getattr(before, "folder", None):  # a stream has none
            moved = cache_folder(options.cache_dir) / store_type.subfolder / Path(folder).name
            for path in (folder, moved):
                with suppress(UserError):
                    store = store_type.verified(path)
                    if matches(reading, store.manifest):
                        return store
        return None

    def find(name: str, items: Sequence[str], reading: ReadOptions, before: Dataset | None) -> Input[StoreT]:
        if is_store(items[0]):
            store: Any = open_store(name, getattr(before, "folder", None), cache_folder(options.cache_dir))
            return Input(name, reading, store=store)
        if before and [before.name] == items and is_dataset(name):
            if store := reopen(before, reading):
                return Input(name, reading, store=store)
            urls = getattr(before, "files", [""])
            if options.streaming and "://" in urls[0]:  # the same commit, even if the branch has moved
                return Input(name, reading, [as_file(url) for url in urls])
        try:
            return Input(name, reading, _files(items, reading, split, options.streaming))
        except MissingData:
            store = reopen(before, reading)
            if store is None:
                raise
            log(f"{name} was not found: resuming from its tokenized copy, {store.folder}")
            return Input(name, reading, store=store)

    inputs = []
    for index, (name, items) in enumerate(groups.items()):
        reading = ReadOptions.of(options, index, version)
        before = previous[index] if len(previous) == len(groups) else None
        inputs.append(find(name, items, reading.whole if validation else reading, before))
    return inputs


def _group(items: Sequence[str] | None, apart: bool) -> dict[str, list[str]]:
    """Each source's items, by its name. They make one source, unless they are kept `apart` or are stores."""
    items = list(items or ())
    stores = list(filter(is_store, items))
    if len(items) > 1 and stores != items and not apart:
        if stores:
            raise UserError(
                f"{stores[0]} is a token store, and is given together with files. Give each a weight with --mix."
            )
        return {f"{items[0]} and {len(items) - 1} more": items}
    for item in items:
        if items.count(item) > 1:
            raise UserError(f"{item} is given twice. Give it once, with the sum of any weights in --mix.")
    return {item: [item] for item in items}


def _files(items: Sequence[str], reading: ReadOptions, split: str, streaming: bool | None) -> Sequence[File]:
    """A stream reads a Hub dataset's files in place."""
    if not streaming or not any(map(is_dataset, items)):
        return find_files(items, reading, split)
    files: list[File] = []
    for item in items:
        files += list_files(item) if is_dataset(item) else find_files([item], reading, split)
    return files
