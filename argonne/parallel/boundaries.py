"""Finding what passes between stages, by a trial pass in which the ranks exchange shapes and no tensors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from argonne.errors import UserError
from argonne.model.gpt import LayerInputs
from argonne.parallel.mesh import Mesh
from argonne.parallel.stage import Shapes, Stage


class _Trial(NamedTuple):
    shapes: Shapes  # of the stage's hidden states, and of the embedding's output
    reads_embeddings: bool


class Boundaries:
    """Every rank makes the same calls. The embedding's output travels only as far as the last stage that reads it."""

    def __init__(self, stages: Mapping[int, Stage], count: int, mesh: Mesh) -> None:
        self._stages, self._count, self._mesh = stages, count, mesh
        self._known: dict[torch.Size, list[Shapes]] = {}  # what each stage but the last sends, by the shape of the ids

    def prepare(self, ids: Tensor, positions: Tensor | None = None) -> None:
        """Tell this rank's stages what they receive and send for a micro-batch of this shape."""
        if self._count == 1:
            return
        if ids.shape not in self._known:
            self._known[ids.shape] = self._scaled(ids.shape) or self._try(ids, positions)
        messages = [[], *self._known[ids.shape], []]
        for index, stage in self._stages.items():
            stage.received, stage.sent = messages[index], messages[index + 1]

    def _scaled(self, tokens: torch.Size) -> list[Shapes] | None:
        """Where every shape begins with [batch, time], one trial serves all batches."""
        for tried, messages in self._known.items():
            if tried[1] > 1 and all(shape[:2] == tried for shapes in messages for shape in shapes):
                return [[tokens + shape[2:] for shape in shapes] for shapes in messages]
        return None

    def _try(self, ids: Tensor, positions: Tensor | None) -> list[Shapes]:
        trials: list[_Trial] = []
        for index in range(self._count):
            received = trials[-1].shapes if trials else []
            own = _try_stage(self._stages[index], received, ids, positions) if index in self._stages else None
            trials.append(next(filter(None, self._mesh.control.all_gather_object(own))))
        for stage in self._stages.values():  # only now, since a V's last stage reads what its first has gathered
            stage.reshard_all()
        last_reader = max((index for index, trial in enumerate(trials) if trial.reads_embeddings), default=0)
        return [trial.shapes if index < last_reader else trial.shapes[:1] for index, trial in enumerate(trials[:-1])]


def _try_stage(stage: Stage, received: Shapes, ids: Tensor, positions: Tensor | None) -> _Trial:
    """Run the stage as in training, on noise."""
    sent: Shapes = []
    reads = []

    class Watched(LayerInputs):
        @property
        def embeddings(self) -> Any:
            reads.append(True)
            return super().embeddings

    def unpack(message: Tensor, inputs: LayerInputs) -> tuple[Tensor, LayerInputs]:
        x, inputs = Stage.unpack(stage, message, inputs)
        return x, Watched(*inputs)

    def pack(x: Any, inputs: LayerInputs) -> Tensor:
        if not isinstance(x, Tensor):
            raise UserError(f"a block returns a {type(x).__name__}, but stages pass on one tensor. Stack its parts.")
        sent.extend([x.shape, LayerInputs(*inputs).embeddings.shape])  # type: ignore[union-attr]
        return x.float()

    stage.received = received
    message = stage.new_message(received, ids.device).normal_() if received else ids
    training = stage.training
    vars(stage).update(pack=pack, unpack=unpack)
    try:
        with torch.no_grad(), keeping_buffers(stage):
            try:
                stage.train()(message, ids, ids, positions)
            except RuntimeError as error:
                if "gradient" not in str(error):
                    raise
                stage.eval()(message, ids, ids, positions)  # a layer that hooks its gradients does so only in training
    finally:
        del stage.pack, stage.unpack
        stage.train(training)
    return _Trial(sent, bool(reads))


@contextmanager
def keeping_buffers(stage: Stage) -> Iterator[None]:
    """A trial pass must leave no trace in running statistics."""
    before = {name: buffer.clone() for name, buffer in stage.named_buffers()}
    try:
        yield
    finally:
        for name, value in before.items():
            stage.get_buffer(name).copy_(value)
