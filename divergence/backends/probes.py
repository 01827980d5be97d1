"""Asks a device what it does, with models of one node."""

from contextlib import suppress

import numpy as np

from divergence.backends.backend import Backend
from divergence.errors import CrashError, DivergenceError, LoadError, MachineError, RunError
from divergence.graph.one_node import one_node
from divergence.numerics.compare import agree

_SIZE = 256  # cuBLAS keeps a much smaller product off the tensor cores
_BELOW_TF32 = 2.0**-13  # float32 holds this beside 1; TF32's ten bits do not


def uses_tf32(backend: Backend) -> bool:
    """Tell whether a MatMul ignores the low bits of its inputs, as TF32 does. A T4 never does."""
    ones = np.ones((_SIZE, _SIZE), np.float32)
    try:
        session = backend.load(one_node("MatMul", [_SIZE, _SIZE], [_SIZE, _SIZE]), part=True)
        results = [session({"0": left, "1": ones})[0] for left in (ones, ones + _BELOW_TF32)]
    except RunError:
        return True  # turning it off does no harm
    return np.array_equal(*results)


def check_device(backend: Backend) -> None:
    """Raise if nothing at all runs here, so that no node is blamed for a dead device."""
    problem = None
    for op_type in ("Neg", "Abs"):  # one of them may be the kernel at fault
        try:
            backend.load(one_node(op_type, [4]), part=True)({"0": np.ones(4, np.float32)})
        except RunError as error:
            problem = error
        else:
            return
    advice = "Check the device, its driver, and that this build of ONNX Runtime fits them."
    advice = "Check that load(path)(feeds) works by itself." if backend.compiles else advice
    raise MachineError(f"{backend.label} fails even on a model of one node: {problem}. {advice}")


def check_builds_from_path(backend: Backend) -> None:
    """Raise if a custom runtime's `load` ignores its path, and so runs some other model."""
    x = -np.arange(4, dtype=np.float32)
    for op_type in ("Neg", "Abs"):
        try:
            if agree(-x, backend.load(one_node(op_type, [4]), part=True)({"0": x})[0]):
                return
        except (LoadError, CrashError):
            return
        except RunError:
            continue
    raise DivergenceError(
        f"{backend.label} does not run the file that load is given, so no part of the model can be "
        "tried. Build from that path. For an engine that is built already, use a Recording."
    )


def can_start(backend: Backend) -> bool:
    with suppress(MachineError):
        check_device(backend)
        return True
    return False
