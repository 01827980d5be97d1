"""What is kept of one run of a program."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from divergence.errors import RunError
from divergence.numerics.compare import Failure
from divergence.pipelines.results import Parts
from divergence.program.program import Source
from divergence.report.text import listed
from divergence.safety import describe_error
from divergence.watching.call import SavedArguments
from divergence.watching.store import Kept


@dataclass(frozen=True)
class Model:
    """A module or a session, identified by name and number.

    So a model that a program builds anew in each run compares equal across runs.
    """

    name: str
    number: int  # among the program's models of that name
    is_session: bool
    has_weights: bool  # a module without any is likelier a transform than a model
    may_use_tf32: bool = field(compare=False)
    target: Any = field(compare=False, repr=False)

    @property
    def label(self) -> str:
        return f"{self.name} #{self.number + 1}" if self.number else self.name


@dataclass(eq=False)
class Call:
    """One outermost call. `inputs` are those that the program gave, before any were changed."""

    model: Model
    inputs: Kept
    source: Source | None
    thread: int
    arguments: SavedArguments | None  # a module's
    unread: tuple[str, ...]
    outputs: Kept = field(default_factory=lambda: Kept({}))
    error: BaseException | None = None


@dataclass
class Run:
    """One run of a program: its model calls, and the `parts` of its result.

    `error` is what the program raised. `left_out` says which calls were not kept, and why.
    """

    calls: list[Call]
    parts: Parts
    error: Exception | None = None
    left_out: str = ""
    in_other_threads: int = 0  # calls that were made meanwhile, and not for this program
    drew_random_numbers: bool = False

    @property
    def result(self) -> Parts | Failure:
        return Failure(0, describe_error(self.error), RunError) if self.error else self.parts

    @property
    def model_calls(self) -> list[Call]:
        """The calls of sessions and of modules with weights; all calls if there are none such."""
        return [each for each in self.calls if each.model.has_weights] or self.calls


def describe_calls(calls: list[Call]) -> str:
    """List calls with the shapes of their first input, folding those that repeat."""
    found = []
    for model, group in groupby(calls, lambda call: call.model):
        first, *more = group
        shapes = list(dict.fromkeys(filter(None, map(_first_shape, (first, *more)))))
        given = f" on {listed(shapes, 3)}" if shapes else ""
        times = f", {len(more) + 1} times" if more else ""
        times += " in all" if len(shapes) > 1 else ""
        found.append(f"{model.label}{given}{times}{f' ({first.source})' if first.source else ''}")
    return listed(found, 8).replace("), ", "); ") or "none"


def _first_shape(call: Call) -> str:
    return next((str(list(each.shape)) for each in call.inputs.values() if each.ndim), "")
