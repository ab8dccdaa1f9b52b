"""Checkpoints and run folders that earlier releases wrote. A new run needs none of this.

A field that a later format added has a default in its dataclass, and needs no migration.
"""

from pathlib import Path
from typing import Any

import yaml

from argonne.files import write_text
from argonne.ownership import SETTINGS, sealed


def upgrade_header(stored: dict[str, Any]) -> None:
    """Until format 3 each format had one recipe, whose version was not stored."""
    recipe = stored.get("state", {}).get("recipe", {})
    recipe.setdefault("recipe_version", stored["format_version"])


def without_question(settings: dict[str, Any], state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Until format 3 a fine-tune stored a question from its data, in its state and as its default --sample-prompt."""
    data = dict(state["data"])
    question = data.pop("sample_prompt", None)
    settings = {name: value for name, value in settings.items() if (name, value) != ("sample_prompt", question)}
    return settings, state | {"data": data}


def seal_released_settings(out: Path, settings: dict[str, Any]) -> None:
    """0.1.0 wrote config.yaml with no checksum. It is ours if it says exactly what the checkpoint does."""
    path = out / SETTINGS
    text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    if path.is_file() and path.read_bytes() == text.encode():
        write_text(path, sealed(text))
