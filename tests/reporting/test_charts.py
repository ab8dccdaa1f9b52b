"""Axes, thinning and the other geometry, against closed forms."""

import math
import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from argonne.planner.simulator import Span
from argonne.reporting.axes import format_number, linear_axis, value_axis
from argonne.reporting.charts import Chart, Frame, Note, Series, TimelineChart, thin
from argonne.reporting.runs import Curve

VALUES = st.floats(-1e99, 1e99)


def curve_of(points):
    curve = Curve()
    for point in points:
        curve.add(*point)
    return curve


def chart(points, events=()):
    return Chart("Loss", "", [Series("run", "red", curve_of(points), False)], Frame(500, 250, points[-1][0], events))


def texts(axis):
    return [axis.label(tick) for tick in axis.ticks]


def test_ticks_are_round_and_spelt_alike():
    assert texts(linear_axis(0, 20_000, 0, 100)) == ["0", "5K", "10K", "15K", "20K"]
    assert texts(linear_axis(0, 2, 0, 100, finest=1)) == ["0", "1", "2"]
    assert texts(linear_axis(0, 0.0011, 0, 100, ticks=2)) == ["0", "5e-4", "1e-3"]
    assert texts(linear_axis(2.5001, 2.5003, 0, 100, ticks=2)) == ["2.5001", "2.5002", "2.5003"]
    assert texts(value_axis(0.1, 1000, 0, 100, from_zero=False, ticks=5)) == ["0.1", "1", "10", "100", "1K"]


@pytest.mark.parametrize(("value", "text"), [(math.e, "2.718"), (31415.9, "31,416"), (3e-4, "3e-4"), (2e20, "2e20")])
def test_numbers(value, text):
    assert format_number(value) == text


@settings(max_examples=500)
@given(VALUES, VALUES, st.booleans())
def test_any_values_fit_their_axis_and_its_labels_differ(one, other, from_zero):
    axis = value_axis(min(one, other), max(one, other), 200, 20, from_zero, ticks=4)
    assert all(20 <= axis.place(value) <= 200 for value in (one, other, *axis.ticks))
    assert 2 <= len(set(texts(axis))) == len(axis.ticks) <= 8


@given(st.lists(st.none() | VALUES, min_size=1, max_size=200))
def test_thinning_keeps_real_points_in_order_and_both_extremes(values):
    curve = curve_of(enumerate(values))
    kept = list(thin(curve, linear_axis(0, 200, 0, 10)).items())
    assert set(kept) <= set(curve.items()) and len(kept) <= 20
    assert all(before[0] < after[0] for before, after in pairwise(kept))
    finite = [value for value in values if value is not None]
    assert {choose(finite) for choose in (min, max) if finite} <= {value for _, value in kept}


def test_every_spike_of_a_long_run_is_drawn_and_told():
    spikes = {12_345: 9.0, 30_001: 1.0, 44_444: 6.0}
    drawn = chart([(step, spikes.get(step, 3.0 + step % 2 / 10)) for step in range(1, 50_001)])
    corners = [(float(x), float(y)) for x, y in re.findall(r"([\d.]+) ([\d.]+)", drawn.lines[0].path)]
    assert len(corners) < 1000 and drawn.lines[0].mean
    assert all((drawn.x.place(step), drawn.y.place(value)) in corners for step, value in spikes.items())
    assert "run, step 12,345: 9" in [hover.title for hover in drawn.hovers]


def test_a_value_that_is_not_finite_is_a_gap_and_a_mark():
    drawn = chart([(1, 3.0), (2, 2.0), (3, None), (4, 1.0)])
    assert re.sub("[^ML]", "", drawn.lines[0].path) == "MLM"
    assert drawn.lines[0].dots == [(drawn.x.end, drawn.y.place(1.0))]
    assert [mark.title for mark in drawn.not_finite] == ["run: not finite at step 3"]


def test_events_stand_at_their_step_and_crowds_are_merged():
    skips = [Note(500, "overflow", "red", "skip")] * 7
    drawn = chart([(1, 3.0), (1000, 2.0)], [*skips, Note(100, "from step 100", "red", "resume")])
    resume, skip = drawn.events
    assert (resume.label, resume.title) == ("resume", "from step 100")
    assert skip.x == (drawn.x.start + drawn.x.end) / 2
    assert skip.title.endswith("and 2 more")


def test_a_timeline_counts_the_gaps_and_an_empty_worker_as_idle():
    spans = [Span("forward", 0, 10, 12), Span("backward", 0, 12, 13), Span("weights", 0, 17, 18)]
    drawn = TimelineChart([spans, []])
    assert drawn.idle == [0.5, 1.0]
    assert drawn.lanes[0][0].width == (drawn.x.end - drawn.x.start) / 4
