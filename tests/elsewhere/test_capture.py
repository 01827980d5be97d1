"""`capture`: the calls that somebody else's loop makes."""

import copy
import io

import numpy as np
import onnxruntime as ort
import pytest
import torch
from graphs import mlp
from modules import Op, export
from torch import nn

import divergence as dv


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(8, 8)

    def forward(self, history, *, gain):
        history = history[:, -4:] if history.shape[1] > 4 else history
        return self.mix(history.mean(1) * gain).tanh()


def generate(step):
    history, gain = torch.randn(1, 2, 8), torch.ones(1)
    for _ in range(6):
        history = torch.cat([history, step(history, gain=gain)[:, None]], 1)
        gain += 0.1  # in place


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_step_at_which_it_goes_wrong(mode):
    module, example = Step().eval(), (torch.randn(1, 2, 8),)
    axes = {"dynamic_shapes": {"history": {1: torch.export.Dim.AUTO}, "gain": None}}
    model = export(module, example, True, kwargs={"gain": torch.ones(1)}, **axes)
    with mode(), dv.capture(module) as calls:
        generate(module)
    assert [each["gain"].item() for each in calls] == pytest.approx([1, 1.1, 1.2, 1.3, 1.4, 1.5])
    report = dv.find_first_divergence(module, model, samples=calls)
    assert report.diverged_at == (3, 4, 5)
    assert "3 of 6 samples diverged (indices 3, 4, 5)" in str(report)


def test_nothing_is_left_after_an_error():
    module, before = Step(), dict(vars(nn.Module))
    with pytest.raises(KeyError), dv.capture(module):
        raise KeyError
    assert dict(vars(nn.Module)) == before


@pytest.mark.filterwarnings("ignore")
def test_users_code_works_as_it_does_outside():
    module, x = nn.Sequential(nn.Linear(2, 2), nn.GRU(2, 2)).eval(), torch.ones(1, 2)
    with dv.capture(module) as calls, dv.capture(module[1]) as inner:
        torch.save(module, saved := io.BytesIO())
        copy.deepcopy(module)(x)
        torch.jit.script(module[0])
        export(module, x)
        assert (len(calls), len(inner)) == (0, 0)
        module(x)
        torch.compile(module, backend="eager")(x)
    assert len(calls) == 2 and inner and b"divergence" not in saved.getvalue()


def test_call_that_cannot_be_copied_is_counted():
    module, edges = Op(torch.matmul), torch.eye(3).to_sparse()
    with dv.capture(module) as calls:
        assert module(edges, torch.ones(3, 2)).sum() == 6
        assert torch.vmap(module)(torch.ones(2, 3), torch.ones(2, 3)).tolist() == [3, 3]
    assert (len(calls), calls.left_out) == (1, 1)


def test_session_and_the_bound_on_memory():
    model, feeds = mlp()
    session, x = ort.InferenceSession(model.SerializeToString()), feeds["x"]
    before = dict(vars(session))
    with dv.capture(session, max_bytes=2.5 * x.nbytes) as calls:
        for _ in range(5):
            x += 1
            session.run(None, input_feed=feeds)
    assert vars(session) == before and (len(calls), calls.left_out) == (2, 3)
    np.testing.assert_allclose(calls[1]["x"] - calls[0]["x"], 1, atol=1e-6)
    report = dv.find_first_divergence(model, session, samples=calls)
    assert report.diverged_at == () and any("last 3 calls were not" in n for n in report.notes)


def test_other_things_are_refused():
    with pytest.raises(dv.DivergenceError, match="not str"), dv.capture("model.onnx"):
        pass
