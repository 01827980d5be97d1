"""The results that the public functions return, with the means to show and save them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from divergence.errors import DivergenceError
from divergence.files import refuse_same
from divergence.program.program import Source
from divergence.report import files, html, text
from divergence.report.data import PathLike, ReportData, require_live


@dataclass(frozen=True, repr=False)
class Report(ReportData):
    """The result of `find_first_divergence()`. Print it, or let a notebook display it.

    It is neither true nor false, and `bool(report)` raises: test `verdict`.

    Attributes:
        verdict: "match"; "diverged"; or "inconclusive" if the outputs differ and no op is to blame.
        reference: The reference side's label.
        candidate: The candidate side's label.
        first: The earliest suspect that changes an output; else the earliest; else None. Where
            all of them only round to fewer bits, the one with the largest impact.
        suspects: The ops that make a difference of their own, largest impact first. Any that only
            other samples show come after those.
        outputs: Each output that was compared, by name.
        steps: The stages from the reference to the candidate.
        unchecked: The nodes that a search could not compare.
        notes: What was converted, drawn, left out or tried.
        fallback: The nodes that a provider left to the CPU.
        environment: Versions, providers and options.
        sample: The position of the sample that was diagnosed.
        samples: How many there were. Those that exploring made up come after your own.
        samples_diverged: How many of them differ.
        sessions: How many times a whole model was loaded.
        figures: Each compared node's errors; `rows()` gives them as dicts.
        caveats: What a match does not show, such as an output that was empty or had no partner.
        diverged_at: The positions of the samples that differ.
        metric: Your metric's name, if you gave a metric or a target.
        score: Its mean over the samples.
        target: The score that you accept.
        calls: Each pair of model calls in order, if the sides are programs.
        explored: How the input that fails differs from yours, or what the made-up inputs
            covered; "" if there was no exploring.
        models: What the reference and the candidate ran: a module's class, or a file's name.
        input_shapes: The type and shape of each input of that sample, as in "float32[1, 3]".

    Example:
        >>> report = find_first_divergence(module, "model.onnx", x)
        >>> report.save("report.json")
        >>> Report.load("report.json").verdict
        'diverged'
    """

    _annotate: Callable[[Report, Path], None] | None = field(
        default=None, repr=False, compare=False
    )

    _model_files: tuple[Path, ...] = field(default=(), repr=False, compare=False)

    _inputs: tuple[Any] | None = field(default=None, repr=False, compare=False)

    @property
    def inputs(self) -> Any:
        """The sample that was diagnosed, by name. It can be passed back as `inputs`.

        For two programs it is their argument as you gave it.

        Raises:
            DivergenceError: The report was loaded from a file, and so has no tensors.
        """
        return require_live(self._inputs, "report.inputs")[0]

    def __bool__(self) -> NoReturn:
        raise _NoTruthError('A Report is neither true nor false. Test report.verdict == "match".')

    def __str__(self) -> str:
        return text.render(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return html.fragment(self)

    def rows(self) -> list[dict[str, Any]]:
        """Return every compared node's figures, in a form that `pandas.DataFrame` takes."""
        return [{k: v for k, v in vars(row).items() if k != "inputs"} for row in self.figures]

    def save(self, path: PathLike) -> None:
        """Write the report to a file. If that fails, an earlier file there stays as it was.

        Args:
            path: Ends in `.html`, `.md` (for a bug tracker), `.json`, or `.onnx` (a model
                annotated for Netron).

        Raises:
            DivergenceError: The suffix is another, the file cannot be written, or it is a model
                that exists already.
        """
        refuse_same(Path(path), self._model_files)
        if Path(path).suffix.lower() == ".onnx":
            require_live(self._annotate, "An annotated model")(self, Path(path))
        else:
            files.save(self, Path(path))

    def save_node_data(self, path: PathLike) -> None:
        """Write each node's error as custom node data for Model Explorer.

        Args:
            path: The JSON file to write.

        Raises:
            DivergenceError: It cannot be written, or is a model.
        """
        refuse_same(Path(path), self._model_files)
        files.save_node_data(self, Path(path))

    @staticmethod
    def load(path: PathLike) -> Report:
        """Read a report that `save()` wrote as JSON, in this release or an earlier one.

        Args:
            path: That file.

        Returns:
            The report without its models, so a suspect's `values()`, patch and reproducer raise.

        Raises:
            DivergenceError: The file is no saved report, or is from a later release.
        """
        return files.load(Path(path), Report)


@dataclass(frozen=True, repr=False)
class ExportDiagnosis:
    """The result of `diagnose_export()`. It prints as its explanation.

    Attributes:
        module: The innermost module that cannot be exported; "" for the top one; None if the
            export works.
        explanation: The exporter's reason, where a shape was lost, and what else was tried.
        source: The line of your code, if that can be told.
        worked: The changes to the options with which the whole module did export.
    """

    module: str | None
    explanation: str
    source: Source | None = None
    worked: tuple[Mapping[str, Any], ...] = ()

    def __str__(self) -> str:
        return text.paragraph(self.explanation)

    __repr__ = __str__


class _NoTruthError(DivergenceError, TypeError):
    """Also a TypeError, which is what Python code expects of a failed `bool()`."""
