"""The `export` command: write a model as a stock Hugging Face folder or a GGUF file, and push it to the Hub."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import FlagCreatePairsOff, arg

from argonne.cli import parse, run
from argonne.console import log, printable, warn
from argonne.errors import UserError, import_extra
from argonne.inference.options import SavedModelOptions
from argonne.records import Given


@dataclass(frozen=True)
class Options(SavedModelOptions):
    """Write a model as a folder that transformers loads without Argonne, or as a GGUF file for llama.cpp."""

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

    from argonne.api import ArgonneModel, edit_of
    from argonne.checkpoint.load import Checkpoint, card_facts, locate, open_model
    from argonne.interop.exportable import as_stock
    from argonne.interop.hf_export import write_folder
    from argonne.interop.upload import check_access, push_file, push_folder
    from argonne.parallel.devices import DTYPES

    found = locate(options.model)  # once, since a live run may save again meanwhile
    source, facts = (found, card_facts(found)) if isinstance(found, Checkpoint) else (options.model, None)
    edit, digest = edit_of(options.plugin)
    model = open_model(
        source, revision=options.revision, n_head=options.n_head, edited=bool(edit), plugin_digest=digest
    )
    if edit:
        edited = ArgonneModel._from_saved(model, torch.device("cpu"), torch.float32, edit)
        model = as_stock(edited, model.tokenizer)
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
        else:
            path = out or Path(scratch, "model")
            write_folder(model, path, dtype=DTYPES[options.dtype] if options.dtype else None, facts=facts)
        if out:
            print(printable(str(out)), flush=True)
        if options.push_to_hub is not None:
            message = _commit_message(facts.metrics if facts else {})
            push = push_file if as_gguf else push_folder
            print(printable(push(path, options.push_to_hub, message, private=not options.public)))
    return 0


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
