"""Running our stages under torch's pipeline schedules. Importing this takes a second or two, so one stage doesn't."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import pipelining

from argonne.kernels.fused_linear import Task, deferred_wgrads
from argonne.parallel.graphs import run_and_free
from argonne.parallel.mesh import Mesh
from argonne.parallel.stage import Stages
from argonne.parallel.timeline import Timeline
from argonne.planner.plan import Plan, is_zero_bubble

_SCHEDULES = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero-bubble": pipelining.ScheduleInterleavedZeroBubble,
    "zero-bubble-v": pipelining.ScheduleZBVZeroBubble,
}


class Pipeline:
    def __init__(
        self, stages: Stages, modules: Mapping[int, nn.Module], plan: Plan, mesh: Mesh, ids: Tensor, timeline: Timeline
    ) -> None:
        """`modules` are what it calls: the stages themselves, or their CUDA graphs. `ids` are a micro-batch's."""
        stage_class = _ZeroBubbleStage if is_zero_bubble(plan.schedule) else pipelining.PipelineStage
        wrapped: Any = []
        for index, stage in stages.items():
            # Given the shapes, torch makes no trial run to infer them.
            received = stage.new_message(stage.received, "meta").requires_grad_() if index else ids.to("meta")
            sent = stage.new_message(stage.sent, "meta") if stage.sent else torch.empty((), device="meta")
            shapes = received, sent.requires_grad_()
            each = stage_class(modules[index], index, len(plan.stages), mesh.device, *shapes, group=mesh.pp_group)
            _time_passes(each, timeline, index)
            wrapped.append(each)
        if len(wrapped) == 1:
            (wrapped,) = wrapped
        schedule_class = _SCHEDULES[plan.schedule]
        self._schedule = schedule_class(wrapped, plan.micro_batches, loss_fn=lambda loss, _: loss, scale_grads=False)
        self._has_first_stage = 0 in stages

    def __call__(self, ids: Tensor, targets: Tensor, positions: Tensor | None = None) -> list[Tensor]:
        """Run the schedule once. On the last stage, returns each micro-batch's loss."""
        arguments = [ids] if self._has_first_stage else []
        # Keywords reach every stage, so the last can fuse the head and the loss.
        keywords = {"ids": ids, "targets": targets}
        if positions is not None:
            keywords["positions"] = positions
        losses: list[Tensor] = []
        self._schedule.step(*arguments, target=targets, losses=losses, return_outputs=False, **keywords)
        return losses


class _ZeroBubbleStage(pipelining.PipelineStage):
    """Has `FusedLinear` split the backward pass. torch's own split walks the graph in Python, and fails on 2.11."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        keywords["dw_builder"] = lambda: self._run_wgrads
        super().__init__(*arguments, **keywords)
        self._wgrads = deque[list[Task]]()  # a list for each micro-batch, oldest first

    def backward_one_chunk(self, *arguments: Any, **keywords: Any) -> Any:
        with deferred_wgrads() as wgrads:
            self._wgrads.append(wgrads)
            return super().backward_one_chunk(*arguments, **keywords)

    def _run_wgrads(self) -> None:
        run_and_free(self._wgrads.popleft())


def _time_passes(stage: Any, timeline: Timeline, index: int) -> None:
    stage.forward_one_chunk = timeline.busy("forward", index)(stage.forward_one_chunk)
    stage.backward_one_chunk = timeline.busy("backward", index)(stage.backward_one_chunk)
    stage.backward_weight_one_chunk = timeline.busy("weights", index)(stage.backward_weight_one_chunk)
