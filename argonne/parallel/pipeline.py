"""Running our stages under torch's pipeline schedules. Importing this takes a second or two, so one stage doesn't."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import pipelining

from argonne.kernels.fused_linear import Task, deferred_wgrads
from argonne.parallel.devices import Timeline
from argonne.parallel.mesh import Mesh
from argonne.parallel.stage import Stage
from argonne.planner.plan import Plan, is_zero_bubble

_SCHEDULES: dict[str, Any] = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero-bubble": pipelining.ScheduleInterleavedZeroBubble,
    "zero-bubble-v": pipelining.ScheduleZBVZeroBubble,
}


class _TimedStage(pipelining.PipelineStage):
    """Records each forward and backward pass on a timeline."""

    def __init__(self, timeline: Timeline, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.timeline = timeline

    def forward_one_chunk(self, *arguments: Any, **keywords: Any) -> Any:
        with self.timeline.busy("forward", self.stage_index):
            return super().forward_one_chunk(*arguments, **keywords)

    def backward_one_chunk(self, *arguments: Any, **keywords: Any) -> Any:
        with self.timeline.busy("backward", self.stage_index):
            return super().backward_one_chunk(*arguments, **keywords)

    def backward_weight_one_chunk(self, *arguments: Any, **keywords: Any) -> Any:
        with self.timeline.busy("weights", self.stage_index):
            return super().backward_weight_one_chunk(*arguments, **keywords)


class _ZeroBubbleStage(_TimedStage):
    """Has `FusedLinear` split the backward pass. torch's own split walks the graph in Python, and fails on 2.11."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords, dw_builder=lambda: self._run_wgrads)
        self._wgrads: deque[list[Task]] = deque()  # a list for each micro-batch, oldest first

    def backward_one_chunk(self, *arguments: Any, **keywords: Any) -> Any:
        with deferred_wgrads() as wgrads:
            self._wgrads.append(wgrads)
            return super().backward_one_chunk(*arguments, **keywords)

    def _run_wgrads(self) -> None:
        wgrads = self._wgrads.popleft()
        while wgrads:
            wgrads.pop(0)()


def build_schedule(
    stages: dict[int, Stage],
    modules: Mapping[int, nn.Module],
    plan: Plan,
    mesh: Mesh,
    block_size: int,
    timeline: Timeline,
) -> Callable[..., list[Tensor]]:
    """Returns a function that runs the schedule once, and on the last stage returns each micro-batch's loss.

    `modules` are what it calls: the stages themselves, or their CUDA graphs.
    """
    stage_class = _ZeroBubbleStage if is_zero_bubble(plan.schedule) else _TimedStage
    wrapped = []
    for index, stage in stages.items():
        # Given the shapes, torch makes no trial run to infer them.
        ids = torch.empty(plan.micro_batch_size, block_size, dtype=torch.long, device="meta")
        loss = torch.empty((), device="meta")
        received = stage.new_message(stage.received, "meta").requires_grad_() if stage.received else ids
        sent = stage.new_message(stage.sent, "meta") if stage.sent else loss
        shapes = received, sent.requires_grad_()
        wrapped.append(
            stage_class(timeline, modules[index], index, len(plan.stages), mesh.device, *shapes, group=mesh.pp_group)
        )
    schedule = _SCHEDULES[plan.schedule](
        wrapped if len(wrapped) > 1 else wrapped[0], plan.micro_batches, loss_fn=lambda loss, _: loss, scale_grads=False
    )

    def run(inputs: Tensor, targets: Tensor, positions: Tensor | None = None) -> list[Tensor]:
        losses: list[Tensor] = []
        # Keywords reach every stage, and the last can fuse the head with the loss.
        keywords = {"ids": inputs, "targets": targets} | ({} if positions is None else {"positions": positions})
        arguments = [inputs] if 0 in stages else []
        schedule.step(*arguments, target=targets, losses=losses, return_outputs=False, **keywords)
        return losses

    return run
