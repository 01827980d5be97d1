"""A node that varies is the provider's, and nothing else gets the credit for it."""

import numpy as np
import pytest
from device_graphs import against_cuda, blamed, small_network
from graphs import normal, parse, run

pytestmark = [pytest.mark.simulated, pytest.mark.usefixtures("device")]


def check_credit(report):
    assert [(s.stage, s.verdict) for s in report.steps if s.verdict != "match"] == [
        ("provider", "diverged")
    ]
    assert "TF32," not in str(report) and "thread" not in str(report).lower()


@pytest.mark.parametrize("race", ["Tanh", "Tanh:tf32"], ids=["always", "lucky without TF32"])
@pytest.mark.parametrize("size", [0.04, 0.3], ids=["as small as rounding", "large"])
def test_racing_kernel(device, race, size):
    device.set(race=race, wrong_kernel=f":{size}")
    report = against_cuda(*small_network())
    assert blamed(report) == [("active", "nondeterministic")]
    check_credit(report)


def test_repeated_indices_are_the_models_to_mend():
    model = parse(
        """g (float[64,16] x, int64[64,1] at) => (float[6,4] y) {
            rows = MatMul(x, w)  canvas = ScatterND(empty, at, rows)  y = MatMul(canvas, v) }""",
        w=normal(16, 16, seed=1),
        v=normal(16, 4, seed=2),
        empty=np.zeros((6, 16), np.float32),
    )
    feeds = {"x": normal(64, 16), "at": np.arange(64)[:, None] % 5}
    report = against_cuda(model, feeds)
    assert blamed(report) == [("canvas", "unspecified")]
    check_credit(report)
    on_gpu = run(
        report.first.fix.model, feeds, providers=[("CUDAExecutionProvider", {"use_tf32": 0})]
    )
    assert np.allclose(on_gpu, run(model, feeds), atol=1e-4)
