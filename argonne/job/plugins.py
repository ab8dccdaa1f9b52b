"""Checking a plugin before any worker starts: against the run that it joins, and for what its model will cost."""

import inspect
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from argonne.console import log, plural, warn
from argonne.errors import UserError
from argonne.job.run import Run
from argonne.job.stored import StoredRun
from argonne.model.config import ArgonneConfig
from argonne.plugin import OPTIMIZER_SETTINGS, Plugin, PluginRecord, reported, split_args
from argonne.settings.flags import Flags, flag_name, is_a_run_s_settings

_WORKER_MODULES = ("argonne.model.", "argonne.kernels.", "argonne.parallel.", "argonne.training.")


def refuse_patched_classes() -> None:
    """The workers are new processes, so they would train the stock code without a word."""
    packages = {"argonne", "torch", *sys.stdlib_module_names}
    for module_name, module in list(sys.modules.items()):
        for name, value in vars(module).items() if module_name.startswith(_WORKER_MODULES) else ():
            ours = inspect.isclass(value) and value.__module__ == module_name and not issubclass(value, tuple)
            members = {f"{name}.{key}": member for key, member in vars(value).items()} if ours else {name: value}
            for path, member in members.items():
                if (origin := _defining_module(member)) and origin.partition(".")[0] not in packages:
                    raise UserError(
                        f"{module_name}.{path} is patched in this process, but the workers would run the stock one. "
                        "Undo that, and change the model's own modules in edit_model: see docs/extending.md."
                    )


def _defining_module(value: Any) -> str | None:
    function = value.__func__ if isinstance(value, staticmethod | classmethod) else value
    if inspect.isfunction(function):  # `functools.wraps` copies `__module__`, but not the globals
        return function.__globals__.get("__name__")
    return value.__module__ if inspect.isclass(value) else None


def find_plugin(flags: Flags, given: Plugin | None) -> Plugin | None:
    """The plugin in `--plugin`, or the one that `fit` was `given`. Its code runs now, so that a fault shows early."""
    plugin = given
    args = flags.get("plugin_args", ())
    if "plugin" in flags:
        if given:
            raise UserError(f"there are two plugins, {flags['plugin']} and {given.name}. Give one of them.")
        plugin = Plugin.from_file(flags["plugin"])
    if plugin is None:
        if args:
            raise UserError("--plugin-args has no plugin to go to. Add --plugin FILE.")
        return None
    for key in split_args(args):
        if not plugin.takes(key):
            raise UserError(
                f"--plugin-args gives {key}, which no function of {plugin.name} names. Correct it, or add it as a "
                f"keyword, as in `def edit_model(model, {key}=...)`."
            )
    plugin = replace(plugin, args=args)
    plugin.functions  # noqa: B018 (this loads the code and reads the values)
    return plugin


def attach_plugin(run: Run, plugin: Plugin | None) -> None:
    edits = plugin and plugin.unbound.edit_model
    stored_args: tuple[str, ...] = ()
    if run.stored:
        stored_args = _compare(run.stored, plugin)
    elif run.origin and run.origin_plugin and run.origin_plugin.edits:
        stored_args = run.origin_plugin.args
        if not edits:
            run.origin_plugin.refuse_if_needed(run.origin.source)
    if plugin is None:
        return
    args = split_args(stored_args) | split_args(plugin.args)
    run.plugin = replace(plugin, args=tuple(f"{key}={text}" for key, text in args.items() if plugin.takes(key)))
    if edits:
        _refuse_unsupported(run)
        _try_edit(run, run.plugin)
    refuse_patched_classes()


def refuse_idle_flags(flags: Flags, stored: StoredRun | None) -> None:
    """Call this if the plugin has its own optimizer. A stored run's command and its config.yaml may repeat them."""
    if is_a_run_s_settings(flags) and "optimizer" in flags:
        return
    before = vars(stored.state.recipe) if stored else {}
    for name in OPTIMIZER_SETTINGS:
        if name in flags and flags[name] != before.get(name):
            raise UserError(
                f"{flag_name(name)} has no effect on the plugin's make_optimizer. Drop it, and set it there."
            )


def _compare(stored: StoredRun, plugin: Plugin | None) -> tuple[str, ...]:
    """Refuse a plugin that is not the stored run's. Returns that run's arguments."""
    path = stored.checkpoint.path
    none = PluginRecord("", (), None)
    then = stored.checkpoint.header.plugin or none
    now = plugin.record() if plugin else none
    missing = sorted(set(then.functions) - {*now.functions, "on_step"})
    added = sorted(set(now.functions) - {*then.functions, "on_step"})
    if missing:
        raise UserError(f"{path} was trained with {' and '.join(missing)} from {then.name}. Give that with --plugin.")
    if added:
        raise UserError(
            f"{path} was trained without {' or '.join(added)}. Drop the plugin, or start a new run with another --out "
            f"and {stored.weights_flag}."
        )
    if "on_step" in then.functions and "on_step" not in now.functions:
        warn(f"this run had on_step from {then.name}, and goes on without.")
    elif then.digest and now.digest and then.digest != now.digest:
        step = stored.checkpoint.header.step
        warn(f"{now.name} has changed since step {step}. Its new losses, optimizer and on_step will run.")
    if then is not none and not stored.branching:
        args = split_args(then.args)
        for key, text in split_args(now.args).items():
            if args.get(key) != text:
                before = f"--plugin-args {key}={args[key]}" if key in args else f"no {key} in --plugin-args"
                stored.refuse(f"{before}, not {key}={text}")
    return then.args


def _refuse_unsupported(run: Run) -> None:
    if run.tuning.unfrozen is not None:
        raise UserError(
            "edit_model can't be used with adapters or frozen layers, which are stored apart from a stock base model. "
            "Train all the weights, and clear requires_grad in edit_model on those that should stay."
        )
    if run.flags.get("push_to_hub") and not run.flags.get("push_checkpoints"):
        raise UserError(
            "an edited model gets no final/ to push. Drop --push-to-hub, and push later with `argonne export "
            "--plugin`, or add --push-checkpoints BRANCH to push the checkpoints alone."
        )


def _try_edit(run: Run, plugin: Plugin) -> None:
    """Build the edited model without weights, check it, and note its logits and its costs in `run`."""
    from argonne.checkpoint.load import open_origin  # these import torch
    from argonne.model.build import build_model, edited_parts, saved_tensors
    from argonne.model.edit import stock_name
    from argonne.model.trials import check_parts, logits_to_store, require_stored_logits
    from argonne.parallel.measure import measure_edit

    def build(config: ArgonneConfig, args: tuple[str, ...]) -> Any:
        with reported("edit_model"):
            return build_model(config, run.tuning, run.recipe.seed, replace(plugin, args=args).functions.edit_model)

    model = build(run.config, plugin.args)
    tensors = saved_tensors(model)
    logits = None
    if run.stored:
        _compare_shapes(tensors, run.stored.checkpoint.weights, plugin)
        header = run.stored.checkpoint.header
        then = header.plugin
        assert then
        if header.config == run.config and then.args == plugin.args:
            require_stored_logits(model, then)
            logits = then.logits
        else:  # a branch with another context or other arguments
            require_stored_logits(build(header.config, then.args), then)
    elif run.origin:
        _, base = open_origin(run.origin, Path(run.flags["out"]), check=False)
        stored = set(base.weights)
        used = {name if name in stored else stock_name(model, name) for name in tensors} & stored
        new = plural(len(tensors) - len(used), "new tensor")
        log(f"edit_model: {new}; {len(stored - used)} of the starting model's {len(stored)} are not used")
    run.plugin = replace(plugin, logits=logits or logits_to_store(model))
    check_parts(model, edited_parts(model))
    run.edit = measure_edit(model, run.recipe.block_size)


def _compare_shapes(tensors: Mapping[str, Any], stored: Mapping[str, Any], plugin: Plugin) -> None:
    for name in sorted({*tensors, *stored}):
        if name not in tensors or name not in stored or tensors[name].shape != stored[name].shape:
            raise UserError(
                f"the model that {plugin.name} makes differs from the checkpoint's in {name}. Give the plugin as it "
                "was, or start a new run with another --out."
            )
