"""The process that device sessions live in."""

import io
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import psutil
import pytest
from graphs import mlp, normal, parse

import divergence as dv
from divergence.backends.ort import failures
from divergence.backends.ort.session import from_runtime, to_runtime
from divergence.backends.ort.worker import host, pool, process, program
from divergence.bisector.one_graph import node_replay
from divergence.errors import CrashError, RunError
from divergence.graph.load import load_model

VALUES = [
    normal(2, 3).T,
    np.array(True),
    np.zeros((0, 3), np.float16),
    np.array([["é", ""]], object),
    np.arange(-2, 3).astype(ml_dtypes.int4),
    normal(3).astype(ml_dtypes.bfloat16),
    [normal(2), normal(3)],
    [{"cat": 0.25, "dog": 0.75}],
    {3: 0.5},
    None,
]


@pytest.mark.parametrize("value", VALUES, ids=range(len(VALUES)))
def test_value_survives_the_format(value):
    stream, blobs = io.BytesIO(), []
    given = value if isinstance(value, list) else to_runtime(value)
    program.write_message(stream, {"value": program.encode(given, blobs)}, blobs)
    stream.seek(0)
    header, blobs = program.read_message(stream)
    back = from_runtime(program.decode(header["value"], blobs))
    np.testing.assert_equal(back, value)
    assert getattr(back, "dtype", None) == getattr(value, "dtype", None)


def test_pieces_join_to_the_model():
    model, _ = mlp()
    pieces, _ = load_model(model).for_runtime(Path)
    joined = onnx.load_from_string(
        b"".join(p if isinstance(p, bytes) else p.read() for p in pieces)
    )
    by_name = [{tensor.name: tensor for tensor in m.graph.initializer} for m in (model, joined)]
    assert len(pieces) > 1 and by_name[0] == by_name[1] and joined.graph.node == model.graph.node


def test_program_needs_only_numpy_and_the_runtime():
    imported = {
        line.split()[1].split(".")[0]
        for line in map(str.strip, Path(program.__file__).read_text().splitlines())
        if line.startswith(("import ", "from "))
    }
    assert imported - sys.stdlib_module_names == {"numpy", "onnxruntime"}
    assert not imported & {"pickle", "multiprocessing"}


def test_weights_and_results_cross_once(provider, monkeypatch):
    sent, write = [], program.write_message

    def counting(stream, header, blobs, shared=None):
        sent.extend(bytes(blob) for blob in blobs)
        return write(stream, header, blobs, shared)

    monkeypatch.setattr(program, "write_message", counting)
    monkeypatch.setattr("divergence.bisector.one_graph.node_replay._SEGMENT_NODES", 2)
    model, _ = mlp(width=64)
    x = normal(32, 64)
    report = dv.find_first_divergence(model, dv.OnnxRuntime(model, provider), x, thorough=True)
    weights = [tensor.raw_data for tensor in model.graph.initializer if len(tensor.dims) == 2]
    assert report.verdict == "match" and report.sessions > 2
    assert [sum(weight in blob for blob in sent) for weight in weights] == [1, 1, 1]
    assert {blob for blob in sent if len(blob) == x.nbytes} == {x.tobytes()}


def nameless_memory():
    links = Path("/proc/self/fd").iterdir()
    mapped = Path("/proc/self/maps").read_text().count("memfd:divergence")
    return mapped + sum("memfd:divergence" in os.path.realpath(each) for each in links)


@pytest.mark.parametrize("has_memory", [True, False])
def test_values_go_through_shared_memory_if_there_is_any(provider, monkeypatch, has_memory):
    piped, compared, read, write = [], [], program._read, program.write_message
    monkeypatch.setattr(program, "_read", lambda pipe, size: piped.append(size) or read(pipe, size))
    monkeypatch.setattr(program, "write_message", lambda *args: piped.append(write(*args)) or 0)
    measure = node_replay.measure_region

    def measuring(search, region, tensors):
        compared.append(tensors.actual.nbytes)
        return measure(search, region, tensors)

    monkeypatch.setattr(node_replay, "measure_region", measuring)
    if not has_memory:
        monkeypatch.setattr(process, "shared_memory", lambda: None)
    model = parse(
        "g (float[16,8,64,64] x) => (float[16,8,64,64] y) { a = Conv<pads=[1,1,1,1]>(x, w) "
        "b = Relu(a) c = Add(b, x) y = Tanh(c) }",
        w=normal(8, 8, 3, 3, scale=0.1),
    )
    device, x = dv.OnnxRuntime(model, provider), normal(16, 8, 64, 64)
    report = dv.find_first_divergence(model, device, x, thorough=True)
    assert report.verdict == "match" and sum(compared) == 4 * x.nbytes
    assert sum(piped) < 0.01 * sum(compared) if has_memory else sum(piped) > sum(compared)
    assert not nameless_memory()


def test_shared_memory_grows_and_shrinks(monkeypatch):
    monkeypatch.setattr(program, "_KEPT_SHARED_BYTES", 10_000)
    ours = process.shared_memory()
    theirs = program.SharedMemory(os.dup(ours.descriptor))
    for size, writer, reader in [(9, ours, theirs), (50_000, theirs, ours), (5, ours, theirs)]:
        stream, blobs = io.BytesIO(), [os.urandom(size), b"", b"end"]
        assert program.write_message(stream, {}, blobs, writer) < 60
        stream.seek(0)
        assert list(map(bytes, program.read_message(stream, reader)[1])) == blobs
    assert os.fstat(ours.descriptor).st_size == 8
    ours.close()
    theirs.close()


def test_printing_and_stray_files_do_not_disturb_it(provider, tmp_path, monkeypatch, capfd):
    (tmp_path / "json.py").write_text("raise SystemExit('the working folder was imported')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(host, "_BOOTSTRAP", "print('a banner', end='');" + host._BOOTSTRAP)
    monkeypatch.setattr(sys, "path", [each for each in sys.path if each])
    model, feeds = mlp()
    talkative = dv.OnnxRuntime(model, provider, session_options={"log_severity_level": 0})
    report = dv.find_first_divergence(model, talkative, feeds)
    assert report.verdict == "match" and "this process" not in str(report)
    assert capfd.readouterr().out == "" and psutil.Process().children() == []


def test_worker_that_is_killed_is_replaced(provider):
    model, feeds = mlp()

    def samples():
        yield feeds
        psutil.Process().children()[0].kill()
        yield feeds

    report = dv.find_first_divergence(model, dv.OnnxRuntime(model, provider), samples=samples())
    assert (report.verdict, report.samples) == ("match", 2)
    assert any("SIGKILL" in note and "fresh process" in note for note in report.notes)
    assert not nameless_memory()


def test_plugin_that_only_the_caller_has_runs_in_its_process(webgpu, monkeypatch):
    monkeypatch.setattr(pool.providers, "webgpu_library", lambda: None)
    model = parse("g (float16[4] x) => (float16[4] y) { grown = Exp(x) y = Log(grown) }")
    report = dv.find_first_divergence(model, dv.OnnxRuntime(model, webgpu), np.float16([12] * 4))
    assert report.first.node == "grown"
    assert any("WebGpu ran in this process" in note for note in report.notes)


def test_worker_loads_the_cuda_libraries_that_torch_has():
    import torch

    loaded = pool._setup(host.Host("CUDAExecutionProvider"))["libraries"]
    assert any("libcudart" in path for path in loaded) == (torch.version.cuda is not None)


ENDLESS = """
import sys, onnx.parser, divergence as dv
model = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["": 18]>
g (float[2] x) => (float[2] y) { y = Loop("", "", x) <body = b (int64 i, bool c, float[2] v)
    => (bool d, float[2] w) { d = Identity(c) w = Tanh(v) }> }''')
device = dv.OnnxRuntime(model, sys.argv[1])
dv.find_first_divergence(device, device)
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_worker_ends_with_its_caller(provider, ending):
    with subprocess.Popen(
        [sys.executable, "-c", ENDLESS, provider],
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as caller:
        busy = []
        while not busy and caller.poll() is None:
            time.sleep(0.2)
            children = psutil.Process(caller.pid).children()
            busy = [each for each in children if sum(each.cpu_times()[:2]) > 3]
        os.kill(caller.pid, ending)
        assert caller.wait(20) == -ending
    for _ in range(100):
        if not busy[0].is_running() or busy[0].status() == psutil.STATUS_ZOMBIE:
            return
        time.sleep(0.1)
    busy[0].kill()
    pytest.fail("the worker outlived its caller")


def test_unusable_timeout_is_refused(webgpu, monkeypatch):
    monkeypatch.setenv(pool.TIMEOUT_VARIABLE, "soon")
    model, feeds = mlp()
    with pytest.raises(dv.DivergenceError, match="number of seconds"):
        dv.find_first_divergence(model, dv.OnnxRuntime(model, webgpu), feeds)


@pytest.mark.parametrize(
    ("message", "advice"),
    [
        (
            "CUDA failure 35: CUDA driver version is insufficient for CUDA runtime version",
            "Update the driver",
        ),
        ("cudaErrorNoKernelImageForDevice:no kernel image is available for execution", "this GPU"),
        ("CUDA failure 100: no CUDA-capable device is detected ; GPU=-1", "Check nvidia-smi"),
        ("CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED", "Free the device"),
        ("Could not load library libcudnn_ops.so.9. Error: not found", "cuDNN"),
    ],
)
def test_message_of_a_broken_machine(message, advice):
    with pytest.raises(dv.DivergenceError, match=advice):
        failures.run_error("CUDAExecutionProvider", message)


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("Failed to allocate memory for requested buffer of size 18446744073709551360", RunError),
        ("CUDA failure 701: too many resources requested for launch", RunError),
        ("CUDA error cudaErrorMisalignedAddress:misaligned address", CrashError),
    ],
)
def test_message_of_a_faulty_node(message, kind):
    node = (
        "Non-zero status code returned while running Add node. Name:'OutOfMemory' Status Message: "
    )
    assert type(failures.run_error("CUDAExecutionProvider", node + message)) is kind
