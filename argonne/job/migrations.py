"""Runs that an earlier release began. Its presets had other recipes and initial values, and such a run keeps them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from argonne.console import log
from argonne.data.corpus import Corpus
from argonne.data.loader import val_caps
from argonne.data.options import DATA_VERSION, DEFAULT_EVAL_TOKENS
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


def branch_by_place(flags: Flags, settings: Flags, old: Any, prepare: Callable) -> Any:
    """A branch that has only its parent's sources keeps their hold-out, whatever their weights. Any other gets None."""
    held_tokens = 0 if old.val_sources else settings.get("eval_tokens", DEFAULT_EVAL_TOKENS)
    caps = val_caps(old.weights, held_tokens, old)
    by_name = {source.name: (source, cap) for source, cap in zip(old.sources, caps, strict=True)}
    names = list(by_name) if flags["data"] == settings["data"] else flags["data"]
    if not by_name.keys() >= set(names) or (flags.get("val_data") and not old.val_sources):
        return None
    sources, caps = zip(*map(by_name.__getitem__, names), strict=True)
    data, _ = prepare(flags, known=replace(old, sources=sources, val_caps=caps))
    now = [source.identity for source in data.sources + data.val_sources]
    return data if now == [source.identity for source in sources + old.val_sources] else None


def reopened_by_place(old: Corpus, settings: Flags, flags: Flags, prepare: Callable) -> Corpus | None:
    """A release's data as its run had it, from its stores or its streams' files, or else from its settings."""

    def places(sources: Sequence[Any]) -> tuple[str, ...]:
        return tuple(place for source in sources for place in getattr(source, "files", None) or [source.folder])

    settings = settings | {"cache_dir": flags.get("cache_dir"), "eval_tasks": ()}
    attempts = [settings | {"data": places(old.sources), "val_data": places(old.val_sources) or None}]
    if "branch_from" in flags or set(settings["data"]) & set(flags.get("data", ())):  # it may tokenize them again
        attempts.append(settings)
    for attempt in attempts:
        with suppress(UserError):
            data, _ = prepare(attempt, known=old)
            if data.fingerprint == old.fingerprint:
                sources = (replace(now, name=then.name) for now, then in zip(data.sources, old.sources, strict=True))
                return replace(data, sources=tuple(sources))
    log("The data of the run that this one is from is no longer as it was, so its validation text is unknown.")
    if "branch_from" not in flags:  # as for any other program's model
        return None
    return replace(old, sources=tuple(replace(source, held=0) for source in old.sources), val_sources=())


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
