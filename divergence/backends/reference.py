"""`onnx.reference` as a side."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from divergence.backends.backend import Backend, Runner
from divergence.backends.side import GraphSide, Loaded, OnnxSide
from divergence.errors import DivergenceError, LoadError, RunError, TooOldError, first_line
from divergence.graph.arrays import is_misread
from divergence.graph.load import load_model
from divergence.graph.model import Model
from divergence.progress import tracker
from divergence.safety import ignoring_warnings


@dataclass(frozen=True, eq=False)
class OnnxReference(OnnxSide):
    """An ONNX model on `onnx.reference`: slow, and a third opinion rather than the truth.

    Args:
        model: A path, bytes, a ModelProto or an ONNXProgram.

    Example:
        >>> report = find_first_divergence(OnnxReference("healthy.onnx"), "healthy.onnx", x)
        >>> report.reference
        'onnx.reference'
    """

    model: Any = field(repr=False)

    def _resolve(self) -> GraphSide:
        return _ReferenceSide(load_model(self.model), ReferenceBackend())


class _ReferenceSide(GraphSide):
    def load(self) -> Loaded:
        """Load the model so that an error in a run ends the comparison, and is no finding.

        `onnx.reference` lacks many ops, so its errors say nothing about the model.
        """
        runner = self.backend.load(self.model)

        def run(feeds: Mapping[str, Any]) -> list[Any]:
            try:
                return runner(feeds)
            except RunError as error:
                advice = "Compare against OnnxRuntime(model, optimize=False)."
                raise DivergenceError(f"{error}. {advice}") from error

        return Loaded(run)


@dataclass(frozen=True)
class ReferenceBackend(Backend):
    label = "onnx.reference"
    trust = 2  # it is ONNX's own implementation

    def load(self, model: Model, *, part: bool = False, small: bool = False) -> Runner:
        from onnx.reference import ReferenceEvaluator

        if any(map(is_misread, _element_types(model))):
            raise TooOldError(
                "This release of onnx is too old: onnx.reference misreads bfloat16, float8 and "
                "int4. Use onnx 1.19, or compare against OnnxRuntime(model, optimize=False)."
            )
        tracker().count_session(self.label, model.skeleton.graph.node, part=part)

        def run(feeds: Mapping[str, Any]) -> list[Any]:
            kind: type[RunError] = LoadError
            try:
                with ignoring_warnings(), np.errstate(all="ignore"):
                    evaluator, kind = ReferenceEvaluator(model.in_order(model.proto())), RunError
                    results = evaluator.run(None, dict(feeds))
            except Exception as error:
                raise kind(f"onnx.reference: {first_line(error)}") from error
            named = zip(model.outputs, results, strict=True)
            return [_as_value(_unwrapped(model, name, result)) for name, result in named]

        return run


def _element_types(model: Model) -> Iterator[int]:
    yield from (tensor.data_type for tensor in model.initializers.values())
    yield from (value.type.tensor_type.elem_type for value in model.inputs)
    nodes = model.skeleton.graph.node
    yield from (each.i for node in nodes for each in node.attribute if each.name == "to")


def _unwrapped(model: Model, name: str, result: Any) -> Any:
    """Take an optional output out of its one-item list.

    `onnx.reference` wraps the optionals that it makes in such a list, but returns those that were
    fed as they are.
    """
    if not (isinstance(result, list) and len(result) == 1 and name in model.types):
        return result
    declared = model.types[name].type
    holds_list = declared.optional_type.elem_type.HasField("sequence_type")
    is_wrapped = declared.HasField("optional_type") and holds_list == isinstance(result[0], list)
    return result[0] if is_wrapped else result


def _as_value(result: Any) -> Any:
    if isinstance(result, list):
        return None if len(result) == 1 and result[0] is None else list(map(_as_value, result))
    if result is None or isinstance(result, dict):
        return result
    array = np.asarray(result)
    return array.astype(object) if array.dtype.kind == "U" else array
