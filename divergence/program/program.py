"""A model as a list of ops that can be run one at a time.

An ONNX graph and a recorded PyTorch run are both programs, so one search serves every pair of
sides. Values are numpy arrays, lists of them, None, or a Failure. Methods that return handles
leave tensors on their device; all others copy their results to the host.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

from divergence.errors import RunError
from divergence.numerics.arithmetic import Precision
from divergence.numerics.compare import Failure
from divergence.numerics.fingerprint import Fingerprint
from divergence.numerics.handle import on_host
from divergence.numerics.tolerances import FLOAT32_TOLERANCE, type_tolerance
from divergence.program.op_types import ALIAS, LAYOUT, MATMUL_LIKE, SHAPE_ONLY, quantises
from divergence.progress import tracker

# Positions in the file, with the name of each subgraph or function on the way.
NodePath = tuple[int | str, ...]
Feeds = Mapping[str, Any]
Fetch = Callable[[str], Any]  # gives a value by its name
Given = Mapping[str, Any] | None  # values that replace those which a program would use


@dataclass(eq=False)
class Call:
    """A torch function as the user called it. It may have run several ops."""

    name: str
    func: Any
    template: Any
    results: tuple[str, ...] = ()


@dataclass(eq=False)
class Op:
    """One step of a program: an ONNX node or a recorded torch op.

    Only a recorded op has a `call`, and only an ONNX node a `path` and a `context`.
    """

    index: int
    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    call: Call | None = field(default=None, kw_only=True)
    path: NodePath = field(default=(), kw_only=True)
    context: str = field(default="", kw_only=True)
    is_random: bool = field(default=False, kw_only=True)  # it is random for any inputs

    @property
    def label(self) -> str:
        return f"{self.op_type}#{self.index}"


def node_label(name: str, path: tuple[int | str, ...]) -> str:
    """Return a node's name, or its position in the file if it has no name."""
    return name or "#" + "/".join(map(str, path))


@dataclass(frozen=True)
class Source:
    """A line of the user's code. It prints as `model.py:12`.

    Attributes:
        file: The file's path.
        line: The line's number, from 1.
        text: The line itself, without its indentation.
    """

    file: str
    line: int
    text: str

    def __str__(self) -> str:
        path = Path(self.file)
        if path.parent.name.startswith("ipykernel_"):  # such a file's name is only a hash
            return f"a notebook cell, line {self.line}"
        return f"{path.name}:{self.line}"


@dataclass(frozen=True)
class Place:
    """Where in the user's code an op comes from."""

    module: str | None = None
    source: Source | None = None


@dataclass(frozen=True, eq=False)
class Read:
    """Python read a tensor's value, before op number `position`. A tracer freezes such values.

    It is `explicit` if the user's code asked for the value, rather than a torch function.
    """

    position: int
    value: bool | int | float
    place: Place
    explicit: bool


_Op = TypeVar("_Op", bound=Op)


class Dataflow(Generic[_Op]):
    """Indexes ops by value: `producer` has the op that makes each, and `consumers` its readers."""

    def __init__(self, ops: Sequence[_Op]) -> None:
        self.producer: dict[str, _Op] = {}
        self.consumers: dict[str, list[_Op]] = defaultdict(list)
        for op in ops:
            for name in op.inputs:
                self.consumers[name].append(op)
            for name in op.outputs:
                self.producer[name] = op

    def ancestors(
        self, names: Iterable[str], stop: Callable[[str], bool] | None = None
    ) -> list[_Op]:
        """Return the ops that compute `names`, in order, from the values where `stop` holds."""
        found: set[_Op] = set()
        pending = list(names)
        while pending:
            op = self.producer.get(pending.pop())
            if op is not None and op not in found:
                found.add(op)
                pending += [name for name in op.inputs if not (stop and stop(name))]
        return in_order(found)

    def descendants(self, names: Iterable[str], within: Collection[_Op] | None = None) -> list[_Op]:
        """Return the ops that depend on `names`, in order, by paths that stay `within` some ops."""
        found: set[_Op] = set()
        pending = list(names)
        while pending:
            for op in self.consumers.get(pending.pop(), ()):
                if op not in found and (within is None or op in within):
                    found.add(op)
                    pending += op.outputs
        return in_order(found)


class Program(Dataflow[Op], ABC):
    """A model and one sample, as ops that can be run one at a time.

    `ops` are in dataflow order. `input_dependent` has the values made from the inputs' data.
    """

    can_be_cut = False  # any of its ops can be cut out as an ONNX model, or patched
    has_names = False  # its values have names that outlive this run
    has_calls = False  # its ops were recorded from the user's calls, with their modules and lines
    precision: Precision | None = None  # if ops run with fewer bits than their tensors have
    takes_handles = False  # its ops run on a device's tensors as they are
    runs_together = False  # many ops in one go are much cheaper than one at a time

    def __init__(self, ops: Sequence[Op], feeds: Feeds, outputs: Sequence[str]) -> None:
        super().__init__(ops)
        self.ops = ops
        self.feeds = feeds
        self.outputs = outputs
        self.input_dependent = set(feeds)
        self.fingerprints: dict[str, Fingerprint] = {}
        self.known: dict[str, Any] = {}  # values that are at hand, and need not be computed again
        self.kept: dict[str, Any] = {}  # more known values, as handles, until `release()`
        self.reads: list[Read] = []
        self.reads_data = False  # Python took a whole tensor's values, as with `tolist()`
        self.reads_sizes = False  # Python asked for some tensor's size
        for op in ops:
            has_dependent_input = not self.input_dependent.isdisjoint(op.inputs)
            if op.is_random or (has_dependent_input and op.op_type not in SHAPE_ONLY):
                self.input_dependent.update(op.outputs)

    @cached_property
    def live(self) -> list[Op]:
        """The ops that lead to an output, in order."""
        return self.ancestors(self.outputs)

    @cached_property
    def modules(self) -> set[str | None]:
        return {self.place(op).module for op in self.ops}

    @abstractmethod
    def stored(self, name: str) -> Any:
        """Return a weight or another constant."""

    @abstractmethod
    def execute(self, op: Any, inputs: Sequence[Any]) -> list[Any]:
        """Run one op without changing its inputs, or raise RunError."""

    @abstractmethod
    def place(self, op: Any) -> Place: ...

    def rounding(self, op: Op) -> float:
        """Return any tolerance that the device adds to what the op's types allow."""
        return 0.0

    def run_together(
        self, ops: Sequence[Op], fetch: Fetch, wanted: Sequence[str], replaced: Container[str]
    ) -> dict[str, Any] | None:
        """Return `wanted` from one run of many ops, or None if they must run one at a time."""
        return None

    def draws(self, op: Op) -> bool:
        """Tell whether an op draws random numbers."""
        return op.is_random

    def is_opaque(self, op: Op) -> bool:
        """Tell whether the op may belong to a module inside the one that `place` names."""
        return False

    def guarded(self) -> "Program":
        """Return this program in a form whose edited ops cannot crash the process."""
        return self

    def widened(self, op: Any) -> Op:
        """Return an op that gives float32 where this one is told to give a 16-bit float."""
        return op  # type: ignore[no-any-return]

    def release(self) -> None:
        """Let go of sessions, and of the values that were kept."""

    def describe(self, name: str) -> str:
        """Say, for the log, which op computes a value and where in the user's code that is."""
        if (op := self.producer.get(name)) is None:
            return f"{name!r} ({'input' if name in self.feeds else 'stored'})"
        place = self.place(op)
        parts = f"{op.op_type} {op.label!r}", place.module, place.source
        return f"{name!r} ({', '.join(str(part) for part in parts if part)})"

    def raw(self, name: str, value: Any) -> Any:
        """Return a value as the side holds it, where the program shows it in a plainer form."""
        return value

    def rounded(self, name: str, value: Any) -> Any:
        """Round a value to the nearest one that its raw form, such as int8, can hold."""
        return value

    def weight_name(self, name: str) -> str:
        """Return what the user calls a stored value, or "" if it has no name of theirs."""
        return name

    def is_alias(self, op: Op) -> bool:
        """Tell whether an op keeps its first input's elements and their order."""
        return op.op_type in ALIAS and bool(op.inputs)

    def origin(self, name: str) -> str:
        """Return the value that this one is only a reshape of, or else itself."""
        while (op := self.producer.get(name)) and self.is_alias(op):
            name = op.inputs[0]
        return name

    def depends_on_input(self, op: Op) -> bool:
        return not self.input_dependent.isdisjoint(op.outputs)

    def working(self, ops: Iterable[Op]) -> list[Op]:
        """Return the ops that do something to the input's data."""
        return [op for op in ops if self.depends_on_input(op) and not self.is_alias(op)]

    def computing(self, ops: Iterable[Op]) -> list[Op]:
        """Return the working ops that do more than move elements."""
        return [op for op in self.working(ops) if op.op_type not in LAYOUT]

    def narrowest(self) -> float:
        """Return the tolerance of the narrowest float type that was seen on the input's data."""
        types = {
            found.dtype for name, found in self.fingerprints.items() if name in self.input_dependent
        }
        return max([FLOAT32_TOLERANCE, *map(type_tolerance, types)])

    def coarsest(self) -> float:
        """Return the largest tolerance that any float type or any op's arithmetic needs."""
        return max([self.narrowest(), *map(self.rounding, self.ops)])

    def source(self, name: str) -> Any:
        return self.feeds[name] if name in self.feeds else self.stored(name)

    def handle(self, name: str) -> Any:
        """Return an input or a weight as a handle."""
        return self.source(name)

    def run(self, op: Op, inputs: Sequence[Any]) -> list[Any]:
        """Run one op. Its failure, or that of an input, becomes its results."""
        return list(map(on_host, self.run_to_handles(op, inputs)))

    def run_to_handles(self, op: Op, inputs: Sequence[Any]) -> list[Any]:
        tracker().check_time()
        failure = next((value for value in inputs if isinstance(value, Failure)), None)
        if failure is None:
            try:
                return self.execute(op, inputs if self.takes_handles else [*map(on_host, inputs)])
            except RunError as error:
                failure = Failure.of(op.index, error)
        return [failure] * len(op.outputs)

    def run_ops(
        self, ops: Iterable[Op], fetch: Fetch, wanted: Collection[str], given: Given = None
    ) -> dict[str, Any]:
        """Run a few ops and return `wanted`. `given` overrides values; `fetch` has the others."""
        results = self.run_ops_to_handles(ops, fetch, wanted, given)
        return {name: on_host(value) for name, value in results.items()}

    def run_ops_to_handles(
        self, ops: Iterable[Op], fetch: Fetch, wanted: Collection[str], given: Given = None
    ) -> dict[str, Any]:
        values = dict(given or {})
        needed, kept = set(wanted).difference(values), []
        for op in reversed(list(ops)):
            if not needed.isdisjoint(op.outputs):
                kept.append(op)
                needed.update(name for name in op.inputs if name not in values)
        for _ in self.stream(reversed(kept), fetch, values, wanted):
            pass
        return {name: values[name] if name in values else fetch(name) for name in wanted}

    def result(self, ops: Iterable[Op], inputs: Feeds, name: str, given: Given = None) -> Any:
        """Compute one value of a group of ops from its `inputs` and the program's own weights."""
        return on_host(self.result_as_handle(ops, inputs, name, given))

    def result_as_handle(
        self, ops: Iterable[Op], inputs: Feeds, name: str, given: Given = None
    ) -> Any:
        def fetch(each: str) -> Any:
            return inputs[each] if each in inputs else self.handle(each)

        return self.run_ops_to_handles(ops, fetch, [name], given)[name]

    def stream(
        self, ops: Iterable[Op], fetch: Fetch, values: dict[str, Any], wanted: Collection[str] = ()
    ) -> Iterator[tuple[Op, str, Any]]:
        """Run ops and yield each result's handle.

        `values` starts as overrides, and holds the live set.
        """
        ops = [op for op in ops if not all(name in values for name in op.outputs)]
        last = {name: op for op in ops for name in op.inputs}
        for op in ops:
            inputs = (values[name] if name in values else fetch(name) for name in op.inputs)
            for name, value in zip(op.outputs, self.run_to_handles(op, [*inputs]), strict=True):
                if name not in values:
                    values[name] = value
                    yield op, name, value
            for name in op.inputs:
                if last[name] is op and name not in wanted:
                    values.pop(name, None)


def in_order(ops: Iterable[_Op]) -> list[_Op]:
    return sorted(ops, key=lambda op: op.index)


def constant_values(ops: Iterable[Op], stored: Iterable[str]) -> set[str]:
    """Return the stored values and all that is computed from them alone. `ops` are in order."""
    constants = set(stored)
    for op in ops:
        if not op.is_random and constants.issuperset(op.inputs):
            constants.update(op.outputs)
    return constants


def results_of(ops: Iterable[Op]) -> list[str]:
    """Return every value that some ops make, in their order."""
    return [name for op in ops for name in op.outputs]


def boundary(ops: Iterable[Op]) -> list[str]:
    """Return the values that a group of ops reads from outside itself."""
    ops = list(ops)
    made = set(results_of(ops))
    return list(dict.fromkeys(name for op in ops for name in op.inputs if name not in made))


def products(ops: Iterable[Op]) -> int:
    """Count the matrix products, convolutions and other ops that make a layer."""
    return sum(op.op_type in MATMUL_LIKE for op in ops)


def has_weights(program: Program, op: Op) -> bool:
    return op.op_type in MATMUL_LIKE and not program.input_dependent.issuperset(op.inputs)


def is_quantised(program: Program) -> bool:
    return any(quantises(op.op_type) for op in program.ops)
