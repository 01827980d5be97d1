"""A fault added to a model never makes its report milder, at any precision."""

from dataclasses import replace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from law_cases import SEVERITY, blamed, faults_in, networks, plain_gap, samples
from narrowing import narrow

import divergence as dv

DTYPES = ["float32", "float16", "float64"]
KINDS = ("weight", "bias", "activation", "extra op", "NaN")
# Each range of sizes starts within that type's rounding, and ends far beyond it.
SIZES = {
    "float16": (1e-3, 0.01, 0.03, 0.1, 1.0),
    "float32": (1e-6, 3e-5, 3e-4, 3e-3, 1.0),
    "float64": (1e-12, 1e-8, 1e-6, 3e-4, 3e-3, 1.0),
}
# No network that is drawn here magnifies its rounding to a gap as large as this.
BEYOND_ROUNDING = {"float16": 0.2, "float32": 1e-3, "float64": 1e-3}


def layers_blamed(report):
    return {int(name[-1]) for name in blamed(report) if name[-1].isdigit()}


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=7)
@given(networks(), st.data())
def test_a_second_fault(dtype, network, data):
    sample = data.draw(samples(dtype))
    faults = faults_in(network, KINDS, SIZES[dtype][::-1])
    old = data.draw(faults)
    new = data.draw(faults.filter(lambda fault: fault.layer != old.layer))
    reference = network.graph(dtype)
    with_one = network.with_faults(old).graph(dtype)
    with_both = network.with_faults(old, new).graph(dtype)
    gap = plain_gap(reference, with_both, sample)
    assume(gap >= plain_gap(reference, with_one, sample))  # the two do not cancel

    before = dv.find_first_divergence(reference, with_one, sample)
    after = dv.find_first_divergence(reference, with_both, sample)
    assert SEVERITY[after.verdict] >= SEVERITY[before.verdict]
    if gap > BEYOND_ROUNDING[dtype]:
        assert after.verdict == "diverged"
    if plain_gap(reference, with_one, sample) > BEYOND_ROUNDING[dtype]:
        assert old.layer in layers_blamed(before)
        assert old.layer in layers_blamed(after)


def assert_never_milder(reference, candidates, sample, dtype):
    """The further a candidate is from the reference in a plain run, the worse its verdict."""
    by_gap = sorted(candidates, key=lambda each: plain_gap(reference, each, sample))
    verdicts = [dv.find_first_divergence(reference, each, sample).verdict for each in by_gap]
    assert verdicts == sorted(verdicts, key=SEVERITY.get)
    if plain_gap(reference, by_gap[-1], sample) > BEYOND_ROUNDING[dtype]:
        assert verdicts[-1] == "diverged"


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=3)
@given(networks(), st.data())
def test_a_fault_that_grows(dtype, network, data):
    sample = data.draw(samples(dtype))
    fault = data.draw(faults_in(network, kinds=("weight", "bias", "extra op")))
    grown = [network.with_faults(replace(fault, size=size)) for size in SIZES[dtype]]
    assert_never_milder(network.graph(dtype), [each.graph(dtype) for each in grown], sample, dtype)


@pytest.mark.parametrize("form", ["float16", "dynamic"])
@settings(max_examples=4)
@given(networks(), samples(), st.data())
def test_a_fault_in_a_narrower_version(form, network, sample, data):
    fault = data.draw(faults_in(network, KINDS, sizes=(1.0, 0.3)))
    reference = network.graph()
    healthy = narrow(form, reference)
    faulty = narrow(form, network.with_faults(fault).graph())
    assume(plain_gap(reference, faulty, sample) > BEYOND_ROUNDING["float16"])
    assume(plain_gap(reference, faulty, sample) > 4 * plain_gap(reference, healthy, sample))

    report = dv.find_first_divergence(reference, faulty, sample)
    assert report.verdict == "diverged"
    assert report.first.cause != "precision", "the fault was passed off as rounding"
