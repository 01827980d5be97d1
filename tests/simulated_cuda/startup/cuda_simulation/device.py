"""The simulated device: its settings, and the stub libraries that stand in for CUDA."""

from __future__ import annotations

import ctypes
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_BUILD = Path(os.environ["SIMCUDA_BUILD"])


@dataclass(frozen=True)
class Device:
    """README.md describes each setting. stubs/runtime.c reads the first two as well."""

    has_tf32: bool
    limits_memory: bool
    wrong_op: str
    wrong_by: float
    racing_op: str
    reverses_ties: bool
    illegal_access_op: str
    crash_op: str
    hang_op: str
    cudnn: str
    has_tensorrt: bool
    log: str

    @classmethod
    def from_environment(cls) -> Device:
        wrong_op, _, wrong_by = _setting("WRONG_KERNEL").partition(":")
        ampere = _choice("ARCH", "80", "75") == "80"
        return cls(
            has_tf32=ampere and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0",
            limits_memory=int(_setting("MEMORY") or 0) > 0,
            wrong_op=wrong_op,
            wrong_by=float(wrong_by or 0.1),
            racing_op=_setting("RACE"),
            reverses_ties=_choice("TOPK_TIES", "first", "last") == "last",
            illegal_access_op=_setting("ILLEGAL_ACCESS"),
            cudnn=_choice("CUDNN", "works", "missing", "refuses", "keeps_tf32"),
            crash_op=_setting("CRASH"),
            hang_op=_setting("HANG"),
            has_tensorrt=_choice("TENSORRT", "missing", "works") == "works",
            log=_setting("LOG"),
        )


def _setting(name: str) -> str:
    return os.environ.get(f"SIMCUDA_{name}", "")


def _choice(name: str, default: str, *others: str) -> str:
    value = _setting(name) or default
    if value not in (default, *others):
        raise SystemExit(f"SIMCUDA_{name} is {value!r}. Use {' or '.join((default, *others))}.")
    return value


def load_stubs(device: Device) -> None:
    """The provider finds a library by its name if that library is loaded already."""
    for name in ("smdart.so.13", "smda.so.1", "smblas.so.13", "smblasLt.so.13", "smrand.so.10"):
        _stub(name)
    if device.cudnn != "missing":
        _stub("smdnn.so.9")


def make_illegal_access() -> None:
    _stub("smdart.so.13").simcuda_illegal_access()


def has_failed() -> bool:
    return bool(_stub("smdart.so.13").status())


@cache
def _stub(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(_BUILD / "stubs" / f"lib{name}"))
