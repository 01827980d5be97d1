"""Small graphs on which a provider may disagree with the CPU.

Each has a healthy stem (x -> h), a body that holds the node `suspect`, and a healthy head. The
docstrings state suspicions, of which about half are true of ONNX Runtime 1.32 on an H100.
`data/h100/` has every value that it computed there, with TF32 off, so the seeds must stay.
"""

import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from graphs import parse
from onnx import helper

F16, I32, INF, NAN = np.float16, np.int32, float("inf"), float("nan")
IMAGE, ROWS, STEPS = (2, 4, 8, 8), (6, 16), (6, 3, 8)
NHWC = {"prefer_nhwc": "1"}
CASES = {}
H100 = Path(__file__).parent / "data" / "h100"


@dataclass
class Case:
    model: onnx.ModelProto
    feeds: dict
    cuda_options: dict


def case(builder):
    CASES[builder.__name__] = builder
    return builder


def rng(seed):
    return np.random.default_rng(zlib.crc32(seed.encode()))


def noise(seed, *shape):
    return rng(seed).standard_normal(shape, np.float32)


def ints(low, high, *shape, dtype=np.int64):
    return rng(f"{low} {high}").integers(low, high, shape, dtype)


def marked(shape, *places):
    """A boolean array that is true at each of the given indices."""
    mask = np.zeros(shape, bool)
    for place in places:
        mask[place] = True
    return mask


def make(shape, body, *, opset=17, dtype=np.float32, feeds=None, options=None, **constants):
    """Wrap a body in a stem and a head. A tuple among the constants stands for random weights."""

    def array(name, value):
        if isinstance(value, tuple):
            fan_in = np.prod(value[1:]) if len(value) > 3 else value[-2:][0]
            return (noise(name, *value) / np.sqrt(float(fan_in))).astype(dtype)
        value = np.asarray(value)
        return value.astype(dtype) if value.dtype == np.float64 else value

    def declared(name, kind, sizes):
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(kind))
        return helper.make_tensor_value_info(name, element_type, sizes)

    def assemble(text, weights):
        arrays = {name: array(name, value) for name, value in weights.items()}
        model = parse(f"g () => () {{ {text} }}", opset, **arrays)
        model.opset_import.add(domain="com.microsoft", version=1)
        model.graph.input.extend(declared(name, v.dtype, v.shape) for name, v in feeds.items())
        return model

    others = {name: array(name, value) for name, value in (feeds or {}).items()}
    feeds = {"x": noise("x", *shape).astype(dtype), **others}
    if len(shape) == 4:
        c = shape[1]
        stem = """stem = Conv<pads=[1,1,1,1]>(x, stem_w, stem_b)
            act = Tanh(stem) h = Conv(act, mix_w)"""
        constants |= {"stem_w": (c, c, 3, 3), "stem_b": (c,), "mix_w": (c, c, 1, 1)}
    else:
        c = shape[-1]
        stem = "stem = MatMul(x, stem_w) act = Tanh(stem) h = MatMul(act, mix_w)"
        constants |= {"stem_w": (c, c), "mix_w": (c, c)}

    graph = onnx.shape_inference.infer_shapes(assemble(f"{stem} {body}", constants)).graph
    last = graph.node[-1].output[0]
    found = [value.type.tensor_type.shape.dim for value in graph.value_info if value.name == last]
    sizes = list(shape)  # the contrib ops here have no inference, and keep the shape
    if found and found[0]:
        sizes = [axis.dim_value if axis.HasField("dim_value") else "n" for axis in found[0]]
    head = f"""head = MatMul({last}, head_w) bent = LeakyRelu<alpha=0.3>(head)
        y = MatMul(bent, out_w)"""
    model = assemble(
        f"{stem} {body} {head}", constants | {"head_w": (sizes[-1], 8), "out_w": (8, 4)}
    )
    model.graph.output.append(declared("y", dtype, [*sizes[:-1], 4]))
    return Case(model, feeds, dict(options or {}))


# Reductions


@case
def reduce_max_masked_row():
    """ReduceMax of a row that is all -inf gives the lowest finite float."""
    body = """masked = Where(hide, low, h) suspect = ReduceMax<axes=[1]>(masked)
        dead = IsInf(suspect) kept = Where(dead, h, suspect) z = Tanh(kept)"""
    return make(ROWS, body, feeds={"hide": marked(ROWS, 2, (4, 3))}, low=-INF)


@case
def argmax_masked_row():
    """ArgMax over a last axis that is all -inf gives 2**31 - 1, not 0."""
    body = """masked = Where(hide, low, h) suspect = ArgMax<axis=-1>(masked)
        place = Cast<to=1>(suspect) z = Add(h, place)"""
    return make(ROWS, body, feeds={"hide": marked(ROWS, 2)}, low=-INF)


@case
def argmax_masked_pixel():
    """The same over the channels of a masked pixel, an axis that is not the last."""
    body = """masked = Where(hide, low, h) suspect = ArgMax<axis=1>(masked)
        place = Cast<to=1>(suspect) z = Add(h, place)"""
    return make(IMAGE, body, feeds={"hide": marked((2, 1, 8, 8), (0, 0, 3))}, low=-INF)


@case
def reduce_l1_noop():
    """With noop_with_empty_axes and no axes input, ReduceL1 keeps the signs."""
    return make(ROWS, "suspect = ReduceL1<noop_with_empty_axes=1>(h) z = Add(suspect, h)", opset=18)


@case
def reduce_mean_int_truncates():
    """An integer mean computed in floating point lands just under a whole number and is cut."""
    body = """moved = Add(counts, one) suspect = ReduceMean<axes=[1]>(moved)
        real = Cast<to=1>(suspect) z = Add(h, real)"""
    counts = np.repeat(np.array([[0], [1], [2], [3], [7], [15]], I32), 49, 1)
    return make(ROWS, body, feeds={"counts": counts}, one=I32(1))


@case
def reduce_mean_of_nothing():
    """The mean over an empty axis is NaN on one provider and 0 on the other."""
    body = "grown = Mul(none, gain) suspect = ReduceMean<axes=[1]>(grown) z = Add(h, suspect)"
    return make(ROWS, body, feeds={"none": np.zeros((6, 0))}, gain=2.0)


@case
def cumsum_half_stalls():
    """A float16 CumSum accumulates in float16, so a long sum of small steps stops growing."""
    body = "step = Sigmoid(h) suspect = CumSum(step, axis) z = Mul(suspect, gain)"
    return make((3000, 8), body, dtype=F16, axis=0, gain=1e-3)


# Selection and scatter


@case
def topk_with_nan():
    """TopK ranks a NaN in another place."""
    body = "holed = Where(hide, nan, h) suspect, at = TopK(holed, k) z = Cast<to=1>(at)"
    return make(ROWS, body, feeds={"hide": marked(ROWS, (1, 0), (3, 7), (4, 15))}, nan=NAN, k=[4])


@case
def topk_unsorted():
    """With sorted=0 the providers give the same values in another order, which the spec allows."""
    return make((4, 40), "suspect, at = TopK<sorted=0>(h, k)", k=[20])


@case
def scatter_nd_repeated():
    """ScatterND with repeated rows keeps whichever write lands last, not the last one listed."""
    body = "suspect = ScatterND(canvas, at, h)"
    return make((512, 16), body, feeds={"at": ints(0, 6, 512, 1)}, canvas=(6, 16))


@case
def scatter_max_with_nan():
    """ScatterElements with reduction max treats a NaN update differently."""
    body = """holed = Where(hide, nan, h) suspect = ScatterElements<axis=0, reduction="max">
        (act, at, holed)"""
    feeds = {"hide": marked(ROWS, (1, 2)), "at": ints(0, 6, *ROWS)}
    return make(ROWS, body, opset=18, feeds=feeds, nan=NAN)


@case
def nms_negative_scores():
    """NonMaxSuppression with no score threshold may drop the boxes whose logits are negative."""
    body = """suspect = NonMaxSuppression<center_point_box=1>(boxes, h, most, iou)
        z = Cast<to=1>(suspect)"""
    boxes = rng("boxes").uniform([0, 0, 2, 2], [12, 12, 5, 5], (1, 16, 4))
    return make((1, 2, 16), body, feeds={"boxes": boxes}, most=[12], iou=[0.4])


# Resampling


@case
def resize_linear_uint8():
    """Linear Resize of uint8 casts its weights to uint8, which makes most of them 0."""
    body = """turned = Transpose<perm=[0,1,3,2]>(pixels) suspect = Resize<mode="linear">
        (turned, "", scales)
        real = Cast<to=1>(suspect) unit = Mul(real, gain) z = Add(h, unit)"""
    feeds = {"pixels": ints(0, 256, 2, 4, 4, 4, dtype=np.uint8)}
    return make(IMAGE, body, feeds=feeds, scales=[1.0, 1, 2, 2], gain=1 / 255)


@case
def resize_linear_channels_last():
    """Linear Resize of the middle axes (NHWC) is computed as if it were of the last two."""
    body = """turned = Transpose<perm=[0,2,3,1]>(h) both = Add(turned, picture)
        suspect = Resize<mode="linear">(both, "", scales)"""
    return make(IMAGE, body, feeds={"picture": (2, 8, 8, 4)}, scales=[1, 0.5, 0.5, 1])


@case
def resize_nearest_tie():
    """A coordinate that is a tie up to rounding picks the other neighbour."""
    body = (
        """suspect = Resize<mode="nearest", nearest_mode="round_prefer_ceil">(h, "", "", sizes)"""
    )
    return make((1, 4, 26, 20), body, sizes=[1, 4, 64, 6])


@case
def resize_cubic_antialias():
    """Cubic antialiased downsampling ignores cubic_coeff_a, or leaves some results unwritten."""
    body = """suspect = Resize<mode="cubic", antialias=1, cubic_coeff_a=-0.5, exclude_outside=1>
        (h, "", "", sizes)"""
    return make((2, 3, 24, 20), body, opset=18, sizes=[2, 3, 9, 7])


@case
def grid_sample_cubic_border():
    """Bicubic GridSample treats points just past the border differently."""
    body = """suspect = GridSample<mode="bicubic", padding_mode="border">(h, grid)"""
    return make(IMAGE, body, feeds={"grid": rng("grid").uniform(-1.4, 1.4, (2, 6, 6, 2))})


@case
def grid_sample_nearest_ties():
    """A fused multiply-add moves points halfway between pixels to the other neighbour."""
    line = np.arange(11) / 5 - 1
    grid = np.stack(np.meshgrid(line, line), -1)[None]
    return make(
        (1, 4, 10, 10), """suspect = GridSample<mode="nearest">(h, grid)""", feeds={"grid": grid}
    )


@case
def pad_wrap_after_crop():
    """Pad in wrap mode with a negative pad wraps around the uncropped axis."""
    body = """suspect = Pad<mode="wrap">(h, pads)"""
    return make(IMAGE, body, opset=19, pads=[0, 0, -2, 2, 0, 0, 3, -3])


# Pools and convolutions


@case
def max_pool_dilated_padded():
    """A dilated MaxPool clamps a padded window's start and so reads the wrong taps."""
    return make(IMAGE, "suspect = MaxPool<kernel_shape=[2,2], dilations=[2,2], pads=[1,1,1,1]>(h)")


@case
def max_pool_indices_nhwc():
    """With prefer_nhwc, MaxPool's indices may count in the other layout."""
    body = """suspect, at = MaxPool<kernel_shape=[2,2], strides=[2,2]>(h)
        place = Cast<to=1>(at) z = Mul(place, suspect)"""
    return make((2, 4, 8, 6), body, options=NHWC)


@case
def conv_even_kernel_end_pads():
    """A 2x2 Conv that is padded only at the ends gives a wrong pattern."""
    body = "suspect = Conv<kernel_shape=[2,2], pads=[0,0,1,1]>(h, w, b) z = Relu(suspect)"
    return make((1, 8, 16, 16), body, w=(8, 8, 2, 2), b=(8,))


@case
def conv_transpose_output_shape():
    """An output_shape that implies uneven padding shifts ConvTranspose's result."""
    body = "suspect = ConvTranspose<strides=[2,2], output_shape=[16,16]>(h, w, b)"
    return make(IMAGE, body, w=(4, 4, 3, 3), b=(4,))


# Recurrent ops


@case
def lstm_reverse_short_sequences():
    """A reverse LSTM flips the whole padded sequence, so short ones start in their padding."""
    body = """suspect = LSTM<hidden_size=8, direction="reverse">(h, w, r, b, lengths)"""
    return make(
        STEPS, body, feeds={"lengths": I32([6, 2, 4])}, w=(1, 32, 8), r=(1, 32, 8), b=(1, 64)
    )


@case
def gru_reverse_last_state():
    """A reverse GRU's last state is computed from the padding of short sequences."""
    body = """suspect, state = GRU<hidden_size=8, direction="reverse", linear_before_reset=1>
        (h, w, r, b, lengths)
        z = Tanh(state)"""
    return make(
        STEPS, body, feeds={"lengths": I32([3, 6, 1])}, w=(1, 24, 8), r=(1, 24, 8), b=(1, 48)
    )


# Elementwise ops


@case
def cast_negative_to_uint32():
    """A negative float becomes 0 as uint32, where the CPU wraps around."""
    body = """moved = Neg(level) suspect = Cast<to=12>(moved) real = Cast<to=1>(suspect)
        soft = Tanh(real) z = Add(h, soft)"""
    return make(ROWS, body, feeds={"level": ints(-3, 3, *ROWS) + 0.5})


@case
def relu_with_nan():
    """Relu turns a NaN into 0."""
    body = "holed = Where(hide, nan, h) suspect = Relu(holed)"
    return make(ROWS, body, feeds={"hide": marked(ROWS, (2, 5))}, nan=NAN)


@case
def sign_with_nan():
    """Sign of a NaN is 0 on one provider and NaN on the other."""
    body = "holed = Where(hide, nan, h) suspect = Sign(holed) z = Mul(suspect, h)"
    return make(ROWS, body, feeds={"hide": marked(ROWS, (2, 5))}, nan=NAN)


@case
def range_float_drifts():
    """A float Range is a running sum on one provider and start + i * delta on the other."""
    body = """delta = Mul(rate, half) suspect = Range(start, stop, delta) wave = Sin(suspect)
        table = Reshape(wave, rows) z = Add(h, table)"""
    return make(
        (256, 16), body, feeds={"rate": 0.2}, half=0.5, start=0.0, stop=409.55, rows=[256, 16]
    )


@case
def max_three_way_broadcast():
    """Max of three inputs, none of the result's shape, may start from zeros."""
    body = "lower = Sub(h, two) suspect = Max(lower, column, plane)"
    feeds = {"column": noise("column", 6, 1) - 2, "plane": noise("plane", 3, 1, 1) - 2}
    return make(ROWS, body, feeds=feeds, two=2.0)


@case
def einsum_diagonal_broadcast():
    """Einsum with a repeated label and a broadcast batch axis may take a wrong fast path."""
    body = """suspect = Einsum<equation="...iij,...jk->...ki">(h, other)"""
    return make((2, 3, 5, 5, 8), body, feeds={"other": noise("other", 1, 3, 8, 6)})


@case
def half_residual_overflows():
    """A float16 residual sum passes 65504, which the CPU hides by computing in float32."""
    body = """gate = Sigmoid(h) stream = Mul(gate, big) branch = Mul(act, big)
        suspect = Add(stream, branch)
        z = Div(suspect, big)"""
    return make(ROWS, body, dtype=F16, big=50000.0)


# Norms and attention


@case
def instance_norm_half_large():
    """A float16 InstanceNormalization of a batch overflows on a variance above 65504."""
    body = "loud = Mul(h, big) suspect = InstanceNormalization(loud, gain, bias)"
    return make(IMAGE, body, dtype=F16, big=2000.0, gain=(4,), bias=(4,))


@case
def skip_layer_norm_large_mean():
    """Add and LayerNormalization are fused into a kernel that loses the variance far from zero."""
    body = "summed = Add(h, stream) suspect = LayerNormalization(summed, gain, bias)"
    feeds = {"stream": noise("stream", 2, 6, 32) + 300}
    return make((2, 6, 32), body, feeds=feeds, gain=np.ones(32), bias=(32,))


@case
def attention_all_keys_padded():
    """MultiHeadAttention treats a sample whose keys are all padding differently."""
    body = """q = MatMul(h, wq) k = MatMul(h, wk)
        suspect = com.microsoft.MultiHeadAttention<num_heads=2>(q, k, h, "", keep)"""
    keep = I32([[1, 1, 1, 1, 0, 0], [0] * 6])
    return make((2, 6, 32), body, feeds={"keep": keep}, wq=(32, 32), wk=(32, 32))


@case
def attention_causal_longer_keys():
    """Causal MultiHeadAttention with more keys than queries aligns its mask to the other corner."""
    body = """k = MatMul(memory, wk) v = MatMul(memory, wv)
        suspect = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(h, k, v)"""
    feeds = {"memory": noise("memory", 2, 9, 32)}
    return make((2, 4, 32), body, feeds=feeds, wk=(32, 32), wv=(32, 32))
