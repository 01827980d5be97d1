"""Samples, options, bad input and saved reports of two programs."""

import base64
import io
import itertools

import numpy as np
import pytest
from applications import classifier, cropped, dense, eager, normalised, only_suspect, photo
from PIL import Image

import divergence as dv

X = np.random.default_rng(0).normal(size=(2, 8)).astype(np.float32)


def reference(x, gain=1):
    return eager(dense()[0], x * gain)


def deployed(x, gain=1, slope=0.1):
    return dense(slope=slope)[1].run(None, {"x": x * gain})[0]


@pytest.mark.parametrize("sample", [X, (X, 2), {"x": X, "gain": 2}])
def test_tuple_is_spread_and_mapping_gives_keywords(sample):
    report = dv.find_first_divergence(dv.Pipeline(reference, name="training"), deployed, sample)
    assert (report.verdict, report.reference, report.candidate) == ("match", "training", "deployed")


def test_no_sample_and_a_bare_module():
    assert dv.find_first_divergence(lambda: reference(X), lambda: deployed(X)).verdict == "match"
    x = pytest.importorskip("torch").from_numpy(X)
    assert dv.find_first_divergence(dense()[0], lambda x: deployed(x.numpy()), x).verdict == "match"


def test_each_sample_counts():
    def clipped(x):
        return deployed(x.clip(-5, 5))

    report = dv.find_first_divergence(reference, clipped, samples=(X * n for n in (1, 9, 1, 5)))
    assert (report.verdict, report.diverged_at, report.samples) == ("diverged", (1, 3), 4)
    assert (report.sample, report.first.stage) == (1, "inputs")


def test_empty_result_is_a_caveat_only_if_every_sample_has_one():
    sides = [lambda x, count, model=model: model(x)[:count] for model in (reference, deployed)]
    report = dv.find_first_divergence(*sides, samples=[(X, 0), (X, 0)])
    assert report.caveats == ("output 'result' has no elements",)
    assert dv.find_first_divergence(*sides, samples=[(X, 0), (X, 1)]).caveats == ()


def test_tolerance_target_and_selection():
    def nudged(x):
        return deployed(x * 1.001)

    def verdict(candidate=nudged, **options):
        return dv.find_first_divergence(reference, candidate, X, **options).verdict

    assert [verdict(), verdict(atol=0.01), verdict(target=0.01)] == ["diverged", "match", "match"]
    assert verdict(target=1e-6) == "diverged"
    first_row = np.float32([[1], [2]])
    assert verdict(lambda x: deployed(x * first_row), where={"result": [True, False]}) == "match"


def test_part_that_varies_is_named_and_can_be_left_out():
    clock = itertools.count()
    sides = [lambda x, f=f: {"y": f(x), "ms": next(clock)} for f in (reference, deployed)]
    report = dv.find_first_divergence(*sides, X)
    assert {(each.cause, each.op_type) for each in report.suspects} == {
        ("nondeterministic", "output 'ms'")
    }
    assert dv.find_first_divergence(*sides, X, outputs=["y"]).verdict == "match"


def test_thorough_searches_the_models_of_programs_that_agree():
    report = dv.find_first_divergence(reference, deployed, X, thorough=True)
    assert (report.verdict, report.suspects, len(report.figures) > 2) == ("match", (), True)


@pytest.mark.parametrize(
    "sides, sample, words",
    [
        ((reference, "model.onnx"), X, "only be compared with another function"),
        ((reference, dv.Pipeline(3)), X, "only be compared with another function"),
        ((reference, deployed), (X, 1, 2), "A tuple is spread"),
        ((reference, deployed), None, "third argument"),
        ((reference, deployed), iter([X]), "use up"),
        ((print, print), X, "Both programs return None"),
        ((reference, lambda x: object()), X, "cannot be compared"),
    ],
)
def test_bad_input(sides, sample, words):
    with pytest.raises(dv.DivergenceError, match=words):
        dv.find_first_divergence(*sides, sample)


def test_saved_report_has_the_calls_and_both_images(tmp_path):
    module, session = classifier()
    photo().save(path := tmp_path / "photo.png")
    report = dv.find_first_divergence(
        lambda path: eager(module, normalised(cropped(Image.open(path)))),
        lambda path: session.run(None, {"x": normalised(Image.open(path).resize((40, 40)))})[0],
        str(path),
    )
    assert "resizes 210x140 to 40x40 (bicubic" in report.first.explanation
    report.save(tmp_path / "report.json")
    loaded = dv.Report.load(tmp_path / "report.json")
    assert (str(loaded), loaded.calls, loaded.first.call) == (str(report), report.calls, 0)
    assert loaded._repr_html_().count("<img") == 2
    shown = Image.open(io.BytesIO(base64.b64decode(loaded.first.picture.images[0])))
    assert (
        np.corrcoef(np.ravel(shown.split()[0]), np.ravel(cropped(photo()).split()[0]))[0, 1] > 0.999
    )
    np.testing.assert_array_equal(report.first.values().reference, normalised(cropped(photo())))


def test_patch_of_a_model_cures_the_program():
    import onnxruntime as ort

    found = only_suspect(reference, lambda x: deployed(x, slope=0.3), X)
    patched = ort.InferenceSession(found.fix.model.SerializeToString())
    np.testing.assert_allclose(patched.run(None, {"x": X})[0], reference(X), atol=1e-6)
