"""Our own format for a recording, version 1.

It is a zip file. `manifest.json` has the format and its version, a digest of the model, what made
the recording and in which arithmetic, and the names of the values. The nth of `values` is the
TensorProto `values/n.pb`; `untouched` likewise.
"""

import hashlib
import json
import zipfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import onnx

from divergence.backends.recording.open_file import OpenFile
from divergence.backends.recording.values import Recorded
from divergence.errors import DivergenceError
from divergence.files import atomically
from divergence.graph.arrays import tensor_of
from divergence.graph.model import Model
from divergence.graph.tensor_files import reading, tensor_to_array
from divergence.numerics.arithmetic import read_precision
from divergence.numerics.dtypes import Array, family

FORMAT, VERSION = "divergence-recording", 1
MANIFEST = "manifest.json"


def digest(model: Model) -> str:
    """Identify what a model computes, however it is stored and whichever values are outputs."""
    found = hashlib.sha256()
    for node in model.nodes:
        attributes = sorted(
            each.SerializeToString(deterministic=True) for each in node.proto.attribute
        )
        found.update(
            repr((node.op_type, list(node.proto.input), node.outputs)).encode()
            + b"".join(attributes)
        )
    for name in sorted(model.initializers):
        value = model.array(name)
        found.update(
            repr(value.tolist()).encode() if family(value.dtype) == "text" else value.tobytes()
        )
    return found.hexdigest()


def write(path: Path, model: Model, parts: Mapping[str, Mapping[str, Array]], **facts: Any) -> None:
    """Write a recording of `model` to `path`.

    `parts` are the `values` and the `untouched` outputs; `facts` the rest of the manifest.
    """
    names = {part: list(values) for part, values in parts.items()}
    manifest = {"format": FORMAT, "version": VERSION, "model": digest(model), **facts, **names}
    with atomically(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        archive.writestr(MANIFEST, json.dumps(manifest, indent=1))
        for part, values in parts.items():
            for at, value in enumerate(values.values()):
                archive.writestr(f"{part}/{at}.pb", tensor_of(value).SerializeToString())


def is_archive(path: Path) -> bool:
    """Tell whether a file is our recording, by its first zip entry, which survives truncation."""
    with path.open("rb") as file:
        start = file.read(64)
    return start.startswith(b"PK") and MANIFEST.encode() in start


def read(path: Path, model: Model) -> Recorded:
    if not zipfile.is_zipfile(path):
        raise DivergenceError(f"The recording {path} is truncated. Copy it again, or record again.")
    archive = OpenFile(path, zipfile.ZipFile)
    manifest = json.loads(archive.get().read(MANIFEST))
    if manifest["format"] != FORMAT or manifest["version"] > VERSION:
        raise DivergenceError(f"{path} is in a format that this release lacks. Upgrade divergence.")
    if manifest["model"] != digest(model):
        raise DivergenceError(
            f"The recording {path} is of another model: its nodes or its weights differ. Pass the "
            "model that was recorded with it, and the other one as the other side."
        )
    values, untouched = (
        {
            name: partial(_value, archive, f"{part}/{at}.pb")
            for at, name in enumerate(manifest[part])
        }
        for part in ("values", "untouched")
    )
    precision, notes = read_precision(manifest["precision"]), tuple(manifest["notes"])
    return Recorded(values, untouched, True, precision, manifest["origin"], notes)


def _value(archive: OpenFile, entry: str) -> Array:
    with reading(archive.path):
        return tensor_to_array(onnx.TensorProto.FromString(archive.get().read(entry)), archive.path)
