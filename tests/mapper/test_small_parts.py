"""A fault in a channel that is small beside the rest gets the same report as any other."""

import copy

import numpy as np
import pytest
import torch
from graphs import change_weight
from modules import export
from torch import nn

import divergence as dv


def with_small_channel(layer):
    sizes = torch.tensor([1e4, 1, 1e-2, 1e-4])
    layer.weight.data *= sizes.reshape(-1, *[1] * (layer.weight.ndim - 1))
    layer.bias.data *= sizes
    return layer


def last_channel_times(factor):
    return lambda weight: np.concatenate([weight[:-1], weight[-1:] * np.float32(factor)])


def diagnose(module, x, name, factor):
    model = change_weight(export(module.eval(), (x,)), name, last_channel_times(factor))
    return dv.find_first_divergence(module, model, x)


@pytest.mark.parametrize("factor", [1.5, -1])
@pytest.mark.parametrize("after", [nn.Identity(), nn.InstanceNorm2d(4, eps=1e-12)])
def test_wrong_small_channel_of_a_weight(factor, after):
    conv = with_small_channel(nn.Conv2d(3, 4, 1))
    module = nn.Sequential(conv, after)
    report = diagnose(module, torch.randn(2, 3, 12, 12), "0.weight", factor)
    assert [(each.module, each.cause) for each in report.suspects] == [("0", "weights")]
    assert report.first.fix and "each channel is scaled" in report.first.explanation


class BoxesAndScore(nn.Module):
    def __init__(self):
        super().__init__()
        self.boxes, self.score = nn.Linear(16, 4), nn.Linear(16, 1)

    def forward(self, x):
        return torch.cat([self.boxes(x) * 640, nn.functional.silu(self.score(x)) * 1e-3], -1)


def test_op_of_a_small_part_is_not_called_missing():
    report = diagnose(BoxesAndScore(), torch.randn(64, 16), "score.weight", 1.3)
    assert [(each.module, each.cause) for each in report.suspects] == [("score", "weights")]


def test_wrong_small_column_of_a_matmul_is_counted():
    module, x = nn.Sequential(with_small_channel(nn.Linear(16, 4))).eval(), torch.randn(4, 16, 16)
    model = export(module, (x,))
    name = next(each.name for each in model.graph.initializer if len(each.dims) == 2)
    wrong = change_weight(model, name, lambda w: w * np.float32([1, 1, 1, 1.5]))
    first = dv.find_first_divergence(module, wrong, x).first
    assert first.cause == "weights" and "16 of 64 values differ" in first.explanation


def test_module_is_that_of_the_node_in_a_region_of_several():
    layers = [nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 32), nn.SiLU()]
    module, x = nn.Sequential(*layers, nn.Linear(32, 8), nn.Softmax(-1)).eval(), torch.randn(4, 16)
    tanh = copy.deepcopy(module)
    tanh[2].approximate = "tanh"
    first = dv.find_first_divergence(module, export(tanh, (x,), opset_version=20), x).first
    assert (first.op_type, first.module, first.cause) == ("Gelu", "2", "attribute")
