"""A batch, which is all that the data and the model know of each other."""

from dataclasses import dataclass

import numpy as np

IGNORE = -100  # a target that is left out of the loss


@dataclass(frozen=True)
class Batch:
    inputs: np.ndarray  # [batch, block_size] int64
    targets: np.ndarray  # [batch, block_size], already shifted
    positions: np.ndarray | None = None  # [batch, block_size]; a 0 starts a document, which attends only to itself

    @property
    def labelled(self) -> int:
        return int(np.count_nonzero(self.targets != IGNORE))

    @property
    def labels(self) -> np.ndarray:
        return self.targets[self.targets != IGNORE]

    def for_replica(self, replica: int, replicas: int) -> "ReplicaBatch":
        own = slice(replica, None, replicas)
        positions = None if self.positions is None else self.positions[own]
        return ReplicaBatch(Batch(self.inputs[own], self.targets[own], positions), len(self.inputs), self.labelled)


@dataclass(frozen=True)
class ReplicaBatch:
    """One replica's rows of a batch, with the counts of the whole."""

    rows: Batch
    batch_size: int
    labelled: int
