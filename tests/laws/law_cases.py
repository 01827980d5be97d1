"""Strategies and plain judges that the laws share. Nothing here calls the library."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from graphs import normal, parse, run
from hypothesis import strategies as st

WIDTH = 8
SEVERITY = {"match": 0, "inconclusive": 1, "diverged": 2}
METRICS = ["rms", "cosine", "kl", "top1"]
ONNX_TYPES = {"float16": "float16", "float32": "float", "float64": "double"}
# Every supported ONNX Runtime has these in each of those types.
ACTIVATIONS = {"Tanh": torch.tanh, "Sigmoid": torch.sigmoid, "Relu": torch.relu, "Sin": torch.sin}

seeds = st.integers(0, 2**16)


@dataclass(frozen=True)
class Fault:
    """A mistake in one layer. `size` is its relative size, where its kind has one."""

    layer: int
    kind: str
    size: float = 0.5


@dataclass(frozen=True)
class Layer:
    """`activation(source @ weight + bias)`, where `source` names an input or an earlier layer."""

    source: str
    activation: str
    seed: int

    @property
    def weight(self):
        return normal(WIDTH, WIDTH, seed=self.seed, scale=WIDTH**-0.5)

    @property
    def bias(self):
        return normal(WIDTH, seed=self.seed + 1, scale=0.3)


@dataclass(frozen=True)
class Network:
    """A tree of layers, which can be built as a graph or as a module.

    Its inputs are `x` and `z`. The output `total` is the sum of those and of every layer, so each
    fault and each NaN reaches it. The output `last` is the last layer, negated.
    """

    layers: tuple[Layer, ...]
    faults: tuple[Fault, ...] = ()

    def with_faults(self, *faults):
        return replace(self, faults=(*self.faults, *faults))

    def graph(self, dtype="float32"):
        lines, weights = [], {}
        for at, layer in enumerate(self.layers):
            faults = {fault.kind: fault.size for fault in self.faults if fault.layer == at}
            weights[f"w{at}"] = layer.weight.astype(float) * (1 + faults.get("weight", 0))
            weights[f"b{at}"] = layer.bias.astype(float) + faults.get("bias", 0)
            if "NaN" in faults:
                weights[f"b{at}"][0] = np.nan
            activation = "Neg" if "activation" in faults else layer.activation

            lines.append(f"product{at} = MatMul({layer.source}, w{at})")
            lines.append(f"biased{at} = Add(product{at}, b{at})")
            if "extra op" in faults:
                weights[f"factor{at}"] = np.array(1 + faults["extra op"])
                lines.append(f"scaled{at} = Mul(biased{at}, factor{at})")
                lines.append(f"h{at} = {activation}(scaled{at})")
            else:
                lines.append(f"h{at} = {activation}(biased{at})")

        results = [f"h{at}" for at in range(len(self.layers))]
        lines.append(f"total = Sum(x, z, {', '.join(results)})")
        lines.append(f"last = Neg({results[-1]})")
        tensor = f"{ONNX_TYPES[dtype]}[batch,length,{WIDTH}]"
        signature = f"g ({tensor} x, {tensor} z) => ({tensor} total, {tensor} last)"
        stored = {name: value.astype(dtype) for name, value in weights.items()}
        return parse(f"{signature} {{ {' '.join(lines)} }}", **stored)

    def module(self):
        assert not self.faults, "only graphs have faults"
        return Tree(self.layers).eval()


class Dense(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.source = layer.source
        self.activation = ACTIVATIONS[layer.activation]
        self.weight = torch.nn.Parameter(torch.from_numpy(layer.weight))
        self.bias = torch.nn.Parameter(torch.from_numpy(layer.bias))

    def forward(self, x):
        return self.activation(x @ self.weight + self.bias)


class Tree(torch.nn.Module):
    """A network as a module that TorchScript can compile. `gain` is an argument to pass by name."""

    def __init__(self, layers):
        super().__init__()
        self.layers = torch.nn.ModuleList(Dense(layer) for layer in layers)

    def forward(self, x, z, gain: float = 1.0):
        values = {"x": x, "z": z}
        total = x + z
        result = x
        for at, layer in enumerate(self.layers):
            result = layer(values[layer.source])
            values[f"h{at}"] = result
            total = total + result
        return {"total": total * gain, "last": -result}


@st.composite
def networks(draw):
    sources, layers = ["x", "z"], []
    for at in range(draw(st.integers(2, 4))):
        source = draw(st.sampled_from(sources[::-1]))  # the simplest network is a chain
        activation = draw(st.sampled_from(list(ACTIVATIONS)))
        # No two layers have the same weights, which would make them interchangeable.
        layers.append(Layer(source, activation, seed=100 * draw(seeds) + 2 * at))
        sources.append(f"h{at}")
    return Network(tuple(layers))


def faults_in(network, kinds=("weight", "bias", "activation", "extra op"), sizes=(0.5, 0.05)):
    layers = st.integers(0, len(network.layers) - 1)
    return st.builds(Fault, layers, st.sampled_from(kinds), st.sampled_from(sizes))


@st.composite
def pairs(draw, min_faults=0, max_faults=2):
    """Draw a network, and a copy of it with faults in different layers."""
    network = draw(networks())
    count = draw(st.sampled_from([1, 1, *range(min_faults, max_faults + 1)]))
    faults = st.lists(
        faults_in(network), min_size=count, max_size=count, unique_by=lambda fault: fault.layer
    )
    return network, network.with_faults(*draw(faults))


@st.composite
def samples(draw, dtype="float32"):
    shape = (draw(st.integers(2, 3)), draw(st.integers(3, 5)), WIDTH)
    x, z = normal(2, *shape, seed=draw(seeds)).astype(dtype)
    return {"x": x, "z": z}


def as_tensors(sample):
    return {name: torch.from_numpy(value) for name, value in sample.items()}


def plain_gap(reference, candidate, sample):
    """Return the largest gap between two graphs' outputs over their rms; infinite for a NaN."""
    gaps = []
    for expected, actual in zip(run(reference, sample), run(candidate, sample), strict=True):
        expected, actual = expected.astype(float), actual.astype(float)
        gaps.append(np.abs(actual - expected).max() / np.sqrt(np.mean(expected**2)))
    return np.nan_to_num(np.max(gaps), nan=np.inf, posinf=np.inf)


def plain_metric(metric, expected, actual):
    """Return a metric of one output, as `docs/reference/precision.md` defines it."""
    expected, actual = np.asarray(expected, float), np.asarray(actual, float)
    if metric == "rms":
        return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    if metric == "cosine":
        lengths = np.linalg.norm(expected) * np.linalg.norm(actual)
        return 1 - np.sum(expected * actual) / lengths
    if metric == "top1":
        return np.mean(expected.argmax(-1) != actual.argmax(-1))
    log_p = expected - np.logaddexp.reduce(expected, axis=-1, keepdims=True)
    log_q = actual - np.logaddexp.reduce(actual, axis=-1, keepdims=True)
    return np.mean(np.sum(np.exp(log_p) * (log_p - log_q), axis=-1))


def plain_score(metric, reference, candidate, sample):
    """Return a metric of two graphs' worst output."""
    outputs = zip(run(reference, sample), run(candidate, sample), strict=True)
    return max(plain_metric(metric, expected, actual) for expected, actual in outputs)


def about(expected):
    """Allow for the rounding of a figure that was computed in float32, or in another order."""
    if isinstance(expected, dict):
        return {key: about(value) for key, value in expected.items()}
    if isinstance(expected, float):
        return pytest.approx(expected, rel=1e-3, abs=1e-6, nan_ok=True)
    return expected


def claims(report, original_names=None):
    """Return what a report claims, without its wording, to compare with `about`.

    `original_names` maps the report's names of nodes and outputs to those that the result uses.
    """

    def original(name):
        return original_names[name] if original_names else name

    found = {
        "verdict": report.verdict,
        "score": report.score,
        "diverged at": list(report.diverged_at),
        "caveats": len(report.caveats),
        "unchecked": len(report.unchecked),
        "first": original(report.first.node) if report.first else None,
    }
    for name, output in report.outputs.items():
        for field in ("agrees", "error", "worst"):
            found[f"output {original(name)}: {field}"] = getattr(output, field)
    for suspect in report.suspects:
        prefix = f"suspect {original(suspect.node)}"
        for field in ("op_type", "stage", "cause", "error", "impact"):
            found[f"{prefix}: {field}"] = getattr(suspect, field)
        found[f"{prefix}: group"] = sorted(map(original, suspect.nodes))
        found[f"{prefix}: has a fix"] = suspect.fix is not None
    return found


def blamed(report):
    """Return the names of all nodes that are suspects or in a suspect's group."""
    return {name for suspect in report.suspects for name in (suspect.node, *suspect.nodes)}
