"""Values of any shape and type are explained without an error, and unrelated ones get no name."""

import numpy as np
import pytest
from applications import photo

from divergence.processing.choices import explain_choice
from divergence.processing.inputs import Inputs, explain_input, explain_state
from divergence.processing.pictures.thumbnails import picture_of_values
from divergence.processing.results import Results, explain_result
from divergence.processing.words import describe_gap

SHAPES = [(), (0,), (1,), (5,), (300,), (0, 4), (3, 4), (1, 9), (2, 9), (1, 300), (1, 30, 40)]
SHAPES += [(3, 20, 20), (20, 20, 3), (1, 3, 1, 1), (1, 3, 16, 24), (2, 1, 30, 30), (1, 4, 0, 16)]
TYPES = ["float32", "float32", "float16", "bfloat16", "float64", "int64", "uint8", "bool", "object"]
FILLS = [None, None, None, 0, 1, np.nan, np.inf]


def drawn(draw, shape, dtype):
    values, fill = draw.uniform(0, 100, shape), FILLS[draw.integers(len(FILLS))]
    if fill is not None and ("float" in dtype or np.isfinite(fill)):
        values = np.where(draw.random(shape) < draw.choice([0.3, 1]), fill, values)
    values = np.asarray(values)
    return values.astype(str).astype(object) if dtype == "object" else values.astype(dtype)


@pytest.mark.parametrize("seed", range(4))
def test_no_value_raises(seed):
    draw = np.random.default_rng(seed)
    for _ in range(100):
        shapes = [SHAPES[at] for at in draw.integers(len(SHAPES), size=3)]
        types = [TYPES[at] for at in draw.integers(len(TYPES), size=3)]
        ours = drawn(draw, shapes[0], types[0])
        theirs = drawn(draw, shapes[draw.integers(2)], types[draw.integers(2)])
        output = drawn(draw, shapes[2 * draw.integers(2)], "float32")
        if np.array_equal(ours, theirs):
            continue
        with np.errstate(all="ignore"):
            inputs = Inputs({"x": ours}, {"x": theirs}, photo((60, 40)))
            assert explain_input("x", inputs).words and describe_gap(ours, theirs)
            explain_state("x", inputs)
            explain_result("x", Results(inputs.ours, inputs.theirs, {"y": output}))
            explain_choice(ours, theirs, {"y": (output, output)}, "step 0")
            picture_of_values(ours, theirs)


@pytest.mark.parametrize("shape", [each for each in SHAPES if np.prod(each) > 4])
def test_noise_gets_no_name(shape):
    draw = np.random.default_rng(0)
    for _ in range(5):
        ours, theirs, output = draw.normal(size=(3, *shape)).astype(np.float32)
        assert not explain_input("x", Inputs({"x": ours}, {"x": theirs}, photo((60, 40)))).kind
        assert not explain_result("x", Results({"x": ours}, {"x": theirs}, {"y": output}))


def softmax(scores):
    return np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)


def sigmoid(scores):
    return 1 / (1 + np.exp(-scores))


def explained(ours, theirs, logits):
    ours, theirs = ({"score": each.astype(np.float32)} for each in (ours, theirs))
    named = explain_result("score", Results(ours, theirs, {"logits": logits}))
    return named.words if named else ""


@pytest.mark.parametrize("seed", range(6))
def test_scores_that_occur_in_a_large_output_by_chance_get_no_name(seed):
    logits = np.random.default_rng(seed).normal(-6, 4, (1, 17, 30_000)).astype(np.float32)
    best = np.sort(logits[0].astype(np.float64))[:, ::-1]
    ours = softmax(best[8])[:5]
    assert not explained(ours, softmax(best[7])[:5], logits)
    assert not explained(ours, softmax(best[8] * 1.3)[:5], logits)
    assert "takes the plain values" in explained(ours, best[8, :5], logits)


def test_sigmoid_of_a_whole_large_output_is_named():
    logits = np.random.default_rng(0).normal(size=(1, 300_000, 3)).astype(np.float32)
    words = explained(softmax(logits), sigmoid(logits), logits)
    assert "takes a sigmoid, and the reference a softmax" in words


@pytest.mark.parametrize("count", [1, 5])
def test_sigmoid_of_the_best_among_a_thousand_classes_is_named(count):
    logits = np.random.default_rng(0).normal(size=(1, 1000)).astype(np.float32)
    best = np.sort(logits[0])[::-1]
    assert "takes a sigmoid" in explained(softmax(best)[:count], sigmoid(best)[:count], logits)
