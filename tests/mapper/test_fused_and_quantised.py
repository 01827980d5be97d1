"""Ops that stand for many, and values in another form, are located as themselves."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F
from graphs import change_weight, copy, parse, run, set_attribute
from modules import dense, export
from narrowing import MatMulNBitsQuantizer, narrow, saved
from onnx import helper
from onnxruntime import quantization
from torch import nn

import divergence as dv

BATCH, STEPS, HEADS, SIZE = 2, 6, 4, 16
WIDTH = HEADS * SIZE


class Decoder(nn.Module):
    """One layer with rotary attention, whose keys and values have `shared` heads."""

    def __init__(self, shared):
        super().__init__()
        self.q, self.o, self.up, self.down = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.k, self.v = (nn.Linear(WIDTH, shared * SIZE, bias=False) for _ in range(2))
        self.gain, self.bias = (nn.Parameter(torch.rand(WIDTH) + 0.5) for _ in range(2))
        angles = torch.arange(STEPS)[:, None] * 0.8 ** torch.arange(SIZE // 2)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def rotated(self, x):
        a, b = x.unflatten(-1, (-1, SIZE)).chunk(2, -1)
        cos, sin = self.cos[:, None], self.sin[:, None]
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).transpose(1, 2)

    def forward(self, x):
        q, k = self.rotated(self.q(x)), self.rotated(self.k(x))
        v = self.v(x).unflatten(-1, (-1, SIZE)).transpose(1, 2)
        k, v = (each.repeat_interleave(HEADS // k.shape[1], 1) for each in (k, v))
        causal = torch.full((STEPS, STEPS), -1e9).triu(1)
        mixed = (q @ k.transpose(2, 3) / SIZE**0.5 + causal).softmax(-1) @ v
        x = F.layer_norm(x + self.o(mixed.transpose(1, 2).flatten(2)), [WIDTH], self.gain)
        return self.down(F.gelu(self.up(x) + self.bias))


ATTENTION = {
    4: "a = com.microsoft.MultiHeadAttention<num_heads=4, unidirectional=1>(qr, kr, v)",
    2: """a, pk, pv = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(
        qr, kr, v, , , lengths, total)""",
}


def fused_decoder(shared):
    module = Decoder(shared).eval()
    weights = {f"w{n[:-7]}": w.detach().numpy().T for n, w in module.named_parameters() if "." in n}
    weights |= {n: getattr(module, n).detach().numpy() for n in ("gain", "bias", "cos", "sin")}
    model = parse(
        f"""g (float[{BATCH},{STEPS},{WIDTH}] x) => (float[{BATCH},{STEPS},{WIDTH}] y) {{
        q = MatMul(x, wq)
        k = MatMul(x, wk)
        v = MatMul(x, wv)
        qr = com.microsoft.RotaryEmbedding(q, start, cos, sin)
        kr = com.microsoft.RotaryEmbedding(k, start, cos, sin)
        {ATTENTION[shared]}
        o = MatMul(a, wo)
        n = com.microsoft.SkipLayerNormalization<epsilon=1e-5>(o, x, gain)
        u = MatMul(n, wup)
        g = com.microsoft.BiasGelu(u, bias)
        y = MatMul(g, wdown) }}""",
        start=np.array([0]),
        lengths=np.full(BATCH, STEPS - 1, np.int32),
        total=np.int32(STEPS),
        **weights,
    )
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return module, model, torch.randn(BATCH, STEPS, WIDTH)


@pytest.fixture(
    scope="module", params=[(4, "module"), (4, "file"), (2, "module"), (2, "file")], ids=str
)
def decoder(request):
    torch.manual_seed(0)
    module, model, x = fused_decoder(request.param[0])
    return module if request.param[1] == "module" else export(module, x), model, x


def test_healthy_fusions_are_silent(decoder):
    report = dv.find_first_divergence(*decoder, thorough=True)
    assert (report.verdict, report.suspects, report.unchecked) == ("match", (), ())


@pytest.mark.parametrize(
    ("node", "name", "value"),
    [("kr", "interleaved", 1), ("a", "scale", 1.0), ("n", "epsilon", 0.1)],
)
def test_attribute_of_a_fused_node(decoder, node, name, value):
    reference, model, x = decoder
    (op_type,) = (each.op_type for each in model.graph.node if each.name == node)
    faulty, _ = set_attribute(model, op_type, name, value, which=-1)
    (suspect,) = dv.find_first_divergence(reference, faulty, x).suspects
    assert (suspect.node, suspect.cause) == (node, "attribute")
    assert suspect.stage == ("post-export" if isinstance(reference, nn.Module) else "model")
    expected = reference(x).detach() if isinstance(reference, nn.Module) else run(reference, [x])[0]
    assert np.allclose(run(suspect.fix.model, [x])[0], expected, atol=1e-5)


@pytest.mark.parametrize(("node", "weight"), [("g", "bias"), ("n", "gain")])
def test_weight_of_a_fused_node(decoder, node, weight):
    reference, model, x = decoder
    report = dv.find_first_divergence(reference, change_weight(model, weight, np.flip), x)
    assert [(s.node, s.cause) for s in report.suspects] == [(node, "weights")]


def test_approximation_that_an_optimiser_chose(decoder):
    reference, model, x = decoder
    faster = copy(model)
    next(node for node in faster.graph.node if node.name == "g").op_type = "FastGelu"
    (suspect,) = dv.find_first_divergence(reference, faster, x, thorough=True).suspects
    assert (suspect.node, suspect.cause) == ("g", "rewrite")
    assert "approximation" in suspect.explanation


def convolutions():
    def layer(channels):
        return nn.Conv2d(channels, 16, 3, padding=1), nn.ReLU()

    layers = *layer(3), *layer(16), nn.MaxPool2d(2), *layer(16), *layer(16)
    module = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(64, 5)).eval()
    x = torch.randn(2, 3, 8, 8)
    return module, export(module, x, input_names=["x"]), x


def scrambled(model, op_type, at, which):
    """Return a copy in which one weight has its values in another order, and its node."""
    node = [each for each in model.graph.node if each.op_type == op_type][which]
    return change_weight(model, node.input[at], lambda w: np.roll(w, 37)), node


@pytest.mark.parametrize("against", ["module", "file"])
def test_blocked_layout(tmp_path, against):
    module, plain, x = convolutions()
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fast.onnx"), 4
    ort.InferenceSession(plain.SerializeToString(), options)
    model, reference = onnx.load(tmp_path / "fast.onnx"), module if against == "module" else plain
    if not any("nchwc" in node.domain for node in model.graph.node):
        pytest.skip("this CPU has no blocked layout")
    assert not dv.find_first_divergence(reference, model, x, thorough=True).suspects
    faulty, node = scrambled(model, "Conv", 1, 2)
    (suspect,) = dv.find_first_divergence(reference, faulty, x).suspects
    assert suspect.nodes == (node.name,)
    suspect.save_reproducer(tmp_path / "bug")  # which runs it, on the raw layout


class Once(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.samples = iter([{"x": x.numpy()}])

    def get_next(self):
        return next(self.samples, None)


@pytest.mark.parametrize("against", ["module", "file"])
@pytest.mark.parametrize("which", [0, 2])
def test_operators_that_compute_in_integers(tmp_path, against, which):
    module, plain, x = convolutions()
    kinds = {
        "weight_type": quantization.QuantType.QUInt8,
        "activation_type": quantization.QuantType.QUInt8,
    }
    quantization.quantize_static(
        saved(plain, tmp_path),
        tmp_path / "int8.onnx",
        Once(x),
        quantization.QuantFormat.QOperator,
        **kinds,
    )
    model, reference = onnx.load(tmp_path / "int8.onnx"), module if against == "module" else plain
    healthy = dv.find_first_divergence(reference, model, x)
    assert {suspect.cause for suspect in healthy.suspects} == {"precision"}
    assert [s.op_type for s in healthy.suspects].count("QLinearConv") == 4
    faulty, node = scrambled(model, "QLinearConv", 3, which)
    suspect = dv.find_first_divergence(reference, faulty, x).first
    assert (suspect.node, suspect.cause) == (node.name, "unknown")
    assert [name for name in suspect.nodes if "Conv" in name] == [node.name]
    assert suspect.values().candidate.dtype == np.uint8


@pytest.mark.parametrize("against", ["module", "file"])
@pytest.mark.parametrize("which", [0, 2, 4])
def test_four_bit_weights(against, which):
    module, x = Decoder(4).eval(), torch.randn(BATCH, STEPS, WIDTH)
    plain = export(module, x)
    quantiser = MatMulNBitsQuantizer(copy(plain), block_size=16)
    quantiser.process()
    faulty, node = scrambled(quantiser.model.model, "MatMulNBits", 1, which)
    report = dv.find_first_divergence(module if against == "module" else plain, faulty, x)
    assert max(report.suspects, key=lambda suspect: suspect.error).node == node.name


class Residual(nn.Module):
    """Its first block adds a huge value to a channel that the end drops, as trained LLMs do."""

    def __init__(self):
        super().__init__()
        self.up, self.down = (
            nn.ModuleList(nn.Linear(32, 32, bias=False) for _ in range(3)) for _ in range(2)
        )
        with torch.no_grad():
            self.up[0].weight[0] = 0
            self.up[0].weight[0, 1] = 50
            self.down[0].weight[:, 0] *= 0.05
            self.down[0].weight[0, 0] = 2

    def forward(self, x):
        for up, down in zip(self.up, self.down, strict=True):
            x = x + down(up(x * x.square().mean(-1, keepdim=True).rsqrt()).relu())
        return x[..., 1:]


def test_four_bit_layer_keeps_its_blame_beside_a_huge_channel():
    module, x = Residual().eval(), torch.randn(1, 8, 32)
    x[..., 1] = 4
    suspects = dv.find_first_divergence(module, narrow("int4", export(module, x)), x).suspects
    assert suspects[0].node.startswith("/down.0/MatMul")
    assert {suspect.op_type for suspect in suspects} == {"MatMulNBits"}


def test_complex_values_are_pairs():
    def filtered(x):
        return torch.fft.irfft(torch.fft.rfft(x) * torch.linspace(1, 2, 5), 8)

    module, x = dense(filtered), torch.randn(3, 8)
    model = export(module, x, dynamo=True)
    assert not dv.find_first_divergence(module, model, x, thorough=True).suspects
    name = next(node.name for node in model.graph.node if node.op_type == "DFT")
    weight = next(w.name for w in model.graph.initializer if 5 in w.dims)
    faulty = change_weight(model, weight, lambda w: w * 1.5)
    (suspect,) = dv.find_first_divergence(module, faulty, x).suspects
    assert name not in suspect.nodes
    assert suspect.op_type in ("Mul", "Sub", "Add")


def test_eager_quantisation_one_step_apart():
    from torch.ao import quantization as eager

    layers = [nn.Conv2d(3 if at == 0 else 8, 8, 3, padding=1) for at in range(3)]
    module, x = (
        nn.Sequential(eager.QuantStub(), *layers, eager.DeQuantStub()).eval(),
        torch.randn(1, 3, 24, 24),
    )
    module.qconfig = eager.QConfig(
        eager.MinMaxObserver.with_args(reduce_range=True), eager.default_weight_observer
    )
    with pytest.warns():
        eager.prepare(module, inplace=True)(x)
        eager.convert(module, inplace=True)
    report = dv.find_first_divergence(module, export(module, x), x)
    assert {(s.op_type, s.cause) for s in report.suspects} == {("Conv", "precision")}
    assert "one step" in report.first.explanation
