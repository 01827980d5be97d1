"""How causes are registered, tried and worded."""

import importlib
import logging
import pkgutil

import pytest
from graphs import change_weight, mlp

import divergence as dv
from divergence import causes
from divergence.causes import registry
from divergence.causes.cause import AN_EXPORT, Cause, Diagnosis, cause
from divergence.causes.messages import Evidence


@pytest.fixture
def diagnose():
    model, feeds = mlp()
    broken = change_weight(model, "w1", lambda w: w * 2)
    return lambda: dv.find_first_divergence(model, broken, feeds).first


def test_every_cause_is_registered_once():
    modules = pkgutil.walk_packages(causes.__path__, "divergence.causes.")
    members = [
        each for found in modules for each in vars(importlib.import_module(found.name)).values()
    ]
    written = {each.name for each in members if isinstance(each, Cause)}
    assert sorted(each.name for each in registry.CAUSES) == sorted(written)


def test_first_cause_to_succeed_wins_and_its_evidence_is_worded(diagnose, monkeypatch):
    @cause()
    def doubled(case):
        ratio = float((case.tensors.actual / case.tensors.expected).mean())
        clause = Evidence("{ratio:show} times {baseline}'s", ratio=ratio)
        return Diagnosis(
            "weights", Evidence("{Subject} gives {what}{more}.", what=clause, more=None)
        )

    monkeypatch.setattr(registry, "CAUSES", (doubled, *registry.CAUSES))
    assert diagnose().explanation == "The candidate gives 2 times the reference's."


def test_cause_that_does_not_apply_is_not_run(diagnose, monkeypatch):
    monkeypatch.setattr(registry, "CAUSES", (cause(AN_EXPORT)(lambda case: 1 / 0),))
    assert (
        diagnose().explanation == "No experiment explained the difference. "
        "The reference runs MatMul, and the candidate runs MatMul."
    )


def test_experiment_that_raises_costs_neither_the_suspect_nor_its_fix(diagnose, monkeypatch):
    @cause()
    def broken(case):
        raise ValueError("a {mistake}")

    monkeypatch.setattr(registry, "CAUSES", (broken, registry.CAUSES[-1]))
    first = diagnose()
    assert (first.node, first.cause) == ("mm1", "unknown")
    assert first.fix.description.startswith("use the reference's own MatMul")
    assert first.explanation.endswith("The broken probe failed: a {mistake}.")


def test_log_shows_each_stage_session_and_cause(diagnose, caplog):
    with caplog.at_level(logging.DEBUG, "divergence"):
        diagnose()
    for words in (
        "session on ONNX Runtime (CPU): a whole model of 11 nodes",
        "cause frozen_branch on 'mm1': does not apply: this is not the export stage",
        "cause precision on 'mm1': ruled out",
        "cause weights on 'mm1': 'w1' differs from the reference's w1",
        "-> ONNX Runtime (CPU, unoptimised)): diverged, 1 finding(s)",
    ):
        assert words in caplog.text
