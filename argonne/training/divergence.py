"""Loss scaling, and detecting a run that diverges. Every rank sees the same numbers, and so decides alike."""

import math
from dataclasses import dataclass, field

SKIPS_BEFORE_ROLLBACK = 3
MAX_ROLLBACKS = 3
SPIKE_STEPS = 20
_RECOVERED_AFTER = 100  # steps past the last divergence, after which the count of rollbacks starts again
_EMA_DECAY = 0.95  # of the running mean and variance


@dataclass
class LossScale:
    """fp16's loss scale: halved when the gradients overflow, and doubled after 2,000 steps without an overflow."""

    value: float = 2.0**14
    calm_steps: int = 0

    def update(self, overflowed: bool) -> None:
        self.calm_steps += 1
        if overflowed:
            self.value = max(self.value / 2, 1.0)
            self.calm_steps = 0
        elif self.calm_steps % 2000 == 0:
            self.value *= 2


@dataclass
class SpikeDetector:
    """A running mean and variance of the loss, and counts of the steps that were skipped or lay far above it."""

    mean: float = 0.0  # of the recent healthy losses
    variance: float = 0.0  # from step to step, so that a falling loss doesn't count as noise
    last: float = 0.0
    seen: int = 0
    skips: int = 0  # in a row
    high_steps: int = 0  # in a row
    rollbacks: int = 0
    rolled_back_at: int = 0
    spike: list[tuple[int, float]] = field(default_factory=list)  # the high steps and their losses, until logged

    @property
    def bad_steps(self) -> int:
        return self.skips + self.high_steps

    def observe(self, step: int, loss: float) -> None:
        """Record the loss of a step that updated the weights."""
        self.skips = 0
        if self.seen >= SPIKE_STEPS and loss > self.mean + max(0.5, 4 * math.sqrt(self.variance)):
            self.high_steps += 1
            self.spike.append((step, loss))
            return
        noise = (loss - self.last) ** 2 / 2 if self.seen else 0.0
        self.high_steps = 0
        self.seen += 1
        weight = max(1 - _EMA_DECAY, 1 / self.seen)
        self.mean += weight * (loss - self.mean)
        self.variance += weight * (noise - self.variance)
        self.last = loss
        if step >= self.rolled_back_at + _RECOVERED_AFTER:
            self.rollbacks = 0

    def reset_baseline(self) -> None:
        """Accept a spike as the new level, so that only another one draws a warning."""
        self.seen = self.high_steps = 0
