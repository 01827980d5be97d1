"""The side is the user's own: every setting is kept, or refused by name."""

import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from graphs import mlp, normal, parse

import divergence as dv
from divergence.backends.ort import failures, provider_options, providers
from divergence.backends.ort.options_object import read_options
from divergence.backends.ort.worker import program
from divergence.errors import CrashError, MachineError

MODEL, FEEDS = mlp()


def against(options):
    return dv.find_first_divergence(MODEL, dv.OnnxRuntime(MODEL, session_options=options), FEEDS)


def test_any_config_entry_is_read():
    options = ort.SessionOptions()
    options.add_session_config_entry("session.dynamic_block_base", "4")
    assert read_options(options)["session.dynamic_block_base"] == "4"
    assert against(options).verdict == "match"


def test_what_cannot_be_read_is_refused():
    options, other = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(normal(32, 32))
    options.add_initializer("w1", other)
    with pytest.raises(dv.DivergenceError, match=r"session_options .* add_initializer"):
        against(options)
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("n", 7)
    with pytest.raises(dv.DivergenceError, match="add_free_dimension_override"):
        against(options)


def test_its_files_are_not_written(tmp_path):
    options, path = ort.SessionOptions(), str(tmp_path / "optimised.onnx")
    options.optimized_model_filepath, options.enable_profiling = path, True
    options.profile_file_prefix = str(tmp_path / "profile")
    assert against(options).verdict == "match" and not list(tmp_path.iterdir())
    assert (options.optimized_model_filepath, options.enable_profiling) == (path, True)


def test_session_with_all_available_providers():
    available = [name for name in ort.get_available_providers() if name != providers.WEBGPU]
    session = ort.InferenceSession(MODEL.SerializeToString(), providers=available)
    assert dv.find_first_divergence(MODEL, session, FEEDS).verdict == "match"


@pytest.mark.parametrize("python", [None, sys.executable])
def test_provider_that_takes_no_node(python):
    with pytest.raises(dv.DivergenceError, match="AzureExecutionProvider took none"):
        dv.find_first_divergence(MODEL, dv.OnnxRuntime(MODEL, "azure", python=python), FEEDS)


def test_session_that_lists_the_cpu_first(webgpu):
    session = ort.InferenceSession(
        MODEL.SerializeToString(), providers=[providers.CPU, providers.WEBGPU]
    )
    with pytest.raises(dv.DivergenceError, match="lists the CPU first"):
        dv.find_first_divergence(MODEL, session, FEEDS)


@pytest.mark.parametrize("kind", [object, "S"])
def test_byte_strings_are_the_same_in_a_worker(kind):
    model = parse("g (string[2] x) => (string[2] y) { y = Identity(x) }")
    there, x = dv.OnnxRuntime(model, python=sys.executable), np.array([b"a", "é".encode()], kind)
    assert dv.find_first_divergence(model, there, x).verdict == "match"


def test_provider_that_only_the_other_interpreter_may_have():
    with pytest.raises(dv.DivergenceError, match="has no ROCMExecutionProvider"):
        dv.find_first_divergence(MODEL, dv.OnnxRuntime(MODEL, "rocm", python=sys.executable), FEEDS)


@pytest.mark.parametrize(
    ("provider", "caches"),
    [
        ("MIGraphX", {"migraphx_load_compiled_model": "1", "migraphx_load_model_name": "m.mxr"}),
        ("MIGraphX", {"migraphx_save_compiled_path": "m.mxr", "migraphx_model_cache_dir": "c"}),
        ("CoreML", {"ModelCacheDirectory": "c"}),
        ("VitisAI", {"cacheDir": "c", "cacheKey": "k"}),
        ("OpenVINO", {"cache_dir": "c"}),
    ],
)
def test_no_part_gets_a_cache(provider, caches, monkeypatch):
    monkeypatch.setenv("ORT_MIGRAPHX_MODEL_CACHE_PATH", "c")
    others = {"device_id": "1", "storageBufferCacheMode": "simple"}
    name = f"{provider}ExecutionProvider"
    kept, blanked = provider_options.for_experiment(name, caches | others, part=True)
    assert kept == others
    assert blanked == ({"ORT_MIGRAPHX_MODEL_CACHE_PATH": ""} if provider == "MIGraphX" else {})


def test_openvino_gets_booleans_as_words():
    given = {"disable_dynamic_shapes": True, "num_streams": 1}
    spelled = provider_options.spelled(providers.OPENVINO, given)
    assert spelled == {"disable_dynamic_shapes": "True", "num_streams": "1"}


def test_codes_of_directml():
    assert isinstance(failures.run_error("DmlExecutionProvider", "Exception 887A0005"), CrashError)
    with pytest.raises(MachineError, match="out of memory"):
        failures.run_error("DmlExecutionProvider", "Exception(1) tid(2) 8007000E")


@pytest.mark.parametrize("suffix", ["onnxtxt", "textproto", "json"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.filterwarnings("ignore")
def test_text_forms(suffix, encoding, tmp_path):
    model = parse("g (float[2] x) => (float[2] y) <float[2] w = {1, 2}> { y = Mul(x, w) }")
    onnx.save(model, path := tmp_path / f"model.{suffix}")
    path.write_text(path.read_text(), encoding, newline="\r\n")
    report = dv.find_first_divergence(model, path, normal(2))
    assert report.verdict == "match"
    with pytest.raises(dv.DivergenceError, match="under test"):
        report.save(path)


def test_ort_format_is_refused_as_what_it_is(tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = path = str(tmp_path / "model.ort")
    ort.InferenceSession(MODEL.SerializeToString(), options)
    with pytest.raises(dv.DivergenceError, match="in ORT format"):
        dv.find_first_divergence(MODEL, path, FEEDS)


def test_cuda_on_a_release_that_cannot_preload(monkeypatch):
    monkeypatch.delattr(ort, "preload_dlls", raising=False)
    monkeypatch.setattr(ort, "get_available_providers", lambda: [providers.CUDA, providers.CPU])
    assert providers.resolve("cuda") == providers.CUDA


def test_our_sessions_never_fall_back():
    session = program.without_fallback(MODEL.SerializeToString(), None)
    session.enable_fallback()
    assert not session._enable_fallback
