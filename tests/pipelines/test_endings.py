"""What follows the last call, and the forms that a result may take."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from applications import dense, eager, only_suspect

import divergence as dv

X = np.random.default_rng(0).normal(size=(6, 8)).astype(np.float32) * 4
LABELS = np.array(list("abcdefgh"))


def softmax(y, axis=-1):
    return np.exp(y) / np.exp(y).sum(axis, keepdims=True)


def sigmoid(y):
    return 1 / (1 + np.exp(-y))


def top(scores, count=3):
    return [
        {"label": str(LABELS[at]), "score": float(scores[at])}
        for at in scores.argsort()[::-1][:count]
    ]


def over(y, threshold):
    scores = sigmoid(y[:, 0])
    return {"boxes": y[scores > threshold, 1:5], "scores": scores[scores > threshold]}


def programs(ours, theirs):
    module, session = dense()
    return lambda x: ours(eager(module, x)), lambda x: theirs(session.run(None, {"x": x})[0])


MIDDLE = float(np.median(sigmoid(eager(dense()[0], X)[:, 0])))
MISTAKES = {
    "candidate applies a softmax": (lambda y: y, softmax),
    "reference applies a softmax": (softmax, lambda y: y),
    "candidate applies a sigmoid": (lambda y: y, sigmoid),
    "softmax that the reference does not": (softmax, lambda y: softmax(softmax(y))),
    "takes a sigmoid, and the reference a softmax": (softmax, sigmoid),
    "a softmax over axis 0": (softmax, lambda y: softmax(y, 0)),
    "takes the plain values": (lambda y: top(softmax(y[0])), lambda y: top(y[0])),
    "L2 normalisation": (lambda y: y / np.linalg.norm(y, axis=1, keepdims=True), lambda y: y),
    "threshold on the sigmoid": (lambda y: y > 0, lambda y: sigmoid(y) > 0.6),
    "higher threshold on 'scores'": (lambda y: over(y, 0), lambda y: over(y, MIDDLE)),
    "keeps 0 of the 6": (lambda y: over(y, 0), lambda y: over(y, 1)),
    "keeps 0 of the 3": (lambda y: top(softmax(y[0])), lambda y: []),
    "threshold on their values": (sigmoid, lambda y: np.where(y > 0, sigmoid(y), 0)),
    "another order": (lambda y: top(y[0]), lambda y: top(y[0])[::-1]),
    "positions [1, 0, 3, 2] along axis 1": (lambda y: y[:, :4], lambda y: y[:, [1, 0, 3, 2]]),
    "transposed": (lambda y: y, lambda y: y.T),
    "scale of 100": (
        lambda y: float(softmax(y[0]).max()),
        lambda y: float(softmax(y[0]).max() * 100),
    ),
    "scale of [640, 480]": (lambda y: y[:, :2], lambda y: y[:, :2] * np.float32([640, 480])),
    "scale of 0.8": (lambda y: (y * 200).astype(int), lambda y: (y * 160).astype(int)),
    "a corner and a size": (
        lambda y: y[:, :4],
        lambda y: np.hstack([y[:, :2], y[:, 2:4] - y[:, :2]]),
    ),
    "rounds to 2 decimal places": (lambda y: y, lambda y: y.round(2)),
    "not the top one": (lambda y: y.argmax(1), lambda y: y.argmin(1)),
    "list of labels": (
        lambda y: str(LABELS[y[0].argmax()]),
        lambda y: str(LABELS[y[0].argmax() - 1]),
    ),
    "No usual mistake": (lambda y: y, lambda y: y + y**2),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_mistake_is_named(words):
    found = only_suspect(*programs(*MISTAKES[words]), X)
    assert (found.stage, found.cause, found.node, found.call) == (
        "outputs",
        "postprocessing",
        None,
        0,
    )
    assert words in found.explanation


def test_before_and_after_are_two_suspects():
    reference, deployed = programs(lambda y: y, softmax)
    report = dv.find_first_divergence(reference, lambda x: deployed(x / 255), X)
    assert {each.stage for each in report.suspects} == {"inputs", "outputs"}
    assert report.first.stage == "inputs" and "Another suspect" in str(report)


@dataclass
class Answer:
    label: str
    scores: object


@pytest.mark.parametrize(
    "ours, theirs",
    [
        (torch.from_numpy, lambda y: y.tolist()),
        (lambda y: y, lambda y: [y]),
        (lambda y: y, list),
        (lambda y: (y, "done", None, 3), lambda y: [y, "done", None, np.int32(3)]),
        (lambda y: Answer("a", y), lambda y: {"scores": y, "label": "a"}),
        (lambda y: top(y[0]), lambda y: [tuple(each.values()) for each in top(y[0])]),
        (lambda y: [y[:1], y[:2]], lambda y: (y[:1], y[:2])),
    ],
)
def test_another_way_to_hold_the_same_values_matches(ours, theirs):
    report = dv.find_first_divergence(*programs(ours, theirs), X)
    assert (report.verdict, report.caveats) == ("match", ())


def test_an_item_more_differs_and_a_key_more_is_a_caveat():
    only_suspect(*programs(lambda y: [y[:1], y[:2]], lambda y: [y[:1], y[:2], y[:3]]), X)
    report = dv.find_first_divergence(*programs(lambda y: {"y": y}, lambda y: {"y": y, "ms": 3}), X)
    assert (report.verdict, report.caveats) == ("match", ("only the candidate has output 'ms'",))


def test_same_label_from_other_scores_is_a_match_with_a_warning():
    reference, deployed = programs(*[lambda y: int(y[0].argmax())] * 2)
    with pytest.warns(UserWarning, match="a model call's outputs differ"):
        report = dv.assert_consistent(reference, lambda x: deployed(x * 1.01), X)
    assert report.calls[0].summary == "input 'x' differs"


@pytest.mark.parametrize("is_followed", [False, True])
def test_rounding_of_a_narrow_type_is_a_match(is_followed):
    module, second = dense()[0], dense(1)[0]
    half = copy.deepcopy(module).half()

    def ending(y):
        return (eager(second, y) if is_followed else y).tolist()

    def narrow(x):
        return ending(eager(half, x.astype(np.float16)).astype(np.float32))

    assert np.abs(np.subtract(narrow(X), ending(eager(module, X)))).max() > 1e-4
    dv.assert_consistent(lambda x: ending(eager(module, x)), narrow, X)


@pytest.mark.parametrize("labels", ["ba", "ax", "a"])
def test_scores_under_other_labels_differ(labels):
    sides = [
        lambda y, names=names: dict(zip(names, y[0].tolist(), strict=False))
        for names in ("ab", labels)
    ]
    assert only_suspect(*programs(*sides), X).cause == "postprocessing"


def test_wrong_update_in_a_loop_is_one_fault():
    def denoiser(model, rate):
        def program(x):
            for _ in range(5):
                x = x - np.float32(rate) * model(x)
            return x

        return program

    reference, deployed = programs(lambda y: y, lambda y: y)
    assert only_suspect(denoiser(reference, 0.1), denoiser(deployed, 0.2), X).cause == "handover"


def test_thorough_names_a_fault_that_this_result_does_not_show():
    reference, deployed = programs(*[lambda y: int(y[0].argmax())] * 2)
    report = dv.find_first_divergence(reference, lambda x: deployed(x * 1.01), X, thorough=True)
    assert (report.verdict, report.first.cause, report.first.impact) == (
        "match",
        "preprocessing",
        0,
    )


def test_saturated_scores_are_not_called_rounded():
    sides = (lambda y, scale=scale: softmax(y[0].astype(np.float64) * scale) for scale in (10, 300))
    assert "rounds" not in only_suspect(*programs(*sides), X).explanation


def test_rows_that_share_a_buffer_are_not_called_scaled():
    found = only_suspect(*programs(lambda y: y, lambda y: y[[-1] * len(y)]), X)
    assert "one buffer is reused" in found.explanation
    found = only_suspect(*programs(lambda y: y, lambda y: y[[2] * len(y)]), X)
    assert "No usual mistake" in found.explanation


def test_list_of_lists_of_records_is_named_by_its_outer_index():
    sides = programs(lambda y: [top(y[0]), top(y[1])], lambda y: [top(y[0]), top(y[1] * 2)])
    outputs = dv.find_first_divergence(*sides, X).outputs
    assert [name for name, each in outputs.items() if not each.agrees] == ["1.score"]
    assert list(outputs) == ["0.label", "0.score", "1.label", "1.score"]


def test_calls_that_do_not_pair_are_listed_with_each_shape():
    reference, deployed = programs(lambda y: y, softmax)
    report = dv.find_first_divergence(
        lambda x: np.vstack([reference(x[:4]), reference(x[4:])]), deployed, X
    )
    assert "on [4, 8], [2, 8], 2 times in all" in report.notes[0]


@pytest.mark.parametrize("rows", [1, 6])
def test_small_values_that_differ_beside_large_ones_get_no_false_name(rows):
    def ending(change):
        return lambda y: np.hstack([y[:rows, :4] * 1e5, change(y[:rows, 4:]) * 1e-3])

    found = only_suspect(*programs(ending(lambda y: y), ending(lambda y: y + y**2)), X)
    assert "No usual mistake" in found.explanation
