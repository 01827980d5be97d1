"""What a diagnosis returns. All of it is plain data, apart from the handles to live models."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol, TypeVar

from divergence.errors import DivergenceError
from divergence.numerics.picture import Picture

if TYPE_CHECKING:
    import onnx

PathLike = str | os.PathLike[str]
_T = TypeVar("_T")


class Values(NamedTuple):
    """A suspect's inputs by name, and the result that each side computes from them."""

    inputs: dict[str, Any]
    reference: Any
    candidate: Any


class SuspectHandle(Protocol):
    def values(self) -> Values: ...
    def save_reproducer(self, folder: Path) -> Path: ...


class ModelHandle(Protocol):
    def proto(self) -> onnx.ModelProto: ...
    def save(self, path: Path) -> None: ...


def _live(handle: _T | None, what: str) -> _T:
    if handle is None:
        raise DivergenceError(
            f"{what} needs the models, which a loaded report does not hold. "
            "Call find_first_divergence() again and use the report that it returns."
        )
    return handle


def node_label(name: str, path: tuple[int | str, ...]) -> str:
    """A node need not have a name; its position then stands for one."""
    return name or "#" + "/".join(map(str, path))


@dataclass(frozen=True)
class Source:
    """A line of the user's code."""

    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}"


@dataclass(frozen=True)
class Fix:
    """A remedy that was run on the whole model and seen to work."""

    description: str
    is_patch: bool = False
    _patched: ModelHandle | None = field(default=None, repr=False, compare=False)

    @property
    def model(self) -> onnx.ModelProto | None:
        """The patched model, built on demand; None where the remedy is a setting."""
        return _live(self._patched, "fix.model").proto() if self.is_patch else None

    def save(self, path: PathLike) -> None:
        """Write the patched model to a new file. Past 2 GB its weights go to `<path>.data`."""
        if not self.is_patch:
            raise DivergenceError(f"This fix is not a patched model. Apply it: {self.description}")
        _live(self._patched, "fix.save()").save(Path(path))


@dataclass(frozen=True)
class Suspect:
    """An op that makes a difference of its own, rather than passing one on."""

    node: str | None
    op_type: str
    path: tuple[int | str, ...]
    nodes: tuple[str, ...]
    module: str | None
    source: Source | None
    stage: str
    cause: str
    explanation: str
    error: float
    impact: float
    optimizers: tuple[str, ...] = ()
    fix: Fix | None = None
    estimated: bool = False  # `impact` is an estimate, not a measurement
    context: str = ""  # the branch, iteration or function that the node ran in
    observation: str = ""  # what was seen, before any cause was looked for
    picture: Picture | None = field(default=None, repr=False)
    _live: SuspectHandle | None = field(default=None, repr=False, compare=False)

    @property
    def label(self) -> str:
        """The node's name, or failing that its position or its module."""
        if self.node is None:
            return self.module or "the top module"
        return node_label(self.node, self.path)

    def values(self) -> Values:
        """Return the op's inputs and both sides' results, as arrays."""
        return _live(self._live, "values()").values()

    def save_reproducer(self, folder: PathLike) -> Path:
        """Write the smallest graph that shows the fault, with data and a script, and run it."""
        return _live(self._live, "save_reproducer()").save_reproducer(Path(folder))


@dataclass(frozen=True)
class Output:
    """One output compared. `worst` is the largest absolute gap; `error` peaks at `index`."""

    agrees: bool
    error: float
    worst: float
    index: tuple[int, ...]
    summary: str


@dataclass(frozen=True)
class Step:
    """One step of the ladder: two ways to run the model that differ in one thing."""

    stage: str
    verdict: str
    reference: str
    candidate: str
    error: float


@dataclass(frozen=True)
class Unchecked:
    node: str
    reason: str


@dataclass(frozen=True)
class Row:
    """One node's figures. An error is None where the node was checked only within a group."""

    step: int
    stage: str
    node: str
    op_type: str
    path: tuple[int | str, ...]
    module: str | None
    error: float | None
    accumulated: float | None
    inputs: tuple[int, ...]  # the rows that feed this one


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `find_first_divergence()`."""

    verdict: str
    reference: str
    candidate: str
    first: Suspect | None
    suspects: tuple[Suspect, ...]
    outputs: Mapping[str, Output]
    steps: tuple[Step, ...]
    unchecked: tuple[Unchecked, ...] = ()
    notes: tuple[str, ...] = ()
    fallback: tuple[str, ...] = ()  # nodes that a provider handed to the CPU
    environment: Mapping[str, str] = field(default_factory=dict)
    sample: int = 0
    samples: int = 1
    samples_diverged: int = 0
    sessions: int = 0
    figures: tuple[Row, ...] = ()
    _annotate: Callable[[Report, Path], None] | None = field(
        default=None, repr=False, compare=False
    )

    def __bool__(self) -> NoReturn:
        raise _NoTruthError('A Report is neither true nor false. Test report.verdict == "match".')

    def __str__(self) -> str:
        from divergence.report.text import render

        return render(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from divergence.report.html import fragment

        return fragment(self)

    def rows(self) -> list[dict[str, Any]]:
        """Return every compared node's figures, in a form that `pandas.DataFrame` takes."""
        return [{k: v for k, v in vars(row).items() if k != "inputs"} for row in self.figures]

    def save(self, path: PathLike) -> None:
        """Write the report as `.html` or `.json`, or as a `.onnx` model annotated for Netron."""
        from divergence.report.files import save

        if Path(path).suffix.lower() == ".onnx":
            _live(self._annotate, "An annotated model")(self, Path(path))
        else:
            save(self, Path(path))

    def save_node_data(self, path: PathLike) -> None:
        """Write each node's error as custom node data for Model Explorer."""
        from divergence.report.files import save_node_data

        save_node_data(self, Path(path))

    @staticmethod
    def load(path: PathLike) -> Report:
        """Read a report that `save()` wrote as JSON."""
        from divergence.report.files import load

        return load(Path(path))


@dataclass(frozen=True, repr=False)
class ExportDiagnosis:
    """The result of `diagnose_export()`. `module` is None if the export works.

    `worked` holds the changes to the options with which the whole module did export.
    """

    module: str | None
    explanation: str
    source: Source | None = None
    worked: tuple[Mapping[str, Any], ...] = ()

    def __str__(self) -> str:
        from divergence.report.text import paragraph

        return paragraph(self.explanation)

    __repr__ = __str__


class _NoTruthError(DivergenceError, TypeError):
    """Also a TypeError, which is what Python code expects of a failed `bool()`."""
