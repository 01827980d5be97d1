"""Real faults of today's exporters: each is located, attributed and explained."""

import copy

import numpy as np
import pytest
import torch
from graphs import anonymise
from modules import Op, dense, export, vision
from torch import nn
from torch.nn import functional as F

import divergence as dv


def scale_through_data(x):
    y = x.clone()
    y.data.mul_(2)
    return y


def clear_diagonal(x):
    y = x.clone()
    y.diagonal().zero_()
    return y


def sum_rows(x):
    total = 0
    for at in range(x.shape[0]):
        total = total + x[at]
    return x + total


def mean_into_first_row(x):
    return x.scatter_reduce(0, torch.zeros(6, 8).long(), x, "mean")


def log_with_floor(x):
    return torch.log(x.relu() + 1e-9).clamp(min=-40) / 10


def smoothed_loss(x):
    return x * F.cross_entropy(x, torch.arange(6), reduction="none", label_smoothing=0.2)[:, None]


def masked_attention(x):
    valid = torch.arange(6) < 4
    x = x[None, None]
    return F.scaled_dot_product_attention(x, x, x, valid[:, None] & valid[None, :])[0, 0]


# name: function, dynamo, the op type to blame, the cause, and words of the explanation
FAULTS = {
    "write_through_data": (scale_through_data, False, "Gemm", "missing-op", "mul_"),
    "write_through_diagonal": (clear_diagonal, False, "Gemm", "missing-op", "view"),
    "softplus_threshold": (
        lambda x: F.softplus(x * 8, threshold=1),
        False,
        "Softplus",
        "translation",
        "threshold=1",
    ),
    "log1p": (lambda x: torch.log1p(x.abs() * 1e-6) * 1e6, False, "Log", "translation", "tiny"),
    "expm1": (lambda x: torch.expm1(x * 1e-6) * 1e6, True, "Exp", "translation", "tiny"),
    "amax_drops_nan": (
        lambda x: x + x.sqrt().amax(1, True).nan_to_num(),
        False,
        "ReduceMax",
        "translation",
        "NaN",
    ),
    "cdist_p1": (
        lambda x: x + torch.cdist(x, x, p=1).mean(1, True),
        False,
        "Pow",
        "translation",
        "cdist",
    ),
    "logaddexp": (
        lambda x: torch.logaddexp(x * 400, -x * 400) / 100,
        True,
        "Log",
        "translation",
        "large",
    ),
    "scatter_mean": (mean_into_first_row, True, "ScatterElements", "translation", "scatter_reduce"),
    "cosine_epsilon": (
        lambda x: x + F.cosine_similarity(x * 1e-5, x.flip(0) * 1e-5)[:, None],
        False,
        "Max",
        "translation",
        "cosine_similarity",
    ),
    "epsilon_removed": (log_with_floor, True, "Log", "missing-op", "add"),
    "label_smoothing": (
        smoothed_loss,
        True,
        "SoftmaxCrossEntropyLoss",
        "translation",
        "label_smoothing=0.2",
    ),
    "floor_divide": (
        lambda x: ((x * 20).long() // 3).float(),
        False,
        "Div",
        "translation",
        "negative",
    ),
    "atan2_origin": (
        lambda x: torch.atan2(x.relu(), x.flip(0).relu()),
        False,
        "Atan",
        "translation",
        "zeros",
    ),
    "roll": (lambda x: x.roll(11, 1), False, "Concat", "translation", "roll"),
    "masked_row": (masked_attention, True, "MatMul", "translation", "scaled_dot_product_attention"),
    "random": (
        lambda x: x + torch.randn_like(x),
        False,
        "RandomNormalLike",
        "nondeterministic",
        "random",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_found_with_and_without_names(name):
    function, dynamo, op_type, cause, words = FAULTS[name]
    module, x = dense(function), torch.randn(6, 8)
    model = export(module, x, dynamo)
    report = dv.find_first_divergence(module, model, x)
    first = report.first
    assert (report.verdict, first.stage, first.module, first.cause) == (
        "diverged",
        "export",
        "block",
        cause,
    )
    assert first.op_type == op_type
    assert words in first.explanation
    assert first.source.file == __file__
    assert len(report.suspects) == 1
    nameless, names = anonymise(model)
    again = dv.find_first_divergence(module, nameless, x).first
    assert (again.node, again.module, again.source) == (names[first.node], "block", first.source)


FROZEN = {
    "loop": (sum_rows, "Add", "9 times"),
    "length": (lambda x: x / len(x), "Div", "constant 6"),
    "view": (
        lambda x: x.view(int(x.shape[0]), 2, 4).softmax(-1).flatten(1),
        "Reshape",
        "[6, 2, 4]",
    ),
    "reshape": (lambda x: x.reshape(len(x), -1).softmax(-1).reshape(x.shape), "Reshape", "[6, -1]"),
    "slice": (lambda x: x[: len(x) // 2], "Slice", "size 3"),
    "table": (lambda x: x + torch.arange(len(x))[:, None], "Add", "shape"),
    "item": (lambda x: x / x.abs().max().item(), "Div", "read from a tensor"),
    "branch": (lambda x: x.tanh() if x.abs().sum() > 15 else x.relu(), "Relu", "other branch"),
    "index": (lambda x: x * x[:, int(x.std(0).argmax())][:, None], "Gather", "read from a tensor"),
    "data": (lambda x: x / x.data.abs().max(), "Div", "computes max from the input"),
    "size_branch": (lambda x: x.relu() if x.shape[0] > 6 else x.sigmoid(), "Sigmoid", "size 4"),
    "size_skip": (lambda x: x * 2 if x.size(0) % 2 else x, "Gemm", "A size decides"),
    "size_axis": (lambda x: x.softmax(0) if len(x) > 6 else x.tanh(), "Tanh", "A size decides"),
    "padding": (lambda x: F.pad(x, (0, 0, 0, -len(x) % 4)), "Pad", "argument of pad"),
}


@pytest.mark.parametrize("name", FROZEN)
def test_value_frozen_by_tracing(name):
    function, op_type, words = FROZEN[name]
    module = dense(function)
    model = export(module, torch.zeros(6, 8), input_names=["x"], dynamic_axes={"x": {0: "n"}})
    first = dv.find_first_divergence(module, model, 3 * torch.randn(9, 8)).first
    assert (first.op_type, first.module, first.cause) == (op_type, "block", "frozen-value")
    assert words in first.explanation
    assert first.fix is None and "Unchecked advice" in first.explanation


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x + torch.cdist(x, x, p=1).mean(1, True), "translation"),
        (lambda x: F.softplus(x * 8, threshold=1).view(x.shape[0], -1), "translation"),
        (lambda x: x.roll(11, 0)[: x.shape[0]], "unknown"),  # right once there are 11 rows
    ],
)
def test_dynamic_axes_alone_do_not_make_a_fault_frozen(function, cause):
    module = dense(function)
    model = export(module, torch.zeros(6, 8), input_names=["x"], dynamic_axes={"x": {0: "n"}})
    assert dv.find_first_divergence(module, model, torch.randn(9, 8)).first.cause == cause


@pytest.mark.parametrize("dynamo", [False, True])
def test_active_dropout_is_one_suspect(dynamo):
    module, x = dense(lambda x: F.dropout(x, 0.3)), torch.randn(6, 8)
    report = dv.find_first_divergence(module, export(module, x, dynamo), x)
    assert [(s.op_type, s.cause) for s in report.suspects] == [("Dropout", "training-mode")]


def test_norm_and_dropout_in_one_region_are_both_named():
    module, x = (
        nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.05)),
        torch.randn(4, 8),
    )
    first = dv.find_first_divergence(module, export(copy.deepcopy(module).eval(), x), x).first
    assert (first.op_type, first.module) == ("BatchNormalization", "1")
    assert "statistics" in first.explanation and first.cause == "training-mode"


@pytest.mark.parametrize("seed", range(3))
def test_mean_whose_terms_cancel_is_no_wrong_translation(seed):
    torch.manual_seed(seed)
    module, x = Op(lambda x: x / x.mean()), torch.randn(4, 80, 80)
    x += torch.tensor([1, 1, -1, -1]).view(4, 1, 1)  # so that the partial sums are large
    x += 1e-5 - x.mean()
    report = dv.find_first_divergence(module, export(module, x), x)
    assert {each.cause for each in report.suspects} <= {"precision"}


def test_long_sum_of_equal_terms_is_no_wrong_translation():
    module, x = Op(lambda x: x.mean(1)), torch.full((1, 100_000, 3), 0.7)
    first = dv.find_first_divergence(module, export(module, x), x).first
    assert first.cause == "precision" and "in float64" in first.explanation


def test_log_spectrum_of_a_pure_tone_is_no_wrong_translation():
    def spectrum(x):
        parts = torch.stft(x, 256, 128, window=torch.hann_window(256), return_complex=False)
        return (parts.pow(2).sum(-1) + 1e-10).log()

    module, x = Op(spectrum), torch.sin(2 * np.pi * 440 * torch.arange(2048) / 16000)[None]
    report = dv.find_first_divergence(module, export(module, x, opset_version=17), x)
    assert [(each.op_type, each.cause) for each in report.suspects] == [("Log", "amplified")]


@pytest.mark.parametrize("offset", [300, 3000])
@pytest.mark.parametrize("unbiased", [False, True])
def test_steady_factor_is_no_rounding_however_ill_conditioned(unbiased, offset):
    def by_hand(x):
        spread = (x.var(-1, unbiased, keepdim=True) + 1e-5).sqrt()
        return (x - x.mean(-1, keepdim=True)) / spread

    module, x = Op(lambda x: F.layer_norm(x, (512,))), torch.randn(8, 512) + offset
    report = dv.find_first_divergence(module, export(Op(by_hand), x), x)
    assert report.verdict == ("diverged" if unbiased else "match")


@pytest.mark.parametrize("distribution", ["cauchy_", "log_normal_"])
def test_every_distribution_is_known_to_be_random(distribution):
    module, x = dense(lambda x: x + getattr(torch.empty(6, 8), distribution)()), torch.randn(6, 8)
    noisy = module.block.function
    module.block.function = lambda x: x + torch.randn_like(x)
    model = export(module, x)
    module.block.function = noisy
    report = dv.find_first_divergence(module, model, x)
    assert [(s.module, s.cause) for s in report.suspects] == [("block", "nondeterministic")]
    assert distribution in report.first.explanation and not report.unchecked


@pytest.mark.parametrize(
    "function",
    [F.rrelu, lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.0)],
    ids=["rrelu", "attention"],
)
def test_op_that_could_draw_and_does_not_is_not_called_random(function):
    module, x = dense(function), torch.randn(1, 2, 6, 8)
    other = copy.deepcopy(module)
    other.block.function = torch.tanh
    (suspect,) = dv.find_first_divergence(module, other, x).suspects
    assert (suspect.module, suspect.cause) == ("block", "translation")


def test_node_that_raises_is_reported_with_the_divergence_before_it():
    module = dense(lambda x: (x / len(x)).view(int(x.shape[0]), 2, 4).softmax(-1).flatten(1))
    model = export(module, torch.zeros(6, 8), input_names=["x"], dynamic_axes={"x": {0: "n"}})
    report = dv.find_first_divergence(module, model, torch.randn(9, 8))
    assert report.first.op_type == "Div"
    (raised,) = (each for each in report.suspects if each.op_type == "Reshape")
    assert "raised" in raised.observation


def test_ignored_argument_of_a_layer():
    module, x = vision(nn.AvgPool2d(2, divisor_override=1)), torch.randn(1, 4, 8, 8)
    first = dv.find_first_divergence(module, export(module, x, dynamo=True), x).first
    assert (first.op_type, first.module) == ("AveragePool", "block")
    assert "divisor_override=1" in first.explanation


def test_adaptive_pool_with_its_window_frozen():
    module = vision(nn.AdaptiveAvgPool2d(2))
    model = export(module, torch.randn(1, 4, 8, 8))
    for axis in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        axis.dim_param = "side"
    first = dv.find_first_divergence(module, model, torch.randn(1, 4, 12, 12)).first
    assert (first.op_type, first.cause) == ("AveragePool", "frozen-value")


def test_lookup_that_loses_its_norm_is_not_called_frozen():
    table = torch.arange(64.0).view(8, 8)
    module = dense(lambda x: F.embedding(x.argmax(1), table.clone(), max_norm=1.0))
    x = torch.randn(8, 8)
    first = dv.find_first_divergence(module, export(module, x), x).first
    assert (first.op_type, first.cause) == ("Gather", "translation")


def test_tie_inside_a_scripted_function():
    @torch.jit.script
    def best(x):
        order = x[:, 0].mul(1e4).clamp(0, 1).topk(8)[1]
        return x.gather(0, order.unsqueeze(1).expand(-1, 8))

    module, x = dense(lambda x: best(x - x.mean(0))), torch.randn(64, 8)
    report = dv.find_first_divergence(module, export(module, x), x)
    assert [(s.op_type, s.module, s.cause) for s in report.suspects] == [("TopK", "block", "tie")]
    assert "Expand" in report.first.explanation
    values = report.first.values()
    assert not np.array_equal(values.reference, values.candidate)


def test_fault_under_the_budget_is_traced_from_the_op_that_magnifies_it():
    module = dense(lambda x: torch.log(torch.sigmoid(40 * x - 10)).clamp(min=-40) / 10)
    x = torch.randn(16, 8)
    first = dv.find_first_divergence(module, export(module, x), x).first
    assert (first.op_type, first.cause) == ("Sigmoid", "precision")
    assert "Log" in first.explanation


def test_fault_inside_a_scripted_loop():
    @torch.jit.script
    def repeat(x, turns):
        for _ in range(int(turns)):
            x = F.softplus(x * 3, threshold=1.0) - 1
        return x

    module, args = dense(lambda x, n: repeat(x, n)), (torch.randn(6, 8), torch.tensor(3))
    report = dv.find_first_divergence(module, export(module, args), args)
    assert [s.op_type for s in report.suspects] == ["Softplus"]
    assert "iteration 0" in report.first.context


@pytest.mark.parametrize(("turns", "cause"), [(5, "frozen-value"), (1, "extra-op")])
def test_frozen_loop_over_a_layer(turns, cause):
    class Repeat(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 8)

        def forward(self, x, count):
            for _ in range(int(count)):
                x = self.layer(x).tanh()
            return x

    module, x = dense(Repeat()), torch.randn(6, 8)
    model = export(module, (x, torch.tensor(3)))
    first = dv.find_first_divergence(module, model, (x, torch.tensor(turns))).first
    assert (first.module, first.cause) == ("block.layer", cause)
