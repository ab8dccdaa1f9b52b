"""Checkpoints' names and headers, and pruning them. This does not import torch."""

import re
from collections.abc import Container
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from argonne.checkpoint.migrations import upgrade_header
from argonne.data.tokenizer import Tokenizer
from argonne.errors import UserError
from argonne.files import TEMPORARY, remove, unused_name
from argonne.model.config import ArgonneConfig
from argonne.model.tuning import Tuning
from argonne.ownership import CHECKPOINT, is_checkpoint, is_held
from argonne.plugin import PluginRecord
from argonne.records import from_dict

FORMAT_VERSION = 3
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Origin:
    """The model that a run started from."""

    source: str
    revision: str | None
    n_head: int | None  # the original Argonne's files don't record it
    fingerprint: str
    multimodal: bool = False  # then PEFT knows its modules by other names
    runs: dict[str, Any] = field(default_factory=dict)  # by kind of data: the last run's `settings` and `data`


@dataclass(frozen=True)
class Header:
    step: int
    config: ArgonneConfig
    tokenizer: Tokenizer
    tuning: Tuning  # frozen weights are not stored, and come from the origin
    origin: Origin | None
    settings: dict[str, Any]  # as in config.yaml
    metrics: dict[str, Any]  # the latest of each
    state: dict[str, Any]  # the trainer's state: its recipe, data, plan and progress
    plugin: PluginRecord | None = None

    @property
    def edited(self) -> bool:
        return self.plugin is not None and self.plugin.edits

    def as_stored(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}

    @staticmethod
    def from_stored(stored: dict[str, Any], path: Path) -> "Header":
        version = stored["format_version"]
        if version > FORMAT_VERSION:
            raise UserError(f"{path} has format {version}, and this Argonne reads up to {FORMAT_VERSION}. Upgrade it.")
        upgrade_header(stored)
        return from_dict(Header, {name: stored[name] for name in Header.__dataclass_fields__ if name in stored})


def checkpoint_path(out: Path, step: int, sharded: bool) -> Path:
    return out / f"checkpoint_step_{step}{'' if sharded else '.pth'}"


def shard_suffix(dim: int, index: int) -> str:
    """The suffix on a tensor-parallel or expert-parallel shard's name, in the file that a rank writes."""
    return f"@{dim}:{index}"


def split_suffix(key: str) -> tuple[str, int, int]:
    """Split a key into its name, dim and shard index. Without a `shard_suffix` both numbers are 0."""
    match = re.fullmatch(r"(.*)@(\d+):(\d+)", key)
    return (match[1], int(match[2]), int(match[3])) if match else (key, 0, 0)


def list_checkpoints(out: Path) -> dict[int, Path]:
    """The folder's checkpoints by step, newest first."""
    matches = (re.fullmatch(CHECKPOINT, path.name) for path in out.glob("checkpoint_step_*"))
    return dict(sorted(((int(match[1]), out / match[0]) for match in matches if match), reverse=True))


def prune(out: Path, keep: int, spared: Container[int]) -> None:
    """Keep the newest `keep`, the steps in `spared`, and any that is held. 0 keeps all."""
    for step, path in list(list_checkpoints(out).items())[keep:]:
        if keep and step not in spared and not is_held(path) and is_checkpoint(path):
            # Renamed first, so that a kill can't leave half of a folder under a good name.
            remove(path.rename(path.with_name(f".{path.name}.pruned{TEMPORARY}")))


def set_aside(path: Path, reason: str) -> Path:
    """Rename a checkpoint so that no run resumes from it, overwrites it or prunes it."""
    return path.rename(unused_name(path.with_name(f"{path.name}.{reason}")))
