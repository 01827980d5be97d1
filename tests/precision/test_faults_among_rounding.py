"""Rounding explains only what it can: a fault leads, and an op that rounds nothing has no share."""

import copy
import io

import numpy as np
import onnx
import pytest
import torch
from graphs import change_weight, normal, parse, run, without
from modules import Op
from narrowing import narrow
from onnxruntime.quantization import QuantType
from torch import nn

import divergence as dv
from divergence.numerics.metrics import measure

HALF = "float16 by the runtime"
EAGER = {"autocast": {"autocast": torch.bfloat16}, "dtype": {"dtype": torch.float16}}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 32), nn.Linear(32, 32)
        self.act, self.gate = nn.LeakyReLU(0.1), nn.Tanh()

    def forward(self, x):
        return x + self.gate(self.down(self.act(self.up(self.norm(x)))))


def deep():
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(12))).eval(), torch.randn(2, 6, 32)


def exported(module, x):
    file = io.BytesIO()
    torch.onnx.export(module, (x,), file, dynamo=False, input_names=["x"], opset_version=17)
    return onnx.load_from_string(file.getvalue())


def narrowed(form, module, x):
    if form in EAGER:
        return dv.Eager(module, **EAGER[form])
    return narrow(form, exported(module, x), [{"x": x.numpy()}])


def gap(wide, small, feeds):
    return measure("rms", run(wide, feeds)[0], run(small, feeds)[0])


def larger_weights(block):
    block.down.weight.data *= 1.04


def another_bias(block):
    block.up.bias.data[3] += 1


def another_slope(block):
    block.act.negative_slope = 0.25


def another_op(block):
    block.gate = nn.Sigmoid()


@pytest.mark.parametrize("form", [*EAGER, HALF, "dynamic", "int4"])
@pytest.mark.parametrize(
    ("spoil", "module", "cause"),
    [
        (larger_weights, "9.down", "weights"),
        (another_bias, "9.up", "weights"),
        (another_slope, "9.act", "attribute"),
        (another_op, "9.gate", "translation"),
    ],
)
def test_fault_in_a_late_layer_leads_with_its_own_cause(form, spoil, module, cause):
    right, x = deep()
    spoil((wrong := copy.deepcopy(right))[9])
    report = dv.find_first_divergence(right, narrowed(form, wrong, x), x)
    assert (report.verdict, report.first.module, report.first.cause) == ("diverged", module, cause)
    assert [each for each in report.suspects if each.cause != "precision"] == [report.first]


@pytest.mark.parametrize("form", ["dynamic", "QDQ"])
def test_surplus_op_is_not_put_down_to_the_range_that_was_calibrated_after_it(form):
    right, x = deep()
    wrong = copy.deepcopy(right)
    wrong[9].act = nn.Sequential(wrong[9].act, nn.Tanh())
    report = dv.find_first_divergence(right, narrowed(form, wrong, x), x)
    assert [each for each in report.suspects if each.cause != "precision"] == [report.first]
    assert "/9/act/act.1/Tanh" in report.first.nodes


@pytest.mark.parametrize("form", [*EAGER, HALF, "dynamic", "QDQ", "int4"])
def test_healthy_layers_only_round_and_have_their_weights_checked(form):
    module, x = deep()
    report = dv.find_first_divergence(module, narrowed(form, module, x), x, target=1e-6)
    assert {each.cause for each in report.suspects} == {"precision"}
    assert not any("not checked" in each.explanation for each in report.suspects)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "match"), (1.04, "diverged")])
def test_fault_within_the_tolerance_of_a_bfloat16_output(factor, verdict):
    torch.manual_seed(0)
    right, x = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 4)).eval(), torch.randn(5, 16)
    (wrong := copy.deepcopy(right))[0].weight.data *= factor
    side = dv.Eager(wrong, autocast=torch.bfloat16)
    report = dv.find_first_divergence(right, side, x)
    assert report.verdict == verdict and report.outputs["0"].error < 0.0625
    assert dv.find_first_divergence(right, side, x, target=0.1).verdict == "match"


class Turned(nn.Module):
    def __init__(self, act):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.act, self.down = nn.Linear(16, 16), act, nn.Linear(16, 16)

    def forward(self, x):
        return x + self.down(self.act(self.up(x)).transpose(0, 1)).transpose(0, 1).tanh()


@pytest.mark.parametrize("options", [{}, *EAGER.values()])
def test_op_that_is_lost_before_a_transpose(options):
    right, wrong = Turned(nn.ReLU()).eval(), Turned(nn.Identity()).eval()
    report = dv.find_first_divergence(right, dv.Eager(wrong, **options), torch.randn(2, 6, 16))
    faults = [(each.module, each.cause) for each in report.suspects if each.cause != "precision"]
    assert faults == [("act", "missing-op")]


def test_gain_near_one_is_not_paired_too_early():
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.GroupNorm(2, 8), nn.Tanh()).eval(), torch.randn(2, 8, 6)
    module[0].weight.data += 0.002 * torch.randn(8)
    report = dv.find_first_divergence(module, narrowed(HALF, module, x), x, target=1e-6)
    assert {each.cause for each in report.suspects} == {"precision"}


def test_norm_folded_into_a_dynamic_convolution_is_no_fault():
    torch.manual_seed(0)
    layers = [each for _ in range(3) for each in (nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU())]
    module, x = nn.Sequential(*layers).eval(), torch.randn(2, 8, 4, 4)
    for norm in layers[1::3]:
        norm.bias.data += 0.002
    small = narrow("dynamic", exported(module, x), weight_type=QuantType.QUInt8)
    report = dv.find_first_divergence(module, small, x)
    assert [each.cause for each in report.suspects] == ["precision"] * 3


class Shuffles(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix, self.head = nn.Embedding(20, 16), nn.Linear(16, 16), nn.Linear(12, 4)

    def forward(self, x):
        h = nn.functional.max_pool1d(self.mix(self.table(x)).relu(), 2).transpose(1, 2)
        return self.head(torch.cat([-h[:, 2:], h[:, :-2]], -1))


@pytest.mark.parametrize("form", [*EAGER, HALF])
def test_only_ops_that_round_have_a_share(form):
    torch.manual_seed(0)
    module, x = Shuffles().eval(), torch.randint(20, (2, 6))
    report = dv.find_first_divergence(module, narrowed(form, module, x), x, target=1e-6)
    assert {each.module for each in report.suspects} == {"mix", "head"}


def convolutions(clamp="Relu(a)"):
    text = f"""g (float[2,4,8,8] x) => (float[2,4,4,4] y) {{
        a = Conv(x, u)  first = {clamp}  pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(first)
        b = Conv(pooled, v)  second = Relu(b)  y = Conv(second, w) }}"""
    weights = {name: normal(4, 4, 1, 1, seed=seed) for seed, name in enumerate("uvw")}
    bounds = {"low": np.float32(0), "high": np.float32(1.5)} if "Clip" in clamp else {}
    return parse(text, **weights, **bounds), {"x": normal(2, 4, 8, 8, seed=9)}


def test_pool_between_quantisers_has_no_share():
    model, feeds = convolutions()
    report = dv.find_first_divergence(model, narrow("QDQ", model, [feeds]), feeds)
    assert {each.cause for each in report.suspects} == {"precision"}
    assert "MaxPool" not in {each.op_type for each in report.suspects}


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("clamp", ["Relu(a)", "Clip(a, low, high)"])
def test_clamps_that_no_scale_stands_for_are_put_back(form, clamp):
    model, feeds = convolutions(clamp)
    small = narrow(form, without(without(model, "first"), "second"), [feeds])
    report = dv.find_first_divergence(model, small, feeds)
    lost = {
        each.node.removesuffix("_quant") for each in report.suspects if each.cause == "missing-op"
    }
    assert lost == {"a", "b"} and f"for {clamp[:4]}:" in report.first.explanation
    assert gap(model, report.first.fix.model, feeds) < 0.1 < 0.3 < gap(model, small, feeds)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_relu_that_a_module_has_is_put_back(form):
    torch.manual_seed(0)
    layers = nn.Conv2d(4, 8, 1), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.ReLU(), nn.Conv2d(8, 4, 1)
    module, x = nn.Sequential(*layers).eval(), 4 * torch.randn(2, 4, 6, 6)
    wide, feeds = exported(module, x), {"x": x.numpy()}
    small = narrow(form, without(wide, "/3/Relu"), [feeds])
    first = dv.find_first_divergence(module, small, x).first
    assert (first.cause, first.module) == ("missing-op", "3")
    assert gap(wide, first.fix.model, feeds) < 0.1 < 0.3 < gap(wide, small, feeds)


@pytest.mark.parametrize("factor", [1, 1.05])
def test_overflow_that_the_outputs_do_not_show_has_no_share(factor):
    text = """g (float[n,32] x) => (float[n,32] y) {
        a = MatMul(x, w)  square = Mul(a, a)  mean = ReduceMean(square, last)
        size = Sqrt(mean)  normed = Div(a, size)  y = MatMul(normed, v) }"""
    model = parse(text, w=normal(32, 32, scale=80), last=np.array([-1]), v=normal(32, 32, seed=2))
    half = narrow("float16", change_weight(model, "v", lambda v: factor * v))
    feeds = {"x": normal(4, 32, seed=5)}
    assert gap(model, half, feeds) < 0.06
    report = dv.find_first_divergence(model, half, feeds)
    last = report.suspects[-1]
    assert (last.node, last.cause, last.impact) == ("square", "non-finite", 0)
    assert report.first.cause == ("precision" if factor == 1 else "weights")


def test_quantised_layer_is_not_held_to_the_rounding_of_float32():
    module, x = nn.Sequential(nn.Linear(32, 32), nn.Tanh()).eval(), torch.randn(6, 32)
    first = dv.find_first_divergence(module, narrowed("dynamic", module, x), x).first
    assert first.cause == "precision" and "tolerance" not in first.observation


def in_int8(right, wrong, form="QDQ"):
    """Compare a float file with one that was quantised with another step between its layers."""
    torch.manual_seed(0)
    first, last, x = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3), 4 * torch.randn(2, 3, 18, 18)
    wide, other = (nn.Sequential(first, Op(each), last).eval() for each in (right, wrong))
    return dv.find_first_divergence(exported(wide, x), narrowed(form, other, x), x)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("factor", [0.2, 0.3])
def test_wrong_number_is_neither_rounding_nor_a_wrong_scale(factor, form):
    first = in_int8(lambda h: h * 0.25, lambda h: h * factor, form).first
    assert first.module == "1" and first.cause != "precision"
    assert "_scale" not in first.explanation


@pytest.mark.parametrize("threshold", [0.46, 0.8])
def test_threshold_after_a_quantiser(threshold):
    report = in_int8(lambda h: h * (h > 0.46), lambda h: h * (h > threshold))
    (choice,) = (each for each in report.suspects if each.op_type == "Greater")
    assert (choice.cause == "precision") == (threshold == 0.46)
    assert "probe failed" not in choice.explanation


def test_range_that_clips_may_be_a_surplus_relu():
    assert "folded a Relu or Clip" in in_int8(lambda h: h, torch.relu).first.explanation


HEADS = """rows = Reshape(h, sizes)  q = Transpose<perm=[0,2,1,3]>(rows)
    k = Transpose<perm=[0,2,3,1]>(rows)  s = MatMul(q, k)  p = Softmax(s)  m = MatMul(p, q)
    t = Transpose<perm=[0,2,1,3]>(m)  y = Reshape(t, flat)"""
SIZES = {
    "heads": (HEADS, [2, 6, 4, 4], [2, 6, 2, 8], "[2, 6, 2, 8], not [2, 6, 4, 4]"),
    "last reshape": (
        "rows = Reshape(h, sizes)  p = Softmax(rows)  y = Reshape(p, flat)",
        [2, 6, 4, 4],
        [2, 6, 2, 8],
        "[2, 6, 2, 8], not [2, 6, 4, 4]",
    ),
    "split": (
        """rows, rest = Split<axis=2>(h, sizes)  a = ReduceMax<axes=[2]>(rows)
        b = ReduceMean<axes=[2]>(rest)  c = Add(a, b)  y = Mul(h, c)""",
        [4, 12],
        [8, 8],
        "[2, 6, 8], not [2, 6, 4]",
    ),
}


@pytest.mark.parametrize("form", [HALF, "dynamic"])
@pytest.mark.parametrize("kind", SIZES)
def test_wrong_size_is_no_rounding(kind, form):
    nodes, right, wrong, shapes = SIZES[kind]
    text = (
        f"g (float[2,6,16] x) => (float[2,6,16] y) {{ d = MatMul(x, w)  h = Add(d, b0) {nodes} }}"
    )
    stored = {"w": normal(16, 16, scale=0.3), "b0": normal(16), "flat": np.int64([2, 6, 16])}
    wide, other = (parse(text, 17, sizes=np.int64(each), **stored) for each in (right, wrong))
    feeds = {"x": normal(2, 6, 16, seed=1)}
    first = dv.find_first_divergence(wide, narrow(form, other, [feeds]), feeds).first
    assert first.node == "rows" and first.cause != "precision"
    assert shapes in first.observation
    assert gap(wide, first.fix.model, feeds) < gap(wide, other, feeds) / 5
