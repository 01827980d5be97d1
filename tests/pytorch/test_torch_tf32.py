"""PyTorch's own TF32. An op that obeys cuDNN's switch stands in for the absent GPU."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import divergence as dv
from divergence.pytorch import tf32


@torch.library.custom_op("absent_gpu::mm", mutates_args=())
def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    if torch.backends.cudnn.allow_tf32:
        x, weight = (((v.view(torch.int32) + 0x1000) & ~0x1FFF).view(v.dtype) for v in (x, weight))
    return x @ weight


class Scorer(nn.Module):
    def __init__(self, multiply, finish=lambda scores: scores):
        super().__init__()
        self.multiply, self.finish = multiply, finish
        self.weight = nn.Parameter(torch.randn(64, 2, generator=torch.Generator().manual_seed(0)))

    def forward(self, x):
        return self.finish(self.multiply(x, self.weight).tanh())


@pytest.fixture(autouse=True)
def ampere(monkeypatch):
    monkeypatch.setattr(tf32, "device_has_tf32", lambda device: True)
    yield
    assert torch.backends.cudnn.allow_tf32


def test_healthy_module_matches():
    report = dv.find_first_divergence(Scorer(torch.mm), Scorer(product), torch.randn(99, 64) / 8)
    assert (report.verdict, report.suspects) == ("match", ())
    assert report.outputs["0"].error > 1e-4
    assert "torch.backends.cudnn.allow_tf32 = False" in report.notes[-1]


def test_fault_smaller_than_tf32_is_found():
    broken = Scorer(product)
    broken.weight.data *= 1.0002
    report = dv.find_first_divergence(Scorer(torch.mm), broken, torch.randn(99, 64) / 8)
    assert [s.cause for s in report.suspects] == ["weights"]


def ranked(scores):
    return scores[:, 0].argsort()


def branched(scores):
    return scores + 1 if scores[0, 0] == scores[1, 0] else scores


@pytest.mark.parametrize(("finish", "op_type"), [(ranked, "argsort"), (branched, "eq")])
def test_answer_that_tf32_changes(finish, op_type):
    x = 2**-6 * (1 + 2e-4 * torch.rand(8, 64))  # all one value in TF32
    report = dv.find_first_divergence(Scorer(torch.mm, finish), Scorer(product, finish), x)
    assert [(s.op_type, s.cause) for s in report.suspects] == [(op_type, "amplified")]
    assert "cudnn.allow_tf32 = False" in report.first.fix.description
    assert "scores" in report.first.source.text


SWITCHES = """
import torch
from divergence.pytorch import tf32
b = torch.backends
def read(switch):
    try:
        return switch()
    except RuntimeError:
        return None
def state():
    old = lambda: b.cudnn.allow_tf32, lambda: b.cuda.matmul.allow_tf32
    new = b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul
    old = [*map(read, [*old, torch.get_float32_matmul_precision])]
    return old, [each.fp32_precision for each in new], b.mkldnn.matmul.fp32_precision
for setting in (
    "",
    "b.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
    "torch.set_float32_matmul_precision('highest'); b.cuda.matmul.fp32_precision = 'tf32'",
    "b.cudnn.conv.fp32_precision = 'ieee'",
    "b.cudnn.allow_tf32 = True; b.cuda.matmul.fp32_precision = 'none'; b.fp32_precision = 'tf32'",
):
    exec(setting)
    before, advice = state(), tf32.switches()
    with tf32.disabled():
        assert "tf32" not in state()[1], setting
    assert state() == before, (setting, before, state())
exec(";".join(advice))
assert "tf32" not in state()[1] and not tf32.switches()
"""


FOLLOWING = """
import torch
from divergence.pytorch import tf32
b = torch.backends
for before in ("none", "tf32"):
    b.fp32_precision = before
    with tf32.disabled():
        assert not tf32.switches() and not b.cudnn.allow_tf32
    b.fp32_precision = "ieee"
    assert (b.cuda.matmul.fp32_precision, b.cudnn.conv.fp32_precision) == ("ieee", {untouched!r})
"""


def test_every_way_to_set_tf32_is_put_back_to_follow_its_parent():
    ask = "import torch; b = torch.backends; b.fp32_precision = 'ieee'; "
    ask += "print(b.cudnn.conv.fp32_precision)"
    untouched = subprocess.check_output([sys.executable, "-c", ask], text=True).strip()
    subprocess.run([sys.executable, "-c", FOLLOWING.format(untouched=untouched)], check=True)


def test_every_way_to_set_tf32_is_put_back():
    subprocess.run([sys.executable, "-c", SWITCHES], check=True)
