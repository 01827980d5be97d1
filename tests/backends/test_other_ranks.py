"""A value that the search puts in another's place cannot end the user's process."""

import numpy as np
from graphs import normal, parse

from divergence.backends.ort.backend import PLAIN_CPU
from divergence.backends.ort.worker.pool import workers
from divergence.backends.program import OnnxProgram
from divergence.graph.load import load_model
from divergence.numerics.compare import Failure
from divergence.numerics.fingerprint import Fingerprint


def test_boxes_with_an_axis_too_few():
    text = "g (float[1,2,4,4] x, float[n,4] boxes, int64[n] rows) => (float[n,2,1,1] y)"
    model = load_model(parse(f"{text} {{ y = RoiAlign(x, boxes, rows) }}"))
    feeds = {"x": normal(1, 2, 4, 4), "boxes": np.ones((1, 4), "f"), "rows": np.zeros(1, np.int64)}
    program = OnnxProgram(model, PLAIN_CPU, feeds, ["y"])
    program.fingerprints = {name: Fingerprint.of(value) for name, value in feeds.items()}
    assert program.run(program.ops[0], list(feeds.values()))[0].shape == (1, 2, 1, 1)
    feeds["boxes"] = feeds["boxes"][0]
    with workers():
        assert isinstance(program.run(program.ops[0], list(feeds.values()))[0], Failure)
