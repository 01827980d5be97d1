"""Runs one row alone and its batch side by side, to find where other rows affect it.

After each step the row continues from its own part of the batch's result. So a step whose result
differs has made that difference itself. A step is a node, or one call of a torch function.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from divergence.numerics.compare import Difference, Failure, agree, compare, is_close
from divergence.numerics.dtypes import Array, family
from divergence.numerics.tolerances import NOISE_MARGIN, tolerance_of
from divergence.program.evaluator import Evaluator
from divergence.program.op_types import quantises
from divergence.program.program import Op, Program, boundary, products, results_of
from divergence.rows.layout import Layout, find_layout

Step = tuple[Op, ...]


@dataclass(eq=False)
class Mixing:
    """A place where a row's result in the batch differs from its result alone.

    `ops` are the batch's. If they are several steps, they could not be told apart.
    """

    ops: Step
    alone: Any
    together: Any
    difference: Difference
    inputs: dict[str, Any] = field(default_factory=dict)
    pins: dict[str, Any] = field(default_factory=dict)  # the batch's results, by the row's names
    is_one_step: bool = True
    has_two_orders: bool = False  # two inputs order the rows differently along an axis


class Lockstep:
    """Steps through a row's program and its batch's together, and collects `found` mixings.

    `errors` has each step's own error, by its last op in the batch.
    """

    def __init__(self, batch: Program, alone: Program, row: int, rows: int) -> None:
        self._batch, self._alone, self._row, self._rows = batch, alone, row, rows
        self._theirs, self._ours = Evaluator(batch), Evaluator(alone)
        self._layouts: dict[str, Layout] = {}  # by the batch's value
        self._settled: set[tuple[str, str]] = set()
        # The row's values that could not be compared, such as indices, each with the op where
        # comparing first failed.
        self._unsettled: dict[str, Op] = {}
        self._paired: set[Op] = set()
        self.found: list[Mixing] = []
        self.errors: dict[Op, float] = {}

    def run(self) -> list[Any]:
        """Fill `found`, and return the batch's outputs as these steps gave them."""
        for ours, theirs in _paired_steps(self._alone, self._batch):
            if theirs:
                self._arrive(_inputs(self._alone, ours), _inputs(self._batch, theirs))
            self._take(ours, theirs)
        self._arrive(self._alone.outputs, self._batch.outputs, are_outputs=True)
        return [self._theirs.get(name) for name in self._batch.outputs]

    @property
    def ends_alike(self) -> bool:
        """Whether the row's final outputs match its part of the batch's outputs."""
        pairs = zip(self._alone.outputs, self._batch.outputs, strict=True)
        return all(is_close(self._ours.get(our), self._part(our, their)) for our, their in pairs)

    def _arrive(
        self, ours: Sequence[str], theirs: Sequence[str], *, are_outputs: bool = False
    ) -> None:
        """Compare values that come from steps which only one of the two runs has."""
        for our, their in zip(ours, theirs, strict=True) if len(ours) == len(theirs) else ():
            is_open = our in self._unsettled and not are_outputs
            if is_open or (our, their) in self._settled:
                continue
            self._settled.add((our, their))
            alone, together = self._ours.get(our), self._part(our, their)
            if together is None and our in self._unsettled:  # an output of another size
                together = self._theirs.get(their)
            ops = self._since_paired(their, self._unsettled.get(our))
            if ops and together is not None and not is_close(alone, together):
                seen = compare(alone, together)
                self.found.append(Mixing(ops, alone, together, seen, {}, {our: together}, False))
                self._ours.put(our, together)

    def _take(self, ours: Step, theirs: Step) -> None:
        """Run and compare one step, then replace the row's results by its part of the batch's."""
        inputs = {name: self._ours.get(name) for name in _inputs(self._alone, ours)}
        origin = next((self._unsettled[name] for name in inputs if name in self._unsettled), None)
        made: dict[str, Any] = {}
        for op in ours:
            made |= self._ours.step(op)
        our_names, their_names = _results(self._alone, ours), _results(self._batch, theirs)
        if not theirs or len(our_names) != len(their_names):
            self._unsettled |= dict.fromkeys(made, origin) if origin else {}
            return
        partners, pins = dict(zip(our_names, their_names, strict=True)), {}
        with self._theirs.holding(boundary(theirs)):
            parts = {our: self._part(our, their, theirs) for our, their in partners.items()}
            mixing = self._judge(partners, made, parts, theirs, origin)
        self._paired.update(theirs)
        for our, part in parts.items():
            if part is None or (_is_index(part, theirs) and not agree(made[our], part)):
                self._unsettled[our] = origin or _main(self._batch, theirs)
            else:
                pins[our] = part
                self._settled.add((our, partners[our]))
        if mixing:
            mixing.inputs, mixing.pins = inputs, pins
            self.found.append(mixing)
        for name, part in pins.items():
            self._ours.put(name, part)

    def _judge(
        self,
        partners: dict[str, str],
        made: dict[str, Any],
        parts: dict[str, Array | None],
        theirs: Step,
        origin: Op | None,
    ) -> Mixing | None:
        """Return a mixing if a step's result for the row differs by more than rounding."""
        for our, their in partners.items():
            if (part := parts[our]) is None or family(part.dtype) == "int":
                continue
            seen = compare(made[our], part)
            self.errors[theirs[-1]] = max(seen.error, self.errors.get(theirs[-1], 0.0))
            if not seen.count and seen.kind == "values":
                continue
            # Only a long sum gathers more rounding than a few ops do.
            is_tiny = seen.error <= NOISE_MARGIN * tolerance_of(part)
            is_slight = is_tiny or (products(theirs) and is_close(made[our], part))
            if is_slight and (origin or self._is_rounding(theirs, their, part)):
                continue
            if origin:
                return Mixing(self._since(origin, their), made[our], part, seen, is_one_step=False)
            return Mixing(theirs, made[our], part, seen, has_two_orders=self._clash(theirs))
        return None

    def _clash(self, step: Step) -> bool:
        """Tell whether two inputs of a step order the rows differently on axes of one length."""
        orders = defaultdict(set)
        for name in self._layouts.keys() & boundary(step):
            for owners in self._layouts[name].owners_of(self._theirs.get(name)):
                orders[len(owners)].add(owners.tobytes())
        return any(len(each) > 1 for each in orders.values())

    def _part(self, our: str, their: str, step: Step = ()) -> Array | None:
        """Return the row's part of a value of the batch, if that can be told."""
        alone, whole = self._ours.get(our), self._theirs.get(their)
        inherited = [self._layouts[name] for name in boundary(step) if name in self._layouts]
        layout = find_layout(whole, alone, self._row, self._rows, inherited)
        if layout is None:
            return None
        self._layouts[their] = layout
        return layout.part(whole, self._row).reshape(alone.shape)

    def _is_rounding(self, step: Step, name: str, part: Array) -> bool:
        """Tell whether a step's difference comes only from the batch size.

        It does if the step gives the same result when every row is a copy of this one.
        """
        inputs = {each: self._theirs.get(each) for each in boundary(step)}
        for each in inputs.keys() & self._layouts.keys():
            inputs[each] = self._layouts[each].all_like(inputs[each], self._row)
        again = self._batch.result(step, inputs, name)
        return not isinstance(again, Failure) and agree(
            part.ravel(), self._layouts[name].part(again, self._row).ravel()
        )

    def _since_paired(self, name: str, origin: Op | None) -> Step:
        if origin:
            return self._since(origin, name)
        producer = self._batch.producer
        ops = self._batch.ancestors([name], lambda each: producer.get(each) in self._paired)
        return tuple(op for op in ops if self._batch.depends_on_input(op))

    def _since(self, origin: Op, name: str) -> Step:
        later = set(self._batch.descendants(origin.outputs))
        return (origin, *(op for op in self._batch.ancestors([name]) if op in later))


def outputs_with(alone: Program, mixings: Sequence[Mixing]) -> list[Any]:
    """Run the row alone, but with the batch's results at those places."""
    values = {name: value for each in mixings for name, value in each.pins.items()}
    pins = {name: partial(values.get, name) for name in values}
    results = Evaluator(alone, pins, keep=0).many(alone.outputs)
    return [results[name] for name in alone.outputs]


def _is_index(value: Array, step: Step) -> bool:
    """Tell whether a value may be row indices, which differ in a batch without any mixing."""
    return family(value.dtype) == "int" and not any(quantises(op.op_type) for op in step)


def _main(program: Program, step: Step) -> Op:
    return next(iter(program.computing(step)), step[0])


def _inputs(program: Program, step: Step) -> list[str]:
    return [name for name in boundary(step) if name in program.input_dependent]


def _results(program: Program, step: Step) -> list[str]:
    """Return the names of a step's results that depend on the inputs."""
    if not step:
        return []
    call, made = step[0].call, results_of(step)
    given = [name for name in call.results if name in made] if call else []
    return [name for name in given or step[-1].outputs if name in program.input_dependent]


def _paired_steps(alone: Program, batch: Program) -> Iterator[tuple[Step, Step]]:
    """Yield each of the row's steps with the batch's, or with none if Python ran other code."""
    ours, theirs = _steps(alone), _steps(batch)
    partners: dict[Step, Step] = {}
    for key, steps in ours.items():
        others = theirs[key] if len(theirs[key]) == len(steps) else [()] * len(steps)
        partners |= zip(steps, others, strict=True)
    yield from sorted(partners.items(), key=lambda pair: pair[0][-1].index)


def _steps(program: Program) -> dict[object, list[Step]]:
    """Group a program's steps by a key that identifies them in another run.

    Steps with the same key stay in the order in which they ran.
    """
    by_call: dict[object, list[Op]] = defaultdict(list)
    for op in program.live:
        by_call[op.call or op].append(op)
    found: dict[object, list[Step]] = defaultdict(list)
    for first, *rest in by_call.values():
        name = first.call.name if first.call else first.op_type
        found[first.path or (name, program.place(first))].append((first, *rest))
    return found
