"""Reads a user's `SessionOptions`, which can neither be copied nor list what it holds."""

import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from divergence.backends.backend import failing, run_model, try_loading
from divergence.backends.ort.backend import OrtBackend
from divergence.backends.ort.provider_options import option_text
from divergence.backends.ort.providers import runtime
from divergence.backends.ort.session import open_with_options
from divergence.backends.ort.settings import WRITE_FILES, Settings, level_name, pop_disabled
from divergence.errors import DivergenceError, RunError
from divergence.graph.model import Model
from divergence.numerics.compare import Failure, agree
from divergence.safety import undoing

_ATTRIBUTES = (
    "enable_cpu_mem_arena",
    "enable_mem_pattern",
    "enable_mem_reuse",
    "execution_mode",
    "execution_order",
    "inter_op_num_threads",
    "intra_op_num_threads",
    "use_deterministic_compute",
)
_KEY = re.compile(rb"\0((?:session|optimization|mlas|ep)\.[a-z][\w.]+)(?=\0)")
_UNREADABLE = (
    "add_initializer, add_external_initializers, add_free_dimension_override_by_name, "
    "register_custom_ops_library or a provider's own config entry"
)


def read_options(given: Any) -> dict[str, Any]:
    """Return `session_options` as a mapping of attributes and config entries."""
    if given is None or isinstance(given, Mapping):
        return {k: option_text(v) if "." in k else v for k, v in (given or {}).items()}
    ort = runtime()
    if not isinstance(given, ort.SessionOptions):
        raise DivergenceError("session_options takes an onnxruntime.SessionOptions or a mapping.")
    default = ort.SessionOptions()
    options = {
        k: getattr(given, k) for k in _ATTRIBUTES if getattr(given, k) != getattr(default, k)
    }
    for key in _config_keys():
        with suppress(RuntimeError):  # the only way to learn that an entry is not set
            options[key] = given.get_session_config_entry(key)
    return {**options, "graph_optimization_level": given.graph_optimization_level}


@cache
def _config_keys() -> list[str]:
    """Return the config entries that this release reads. Only its binary lists them."""
    binary = Path(runtime().capi.onnxruntime_pybind11_state.__file__).read_bytes()
    return sorted({key.decode() for key in _KEY.findall(binary)}.difference(WRITE_FILES))


def refuse_providers(given: Any) -> None:
    if hasattr(given, "has_providers") and given.has_providers():
        raise DivergenceError(
            "session_options has providers of its own, from add_provider or "
            "add_provider_for_devices. Pass those as provider= and provider_options= instead."
        )


def refuse_unreadable(given: Any, model: Model, feeds: Mapping[str, Any]) -> None:
    """Raise if a SessionOptions holds something that changes results, and cannot be read back.

    A session on the CPU is made from the object itself, and one from what was read of it.
    """
    options = read_options(given)
    level = level_name(options.pop("graph_optimization_level"))
    backend = OrtBackend(Settings(level=level, disabled=pop_disabled(options), options=options))

    def rebuilt() -> list[Any]:
        return list(run_model(model, try_loading(model, backend), dict(feeds)).values())

    theirs, ours = _run_with(given, model, feeds), rebuilt()
    if not _same(theirs, ours) and _same(ours, rebuilt()):  # else it is random anyway
        raise DivergenceError(
            "session_options has a setting that changes this model's results, and that ONNX "
            f"Runtime does not give back: {_UNREADABLE}. Put those weights and sizes into the "
            "model, pass libraries as custom_op_libraries=, and entries in a mapping. Or pass "
            "your own InferenceSession."
        )


def _run_with(given: Any, model: Model, feeds: Mapping[str, Any]) -> list[Any]:
    with ExitStack() as stack:
        for name, off in (("optimized_model_filepath", ""), ("enable_profiling", False)):
            if value := getattr(given, name):  # which would write a file
                stack.enter_context(undoing(partial(setattr, given, name, value)))
                setattr(given, name, off)
        try:
            runner = open_with_options(model, given)
        except RunError as error:
            runner = failing(error)
    return list(run_model(model, runner, dict(feeds)).values())


def _same(one: list[Any], other: list[Any]) -> bool:
    raised = [isinstance(each[0], Failure) for each in (one, other)]
    return all(raised) if any(raised) else all(map(agree, one, other))
