"""Exports that hold their own code: those of `--arch fast`, and of an edited model. Argonne never runs that code."""

import importlib
import os
import sys
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from argonne.data.tokenizer import Tokenizer
from argonne.errors import UserError
from argonne.interop.code_copy import MODELING_MODULE, copy_code, copy_name
from argonne.interop.exportable import Contents
from argonne.interop.hf_weights import LazyTensor, check_weights
from argonne.interop.rebuild import first_names
from argonne.interop.saved_model import LazyWeights, SavedModel
from argonne.model.build import stored_tensors
from argonne.model.config import ArgonneConfig
from argonne.model.edit import seeded, training_only_names
from argonne.model.gpt import GPT
from argonne.model.noise import random_ids
from argonne.plugin import Plugin, PluginRecord, describe_error, split_args, with_args
from argonne.records import from_dict

MODEL_TYPE = "argonne_gpt"
FORMAT = 1

_PREFIX = "model."  # before each of our tensors' names


@dataclass(frozen=True)
class Entry:
    """The "argonne" entry of config.json."""

    config: ArgonneConfig
    seed: int = 0
    plugin: PluginRecord | None = None
    keywords: str = "{}"  # for edit_model, as a Python literal
    renamed: dict[str, str] = field(default_factory=dict)  # a checkpoint's name for a tensor, where it has another
    format: int = FORMAT


def config_values(entry: Entry) -> dict[str, Any]:
    """config.json. The model is built from the entry alone, and the rest is for transformers and its tools."""
    config = entry.config
    return {
        "architectures": ["ArgonneGPTForCausalLM"],
        "model_type": MODEL_TYPE,
        "auto_map": {
            "AutoConfig": f"{MODELING_MODULE}.ArgonneGPTConfig",
            "AutoModelForCausalLM": f"{MODELING_MODULE}.ArgonneGPTForCausalLM",
        },
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.block_size,
        "hidden_size": config.n_embd,
        "num_hidden_layers": config.n_layer,
        "num_attention_heads": config.n_head,
        "tie_word_embeddings": config.tie_embeddings,
        "argonne": asdict(entry),
    }


def read_entry(values: Mapping[str, Any], where: str) -> Entry:
    try:
        entry = from_dict(Entry, values.get("argonne", {}))
    except UserError as error:
        raise UserError(f'{where}: its "argonne" entry is damaged, or from a newer Argonne: {error}.') from error
    if entry.format > FORMAT:
        raise UserError(f"{where}: a newer Argonne wrote it (format {entry.format}). Upgrade Argonne.")
    return entry


def open_with_code(
    entry: Entry, stored: Mapping[str, LazyTensor], tokenizer: Tokenizer | None, where: Path
) -> SavedModel:
    """The weights alone. An edited model's are checked once the user's own plugin has built it."""
    tensors = {entry.renamed.get(name, name.removeprefix(_PREFIX)): tensor for name, tensor in stored.items()}
    if entry.plugin is None:
        check_weights(tensors, entry.config.parameter_shapes(), where)
    weights = LazyWeights({name: tensor.read for name, tensor in tensors.items()})
    return SavedModel(entry.config, weights, tokenizer, entry.seed, entry.plugin)


def prepare_edited(model: GPT, saved: SavedModel, plugin: Plugin) -> Contents:
    """`model` is `saved` as `plugin` has built it. It is refused unless the copied code gives its logits."""
    then = saved.plugin or plugin.record()
    edit: Any = plugin.unbound.edit_model
    # The others may hold an address or a key, and a path means nothing on another machine.
    taken = getattr(with_args(edit, then.args), "keywords", {})
    args = tuple(f"{key}={_without_folders(text)}" for key, text in split_args(then.args).items() if key in taken)
    keywords = getattr(with_args(edit, args), "keywords", {})
    record = replace(plugin.record(), name=Path(plugin.name).name, args=args, logits=then.logits)

    unexported, _ = training_only_names(model)
    state = model.state_dict(keep_vars=True)
    tensors = {_PREFIX + name: state[name] for name in first_names(model).values() if name not in unexported}
    stored_names = {tensor: name for name, tensor in stored_tensors(model).items()}
    renamed = {name: stored_names[tensor] for name, tensor in tensors.items() if name != _PREFIX + stored_names[tensor]}
    entry = Entry(saved.config, saved.seed, record, repr(keywords), renamed)
    code = copy_code(plugin)
    _require_same_logits(model, entry, code)
    weights = LazyWeights({name: tensor.detach().contiguous for name, tensor in tensors.items()})
    meta = {name: tensor.to("meta") for name, tensor in tensors.items()}
    buffers = {_PREFIX + name for name, _ in model.named_buffers()}
    rows = {
        "Parameters": sum(tensor.numel() for name, tensor in tensors.items() if name not in buffers),
        "Edited by": [record.name, *args],
        "Causal": None if model.causal else "No. It reads later tokens, so its scores are not a language model's",
    }
    return Contents(saved.config, config_values(entry), weights, meta, code, rows, buffers)


def _without_folders(text: str) -> str:
    if os.sep in text and os.path.exists(os.path.expanduser(text)):
        return Path(text).name
    return text


@torch.no_grad()
def _require_same_logits(model: GPT, entry: Entry, code: Mapping[str, str]) -> None:
    """Build the model as another machine will. This runs the user's own plugin, and nothing from a model's folder."""
    ids = random_ids(model.config, 1, min(model.config.block_size, 256), "ids")
    try:
        with _imported(code) as package, seeded(0):
            copy = package.rebuild(asdict(entry)).eval()
            state = model.state_dict()
            copy.load_state_dict({name: state[name] for name in copy.state_dict()}, assign=True)
            found, _ = copy(ids)
    except Exception as error:
        raise UserError(
            f"the model can't be exported, since its code fails away from here: {describe_error(error)}. An export has "
            "the plugin and the Python files that it imports, but no other file and no teacher."
        ) from error
    with seeded(0):
        expected, _ = model(ids)
    if not torch.allclose(found, expected, rtol=0, atol=1e-4):
        raise UserError(
            "the model can't be exported, since its logits depend on more than its code and its saved tensors, such "
            "as a training_only module. Keep what they need in parameters or buffers."
        )


@contextmanager
def _imported(code: Mapping[str, str]) -> Iterator[Any]:
    """The copy of rebuild.py, in a package and a working folder of its own."""
    package = ModuleType(f"export_{uuid.uuid4().hex}")
    before = Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        for name, text in code.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        package.__path__ = [folder]
        sys.modules[package.__name__] = package
        os.chdir(folder)
        try:
            yield importlib.import_module(f".{copy_name('argonne')}", package.__name__)
        finally:
            os.chdir(before)
