"""What people do on a real CUDA device: the user stories, options, fused and quantised models."""

import gc
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from graphs import copy, normal, parse, set_attribute
from modules import Op, UNet, export, vision
from narrowing import narrow
from providers import run_on
from torch import nn
from torch.nn import functional as F

import divergence as dv

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore")]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # the simulated device has no PyTorch
HARMLESS = {"precision", "amplified", "tie"}


def cuda(model, **options):
    return dv.OnnxRuntime(model, "cuda", provider_options=options)


def on_device(module, model, x):
    return dv.find_first_divergence(module.to(DEVICE), cuda(model), x.to(DEVICE))


def is_harmless(report):
    return report.verdict == "match" and {s.cause for s in report.suspects} <= HARMLESS


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    """Its weights are random, and its norms' statistics are measured."""
    import torchvision

    torch.manual_seed(0)
    module, x = torchvision.models.resnet18(), torch.randn(2, 3, 96, 96)
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        module(torch.randn(4, 3, 96, 96))
    path = tmp_path_factory.mktemp("resnet") / "model.onnx"
    onnx.save(export(module.eval(), x, input_names=["x"]), path)
    return module, path, x


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    import transformers

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            config = transformers.BertConfig(
                vocab_size=999,
                hidden_size=256,
                num_hidden_layers=3,
                num_attention_heads=4,
                intermediate_size=1024,
                attn_implementation="eager",
            )
            self.model = transformers.BertModel(config)

        def forward(self, input_ids, attention_mask):
            return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]

    torch.manual_seed(0)
    module, mask = Encoder().eval(), torch.ones(2, 48, dtype=torch.long)
    mask[1, 30:] = 0
    feeds = {"input_ids": torch.randint(999, (2, 48)), "attention_mask": mask}
    axes = {name: {0: "batch", 1: "length"} for name in feeds}
    options = {"input_names": list(feeds), "dynamic_axes": axes, "opset_version": 17}
    path = tmp_path_factory.mktemp("bert") / "model.onnx"
    onnx.save(export(module, tuple(feeds.values()), **options), path)
    return module, path, feeds


def test_module_left_in_training():
    module, x = UNet(nn.BatchNorm2d), torch.rand(1, 3, 32, 32)
    first = on_device(module, export(module, x, opset_version=11), x).first
    assert (first.module, first.cause, bool(first.fix)) == ("down.0.0", "training-mode", True)


def test_tied_scores():
    def best_boxes(features):
        best = F.hardsigmoid(60 * features[:, 0]).flatten(1).topk(16)[1]
        return features.flatten(2).transpose(1, 2).gather(1, best[..., None].expand(-1, -1, 4))

    module = nn.Sequential(nn.Conv2d(3, 4, 3), Op(best_boxes)).eval()
    x = torch.randn(1, 3, 16, 16)
    report = dv.find_first_divergence(module, cuda(export(module, x, opset_version=17)), x)
    assert report.verdict == "match" or (report.first.op_type, report.first.cause) == (
        "TopK",
        "tie",
    )


def test_near_ties_at_a_detectors_size():
    model = parse(
        """g (float[1,16,96,96] x) => (float[1,2000,4] y) {
            logits = Conv(x, w)  scores = Sigmoid(logits)  flat = Flatten(scores)
            top, best = TopK(flat, count)  column = Unsqueeze(best, last)
            spread = Expand(column, shape)  deltas = Conv(x, v)  boxes = Reshape(deltas, rows)
            y = GatherElements<axis=1>(boxes, spread) }""",
        w=normal(3, 16, 1, 1, seed=1, scale=3.5),
        v=normal(12, 16, 1, 1, seed=2, scale=0.25),
        count=np.array([2000]),
        last=np.array([2]),
        shape=np.array([1, 2000, 4]),
        rows=np.array([1, -1, 4]),
    )
    report = dv.find_first_divergence(model, cuda(model), normal(1, 16, 96, 96))
    assert report.verdict == "match" or (
        report.first.op_type == "TopK" and report.first.cause in HARMLESS
    )


def test_dictionary_output():
    module = nn.Sequential(nn.Linear(64, 512), Op(lambda h: {"y": h.relu().sum(1), "features": h}))
    x = 50 * torch.randn(4, 64)
    model = export(module.eval(), x, opset_version=10, output_names=["modelOutput"])
    assert on_device(module, model, x).verdict == "match"


def test_resize_to_one_pixel():
    module = vision(lambda h: h + F.interpolate(h, size=(1, 1), mode="bilinear"))
    x = torch.rand(1, 4, 10, 10)
    model = export(module, x, opset_version=18)
    model, _ = set_attribute(
        model, "Resize", "coordinate_transformation_mode", "pytorch_half_pixel"
    )
    first = on_device(module, model, x).first
    assert (first.op_type, first.cause, bool(first.fix)) == ("Resize", "attribute", True)


def test_export_that_fails():
    module, x = UNet(nn.InstanceNorm2d).eval().to(DEVICE), torch.randn(1, 3, 32, 32).to(DEVICE)
    options = {"dynamo": False, "opset_version": 12}
    assert dv.diagnose_export(module, x, options=options).module == "up.0.0"


@pytest.mark.parametrize(
    "option",
    [{"prefer_nhwc": "1"}, {"cudnn_conv_algo_search": "DEFAULT"}, {"enable_cuda_graph": "1"}],
)
def test_provider_options(resnet, option):
    _, path, x = resnet
    report = dv.find_first_divergence(path, cuda(path, **option), samples=[x, x / 2], thorough=True)
    assert (report.verdict, report.suspects) == ("match", ())


@pytest.mark.parametrize(
    ("option", "words"), [({"gpu_mem_limit": "2000000"}, "memory"), ({"device_id": "7"}, "device")]
)
def test_faults_of_the_machine(resnet, option, words):
    _, path, x = resnet
    with pytest.raises(dv.DivergenceError, match=words):
        dv.find_first_divergence(path, cuda(path, **option), x)


def test_command_line_without_torch(resnet):
    command = [sys.executable, "-m", "divergence", "compare", resnet[1], "--provider", "cuda"]
    assert subprocess.run(command).returncode == 0


def test_recording(resnet, tmp_path):
    _, path, x = resnet
    recording = dv.Recording(path, dv.record(cuda(path), x, tmp_path / "gpu"))
    report = dv.find_first_divergence(path, recording, thorough=True)
    assert (report.verdict, report.suspects) == ("match", ())


def test_device_memory_is_given_back(resnet):
    module, _, x = resnet
    dv.find_first_divergence(module, dv.Eager(module, device=DEVICE), x)
    gc.collect()
    before = torch.cuda.memory_allocated()
    dv.find_first_divergence(module, dv.Eager(module, device=DEVICE), x, thorough=True)
    gc.collect()
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.parametrize("half", [False, True])
def test_fused_transformer(bert, half):
    from onnxruntime.transformers.optimizer import optimize_model

    module, path, feeds = bert
    fused = optimize_model(str(path), "bert", 4, 256, opt_level=0, use_gpu=True)
    if half:
        fused.convert_float_to_float16(keep_io_types=True)
    for reference in (fused.model, module):
        assert is_harmless(
            dv.find_first_divergence(reference, cuda(fused.model), feeds, thorough=True)
        )


def test_static_int8(resnet):
    _, path, x = resnet
    model = narrow("QDQ", onnx.load(path), [{"x": x.numpy()}])
    report = dv.find_first_divergence(model, cuda(model), x)
    assert report.verdict != "inconclusive" and "kernel" not in {s.cause for s in report.suspects}


def test_int4(bert):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    _, path, feeds = bert
    quantiser = MatMulNBitsQuantizer(onnx.load(path), block_size=32)
    quantiser.process()
    model = quantiser.model.model
    assert is_harmless(dv.find_first_divergence(model, cuda(model), feeds, thorough=True))


def test_plan_for_an_overflow():
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = parse(
        """g (float[4,64] x) => (float[4,64] y) {
            loud = MatMul(x, w)  square = Mul(loud, loud)  mean = ReduceMean<axes=[-1]>(square)
            root = Sqrt(mean)  unit = Div(loud, root)  y = MatMul(unit, v) }""",
        opset=17,
        w=normal(64, 64, seed=1, scale=50),
        v=normal(64, 64, seed=2, scale=0.125),
    )
    half, x = convert_float_to_float16(copy(model), keep_io_types=True), normal(4, 64)
    assert dv.find_first_divergence(model, cuda(half), x).first.node == "square"
    plan = dv.plan_precision(model, cuda(half), x, target=0.01)
    np.testing.assert_allclose(
        run_on("cuda", plan.model, [x]), run_on("cuda", model, [x]), atol=0.05
    )
