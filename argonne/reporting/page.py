"""What goes on the report's page: a summary, charts, timelines, settings, events and samples."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import jinja2
from markupsafe import Markup

from argonne.console import format_bytes, printable
from argonne.reporting.charts import Chart, Frame, Note, Series, TimelineChart
from argonne.reporting.compare import compare_settings, summarize
from argonne.reporting.runs import Run, names_under

MOST_SAMPLED_STEPS = 30
MOST_EVENTS = 200

_COLOURS = ("#2f6fde", "#e8710a", "#13a07a", "#c9479b", "#8a63d2", "#b39400", "#1aa3c4", "#d64545")


def render_page(runs: Sequence[Run]) -> str:
    """The whole page as HTML. All text from a run is escaped, and the page's policy forbids scripts and requests."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("argonne.reporting"),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    colours = {run: _colour(number) for number, run in enumerate(runs)}
    wide, narrow = _charts(runs, colours)
    differing, shared = compare_settings(runs)
    sampled_steps = sorted({step for run in runs for step in run.samples})
    events = [(run, event) for run in runs for event in run.events[-MOST_EVENTS:]]
    return environment.get_template("page.html.jinja").render(
        runs=runs,
        colours=colours,
        written=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        summary=summarize(runs),
        wide=wide,
        narrow=narrow,
        timelines=[(run, run.timeline[0], TimelineChart(run.timeline[1])) for run in runs if run.timeline],
        differing=differing,
        shared=shared,
        events=events,
        event_count=sum(len(run.events) for run in runs),
        shown_steps=_steps_to_show(sampled_steps, runs),
        sampled_steps=sampled_steps,
    )


def _charts(runs: Sequence[Run], colours: dict[Run, str]) -> tuple[list[Chart], list[Chart]]:
    """The wide charts and the narrow ones. One with nothing to draw is left out."""
    events = [
        Note(step, f"{run.name}, step {step:,}: {name}. {detail[:200]}".strip(), colours[run], name)
        for run in runs
        for step, name, detail in run.events
    ]
    last_step = max([1, *(run.step for run in runs), *(event.step for event in events)])
    big = Frame(556, 250, last_step, events)
    small = Frame(258, 180, last_step, events)

    def each(key: str, note: str = "", dotted: bool = False) -> list[Series]:
        return [Series(run.name + note, colours[run], run.curves[key], dotted) for run in runs if run.curves[key]]

    wide = [
        Chart("Loss", "nats per token", each("loss") + each("val_loss", " (validation)", dotted=True), big),
        Chart("Validation", "bits per byte", each("val_bpb", dotted=True), big),
    ]
    if not wide[1].lines:
        wide[1] = Chart("Validation", "nats per token", each("val_loss", dotted=True), big)
    narrow = [
        Chart("Learning rate", "", each("lr"), small, from_zero=True),
        Chart("Gradient norm", "before clipping", each("grad_norm"), small),
        Chart("Speed", "tokens per second", each("tokens_per_s"), small, from_zero=True),
        Chart("Memory", "peak, largest worker", each("peak_memory"), small, from_zero=True, show=format_bytes),
    ]
    for name in names_under("sources", runs):
        narrow.append(Chart(name, "validation loss", each(f"sources/{name}/val_loss", dotted=True), small))
    for name in names_under("tasks", runs):
        for key in ("acc", "acc_norm"):
            narrow.append(Chart(name, key, each(f"tasks/{name}/{key}", dotted=True), small))
    return [chart for chart in wide if chart.lines], [chart for chart in narrow if chart.lines]


def _steps_to_show(steps: list[int], runs: Sequence[Run]) -> list[int]:
    """Of the steps that have samples, some that are evenly spread and each run's last, newest first."""
    count = min(len(steps), MOST_SAMPLED_STEPS)
    chosen = {steps[index * (len(steps) - 1) // max(count - 1, 1)] for index in range(count)}
    chosen |= {max(run.samples) for run in runs if run.samples}
    return sorted(chosen, reverse=True)


def _colour(number: int) -> str:
    return _COLOURS[number] if number < len(_COLOURS) else f"hsl({number * 137 % 360} 45% 52%)"


def _printable(value: Any) -> Any:
    """Escape control characters, and the lone surrogates that JSON allows and UTF-8 does not."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value).encode("utf-8", "backslashreplace").decode("utf-8")
    return value
