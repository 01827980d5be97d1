"""A made-up input never reaches a kernel that would read or write outside its tensors."""

import copy

import pytest
import torch
from modules import Op, export
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence

import divergence as dv
from divergence.pytorch.indices import IndexCheck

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


def test_a_module_with_cond_is_watched_under_the_check():
    module = Op(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    report = dv.assert_consistent(module, copy.deepcopy(module), torch.ones(2))
    assert not any("watched" in note for note in report.notes)
