"""The `Backend` interface: one way to run ONNX graphs.

The search checks a backend's capabilities, never its class.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NoReturn, Protocol

import numpy as np

from divergence.backends.recording.values import Recorded
from divergence.errors import RunError
from divergence.graph.model import Model
from divergence.numerics.arithmetic import Precision, tolerance_for
from divergence.numerics.compare import Failure
from divergence.progress import tracker

# Takes feeds by name. Returns every output in order, or raises RunError.
Runner = Callable[[Mapping[str, Any]], list[Any]]

Switch = Literal[
    "unoptimised",  # as the baseline of its own optimiser
    "plain cpu",  # unoptimised, and on the CPU
    "no tf32",
    "isolated",  # in another process, if it is not there already
    "placed",  # record which nodes were left to the CPU, even in a part's session
    "no optimizer",  # as the user would turn it off
    "full optimizer",
    "no memory reuse",
    "deterministic",
    "exact int8",  # the setting under which int8 sums do not clip
    "uint8 weights",  # the same, by shifting the weights first
]


class Backend(ABC):
    """One way to run ONNX graphs. A subclass needs only `label` and `load`; the rest is optional.

    Backends that run a graph in the same way must compare equal, so make one a dataclass.
    """

    @property
    @abstractmethod
    def label(self) -> str:
        """What the report calls it."""

    @abstractmethod
    def load(self, model: Model, *, part: bool = False, small: bool = False) -> Runner:
        """Prepare a model to run. A `part` is short-lived; a `small` one needs no threads."""

    exposes_values = True  # it runs graphs that are cut out, so any value can be made an output
    on_device = False  # sessions are expensive and few, and tensors must be transferred
    is_on_cpu = False  # it is known to compute on the CPU, in this process or in another
    trust = 0  # of two backends on one graph, the one with higher trust is the baseline
    compiles = False  # a load takes long, fuses across nodes, and may refuse a valid part
    precision: Precision | None = None  # if ops run with fewer bits than their tensors have
    may_narrow = False  # ops might run with fewer bits even if `precision` is not set
    recorded: Recorded | None = None  # the saved values of a run that cannot be repeated

    @property
    def rounding(self) -> float:
        """The tolerance of an op that runs in the reduced `precision`, or 0 if there is none."""
        return tolerance_for(self.precision) if self.precision else 0.0

    @property
    def is_elsewhere(self) -> bool:
        """Tell whether it needs another interpreter or runtime than a local script would have."""
        return False

    @property
    def may_use_fewer_threads(self) -> bool:
        """Tell whether it computes in several threads, whose number the user can choose."""
        return False

    def switched(self, switch: Switch) -> Backend | None:
        """Return this backend with one thing changed, or None if it has no such switch."""
        return None

    def how_to(self, switch: Switch) -> str:
        """Return the instruction with which the user applies `switch`, or "" if there is none."""
        return ""

    def passes(self) -> tuple[str, ...]:
        """Return the optimiser passes that can be disabled, in the order to try them."""
        return ()

    def without_passes(self, names: Sequence[str]) -> Backend:
        return self

    def keeping_on_cpu(self, nodes: Sequence[str], model: Model) -> tuple[Backend, str] | None:
        """Return this backend with the named nodes moved to the CPU, and the option for that."""
        return None

    def placement(self, runner: Runner) -> Mapping[str, bool] | None:
        """Tell, by name, whether the device took each node of a loaded model, if that is known."""
        return None

    def describe(self) -> str:
        """Give every setting, for the report's record."""
        return self.label

    def script_config(self) -> dict[str, Any] | None:
        """Return what a reproducer's script needs to run like this, if it can."""
        return None


class _HasOutputs(Protocol):
    @property
    def outputs(self) -> list[str]: ...


def run_model(model: _HasOutputs, runner: Runner, feeds: dict[str, Any]) -> dict[str, Any]:
    """Return every output by name. A run that raises gives a Failure for each."""
    try:
        return dict(zip(model.outputs, runner(feeds), strict=True))
    except RunError as error:
        return dict.fromkeys(model.outputs, Failure.of(-1, error))


def detached(results: dict[str, Any]) -> dict[str, Any]:
    """Copy results that are kept: an array from the runtime holds its session's whole arena."""
    return {name: v.copy() if isinstance(v, np.ndarray) else v for name, v in results.items()}


def try_loading(model: Model, backend: Backend, *, part: bool = False) -> Runner:
    """Load a model for an experiment. If it does not load, its runs fail."""
    tracker().check_time()
    try:
        return backend.load(model, part=part)
    except RunError as error:
        return failing(error)


def failing(error: RunError) -> Runner:
    """Return a runner that always raises a copy of `error`."""
    kind, message = type(error), str(error)  # its traceback would keep the model alive

    def run(feeds: Mapping[str, Any]) -> NoReturn:
        raise kind(message)

    return run
