"""A pipeline stage: a consecutive share of the model's parts, and what passes from one stage to the next."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from argonne.batch import IGNORE
from argonne.errors import UserError
from argonne.kernels.attention import block_mask, document_lengths, window_size
from argonne.kernels.cross_entropy import (
    Softmax,
    ends_in_matmul,
    head_logprobs,
    head_loss,
    last_logits,
    own_head_loss,
    softmax_with_gradient,
)
from argonne.model import gpt
from argonne.model.edit import tied_names
from argonne.model.gpt import GPT, KVCache, LayerInputs
from argonne.model.losses import adding_losses
from argonne.model.masks import is_causal
from argonne.model.parts import can_cut, is_plain_block
from argonne.parallel.context_parallel import chunk_of
from argonne.parallel.mesh import Mesh

Shapes = list[torch.Size]  # of the hidden states, and then of the embedding's output if that travels with them


class HalfBlock(nn.Module):
    """The attention or the MLP of a block that two stages share, under the name that it has in the block."""

    def __init__(self, attention: nn.Module | None = None, mlp: nn.Module | None = None) -> None:
        super().__init__()
        self.attention = attention
        self.mlp = mlp

    def forward(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        if self.attention is not None:
            x = self.attention(x, inputs)
        if self.mlp is not None:
            x = self.mlp(x)
        return x


class Stage(GPT):
    """A GPT that holds a consecutive share of the modules, under their global names, and runs under autocast."""

    mesh: Mesh | None = None
    loss_scale: Tensor | float = 1.0
    z_loss = 0.0
    skip_unlabelled = False
    uses_block_masks = False  # FlexAttention's, in place of dense masks
    uses_document_lengths = False
    uses_window_sizes = False
    all_reduces = True  # whether HSDP's groups sum their gradients in this run of the schedule

    def __init__(self, model: GPT, parts: range, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.config = model.config
        self.tied_names = tied_names(model)
        self.dtype = dtype
        self.residual_dtype = dtype if dtype == torch.bfloat16 else torch.float32  # fp16 would overflow

        self.embedding: Any = model.embedding if 0 in parts else None
        self.blocks = nn.ModuleList()
        block: Any
        for layer, block in enumerate(model.blocks):
            has_attention = 2 * layer + 1 in parts
            has_mlp = 2 * layer + 2 in parts
            if has_attention and has_mlp:
                self.blocks.add_module(str(layer), block)
            elif has_attention:
                self.blocks.add_module(str(layer), HalfBlock(attention=block.attention))
            elif has_mlp:
                self.blocks.add_module(str(layer), HalfBlock(mlp=block.mlp))
        self.head: Any = model.head if 2 * len(model.blocks) + 1 in parts else None

        self.softmax: Softmax = softmax_with_gradient
        self.head_loss: Callable = head_loss
        self.head_logprobs: Callable = head_logprobs
        self.compiled: list[Any] = []
        self.received: Shapes = []  # for the batch at hand. `Boundaries` sets both
        self.sent: Shapes = []
        self._block_masks: dict[tuple, Any] = {}  # of unpacked batches, by length and window

    def sublayers(self) -> Iterator[nn.Module]:
        """The units of compiling, checkpointing and sharding: attentions, MLPs, and blocks of the user's own class."""
        for block in self.blocks:
            if type(block) is HalfBlock or is_plain_block(block):
                yield from block.children()
            else:
                yield block

    def reshard_all(self) -> None:
        """Free the weights that FSDP has gathered, which a pass with no backward leaves behind."""
        for module in self.modules():
            if reshard := getattr(module, "reshard", None):
                reshard()

    def layer_inputs(
        self, ids: Tensor, targets: Tensor | None, positions: Tensor | None, cache: KVCache | None
    ) -> LayerInputs:
        """`positions` and the masks are those of whole sequences, even where `ids` are a chunk of them."""
        mesh = self.mesh
        if mesh is None or mesh.sequence_group is None or mesh.generating:
            return super().layer_inputs(ids, targets, positions, cache)
        whole = ids.new_empty(0, ids.shape[1] * mesh.cp * mesh.tp)
        inputs = super().layer_inputs(whole, targets, positions, cache)
        return chunk_of(inputs._replace(ids=ids), mesh)

    def attention_mask(self, positions: Tensor, packed: bool, cache: KVCache | None, window: int | None) -> Any:
        """The mask in the form that the attention kernel is fastest with."""
        time = positions.shape[1]
        if cache is not None or not self.uses_block_masks:
            mask = super().attention_mask(positions, packed, cache, window)
            if cache is not None or mask is None:
                return mask
            if self.uses_document_lengths and packed:
                return document_lengths(mask, positions)
            if self.uses_window_sizes and window and not packed:
                return window_size(mask, window)
            return mask
        if packed:
            return block_mask(gpt.is_visible, positions, window)
        if is_causal(gpt.is_visible, time, window, positions.device):
            return None
        if (time, window) not in self._block_masks:
            self._block_masks[time, window] = block_mask(gpt.is_visible, positions, window)
        return self._block_masks[time, window]

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        ids: Tensor,
        targets: Tensor | None = None,
        positions: Tensor | None = None,
        cache: KVCache | None = None,
        per_token: bool = False,
    ) -> Tensor:
        """Takes the message from the stage before, for which the first takes `ids`, and returns that for the next.

        The last stage returns the loss, or `head_logprobs` if `per_token`, or without targets the last logits.
        """
        token_weights = None
        if self.training and targets is not None:
            token_weights = (targets != IGNORE) * self.loss_scale
        with (
            torch.autocast(x.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False),
            adding_losses(token_weights),
        ):
            if self.embedding is not None and self.head is not None:
                x, inputs = self.hidden_states(ids, targets, positions, cache)
            else:
                x, inputs = self._run_share(x, self.layer_inputs(ids, targets, positions, cache))
            y = self.pack(x, inputs) if self.head is None else self._run_head(x, inputs, per_token)
        if self.training and not y.requires_grad:  # a frozen stage is sent a gradient too
            y.requires_grad_()
        return y

    def _run_share(self, x: Any, inputs: LayerInputs) -> tuple[Tensor, LayerInputs]:
        """This stage's share of `hidden_states`. `check_source` has seen that method to do no more."""
        if self.embedding is None:
            x, inputs = self.unpack(x, inputs)
        else:
            inputs = self.embed(inputs)
            x = inputs.embeddings
        for block in self.blocks:
            x = block(x, inputs)
        return x, inputs

    def _run_head(self, x: Tensor, inputs: LayerInputs, per_token: bool) -> Tensor:
        head = self.head
        targets = inputs.targets
        if targets is None:
            return last_logits(head, x, ends_in_matmul(head)).float().contiguous()
        if per_token:
            return self.head_logprobs(head, x, targets, self.config.vocab_size)
        if not self.training:
            return self.head_loss(head, x, targets, skip_unlabelled=self.skip_unlabelled)
        if hasattr(head, "loss"):
            return own_head_loss(head, x, inputs, self.loss_scale, self.z_loss)
        return self.head_loss(
            head,
            x,
            targets,
            scale=self.loss_scale,
            softmax=self.softmax,
            z_loss=self.z_loss,
            skip_unlabelled=self.skip_unlabelled,
        )

    def pack(self, x: Tensor, inputs: LayerInputs) -> Tensor:
        """One tensor for the next stage, so that one send carries it and one gradient comes back."""
        if x.shape != self.sent[0]:
            raise UserError(
                f"a stage's hidden states are {list(x.shape)}, but were {list(self.sent[0])} in a trial pass. Their "
                "shape must follow from the batch's alone, and be the same in training and evaluation."
            )
        x = x.to(self.residual_dtype)  # a user's module may have returned another dtype
        if len(self.sent) == 1:
            return x.contiguous()
        assert inputs.embeddings is not None
        return torch.cat([x.flatten(), inputs.embeddings.flatten()])

    def unpack(self, message: Tensor, inputs: LayerInputs) -> tuple[Tensor, LayerInputs]:
        if len(self.received) == 1:
            return message, inputs
        x, embeddings = message.split([shape.numel() for shape in self.received])
        return x.view(self.received[0]), inputs._replace(embeddings=embeddings.view(self.received[1]))

    def new_message(self, shapes: Shapes, device: torch.device | str) -> Tensor:
        """An empty tensor, as `pack` makes for these shapes."""
        shape = shapes[0] if len(shapes) == 1 else [sum(shape.numel() for shape in shapes)]
        return torch.empty(shape, dtype=self.residual_dtype, device=device)

    def noise_for(self, ids: Tensor) -> Tensor:
        """A stand-in for the message that this stage gets with these ids."""
        if not self.received:
            return ids
        return self.new_message(self.received, ids.device).normal_()


Stages = dict[int, Stage]  # a rank's, by their index in the pipeline


def split(model: GPT, cuts: Sequence[int], dtype: torch.dtype) -> list[Stage]:
    """Cut the model into stages. A cut inside a block that is hooked or replaced moves to that block's edge."""
    cuts = list(cuts)
    for index, cut in enumerate(cuts[1:-1], 1):
        layer = cut // 2 - 1  # an even cut follows this block's attention
        if cut % 2 == 1 or can_cut(model.blocks[layer]):
            continue
        if cut + 1 < cuts[index + 1]:
            cuts[index] += 1
        elif cut - 1 > max(cuts[index - 1], 1):
            cuts[index] -= 1
        else:
            raise UserError(f"block {layer} is hooked or replaced, so two stages can't share it. Lower --pp.")
    return [Stage(model, range(start, stop), dtype) for start, stop in pairwise(cuts)]
