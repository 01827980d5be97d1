"""A backend is one way to execute ONNX graphs: a provider with its settings, or the reference."""

from __future__ import annotations

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from divergence.errors import RunError, first_line
from divergence.graph import kinds
from divergence.graph.model import Model
from divergence.graph.unsigned import with_unsigned_weights
from divergence.numerics.rounding import TF32_BUDGET, type_budget
from divergence.progress import tracker
from divergence.runtime.providers import CPU, CUDA, TENSORRT, short_name
from divergence.runtime.session import Session
from divergence.runtime.settings import UNOPTIMISED, Settings

Runner = Callable[[Mapping[str, Any]], list[Any]]

_OFF = ("0", "false")


class Backend(ABC):
    @property
    @abstractmethod
    def label(self) -> str: ...

    @abstractmethod
    def open(self, model: Model, *, part: bool = False, small: bool = False) -> Runner:
        """Prepare a model to run. A `part` is short-lived; a `small` one needs no threads."""

    def unoptimised(self) -> Self:
        return self

    def without_tf32(self) -> Self:
        return self

    def rounding(self, kind: str) -> float:
        """Return the budget of an op type that runs with fewer bits than its tensors have."""
        return 0.0


@dataclass(frozen=True)
class Ort(Backend):
    settings: Settings = field(default_factory=Settings)

    @property
    def provider(self) -> str:
        return self.settings.providers[0][0]

    @property
    def options(self) -> Mapping[str, str]:
        return self.settings.providers[0][1]

    @property
    def label(self) -> str:
        plain = ", unoptimised" if self.settings.level == UNOPTIMISED else ""
        return f"ONNX Runtime ({short_name(self.provider)}{plain})"

    def open(self, model: Model, *, part: bool = False, small: bool = False) -> Session:
        model = with_unsigned_weights(model) if self.settings.unsigned else model
        return Session(model, self.settings, part=part, small=small)

    def changed(self, **changes: Any) -> Self:
        return replace(self, settings=replace(self.settings, **changes))

    def with_session_options(self, options: Mapping[str, Any]) -> Self:
        return self.changed(options={**self.settings.options, **options})

    def with_provider_options(self, options: Mapping[str, str]) -> Self:
        first = self.provider, {**self.options, **options}
        return self.changed(providers=(first, *self.settings.providers[1:]))

    def without(self, optimizers: tuple[str, ...]) -> Self:
        return self.changed(disabled=(*self.settings.disabled, *optimizers))

    def unoptimised(self) -> Self:
        """A baseline must not bring back the clipping that the user's setting has cured."""
        exact = self.settings.asks_for_exact_int8
        return self.changed(level=UNOPTIMISED, disabled=(), unsigned=exact)

    def on_cpu(self) -> Self:
        plain = self.unoptimised()
        return plain if self.provider == CPU else plain.changed(providers=((CPU, {}),))

    def without_tf32(self) -> Self:
        """TensorRT has no such option; it obeys only NVIDIA_TF32_OVERRIDE."""
        if self.provider == CUDA and self.rounding("MatMul"):
            return self.with_provider_options({"use_tf32": "0"})
        return self

    def rounding(self, kind: str) -> float:
        if self.provider == TENSORRT:
            for option, dtype in (("trt_bf16_enable", "bfloat16"), ("trt_fp16_enable", "float16")):
                if self.options.get(option, "0").lower() not in _OFF:
                    return type_budget(np.dtype(dtype))
        tf32 = self.provider == TENSORRT or (
            self.provider == CUDA and self.options.get("use_tf32", "1").lower() not in _OFF
        )
        allowed = tf32 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
        may_multiply = kind in kinds.PRODUCT or kind in kinds.CONTROL_FLOW
        return TF32_BUDGET if allowed and may_multiply else 0.0


@dataclass(frozen=True)
class Reference(Backend):
    @property
    def label(self) -> str:
        return "onnx.reference"

    def open(self, model: Model, *, part: bool = False, small: bool = False) -> Runner:
        from onnx.reference import ReferenceEvaluator

        tracker().sessions += not part

        def run(feeds: Mapping[str, Any]) -> list[Any]:
            try:
                with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                    evaluator = ReferenceEvaluator(model.in_order(model.proto()))
                    results = evaluator.run(None, dict(feeds))
            except Exception as error:
                raise RunError(f"onnx.reference: {first_line(error)}") from error
            return [_as_value(result) for result in results]

        return run


def _as_value(result: Any) -> Any:
    if isinstance(result, list):
        return None if len(result) == 1 and result[0] is None else list(map(_as_value, result))
    if result is None or isinstance(result, dict):
        return result
    array = np.asarray(result)
    return array.astype(object) if array.dtype.kind == "U" else array
