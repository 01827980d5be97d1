"""A side that is an ONNX graph: as the user gives it, and once its model is loaded."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from divergence.backends.backend import Backend, Runner, try_loading
from divergence.backends.probes import uses_tf32
from divergence.graph.model import Model
from divergence.graph.products import has_float32_products


class OnnxSide(ABC):
    """The base of the public classes that say how a graph is run."""

    @abstractmethod
    def _resolve(self) -> GraphSide:
        """Load the model and check the settings."""


class Loaded(NamedTuple):
    """A side, loaded as the user has it."""

    runner: Runner
    left_to_cpu: tuple[str, ...] = ()  # the nodes that a provider did not take
    notes: tuple[str, ...] = ()
    # Gives the last results of the search's own session, if one runs beside the user's.
    twin_results: Callable[[], list[Any] | None] = lambda: None


@dataclass(frozen=True)
class GraphSide:
    """A model on a backend. A subclass adds what the user's own run has, and experiments lack."""

    model: Model
    backend: Backend
    is_graph: ClassVar[Literal[True]] = True

    @property
    def on_device(self) -> bool:
        return self.backend.on_device

    @property
    def outputs(self) -> list[str]:
        """The values that a run of this side gives."""
        return self.model.outputs

    def own_inputs(self) -> dict[str, Any] | None:
        """Return the inputs that belong to this side, if it has been run already."""
        return None

    def prepare(self, other: GraphSide | None) -> list[str]:
        """Get ready to be compared, and return what the user should know about that."""
        return []

    def check_on(self, feeds: Mapping[str, Any]) -> None:
        """Raise if the first sample shows that this side cannot be run as the user has it."""

    def load(self) -> Loaded:
        return Loaded(try_loading(self.model, self.backend))

    def unlike_rebuilt(self) -> str:
        """Say why this side may differ from a fresh session on `backend`; "" if it should not."""
        return ""

    def without_tf32(self) -> GraphSide | None:
        """Return this side with TF32 off, or None if it does not use it."""
        exact = self.backend.switched("no tf32")
        if exact and has_float32_products(self.model) and uses_tf32(self.backend):
            return GraphSide(self.model, exact)
        return None
