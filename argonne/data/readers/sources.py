"""Expanding --data items (files, folders, globs and Hub datasets) into data files."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from argonne.console import log, warn
from argonne.data.readers.base import File, as_file, decompress, format_of, open_raw, suffix_of
from argonne.data.readers.text import detect_encoding
from argonne.errors import MissingData, UserError
from argonne.files import read_json
from argonne.hub import download_dataset, is_dataset, list_dataset
from argonne.ownership import is_ours, without_ours

_PROSE = (".txt", ".text", ".md", ".markdown", ".rst")
_METADATA = ("readme", "license", "licence", "dataset_info", "dataset_infos")
_GENERATED = ("__pycache__", "__MACOSX", "node_modules")
_SPLITS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval|evaluation"}


def find_files(paths: Iterable[str | Path], split: str | None = "train") -> list[Path]:
    """List each file once: in the order given, and sorted by name within a folder or a glob.

    Of a folder that has splits, `split` is read. None reads folders as release 0.1.0 did, for the runs that it began.
    """
    found: dict[str, Path] = {}
    for item in map(str, paths):
        for file in download_dataset(item) if is_dataset(item) else _expand(item, split):
            if (real := os.path.realpath(file)) in found:
                warn(f"{file} is given twice, and is read once. To repeat data, give it a weight with --mix.")
            found.setdefault(real, file)
    files = [file for file in found.values() if not _describes_a_dataset(file)]
    if not files:
        raise UserError("the given files are only a dataset's metadata, such as state.json. Give its folder.")
    tests = [file for file in files if format_of(file) != "text" and _split_of(file.name) in ("validation", "test")]
    if split == "train" and 0 < len(tests) < len(files):
        warn(f"{tests[0]} is named like data that is not for training, and is read with the rest.")
    return files


def list_files(dataset: str) -> list[File]:
    """A Hub dataset's original files, which are read in place."""
    files = [as_file(name) for name in list_dataset(dataset)]
    for file in files:
        if format_of(file) == "text" and suffix_of(file) != ".txt":
            raise UserError(f"{dataset} holds {suffix_of(file)} files, which can't be streamed. Drop --streaming.")
    return files


def has_validation_split(item: str) -> bool:
    folder = Path(item).expanduser()
    return folder.is_dir() and "validation" in _by_split(folder, _data_files(folder, list(_walk(folder))))


def _expand(item: str, split: str | None) -> list[Path]:
    path = os.path.expanduser(item)
    matches = [path] if os.path.exists(path) else without_ours(sorted(glob.glob(path, recursive=True)))
    if not matches:
        raise MissingData(f"no file matches {item}. Check the path, which is read from {Path.cwd()}.")
    if "**" in path:  # it matches both a folder and what the folder holds
        matches = [match for match in matches if not os.path.isdir(match)] or matches
    files = [file for at in map(Path, matches) for file in (_in_folder(at, split) if at.is_dir() else [at])]
    if not files:
        raise MissingData(f"{item} holds no data: no Arrow, Parquet, JSON, CSV, TSV or text files")
    for file in files:
        if not file.is_file():
            raise UserError(f"{file} is not a regular file. Data is read more than once, so save it to one first.")
    return files


def _in_folder(folder: Path, split: str | None) -> list[Path]:
    files = list(_walk(folder, train_only=not split))
    kept = _data_files(folder, files, weigh=bool(split))
    if left_out := sorted(os.path.relpath(file, folder) for file in {*files} - {*kept}):
        examples = ", ".join(left_out[:3]) + ", ..." * (len(left_out) > 3)
        log(f"{folder}: leaving out {len(left_out)} of {len(files)} files, which don't look like its data ({examples})")
    splits = _by_split(folder, kept)
    if not split or len(splits) == 1:
        return kept
    if split not in splits:
        split = "train"
    log(f"{folder}: of the splits {', '.join(sorted(splits))}, reading `{split}`")
    return splits[split]


def _data_files(folder: Path, files: list[Path], weigh: bool = True) -> list[Path]:
    """Choose a dataset's tables and prose, or a source tree's text. With `weigh`, refuse to drop most of the bytes."""
    tables = {file for file in files if format_of(file) != "text"}
    texts = {file for file in files if file not in tables and (suffix_of(file) in _PROSE or _is_text(file))}
    metadata = {file for file in files if file.name.partition(".")[0].lower() in _METADATA}
    code = {file for file in texts - metadata if suffix_of(file) not in _PROSE}
    dataset = (tables | texts) - code - metadata
    is_source_tree = len(code) > len(tables) or not tables  # whose JSON and CSV files are settings and fixtures
    kept, other = (texts, tables) if is_source_tree else (dataset, code)
    if weigh and is_source_tree and _size(tables) > 10 * _size(code):
        kept = dataset
    elif weigh and _size(other) > max(_size(kept), 10_000):
        raise UserError(f"it is unclear whether {min(other)} is data. Name the data's files, as in '{folder}/*.jsonl'.")
    return [file for file in files if file in kept]


def _by_split(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    """Group files by the split in their path, as on the Hub. All are `train` if unnamed ones outweigh that split."""
    names = {file: _split_of(str(file.relative_to(folder))) for file in files}
    if _size(file for file in files if names[file] == "train") <= _size(file for file in files if not names[file]):
        return {"train": files}
    groups: dict[str, list[Path]] = {}
    for file, split in names.items():
        groups.setdefault(split or "train", []).append(file)
    return groups


def _split_of(path: str) -> str | None:
    words = (word for part in path.lower().split("/") for word in reversed(re.findall("[a-z]+", part)))
    return next((split for word in words for split, names in _SPLITS.items() if re.fullmatch(names, word)), None)


def _size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.is_file())


def _walk(folder: Path, train_only: bool = False, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # a link back up the tree
        return
    if (folder / "dataset_dict.json").is_file():
        if not (folder / "train").is_dir():
            raise UserError(f"{folder} has several splits and none is `train`. Give the folder of the one to read.")
        entries = [folder / name for name in (["train"] if train_only else _SPLITS) if (folder / name).is_dir()]
    elif _describes_a_dataset(folder / "state.json"):
        entries = _saved_shards(folder)
    else:
        try:
            entries = sorted(folder.iterdir())
        except OSError as error:
            raise UserError(f"{folder} could not be listed: {error.strerror}") from error
    for entry in entries:
        if not entry.name.startswith(".") and entry.name not in _GENERATED and not is_ours(entry):
            yield from _walk(entry, train_only, (*above, real)) if entry.is_dir() else [entry]


def _saved_shards(folder: Path) -> list[Path]:
    """The shards of a `save_to_disk` folder, without the cache files that `map` leaves there."""
    try:
        shards = [folder / shard["filename"] for shard in read_json(folder / "state.json")["_data_files"]]
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder / 'state.json'} does not list a dataset's shards. Save the dataset again.") from error
    for shard in shards:
        if not shard.is_file():
            raise MissingData(f"{shard} is missing from its dataset. Copy the folder again.")
    return shards


def _describes_a_dataset(file: Path) -> bool:
    pair = ("state.json", "dataset_info.json")
    return file.name in pair and all(file.with_name(name).is_file() for name in pair)


def _is_text(file: Path) -> bool:
    if not file.is_file():
        return False
    with open_raw(file) as raw:
        head = decompress(raw, file).read(4096)
    return detect_encoding(head) is not None and not head.startswith(b"%PDF")
