"""Runs that an earlier release began. Its presets had other recipes and initial values, and such a run keeps them."""

from contextlib import suppress
from pathlib import Path

from argonne.console import log
from argonne.data.options import DATA_VERSION
from argonne.errors import UserError
from argonne.settings.flags import Flags, is_a_run_s_settings, only, with_config
from argonne.settings.options import ModelOptions, OptimizationOptions, TrainOptions, sources_of
from argonne.training.recipe import RECIPE_VERSION

_FIRST_IN = {"small_head_init": 2, "embedding_norm": 3}  # the version of the recipe that added each of these switches


def as_begun(flags: Flags, out: Path) -> Flags:
    """The flags of a run with no checkpoint yet. They change only if an earlier release wrote `--config` or `out`."""
    version = _version_of(flags)
    stored: Flags = {}
    if (out / "run.json").exists():
        with suppress(UserError):  # then the run is a new one
            stored = with_config(TrainOptions, {"config": str(out / "config.yaml")})
    if _version_of(stored) < RECIPE_VERSION and _is_same_run(flags, stored):
        log(f"{out} holds a run with no checkpoint yet. It starts again, with the recipe in its config.yaml.")
        if "epochs" in flags or "tokens" in flags:
            del stored["steps"]
        flags = _model_and_recipe(stored) | flags
        version = _version_of(stored)
    return dict.fromkeys(_later_switches(version), False) | {"recipe_version": version} | flags


def as_its_release_wrote(settings: Flags) -> Flags:
    """The settings that are flags, less those that the run's recipe lacks, so that `as_begun` knows it again."""
    unused = [name for name in _later_switches(settings["recipe_version"]) if not settings[name]]
    hidden = {*unused, "recipe_version", "embedding_lr_multiple", "step_shift"}
    return {name: value for name, value in settings.items() if name not in hidden}


def data_version(flags: Flags) -> int:
    """Each release had a version of the recipe and one of the data, with the same number."""
    version = flags.get("recipe_version", RECIPE_VERSION)
    return version if version < RECIPE_VERSION else DATA_VERSION


def _later_switches(version: int) -> list[str]:
    return [name for name, first in _FIRST_IN.items() if first > version]


def _version_of(settings: Flags) -> int:
    """A run's config.yaml has every setting, so one that lacks a switch is older than it."""
    if is_a_run_s_settings(settings) and settings.get("arch") != "fast":
        for name, first in _FIRST_IN.items():
            if name not in settings:
                return first - 1
    return RECIPE_VERSION


def _is_same_run(flags: Flags, stored: Flags) -> bool:
    compared = {*sources_of(flags), *_model_and_recipe(flags), "preset", "init_from"}
    compared -= {"cache_dir", "epochs", "tokens"}  # the length is stored in steps
    return all(flags.get(name, "auto") == stored.get(name, "auto") for name in compared)


def _model_and_recipe(flags: Flags) -> Flags:
    return only(ModelOptions, flags) | only(OptimizationOptions, flags)
