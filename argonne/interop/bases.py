"""A fine-tune's base model: keeping it in the fine-tune's folder, and finding it again by its fingerprint."""

import glob
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from argonne.console import log_if_large
from argonne.errors import UserError
from argonne.files import atomic, remove, require_space
from argonne.interop.saved_model import SavedModel, fingerprint
from argonne.ownership import KEPT_BASE, REPLACED


def kept_base(run: Path, expected: str) -> Path:
    return run.absolute() / f"base-{expected[:16]}"


def keep_base(source: Path, expected: str, run: Path) -> None:
    """Hard-link a base into the run's folder, and with it the bases that it needs in turn."""
    nested = [path for path in source.parent.glob("base-*") if re.fullmatch(KEPT_BASE, path.name)]
    targets = {run.absolute() / path.name: path for path in nested} | {kept_base(run, expected): source}
    for target, path in targets.items():
        remove(target)
        with atomic(target) as temporary:
            if path.is_dir():
                temporary.mkdir()
                for file in path.iterdir():
                    if file.suffix in (".safetensors", ".json", ".jinja"):
                        _link_or_copy(file, temporary / file.name)
            else:
                _link_or_copy(path, temporary)


def _link_or_copy(file: Path, target: Path) -> None:
    try:
        os.link(file.resolve(), target)
    except OSError:  # another file system, or another user's file
        require_space(target, file.stat().st_size, "a copy of the base model", "Free some space, or use another --out.")
        log_if_large(f"copying {file}", file.stat().st_size)
        shutil.copyfile(file, target)


def find_base(
    source: str, expected: str, run: Path, open_model: Callable[[str], SavedModel], check: bool = True
) -> tuple[str, SavedModel] | None:
    """Find the model with the `expected` fingerprint. Returns its path and the model, or None if `source` has changed.

    Without `check`, the run's own copy is trusted, and so is `source` if the model could be nowhere else.
    """
    kept = str(kept_base(run, expected))
    candidates = dict.fromkeys([kept, source, *map(str, _other_places(Path(source), run.resolve()))])
    places = [place for place in candidates if place == source or os.path.exists(place)]
    failure = None
    for place in places:
        try:
            model = open_model(place)
        except UserError as error:
            if place == source:
                failure = error
            continue
        is_trusted = not check and (place == kept or len(places) == 1)
        if is_trusted or fingerprint(model) == expected:
            return place, model
    if failure:
        raise failure
    return None


def _other_places(source: Path, run: Path) -> list[Path]:
    """Where the base may be if it was moved together with `run`, or if a command has renamed it."""
    if not source.is_absolute():  # a Hub id
        return []
    moved = [Path(top, *source.parts[start:]) for top in run.parents for start in range(1, len(source.parts))]
    renamed = [*source.parent.glob(f"{glob.escape(source.name)}.*"), *source.glob(f"{REPLACED}*")]
    if source.name.startswith("checkpoint_step_"):  # a run's last checkpoint has the weights of its final model
        renamed += source.parent.glob("final*")
    return [path for path in (*moved, *renamed) if not path.is_relative_to(run)]
