"""What a function that is given as `metric` gets, and advice that fits the user's batch."""

import numpy as np
import onnx
import pytest
import torch
from graphs import change_weight, normal, parse, run
from narrowing import narrow
from torch import nn

import divergence as dv

MODEL = parse(
    "g (float[n,t,16] x) => (float[n,t,16] y) { a = MatMul(x, v) b = Tanh(a) y = MatMul(b, w) }",
    v=normal(16, 16, seed=1, scale=0.3),
    w=normal(16, 16, seed=2, scale=0.3),
)
SAMPLES = [{"x": normal(2, 6, 16, seed=seed)} for seed in range(3)]
MASK = np.arange(6) < np.array([[6], [2]])
CALLS = [dv.find_first_divergence, dv.assert_consistent, dv.plan_precision]


def gaps(candidate, sample):
    return np.abs(run(MODEL, sample)[0] - run(candidate, sample)[0])


@pytest.mark.parametrize("call", CALLS)
def test_outputs_keep_their_shapes_and_differ_only_where_they_count(call):
    small, shapes = narrow("dynamic", MODEL), set()

    def total(reference, candidate):
        shapes.update((reference["y"].shape, candidate["y"].shape))
        return np.abs(reference["y"] - candidate["y"]).sum()

    found = call(MODEL, small, SAMPLES[0], metric=total, target=100, where={"y": MASK})
    assert shapes == {(2, 6, 16)}
    assert found.score == pytest.approx(gaps(small, SAMPLES[0])[MASK].sum(), rel=1e-4)


@pytest.mark.parametrize("call", CALLS)
def test_third_argument_is_the_sample_although_its_buffer_is_refilled(call):
    def loader():
        buffer = np.empty_like(SAMPLES[0]["x"])
        for each in SAMPLES:
            buffer[:] = each["x"]
            yield {"x": buffer}

    def weighted(reference, candidate, given):
        assert np.allclose(reference["y"], run(MODEL, given)[0], atol=1e-5)
        return np.abs((reference["y"] - candidate["y"]) * given["x"]).mean()

    small = narrow("dynamic", MODEL)
    scores = [np.abs(gaps(small, each) * each["x"]).mean() for each in SAMPLES]
    found = call(MODEL, small, samples=loader(), metric=weighted, target=1)
    assert found.score == pytest.approx(np.mean(scores), rel=1e-4)


def test_fix_is_checked_on_an_input_that_the_metric_has_no_sample_for():
    def weighted(reference, candidate, sample=None):
        return np.abs((reference["y"] - candidate["y"]) * sample["x"]).mean()

    wrong = change_weight(MODEL, "w", lambda w: 1.1 * w)
    report = dv.find_first_divergence(MODEL, wrong, SAMPLES[0], metric=weighted, target=1e-4)
    assert report.first.cause == "weights" and gaps(report.first.fix.model, SAMPLES[1]).max() == 0


def test_third_parameter_with_a_default_is_left_alone():
    def shifted(reference, candidate, floor=0.25):
        return floor

    assert dv.find_first_divergence(MODEL, MODEL, SAMPLES[0], metric=shifted).score == 0.25


@pytest.mark.parametrize(("rows", "advice"), [(1, None), (8, "whole batch: row 7 ")])
def test_token_is_no_row_of_the_batch(rows, advice, tmp_path):
    torch.manual_seed(0)
    module, x = nn.Linear(32, 32).eval(), torch.randn(rows, 12, 32)
    x[-1, 7] *= 200
    torch.onnx.export(module, (x,), tmp_path / "m.onnx", dynamo=False)
    small = narrow("dynamic", onnx.load(tmp_path / "m.onnx"))
    explanation = dv.find_first_divergence(module, small, x).first.explanation
    assert advice in explanation if advice else "batch" not in explanation
