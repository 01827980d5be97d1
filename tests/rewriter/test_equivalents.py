"""Each other way to write a node gives what the node gives on the CPU, also at other sizes."""

import numpy as np
import onnx
import pytest
from graphs import normal, parse, run
from onnx import helper

from divergence.backends.ort.backend import PLAIN_CPU
from divergence.backends.program import OnnxProgram
from divergence.causes.runtime.sites import site_of
from divergence.graph.load import load_model
from divergence.rewriter.equivalents import defined
from divergence.rewriter.equivalents.catalogue import FORMS
from divergence.rewriter.equivalents.site import replacement
from divergence.rewriter.patch import Patch, apply
from divergence.search.state import Search

IMAGE, ROWS = normal(2, 4, 7, 8), normal(6, 5)
HOLED = np.where(np.arange(30).reshape(6, 5) == 0, np.nan, ROWS).astype(np.float32)
MASKED = np.where(np.arange(6)[:, None] == 1, -np.inf, ROWS).astype(np.float32)
ONE, KERNEL = np.array([1]), normal(4, 4, 3, 3, seed=1)
WINDOW = "kernel_shape=[3,2], strides=[2,3], pads=[1,0,1,1]"
# The node, its input, its constants, and words of the forms that must give its result.
NODES = [
    ("Softmax<axis=1>(x)", IMAGE.astype(np.float16), {}, "float32", "last axis"),
    ("Abs(x)", np.int8([[-3, 5]] * 4), {}, "int32", "in float32"),
    ("ReduceMean(x, a)", np.int32([[7, 8], [-9, 2]]), {"a": ONE}, "the count"),
    ("Mul(x, x)", np.int32([[7, 8], [-9, 2]]), {}, "int64", "float64"),
    ("Relu(x)", HOLED, {}, "comparisons", "around it"),
    ("Clip(x, a, b)", HOLED, {"a": np.float32(-1), "b": np.float32(0.5)}, "comparisons"),
    ("TopK(x, a)", HOLED, {"a": ONE + 1}, "rank NaN as inf"),
    ("ReduceMax(x, a)", HOLED[:, ::-1].copy(), {"a": ONE}, "rank NaN as -inf"),
    ("Tanh(x)", ROWS * 100, {}, "clip its input"),
    ("Softplus(x)", ROWS * 100, {}, "no exponential"),
    ("Pow(x, a)", ROWS, {"a": np.float32(3)}, "a product"),
    ("Max(x, a, b)", ROWS, {"a": normal(5), "b": normal(3, 1, 1)}, "two at a time", "one shape"),
    ("Expand(x, a)", ROWS, {"a": np.array([3, 1, 1])}, "by ones"),
    (
        "Range(x, a, b)",
        np.float32(2),
        {"a": np.float32(9), "b": np.float32(0.5)},
        "sum",
        "position",
    ),
    ("ReduceSum<noop_with_empty_axes=1>(x, a)", ROWS, {"a": ONE[:0]}, "a new axis"),
    ("ReduceLogSumExp<keepdims=0>(x, a)", ROWS + 100, {"a": -ONE}, "subtract the largest"),
    ("ReduceMax(x, a)", MASKED, {"a": ONE}, "infinity itself"),
    ("ReduceProd<keepdims=0>(x, a)", IMAGE, {"a": np.array([1, -1])}, "one axis at a time"),
    ("ArgMax<axis=1, select_last_index=1>(x)", MASKED.round(), {}, "its position"),
    ("ArgMin<axis=1, keepdims=0>(x)", IMAGE.round(), {}, "its position", "last axis"),
    ("CumSum<reverse=1>(x, a)", IMAGE, {"a": np.int64(1)}, "last axis"),
    ("LayerNormalization<axis=2>(x, a)", IMAGE, {"a": normal(7, 8)}, "the mean", "defines it by"),
    ("InstanceNormalization(x, a, a)", IMAGE, {"a": normal(4)}, "the mean before", "variance"),
    ("LogSoftmax<axis=1>(x)", IMAGE, {}, "their sum"),
    ("Elu<alpha=0.3>(x)", ROWS, {}, "defines it by"),
    ('Conv<auto_pad="SAME_LOWER", strides=[2,2]>(x, a)', IMAGE, {"a": KERNEL}, "its pads", "own"),
    ("Conv<pads=[2,0], dilations=[2]>(x, a)", IMAGE[..., 0], {"a": KERNEL[..., 0]}, "two dim"),
    (f"MaxPool<{WINDOW}, dilations=[1,2]>(x)", IMAGE - 9, {}, "its own", "Slices", "nothing"),
    (f"AveragePool<{WINDOW}>(x)", IMAGE, {}, "its own", "Slices"),
    ("AveragePool<kernel_shape=[2,3], strides=[2,2], ceil_mode=1>(x)", IMAGE, {}, "Slices"),
    ("ConvTranspose<strides=[2,2], output_shape=[14,16]>(x, a)", IMAGE, {"a": KERNEL}, "crop"),
    ("ConvTranspose<pads=[1,0,0,2]>(x, a)", IMAGE, {"a": KERNEL}, "crop"),
    (
        'Pad<mode="reflect">(x, a)',
        IMAGE,
        {"a": np.array([0, 0, -2, 2, 0, 0, 3, -3])},
        "Slice",
        "gather",
    ),
    (
        'Resize<mode="linear">(x, "", a)',
        IMAGE,
        {"a": np.float32([1, 2, 0.6, 1])},
        "last axes",
        "weights",
    ),
    (
        'Resize<mode="cubic", antialias=1>(x, "", a)',
        IMAGE,
        {"a": np.float32([1, 1, 0.5, 2])},
        "weights",
    ),
    ('Resize(x, "", a)', IMAGE, {"a": np.float32([1, 1, 1.5, 0.7])}, "weights"),
    ("MatMul(x, a)", IMAGE, {"a": normal(4, 8, 3)}, "batch axes"),
    ('Einsum<equation="...ij,...jk->...ki">(x, a)', IMAGE, {"a": normal(1, 1, 8, 3)}, "name them"),
    (
        "com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(x, x, x, a)",
        IMAGE[:, 0],
        {"a": normal(24)},
        "two MatMuls",
    ),
]
TWO_RESULTS = ("TopK", "MaxPool")


def one_node(call, x, constants, opset=18):
    """The first axis is dynamic."""
    results = "y, other" if call.startswith(TWO_RESULTS) else "y"
    model = parse(f"g () => () {{ {results} = {call} }}", opset, **constants)
    model.opset_import.add(domain="com.microsoft", version=1)
    element_type = helper.np_dtype_to_tensor_dtype(x.dtype)
    sizes = ["n", *x.shape[1:]][: x.ndim]
    model.graph.input.append(helper.make_tensor_value_info("x", element_type, sizes))
    model.graph.output.append(onnx.ValueInfoProto(name="y"))
    return model


def rewritten(proto, x, forms):
    """Yield each form that suits a model's one node, with the model that it gives."""
    model = load_model(proto)
    program = OnnxProgram(model, PLAIN_CPU, {"x": np.asarray(x)}, ["y"])
    site = site_of(Search.in_one_graph(program, program), program.ops[0], {})
    for form in forms:
        if new := replacement(site, form):
            yield form, apply(model, [Patch({new.node.path: new.edit})]).proto()


def wanted(words):
    return [form for form in FORMS if any(each in form.words for each in words)]


@pytest.mark.parametrize("case", NODES, ids=[case[0][:40] for case in NODES])
def test_equivalent(case):
    call, x, constants, *words = case
    model, x = one_node(call, x, constants), np.asarray(x)
    found = list(rewritten(model, x, wanted(words)))
    assert all(any(each in form.words for form, _ in found) for each in words)
    tolerance = 2e-3 if x.dtype == np.float16 else 1e-5
    for form, patched in found:
        for given in (
            [x, np.concatenate([x, x[:1] * 2])] if x.ndim else [x, np.asarray(x - 3, x.dtype)]
        ):
            expected, actual = run(model, [given])[0], run(patched, [given])[0]
            assert (expected.dtype, expected.shape) == (actual.dtype, actual.shape), form.words
            np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=form.words)


def test_every_form_has_a_case():
    tested = set()
    for call, x, constants, *words in NODES:
        tested |= {
            form
            for form, _ in rewritten(one_node(call, np.asarray(x), constants), x, wanted(words))
        }
    assert [form.words for form in FORMS if form not in tested] == []


def test_sizes_are_not_written_into_a_graph_that_takes_others():
    model = one_node('Resize<mode="linear">(x, "", a)', ROWS, {"a": np.float32([2, 1])})
    assert not list(rewritten(model, ROWS, wanted(["weights"])))


@pytest.mark.parametrize("call", ["ReduceLogSumExp<axes=[1], keepdims=0>(x)", "Softmax(x)"])
def test_old_opset(call):
    model = one_node(call, IMAGE, {}, opset=12)
    ((_, patched),) = rewritten(model, IMAGE, wanted(["subtract the largest", "their sum"]))
    np.testing.assert_allclose(run(patched, [IMAGE])[0], run(model, [IMAGE])[0], 1e-5)


@pytest.mark.parametrize(
    ("to", "ends"),
    [("INT8", [-128, 127]), ("UINT32", [0, 2**32 - 256]), ("INT64", [-(2**63), 2**63 - 2**39])],
)
def test_cast_saturates_and_keeps_what_fits(to, ends):
    x = np.float32([-np.inf, 1e30, np.nan, -0.9, 100.7])
    model = one_node(f"Cast<to={getattr(onnx.TensorProto, to)}>(x)", x, {})
    ((_, patched),) = rewritten(model, x, [defined.saturating_cast])
    assert run(patched, [x])[0].tolist() == [*ends, 0, 0, 100]


@pytest.mark.parametrize(
    ("call", "indices", "updates"),
    [
        ("ScatterND(x, a, b)", np.array([[[1], [-5]], [[4], [1]]]), normal(2, 2, 5, seed=1)),
        ("ScatterND(x, a, b)", np.array([[0, 1], [2, 2], [0, -4]]), normal(3, seed=1)),
        (
            "ScatterElements<axis=1>(x, a, b)",
            np.int32([[0, 3, 0], [2, -3, 2]]),
            normal(2, 3, seed=1),
        ),
    ],
)
def test_last_update_wins_as_on_one_thread(call, indices, updates):
    model = one_node(call, ROWS, {"a": indices, "b": updates})
    ((_, patched),) = rewritten(model, ROWS, [defined.last_update_wins])
    assert np.array_equal(run(patched, [ROWS])[0], run(model, [ROWS])[0])
