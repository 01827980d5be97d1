"""Between two files, every located fault gets a patch: at worst, the reference's own nodes."""

import numpy as np
import onnx
import pytest
from graphs import normal, parse, run

import divergence as dv
from divergence.causes import registry

AROUND = """g (float[n,6] x) => (float[n,m] y) {{
    mm = MatMul(x, w)
    {}
    y = Tanh(mid) }}"""
BRANCHES = """total = ReduceSum<keepdims = 0>(mm)
    is_number = Equal(total, total)
    mid = If(is_number) <
        then_branch = a () => (float[n,6] inner) {{ inner = {}(mm) }},
        else_branch = b () => (float[n,6] other) {{ other = Neg(mm) }}>"""
FUNCTION = '<domain: "local", opset_import: ["" : 18]> act (a) => (b) {{ b = {}(a) }}'


def model(middle, opset=18, functions="", **weights):
    return parse(AROUND.format(middle) + functions, opset, w=normal(6, 6, scale=0.4), **weights)


PAIRS = {
    "another op": (model("mid = Softsign(mm)"), model("mid = Atan(mm)")),
    "several ops for one": (
        model("s = Sin(mm)  c = Mul(s, k)  mid = Softplus(c)", k=normal(6, seed=3)),
        model("mid = Cos(mm)"),
    ),
    "one op for several": (model("mid = Erf(mm)"), model("s = Sin(mm)  mid = Softplus(s)")),
    "a missing op": (model("s = Sin(mm)  mid = Softplus(s)"), model("mid = Softplus(mm)")),
    "another shape": (model("mid = Concat<axis = 1>(mm, x)"), model("mid = Add(mm, x)")),
    "an older opset": (
        model("top = ReduceMax<axes = [1]>(mm)  mid = Sub(mm, top)", opset=13),
        model("mid = Sigmoid(mm)"),
    ),
    "in a branch": (model(BRANCHES.format("Softsign")), model(BRANCHES.format("Atan"))),
    "in a function": (
        model("mid = local.act(mm)", functions=FUNCTION.format("Softsign")),
        model("mid = local.act(mm)", functions=FUNCTION.format("Atan")),
    ),
}


@pytest.mark.parametrize("causes", [registry.CAUSES, ()], ids=["explained", "unknown"])
@pytest.mark.parametrize("fault", PAIRS)
def test_patch_agrees_on_another_input(fault, causes, monkeypatch):
    monkeypatch.setattr(registry, "CAUSES", causes)
    reference, candidate = PAIRS[fault]
    before = candidate.SerializeToString()
    patched = dv.find_first_divergence(reference, candidate, normal(4, 6, seed=1)).first.fix.model
    onnx.checker.check_model(patched)
    fresh = [normal(7, 6, seed=2, scale=2)]
    np.testing.assert_allclose(run(patched, fresh)[0], run(reference, fresh)[0], atol=1e-5)
    assert candidate.SerializeToString() == before


def test_condition_of_a_branch_counts_as_checked():
    report = dv.find_first_divergence(*PAIRS["in a branch"], normal(4, 6))
    assert report.first.node == "inner" and not report.unchecked


@pytest.mark.parametrize("turns", [2, 4])
def test_loop_with_another_trip_count_is_itself_at_fault(turns):
    loop = """mid = Loop(turns, always, mm) <body = step (int64 i, bool go, float[n,6] v) =>
        (bool again, float[n,6] next) { again = Identity(go)  next = Sin(v) }>"""
    sides = [model(loop, turns=np.int64(each), always=np.bool_(True)) for each in (3, turns)]
    first = dv.find_first_divergence(*sides, normal(4, 6)).first
    assert first.op_type == "Loop" and "'turns'" in first.explanation
    fresh = [normal(7, 6, seed=2)]
    assert np.array_equal(run(first.fix.model, fresh)[0], run(sides[0], fresh)[0])
