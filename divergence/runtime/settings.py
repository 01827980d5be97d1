"""The settings of an ONNX Runtime session, read from the forms in which users give them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from divergence.errors import DivergenceError
from divergence.runtime.providers import CPU, runtime

UNOPTIMISED = "ORT_DISABLE_ALL"
EXACT_INT8 = "session.x64quantprecision"
_FATAL = 4  # failures are raised; logging them too would only litter the terminal
_LEVELS = {"none": UNOPTIMISED, "disable": UNOPTIMISED, "disable_all": UNOPTIMISED}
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
# SessionOptions cannot list its entries, so these are the ones read: those that change results.
_ENTRIES = (
    "mlas.disable_kleidiai",
    "mlas.enable_gemm_fastmath_arm64_bfloat16",
    "mlas.use_lut_gemm",
    "optimization.disable_specified_optimizers",
    "optimization.enable_cast_chain_elimination",
    "optimization.enable_gelu_approximation",
    "session.disable_aot_function_inlining",
    "session.disable_double_qdq_remover",
    "session.disable_prepacking",
    "session.disable_quant_qdq",
    "session.enable_quant_qdq_cleanup",
    "session.name_based_layer_assignment",
    "session.qdq_matmulnbits_accuracy_level",
    "session.qdqisint8allowed",
    "session.set_denormal_as_zero",
    EXACT_INT8,
)


@dataclass(frozen=True)
class Settings:
    """`options` holds attributes of SessionOptions and, where a key has a dot, config entries."""

    providers: tuple[tuple[str, Mapping[str, str]], ...] = ((CPU, {}),)
    level: str = "ORT_ENABLE_ALL"
    options: Mapping[str, Any] = field(default_factory=dict)
    disabled: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    unsigned: bool = False  # int8 weights are shifted to uint8 before the session is made

    @property
    def asks_for_exact_int8(self) -> bool:
        """EXACT_INT8 acts through a pass that the lower levels do not run."""
        runs = self.level not in (UNOPTIMISED, "ORT_ENABLE_BASIC")
        return self.unsigned or (runs and self.options.get(EXACT_INT8) == "1")

    def describe(self) -> str:
        parts = [
            name + (f" {dict(options)}" if options else "") for name, options in self.providers
        ]
        parts += [self.level, *(f"{key}={value}" for key, value in self.options.items())]
        return ", ".join([*parts, *(f"without {name}" for name in self.disabled), *self.libraries])

    def session_options(self, defaults: Mapping[str, Any]) -> Any:
        ort = runtime()
        built = ort.SessionOptions()
        for key, value in {"log_severity_level": _FATAL, **defaults, **self.options}.items():
            if "." in key:
                built.add_session_config_entry(key, str(value))
            else:
                setattr(built, key, value)
        built.graph_optimization_level = getattr(ort.GraphOptimizationLevel, self.level)
        for library in self.libraries:
            built.register_custom_ops_library(library)
        return built


def read_options(given: Any) -> dict[str, Any]:
    if given is None or isinstance(given, Mapping):
        return {k: option_text(v) if "." in k else v for k, v in (given or {}).items()}
    ort = runtime()
    if not isinstance(given, ort.SessionOptions):
        raise DivergenceError("session_options takes an onnxruntime.SessionOptions or a mapping.")
    default = ort.SessionOptions()
    options = {
        k: getattr(given, k) for k in _ATTRIBUTES if getattr(given, k) != getattr(default, k)
    }
    for key in _ENTRIES:
        with suppress(RuntimeError):  # the only way to learn that an entry is not set
            options[key] = given.get_session_config_entry(key)
    return {**options, "graph_optimization_level": given.graph_optimization_level}


def pop_disabled(options: dict[str, Any]) -> tuple[str, ...]:
    """Take out the config entry, which `disabled_optimizers=` would override, not add to."""
    return tuple(
        re.findall(r"[^,;\s]+", options.pop("optimization.disable_specified_optimizers", ""))
    )


def level_name(optimize: Any) -> str:
    if isinstance(optimize, bool):
        return "ORT_ENABLE_ALL" if optimize else UNOPTIMISED
    levels = runtime().GraphOptimizationLevel.__members__
    key = str(getattr(optimize, "name", optimize)).lower().removeprefix("ort_")
    wanted = _LEVELS.get(key, "ORT_ENABLE_" + key.removeprefix("enable_").upper())
    for name, level in levels.items():
        if name == wanted or key == str(int(level)):
            return str(name)
    raise DivergenceError(
        f"optimize={optimize!r} is not a level. Use True, False, 'basic', 'extended' or 'all'."
    )


def check_settings(settings: Settings) -> None:
    try:
        settings.session_options({})
    except Exception as error:
        raise DivergenceError(
            f"ONNX Runtime refused session_options or custom_op_libraries: {error}. "
            "Use attributes of SessionOptions, its config keys, and paths of existing libraries."
        ) from error


def option_text(value: Any) -> str:
    return str(int(value)) if isinstance(value, bool) else str(value)
