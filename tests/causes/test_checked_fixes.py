"""A checked fix holds on the user's own sides, in every sample and on inputs that are new."""

import numpy as np
import pytest
import torch
from graphs import change_weight, mlp, normal, parse, run, set_attribute, with_factor
from hypothesis import given
from hypothesis import strategies as st
from modules import dense, export
from torch import nn

import divergence as dv
from divergence.causes import registry, verify_fixes
from divergence.causes.cause import Diagnosis, Remedy, cause
from divergence.causes.messages import Evidence
from divergence.errors import OutOfTime
from divergence.rewriter.patch import Patch

OPS = ["Tanh", "Relu", "Softmax<axis = 1>", "LeakyRelu<alpha = 0.1>", "MatMul", "Add"]
FAULTS = {
    "Softmax": lambda model, name: set_attribute(model, "Softmax", "axis", 0)[0],
    "LeakyRelu": lambda model, name: set_attribute(model, "LeakyRelu", "alpha", 0.5)[0],
    "MatMul": lambda model, name: change_weight(model, f"w{name}", np.transpose),
    "Add": lambda model, name: change_weight(model, f"w{name}", np.abs),
}


@given(st.lists(st.sampled_from(OPS), min_size=2, max_size=8), st.integers(1, 4), st.data())
def test_every_checked_fix_holds_on_a_fresh_input(ops, rows, data):
    lines, weights = [], {}
    for at, op in enumerate(ops):
        shape = {"MatMul": (8, 8), "Add": (8,)}.get(op)
        lines.append(f"v{at + 1} = {op}(v{at}{f', wv{at + 1}' * bool(shape)})")
        weights |= {f"wv{at + 1}": normal(*shape, seed=at)} if shape else {}
    text = f"g (float[n,8] v0) => (float[n,8] v{len(ops)}) {{ {' '.join(lines)} }}"
    model = parse(text, **weights)
    node = data.draw(st.sampled_from(model.graph.node))
    broken = FAULTS.get(node.op_type, lambda m, n: with_factor(m, n, 1.5))(model, node.name)
    report = dv.find_first_divergence(model, broken, normal(rows, 8))
    fresh = [normal(7, 8, seed=5, scale=3)]
    for fix in (each.fix for each in report.suspects if each.fix):
        assert np.allclose(run(fix.model, fresh)[0], run(model, fresh)[0], rtol=1e-3, atol=1e-4)
    assert (
        report.verdict == "match"
        or report.first.cause not in ("weights", "attribute")
        or report.first.fix
    )


@pytest.fixture
def copied_answer(monkeypatch):
    """Registers a cause whose patch adds whatever is missing for the sample that was searched."""

    @cause()
    def lucky(case):
        lacking = case.tensors.expected - case.tensors.actual + case.constants["b"]
        remedy = Remedy("add what is missing", Patch(weights={"b": lacking}))
        return Diagnosis("weights", Evidence("Lucky."), (remedy,))

    monkeypatch.setattr(registry, "CAUSES", (lucky,))
    text = "g (float[3,4] x) => (float[3,4] y) {{ y = {}(x, b) }}"
    return [parse(text.format(op), b=normal(3, 4)) for op in ("Mul", "Add")]


@pytest.fixture
def no_last_resort(monkeypatch):
    """Leaves a suspect only its cause's remedies, as when the reference is a module."""
    monkeypatch.setattr(verify_fixes, "last_resort", lambda case, diagnosis: None)


def test_patch_that_suits_one_input_is_no_fix(copied_answer):
    first = dv.find_first_divergence(*copied_answer, normal(3, 4, seed=1)).first
    assert "add what is missing" not in first.fix.description
    fresh = [normal(3, 4, seed=2)]
    assert np.array_equal(run(first.fix.model, fresh)[0], run(copied_answer[0], fresh)[0])


def test_patch_that_suits_one_input_is_said_to(copied_answer, no_last_resort):
    first = dv.find_first_divergence(*copied_answer, normal(3, 4, seed=1)).first
    assert first.fix is None and "helps this sample, but not all the" in first.explanation


@pytest.mark.parametrize("stop", [None, RuntimeError, OutOfTime])
def test_remedy_is_called_no_help_only_if_it_ran(monkeypatch, stop, no_last_resort):
    def setting(backend):
        if stop:
            raise stop
        return backend

    @cause()
    def idle(case):
        remedies = (Remedy("change nothing", setting=setting),)
        return Diagnosis("weights", Evidence("Idle."), remedies, if_unfixed=" That did not help.")

    monkeypatch.setattr(registry, "CAUSES", (idle,))
    model, _ = mlp()
    broken = change_weight(model, "w1", lambda w: w * 2)
    first = dv.find_first_divergence(model, broken, normal(4, 32), time_limit=600).first
    assert first.fix is None and first.explanation.startswith("Idle.")
    assert ("did not help" in first.explanation) == (stop is None)


def test_patch_that_breaks_a_sample_which_agreed_is_no_fix():
    # Relu and Abs agree on positive values, and where all are negative a Neg passes for the Abs.
    text = "g (float[8] x) => (float[8] y) {{ t = Identity(x)  y = {}(t) }}"
    sides, x = [parse(text.format(op)) for op in ("Abs", "Relu")], np.abs(normal(8))
    fix = dv.find_first_divergence(*sides, samples=[x, -x]).first.fix
    assert "in every sample" in fix.description
    assert all(np.array_equal(run(fix.model, [each])[0], x) for each in (x, -x))


def test_fix_says_so_if_not_every_sample_could_be_kept(monkeypatch):
    monkeypatch.setattr("divergence.budgets.KEPT_SAMPLE_BYTES", 0)
    model, _ = mlp()
    broken = change_weight(model, "w1", lambda w: w * 2)
    fix = dv.find_first_divergence(
        model, broken, samples=[normal(4, 32, seed=n) for n in range(3)]
    ).first.fix
    assert "in 1 of the 3 samples" in fix.description


def test_each_of_two_faults_gets_its_own_cause():
    module, x = dense(nn.Dropout()), torch.randn(6, 8)
    model = change_weight(export(module, x), "after.2.weight", lambda w: w * 1.001)
    report = dv.find_first_divergence(module.train(), model, x)
    found = [(s.module, s.cause) for s in report.suspects]
    assert found == [("block", "training-mode"), ("after.2", "weights")]


def test_flag_that_a_size_decides_is_frozen():
    class Attention(nn.Module):
        def forward(self, new, past):
            keys = torch.cat([past, new], 2)
            causal = bool(new.shape[2] > 1)
            return nn.functional.scaled_dot_product_attention(new, keys, keys, is_causal=causal)

    axes = {"new": {2: "n"}, "past": {2: "p"}}
    example, step = ((torch.randn(1, 2, n, 8), torch.randn(1, 2, 4, 8)) for n in (3, 1))
    model = export(Attention(), example, input_names=list(axes), dynamic_axes=axes)
    first = dv.find_first_divergence(Attention(), model, step).first
    assert (first.cause, first.fix) == ("frozen-value", None) and "is_causal" in first.explanation


class Choosing(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.heads, self.choose = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), choose

    def forward(self, x):
        return self.choose(self.heads, x)


@pytest.mark.parametrize(
    "choose",
    [
        lambda heads, x: heads[int(x.sum(0)[:3].argmax())](x),
        lambda heads, x: heads[0](x) if x[0, 0] > 0 else -heads[0](x),
    ],
)
def test_choice_that_tracing_froze_is_no_wrong_weight_or_missing_op(choose):
    module, x = Choosing(choose).eval(), torch.tensor([[3.0, 1, -2, 0], [1, 0.5, -1, 2]])
    first = dv.find_first_divergence(module, export(module, x), -x).first
    assert (first.cause, first.fix) == ("frozen-value", None)
