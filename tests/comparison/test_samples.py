"""Every sample that differs gets explained, and none that was left out helps."""

import numpy as np
import onnxruntime as ort
import pytest
from graphs import mlp, normal, parse, run

import divergence as dv

TWO_PATHS = """g (float[8] a, float[8] b) => (float[8] y) {{
    first = {}(a)
    second = {}(b)
    y = Add(first, second) }}"""
MIXED = normal(8)
POSITIVE = np.abs(MIXED) + 0.5


def test_two_faults_that_show_in_different_samples():
    reference = parse(TWO_PATHS.format("Relu", "Abs"))
    candidate = parse(TWO_PATHS.format("Abs", "Relu"))
    samples = [(POSITIVE, POSITIVE), (9 * MIXED, POSITIVE), (POSITIVE, MIXED)]
    report = dv.find_first_divergence(reference, candidate, samples=samples)
    assert (report.diverged_at, report.sample) == ((1, 2), 1)
    assert [(each.node, each.sample) for each in report.suspects] == [
        ("first", None),
        ("second", 2),
    ]
    for suspect, sample in zip(report.suspects, samples[1:], strict=True):
        assert np.array_equal(run(suspect.fix.model, sample)[0], run(reference, sample)[0])


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize("at", [0, 1])
def test_sample_that_shows_nothing_hides_no_fault(value, at):
    sides = [parse(TWO_PATHS.format(op, "Abs")) for op in ("Relu", "Abs")]
    samples = [(MIXED, POSITIVE)]
    samples.insert(at, (np.full(8, value, np.float32),) * 2)
    report = dv.find_first_divergence(*sides, samples=samples)
    assert (report.verdict, report.first.node, report.diverged_at) == (
        "diverged",
        "first",
        (1 - at,),
    )


def test_calls_that_were_not_kept_leave_no_match():
    model, feeds = mlp()
    session = ort.InferenceSession(model.SerializeToString())
    with dv.capture(session, max_bytes=2 * feeds["x"].nbytes) as calls:
        for _ in range(5):
            session.run(None, feeds)
    report = dv.find_first_divergence(model, session, samples=calls)
    assert report.verdict == "inconclusive" and "left out" in " ".join(report.caveats)
    assert dv.find_first_divergence(model, session, samples=list(calls)).verdict == "match"


def test_only_nodes_that_were_compared_are_counted():
    text = """g (float[8] x) => (float[8] y) {{
        first = {}(x)  second = Tanh(first)  unused = Exp(x)  y = Neg(second) }}"""
    report = dv.find_first_divergence(*(parse(text.format(op)) for op in ("Sin", "Cos")), POSITIVE)
    assert "Checked 3 of 4 nodes" in str(report)
    assert [each.node for each in report.unchecked] == ["unused"]


def test_mean_that_meets_its_target_says_nothing_of_rounding():
    sides = [parse(TWO_PATHS.format(op, "Abs")) for op in ("Relu", "Abs")]
    samples = [(MIXED, POSITIVE), *[(POSITIVE, POSITIVE)] * 9, (MIXED * np.nan, POSITIVE)]
    report = dv.find_first_divergence(*sides, samples=samples, target=0.1)
    assert report.verdict == "match"
    assert report.notes[-1] == "1 sample showed nothing, and did not count in the mean."
    assert "rounding" not in str(report)


@pytest.mark.parametrize("metric", ["rms", "cosine", "kl", "top1"])
def test_overflow_on_both_sides_is_no_difference(metric):
    model = parse("g (float[2,4] x) => (float[2,4] y) { y = Exp(x) }")
    x = np.float32([[100, -4, 0, 1], [1, 2, 3, 4]])
    assert dv.find_first_divergence(model, model, x, metric=metric, target=1e-6).verdict == "match"


def test_large_integers_keep_their_gap():
    text = "g (int64[2] x) => (int64[2] y) { y = Add(x, k) }"
    sides, x = [parse(text, k=np.int64(k)) for k in (1, 101)], np.int64([2**61, -(2**61)])
    assert dv.find_first_divergence(*sides, x, atol=99).outputs["y"].worst == 100
    verdicts = [dv.find_first_divergence(*sides, x, atol=atol).verdict for atol in (99, 100)]
    assert verdicts == ["diverged", "match"]
