"""A copy of the model with a report written on its nodes, for Netron to show."""

from pathlib import Path

import onnx

from divergence.errors import DivergenceError
from divergence.graph.model import Model
from divergence.program.program import NodePath
from divergence.report.data import ReportData
from divergence.rewriter.patch import NodeEdit, Patch, apply


def save_annotated(model: Model | None, report: ReportData, path: Path) -> None:
    """Save a copy of the model with the report's errors and suspects written on its nodes.

    Netron lists a node's `doc_string` as its description, and its `metadata_props` below.
    """
    if model is None:
        raise DivergenceError(
            "Both sides are modules, so there is no graph to annotate. Save .html."
        )
    notes: dict[NodePath, dict[str, str]] = {}
    for row in report.figures:
        for key, value in (("error", row.error), ("accumulated", row.accumulated)):
            if value is not None and row.path:
                notes.setdefault(row.path, {})[f"divergence.{row.stage}.{key}"] = f"{value:.1e}"
    for rank, suspect in enumerate(report.suspects, 1):
        words = (
            f"SUSPECT {rank} ({suspect.cause}, {suspect.impact:.0%} of the error): "
            f"{suspect.explanation}"
        )
        notes.setdefault(suspect.path, {}).setdefault("divergence.suspect", words)
    edits = {at: _annotation(each) for at, each in notes.items() if at}
    apply(model, [Patch(edits)]).save(path)


def _annotation(notes: dict[str, str]) -> NodeEdit:
    def edit(node: onnx.NodeProto) -> list[onnx.NodeProto]:
        for key, value in notes.items():
            node.metadata_props.add(key=key, value=value)
        if "divergence.suspect" in notes:
            node.doc_string = f"{notes['divergence.suspect']}\n{node.doc_string}".strip()
        return [node]

    return edit
