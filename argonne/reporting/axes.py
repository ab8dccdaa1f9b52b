"""A chart's axes: their range, their ticks, and how numbers are written."""

import math
from collections.abc import Callable
from decimal import Decimal
from typing import NamedTuple

from argonne.console import format_count

Show = Callable[[float], str]

_WIDE_RANGE = 10  # values that span this factor are easier to read on a log scale


class Axis(NamedTuple):
    low: float
    high: float
    start: float  # the pixel of `low`
    end: float
    ticks: list[float]
    log: bool = False

    def place(self, value: float) -> float:
        """The pixel at which `value` lies."""
        if self.log:
            share = math.log(value / self.low, self.high / self.low)
        else:
            share = (value - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def label(self, tick: float) -> str:
        """All the ticks are spelt alike, with the fewest digits that give each exactly."""
        sizes = [abs(other) for other in self.ticks if other]
        digits = max([3, *(len(Decimal(str(size)).normalize().as_tuple().digits) for size in sizes)])
        if tick and min(sizes) < 0.001 and max(sizes) < 1:
            return _scientific(tick, digits)
        if abs(tick) >= 1000 and max(sizes) < 1e15 and digits == 3:
            return format_count(tick)
        return format_number(tick, digits)


def linear_axis(low: float, high: float, start: float, end: float, ticks: int = 5, finest: float = 0) -> Axis:
    """An axis over exactly `low` to `high`, unless they are too close to tell apart. `finest` is the least spacing."""
    if math.isclose(low, high, rel_tol=1e-6, abs_tol=1e-100):
        if abs(high) > 1e-90:
            low -= abs(high) * 0.05
            high += abs(high) * 0.05
        else:
            low = min(low, 0)
            high = 1
    rough = (high - low) / ticks
    decade = 10.0 ** math.floor(math.log10(rough))
    spacing = next(decade * factor for factor in (1, 2, 5, 10) if decade * factor >= rough * 0.8)
    spacing = max(spacing, finest)
    marks = range(math.ceil(low / spacing - 1e-9), math.floor(high / spacing + 1e-9) + 1)
    return Axis(low, high, start, end, [float(f"{mark * spacing:.14g}") for mark in marks])


def value_axis(low: float, high: float, start: float, end: float, from_zero: bool, ticks: int) -> Axis:
    """A y axis with a margin around the values. It is logarithmic if they span a wide range, unless `from_zero`."""
    if from_zero and low >= 0:
        return linear_axis(0, high * 1.08, start, end, ticks)
    if low > 1e-100 and high >= low * _WIDE_RANGE:
        margin = (high / low) ** 0.05
        return log_axis(low / margin, high * margin, start, end, most=ticks + 2)
    margin = (high - low) * 0.06
    return linear_axis(low - margin, high + margin, start, end, ticks)


def log_axis(low: float, high: float, start: float, end: float, most: int) -> Axis:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for factors in ((1, 2, 5), (1, 3), (1,)):
        marks = [float(f"{factor}e{power}") for power in powers for factor in factors]
        marks = [mark for mark in marks if low <= mark <= high]
        if len(marks) <= most:
            break
    return Axis(low, high, start, end, marks[:: math.ceil(len(marks) / most)], log=True)


def format_number(value: float, digits: int = 4) -> str:
    """Format a number as `2.718`, `31,416` or `3e-4`."""
    if 1000 <= abs(value) < 1e9:
        return f"{value:,.0f}" if digits <= 4 else f"{value:,.{max(digits, 9)}g}"
    if value == 0 or 0.001 <= abs(value) < 1000:
        return f"{value:.{digits}g}"
    return _scientific(value, digits)


def format_logged(value: float, show: Show) -> str:
    return show(value) if math.isfinite(value) else "not finite"


def _scientific(value: float, digits: int) -> str:
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"
