"""What goes on the report's page: the ranking, a summary, charts, timelines, settings, events and samples."""

import math
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import jinja2
from markupsafe import Markup

from argonne.console import printable
from argonne.reporting.charts import TimelineChart
from argonne.reporting.compare import group_table, summarize
from argonne.reporting.plots import Plots, colour, final_losses
from argonne.reporting.runs import Run
from argonne.reporting.sweep import Sweep

MOST_SAMPLED_STEPS = 30
MOST_EVENTS = 200


def render_page(sweep: Sweep) -> str:
    """The whole page as HTML. All text from a run is escaped, and the page's policy forbids scripts and requests."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("argonne.reporting"),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    runs = sweep.runs
    colours = {run: colour(number) for number, group in enumerate(sweep.groups) for run in group.runs}
    plots = Plots(runs, colours)
    hidden = [*sweep.differing, "out"]
    sampled_steps = sorted({step for run in runs for step in run.samples})
    events = [(run, event) for run in runs for event in run.events[-MOST_EVENTS:]]
    return environment.get_template("page.html.jinja").render(
        sweep=sweep,
        runs=runs,
        colours=colours,
        written=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        summary=summarize(runs),
        ranking=group_table(sweep),
        finals=list(final_losses(sweep)),
        wide=plots.losses(),
        narrow=plots.others(),
        layers={run: plots.layers(run) for run in runs},
        timelines=[(run, run.timeline[0], TimelineChart(run.timeline[1])) for run in runs if run.timeline],
        shared={name: run.setting(name) for run in runs for name in run.settings if name not in hidden},
        events=events,
        event_count=sum(len(run.events) for run in runs),
        shown_steps=_steps_to_show(sampled_steps, runs),
        sampled_steps=sampled_steps,
    )


def _steps_to_show(steps: list[int], runs: Sequence[Run]) -> list[int]:
    """Of the steps that have samples, some that are evenly spread and each run's last, newest first."""
    stride = math.ceil(len(steps) / MOST_SAMPLED_STEPS) or 1
    lasts = {max(run.samples) for run in runs if run.samples}
    return sorted({*steps[::stride], *lasts}, reverse=True)


def _printable(value: Any) -> Any:
    """Escape control characters, and the lone surrogates that JSON allows and UTF-8 does not."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value).encode("utf-8", "backslashreplace").decode("utf-8")
    return value
