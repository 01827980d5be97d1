"""What a cause is: what it applies to, an experiment, and the evidence and remedies it gives."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import wraps
from typing import NamedTuple

from divergence import budgets
from divergence.backends.backend import Backend
from divergence.causes.case import Case
from divergence.causes.messages import Evidence, Wording
from divergence.causes.runner import Edit, first_to_agree
from divergence.comparison.variants import Change
from divergence.graph.products import is_foreign
from divergence.program.program import Op, Place
from divergence.progress import log
from divergence.report.data import CauseName
from divergence.rewriter.patch import Patch


@dataclass(frozen=True)
class Remedy:
    """A change to the graph, the backend or the module. It is a Fix once it is seen to work."""

    description: str
    patch: Patch | None = None  # edits the subject's graph
    setting: Callable[[Backend], Backend] | None = None  # gives the backend to run it on instead
    change: Change | None = None  # holds around a run of the module, as eval mode does
    leaves: float = 0.0  # the share of the suspect's rms error that is known to remain
    gist: str = ""  # the description without this suspect's own names, if it has any
    is_general: bool = False  # it gives the op more bits, so its error goes whatever the input
    is_for_both: bool = False  # it settles what the spec leaves open, so both sides need the patch
    may_hold_sizes: bool = False  # it was traced with this sample, so it must pass at another size
    on_device: frozenset[str] = frozenset()  # new nodes, none of which may be left to the CPU
    moved_to_cpu: frozenset[str] = frozenset()  # what its setting must move, and nothing else


@dataclass(frozen=True)
class Diagnosis:
    """A suspect's cause, with its evidence and remedies.

    `advice` is for what cannot be checked here. `place` and `node` make the location more precise.
    """

    cause: CauseName
    evidence: Evidence
    remedies: tuple[Remedy, ...] = ()
    advice: str = ""
    place: Place | None = None
    node: Op | None = None
    also_try: str = ""  # advice that stands beside a fix
    if_unfixed: str = ""  # what was tried, to say if no remedy helps
    if_unpatched: str = ""  # why there is no patched model, to say if there is none
    beside: tuple[Op, ...] = ()  # nodes outside the region that are as much at fault
    blames_baseline: bool = False  # the subject is right, so no remedy may copy the baseline
    holds_for_any_input: bool = False  # no branch was frozen, so the module's ops may be exported


class Need(NamedTuple):
    """A condition for a cause to apply, with the reason to give where it does not hold."""

    holds: Callable[[Case], object]
    otherwise: str


TWO_PROGRAMS = Need(lambda case: not case.same_graph, "both sides run one graph")
ONE_GRAPH = Need(lambda case: case.same_graph, "the sides are built differently")
AN_EXPORT = Need(lambda case: case.stage == "export", "this is not the export stage")
# A fused node has a setting for what is an op of its own on the other side.
NOTHING_MISSING = Need(
    lambda case: not case.region.missing or is_foreign(case.region.node),
    "the subject lacks an op here",
)
A_GRAPH = Need(lambda case: case.graph, "the subject is no graph")
A_RESULT = Need(lambda case: not case.local.raised, "the subject raised")

Experiment = Callable[[Case], Diagnosis | None]
Proposals = Iterator[Edit[Diagnosis | None]]


@dataclass(frozen=True)
class Cause:
    """Make one with `proposes` or `cause`. Calling it runs its experiment, if it applies."""

    experiment: Experiment
    needs: tuple[Need, ...]
    cheap: bool  # it costs a run or two of the region, so it can be tried on many findings
    topic: str  # what the user is told was tried, if no cause is found

    @property
    def name(self) -> str:
        return self.experiment.__name__

    def why_not(self, case: Case) -> str:
        """Return the reason why this cause does not apply, or "" if it does."""
        return next((need.otherwise for need in self.needs if not need.holds(case)), "")

    def __call__(self, case: Case) -> Diagnosis | None:
        found, result = None, self.why_not(case)
        if result:
            result = f"does not apply: {result}"
        else:
            found = self.experiment(case)
            result = Wording(case.result.stage).render(found.evidence) if found else "ruled out"
        log.debug("cause %s on %r: %s", self.name, case.region.node.label, result)
        return found


def cause(*needs: Need, cheap: bool = False, topic: str = "") -> Callable[[Experiment], Cause]:
    """Make a cause from a function that runs its own experiment, and returns None if it fails."""
    return lambda experiment: Cause(experiment, needs, cheap, topic)


def proposes(
    *needs: Need, cheap: bool = False, topic: str = "", most: int = budgets.EDITS
) -> Callable[[Callable[[Case], Proposals]], Cause]:
    """Make a cause of a function that yields edits, smallest first, for the runner to try."""

    def make(propose: Callable[[Case], Proposals]) -> Cause:
        @wraps(propose)
        def experiment(case: Case) -> Diagnosis | None:
            return first_to_agree(case, propose(case), most)

        return Cause(experiment, needs, cheap, topic)

    return make
