"""int8 kernels that clip on x86 CPUs without VNNI. On other CPUs, no report may claim it."""

import copy

import numpy as np
import onnxruntime as ort
import pytest
import torch
from modules import export
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static
from test_two_models import Calibration
from torch import nn

import divergence as dv
from divergence.graph.load import load_model
from divergence.graph.unsigned import with_unsigned_weights

EXACT = {"session.x64quantprecision": "1"}


def plain_run(model, x, entries=()):
    options = ort.SessionOptions()
    for key in entries:
        options.add_session_config_entry(key, entries[key])
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, {"x": x})[0]


def quantised(form, path):
    module = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 32)).eval()
    x = torch.randn(2, 8, 64)
    model = export(module, x, input_names=["x"])
    if form == "dynamic":
        quantize_dynamic(copy.deepcopy(model), path)
    else:
        signs = QuantType.QUInt8 if form == "QOperator" else QuantType.QInt8
        options = {"quant_format": QuantFormat[form], "activation_type": signs}
        quantize_static(copy.deepcopy(model), path, Calibration({"x": x.numpy()}), **options)
    return model, x.numpy()


@pytest.mark.parametrize("form", ["dynamic", "QOperator", "QDQ"])
def test_clipping_is_named_exactly_where_a_plain_run_shows_it(form, tmp_path):
    model, x = quantised(form, path := tmp_path / "int8.onnx")
    expected = plain_run(model.SerializeToString(), x)
    usual, exact = (np.linalg.norm(plain_run(path, x, each) - expected) for each in ({}, EXACT))
    report = dv.find_first_divergence(model, path, x)
    assert any("clips" in s.explanation for s in report.suspects) == (exact < usual / 2)
    if exact < usual / 2:
        top = report.suspects[0]
        assert "clips" in top.explanation
        assert "MatMul" in top.op_type
        assert str(EXACT) in top.fix.description


@pytest.mark.parametrize("form", ["dynamic", "QOperator", "QDQ"])
def test_only_rounding_is_left_once_the_setting_is_on(form, tmp_path):
    model, x = quantised(form, path := tmp_path / "int8.onnx")
    side = dv.OnnxRuntime(path, session_options=EXACT)
    report = dv.find_first_divergence(model, side, x, thorough=True)
    assert {(s.stage, s.cause) for s in report.suspects} == {("model", "precision")}
    assert max(s.error for s in report.suspects) < 0.1


@pytest.mark.parametrize("form", ["dynamic", "QOperator"])
def test_unsigned_weights_give_the_exact_result(form, tmp_path):
    _, x = quantised(form, path := tmp_path / "int8.onnx")
    shifted = with_unsigned_weights(original := load_model(path))
    assert shifted is not original
    result = plain_run(shifted.proto().SerializeToString(), x)
    np.testing.assert_allclose(result, plain_run(path, x, EXACT), atol=1e-5)
