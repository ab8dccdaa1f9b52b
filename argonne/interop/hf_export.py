"""Writing a folder that stock transformers loads, without needing transformers."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from torch import Tensor

from argonne import files
from argonne.console import warn
from argonne.data.tokenizer import Tokenizer
from argonne.data.tokenizer.files import OVERRIDING_FILES, save_tokenizer
from argonne.data.tokenizer.settings import generation_config
from argonne.errors import UserError
from argonne.files import read_json, write_json
from argonne.interop.code_copy import copy_code
from argonne.interop.exportable import (
    Contents,
    begin_writing,
    cast,
    check_exportable,
    check_writable,
    failures_reported,
    widest_dtype,
)
from argonne.interop.families import QWEN2
from argonne.interop.hf_config import to_hf_config
from argonne.interop.hf_weights import hf_sources, to_hf_weights
from argonne.interop.model_card import MARK, CardFacts, model_card
from argonne.interop.saved_model import SavedModel, fold_embedding_norm
from argonne.interop.with_code import Entry, config_values
from argonne.ownership import REPLACED, WEIGHTS_AND_CODE, belongs_to_run, is_export

SHARD_BYTES = 2 * 10**9  # an export holds one shard in memory, and one tensor more


def write_folder(
    model: SavedModel,
    folder: Path,
    *,
    dtype: torch.dtype | None = None,
    facts: CardFacts | None = None,
    run: Path | None = None,
    edited: Contents | None = None,
) -> dict[str, Path | bytes]:
    """Export to `folder`, replacing any model there and keeping its other files. Returns the export's files.

    `dtype` defaults to the weights'. `run` is the folder of the run whose newest model this is. `edited` takes the
    place of the weights of a model that a plugin has changed.
    """
    folder = Path(folder).expanduser().resolve()
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise UserError(f"dtype is {dtype}, but must be torch.float32, torch.bfloat16 or torch.float16.")
    _check_destination(folder, run)
    # Inside the folder if it exists, so that moving the files in is a rename even if it is a mount point.
    parent = folder if folder.is_dir() else folder.parent
    staging = parent / f".{folder.name}.{os.getpid()}{files.TEMPORARY}"
    try:
        with failures_reported(folder):
            contents = edited or _contents(fold_embedding_norm(model))
            uncast = contents.buffers
            meta = {name: tensor if name in uncast else tensor.to(dtype) for name, tensor in contents.meta.items()}
            begin_writing(folder, sum(tensor.nbytes for tensor in meta.values()))
            staging.mkdir(parents=True, exist_ok=True)
            _write_weights(contents.weights, meta, staging)
            stored_as = widest_dtype({name: tensor for name, tensor in meta.items() if name not in uncast})
            _write_metadata(contents, model.tokenizer, staging, stored_as, facts)
            written: dict[str, Path | bytes] = {name: folder / name for name in sorted(os.listdir(staging))}
            written["README.md"] = (staging / "README.md").read_bytes()  # the folder may keep one of the user's own
            if folder.is_dir():
                _move_in(staging, folder, model.tokenizer is not None)
            else:
                files.publish(staging, folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return written


def _check_destination(folder: Path, run: Path | None) -> None:
    check_writable(folder)
    if belongs_to_run(folder) and not (run and folder == (run / "final").resolve()):
        raise UserError(f"{folder} belongs to a run, and may be its only model. Give another folder.")
    if (folder / "adapter_config.json").exists():
        raise UserError(f"{folder} holds a PEFT adapter, which would load instead of the model. Give another folder.")
    if (folder / "config.json").exists() and "model_type" not in read_json(folder / "config.json"):
        raise UserError(f"{folder} has a config.json that is not a model's, and it would be lost. Give another folder.")


def _contents(model: SavedModel) -> Contents:
    config = model.config
    ours = check_exportable(model)
    meta = {theirs: ours[source.names[0]].new_empty(source.shape) for theirs, source in hf_sources(config).items()}
    weights = to_hf_weights(config, model.weights)
    if config.arch == "fast":
        return Contents(config, config_values(Entry(config)), weights, meta, copy_code(None))
    return Contents(config, to_hf_config(config), weights, meta)


def _write_metadata(
    contents: Contents, tokenizer: Tokenizer | None, folder: Path, dtype: torch.dtype, facts: CardFacts | None
) -> None:
    """Write config.json, any code, the tokenizer and the model card."""
    stored_as = str(dtype).removeprefix("torch.")
    values = contents.values | {"dtype": stored_as, "torch_dtype": stored_as}  # for transformers 5 and 4
    values |= dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])  # the defaults are another tokenizer's
    if tokenizer:
        save_tokenizer(tokenizer, folder)
        # In config.json, a pad id would freeze that token's embedding for whoever trains the model further.
        ids = generation_config(tokenizer)
        values |= {"bos_token_id": ids["bos_token_id"], "eos_token_id": ids["eos_token_id"]}
        if values["model_type"] == QWEN2.model_type and not _splits_like_qwen(tokenizer):
            warn(
                "AutoTokenizer splits text by Qwen's rules for any model with qkv_bias, but this tokenizer differs. "
                "Load it with PreTrainedTokenizerFast.from_pretrained instead."
            )
    write_json(folder / "config.json", values)
    for name, text in contents.code.items():
        (folder / name).write_text(text, encoding="utf-8")
    card = model_card(contents.config, stored_as, tokenizer is not None, facts, contents.card_rows)
    (folder / "README.md").write_text(card, encoding="utf-8")
    for path in folder.glob("*.safetensors"):  # safetensors leaves its files private, whatever the umask
        shutil.copymode(folder / "config.json", path)


def _splits_like_qwen(tokenizer: Tokenizer) -> bool:
    return r"\\p{L}+|\\p{N}| ?[^" in json.dumps(json.loads(tokenizer.definition).get("pre_tokenizer"))


def _write_weights(weights: Mapping[str, Tensor], meta: Mapping[str, Tensor], folder: Path) -> None:
    """Write one file, or shards and their index."""
    sizes = {name: tensor.nbytes for name, tensor in meta.items()}
    split = split_state_dict_into_shards_factory(
        sizes, get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=SHARD_BYTES
    )
    for file, names in split.filename_to_tensors.items():
        save_file(
            {name: cast(name, weights[name], meta[name].dtype) for name in names}, folder / file, {"format": "pt"}
        )
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_json(folder / "model.safetensors.index.json", index)


def _move_in(staging: Path, folder: Path, has_tokenizer: bool) -> None:
    """Replace the folder's model. config.json is removed first and added last, so a half-replaced one won't load."""
    card = folder / "README.md"
    if card.exists() and MARK.encode() not in card.read_bytes():
        warn(f"{card} is not a model card that Argonne wrote, so it was not replaced.")
        (staging / card.name).unlink()
    new = sorted(staging.iterdir(), key=lambda path: path.name == "config.json")
    for path in new:
        files.sync(path)
    names = {*os.listdir(staging), *(OVERRIDING_FILES if has_tokenizer else ())}
    old = [path for path in folder.iterdir() if path.name in names or re.fullmatch(WEIGHTS_AND_CODE, path.name)]
    aside = staging / REPLACED  # deleted with the staging folder
    if old and not is_export(folder):
        aside = files.unused_name(folder / REPLACED)
        warn(f"{folder} held a model's files that Argonne did not write. They are now in {aside}.")
    aside.mkdir()
    for path in sorted(old, key=lambda path: path.name != "config.json"):
        path.rename(aside / path.name)
    for path in new:
        path.replace(folder / path.name)
    files.sync(folder)
