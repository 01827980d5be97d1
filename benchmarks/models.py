"""The benchmark's models, exported once into a cache, each with a faulty twin."""

import os
import tempfile
from pathlib import Path

import onnx
import torch
from onnx import numpy_helper
from torch import nn
from torch.nn import functional as F

from divergence.safety import ignoring_warnings

NAMES = {"resnet50": "ResNet-50", "vit": "ViT", "distilgpt2": "distilgpt2", "unet768": "UNet 768"}
CACHE = Path(os.environ.get("DIVERGENCE_BENCH_CACHE", Path(tempfile.gettempdir(), "dv-bench")))


class First(nn.Module):
    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x):
        return self.model(x, **self.options)[0]


class Norm(nn.Module):
    def forward(self, x):
        variance = x.var((2, 3), keepdim=True, unbiased=False)
        return (x - x.mean((2, 3), keepdim=True)) / (variance + 1e-5).sqrt()


class UNet(nn.Module):
    def __init__(self, down=(16, 32, 64, 64, 64), up=(64, 64, 64, 129)):
        super().__init__()

        def block(before, after):
            return nn.Sequential(Norm(), nn.ReLU(), nn.Conv2d(before, after, 3, padding=1))

        self.stem = nn.Conv2d(3, down[0], 3, padding=1)
        self.down = nn.ModuleList(map(block, down, down[1:]))
        joined = [low + skip for low, skip in zip([down[-1], *up], down[-2::-1], strict=False)]
        self.up = nn.ModuleList(map(block, joined, up))

    def forward(self, x):
        skips = [self.stem(x)]
        for block in self.down:
            skips.append(block(F.avg_pool2d(skips[-1], 2)))
        x = skips.pop()
        for block in self.up:
            skip = skips.pop()
            x = block(torch.cat([F.interpolate(x, skip.shape[2:], mode="bilinear"), skip], 1))
        return x


def build(name):
    """Return a module in eval mode and its input."""
    torch.manual_seed(0)
    if name == "unet768":
        return UNet().eval(), torch.randn(1, 3, 768, 768)
    import transformers

    if name == "distilgpt2":
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        return First(model, use_cache=False).eval(), torch.randint(50_000, (1, 64))
    hub = {"resnet50": "microsoft/resnet-50", "vit": "google/vit-base-patch16-224"}[name]
    model = transformers.AutoModelForImageClassification.from_pretrained(hub)
    return First(model).eval(), torch.randn(1, 3, 224, 224)


def path(name, faulty=False):
    return CACHE / f"{name}{'-faulty' * faulty}.onnx"


def halved(name):
    """Return the path of a model's float16 version, as ONNX Runtime's converter writes it."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    narrow = CACHE / f"{name}-float16.onnx"
    if not narrow.exists():
        onnx.save(convert_float_to_float16(onnx.load(path(name)), keep_io_types=True), narrow)
    return narrow


def export(module, x):
    with ignoring_warnings():
        return torch.onnx.export(module, (x,), opset_version=18, verbose=False)


def plant(model):
    """Scale the weight of the middle Conv, Gemm or MatMul by 1.2; return that node's name."""
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    kinds = ("Conv", "Gemm", "MatMul")
    nodes = [n for n in model.graph.node if n.op_type in kinds and n.input[1] in weights]
    node = nodes[len(nodes) // 2]
    weight = weights[node.input[1]]
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * 1.2, weight.name))
    return node.name


def prepare(name):
    if not path(name, faulty=True).exists():
        CACHE.mkdir(exist_ok=True)
        model = export(*build(name)).model_proto
        onnx.save(model, path(name))
        path(name).with_suffix(".culprit").write_text(plant(model))
        onnx.save(model, path(name, faulty=True))


def culprit(name):
    return path(name).with_suffix(".culprit").read_text()
