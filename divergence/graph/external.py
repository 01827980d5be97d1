"""Finds a tensor's external data, and refuses any that lies outside the model's folder."""

from __future__ import annotations

from pathlib import Path

import onnx

from divergence.errors import DivergenceError
from divergence.graph.weights import OnDisk, nominal_bytes


def external_weight(tensor: onnx.TensorProto, origin: Path | bytes | None) -> OnDisk:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if not isinstance(origin, Path):
        raise DivergenceError(
            f"Tensor {tensor.name!r} is stored in {location!r}, and a model in memory does not "
            "say where that is. Pass the path of the .onnx file."
        )
    file = _data_file(origin, location)
    status = file.stat()
    try:
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", min(nominal_bytes(tensor), status.st_size - offset)))
    except ValueError:
        offset = length = -1
    if min(offset, length) < 0 or offset + length > status.st_size:
        raise DivergenceError(
            f"External data {origin.parent / location} is truncated: it does not hold "
            f"{tensor.name!r}. Copy or download it again."
        )
    return OnDisk(file, offset, length, status.st_mtime_ns)


def _data_file(model: Path, location: str) -> Path:
    file = (model.parent / location.replace("\0", "")).resolve()
    # A Hugging Face cache links both the model and its data into one folder of blobs.
    homes = model.parent.resolve(), model.resolve().parent
    if Path(location).is_absolute() or not any(file.is_relative_to(home) for home in homes):
        raise DivergenceError(
            f"External data {location!r} points outside the model's folder, so it is not read. "
            "Put the data beside the model."
        )
    if not file.is_file():
        raise DivergenceError(
            f"External data {model.parent / location} is missing. Copy it beside {model.name}."
        )
    return file
