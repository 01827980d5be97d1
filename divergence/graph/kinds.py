"""Families of ops. ONNX names are capitalised and PyTorch's are not, so one set holds both."""

from __future__ import annotations


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The result has the first input's elements, in their order.
ALIAS = _names(
    """Identity Reshape Flatten Squeeze Unsqueeze
    view _unsafe_view reshape _reshape_alias squeeze unsqueeze squeeze_ unsqueeze_ flatten clone
    detach detach_ alias contiguous lift_fresh lift_fresh_copy"""
)
# Elements are moved or picked, and none is computed.
LAYOUT = ALIAS | _names(
    """Transpose Expand Slice Split Concat Tile Cast CastLike Gather GatherElements GatherND
    SplitToSequence SequenceAt
    t transpose permute expand slice select split split_with_sizes unsafe_split unbind cat stack
    repeat _to_copy copy_ as_strided index gather index_select write_through_view"""
)
PICKING = _names("Gather GatherElements GatherND index gather index_select")
# The input's shape matters and its data does not.
SHAPE_ONLY = _names(
    """Shape Size
    zeros_like ones_like empty_like full_like new_zeros new_ones new_empty new_full"""
)
PRODUCT = _names(
    """Conv ConvTranspose MatMul Gemm Einsum FusedConv FusedMatMul FusedGemm Attention
    MultiHeadAttention GroupQueryAttention LSTM GRU RNN MatMulInteger ConvInteger QLinearConv
    QLinearMatMul MatMulNBits DynamicQuantizeMatMul MatMulIntegerToFloat DeformConv
    QGemm QAttention DynamicQuantizeLSTM
    convolution _convolution mm addmm bmm baddbmm mv addmv matmul linear mkldnn_rnn_layer
    _cudnn_rnn _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_efficient_attention _native_multi_head_attention
    _transformer_encoder_layer_fwd"""
)
# Right on identical inputs, yet a last bit of those inputs can change the answer.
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
CHOOSING = RANKING | STEPPED
RANDOM = _names(
    """RandomNormal RandomUniform RandomNormalLike RandomUniformLike Multinomial Bernoulli
    rand randn rand_like randn_like randint randint_like randperm bernoulli bernoulli_ normal
    normal_ uniform_ exponential_ random_ multinomial poisson native_dropout rrelu_with_noise"""
)
_QUANTISED = _names(
    """QuantizeLinear DequantizeLinear DynamicQuantizeLinear MatMulInteger ConvInteger MatMulNBits
    DynamicQuantizeMatMul MatMulIntegerToFloat DynamicQuantizeLSTM QGemm QAttention"""
)
# One node, and one torch call that runs several ops for each step of the sequence.
RECURRENT = _names("LSTM GRU RNN DynamicQuantizeLSTM lstm gru rnn_tanh rnn_relu")
CONTROL_FLOW = _names("If Loop Scan")
# Cheap arithmetic that usually surrounds the op which a group is about.
_LIGHT = _names(
    """Add Sub Mul Div Neg Where IsNaN Not And Or Equal Greater Less ConstantOfShape Range
    QuantizeLinear DequantizeLinear DynamicQuantizeLinear
    add add_ sub mul mul_ div neg where scalar_tensor empty zeros full arange"""
)


def quantises(kind: str) -> bool:
    return kind in _QUANTISED or kind.startswith("QLinear") or "quantize" in kind


def weight(kind: str) -> int:
    """Rank how well an op stands for the group that it is in."""
    if kind == "Constant" or kind in SHAPE_ONLY:
        return 0
    if kind in LAYOUT:
        return 1 if kind in ALIAS else 2
    return 3 if kind in _LIGHT else 5 if kind in PRODUCT else 4
