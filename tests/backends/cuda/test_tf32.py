"""TF32 is no fault, hides none, and is named when it changes an answer."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from device_graphs import against_cuda, best_boxes, blamed, small_network
from graphs import change_weight, normal, parse, run

import divergence as dv
from divergence import budgets

pytestmark = [pytest.mark.simulated, pytest.mark.usefixtures("device")]

CUDA = "CUDAExecutionProvider"
OFF = "provider_options={'use_tf32': '0'}"
WEIGHT = normal(64, 1, seed=3, scale=0.125)
NEAR_TIES = {"x": 1 + normal(200, 64) / 20, "boxes": normal(200, 4, seed=2)}


def test_healthy_model_matches_and_says_how_far_tf32_moves_it():
    model, x = small_network()
    report = against_cuda(model, x)
    with_tf32, without = (run(model, [x], providers=[(CUDA, {"use_tf32": n})])[0] for n in (1, 0))
    assert (report.verdict, report.suspects) == ("match", ())
    assert report.outputs["y"].worst == np.abs(with_tf32 - run(model, [x])[0]).max()
    (note,) = report.notes
    assert f"'y' by up to {np.abs(with_tf32 - without).max():.2g}" in note and OFF in note


@pytest.mark.parametrize("op_type", ["MatMul", "Tanh"])
def test_fault_smaller_than_tf32_is_found(device, op_type):
    device.set(wrong_kernel=f"{op_type}:2e-4")
    report = against_cuda(*small_network())
    assert [(s.op_type, s.cause) for s in report.suspects] == [(op_type, "kernel")]
    assert "without TF32. With it, their relative error is" in report.first.fix.description


def test_wrong_fusion_is_found_beside_tf32():
    model = parse(
        """g (float[1,32,64] x) => (float[1,32,64] y) {
            product = MatMul(x, up)  z = Add(product, bias)
            scaled = Div(z, root)  erf = Erf(scaled)  gate = Add(erf, one)
            gated = Mul(z, gate)  gelu = Mul(gated, half)
            y = MatMul(gelu, down)
        }""",
        up=normal(64, 256, seed=1, scale=1 / 16),
        down=normal(256, 64, seed=2, scale=1 / 16),
        bias=np.full(256, -1.6, np.float32),
        **{k: np.float32(v) for k, v in {"root": 2**0.5, "one": 1, "half": 0.5}.items()},
    )
    approximate = {"optimization.enable_gelu_approximation": "1"}
    candidate = dv.OnnxRuntime(model, "cuda", session_options=approximate)
    first = dv.find_first_divergence(model, candidate, normal(1, 32, 64)).first
    assert first.stage == "optimizer" and "GeluApproximation" in first.optimizers


@pytest.mark.parametrize("wrong_kernel", ["", "MatMul:1e-3"])
def test_t4_gets_no_mention_of_tf32(device, wrong_kernel):
    device.set(arch=75, wrong_kernel=wrong_kernel)
    report = against_cuda(*small_network())
    assert report.verdict == ("diverged" if wrong_kernel else "match")
    assert "tf32" not in str(report).lower()


def test_choice_that_tf32_changes(tmp_path):
    model = best_boxes("scores = MatMul(x, w)", w=WEIGHT)
    calm = {**NEAR_TIES, "x": np.arange(200, dtype=np.float32)[:, None] * WEIGHT.T}
    report = against_cuda(model, samples=[calm, NEAR_TIES, calm])
    assert (report.verdict, blamed(report)) == ("diverged", [("best", "amplified")])
    assert (report.sample, report.samples_diverged) == (1, 1)
    assert OFF in report.first.fix.description
    cured = run(model, NEAR_TIES, providers=[(CUDA, {"use_tf32": 0})])[0]
    assert np.array_equal(cured, run(model, NEAR_TIES)[0])
    assert report.first.save_reproducer(tmp_path / "bug").exists()


@pytest.mark.parametrize(
    ("result", "body"),
    [
        ("int64[1,1] y", "y = ArgMax(s)"),
        ("bool[2,1] y", "y = Greater(s, edge)"),
        ("int64[2,n] y", "above = Greater(s, edge) y = NonZero(above)"),
        ("float[2,1] y", "gap = Sub(s, edge) y = Sqrt(gap)"),
        (
            "float[2,1] y",
            """y = If(yes) <else_branch = e () => (float[2,1] same) { same = Identity(s) },
            then_branch = t () => (float[2,1] kept) {
                above = Greater(s, edge) kept = Where(above, s, zero) }>""",
        ),
    ],
    ids=["index", "boolean", "shape", "nan", "branch"],
)
def test_answer_that_tf32_changes(result, body):
    """In float32 the second score is the larger, and above the edge. In TF32 both are 1."""
    constants = {"edge": np.float32(1.00005), "zero": np.float32(0), "yes": np.array(True)}
    model = parse(
        f"g (float[2,1] x) => ({result}) {{ s = MatMul(x, w) {body} }}",
        w=np.ones((1, 1), np.float32),
        **{name: value for name, value in constants.items() if name in body},
    )
    report = against_cuda(model, np.float32([[1.0001], [1.0002]]))
    assert (report.verdict, report.first.cause) == ("diverged", "amplified"), str(report)
    assert report.first.node == ("above" if "above" in body else "y")
    assert OFF in report.first.fix.description


def test_choice_between_nearly_equal_results_is_no_fault():
    model = parse(
        """g (float[512,64] x) => (float[512,64] y) {
            s = MatMul(x, w)  positive = Greater(s, zero)  leak = Mul(s, slope)
            y = Where(positive, s, leak)
        }""",
        w=normal(64, 64, seed=1, scale=0.125),
        zero=np.float32(0),
        slope=np.float32(0.1),
    )
    x = normal(512, 64)
    assert (np.sign(run(model, [x])[0]) != np.sign(run(model, [x], providers=[CUDA])[0])).any()
    assert against_cuda(model, x).verdict == "match"


def test_tolerance_is_about_the_side_as_it_is(device):
    model, x = small_network()
    strict = against_cuda(model, x, rtol=1e-5, atol=1e-5)
    assert (strict.verdict, blamed(strict)) == ("diverged", [("features", "precision")])
    assert OFF in strict.first.fix.description and not strict.outputs["y"].agrees
    assert against_cuda(model, x, atol=0).verdict == "inconclusive"
    device.set(wrong_kernel="Tanh:1e-2")
    assert against_cuda(model, x, atol=0.1).verdict == "match"


@pytest.mark.parametrize(
    ("limit", "words"),
    [({"atol": 1e-5}, "your rtol and atol."), ({"target": 1e-5}, "your target.")],
)
def test_explanation_names_the_limit_that_was_given(limit, words):
    first = against_cuda(*small_network(), **limit).first
    assert first.cause == "precision" and f"past {words}" in first.explanation


def test_conv_that_keeps_tf32_is_not_called_a_wrong_kernel(device):
    device.set(cudnn="keeps_tf32")
    report = against_cuda(*small_network())
    assert blamed(report) == [("features", "precision")]
    assert "NVIDIA_TF32_OVERRIDE=0" in report.first.explanation


def test_session_that_cannot_be_rebuilt_alike_is_not_excused_by_tf32(tmp_path):
    model, x = small_network()
    onnx.save(change_weight(model, "head", lambda w: w * 1.02), path := tmp_path / "model.onnx")
    session = ort.InferenceSession(path, providers=[CUDA])
    onnx.save(model, path)  # the session still holds the old weights
    report = dv.find_first_divergence(path, session, x)
    assert report.verdict == "inconclusive" and "Your session gives other results" in str(report)


def test_samples_run_in_rounds(device, monkeypatch):
    model, x = small_network()
    monkeypatch.setattr(budgets, "ROUND_BYTES", 5 * x.nbytes)
    device.set(wrong_kernel="Tanh:1e-3")

    def refilled():
        buffer = np.empty_like(x)
        for scale in (0, 0, 0, 1, 0):
            yield np.multiply(x, scale, out=buffer)

    report = against_cuda(model, samples=refilled())
    assert (report.sample, report.samples_diverged, report.samples) == (3, 1, 5)
    assert blamed(report) == [("active", "kernel")]


def cancelling():
    """Its second product's terms nearly cancel, so TF32 keeps few of the result's digits."""
    signs = np.resize(np.float32([1, -1]), (64, 1))
    return parse(
        """g (float[8,64] x) => (float[8,4] y) {
            side = MatMul(x, small)  gaps = MatMul(x, w)
            both = Add(gaps, side)  y = Tanh(both) }""",
        small=normal(64, 4, seed=1, scale=1e-5),
        w=signs * np.float32([1, 2, 3, 4]) / 8,
    )


def test_floats_that_tf32_moves_past_ten_tolerances():
    model, x = cancelling(), 100 + normal(8, 64, scale=0.1)
    exact, moved = (run(model, [x], providers=[(CUDA, {"use_tf32": n})])[0] for n in (0, 1))
    assert np.abs(moved - exact).max() > 0.1 * np.abs(exact).max()
    report = against_cuda(model, x)
    assert (report.verdict, blamed(report)) == ("diverged", [("gaps", "precision")])
    assert OFF in report.first.fix.description and "past the 4%" in report.first.explanation
    assert against_cuda(model, x, atol=1).verdict == "match"


def test_choice_in_a_branch_is_named_beside_one_outside():
    model = parse(
        """g (float[2,1] x) => (float[2,1] y, int64[1,1] z) {
            s = MatMul(x, w)  z = ArgMax(s)
            y = If(yes) <else_branch = e () => (float[2,1] same) { same = Identity(s) },
                then_branch = t () => (float[2,1] kept) {
                    above = Greater(s, edge)  kept = Where(above, s, zero) }> }""",
        w=np.ones((1, 1), np.float32),
        edge=np.float32(1.00005),
        zero=np.float32(0),
        yes=np.array(True),
    )
    report = against_cuda(model, np.float32([[1.0001], [1.0002]]))
    assert {s.node for s in report.suspects} == {"above", "z"}
