"""Faults that loading, converting and simplifying leave, and how they are told."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from graphs import change_weight, copy, normal, parse, run, set_attribute, with_input
from modules import Op, conv_net, dense, export
from torch import nn

import divergence as dv


def first_of(*sides):
    return dv.find_first_divergence(*sides).first


def assert_fixed(fix, module, x):
    """Compare plain runs. Of a recurrent layer's results, the first has every step."""
    with torch.no_grad():
        expected = module(x)
    if isinstance(expected, tuple):
        expected = expected[0]
    assert np.allclose(run(fix.model, [x])[0], expected, atol=1e-5)


@pytest.mark.parametrize(("loaded", "fresh"), [("module", "the graph"), ("file", "PyTorch")])
def test_checkpoint_that_was_never_loaded(loaded, fresh):
    new, trained = (nn.Sequential(nn.Linear(32, 32, bias=False)).eval() for _ in range(2))
    nn.init.normal_(trained[0].weight, std=0.3)
    module, exported = (trained, new) if loaded == "module" else (new, trained)
    x = torch.randn(3, 32)
    first = first_of(module, export(exported, x), x)
    assert f"In {fresh} they are as in a new layer" in first.explanation
    assert bool(first.fix) == (loaded == "module")  # untrained weights are no fix


def test_normalised_twice():
    module, x = conv_net()
    model = export(
        nn.Sequential(Op(lambda x: (x - 0.45) / 0.22), module).eval(), x, input_names=["image"]
    )
    first = first_of(module, model, x)
    assert first.cause == "extra-op" and "preprocess the input 'image'" in first.explanation


@pytest.mark.parametrize("layer", ["Conv", "LSTM", "GRU"])
def test_node_without_its_bias(layer):
    if layer == "Conv":
        module, x = conv_net()
    else:
        module, x = getattr(nn, layer)(4, 6).eval(), torch.randn(5, 2, 4)
    model = export(module, x)
    node = next(each for each in model.graph.node if each.op_type == layer)
    node.input[2 if layer == "Conv" else 3] = ""
    first = first_of(module, model, x)
    assert (first.node, first.cause) == (node.name, "missing-op")
    assert_fixed(first.fix, module, x)


def test_factor_inside_attention():
    module, x = (
        dense(lambda x: F.scaled_dot_product_attention(*[x * 9] * 3)),
        torch.randn(1, 2, 5, 8),
    )
    model = export(module, x, dynamo=True)
    node = [each for each in model.graph.node if each.op_type == "Mul"][-1]
    first = first_of(module, with_input(model, node.name, 1, np.float32(1.5)), x)
    assert (first.node, first.cause) == (node.name, "translation")
    assert_fixed(first.fix, module, x)


def test_epsilon_that_float16_rounds_to_zero():
    module = nn.LayerNorm(8, eps=1e-12).half().eval()
    x = torch.randn(3, 8).half() * torch.tensor([[1], [0], [1]])
    model = parse(
        """g (float16[3,8] x) => (float16[3,8] y) {
        mean = ReduceMean<axes=[-1]>(x)
        centred = Sub(x, mean)
        square = Mul(centred, centred)
        variance = ReduceMean<axes=[-1]>(square)
        padded = Add(variance, tiny)
        spread = Sqrt(padded)
        y = Div(centred, spread) }""",
        opset=17,
        tiny=np.float16(1e-12),
    )
    first = first_of(module, model, x)
    assert first.node == "padded" and "eps=1e-12, which float16 cannot hold" in first.explanation


def test_constant_that_a_converter_clamped():
    def scaled(kind, dtype, limit):
        text = f"g ({kind}[4,8] x) => ({kind}[4,8] y) {{ y = Div(x, full) }}"
        return parse(text, full=dtype(limit))

    sides = scaled("float16", np.float16, 32768), scaled("float16", np.float16, 1e4)
    assert (
        "clamped to 10000"
        in first_of(*sides, normal(4, 8, scale=1e3).astype(np.float16)).explanation
    )


def test_opset_that_was_only_renumbered():
    text = "g (float[2,3,4] x) => (float[2,3,4] y) { y = LogSoftmax<axis=1>(x) }"
    first = first_of(parse(text, opset=11), parse(text, opset=13), normal(2, 3, 4))
    assert first.cause == "translation" and "opset 13" in first.explanation
    assert "export" not in first.explanation.lower() and "PyTorch" not in first.explanation


def test_older_definition_of_an_op_is_not_the_kernels_fault():
    boxes = torch.tensor([[0.0, 1, 1, 5, 6]])
    module = Op(lambda x: torchvision.ops.roi_align(x, boxes, 3, 1.0, 2, aligned=True)).eval()
    x = torch.randn(1, 2, 8, 8)
    first = first_of(module, export(module, x, opset_version=13), x)
    assert first.cause == "translation" and "opset_version=16" in first.explanation


def test_attributes_that_only_work_together():
    module, x = nn.AvgPool2d(3, 2, 1, ceil_mode=True).eval(), torch.randn(1, 2, 12, 12)
    model, _ = set_attribute(export(module, x, dynamo=True), "AveragePool", "ceil_mode", 0)
    first = first_of(module, set_attribute(model, "AveragePool", "pads", [1, 1, 2, 2])[0], x)
    assert first.cause == "attribute" and first.fix


def test_shared_weight_with_two_norms_folded_in():
    weight, gains = normal(4, 4, 1, 1), [1 + normal(4, seed=n, scale=0.2) for n in (1, 2)]
    head = "g (float[1,4,5,5] x) => (float[1,4,5,5] y) { r = Relu(x) "
    tail = " s = Tanh(a) t = Sigmoid(b) y = Add(s, t) }"
    stored = {"zero": np.zeros(4, np.float32), "one": np.ones(4, np.float32)}
    norms = """p = Conv(x, w) a = BatchNormalization(p, g1, zero, zero, one)
        q = Conv(r, w) b = BatchNormalization(q, g2, zero, zero, one)"""
    plain = parse(head + norms + tail, w=weight, g1=gains[0], g2=gains[1], **stored)
    both = (gains[0] * gains[1]).reshape(4, 1, 1, 1)
    folded, x = (
        parse(head + "a = Conv(x, w) b = Conv(r, w)" + tail, w=weight * both),
        normal(1, 4, 5, 5),
    )
    first = first_of(plain, folded, x)
    assert first.cause == "weights" and "each channel is scaled" in first.explanation
    assert np.allclose(run(first.fix.model, [x])[0], run(plain, [x])[0], atol=1e-5)


def test_one_fault_in_many_places_is_one_row_with_one_fix():
    blocks = [each for _ in range(14) for each in (nn.Linear(8, 8), nn.LayerNorm(8))]
    module, x = nn.Sequential(*blocks).eval(), torch.randn(3, 8)
    model = change_weight(export(module, x), "0.weight", lambda w: w * 1.3)
    for at in range(14):
        model, _ = set_attribute(model, "LayerNormalization", "epsilon", 0.1, at)
    report = dv.find_first_divergence(module, model, x)
    assert sorted(s.cause for s in report.suspects) == ["attribute"] * 14 + ["weights"]
    rows = [line for line in str(report).splitlines() if "%  " in line]
    assert len(rows) == 2 and sum("and 13 more" in row for row in rows) == 1
    assert_fixed(report.first.fix, module, x)


def test_unknown_cause_shows_both_sides_and_what_was_tried():
    module, x = dense(lambda x: F.leaky_relu(x, 0.3).cumsum(1)), torch.randn(3, 8)
    model = copy(export(module, x))
    for node in model.graph.node:
        if node.op_type in ("LeakyRelu", "CumSum"):
            node.op_type = {"LeakyRelu": "Selu", "CumSum": "Softsign"}[node.op_type]
            del node.input[1:]
    first = first_of(module, model, x)
    assert first.cause == "unknown"
    assert "PyTorch runs leaky_relu(negative_slope=0.3), cumsum(dim=1)" in first.explanation
    assert "the graph runs Selu(alpha=0.3), Softsign" in first.explanation
    assert "weights, attributes" in first.explanation


def test_fix_leaves_a_weight_to_the_layer_that_it_belongs_to():
    module, x = dense(nn.Tanh()), torch.randn(3, 8)
    model = export(module, x)
    [node for node in model.graph.node if node.op_type == "Gemm"][2].input[2] = "before.0.bias"
    first = first_of(module, model, x)
    assert first.cause == "weights" and "uses them elsewhere" in first.explanation
    assert_fixed(first.fix, module, x)
