"""Python branches on how many elements were selected, although no input changes its shape."""

import pytest
import torch
from modules import Op, export

import divergence as dv

pytestmark = pytest.mark.filterwarnings("ignore")
SELECTIONS = {
    "mask": lambda boxes: boxes[boxes[:, 4] > 0.3],
    "nonzero": lambda boxes: boxes[(boxes[:, 4] > 0.3).nonzero()[:, 0]],
    "joined": lambda boxes: torch.cat([boxes[boxes[:, at] > 1] for at in (3, 4)]),
}


def or_a_blank(is_empty):
    def step(kept):
        if is_empty(kept):
            return kept.new_zeros(1, 5)
        return kept.sigmoid()

    return step


def at_most_30(kept):
    if len(kept) > 30:
        kept = kept[kept[:, 4].topk(30).indices]
    return kept


def detector(step, select=SELECTIONS["mask"], rows=48, **options):
    module, example = Op(lambda boxes: step(select(boxes))), torch.randn(rows, 5)
    return module, export(module, example, input_names=["boxes"], **options), example


@pytest.mark.parametrize(
    "step",
    [
        or_a_blank(lambda kept: kept.shape[0] == 0),
        or_a_blank(lambda kept: kept.numel() == 0),
        or_a_blank(lambda kept: not len(kept)),
        at_most_30,
        lambda kept: kept.sum(0) / max(len(kept), 1),
        lambda kept: torch.stack([box.tanh() for box in kept]),
    ],
)
def test_a_count_that_tracing_froze_is_found_from_the_example(step):
    module, model, example = detector(step)
    assert dv.find_first_divergence(module, model, example).verdict == "match"
    report = dv.find_first_divergence(module, model, example, explore=True)
    assert (report.verdict, report.first.cause) == ("diverged", "frozen-value"), report


@pytest.mark.parametrize("selection", SELECTIONS)
def test_a_users_sample_with_nothing_selected_is_no_wrong_translation(selection):
    step = or_a_blank(lambda kept: kept.size(0) == 0)
    module, model, example = detector(step, SELECTIONS[selection])
    first = dv.find_first_divergence(module, model, torch.zeros_like(example)).first
    assert first.cause == "frozen-value" and "kept.size(0) == 0" in first.source.text


def test_a_loop_over_more_boxes_than_the_example_had():
    def each_box(kept):
        rows = kept[:, 4].argsort()
        return torch.stack([kept[rows[at]].tanh() for at in range(len(rows))])

    module, model, example = detector(each_box)
    assert dv.find_first_divergence(module, model, example + 0.5).first.cause == "frozen-value"


def test_a_count_that_stays_in_tensor_ops_is_not_explored():
    report = dv.assert_consistent(*detector(lambda kept: kept.view(kept.shape[0], 1, 5).tanh()))
    assert report.samples == 1 and not report.notes


def test_a_limit_on_a_size_is_not_taken_for_fixed_where_values_move_it():
    sides = detector(at_most_30, rows=8, dynamic_axes={"boxes": {0: "n"}})
    report = dv.find_first_divergence(*sides, explore=True)
    assert report.first.cause == "frozen-value"
    assert "along 'n'" in report.explored and "only through the values" in report.explored


@pytest.mark.parametrize("seed", range(8))
def test_an_index_that_most_changes_leave_alone_is_moved(seed):
    def trimmed(frames):
        loud = (frames.pow(2).mean(1) > 0.8).nonzero()[:, 0]
        return frames[int(loud[0]) : int(loud[-1]) + 1].tanh()

    torch.manual_seed(seed)
    module, example = Op(trimmed), torch.randn(30, 16)
    report = dv.find_first_divergence(module, export(module, example), example, explore=True)
    assert report.verdict == "diverged" and report.first.cause in ("frozen-value", "unknown")


def test_a_count_is_not_turned_by_values_that_no_user_has():
    module = Op(lambda x: or_a_blank(lambda kept: kept.numel() == 0)(x[x[:, 4] < 500]))
    example = torch.rand(8, 5)
    report = dv.assert_consistent(module, export(module, example), example)
    assert "takes the other way" in report.notes[0]
