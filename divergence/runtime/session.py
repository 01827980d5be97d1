"""Creating and running one ONNX Runtime session, with no silent fallback."""

from __future__ import annotations

import re
import tempfile
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from divergence.errors import DivergenceError, RunError, cannot_write, first_line
from divergence.graph.model import Model
from divergence.progress import tracker
from divergence.runtime import values
from divergence.runtime.providers import CPU, runtime, unusable
from divergence.runtime.settings import UNOPTIMISED, Settings

_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+\.(?:cc|h):\d+ (?:.*?\) (?:const )?)?"
    r"|Non-zero status code returned while running \w+ node. Name:'.*?' Status Message: "
)


class Session:
    """Call it with feeds to get every output, in order."""

    def __init__(
        self, model: Model, settings: Settings, *, part: bool, small: bool, existing: Any = None
    ) -> None:
        self._provider = settings.providers[0][0]
        self._session = existing or _create(model, settings, _defaults(settings, part, small))
        tracker().sessions += not part and existing is None
        if self._provider not in self._session.get_providers():
            raise unusable(self._provider, "did not start, and the session fell back to the CPU")
        self._exotic = any(values.is_exotic(o.type) for o in self._session.get_outputs())

    def __call__(self, feeds: Mapping[str, Any]) -> list[Any]:
        try:
            return values.run(self._session, feeds, exotic_outputs=self._exotic)
        except Exception as error:
            raise RunError(_message(error)) from error

    def placement(self) -> tuple[int, tuple[str, ...]]:
        """Return how many nodes the provider took, and the names of those left to the CPU."""
        taken, left = 0, []
        for group in self._session.get_provider_graph_assignment_info():
            nodes = [node for node in group.get_nodes() if not node.op_type.startswith("Memcpy")]
            if group.ep_name == CPU:
                left += [node.name or node.op_type for node in nodes]
            elif group.ep_name == self._provider:
                taken += len(nodes)
        return taken, tuple(left)


def _defaults(settings: Settings, part: bool, small: bool) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    if part:
        # Many parts are alive at once: none may hoard memory or keep a core spinning.
        defaults = {"enable_cpu_mem_arena": False, "session.intra_op.allow_spinning": "0"}
        if settings.level == UNOPTIMISED:
            defaults["session.disable_prepacking"] = "1"
    elif settings.providers[0][0] != CPU:
        defaults["session.record_ep_graph_assignment_info"] = "1"
    if small:
        defaults["intra_op_num_threads"] = 1
    return defaults


def _create(model: Model, settings: Settings, defaults: dict[str, Any]) -> Any:
    with ExitStack() as stack:

        def scratch() -> Path:
            try:
                folder = tempfile.TemporaryDirectory("-divergence", ignore_cleanup_errors=True)
            except OSError as error:
                raise cannot_write("a temporary folder", error) from error
            return Path(stack.enter_context(folder))

        source = model.origin
        if source is None or model.repeats_names:
            source, folder = model.for_runtime(scratch)
            if folder:
                defaults["session.model_external_initializers_file_folder_path"] = str(folder)
        providers = [(name, dict(options)) for name, options in settings.providers]
        try:
            with warnings.catch_warnings(action="ignore"):
                return runtime().InferenceSession(
                    source,
                    settings.session_options(defaults),
                    providers=providers,
                    disabled_optimizers=list(settings.disabled),
                    enable_fallback=0,
                )
        except DivergenceError:
            raise
        except Exception as error:
            raise RunError(_message(error)) from error


def _message(error: Exception) -> str:
    return first_line(_NOISE.sub("", " ".join(str(error).split())))
