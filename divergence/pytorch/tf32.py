"""PyTorch's own TF32, which cuDNN's convolutions use by default on Ampere and later GPUs."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from divergence.pytorch.private import cudnn_reading_as_without_tf32
from divergence.safety import undoing

_AMPERE = 8
_CUDNN_OFF = "torch.backends.cudnn.allow_tf32 = False"
_MATMUL_OFF = "torch.backends.cuda.matmul.allow_tf32 = False"
_backends: Any = torch.backends
_HAS_NEW_SWITCHES = hasattr(_backends, "fp32_precision")  # since torch 2.9


def device_has_tf32(device: torch.device | None) -> bool:
    if device is None or device.type != "cuda" or os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False
    # On AMD cards torch also says "cuda", and gives a capability that means something else.
    return not torch.version.hip and torch.cuda.get_device_capability(device)[0] >= _AMPERE


def switches() -> list[str]:
    """Return the statements that would turn TF32 off; none if it is off."""
    cudnn, matmul = _backends.cudnn, _backends.cuda.matmul
    if _HAS_NEW_SWITCHES:
        in_cudnn = "tf32" in (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision)
        in_matmul = matmul.fp32_precision == "tf32"
    else:
        in_cudnn, in_matmul = cudnn.allow_tf32, matmul.allow_tf32
    found = [line for line, is_on in [(_CUDNN_OFF, in_cudnn), (_MATMUL_OFF, in_matmul)] if is_on]
    if not _HAS_NEW_SWITCHES:
        return found
    # A parent's setting wins over `allow_tf32 = False`.
    if found and "tf32" in (_backends.fp32_precision, cudnn.fp32_precision):
        parent = "" if _backends.fp32_precision == "tf32" else "cudnn."
        found.append(f'torch.backends.{parent}fp32_precision = "ieee"')
    return found


@contextmanager
def disabled() -> Iterator[None]:
    """Turn TF32 off, and put every switch back afterwards.

    torch has old switches and new ones, and raises on reading an old one that the new contradict.
    So the old ones are turned off too, unless the user's settings already make them unreadable.
    """
    cudnn, undo = _backends.cudnn, ExitStack()
    with undoing(undo.close):
        was_allowed = _read(lambda: cudnn.allow_tf32)
        if was_allowed:
            undo.callback(_allow_in_cudnn)
        _lower_old_matmul_switch(undo)
        if not _HAS_NEW_SWITCHES:
            cudnn.allow_tf32 = False
        else:
            _lower_new_switches(undo)
            if was_allowed:  # setting it would stop the new switches inheriting, permanently
                undo.enter_context(cudnn_reading_as_without_tf32())
        yield


def _lower_new_switches(undo: ExitStack) -> None:
    """Set the `fp32_precision` switches to "ieee", parents first.

    Switches that inherit from a parent are left alone, since a switch that has been set cannot
    inherit again. Reading a switch gives what it inherits, so once its parents are off, "tf32" can
    only be its own value.
    """
    cudnn = _backends.cudnn
    for flags in (_backends, cudnn, cudnn.conv, cudnn.rnn, _backends.cuda.matmul):
        if flags is _backends or flags.fp32_precision == "tf32":
            undo.callback(setattr, flags, "fp32_precision", flags.fp32_precision)
            flags.fp32_precision = "ieee"


def _lower_old_matmul_switch(undo: ExitStack) -> None:
    precision = _read(torch.get_float32_matmul_precision)
    if precision not in ("high", "medium"):
        return
    for flags in (_backends.cuda.matmul, _backends.mkldnn.matmul) if _HAS_NEW_SWITCHES else ():
        undo.callback(_put_back, flags, flags.fp32_precision)
    undo.callback(torch.set_float32_matmul_precision, precision)
    torch.set_float32_matmul_precision("highest")


def _allow_in_cudnn() -> None:
    if not _read(lambda: _backends.cudnn.allow_tf32):
        _backends.cudnn.allow_tf32 = True


def _put_back(flags: Any, precision: str) -> None:
    if flags.fp32_precision != precision:  # setting it anyway would stop it following its parent
        flags.fp32_precision = precision


def _read(switch: Callable[[], Any]) -> Any:
    try:
        return switch()
    except RuntimeError:
        return None
