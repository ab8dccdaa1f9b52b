"""How releases 0.1.0 and 0.2.0 chose a folder's files and read quotes, for the runs that they began."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from argonne.data.readers.base import SPLITS, suffix_of
from argonne.data.readers.text import is_text

_TABLES = r"\.(arrows?|feather|ipc|parquet|pq|jsonl?|ndjson|jsonlines|csv|tsv|tab)"
_PROSE = (".txt", ".text", ".md", ".markdown", ".rst")
_METADATA = ("readme", "license", "licence", "dataset_info", "dataset_infos")


def released_splits(found: dict[Path, list[Path]], version: int) -> dict[str, list[Path]]:
    """What was read as --data and as --val-data. `found` has the files under each path that an item matches."""
    train: list[Path] = []
    validation: list[Path] = []
    for path, files in found.items():
        if path.is_dir():
            files = _data_files(files, version)
        names = {file: _split_of(str(file.relative_to(path))) for file in files}
        unnamed = [file for file in files if not names[file]]
        if version == 1 or _size(file for file in files if names[file] == "train") <= _size(unnamed):
            names = dict.fromkeys(files)
        own = [file for file in files if names[file] in ("train", None)]
        train += own
        validation += [file for file in files if names[file] == "validation"] or own
    return {"train": train} if validation == train else {"train": train, "validation": validation}


def _data_files(files: list[Path], version: int) -> list[Path]:
    tables = {file for file in files if re.fullmatch(_TABLES, suffix_of(file))}
    texts = {file for file in files if file not in tables and (suffix_of(file) in _PROSE or is_text(file))}
    metadata = {file for file in files if file.name.partition(".")[0].lower() in _METADATA}
    code = {file for file in texts - metadata if suffix_of(file) not in _PROSE}
    tables_outweigh = version > 1 and _size(tables) > 10 * _size(code)
    is_dataset = tables_outweigh or (tables and len(code) <= len(tables))
    kept = (tables | texts) - code - metadata if is_dataset else texts
    return [file for file in files if file in kept]


def _split_of(path: str) -> str | None:
    words = (word for part in path.lower().split("/") for word in reversed(re.findall("[a-z]+", part)))
    return next((SPLITS[word] for word in words if word in SPLITS), None)


def _size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.is_file())


def took_quotes_as_text(lines: list[str], as_csv: list[Any], as_text: list[Any], columns: int, is_cut: bool) -> bool:
    """Whether fewer of the lines are broken as text than as CSV. The two lists say which rows fit the header."""
    if is_cut:
        as_csv = as_csv[:-1]
    merged = columns > 1 and len(lines) - len(as_csv) > is_cut
    escaped = sum('""' in line for line in lines)
    return as_text.count(False) + escaped < as_csv.count(False) + merged
