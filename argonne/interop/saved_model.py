"""A model as a config, lazily read weights and a tokenizer, and how to resize, hash and merge one."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from argonne.console import log_if_large
from argonne.data.tokenizer import Tokenizer
from argonne.errors import UserError
from argonne.model.build import seed_for
from argonne.model.config import EMBEDDING, HEAD, ArgonneConfig
from argonne.model.gpt import normed_rows
from argonne.model.tuning import Tuning
from argonne.plugin import PluginRecord

_NOISE = 0.01  # relative to the existing embeddings' mean magnitude: enough to tell new tokens apart
# What changes a model's output without showing in its weights' shapes. Stored fingerprints depend on this list.
_BEHAVIOUR = ("arch", "n_head", "n_kv_head", "norm_eps", "gelu", "rope_theta", "rope_scaling")

Change = Callable[[Tensor], Tensor]  # from one of a base's weights, in fp32, to the fine-tuned one


class LazyWeights(Mapping[str, Tensor]):
    """A state dict that reads each tensor on access, so that the whole model is never in memory."""

    def __init__(self, readers: Mapping[str, Callable[[], Tensor]]) -> None:
        self._readers = readers

    @staticmethod
    def of(read: Callable[[str], Tensor], names: Iterable[str]) -> "LazyWeights":
        return LazyWeights({name: partial(read, name) for name in names})

    def __getitem__(self, name: str) -> Tensor:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


@dataclass(frozen=True)
class SavedModel:
    config: ArgonneConfig
    weights: Mapping[str, Tensor]  # exactly `config.parameter_shapes()`, on the CPU, in the dtype they were stored in
    tokenizer: Tokenizer | None
    seed: int = 0  # of the run that trained it, so that a plugin's edit draws the same unsaved tensors again
    plugin: PluginRecord | None = None  # of that run
    multimodal: bool = False  # it is the text model of a folder that holds a vision tower too

    def weight(self, name: str) -> Tensor:
        """Also of a tied head, which is not among `weights`."""
        return self.weights[EMBEDDING if name == HEAD and self.config.tie_embeddings else name]


def grow_vocabulary(model: SavedModel, tokenizer: Tokenizer, seed: int) -> SavedModel:
    """Add an embedding and a head row for each token that `tokenizer` adds, near the mean of the existing ones.

    A new token then starts about as likely as an average one. If the embedding is padded beyond the old tokenizer,
    those rows are used first. They are initialised too, since training has only ever lowered their logits.
    """
    known = min(model.tokenizer.vocab_size if model.tokenizer else tokenizer.vocab_size, model.config.vocab_size)
    new = range(known, tokenizer.vocab_size)
    config = replace(model.config, vocab_size=max(model.config.vocab_size, tokenizer.vocab_size))

    def read(name: str) -> Tensor:
        old = model.weights[name]
        if not new or name not in config.vocabulary_matrices:
            return old
        rows = _rows_near_mean(old[:known], len(new), seed_for(seed, name, "new tokens"))
        return torch.cat([old[:known], rows.to(old.dtype), old[new.stop :]])

    return SavedModel(config, LazyWeights.of(read, model.weights), tokenizer)


def _rows_near_mean(rows: Tensor, count: int, seed: int) -> Tensor:
    # In fp64, so that the result doesn't depend on the thread count; in chunks, to save memory.
    sums = torch.stack([torch.stack([piece.double(), piece.double().abs()]).sum(1) for piece in rows.split(1024)])
    mean, size = sums.sum(0) / len(rows)
    return mean + _NOISE * size * torch.randn(count, rows.shape[1], generator=torch.Generator().manual_seed(seed))


def fold_embedding_norm(model: SavedModel) -> SavedModel:
    """The same model with its embedding's rows normed in advance, as a stock design can hold it. That unties it."""
    if not model.config.embedding_norm:
        return model
    weights = model.weights
    readers: dict[str, Callable[[], Tensor]] = {name: partial(weights.__getitem__, name) for name in weights}
    if model.config.tie_embeddings:
        readers.setdefault(HEAD, readers[EMBEDDING])
    readers[EMBEDDING] = lambda: normed_rows(weights[EMBEDDING])
    config = replace(model.config, embedding_norm=False, tie_embeddings=False)
    return replace(model, config=config, weights=LazyWeights(readers))


def fingerprint(model: SavedModel) -> str:
    """A hash of every weight and of the settings that affect the output. The path and the format don't count."""
    config = model.config
    itemsize = next(iter(model.weights.values())).itemsize
    log_if_large("hashing the base model's weights", config.parameter_count * itemsize)
    values = asdict(config) | {"rope_theta": float(config.rope_theta)}
    settings = [values[field] for field in _BEHAVIOUR]
    if config.n_experts:
        settings += [config.experts_per_token, config.norm_topk_prob]
    if config.window:
        settings += [config.window, config.full_attention_every]
    if config.embedding_norm:
        settings.append(config.embedding_norm)
    settings += [values[field] for field in config.design.own_fields]
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for name in sorted(model.weights):
        weight = model.weights[name].detach().contiguous()
        digest.update(f"{name} {weight.dtype} {list(weight.shape)}".encode())
        digest.update(weight.view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def merge(base: SavedModel, trained: Mapping[str, Tensor], tuning: Tuning, tokenizer: Tokenizer | None) -> SavedModel:
    """Merge a fine-tune's trained weights and LoRA adapters into `base`.

    After quantized training, the adapters are merged into the unquantized weights, as in PEFT.
    """

    def require(name: str) -> str:
        if name not in trained:
            raise UserError(f"the fine-tuned weights lack {name}, so they can't be merged into their base.")
        return name

    for name in filter(tuning.trains, base.config.parameter_shapes()):
        require(name)
    changes: dict[str, Change] = {}
    if lora := tuning.lora:
        for layer, target in product(range(base.config.n_layer), lora.targets):
            module = f"blocks.{layer}.{target}"
            a, b = (trained[require(f"{module}.adapter.{part}")] for part in "ab")
            changes[f"{module}.weight"] = partial(add_low_rank, a, b, lora.alpha / lora.rank)
    for name, rows in tuning.row_parameters(base.config).items():
        changes[name] = partial(replace_rows, tuning.token_ids, trained[require(rows)])
    return SavedModel(base.config, merged_weights(base, base.config, trained, changes), tokenizer)


def merged_weights(
    base: SavedModel, config: ArgonneConfig, whole: Mapping[str, Tensor], changes: Mapping[str, Change]
) -> LazyWeights:
    """The parameters of `config`, each from `whole` or else from `base`, with its change made.

    They are fp32, because 16 bits would round much of a small update away.
    """

    def read(name: str) -> Tensor:
        weight = (whole[name] if name in whole else base.weight(name)).float()
        return (changes[name](weight) if name in changes else weight).detach().contiguous()

    return LazyWeights.of(read, config.parameter_shapes())


def add_low_rank(a: Tensor, b: Tensor, scale: float, weight: Tensor) -> Tensor:
    return torch.addmm(weight, b.float(), a.float(), alpha=scale)


def replace_rows(ids: Sequence[int], rows: Tensor, weight: Tensor) -> Tensor:
    return weight.index_copy(0, torch.tensor(ids), rows.float())
