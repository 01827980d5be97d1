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
