"""Saving a report, and reading one back."""

import json
import math
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar

from divergence.errors import DivergenceError, first_line
from divergence.files import atomically
from divergence.numerics.picture import Picture
from divergence.program.program import Source
from divergence.report import markdown
from divergence.report.data import CallPair, Fix, Output, ReportData, Row, Step, Suspect, Unchecked
from divergence.report.html import fragment, page
from divergence.report.text import render

FORMAT, VERSION = ("divergence-report", 3)  # earlier ones only lack fields that have defaults
MAX_BYTES = 1 << 30  # a larger file is no report, and would fill the memory
_R = TypeVar("_R", bound=ReportData)

# JSON has no NaN or infinity, so in these fields they are the strings "nan", "inf" and "-inf".
_FLOATS = {"error", "worst", "impact", "accumulated", "heat", "score", "target", "cosine", "snr"}
_PARTS: dict[str, type] = {
    "suspects": Suspect,
    "steps": Step,
    "unchecked": Unchecked,
    "figures": Row,
    "calls": CallPair,
    "source": Source,
    "reference_source": Source,
    "fix": Fix,
    "picture": Picture,
}


def save(report: ReportData, path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix in (".html", ".htm"):
        _write(path, page(report))
    elif suffix == ".md":
        _write(path, markdown.render(report))
    elif suffix == ".json":
        _write(path, to_json(report))
    else:
        raise DivergenceError(
            f"Cannot tell a format from {path.name!r}. End it in .html, .md, .json or .onnx."
        )


def to_json(report: ReportData) -> str:
    first = next((at for at, each in enumerate(report.suspects) if each is report.first), None)
    data = {"format": FORMAT, "version": VERSION, **_encode(report), "first": first}
    return json.dumps(data, allow_nan=False, indent=1 if len(report.figures) < 1000 else None)


def load(path: Path, kind: type[_R]) -> _R:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError("it is over 1 GiB")
        data = json.loads(path.read_bytes())  # which also takes a byte order mark, and UTF-16
        if not isinstance(data, dict) or data.pop("format", None) != FORMAT:
            raise ValueError(f'it lacks "format": "{FORMAT}"')
        if (version := int(data.pop("version"))) not in range(1, VERSION + 1):
            raise DivergenceError(
                f"{path} has format version {version}. Upgrade divergence to read it."
            )
        first = data.pop("first")
        values = {key: _decode(key, value) for key, value in data.items()}
        report = kind(first=None if first is None else values["suspects"][first], **values)
        render(report), fragment(report)  # a field of the wrong type would otherwise fail later
        return report
    except DivergenceError:
        raise
    except Exception as error:
        raise DivergenceError(
            f"{path} is not a saved report: {first_line(error)}. Load a .json file from "
            "report.save()."
        ) from error


def save_node_data(report: ReportData, path: Path) -> None:
    """Model Explorer colours nodes by id; its ONNX adapter uses a node's name as that."""
    if path.suffix.lower() in (".onnx", ".data"):
        raise DivergenceError(f"{path} is a name for a model. Node data is JSON: end it in .json.")
    results: dict[str, dict[str, float]] = {}
    for row in report.figures:
        if row.error is not None:
            worst = max(min(row.error, 1e30), results.get(row.node, {}).get("value", 0))
            results[row.node] = {"value": worst}
    colours = ((3e-5, "#d9f0d3"), (1e-3, "#fee391"), (1e-1, "#fe9929"), (1e30, "#e34a33"))
    thresholds = [{"value": value, "bgColor": colour} for value, colour in colours]
    _write(path, json.dumps({"results": results, "thresholds": thresholds}, allow_nan=False))


def _write(path: Path, text: str) -> None:
    with atomically(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def _encode(value: Any) -> Any:
    if is_dataclass(value):
        value = {f.name: getattr(value, f.name) for f in fields(value) if f.name[0] != "_"}
    if isinstance(value, Mapping):
        return {key: _encode(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return list(map(_encode, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _decode(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return tuple(_decode(key, item) for item in value)
    if key == "outputs":
        return {name: _build(Output, item) for name, item in value.items()}
    if key in _PARTS and value is not None:
        return _build(_PARTS[key], value)
    return float(value) if key in _FLOATS and value is not None else value


def _build(kind: type, data: Mapping[str, Any]) -> Any:
    return kind(**{key: _decode(key, value) for key, value in data.items()})
