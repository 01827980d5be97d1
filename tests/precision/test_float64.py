"""A float64 model in which something is only float32."""

import io

import numpy as np
import onnx
import pytest
import torch
from graphs import parse, run
from torch import nn

import divergence as dv

X = np.random.default_rng(0).standard_normal((4, 8))


def graph(middle, gain=0.3):
    text = f"""g (double[4,8] x) => (double[4,8] y) {{
        a = Mul(x, gain)  {middle}  positive = Greater(b, gain)
        mask = Cast<to=1>(positive)  wide_mask = Cast<to=11>(mask)  y = Add(b, wide_mask) }}"""
    return parse(text, gain=np.float64(gain))


EXACT = "b = Tanh(a)"
IN_FLOAT32 = "down = Cast<to=1>(a)  narrow = Tanh(down)  b = Cast<to=11>(narrow)"
ROUND_TRIP = "t = Tanh(a)  down = Cast<to=1>(t)  b = Cast<to=11>(down)"


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("middle", "node"), [(IN_FLOAT32, "narrow"), (ROUND_TRIP, "down")])
def test_node_in_float32_is_named_and_widened(middle, node, order):
    report = dv.find_first_divergence(*(graph(EXACT), graph(middle))[::order], X)
    assert report.verdict == "diverged"
    assert [(each.node, each.cause) for each in report.suspects] == [(node, "precision")]
    exact, fixed = (run(each, [X])[0] for each in (graph(EXACT), report.first.fix.model))
    assert np.abs(exact - fixed).max() < 1e-14


@pytest.mark.parametrize("middle", [EXACT, IN_FLOAT32])
def test_scalar_that_was_stored_as_float32_is_a_match(middle):
    report = dv.find_first_divergence(graph(middle), graph(middle, np.float32(0.3)), X)
    assert report.verdict == "match" and not report.suspects


def test_real_fault_comes_before_a_node_in_float32():
    wrong = "down = Cast<to=1>(a)  narrow = Tanh(down)  t = Cast<to=11>(narrow)  b = Abs(t)"
    report = dv.find_first_divergence(graph("t = Tanh(a)  b = Neg(t)"), graph(wrong), X)
    assert [each.node for each in report.suspects] == ["b", "narrow"] and report.first.node == "b"


def test_users_tolerance_accepts_it():
    assert (
        dv.find_first_divergence(graph(EXACT), graph(IN_FLOAT32), X, atol=1e-6).verdict == "match"
    )


class Net(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        torch.manual_seed(0)
        self.dtype, self.dense = dtype, nn.Linear(8, 8).double()

    def forward(self, x):
        return (self.dense(x) * 0.3).to(self.dtype).tanh().double() * x


def test_module_against_its_export():
    file, x = io.BytesIO(), torch.from_numpy(X)
    torch.onnx.export(Net(torch.float32).eval(), (x,), file, dynamo=False)
    model = onnx.load_from_string(file.getvalue())
    assert dv.find_first_divergence(Net(torch.float32).eval(), model, x).verdict == "match"
    assert dv.find_first_divergence(Net(torch.float64).eval(), model, x).first.op_type == "Tanh"
