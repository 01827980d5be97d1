"""Collects the end-to-end results of all samples, and keeps as many runs as fit in memory."""

from dataclasses import replace
from statistics import fmean

from divergence import budgets
from divergence.comparison.agreement import Agreement
from divergence.comparison.sample_run import SampleRun
from divergence.report.text import listed


class EndToEnd:
    """Every sample's agreement, by index, and the runs that fit in the memory budget.

    The worst run is kept whatever its size.
    """

    def __init__(self) -> None:
        self.agreements: list[Agreement] = []
        self.notes: dict[str, None] = {}
        self._caveats: dict[str, None] = {}
        self._vacuous: dict[str, str] = {}  # why an output is blank; "" once it has had data
        self._kept: dict[int, SampleRun] = {}
        self._worst: SampleRun | None = None
        self._room = budgets.KEPT_SAMPLE_BYTES

    def add(self, run: SampleRun) -> SampleRun | None:
        """Take in the next sample's run. Return a run that is let go for lack of room, if any."""
        self.agreements.append(run.agreement)
        self.notes.update(dict.fromkeys(run.notes))
        self._caveats.update(dict.fromkeys(run.caveats))
        outputs = run.reference.outputs
        for at, name in enumerate(run.output_names):
            if self._vacuous.get(name) != "":
                self._vacuous[name] = run.acceptance.shows_nothing(at, outputs[at])
        if run.nbytes <= self._room:
            self._room -= run.nbytes
            self._kept[run.index] = run
        beaten: SampleRun | None = run
        if self._worst is None or badness(run) > badness(self._worst):
            beaten, self._worst = self._worst, run
        return None if beaten is None or beaten.index in self._kept else beaten

    @property
    def worst(self) -> SampleRun:
        assert self._worst is not None
        return self._worst

    @property
    def runs(self) -> list[SampleRun]:
        """The runs that were kept, the worst first."""
        kept = self._kept | {self.worst.index: self.worst}
        return sorted(kept.values(), key=badness, reverse=True)

    @property
    def score(self) -> float | None:
        """The mean of the user's metric, over the samples that show something."""
        scores = [each.score for each in self.agreements if each.score is not None]
        return fmean(scores) if scores else None

    @property
    def meets_target(self) -> bool | None:
        """Whether that mean is within the user's target; None without either."""
        score, target = self.score, self.worst.acceptance.target
        return None if score is None or target is None else score <= target

    @property
    def caveats(self) -> list[str]:
        """Reasons why a match is weaker evidence than it seems."""
        names: dict[str, list[str]] = {}
        for name, reason in self._vacuous.items():
            if reason:
                names.setdefault(reason, []).append(repr(name))
        vacuous = [f"output {listed(each, 4)} {reason}" for reason, each in names.items()]
        return [*vacuous, *self._caveats]

    def to_search(self, run: SampleRun) -> SampleRun:
        """Return a run with the input shapes of the other samples on which the sides agree."""
        agreeing = [
            each for each in self._kept.values() if each.exact.agreement.is_within_rounding()
        ]
        shapes = tuple(each.shapes for each in agreeing if each is not run)
        return replace(run, agreeing_shapes=shapes) if shapes else run


def badness(run: SampleRun) -> tuple[bool, bool, float, float, float, float, int]:
    """Rank a sample for the search. Of equal ones, the earliest comes first."""
    seen, exact = run.agreement, run.exact.agreement
    own_error = 0.0 if exact.agrees else exact.error
    differs, shows_something = not seen.agrees, not seen.is_blank
    errors = own_error, seen.error, seen.relative_rms
    return differs, shows_something, seen.score or 0.0, *errors, -run.index
