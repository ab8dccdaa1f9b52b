"""Which charts a report has, and what each of them plots."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count, takewhile

from argonne.console import format_bytes
from argonne.reporting.axes import format_number
from argonne.reporting.charts import Chart, Frame, Note, Series
from argonne.reporting.runs import Curve, Run, names_under
from argonne.reporting.sweep import Sweep

_COLOURS = ("#2f6fde", "#e8710a", "#13a07a", "#c9479b", "#8a63d2", "#b39400", "#1aa3c4", "#d64545")
_BIG = (556, 250)
_SMALL = (258, 180)
_TOTALS = {"tokens": "tokens", "FLOPs": "flops", "time": "elapsed_s"}  # what the loss is plotted against, beside steps
_UNITS = {"val_bpb": "bits per byte", "val_loss": "nats per token"}
_LAYERS = {
    "weight_norm": "Weight norm",
    "grad_norm": "Gradient norm",
    "update_norm": "Update norm",
    "output_rms": "Output RMS",
}


def colour(number: int) -> str:
    return _COLOURS[number] if number < len(_COLOURS) else f"hsl({number * 137 % 360} 45% 52%)"


class Plots:
    """The runs' curves. A chart with nothing to draw is left out."""

    def __init__(self, runs: Sequence[Run], colours: dict[Run, str]) -> None:
        self._runs = runs
        self._colours = colours
        self._events = [
            Note(step, f"{run.name}, step {step:,}: {name}. {detail[:200]}".strip(), colours[run], name)
            for run in runs
            for step, name, detail in run.events
        ]
        self._last_step = max([1, *(run.step for run in runs), *(event.step for event in self._events)])
        self._small = Frame(*_SMALL, self._last_step, self._events)

    def losses(self) -> dict[str, list[Chart]]:
        """The training and the validation loss, by what they are plotted against."""
        charts = {"steps": self._losses(Frame(*_BIG, self._last_step, self._events))}
        for name, key in _TOTALS.items():
            totals = {run: run.curves[key].finite() for run in self._runs}
            ends = [max(total.values()) for total in totals.values() if total]
            if min(ends, default=0) <= 0:
                continue
            unit, size = _time_unit(max(ends)) if name == "time" else (name, 1)
            last = max(*ends, size) / size
            first = min(ends) / size / 30 if max(ends) > 10 * min(ends) else 0  # else small runs would be a sliver
            frame = Frame(*_BIG, last, (), unit, partial(_with_unit, unit), first)
            scaled = {run: Curve({step: total / size for step, total in totals[run].items()}) for run in totals}
            charts[name] = self._losses(frame, scaled)
        return {name: pair for name, pair in charts.items() if pair}

    def others(self) -> list[Chart]:
        each = self._each
        small = self._small
        charts = [
            Chart("Learning rate", "", each("lr"), small, from_zero=True),
            Chart("Gradient norm", "before clipping", each("grad_norm"), small),
            Chart("Highest loss", "since the last entry", each("loss_max"), small),
            Chart("Highest gradient norm", "", each("grad_norm_max"), small),
            Chart("Speed", "tokens per second", each("tokens_per_s"), small, from_zero=True),
            Chart("Memory", "peak, largest worker", each("peak_memory"), small, from_zero=True, show=format_bytes),
        ]
        for name in names_under("sources", self._runs):
            charts.append(Chart(name, "validation loss", each(f"sources/{name}/val_loss", dotted=True), small))
        for name in names_under("tasks", self._runs):
            for key in ("acc", "acc_norm"):
                charts.append(Chart(name, key, each(f"tasks/{name}/{key}", dotted=True), small))
        return [chart for chart in charts if chart.lines]

    def layers(self, run: Run) -> list[Chart]:
        """The figures of --log-layers, in colours that go from blue to red with the depth."""
        charts = []
        for key, title in _LAYERS.items():
            curves = list(takewhile(bool, (run.curves[f"layers/{key}/{block}"] for block in count())))
            hue_step = 140 / max(len(curves) - 1, 1)
            series = [
                Series(f"block {block}", f"hsl({220 + block * hue_step:.0f} 65% 55%)", curve)
                for block, curve in enumerate(curves)
            ]
            charts.append(Chart(title, "", series, self._small))
        return [chart for chart in charts if chart.lines]

    def _losses(self, frame: Frame, totals: dict[Run, Curve] | None = None) -> list[Chart]:
        def each(key: str, note: str = "", dotted: bool = False) -> list[Series]:
            series = []
            for run in self._runs:
                curve = run.curves[key].against(totals[run]) if totals else run.curves[key]
                curve = Curve({place: value for place, value in curve.items() if frame.first <= place <= frame.last})
                series.append(Series(run.name + note, self._colours[run], curve, dotted))
            return [one for one in series if one.curve]

        validation = "val_bpb" if each("val_bpb") else "val_loss"
        charts = [
            Chart("Loss", "nats per token", each("loss") + each("val_loss", " (validation)", dotted=True), frame),
            Chart("Validation", _UNITS[validation], each(validation, dotted=True), frame),
        ]
        return [chart for chart in charts if chart.lines]

    def _each(self, key: str, dotted: bool = False) -> list[Series]:
        return [Series(run.name, self._colours[run], run.curves[key], dotted) for run in self._runs if run.curves[key]]


def final_losses(sweep: Sweep) -> Iterator[Chart]:
    """A chart for each swept setting, with a line for each combination of the others."""
    for name in sweep.swept:
        lines = sweep.lines(name)
        numbers = {group.setting(name): group.number(name) or 0 for line in lines for group in line}
        labels = sorted(numbers, key=lambda label: (numbers[label], label))
        series = []
        for number, line in enumerate(lines):
            groups = {labels.index(group.setting(name)): group for group in reversed(line)}  # of repeats, the best
            curve = Curve((place, groups[place].mean(sweep.metric)) for place in sorted(groups))
            errors = {place: group.std(sweep.metric) for place, group in groups.items()}
            bars: dict[float, float] = {place: error for place, error in errors.items() if error}
            series.append(Series(sweep.describe_line(name, line[0]) or "mean", colour(number), curve, True, bars))
        if series:
            places = [f"{name} {label}" for label in labels]
            frame = Frame(*_BIG, len(labels) - 1, (), name, places.__getitem__, labels=labels)
            yield Chart("Final validation loss", _UNITS[sweep.metric], series, frame)


def _with_unit(unit: str, value: float) -> str:
    return f"{format_number(value, 3)} {unit}"


def _time_unit(seconds: float) -> tuple[str, int]:
    """A unit of which there are at least five, and its seconds."""
    units = {"days": 86400, "hours": 3600, "minutes": 60}
    return next(((unit, size) for unit, size in units.items() if seconds >= 5 * size), ("seconds", 1))
