"""Argonne: pretrain and fine-tune GPT models with pipeline parallelism."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from argonne.api import ArgonneModel, fit, load
    from argonne.model.config import ArgonneConfig
    from argonne.model.edit import training_only
    from argonne.model.losses import add_loss

__version__ = "0.3.0"
__all__ = ["ArgonneConfig", "ArgonneModel", "add_loss", "fit", "load", "training_only"]


def __getattr__(name: str) -> Any:
    """On first use, so that a command's `--help` doesn't wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'argonne' has no attribute {name!r}")
    modules = {"ArgonneConfig": "model.config", "add_loss": "model.losses", "training_only": "model.edit"}
    module = modules.get(name, "api")
    value = globals()[name] = getattr(importlib.import_module(f"argonne.{module}"), name)
    return value
