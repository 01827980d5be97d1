"""Converts between tensors and arrays, without copying where they are on the CPU."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from divergence.errors import MachineError, first_line
from divergence.numerics.dtypes import Array
from divergence.pytorch.private import is_wrapped, storage_holders
from divergence.safety import ignoring_warnings

# numpy knows these types through ml_dtypes, which torch does not convert to.
_NARROW = {
    getattr(torch, name): np.dtype(name)
    for name in ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
}
_FROM_NARROW = {numpy: dtype for dtype, numpy in _NARROW.items()}
# The types that every device computes with.
_COMPUTED = {
    np.dtype(name): getattr(torch, name)
    for name in "bool uint8 int8 int16 int32 int64 bfloat16 float16 float32 float64".split()  # noqa: SIM905
}
_FROM_COMPUTED = {dtype: numpy for numpy, dtype in _COMPUTED.items()}
_ALONE = storage_holders(torch.empty(1, device="cpu"))
_BITS = {1: torch.int8, 2: torch.int16}


def is_plain(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor is a dense block of memory that an array can stand for."""
    special = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return tensor.layout == torch.strided and not special and not is_wrapped(tensor)


def bytes_of(leaf: Any) -> int:
    """Return the size of the values that an array or a tensor of any layout stores."""
    if not torch.is_tensor(leaf) or is_plain(leaf):
        return getattr(leaf, "nbytes", 0)
    is_sparse = leaf.layout not in (torch.strided, torch.jagged)
    stored = leaf.detach().to_sparse_coo().coalesce().values() if is_sparse else leaf
    return stored.numel() * stored.element_size()


def torch_type(dtype: np.dtype[Any]) -> torch.dtype | None:
    """Return torch's name for a type, if a device can compute with it."""
    return _COMPUTED.get(dtype)


def numpy_type(dtype: torch.dtype) -> np.dtype[Any] | None:
    """Return numpy's name for a type, if a device can compute with it."""
    return _FROM_COMPUTED.get(dtype)


def to_numpy(tensor: Any) -> Any:
    """Convert a tensor to an array. Return anything that no array can stand for unchanged."""
    if not isinstance(tensor, torch.Tensor) or not is_plain(tensor):
        return tensor
    if tensor.dtype in _NARROW:
        bits = tensor.detach().view(_BITS[tensor.element_size()])
        return bits.numpy(force=True).view(_NARROW[tensor.dtype])
    return tensor.numpy(force=True)


def as_exported(tensor: torch.Tensor) -> torch.Tensor:
    """Return an output as a graph would give it: dense, with floats, and complex ones as pairs."""
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    tensor = tensor.to_padded_tensor(0.0) if tensor.is_nested else tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def is_scaled(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor is quantised with one scale, as activations are."""
    return tensor.is_quantized and tensor.qscheme() == torch.per_tensor_affine


def as_compared(tensor: torch.Tensor) -> torch.Tensor:
    """Return an op's result as a graph would hold it: complex as pairs, and quantised as floats."""
    is_complex = is_plain(tensor) and tensor.is_complex()
    return as_exported(tensor) if is_complex or is_scaled(tensor) else tensor


def to_own_array(value: Any) -> Array:
    """Return an array that nothing else can change; copy only if its memory is shared."""
    if isinstance(value, str):
        return np.array(value, object)
    is_alone = (
        isinstance(value, torch.Tensor) and is_plain(value) and storage_holders(value) == _ALONE
    )
    return np.asarray(to_numpy(value)) if is_alone else np.array(to_numpy(value))


def to_torch(array: Array) -> torch.Tensor:
    if any(stride < 0 for stride in array.strides) or not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if array.dtype in _FROM_NARROW:
        return to_torch(array.view(f"i{array.itemsize}")).view(_FROM_NARROW[array.dtype])
    if array.flags.writeable:
        return torch.from_numpy(array)
    with ignoring_warnings():  # callers copy what they write to
        return torch.from_numpy(array)


def interpolated(plane: Array, shape: tuple[int, ...], mode: str) -> Array:
    """Resize one channel of a picture."""
    tensor = torch.from_numpy(plane.astype(np.float32, "C"))[None, None]
    return np.asarray(torch.nn.functional.interpolate(tensor, shape, mode=mode)[0, 0].numpy())


def out_of_memory(error: BaseException) -> MachineError:
    return MachineError(
        f"PyTorch ran out of memory: {first_line(error, 200)} Free the device, or use smaller "
        "inputs."
    )


def load_tensors(path: Path) -> Any:
    """Read a `.pt` file of tensors. torch refuses any other object, since loading it runs code."""
    return torch.load(path, map_location="cpu", weights_only=True)
