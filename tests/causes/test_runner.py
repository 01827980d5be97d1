"""The runner of experiments: its budget, its recheck, its control and its errors."""

from itertools import count

import numpy as np
import pytest
from graphs import normal, parse, run
from onnx import helper

import divergence as dv
from divergence import budgets
from divergence.causes import registry
from divergence.causes.cause import Diagnosis, proposes
from divergence.causes.messages import Evidence
from divergence.causes.runner import Edit
from divergence.errors import MachineError
from divergence.rewriter.patch import edited, with_attributes

ONE_OP = "g (float[1,2,8] x) => (float[1,2,n] y) {{ y = {}(x) }}"


def becomes(case, op_type, **attributes):
    """Return the edit that runs another op in the suspect's place."""
    (node,) = case.nodes
    changed = edited(
        node, lambda it: [helper.make_node(op_type, it.input, it.output, **attributes)]
    )
    return Edit(lambda: Diagnosis("wrong-op", Evidence(f"It is {op_type}.")), {node: changed})


@pytest.fixture
def diagnose(monkeypatch):
    """Compares two ops, with the given function as the only cause."""

    def compare(propose, right="Relu", wrong="Tanh", x=normal(1, 2, 8)):  # noqa: B008
        monkeypatch.setattr(registry, "CAUSES", (proposes(topic="my idea")(propose),))
        sides = [parse(ONE_OP.format(op)) for op in (right, wrong)]
        return dv.find_first_divergence(*sides, x).first

    return compare


def test_first_edit_to_agree_wins(diagnose):
    def propose(case):
        yield from (becomes(case, "Sigmoid"), becomes(case, "Relu"))
        raise AssertionError("asked for one more")

    assert diagnose(propose).explanation == "It is Relu."


def test_edit_that_suits_only_these_values_is_passed_over(diagnose):
    def propose(case):
        yield from (becomes(case, op_type) for op_type in ("Identity", "Abs", "Relu"))

    assert diagnose(propose, x=np.abs(normal(1, 2, 8))).explanation == "It is Relu."


@pytest.mark.parametrize("x", [-1.1, -2.3, -0.3, -0.007])
def test_one_number_does_not_bear_out_an_edit_by_luck(x):
    """Round gives what truncation gives for each of these, and for half of all other numbers."""
    header = "g (float[1] x) => (float[1] y) "
    right = parse(header + "{ whole = Cast<to=7>(x)  y = Cast<to=1>(whole) }")
    first = dv.find_first_divergence(
        right, parse(header + "{ y = Floor(x) }"), np.float32([x])
    ).first
    assert first.op_type == "Floor" and "Round" not in first.explanation
    for other in np.float32([[-1.7], [-0.2], [0.7], [2.6]]):
        assert run(first.fix.model, {"x": other})[0] == np.trunc(other)


def test_edit_that_could_not_run_has_not_failed(diagnose):
    unrun = diagnose(lambda case: iter([becomes(case, "NoSuchOp")]))
    assert unrun.cause == "unknown" and "Could not be tried: my idea" in unrun.explanation
    failed = diagnose(lambda case: iter([becomes(case, "Sigmoid")]))
    assert "rule them out: my idea" in failed.explanation and "Could not" not in failed.explanation


def test_budget_is_a_count(diagnose):
    asked = count()

    def propose(case):
        for _ in asked:
            yield becomes(case, "Sigmoid")

    assert diagnose(propose).cause == "unknown"
    assert next(asked) == budgets.EDITS


def test_edit_may_be_one_that_ends_its_process(diagnose):
    def propose(case):
        (node,) = case.nodes
        for stride in (0, 2):  # the kernel divides by it
            changed = edited(node, with_attributes({"strides": [stride]}))
            words = Evidence(f"The stride is {stride}.")
            yield Edit(lambda words=words: Diagnosis("attribute", words), {node: changed})

    pool = "AveragePool<kernel_shape = [2], strides = [{}]>"
    assert diagnose(propose, pool.format(2), pool.format(1)).explanation == "The stride is 2."


def test_fault_of_the_machine_is_no_cause(diagnose):
    def propose(case):
        raise MachineError("no memory")

    with pytest.raises(MachineError, match="no memory"):
        diagnose(propose)
