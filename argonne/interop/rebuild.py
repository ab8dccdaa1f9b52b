"""Building an exported model from its config.json. In the export, this is also what a plugin imports as `argonne`."""

import ast
import importlib
from functools import partial
from typing import Any

import torch
from torch import nn

from argonne.model.build import build_model
from argonne.model.config import ArgonneConfig, LinearScaling, RopeScaling, Yarn
from argonne.model.edit import training_only, training_only_names
from argonne.model.gpt import GPT
from argonne.model.losses import add_loss
from argonne.model.tuning import Tuning

__all__ = ["ArgonneConfig", "ArgonneModel", "add_loss", "fit", "load", "training_only"]

PLUGIN_MODULE = "modeling_argonne_plugin"


class ArgonneModel(GPT):
    @staticmethod
    def from_pretrained(*_: object, **__: object) -> nn.Module:
        """A teacher is not exported, so an empty module takes its place."""
        return nn.Module()


def load(*_: object, **__: object) -> tuple[nn.Module, None]:
    return nn.Module(), None


fit = None  # a script that is its own plugin imports this, and calls it only when it is run


def rebuild(entry: dict[str, Any]) -> GPT:
    """The model of config.json's "argonne" entry. The stock parameters are on the meta device."""
    default_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)  # as in training, for the tensors that an edit makes and doesn't save
    try:
        with torch.device("cpu"):
            edit = None
            if entry["plugin"]:
                plugin = importlib.import_module(f".{PLUGIN_MODULE}", __package__)
                edit = partial(plugin.edit_model, **ast.literal_eval(entry["keywords"]))
            model = build_model(_config_of(entry["config"]), Tuning(), entry["seed"], edit)
    finally:
        torch.set_default_dtype(default_dtype)
    vars(model).setdefault("use_cache", edit is None)
    _stop_saving_training_only(model)
    return model


def _config_of(stored: dict[str, Any]) -> ArgonneConfig:
    """JSON has no tuples and no classes, and an export has no pydantic to restore them."""
    values: dict[str, Any] = {name: tuple(value) if type(value) is list else value for name, value in stored.items()}
    scaling = stored["rope_scaling"] or {}
    for kind in RopeScaling, Yarn, LinearScaling:
        if scaling.keys() == kind.__annotations__.keys():
            values["rope_scaling"] = kind(**scaling)
    return ArgonneConfig(**values)


def _stop_saving_training_only(model: GPT) -> None:
    """Their tensors become unsaved buffers, since a layer may still call such a module for a loss that goes unused."""
    unexported, _ = training_only_names(model)
    for name in unexported:
        owner, _dot, attribute = name.rpartition(".")
        module = model.get_submodule(owner)
        zeros = torch.zeros_like(getattr(module, attribute), device="cpu")
        delattr(module, attribute)
        module.register_buffer(attribute, zeros, persistent=False)


def first_names(model: nn.Module) -> dict[str, str]:
    """For each name in the state dict, the first that has the same tensor. An export stores it under that one."""
    firsts: dict[torch.Tensor, str] = {}
    return {name: firsts.setdefault(tensor, name) for name, tensor in model.state_dict(keep_vars=True).items()}
