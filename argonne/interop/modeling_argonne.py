"""Argonne's own model as one of transformers 5, for a design that transformers lacks or that a plugin has edited.

An export holds this file and copies of those that it imports, so it needs no Argonne. Argonne itself never imports it.
"""

from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from argonne.interop.rebuild import first_names, rebuild
from argonne.model.build import Materializer
from argonne.model.kv_cache import KVCache

# For each cache of transformers', the model's own, and the ids that went into it.
_own_caches: WeakKeyDictionary[DynamicCache, tuple[KVCache, Tensor]] = WeakKeyDictionary()


class ArgonneGPTConfig(PretrainedConfig):
    model_type = "argonne_gpt"


class ArgonneGPTForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = ArgonneGPTConfig
    base_model_prefix = "model"
    _supports_sdpa = True
    _no_split_modules = ["Embedding", "Block", "Head"]  # noqa: RUF012

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.model = model = rebuild(config.argonne)
        self._tied_weights_keys = {name: first for name, first in first_names(self).items() if name != first}
        self._first_buffers = {module: dict(module.named_buffers(recurse=False)) for module in self.modules()}
        device = torch.get_default_device()
        dtype = torch.get_default_dtype()
        unfilled = set(model.parameters()) if device.type == "meta" else set()  # `from_pretrained` fills them
        with torch.device("cpu"):
            Materializer(model, {}, config.argonne["seed"], device, dtype, dtype)(model, unfilled)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """`from_pretrained` leaves the buffers that are not saved empty."""
        for name, value in self._first_buffers.pop(module, {}).items():
            if name in module._non_persistent_buffers_set:
                module.get_buffer(name).copy_(value)

    def get_expanded_tied_weights_keys(self, all_submodels: bool = False) -> dict[str, str]:
        """An edit may share weights whatever `tie_word_embeddings` says."""
        return dict(self._tied_weights_keys)

    def get_input_embeddings(self) -> nn.Module:
        return next(module for module in self.model.embedding.modules() if isinstance(module, nn.Embedding))

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        past_key_values: Any = None,  # the cache's name in the first releases of transformers 5
        **options: Any,
    ) -> Any:
        if options.get("output_hidden_states") or options.get("output_attentions"):
            raise ValueError("this model returns no hidden states or attentions. Hook the modules of `model.model`.")
        cache = past_key_values if cache is None else cache
        if use_cache and cache is None:
            cache = DynamicCache()
        ids, positions = _all_so_far(input_ids, attention_mask, position_ids, cache)
        narrow = self.dtype.itemsize < 4  # layers were trained under autocast, and may count on it
        with torch.autocast(self.device.type, self.dtype) if narrow else nullcontext():
            logits = self._last_logits(ids, positions, cache, input_ids.shape[1], logits_to_keep)
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **options)
        return CausalLMOutputWithPast(loss, logits, cache)

    def _last_logits(self, ids: Tensor, positions: Tensor, cache: Any, new: int, kept: int) -> Tensor:
        model: Any = self.model
        last = slice(-(kept or new), None)
        length = ids.shape[1]
        counted = torch.arange(length, device=ids.device)
        plain = length <= model.config.block_size and bool((positions == counted).all())
        if cache is None or not model.use_cache:
            x, _ = model.hidden_states(ids, None, None if plain else positions)
            return model.head(x)[:, last]

        own, seen = _own_caches.get(cache, (KVCache(0), ids))
        if length > own.capacity or not torch.equal(seen, ids[:, :-new]):  # beam search reorders the rows
            own = KVCache(2 * length)
        start = own.length
        x, _ = model.hidden_states(ids[:, start:], None, None if plain else positions[:, start:], own)
        own.length = length
        _own_caches[cache] = own, ids
        return model.head(x[:, last])


def _all_so_far(ids: Tensor, is_token: Tensor | None, positions: Tensor | None, cache: Any) -> tuple[Tensor, Tensor]:
    """The ids and their positions, after those of earlier calls. That is all that transformers' cache holds."""
    if is_token is None:
        past = 0 if cache is None else cache.get_seq_length()
        is_token = ids.new_ones(1, past + ids.shape[1])
    starts = F.pad(is_token.long(), (1, 0)).diff() > 0
    if starts.sum(dim=1).max() > 1:
        raise ValueError("this model takes padding only before and after a sequence.")
    if positions is None:  # the mask follows from these, so padding before position 0 is hidden
        positions = (is_token.long().cumsum(dim=1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    positions = positions.expand_as(ids)
    if cache is None:
        return ids, positions
    if not isinstance(cache, DynamicCache):
        raise ValueError("this model generates with a DynamicCache only.")
    ids, positions = cache.update(ids[:, None, :, None], positions[:, None, :, None], 0)
    return ids[:, 0, :, 0], positions[:, 0, :, 0]
