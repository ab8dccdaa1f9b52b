"""Whose file is it? Argonne overwrites or deletes only what it wrote, and never what another stored thing needs.

Every write and delete outside a temporary name asks here first. The same answers keep our files out of the data.
"""

import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from argonne.files import TEMPORARY, remove

SETTINGS = "config.yaml"
RESOLVED_SETTINGS = "config.resolved.yaml"  # where the settings go if config.yaml is the user's
REPLACED = "replaced"  # in an export: the files of another program that it took the place of
GGUF_MARK = "argonne.exported"  # a metadata key, ahead of the tokenizer's long lists

CHECKPOINT = r"checkpoint_step_(\d+)(\.pth)?"
KEPT_BASE = r"base-[0-9a-f]{16}"
WEIGHTS_AND_CODE = r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|modeling_argonne\w*\.py"  # of an export

# A run's JSON files, by the keys that each of their entries has.
_KEYS = {
    "run.json": {"plan", "plan_key"},
    "pushed.json": {"commits", "blobs"},
    "timeline.json": {"format", "step", "workers"},
    "metrics.jsonl": {"step", "elapsed_s"},
    "parent.jsonl": {"step", "elapsed_s"},
    "events.jsonl": {"step", "event", "detail"},
    "cursors.jsonl": {"step", "cursor"},
    "samples.jsonl": {"step", "prompt", "text"},
}
_RUN_NAMES = "|".join([CHECKPOINT, KEPT_BASE, "final", "adapter", *map(re.escape, _KEYS)])
_SET_ASIDE = r"(\.(of-\d+-steps|damaged|diverged)(-\d+)?)?"
_MODEL_FILES = (
    r"(generation_|tokenizer_)?config\.json|tokenizer\.json|special_tokens_map\.json|chat_template\.jinja|README\.md"
    rf"|{WEIGHTS_AND_CODE}"
)
_CACHE_FOLDERS = "stores|conversations|tokenizers|hashes|repairs|repeats|holdouts|documents|duplicates|cuts|overlaps"
_CACHE_ENTRY = r"[0-9a-f]{24}([0-9a-f]{8})?(\.json|\.partial|\.jobs)?(\.lock)?"
_SEAL = "# Written by Argonne, which leaves this file alone once it is edited. Checksum: {:08x}\n"
_HEAD_BYTES = 1 << 20


def is_run(folder: Path) -> bool:
    """Whether a run has begun here. A checkpoint counts by itself, since it may have been copied without the rest."""
    checkpoints = (path for path in folder.glob("checkpoint_step_*") if re.fullmatch(CHECKPOINT, path.name))
    return _has_our_keys(folder / "run.json") or any(checkpoints)


def is_checkpoint(path: Path) -> bool:
    """Whether Argonne wrote this checkpoint. Other trainers use the same names."""
    if path.is_dir():
        return b'"format_version"' in _head(path / "manifest.json")
    try:
        with zipfile.ZipFile(path) as archive:
            return any(b"format_version" in archive.read(name) for name in archive.namelist() if name.endswith(".pkl"))
    except (OSError, zipfile.BadZipFile):
        return False


def is_export(folder: Path) -> bool:
    """Whether Argonne wrote the model here. transformers keeps our entry when it saves one, and adds its version."""
    config = _first_object(folder / "config.json") or {}
    return "argonne" in config and "transformers_version" not in config


def is_store_folder(folder: Path) -> bool:
    """Whether `prepare --store` began this folder."""
    return bool(re.match(rb'{\s*"format": \d+,\s*"latest": ', _head(folder / "store.json")))


def is_gguf_export(path: Path) -> bool:
    head = _head(path)
    return head.startswith(b"GGUF") and GGUF_MARK.encode() in head


def is_report(path: Path) -> bool:
    return " · Argonne</title>".encode() in _head(path)


def sealed(text: str) -> str:
    """YAML under a comment that has its checksum, by which we know the file again, and know that nobody edited it."""
    return _SEAL.format(zlib.crc32(text.encode())) + text


def is_sealed(path: Path) -> bool:
    text = path.read_bytes().decode(errors="replace") if path.is_file() else ""
    return text == sealed(text.partition("\n")[2])


def settings_file(out: Path) -> Path | None:
    """Where a run may write its settings. None if the user has a file under both names."""
    usual = out / SETTINGS
    other = out / RESOLVED_SETTINGS
    if not os.path.lexists(other) and (not os.path.lexists(usual) or (is_run(out) and is_sealed(usual))):
        return usual
    return other if not os.path.lexists(other) or is_sealed(other) else None


def others_files(out: Path) -> list[str]:
    """The names in `out` that a run needs for itself, and under which something else is stored."""
    if _has_our_keys(out / "run.json"):
        return []
    if is_run(out):  # a file that can't be parsed is taken for one of ours that was cut short
        return [name for name in _KEYS if _first_object(out / name) is not None and not _has_our_keys(out / name)]
    names = [path.name for path in _entries(out) if not _is_temporary(path.name)]
    taken = rf"(?!{KEPT_BASE})({_RUN_NAMES})|\..*{re.escape(TEMPORARY)}"
    return sorted(name for name in names if re.fullmatch(taken, name))


def belongs_to_run(path: Path) -> bool:
    """Whether a run has this name in its folder, or may yet write it."""
    return bool(re.fullmatch(rf"({_RUN_NAMES}|tensorboard|wandb){_SET_ASIDE}", path.name)) and is_run(path.parent)


def is_ours(path: Path) -> bool:
    """Whether this file or folder is the output of a run, an export, a report, `prepare` or the cache."""
    name = path.name
    folder = path.parent
    if belongs_to_run(path):
        return True
    if re.fullmatch(r"rank\d+\.(log|alive)", name):
        return folder.name == "logs" and is_run(folder.parent)
    if re.fullmatch(r"step\d+-rank\d+\.json", name):
        return folder.name == "profile" and is_run(folder.parent)
    if name in (SETTINGS, RESOLVED_SETTINGS):  # by content alone, so that the answer doesn't change once a run begins
        return b"\nrollback_spikes: " in _head(path)
    if re.fullmatch(_MODEL_FILES, name):
        return is_export(folder)
    if name == "compiled":
        return any(is_ours(entry) for kind in _CACHE_FOLDERS.split("|") for entry in _entries(folder / kind))
    if re.fullmatch(_CACHE_FOLDERS, folder.name) and re.fullmatch(_CACHE_ENTRY, name):
        return True
    if is_store_folder(path):
        return True
    if path.suffix == ".gguf":
        return is_gguf_export(path)
    return path.suffix in (".html", ".htm") and is_report(path)


def without_ours(paths: list[str]) -> list[str]:
    """The paths that are not ours, and lie in nothing of ours."""
    ours = cache(is_ours)
    return [path for path in paths if not is_ours(Path(path)) and not any(map(ours, Path(path).parents))]


def hold(checkpoint: Path) -> None:
    """Mark a checkpoint as needed by an upload. The mark is a file, since another process does the pruning."""
    _mark(checkpoint).touch()


def keep(out: Path, step: int) -> None:
    """Mark a step's checkpoint as never to be pruned, whatever flags a later command has."""
    (out / f".keep-checkpoint_step_{step}").touch()


def is_held(checkpoint: Path) -> bool:
    return _mark(checkpoint).exists() or checkpoint.with_name(f".keep-{checkpoint.stem}").exists()


def release(checkpoint: Path) -> None:
    _mark(checkpoint).unlink(missing_ok=True)


def release_all(out: Path) -> None:
    """Drop the marks of uploads that have ended with their command, and the links that 0.1.0 made for its uploads."""
    for path in _entries(out):
        if re.fullmatch(rf"\.uploading-({CHECKPOINT}|[a-z0-9_]{{8}})", path.name):
            remove(path)


def _mark(checkpoint: Path) -> Path:
    return checkpoint.with_name(f".uploading-{checkpoint.name}")


def remove_temporaries(folder: Path, names: str = _RUN_NAMES) -> None:
    """Delete the half-written `names` that a killed process left. The caller must hold the folder's lock."""
    for path in _entries(folder):
        if _is_temporary(path.name, names):
            remove(path)


def _is_temporary(name: str, names: str = _RUN_NAMES) -> bool:
    written = rf"{names}|config(\.resolved)?\.yaml"
    return bool(re.fullmatch(rf"\.({written})\.(\d+|parts|pruned|replaced){re.escape(TEMPORARY)}", name))


def _entries(folder: Path) -> Iterator[Path]:
    return folder.iterdir() if os.access(folder, os.R_OK) and folder.is_dir() else iter(())


def _has_our_keys(path: Path) -> bool:
    return _KEYS[path.name] <= (_first_object(path) or {}).keys()


def _first_object(path: Path) -> dict[str, Any] | None:
    """The JSON object that a file starts with. Any other JSON counts as an empty object, and the rest as None."""
    try:
        value, _ = json.JSONDecoder().raw_decode(_head(path).decode("utf-8-sig", errors="replace").lstrip())
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else {}


def _head(path: Path) -> bytes:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return b""
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)
