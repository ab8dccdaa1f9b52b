"""Checking a plugin before any worker starts: against the run that it joins, and for what its model will cost."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from argonne.checkpoint.format import Header
from argonne.console import log, plural, warn
from argonne.errors import UserError
from argonne.job.new_run import ResolvedConfig
from argonne.model.config import ArgonneConfig
from argonne.plugin import Plugin, PluginRecord, reported, split_args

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


def with_given_args(plugin: Plugin, args: Sequence[str]) -> Plugin:
    for key in split_args(args):
        if not plugin.takes(key):
            raise UserError(
                f"--plugin-args gives {key}, which no function of {plugin.name} names. Correct it, or add it as a "
                f"keyword, as in `def edit_model(model, {key}=...)`."
            )
    given = replace(plugin, args=tuple(args))
    given.functions  # noqa: B018 (it reads the values, so that a bad one shows before the data is read)
    return given


def with_plugin(resolved: ResolvedConfig, plugin: Plugin | None) -> ResolvedConfig:
    edits = bool(plugin and plugin.unbound.edit_model)
    stored: PluginRecord | None = None
    if resolved.checkpoint:
        _compare(resolved.checkpoint.header, plugin, resolved.checkpoint.path)
        stored = resolved.checkpoint.header.plugin
    elif resolved.origin:
        from argonne.checkpoint.load import Checkpoint, locate, refuse_edited

        if isinstance(found := locate(resolved.origin.source, check=False), Checkpoint):
            stored = found.header.plugin if found.header.edited else None
            if not edits:
                refuse_edited(found)
    if plugin is None:
        return resolved
    if stored:
        plugin = _with_stored_args(plugin, stored, resuming=bool(resolved.checkpoint) and not resolved.branching)
    resolved = replace(resolved, plugin=plugin)
    if edits:
        _refuse_unsupported(resolved)
        resolved = _with_edit(resolved, plugin)
    refuse_patched_classes()
    return resolved


def _with_stored_args(plugin: Plugin, stored: PluginRecord, resuming: bool) -> Plugin:
    """What the command doesn't give is the stored run's. Only another run may give other values."""
    then, now = split_args(stored.args), split_args(plugin.args)
    for key, text in now.items() if resuming else ():
        if then.get(key) != text:
            before = f"--plugin-args {key}={then[key]}" if key in then else f"no {key} in --plugin-args"
            raise UserError(
                f"this run has {before}, not {key}={text}. To go on with it, leave the setting as it was. "
                "To start over, use another --out."
            )
    return replace(plugin, args=tuple(f"{key}={text}" for key, text in (then | now).items() if plugin.takes(key)))


def _compare(header: Header, plugin: Plugin | None, path: Path) -> None:
    then, now = header.plugin, plugin.record() if plugin else None
    had, has = (set(record.functions if record else ()) for record in (then, now))
    if then and (missing := sorted(had - has - {"on_step"})):
        raise UserError(f"{path} was trained with {' and '.join(missing)} from {then.name}. Give that with --plugin.")
    if added := sorted(has - had - {"on_step"}):
        raise UserError(
            f"{path} was trained without {' or '.join(added)}. Drop the plugin, or start a new run with another --out "
            f"and {'--model' if 'model' in header.settings else '--init-from'}."
        )
    if then and had - has:
        warn(f"this run had on_step from {then.name}, and goes on without.")
    elif then and now and None not in (then.digest, now.digest) and then.digest != now.digest:
        warn(f"{now.name} has changed since step {header.step}. Its new losses, optimizer and on_step will run.")


def _refuse_unsupported(resolved: ResolvedConfig) -> None:
    if resolved.tuning.unfrozen is not None:
        raise UserError(
            "edit_model can't be used with adapters or frozen layers, which are stored apart from a stock base model. "
            "Train all the weights, and clear requires_grad in edit_model on those that should stay."
        )
    if resolved.flags.get("push_to_hub") and not resolved.flags.get("push_checkpoints"):
        raise UserError(
            "transformers can't load an edited model, so there would be none to push. Drop --push-to-hub, or add "
            "--push-checkpoints BRANCH to push the checkpoints alone."
        )


def _with_edit(resolved: ResolvedConfig, plugin: Plugin) -> ResolvedConfig:
    from argonne.checkpoint.load import open_origin, read_checkpoint  # these import torch
    from argonne.model.build import build_model, edited_parts, saved_tensors
    from argonne.model.edit import stock_name
    from argonne.model.trials import check_parts, logits_to_store, require_stored_logits
    from argonne.parallel.measure import measure_edit

    def build(config: ArgonneConfig, args: tuple[str, ...]) -> Any:
        edit = replace(plugin, args=args).functions.edit_model
        with reported("edit_model"):
            return build_model(config, resolved.tuning, resolved.recipe.seed, edit)

    model = build(resolved.config, plugin.args)
    shapes = {name: tensor.shape for name, tensor in saved_tensors(model).items()}
    if resolved.checkpoint:
        _compare_shapes(shapes, resolved.checkpoint.weights, plugin)
        header = read_checkpoint(resolved.checkpoint.path).header  # a branch may change the context and the arguments
        then = header.config, header.plugin.args if header.plugin else ()
        require_stored_logits(model if then == (resolved.config, plugin.args) else build(*then), header.plugin)
    elif resolved.origin:
        stored = set(open_origin(resolved.origin, Path(resolved.flags["out"]), check=False)[1].weights)
        used = {name if name in stored else stock_name(model, name) for name in shapes} & stored
        new, dropped = plural(len(shapes) - len(used), "new tensor"), len(stored - used)
        log(f"edit_model: {new}; {dropped} of the starting model's {len(stored)} are not used")
    plugin = replace(plugin, logits=logits_to_store(model))
    check_parts(model, edited_parts(model))
    return replace(resolved, plugin=plugin, edit=measure_edit(model, resolved.recipe.block_size))


def _compare_shapes(shapes: Mapping[str, Any], stored: Mapping[str, Any], plugin: Plugin) -> None:
    for name in sorted({*shapes, *stored}):
        if name not in shapes or name not in stored or shapes[name] != stored[name].shape:
            raise UserError(
                f"the model that {plugin.name} makes differs from the checkpoint's in {name}. Give the plugin as it "
                "was, or start a new run with another --out."
            )
