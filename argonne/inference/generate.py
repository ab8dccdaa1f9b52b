"""The generation loop, for a model in one process or spread over a pipeline."""

from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor

from argonne.errors import UserError
from argonne.inference.sampling import Sampling
from argonne.model.kv_cache import KVCache

# Takes ids, positions and the cache. Returns the last position's [batch, vocab] logits.
Forward = Callable[[Tensor, Tensor | None, KVCache], Tensor]


@torch.no_grad()
def generate(
    forward: Forward,
    prompts: list[list[int]],
    *,
    max_new_tokens: int,
    sampling: Sampling,
    block_size: int,
    vocab_size: int,
    stop_ids: Collection[int],
    generator: torch.Generator | None,
    device: torch.device,
    use_cache: bool = True,
) -> Iterator[list[int | None]]:
    """Yield one new id for each prompt at a time, or None for one that has stopped. A stop id is never yielded.

    Only ids below `vocab_size` are sampled, since a head may be wider than its tokenizer. Without `use_cache` each
    token takes a forward pass over the whole sequence, as a custom layer that ignores the KV cache needs.
    """
    if max_new_tokens < 0:
        raise UserError(f"max_new_tokens is {max_new_tokens}, but must be at least 0.")
    if not prompts or not all(prompts):
        raise UserError("a prompt is empty. Give at least one token, such as the tokenizer's begin or end token.")
    rows = [list(prompt) for prompt in prompts]
    stopped = [False] * len(prompts)
    cache = KVCache(0)
    for remaining in range(max_new_tokens, 0, -1):
        if cache.length == cache.capacity or not use_cache:
            # The start, and every step past the context: once the window moves, each cached key is out of date.
            ids, positions = _pad_left([row[-block_size:] for row in rows], device)
            cache = KVCache(min(ids.shape[1] + remaining, block_size))
        chosen = sampling.choose(forward(ids, positions, cache)[:, :vocab_size], generator)
        cache.length += ids.shape[1]
        for index, id_ in enumerate(chosen.tolist()):
            rows[index].append(id_)
            stopped[index] |= id_ in stop_ids
        if all(stopped):
            return
        yield [None if done else row[-1] for done, row in zip(stopped, rows, strict=True)]
        ids = chosen[:, None].to(device)
        if positions is not None:
            positions = positions[:, -1:] + 1


def _pad_left(rows: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor | None]:
    """Returns [batch, time] ids and positions. The positions start from 0 after the padding, which masks it."""
    width = max(map(len, rows))
    padding = [width - len(row) for row in rows]
    ids = torch.tensor([[0] * count + row for count, row in zip(padding, rows, strict=True)], device=device)
    if not any(padding):
        return ids, None
    return ids, (torch.arange(width) - torch.tensor(padding)[:, None]).clamp(min=0).to(device)
