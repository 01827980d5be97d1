"""Pretrained models: silent when healthy, and right about a planted fault."""

import random

import numpy as np
import onnx
import pytest
import torch
from graphs import change_weight, run
from modules import export
from runtimes import runtime
from torch import nn

import divergence as dv

pytestmark = pytest.mark.slow

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["The export agrees with the original.", "It does not."]


class First(nn.Module):
    """Calls a Hugging Face model by keyword, and returns its first output."""

    def __init__(self, model, *names, **options):
        super().__init__()
        self.model, self.names, self.options = model, names, options

    def forward(self, *args):
        return self.model(**dict(zip(self.names, args, strict=True)), **self.options)[0]


def load(kind, name, **options):
    import transformers

    return getattr(transformers, kind).from_pretrained(name, **options).eval()


def tokens():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(MINILM)(SENTENCES, padding=True, return_tensors="pt")


def check(module, model, inputs):
    report = dv.find_first_divergence(module, model, inputs, thorough=True)
    assert (report.verdict, report.suspects) == ("match", ())
    assert len(report.unchecked) <= len(model.graph.node) / 10
    stored = {tensor.name for tensor in model.graph.initializer}
    used = [name for node in model.graph.node for name in node.input]
    layers = [
        n
        for n in model.graph.node
        if n.op_type in ("MatMul", "Gemm", "Conv")
        and n.input[1] in stored
        and used.count(n.input[1]) == 1
    ]
    node = random.Random(0).choice(layers)
    report = dv.find_first_divergence(
        module, change_weight(model, node.input[1], lambda w: w * 1.05), inputs
    )
    assert [(s.node, s.cause) for s in report.suspects] == [(node.name, "weights")]
    assert report.first.module and report.first.fix


@pytest.mark.parametrize("dynamo", [False, True])
def test_minilm(dynamo):
    module = First(load("AutoModel", MINILM), "input_ids", "attention_mask").eval()
    args = tokens()["input_ids"], tokens()["attention_mask"]
    check(module, export(module, args, dynamo), args)


def published():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def test_minilm_against_its_published_export():
    check(load("AutoModel", MINILM), onnx.load(published()), tokens())


def fused(tmp_path, name, kind, sizes):
    """Return a model, its export, and that once the transformer optimiser has fused it."""
    from onnxruntime.transformers.optimizer import optimize_model

    names, encoded = ["input_ids", "attention_mask"], tokens()
    model = load("AutoModel", name, attn_implementation="eager", use_cache=False)
    module, inputs = First(model, *names).eval(), tuple(encoded[each] for each in names)
    axes = {each: {0: "batch", 1: "length"} for each in names}
    plain = export(module, inputs, input_names=names, dynamic_axes=axes, opset_version=17)
    onnx.save(plain, path := tmp_path / "plain.onnx")
    return module, path, optimize_model(str(path), kind, *sizes, opt_level=0).model, inputs


@pytest.mark.parametrize(
    ("name", "kind", "sizes"),
    [(MINILM, "bert", (12, 384)), ("distilbert/distilgpt2", "gpt2", (12, 768))],
)
def test_fused_by_the_transformer_optimiser(tmp_path, name, kind, sizes):
    module, plain, model, inputs = fused(tmp_path, name, kind, sizes)
    stored = {tensor.name for tensor in model.graph.initializer}
    by_type = {node.op_type: node for node in model.graph.node if node.domain}
    assert len(by_type) > 1
    for reference in (module, plain):
        report = dv.find_first_divergence(reference, model, inputs, thorough=True)
        assert (report.verdict, report.suspects) == ("match", ())
        for node in by_type.values():
            weight = [each for each in node.input if each in stored][-1]
            faulty = change_weight(model, weight, lambda w: w * 1.2 + 0.01)
            report = dv.find_first_divergence(reference, faulty, inputs)
            assert [(s.node, s.cause) for s in report.suspects] == [(node.name, "weights")]


def test_whisper():
    model = load("WhisperForConditionalGeneration", "openai/whisper-tiny")
    module = First(model, "input_features", "decoder_input_ids", use_cache=False).eval()
    args = torch.randn(1, 80, 3000), torch.tensor([[50258, 50259, 50359, 50363]])
    check(module, export(module, args, dynamo=True), args)


def test_t5():
    # The exporter fails on this model's default attention.
    model = load("T5ForConditionalGeneration", "google-t5/t5-small", attn_implementation="eager")
    module = First(model, "input_ids", "decoder_input_ids", use_cache=False).eval()
    args = torch.randint(30_000, (2, 12)), torch.randint(30_000, (2, 5))
    check(module, export(module, args, dynamo=True), args)


def test_detr():
    module = First(load("DetrForObjectDetection", "facebook/detr-resnet-50"), "pixel_values").eval()
    x = torch.randn(1, 3, 256, 256)
    check(module, export(module, x, dynamo=True), x)


def test_decoding_step_with_a_hugging_face_cache():
    from transformers import DynamicCache

    class Step(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = load("AutoModel", "distilbert/distilgpt2")

        def forward(self, ids, past):
            cache = DynamicCache()
            for at, (key, value) in enumerate(past):
                cache.update(key, value, at)
            result = self.model(ids, past_key_values=cache, use_cache=True)
            return (
                result
                if self.whole
                else (result[0], [(each.keys, each.values) for each in cache.layers])
            )

    module, args = (
        Step().eval(),
        (torch.tensor([[42]]), [tuple(torch.randn(2, 1, 12, 3, 64)) for _ in range(6)]),
    )
    module.whole = False
    model = export(module, args, dynamo=True)
    module.whole = True
    check(module, model, args)


class Decoder(nn.Module):
    """One step of a language model, with its cache as tensors, as exporters write it."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, *past):
        from transformers import DynamicCache

        cache = DynamicCache()
        for at in range(len(past) // 2):
            cache.update(past[2 * at], past[2 * at + 1], at)
        named = {"attention_mask": attention_mask, "position_ids": position_ids}
        return self.model(input_ids, past_key_values=cache, logits_to_keep=1, **named).logits


def test_fault_that_first_shows_at_a_later_step_of_generate():
    model = load("AutoModelForCausalLM", "distilbert/distilgpt2", attn_implementation="eager")
    past = [f"past_key_values.{at}.{part}" for at in range(6) for part in ("key", "value")]
    axes = {"input_ids": {1: "new"}, "attention_mask": {1: "all"}, "position_ids": {1: "new"}}
    axes |= {name: {2: "past"} for name in past}
    ids = torch.tensor([[464, 3290, 318]])
    example = ids, torch.ones(1, 5, dtype=torch.long), torch.tensor([[2, 3, 4]])
    example += tuple(torch.randn(len(past), 1, 12, 2, 64))
    names = {"input_names": list(axes), "output_names": ["logits"], "dynamic_axes": axes}
    exported = export(Decoder(model).eval(), example, **names)
    cut = change_weight(
        exported, "model.transformer.wpe.weight", lambda w: w * (np.arange(1024) < 7)[:, None]
    )

    with dv.capture(model) as calls:
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=7, do_sample=False)
    report = dv.find_first_divergence(model, cut, samples=calls, outputs="logits")

    assert report.diverged_at == (5, 6), str(report)
    assert (report.first.module, report.first.cause) == ("transformer.wpe", "weights")


def test_leaving_the_top_suspects_unquantised_beats_leaving_random_ones(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    source, feeds = tmp_path / "minilm.onnx", {name: v.numpy() for name, v in tokens().items()}
    onnx.save(model := onnx.load(published()), source)
    expected = run(source, feeds)[0]

    def error(excluded):
        quantize_dynamic(source, tmp_path / "q.onnx", nodes_to_exclude=list(excluded))
        return np.linalg.norm(run(tmp_path / "q.onnx", feeds)[0] - expected) / np.linalg.norm(
            expected
        )

    everything = error([])
    report = dv.find_first_divergence(source, tmp_path / "q.onnx", feeds)
    names = {node.name for node in model.graph.node}
    ranked = [name for s in report.suspects if (name := s.node.removesuffix("_quant")) in names]
    top, others = (
        error(ranked[:5]),
        [error(random.Random(seed).sample(ranked, 5)) for seed in range(5)],
    )
    print(
        f"all quantised {everything:.3f}, top five kept {top:.3f}, five random kept "
        f"{np.round(others, 3)}"
    )
    assert top < min(others)


def resnet18():
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), torch.randn(
        1, 3, 224, 224
    )


def minilm():
    return First(load("AutoModel", MINILM), "input_ids").eval(), tokens()["input_ids"]


def faster_rcnn():
    import torchvision

    model = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights=None, weights_backbone=None, num_classes=5
    )
    for layer in model.modules():  # untrained statistics would shrink every activation to zero
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.backbone(model.transform(list(torch.rand(4, 3, 320, 320)))[0].tensors)
    return model.eval(), torch.rand(1, 3, 320, 320)


def batched_nms_without_if(boxes, scores, groups, threshold):
    import torchvision

    apart = boxes + groups[:, None] * (boxes.max() + 1)
    return torchvision.ops.nms(apart, scores, threshold)


@pytest.mark.parametrize("build", [resnet18, minilm, faster_rcnn])
def test_healthy_on_another_provider(build, provider, monkeypatch):
    if provider == "webgpu":  # it gets the If around torchvision's own wrong, in plain runs too
        monkeypatch.setattr("torchvision.ops.boxes.batched_nms", batched_nms_without_if)
    module, x = build()
    model = export(module, x, opset_version=18)
    report = dv.find_first_divergence(model, dv.OnnxRuntime(model, provider), x, thorough=True)
    assert report.verdict != "inconclusive"
    assert {s.cause for s in report.suspects} <= {"tie", "amplified"}


def image():
    """Like a photograph, it has more coarse detail than fine."""
    layers = [
        nn.functional.interpolate(torch.randn(1, 3, n, n), size=224, mode="bicubic") / n**0.5
        for n in (3, 7, 15, 40, 100)
    ]
    return sum(layers) / sum(layers).std()


def resnet50():
    import timm

    return timm.create_model("resnet50.a1_in1k", pretrained=True).eval(), image()


def vit():
    model = load("AutoModelForImageClassification", "google/vit-base-patch16-224")
    return First(model, "pixel_values").eval(), image()


def distilgpt2():
    model = load("AutoModelForCausalLM", "distilbert/distilgpt2")
    return First(model, "input_ids", use_cache=False).eval(), torch.randint(50_000, (1, 32))


# Each with a kernel to spoil, which is still there once the graph is optimised.
ON_CUDA = {resnet50: "MaxPool", vit: "Conv", minilm: "MatMul", distilgpt2: "Gemm"}


@pytest.fixture(scope="module", params=ON_CUDA)
def exported(request, tmp_path_factory):
    torch.manual_seed(0)
    module, x = request.param()
    path = tmp_path_factory.mktemp("model") / "model.onnx"
    onnx.save(export(module, x, dynamo=True, opset_version=18), path)
    return module, x, path, ON_CUDA[request.param]


@pytest.mark.cuda
def test_healthy_on_cuda(exported):
    module, x, path, _ = exported
    for reference in (path, module):
        report = dv.find_first_divergence(reference, dv.OnnxRuntime(path, "cuda"), x)
        assert (report.verdict, report.suspects) == ("match", ()), str(report)


@pytest.mark.cuda
def test_float16_on_cuda_has_no_faulty_kernel(exported):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    _, x, path, _ = exported
    half = convert_float_to_float16(onnx.load(path), keep_io_types=True)
    report = dv.find_first_divergence(half, dv.OnnxRuntime(half, "cuda"), x, thorough=True)
    assert report.figures and "kernel" not in {s.cause for s in report.suspects}, str(report)


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    """ResNet-50's file, an input, and the name of a Conv in its middle."""
    module, x = resnet50()
    model, path = export(module, x), tmp_path_factory.mktemp("resnet") / "model.onnx"
    onnx.save(model, path)
    return path, x, [node.name for node in model.graph.node if node.op_type == "Conv"][26]


@pytest.mark.simulated
@pytest.mark.parametrize("wrong", ["", "MaxPool"])
def test_recorded_with_tf32(resnet, device, tmp_path, wrong):
    path, x, _ = resnet
    device.set(**{"wrong_kernel": f"{wrong}:0.1"} if wrong else {})
    recording = dv.Recording(path, dv.record(dv.OnnxRuntime(path, "cuda"), x, tmp_path / "gpu"))
    report = dv.find_first_divergence(path, recording, thorough=True)
    assert "tf32" in report.environment["candidate"]
    assert [(s.op_type, s.cause) for s in report.suspects] == [(wrong, "kernel")] * bool(wrong)
    assert report.verdict == ("diverged" if wrong else "match"), str(report)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_through_a_runtime_that_computes_in_16_bits(resnet, precision):
    path, x, conv = resnet
    for off in (None, conv):
        there = dv.CustomRuntime(path, runtime(narrow=precision, off=off), precision=precision)
        report = dv.find_first_divergence(path, there, x)
        assert [(s.node, s.cause) for s in report.suspects] == [(off, "kernel")] * bool(off)
        assert report.verdict == ("diverged" if off else "match"), str(report)


@pytest.mark.simulated
def test_kernel_that_is_slightly_off(exported, device):
    _, x, path, op_type = exported
    device.set(wrong_kernel=f"{op_type}:1e-3")
    report = dv.find_first_divergence(path, dv.OnnxRuntime(path, "cuda"), x)
    assert report.verdict == "diverged" and report.first.cause == "kernel", str(report)
    assert {s.op_type for s in report.suspects} == {op_type}, str(report)
