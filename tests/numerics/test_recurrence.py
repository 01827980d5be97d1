"""The stepwise recurrent ops give what the runtime's give."""

import numpy as np
import pytest
from graphs import normal, parse, run

from divergence.graph.load import load_model
from divergence.numerics.recurrence import run_stepwise


@pytest.mark.parametrize(
    ("op_type", "gates", "settings"),
    [
        ("LSTM", 4, 'direction="bidirectional"'),
        ("GRU", 3, 'direction="reverse"'),
        ("GRU", 3, "linear_before_reset=1"),
        ("RNN", 1, 'activations=["Relu"]'),
    ],
)
def test_without_rounding(op_type, gates, settings):
    ways = 1 + ("bidirectional" in settings)
    weights = {
        "w": normal(ways, gates * 4, 5, seed=1),
        "r": normal(ways, gates * 4, 4, seed=2, scale=0.5),
        "b": normal(ways, gates * 8, seed=3),
        "lengths": np.int32([6, 2, 4]),
        "first": normal(ways, 3, 4, seed=4),
    }
    model = parse(
        f"""g (float[6,3,5] x) => (float[6,{ways},3,4] y, float[{ways},3,4] last) {{
            y, last = {op_type}<hidden_size=4, {settings}>(x, w, r, b, lengths, first) }}""",
        **weights,
    )
    x, attributes = normal(6, 3, 5), load_model(model).nodes[0].attributes
    results = run_stepwise(op_type, attributes, [x, *weights.values()], np.asarray)
    for expected, actual in zip(run(model, [x]), results, strict=False):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)
