"""The report does not depend on the machine's load, unless `time_limit` was given or a run hangs.

Load is simulated by replacing the clock. All sides run on the CPU in this process, because a
worker's limit for a run that hangs may read the clock.
"""

import itertools
import json
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from graphs import mlp, normal, parse, run
from hypothesis import given, settings
from hypothesis import strategies as st
from law_cases import pairs, samples, seeds
from narrowing import narrow

import divergence as dv


def stalling_clock(calm_readings):
    """Return a clock that stands still at first, and then jumps further at every reading.

    Equal jumps would not do: a budget that is a multiple of the first run's time grows with them.
    """
    readings, now = itertools.count(), 0.0

    def clock():
        nonlocal now
        if next(readings) >= calm_readings:
            now += min(60 + now, 1e100)
        return now

    return clock


def whole_report(clock, *arguments):
    with mock.patch.multiple(time, monotonic=clock, perf_counter=clock):
        report = dv.find_first_divergence(*arguments)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        report.save(path)
        return report, {"text": str(report), **json.loads(path.read_text())}


def report_under_any_load(calm_readings, *arguments):
    """Return the report of an infinitely fast machine, which a stalling one must also give."""
    report, on_fast_machine = whole_report(lambda: 0.0, *arguments)
    _, on_stalling_machine = whole_report(stalling_clock(calm_readings), *arguments)
    assert on_stalling_machine == on_fast_machine
    return report


calm_readings = st.integers(0, 20)


@settings(max_examples=4)
@given(pairs(), samples(), st.booleans(), calm_readings)
def test_locating_faults(pair, sample, as_module, calm):
    healthy, faulty = pair
    reference = healthy.module() if as_module else healthy.graph()
    report_under_any_load(calm, reference, faulty.graph(), sample)


@pytest.mark.parametrize("form", ["float16", "dynamic"])
@settings(max_examples=1)  # each takes two rankings
@given(st.integers(26, 32), calm_readings)
def test_ranking_more_layers_than_are_measured_at_first(form, layers, calm):
    model, sample = mlp(layers, width=8)
    report = report_under_any_load(calm, model, narrow(form, model), sample)
    assert len(report.suspects) > 24


# In the order in which a pipeline would make them.
MISTAKES = {
    "0 to 255": lambda image: image * 255,
    "BGR": lambda image: image[:, ::-1],
    "upside down": lambda image: image[:, :, ::-1],
    "HWC": lambda image: image.transpose(0, 2, 3, 1).reshape(image.shape),
}


@settings(max_examples=4)
@given(st.sets(st.sampled_from(list(MISTAKES)), min_size=2, max_size=3), seeds, calm_readings)
def test_naming_combined_mistakes_in_preprocessing(mistakes, seed, calm):
    model = parse(
        """g (float[1,3,8,8] image) => (float[1,4,6,6] y) {
        features = Conv(image, kernel)
        y = Relu(features) }""",
        kernel=normal(4, 3, 3, 3),
    )
    ours = theirs = np.random.default_rng(seed).random((1, 3, 8, 8), np.float32)
    for name, mistake in MISTAKES.items():
        if name in mistakes:
            theirs = np.ascontiguousarray(mistake(theirs))
    (recorded,) = run(model, {"image": theirs})

    report = report_under_any_load(calm, model, dv.Recording(model, {"y": recorded}), ours)
    assert report.first.cause == "preprocessing"
