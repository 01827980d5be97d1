"""A converter clamps a mask's fill to what float16 holds."""

import numpy as np
import pytest
from graphs import change_weight, copy, normal, parse
from onnxruntime.transformers.float16 import convert_float_to_float16

import divergence as dv

LAYER = """q{n} = MatMul(h{n}, w{n})  keys{n} = Transpose(h{n})  s{n} = MatMul(q{n}, keys{n})
    masked{n} = Add(s{n}, mask)  p{n} = Softmax(masked{n})  a{n} = MatMul(p{n}, h{n})
    r{n} = Add(h{n}, a{n})  h{after} = LayerNormalization(r{n}, gain)
"""
CAUSAL = np.triu(np.full((8, 8), np.finfo(np.float32).min), 1)


def compared(mask, layers):
    body = "".join(LAYER.format(n=n, after=n + 1) for n in range(layers))
    wide = parse(
        f"g (float[8,16] h0) => (float[8,16] h{layers}) {{ {body} }}",
        mask=mask,
        gain=np.ones(16, np.float32),
        **{f"w{n}": normal(16, 16, seed=n + 1, scale=0.04) for n in range(layers)},
    )
    with np.errstate(all="ignore"):
        half = convert_float_to_float16(copy(wide), keep_io_types=True)
    return dv.find_first_divergence(wide, half, normal(8, 16))


@pytest.mark.parametrize("layers", [1, 12])
def test_fill_that_changes_no_result_is_no_fault(layers):
    report = compared(CAUSAL, layers)
    assert report.verdict == "match" and {s.cause for s in report.suspects} <= {"precision"}


def test_fills_that_are_no_longer_told_apart_are_a_fault():
    """In the first row every position is masked, and one of them less than the others."""
    mask = CAUSAL.copy()
    mask[0] = [-1e9] * 7 + [-1e6]
    report = compared(mask, 1)
    assert (report.verdict, report.first.node) == ("diverged", "masked0")
    assert report.first.cause == "precision" and "clamped to" in report.first.explanation


def test_note_on_a_mask_is_not_read_backwards_to_fit():
    model = parse(
        "g (float[2,6,3] x, float[2,1,6] keep) => (float[2,6,3] y) { y = Mul(x, gain) }",
        gain=np.ones((2, 6, 1), np.float32),
    )
    keep = np.ones((2, 1, 6), np.float32)
    keep[0, 0, 4:] = 0
    feeds = {"x": normal(2, 6, 3), "keep": keep}
    at_real_tokens = change_weight(model, "gain", lambda gain: gain + keep.reshape(2, 6, 1))
    assert "where=" not in str(dv.find_first_divergence(model, at_real_tokens, feeds))
    at_padding = change_weight(model, "gain", lambda gain: 2 - keep.reshape(2, 6, 1))
    notes = dv.find_first_divergence(model, at_padding, feeds).notes
    assert any("where={'y': keep != 0}" in note for note in notes)
