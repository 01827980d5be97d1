"""Renaming or reordering inputs, outputs and nodes, alike on both sides, changes only the names."""

import numpy as np
import pytest
import torch
from graphs import copy, run
from hypothesis import given, settings
from hypothesis import strategies as st
from law_cases import about, claims, pairs, samples

import divergence as dv

INPUTS, OUTPUTS = ["x", "z"], ["total", "last"]


def names_in(models):
    """Return every value's name, with the inputs and outputs first. Nodes have their result's."""
    names = [*INPUTS, *OUTPUTS]
    for model in models:
        names += [tensor.name for tensor in model.graph.initializer]
        names += [node.name for node in model.graph.node]
    return list(dict.fromkeys(names))


@st.composite
def renamings(draw, style, names):
    if style == "exchanged":
        return dict(zip(names, draw(st.permutations(names)), strict=True))
    if style == "alike":  # these differ only in case and punctuation
        alike = [f"{word}{'_' * at}" for at in range(len(names)) for word in ("value", "Value")]
        return dict(zip(names, alike, strict=False))
    pattern = {"numbers": "{}", "exporter": "/block.{}/Add_output:0", "any text": "größe {} <層>"}
    numbers = draw(st.permutations(range(len(names))))
    return {name: pattern[style].format(at) for name, at in zip(names, numbers, strict=True)}


def renamed(model, new_names):
    model = copy(model)
    graph = model.graph
    for item in (*graph.input, *graph.output, *graph.initializer, *graph.node):
        item.name = new_names[item.name]
    for node in graph.node:
        node.input[:] = [new_names[name] for name in node.input]
        node.output[:] = [new_names[name] for name in node.output]
    return model


def reordered(model, order):
    """Return a copy whose parts follow an order of names, as far as the nodes' inputs allow."""
    result = copy(model)
    for field in ("input", "output", "initializer"):
        items = sorted(getattr(model.graph, field), key=lambda item: order.index(item.name))
        result.graph.ClearField(field)
        getattr(result.graph, field).extend(items)

    waiting = sorted(model.graph.node, key=lambda node: order.index(node.name))
    result.graph.ClearField("node")
    while waiting:
        unknown = {node.output[0] for node in waiting}
        ready = next(node for node in waiting if unknown.isdisjoint(node.input))
        waiting.remove(ready)
        result.graph.node.append(ready)
    return result


def plain_outputs(model, sample):
    names = [value.name for value in model.graph.output]
    return dict(zip(names, run(model, sample), strict=True))


@pytest.mark.parametrize("style", ["exchanged", "alike", "numbers", "exporter", "any text"])
@settings(max_examples=4)
@given(pairs(), samples(), st.data())
def test_renaming_two_graphs(style, pair, sample, data):
    models = [network.graph() for network in pair]
    new_names = data.draw(renamings(style, names_in(models)))
    changed = [renamed(model, new_names) for model in models]
    new_sample = {new_names[name]: value for name, value in sample.items()}
    for before, after in zip(models, changed, strict=True):
        np.testing.assert_array_equal(run(after, new_sample), run(before, sample))

    expected = dv.find_first_divergence(*models, sample)
    original_names = {new: old for old, new in new_names.items()}
    for inputs in (new_sample, tuple(new_sample.values())):
        report = dv.find_first_divergence(*changed, inputs)
        assert claims(report, original_names) == about(claims(expected))


@settings(max_examples=10)
@given(pairs(), samples(), st.booleans(), st.data())
def test_reordering_two_graphs(pair, sample, by_position, data):
    models = [network.graph() for network in pair]
    order = data.draw(st.permutations(names_in(models)))
    changed = [reordered(model, order) for model in models]
    for before, after in zip(models, changed, strict=True):
        np.testing.assert_equal(plain_outputs(after, sample), plain_outputs(before, sample))

    expected = claims(dv.find_first_divergence(*models, sample))
    in_new_order = tuple(sample[value.name] for value in changed[0].graph.input)
    found = claims(dv.find_first_divergence(*changed, in_new_order if by_position else sample))
    if len(pair[1].faults) > 1:  # on parallel branches, the order says which is earlier
        del expected["first"], found["first"]
    assert found == about(expected)


class Relabelled(torch.nn.Module):
    """Takes a network's inputs in another order, and gives its outputs other names and places."""

    def __init__(self, inner, order, new_names):
        super().__init__()
        self.inner = inner
        self.inputs = sorted(INPUTS, key=order.index)
        self.outputs = {new_names[name]: name for name in sorted(OUTPUTS, key=order.index)}

    def forward(self, first, second):
        results = self.inner(**dict(zip(self.inputs, (first, second), strict=True)))
        return {new: results[old] for new, old in self.outputs.items()}


@pytest.mark.parametrize("style", ["exchanged", "alike", "exporter"])
@settings(max_examples=3)
@given(pairs(max_faults=1), samples(), st.data())
def test_renaming_and_reordering_a_module_and_its_graph(style, pair, sample, data):
    module, model = pair[0].module(), pair[1].graph()
    names = names_in([model])
    order = data.draw(st.permutations(names))
    new_names = data.draw(renamings(style, names))

    expected = dv.find_first_divergence(module, model, sample)
    relabelled = Relabelled(module, order, new_names).eval()
    inputs = tuple(sample[name] for name in relabelled.inputs)
    changed = renamed(reordered(model, order), new_names)
    report = dv.find_first_divergence(relabelled, changed, inputs)
    original_names = {new: old for old, new in new_names.items()}
    assert claims(report, original_names) == about(claims(expected))
