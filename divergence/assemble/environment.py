"""The versions and settings that a report records."""

from __future__ import annotations

import platform
import sys

from divergence.bisector.rungs import GraphRung
from divergence.bisector.trial import Trial
from divergence.runtime.backend import Ort


def versions() -> dict[str, str]:
    loaded = [
        sys.modules[name]
        for name in ("divergence", "numpy", "onnx", "onnxruntime", "torch")
        if sys.modules.get(name)
    ]
    return {
        "python": platform.python_version(),
        **{each.__name__: str(each.__version__) for each in loaded},
    }


def settings(trial: Trial) -> dict[str, str]:
    found = {}
    for role, rung in (("reference", trial.reference), ("candidate", trial.candidate)):
        backend = rung.backend if isinstance(rung, GraphRung) else None
        found[role] = backend.settings.describe() if isinstance(backend, Ort) else rung.label
    return found
