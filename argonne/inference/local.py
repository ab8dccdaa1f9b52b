"""Generating and scoring with a whole model in one process."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from argonne.batch import IGNORE, Batch
from argonne.data.tokenizer import Tokenizer
from argonne.errors import UserError
from argonne.inference.generate import Forward
from argonne.inference.graphed import can_capture, graphed_forward
from argonne.inference.scores import Score
from argonne.kernels.cross_entropy import ends_in_matmul, head_logprobs, head_loss, last_logits
from argonne.kernels.decode import with_decode_kernels
from argonne.model.gpt import GPT
from argonne.model.kv_cache import KVCache


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, and restore each module's mode afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def local_forward(model: GPT, *, emulated: bool = False) -> Forward:
    """The `forward` for one call to `generate`. `emulated` says that the CPU has no instructions for the dtype."""
    device, *others = {parameter.device for parameter in model.parameters()}
    takes_kernels = not (others or model.training or torch.is_autocast_enabled(device.type))
    plain_head = ends_in_matmul(model.head)
    if takes_kernels and device.type == "cpu":
        model = with_decode_kernels(model, emulated)

    def eager(ids: Tensor, positions: Tensor | None, cache: KVCache) -> Tensor:
        x, _ = model.hidden_states(ids, None, positions, cache)
        return last_logits(model.head, x, plain_head)

    next_logits: Forward = eager
    if takes_kernels and device.type == "cuda" and can_capture(model):
        next_logits = graphed_forward(model, eager)

    @torch.inference_mode()
    def forward(ids: Tensor, positions: Tensor | None, cache: KVCache) -> Tensor:
        with torch.cuda.device_of(ids):  # a graph is captured on the current device
            logits = next_logits(ids, positions, cache)
        if not math.isfinite(logits.max()):
            fix = "Try bf16 or fp32, which overflow later." if logits.dtype == torch.float16 else "It has diverged."
            raise UserError(f"the model's logits are not finite. {fix}")
        return logits

    return forward


@torch.no_grad()
def score(model: GPT, tokenizer: Tokenizer, batches: Iterable[Batch]) -> Score:
    """The loss over every labelled token, computed without the full logits."""
    total = Score()
    with evaluating(model):
        for batch in batches:
            _, columns = (batch.targets != IGNORE).nonzero()
            time = columns.max(initial=0) + 1  # a short text fills little of a long context
            x, targets = _run_blocks(model, batch, time)
            loss = head_loss(model.head, x, targets, skip_unlabelled=targets.is_cpu)
            total += Score.of(loss.item(), batch, tokenizer)
    return total


@torch.no_grad()
def token_logprobs(model: GPT, batch: Batch) -> np.ndarray:
    """[batch, time, 2]: each target's log-probability, and 1 if it is the argmax. Both are 0 where it is ignored."""
    with evaluating(model):
        x, targets = _run_blocks(model, batch)
        return head_logprobs(model.head, x, targets, model.config.vocab_size).cpu().numpy()


def _run_blocks(model: GPT, batch: Batch, time: int | None = None) -> tuple[Tensor, Tensor]:
    """The last block's output and the targets, for the first `time` positions."""
    device = next(model.parameters()).device
    ids, targets = (torch.tensor(array[:, :time], device=device) for array in (batch.inputs, batch.targets))
    positions = None if batch.positions is None else torch.tensor(batch.positions[:, :time])
    x, _ = model.hidden_states(ids, targets, positions)
    return x, targets
