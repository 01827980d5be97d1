"""A module on a device gets the report that it gets on the CPU, and its values stay there."""

import copy

import ml_dtypes
import numpy as np
import pytest
import torch
from counting_device import BYTES, DEVICE
from graphs import change_weight, normal
from modules import export
from torch import nn

import divergence as dv
from divergence.numerics.compare import compare
from divergence.pytorch.handles import held
from divergence.pytorch.tensors import to_torch
from divergence.search.noise import _moved


class Block(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.register_buffer("mask", torch.full((48, 48), -torch.inf).triu(1))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        x = x + (q @ k.transpose(1, 2) / 8 + self.mask).softmax(-1) @ v
        return x + self.down(self.up(x).relu_())


def transformer():
    layers = [Block() for _ in range(48)]
    return nn.Sequential(*layers, nn.Linear(16, 4)), torch.randn(64, 48, 16), "5.qkv"


def convolutions():
    layers = [nn.Conv2d(3, 16, 3, padding=1)]
    for _ in range(64):
        layers += nn.Conv2d(16, 16, 3, padding=1), nn.InstanceNorm2d(16), nn.Tanh()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1)), torch.randn(16, 3, 32, 32), "61"


def on_device(module):
    return copy.deepcopy(module)._apply(lambda tensor: tensor.to(DEVICE))


def summary(report):
    suspects = [(each.node, each.module, each.cause, bool(each.fix)) for each in report.suspects]
    return report.verdict, suspects, report.unchecked


def diagnose(module, other, x, **options):
    """Return the report with the module on the device, and the share of its values that left it."""
    there, x = on_device(module), x.to(DEVICE)
    BYTES.clear()
    with torch.no_grad():
        there(x)
    made = BYTES["made"]
    report = dv.find_first_divergence(there, other, x, **options)
    return report, BYTES["downloaded"] / made


@pytest.mark.parametrize("build", [transformer, convolutions])
@pytest.mark.parametrize("as_graph", [True, False])
@pytest.mark.parametrize("factor", [1, 1.05])
def test_values_stay_on_the_device(build, as_graph, factor):
    module, x, name = build()
    other = copy.deepcopy(module.eval())
    other.get_submodule(name).weight.data[:, ::2] *= factor
    other = export(other, (x,)) if as_graph else other
    report, share = diagnose(module, other, x, thorough=factor == 1)
    on_cpu = dv.find_first_divergence(module, other, x, thorough=factor == 1)
    assert summary(report) == summary(on_cpu)
    assert [each.module for each in report.suspects] == [name] * (factor != 1)
    assert share < 0.05


class Stepped(nn.Module):
    """Each layer's rounding is magnified to past the tolerance, before the next layer."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(256, 256) for _ in range(8))

    def forward(self, x):
        for layer in self.layers:
            x = (layer(x).tanh() * 50).sin()
        return x


@pytest.mark.parametrize("faulty", [1, 6])
def test_drift_of_the_subjects_own_values_is_not_blamed(faulty):
    module, x = Stepped().eval(), torch.randn(16, 256)
    model = change_weight(export(module, (x,)), f"layers.{faulty}.bias", lambda bias: bias + 0.1)
    report, _ = diagnose(module, model, x)
    assert summary(report) == summary(dv.find_first_divergence(module, model, x))
    assert f"layers.{faulty}" in [each.module for each in report.suspects]


class Tails(nn.Module):
    """The far tail of a GELU is a small part, which the two sides round in their own ways."""

    def __init__(self):
        super().__init__()
        self.ups = nn.ModuleList(nn.Linear(16, 256) for _ in range(40))
        self.downs = nn.ModuleList(nn.Linear(256, 16) for _ in range(40))
        self.register_buffer("scales", torch.tensor([1.0] * 15 + [1e-3]))
        for up in self.ups:
            up.bias.data[:64] = -5

    def forward(self, x):
        for up, down in zip(self.ups, self.downs, strict=True):
            x = x + down(nn.functional.gelu(up(x)))
        return x * self.scales


def test_rounding_of_small_parts_is_excused_on_the_device():
    module, x = Tails().eval(), torch.randn(16, 64, 16)
    model = change_weight(export(module, (x,)), "downs.20.bias", lambda b: b + (b == b[-1]))
    report, share = diagnose(module, model, x)
    assert summary(report) == summary(dv.find_first_divergence(module, model, x))
    assert [each.module for each in report.suspects] == ["downs.20"]
    assert share < 0.05


def with_fill(values, fill):
    values[..., :3] = fill
    return values


VALUES = {
    "plain": lambda v: v,
    "masked": lambda v: with_fill(v, -np.inf),
    "filled": lambda v: with_fill(v, -1e4),
    "nan": lambda v: with_fill(v, np.nan),
    "huge data": lambda v: v * 1e4,
    "tiny": lambda v: v * 1e-25,
    "zero": lambda v: v * 0,
    "small slice": lambda v: v * np.float32([100] * 19 + [0.1]),
    "small group": lambda v: np.where(v > 0, 100 + 100 * v, v / 100),
    "offset": lambda v: v + 1000,
    "float16": lambda v: v.astype(np.float16),
    "bfloat16": lambda v: v.astype(ml_dtypes.bfloat16),
    "integers": lambda v: (v * 1000).astype(np.int64),
}


@pytest.mark.parametrize("form", VALUES)
@pytest.mark.parametrize("noise", [0, 1e-6, 1e-4, 1e-1])
@pytest.mark.parametrize("by_parts", [False, True])
def test_device_and_host_compare_alike(form, noise, by_parts):
    values = normal(6, 30, 20)
    expected, actual = VALUES[form](values.copy()), VALUES[form](values + noise * values[::-1])
    there = compare(held(to_torch(expected).to(DEVICE)), actual, by_parts=by_parts)
    here = compare(expected, actual, by_parts=by_parts)
    assert (there.kind, there.count, there.size) == (here.kind, here.count, here.size)
    if here.count or form != "huge data":  # whose error the device only bounds, if it agrees
        assert (there.error, there.index) == (pytest.approx(here.error, rel=1e-4), here.index)


@pytest.mark.parametrize("wrong", [np.nan, np.inf, -3e38])
def test_device_and_host_describe_what_is_not_finite_alike(wrong):
    expected = with_fill(normal(6, 30, 20), -np.inf)
    actual = expected.copy()
    actual[2, 5, 1:5] = wrong
    BYTES.clear()
    assert compare(held(to_torch(expected).to(DEVICE)), actual) == compare(expected, actual)
    assert BYTES["downloaded"] < 100


@pytest.mark.parametrize("ulps_of_one", [0, 1, 4])
def test_device_and_host_round_otherwise_alike(ulps_of_one):
    values = np.maximum(normal(50, 100), 0)
    there = _moved(held(to_torch(values).to(DEVICE)), 3, 1e-3, ulps_of_one).numpy()
    np.testing.assert_allclose(there, _moved(values, 3, 1e-3, ulps_of_one), rtol=3e-7)
    assert ((there == values) == (values == 0)).all()
