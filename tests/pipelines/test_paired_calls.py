"""Which calls belong together, and what is said if none do."""

from functools import partial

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
        left, top = (int(each) + margin for each in corner / corner.max() * 40)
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
    assert "makes it 32x32" in found.explanation and "the two agree" in found.explanation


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


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.mix = nn.Embedding(60, 8), nn.Linear(8, 8)

    def forward(self, input_ids, attention_mask):
        x = self.tokens(input_ids)
        return self.mix(x + (x * attention_mask[..., None]).sum(1, keepdim=True)).tanh()


TEXTS = [
    [1, 5, 6, 7, 2],
    [1, 20, 21, 22, 23, 24, 25, 26, 2],
    [1, 40, 41, 42, 43, 44, 2],
    [1, 50, 51, 2],
]


def embedder(model, *, sorts=False, batch=4, limit=None, uses_mask=True):
    """With `sorts`, it batches the longest texts first, as sentence-transformers does."""

    def embed(texts):
        order = sorted(range(len(texts)), key=lambda at: -len(texts[at]) * sorts)
        vectors = []
        for start in range(0, len(texts), batch):
            rows = [texts[at][:limit] for at in order[start : start + batch]]
            ids = np.int64([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])
            mask = (ids > 0).astype(np.int64)
            weights = mask[..., None] if uses_mask else np.ones((*mask.shape, 1))
            vectors += list((model(ids, mask) * weights).sum(1) / weights.sum(1))
        return np.float32(vectors)[np.argsort(order)]

    return embed


@pytest.fixture
def encoders():
    module, names = Encoder().eval(), ["input_ids", "attention_mask"]
    ids = torch.ones(2, 3, dtype=torch.int64)
    session = session_of(
        module, (ids, ids.clone()), names, axes={each: {0: "rows", 1: "length"} for each in names}
    )
    return partial(eager, module), lambda *arrays: session.run(
        None, dict(zip(names, arrays, strict=True))
    )[0]


def test_rows_in_another_order_are_no_fault(encoders):
    reference = embedder(encoders[0], sorts=True)
    report = dv.find_first_divergence(reference, embedder(encoders[1]), TEXTS)
    assert report.verdict == "match" and report.calls[0].agrees
    found = only_suspect(reference, embedder(encoders[1], uses_mask=False), TEXTS)
    assert found.stage == "outputs" and "padding included" in found.explanation
    found = only_suspect(reference, embedder(encoders[1], limit=6), TEXTS)
    assert found.stage == "inputs" and "truncated to 6" in found.explanation


def test_batches_of_other_items_are_not_paired(encoders):
    reference = embedder(encoders[0], sorts=True, batch=2)
    report = dv.find_first_divergence(
        reference, embedder(encoders[1], batch=2, uses_mask=False), TEXTS
    )
    assert report.verdict == "inconclusive" and "divide the input differently" in report.notes[0]


def test_input_that_a_ranking_picks_is_between_calls():
    def program(first, second, sign):
        return lambda x: second(x[np.argsort(sign * first(x)[:, 0])[:1]])

    x = np.random.default_rng(0).normal(size=(6, 8)).astype(np.float32) * 20
    modules = [partial(eager, dense(seed)[0]) for seed in (0, 1)]
    sessions = [partial(run, dense(seed)[1]) for seed in (0, 1)]
    assert only_suspect(program(*modules, -1), program(*sessions, 1), x).stage == "between-calls"


def test_forward_that_is_called_directly():
    before = nn.Sequential.forward

    def reference(x):
        return dense()[0].forward(torch.from_numpy(x))

    found = only_suspect(reference, partial(run, dense(slope=0.3)[1]), X)
    assert (found.op_type, found.cause) == ("LeakyRelu", "attribute")
    assert nn.Sequential.forward is before


def test_fault_before_calls_that_cannot_be_paired_is_still_found():
    def deployed(x):
        rows = run(dense(slope=0.3)[1], x)
        return np.concatenate([run(dense(1)[1], row[None]) for row in rows])

    report = dv.find_first_divergence(
        lambda x: eager(dense(1)[0], eager(dense()[0], x)), deployed, X
    )
    assert [(each.op_type, each.call) for each in report.suspects] == [("LeakyRelu", 0)]
    assert "have no partner" in report.notes[0]


@pytest.mark.parametrize("last", [nn.Softmax(-1), Op(nn.functional.normalize)])
def test_step_outside_the_file_is_no_fault_beside_a_real_one(last):
    whole = nn.Sequential(*dense()[0], last).eval()

    def deployed(x):
        return last(torch.from_numpy(run(dense(slope=0.12)[1], x)))

    assert only_suspect(partial(eager, whole), deployed, X).op_type == "LeakyRelu"
