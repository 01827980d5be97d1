"""What a match may claim: every output, and each part of it, was compared."""

import copy
import types
import warnings

import numpy as np
import onnx
import pytest
import torch
from graphs import change_weight, mlp, normal, parse, run
from hypothesis import given
from hypothesis import strategies as st
from modules import Op, dense, export
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import nn

import divergence as dv


def headline(report):
    return " ".join(str(report).split("\n\n")[0].split())


LAYOUTS = {
    "columns": "large = Mul(a, size)  y = Concat<axis = 1>(large, small)",
    "rows": "large = Mul(a, size)  y = Concat<axis = 0>(large, small)",
    "flat": """large = Mul(a, size)  both = Concat<axis = 1>(large, small)
        y = Reshape(both, flat)""",
    "fill": "mask = Greater(x, half)  y = Where(mask, size, small)",
    "added fill": "mask = Greater(x, half)  fill = Where(mask, size, zero)  y = Add(small, fill)",
}


def two_scales(layout, size, rows):
    text = f"""g (float[{rows},6] x) => (float[] y) {{
        a = Cosh(x)  logits = MatMul(x, w)  small = Sigmoid(logits)  {LAYOUTS[layout]} }}"""
    constants = {"size": size, "half": 0.5, "zero": 0}
    weights = {name: np.float32(value) for name, value in constants.items()}
    model = parse(text, w=normal(6, 6, seed=1), flat=np.int64([-1]), **weights)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model, {"x": normal(rows, 6, seed=2)}


@given(
    st.sampled_from(sorted(LAYOUTS)),
    st.sampled_from([1.0, 255.0, 999.0, -999.0, 1e4, -1e4, 1e9, 1e30]),
    st.sampled_from([1, 5, 40]),
    st.sampled_from([1.0, 1.000001, 1.003, 1.05, -1.0]),
)
def test_match_has_no_part_beyond_its_tolerance(layout, size, rows, factor):
    model, feeds = two_scales(layout, size, rows)
    changed = change_weight(model, "w", lambda w: w * factor)
    expected, actual = run(model, feeds)[0], run(changed, feeds)[0]
    is_small = np.abs(expected) <= 1
    gap = np.abs(expected - actual)[is_small].max()
    report = dv.find_first_divergence(model, changed, feeds)
    if gap > 3e-4:
        assert (report.verdict, report.first.node) == ("diverged", "logits")
    if abs(factor - 1) < 1e-5:
        assert report.verdict == "match"


def test_fault_after_the_parts_are_joined():
    text = """g (float[20,6] x) => (float[20,6] y) {
        small = Sigmoid(x)  both = Mul(small, sizes)  y = Mul(both, gains) }"""
    sizes = np.float32([5000] * 4 + [1] * 2)
    model = parse(text, sizes=sizes, gains=np.ones(6, np.float32))
    changed = change_weight(model, "gains", lambda w: np.where(sizes == 1, 1.01, 1))
    first = dv.find_first_divergence(model, changed, normal(20, 6)).first
    assert (first.node, first.cause, bool(first.fix)) == ("y", "weights", True)


@pytest.mark.parametrize("offset", [288.0, 101325.0, [47.6, -122.3, 0.0, 5e3]])
def test_signal_on_a_large_offset(offset):
    text = "g (float[8,4] x) => (float[8,4] y) { signal = MatMul(x, w)  y = Add(signal, offset) }"
    size = 1e-5 * np.abs(offset).max()
    model = parse(text, w=normal(4, 4, scale=size), offset=np.float32(offset))
    first = dv.find_first_divergence(
        model, change_weight(model, "w", np.negative), normal(8, 4)
    ).first
    assert (first.node, first.cause) == ("signal", "weights")


@pytest.mark.parametrize("shift", [-8, -12])
def test_sigmoid_of_an_empty_mask_is_no_alarm(shift):
    module, x = Op(lambda x: torch.sigmoid(x + shift)), torch.randn(40, 8) / 4
    assert dv.find_first_divergence(module, export(module, x), x).verdict == "match"


@pytest.mark.parametrize("shift", [-12, -17])
@pytest.mark.parametrize(
    "gate",
    [
        torch.nn.functional.silu,
        torch.nn.SiLU(inplace=True),
        lambda x: torch.nn.functional.glu(torch.cat([x, x], 1)),
    ],
)
def test_channels_that_a_silu_switches_off_are_no_alarm(gate, shift):
    bias = torch.tensor([shift] * 16 + [0.0] * 48)
    module, x = Op(lambda x: gate(x + bias)), torch.randn(32, 64) / 2
    assert dv.find_first_divergence(module, export(module, x), x).verdict == "match"


def test_a_wrong_silu_is_found_on_tiny_values_too():
    x = torch.randn(32, 64) * 3e-7
    silu, wrong = Op(torch.nn.functional.silu), Op(lambda x: x * 0.501)
    assert dv.find_first_divergence(silu, export(wrong, x), x).verdict == "diverged"


def test_stale_weights_within_float16s_tolerance_are_not_rounding():
    model, feeds = mlp(layers=1)
    stale = change_weight(model, "w0", lambda w: w * (1 + normal(32, 32, seed=9, scale=4e-3)))
    report = dv.find_first_divergence(
        model, convert_float_to_float16(stale, keep_io_types=True), feeds
    )
    assert (report.suspects[0].node, report.suspects[0].cause) == ("mm0", "weights")


def test_part_that_holds_only_rounding_is_no_alarm():
    def residue(x, order):
        large = x * 3000
        return torch.cat([large, order(large, large.flip(1), large.roll(1, 1))], 1)

    one = Op(lambda x: residue(x, lambda a, b, c: (a + b + c) - (c + b + a)))
    other = Op(lambda x: residue(x, lambda a, b, c: (a + c + b) - (c + b + a)))
    x = torch.randn(30, 8)
    assert not torch.equal(one(x), other(x))
    assert dv.find_first_divergence(one, other, x).verdict == "match"


@pytest.mark.parametrize(
    ("reference", "candidate", "rows", "words"),
    [
        (torch.tanh, torch.sin, 0, "output '0' has no elements"),
        (lambda x: x * torch.nan, lambda x: x + torch.nan, 3, "output '0' is all NaN"),
        (lambda x: (x, -x), lambda x: (x,), 3, "only the reference has output '1'"),
    ],
)
def test_match_that_shows_little_says_so_and_warns(reference, candidate, rows, words):
    with pytest.warns(UserWarning, match=words):
        report = dv.assert_consistent(
            Op(reference), Op(candidate), torch.randn(rows, 4), explore=False
        )
    assert f"but {words}" in headline(report)


def test_one_empty_sample_among_others_is_no_caveat():
    samples = [torch.ones(0, 4), torch.ones(2, 4)]
    assert dv.find_first_divergence(Op(torch.abs), Op(torch.relu), samples=samples).caveats == ()


def test_headline_says_when_the_users_tolerance_decided():
    sides, x = (Op(torch.tanh), Op(torch.sin)), torch.rand(4)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert "your rtol and atol decided" in headline(dv.assert_consistent(*sides, x, atol=3))
    assert dv.find_first_divergence(sides[0], sides[0], x, atol=3).caveats == ()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x, y: (x, types.SimpleNamespace(y=y)),
        lambda x, y: (x, torch.distributions.Normal(y, 1)),
        lambda x, y: (x, str(y.sum())),
        lambda x, y: torch.complex(x, y),
        lambda x, y: y.to_sparse(),
    ],
)
def test_no_kind_of_output_is_passed_over(wrap):
    one, other = Op(lambda x: wrap(x, x.tanh())), Op(lambda x: wrap(x, x.sin()))
    x = torch.randn(3, 4)
    assert dv.find_first_divergence(one, one, x, thorough=True).verdict == "match"
    assert dv.find_first_divergence(one, other, x).verdict != "match"


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_input_of_two_modules(layout):
    one, other = Op(lambda a, x: (a @ x).tanh()), Op(lambda a, x: (a @ x).sin())
    inputs = torch.ones(3, 3).tril().to_sparse(layout=layout), torch.randn(3, 4)
    assert dv.assert_consistent(one, Op(lambda a, x: torch.tanh(a @ x)), inputs).verdict == "match"
    assert dv.find_first_divergence(one, other, inputs).first.op_type == "sin"


def test_misshapen_output_is_paired_although_the_counts_differ():
    one, other = Op(lambda x: (x, x.sum(0))), Op(lambda x: (x, x.sum(1), x[0, 0]))
    assert dv.find_first_divergence(one, other, torch.randn(3, 4)).verdict == "diverged"


def test_complex_inputs_and_outputs_are_pairs_in_a_graph():
    module, x = Op(lambda x: x * x).eval(), torch.randn(3, 8, dtype=torch.complex64)
    report = dv.find_first_divergence(module, export(module, x, True), x, thorough=True)
    assert (report.verdict, report.suspects) == ("match", ())


def test_optional_output_of_the_reference():
    text = "g (float[3] x) => (optional(float[3]) y) { t = Tanh(x)  y = Optional(t) }"
    model = parse(text)
    assert dv.find_first_divergence(dv.OnnxReference(model), model, normal(3)).verdict == "match"


def test_item_that_one_side_reads_is_no_label():
    one, other = (
        Op(lambda x, mask=1: x * mask),
        Op(lambda x, mask=None: x if mask is None else 1 / 0),
    )
    with pytest.raises(ZeroDivisionError):
        dv.find_first_divergence(one, other, samples=[(torch.ones(2), torch.zeros(2))])


@pytest.mark.parametrize("how", ["wrapped", "in place", "within forward"])
@pytest.mark.parametrize("factor", [1.001, 2.0])
def test_compiled_code_runs_compiled(how, factor, monkeypatch):
    monkeypatch.setattr("divergence.pytorch.backup._COPIED_BYTES", 0)  # as for a large module
    torch.compiler.reset()

    def wrong(graph, example):
        return lambda *inputs: [each * factor for each in graph(*inputs)]

    module = dense(torch.sin)
    compiled = copy.deepcopy(module)
    if how == "wrapped":
        compiled = torch.compile(compiled, backend=wrong)
    elif how == "in place":
        compiled.compile(backend=wrong)
    else:
        compiled.block.function = torch.compile(lambda x: x.sin(), backend=wrong)
    report = dv.find_first_divergence(module, compiled, torch.randn(6, 8))
    assert report.verdict == "inconclusive" and "Nor does rounding" in " ".join(report.notes)
    assert "compiled" in report.candidate or how == "within forward"


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(3, 4))
        self.calls = 0  # changes too, and is never read

    def forward(self, x):
        result, self.last, self.calls = x - self.last, x.detach(), self.calls + 1
        return result


def test_state_is_recognised():
    module, x = Streaming().eval(), torch.randn(3, 4)
    stateless = copy.deepcopy(module)
    stateless.forward = lambda x: x - stateless.last
    model = export(stateless, x)
    with pytest.warns(UserWarning, match="keeps state"):
        assert "'last'" in dv.assert_consistent(module, model, x).notes[0]
    module(torch.randn(3, 4))
    first = dv.find_first_divergence(module, model, x).first
    assert (first.cause, first.fix) == ("frozen-value", None)


def test_cache_that_changes_no_output_is_no_state():
    class Caching(nn.Module):
        def forward(self, x):
            self.table = getattr(self, "table", torch.arange(4))
            return x + self.table

    assert dv.find_first_divergence(Caching(), Caching(), torch.randn(4)).caveats == ()


def padded(filler):
    return Op(lambda x, mask: {"y": x.masked_fill(mask[..., None] == 0, filler).tanh()})


PADDED = torch.randn(2, 3, 4), torch.tensor([[1, 1, 1], [0, 1, 1]])


def test_where_leaves_out_padding():
    report = dv.find_first_divergence(padded(0), padded(1), PADDED)
    assert report.verdict == "diverged" and "only at positions that input" in report.notes[-1]
    for where in ({"y": PADDED[1]}, lambda sample: {"y": sample[1].bool().numpy()}):
        report = dv.assert_consistent(padded(0), padded(1), samples=[PADDED], where=where)
        assert "where= left elements out" in headline(report)


def test_no_mask_is_suggested_where_an_output_also_differs_outside_it():
    text = """g (float[4] x, float[4] mask) => (float[4] y, float[4] z) {
        y = Add(x, pad)  kept = Mul(x, mask)  z = Mul(kept, gain) }"""
    model = parse(text, pad=np.zeros(4, np.float32), gain=np.float32(1))
    changed = change_weight(model, "pad", lambda _: [0, 0, 0, 9])
    changed = change_weight(changed, "gain", lambda _: 1.001)
    report = dv.find_first_divergence(model, changed, (normal(4), np.float32([1, 1, 1, 0])))
    assert report.verdict == "diverged" and "masks" not in " ".join(report.notes)


@pytest.mark.parametrize("weight", ["a", "c"])
def test_no_node_is_blamed_while_the_outputs_are_crossed(weight):
    body = "{{ {0} = MatMul(x, a)  m = MatMul({0}, b)  {1} = MatMul(m, c) }}"
    head = "g (float[2,8] x) => (float[2,8] p, float[2,8] m, float[2,8] q) "
    weights = {name: normal(8, 8, seed=at, scale=0.4) for at, name in enumerate("abc")}
    model = parse(head + body.format("p", "q"), **weights)
    crossed = change_weight(
        parse(head + body.format("q", "p"), **weights), weight, lambda w: w * 1.01
    )
    report = dv.find_first_divergence(model, crossed, normal(2, 8))
    order = {"p": "q", "m": "m", "q": "p"}
    assert report.verdict == "inconclusive" and str(order) in " ".join(report.notes)
    report = dv.find_first_divergence(model, crossed, normal(2, 8), outputs=order)
    assert [each.cause for each in report.suspects] == ["weights"]


def test_where_holds_for_impacts_fixes_and_the_worst_element():
    text = "g (float[4,3] x) => (float[4,3] y) { shifted = Add(x, pad)  y = Mul(shifted, gain) }"
    model = parse(text, pad=np.zeros((4, 1), np.float32), gain=np.float32([1, 2, 3]))
    changed = change_weight(model, "pad", lambda w: np.float32([[9], [0], [0], [0]]))
    changed = change_weight(changed, "gain", lambda w: np.float32([1, 2, 3.1]))
    x = np.float32([[1] * 3, [1] * 3, [5] * 3, [1] * 3]) + normal(4, 3, scale=0.1)
    report = dv.find_first_divergence(model, changed, x, where={"y": [False, True, True, True]})
    assert [(s.node, s.impact) for s in report.suspects] == [("y", 1), ("shifted", 0)]
    assert report.outputs["y"].index == (2, 2) and "agree exactly" in report.first.fix.description


@pytest.mark.parametrize(
    ("where", "words"),
    [
        ({"z": [True]}, "where= names 'z'"),
        ({"y": np.ones((3, 2), bool)}, r"has shape \[3, 2\]"),
        ({"y": np.full(2, 0.5)}, "is no mask"),
        (np.ones(2, bool), "takes a mapping"),
    ],
)
def test_bad_where(where, words):
    with pytest.raises(dv.DivergenceError, match=words):
        dv.find_first_divergence(padded(0), padded(1), PADDED, where=where)


def test_caveats_are_saved(tmp_path):
    model, _ = mlp()
    onnx.save(model, tmp_path / "m.onnx")
    dv.find_first_divergence(model, tmp_path / "m.onnx", normal(0, 32)).save(tmp_path / "r.json")
    assert dv.Report.load(tmp_path / "r.json").caveats == ("output 'y' has no elements",)


def through(kind, output="double"):
    """A float64 graph whose middle is computed in the type that has this number."""
    text = f"""g (double[4,8] x) => ({output}[4,8] y) {{
        narrow = Cast<to = {kind}>(x)  t = Tanh(narrow)  wide = Cast<to = 11>(t)
        product = Mul(wide, x)  y = Cast<to = {11 if output == "double" else 1}>(product) }}"""
    return parse(text)


@pytest.mark.parametrize("options", [{}, {"rtol": 1e-12}])
def test_float64_that_is_computed_in_float32_is_not_put_down_to_its_type(options):
    x = np.random.default_rng(0).standard_normal((4, 8))
    report = dv.find_first_divergence(through(11), through(1), x, **options)
    assert (report.verdict, report.first.node) == ("diverged", "t") and not report.notes


@pytest.mark.parametrize("other", [through(11), through(1, "float")])
def test_outputs_that_are_as_exact_as_their_types_get_no_note(other):
    x = np.random.default_rng(0).standard_normal((4, 8))
    report = dv.find_first_divergence(through(11), other, x)
    assert report.verdict == "match" and "float64" not in " ".join(report.notes)


def classifier(body):
    model = parse(f"""g (float[4,3] x) => (seq(map(int64, float)) y) {{
        {body}  y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1, 2]>(p) }}""")
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    return model


def test_scores_in_a_map_are_not_taken_for_float64():
    models = classifier("p = Softmax(x)"), classifier("s = LogSoftmax(x)  p = Exp(s)")
    report = dv.find_first_divergence(*models, normal(4, 3))
    assert report.verdict == "match" and "float64" not in str(report)


def test_heads_are_not_blamed_when_they_are_crossed_behind_a_fault():
    model = parse(
        """g (float[4, 8] x) => (float[4, 8] a, float[4, 8] b) {
            h = MatMul(x, w)
            a = Tanh(h)
            b = Sin(h)
        }""",
        w=normal(8, 8),
    )
    crossed = change_weight(model, "w", lambda w: w[::-1])
    for node, name in zip(crossed.graph.node[1:], "ba", strict=True):
        node.output[0] = name
    report = dv.find_first_divergence(model, crossed, normal(4, 8))
    assert (report.verdict, report.suspects) == ("inconclusive", ())
    assert "another order, {'a': 'b', 'b': 'a'}, and differ even so" in " ".join(report.notes)
