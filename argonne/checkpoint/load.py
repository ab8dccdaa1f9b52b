"""Verifying and opening a checkpoint, or any other `MODEL` that a user names. Tensors are read only on access."""

import json
import math
import pickle
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from argonne.checkpoint.format import MANIFEST, Header, Origin, list_checkpoints, set_aside
from argonne.checkpoint.logs import latest, read_log
from argonne.checkpoint.parts import join_parts
from argonne.console import log_if_large, warn
from argonne.data.tokenizer.files import TOKENIZER_FILES
from argonne.errors import UserError, first_line
from argonne.files import remove
from argonne.hub import fetch_folder
from argonne.interop.bases import find_base, keep_base, kept_base
from argonne.interop.hf_import import import_model
from argonne.interop.model_card import CardFacts
from argonne.interop.peft import is_adapter, open_adapter
from argonne.interop.saved_model import SavedModel, grow_vocabulary, merge
from argonne.oom import oom_message
from argonne.ownership import is_checkpoint, is_export, is_ours
from argonne.plugin import OPTIMIZER_SETTINGS

Checksummer = Callable[[list[Path]], list[int]]

_BLOCK = 2**24
_READERS = 8  # threads
_checksummer: ContextVar[Checksummer] = ContextVar("checksummer")


class Damaged(UserError):
    """A checkpoint that is truncated, or has changed since it was written."""


class NotArgonneCheckpoint(UserError):
    """An intact torch file that some other program wrote."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    header: Header
    weights: Mapping[str, Tensor]
    optimizer: Mapping[str, Tensor]  # under keys such as `NAME/exp_avg`
    checksums: dict[str, int] = field(default_factory=dict)  # of a folder's files, by name


def read_checkpoint(path: Path) -> Checkpoint:
    """Open a checkpoint with lazy tensors, which `verify` checks. Only tensors and plain data are unpickled."""
    with _damage_reported(path):
        if path.is_dir():
            return _read_folder(path)
        _check_zip(path, tensors=0)
        try:
            stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError as error:
            raise UserError(f"{path} holds Python objects whose loading could run code, so it is refused.") from error
    if not isinstance(stored, dict) or "format_version" not in stored:
        raise NotArgonneCheckpoint(
            f"{path} was not written by this trainer. To train on from it, use --init-from and another --out."
        )
    return Checkpoint(path, Header.from_stored(stored, path), stored["weights"], stored["optimizer"])


def verify(checkpoint: Checkpoint, weights_only: bool = False) -> Checkpoint:
    """Compare the checksums, since torch.load accepts a flipped bit."""
    path = checkpoint.path
    with _damage_reported(path):
        files = path.iterdir() if path.is_dir() else [path]
        log_if_large(f"checking {path}", sum(file.stat().st_size for file in files))
        if path.is_file():  # torch numbers the tensors in the order that it meets them, and the weights come first
            _check_zip(path, len(checkpoint.weights) if weights_only else math.inf)
            return checkpoint
        names = [name for name in checkpoint.checksums if not (weights_only and name.startswith("optimizer"))]
        found = _checksummer.get(checksums)([path / name for name in names])
        for name, crc in zip(names, found, strict=True):
            if crc != checkpoint.checksums[name]:
                raise ValueError(f"{name} fails its checksum")
    return checkpoint


@contextmanager
def verifying_with(checksummer: Checksummer) -> Iterator[None]:
    """Have `verify` call this in place of `checksums`, as a cluster does to share the files out among its ranks."""
    token = _checksummer.set(checksummer)
    try:
        yield
    finally:
        _checksummer.reset(token)


def newest_checkpoint(out: Path, *, before: float = math.inf, resuming: bool = True) -> Checkpoint | None:
    """The newest intact checkpoint. If `resuming`, newer damaged ones are renamed, so that none is overwritten."""
    damaged: dict[Path, Damaged] = {}
    for step, path in list_checkpoints(out).items():
        if step >= before:
            continue
        try:
            checkpoint = verify(read_checkpoint(path), weights_only=not resuming)
        except Damaged as error:
            damaged[path] = error
            continue
        for other, damage in damaged.items():
            kept = f" It is kept as {set_aside(other, 'damaged').name}." if resuming else ""
            warn(f"{damage}{kept} Using step {step} instead.")
        return checkpoint
    for damage in damaged.values():
        raise Damaged(f"{damage} {out} has no intact checkpoint. To start again, use another --out.")
    return None


def checksums(paths: list[Path]) -> list[int]:
    with ThreadPoolExecutor(_READERS) as pool:
        return list(pool.map(checksum, paths))


def checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            crc = zlib.crc32(block, crc)
    return crc


def manifest_checksum(manifest: dict[str, Any]) -> int:
    """Of all its keys but `checksum`, which is added last."""
    return zlib.crc32(json.dumps(manifest).encode())


def _read_folder(path: Path) -> Checkpoint:
    manifest = json.loads((path / MANIFEST).read_bytes())
    if manifest.pop("checksum") != manifest_checksum(manifest):
        raise ValueError(f"{MANIFEST} fails its checksum")
    files = {Path(name).name: crc for name, crc in manifest["files"].items()}  # so that none lies outside the folder
    weights, optimizer = join_parts([path / name for name in files])
    return Checkpoint(path, Header.from_stored(manifest, path), weights, optimizer, files)


def _check_zip(path: Path, tensors: float) -> None:
    """Check the zip's CRCs by reading its entries. Of its tensors, only so many of the first are read."""
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            number = entry.filename.rpartition("/data/")[2]
            if not number.isdigit() or int(number) < tensors:
                with archive.open(entry) as file:
                    while file.read(_BLOCK):
                        pass


@contextmanager
def _damage_reported(path: Path) -> Iterator[None]:
    kinds = zipfile.BadZipFile, zlib.error, SafetensorError, EOFError, KeyError, ValueError, RuntimeError, OSError
    try:
        yield
    except UserError:
        raise
    except PermissionError as error:
        raise UserError(f"{path} can't be read: {error.strerror}.") from error
    except kinds as error:
        if oom_message(error):  # which is no fault of the file
            raise
        raise Damaged(f"{path} is damaged, or is no checkpoint ({first_line(error)}).") from error


def open_model(
    source: str | Path | Checkpoint,
    *,
    revision: str | None = None,
    n_head: int | None = None,
    check: bool = True,
    edited: bool = False,
    plugin_digest: str | None = None,
) -> SavedModel:
    """Open any `MODEL` with lazy weights: a checkpoint, a run's folder, a Hugging Face folder, an adapter or a Hub id.

    `check` verifies every weight. A worker skips that, since its supervisor has done it.
    `edited` says that the caller has a plugin's `edit_model`, without which a checkpoint that needs one is refused.
    `plugin_digest` is the hash of that plugin's file, if it has one, for a checkpoint that stores no logits.
    """
    found = source if isinstance(source, Checkpoint) else locate(source, check)
    path = found.path if isinstance(found, Checkpoint) else found
    if revision and path.exists():
        raise UserError(f"{path} is on this machine, and has no revision {revision!r}. Drop the revision.")
    if isinstance(found, Checkpoint):
        then = found.header.plugin
        if then and not edited:
            then.refuse_if_needed(path)
        if plugin_digest and then and then.logits is None and then.digest not in (None, plugin_digest):
            warn(f"the plugin differs from {then.name} as it was at step {found.header.step}. The new code runs.")
        return model_of(found, check)
    source = str(source)
    if not path.exists():  # a Hub id, which may be an adapter's
        listing = fetch_folder(source, ("config.json", "adapter_config.json"), revision)
        if is_adapter(listing) and not (listing / "config.json").exists():
            path = fetch_folder(source, ("adapter_config.json", "adapter_model.*", *TOKENIZER_FILES), revision)
    if is_adapter(path):
        return open_adapter(path, lambda base: open_model(base, n_head=n_head))
    model = import_model(path if path.exists() else source, revision=revision, n_head=n_head)
    if model.plugin and not edited:
        model.plugin.refuse_if_needed(source)
    return model


def locate(source: str | Path, check: bool = True) -> Checkpoint | Path:
    """Our checkpoint at `source`, or else the path to import from. A run's folder means its newest intact one."""
    path = Path(source).expanduser()
    checkpoints = list(list_checkpoints(path).values())
    is_hf_folder = (path / "config.json").exists() or is_adapter(path)
    is_sharded = (path / MANIFEST).exists() and (is_checkpoint(path) or not is_hf_folder)
    is_torch_file = path.is_file() and (path.suffix == ".pth" or zipfile.is_zipfile(path))
    try:
        if checkpoints:
            return newest_checkpoint(path, resuming=False) or path
        if is_sharded or is_torch_file:
            checkpoint = read_checkpoint(path)
            return verify(checkpoint, weights_only=True) if check else checkpoint
    except NotArgonneCheckpoint:
        return checkpoints[0] if checkpoints else path
    return path / "final" if (path / "final" / "config.json").exists() else path


def model_of(checkpoint: Checkpoint, check: bool) -> SavedModel:
    """The model in a checkpoint. A fine-tune's trained weights are merged into its base model."""
    header = checkpoint.header
    trained = checkpoint.weights
    seed = header.settings.get("seed", 0)
    if header.origin is None or header.tuning.unfrozen is None:
        return SavedModel(header.config, trained, header.tokenizer, seed, header.plugin)
    _, base = open_origin(header.origin, checkpoint.path.parent, check)
    base = grow_vocabulary(base, header.tokenizer, seed)
    return merge(SavedModel(header.config, base.weights, base.tokenizer), trained, header.tuning, header.tokenizer)


def open_origin(origin: Origin, run: Path, check: bool) -> tuple[str, SavedModel]:
    """Find the model that the run in the folder `run` started from. Returns its path or Hub id, and the model."""
    opener = partial(open_model, revision=origin.revision, n_head=origin.n_head, check=check, edited=True)
    fix = "Put that one back, or resume with its new place as --model or --init-from."
    try:
        found = find_base(origin.source, origin.fingerprint, run, opener, check)
    except UserError as error:
        raise UserError(f"this run started from {origin.source}, and needs it: {error} {fix}") from error
    if found is None:
        raise UserError(f"{origin.source} is no longer the model that this run started from. {fix}")
    return found


def keep_origin(origin: Origin, run: Path) -> None:
    """Give a fine-tune its own copy of a base that Argonne wrote, since our commands may prune or replace that one."""
    kept = kept_base(run, origin.fingerprint)
    source = Path(origin.source)
    if kept.exists() and open_origin(origin, run, check=True)[0] == str(kept):
        return
    ours = is_checkpoint(source) or is_export(source) or (is_adapter(source) and is_ours(source))
    if source.is_absolute() and ours:
        keep_base(source, origin.fingerprint, run)
    else:
        remove(kept)  # if there is one it is damaged, and the workers would trust it


def card_facts(checkpoint: Checkpoint) -> CardFacts:
    """The facts for a model card. A step is evaluated after it is saved, so those figures come from the run's logs."""
    header = checkpoint.header
    logged = read_log(checkpoint.path.parent, "metrics", header.metrics.get("step", header.step), header.step)
    entries = [entry for entry in logged if "elapsed_s" in entry]
    metrics = {key: value for key, value in header.metrics.items() if not key.startswith(("val_", "sources"))}
    same_run = not metrics or any(entry["elapsed_s"] == metrics.get("elapsed_s") for entry in entries)
    if same_run:  # a checkpoint may have been copied beside other logs
        metrics |= latest(entry for entry in entries if entry["step"] == header.step)
    settings = header.settings
    if header.plugin and "make_optimizer" in header.plugin.functions:  # a release stored the idle settings too
        settings = settings | dict.fromkeys(OPTIMIZER_SETTINGS)
        settings["optimizer"] = f"make_optimizer in {Path(header.plugin.name).name}"
    return CardFacts(settings, metrics, header.origin.source if header.origin else None)
