"""More samples never improve a verdict, and samples that show nothing never improve a score.

A `target` is for the mean over the samples, so good samples may help to meet it.
"""

import numpy as np
import pytest
from graphs import parse, run
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from law_cases import (
    METRICS,
    SEVERITY,
    about,
    blamed,
    pairs,
    plain_gap,
    plain_score,
    samples,
    seeds,
)

import divergence as dv

PADDING = 7.0


def wave_and_leak(scaling, slope):
    """`Mul` and `Div` round differently, which large `x` magnifies. Negative `z` shows `slope`."""
    return parse(
        f"""g (float[n] x, float[n] z) => (float[n] y) {{
        turn = {scaling}(x, by)
        wave = Sin(turn)
        leak = LeakyRelu<alpha={slope}>(z)
        y = Add(wave, leak) }}""",
        by=np.float32(1 / 0.003 if scaling == "Mul" else 0.003),
    )


REFERENCE = wave_and_leak("Mul", 0.01)
ROUNDS_DIFFERENTLY = wave_and_leak("Div", 0.01)
FAULTY = wave_and_leak("Div", 0.0101)


@st.composite
def wave_samples(draw, kind):
    random = np.random.default_rng(draw(seeds))
    size = 0 if kind == "empty" else 256
    x = random.random(size, np.float32) / 1000
    z = random.random(size, np.float32)
    if kind == "noisy":
        x *= draw(st.sampled_from([40_000, 25_000]))
    elif kind == "chaotic":
        x *= 1e7
    elif kind == "faulty":
        z = random.standard_normal(size, np.float32)
    elif kind == "NaN":
        z[:] = np.nan
    return {"x": x, "z": z}


@settings(max_examples=5)
@given(wave_samples("faulty"), st.lists(wave_samples("noisy"), min_size=1, max_size=2), st.data())
def test_rounding_in_one_sample_does_not_hide_a_smaller_fault_in_another(faulty, noisy, data):
    for sample in noisy:
        assert plain_gap(ROUNDS_DIFFERENTLY, FAULTY, sample) == 0
        assume(plain_gap(REFERENCE, FAULTY, sample) > plain_gap(REFERENCE, FAULTY, faulty))
    assert plain_gap(ROUNDS_DIFFERENTLY, FAULTY, faulty) > 1e-4
    assume(dv.find_first_divergence(REFERENCE, FAULTY, faulty).verdict == "diverged")

    position = data.draw(st.integers(0, len(noisy)))
    together = [*noisy[:position], faulty, *noisy[position:]]
    report = dv.find_first_divergence(REFERENCE, FAULTY, samples=together)
    assert report.verdict == "diverged"
    assert "leak" in blamed(report)
    assert position in report.diverged_at


def assert_no_milder_together(reference, candidate, together, order, **options):
    def severity(chosen):
        report = dv.find_first_divergence(reference, candidate, samples=chosen, **options)
        assert report.samples == len(chosen)
        return SEVERITY[report.verdict]

    of_all = severity(together)
    assert of_all >= max(severity([sample]) for sample in together)
    assert of_all == severity([together[at] for at in order])
    return of_all


@pytest.mark.parametrize("options", [{}, {"atol": 2e-4}], ids=["default", "tolerance"])
@settings(max_examples=6)
@given(st.data())
def test_samples_of_any_kind_in_any_order(options, data):
    kinds = st.sampled_from(["faulty", "noisy", "quiet", "chaotic", "empty", "NaN"])
    chosen = data.draw(st.lists(kinds, min_size=2, max_size=4, unique=True))
    together = [data.draw(wave_samples(kind)) for kind in chosen]
    order = data.draw(st.permutations(range(len(together))))

    severity = assert_no_milder_together(REFERENCE, FAULTY, together, order, **options)
    if options:
        outputs = [(run(FAULTY, sample), run(REFERENCE, sample)) for sample in together]
        close = all(np.allclose(*pair, rtol=0, equal_nan=True, **options) for pair in outputs)
        assert (severity == SEVERITY["match"]) == close


@settings(max_examples=4)
@given(pairs(), st.lists(samples(), min_size=2, max_size=3), st.booleans(), st.data())
def test_samples_of_any_scale_through_any_network(pair, drawn, as_module, data):
    healthy, faulty = pair
    together = []
    for sample in drawn:
        # A wrong weight does not show at 0, and most activations saturate at 1000.
        scale = data.draw(st.sampled_from([1, 0, 1e-4, 1000]))
        together.append({name: value * np.float32(scale) for name, value in sample.items()})
    order = data.draw(st.permutations(range(len(together))))

    reference = healthy.module() if as_module else healthy.graph()
    assert_no_milder_together(reference, faulty.graph(), together, order)


def showing_nothing(kind, sample):
    if kind == "empty":
        return {name: value[:0] for name, value in sample.items()}
    filler = np.nan if kind == "NaN" else PADDING
    return {name: np.full_like(value, filler) for name, value in sample.items()}


def without_padding(sample):
    return {"total": sample["x"][..., 0] != PADDING}


@pytest.mark.parametrize("kind", ["empty", "NaN", "masked"])
@pytest.mark.parametrize("metric", METRICS)
@settings(max_examples=2)
@given(pairs(min_faults=1), st.lists(samples(), min_size=1, max_size=2), st.data())
def test_samples_that_show_nothing_do_not_help_to_meet_a_target(kind, metric, pair, real, data):
    reference, candidate = (network.graph() for network in pair)
    for model in (reference, candidate):
        del model.graph.output[1:]  # only `total` is NaN whenever the inputs are
    score = np.mean([plain_score(metric, reference, candidate, sample) for sample in real])
    assume(score > 1e-4)
    blanks = [showing_nothing(kind, real[0])] * data.draw(st.integers(1, 3))
    together = data.draw(st.permutations([*real, *blanks]))

    where = without_padding if kind == "masked" else None
    report = dv.find_first_divergence(
        reference, candidate, samples=together, where=where, metric=metric, target=0.9 * score
    )
    assert report.score >= score or report.score == about(score)
    assert report.verdict == "diverged"
