"""Why a layer suffers, and the measures that people accept a model by."""

import re
from ast import literal_eval
from copy import deepcopy

import numpy as np
import pytest
import torch
from graphs import change_weight, normal, parse, run
from narrowing import narrow
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel
from torch import nn
from torch.nn import functional as F

import divergence as dv
from divergence.numerics.metrics import measure

X = {"x": normal(8, 32, seed=9)}


def dense(middle="b = Tanh(a)", **weights):
    text = f"g (float[n,32] x) => (float[n,32] y) {{ a = MatMul(x, v) {middle} y = MatMul(b, w) }}"
    usual = {"v": normal(32, 32, seed=1, scale=0.2), "w": normal(32, 32, seed=2, scale=0.2)}
    return parse(text, **usual | weights)


def outlier_column():
    v = normal(32, 32, seed=1, scale=0.2)
    v[0, 0] = 40
    return dense(v=v), "dynamic", X, [X]


def narrow_calibration():
    return dense("b = Sin(a)"), "QDQ", X, [{"x": X["x"] * np.float32(0.3)}]


def loud_row():
    x = X["x"].copy()
    x[5] *= 200
    return dense(), "dynamic", {"x": x}, []


def mask():
    fill = np.float32(np.arange(32) > 23) * np.float32(-1e4)
    return dense("masked = Add(a, fill) b = Softmax(masked)", fill=fill), "QDQ", X, [X]


def boxes_beside_scores():
    text = """g (float[n,32] x) => (float[n,64] y) {
        a = MatMul(x, v)  scores = Sigmoid(a)  boxes = Add(a, centre)
        y = Concat<axis=1>(boxes, scores) }"""
    return parse(text, v=normal(32, 32, scale=0.2), centre=np.float32([600])), "QDQ", X, [X]


@pytest.mark.parametrize(
    ("case", "reason", "advice"),
    [
        (outlier_column, "An outlier takes its weights' range", "per_channel=True"),
        (narrow_calibration, "Calibration clips", "Calibrate on samples like"),
        (loud_row, "depends on the whole batch: row 5", "batch of their own"),
        (mask, "A mask's constants", "only just large enough"),
        (boxes_beside_scores, "must share", "separate tensors"),
    ],
)
def test_reason_and_names_that_the_quantiser_takes(case, reason, advice):
    model, form, feeds, calibration = case()
    first = dv.find_first_divergence(model, narrow(form, model, calibration), feeds).first
    assert first.cause == "precision"
    assert reason in first.explanation and advice in first.explanation
    names = literal_eval(re.search(r"nodes_to_exclude=(\[.*?\])", first.fix.description)[1])
    exact, real = run(model, feeds)[0], narrow(form, model, calibration, names)
    ours, theirs = (measure("rms", exact, run(each, feeds)[0]) for each in (first.fix.model, real))
    assert theirs == pytest.approx(ours, rel=0.25, abs=1e-6)


@pytest.mark.parametrize("steps", [("branch", "plain"), ("plain", "branch")])
def test_layer_beside_a_quantised_subgraph_gets_its_fix(steps):
    lines = {
        "plain": "{1} = MatMul({0}, w)",
        "branch": """{1} = If(c) <then_branch = t () => (float[n,32] p) {{ p = MatMul({0}, v) }},
            else_branch = e () => (float[n,32] q) {{ q = Neg({0}) }}>""",
    }
    v, w = (normal(32, 32, seed=seed, scale=0.2) for seed in (1, 2))
    v[0, 0], w[0, 0] = 3, 12
    body = f"{lines[steps[0]].format('x', 'a')} b = Tanh(a) {lines[steps[1]].format('b', 'y')}"
    model = parse(f"g (float[n,32] x, bool c) => (float[n,32] y) {{ {body} }}", v=v, w=w)
    small = narrow("dynamic", model, extra_options={"EnableSubgraph": True})
    feeds = X | {"c": np.array(True)}
    plain, nested = dv.find_first_divergence(model, small, feeds).suspects
    assert (len(plain.path), len(nested.path), nested.fix) == (1, 3, None)
    exact = run(model, feeds)[0]
    before, after = (measure("rms", exact, run(m, feeds)[0]) for m in (small, plain.fix.model))
    assert after < before / 2


@pytest.mark.filterwarnings("ignore:invalid value")  # the quantiser's own
def test_a_mask_of_infinity_leaves_a_scale_that_is_not_finite():
    fill = np.where(np.arange(32) > 23, -np.inf, 0).astype(np.float32)
    model = dense("masked = Add(a, fill) b = Softmax(masked)", fill=fill)
    report = dv.find_first_divergence(model, narrow("QDQ", model, [X]), X)
    assert report.first.cause == "non-finite" and "is not finite" in report.first.explanation
    assert "16-bit" not in str(report)


def test_a_bias_that_overflows():
    weights = {"w": normal(4, 4, 1, 1, scale=1e-9), "b": np.float32([1, -2, 3, 4])}
    model = parse("g (float[1,4,6,6] x) => (float[1,4,6,6] y) { y = Conv(x, w, b) }", **weights)
    feeds, unguarded = {"x": normal(1, 4, 6, 6)}, {"QDQDisableWeightAdjustForInt32Bias": True}
    small = narrow("QDQ", model, [feeds], extra_options=unguarded)
    assert "Its bias overflows" in dv.find_first_divergence(model, small, feeds).first.explanation


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator", "int4"])
def test_other_weights_are_a_fault_and_not_precision(form):
    other = change_weight(model := dense(), "w", lambda w: w + normal(32, 32, scale=0.1))
    report = dv.find_first_divergence(model, narrow(form, other, [X]), X)
    assert report.first.node.startswith("y") and report.first.cause == "weights"


@pytest.mark.parametrize("per_channel", [False, True])
def test_the_weights_of_an_lstm(per_channel):
    text = """g (float[6,2,16] x) => (float[6,2,2,8] y) {
        y = LSTM<hidden_size=8, direction="bidirectional">(x, w, r) }"""
    model = parse(text, w=normal(2, 32, 16, scale=0.3), r=normal(2, 32, 8, seed=1, scale=0.3))
    other, feeds = change_weight(model, "r", lambda r: np.roll(r, 7)), {"x": normal(6, 2, 16)}
    smalls = (narrow("dynamic", each, per_channel=per_channel) for each in (model, other))
    causes = [dv.find_first_divergence(model, each, feeds).first.cause for each in smalls]
    assert causes == ["precision", "weights"]


def test_int8_arithmetic_in_an_int4_layer_is_not_the_optimisers_doing():
    small = narrow("int4", model := dense(), accuracy_level=4)
    report = dv.find_first_divergence(model, small, X, thorough=True)
    assert {(each.stage, each.cause) for each in report.suspects} == {("model", "precision")}


def test_the_ranking_is_by_harm_and_not_by_a_layers_own_error():
    text = """g (float[n,32] x) => (float[n,32] y) {
        coarse = MatMul(x, v)  faint = Mul(coarse, little)  fine = MatMul(x, w)
        y = Add(faint, fine) }"""
    v = normal(32, 32, seed=1)
    v[0, 0] = 30
    model = parse(text, v=v, w=normal(32, 32, seed=2), little=np.float32(0.01))
    report = dv.find_first_divergence(model, narrow("dynamic", model), X, metric="kl")
    fine, coarse = report.suspects
    assert fine.node.startswith("fine") and fine.error < coarse.error and report.first is fine
    assert not fine.estimated and fine.impact > 0.9


def test_metrics_are_what_torch_computes():
    a, b = normal(6, 5, 10), normal(6, 5, 10) + normal(6, 5, 10, seed=1, scale=0.5)
    p, q = (torch.from_numpy(each).reshape(-1, 10) for each in (a, b))
    kl = F.kl_div(q.log_softmax(-1), p.softmax(-1), reduction="batchmean")
    expected = {
        "rms": (p - q).norm() / p.norm(),
        "cosine": 1 - F.cosine_similarity(p.flatten(), q.flatten(), 0),
        "kl": kl,
        "top1": (p.argmax(-1) != q.argmax(-1)).float().mean(),
    }
    for name, value in expected.items():
        assert measure(name, a, b) == pytest.approx(float(value), rel=1e-4)
        assert measure(name, a, a * np.nan) > 0.99
    assert measure("kl", p.softmax(-1).numpy(), q.softmax(-1).numpy()) == pytest.approx(
        float(kl), 1e-4
    )


def test_a_target_decides_on_the_mean_and_is_stored(tmp_path):
    small, samples = narrow("dynamic", model := dense()), [X, {"x": X["x"] * 9}]
    scores = [measure("rms", run(model, each)[0], run(small, each)[0]) for each in samples]
    report = dv.assert_consistent(model, small, samples=samples, target=np.mean(scores) * 1.01)
    assert report.score == pytest.approx(np.mean(scores)) and max(scores) > report.target
    assert "signal-to-noise" in str(report) and "within your target" in str(report)
    report.save(tmp_path / "r.json")
    assert str(dv.Report.load(tmp_path / "r.json")) == str(report)
    with pytest.raises(AssertionError, match="over your target"):
        dv.assert_consistent(model, small, samples=samples, target=np.mean(scores) * 0.99)


class Loud(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.wide, self.norm = nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8)
        self.wide.weight.data *= 3e3

    def forward(self, x):
        return self.norm(self.wide(self.first(x) * 200).float())


def test_autocast():
    module, x = Loud().eval(), torch.randn(16, 8)
    report = dv.find_first_divergence(module, dv.Eager(module, autocast=torch.float16), x)
    assert (report.first.module, report.first.cause) == ("wide", "non-finite")
    report = dv.find_first_divergence(module, dv.Eager(module, autocast="bfloat16"), x)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        mixed = module(x)
    assert report.outputs["0"].worst == pytest.approx(float((mixed - module(x)).abs().max()))
    assert {each.cause for each in report.suspects} == {"precision"}
    assert {"first", "wide"} <= {each.module for each in report.suspects}
    assert "autocast" in report.candidate and not torch.is_autocast_enabled("cpu")
    with pytest.raises(dv.DivergenceError, match="bfloat16"):
        dv.find_first_divergence(module, dv.Eager(module, autocast=True), x)


def test_overflow_that_later_ops_make_finite():
    """The converter puts a Cast to float16 between two ops that it was told to keep."""
    middle = "square = Mul(a, a)  sum = ReduceSum(square, last)  length = Sqrt(sum)"
    v = normal(32, 32, seed=1, scale=9)
    model = dense(f"{middle}  b = Div(a, length)", last=np.int64([1]), v=v)
    kept = ["Mul", "ReduceSum", "Sqrt"]
    half = convert_float_to_float16(deepcopy(model), keep_io_types=True, op_block_list=kept)
    OnnxModel(half).topological_sort()
    expected = run(model, X)[0]
    assert np.isfinite(wrong := run(half, X)[0]).all() and abs(wrong - expected).max() > 0.1
    first = dv.find_first_divergence(model, half, X).first
    assert (first.op_type, first.cause) == ("Cast", "non-finite")
    np.testing.assert_allclose(run(first.fix.model, X)[0], expected, atol=2e-3)


def test_resize_on_integers_is_rounding():
    text = """g (float[1,3,8,8] x) => (float[1,3,16,16] y) {
        a = Conv(x, v)  b = Resize<mode="linear">(a, , twice)  y = Conv(b, w) }"""
    kernels = {name: normal(3, 3, 1, 1, seed=seed) for seed, name in enumerate("vw")}
    model = parse(text, twice=np.float32([1, 1, 2, 2]), **kernels)
    sample = {"x": normal(1, 3, 8, 8)}
    report = dv.find_first_divergence(model, narrow("QOperator", model, [sample]), sample)
    causes = {suspect.op_type: suspect.cause for suspect in report.suspects}
    assert causes["Resize"] == "precision" and set(causes.values()) == {"precision"}


def test_table_whose_integers_also_feed_a_product():
    """The quantiser hands the rows to the MatMul as they are, and dequantises them for the Add."""
    model = parse(
        """g (int64[2,7] ids) => (float[2,7,16] y) {
            rows = Gather(table, ids)  mixed = MatMul(rows, w)  y = Add(rows, mixed) }""",
        table=normal(50, 16),
        w=normal(16, 16, seed=1, scale=0.1),
    )
    ids = np.arange(14).reshape(2, 7)
    report = dv.find_first_divergence(model, narrow("dynamic", model, [{"ids": ids}]), ids)
    assert {each.cause for each in report.suspects} == {"precision"}


def test_a_louder_column_is_not_called_an_outlier():
    v = np.sign(normal(32, 32, seed=1)) * (0.1 + normal(32, 32, seed=3, scale=0.02))
    v[:, 0] *= 7
    model = parse("g (float[n,32] x) => (float[n,32] y) { y = MatMul(x, v) }", v=v)
    x = {"x": np.eye(32, dtype=np.float32)}  # which quantises without loss
    first = dv.find_first_divergence(model, narrow("dynamic", model, [x]), x, target=1e-4).first
    assert "share one scale" in first.explanation and "per_channel=True" in first.explanation
    assert "outlier" not in first.explanation
