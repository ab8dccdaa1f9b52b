"""What every export checks first: that the model is of the stock design, and that it can be written where asked."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor

from argonne.console import log, log_if_large
from argonne.data.tokenizer import Tokenizer
from argonne.errors import ArgonneError, UserError
from argonne.files import require_space
from argonne.inference.local import evaluating
from argonne.interop.families import hf_family
from argonne.interop.hf_weights import describe_mismatch
from argonne.interop.saved_model import LazyWeights, SavedModel
from argonne.model.build import Materializer, build_model, edited_parts, stored_tensors
from argonne.model.config import EMBEDDING, HEAD, ArgonneConfig
from argonne.model.edit import stock_name, training_only_names
from argonne.model.gpt import GPT
from argonne.model.noise import has_stock_source, random_ids
from argonne.model.tuning import Tuning
from argonne.ownership import KEPT_BASE

_LONGEST_COMPARED = 8192  # tokens, when a changed model is exported
_KEEP = "To keep it, save its state_dict() with torch.save, or write a folder with `argonne export --plugin FILE`."


class NoEquivalent(UserError):
    """The model's tensors or its code differ from its Hugging Face family's."""


class Contents(NamedTuple):
    """What goes into a Hugging Face folder."""

    config: ArgonneConfig
    values: dict[str, Any]  # of config.json
    weights: Mapping[str, Tensor]  # by their names in the folder
    meta: Mapping[str, Tensor]  # the same, on the meta device
    code: Mapping[str, str] = {}  # each Python file's text, by its name
    card_rows: Mapping[str, Any] = {}  # what a plugin adds to the model card, or changes
    buffers: Collection[str] = ()  # which keep their dtype


@torch.no_grad()
def as_stock(model: GPT, tokenizer: Tokenizer | None, ignored_hook: object = None) -> SavedModel:
    """The model's weights as the stock design has them. A changed model is refused, unless its logits are the same."""
    unexported, _ = training_only_names(model)
    tensors = {stock_name(model, name): t for name, t in stored_tensors(model).items() if name not in unexported}
    weights = LazyWeights({name: tensor.detach().cpu for name, tensor in tensors.items()})
    fits = not describe_mismatch(tensors, model.config.parameter_shapes())  # else `check_exportable` refuses it
    if fits and edited_parts(model, ignored_hook):
        _require_stock_logits(model, weights)
    return SavedModel(model.config, weights, tokenizer)


def _require_stock_logits(model: GPT, weights: LazyWeights) -> None:
    like = next(model.parameters())
    stock = build_model(model.config, Tuning(), seed=0).eval()
    Materializer(stock, weights, 0, like.device, like.dtype)(stock)
    ids = random_ids(model.config, 1, min(model.config.block_size, _LONGEST_COMPARED), "ids")
    with evaluating(model):
        found, _ = model(ids)
    expected, _ = stock(ids)
    if not torch.allclose(found.to(like.device), expected, rtol=0, atol=1e-4):
        raise NoEquivalent(
            "the changed model has no Hugging Face equivalent: its weights give other logits in the stock design. "
            + _KEEP
        )


def check_exportable(model: SavedModel) -> dict[str, Tensor]:
    """Refuse weights that the format would lose or misread. Returns them as meta tensors."""
    equivalent = "--arch fast" if model.config.arch == "fast" else hf_family(model.config).class_name
    if model.config.parameter_count > 10**9:  # lazy weights have to be read for this
        log("checking the weights")
    meta = {name: tensor.to("meta") for name, tensor in model.weights.items()}
    tied = model.config.tie_embeddings and {EMBEDDING, HEAD} <= meta.keys()
    if tied and torch.equal(model.weights[EMBEDDING], model.weights[HEAD]):  # a state dict lists it under both names
        del meta[HEAD]
    if mismatch := describe_mismatch(meta, model.config.parameter_shapes()):
        raise NoEquivalent(
            f"the model has no Hugging Face equivalent, since its weights don't fit {equivalent}. {mismatch} {_KEEP}"
        )
    if not has_stock_source(model.config):
        raise NoEquivalent(
            f"the model can't be exported: the code under argonne/model/ is edited, and {equivalent} would give other "
            "logits. Its checkpoints load with this copy of Argonne."
        )
    return meta


def check_writable(folder: Path) -> None:
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not existing.is_dir():
        raise UserError(f"{existing} is a file, so the model can't be written there. Give a folder.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise UserError(f"you may not write in {existing}. Give another folder.")
    if re.fullmatch(KEPT_BASE, folder.name):
        raise UserError(f"{folder} is the base that the fine-tune beside it needs. Give another folder.")


def begin_writing(path: Path, size: int) -> None:
    require_space(path, size, "the model", "Free some space, or use another disk.")
    log_if_large(f"writing {path}", size)


@contextmanager
def failures_reported(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise ArgonneError(f"the model can't be written to {path}: {error}") from error


def widest_dtype(tensors: Mapping[str, Tensor]) -> torch.dtype:
    return reduce(torch.promote_types, (tensor.dtype for tensor in tensors.values()))


def cast(name: str, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    converted = tensor.to(dtype)
    if dtype == torch.float16 and (converted.isinf() & tensor.isfinite()).any():
        raise UserError(f"{name} has values too large for fp16. Export in bf16 or fp32.")
    return converted
