"""The `export` command: write a model as a Hugging Face folder or a GGUF file, and push it to the Hub."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from tyro.conf import FlagCreatePairsOff, Positional, arg

from argonne.cli import parse, run
from argonne.console import log, printable, warn
from argonne.errors import UserError, import_extra
from argonne.inference.options import SavedModelOptions
from argonne.records import Given

if TYPE_CHECKING:
    from argonne.interop.model_card import CardFacts
    from argonne.interop.saved_model import SavedModel


@dataclass(frozen=True)
class Options(SavedModelOptions):
    """Write a model as a folder that transformers loads without Argonne, or as a GGUF file for llama.cpp."""

    others: Annotated[Positional[tuple[str, ...]], arg(metavar="[MODEL...]", help_behavior_hint="")] = ()
    """More checkpoints of the same run, or of its branches. The export is then the mean of them all."""
    out: Annotated[Given[Path], arg(metavar="PATH")] = None
    """The folder, or the GGUF file, to write."""
    format: Given[Literal["hf", "gguf"]] = None
    """By default gguf if --out ends in .gguf, else hf: a Hugging Face folder."""
    dtype: Given[Literal["fp32", "bf16", "fp16", "q8_0"]] = None
    """The weights' dtype. By default they keep the one that they are stored in. q8_0 is for GGUF."""
    push_to_hub: Annotated[Given[str], arg(metavar="REPO")] = None
    """Upload the export to this Hub repository."""
    public: FlagCreatePairsOff[bool] = False
    """Make a new repository public rather than private."""


def main(argv: list[str] | None = None) -> int:
    options = parse(Options, argv, "export")
    if options.out is None and options.push_to_hub is None:
        raise UserError("say where the model should go: --out PATH, --push-to-hub REPO or both.")
    if options.public and options.push_to_hub is None:
        raise UserError("--public applies only to a Hub repository. Add --push-to-hub REPO.")
    out = options.out and options.out.expanduser()
    as_gguf = options.format == "gguf" if options.format else bool(out and out.suffix == ".gguf" and not out.is_dir())
    if as_gguf:
        import_extra("gguf", "--format gguf")
    elif options.dtype == "q8_0":
        raise UserError("q8_0 is one of GGUF's types. Add --format gguf.")

    import torch

    from argonne.api import ArgonneModel
    from argonne.interop.exportable import NoEquivalent, as_stock, check_exportable
    from argonne.interop.hf_export import write_folder
    from argonne.interop.upload import check_access, push_file, push_folder
    from argonne.interop.with_code import prepare_edited
    from argonne.parallel.devices import DTYPES
    from argonne.plugin import Plugin

    plugin = Plugin.from_file(options.plugin) if options.plugin else None
    edit = plugin.unbound.edit_model if plugin else None
    model, facts = _open(options, bool(edit), plugin.record().digest if plugin else None)
    edited = None
    if plugin and edit:
        built = ArgonneModel._from_saved(model, torch.device("cpu"), torch.float32, edit)
        try:
            stock = as_stock(built, model.tokenizer)
            check_exportable(stock)
            model = stock
        except NoEquivalent:
            if as_gguf:
                raise
            edited = prepare_edited(built, model, plugin)
            own = [name for name in sorted(edited.code) if "_plugin" in name]
            log(f"transformers loads this export with trust_remote_code=True. Your code is in {', '.join(own)}.")
    if model.tokenizer is None and not as_gguf:
        warn(f"{options.model} has no tokenizer, so the export has none.")
    if as_gguf and model.tokenizer and not model.tokenizer.chat_template:
        log("This model has no chat template, so llama-completion suits it. `argonne finetune` teaches it to chat.")
    if options.push_to_hub is not None:
        check_access(options.push_to_hub, private=not options.public)
    with tempfile.TemporaryDirectory() as scratch:
        if as_gguf:
            from argonne.interop.gguf_export import write_gguf

            path = out or Path(scratch, f"{_file_stem(options)}.gguf")
            write_gguf(model, path, options.dtype)
            push: Callable[..., str] = push_file
        else:
            path = out or Path(scratch, "model")
            dtype = DTYPES[options.dtype] if options.dtype else None
            own_run = None if options.others else Path(options.model).expanduser()
            written = write_folder(model, path, dtype=dtype, facts=facts, run=own_run, edited=edited)
            push = partial(push_folder, written=written)
        if out:
            print(printable(str(out)), flush=True)
        if options.push_to_hub is not None:
            message = _commit_message(facts.metrics)
            print(printable(push(path, options.push_to_hub, message, private=not options.public)))
    return 0


def _open(options: Options, edited: bool, plugin_digest: str | None) -> tuple["SavedModel", "CardFacts"]:
    """The model, or the mean of several, and what its card may say."""
    from argonne.checkpoint.load import Checkpoint, card_facts, locate, open_model
    from argonne.interop.average import average, require_related
    from argonne.interop.model_card import CardFacts

    open_one = partial(
        open_model, revision=options.revision, n_head=options.n_head, edited=edited, plugin_digest=plugin_digest
    )
    names = (options.model, *options.others)
    models = []
    runs = []
    for name in names:
        found = locate(name)  # once, since a live run may save again meanwhile
        if isinstance(found, Checkpoint):
            models.append(open_one(found))
            runs.append(found.header.state.get("run_id"))
            facts = card_facts(found)
        else:
            models.append(open_one(name))
            runs.append(name)
            facts = CardFacts({}, {})
        if len(models) > 1:
            require_related(models[-2], models[-1], f"{names[len(models) - 2]} and {name}", runs[-2] == runs[-1])
    if not options.others:
        return models[0], facts
    if options.out and os.path.realpath(options.out.expanduser()) in map(os.path.realpath, names):
        raise UserError(f"--out {options.out} is one of the models to average, and would be lost. Give another.")
    return average(models), replace(facts, metrics={}, averaged=names)  # no score of a part is the mean's


def _file_stem(options: Options) -> str:
    """The repository's name and the dtype, by which llama.cpp and Ollama choose among a repository's files."""
    label = options.dtype and options.dtype.replace("fp", "f").upper()
    return "-".join(filter(None, [str(options.push_to_hub).rpartition("/")[2], label]))


def _commit_message(metrics: dict) -> str:
    formats = {"step": "step {}", "loss": "loss {:.4f}", "val_loss": "latest validation loss {:.4f}"}
    known = [form.format(metrics[name]) for name, form in formats.items() if metrics.get(name) is not None]
    return f"Export {', '.join(known) or 'the model'}"


if __name__ == "__main__":
    run(main)
