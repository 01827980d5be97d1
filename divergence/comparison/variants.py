"""A variant is one way to run one model on the sample in hand."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from divergence import budgets
from divergence.backends.backend import Backend, detached, run_model, try_loading
from divergence.backends.forms import PlainProgram
from divergence.backends.program import OnnxProgram
from divergence.errors import LoadError
from divergence.graph.model import Model
from divergence.numerics.compare import Failure, compare, is_close
from divergence.numerics.fingerprint import Fingerprint
from divergence.numerics.values import size_of
from divergence.program.evaluator import fingerprint_all
from divergence.progress import tracker

if TYPE_CHECKING:
    from divergence.pytorch.module import Module
    from divergence.pytorch.signature import Arguments
    from divergence.pytorch.tracing.program import EagerProgram

Change = Callable[["Module"], AbstractContextManager[None]]  # holds for one experiment


class _Variant(ABC):
    """What module and graph variants have in common.

    `names` are the outputs that are compared, in the same order on every variant.
    """

    names: Sequence[str]
    without_tf32: Variant | None = None  # the same run with TF32 off, if this one uses it

    @property
    @abstractmethod
    def by_name(self) -> dict[str, Any]:
        """Every output, also those that are not compared."""

    @property
    def outputs(self) -> list[Any]:
        # With TF32 off, a module may take another path and return other outputs.
        return [self.by_name.get(name) for name in self.names]

    @property
    def failure(self) -> Failure | None:
        return next((value for value in self.by_name.values() if isinstance(value, Failure)), None)

    @property
    def raised(self) -> bool:
        return self.failure is not None

    def rerun(self, change: Change) -> list[Any]:
        """Return the outputs under a change to the module, if this variant is one."""
        return self.outputs


class ModuleVariant(_Variant):
    is_graph: Literal[False] = False
    model, on_device, exposes_values = None, False, True

    def __init__(self, module: Module, given: Arguments) -> None:
        self.module, self.given, self._results = module, given, module.run(given)
        self.label = self.description = module.label
        self.has_16bit_floats, self.tf32_switch = module.has_16bit_floats, module.tf32_switch
        self.is_on_cpu = not module.device or module.device.type == "cpu"
        self.may_use_fewer_threads = self.is_on_cpu and module.threads > 1
        self.nbytes = given.nbytes + size_of(list(self._results.values()))
        self.is_fused = False  # only its fused attention path gives these results
        # Why the ops of its trace are not those that gave these results, if they are not.
        self.why_not_traced = "compiled ops are not searched" if module.is_compiled else ""

    @property
    def by_name(self) -> dict[str, Any]:
        return self._results

    @cached_property
    def inputs(self) -> dict[str, Any]:
        return self.given.arrays()

    def on(self, given: Arguments) -> ModuleVariant:
        """Run the same module on another sample."""
        tracker().check_time()
        variant = ModuleVariant(self.module, given)
        variant.names = self.names
        return variant

    def standing_for(self, given: Arguments, results: dict[str, Any]) -> ModuleVariant:
        """Return this variant as if it had been run on another sample, with those results."""
        other = copy(self)
        other.given, other.inputs, other._results = given, given.arrays(), results
        other.nbytes = given.nbytes + size_of(list(results.values()))
        return other

    def rerun(self, change: Change) -> list[Any]:
        tracker().check_time()
        with change(self.module):
            results = self.module.run(self.given)
        return [results.get(name) for name in self.names]

    def program(self, notes: list[str], *, keeps: bool = False) -> EagerProgram:
        """Trace the module, and make sure that tracing it did not change what it computes.

        With `keeps`, the program has some of that run's results at hand.
        """
        from divergence.pytorch.tracing.trace import trace

        program = trace(self.module, self.given, self.names, keeps=keeps)
        if not self._reproduces(program):
            fused = trace(self.module, self.given, self.names, fused=True)
            if self._reproduces(fused):
                notes.append(
                    "PyTorch's fused attention path gives other results here than its plain path, "
                    "so each fused layer was compared as a whole."
                )
                self.is_fused = True
                return fused
            self.why_not_traced = self.why_not_traced or "its trace gave other outputs"
            notes.append(
                "The module gave other outputs when it was run again to record its ops: it is "
                "compiled, not deterministic, or keeps state elsewhere. That run was searched."
            )
        return program

    def _reproduces(self, program: EagerProgram) -> bool:
        """Tell whether a trace gave this variant's outputs.

        Those that it gave bit for bit are handed to the program, which then need not compute them.
        """
        returned, program.returned = program.returned, {}
        for path, name in zip(self.names, program.outputs, strict=True):
            value, again = self._results[path], returned[path]
            if again.dtype == value.dtype and not compare(value, again).error:
                program.known[name] = value
            elif not is_close(value, again):
                return False
        return True


class GraphVariant(_Variant):
    """A graph on one backend. Without `results`, it runs when its outputs are first needed."""

    is_graph: Literal[True] = True

    def __init__(
        self,
        model: Model,
        backend: Backend,
        given: dict[str, Any],
        results: dict[str, Any] | None = None,
    ) -> None:
        self.model, self.backend, self.given, self._results = model, backend, given, results
        self.label, self.description = backend.label, backend.describe()
        self.has_16bit_floats, self.tf32_switch = model.has_16bit_floats, backend.how_to("no tf32")
        self.on_device, self.exposes_values = backend.on_device, backend.exposes_values
        self.is_on_cpu = backend.is_on_cpu
        self.may_use_fewer_threads = backend.may_use_fewer_threads
        self.inputs = given
        self.nbytes = size_of([*given.values(), *(results or {}).values()])
        self.unlike_rebuilt = ""  # why the search's own sessions may give other results
        self.twin_results: list[Any] | None = None  # those results, if they are at hand
        self._fingerprints: dict[str, Fingerprint] = {}
        self._is_given = results is not None
        self._has_dropped_results = False
        # Node by node needs no second copy of the weights. But the CPU runs float16 chains in
        # float32, and other providers place a lone node elsewhere, so those need a session.
        is_plain = results is None and backend == backend.switched("plain cpu")
        self.by_node = is_plain and not self.has_16bit_floats

    @property
    def by_name(self) -> dict[str, Any]:
        if self._results is None and self.by_node:
            self._results = self._fingerprint_all()
            self.by_node = not self.raised  # a node may fail only because it was cut out
            self._results = self._results if self.by_node else None
        if self._results is None:
            self._results = detached(self._run())
        return self._results

    @property
    def failure(self) -> Failure | None:
        return None if self._has_dropped_results else super().failure

    def detach(self) -> None:
        """Copy the results out of their session's memory, all of which they would keep alive."""
        self._results = self._results and detached(self._results)

    def drop_large_results(self) -> None:
        """Free large outputs that this variant computed itself. They are recomputed on demand."""
        is_large = size_of(list((self._results or {}).values())) > budgets.LARGE_OUTPUT_BYTES
        if is_large and not self._is_given:
            self._results, self._has_dropped_results = None, True

    def varied(
        self, *, model: Model | None = None, backend: Backend | None = None, given: Any = None
    ) -> GraphVariant:
        """Return the variant with another model, backend or sample, not yet run."""
        variant = GraphVariant(model or self.model, backend or self.backend, given or self.given)
        variant.names = self.names
        if self._results and self.failure and self.failure.error is LoadError:
            variant.by_node = False  # its nodes may all run, and the whole still not load
        return variant

    def on(self, given: dict[str, Any]) -> GraphVariant:
        return self.varied(given=given)

    def standing_for(self, given: dict[str, Any], results: dict[str, Any]) -> GraphVariant:
        """Return this variant as if it had been run on another sample, with those results."""
        return GraphVariant(self.model, self.backend, given, results)

    def run_fresh(self) -> list[Any]:
        """Run the whole model in a fresh session."""
        results = self._run()
        return [results[name] for name in self.names]

    def rebuilt_outputs(self) -> list[Any]:
        """Return the outputs as the search's own sessions would give them."""
        if self.twin_results:
            return [self.twin_results[self.model.outputs.index(name)] for name in self.names]
        return self.run_fresh() if self.unlike_rebuilt else self.outputs

    def bare_program(self) -> OnnxProgram:
        return OnnxProgram(self.model, self.backend, self.given, self.names)

    def program(self, notes: list[str]) -> OnnxProgram:
        """Return this variant as a program whose values have been fingerprinted."""
        if not self._fingerprints:
            self._fingerprint_all()
        program = self._plain_program()
        program.fingerprints = self._fingerprints
        return program

    def _plain_program(self) -> OnnxProgram:
        return PlainProgram(self.model, self.backend, self.given, self.names)

    def _run(self) -> dict[str, Any]:
        return run_model(self.model, try_loading(self.model, self.backend), self.given)

    def _fingerprint_all(self) -> dict[str, Any]:
        return fingerprint_all(self._plain_program(), self._fingerprints)


Variant = ModuleVariant | GraphVariant
