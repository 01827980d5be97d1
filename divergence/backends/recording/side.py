"""The public side for a run that happened elsewhere."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from divergence.backends.backend import Backend, Runner, run_model, try_loading
from divergence.backends.feeds import signature
from divergence.backends.ort.backend import PLAIN_CPU
from divergence.backends.program import OnnxProgram
from divergence.backends.recording import foreign
from divergence.backends.recording.inputs import recorded_inputs, with_raw_type
from divergence.backends.recording.values import Recorded
from divergence.backends.side import GraphSide, Loaded, OnnxSide
from divergence.backends.storage import narrowed_to
from divergence.errors import DivergenceError, LoadError
from divergence.graph.load import load_model
from divergence.graph.model import Model, open_sized
from divergence.numerics.arithmetic import Precision, read_precision
from divergence.program.evaluator import Evaluator
from divergence.report.text import listed


@dataclass(frozen=True, eq=False)
class Recording(OnnxSide):
    """One run of an ONNX model that happened elsewhere. With no `inputs`, its own are used.

    Args:
        model: The model that ran: a path, bytes, a ModelProto or an ONNXProgram.
        values: Any of its inputs, outputs and inner values: what `record` wrote; a mapping of
            arrays by name; or the path of an .npz, a .safetensors, Polygraphy's saved results, a
            test_data_set folder, or a folder of `<name>.npy` or raw `<name>.bin` files.
        precision: "tf32", "float16" or "bfloat16", if that run computed float32 tensors in that.
        runner: The one to take, if Polygraphy saved the results of several.

    Example:
        >>> path = record("healthy.onnx", x, "example.recording")
        >>> find_first_divergence("healthy.onnx", Recording("healthy.onnx", path)).verdict
        'match'
    """

    model: Any = field(repr=False)
    values: Any = field(repr=False)
    precision: Precision | None = field(default=None, kw_only=True)
    runner: str | None = field(default=None, kw_only=True)

    def _resolve(self) -> GraphSide:
        model, precision = load_model(self.model), read_precision(self.precision)
        label = "recording"
        if isinstance(self.values, Mapping):
            recorded = foreign.from_mapping(self.values)
        elif isinstance(self.values, str | os.PathLike):
            path = Path(self.values).expanduser()
            recorded, label = foreign.from_path(path, model, self.runner), path.name or label
        else:
            raise DivergenceError(
                f"Recording got a {type(self.values).__name__}. Pass a path, or a mapping from the "
                "graph's value names to arrays."
            )
        recorded = _of_model(recorded, model, label)
        recorded = _with_types(replace(recorded, precision=precision or recorded.precision), model)
        return _RecordingSide(model, RecordingBackend(label, recorded, recorded.precision))


def _with_types(recorded: Recorded, model: Model) -> Recorded:
    """Work out which float type a recording from another program was stored in.

    If its outputs or inputs are in 16 bits, that type becomes its precision.
    """
    if recorded.is_of_this_model:
        return recorded
    stated = recorded.precision
    if recorded.raw and stated in ("float16", "bfloat16"):
        recorded = replace(recorded, raw_floats=np.dtype(stated))
    recorded = with_raw_type(recorded, model)
    inputs = [each.name for each in model.inputs if each.name in recorded]
    for name in [*_last_values(recorded, model), *inputs]:
        stored = recorded.raw_floats if name in recorded.raw else recorded.read(name).dtype
        declared = signature(model.types[name])[0] if name in model.types else None
        precision = None if stored is None else narrowed_to(stored, declared)
        if precision and stated in (None, "tf32"):
            note = f"The recording holds {precision}, so it is judged by that type."
            return replace(recorded, precision=precision, notes=(*recorded.notes, note))
    return recorded


def _last_values(recorded: Recorded, model: Model) -> list[str]:
    """Return the outputs that were recorded, or else the last inner value that was."""
    made = [name for node in model.nodes for name in node.outputs if name in recorded]
    return [name for name in model.outputs if name in recorded] or made[-1:]


def _of_model(recorded: Recorded, model: Model, label: str) -> Recorded:
    """Keep the values that the graph has, and say which it has not."""
    made = {name for node in model.nodes for name in node.outputs}
    known = made.union(each.name for each in model.inputs)
    others = listed([repr(name) for name in recorded.readers if name not in known], 4)
    what = "The recording" if label == "recording" else f"The recording {label}"
    if made.isdisjoint(recorded.readers) and not others:
        raise DivergenceError(f"{what} holds only inputs. Record at least an output too.")
    if made.isdisjoint(recorded.readers):
        raise DivergenceError(
            f"{what} holds no value that this model computes, only {others}. "
            f"Is it of another model? Use the graph's names, such as {model.outputs[0]!r}."
        )
    notes = recorded.notes
    if others:
        notes += (f"The graph has no value {others}, so that part of the recording was not used.",)
    readers = {name: read for name, read in recorded.readers.items() if name in known}
    return replace(recorded, readers=readers, notes=notes, open_sized=open_sized(model))


@dataclass(frozen=True)
class RecordingBackend(Backend):
    name: str
    recorded: Recorded = field()
    precision: Precision | None = None

    exposes_values, may_narrow, trust = False, True, -1

    @property
    def label(self) -> str:
        return self.name

    def load(self, model: Model, *, part: bool = False, small: bool = False) -> Runner:
        raise LoadError("a recording cannot be run again")

    def describe(self) -> str:
        precision = self.precision and f"computing in {self.precision}"
        return ", ".join(filter(None, [self.name, self.recorded.origin, precision]))


class _RecordingSide(GraphSide):
    backend: RecordingBackend

    @property
    def outputs(self) -> list[str]:
        return _last_values(self.backend.recorded, self.model)

    def prepare(self, other: GraphSide | None) -> list[str]:
        notes = list(self.backend.recorded.notes)
        if self.backend.recorded.origin:
            notes.insert(0, f"The recording is of {self.backend.describe().partition(', ')[2]}.")
        return notes

    def load(self) -> Loaded:
        recorded = self.backend.recorded

        def run(feeds: Mapping[str, Any]) -> list[Any]:
            if recorded.untouched.keys() >= set(self.outputs):
                return [recorded.untouched[name]() for name in self.outputs]
            ours = run_model(self.model, try_loading(self.model, PLAIN_CPU, part=True), dict(feeds))
            if inner := [name for name in self.outputs if name not in ours]:
                program = OnnxProgram(self.model, PLAIN_CPU, feeds, inner)
                ours = Evaluator(program, keep=0).many(inner)
            return [recorded.read(name, ours[name]) for name in self.outputs]

        return Loaded(run)

    def own_inputs(self) -> dict[str, Any]:
        return recorded_inputs(self.backend.recorded, self.model)
