"""timm against OpenCV: a match when healthy, and a planted fault at each stage is named."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from applications import only_suspect, photo
from graphs import change_weight

import divergence as dv

pytestmark = pytest.mark.slow
programs = pytest.importorskip("photo_programs")


@pytest.fixture(scope="module")
def loaded():
    return programs.load()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("photo") / "photo.png"
    photo((640, 480)).save(path)
    return path


@pytest.mark.parametrize("zooms", [False, True])
def test_healthy(loaded, path, zooms):
    sides = programs.with_timm(loaded[0], zooms), programs.with_opencv(loaded[1], zooms=zooms)
    np.testing.assert_allclose(sides[1](path), sides[0](path), atol=1e-5)
    report = dv.assert_consistent(*sides, path)
    assert [each.agrees for each in report.calls] == [True] * (1 + zooms)


@pytest.mark.parametrize(
    "mistake, stage, words",
    [
        ({"resize": programs.cv2.INTER_CUBIC}, "inputs", "candidate resizes without antialiasing"),
        ({"resize": programs.cv2.INTER_AREA}, "inputs", "candidate resizes with the area filter"),
        ({"to_rgb": False}, "inputs", "BGR"),
        ({"zooms": True, "margin": 3}, "between-calls", "shifted, by 6 across"),
        ({"has_softmax": False}, "outputs", "reference applies a softmax"),
    ],
)
def test_mistake_in_the_program(loaded, path, mistake, stage, words):
    reference = programs.with_timm(loaded[0], "zooms" in mistake)
    found = only_suspect(reference, programs.with_opencv(loaded[1], **mistake), path)
    assert found.stage == stage and words in found.explanation
    assert found.source.file == programs.__file__


def test_fault_in_the_model(loaded, path):
    model = onnx.load_from_string(loaded[1]._model_bytes)
    node = [each for each in model.graph.node if each.op_type == "Conv"][7]
    stale = change_weight(model, node.input[1], lambda weight: weight * 1.05)
    deployed = programs.with_opencv(ort.InferenceSession(stale.SerializeToString()))
    found = only_suspect(programs.with_timm(loaded[0]), deployed, path)
    assert (found.stage, found.node, found.cause, found.call) == ("export", node.name, "weights", 0)
