"""Our weights as the stock Hugging Face twin stores them, and back. GPT-2 joins q, k and v, and transposes matrices."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from argonne.errors import UserError
from argonne.interop.names import hf_name, is_transposed, twin_groups
from argonne.interop.saved import LazyWeights
from argonne.interop.tensors import Stored, account_for, merge_copy, unwrapped
from argonne.model.config import EMBEDDING, ArgonneConfig

# Causal masks and rotary tables, which older versions of transformers saved.
_BUFFERS = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")


def to_twin(config: ArgonneConfig, weights: Mapping[str, Tensor]) -> LazyWeights:
    def read(names: list[str]) -> Tensor:
        joined = torch.cat([weights[name].detach().cpu() for name in names])  # a copy, even of one
        return joined.T.contiguous() if is_transposed(config, names[0]) else joined

    return LazyWeights({theirs: partial(read, names) for theirs, names in twin_groups(config).items()})


def from_twin(config: ArgonneConfig, stored: Mapping[str, Stored], where: Path) -> LazyWeights:
    prefix = "transformer." if config.classic else "model."  # a model saved without its head leaves this out
    named = {unwrapped(name): tensor for name, tensor in stored.items() if not _BUFFERS.fullmatch(name)}
    bare = not any(name.startswith(prefix) for name in named)
    tensors = {prefix + name if bare and name != "lm_head.weight" else name: tensor for name, tensor in named.items()}
    if config.tie_embeddings and not merge_copy(tensors, "lm_head.weight", hf_name(config, EMBEDDING)):
        raise UserError(
            f"config.json in {where} ties the head to the embedding, but the two differ. "
            'Set "tie_word_embeddings": false.'
        )
    groups, our_shapes, shapes = twin_groups(config), config.parameter_shapes(), {}
    for theirs, names in groups.items():
        rows, *rest = our_shapes[names[0]]
        shapes[theirs] = (rows * len(names), *rest)[:: -1 if is_transposed(config, names[0]) else 1]
    account_for(tensors, shapes, where)

    def read(name: str) -> Tensor:
        theirs = hf_name(config, name)
        joined = tensors[theirs].read().T if is_transposed(config, name) else tensors[theirs].read()
        return joined.chunk(len(groups[theirs]))[groups[theirs].index(name)].contiguous()

    return LazyWeights({name: partial(read, name) for name in our_shapes})
