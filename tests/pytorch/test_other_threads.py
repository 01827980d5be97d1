"""A call undoes what its own runs did, at any size, and nothing that another thread did."""

import random
import threading
import warnings
from types import SimpleNamespace as Box

import numpy as np
import pytest
import torch
from graphs import mlp
from modules import Op
from torch import nn

import divergence as dv
from divergence.pytorch import backup, fork

MEANWHILE = []


class Counting(nn.Module):
    """Its first run waits for another thread's work, as any slow run might overlap with it."""

    def __init__(self):
        super().__init__()
        self.layer, self.log, self.calls = nn.Linear(4, 4), [], 0
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        while MEANWHILE:
            (thread := threading.Thread(target=MEANWHILE.pop())).start()
            thread.join()
        self.calls += 1
        self.total += 1
        return self.layer(x)


@pytest.mark.parametrize("can_fork", [True, False])
def test_work_of_another_thread_stays(can_fork, monkeypatch):
    monkeypatch.setattr("divergence.pytorch.state.can_fork", lambda: can_fork and fork.can_fork())
    module, weights, drawn = Counting().eval(), nn.Linear(4, 4).state_dict(), []

    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def work():
        module.layer.load_state_dict(weights)
        module.log.append("theirs")
        module.version = 2
        module.register_forward_hook(lambda *_: None)
        drawn.extend(draw())

    MEANWHILE.append(work)
    dv.find_first_divergence(module, module, torch.ones(2, 4))
    assert torch.equal(module.layer.weight, weights["weight"])
    assert (module.log, module.version, len(module._forward_hooks)) == (["theirs"], 2, 1)
    assert set(drawn).isdisjoint(draw())
    assert (module.calls, module.total.tolist()) == (0, [0] * 4)


class Hoarding(nn.Module):
    def __init__(self):
        super().__init__()
        self.array, self.deep = np.zeros(300_000), {"a": [{"b": [{"c": []}]}]}
        self.many, self.unlisted = [[] for _ in range(2000)], [nn.BatchNorm1d(4)]
        self.chain = Box(a=Box(b=Box(c=Box(d=Box(count=0)))))
        self.register_buffer("by_op", torch.zeros(4))
        self.register_buffer("by_numpy", torch.zeros(4))

    def forward(self, x):
        self.array += 1
        self.deep["a"][0]["b"][0]["c"].append(1)
        self.many[-1].append(1)
        self.chain.a.b.c.d.count += 1
        self.by_op += 1
        self.by_numpy.numpy()[0] += 1
        return self.unlisted[0](x)


def test_state_of_any_size_and_depth(monkeypatch):
    monkeypatch.setattr(backup, "_COPIED_BYTES", 0)  # so that each tensor counts as large
    module = Hoarding()
    dv.find_first_divergence(module, Op(torch.sin), torch.randn(3, 4))
    assert not (module.array.any() or module.by_op.any() or module.by_numpy.any())
    assert not (module.deep["a"][0]["b"][0]["c"] or module.many[-1])
    assert not (module.unlisted[0].running_mean.any() or module.chain.a.b.c.d.count)


def test_large_buffer_of_a_compiled_module(monkeypatch):
    monkeypatch.setattr(backup, "_COPIED_BYTES", 0)
    module = Counting().eval()
    dv.find_first_divergence(module, torch.compile(module, backend="eager"), torch.ones(2, 4))
    assert not module.total.any()


def test_custom_op_that_draws():
    @torch.library.custom_op("tests::noisy", mutates_args=())
    def noisy(x: torch.Tensor) -> torch.Tensor:
        return x + torch.rand_like(x)

    x = torch.randn(8)
    before = torch.get_rng_state()
    report = dv.find_first_divergence(Op(noisy), Op(torch.sin), x)
    assert torch.equal(before, torch.get_rng_state()) and report.first.cause == "nondeterministic"


def test_warning_filter_that_was_added_meanwhile_stays():
    model, feeds = mlp()

    def forward(x):
        warnings.filterwarnings("error", "added meanwhile")
        return x.sin()

    def calls():
        for _ in range(5):
            dv.find_first_divergence(dv.OnnxReference(model), model, feeds)

    calls()
    dv.find_first_divergence(Op(forward), Op(torch.cos), torch.ones(2))
    before, threads = list(warnings.filters), [threading.Thread(target=calls) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert warnings.filters == before
    assert any(each[1] and each[1].pattern == "added meanwhile" for each in before)
