"""A stage's forward and backward passes as CUDA graphs, under any pipeline schedule.

The slots' graphs are replayed in another order than they were captured in, so what must last while another micro-batch
runs lies in its slot's own memory pool. The stage's scratch pool holds only what is dead once a backward pass ends.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import Any

import torch
from torch import Tensor, nn

from argonne.kernels import cuda_graph
from argonne.kernels.fused_linear import Task, deferred_wgrads, run_or_defer
from argonne.parallel.devices import manual_seed, release_memory
from argonne.parallel.stage import Stage

Inputs = Sequence[Tensor]  # a stage's: its message, ids, targets and any positions

_TOLERANCE = 0.02  # between a replay and an ordinary pass, whose kernels may add in another order


class GraphedStage(nn.Module):
    """Stands in for a stage in training. Make it while no send is pending, and zero the gradients afterwards.

    It raises a RuntimeError if the capture fails, or if replays of all the slots don't match an ordinary pass.
    """

    def __init__(
        self,
        stage: Stage,
        examples: Inputs,
        grads: Tensor,
        slots: int,
        split_wgrads: bool,
        on_block_done: Callable[[int], None] | None,
    ) -> None:
        """`grads` is the flat gradient buffer, and `slots` the most micro-batches that the schedule has in flight."""
        super().__init__()
        self.stage = stage
        self.on_block_done = on_block_done
        self.anchor = torch.zeros((), requires_grad=True)  # token ids alone would get no backward pass
        with cuda_graph.warm_up():
            _forward_backward(stage, examples)
        grads.zero_()
        with cuda_graph.warm_up(forbid_sync=True):
            expected = _forward_backward(stage, examples)
        grad_norm = grads.norm()
        release_memory()
        scratch = _Pool() if slots > 1 else None
        self.free = [_Slot(stage, examples, scratch, split_wgrads, bool(on_block_done)) for _ in range(slots)]

        grads.mul_(-slots)  # so that correct replays bring them back to zero
        replayed = _forward_backward(self, examples, slots, split_wgrads)
        grads_match = grads.norm() <= _TOLERANCE * slots * grad_norm
        if not grads_match or not all(starmap(_is_close, zip(replayed, expected * slots, strict=True))):
            raise RuntimeError("a replay's results differ from an ordinary pass's")

    def forward(self, x: Tensor, ids: Tensor, targets: Tensor, positions: Tensor | None = None) -> Tensor:
        return _Replay.apply(self, self.anchor, x, ids, targets, positions)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphed: GraphedStage, anchor: Tensor, *inputs: Tensor) -> Tensor:
        ctx.graphed = graphed
        slot = ctx.slot = graphed.free.pop()
        for static, x in zip(slot.inputs, inputs, strict=False):  # the positions may be None
            static.detach().copy_(x)
        slot.forward.replay()
        return slot.output.clone()  # a send may still be reading it when the slot is used again

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> Any:
        slot = ctx.slot
        slot.d_output.copy_(d_output)
        for segment in slot.segments:
            segment.backward.replay()
            if segment.wgrads is not None:
                run_or_defer(segment.wgrads.replay)
            if segment.layer is not None:
                run_or_defer(partial(ctx.graphed.on_block_done, segment.layer))
        run_or_defer(partial(ctx.graphed.free.append, slot))
        dx = slot.inputs[0].grad
        if dx is not None:
            dx = dx.clone()
        return None, None, dx, None, None, None


@dataclass
class _Segment:
    """The backward pass from one cut to the next. Gradient reductions are launched between segments."""

    backward: Any
    layer: int | None = None  # the block down to whose input it runs; None once it is past the blocks
    wgrads: Any = None  # the graph of its weight gradients, where a zero-bubble schedule runs them later


class _Pool:
    """The memory of the graphs that are captured in it."""

    _first: Any = None

    @contextmanager
    def capture(self) -> Iterator[Any]:
        with cuda_graph.capture(self._first) as graph:
            yield graph
        if self._first is None:
            self._first = graph


class _Slot:
    """The graphs for one micro-batch in flight. Its own pool holds its activations."""

    def __init__(
        self, stage: Stage, examples: Inputs, scratch: _Pool | None, split_wgrads: bool, segmented: bool
    ) -> None:
        """Without a `scratch` pool it uses its own, which is leanest for a stage's only slot."""
        own = _Pool()
        scratch = scratch or own
        self.inputs = [torch.zeros_like(x, requires_grad=x.is_floating_point()) for x in examples]
        with _cutting(stage, segmented, segmented or split_wgrads) as cuts, own.capture() as self.forward:
            y = stage(*self.inputs)
        self.output = y.detach()
        dy = self.d_output = torch.zeros_like(y)

        self.segments = []
        deferred = []
        defers = split_wgrads
        while True:
            # The tensors that deferred weight gradients read must outlast other slots' backward passes. In the
            # slot's own pool they take the place of the activations that this pass frees.
            pool = own if defers else scratch
            with _wgrads_deferred_if(defers) as wgrads, pool.capture() as graph:
                y.backward(dy)
            segment = _Segment(graph)
            self.segments.append(segment)
            deferred.append((segment, wgrads))
            if not cuts:
                break
            segment.layer, y, leaf = cuts.pop()
            dy = leaf.grad
            defers = split_wgrads and segment.layer is not None  # the embedding's dense gradient belongs in scratch
        for segment, wgrads in deferred:
            if wgrads:
                with scratch.capture() as segment.wgrads:
                    run_and_free(wgrads)


@contextmanager
def _cutting(stage: Stage, before_blocks: bool, after_embedding: bool) -> Iterator[list[Any]]:
    """Cut autograd's graph in a forward pass. Yields each cut's layer, the tensor before it, and the leaf after it."""
    cuts = []

    def cut(layer: int | None, x: Tensor) -> Tensor:
        if not x.requires_grad:
            return x
        leaf = x.detach().requires_grad_()
        cuts.append((layer, x, leaf))
        return leaf

    def cut_block(layer: int, block: nn.Module, arguments: tuple) -> tuple:
        x, *rest = arguments
        return cut(layer, x), *rest

    with ExitStack() as hooks:
        if before_blocks:
            for layer, block in stage.blocks.named_children():
                hooks.enter_context(block.register_forward_pre_hook(partial(cut_block, int(layer)), prepend=True))
        if after_embedding and stage.embedding is not None:  # any segment may add to this gradient
            hooks.enter_context(stage.embedding.register_forward_hook(lambda _, ids, x: cut(None, x)))
        yield cuts


def _forward_backward(stage: nn.Module, examples: Inputs, in_flight: int = 1, split_wgrads: bool = False) -> list[Any]:
    """Run the examples so many times: all the forward passes, all the backward passes, and then all that is deferred.

    Returns each one's output, and the gradient of a hidden-state input. All have the same dropout masks.
    """
    first, *rest = examples
    passes = []
    for _ in range(in_flight):
        x = first.detach().requires_grad_(first.is_floating_point())
        manual_seed(x.device, 0)
        passes.append((x, stage(x, *rest)))
    with _wgrads_deferred_if(split_wgrads) as wgrads:
        for _, y in passes:
            noise = torch.arange(y.numel(), device=y.device).cos() / 1024
            y.backward(noise.view_as(y).to(y.dtype))
    run_and_free(wgrads)
    return [result for x, y in passes for result in (y.detach(), x.grad) if result is not None]


def _is_close(found: Tensor, expected: Tensor) -> Tensor:
    return (found - expected).float().norm() <= _TOLERANCE * expected.float().norm()


def _wgrads_deferred_if(defers: bool) -> Any:
    return deferred_wgrads() if defers else nullcontext([])


def run_and_free(wgrads: list[Task]) -> None:
    """Run deferred tasks in order. The tensors of each are freed before the next one runs."""
    while wgrads:
        wgrads.pop(0)()
