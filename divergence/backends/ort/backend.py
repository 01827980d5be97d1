"""ONNX Runtime as a backend, and the switches that it has."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from divergence.backends.backend import Backend, Runner, Switch
from divergence.backends.ort.assignment import ASSIGNMENT, FIRST_RELEASE, cpu_rules
from divergence.backends.ort.passes import optimizer_names
from divergence.backends.ort.provider_options import in_effect, is_on
from divergence.backends.ort.providers import CPU, CUDA, NVIDIA, TENSORRT, is_before
from divergence.backends.ort.session import RECORDS_PLACEMENT, Session, open_session
from divergence.backends.ort.settings import EXACT_INT8, OPTIMISED, UNOPTIMISED, Settings
from divergence.dialect import either_setting, entries, no_optimizer
from divergence.graph.model import Model
from divergence.numerics.arithmetic import Precision
from divergence.rewriter.uint8_weights import with_unsigned_weights

_TF32_OVERRIDE = "NVIDIA_TF32_OVERRIDE"
_NARROWING: dict[str, Precision] = {"trt_fp16_enable": "float16", "trt_bf16_enable": "bfloat16"}
_SESSION_OPTIONS: dict[Switch, dict[str, Any]] = {
    "no memory reuse": {"enable_mem_reuse": False, "enable_mem_pattern": False},
    "deterministic": {"use_deterministic_compute": True},
    "exact int8": {EXACT_INT8: "1"},
    "placed": {RECORDS_PLACEMENT: "1"},
}


class OrtBackend(Backend):
    def __init__(self, settings: Settings) -> None:
        self.settings, (self.provider, self._options) = settings, settings.providers[0]
        self.on_device = self.provider != CPU or bool(settings.python)
        self.is_on_cpu = self.provider == CPU
        self.may_narrow = self.provider not in (CPU, *NVIDIA)
        self.trust = int(not self.on_device)
        options = in_effect(self.provider, self._options) if self.provider == TENSORRT else {}
        for option, dtype in _NARROWING.items():
            if is_on(options, option):
                self.precision = dtype

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OrtBackend) and other.settings == self.settings

    @property
    def label(self) -> str:
        return self.settings.label

    def load(self, model: Model, *, part: bool = False, small: bool = False) -> Session:
        model = with_unsigned_weights(model) if self.settings.unsigned else model
        return open_session(model, self.settings.for_experiment(part=part), part=part, small=small)

    def switched(self, switch: Switch) -> Backend | None:
        if switch == "no tf32":
            return self._without_tf32()
        if switch == "isolated":
            return None if self.on_device else self._changed(is_isolated=True)
        # If the user enabled exact int8, the unoptimised baseline must not clip its sums either.
        unsigned = self.settings.asks_for_exact_int8
        plain = {"level": UNOPTIMISED, "disabled": (), "unsigned": unsigned}
        cpu: dict[str, Any] = (
            {"providers": ((CPU, {}),), "environment": {}, "python": (), "version": ""}
            if self.on_device
            else {}
        )
        changes: dict[Switch, dict[str, Any]] = {
            "unoptimised": plain,
            "plain cpu": {**plain, **cpu},
            "no optimizer": {**plain, "unsigned": False},
            "full optimizer": {"level": OPTIMISED},
            "exact int8": {"level": OPTIMISED},  # it acts through a pass
            "uint8 weights": {"unsigned": True},
        }
        changes["plain cpu"]["libraries"] = tuple(filter(self._is_here, self.settings.libraries))
        options = {**self.settings.options, **_SESSION_OPTIONS.get(switch, {})}
        return self._changed(options=options, **changes.get(switch, {}))

    def how_to(self, switch: Switch) -> str:
        if switch in _SESSION_OPTIONS:
            optimised = either_setting("optimize=True, ", "--optimize all ")
            level = optimised if switch == "exact int8" else ""
            return f"pass {level}{entries('session_options', _SESSION_OPTIONS[switch])}"
        if switch == "no tf32" and self._has_tf32_option:
            return "pass " + entries("provider_options", {"use_tf32": "0"})
        if switch == "no tf32" and self.provider in NVIDIA:
            return f"set {_TF32_OVERRIDE}=0 before Python starts"
        if switch == "no optimizer":
            return f"pass {no_optimizer()} (ORT_DISABLE_ALL)"
        return ""

    @property
    def may_use_fewer_threads(self) -> bool:
        options = self.settings.options
        is_parallel = "PARALLEL" in str(options.get("execution_mode"))
        return self.is_on_cpu and (is_parallel or options.get("intra_op_num_threads") != 1)

    def passes(self) -> tuple[str, ...]:
        return optimizer_names(self.settings.python)

    def without_passes(self, names: Sequence[str]) -> Backend:
        return self._changed(disabled=(*self.settings.disabled, *names))

    def keeping_on_cpu(self, nodes: Sequence[str], model: Model) -> tuple[Backend, str] | None:
        if self.provider == CPU or is_before(*FIRST_RELEASE, version=self.settings.version):
            return None
        rules = cpu_rules(nodes, (node.name for node in model.nodes))
        if before := str(self.settings.options.get(ASSIGNMENT, "")):
            rules = before if rules in before else f"{before};{rules}"
        entry = {ASSIGNMENT: rules}
        moved = self._changed(options={**self.settings.options, **entry})
        return moved, entries("session_options", entry)

    def placement(self, runner: Runner) -> dict[str, bool] | None:
        if not isinstance(runner, Session) or runner.placement is None:
            return None
        return {name: provider != CPU for provider, _, name in runner.placement}

    def describe(self) -> str:
        return self.settings.describe()

    @property
    def is_elsewhere(self) -> bool:
        return bool(self.settings.python)

    def script_config(self) -> dict[str, Any]:
        settings = self.settings.for_experiment(part=True)
        config = settings.config({})
        return {
            "providers": config["providers"],
            "optimization_level": settings.level,
            "session_options": {key: config["options"][key] for key in settings.options},
            "environment": dict(settings.environment),
            "disabled_optimizers": config["disabled"],
            "custom_op_libraries": config["libraries"],
        }

    def _is_here(self, library: str) -> bool:
        return not self.settings.python or os.path.exists(library)

    def _changed(self, **changes: Any) -> Backend:
        return OrtBackend(replace(self.settings, **changes))

    @property
    def _has_tf32_option(self) -> bool:
        return self.provider == CUDA and not is_before(1, 18, version=self.settings.version)

    def _without_tf32(self) -> Backend | None:
        if self._has_tf32_option and is_on(self._options, "use_tf32", default="1"):
            first = CUDA, {**self._options, "use_tf32": "0"}
            return self._changed(providers=(first, *self.settings.providers[1:]))
        if self.provider in NVIDIA and not (self._has_tf32_option or self.rounding):
            # The variable also reaches the nodes that TensorRT leaves to CUDA.
            return self._changed(environment={_TF32_OVERRIDE: "0"})
        return None


PLAIN_CPU = OrtBackend(Settings(level=UNOPTIMISED))
