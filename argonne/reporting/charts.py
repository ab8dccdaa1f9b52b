"""Curves against the step, laid out in pixels for the page's template to draw."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from statistics import fmean

from argonne.reporting.axes import Axis, format_number, linear_axis, value_axis
from argonne.reporting.runs import Curve, Event, Point

LEFT, RIGHT, TOP, BOTTOM = 46, 14, 20, 34  # margins around the plot
_HOVER_WIDTH = 6
_MARK_WIDTH = 8  # marks nearer than this are merged
_LETTER_WIDTH = 6
_MOST_DOTS = 60


@dataclass(frozen=True)
class Series:
    label: str
    colour: str
    curve: Curve
    dotted: bool = False  # evaluations: a dot for each, on a dashed line


@dataclass(frozen=True)
class Line:
    series: Series
    path: str
    mean: str  # drawn over `path` where that is too dense to read
    dots: list[tuple[float, float]]


@dataclass(frozen=True)
class Mark:
    x: float
    colour: str
    title: str
    label: str = ""


@dataclass(frozen=True)
class Hover:
    left: float
    width: float
    title: str


@dataclass(frozen=True)
class Frame:
    """What the charts of one row share."""

    width: int
    height: int
    last_step: int
    events: Sequence[tuple[str, str, Event]]  # with their run's name and colour


@dataclass(frozen=True)
class Chart:
    title: str
    unit: str
    frame: Frame
    x: Axis
    y: Axis
    y_labels: list[tuple[float, str]]
    lines: list[Line]
    events: list[Mark]
    not_finite: list[Mark]
    hovers: list[Hover]


def draw_chart(
    title: str,
    unit: str,
    series: Sequence[Series],
    frame: Frame,
    from_zero: bool = False,
    show: Callable[[float], str] | None = None,
) -> Chart | None:
    """None if there is nothing to draw. `show` spells values that have a unit of their own."""
    if not (series := [one for one in series if one.curve.points]):
        return None
    values = [value for one in series for value in one.curve.values()] or [0.0]
    x = linear_axis(0, frame.last_step, LEFT, frame.width - RIGHT, ticks=frame.width // 80 + 1, whole=True)
    y = value_axis(min(values), max(values), frame.height - BOTTOM, TOP, from_zero, ticks=frame.height // 45)
    lines = [_line(one, x, y) for one in series]
    gaps = [mark for one in series for mark in _not_finite(one, x)]
    labels = [(y.place(tick), show(tick)) for tick in y.ticks] if show else y.labels()
    hovers = _hovers(series, x, show or format_number)
    return Chart(title, unit, frame, x, y, labels, lines, _event_marks(frame, x), gaps, hovers)


def thin(points: Sequence[Point], x: Axis) -> list[Point]:
    """The lowest and the highest point in each pixel's column, in order: fewer points, and every spike."""
    kept: list[Point] = []
    for column in _columns(points, x, 1):
        finite = [(step, value) for step, value in column if value is not None]
        extremes = {choose(finite, key=lambda point: point[1]) for choose in (min, max)} if finite else set()
        kept += sorted(extremes) or column[:1]
    return kept


def _columns(points: Sequence[Point], x: Axis, width: float) -> list[list[Point]]:
    steps = (x.high - x.low) * width / (x.end - x.start)
    return [list(column) for _, column in groupby(points, key=lambda point: point[0] // steps)]


def _line(series: Series, x: Axis, y: Axis) -> Line:
    points = thin(series.curve.points, x)
    dense = len(series.curve.points) > (x.place(points[-1][0]) - x.place(points[0][0])) / 1.5 > 10
    mean = _means(series.curve.points, x) if dense else []
    # A point between two gaps would be invisible without its dot.
    around = [None, *(value for _, value in points), None]
    dots = [
        (x.place(step), y.place(value))
        for (step, value), before, after in zip(points, around, around[2:], strict=False)
        if value is not None and ((series.dotted and len(points) <= _MOST_DOTS) or before is after is None)
    ]
    return Line(series, _path(points, x, y), _path(mean, x, y), dots)


def _means(points: Sequence[Point], x: Axis) -> list[Point]:
    means: list[Point] = []
    for column in _columns(points, x, 4):
        finite = [value for _, value in column if value is not None]
        means.append(((column[0][0] + column[-1][0]) // 2, fmean(finite) if finite else None))
    return means


def _path(points: Sequence[Point], x: Axis, y: Axis) -> str:
    """SVG path data, with a gap wherever a value is missing."""
    moves, pen = [], "M"
    for step, value in points:
        if value is not None:
            moves.append(f"{pen}{x.place(step):g} {y.place(value):g}")
        pen = "M" if value is None else "L"
    return "".join(moves)


def _not_finite(series: Series, x: Axis) -> list[Mark]:
    missing = [point for point in series.curve.points if point[1] is None]
    marks = []
    for column in _columns(missing, x, _MARK_WIDTH):
        more = f" and {len(column) - 1:,} more" if column[1:] else ""
        title = f"{series.label}: not finite at step {column[0][0]:,}{more}"
        marks.append(Mark(x.place(column[0][0]), series.colour, title))
    return marks


def _event_marks(frame: Frame, x: Axis) -> list[Mark]:
    near = defaultdict(list)
    for run, colour, event in sorted(frame.events, key=lambda item: item[2].step):
        near[x.place(event.step) // _MARK_WIDTH].append((run, colour, event))
    places = [x.place(group[0][2].step) for group in near.values()]
    marks = []
    for group, place, following in zip(near.values(), places, [*places[1:], frame.width], strict=False):
        lines = [f"{run}, step {event.step:,}: {event.name}. {event.detail[:200]}".strip() for run, _, event in group]
        title = "\n".join(lines[:5] + ([f"and {len(lines) - 5:,} more"] if len(lines) > 5 else []))
        label = ", ".join(dict.fromkeys(event.name for _, _, event in group))
        fits = place + (len(label) + 2) * _LETTER_WIDTH < following
        marks.append(Mark(place, group[0][1], title, label if fits else ""))
    return marks


def _hovers(series: Sequence[Series], x: Axis, show: Callable[[float], str]) -> list[Hover]:
    """Strips that cover the plot. Each tells the values logged under it: of several, the highest."""
    strips: defaultdict[int, list[tuple[Series, Point]]] = defaultdict(list)
    for one in series:
        for strip, points in groupby(one.curve.points, key=lambda point: int(x.place(point[0]) // _HOVER_WIDTH)):
            strips[strip].append((one, max(points, key=lambda point: float("inf") if point[1] is None else point[1])))
    order = sorted(strips)
    centres = [(strip + 0.5) * _HOVER_WIDTH for strip in order]
    edges = [x.start, *((left + right) / 2 for left, right in pairwise(centres)), x.end]
    hovers = []
    for strip, left, right in zip(order, edges, edges[1:], strict=False):
        lines = [
            f"{one.label}, step {step:,}: {'not finite' if value is None else show(value)}"
            for one, (step, value) in strips[strip]
        ]
        hovers.append(Hover(left, max(right - left, 0), "\n".join(lines)))
    return hovers
