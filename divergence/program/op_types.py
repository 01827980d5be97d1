"""Families of ops. ONNX names are capitalised and PyTorch's are not, so one set holds both."""

import re

from onnx import TensorProto


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The result has the first input's elements, in their order.
ALIAS = _names(
    """Identity Reshape Flatten Squeeze Unsqueeze
    view _unsafe_view reshape _reshape_alias squeeze unsqueeze squeeze_ unsqueeze_ flatten clone
    detach detach_ alias contiguous lift_fresh lift_fresh_copy view_as_real view_as_complex
    dequantize"""
)
# Elements are moved or picked, and none is computed.
LAYOUT = ALIAS | _names(
    """Transpose Expand Slice Split Concat Tile Cast CastLike Gather GatherElements GatherND
    SplitToSequence SequenceAt
    t transpose permute expand slice select split split_with_sizes unsafe_split unbind cat stack
    repeat _to_copy copy_ as_strided index gather index_select write_through_view"""
)
CASTS = _names("Cast CastLike _to_copy")
# Each result is one of the input's values, or a constant. None of them needs rounding.
SELECTING = (LAYOUT - CASTS) | _names(
    """Relu Clip MaxPool GlobalMaxPool ReduceMax ReduceMin Pad DepthToSpace SpaceToDepth
    Where embedding"""
)
PICKING = _names("Gather GatherElements GatherND index gather index_select")
# The input's shape matters and its data does not.
SHAPE_ONLY = _names(
    """Shape Size
    zeros_like ones_like empty_like full_like new_zeros new_ones new_empty new_full"""
)
MATMUL_LIKE = _names(
    """Conv ConvTranspose MatMul Gemm Einsum FusedConv FusedMatMul FusedGemm Attention
    MultiHeadAttention GroupQueryAttention LSTM GRU RNN MatMulInteger ConvInteger QLinearConv
    QLinearMatMul MatMulNBits DynamicQuantizeMatMul MatMulIntegerToFloat DeformConv
    QGemm QAttention DynamicQuantizeLSTM
    convolution _convolution mm addmm bmm baddbmm mv addmv matmul linear mkldnn_rnn_layer
    _cudnn_rnn _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_flash_attention _scaled_dot_product_cudnn_attention
    _scaled_dot_product_efficient_attention _native_multi_head_attention
    _transformer_encoder_layer_fwd conv1d conv2d conv3d conv2d_relu linear_relu"""
)
# These agree on identical inputs, but a change in an input's last bit can change the answer.
RANKING = _names(
    """TopK ArgMax ArgMin NonMaxSuppression Hardmax Unique
    topk sort argsort argmax argmin nms kthvalue max min median mode
    max_pool2d_with_indices max_pool3d_with_indices"""
)
STEPPED = _names(
    """Floor Ceil Round Sign Greater GreaterOrEqual Less LessOrEqual Equal QuantizeLinear NonZero
    DynamicQuantizeLinear Mod ThresholdedRelu Shrink
    floor ceil round trunc sign gt ge lt le eq ne floor_divide remainder fmod nonzero bucketize
    searchsorted threshold hardshrink fake_quantize_per_tensor_affine_cachemask"""
)
COUNTING = _names("NonZero NonMaxSuppression Unique Compress If Loop")  # data decides the size
CHOOSING = RANKING | STEPPED
WHOLE_NUMBERS = _names("Floor Ceil Round Sign Hardmax floor ceil round trunc sign")
SATURATING = _names("Sigmoid Tanh Erf Softplus Elu sigmoid tanh erf softplus elu")
GATED = _names("silu silu_ glu")  # a value times a Sigmoid, in one op
# Each result mixes all of the input, so even a zero is off by the rounding of the large ones.
FOURIER = _names("DFT STFT _fft_r2c _fft_c2c _fft_c2r")
# ONNX ops only: torch tags its own. For an op of either kind, ask `Program.draws`.
RANDOM = _names(
    "RandomNormal RandomUniform RandomNormalLike RandomUniformLike Multinomial Bernoulli"
)
_QUANTISED = _names(
    """QuantizeLinear DequantizeLinear DynamicQuantizeLinear MatMulInteger ConvInteger MatMulNBits
    DynamicQuantizeMatMul MatMulIntegerToFloat DynamicQuantizeLSTM QGemm QAttention
    GatherBlockQuantized MatMulBnb4"""
)
_SUMMING = _names(
    """ReduceSum ReduceMean ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp CumSum
    GlobalAveragePool GlobalLpPool"""
)
TOTALS = _names("ReduceSum ReduceMean CumSum GlobalAveragePool sum mean cumsum")  # terms may cancel
IN_FOUR_BITS = _names("MatMulNBits GatherBlockQuantized MatMulBnb4")
QDQ = _names("QuantizeLinear DequantizeLinear")
# Each is one ONNX node, or one torch call that runs several ops for each step of the sequence.
RECURRENT = _names("LSTM GRU RNN DynamicQuantizeLSTM lstm gru rnn_tanh rnn_relu")
CONTROL_FLOW = _names("If Loop Scan")
HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
FLOAT_TYPES = frozenset(
    number for name, number in TensorProto.DataType.items() if "FLOAT" in name or name == "DOUBLE"
)
# Cheap arithmetic that usually surrounds the op which a group is about.
_LIGHT = _names(
    """Add Sub Mul Div Neg Where IsNaN Not And Or Equal Greater Less ConstantOfShape Range
    QuantizeLinear DequantizeLinear DynamicQuantizeLinear
    add add_ sub mul mul_ div neg where scalar_tensor empty zeros full arange"""
)


# One name for what torch and ONNX call differently. Each key is a pattern of lower-case letters.
_KINDS = {
    "convolution|convtranspose|conv.d|qlinearconv": "conv",
    "addmm|b?mm|baddbmm|q?gemm|qlinearmatmul|matmulnbits": "matmul",
    "(native|cudnn)?batchnorm.*": "batchnorm",
    "(native)?layernorm.*": "layernorm",
    "upsample.*": "resize",
    ".*pad(nd|.d)": "pad",
    "avgpool.d": "averagepool",
    "maxpool.d.*": "maxpool",
    "reducemean": "mean",
    "reducesum": "sum",
    "clamp.*|hardtanh": "clip",
    "gridsampler.d": "gridsample",
    "rsub": "sub",
    "permute|t": "transpose",
    "index|indexselect|select|embedding": "gather",
}
# Kinds that an exporter may fold into a neighbour's weights, or move past it.
AFFINE = _names("add sub mul div neg conv matmul batchnorm pad")


def kind_of(op_type: str) -> str:
    """Return a name that a torch op and the ONNX op for it have in common, if there is one."""
    plain = op_type.replace("_", "").lower()
    return next((kind for names, kind in _KINDS.items() if re.fullmatch(names, plain)), plain)


def quantises(op_type: str) -> bool:
    return op_type in _QUANTISED or op_type.startswith("QLinear") or "quantize" in op_type


def sums_its_input(op_type: str) -> bool:
    """Tell whether an ONNX op adds up whole axes of its input."""
    return op_type in _SUMMING or op_type.endswith("Normalization")


def computes_in_integers(op_type: str) -> bool:
    """Tell whether an op both reads and gives quantised values, as in the QOperator format."""
    return op_type.startswith("QLinear") or op_type == "QGemm"


def prominence(op_type: str) -> int:
    """Rank how well an op stands for the group that it is in."""
    if op_type == "Constant" or op_type in SHAPE_ONLY:
        return 0
    if op_type in LAYOUT:
        return 1 if op_type in ALIAS else 2
    return 3 if op_type in _LIGHT else 5 if op_type in MATMUL_LIKE or op_type in FOURIER else 4
