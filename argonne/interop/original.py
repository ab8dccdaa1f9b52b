"""Reading the original Argonne script's `.pth` checkpoints, and the weights in its Hugging Face folders."""

import re
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from argonne.data.tokenizer import Tokenizer
from argonne.data.tokenizer.files import read_tokenizer
from argonne.errors import UserError
from argonne.interop.families import rename
from argonne.interop.hf_weights import (
    LazyTensor,
    check_weights,
    from_state_dict,
    load_pickle,
    merge_duplicate,
    strip_wrappers,
)
from argonne.interop.saved_model import LazyWeights, SavedModel
from argonne.model.config import ArgonneConfig

TOKENIZER_FOLDER = "bpe_tokenizer"

_POSITIONS = "position_embedding"  # a bare parameter, [1, block_size, n_embd]
_MODULES = {
    "blocks": "blocks",
    "embedding.tokens": "token_embedding",
    "embedding.positions": _POSITIONS,
    "attention.norm": "ln1",
    "attention.query": "attn.query",
    "attention.key": "attn.key",
    "attention.value": "attn.value",
    "attention.output": "attn.proj",
    "mlp.norm": "ln2",
    "mlp.up": "mlp.fc1",
    "mlp.down": "mlp.fc2",
    "head.norm": "ln_f",
    "head.output": "head",
}


def open_checkpoint(path: Path, n_head: int | None) -> SavedModel:
    content = load_pickle(path)
    state = content.get("model_state_dict", content) if isinstance(content, dict) else content
    tensors = _deduplicate(from_state_dict(state, path), path)
    config = _infer_config(tensors, n_head, path)
    return SavedModel(config, from_original(config, tensors, path), find_tokenizer(path.absolute().parent))


def from_original(config: ArgonneConfig, stored: Mapping[str, LazyTensor], where: Path) -> LazyWeights:
    """Rename the script's tensors to ours. Checks every name and shape first."""
    tensors = _deduplicate(stored, where)
    shapes = config.parameter_shapes()
    expected = {rename(name, _MODULES): shape for name, shape in shapes.items()}
    expected[_POSITIONS] = (1, *expected.pop(f"{_POSITIONS}.weight"))
    check_weights(tensors, expected, where)

    def read(name: str) -> Tensor:
        if name == "embedding.positions.weight":
            return tensors[_POSITIONS].read()[0]
        return tensors[rename(name, _MODULES)].read()

    return LazyWeights.of(read, shapes)


def find_tokenizer(folder: Path) -> Tokenizer | None:
    """The script kept its tokenizer in its working folder, and its checkpoints there or one folder down."""
    for place in (folder / TOKENIZER_FOLDER, folder.resolve().parent / TOKENIZER_FOLDER):
        if place.is_dir():
            return read_tokenizer(place)
    return None


def _deduplicate(stored: Mapping[str, LazyTensor], where: Path) -> dict[str, LazyTensor]:
    """Drop the causal masks, and the copy of each block that the script also saved under `pipeline_stages`."""
    tensors = {strip_wrappers(name): tensor for name, tensor in stored.items() if not name.endswith(".attn.mask")}
    staged = [match for name in tensors if (match := re.fullmatch(r"pipeline_stages\.(\d+)\.(\d+)\.(.+)", name))]
    places = sorted({(int(match[1]), int(match[2])) for match in staged})
    for match in staged:
        name = f"blocks.{places.index((int(match[1]), int(match[2])))}.{match[3]}"
        if not merge_duplicate(tensors, match[0], name):
            raise UserError(
                f"{name} and {match[0]} in {where} should be one tensor, but differ. Use another checkpoint."
            )
    return tensors


def _infer_config(tensors: Mapping[str, LazyTensor], n_head: int | None, path: Path) -> ArgonneConfig:
    tokens, positions = tensors.get("token_embedding.weight"), tensors.get(_POSITIONS)
    if not (tokens and positions and len(tokens.shape) == 2 and len(positions.shape) == 3):
        raise UserError(
            f"{path} is not a checkpoint of Argonne's or of the original script's. "
            "For a Hugging Face model, give its folder."
        )
    vocab_size, n_embd = tokens.shape
    if n_head is None:
        raise UserError(
            f"{path} is from the original Argonne script, which doesn't store the number of heads, and a wrong number "
            "gives wrong results without an error. Give it with --n-head, or n_head= in Python. "
            "The script's trainer used 12."
        )
    if n_head < 1 or n_embd % n_head:
        raise UserError(
            f"n_head {n_head} does not divide the width of {path}, {n_embd}. Give the one it was trained with."
        )
    n_layer = len({name.split(".")[1] for name in tensors if name.startswith("blocks.")})
    return ArgonneConfig(vocab_size, positions.shape[1], n_layer, n_head, n_embd)
