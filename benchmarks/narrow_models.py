"""Pretrained models that miss a target once they are quantised or halved, with real samples."""

import inspect
import io
import textwrap
from dataclasses import dataclass, field
from statistics import fmean

import models
import numpy as np
import onnx
import onnxruntime as ort
import onnxslim
import torch
import transformers
from narrowing import narrow

from divergence.graph.load import load_model
from divergence.numerics.metrics import measure
from divergence.rewriter.stored_results import with_every_result_stored

PHOTOS = "astronaut chelsea coffee rocket immunohistochemistry hubble_deep_field retina".split()  # noqa: SIM905
SEEN = 16  # samples; as many again are kept from every tool


@dataclass
class Job:
    title: str
    model: onnx.ModelProto
    form: str
    samples: list
    metric: str
    target: float
    options: dict = field(default_factory=dict)

    def __post_init__(self):
        self.seen, self.unseen = self.samples[:SEEN], self.samples[SEEN:]
        session, self._made = load(self.model), {}
        self._exact = {id(each): session.run(None, each)[0] for each in self.samples}

    def narrow(self, keep=(), form=None):
        """Run the real quantiser or converter. Every tool starts from its first result."""
        if keep or not self._made:
            self._made[bool(keep)] = narrow(
                form or self.form, self.model, self.seen, keep, **self.options
            )
        return self._made[bool(keep)]

    def score(self, keep, samples, form=None):
        session = load(self.narrow(keep, form))
        results = ((self._exact[id(each)], session.run(None, each)[0]) for each in samples)
        return fmean(measure(self.metric, *pair) for pair in results)


def load(model):
    options = ort.SessionOptions()
    options.log_severity_level = 3
    if (read := load_model(model)).has_16bit_floats:  # round as a GPU does; the CPU would not
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        model = with_every_result_stored(read).proto()
    return ort.InferenceSession(model.SerializeToString(), options)


def export(module, x, axes=None):
    """The TorchScript exporter names nodes after modules, as most published files do."""
    file, options = io.BytesIO(), {"input_names": ["x"], "dynamic_axes": axes and {"x": axes}}
    torch.onnx.export(module.eval(), (x,), file, dynamo=False, opset_version=18, **options)
    return onnx.load_from_string(file.getvalue())


def prose():
    """English that every Python has."""
    modules = "argparse", "difflib", "heapq", "pickletools", "decimal", "doctest", "statistics"
    return " ".join(" ".join(inspect.getdoc(__import__(name)).split()) for name in modules)


def sentences(hub):
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub)
    lines = textwrap.wrap(prose(), 160)[: 2 * SEEN]
    order = np.random.default_rng(0).permutation(len(lines))
    return [{"x": tokenizer(lines[at], return_tensors="np").input_ids} for at in order]


def crops(hub):
    from skimage import data

    processor, draw = transformers.AutoImageProcessor.from_pretrained(hub), np.random.default_rng(0)
    for at in range(2 * SEEN):
        photo = getattr(data, PHOTOS[at % len(PHOTOS)])()
        side = int(min(photo.shape[:2]) * draw.uniform(0.6, 1))
        top, left = (draw.integers(size - side + 1) for size in photo.shape[:2])
        crop = photo[top : top + side, left : left + side].copy()
        yield {"x": processor(crop, return_tensors="pt").pixel_values.numpy()}


def resnet50():
    model = export(*models.build("resnet50"))
    samples = list(crops("microsoft/resnet-50"))
    return Job("ResNet-50, static int8", model, "QDQ", samples, "cosine", 0.005)


def minilm():
    samples = sentences(hub := "sentence-transformers/all-MiniLM-L6-v2")
    module = models.First(transformers.AutoModel.from_pretrained(hub))
    model = export(module, torch.from_numpy(samples[0]["x"]), {1: "length"})
    return Job("MiniLM, dynamic int8", model, "dynamic", samples, "cosine", 0.02)


def t5():
    """The converter mistypes a Cast to float. At a fixed length they are all folded away."""
    hub, options = "google/flan-t5-small", {"attn_implementation": "eager"}
    module = models.First(transformers.T5EncoderModel.from_pretrained(hub, **options)).eval()
    samples = [{"x": each["x"][:, :24]} for each in sentences(hub)]
    model = onnxslim.slim(export(module, torch.from_numpy(samples[0]["x"])))
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:  # nor can it keep one reader of a shared constant in float32
        for at, name in enumerate(node.input):
            if name in stored:
                model.graph.initializer.append(stored[name])
                node.input[at] = model.graph.initializer[-1].name = f"{node.name}/{at}"
    del model.graph.initializer[: len(stored)], model.graph.value_info[:]
    return Job("Flan-T5's encoder, float16", model, "float16", samples, "rms", 0.01)


JOBS = {"resnet50": resnet50, "minilm": minilm, "t5": t5}


class Logits(models.First):
    def forward(self, x):
        return self.model(x, torch.ones_like(x), use_cache=False).logits


def smol_lm(text):
    """Return the module, its export, and the first 64 tokens of a text."""
    hub = "HuggingFaceTB/SmolLM2-135M-Instruct"
    options = {"attn_implementation": "eager", "dtype": torch.float32}
    module = Logits(transformers.AutoModelForCausalLM.from_pretrained(hub, **options))
    ids = transformers.AutoTokenizer.from_pretrained(hub)(text, return_tensors="pt").input_ids
    return module, export(module, ids[:, :64]), {"x": ids[:, :64].numpy()}


def harm_of_each_layer(model, small, feeds, exact):
    """Each layer's int4 weights, as ONNX Runtime reads them, are fed to the float model in turn."""
    packed = {tensor.name: tensor for tensor in small.graph.initializer}
    plain = {node.name: node for node in model.graph.node}
    layers = {n.name.removesuffix("_Q4"): n for n in small.graph.node if n.op_type == "MatMulNBits"}
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for weight in (stored[plain[name].input[1]] for name in layers):
        model.graph.input.append(onnx.helper.make_tensor_value_info(weight.name, 1, weight.dims))
    session, harms = load(model), {}
    for name, node in layers.items():
        ends = [
            onnx.helper.make_tensor_value_info(n, 1, None) for n in (node.input[0], *node.output)
        ]
        graph = onnx.helper.make_graph(
            [node], "", ends[:1], ends[1:], map(packed.get, node.input[1:])
        )
        graph.name, weight = name, stored[plain[name].input[1]]
        alone = onnx.helper.make_model(graph, opset_imports=small.opset_import, ir_version=10)
        (rounded,) = load(alone).run(None, {node.input[0]: np.eye(weight.dims[0], dtype="f")})
        harms[name] = measure("kl", exact, session.run(None, feeds | {weight.name: rounded})[0])
    return harms
