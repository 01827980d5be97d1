"""One example is enough to find an export that is right only on it."""

import numpy as np
import onnxruntime as ort
import pytest
import torch
from graphs import normal, parse
from modules import Op, export
from torch import nn
from torch.nn import functional as F

import divergence as dv

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = {0: "batch", 1: "length"}


class Encoder(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.places, self.mix = fault, nn.Parameter(torch.randn(64, 4)), nn.Linear(4, 4)

    def forward(self, x, mask):
        x = self.mix(x + self.places[: x.shape[1]])
        scores = x @ x.transpose(1, 2)
        is_full = (
            mask.all() if self.fault == "padding" else self.fault == "left" and mask[0, 0] == 0
        )
        if not is_full:
            scores = scores.masked_fill(mask[:, None] == 0, -1e4)
        if self.fault == "long" and x.shape[1] > 20:
            scores = scores / 2
        pooled = (scores.softmax(-1) @ x * mask[..., None]).sum(1)
        if self.fault == "batch":
            return pooled.reshape(len(pooled), -1)
        if self.fault == "loud" and pooled.abs().max() > 30:
            return F.normalize(pooled)
        return pooled / (int(x.shape[1]) if self.fault == "length" else mask.sum(1, keepdim=True))


def encoder(fault):
    module, example = Encoder(fault).eval(), (torch.randn(1, 6, 4), torch.ones(1, 6))
    axes = {"x": ROWS, "mask": ROWS}
    return module, export(module, example, input_names=list(axes), dynamic_axes=axes), example


def traced(function, *example, axes=None):
    names = list("abc")[: len(example)]
    dynamic = dict(zip(names, axes, strict=False)) if axes else None
    module = function if isinstance(function, nn.Module) else Op(function)
    return module, export(module, example, input_names=names, dynamic_axes=dynamic), example


def plainly_differs(module, model, arguments):
    session = ort.InferenceSession(model.SerializeToString())
    feeds = {
        it.name: value.numpy() for it, value in zip(session.get_inputs(), arguments, strict=False)
    }
    expected, (actual,) = module(*arguments).detach().numpy(), session.run(None, feeds)
    return expected.shape != actual.shape or not np.allclose(actual, expected, atol=1e-3)


def found(module, model, example):
    assert dv.find_first_divergence(module, model, example).verdict == "match"
    report = dv.find_first_divergence(module, model, example, explore=True)
    assert (report.verdict, report.first.cause) == ("diverged", "frozen-value"), report
    assert dv.find_first_divergence(module, model, report.inputs).verdict == "diverged"
    return report


@pytest.mark.parametrize(
    ("fault", "words", "shape"),
    [
        ("length", "other sizes tried along 'length'; right at 6", (1, 1, 4)),
        ("batch", "from 2 along 'batch'; right up to 1", (2, 1, 4)),
        ("long", "from 21 along 'length'; right up to 20", (1, 21, 4)),
        ("padding", "with padding on the left or the right.", (1, 2, 4)),
        ("left", "with padding on the left.", (1, 2, 4)),
        ("loud", "with 'x' multiplied by", None),
    ],
)
def test_the_smallest_input_that_fails_is_handed_over(fault, words, shape):
    module, model, example = encoder(fault)
    report = found(module, model, example)
    assert words in report.explored
    assert shape in (None, report.inputs["x"].shape)
    assert plainly_differs(module, model, list(report.inputs.values()))
    assert 0 < report.sample < report.samples and report.sample in report.diverged_at


def test_the_gate_explores_unless_told_not_to():
    sides = encoder("length")
    with pytest.raises(AssertionError, match="frozen-value"):
        dv.assert_consistent(*sides)
    report = dv.assert_consistent(*sides, explore=False)
    assert report.samples == 1 and "explore=True" in str(report)


def test_a_match_says_what_it_covered_and_loads_the_model_once():
    report = dv.assert_consistent(*encoder(None))
    assert f"agree on {report.samples - 1} made-up inputs" in report.explored
    assert "'batch'" in report.explored and "right and the left" in report.explored
    assert report.sessions == 1 and "explore=True" not in str(report)


def test_it_is_seeded_and_leaves_the_random_state_alone():
    sides, state = encoder("loud"), torch.get_rng_state()
    one, other = (dv.find_first_divergence(*sides, explore=True) for _ in range(2))
    assert str(one) == str(other) and torch.equal(one.inputs["x"], other.inputs["x"])
    assert torch.equal(state, torch.get_rng_state())


LIMIT = 700


def in_chunks(x):
    return torch.cat([x[:, at : at + LIMIT].softmax(1) for at in range(0, x.shape[1], LIMIT)], 1)


@pytest.mark.parametrize(
    ("function", "size"),
    [
        (lambda x: x.tanh() if x.shape[1] * 2 + 1 > LIMIT else x.sin(), 350),
        (lambda x: x.tanh() if x[:, ::8].shape[1] > 50 else x.sin(), 401),
        (lambda x: x.tanh() if len(x[0]) >= LIMIT else x.sin(), 700),
        (lambda x: x.tanh() if int(x.size(1)) > LIMIT else x.sin(), 701),
        (lambda x: x.tanh() if x.shape[1] == 77 else x.sin(), 77),
        (lambda x: x.tanh() if x.numel() % 37 == 0 else x.sin(), 37),
        (in_chunks, 701),
    ],
)
def test_a_threshold_on_a_size_is_solved_for(function, size):
    report = found(*traced(function, torch.randn(1, 6), axes=[{1: "length"}]))
    assert report.inputs[0].shape == (1, size)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / 255 if x.max() > 1 else x * 1,
        lambda x: x.abs() if x.min() < -50 else x * 1,
        lambda x: x + 1 if float(x.std()) < 1e-3 else x * 1,
        lambda x: x + 1 if (x == 0).all() else x * 1,
        lambda x: x.nan_to_num() if x.isnan().any() else x * 1,
        lambda x: x / x.sum().item(),
        lambda x: x * torch.from_numpy(x.numpy() ** 2),
        lambda x: (x.tanh() if x.mean() > 100 else x * 1) if x.max() > 10 else x * 1,
    ],
)
def test_a_branch_on_a_value_is_turned(function):
    found(*traced(function, torch.rand(2, 6)))


def test_a_threshold_in_a_long_recording_is_reached_and_a_huge_one_is_named():
    def clipped(limit):
        return traced(lambda x: (x[:, :limit] if x.shape[1] > limit else x) * 2, sound, axes=[ROWS])

    sound = torch.randn(1, 16_000)
    assert "from 160001 along 'length'" in found(*clipped(160_000)).explored
    assert "turns near 1000000001 along" in dv.assert_consistent(*clipped(10**9)).notes[0]


def test_a_tensor_that_a_size_decides_is_no_wrong_weight_and_the_branch_is_named():
    def rotated(x):
        base = 100.0
        if x.shape[1] > 512:
            base *= 4
        return x * torch.from_numpy(base ** np.linspace(0, 1, 4, dtype="f"))

    report = found(*traced(rotated, torch.randn(1, 6, 4), axes=[ROWS]))
    assert f"test_found_inputs.py:{rotated.__code__.co_firstlineno + 2}." in report.explored


def test_the_longest_of_some_lengths_is_not_taken_for_a_size():
    def pooled(x, lengths):
        kept = torch.arange(lengths.max().item())[None] < lengths[:, None]
        return (x[:, : kept.shape[1]] * kept).sum(1) / kept.shape[1]

    sides = traced(pooled, torch.randn(2, 8), torch.tensor([8, 3]), axes=[ROWS, {0: "batch"}])
    assert "changes with the values of 'args.1'" in found(*sides).first.explanation


class Tagger(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 5, batch_first=True), head

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True)
        return self.head(nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], True)[0])


def tagger(head):
    example = torch.randn(3, 6, 4), torch.tensor([6, 4, 2])
    return traced(Tagger(head).eval(), *example, axes=[ROWS, {0: "batch"}])


def test_a_mean_over_a_packed_sequence_goes_wrong_once_every_row_is_padded():
    module, model, example = tagger(lambda states: states.mean(1))
    report = dv.find_first_divergence(module, model, example, explore=True)
    assert report.verdict == "diverged" and "padding in every row" in report.explored
    assert plainly_differs(module, model, list(report.inputs.values()))


def test_a_packed_sequence_may_end_at_its_longest_row():
    report = dv.assert_consistent(*tagger(torch.sigmoid))
    assert report.caveats == () and not report.notes


def test_a_branch_that_a_traced_module_lacks_is_named():
    def halved(x):
        if x.shape[1] > 20:
            x = x / 2
        return x.softmax(1)

    module, example = Op(halved), torch.randn(1, 6)
    report = dv.find_first_divergence(
        module, torch.jit.trace(module, example), example, explore=True
    )
    line = halved.__code__.co_firstlineno + 1
    assert report.explored.endswith(f"another branch at test_found_inputs.py:{line}.")


def test_a_count_that_python_read_is_named_by_its_line():
    def counted(x, lengths):
        longest = lengths.max().item()
        return x[:, :longest].tanh()

    report = found(*traced(counted, torch.randn(2, 9), torch.tensor([5, 3])))
    assert "longest" in report.first.source.text


def test_a_threshold_that_a_stride_hides_at_first():
    def clipped(x):
        return F.avg_pool1d(x[..., :500] if x.shape[2] > 500 else x, 32).sum(2)

    report = found(*traced(clipped, torch.rand(1, 1, 100), axes=[{2: "length"}]))
    assert "from 512 along 'length'; right up to 511" in report.explored


def test_explore_takes_no_sizes():
    with pytest.raises(dv.DivergenceError, match="True or False"):
        dv.assert_consistent(*encoder(None), explore={"length": 9})


@pytest.mark.parametrize(
    "has_it",
    [
        lambda ids: (ids == 41).any(),
        lambda ids: 41 in ids,
        lambda ids: (ids == 41).sum() > 0,
        lambda ids: (~(ids != 41))[0].any(),
    ],
)
def test_a_token_that_the_code_looks_for_is_put_in(has_it):
    table = torch.randn(50, 4)
    sides = traced(lambda ids: table[ids] * (2 if has_it(ids) else 1), torch.tensor([[3, 9, 5]]))
    assert 41 in found(*sides).inputs[0]


def test_a_lost_guard_is_named_where_the_graph_raises_without_it():
    table = torch.randn(50, 4)

    def looked_up(ids):
        if (ids >= 50).any():
            ids = torch.where(ids >= 50, 0, ids)
        return F.embedding(ids, table)

    report = found(*traced(looked_up, torch.tensor([[3, 9, 5]])))
    assert report.first.source.text.startswith("if ") and report.inputs[0].max() >= 50


def test_a_number_in_a_lost_branch_is_not_matched_with_an_unrelated_constant():
    class Attention(nn.Module):
        def forward(self, x, mask):
            steps, kept = torch.arange(x.shape[1]), mask[:, None, None].bool()
            if x.shape[1] > 32:
                kept = kept & ((steps[:, None] - steps).abs() < 32)
            return F.scaled_dot_product_attention(*[x[:, None]] * 3, kept)

    example = torch.randn(2, 10, 8) / 4, torch.ones(2, 10, dtype=torch.long)
    module, axes = Attention().eval(), {1: torch.export.Dim.AUTO}
    report = found(module, export(module, example, True, dynamic_shapes=(axes, axes)), example)
    assert "A size decides what PyTorch runs" in report.first.explanation


class EarlyExit(nn.Module):
    def __init__(self):
        super().__init__()
        self.quick, self.slow = nn.Linear(16, 5), nn.Linear(16, 5)

    def forward(self, x):
        scores = self.quick(x).softmax(-1)
        if scores.max() > 0.9:
            return scores
        return self.slow(x).softmax(-1)


class FastPath(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)

    def forward(self, x, mask):
        if mask.all():
            return self.head(x.mean(1))
        return self.head((x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def test_an_early_exit_is_no_wrong_weight():
    report = found(*traced(EarlyExit().eval(), torch.randn(1, 16)))
    assert report.first.source.text == "if scores.max() > 0.9:"


def test_a_layers_own_weights_that_are_swapped_are_no_other_branch():
    class Checked(nn.LayerNorm):
        def forward(self, x):
            assert x.isfinite().all()
            return super().forward(x)

    module, example = Checked(8).eval(), torch.randn(2, 8)
    for weight in module.parameters():
        nn.init.normal_(weight)
    model = export(module, example, opset_version=17)
    inputs = model.graph.node[-1].input
    inputs[1], inputs[2] = inputs[2], inputs[1]
    first = dv.find_first_divergence(module, model, example).first
    assert first.cause == "weights" and first.fix.model


def test_a_branch_is_named_although_both_ways_call_one_layer():
    sides = traced(FastPath().eval(), torch.randn(2, 6, 4), torch.ones(2, 6), axes=[ROWS, ROWS])
    assert found(*sides).first.source.text == "if mask.all():"


def test_a_fault_of_small_inputs_is_followed_to_its_end():
    sides = traced(lambda x: x.topk(min(10, x.shape[0]))[0], torch.randn(30), axes=[{0: "n"}])
    assert "up to 9 along 'n'; right from 10" in found(*sides).explored


def test_an_example_of_zeros_is_given_values():
    found(*traced(lambda x: x.sum(1) / len(x[0]), torch.zeros(2, 6), axes=[ROWS]))


def test_height_and_width_vary_apart():
    def flipped(x):
        return x.flip(-1) if x.shape[-1] > x.shape[-2] else x * 1

    report = found(*traced(flipped, torch.randn(1, 1, 4, 4), axes=[{2: "height", 3: "width"}]))
    assert report.inputs[0].shape[-1] > report.inputs[0].shape[-2]


def test_axes_that_the_file_does_not_name_alike_vary_together():
    example = torch.randn(3, 5), torch.randn(3, 5)
    report = found(*traced(lambda a, b: torch.stack([a, b]) / len(a), *example, axes=[[0], [0]]))
    assert len(report.inputs[0]) == len(report.inputs[1]) != 3


def test_a_size_that_only_the_file_refuses_is_a_fault():
    layer = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)).eval()
    report = found(*traced(layer, torch.randn(2, 5, 8), axes=[ROWS]))
    assert "the candidate raised" in str(report) and report.first.op_type == "Reshape"


def test_one_new_token_with_a_cache():
    def attend(new, cache):
        keys = torch.cat([cache, new], 2)
        return F.scaled_dot_product_attention(new, keys, keys, is_causal=bool(new.shape[2] > 1))

    prompt = torch.randn(1, 2, 5, 8), torch.zeros(1, 2, 0, 8)
    report = found(*traced(attend, *prompt, axes=[{2: "new"}, {2: "past"}]))
    assert [each.shape[2] for each in report.inputs] == [1, 1]


def test_two_files():
    text = "g (float[n,4] x) => (float[4] y) {{ {} }}"
    mean = parse(text.format("y = ReduceMean<keepdims=0>(x, first)"), first=np.array([0]))
    body = "s = ReduceSum<keepdims=0>(x, first) y = Div(s, three)"
    frozen = parse(text.format(body), first=np.array([0]), three=np.float32(3))
    report = dv.find_first_divergence(mean, frozen, {"x": normal(3, 4)}, explore=True)
    assert report.verdict == "diverged" and len(report.inputs["x"]) != 3
    assert dv.find_first_divergence(mean, frozen, report.inputs).verdict == "diverged"


def test_a_rewritten_modules_own_branch():
    faster = Op(lambda x: x.cumsum(1) if x.shape[1] < 900 else x.cumsum(1).flip(1))
    report = dv.find_first_divergence(
        Op(lambda x: x.cumsum(1)), faster, torch.rand(1, 5), explore=True
    )
    assert report.verdict == "diverged" and report.inputs[0].shape == (1, 900)


def test_a_target_is_for_the_users_samples_and_hides_no_frozen_size():
    report = dv.find_first_divergence(*encoder("long"), target=0.5, explore=True)
    assert (report.first.cause, report.target, report.score) == ("frozen-value", None, None)


def test_a_fixed_where_pins_the_sizes_and_a_function_does_not():
    module, model, example = encoder("long")
    name = model.graph.output[0].name
    mask = np.ones(module(*example).shape, bool)
    with pytest.raises(AssertionError, match="frozen-value"):
        dv.assert_consistent(module, model, example, where={name: mask})
    mask.flat[0] = False
    with pytest.warns(UserWarning, match="fixed mask kept other sizes"):
        pinned = dv.assert_consistent(module, model, example, where={name: mask})
    assert pinned.samples == 1 and "pins the sizes" in str(pinned)
    with pytest.raises(AssertionError, match="frozen-value"):
        dv.assert_consistent(module, model, example, where=lambda it: {name: it[1].any(1)})


def test_a_saved_report_keeps_what_was_found_but_no_tensors(tmp_path):
    report = dv.find_first_divergence(*encoder("long"), explore=True)
    report.save(tmp_path / "report.json")
    loaded = dv.Report.load(tmp_path / "report.json")
    assert str(loaded) == str(report) and "right up to 20" in loaded._repr_html_()
    with pytest.raises(dv.DivergenceError, match="loaded report"):
        loaded.inputs  # noqa: B018
