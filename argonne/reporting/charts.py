"""The report's charts and pipeline timelines, laid out in pixels. `figures.html.jinja` turns them into SVG."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby, pairwise
from operator import attrgetter
from statistics import fmean
from typing import Any, NamedTuple

from argonne.console import first_few
from argonne.planner.simulator import Span
from argonne.reporting.axes import Axis, Show, format_logged, format_number, linear_axis, log_axis, value_axis
from argonne.reporting.runs import SPAN_KINDS, Curve

_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 14, 20, 34  # a chart's margins
_HOVER_WIDTH = 6
_MARK_WIDTH = 8  # marks closer than this are merged
_LETTER_WIDTH = 6
_MOST_DOTS = 60

Pixel = tuple[float, float]


class Series(NamedTuple):
    label: str
    colour: str
    curve: Curve
    dotted: bool = False  # evaluations: a dot for each, on a dashed line
    errors: Mapping[float, float] = {}  # how far each error bar reaches to either side


class Line(NamedTuple):
    series: Series
    path: str
    mean: str  # drawn over `path` where that is too dense to read
    dots: list[Pixel]
    bars: str


class Note(NamedTuple):
    """What happened at a step: an event, or a value that is not finite."""

    step: float
    text: str
    colour: str
    label: str = ""


class Mark(NamedTuple):
    """Anything with a tooltip: some notes, a strip to hover over, or a timeline's bar."""

    x: float
    title: str
    style: str = ""  # a colour, or for a bar a CSS class
    label: str = ""
    width: float = 0


class Frame(NamedTuple):
    """The size, the x axis and the events that several charts share."""

    width: int
    height: int
    last: float  # on the x axis
    events: Sequence[Note] = ()
    name: str = "step"
    where: Callable[[Any], str] = "step {:,}".format  # a place on the axis, in a tooltip
    first: float = 0  # above 0, the axis is logarithmic
    labels: Sequence[str] = ()  # for an axis of categories, which stand at 0, 1, 2...

    def axis(self) -> Axis:
        right = self.width - _RIGHT
        ticks = self.width // 80 + 1
        if self.labels:
            places = range(0, len(self.labels), math.ceil(len(self.labels) / ticks))
            return Axis(-0.5, self.last + 0.5, _LEFT, right, list(places))
        if self.first:
            return log_axis(self.first, self.last, _LEFT, right, ticks)
        return linear_axis(0, self.last, _LEFT, right, ticks, finest=1)


class Chart:
    """Curves against the frame's axis. `show` formats values such as bytes."""

    def __init__(
        self,
        title: str,
        unit: str,
        series: list[Series],
        frame: Frame,
        from_zero: bool = False,
        show: Show | None = None,
    ) -> None:
        values = [value for one in series for value in one.curve.finite().values()] or [0.0]
        values += [end for one in series for at in one.errors for end in _bar(one, at)]
        x = frame.axis()
        y = value_axis(min(values), max(values), frame.height - _BOTTOM, _TOP, from_zero, ticks=frame.height // 45)
        gaps = [
            Note(step, f"{one.label}: not finite at {frame.where(step)}", one.colour)
            for one in series
            for step, value in one.curve.items()
            if math.isinf(value)
        ]
        self.title = title
        self.unit = unit
        self.frame = frame
        self.x = x
        self.y = y
        self.y_label = show or y.label
        self.lines = [_line(one, x, y) for one in series]
        self.events = _marks(frame.events, x)
        self.not_finite = _marks(gaps, x)
        self.hovers = _hovers(series, x, frame.where, show or format_number)


def thin(curve: Curve, x: Axis) -> Curve:
    """Keep the lowest and the highest point of each pixel column, which shrinks a long curve and hides no spike."""
    kept = Curve()
    for column in _columns(curve, x, 1).values():
        points = column.finite() or column
        for step in sorted([min(points, key=points.__getitem__), max(points, key=points.__getitem__)]):
            kept[step] = points[step]
    return kept


def _columns(curve: Curve, x: Axis, width: float) -> dict[float, Curve]:
    """Cut a curve into columns that are `width` pixels wide, numbered from the left. Empty ones are left out."""

    def column_of(point: tuple[float, float]) -> float:
        return (x.place(point[0]) - x.start) // width

    points = list(curve.items())
    columns = {}
    start = 0
    while start < len(points):
        number = column_of(points[start])
        end = bisect_right(points, number, start, key=column_of)
        columns[number] = Curve(points[start:end])
        start = end
    return columns


def _line(series: Series, x: Axis, y: Axis) -> Line:
    curve = series.curve
    means = Curve()
    pixels = x.place(max(curve)) - x.place(min(curve))
    if len(curve) > pixels / 1.5 > 10:
        for column in _columns(curve, x, 4).values():
            points = column.finite() or column
            means[(min(column) + max(column)) / 2] = fmean(points.values())
    kept = thin(curve, x)
    segments = _segments(kept, x, y)
    every_dot = series.dotted and len(kept) <= _MOST_DOTS
    # A point between two gaps would be invisible without its dot.
    dots = [pixel for segment in segments if every_dot or len(segment) == 1 for pixel in segment]
    bars = [[(x.place(at), y.place(end)) for end in _bar(series, at)] for at in series.errors]
    return Line(series, _path(segments), _path(_segments(means, x, y)), dots, _path(bars))


def _bar(series: Series, at: float) -> tuple[float, float]:
    return series.curve[at] - series.errors[at], series.curve[at] + series.errors[at]


def _segments(curve: Curve, x: Axis, y: Axis) -> list[list[Pixel]]:
    """The curve's pixels, with a break wherever a value is not finite."""
    groups = groupby(curve, lambda step: math.isfinite(curve[step]))
    return [[(x.place(step), y.place(curve[step])) for step in steps] for finite, steps in groups if finite]


def _path(segments: list[list[Pixel]]) -> str:
    return "".join("M" + "L".join(f"{x:g} {y:g}" for x, y in segment) for segment in segments)


def _marks(notes: Sequence[Note], x: Axis) -> list[Mark]:
    """Notes that are close together share a mark. It has their labels if those fit before the next one."""
    notes = sorted(notes, key=attrgetter("step"))
    groups = [list(near) for _, near in groupby(notes, lambda note: x.place(note.step) // _MARK_WIDTH)]
    places = [x.place(near[0].step) for near in groups]
    marks = []
    for near, (place, following) in zip(groups, pairwise([*places, x.end + _RIGHT]), strict=True):
        title = first_few([note.text for note in near], 5, "\n")
        label = ", ".join(dict.fromkeys(note.label for note in near))
        if place + (len(label) + 2) * _LETTER_WIDTH >= following:
            label = ""
        marks.append(Mark(place, title, near[0].colour, label))
    return marks


def _hovers(series: Iterable[Series], x: Axis, where: Show, show: Show) -> list[Mark]:
    """Vertical strips that cover the plot. Each one's tooltip gives every series' highest value in the strip."""
    lines = defaultdict(list)
    for one in series:
        for number, column in _columns(one.curve, x, _HOVER_WIDTH).items():
            step = max(column, key=column.__getitem__)
            lines[number].append(f"{one.label}, {where(step)}: {format_logged(column[step], show)}")
    numbers = sorted(lines)
    halfway = [x.start + (left + right + 1) / 2 * _HOVER_WIDTH for left, right in pairwise(numbers)]
    edges = pairwise([x.start, *halfway, x.end])
    return [
        Mark(left, "\n".join(lines[number]), width=right - left)
        for number, (left, right) in zip(numbers, edges, strict=False)
    ]


class TimelineChart:
    """One measured step, as a lane of bars for each worker."""

    def __init__(self, workers: list[list[Span]]) -> None:
        spans = [span for own in workers for span in own]
        began = min(span.start for span in spans)
        seconds = max(span.end for span in spans) - began
        self.x = linear_axis(0, seconds * 1000, start=70, end=1064, ticks=10)  # in ms

        def bar(span: Span) -> Mark:
            left = self.x.place((span.start - began) * 1000)
            width = self.x.place((span.end - began) * 1000) - left
            took = format_number((span.end - span.start) * 1000, 3)
            title = f"stage {span.stage}, {SPAN_KINDS[span.kind]}: {took} ms"
            label = str(span.stage) if width > 14 else ""
            return Mark(left, title, span.kind, label, round(max(width, 0.5), 1))

        self.lanes = [list(map(bar, own)) for own in workers]
        busy = [sum(span.end - span.start for span in own) for own in workers]
        self.idle = [1 - own / seconds if seconds else 0 for own in busy]  # as a fraction of the step
        self.kinds = {span.kind: SPAN_KINDS[span.kind] for span in spans}  # the legend
