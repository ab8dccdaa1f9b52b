"""Opening a model that is not one of our checkpoints: a Hugging Face folder, a Hub id, or the original Argonne's."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path

from argonne.data.tokenizer import Tokenizer
from argonne.data.tokenizer.files import OLDER_FILES, TOKENIZER_FILES, read_tokenizer
from argonne.errors import UserError
from argonne.files import read_json
from argonne.hub import fetch_folder
from argonne.interop import original
from argonne.interop.families import MULTIMODAL, ORIGINAL
from argonne.interop.hf_config import from_hf_config
from argonne.interop.hf_weights import PICKLE_FILES, SAFETENSORS_FILES, find_weights, from_hf_weights, open_weights
from argonne.interop.saved_model import SavedModel
from argonne.interop.with_code import MODEL_TYPE, Entry, open_with_code, read_entry


def import_model(source: str | Path, *, revision: str | None = None, n_head: int | None = None) -> SavedModel:
    """Open a model with lazy weights. `n_head` is for the original Argonne's checkpoints, which don't store it."""
    path = Path(os.path.expanduser(source))
    if not os.path.isfile(path):
        model = _open_folder(str(source), revision, n_head)
    elif path.suffix == ".gguf":
        raise UserError(f"{source} is a GGUF file, which Argonne only writes. Give the model that it was made from.")
    elif path.suffix in (".safetensors", ".json") or path.name.startswith("pytorch_model"):
        raise UserError(f"{source} is only a part of a model. Give its folder: {path.parent}")
    else:
        model = original.open_checkpoint(path, n_head)
    if n_head not in (None, model.config.n_head):
        raise UserError(f"{source} has {model.config.n_head} heads, not {n_head}. Drop --n-head.")
    if model.tokenizer and model.tokenizer.vocab_size > model.config.vocab_size:
        raise UserError(
            f"the tokenizer of {source} has {model.tokenizer.vocab_size} tokens, but the model's vocab_size is "
            f"{model.config.vocab_size}. Put the tokenizer that it was trained with in its place."
        )
    return model


def _open_folder(source: str, revision: str | None, n_head: int | None) -> SavedModel:
    folder = fetch_folder(source, TOKENIZER_FILES, revision)
    if not (folder / "config.json").exists():
        return original.open_checkpoint(_newest_checkpoint(folder, source), n_head)
    values = read_json(folder / "config.json")
    read = read_entry if values.get("model_type") == MODEL_TYPE else from_hf_config
    config = read(values, f"config.json of {source}")  # before any weight is downloaded

    wanted = TOKENIZER_FILES if (folder / "tokenizer.json").exists() else (*TOKENIZER_FILES, *OLDER_FILES)
    folder = fetch_folder(source, (*wanted, *SAFETENSORS_FILES), revision)
    if not find_weights(folder):
        folder = fetch_folder(source, (*wanted, *PICKLE_FILES), revision)
    stored = open_weights(folder)
    if isinstance(config, Entry):
        return open_with_code(config, stored, read_tokenizer(folder), folder)
    tokenizer = tokenizer_for(folder, config.vocab_size)
    if values["model_type"] == ORIGINAL.model_type:
        tokenizer = tokenizer or original.find_tokenizer(folder)
        return SavedModel(config, original.from_original(config, stored, folder), tokenizer)
    weights = from_hf_weights(config, stored, folder)
    return SavedModel(config, weights, tokenizer, multimodal=values["model_type"] == MULTIMODAL)


def tokenizer_for(folder: Path, rows: int) -> Tokenizer | None:
    """The folder's tokenizer. Gemma 3's loses its image token, where the model has no row for that."""
    tokenizer = read_tokenizer(folder)
    if tokenizer is None or tokenizer.backend.token_to_id("<image_soft_token>") != rows:
        return tokenizer
    definition = json.loads(tokenizer.definition)
    definition["added_tokens"] = [token for token in definition["added_tokens"] if token["id"] != rows]
    return replace(tokenizer, definition=json.dumps(definition, ensure_ascii=False))


def _newest_checkpoint(folder: Path, source: str) -> Path:
    matches = (re.fullmatch(r".*step_(\d+)\.pth", path.name) for path in folder.glob("*.pth"))
    steps = {int(match[1]): folder / match[0] for match in matches if match}
    if not steps:
        raise UserError(f"{source} holds no model: it has neither a config.json nor a checkpoint_step_N.pth.")
    return steps[max(steps)]
