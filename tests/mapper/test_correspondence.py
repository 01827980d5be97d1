"""A value that equals another need not correspond to it, and two faults may touch."""

import numpy as np
import pytest
import torch
from graphs import anonymise, change_weight, copy, run, set_attribute
from modules import dense, export
from programs import aligned
from torch import nn

import divergence as dv


def nodes(model, op_type):
    return [node for node in model.graph.node if node.op_type == op_type]


def blamed(search):
    return [(each.region.value, each.region.target) for each in search.findings]


@pytest.mark.parametrize("order", ["s = Sin x; c = {} x", "c = {} x; s = Sin x"])
def test_node_that_repeats_its_sibling(order):
    text = order + "; d = MatMul c w; e = MatMul s v; y = Sub d e"
    assert blamed(aligned(text.format("Cos"), text.format("Sin"))) == [("c", "c")]


def test_op_that_is_left_out_does_not_move_the_blame_to_its_input():
    search = aligned("a = MatMul x w; b = Tanh a; y = MatMul b v", "a = MatMul x w; y = MatMul a v")
    assert blamed(search) == [("y", "y")]
    assert [op.op_type for op in search.findings[0].region.missing] == ["Tanh"]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.mix = nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        value, gate, skip = self.wide(x).split(8, -1)
        return self.mix(value.t().t()) * gate.sigmoid() + skip.tanh()


@pytest.mark.parametrize("swapped", [(0, 1), (0, 2), (1, 2)])
@pytest.mark.parametrize("dynamo", [False, True])
def test_split_with_two_results_swapped(swapped, dynamo):
    module, x = dense(Gated()), torch.randn(5, 8)
    model, _ = anonymise(export(module, x, dynamo))
    (split,), (one, other) = nodes(model, "Split"), swapped
    split.output[one], split.output[other] = split.output[other], split.output[one]
    report = dv.find_first_divergence(module, model, x)
    assert [suspect.node for suspect in report.suspects] == [split.name]
    assert np.allclose(run(report.first.fix.model, [x])[0], module(x).detach(), atol=1e-5)


def test_index_of_a_sibling_is_put_right():
    module, x = dense(lambda x: torch.stack([x[1] * x[3].exp(), x[0] - x[2]])), torch.randn(5, 8)
    model = export(module, x)
    first, second = nodes(model, "Gather")[:2]
    second.input[1] = first.input[1]
    suspect = dv.find_first_divergence(module, model, x).first
    assert (suspect.node, suspect.cause) == (second.name, "translation")
    assert np.allclose(run(suspect.fix.model, [x])[0], module(x).detach(), atol=1e-5)


def test_swapped_operands_stay_with_the_node_that_reads_them():
    module, x = dense(lambda x: x.sin() - x.cos()), torch.randn(5, 8)
    model = export(module, x)
    (sub,) = nodes(model, "Sub")
    sub.input.reverse()
    assert [s.node for s in dv.find_first_divergence(module, model, x).suspects] == [sub.name]


def test_monotonic_op_before_a_ranking_is_not_surplus():
    module = dense(lambda x: x.softmax(-1).topk(8).values * x.softmax(-1).argmax(-1, True))
    x = torch.randn(5, 8)
    model, name = set_attribute(export(module, x), "Softmax", "axis", 0)
    report = dv.find_first_divergence(module, model, x)
    assert [(s.node, s.cause) for s in report.suspects] == [(name, "attribute")]


def block():
    layers = nn.LayerNorm(8), nn.LeakyReLU(0.1), nn.Linear(8, 8), nn.Softmax(-1)
    return dense(nn.Sequential(*layers)), torch.randn(5, 8)


def as_relu(model):
    model = copy(model)
    (node,) = nodes(model, "LeakyRelu")
    node.op_type = "Relu"
    del node.attribute[:]
    return model


FAULTS = {
    "norm": (lambda m: set_attribute(m, "LayerNormalization", "epsilon", 0.1)[0], "attribute"),
    "slope": (lambda m: set_attribute(m, "LeakyRelu", "alpha", 0.5)[0], "attribute"),
    "op": (as_relu, "translation"),
    "weight": (lambda m: change_weight(m, "block.2.weight", lambda w: w[::-1]), "weights"),
    "axis": (lambda m: set_attribute(m, "Softmax", "axis", 0)[0], "attribute"),
}


@pytest.mark.parametrize(
    "names",
    ["norm slope", "norm op", "slope weight", "op weight", "weight axis", "norm slope weight axis"],
)
@pytest.mark.parametrize("against", ["module", "file"])
def test_faults_next_to_each_other_are_a_suspect_each(names, against):
    module, x = block()
    model = healthy = export(module, x)
    for name in names.split():
        model = FAULTS[name][0](model)
    report = dv.find_first_divergence(module if against == "module" else healthy, model, x)
    in_order = sorted(report.suspects, key=lambda suspect: suspect.path)
    assert [s.cause for s in in_order] == [FAULTS[name][1] for name in names.split()]
