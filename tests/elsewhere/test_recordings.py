"""`record` and `Recording`: a run that happened elsewhere."""

import json
import zipfile
from urllib.parse import quote

import numpy as np
import onnx
import pytest
import torch
from graphs import change_weight, mlp, normal, parse, run
from modules import dense, export
from onnx import numpy_helper
from runtimes import runtime
from safetensors.numpy import save_file

import divergence as dv

MODULE = dense(torch.tanh)
FAULTY = "/after/after.0/Gemm"


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory):
    """An export whose names have slashes, its input, and every value of a run with one fault."""
    x = normal(3, 8)
    model = export(MODULE, torch.tensor(x), input_names=["x"], dynamic_axes={"x": {0: "n"}})
    onnx.save(
        promoted := dv.promote_outputs(model), path := tmp_path_factory.mktemp("m") / "m.onnx"
    )
    results = runtime(off=FAULTY)(path)({"x": x})
    return (
        model,
        x,
        {"x": x} | {o.name: v for o, v in zip(promoted.graph.output, results, strict=True)},
    )


def as_test_data(values, path):
    (folder := path / "test_data_set_0").mkdir()
    for at, (name, value) in enumerate(values.items()):
        file = f"output_{at - 1}.pb" if at else "input_0.pb"
        onnx.save_tensor(numpy_helper.from_array(value, name if at > 1 else ""), folder / file)
    return path


def as_raw(spell):
    def save(values, path):
        for name, value in values.items():
            value.tofile(path / f"{spell(name)}.bin")
        (path / "._x.bin").write_bytes(b"\0\5\x16\7")
        return path

    return save


def as_polygraphy(values, path, runners=("trt",)):
    from polygraphy.comparator import IterationResult, RunResults

    results = RunResults()
    for name in runners:
        results.append((name, [IterationResult(dict(values), runner_name=name)]))
    results.save(file := str(path / "outputs.json"))
    return file


FORMATS = {
    "mapping": lambda values, path: {n: torch.tensor(v) for n, v in values.items()},
    "npz": lambda values, path: np.savez_compressed(path / "v.npz", **values) or path / "v.npz",
    "safetensors": lambda v, path: save_file(v, path / "v.safetensors") or path / "v.safetensors",
    "flat": lambda values, path: {n: v if n == "x" else v.ravel() for n, v in values.items()},
    "test data": as_test_data,
    "raw, quoted": as_raw(lambda name: quote(name, safe="")),
    "raw, underscores": as_raw(lambda name: name.replace("/", "_")),
    "polygraphy": as_polygraphy,
}


@pytest.mark.parametrize("form", FORMATS)
def test_what_other_programs_save(elsewhere, form, tmp_path):
    model, _, values = elsewhere
    report = dv.find_first_divergence(MODULE, dv.Recording(model, FORMATS[form](values, tmp_path)))
    assert [(s.node, s.module, s.cause) for s in report.suspects] == [(FAULTY, "after.0", "kernel")]
    assert report.first.values().candidate.shape == (3, 8)


def test_polygraphy_with_several_runners(elsewhere, tmp_path):
    model, _, values = elsewhere
    path = as_polygraphy(values, tmp_path, ("onnxrt", "trt"))
    with pytest.raises(dv.DivergenceError, match=r"\['onnxrt', 'trt'\]. Choose one with runner="):
        dv.find_first_divergence(model, dv.Recording(model, path))
    assert (
        dv.find_first_divergence(model, dv.Recording(model, path, runner="trt")).first.node
        == FAULTY
    )


def test_following_the_advice_leads_from_the_outputs_to_the_node(tmp_path):
    model, feeds = mlp(30)
    names = []
    for verdict, count in (("inconclusive", 0), ("diverged", 10), ("diverged", 1)):
        onnx.save(
            promoted := dv.promote_outputs(model, names), path := tmp_path / f"{len(names)}.onnx"
        )
        results = runtime(off="mm17")(path)(feeds)
        values = {o.name: v for o, v in zip(promoted.graph.output, results, strict=True)}
        report = dv.find_first_divergence(model, dv.Recording(model, values), feeds)
        assert report.verdict == verdict
        assert not count or ("mm17" in report.first.nodes and len(report.first.nodes) <= count + 1)
        text = " ".join([*report.notes, *(s.explanation for s in report.suspects)])
        names += (
            json.loads(text[text.index("[") : text.index("]") + 1].replace("'", '"'))
            if count != 1
            else []
        )


def test_inner_values_without_the_outputs(elsewhere):
    model, x, values = elsewhere
    inner = {n: v for n, v in values.items() if n.startswith("/")} | {"stranger": x}
    report = dv.find_first_divergence(model, dv.Recording(model, inner), x)
    assert report.first.node == FAULTY and any("no value 'stranger'" in n for n in report.notes)


def test_run_of_another_sample_blames_no_kernel():
    model = parse("g (float[4,8] x) => (float[4,8] y) { act = Tanh(x) y = Sin(act) }")
    theirs = np.tanh(normal(4, 8, seed=1))
    recording = dv.Recording(model, {"act": theirs, "y": np.sin(theirs)})
    first = dv.find_first_divergence(model, recording, normal(4, 8)).first
    assert first.cause == "unknown" and "inputs agree" not in first.observation


def test_value_saved_in_another_layout():
    model = parse("g (float[1,3,4,4] x) => (float[1,3,4,4] y) { act = Tanh(x) y = Sin(act) }")
    x = normal(1, 3, 4, 4)
    last = np.tanh(x).transpose(0, 2, 3, 1).reshape(x.shape)
    first = dv.find_first_divergence(
        model, dv.Recording(model, {"x": x, "act": last, "y": np.sin(last)})
    ).first
    assert first.cause == "unknown" and "NHWC" in first.explanation


def test_two_faults_each_have_their_own_share(tmp_path):
    model, feeds = mlp(6)
    other = change_weight(change_weight(model, "w1", lambda w: -w), "b4", lambda w: w * 1.01)
    promoted = dv.promote_outputs(other)
    values = {o.name: v for o, v in zip(promoted.graph.output, run(promoted, feeds), strict=True)}
    report = dv.find_first_divergence(model, dv.Recording(model, values), feeds)
    assert [s.node for s in report.suspects] == ["mm1", "add4"] and report.suspects[1].impact < 0.05


def test_two_recordings_and_either_order(tmp_path):
    model, feeds = mlp()
    good = dv.Recording(model, dv.record(model, feeds, tmp_path / "good.recording"))
    there = dv.CustomRuntime(model, runtime(off="mm1"))
    bad = dv.Recording(model, dv.record(there, feeds, tmp_path / "bad.recording"))
    for sides in ((good, bad), (bad, good), (bad, model)):
        assert [s.node for s in dv.find_first_divergence(*sides).suspects] == ["mm1"]
    assert not dv.find_first_divergence(model, good, thorough=True).suspects


def test_fusion_that_exposing_hides(tmp_path):
    model, feeds = mlp()
    there = dv.CustomRuntime(model, runtime(off="mm1", fused_with="add1"))
    report = dv.find_first_divergence(
        model, dv.Recording(model, dv.record(there, feeds, tmp_path / "all"))
    )
    assert report.verdict == "inconclusive" and any(
        "a fusion is at fault" in n for n in report.notes
    )
    few = dv.record(there, feeds, tmp_path / "few", values=["h1", "h2"])
    assert dv.find_first_divergence(model, dv.Recording(model, few)).first.nodes == (
        "mm1",
        "add1",
        "h2",
    )


def test_record_stores_the_precision(tmp_path):
    model, feeds = mlp(8)
    there = dv.CustomRuntime(model, runtime(narrow="bfloat16"), precision="bfloat16")
    report = dv.find_first_divergence(
        model, dv.Recording(model, dv.record(there, feeds, tmp_path / "r"))
    )
    assert (report.verdict, report.suspects) == ("match", ())


def test_tie_in_a_recording():
    model = parse("g (float[4] x) => (int64 y) { near = Mul(x, x) y = ArgMax<keepdims=0>(near) }")
    x = np.float32([1, 3, 3, 2])
    values = {"x": x, "near": np.float32([1, 9, 9.000001, 4]), "y": np.int64(2)}
    first = dv.find_first_divergence(model, dv.Recording(model, values)).first
    assert (first.node, first.cause) == ("y", "tie")


def test_files_that_are_refused(tmp_path):
    model, feeds = mlp()
    data = dv.record(model, feeds, tmp_path / "whole.recording").read_bytes()
    (tmp_path / "cut.recording").write_bytes(data[: len(data) // 2])
    at = data.rindex(run(model, feeds)[0].tobytes())
    (tmp_path / "flipped.recording").write_bytes(data[:at] + b"?" + data[at + 1 :])
    with zipfile.ZipFile(tmp_path / "newer.recording", "w") as archive:
        archive.writestr(
            "manifest.json", json.dumps({"format": "divergence-recording", "version": 9})
        )
    np.savez(tmp_path / "objects.npz", y=np.array([{}], object))
    np.savez(tmp_path / "unnamed.npz", feeds["x"])
    (tmp_path / "raw").mkdir()
    run(model, feeds)[0][:2].tofile(tmp_path / "raw" / "y.bin")
    expected = {
        "cut.recording": "cut.recording is truncated",
        "flipped.recording": "Cannot read .*flipped.recording",
        "newer.recording": "Upgrade divergence",
        "objects.npz": "can run code",
        "unnamed.npz": "no value that this model computes, only 'arr_0'",
        "raw": "y.bin has 256 bytes",
        "absent": "does not exist",
    }
    for name, words in expected.items():
        with pytest.raises(dv.DivergenceError, match=words):
            dv.find_first_divergence(
                model, dv.Recording(model, tmp_path / name), feeds, thorough=True
            )
    other = change_weight(model, "w2", lambda w: w + 1e-6)
    with pytest.raises(dv.DivergenceError, match=r"whole\.recording is of another model"):
        dv.find_first_divergence(other, dv.Recording(other, tmp_path / "whole.recording"))


def test_calls_that_make_no_sense(tmp_path):
    model, feeds = mlp()
    outputs = dv.Recording(model, {"y": run(model, feeds)[0]})
    onnx.save(model, path := tmp_path / "model.onnx")
    calls = {
        "lacks the input 'x'": lambda: dv.find_first_divergence(model, outputs),
        "of one run": lambda: dv.find_first_divergence(model, outputs, samples=[feeds]),
        "a graph that can be run": lambda: dv.record(MODULE, feeds, tmp_path / "r"),
        "one of the files under test": lambda: dv.record(path, feeds, path),
    }
    for words, call in calls.items():
        with pytest.raises(dv.DivergenceError, match=words):
            call()
