"""What tracing froze is named with its evidence, and nothing else is called frozen."""

import numpy as np
import pytest
import torch
from graphs import run, with_input, without
from modules import Op, dense, export
from torch import nn

import divergence as dv

LENGTH = {"input_names": ["x"], "dynamic_axes": {"x": {0: "length"}}}


class Optional(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.head = nn.Linear(8, 8), nn.Linear(8, 2)

    def forward(self, x, shift=None, squash=False):
        x = self.layer(x if shift is None else x + shift)
        return self.head(x.tanh() if squash else x)


@pytest.mark.parametrize(
    ("extra", "words"),
    [({"shift": torch.ones(8)}, "without it"), ({"squash": True}, "squash=False")],
)
def test_argument_that_the_graph_has_no_input_for(extra, words):
    module, x = Optional().eval(), torch.randn(3, 8)
    model = export(module, x, dynamo=True)
    first = dv.find_first_divergence(module, model, {"x": x, **extra}).first
    assert first.cause == "frozen-value"
    assert f"no input {next(iter(extra))!r}" in first.explanation and words in first.explanation


def test_a_sample_that_agrees_shows_sizes_that_no_guess_would():
    def padded(x):
        return nn.functional.pad(x, (0, -int(x.shape[3]) % 14, 0, -int(x.shape[2]) % 14))

    module, x = nn.Sequential(Op(padded), nn.Conv2d(1, 2, 14, 14)).eval(), torch.randn(1, 1, 28, 28)
    model = export(module, x, input_names=["x"], dynamic_axes={"x": {2: "height", 3: "width"}})
    report = dv.find_first_divergence(module, model, samples=[x, torch.randn(1, 1, 36, 50)])
    assert report.first.cause == "frozen-value" and "at size 28" in report.first.explanation
    assert "1 of 2 samples diverged; this report is for the worst, at index 1." in str(report)


@pytest.mark.parametrize("flag", ["onnx.is_in_onnx_export", "jit.is_tracing"])
def test_code_that_runs_only_while_exporting(flag):
    owner, name = flag.split(".")
    real = getattr(getattr(torch, owner), name)

    def activation(x):
        if getattr(getattr(torch, owner), name)():
            return x * torch.sigmoid(1.702 * x)
        return nn.functional.gelu(x)

    module, x = dense(activation), torch.randn(3, 8)
    first = dv.find_first_divergence(module, export(module, x), x).first
    assert first.cause == "frozen-value" and f"torch.{flag}()" in first.explanation
    assert first.source.text.startswith("if getattr(")
    assert getattr(getattr(torch, owner), name) is real


def test_mask_from_numpy_names_its_line_and_its_input():
    def masked(x, lengths):
        mask = torch.tensor(np.arange(8) < np.array(lengths.tolist())[:, None]).float()
        return x * mask + lengths[:, None]

    module, x = dense(masked), torch.randn(3, 8)
    model = export(module, (x, torch.tensor([8, 5, 2])))
    first = dv.find_first_divergence(module, model, (x, torch.tensor([3, 7, 4]))).first
    assert first.cause == "frozen-value" and first.fix is None
    assert f":{masked.__code__.co_firstlineno + 1}" in first.explanation
    assert (
        "the values of 'extra.0'" in first.explanation
        or "the values of 'args." in first.explanation
    )


def test_number_from_a_size_names_the_axis():
    module = dense(lambda x: x * float(np.log(len(x))))
    model = export(module, torch.randn(3, 8), **LENGTH)
    first = dv.find_first_divergence(module, model, torch.randn(6, 8)).first
    assert first.cause == "frozen-value" and "axis 0 of 'x'" in first.explanation


@pytest.mark.parametrize("factor", [lambda x: 2.5, lambda x: torch.arange(8.0).cos()])
def test_constant_that_no_input_changes_is_wrong_and_not_frozen(factor):
    module, x = dense(lambda x: x * factor(x)), torch.randn(3, 8)
    wrong = np.float32(3) * np.asarray(factor(x), np.float32)
    model = with_input(export(module, x, **LENGTH), "/block/Mul", 1, wrong)
    first = dv.find_first_divergence(module, model, x).first
    assert first.cause == "weights"
    longer = torch.randn(5, 8)
    assert np.allclose(run(first.fix.model, [longer])[0], module(longer).detach(), atol=1e-5)


def test_function_that_is_called_twice_is_no_loop():
    def twice(x):
        assert x.isfinite().all()
        for _ in range(2):
            x = x.sin() + 1
        return x

    module, x = dense(twice), torch.randn(3, 8)
    model = without(export(module, x), "/block/Sin_1")
    assert dv.find_first_divergence(module, model, x).first.cause == "missing-op"


def test_length_inside_stock_attention():
    layer = nn.Sequential(nn.TransformerEncoderLayer(16, 2, 32)).eval()
    model = export(layer, torch.randn(8, 2, 16), **LENGTH)
    first = dv.find_first_divergence(layer, model, torch.randn(11, 2, 16)).first
    assert (first.op_type, first.cause) == ("Reshape", "frozen-value")
    assert "size 8" in first.explanation and "works out 11" in first.explanation


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x, choice):
        result = x
        for at, expert in enumerate(self.experts):
            if (picked := choice == at).any():
                result = result + expert(x) * picked[:, None]
        return result


def test_routing_loop():
    module, x = dense(Routed()), torch.randn(2, 8)
    model = export(module, (x, torch.tensor([0, 0])))
    report = dv.find_first_divergence(module, model, (x, torch.tensor([2, 2])))
    assert {suspect.cause for suspect in report.suspects} == {"frozen-value"}


def test_sizes_that_were_not_tried_are_mentioned():
    module = Op(torch.tanh).eval()
    model, samples = (
        export(module, torch.randn(3, 8), **LENGTH),
        [torch.randn(n, 8) for n in (3, 3, 4)],
    )
    (note,) = dv.find_first_divergence(module, model, samples=samples[:2]).notes
    assert "any size along 'length' (axis 0 of 'x'), but only one" in note
    assert not dv.find_first_divergence(module, model, samples=samples).notes
    assert not dv.find_first_divergence(module, export(module, samples[0]), samples[0]).notes


def test_noise_from_numpy_gets_no_patch():
    module = dense(lambda x: x + torch.tensor(np.random.randn(8), dtype=torch.float32))
    x = torch.randn(3, 8)
    first = dv.find_first_divergence(module, export(module, x), x).first
    assert (first.cause, first.fix) == ("nondeterministic", None)


class RoutedByList(Routed):
    def forward(self, x, choice):
        result = x
        for at in choice.unique().tolist():
            result = result + self.experts[at](x) * (choice == at)[:, None]
        return result


def test_routing_through_a_list():
    module, x = dense(RoutedByList()), torch.randn(3, 8)
    model = export(module, (x, torch.tensor([1, 2, 2])))
    report = dv.find_first_divergence(module, model, (x, torch.tensor([0, 1, 2])))
    assert report.first.cause == "frozen-value"


class Sampler(nn.Module):
    def forward(self, x, temperature=1.0, squash=False):
        scaled = x.sin() / temperature
        return scaled.tanh() if squash else scaled


@pytest.mark.parametrize(
    ("exported", "called", "words"),
    [
        ({"temperature": 0.7}, {}, "with temperature=0.7"),
        ({"squash": True}, {}, "with squash=True"),
        ({}, {"temperature": 3.0, "squash": True}, "without temperature and with squash=False"),
        ({"temperature": 3.0, "squash": True}, {}, "with temperature=3.0 and with squash=True"),
    ],
)
def test_arguments_that_the_export_fixed(exported, called, words):
    module, x = Sampler().eval(), torch.randn(3, 8)
    model = export(module, x, True, kwargs=exported)
    first = dv.find_first_divergence(module, model, {"x": x, **called}).first
    assert (first.cause, first.fix) == ("frozen-value", None) and words in first.explanation


def test_branch_that_has_no_else():
    def sometimes(x):
        doubled = x * 2
        if x.sum() > 0:
            doubled = doubled.sin()
        return doubled + 1

    module, x = Op(sometimes).eval(), torch.randn(3, 8)
    first = dv.find_first_divergence(module, export(module, x + 3), x - 3).first
    assert (first.cause, first.source.text) == ("frozen-value", "if x.sum() > 0:")


def test_branch_on_an_input_that_an_unrelated_fault_reads():
    def attend(scores, mask, zeroes=False):
        if not mask.all():
            scores = scores.masked_fill(mask == 0, -1e4)
        y = (scores.softmax(-1) + 1).sin().cumsum(1).tanh()
        return y * mask if zeroes else y

    scores, mask = torch.randn(3, 8), torch.ones(3, 8)
    model = export(Op(lambda a, b: attend(a, b, zeroes=True)), (scores, mask))
    mask[0, 5:] = 0
    scores[0, 5:] += 2
    first = dv.find_first_divergence(Op(attend), model, (scores, mask)).first
    assert (first.cause, first.source.text) == ("frozen-value", "if not mask.all():")


class Tempered(nn.Module):
    def __init__(self, temperature, number):
        super().__init__()
        self.temperature, self.number = nn.Parameter(torch.tensor(temperature)), number

    def forward(self, x):
        return x.tanh() / self.number(self.temperature)


@pytest.mark.parametrize("number", [torch.Tensor.item, lambda value: float(value.exp())])
def test_number_that_is_read_from_a_parameter_is_not_frozen(number):
    module, x = Tempered(0.5, number).eval(), torch.randn(3, 8)
    first = dv.find_first_divergence(module, export(Tempered(0.7, number), x), x).first
    assert first.cause == "weights"
    np.testing.assert_allclose(run(first.fix.model, [9 * x])[0], module(9 * x), atol=1e-5)


class DropsItsMask(nn.Module):
    """As in transformers, the inner test of the mask is skipped while tracing."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def attend(self, x, mask):
        if mask is not None and (torch.jit.is_tracing() or not mask.all()):
            x = x - 10 * (1 - mask)
        return x.softmax(-1)

    def forward(self, x, mask):
        given = None if mask.all() else mask
        return self.attend(self.layer(x), given) * mask


def test_of_two_conditions_that_give_the_graphs_result_the_earlier_is_blamed():
    module, x, full = DropsItsMask().eval(), torch.randn(3, 8), torch.ones(3, 8)
    padded = (torch.arange(8) < 5).float().expand(3, 8).clone()
    first = dv.find_first_divergence(module, export(module, (x, full)), (x, padded)).first
    assert first.cause == "frozen-value"
    assert first.source.text == "given = None if mask.all() else mask"
    assert f"later condition at test_frozen_values.py:{first.source.line - 5}" in first.explanation
