"""The public functions. They tie the layers together and hold no logic of their own."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from divergence.assemble.report import assemble
from divergence.bisector.agreement import Tolerance
from divergence.bisector.align import align
from divergence.bisector.climb import climb
from divergence.bisector.control import ALL_NAN, Control
from divergence.bisector.mapping import ModuleMap
from divergence.bisector.outputs import Selection
from divergence.bisector.search import Search
from divergence.causes.examiner import Examiner
from divergence.eager.side import Eager, is_module
from divergence.errors import DivergenceError
from divergence.graph.load import is_model, load_model
from divergence.graph.rewrite import promote
from divergence.progress import tracking
from divergence.report.data import ExportDiagnosis, Report
from divergence.runtime import sides
from divergence.runtime.draw import draw
from divergence.runtime.sides import Graph, OnnxReference, OnnxRuntime

if TYPE_CHECKING:
    from divergence.eager.module import Module


def find_first_divergence(
    reference: Any,
    candidate: Any,
    inputs: Any = None,
    *,
    samples: Iterable[Any] | None = None,
    outputs: Selection = None,
    thorough: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    progress: bool | None = None,
) -> Report:
    """Compare two ways to run a model, and name the op that makes them differ.

    Args:
        reference: A side: Eager, OnnxRuntime, OnnxReference or an InferenceSession. A bare module
            means Eager; a path, bytes, ModelProto or ONNXProgram means OnnxRuntime.
        candidate: The other side.
        inputs: One sample: a tensor, a tuple of arguments, or a mapping by name. With None, seeded
            inputs are drawn from the graph's signature.
        samples: Several samples, in place of `inputs`. The worst is diagnosed.
        outputs: Names to compare, or a mapping from the reference's names to the candidate's.
        thorough: Check every node even if the outputs agree.
        rtol: The relative output difference to accept. Nobody should need it.
        atol: The absolute one.
        progress: Whether to show a bar; None shows it only on a terminal or in a notebook.
    """
    tolerance = Tolerance(rtol, atol)
    if samples is not None and inputs is not None:
        raise DivergenceError("Both inputs and samples= were given. Pass one of them.")
    if samples is not None and (
        isinstance(samples, Mapping | str) or hasattr(samples, "shape") or not _iterable(samples)
    ):
        raise DivergenceError("samples= takes an iterable of samples. Pass a single one as inputs.")
    if isinstance(inputs, os.PathLike) or (isinstance(inputs, str) and os.path.isfile(inputs)):
        raise DivergenceError(f"inputs is the path {str(inputs)!r}. Load it, and pass the arrays.")
    with tracking(progress), np.errstate(all="ignore"):
        pair, notes = _sides(reference, candidate), []
        if samples is None and inputs is None:
            inputs = _drawn(pair)
            notes.append(
                "No inputs were given, so seeded random ones were drawn. Real data may differ."
            )
        control = Control(pair, outputs, tolerance)
        trial = control.worst([inputs] if samples is None else samples, several=samples is not None)
        trial.notes[:0] = notes
        examiner = Examiner(trial)
        outcomes = climb(trial, examiner.is_cured, thorough=thorough)
        return assemble(trial, control, outcomes, examiner)


def assert_consistent(
    reference: Any,
    candidate: Any,
    inputs: Any = None,
    *,
    samples: Iterable[Any] | None = None,
    outputs: Selection = None,
    thorough: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    progress: bool | None = None,
) -> Report:
    """Like `find_first_divergence`, but raise AssertionError unless the verdict is "match"."""
    __tracebackhide__ = True
    report = find_first_divergence(
        reference,
        candidate,
        inputs,
        samples=samples,
        outputs=outputs,
        thorough=thorough,
        rtol=rtol,
        atol=atol,
        progress=progress,
    )
    if report.verdict != "match":
        raise AssertionError(report)
    if ALL_NAN in report.notes:  # nobody reads the report of a test that passes
        warnings.warn(ALL_NAN, stacklevel=2)
    return report


def promote_outputs(model: Any, names: Iterable[str] | None = None) -> onnx.ModelProto:
    """Return a copy of a model in which all results, or the named ones, are outputs."""
    return promote(load_model(model), names).proto()


def map_modules(module: Any, model: Any, inputs: Any) -> ModuleMap:
    """Pair an export's nodes with the module's submodules, and prove each pair by value."""
    if not isinstance(module, Eager) and not is_module(module):
        raise DivergenceError(
            f"Expected an nn.Module first, got {type(module).__name__}. Pass (module, model, "
            "inputs)."
        )
    with tracking(None), np.errstate(all="ignore"):
        pair = _sides(module, OnnxRuntime(model, optimize=False))
        trial = Control(pair, None, Tolerance()).worst(
            [_drawn(pair) if inputs is None else inputs], several=False
        )
        search = Search("export", trial.reference.program([]), trial.candidate.program([]))
        align(search, {name: path for path, name in trial.links if path in search.reference.feeds})
        assert not isinstance(pair[0], Graph)
        return ModuleMap(search, pair[0].root.named_modules())


def diagnose_export(
    module: Any, inputs: Any, *, options: Mapping[str, Any] | None = None
) -> ExportDiagnosis:
    """Find the smallest module that `torch.onnx.export(module, inputs, **options)` fails on."""
    if not isinstance(module, Eager) and not is_module(module):
        raise DivergenceError(f"diagnose_export takes an nn.Module, not {type(module).__name__}.")
    from divergence.eager.diagnose import diagnose

    with tracking(None):
        return diagnose(module, inputs, dict(options or {}))


def _iterable(value: Any) -> bool:
    return hasattr(value, "__iter__") or hasattr(value, "__getitem__")


def _sides(reference: Any, candidate: Any) -> tuple[Graph | Module, Graph | Module]:
    first, second = _side(reference), _side(candidate)
    if isinstance(first, Graph) and isinstance(second, Graph) and first.model.same_as(second.model):
        second = replace(second, model=first.model)
    return first, second


def _side(side: Any) -> Graph | Module:
    if isinstance(side, Eager) or is_module(side):
        if isinstance(side, Eager) and not is_module(side.module):
            raise DivergenceError(f"Eager takes an nn.Module, not {type(side.module).__name__}.")
        from divergence.eager.module import Module

        return Module(side)
    if isinstance(side, OnnxRuntime | OnnxReference) or sides.is_session(side) or is_model(side):
        return sides.resolve(side)
    raise DivergenceError(
        f"An object of type {type(side).__name__} is not a side. Pass an nn.Module, an ONNX model "
        "(path, bytes or ModelProto), an InferenceSession, or one of Eager, OnnxRuntime and "
        "OnnxReference."
    )


def _drawn(pair: tuple[Graph | Module, Graph | Module]) -> dict[str, Any]:
    graph = next((side for side in pair if isinstance(side, Graph)), None)
    if graph is None:
        raise DivergenceError("Two modules have no signature to draw inputs from. Pass inputs.")
    return draw(graph.model, {})
