"""`RowByRow` names the op through which a row's result depends on the rest of its batch."""

import numpy as np
import pytest
import torch
from graphs import normal, parse, run
from modules import Op, dense, export
from narrowing import narrow
from torch import nn
from torch.nn import functional as F

import divergence as dv
from divergence import RowByRow

pytestmark = pytest.mark.filterwarnings("ignore")


def against_its_rows(side, batch, **options):
    return dv.find_first_divergence(RowByRow(side), side, batch, **options)


def batched(module, x):
    return export(module, x, input_names=["x"], dynamic_axes={"x": {0: "batch"}})


def plainly_mixes(module, x):
    return not torch.allclose(module(x), torch.cat([module(row[None]) for row in x]), atol=1e-4)


def with_capacity(x):
    tokens = x.reshape(-1, 8).clone()
    tokens[tokens[:, 0].topk(3).indices] = 0
    return tokens.view_as(x)


def routed(x):
    tokens = x.reshape(-1, 8)
    chosen = (tokens[:, 0] > 0).nonzero()[:, 0]
    return tokens.index_put((chosen,), tokens[chosen].tanh()).view_as(x)


@pytest.mark.parametrize(
    ("function", "call", "node"),
    [
        (lambda x: x / x.abs().max(), "max", "ReduceMax"),
        (lambda x: x.softmax(0), "softmax", "Softmax"),
        (lambda x: x / x.shape[0], "div", "Div"),
        (lambda x: x.transpose(0, 1).reshape(x.shape), "reshape", "Reshape"),
        (with_capacity, "topk", "TopK"),
        (lambda x: x / x.abs().max().item(), "div", None),
        (lambda x: x.tanh() if len(x) > 1 else x.relu(), "tanh", None),
    ],
)
def test_the_op_that_mixes_rows_is_the_only_suspect(function, call, node):
    module, x = dense(function), torch.randn(4, 5, 8)
    assert plainly_mixes(module, x)
    for side, op_type in [(module, call), *([(batched(module, x), node)] if node else [])]:
        report = against_its_rows(side, x)
        assert [(it.op_type, it.module, it.cause) for it in report.suspects] == [
            (op_type, "block", "batch")
        ]
        assert report.verdict == "diverged" and report.first.impact == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x - x.max()).softmax(-1),
        lambda x: x.transpose(0, 1).reshape(-1, 8).tanh().view(5, -1, 8).transpose(0, 1),
        lambda x: x.squeeze().tanh().reshape(x.shape),
        lambda x: torch.stack([row.tanh() for row in x]),
        routed,
    ],
)
def test_rows_that_only_meet_are_not_blamed(function):
    healthy, x = dense(function), torch.randn(4, 5, 8)
    assert not plainly_mixes(healthy, x)
    assert against_its_rows(healthy, x, thorough=True).suspects == ()
    broken = nn.Sequential(healthy, Op(lambda x: x - x.mean(0)))
    assert [each.module for each in against_its_rows(broken, x).suspects] == ["1"]


def test_a_length_that_the_batch_decides_is_named_where_it_is_used():
    def pooled(x, lengths):
        cut = x[:, : int(lengths.max())]
        return cut.mean(1)

    batch = torch.randn(3, 8, 4), torch.tensor([8, 3, 5])
    assert against_its_rows(Op(pooled), batch).first.source.text.startswith("cut =")


@pytest.mark.parametrize("is_right", [False, True])
def test_a_mask_that_is_repeated_for_the_heads_in_another_order(is_right):
    def masked(scores, mask):
        mask = mask.repeat_interleave(2, 0) if is_right else mask.repeat(2, 1)
        return scores.flatten(0, 1).masked_fill(mask, 0).view_as(scores)

    mask = torch.arange(5) >= torch.tensor([[5], [2], [3]])
    report = against_its_rows(Op(masked), (torch.randn(3, 2, 5), mask))
    assert report.verdict == ("match" if is_right else "diverged")
    assert is_right or "in different orders" in report.first.explanation


def test_a_dynamic_quantiser():
    text = "g (float[n,16] x) => (float[n,16] y) { h = MatMul(x, w) y = Tanh(h) }"
    int8 = narrow("dynamic", parse(text, w=normal(16, 16, scale=0.2)))
    x = normal(3, 16) * np.float32([[1], [1], [20]])
    assert not np.allclose(run(int8, {"x": x})[0][:1], run(int8, {"x": x[:1]})[0], atol=1e-2)
    first = against_its_rows(int8, {"x": x}).first
    assert (first.op_type, first.cause) == ("DynamicQuantizeLinear", "batch")
    assert not np.array_equal(first.values().reference, first.values().candidate)
    assert against_its_rows(int8, {"x": x}, atol=1).verdict == "match"


def test_attention_over_the_batch_and_a_norm_in_training():
    x = torch.randn(4, 5, 8)
    layer = nn.TransformerEncoderLayer(8, 2, 8).eval()
    assert against_its_rows(layer, x).first.module == "self_attn"
    assert "eval()" in against_its_rows(nn.BatchNorm1d(5), x).first.explanation
    assert against_its_rows(Op(F.dropout), x).first.cause == "nondeterministic"


def test_rounding_that_changes_with_the_batch_is_a_match():
    def magnified(x):
        rounded = x * (1 + 2e-7 * (len(x) > 1))  # as another kernel for another size would
        return (rounded * 1e4).sin()

    module, x = Op(magnified), torch.randn(4, 8)
    assert plainly_mixes(module, x)
    report = against_its_rows(module, x)
    assert report.verdict == "match" and "rounding" in str(report)


def test_what_is_not_rounding_is_no_match():
    x = torch.randn(4, 8)
    assert against_its_rows(Op(lambda x: x * (1 + 5e-4 * len(x))), x).first.cause == "batch"
    numbered = Op(lambda x: (x.tanh(), torch.arange(len(x)) * 1.0))
    assert against_its_rows(numbered, x).verdict != "match"
    frozen = batched(Op(lambda x: x.view(len(x), 8) * 2), x[:1])
    report = against_its_rows(frozen, x)
    assert (report.verdict, report.first) == ("inconclusive", None) and "raised" in str(report)


def test_each_output_is_joined_along_its_own_batch_axis():
    x = torch.randn(4, 5, 8)
    assert len(against_its_rows(nn.LSTM(8, 4, batch_first=True), x).outputs) == 3
    report = against_its_rows(Op(lambda x: (x.sum(1).squeeze(), x.mean())), x)
    assert (report.verdict, report.caveats) == ("match", ("only the candidate has output '1'",))


def test_a_file_for_one_row_against_the_modules_batch():
    x = torch.randn(4, 8)
    for function, cause in [(torch.tanh, None), (lambda x: x - x.mean(), "batch")]:
        module = dense(function)
        first = dv.find_first_divergence(module, RowByRow(export(module, x[:1])), x).first
        assert (first and first.cause) == cause


def test_sides_that_differ_anyway_get_the_usual_report():
    module, x = dense(torch.tanh), torch.randn(4, 8)
    model = batched(module, x)
    module.after[0].weight.data *= 1.1
    report = dv.find_first_divergence(RowByRow(module), model, x)
    assert report.first.cause == "weights" and "even when both get the same row" in str(report)


def test_where_holds_for_each_row_too():
    def filled(filler):
        return Op(lambda x, mask: torch.where(mask, x - x.mean(), filler))

    batch = torch.randn(3, 4), torch.arange(4) < torch.tensor([[4], [2], [3]])
    report = dv.find_first_divergence(
        RowByRow(filled(0.0)), filled(1.0), batch, where={"0": batch[1]}
    )
    assert (report.first.op_type, report.first.cause) == ("mean", "batch")


def test_several_batches_of_which_the_last_has_one_row():
    module, x = dense(lambda x: x / x.abs().max()), torch.randn(4, 8)
    report = dv.find_first_divergence(RowByRow(module), module, samples=[x[[0, 0]], x, x[:1]])
    assert (report.diverged_at, report.first.cause) == ((1,), "batch")


@pytest.mark.parametrize(
    ("sides", "rows", "words"),
    [
        (lambda it: (RowByRow(it), it), 1, "two rows or more"),
        (lambda it: (RowByRow(it), RowByRow(it)), 2, "only one side"),
        (lambda it: (RowByRow(torch.tanh), it), 2, "takes no program"),
        (lambda it: (RowByRow(nn.BatchNorm1d(8)), it), 2, r"not run on one row.*eval\(\)"),
    ],
)
def test_what_cannot_be_run_row_by_row(sides, rows, words):
    with pytest.raises(dv.DivergenceError, match=words):
        dv.find_first_divergence(*sides(dense(torch.tanh)), torch.randn(rows, 8))
