"""The settings of an ONNX Runtime session, read from the forms in which users give them."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from divergence.backends.ort import provider_options
from divergence.backends.ort.providers import CPU, runtime, short_name
from divergence.backends.ort.worker.host import Host
from divergence.backends.ort.worker.program import session_options
from divergence.dialect import either, option_with
from divergence.errors import DivergenceError

OPTIMISED, UNOPTIMISED = "ORT_ENABLE_ALL", "ORT_DISABLE_ALL"
EXACT_INT8 = "session.x64quantprecision"
_FATAL = 4  # failures are raised; logging them too would only litter the terminal
_LEVELS = {"none": UNOPTIMISED, "disable": UNOPTIMISED, "disable_all": UNOPTIMISED}
WRITE_FILES = (
    "optimized_model_filepath",
    "enable_profiling",
    "ep.context_enable",
    "session.collect_node_memory_stats_to_file",
    "session.debug_layout_transformation",
    "session.enable_profiling",
    "session.optimized_model_filepath",
)
# These options suit only the user's own file and provider, not a cut-out part or a CPU run.
_FOR_THE_WHOLE = ("session.disable_cpu_ep_fallback", "session.load_model_format")


@dataclass(frozen=True)
class Settings:
    """All that is needed to create an ONNX Runtime session.

    `options` holds attributes of SessionOptions and, where a key has a dot, config entries.
    """

    providers: tuple[tuple[str, Mapping[str, str]], ...] = ((CPU, {}),)
    level: str = OPTIMISED
    options: Mapping[str, Any] = field(default_factory=dict)
    disabled: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    unsigned: bool = False  # int8 weights are shifted to uint8 before the session is made
    environment: Mapping[str, str] = field(default_factory=dict)  # variables to set in the worker
    python: tuple[str, ...] = ()  # the command of another interpreter to run in
    version: str = ""  # of ONNX Runtime in that interpreter
    is_isolated: bool = False  # even on the CPU, it runs in a worker or not at all

    @property
    def host(self) -> Host:
        return Host(self.provider, self.python, tuple(sorted(self.environment.items())))

    @property
    def provider(self) -> str:
        return self.providers[0][0]

    @property
    def label(self) -> str:
        plain = ", unoptimised" if self.level == UNOPTIMISED else ""
        return f"ONNX Runtime ({short_name(self.provider)} {self.version}".strip() + f"{plain})"

    @property
    def asks_for_exact_int8(self) -> bool:
        """Tell whether exact int8 is in effect, through unsigned weights or through EXACT_INT8.

        EXACT_INT8 acts through a pass that the lower optimisation levels do not run.
        """
        runs = self.level not in (UNOPTIMISED, "ORT_ENABLE_BASIC")
        return self.unsigned or (runs and self.options.get(EXACT_INT8) == "1")

    def describe(self) -> str:
        parts = [
            name + (f" {dict(options)}" if options else "") for name, options in self.providers
        ]
        parts += [self.level, *(f"{key}={value}" for key, value in self.options.items())]
        if self.python:
            parts.append(f"version {self.version}, in `{shlex.join(self.python)}`")
        return ", ".join([*parts, *(f"without {name}" for name in self.disabled), *self.libraries])

    def config(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings in JSON's types, as the worker takes them."""
        options = {"log_severity_level": _FATAL, **defaults, **self.options}
        return {
            "providers": [[name, dict(given)] for name, given in self.providers],
            "level": self.level,
            "options": {key: _as_json(value) for key, value in options.items()},
            "disabled": list(self.disabled),
            "libraries": list(self.libraries),
        }

    def for_experiment(self, *, part: bool) -> Settings:
        """Return settings that leave the user's caches and files alone."""
        providers, environment = [], dict(self.environment)
        for name, given in self.providers:
            kept, blanked = provider_options.for_experiment(name, given, part=part)
            providers.append((name, kept))
            environment |= blanked
        options = provider_options.without_caches(self.options)
        for key in (*WRITE_FILES, *_FOR_THE_WHOLE):
            options.pop(key, None)
        return replace(self, providers=tuple(providers), options=options, environment=environment)


def _as_json(value: Any) -> Any:
    if hasattr(type(value), "__members__"):  # one of the runtime's enums
        return value.name
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if hasattr(value, "item") else value


def pop_disabled(options: dict[str, Any]) -> tuple[str, ...]:
    """Remove the config entry that disables optimisers from `options`, and return its names.

    If it stayed, `disabled_optimizers=` would override it instead of adding to it.
    """
    return tuple(
        re.findall(r"[^,;\s]+", options.pop("optimization.disable_specified_optimizers", ""))
    )


def level_name(optimize: Any) -> str:
    if isinstance(optimize, bool):
        return OPTIMISED if optimize else UNOPTIMISED
    levels = runtime().GraphOptimizationLevel.__members__
    key = str(getattr(optimize, "name", optimize)).lower().removeprefix("ort_")
    wanted = _LEVELS.get(key, "ORT_ENABLE_" + key.removeprefix("enable_").upper())
    for name, level in levels.items():
        if name == wanted or key == str(int(level)):
            return str(name)
    known = either("True, False, 'basic', 'extended' or 'all'", "none, basic, extended or all")
    raise DivergenceError(f"{option_with('optimize', optimize)} is not a level. Use {known}.")


def check_settings(settings: Settings) -> None:
    try:
        session_options(settings.config({}))
    except Exception as error:
        names = either(
            "session_options or custom_op_libraries", "--session-option or --custom-op-library"
        )
        raise DivergenceError(
            f"ONNX Runtime refused {names}: {error}. "
            "Use attributes of SessionOptions, its config keys, and paths of existing libraries."
        ) from error
