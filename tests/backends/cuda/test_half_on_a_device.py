"""float16 on CUDA: sums that overflow, and recurrent ops that round at every step."""

import numpy as np
import pytest
import torch
from device_graphs import against_cuda, blamed
from graphs import normal, parse
from modules import HandWrittenInstanceNorm, UNet, export
from onnxruntime.transformers.float16 import convert_float_to_float16
from providers import gap, left_to_cpu, run_on

import divergence as dv

pytestmark = pytest.mark.cuda


def test_unet_in_float16_gets_one_patch():
    module, x = UNet(lambda _: HandWrittenInstanceNorm()).eval(), torch.randn(1, 3, 256, 256)
    half = convert_float_to_float16(export(module, x, opset_version=18), keep_io_types=True)
    expected = [module(x).detach().numpy()]
    assert gap(expected, run_on("cuda", half, [x.numpy()])) > 1
    first = dv.find_first_divergence(module, dv.OnnxRuntime(half, "cuda"), x).first
    assert (first.op_type, first.cause) == ("ReduceMean", "kernel")
    assert "past float16's range" in first.explanation
    assert gap(expected, run_on("cuda", first.fix.model, [x.numpy()])) < 1e-2
    assert left_to_cpu("cuda", first.fix.model) == left_to_cpu("cuda", half)


def slow_gru():
    """Its update gate is nearly shut, so the state carries each step's rounding a long way."""
    bias = np.zeros((1, 192), np.float16)
    bias[0, :32] = 7
    model = parse(
        """g (float16[400,2,32] x) => (float16[400,1,2,32] y) {
            y = GRU<hidden_size=32, linear_before_reset=1>(x, w, r, b, "", first) }""",
        w=normal(1, 96, 32, seed=1, scale=0.1).astype(np.float16),
        r=normal(1, 96, 32, seed=2, scale=0.1).astype(np.float16),
        b=bias,
        first=normal(1, 2, 32, seed=3).astype(np.float16),
    )
    return model, normal(400, 2, 32).astype(np.float16)


def test_recurrent_op_is_allowed_the_rounding_of_its_steps():
    report = against_cuda(*slow_gru(), thorough=True)
    assert (report.verdict, report.suspects) == ("match", ())
    assert report.outputs["y"].error > 8 * np.finfo(np.float16).eps


@pytest.mark.simulated
def test_wrong_recurrent_kernel_is_still_found(device):
    device.set(wrong_kernel="GRU:0.3")
    assert blamed(against_cuda(*slow_gru())) == [("y", "kernel")]


@pytest.mark.simulated
def test_chaotic_recurrent_op_that_is_wrong_at_once_is_not_excused(device):
    model = parse(
        "g (float16[300,2,8] x) => (float16[300,1,2,32] y) { y = RNN<hidden_size=32>(x, w, r) }",
        w=normal(1, 32, 8, seed=1, scale=0.3).astype(np.float16),
        r=normal(1, 32, 32, seed=2, scale=0.4).astype(np.float16),
    )
    x = normal(300, 2, 8).astype(np.float16)
    assert blamed(against_cuda(model, x)) == [("y", "precision")]
    device.set(wrong_kernel="RNN")
    first = against_cuda(model, x).first
    assert first.cause == "kernel" and not first.fix.is_patch


@pytest.mark.simulated
def test_size_from_which_a_mean_fails_is_named_and_is_the_reproducers(tmp_path):
    model = parse(
        "g (float16[3,n] x) => (float16[3,1] y) { y = ReduceMean(x, axes) }", axes=np.array([1])
    )
    first = against_cuda(model, (0.1 + normal(3, 100_000, scale=0.1)).astype(np.float16)).first
    assert "these: a size of 65505 or more along axis 1" in first.explanation
    assert np.load(first.save_reproducer(tmp_path / "bug") / "data.npz")["input_0"].shape == (
        1,
        65505,
    )
