"""`OnnxRuntime(python=...)`: another environment, and another machine over ssh."""

import logging
import re
import subprocess
import sys

import onnx
import psutil
import pytest
from graphs import mlp, normal, offset_norm, parse

import divergence as dv

# Like ssh, this joins its arguments, and another shell splits them again.
SPLIT_AGAIN = ["env", "-i", "/bin/sh", "-c", 'cd / && exec /bin/sh -c "$*"', "remote"]


@pytest.mark.parametrize("prefix", [[], SPLIT_AGAIN], ids=["direct", "split again"])
def test_same_release_matches_and_leaves_nothing(prefix, tmp_path, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text("raise SystemExit('our path reached it')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    model, feeds = mlp()
    there = dv.OnnxRuntime(model, python=[*prefix, sys.executable])
    report = dv.find_first_divergence(model, there, feeds, thorough=True)
    assert (report.verdict, report.suspects, report.unchecked) == ("match", (), ())
    assert (
        report.candidate != report.reference and sys.executable in report.environment["candidate"]
    )
    assert [each.name for each in tmp_path.iterdir()] == ["onnxruntime.py"]
    assert not psutil.Process().children()


@pytest.mark.parametrize("is_huge", [False, True])
def test_weights_cross_once_and_no_file_is_shared(tmp_path, caplog, monkeypatch, is_huge):
    model, _ = mlp(width=256)
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=True)
    monkeypatch.setattr("divergence.graph.model.PROTOBUF_LIMIT", 1000 if is_huge else 2**30)
    there = dv.OnnxRuntime(path, python=sys.executable)
    with caplog.at_level(logging.DEBUG, "divergence"):
        assert (
            dv.find_first_divergence(path, there, normal(4, 256), thorough=True).verdict == "match"
        )
    (sent,) = map(int, re.findall(r"(\d+) bytes were sent", caplog.text))
    assert 1 < sent / (3 * 256 * 256 * 4) < 1.2


@pytest.mark.parametrize(
    ("python", "words"),
    [
        ("/no/such/python", "No such file"),
        (["false"], "exit code 1"),
        ([sys.executable, "-S"], "No module named 'onnxruntime'"),
        (["sh", "-c", "echo 'Permission denied (publickey).' >&2; exit 255"], "publickey"),
        (3, "not usable"),
        ([], "not usable"),
    ],
)
def test_interpreter_that_does_not_work(python, words):
    model, feeds = mlp()
    with pytest.raises(dv.DivergenceError, match=words):
        dv.find_first_divergence(model, dv.OnnxRuntime(model, python=python), feeds)


def test_provider_that_is_not_there():
    model, feeds = mlp()
    with pytest.raises(dv.DivergenceError, match="has no DmlExecutionProvider, only"):
        dv.find_first_divergence(model, dv.OnnxRuntime(model, "dml", python=sys.executable), feeds)


@pytest.mark.slow
def test_kernel_of_an_older_release_over_ssh(ssh, old_python, tmp_path):
    model, feeds = offset_norm()
    report = dv.find_first_divergence(
        model, dv.OnnxRuntime(model, python=[*ssh, old_python]), feeds
    )
    assert [(s.node, s.cause) for s in report.suspects] == [("norm", "kernel")]
    assert "1.17.3" in report.candidate and report.environment["onnxruntime"] in str(report)
    script = report.first.save_reproducer(tmp_path / "bug") / "reproduce.py"
    codes = [subprocess.run([each, script]).returncode for each in (old_python, sys.executable)]
    assert codes == [1, 0]


@pytest.mark.slow
def test_pass_of_an_older_release_is_named_and_its_fix_checked(old_python):
    model = parse(
        """g (float[8,8] x) => (float[8,4] y) {
        act = Tanh(x)
        same = Transpose<perm=[0,1]>(act)
        y = Gemm(same, w) }""",
        opset=17,
        w=normal(8, 4),
    )
    model.ir_version = 9
    first = dv.find_first_divergence(
        model, dv.OnnxRuntime(model, python=old_python), normal(8, 8)
    ).first
    assert (first.stage, first.optimizers) == ("optimizer", ("GemmTransposeFusion",)) and first.fix


@pytest.mark.slow
def test_file_that_is_too_new_for_it(old_python):
    model, feeds = mlp()
    with pytest.raises(dv.DivergenceError, match=r"1\.17\.3\) cannot load.*ir_version"):
        dv.find_first_divergence(model, dv.OnnxRuntime(model, python=old_python), feeds)


@pytest.mark.slow
def test_dropped_link_is_an_error_and_no_suspect(ssh):
    model, feeds = mlp()

    def samples():
        yield feeds
        (server,) = (each for each in psutil.Process().children() if each.name() == "sshd")
        for each in server.children(recursive=True):
            if each.name().startswith("sshd"):
                each.kill()
        yield feeds

    there = dv.OnnxRuntime(model, python=[*ssh, sys.executable])
    with pytest.raises(dv.DivergenceError, match=r"link to `ssh .* was lost"):
        dv.find_first_divergence(model, there, samples=samples())


@pytest.mark.slow
def test_crash_over_ssh_is_blamed_on_its_node(ssh, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, onnxruntime as ort\n"
        "run = ort.InferenceSession.run\n"
        "ort.InferenceSession.run = lambda s, *a: os.abort() if b'Neg' in s._model_bytes "
        "and b'probe' not in s._model_bytes else run(s, *a)\n"
    )
    model, feeds = mlp()
    there = dv.OnnxRuntime(model, python=[*ssh, "env", f"PYTHONPATH={tmp_path}", sys.executable])
    assert [s.node for s in dv.find_first_divergence(model, there, feeds).suspects] == ["y"]


@pytest.mark.slow
def test_older_release_tells_that_a_provider_took_no_node(old_python):
    model, feeds = mlp()
    model.ir_version = 9  # the newest that it reads
    with pytest.raises(dv.DivergenceError, match="AzureExecutionProvider took none"):
        dv.find_first_divergence(model, dv.OnnxRuntime(model, "azure", python=old_python), feeds)
