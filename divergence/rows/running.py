"""Cuts a sample into its rows, runs a side on each, and joins the results."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from divergence.backends.feeds import signature
from divergence.comparison.side_runs import Side, SideRuns
from divergence.comparison.variants import Variant
from divergence.errors import DivergenceError, MachineError
from divergence.graph.model import Model
from divergence.numerics.compare import Failure
from divergence.numerics.dtypes import Array
from divergence.report.text import listed
from divergence.safety import attempt, describe_error


def batched_inputs(side: Side, given: Any) -> dict[str, Array]:
    """Return the inputs whose first axis is the batch: it is as long as the first one's."""
    values = given if side.is_graph else given.arrays()
    found = {n: v for n, v in values.items() if isinstance(v, np.ndarray) and v.ndim}
    if side.is_graph:
        declared = {each.name: signature(each)[1] or ["?"] for each in side.model.inputs}
        found = {n: v for n, v in found.items() if isinstance(declared.get(n, [0])[0], str)}
    rows = next((len(value) for value in found.values() if len(value) > 1), None)
    return {name: value for name, value in found.items() if len(value) == rows}


def rows_of(side: Side, given: Any) -> list[Any]:
    """Return a side's inputs for each row; none if it has no batch."""
    batched, rows = batched_inputs(side, given), []
    for at in range(max(map(len, batched.values()), default=0)):
        row = {name: value[at : at + 1] for name, value in batched.items()}
        rows.append(given | row if side.is_graph else given.with_leaves(row))
    return rows


def taking_a_batch(side: Side) -> Side:
    """Return a side whose graph declares a dynamic batch, if it was fixed at one row.

    It can then be bound to a whole batch, whose rows it is run on in turn.
    """
    if not side.is_graph:
        return side
    first_axes = [(signature(each)[1] or [0])[0] for each in side.model.inputs]
    if 1 not in first_axes or any(isinstance(size, str) for size in first_axes):
        return side
    model = Model(deepcopy(side.model.skeleton), side.model.weights)
    model.data_files, model.path = side.model.files, side.model.path
    for value, size in zip(model.inputs, first_axes, strict=True):
        if size == 1:
            value.type.tensor_type.shape.dim[0].dim_param = "batch"
    return replace(side, model=model)


class RowRuns(SideRuns):
    """Runs the side at position `at` row by row. `axes` is where each output's rows were joined."""

    def __init__(self, sides: tuple[Side, Side], at: int, *, takes_batch: bool) -> None:
        super().__init__(sides)
        self._at, self._takes_batch = at, takes_batch
        self.axes: dict[str, int | None] = {}
        self._squeezed: set[str] = set()  # outputs that lose that axis for one row

    def _run(self, side: Side, given: Any, keep: bool) -> Variant:
        if side is not self._sides[self._at] and side is not self.without_tf32[self._at]:
            return super()._run(side, given, keep)
        rows = [self._run_row(side, row) for row in rows_of(side, given)]
        if not rows:  # as a loader's last batch may be
            return super()._run(side, given, keep)
        if not self.axes.keys() >= rows[0].by_name.keys():
            self._find_axes(side, given, rows[0])
        results = {}
        for name in rows[0].by_name:
            if (axis := self.axes[name]) is not None:
                parts = [each.by_name.get(name) for each in rows]
                if name in self._squeezed:
                    parts = [np.asarray(each)[None] for each in parts]
                results[name] = _joined(name, parts, axis)
        if not results:
            raise DivergenceError("No output has a part for each row, so RowByRow can join none.")
        joined = rows[0].standing_for(given, results)
        joined.label = f"{joined.label} row by row"
        return joined

    def _run_row(self, side: Side, row: Any) -> Variant:
        try:
            variant = super()._run(side, row, keep=True)
        except (MachineError, MemoryError):
            raise
        except Exception as error:
            raise _cannot_run_alone(side, describe_error(error)) from error
        if variant.failure:
            raise _cannot_run_alone(side, variant.failure.message.rstrip("."))
        return variant

    def _find_axes(self, side: Side, given: Any, row: Variant) -> None:
        """Find each output's batch axis, by running the whole batch if the side takes it.

        An output such as a loss has none.
        """
        run = super()._run
        whole = attempt(lambda: run(side, given, True).by_name) if self._takes_batch else None
        for name, alone in row.by_name.items():
            together = (whole or {}).get(name)
            self.axes.setdefault(name, _axis_of_rows(together, alone))
            if isinstance(alone, np.ndarray) and getattr(together, "ndim", 0) > alone.ndim:
                self._squeezed.add(name)


def _axis_of_rows(together: Any, alone: Any) -> int | None:
    if together is None or isinstance(together, Failure) or not isinstance(alone, np.ndarray):
        return 0 if isinstance(alone, list) or np.ndim(alone) else None
    if together.ndim != alone.ndim:
        return 0
    return next((at for at in range(alone.ndim) if together.shape[at] != alone.shape[at]), None)


def _joined(name: str, parts: list[Any], axis: int) -> Any:
    if all(isinstance(each, list) for each in parts):
        return [item for each in parts for item in each]
    try:
        return np.concatenate(parts, axis)
    except ValueError as error:
        shapes = list(dict.fromkeys(str(list(np.shape(each))) for each in parts))
        raise DivergenceError(
            f"The rows give output {name or '0'!r} the shapes {listed(shapes, 3)}, which cannot be "
            "joined. Pad that output to one size."
        ) from error


def _cannot_run_alone(side: Side, reason: str) -> DivergenceError:
    is_training = not side.is_graph and side.is_training
    advice = "Call eval(), or check" if is_training else "Check"
    return DivergenceError(
        f"The side in RowByRow does not run on one row: {reason}. {advice} that the batch is the "
        "first axis of each input."
    )
