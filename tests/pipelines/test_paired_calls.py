"""Which calls belong together, and what is said if none do."""

import numpy as np
import pytest
import torch
from applications import (
    classifier,
    cropped,
    dense,
    eager,
    normalised,
    only_suspect,
    photo,
    session_of,
)
from modules import Op
from torch import nn

import divergence as dv

X = np.random.default_rng(0).normal(size=(3, 8)).astype(np.float32)


def run(session, x):
    return session.run(None, {"x": x})[0]


def test_two_models_in_another_order():
    def reference(x):
        return eager(dense()[0], x) - eager(dense(1)[0], x)

    def deployed(x):
        second = run(dense(1, slope=0.3)[1], x)
        return run(dense()[1], x) - second

    found = only_suspect(reference, deployed, X)
    assert (found.op_type, found.cause, found.call) == ("LeakyRelu", "attribute", 0)
    assert found.fix.is_patch and "test_paired_calls.py" in str(found.source)


def detect_and_classify(detect, classify, margin=0):
    def program(image):
        corner = np.abs(detect(normalised(cropped(image)))[0, :2])
        left, top = (corner / corner.max() * 40).astype(int) + margin
        return classify(normalised(image.crop((left, top, left + 80, top + 80)).resize((40, 40))))

    return program


def test_detector_and_then_classifier():
    modules = [lambda x, seed=seed: eager(classifier(seed)[0], x) for seed in (0, 1)]
    sessions = [lambda x, seed=seed: run(classifier(seed)[1], x) for seed in (0, 1)]
    reference = detect_and_classify(*modules)
    assert (
        dv.find_first_divergence(reference, detect_and_classify(*sessions), photo()).verdict
        == "match"
    )
    found = only_suspect(reference, detect_and_classify(sessions[0], modules[1], margin=4), photo())
    assert (found.stage, found.cause, found.call) == ("between-calls", "handover", 1)
    assert "shifted, by 2 across and 2 down" in found.explanation


def test_second_model_that_is_fed_from_the_sample_alone():
    def reference(x):
        return eager(dense()[0], x) + eager(dense(1)[0], x)

    found = only_suspect(reference, lambda x: run(dense()[1], x) + run(dense(1)[1], x / 255), X)
    assert (found.stage, found.cause, found.call) == ("inputs", "preprocessing", 1)


def test_transforms_are_no_models():
    module, session = dense()

    def reference(x):
        return nn.Softmax(-1)(module(Op(lambda x: x / 2)(torch.from_numpy(x))))

    def deployed(x, factor):
        return torch.from_numpy(run(session, Op(lambda x: x / factor)(x))).softmax(-1)

    report = dv.find_first_divergence(reference, lambda x: deployed(x, 2), X)
    assert (report.verdict, len(report.calls)) == ("match", 1)
    assert only_suspect(reference, lambda x: deployed(x, 3), X).stage == "inputs"


def test_one_module_in_two_files():
    whole = nn.Sequential(dense()[0], dense(1)[0]).eval()
    found = only_suspect(
        lambda x: eager(whole, x), lambda x: run(dense(1, slope=0.3)[1], run(dense()[1], x)), X
    )
    assert (found.op_type, found.cause, found.call) == ("LeakyRelu", "attribute", 1)


def test_session_inside_a_module():
    backbone = Op(lambda x: torch.from_numpy(run(dense(slope=0.3)[1], x.numpy())))
    whole, hybrid = (nn.Sequential(each, dense(1)[0]).eval() for each in (dense()[0], backbone))
    found = only_suspect(lambda x: eager(whole, x), lambda x: eager(hybrid, x), X)
    assert (found.op_type, found.cause, found.call) == ("LeakyRelu", "attribute", 0)


def test_module_that_holds_the_steps_around_its_model():
    whole = nn.Sequential(Op(lambda x: x / 255), dense()[0], nn.Softmax(-1)).eval()
    found = only_suspect(lambda x: eager(whole, x), lambda x: run(dense()[1], x / 255), X)
    assert found.cause == "postprocessing" and "reference applies a softmax" in found.explanation


def test_softmax_in_the_file_and_in_the_other_program_is_no_fault():
    module = dense()[0]
    session = session_of(nn.Sequential(module, nn.Softmax(-1)).eval(), torch.rand(3, 8))

    def reference(x):
        return module(torch.from_numpy(x)).softmax(-1)

    report = dv.find_first_divergence(reference, lambda x: run(session, x), X)
    assert (report.verdict, report.caveats) == ("match", ())
    assert only_suspect(reference, lambda x: run(session, x * 2), X).stage == "inputs"


def test_warm_up_has_no_partner():
    def deployed(x):
        run(dense()[1], np.zeros_like(x))
        return run(dense()[1], x * 1.1)

    assert "scale of 1.1" in only_suspect(lambda x: eager(dense()[0], x), deployed, X).explanation


def test_program_without_a_model():
    report = dv.find_first_divergence(lambda x: eager(dense()[0], x), np.tanh, X)
    assert (report.verdict, report.suspects, report.calls) == ("inconclusive", (), ())
    (note,) = report.notes
    assert "tanh calls no model" in note and "Sequential on [3, 8]" in note and "none" in note


@pytest.mark.parametrize(
    "deployed",
    [
        lambda x: np.concatenate([run(dense(slope=0.3)[1], row[None]) for row in x]),
        lambda x: run(dense(2)[1], run(dense(1)[1], x * 2) * 2),
    ],
)
def test_calls_that_cannot_be_paired_blame_nothing(deployed):
    report = dv.find_first_divergence(lambda x: eager(dense()[0], x), deployed, X)
    print(report)
    assert (report.verdict, report.suspects) == ("inconclusive", ())
    assert (
        "could not be paired" in report.notes[0] and "The candidate's: session" in report.notes[0]
    )


def test_size_that_the_file_does_not_take():
    module = classifier()[0]
    fixed = session_of(module, torch.rand(1, 3, 32, 32))
    found = only_suspect(
        lambda image: eager(module, normalised(image.resize((40, 40)))),
        lambda image: run(fixed, normalised(image.resize((32, 32)))),
        photo(),
    )
    assert "makes it 32x32" in found.explanation and "the models agree" in found.explanation


def test_module_with_hidden_state_is_not_blamed_on_a_node():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.gain = dense()[0], dense(1)[0], 1.0

        def forward(self, x):
            return self.second(self.first(x * self.gain))

    module = Scaled().eval()
    session = session_of(module, torch.rand(3, 8))

    def reference(x):
        module.gain = 2.0
        result, module.gain = eager(module, x), 3.0
        return result

    report = dv.find_first_divergence(reference, lambda x: run(session, x), X)
    assert report.verdict == "inconclusive" and "keeps state" in report.notes[0]
