"""A stage's forward and backward passes as CUDA graphs, under any pipeline schedule.

The slots' graphs are replayed in another order than they were captured in, so what must last while another micro-batch
runs lies in its slot's own memory pool. The stage's scratch pool holds only what is dead once a backward pass ends.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from argonne.kernels import cuda_graph
from argonne.kernels.fused_linear import Task, deferred_wgrads, run_or_defer
from argonne.parallel.devices import manual_seed, release_memory
from argonne.parallel.stage import Stage

Inputs = Sequence[Tensor | None]  # a stage's: its message, ids, targets and positions

_TOLERANCE = 0.02  # between a replay and an ordinary pass, whose kernels may add in another order


@dataclass
class _Segment:
    """The backward pass from one cut to the next. Gradient reductions are launched between segments."""

    layer: int | None  # the block down to whose input it runs; None once it is past the blocks
    backward: Any
    wgrads: Any = None  # the graph of its weight gradients, where a zero-bubble schedule runs them later


class _Pool:
    """The memory of the graphs that are captured in it."""

    def __init__(self) -> None:
        self._first: Any = None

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
        self.inputs = [None if x is None else torch.zeros_like(x, requires_grad=x.requires_grad) for x in examples]
        cuts: list[tuple[int | None, Tensor, Tensor]] = []

        def cut(layer: int | None, x: Tensor) -> Tensor:
            if not x.requires_grad:
                return x
            cuts.append((layer, x, x.detach().requires_grad_()))
            return cuts[-1][2]

        def cut_block(layer: int, block: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            return cut(layer, arguments[0]), *arguments[1:]

        with ExitStack() as hooks:
            for layer, block in stage.blocks.named_children() if segmented else ():
                hooks.enter_context(block.register_forward_pre_hook(partial(cut_block, int(layer)), prepend=True))
            if (segmented or split_wgrads) and stage.embedding is not None:  # any segment may add to this gradient
                hooks.enter_context(stage.embedding.register_forward_hook(lambda _, ids, x: cut(None, x)))
            with own.capture() as self.forward:
                y = stage(*self.inputs)
        self.output, self.d_output = y.detach(), torch.zeros_like(y)

        self.segments: list[_Segment] = []
        pending: list[list[Task] | None] = []
        dy = self.d_output
        defers = split_wgrads
        while True:
            # The tensors that deferred weight gradients read must outlast other slots' backward passes. In the
            # slot's own pool they take the place of the activations that this pass frees.
            pool = own if defers else scratch
            with deferred_wgrads() if defers else nullcontext() as later, pool.capture() as graph:
                y.backward(dy)
            self.segments.append(_Segment(cuts[-1][0] if cuts else None, graph))
            pending.append(later)
            if not cuts:
                break
            cut_layer, y, leaf = cuts.pop()
            assert leaf.grad is not None
            dy = leaf.grad
            defers = split_wgrads and cut_layer is not None  # the embedding's dense gradient belongs in scratch
        for segment, wgrads in zip(self.segments, pending, strict=True):
            if wgrads:
                with scratch.capture() as segment.wgrads:
                    while wgrads:
                        wgrads.pop(0)()


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphed: "GraphedStage", anchor: Tensor, *inputs: Tensor | None) -> Tensor:
        ctx.graphed, ctx.slot = graphed, graphed.free.pop()
        for static, x in zip(ctx.slot.inputs, inputs, strict=True):
            if static is not None:
                static.detach().copy_(x)
        ctx.slot.forward.replay()
        return ctx.slot.output.clone()  # a send may still be reading it when the slot is used again

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        graphed, slot = ctx.graphed, ctx.slot
        slot.d_output.copy_(d_output)
        for segment in slot.segments:
            segment.backward.replay()
            if segment.wgrads is not None:
                run_or_defer(segment.wgrads.replay)
            if segment.layer is not None:
                run_or_defer(partial(graphed.on_block_done, segment.layer))
        run_or_defer(partial(graphed.free.append, slot))
        return None, None, *(None if x is None or x.grad is None else x.grad.clone() for x in slot.inputs)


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
        self.stage, self.on_block_done = stage, on_block_done
        self.anchor = torch.zeros((), requires_grad=True)  # token ids alone would get no backward pass
        with cuda_graph.warm_up():
            _forward_backward(stage, examples)
        grads.zero_()
        with cuda_graph.warm_up(forbid_sync=True):
            (expected,) = _forward_backward(stage, examples)
        grad_norm = grads.norm()
        release_memory()
        scratch = _Pool() if slots > 1 else None
        self.free = [_Slot(stage, examples, scratch, split_wgrads, on_block_done is not None) for _ in range(slots)]

        grads.mul_(-slots)  # so that correct replays bring them back to zero
        replayed = _forward_backward(self, examples, slots, split_wgrads)
        errors = [(grads.norm(), slots * grad_norm)]
        for found in replayed:
            errors += [((a - b).float().norm(), b.float().norm()) for a, b in zip(found, expected, strict=True)]
        if not all(error <= _TOLERANCE * norm for error, norm in errors):
            raise RuntimeError("a replay's results differ from an ordinary pass's")

    def forward(self, x: Tensor, ids: Tensor, targets: Tensor, positions: Tensor | None = None) -> Tensor:
        return _Replay.apply(self, self.anchor, x, ids, targets, positions)


def _forward_backward(
    stage: nn.Module, examples: Inputs, in_flight: int = 1, split_wgrads: bool = False
) -> list[list[Tensor]]:
    """Run the examples so many times: all the forward passes, all the backward passes, and then all that is deferred.

    Returns each one's output, and the gradient of a hidden-state input. All have the same dropout masks.
    """
    first, *rest = examples
    assert first is not None
    passes = []
    for _ in range(in_flight):
        x = first.detach().requires_grad_(first.requires_grad)
        manual_seed(x.device, 0)
        passes.append((x, stage(x, *rest)))
    with deferred_wgrads() if split_wgrads else nullcontext() as later:
        for _, y in passes:
            y.backward(torch.arange(y.numel(), device=y.device).cos().view_as(y).div(1024).to(y.dtype))
    for task in later or ():
        task()
    return [[y.detach()] if x.grad is None else [y.detach(), x.grad] for x, y in passes]
