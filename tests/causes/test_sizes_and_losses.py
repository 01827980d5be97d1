"""Wrong shapes and numbers, ops that are lost or doubled, and files that mix types."""

import copy

import numpy as np
import onnx
import pytest
import torch
import torchvision
from graphs import normal, parse, run
from modules import Op, dense, export, vision
from torch import nn
from torch.nn import functional as F

import divergence as dv

X = normal(4, 8)


def graph(middle, **weights):
    """Put some nodes from `h` to `r` between healthy layers."""
    text = f"""g (float[4,8] x) => (float[4,3] y) {{ d = Gemm(x, w1)  act = Relu(d)
        h = Gemm(act, w2)  {middle}  flat = Reshape(r, wide)  k = Gemm(flat, w3)  t = Tanh(k)
        y = Gemm(t, w4) }}"""
    layers = {f"w{at}": normal(8, 3 if at == 4 else 8, seed=at, scale=0.5) for at in range(1, 5)}
    model = parse(text, wide=np.int64([-1, 8]), **layers, **weights)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


def check_patch(first, expected, feeds):
    """A plain run of the fix gives the reference's result."""
    np.testing.assert_allclose(run(first.fix.model, feeds)[0], expected, atol=1e-5)


def between_files(right, wrong):
    first = dv.find_first_divergence(right, wrong, X).first
    check_patch(first, run(right, {"x": X})[0], {"x": X})
    return first


def against_export(module, model, *inputs):
    first = dv.find_first_divergence(module, model, inputs).first
    feeds = {each.name: x.numpy() for each, x in zip(model.graph.input, inputs, strict=True)}
    check_patch(first, module(*inputs).detach().numpy(), feeds)
    return first


def with_block(module, block):
    other = copy.deepcopy(module)
    other.block = block if isinstance(block, nn.Module) else Op(block)
    return other.eval()


@pytest.mark.parametrize("rest", ["r = Softmax(rows)", "e = Exp(rows)  r = LpNormalization(e)"])
def test_reshape_is_blamed_and_not_the_op_after_it(rest):
    shapes = {"cell_shape": np.int64([8, 2, 2]), "row_shape": np.int64([0, -1])}
    right = "cells = Reshape(h, cell_shape)  rows = Reshape(cells, row_shape)"
    first = between_files(
        graph(f"{right} {rest}", **shapes), graph(f"rows = Reshape(h, row_shape) {rest}", **shapes)
    )
    assert first.node == "rows" and "[4, 8], not [8, 4]" in first.observation


def test_reshape_that_is_gone():
    right = graph("rows = Reshape(h, tall)  r = Softmax(rows)", tall=np.int64([8, 4]))
    first = between_files(right, graph("r = Softmax(h)"))
    assert first.cause == "missing-op" and "Reshape" in first.explanation


def test_frozen_batch_that_only_the_outputs_shape_shows():
    layer = nn.Linear(4, 4)
    module = nn.Sequential(Op(lambda x: x.reshape(int(x.shape[0]), -1, 4)), layer, nn.Sigmoid())
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}}
    model = export(module.eval(), torch.randn(1, 8), **axes)
    report = dv.find_first_divergence(module, model, torch.randn(3, 8))
    assert report.verdict == "diverged"
    assert (report.first.op_type, report.first.cause) == ("Reshape", "frozen-value")


def test_folded_size_is_named_after_no_weight():
    rest = "real = Cast<to = 1>(width)  root = Sqrt(real)  r = Div(h, root)"
    right = graph(f"width = Shape<start = 1>(h)  {rest}")
    first = between_files(right, graph(rest, width=np.int64([4])))
    assert "value there: it is 4, not 8" in first.explanation


def test_constant_that_the_reference_does_not_read_is_not_said_to_be_used():
    shapes = {"tall": np.int64([8, 4]), "square": np.int64([2, 16])}
    right, wrong = (graph(f"s = Reshape(h, {name})  r = Softmax(s)", **shapes) for name in shapes)
    assert "elsewhere" not in between_files(right, wrong).explanation


def test_merged_concats_in_another_order():
    parts = "a = Exp(h)  b = Sin(h)  c = Cos(h)  e = Abs(h)"
    rest = "r = MatMul(joined, tall)"
    inner = "inner = Concat<axis=1>(b, c)  joined = Concat<axis=1>(a, inner, e)"
    merged = "joined = Concat<axis=1>(a, e, b, c)"
    models = (graph(f"{parts} {each} {rest}", tall=normal(32, 8)) for each in (inner, merged))
    first = between_files(*models)
    assert first.cause == "translation" and "With ['a', 'b', 'c', 'e']" in first.explanation


def test_wrong_kernel_in_one_of_two_files_is_no_rounding():
    """The runtime's Resize ignores its box if the size stays. onnx.reference crops, in any type."""
    text = "g (float[1,1,5,5] x) => (float[1,1,5,5] y) {{ t = Tanh(x)  {}  y = Exp(r) }}"
    mix = np.float32([np.maximum(0, 1 - abs(np.arange(5) - at)) for at in np.linspace(1, 3, 5)])
    right = parse(
        text.format("m = MatMul(rows, t)  r = MatMul(m, columns)"), rows=2 * mix, columns=mix.T
    )
    modes = 'mode="linear", coordinate_transformation_mode="tf_crop_and_resize"'
    crop = f"s = Add(t, t)  r = Resize<{modes}>(s, box, , n)"
    box, x = np.float32([0, 0, 0.25, 0.25, 1, 1, 0.75, 0.75]), normal(1, 1, 5, 5)
    wrong = parse(text.format(crop), box=box, n=np.int64(x.shape))
    report = dv.find_first_divergence(right, wrong, x)
    assert report.verdict == "diverged"
    assert "precision" not in [each.cause for each in report.suspects]


def split(sizes):
    def function(x):
        left, right = x.split(sizes, 1)
        return torch.cat([left.softmax(1), right.tanh()], 1)

    return function


NUMBERS = {
    "Split": (split, [1, 3], [3, 1], "is [3, 1], and split has split_sizes=[1, 3]"),
    "Resize, scale": (lambda n: lambda x: F.interpolate(x, None, n), 2.0, 3.0, "[1, 1, 3, 3]"),
    "Resize, size": (lambda n: lambda x: F.interpolate(x, n), (9, 9), (9, 7), "is [9, 7]"),
    "Slice": (lambda n: lambda x: x[:, :, ::n], 2, 3, "is 3, and getitem has step=2"),
    "TopK": (lambda n: lambda x: x.topk(n)[0], 3, 2, "is 2, and topk has k=3"),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_number_of_the_call_and_of_the_graph_are_both_given(name):
    make, right, wrong, words = NUMBERS[name]
    module, x = vision(make(right)), torch.randn(2, 4, 8, 8)
    first = against_export(module, export(with_block(module, make(wrong)), x), x)
    assert (first.op_type, first.cause) == (name.split(",")[0], "attribute")
    assert words in first.explanation


def test_scale_that_follows_the_input_is_frozen():
    module = vision(lambda x: F.interpolate(x, scale_factor=24 / int(x.shape[-1])))
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {2: "h", 3: "w"}}}
    model = export(module, torch.randn(1, 4, 12, 12), **axes)
    first = dv.find_first_divergence(module, model, torch.randn(1, 4, 8, 8)).first
    assert (first.cause, first.fix) == ("frozen-value", None)
    assert "[1, 1, 2, 2]" in first.explanation and "=3" in first.explanation


@pytest.mark.parametrize("batch", [lambda x: -1, len], ids=["open batch", "measured batch"])
def test_wrong_shape_beside_a_size_that_follows_the_input_is_not_frozen(batch):
    def softmax_over(batch, *sizes):
        return Op(lambda x: x.tanh().reshape(batch(x), *sizes).softmax(-1).flatten(1))

    module, x = softmax_over(batch, 4, 6), torch.randn(2, 24)
    axes = {"input_names": ["x"], "dynamic_axes": {"x": [0]}}
    first = against_export(module, export(softmax_over(lambda x: -1, 6, 4), x, **axes), x)
    assert first.cause == "attribute" and "to [-1, 4, 6]" in first.fix.description
    assert "test_sizes_and_losses.py" in str(first.source)


@pytest.mark.parametrize("dynamo", [False, True])
def test_scale_of_attention_is_given_as_the_user_wrote_it(dynamo):
    def scaled(scale):
        return lambda x: F.scaled_dot_product_attention(x * 9, x.sin(), x.cos(), scale=scale)

    module, x = dense(scaled(0.5)), torch.randn(1, 2, 5, 8)
    first = against_export(module, export(with_block(module, scaled(0.2)), x, dynamo=dynamo), x)
    assert first.cause == "attribute" and "scale=0.5" in first.explanation


@pytest.mark.parametrize("first_score", [0.5, -1e9, -torch.inf])
def test_threshold_of_nms(first_score):
    def keeping(threshold):
        return Op(lambda boxes, scores: boxes[torchvision.ops.nms(boxes, scores, threshold)])

    corners = 20 * torch.rand(60, 2)
    inputs = torch.cat([corners, corners + 30], 1), torch.rand(60)
    inputs[1][0] = first_score
    first = against_export(keeping(0.7), export(keeping(0.45), inputs), *inputs)
    assert "is 0.45, and PyTorch uses 0.7" in first.explanation


def test_few_boxes_do_not_bear_out_another_box_format_by_luck():
    """ONNX puts a box's corners in order, and torchvision does not. No attribute changes that."""
    module = Op(lambda boxes, scores: torchvision.ops.nms(boxes, scores, 0.5))
    boxes = torch.tensor([[0.9, 0.1, 0.1, 0.9], [0.1, 0.1, 0.9, 0.9], [0.0, 0.0, 0.1, 0.2]])
    inputs = boxes, torch.tensor([0.9, 0.8, 0.7])
    first = dv.find_first_divergence(module, export(module, inputs), inputs).first
    assert first.op_type == "NonMaxSuppression"
    assert first.cause != "attribute" and first.fix is None


@pytest.mark.parametrize(
    ("right", "fused", "words"),
    [
        ("m = Mul(h, c)  s = Sigmoid(m)  r = Mul(h, s)", "QuickGelu(h)", "1.702, where"),
        ("m = MatMul(h, w1)  r = Mul(m, c)", "FusedMatMul(h, w1)", "1, where"),
    ],
)
def test_attribute_that_a_fusion_left_out(right, fused, words):
    first = between_files(graph(right, c=np.float32(1.25)), graph(f"r = com.microsoft.{fused}"))
    assert (first.node, first.cause) == ("r", "attribute")
    assert f"alpha is not set, and so is {words}" in first.explanation
    assert "needs 1.25" in first.explanation


WRITES = {
    "narrow": lambda y, x: y.narrow(1, 0, 2).copy_(x[:, 2:4].sin()),
    "transposed": lambda y, x: y.t()[1].add_(1),
    "diagonal": lambda y, x: y.diagonal().fill_(2),
}


@pytest.mark.parametrize("view", WRITES)
def test_lost_write_gets_a_patch(view):
    def writing(x):
        WRITES[view](y := x * 1.5, x)
        return y

    module, x = dense(writing).requires_grad_(False), torch.randn(6, 8)
    first = against_export(module, export(with_block(module, lambda x: x * 1.5), x), x)
    assert first.cause == "missing-op" and "through a view" in first.explanation


ENDINGS = {"mean": lambda h: F.normalize(h.mean(1), dim=-1), "argmax": lambda h: h.argmax(-1)}


@pytest.mark.parametrize("opset", [14, 17])
@pytest.mark.parametrize("ending", ENDINGS)
def test_graph_that_ends_before_the_module(ending, opset):
    encoder, x = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).eval(), torch.randn(2, 5, 8)
    module = nn.Sequential(encoder, Op(ENDINGS[ending])).eval()
    first = against_export(module, export(encoder, x, opset_version=opset), x)
    assert first.cause == "missing-op" and f"gives the value before {ending}" in first.explanation


def test_last_op_that_only_export_code_adds():
    last = Op(lambda h: h.argmax(-1) if torch.onnx.is_in_onnx_export() else h)
    module, x = nn.Sequential(nn.Linear(8, 8), last).eval(), torch.randn(3, 8)
    first = against_export(module, export(module, x), x)
    assert (first.op_type, first.cause) == ("ArgMax", "frozen-value")


def trained(norm):
    norm.running_mean.normal_(0, 0.3)
    norm.running_var.uniform_(0.3, 2)
    return norm.eval()


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.late = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
        self.norm = trained(nn.BatchNorm2d(4))

    def forward(self, x):
        raw = self.conv(x)
        return self.late(self.norm(raw).relu()) * F.softplus(raw)


def test_norm_that_is_folded_in_and_also_kept():
    module, x = Forked().eval(), torch.randn(1, 4, 6, 6)
    doubled = copy.deepcopy(module)
    doubled.conv = nn.utils.fuse_conv_bn_eval(module.conv, module.norm)
    first = against_export(module, export(doubled, x), x)
    assert (first.module, first.cause) == ("conv", "weights") and "twice" in first.explanation


def test_norm_that_is_applied_twice_is_blamed_in_the_layer_with_the_weights():
    conv, norm = nn.Conv2d(4, 4, 3).eval(), trained(nn.BatchNorm2d(4))
    module, x = nn.Sequential(conv, norm, nn.Tanh()).eval(), torch.randn(1, 4, 6, 6)
    doubled = nn.Sequential(nn.utils.fuse_conv_bn_eval(conv, norm), *module[1:]).eval()
    first = against_export(module, export(doubled, x, do_constant_folding=False), x)
    assert (first.op_type, first.module) == ("Conv", "0") and "twice" in first.explanation


def test_wrong_bias_of_a_linear_with_its_norm_folded_in():
    module = nn.Sequential(nn.Linear(8, 8), trained(nn.BatchNorm1d(8)), nn.Tanh(), nn.Linear(8, 2))
    folded = nn.Sequential(nn.utils.fuse_linear_bn_eval(*module.eval()[:2]), *module[2:])
    folded[0].bias.data += torch.randn(8)
    x = torch.randn(3, 8)
    assert against_export(module, export(folded, x), x).cause == "weights"


def test_stored_statistics_that_the_graph_ignores():
    module = vision(trained(nn.InstanceNorm2d(4, affine=True, track_running_stats=True)))
    x = torch.randn(2, 4, 8, 8)
    model = export(with_block(module, nn.InstanceNorm2d(4, affine=True)), x)
    assert "ignores the stored statistics" in against_export(module, model, x).explanation


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int64])
def test_file_that_mixes_types(dtype):
    middle = "m = Mul(h, c)  r = Add(m, c)"
    first = between_files(graph(middle, c=np.float32(2)), graph(middle, c=dtype(2)))
    assert (first.node, first.cause) == ("m", "stored-type")
    assert f"'c' is {np.dtype(dtype)}" in first.explanation
    assert "Cast of 'c' to float32" in first.fix.description


def test_cast_keeps_the_type_that_the_file_declares_for_its_output():
    text = "g (float[4,8] x) => (float[4,8] y) {{ h = {}(x)  s = Add(h, c)  y = Tanh(s) }}"
    models = (parse(text.format(op), c=np.float32(0.3)) for op in ("Identity", "Cast<to = 10>"))
    fix = dv.find_first_divergence(*models, X).first.fix
    assert run(fix.model, {"x": X})[0].dtype == np.float32


def test_file_that_mixes_types_on_both_sides():
    model = graph("n = Cast<to = 10>(h)  r = Add(h, n)")
    with pytest.raises(dv.DivergenceError, match=r"Add 'r' .* Cast of 'n' to float32"):
        dv.find_first_divergence(dv.OnnxRuntime(model, optimize=False), model, X)


def test_export_that_mixes_types_names_its_module():
    module, x = dense(lambda x: x * 0.5), torch.randn(6, 8)
    model = export(module, x)
    constant = next(node for node in model.graph.node if node.op_type == "Constant")
    constant.attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.array(0.5, np.float16)))
    first = against_export(module, model, x)
    assert (first.op_type, first.module, first.cause) == ("Mul", "block", "stored-type")


@pytest.mark.parametrize("mode", ["linear", "nearest"])
def test_scale_that_loses_a_row_in_float32(mode):
    shrink = Op(lambda x: F.interpolate(x, scale_factor=224 / 706, mode=mode))
    module = nn.Sequential(nn.Conv1d(1, 4, 31), nn.ZeroPad1d(15), shrink, nn.Conv1d(4, 2, 1)).eval()
    x = torch.linspace(0, 9, 706).sin().reshape(1, 1, -1)
    model = export(module, x)
    assert run(model, [x])[0].shape[-1] == 223
    first = dv.find_first_divergence(module, model, x).first
    assert (first.op_type, first.cause) == ("Resize", "attribute")
    assert "float32" in first.explanation
    np.testing.assert_allclose(
        run(first.fix.model, [x])[0], module(x).detach(), atol=0.02
    )  # one step of x


def test_fused_op_that_scales_its_bias_too():
    text = """g (float[4,8] x) => (float[4,8] y) {{ q = QuantizeLinear(x, step, zero)  {}  }}"""
    weights = {
        "step": np.float32(0.03),
        "square": np.float32(0.03**2),
        "zero": np.uint8(128),
        "w": np.uint8(128 + normal(8, 8, seed=1, scale=10)),
        "b": 2 * np.int32(normal(8, seed=2, scale=1000)),
    }
    apart = """a = DequantizeLinear(q, step, zero)  v = DequantizeLinear(w, step, zero)
        c = DequantizeLinear(b, square)  y = Gemm<alpha=2.0>(a, v, c)"""
    fused = "y = com.microsoft.QGemm<alpha=2.0>(q, step, zero, w, step, zero, b)"
    right, wrong = (parse(text.format(nodes), **weights) for nodes in (apart, fused))
    wrong.opset_import.add(domain="com.microsoft", version=1)
    reference = dv.OnnxRuntime(right, optimize=False)  # old releases make this very fusion
    first = dv.find_first_divergence(reference, wrong, X).first
    assert first.op_type == "QGemm" and "'b' is divided by its alpha, 2" in first.explanation
    fixed, expected = (run(m, {"x": X}, optimize=False)[0] for m in (first.fix.model, right))
    np.testing.assert_allclose(fixed, expected, atol=2e-3)


def attention(heads):
    def attend(x):
        batch, length, width = x.shape
        parts = [x, x.sin(), x.cos()]
        q, k, v = (each.reshape(batch, length, heads, -1).transpose(1, 2) for each in parts)
        mixed = (q @ k.transpose(2, 3)).softmax(-1) @ v
        return mixed.transpose(1, 2).reshape(batch, length, width)

    return attend


def shuffle(groups):
    def shuffled(x):
        batch, length, width = x.shape
        return x.view(batch, length, groups, width // groups).transpose(2, 3).flatten(2)

    return shuffled


def split_last_axis(sizes):
    def joined(x):
        first, second = x.split(sizes, 2)
        return torch.cat([first.exp(), second.softmax(2)], 2)

    return joined


def around(function, last=True):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), Op(function), *[nn.Linear(16, 3)] * last).eval()


def export_open(module, x):
    return export(module, x, input_names=["x"], dynamic_axes={"x": [0, 1]})


def check_at_other_sizes(fix, module):
    for x in (torch.randn(2, 6, 8), torch.randn(3, 11, 8)):
        np.testing.assert_allclose(run(fix.model, [x])[0], module(x).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("make", "right", "wrong", "op_type"),
    [
        (attention, 2, 4, "Reshape"),
        (shuffle, 2, 4, "Reshape"),
        (split_last_axis, [5, 11], [7, 9], "Split"),
    ],
)
def test_size_that_does_not_follow_the_input_is_not_frozen(make, right, wrong, op_type):
    module, x = around(make(right)), torch.randn(2, 6, 8)
    first = dv.find_first_divergence(module, export_open(around(make(wrong)), x), x).first
    assert (first.op_type, first.cause) == (op_type, "attribute")
    check_at_other_sizes(first.fix, module)


def write_to_slice(h):
    h = h.clone()
    h.narrow(2, 4, 2).sigmoid_()
    return h * 2


def write_to_column(h):
    h = h.clone()
    h.select(2, 3).tanh_()
    return h * 2


@pytest.mark.parametrize(
    ("right", "exported"),
    [
        (write_to_slice, write_to_slice),
        (write_to_column, lambda h: h * 2),
        (lambda h: h.view(h.size(0), -1).softmax(-1), lambda h: h),
    ],
)
def test_exported_patch_suits_other_sizes(right, exported):
    module, x = around(right, last=False), torch.randn(2, 6, 8)
    first = dv.find_first_divergence(module, export_open(around(exported, last=False), x), x).first
    assert first.cause == "missing-op"
    check_at_other_sizes(first.fix, module)


@pytest.mark.parametrize(
    "ending", [lambda h: h.sum(1) / h.shape[1], lambda h: F.interpolate(h, size=2 * h.shape[1])]
)
def test_exported_patch_that_holds_the_samples_size_is_no_fix(ending):
    module, x = around(ending, last=False), torch.randn(2, 6, 8)
    first = dv.find_first_divergence(module, export_open(module[:1], x), x).first
    assert first.cause == "missing-op" and first.fix is None


@pytest.mark.parametrize("suffix", [".textproto", ".json", ".onnxtxt"])
def test_fix_is_saved_in_the_form_that_its_name_says(suffix, tmp_path):
    right = graph("r = Softmax<axis=1>(h)")
    first = dv.find_first_divergence(right, graph("r = Softmax<axis=0>(h)"), X).first
    first.fix.save(path := tmp_path / f"fixed{suffix}")
    assert dv.find_first_divergence(right, path, X).verdict == "match"
