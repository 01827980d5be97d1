"""A deterministic side against itself matches, in any process and under any wrapper."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from graphs import run
from hypothesis import given, settings
from hypothesis import strategies as st
from law_cases import ONNX_TYPES, as_tensors, networks, samples

import divergence as dv

dtypes = st.sampled_from(["float32", *ONNX_TYPES])


@st.composite
def awkward_samples(draw, dtype="float32"):
    """Draw a sample that may be huge or tiny, and may hold a value that is not finite."""
    sample = draw(samples(dtype))
    sample["x"] *= draw(st.sampled_from([1, 0, 1e-4, 1e3]))
    sample["z"][0, 0, 0] = draw(st.sampled_from([1, np.nan, np.inf, -np.inf]))
    return sample


@st.composite
def graph_cases(draw):
    dtype = draw(dtypes)
    model, sample = draw(networks()).graph(dtype), draw(awkward_samples(dtype))
    np.testing.assert_array_equal(run(model, sample), run(model, sample))
    return model, sample


@st.composite
def module_cases(draw):
    module, sample = draw(networks()).module(), as_tensors(draw(awkward_samples()))
    assert_identical(module(**sample), module(**sample))
    return module, sample


def assert_identical(expected, actual):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_matches(report, samples=1):
    assert (report.verdict, report.suspects) == ("match", ()), report
    assert report.samples == samples
    assert [output.agrees for output in report.outputs.values()] == [True, True]


def session_of(model):
    return onnxruntime.InferenceSession(model.SerializeToString())


def custom_runtime(model):
    def load(path):
        session = onnxruntime.InferenceSession(path)
        return lambda feeds: session.run(None, feeds)

    return dv.CustomRuntime(model, load, name="ONNX Runtime by hand")


IN_THIS_PROCESS = {
    "graph": lambda model: model,
    "unoptimised": lambda model: dv.OnnxRuntime(model, optimize=False),
    "session": session_of,
    "onnx.reference": dv.OnnxReference,
}
IN_ANOTHER_PROCESS = {
    "custom runtime": custom_runtime,
    "interpreter": lambda model: dv.OnnxRuntime(model, python=sys.executable),
}


@pytest.mark.parametrize("kind", IN_THIS_PROCESS)
@settings(max_examples=6)
@given(graph_cases(), st.booleans())
def test_a_graph_in_this_process(kind, case, thorough):
    model, sample = case
    side = IN_THIS_PROCESS[kind](model)
    assert_matches(dv.find_first_divergence(side, side, sample, thorough=thorough))


@pytest.mark.parametrize("kind", IN_ANOTHER_PROCESS)
@settings(max_examples=2)  # each call starts a process
@given(graph_cases())
def test_a_graph_in_another_process(kind, case):
    model, sample = case
    side = IN_ANOTHER_PROCESS[kind](model)
    assert_matches(dv.find_first_divergence(model, side, sample, thorough=True))


@pytest.mark.parametrize("kind", IN_ANOTHER_PROCESS)
@settings(max_examples=1)
@given(graph_cases())
def test_both_sides_in_another_process(kind, case):
    model, sample = case
    side = IN_ANOTHER_PROCESS[kind](model)
    assert_matches(dv.find_first_divergence(side, side, sample))


@settings(max_examples=5)
@given(graph_cases(), st.booleans())
def test_a_recording(case, thorough):
    model, sample = case
    by_hand = {**sample, **dict(zip(["total", "last"], run(model, sample), strict=True))}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.recording")
        dv.record(model, sample, path)
        for values in (path, by_hand):
            recording = dv.Recording(model, values)
            assert_matches(dv.find_first_divergence(model, recording, thorough=thorough))
            assert_matches(dv.find_first_divergence(recording, model, sample, thorough=thorough))
            assert_matches(dv.find_first_divergence(recording, recording, thorough=thorough))


@settings(max_examples=4)
@given(networks(), st.lists(awkward_samples(), min_size=1, max_size=3))
def test_captured_calls_of_a_session(network, inputs):
    session = session_of(network.graph())
    with dv.capture(session) as calls:
        for sample in inputs:
            session.run(None, sample)
    assert_matches(dv.find_first_divergence(session, session, samples=calls), len(inputs))


class PassesOn(torch.nn.Module):
    """A wrapper whose signature says nothing, like those of PEFT and `DataParallel`."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


WRAPPERS = {
    "bare": lambda module: module,
    "scripted": torch.jit.script,
    "args and kwargs": lambda module: PassesOn(module).eval(),
    "wrapped twice": lambda module: PassesOn(PassesOn(module)).eval(),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@settings(max_examples=4)
@given(module_cases(), st.booleans(), st.booleans())
def test_a_module(wrapper, case, by_name, thorough):
    module, sample = case
    wrapped = WRAPPERS[wrapper](module)
    assert_identical(module(**sample), wrapped(**sample))

    inputs = sample if by_name else tuple(sample.values())
    for reference in (wrapped, module):
        assert_matches(dv.find_first_divergence(reference, wrapped, inputs, thorough=thorough))


@pytest.mark.parametrize("wrapper", ["bare", "args and kwargs", "wrapped twice"])
@settings(max_examples=5)
@given(module_cases(), st.lists(st.integers(0, 3), min_size=1, max_size=3))
def test_captured_calls_of_a_module(wrapper, case, positional_counts):
    module, sample = case
    wrapped = WRAPPERS[wrapper](module)
    arguments = [*sample.items(), ("gain", 3.0)]
    with dv.capture(wrapped) as calls:
        for count in positional_counts:
            positional = [value for _, value in arguments[:count]]
            wrapped(*positional, **dict(arguments[count:]))

    for reference in (wrapped, module):
        report = dv.find_first_divergence(reference, wrapped, samples=calls)
        assert_matches(report, len(positional_counts))
