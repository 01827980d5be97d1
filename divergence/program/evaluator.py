"""Computes any value of a program on demand, holding little more than the live set."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from divergence.numerics.fingerprint import Fingerprint
from divergence.numerics.handle import on_host
from divergence.numerics.values import size_of
from divergence.program.program import Op, Program

KEEP_BYTES = 48 << 20
_TINY = 2048  # smaller than its own fingerprint, so never worth computing twice


class Evaluator:
    """Computes a program's values on demand, and caches them.

    A value is held until its last consumer has run, and after that only within `keep` bytes. Asking
    for values in dataflow order costs one run. A value that was dropped is computed again from its
    ancestors. `pins` replace values, wherever they are read.

    `get`, `many` and `step` return values on the host; `handle`, `handles` and `advance` leave them
    on their device.
    """

    def __init__(
        self,
        program: Program,
        pins: Mapping[str, Callable[[], Any]] | None = None,
        *,
        keep: int = KEEP_BYTES,
        observe: Callable[[str, Any], Any] | None = None,
    ) -> None:
        self.program = program
        self.pins = dict(pins or {})
        self._keep = keep
        self._observe = observe  # sees each result's handle, and returns what to go on with
        self._start()

    def _start(self) -> None:
        self._values: dict[str, Any] = {}
        self._spent: dict[str, int] = {}  # oldest first
        self._spent_bytes = 0
        self._has_dropped_any = False
        live, pins = self.program.live, self.pins
        self._waiting = {op for op in live if not all(name in pins for name in op.outputs)}
        self._readers = Counter(name for op in self._waiting for name in op.inputs)
        self._readers.update(self.program.outputs)

    def rewind(self) -> None:
        """Declare that values will be asked for in order once more, so that this costs one run."""
        if self._has_dropped_any:
            self._start()

    def get(self, name: str) -> Any:
        return on_host(self.handle(name))

    def many(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: on_host(value) for name, value in self.handles(names).items()}

    def handle(self, name: str) -> Any:
        if name in self._values:
            return self._values[name]
        if name in self.pins:
            return self.pins[name]()
        if name not in self.program.producer:
            return self.program.handle(name)
        return self.handles([name])[name]

    def handles(self, names: Iterable[str]) -> dict[str, Any]:
        names = list(names)
        plan = self.program.ancestors([n for n in names if not self._has(n)], self._has)
        uses = Counter([*names, *(name for op in plan for name in op.inputs)])
        held = {name: self._values[name] for name in uses if name in self._values}
        if together := self._run_together(plan, names):
            held, plan = held | together, []
        for op in plan:
            results = self.advance(
                op, [held[n] if n in held else self.handle(n) for n in op.inputs]
            )
            held.update((n, v) for n, v in results.items() if uses[n] and n not in self.pins)
            del results
            for name in op.inputs:
                uses[name] -= 1
                if not uses[name]:
                    held.pop(name, None)
        return {name: held[name] if name in held else self.handle(name) for name in names}

    def _run_together(self, plan: list[Op], names: list[str]) -> dict[str, Any] | None:
        """Run the plan in one go, or return None if that is not possible.

        Only `names` are fetched, and the values that ops outside the plan are still waiting for.
        """
        if self._observe or not self.program.runs_together or len(plan) < 2:
            return None
        inside = Counter(name for op in plan if op in self._waiting for name in op.inputs)
        made = [name for op in plan for name in op.outputs]
        wanted = [name for name in made if self._readers[name] > inside[name] or name in names]
        results = self.program.run_together(plan, self.get, wanted, self.pins)
        if not results:
            return None
        for op in plan:
            self.skip(op)
        for name, value in results.items():
            self.put(name, value)
        return results

    def step(self, op: Op, inputs: list[Any] | None = None) -> dict[str, Any]:
        """Run one op, whatever is known of its results, and return them."""
        return {name: on_host(value) for name, value in self.advance(op, inputs).items()}

    def advance(self, op: Op, inputs: list[Any] | None = None) -> dict[str, Any]:
        """Like `step`, but return the results as handles."""
        inputs = [self.handle(name) for name in op.inputs] if inputs is None else inputs
        results = dict(zip(op.outputs, self.program.run_to_handles(op, inputs), strict=True))
        if self._observe:
            results = {name: self._observe(name, value) for name, value in results.items()}
        self.skip(op)
        for name, value in results.items():
            if name not in self.pins:
                self.put(name, value)
        return results

    def put(self, name: str, value: Any) -> None:
        self.forget(name)
        self._values[name] = value
        self._retire(name)

    def pin(self, name: str, fetch: Callable[[], Any]) -> None:
        self.forget(name)
        self.pins[name] = fetch

    def forget(self, name: str) -> None:
        self._values.pop(name, None)
        self._spent_bytes -= self._spent.pop(name, 0)

    def expect(self, ops: Iterable[Op]) -> None:
        """Declare that ops will run again, so that their inputs are held for them."""
        for op in ops:
            if op not in self._waiting:
                self._waiting.add(op)
                self._claim(op.inputs)

    def skip(self, op: Op) -> None:
        """Declare that an op has run, here or elsewhere."""
        if op in self._waiting:
            self._waiting.remove(op)
            self._release(op.inputs)

    @contextmanager
    def holding(self, names: Collection[str]) -> Iterator[None]:
        self._claim(names)
        try:
            yield
        finally:
            self._release(names)

    def _claim(self, names: Iterable[str]) -> None:
        for name in names:
            self._readers[name] += 1
            self._spent_bytes -= self._spent.pop(name, 0)

    def _release(self, names: Iterable[str]) -> None:
        for name in names:
            self._readers[name] -= 1
            self._retire(name)

    def _has(self, name: str) -> bool:
        return name in self._values or name in self.pins or name not in self.program.producer

    def _retire(self, name: str) -> None:
        """Mark a value with no readers left as droppable; drop the oldest ones beyond `keep`."""
        if self._readers[name] > 0 or name not in self._values or name in self._spent:
            return
        if (size := size_of(self._values[name])) > _TINY:
            self._spent[name] = size
            self._spent_bytes += size
            while self._spent_bytes > self._keep:
                self.forget(next(iter(self._spent)))
                self._has_dropped_any = True


def fingerprint_all(program: Program, fingerprints: dict[str, Fingerprint]) -> dict[str, Any]:
    """Run a program with no value replaced, noting each value's fingerprint; return its outputs."""

    def note(name: str, value: Any) -> Any:
        if found := Fingerprint.of(value):
            fingerprints[name] = found
        return value

    for name, value in program.feeds.items():
        note(name, value)
    return Evaluator(program, keep=0, observe=note).many(program.outputs)
