"""Exploring, and rows of a batch, where a side is on the CUDA provider."""

import os

import numpy as np
import pytest
import torch
from graphs import normal, parse
from modules import dense, export

import divergence as dv

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore")]

LAYER = """g (float[n,64] x) => (float[n,64] y) {{
    h = MatMul(x, w) t = Tanh(h) y = Softmax<axis={}>(t)
}}"""


def layer(axis=1):
    return parse(LAYER.format(axis), w=normal(64, 64, scale=0.1))


def test_a_frozen_size_is_found_and_tf32_is_not():
    module, x = dense(lambda x: x / 2 if x.shape[0] > 20 else x), torch.randn(3, 8)
    model = export(module, x, input_names=["x"], dynamic_axes={"x": {0: "batch"}})
    report = dv.find_first_divergence(module, dv.OnnxRuntime(model, "cuda"), x, explore=True)
    assert (report.first.cause, len(report.inputs["x"])) == ("frozen-value", 21)


@pytest.mark.simulated
@pytest.mark.parametrize("reference", ["cpu", "cuda"])
def test_a_healthy_model_passes_in_few_sessions(device, reference):
    model = layer()
    sides = dv.OnnxRuntime(model, reference, optimize=False), dv.OnnxRuntime(model, "cuda")
    report = dv.assert_consistent(*sides, {"x": normal(2, 64)})
    ours = [each for each in device.sessions() if each["process"] != os.getpid()]
    whole = [each for each in ours if "Tanh" in each["kernels"] and len(each["kernels"]) > 2]
    assert report.samples > 4 and len(whole) <= (6 if reference == "cuda" else 3)
    assert not any("Tanh" in kernels for each in whole for kernels in each["beside"])


@pytest.mark.simulated
def test_a_kernel_that_is_wrong_only_at_another_size():
    text = "g (float16[3,n] x) => (float16[3,1] y) { y = ReduceMean(x, axes) }"
    model = parse(text, axes=np.array([1]))
    x = (0.1 + normal(3, 40_000, scale=0.1)).astype(np.float16)
    report = dv.find_first_divergence(model, dv.OnnxRuntime(model, "cuda"), {"x": x}, explore=True)
    assert report.first.cause == "kernel" and "from 65505 along 'n'" in report.explored


@pytest.mark.parametrize("axis", [0, 1])
def test_rows_of_a_batch(axis):
    side = dv.OnnxRuntime(layer(axis), "cuda")
    report = dv.find_first_divergence(dv.RowByRow(side), side, {"x": normal(4, 64)})
    assert [(each.node, each.cause) for each in report.suspects] == [("y", "batch")] * (1 - axis)
