"""When the export itself fails."""

import gc
import os
import signal
import threading

import onnxruntime as ort
import pytest
import torch
from graphs import mlp
from modules import Op, dense, vision
from torch import nn
from torch.nn import functional as F

import divergence as dv
from divergence.pytorch.fork import in_fork

LEGACY = {"dynamo": False}


def test_export_that_works():
    assert dv.diagnose_export(dense(torch.relu), torch.randn(2, 8), options=LEGACY).module is None


def test_module_that_fails_only_in_context(capfd):
    class Up(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.InstanceNorm2d(4), nn.InstanceNorm2d(8)

        def forward(self, x):
            small = F.avg_pool2d(self.first(x), 2)
            return self.second(
                torch.cat([F.interpolate(small, x.shape[2:], mode="bilinear"), x], 1)
            )[:, :4]

    options = LEGACY | {"opset_version": 12, "output_names": ["y"]}
    found = dv.diagnose_export(vision(Up()), torch.randn(1, 4, 8, 8), options=options)
    assert found.module == "block.second"
    assert "unknown channel size" in found.explanation
    assert "lost at Resize '/block/Resize'" in found.explanation
    assert found.worked == ({"dynamo": True, "opset_version": 18},)
    assert capfd.readouterr().out == ""


def test_op_that_needs_a_newer_opset():
    def warp(x):
        grid = x[:, :2].permute(0, 2, 3, 1)
        return F.grid_sample(x, grid, align_corners=False)

    found = dv.diagnose_export(
        vision(warp), torch.randn(1, 4, 8, 8), options=LEGACY | {"opset_version": 13}
    )
    assert found.module == "block" and "grid_sample" in found.source.text
    assert {"opset_version": 20} in found.worked


def test_branch_that_the_dynamo_exporter_refuses():
    found = dv.diagnose_export(dense(lambda x: x if x.sum() > 0 else -x), torch.randn(2, 8))
    assert found.module == "block" and "x.sum() > 0" in found.source.text
    assert found.worked == ({"dynamo": False},)


def test_crash_with_a_module_that_does_not_pickle():
    def crash(x):
        if torch.jit.is_tracing():
            os.kill(os.getpid(), signal.SIGSEGV)
        return x

    module = dense(crash)
    module.lock = threading.Lock()
    found = dv.diagnose_export(module, torch.randn(2, 8), options=LEGACY)
    assert found.module == "block" and "SIGSEGV" in found.explanation


def test_unknown_option():
    with pytest.raises(dv.DivergenceError, match="opset"):
        dv.diagnose_export(dense(torch.relu), torch.randn(2, 8), options={"opset": 12})


def test_op_that_the_dynamo_exporter_cannot_translate():
    def spectrum(x):
        y = x.tanh()
        return y + torch.linalg.eigvalsh(y.T @ y)

    found = dv.diagnose_export(dense(spectrum), torch.randn(2, 8))
    assert found.module == "block" and "eigvalsh" in found.source.text


def test_export_after_cuda_was_used(monkeypatch):
    """Only torch's probes of the absent GPU are replaced. In a fork, it raises its own error."""
    parent, real = os.getpid(), torch.cuda.get_rng_state

    def is_fork():
        return os.getpid() != parent

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: not is_fork())
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", is_fork)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda *a: real(*a) if is_fork() else None)
    assert dv.diagnose_export(dense(torch.relu), torch.randn(2, 8)).module is None


def test_crash_where_there_is_no_fork(monkeypatch):
    """A module on a GPU goes the same way."""

    def crash(x):
        if torch.jit.is_tracing():
            os.kill(os.getpid(), signal.SIGSEGV)
        return x

    monkeypatch.delattr(os, "fork")
    module = nn.Sequential(nn.Tanh(), Op(crash))
    module[0].scripted = torch.jit.script(nn.Tanh())
    module.lock = threading.Lock()
    found = dv.diagnose_export(module, torch.randn(2, 8), options=LEGACY)
    assert found.module == "1" and "SIGSEGV" in found.explanation


def test_module_that_cannot_leave_the_process(monkeypatch):
    monkeypatch.delattr(os, "fork")
    module = dense(torch.relu)
    module.steps = (step for step in range(3))
    found = dv.diagnose_export(module, torch.randn(2, 8), options=LEGACY)
    assert found.module is None and "exported in this one" in found.explanation


def test_fork_does_not_hang_on_a_session_that_awaits_collection():
    options = ort.SessionOptions()
    options.intra_op_num_threads = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    model, feeds = mlp()
    garbage = [ort.InferenceSession(model.SerializeToString(), options)]
    garbage[0].run(None, feeds)
    garbage.append(garbage)
    del garbage
    assert in_fork(lambda: gc.collect() >= 0, seconds=20)
