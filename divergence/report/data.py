"""What a diagnosis returns. All of it is plain data, apart from the handles to live models."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import onnx

from divergence.dialect import option
from divergence.errors import DivergenceError
from divergence.numerics.picture import Picture
from divergence.program.program import Source, node_label

PathLike = str | os.PathLike[str]
Verdict = Literal["match", "diverged", "inconclusive"]
StageName = Literal[
    "export", "post-export", "provider", "optimizer", "model", "inputs", "between-calls", "outputs"
]
CauseName = Literal[
    "training-mode",
    "attribute",
    "weights",
    "frozen-value",
    "missing-op",
    "extra-op",
    "translation",
    "tie",
    "amplified",
    "precision",
    "non-finite",
    "rewrite",
    "kernel",
    "unspecified",
    "nondeterministic",
    "stored-type",
    "batch",
    "preprocessing",
    "handover",
    "postprocessing",
    "unknown",
]
OUTSIDE_MODELS = ("inputs", "between-calls", "outputs")  # the stages in which no node is to blame
BY_TOLERANCE, BY_TARGET = "your rtol and atol decided that", "your target decided that"
_T = TypeVar("_T")


def by_where() -> str:
    return f"{option('where')} left elements out"


def is_chosen(caveat: str) -> bool:
    """Tell whether a caveat only repeats what the user asked for."""
    return caveat in (BY_TOLERANCE, BY_TARGET, by_where())


class Values(NamedTuple):
    """What `Suspect.values()` returns.

    Attributes:
        inputs: The suspect's inputs by name, weights apart.
        reference: The result that the reference computes from them.
        candidate: The candidate's.
    """

    inputs: dict[str, Any]
    reference: Any
    candidate: Any


class SuspectHandle(Protocol):
    def values(self) -> Values: ...
    def save_reproducer(self, folder: Path) -> Path: ...


class ModelHandle(Protocol):
    def proto(self) -> onnx.ModelProto: ...
    def save(self, path: Path) -> None: ...


def require_live(handle: _T | None, what: str) -> _T:
    if handle is None:
        raise DivergenceError(
            f"{what} needs the models, which a loaded report does not hold. "
            "Call find_first_divergence() again and use the report that it returns."
        )
    return handle


@dataclass(frozen=True)
class Fix:
    """A remedy that was run on the whole model and seen to work.

    Attributes:
        description: What to do, and what the outputs then did.
        is_patch: Whether it is a changed model, rather than a setting.

    Example:
        >>> fix = find_first_divergence(module, "model.onnx", x).first.fix
        >>> find_first_divergence(module, fix.model, x).verdict
        'match'
    """

    description: str
    is_patch: bool = False
    _patched: ModelHandle | None = field(default=None, repr=False, compare=False)

    @property
    def model(self) -> onnx.ModelProto | None:
        """The patched model, built on demand; None where the remedy is a setting.

        Raises:
            DivergenceError: The report was loaded from a file, and so has no models.
        """
        return require_live(self._patched, "fix.model").proto() if self.is_patch else None

    def save(self, path: PathLike) -> None:
        """Write the patched model to a new file.

        Args:
            path: Where to write it. Past 2 GB its weights go to `<path>.data`.

        Raises:
            DivergenceError: The fix is a setting, the file exists or cannot be written, or the
                report was loaded from a file.
        """
        if not self.is_patch:
            raise DivergenceError(f"This fix is not a patched model. Apply it: {self.description}")
        require_live(self._patched, "fix.save()").save(Path(path))


@dataclass(frozen=True)
class Suspect:
    """An op that makes a difference of its own, rather than passing one on.

    Attributes:
        node: The node's name in the file; None between two modules, or outside a model.
        op_type: Its type or the torch function's name; outside a model, the input or output.
        path: Its position, such as `(11, "then_branch", 1)`. Names can repeat; paths cannot.
        nodes: Its group, where one torch op became several nodes or several nodes were fused.
        module: The innermost module, as in `named_modules()`, if that is known.
        source: The line of your code, if that is known.
        stage: What the two runs that it differs between differ in.
        cause: Why it differs; "unknown" unless an experiment showed it.
        explanation: That experiment, in words.
        error: Its own error on identical inputs: `|a - b| / (|ref| + rms(ref))` at its worst.
        impact: Its share of the output error, from 0 to 1; in your metric, if you gave one.
        optimizers: The passes to give `disabled_optimizers=`.
        fix: A remedy that was seen to work, if there is one.
        estimated: Whether `impact` is an estimate rather than a measurement.
        context: The branch, iteration or function that the node ran in.
        observation: What was seen, before any cause was looked for.
        picture: Where its result differs, for the leading suspects.
        remedy: What would cure it, checked or not, in words that name no node. Suspects with one
            op, cause and remedy are printed as one fault.
        sample: The position of the sample that shows it, if that is not the report's own. Its
            `impact` is then a share of that sample's error.
        call: Its position in `Report.calls`; None where the sides are not programs.

    Example:
        >>> first = find_first_divergence(module, "model.onnx", x).first
        >>> first.op_type, first.module, first.cause
        ('Resize', 'context', 'attribute')
    """

    node: str | None
    op_type: str
    path: tuple[int | str, ...]
    nodes: tuple[str, ...]
    module: str | None
    source: Source | None
    stage: StageName
    cause: CauseName
    explanation: str
    error: float
    impact: float
    optimizers: tuple[str, ...] = ()
    fix: Fix | None = None
    estimated: bool = False
    context: str = ""
    observation: str = ""
    picture: Picture | None = field(default=None, repr=False)
    remedy: str = ""
    sample: int | None = None
    call: int | None = None
    _live: SuspectHandle | None = field(default=None, repr=False, compare=False)

    @property
    def label(self) -> str:
        """The node's name, or failing that its position or its module."""
        if self.node is None:
            return self.op_type if self.stage in OUTSIDE_MODELS else self.module or "the top module"
        return node_label(self.node, self.path)

    def values(self) -> Values:
        """Return the op's inputs and both sides' results, as arrays.

        Raises:
            DivergenceError: The report was loaded from a file, or a model's file has changed.
        """
        return require_live(self._live, "values()").values()

    def save_reproducer(self, folder: PathLike) -> Path:
        """Write the smallest graph that shows the fault, with data and a script, and run it.

        Args:
            folder: A new or empty folder.

        Returns:
            That folder. `python reproduce.py` in it exits with 1 while the fault shows.

        Raises:
            DivergenceError: The folder is in use, there is no graph, or the fault does not show
                once it is cut out. Nothing is then left behind.
        """
        return require_live(self._live, "save_reproducer()").save_reproducer(Path(folder))


@dataclass(frozen=True)
class Output:
    """One output of the two sides, compared.

    Attributes:
        agrees: Whether it is within one op's rounding, or within your tolerance or target.
        error: As `Suspect.error`; infinite for a wrong shape or a NaN.
        worst: The largest absolute gap.
        index: The element at which `error` peaks.
        summary: The difference, in words.
        cosine: The cosine similarity, if one side is quantised or has 16-bit floats.
        snr: The signal-to-noise ratio in decibels, likewise.
    """

    agrees: bool
    error: float
    worst: float
    index: tuple[int, ...]
    summary: str
    cosine: float | None = None
    snr: float | None = None


@dataclass(frozen=True)
class Step:
    """One stage between the sides: two ways to run the model that differ in one thing.

    Attributes:
        stage: That thing.
        verdict: This stage's own.
        reference: The label of the run that is nearer your reference.
        candidate: The other run's.
        error: The worst error between their outputs.
    """

    stage: StageName
    verdict: Verdict
    reference: str
    candidate: str
    error: float


@dataclass(frozen=True)
class Unchecked:
    """A node that a search could not compare, alone or in a group.

    Attributes:
        node: Its name, or its position if it has none.
        reason: Why not.
    """

    node: str
    reason: str


@dataclass(frozen=True)
class Row:
    """One node's figures. `node`, `op_type`, `path` and `module` are as in `Suspect`.

    Attributes:
        step: The position in `Report.steps` of the stage that checked it.
        stage: That stage's name.
        error: Its own error; None if it was checked only within a group.
        accumulated: Its error with what it inherits, if that is known. In a provider step, it
            starts again after each suspect.
        inputs: The positions of the rows that feed it.
    """

    step: int
    stage: StageName
    node: str
    op_type: str
    path: tuple[int | str, ...]
    module: str | None
    error: float | None
    accumulated: float | None
    inputs: tuple[int, ...]


@dataclass(frozen=True)
class CallPair:
    """A model call of one program, with the other's call that it stands for.

    Attributes:
        reference: The reference's model: a module's class, or a session's file.
        candidate: The candidate's.
        agrees: Whether this call makes no difference of its own.
        summary: What differs, in words.
        error: The worst error of the outputs; on the reference's inputs, if the results differ.
        reference_source: The line of your code that made the reference's call.
        source: The line that made the candidate's.
    """

    reference: str
    candidate: str
    agrees: bool
    summary: str
    error: float
    reference_source: Source | None
    source: Source | None


@dataclass(frozen=True, repr=False)
class ReportData:
    """The fields of a `Report`, which describes them."""

    verdict: Verdict
    reference: str
    candidate: str
    first: Suspect | None
    suspects: tuple[Suspect, ...]
    outputs: Mapping[str, Output]
    steps: tuple[Step, ...]
    unchecked: tuple[Unchecked, ...] = ()
    notes: tuple[str, ...] = ()
    fallback: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    sample: int = 0
    samples: int = 1
    samples_diverged: int = 0
    sessions: int = 0
    figures: tuple[Row, ...] = ()
    caveats: tuple[str, ...] = ()
    diverged_at: tuple[int, ...] = ()
    metric: str | None = None
    score: float | None = None
    target: float | None = None
    calls: tuple[CallPair, ...] = ()
    explored: str = ""
    models: tuple[str, ...] = ()
    input_shapes: Mapping[str, str] = field(default_factory=dict)
