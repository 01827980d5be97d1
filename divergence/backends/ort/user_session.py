"""An InferenceSession of the user's: run as it is, and left as it was."""

import copy
import shutil
from collections.abc import Mapping
from typing import Any

from divergence.backends.ort.backend import OrtBackend
from divergence.backends.ort.providers import CPU, CUDA, runtime, short_name
from divergence.backends.ort.session import LocalSession, Session
from divergence.backends.ort.settings import Settings
from divergence.backends.probes import can_start
from divergence.errors import CrashError, RunError
from divergence.graph.model import Model

FALLBACK = "The session runs on"  # how a note of a fallback starts


class UserSession(Session):
    """Runs the user's own InferenceSession without changing it.

    On a device, each sample first goes through `twin`, a session like it in the worker. A sample
    that crashes the twin is never run here, where it would break every later CUDA call.
    `twin_results` are the twin's outputs for the last sample, or None if it gave none.
    """

    def __init__(self, session: Any, model: Model, provider: str, twin: Session | None) -> None:
        # On an error, `run()` rebuilds its session on the CPU for good. A copy shares the native
        # session, and has a switch of its own for that.
        handle = copy.copy(session)
        handle.disable_fallback()
        self._own, self._twin = LocalSession(handle, provider, may_not_end=model.has_loops), twin
        self.twin_results: list[Any] | None = None

    def __call__(self, feeds: Mapping[str, Any]) -> list[Any]:
        self.twin_results = None
        try:
            self.twin_results = self._twin(feeds) if self._twin else None
        except CrashError:
            raise
        except RunError:
            pass  # a plain error harms nothing, and the user's session may not share it
        return self._own(feeds)


def fallback_note(session: Any, *, is_vacuous: bool) -> str:
    """Warn of a session that is not on the provider that it was made for, or may not be.

    A session does not record the providers that were asked for, so this looks for signs of a
    fallback. `is_vacuous` says that the other side is the same model on the CPU.
    """
    providers = session.get_providers()
    asked_for_tensorrt = CUDA in getattr(session, "_fallback_providers", ())
    where = f"{FALLBACK} {short_name(providers[0])}"
    if asked_for_tensorrt and not any("tensorrt" in name.lower() for name in providers):
        return f'{where}: it fell back from TensorRT. OnnxRuntime(model, "tensorrt") says why.'
    if providers == [CPU] and _may_have_fallen_back(session, is_vacuous):
        return (
            f"{where} alone. If it was made for a GPU, it fell back and no GPU was tested; "
            'OnnxRuntime(model, "cuda") says why.'
        )
    return ""


def _may_have_fallen_back(session: Any, is_vacuous: bool) -> bool:
    if not getattr(session, "_enable_fallback", True):  # it falls back once, then turns that off
        return True
    # A provider that is missing, or whose libraries are, is dropped without a trace.
    if CUDA in runtime().get_available_providers():
        return not can_start(OrtBackend(Settings(((CUDA, {}),))))
    return is_vacuous or shutil.which("nvidia-smi") is not None
