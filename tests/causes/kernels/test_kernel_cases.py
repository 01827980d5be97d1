"""Ops on which providers really differ, judged by plain runs."""

import numpy as np
import onnx
import pytest
from graphs import run
from kernel_cases import CASES, H100
from providers import against, gap, run_on

import divergence as dv

FAULT = 1e-2
ROUNDING = {"float32": 1e-4, "float16": 5e-3}  # between these and a fault, either verdict will do
OPEN_IN_THE_SPEC = {
    "topk_unsorted": "sorted=0",
    "cast_negative_to_uint32": "range",
    "scatter_nd_repeated": "indices repeat",
    "reduce_mean_of_nothing": "empty",
}
# What WebGPU's fault needs, for each case that it gets wrong and that has a patch.
PATCHED = {
    "reduce_l1_noop": "negative values; noop_with_empty_axes=1",
    "cumsum_half_stalls": "or more along axis 0; the type float16",
    "topk_with_nan": "needs NaN",
    "resize_linear_channels_last": "needs mode='linear'",
    "resize_cubic_antialias": "needs antialias=1",
    "pad_wrap_after_crop": "needs mode='wrap'",
    "relu_with_nan": "needs NaN",
    "range_float_drifts": "ulps",
    "einsum_diagonal_broadcast": "raises",
    "half_residual_overflows": "past the range of float16",
    "skip_layer_norm_large_mean": "far from zero",
    "attention_all_keys_padded": "raises",
}


def check(report, name, seen, dtype):
    if seen > FAULT:
        assert (report.verdict, report.first.node) == ("diverged", "suspect"), str(report)
        assert (report.first.cause == "unspecified") == (name in OPEN_IN_THE_SPEC), str(report)
        assert OPEN_IN_THE_SPEC.get(name, "") in report.first.explanation
    elif seen < ROUNDING[dtype.name]:
        assert report.verdict == "match", str(report)


@pytest.mark.parametrize("name", CASES)
def test_as_an_h100_computed_it(name):
    case, path = CASES[name](), H100 / f"{name}.npz"
    report = dv.find_first_divergence(case.model, dv.Recording(case.model, path))
    seen = gap(run(case.model, case.feeds), [np.load(path)["y"]])
    check(report, name, seen, case.feeds["x"].dtype)


def test_overflow_that_only_the_recorded_device_has():
    case = CASES["half_residual_overflows"]()
    recording = dv.Recording(case.model, H100 / "half_residual_overflows.npz")
    report = dv.find_first_divergence(case.model, recording)
    assert [(s.node, s.cause) for s in report.suspects] == [("suspect", "non-finite")]


@pytest.mark.parametrize("name", CASES)
def test_on_a_provider(provider, name):
    case = CASES[name]()
    options = case.cuda_options if provider == "cuda" else {}
    side = dv.OnnxRuntime(case.model, provider, provider_options=options)
    report = dv.find_first_divergence(case.model, side, case.feeds)
    try:
        seen = gap(run(case.model, case.feeds), run_on(provider, case.model, case.feeds, **options))
    except Exception:
        seen = np.inf
    check(report, name, seen, case.feeds["x"].dtype)
    if seen > FAULT and not (report.first.fix and report.first.fix.is_patch):
        assert "No patch was found" in report.first.explanation


@pytest.mark.parametrize("name", PATCHED)
def test_patch_cures_it_and_computes_the_same(webgpu, name):
    case = CASES[name]()
    first = against(webgpu, case.model, case.feeds).first
    assert PATCHED[name] in first.explanation
    onnx.checker.check_model(first.fix.model, full_check=True)
    for feeds in (case.feeds, {**case.feeds, "x": case.feeds["x"][::-1] * 2}):
        expected, allowed = run(case.model, feeds), ROUNDING[feeds["x"].dtype.name] * 2
        assert gap(expected, run(first.fix.model, feeds)) < allowed
        assert gap(expected, run_on(webgpu, first.fix.model, feeds)) < allowed


@pytest.mark.parametrize("name", ["topk_unsorted", "cast_negative_to_uint32"])
def test_both_sides_run_the_patch_for_an_open_result(webgpu, name):
    case = CASES[name]()
    fix = against(webgpu, case.model, case.feeds).first.fix
    assert "for both sides" in fix.description and "session_options" not in fix.description
    assert gap(run(fix.model, case.feeds), run_on(webgpu, fix.model, case.feeds)) < 1e-5
