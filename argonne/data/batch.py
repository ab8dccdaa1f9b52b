"""What the loop asks of its data, whether that is packed text, a stream or conversations."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from argonne.data.tokenizer import Tokenizer

IGNORE = -100  # a target that is not scored

Cursor = dict[str, Any]  # where the next batch starts, as plain JSON


@dataclass(frozen=True)
class Batch:
    inputs: np.ndarray  # [rows, block_size] int64
    targets: np.ndarray  # the same shape, already shifted
    positions: np.ndarray | None = None  # the same shape; starts again from 0 where attention must not look back

    @property
    def labelled(self) -> int:
        return int(np.count_nonzero(self.targets != IGNORE))


@dataclass(frozen=True)
class Consumed:
    """How much of one source has been trained on."""

    tokens: int
    epochs: float


class BatchSource(Protocol):
    """Prepared data. Sources are small dataclasses of plain values, so a job and a checkpoint can hold them."""

    @property
    def fingerprint(self) -> str:
        """Equal for the same content read the same way, wherever the files lie."""

    @property
    def streaming(self) -> bool:
        """Whether batches cost so much to make that one worker should read them for all."""

    def rows_per_epoch(self, block_size: int) -> int:
        """The sequences in one pass over the training data. A stream estimates it."""

    def batches(
        self, tokenizer: Tokenizer, block_size: int, batch_size: int, seed: int, cursor: Cursor | None
    ) -> Iterator[tuple[Batch, Cursor]]:
        """Endless training batches from `cursor` on, each with the cursor that follows it."""

    def validation(self, tokenizer: Tokenizer, block_size: int, batch_size: int) -> Iterator[tuple[str, Batch]]:
        """The held-out batches, always the same, each with its source's name. A source's last one may be short."""

    def consumed(self, cursor: Cursor) -> dict[str, Consumed]:
        """What each source has given before `cursor`."""
