"""Expanding --data items (files, folders, globs and Hub datasets) into data files."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path

from argonne.console import first_few, log, warn
from argonne.data.options import Format, ReadOptions
from argonne.data.readers.base import SPLITS, File, SkipCounter, as_file, format_of, read_head, suffix_of
from argonne.data.readers.json import is_settings
from argonne.data.readers.migrations import released_splits
from argonne.data.readers.text import is_text
from argonne.data.readers.token_files import SUFFIXES, is_side_file, is_token_file
from argonne.errors import MissingData, UserError
from argonne.files import read_json
from argonne.hub import download_dataset, is_dataset, list_dataset
from argonne.ownership import is_ours, without_ours

_CORPUS = (".txt", ".text", ".wet", ".warc", ".wat")
_PROSE = (*_CORPUS, ".md", ".markdown", ".rst")
_SCRIPTS = (".py", ".sh", ".ipynb")
_METADATA = re.compile(
    r"(readme|licen[cs]e|dataset_infos?|metadata)(\..*)?|(citation|changelog|copying)(\.(txt|md|cff))?"
    r"|requirements(-\w+)?\.txt",
    re.IGNORECASE,
)
_GENERATED = ("__pycache__", "__MACOSX", "node_modules")
_FIXTURES = {"test", "tests", "testdata", "fixtures", "examples", "docs"}
_FILLERS = {"of", "set", "data", "split"}  # as in `test-00000-of-00001` and `test_set`
_FEW_BYTES = 10_000


def find_files(paths: Iterable[str | Path], reading: ReadOptions, split: str = "train") -> list[Path]:
    """List each file once: in the order given, and sorted by name within a folder or a glob.

    Of a folder or a glob that has splits, `split` is read.
    """
    items = list(map(str, paths))
    if reading.version >= 3:  # a shell's glob also gives the indexes beside token files
        items = [item for item in items if not is_side_file(Path(item))] or items
    if split == "train" and reading.version >= 3:
        _refuse_mixed_splits([Path(item).absolute() for item in items if not is_dataset(item)])
    found: dict[str, Path] = {}
    for item in items:
        for file in download_dataset(item) if is_dataset(item) else _expand(item, reading, split):
            if (real := os.path.realpath(file)) in found:
                warn(f"{file} is given twice, and is read once. To repeat data, give it a weight with --mix.")
            found.setdefault(real, file)
    files = [file for file in found.values() if not _describes_a_dataset(file)]
    if not files:
        raise UserError("the given files are only a dataset's metadata, such as state.json. Give its folder.")
    return files


def _refuse_mixed_splits(paths: list[Path]) -> None:
    """A shell turns a glob without quotes into the files of every split."""
    splits = _by_split(Path(os.path.commonpath(paths or [Path()])), paths)
    if splits.pop("train", None) and splits:
        raise UserError(
            f"{min(splits.values())[0]} is named like data that is not for training. Leave it out of --data, or put "
            "the glob in quotes. To train on it too, rename it, or give each item a weight with --mix."
        )


def list_files(dataset: str) -> list[File]:
    """A Hub dataset's original files, which are read in place."""
    files = [as_file(name) for name in list_dataset(dataset)]
    for file in files:
        if format_of(file) == "text" and suffix_of(file) != ".txt":
            raise UserError(f"{dataset} holds {suffix_of(file)} files, which can't be streamed. Drop --streaming.")
    return files


def has_validation_split(item: str, reading: ReadOptions) -> bool:
    with suppress(MissingData):
        return {"train", "validation"} <= _splits(item, reading, SkipCounter(quiet=True)).keys()
    return False


def _expand(item: str, reading: ReadOptions, split: str) -> list[Path]:
    splits = _splits(item, reading, SkipCounter())
    if len(splits) > 1:
        names = ", ".join(sorted(splits))
        if split not in splits:
            if split == "train":
                raise UserError(f"{item} has the splits {names}, and no `train`. Name the files to read.")
            split = "test"
        log(f"{item}: of the splits {names}, reading `{split}`")
        splits = {split: splits[split]}
    files = [file for group in splits.values() for file in group]
    if not files:
        raise MissingData(
            f"{item} holds no data: no Arrow, Parquet, JSON, CSV, TSV, text or token files. "
            "Unpack any archives, and export PDF and EPUB as text."
        )
    for file in files:
        if not file.is_file():
            raise UserError(f"{file} is not a regular file. Data is read more than once, so save it to one first.")
        if reading.version >= 3 and file.stat().st_size < 200 and read_head(file).startswith(b"version https://git-"):
            raise UserError(f"{file} is a Git LFS pointer, and not the data. Run `git lfs pull` in its repository.")
    return files


def _splits(item: str, reading: ReadOptions, notes: SkipCounter) -> dict[str, list[Path]]:
    """The data files of a file, a folder or a glob, by split."""
    path = os.path.expanduser(item)
    if not os.path.exists(path) and os.path.exists(f"{path}.idx"):  # Megatron names its two files by their prefix
        path += ".bin"
    root = Path(path)
    matches = [root]
    if not os.path.exists(path):
        matches = list(map(Path, without_ours(sorted(glob.glob(path, recursive=True)))))
        root = next((parent for parent in root.parents if not glob.has_magic(str(parent))), root)
    if not matches:
        raise MissingData(f"no file matches {item}. Check the path, which is read from {Path.cwd()}.")
    if "**" in path:  # it matches both a folder and what the folder holds
        matches = [match for match in matches if not match.is_dir()] or matches
    found = {match: list(_walk(match, reading.version)) for match in matches}
    if reading.version < 3:
        return released_splits(found, reading.version)
    files = []
    for match, everything in found.items():
        kept = inside = list(filterfalse(is_side_file, everything))
        if match.is_dir():
            kept = _token_files(inside, reading) or _data_files(match, inside, reading.format)
        files += kept
        if left_out := sorted(str(file.relative_to(match)) for file in {*inside} - {*kept}):
            counts = f"{len(left_out)} of {len(inside)} files"
            notes.note(f"{match}: leaving out {counts}, which don't look like its data ({first_few(left_out, 3)})")
    return _by_split(root, files)


def _token_files(files: list[Path], reading: ReadOptions) -> list[Path]:
    """A folder's token files, unless they are incidental. Those of a known tool may lie beside their larger text."""
    tokens = [file for file in files if is_token_file(file, reading)]
    if not tokens or reading.format:
        return tokens
    others = _size(filterfalse(is_settings, {*files} - {*tokens}))
    is_known = any(_split_in(file.name) or file.suffix == ".ds" or file.with_suffix(".idx").exists() for file in tokens)
    return tokens if _size(tokens) > others * (0.1 if is_known else 10) else []


def _data_files(folder: Path, files: list[Path], given: Format | None) -> list[Path]:
    """A dataset's tables and prose, or a source tree's text files."""
    data = {file for file in files if not _METADATA.fullmatch(file.name)}
    if read_head(folder / "README.md").startswith(b"---"):  # a Hub dataset's card
        data = {file for file in data if file.suffix not in _SCRIPTS}
    tables = {file for file in data if format_of(file) != "text"}
    texts = {file for file in files if suffix_of(file) in _PROSE or (format_of(file) == "text" and is_text(file))}
    code = {file for file in texts & data if suffix_of(file) not in _PROSE}
    has_rows = not all(_FIXTURES & {*file.relative_to(folder).parts} or is_settings(file) for file in tables)
    has_corpus = len(code) < sum(suffix_of(file) in _CORPUS for file in data)
    if given:
        kept = {file for file in data & (tables | texts) if format_of(file) == given} or data
        others = set()
    elif has_rows or has_corpus or not code:
        kept = tables | (texts & data) - code
        others = code
    else:
        kept = texts
        others = tables
    if _size(others) > max(_size(kept), _FEW_BYTES):
        raise UserError(
            f"it is unclear whether {min(others)} is data. Choose with --format, as in --format text, or with a glob."
        )
    return [file for file in files if file in kept]


def _by_split(root: Path, files: list[Path]) -> dict[str, list[Path]]:
    """Group files by the Hub's rules: the split that a file's name has, else its nearest folder's, else `train`."""
    data = [file for file in files if file.suffix not in _SCRIPTS and not _METADATA.fullmatch(file.name)]
    names = {file: file.relative_to(root).parts[::-1] for file in data}
    splits = {file: next(filter(None, map(_split_in, names[file])), None) for file in data}
    if None in splits.values() or "train" not in splits.values():  # then `dev_blogs/` and a title are only names
        is_dataset = all(_is_table(file) or suffix_of(file) in _CORPUS for file in data)
        for file in data:
            plain = next(filter(None, map(_split_named, names[file])), None)
            if _is_table(file):
                splits[file] = _split_in(file.name) or plain
            else:
                splits[file] = plain if is_dataset else None
    groups: dict[str, list[Path]] = {}
    for file in files:
        groups.setdefault(splits.get(file) or "train", []).append(file)
    return groups


def _is_table(file: Path) -> bool:
    """A token file counts as one, since its name is no title."""
    return format_of(file) != "text" or file.suffix in SUFFIXES


def _split_in(name: str) -> str | None:
    """The last of a name's words that is a split's."""
    words = re.findall("[a-z]+", name.lower())
    return next((SPLITS[word] for word in reversed(words) if word in SPLITS), None)


def _split_named(name: str) -> str | None:
    """The split, if a name says nothing else."""
    words = re.findall("[a-z]+", name.lower().partition(".")[0])
    return SPLITS.get("".join(word for word in words if word not in _FILLERS))


def _size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.is_file())


def _walk(path: Path, version: int, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    if (real := path.resolve()) in above:  # a link back up the tree
        return
    if (path / "dataset_dict.json").is_file():
        if not (path / "train").is_dir():
            raise UserError(f"{path} has several splits and none is `train`. Give the folder of the one to read.")
        names = ["train", "validation", "test"] if version > 1 else ["train"]
        entries = [path / name for name in names if (path / name).is_dir()]
    elif _describes_a_dataset(path / "state.json"):
        entries = _saved_shards(path)
    else:
        try:
            entries = sorted(path.iterdir())
        except OSError as error:
            raise UserError(f"{path} could not be listed: {error.strerror}") from error
    if version >= 3 and {path / "documents", path / "attributes"} <= {*entries}:  # Dolma's scores of its documents
        entries.remove(path / "attributes")
    for entry in entries:
        if not entry.name.startswith(".") and entry.name not in _GENERATED and not is_ours(entry):
            yield from _walk(entry, version, (*above, real))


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
