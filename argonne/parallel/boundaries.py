"""Finding what passes between stages, by a trial pass in which the ranks exchange shapes and no tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from argonne.errors import UserError
from argonne.model.gpt import LayerInputs
from argonne.parallel.control import ControlGroup
from argonne.parallel.stage import Shapes, Stage, Stages


class Boundaries:
    """Every rank makes the same calls. The embedding's output travels only as far as the last stage that reads it."""

    def __init__(self, stages: Stages, count: int, control: ControlGroup) -> None:
        self._stages = stages
        self._count = count
        self._control = control
        self._known: dict[torch.Size, list[Shapes]] = {}  # what each stage but the last sends, by the shape of the ids

    def prepare(self, ids: Tensor, positions: Tensor | None = None) -> None:
        """Tell this rank's stages what they receive and send for a micro-batch of this shape."""
        if self._count == 1:
            return
        if ids.shape not in self._known:
            self._known[ids.shape] = self._scaled(ids.shape) or self._try(ids, positions)
        messages = [[], *self._known[ids.shape], []]
        for index, stage in self._stages.items():
            stage.received = messages[index]
            stage.sent = messages[index + 1]

    def _scaled(self, tokens: torch.Size) -> list[Shapes] | None:
        """Where every shape begins with [batch, time], one trial serves all batches."""
        for tried, messages in self._known.items():
            if tried[1] > 1 and all(shape[:2] == tried for shapes in messages for shape in shapes):
                return [[tokens + shape[2:] for shape in shapes] for shapes in messages]
        return None

    def _try(self, ids: Tensor, positions: Tensor | None) -> list[Shapes]:
        messages = []
        shapes: Shapes = []
        last_reader = 0
        for index in range(self._count):
            trial = None
            if index in self._stages:
                trial = _try_stage(self._stages[index], shapes, ids, positions)
            shapes, reads_embeddings = next(filter(None, self._control.all_gather_object(trial)))
            messages.append(shapes)
            if reads_embeddings:
                last_reader = index
        for stage in self._stages.values():  # only now, since a V's last stage reads what its first has gathered
            stage.reshard_all()
        return messages[:last_reader] + [shapes[:1] for shapes in messages[last_reader:-1]]


def _try_stage(stage: Stage, received: Shapes, ids: Tensor, positions: Tensor | None) -> tuple[Shapes, bool]:
    """Run the stage as in training, on noise. Returns all that it could send, and whether it read the embeddings."""
    sent = []
    reads_embeddings = False

    class Watched(LayerInputs):
        @property
        def embeddings(self) -> Any:
            nonlocal reads_embeddings
            reads_embeddings = True
            return super().embeddings

    def unpack(message: Tensor, inputs: LayerInputs) -> Any:
        x, inputs = Stage.unpack(stage, message, inputs)
        return x, Watched(*inputs)

    def pack(x: Any, inputs: LayerInputs) -> Tensor:
        if not isinstance(x, Tensor):
            raise UserError(f"a block returns a {type(x).__name__}, but stages pass on one tensor. Stack its parts.")
        sent.extend([x.shape, LayerInputs(*inputs).embeddings.shape])  # type: ignore[union-attr]
        return x.float()

    stage.received = received
    arguments = stage.noise_for(ids), ids, ids, positions
    training = stage.training
    vars(stage).update(pack=pack, unpack=unpack)
    with torch.no_grad(), keeping_buffers(stage):
        try:
            stage.train()(*arguments)
        except RuntimeError as error:
            if "gradient" not in str(error):
                raise
            stage.eval()(*arguments)  # a layer that hooks its gradients does so only in training
        finally:
            del stage.pack, stage.unpack
            stage.train(training)
    return sent, reads_embeddings


@contextmanager
def keeping_buffers(stage: Stage) -> Iterator[None]:
    """A trial pass must leave no trace in running statistics."""
    before = {name: buffer.clone() for name, buffer in stage.named_buffers()}
    try:
        yield
    finally:
        for name, value in before.items():
            stage.get_buffer(name).copy_(value)
