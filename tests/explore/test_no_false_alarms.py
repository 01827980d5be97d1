"""Made-up inputs are valid ones, and what they provoke in a sound model fails no gate."""

import copy
import pickle

import numpy as np
import onnxruntime as ort
import pytest
import torch
from graphs import mlp, normal, parse
from modules import Op, export
from narrowing import narrow
from torch import nn
from torch.nn import functional as F

import divergence as dv
from divergence.pytorch.indices import IndexCheck

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = {0: "batch", 1: "length"}


def passes(module, example, axes=None, **options):
    model = export(module, tuple(example.values()), input_names=list(example), dynamic_axes=axes)
    report = dv.assert_consistent(module, model, example, **options)
    assert report.caveats == (), report
    return report


class Checked(nn.Module):
    """Keeps every call's arguments, and reads them all."""

    def __init__(self):
        super().__init__()
        self.table, self.places = nn.Embedding(20, 4), nn.Embedding(500, 4)

    def forward(self, input_ids, attention_mask, position_ids, past):
        new = self.table(input_ids) + self.places(position_ids)
        seen = torch.cat([past, new], 1) * attention_mask[..., None]
        return new + seen.sum(1, keepdim=True)


@pytest.mark.parametrize("spanned", ["past + new", "total", None])
def test_a_mask_positions_and_a_cache_stay_consistent(spanned):
    module = Checked().eval()
    example = {
        "input_ids": torch.tensor([[4, 7, 9]]),
        "attention_mask": torch.ones(1, 5),
        "position_ids": torch.tensor([[2, 3, 4]]),
        "past": torch.randn(1, 2, 4),
    }
    names = "new", spanned, "new", "past"
    axes = {
        key: {0: "batch", 1: name} if spanned else [0, 1]
        for key, name in zip(example, names, strict=True)
    }
    model = export(module, tuple(example.values()), input_names=list(example), dynamic_axes=axes)
    with dv.capture(module) as calls:
        dv.assert_consistent(module, model, example)
    for call in calls:
        ids, mask, positions, past = call.values()
        assert 4 <= ids.min() <= ids.max() <= 9
        assert mask.shape == (len(ids), past.shape[1] + ids.shape[1])
        assert positions.tolist() == [list(range(past.shape[1], mask.shape[1]))] * len(ids)
    shapes = {(*call["input_ids"].shape, call["past"].shape[1]) for call in calls}
    assert all(len(set(sizes)) > 3 for sizes in zip(*shapes, strict=True))
    assert {call["attention_mask"][-1, 0].item() for call in calls} == {0, 1}


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.lstm = nn.Embedding(9, 4), nn.GRU(4, 4, batch_first=True)

    def forward(self, ids, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(self.table(ids), lengths, batch_first=True)
        return self.lstm(packed)[1][0]


def test_lengths_stay_sorted_and_the_padding_token_follows_them():
    module = Packed().eval()
    example = {"ids": torch.tensor([[1, 2, 3, 4], [5, 6, 0, 0]]), "lengths": torch.tensor([4, 2])}
    with dv.capture(module) as calls:
        dv.assert_consistent(module, copy.deepcopy(module), example)
    for ids, lengths in (call.values() for call in calls):
        assert (ids != 0).sum(1).tolist() == lengths.tolist() == sorted(lengths.tolist())[::-1]
    assert len({call["ids"].shape for call in calls}) > 10


class Masked(nn.Module):
    def forward(self, x, mask):
        return F.scaled_dot_product_attention(x, x, x, mask)


def test_a_causal_mask_is_built_for_each_length():
    module, example = Masked(), {"x": torch.randn(2, 1, 5, 4), "mask": torch.ones(5, 5).tril() > 0}
    with dv.capture(module) as calls:
        dv.assert_consistent(module, Masked(), example)
    assert all(torch.equal(it["mask"], torch.ones_like(it["mask"]).tril()) for it in calls)
    assert len({len(call["mask"]) for call in calls}) > 5


class Filling(nn.Module):
    def __init__(self, filler):
        super().__init__()
        self.filler = filler

    def forward(self, x, key_padding_mask):
        hidden = torch.where(key_padding_mask[..., None], x * self.filler, x.tanh())
        return hidden, hidden.transpose(1, 2), hidden.transpose(0, 1), hidden[:, 0]


def test_only_what_the_mask_keeps_is_judged():
    example = torch.randn(2, 6, 9), torch.zeros(2, 6, dtype=torch.bool)
    report = dv.assert_consistent(Filling(1), Filling(3), example)
    assert "padding on the right" in report.explored
    assert "padding on the left" in report.notes[0]  # where the last output is only padding


def test_sizes_that_the_reference_refuses_are_named_and_not_counted():
    module = nn.Sequential(nn.Flatten(), nn.Linear(12, 2))
    report = passes(module, {"input": torch.randn(1, 3, 4)}, {"input": {1: "length"}})
    assert report.samples == 1 and "No other size along 'length'" in str(report)


def test_an_input_on_which_the_reference_is_not_finite_does_not_count():
    safe = Op(lambda x: x.std(1).nan_to_num())
    assert dv.assert_consistent(Op(lambda x: x.std(1)), safe, torch.randn(2, 5)).samples > 5


def test_a_size_that_only_a_module_refuses_is_noted():
    report = dv.assert_consistent(Op(torch.neg), Op(lambda x: -x.view(2, 5)), torch.randn(2, 5))
    assert "Only the candidate raised on" in report.notes[0]


def test_a_module_that_cannot_be_watched_is_named():
    def exact(x):
        assert type(x.sum().item()) is float  # a watched number is of a subclass
        return -x

    assert "not explored" in dv.assert_consistent(Op(exact), Op(torch.neg), torch.ones(2)).notes[0]


def test_a_size_that_a_session_was_told_to_fix_is_no_fault():
    model = parse("g (float[n,4] x) => (float[n,4] y) { y = Tanh(x) }")
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("n", 3)
    session = ort.InferenceSession(model.SerializeToString(), options)
    assert dv.assert_consistent(model, session, {"x": normal(3, 4)}).samples == 1


def test_a_size_that_makes_a_divisor_zero_does_not_end_the_process():
    text = """g (float[n] x) => (float[n] y) {
        size = Shape(x) halves = Div(size, two) ratio = Div(size, halves)
        factor = Cast<to=1>(ratio) y = Mul(x, factor)
    }"""
    model = parse(text, two=np.array([2]))
    assert "sizes from 2 to" in dv.assert_consistent(model, model, {"x": normal(6)}).explored


def test_a_tie_among_repeated_tokens():
    scores = torch.randn(30)
    module = Op(lambda ids: scores[ids].topk(3).indices)
    ids = torch.tensor([[1, 5, 7, 11, 13, 17]])
    model = export(module, ids, input_names=["ids"], dynamic_axes={"ids": {1: "length"}})
    assert dv.find_first_divergence(module, model, ids.repeat(1, 4)).first.cause == "tie"
    assert "(cause: tie)" in str(dv.assert_consistent(module, model, ids))


def test_rounding_that_a_large_input_magnifies():
    def chaotic(x):
        return (x @ weight).sin() if x.max() < 1e5 else torch.sin(x @ weight)

    weight = torch.randn(64, 64) / 8
    other = Op(lambda x: (x.flip(1) @ weight.flip(0)).sin())
    x = torch.randn(2, 64)
    assert not torch.allclose(chaotic(x * 1e5), other(x * 1e5), atol=1e-2)
    assert dv.assert_consistent(Op(chaotic), other, x).samples > 1


def test_quantisation_that_the_user_accepts():
    text = "g (float[n,16] x) => (float[n,16] y) { h = MatMul(x, w) y = Tanh(h) }"
    model, sample = parse(text, w=normal(16, 16, scale=0.2)), {"x": normal(1, 16)}
    int8 = narrow("dynamic", model)
    score = dv.find_first_divergence(model, int8, sample, metric="cosine").score
    report = dv.assert_consistent(model, int8, sample, metric="cosine", target=score)
    assert report.samples > 1 and report.score == score


def test_a_static_model_without_branches_is_run_once_more():
    module, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.randn(2, 4)
    model, runs = export(module, x), []
    module.register_forward_hook(lambda *_: runs.append(1))
    assert dv.assert_consistent(module, model, x).samples == 1 and len(runs) == 2


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.longest = 0

    def forward(self, x):
        self.longest = max(self.longest, x.shape[1])
        KEPT.append(x.shape[1])
        return x.mul_(2)


KEPT = []


def test_the_module_and_the_example_are_left_as_they_were():
    module, x = Caching(), torch.randn(2, 5)
    before = x.clone()
    dv.assert_consistent(module, Caching(), x)
    assert module.longest == 0 and torch.equal(x, before)
    assert {type(each) for each in pickle.loads(pickle.dumps(KEPT))} == {int}
    assert {type(each + 1) for each in KEPT} == {int}


@pytest.mark.parametrize("wrap", [torch.jit.script, lambda it: torch.compile(it, backend="eager")])
def test_scripted_and_compiled_modules(wrap):
    module = nn.Sequential(nn.Linear(4, 4), nn.Softmax(1))
    assert dv.assert_consistent(module, wrap(module), torch.randn(2, 4)).samples > 3


def test_what_cannot_be_run_again_says_so(tmp_path):
    model, feeds = mlp()
    recording = dv.Recording(model, dv.record(model, feeds, tmp_path / "run.recording"))
    assert "no other input was tried" in str(dv.assert_consistent(model, recording))
    report = dv.assert_consistent(np.tanh, np.tanh, 0.5)
    assert "not explored" in str(report) and report.inputs == 0.5


@pytest.mark.parametrize(
    "run",
    [
        lambda table, at: F.embedding(at, table),
        lambda table, at: table[at],
        lambda table, at: table[:, 0].gather(0, at),
        lambda table, at: table.index_select(0, at),
    ],
)
def test_an_index_is_checked_before_a_gpu_would_assert(run):
    table = torch.randn(4, 3)
    with IndexCheck(torch.device("cuda")):
        assert len(run(table, torch.tensor([0, 3]))) == 2
        with pytest.raises(IndexError, match="outside an axis of size 4"):
            run(table, torch.tensor([0, 4]))
