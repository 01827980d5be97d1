"""A made-up input never crashes or hangs the process, nor reads outside a tensor."""

import copy
import logging

import pytest
import torch
from modules import Op, export
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence

import divergence as dv
from divergence import budgets
from divergence.pytorch.indices import IndexCheck
from divergence.pytorch.module import Module
from divergence.pytorch.tracing.trace import trace

pytestmark = pytest.mark.filterwarnings("ignore")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 256, batch_first=True)

    def forward(self, x, lengths, hidden, cell):
        return self.lstm(pack_padded_sequence(x, lengths, True), (hidden, cell))[1][0]


class Pooling(nn.Module):
    def forward(self, images, boxes):
        from torchvision.ops import roi_align

        pooled = roi_align(images, boxes, 2)
        return pooled / int(images.shape[3])


def state(rows):
    return torch.randn(1, rows, 256), torch.randn(1, rows, 256)


def bags(offsets):
    return F.embedding_bag(torch.arange(9), torch.randn(9, 4), offsets)


def segments(data, offsets):
    return torch.segment_reduce(data, "sum", offsets=offsets)


def ctc(scores, targets):
    return F.ctc_loss(scores.log_softmax(2), targets, [6], [2])


def product(data, rows, columns):
    shape = len(rows) - 1, len(data)
    return torch.sparse_csr_tensor(rows, columns, torch.ones(len(columns)), shape) @ data


def adjacent(data, edges):
    return torch.sparse_coo_tensor(edges, torch.ones(edges.shape[1]), (len(data),) * 2) @ data


T = torch.tensor
STEPS, DATA, SCORES = torch.randn(3, 6, 8), torch.randn(9, 4), torch.randn(6, 1, 5)
# A function, arguments that it takes, and arguments that its kernel does not refuse.
CASES = {
    "state": (Recurrent(), (STEPS, T([6] * 3), *state(3)), (STEPS, T([6] * 3), *state(1))),
    "lengths": (Recurrent(), (STEPS, T([6, 4, 2]), *state(3)), (STEPS, T([7, 4, 2]), *state(3))),
    "bags": (bags, (T([0, 3, 7]),), (T([0, 7, 3]),)),
    "segments": (segments, (DATA, T([0, 4, 9])), (DATA, T([0, 4, 90]))),
    "ctc": (ctc, (SCORES, T([[1, 4, -100]])), (SCORES, T([[1, 5, -100]]))),
    "rows": (product, (DATA, T([0, 1, 3]), T([0, 4, 8])), (DATA, T([0, 1, 3]), T([0, 4, 9]))),
    "edges": (adjacent, (DATA, T([[0, 1], [2, 8]])), (DATA, T([[0, 1], [2, 9]]))),
}


@pytest.mark.parametrize("name", CASES)
def test_what_a_kernel_takes_for_granted_is_checked(name):
    function, right, wrong = CASES[name]
    with torch.no_grad(), IndexCheck(torch.device("cpu")) as check:
        function(*right)
        assert check.was_needed
        with pytest.raises(IndexError, match="do not fit"):
            function(*wrong)


@pytest.mark.parametrize("name", ["state", "lengths", "segments", "ctc", "rows"])
def test_a_module_with_such_a_kernel_matches_its_copy(name):
    function, example, _ = CASES[name]
    module = Op(function).eval()
    report = dv.assert_consistent(module, copy.deepcopy(module), example)
    assert report.samples > 2 and not report.caveats and not report.notes


def test_a_large_batch_is_not_cut_below_the_images_that_its_boxes_name():
    pytest.importorskip("torchvision")
    example = torch.randn(4, 256, 64, 64), T([[0, 1, 1, 9, 9.0], [3, 0, 0, 7, 7]])
    axes = {"images": {0: "batch", 3: "width"}}
    model = export(Pooling(), example, input_names=["images", "boxes"], dynamic_axes=axes)
    report = dv.find_first_divergence(Pooling(), model, example, explore=True)
    assert report.first.cause == "frozen-value" and "along 'width'" in report.explored


def exported(function, example, axes):
    names = list("abcd")[: len(example)]
    module = function if isinstance(function, nn.Module) else Op(function)
    axes = dict(zip(names, axes, strict=True))
    return module, export(module, example, input_names=names, dynamic_axes=axes), example


def test_keys_and_values_keep_one_length_although_the_file_names_two():
    example = tuple(torch.randn(3, 1, 2, 6, 8))
    sides = exported(F.scaled_dot_product_attention, example, [[2], [2], [2]])
    assert dv.assert_consistent(*sides).samples > 5


def test_a_packed_lstm_is_not_given_the_state_of_more_layers():
    example = CASES["state"][1]
    assert dv.assert_consistent(*exported(Recurrent(), example, [[1], [], [0], [0]])).samples > 2


def test_nor_is_it_in_a_trace_that_a_cause_makes():
    module, (x, lengths, hidden, cell) = Module(Recurrent().eval()), CASES["state"][1]
    call = module.bind((x, lengths, hidden, cell), [])
    deeper = module.bind((x, lengths, hidden.repeat(2, 1, 1), cell.repeat(2, 1, 1)), [])
    with pytest.raises(IndexError, match="does not fit its layers"):
        trace(module, deeper, [], original=trace(module, call, []))


def test_made_up_boxes_keep_their_corners_in_order():
    nms = pytest.importorskip("torchvision").ops.nms
    example = torch.rand(30, 4).cumsum(1), torch.randn(30)
    given = []

    def suppressed(boxes, scores):
        given.append(boxes)
        return nms(boxes, scores, 0.5)

    dv.assert_consistent(*exported(suppressed, example, [{0: "n"}, {0: "n"}]))
    assert max(map(len, given)) > 30 and (torch.cat(given).diff() >= 0).all()


def suppressed_and_logged(boxes, scores):
    from torchvision.ops import nms

    logging.debug("%d small boxes", (boxes[:, 2] - boxes[:, 0] < 1).sum().item())
    return nms(boxes, scores, 0.5)


def test_an_input_that_turns_boxes_inside_out_does_not_count():
    pytest.importorskip("torchvision")
    example = torch.rand(30, 4).cumsum(1), torch.randn(30)
    sides = exported(suppressed_and_logged, example, [{0: "n"}, {0: "n"}])
    assert dv.assert_consistent(*sides).samples > 3


def test_an_example_whose_own_boxes_are_inside_out_is_still_explored():
    pytest.importorskip("torchvision")
    module = Op(suppressed_and_logged)
    report = dv.assert_consistent(
        module, copy.deepcopy(module), (torch.rand(30, 4), torch.rand(30))
    )
    assert report.samples > 3 and not report.notes


def halved_to_four(x):
    while x.shape[1] != 4:
        x = F.avg_pool1d(x[None], 2, ceil_mode=True)[0]
    return x


def scaled_down(x):
    x = x * 2 if x.isinf().any() else x
    while x.abs().max() > 1:
        x = x / 2
    return x


def doubled_to_64(x):
    def is_done():
        return x.shape[1] == 64

    while True:
        if is_done():
            return x
        x = torch.cat([x, x], 1)


@pytest.mark.parametrize("function", [halved_to_four, scaled_down, doubled_to_64])
def test_an_input_on_which_a_loop_never_ends_does_not_count(function, monkeypatch):
    monkeypatch.setattr(budgets, "SPARE_STEPS", 200)
    monkeypatch.setattr(budgets, "GROWN_VALUE_BYTES", 1 << 20)
    assert dv.assert_consistent(Op(function), Op(function), torch.randn(2, 16) * 3).samples > 3


def test_a_diagnosis_outlasts_a_loop_that_ends_only_for_some_sizes():
    module, model, _ = exported(halved_to_four, (torch.randn(2, 8),), [[1]])
    assert dv.find_first_divergence(module, model, torch.randn(2, 16)).first.cause == "frozen-value"


def test_a_module_with_cond_is_watched_under_the_check():
    module = Op(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    report = dv.assert_consistent(module, copy.deepcopy(module), torch.ones(2))
    assert not any("watched" in note for note in report.notes)
