"""Writing a folder that stock transformers loads, without needing transformers."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from functools import reduce
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from argonne import files
from argonne.console import log, log_if_large, warn
from argonne.data.tokenizer import Tokenizer
from argonne.data.tokenizer.files import OVERRIDING_FILES, save_tokenizer
from argonne.data.tokenizer.settings import generation_config
from argonne.errors import ArgonneError, UserError
from argonne.files import read_json
from argonne.interop.hf_config import (
    CLASSES,
    FAST_TYPE,
    MODELING_FILE,
    expert_names,
    hf_family,
    hf_groups,
    to_hf_config,
)
from argonne.interop.hf_weights import describe_mismatch, to_hf_weights
from argonne.interop.model_card import MARK, CardFacts, model_card
from argonne.interop.saved_model import SavedModel, fold_embedding_norm
from argonne.model.config import EMBEDDING, HEAD
from argonne.model.noise import has_stock_source
from argonne.ownership import KEPT_BASE, REPLACED, is_export

SHARD_BYTES = 2 * 10**9  # an export holds one shard in memory, and one tensor more

_WEIGHT_FILES = re.compile(r"model\.safetensors(\.index\.json)?|model-\d+-of-\d+\.safetensors")


def write_folder(
    model: SavedModel, folder: Path, *, dtype: torch.dtype | None = None, facts: CardFacts | None = None
) -> None:
    """Export to `folder`, replacing any model there and keeping its other files. `dtype` defaults to the weights'."""
    folder = Path(folder).expanduser().resolve()
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise UserError(f"dtype is {dtype}, but must be torch.float32, torch.bfloat16 or torch.float16.")
    _check_destination(folder)
    model = fold_embedding_norm(model)
    # Inside the folder if it exists, so that moving the files in is a rename even if it is a mount point.
    staging = (folder if folder.is_dir() else folder.parent) / f".{folder.name}.{os.getpid()}{files.TEMPORARY}"
    try:
        meta = check_exportable(model, dtype)
        size = sum(tensor.nbytes for tensor in meta.values())
        files.require_space(folder, size, "the model", "Free some space, or use another disk.")
        log_if_large(f"writing {folder}", size)
        staging.mkdir(parents=True, exist_ok=True)
        _write_weights(model, staging, dtype, meta)
        _write_metadata(model, staging, reduce(torch.promote_types, (tensor.dtype for tensor in meta.values())), facts)
        if folder.is_dir():
            _move_in(staging, folder, model.tokenizer is not None)
        else:
            files.publish(staging, folder)
    except (OSError, SafetensorError) as error:
        raise ArgonneError(f"the model can't be written to {folder}: {error}") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def check_writable(folder: Path) -> None:
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not existing.is_dir():
        raise UserError(f"{existing} is a file, so the model can't be written there. Give a folder.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise UserError(f"you may not write in {existing}. Give another folder.")
    if re.fullmatch(KEPT_BASE, folder.name):
        raise UserError(f"{folder} is the base that the fine-tune beside it needs. Give another folder.")


def _check_destination(folder: Path) -> None:
    check_writable(folder)
    if (folder / "adapter_config.json").exists():
        raise UserError(f"{folder} holds a PEFT adapter, which would load instead of the model. Give another folder.")
    if (folder / "config.json").exists() and "model_type" not in read_json(folder / "config.json"):
        raise UserError(f"{folder} has a config.json that is not a model's, and it would be lost. Give another folder.")


def check_exportable(model: SavedModel, dtype: torch.dtype | None) -> dict[str, Tensor]:
    """Refuse weights that the format would lose or misread. Returns them as meta tensors, in the dtype to write."""
    equivalent = CLASSES[hf_family(model.config)]
    if model.config.parameter_count > 10**9:  # lazy weights have to be read for this
        log("checking the weights")
    meta = {name: tensor.to("meta") for name, tensor in model.weights.items()}
    tied = model.config.tie_embeddings and {EMBEDDING, HEAD} <= meta.keys()
    if tied and torch.equal(model.weights[EMBEDDING], model.weights[HEAD]):  # a state dict lists it under both names
        del meta[HEAD]
    if mismatch := describe_mismatch(meta, model.config.parameter_shapes()):
        raise UserError(
            f"the model can't be exported, because its weights don't fit {equivalent}, its Hugging Face equivalent. "
            f"{mismatch} To keep a changed model, save its state_dict() with torch.save."
        )
    if not has_stock_source(model.config):
        raise UserError(
            f"the model can't be exported: the code under argonne/model/ is edited, and {equivalent} would give other "
            "logits. Its checkpoints load with this copy of Argonne."
        )
    return {name: tensor.to(dtype or tensor.dtype) for name, tensor in meta.items()}


def _write_metadata(model: SavedModel, folder: Path, dtype: torch.dtype, facts: CardFacts | None) -> None:
    """Write config.json, the tokenizer and the model card."""
    values, stored_as = to_hf_config(model.config), str(dtype).removeprefix("torch.")
    values |= {"dtype": stored_as, "torch_dtype": stored_as}  # for transformers 5 and 4
    values |= {"bos_token_id": None, "eos_token_id": None}  # transformers' defaults are another tokenizer's ids
    if model.tokenizer:
        save_tokenizer(model.tokenizer, folder)
        # In config.json, a pad id would freeze that token's embedding for whoever trains the model further.
        ids = generation_config(model.tokenizer)
        values |= {"bos_token_id": ids["bos_token_id"], "eos_token_id": ids["eos_token_id"], "pad_token_id": None}
        if values["model_type"] == "qwen2" and not _splits_like_qwen(model.tokenizer):
            warn(
                "AutoTokenizer splits text by Qwen's rules for any model with qkv_bias, but this tokenizer differs. "
                "Load it with PreTrainedTokenizerFast.from_pretrained instead."
            )
    (folder / "config.json").write_text(json.dumps(values, indent=2) + "\n")
    if values["model_type"] == FAST_TYPE:
        shutil.copyfile(Path(__file__).with_name(MODELING_FILE), folder / MODELING_FILE)
    card = model_card(model.config, stored_as, model.tokenizer is not None, facts)
    (folder / "README.md").write_text(card, encoding="utf-8")
    for path in folder.glob("*.safetensors"):  # safetensors leaves its files private, whatever the umask
        shutil.copymode(folder / "config.json", path)


def _splits_like_qwen(tokenizer: Tokenizer) -> bool:
    return r"|\\p{N}| ?[^" in json.dumps(json.loads(tokenizer.definition).get("pre_tokenizer"))


def _write_weights(model: SavedModel, folder: Path, dtype: torch.dtype | None, meta: Mapping[str, Tensor]) -> None:
    """Write one file, or shards and their index."""
    weights = to_hf_weights(model.config, model.weights)
    sizes: dict[str, int] = {}
    for theirs, names in hf_groups(model.config).items():
        stored = expert_names(model.config, theirs) or [theirs]
        sizes |= dict.fromkeys(stored, sum(meta[name].nbytes for name in names) // len(stored))
    split = split_state_dict_into_shards_factory(
        sizes, get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=SHARD_BYTES
    )
    for file, names in split.filename_to_tensors.items():
        save_file({name: cast(name, weights[name], dtype) for name in names}, folder / file, {"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def cast(name: str, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    converted = tensor.to(dtype or tensor.dtype)
    if dtype == torch.float16 and (converted.isinf() & tensor.isfinite()).any():
        raise UserError(f"{name} has values too large for fp16. Export in bf16 or fp32.")
    return converted


def _move_in(staging: Path, folder: Path, has_tokenizer: bool) -> None:
    """Replace the folder's model. config.json is removed first and added last, so a half-replaced one won't load."""
    card = folder / "README.md"
    if card.exists() and MARK.encode() not in card.read_bytes():
        warn(f"{card} is not a model card that Argonne wrote, so it was not replaced.")
        (staging / card.name).unlink()
    new = sorted(staging.iterdir(), key=lambda path: path.name == "config.json")
    for path in new:
        files.sync(path)
    stale = OVERRIDING_FILES if has_tokenizer else ()
    names = {*stale, MODELING_FILE, *(path.name for path in new)}
    old = [path for path in folder.iterdir() if path.name in names or _WEIGHT_FILES.fullmatch(path.name)]
    aside = files.unused_name(folder / REPLACED) if old and not is_export(folder) else None
    if aside:
        aside.mkdir()
        warn(f"{folder} held a model's files that Argonne did not write. They are now in {aside}.")
    for path in sorted(old, key=lambda path: path.name != "config.json"):
        if aside:
            path.rename(aside / path.name)
        else:
            files.remove(path)
    for path in new:
        path.replace(folder / path.name)
    files.sync(folder)
