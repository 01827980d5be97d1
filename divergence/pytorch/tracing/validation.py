"""Tells which runs of a torch op are safe in the user's process.

Kernels rely on the calling torch function to have checked their arguments. Given other sizes, flags
or indices than in the recorded run, some divide by zero or write out of bounds.
"""

from collections.abc import Mapping
from typing import Any

import torch

from divergence.numerics.dtypes import Array, family
from divergence.numerics.fingerprint import Fingerprint
from divergence.numerics.handle import Handle, is_tensor
from divergence.program.op_types import LAYOUT
from divergence.pytorch.tracing.ops import EagerOp, Slot, flat

# These check all that they are given.
_CAREFUL = (LAYOUT - {"as_strided", "repeat", "write_through_view"}) | frozenset(
    """mm addmm bmm baddbmm mv sum mean amax amin max min var std argmax argmin cumsum sort topk
    _softmax _log_softmax _safe_softmax embedding tril triu flip roll any all""".split()  # noqa: SIM905
)
# These check the shapes of their tensors, though not every other argument.
_CHECK_SHAPES = ("convolution", "native_layer_norm", "constant_pad_nd", "write_through_view")
_INTERNAL = ("_", "native_", "mkldnn_", "cudnn_", "as_strided")


def is_safe(op: EagerOp, values: Mapping[str, Any], recorded: Mapping[str, Fingerprint]) -> bool:
    """Tell whether an op runs as it was recorded, or is known to check what differs."""
    slots = [slot for slot in flat(op.template, Slot) if is_tensor(values[slot.name])]
    is_pointwise = torch.Tag.pointwise in getattr(op.func, "tags", ())
    # A GPU checks an index with an assertion, after which it is dead for this process.
    if is_pointwise or (
        op.op_type in _CAREFUL and all(slot.device.type == "cpu" for slot in slots)
    ):
        return True
    if any(_has_other_integers(values[slot.name], recorded.get(slot.name)) for slot in slots):
        return False
    shapes = (not slot.geometry or slot.geometry.shape == values[slot.name].shape for slot in slots)
    return op.op_type in _CAREFUL or (
        not op.is_altered and (op.op_type in _CHECK_SHAPES or all(shapes))
    )


def is_public(name: str) -> bool:
    """Tell whether users call an op themselves, so that it has to check its arguments."""
    return not name.startswith(_INTERNAL)


def _has_other_integers(value: Array | Handle, recorded: Fingerprint | None) -> bool:
    if recorded is None or family(value.dtype) != "int":
        return False
    found = Fingerprint.of(value)
    return found is None or bool(recorded.distance(found))
