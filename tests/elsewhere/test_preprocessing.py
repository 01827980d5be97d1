"""The model is right, and the application feeds it something else."""

import applications
import numpy as np
import pytest
from applications import classifier, cropped, photo
from graphs import normal, parse, run
from PIL import Image, ImageOps

import divergence as dv

MODEL = parse(
    """g (float[1,3,8,8] x) => (float[1,6] y) {
    conv = Conv(x, w1)
    act = Relu(conv)
    flat = Flatten(act)
    y = MatMul(flat, w2) }""",
    w1=normal(4, 3, 3, 3, seed=1, scale=0.2),
    w2=normal(144, 6, seed=2, scale=0.1),
)
IMAGE = np.random.default_rng(0).random((1, 3, 8, 8), np.float32)
MEAN, DEVIATION = np.reshape([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], (2, 3, 1, 1))


def normalised(x):
    return (x - MEAN) / DEVIATION


SLIPS = {
    "BGR": (IMAGE, IMAGE[:, ::-1]),
    "255 times too large": (IMAGE, IMAGE * 255),
    "HWC": (IMAGE, IMAGE.transpose(0, 2, 3, 1).reshape(IMAGE.shape)),
    "upside down": (IMAGE, IMAGE[:, :, ::-1]),
    "lacks the normalisation by ImageNet": (normalised(IMAGE), IMAGE),
    "once too often": (normalised(IMAGE), normalised(normalised(IMAGE))),
    "BGR for RGB before": (normalised(IMAGE), normalised(IMAGE[:, ::-1])),
    "not divided by 255 before": (normalised(IMAGE), normalised(IMAGE * 255)),
    "0 to 255; and its channels are reversed": (IMAGE, IMAGE[:, ::-1] * 255),
}


def compare(ours, theirs, *, with_inputs, shift=0):
    fed = {"x": np.ascontiguousarray(theirs, np.float32)}
    values = {"y": run(MODEL, fed)[0] + shift, **(fed if with_inputs else {})}
    return dv.find_first_divergence(MODEL, dv.Recording(MODEL, values), ours.astype(np.float32))


@pytest.mark.parametrize("with_inputs", [True, False])
@pytest.mark.parametrize("words", SLIPS)
def test_slip_is_named(words, with_inputs):
    report = compare(*SLIPS[words], with_inputs=with_inputs)
    (suspect,) = report.suspects
    assert (report.verdict, suspect.stage, suspect.cause) == ("diverged", "inputs", "preprocessing")
    assert suspect.node is None and words in suspect.explanation
    np.testing.assert_allclose(suspect.values().candidate, SLIPS[words][1], 1e-4, 1e-4)


def test_none_is_named_unless_it_reproduces_the_outputs():
    assert compare(IMAGE, IMAGE[:, ::-1] ** 2, with_inputs=False).verdict == "inconclusive"
    assert "No usual mistake" in compare(IMAGE, IMAGE**2, with_inputs=True).first.explanation


def test_a_slip_beside_another_resize_is_named_with_its_share():
    resized = 0.9 * IMAGE + 0.1 * np.roll(IMAGE, 1, -1)
    both, alone, unrelated = (
        compare(IMAGE, theirs, with_inputs=True).first.explanation
        for theirs in (resized[:, ::-1], resized, np.random.default_rng(1).random(IMAGE.shape))
    )
    share = 1 - np.linalg.norm(resized - IMAGE) / np.linalg.norm(resized[:, ::-1] - IMAGE)
    assert f"{share:.0%} of that difference" in both and "BGR" in both
    assert alone.startswith("No usual mistake") and unrelated.startswith("No usual mistake")


def test_other_inputs_do_not_hide_a_second_fault(tmp_path):
    report = compare(IMAGE, IMAGE * 255, with_inputs=True, shift=100)
    assert "Even fed that" in report.first.explanation
    report.save(tmp_path / "report.json")
    report.save(tmp_path / "report.html")
    assert str(dv.Report.load(tmp_path / "report.json")) == str(report)


@pytest.mark.parametrize(
    "words, prepare",
    [
        ("stretches", lambda image: image.resize((40, 40), Image.BILINEAR)),
        ("letterboxes", lambda image: ImageOps.pad(image, (40, 40))),
        (
            "shifted, by 2",
            lambda image: image.resize((60, 40), Image.BILINEAR).crop((12, 0, 52, 40)),
        ),
        ("without antialiasing", lambda image: cropped(image, Image.NEAREST)),
    ],
)
def test_resize_is_named_from_the_recorded_input(words, prepare):
    module, session = classifier()
    fed = {"x": applications.normalised(prepare(photo()))}
    recording = dv.Recording(session._model_bytes, {**fed, "y": session.run(None, fed)[0]})
    report = dv.find_first_divergence(module, recording, applications.normalised(cropped(photo())))
    assert words in report.first.explanation and report._repr_html_().count("<img") == 2


@pytest.mark.parametrize(
    "theirs, words",
    [([7, 8, 9, 2], "missing [1] at the start"), ([0, 0, 1, 7, 8, 9, 2], "padding")],
)
def test_tokens_of_another_length(theirs, words):
    model = parse(
        """g (int64[1,n] ids) => (float[1,1,4] y) {
        rows = Gather(table, ids)
        y = ReduceMean<axes=[1]>(rows) }""",
        opset=17,
        table=normal(12, 4),
    )
    fed = {"ids": np.int64([theirs])}
    recording = dv.Recording(model, {**fed, "y": run(model, fed)[0]})
    report = dv.find_first_divergence(model, recording, np.int64([[1, 7, 8, 9, 2]]))
    assert report.first.cause == "preprocessing" and words in report.first.explanation


AFTER = {
    "applies a softmax": lambda y: np.exp(y) / np.exp(y).sum(),
    "applies a sigmoid": lambda y: 1 / (1 + np.exp(-y)),
    "another order": lambda y: np.sort(y)[:, ::-1],
    "scale of 100": lambda y: y * 100,
    "threshold": lambda y: np.where(y > np.median(y), y, 0),
}


@pytest.mark.parametrize("with_inputs", [True, False])
@pytest.mark.parametrize("words", AFTER)
def test_step_after_the_model_is_named(words, with_inputs):
    fed = {"x": IMAGE}
    values = {"y": AFTER[words](run(MODEL, fed)[0]), **(fed if with_inputs else {})}
    (suspect,) = dv.find_first_divergence(MODEL, dv.Recording(MODEL, values), IMAGE).suspects
    assert (suspect.stage, suspect.cause, suspect.node) == ("outputs", "postprocessing", None)
    assert words in suspect.explanation


def test_last_kernel_that_is_off_by_a_factor_is_no_postprocessing():
    flat, y = run(dv.promote_outputs(MODEL, ["flat"]), {"x": IMAGE})[::-1]
    recording = dv.Recording(MODEL, {"x": IMAGE, "flat": flat, "y": y * 2})
    assert dv.find_first_divergence(MODEL, recording).first.op_type == "MatMul"


@pytest.mark.parametrize("with_inputs", [True, False])
def test_a_small_second_fault_is_not_called_rounding(with_inputs):
    first = compare(IMAGE, IMAGE[:, ::-1], with_inputs=with_inputs, shift=3e-4).first
    assert "BGR" in first.explanation and first.estimated
    assert "up to rounding" not in first.explanation
    assert "differ by up to 0.0003" in first.explanation


@pytest.mark.parametrize(("shift", "verdict"), [(0, "match"), (3e-4, "inconclusive")])
def test_outputs_alone_ask_for_inner_values_unless_it_is_rounding(shift, verdict):
    report = compare(IMAGE, IMAGE, with_inputs=True, shift=shift)
    assert report.verdict == verdict
    assert ("promote_outputs" in str(report)) == bool(shift)
