"""A rung is one way to run one model on the sample in hand."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from divergence.errors import RunError
from divergence.graph.evaluator import survey
from divergence.graph.model import Model
from divergence.graph.program import Program
from divergence.numerics.compare import Failure, compare, is_close
from divergence.numerics.fingerprint import Fingerprint
from divergence.runtime.backend import Backend, Ort
from divergence.runtime.program import OnnxProgram
from divergence.runtime.whole import detached, run_model

if TYPE_CHECKING:
    from divergence.eager.module import Module
    from divergence.eager.program import EagerProgram
    from divergence.eager.signature import Arguments

Change = Callable[["Module"], AbstractContextManager[None]]  # holds for one experiment


class Rung(ABC):
    """`names` are the outputs that are compared, in the same order on every rung."""

    names: Sequence[str]

    @property
    @abstractmethod
    def label(self) -> str: ...

    @property
    @abstractmethod
    def has_halves(self) -> bool: ...

    @property
    @abstractmethod
    def outputs(self) -> list[Any]: ...

    @property
    def raised(self) -> bool:
        return any(isinstance(value, Failure) for value in self.outputs)

    def rerun(self, change: Change) -> list[Any]:
        """Return the outputs under a change to the module, if this rung is one."""
        return self.outputs

    @abstractmethod
    def program(self, notes: list[str]) -> Program:
        """Return this rung as a program whose values have been fingerprinted."""


@dataclass(eq=False)
class ModuleRung(Rung):
    module: Module
    call: Arguments
    names: Sequence[str]
    results: dict[str, Any]
    is_fused: bool = False  # only its fused attention path gives these results

    @property
    def label(self) -> str:
        return self.module.label

    @property
    def has_halves(self) -> bool:
        return self.module.has_halves

    @property
    def outputs(self) -> list[Any]:
        return [self.results[name] for name in self.names]

    def rerun(self, change: Change) -> list[Any]:
        with change(self.module):
            results = self.module.run(self.call)
        return [results.get(name) for name in self.names]

    def program(self, notes: list[str]) -> EagerProgram:
        """Trace the module, and make sure that watching it did not change what it computes."""
        from divergence.eager.trace import trace

        program = trace(self.module, self.call, self.names)
        if not self._reproduces(program):
            fused = trace(self.module, self.call, self.names, fused=True)
            if self._reproduces(fused):
                notes.append(
                    "PyTorch's fused attention path gives other results here than its plain path, "
                    "so each fused layer was compared as a whole."
                )
                self.is_fused = True
                return fused
            notes.append(
                "The module's outputs changed when it was run again under watch: it is compiled, "
                "not deterministic, or keeps state elsewhere. Suspects are for the watched run."
            )
        return program

    def _reproduces(self, program: EagerProgram) -> bool:
        """Outputs that come out bit for bit as they did untouched spare a replay its last ops."""
        returned, program.returned = program.returned, {}
        for path, name in zip(self.names, program.outputs, strict=True):
            value, again = self.results[path], returned[path]
            if again.dtype == value.dtype and not compare(value, again).error:
                program.known[name] = value
            elif not is_close(value, again):
                return False
        return True


@dataclass(eq=False)
class GraphRung(Rung):
    model: Model
    backend: Backend
    feeds: dict[str, Any]
    names: Sequence[str]
    results: dict[str, Any] | None = None
    prints: dict[str, Fingerprint] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return self.backend.label

    @property
    def has_halves(self) -> bool:
        return self.model.has_halves

    @property
    def outputs(self) -> list[Any]:
        if self.results is None:
            # Node by node needs no second copy of the weights. But the CPU runs float16 chains in
            # float32, and other providers place a lone node elsewhere, so those need a session.
            is_plain_cpu = isinstance(self.backend, Ort) and self.backend == self.backend.on_cpu()
            by_node = is_plain_cpu and not self.model.has_halves
            self.results = self._survey() if by_node else detached(self._run())
        return [self.results[name] for name in self.names]

    def varied(self, **changes: Any) -> GraphRung:
        """Return the rung with another model or backend, not yet run."""
        return replace(self, results=None, prints={}, **changes)

    def control(self) -> list[Any]:
        """Run the whole model in a fresh session."""
        results = self._run()
        return [results[name] for name in self.names]

    def bare_program(self) -> OnnxProgram:
        return OnnxProgram(self.model, self.backend, self.feeds, self.names)

    def program(self, notes: list[str]) -> OnnxProgram:
        if not self.prints:
            self._survey()
        program = self.bare_program()
        program.prints = self.prints
        return program

    def _run(self) -> dict[str, Any]:
        try:
            return run_model(self.model, self.backend.open(self.model), self.feeds)
        except RunError as error:
            return dict.fromkeys(self.names, Failure(-1, str(error)))

    def _survey(self) -> dict[str, Any]:
        return survey(self.bare_program(), self.prints)
