"""Turns whatever the user has into a Model, or says why it is not one."""

import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx.serialization import registry

from divergence.errors import DivergenceError, first_line
from divergence.graph.dataflow import subgraphs
from divergence.graph.model import Model
from divergence.graph.weights import InMemory, OnDisk, Weight, copy_without, nominal_bytes
from divergence.graph.wire import SMALL, read_skeleton
from divergence.safety import ignoring_warnings

MAX_NODES = 1_000_000
MAX_NESTING = 24
MAX_TENSOR_BYTES = 2**36

LFS_POINTER = b"version https://git-lfs"
_ORT_FORMAT = b"ORTM"  # the identifier of its flatbuffer
_NOT_ONNX = {
    LFS_POINTER: "a Git LFS pointer, not the model. Run `git lfs pull`",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint. Export the model to ONNX first",
    b"<": "an HTML or XML page, probably from a failed download. Download the model again",
}


def is_model(source: object) -> bool:
    """Tell whether `load_model` takes this. Looks at the class, so as to build no ONNXProgram."""
    kinds = (str, os.PathLike, bytes, bytearray, onnx.ModelProto, Model)
    return isinstance(source, kinds) or hasattr(type(source), "model_proto")


def load_model(source: Any) -> Model:
    """Load a path, bytes, a ModelProto or an ONNXProgram. The source is never changed."""
    if isinstance(source, Model):
        return source
    if not is_model(source):
        raise DivergenceError(
            f"Expected an ONNX model, got {type(source).__name__}. "
            "Pass a path, bytes, an onnx.ModelProto or a torch.onnx.ONNXProgram."
        )
    if isinstance(source, str | os.PathLike):
        return _from_file(Path(source).expanduser().absolute())
    if isinstance(source, bytes | bytearray):
        data = bytes(source)
        skeleton, spans = _parse(data, "The model given as bytes")
        view = memoryview(data)
        weights: dict[str, Weight] = {
            name: InMemory(view[at : at + size], size) for name, (at, size) in spans.items()
        }
        return _finish(skeleton, weights, data)
    return _from_proto(source if isinstance(source, onnx.ModelProto) else source.model_proto)


def _from_file(path: Path) -> Model:
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise DivergenceError(f"{path} {problem}. Pass the path of an .onnx file.")
    status = path.stat()
    if not status.st_size:
        raise DivergenceError(f"{path} is empty. Export or download the model again.")
    text_format = registry.get_format_from_file_extension(path.suffix.lower())
    try:
        if text_format not in (None, "protobuf"):
            return _from_text(path, text_format)
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            skeleton, spans = _parse(data, str(path))
    except OSError as error:
        raise DivergenceError(f"Cannot read {path}: {error}. Check its permissions.") from error
    real = path.resolve()
    weights: dict[str, Weight] = {
        name: OnDisk(real, *span, status.st_mtime_ns) for name, span in spans.items()
    }
    return _finish(skeleton, weights, path)


def _from_text(path: Path, text_format: Any) -> Model:
    data = path.read_bytes()
    if data.startswith(LFS_POINTER):
        raise DivergenceError(f"{path} is {_NOT_ONNX[LFS_POINTER]}.")
    try:
        with ignoring_warnings():  # that one of them is experimental
            text: Any = data.decode("utf-8-sig")
            proto = onnx.load_model_from_string(text, text_format)
    except Exception as error:  # each form's parser has errors of its own
        raise DivergenceError(
            f"{path} is not an ONNX model as {text_format} in UTF-8, which its name says it is: "
            f"{first_line(error, 200).rstrip('.')}. Save it again with onnx.save."
        ) from error
    model = _from_proto(proto, path)
    model.origin = None  # no runtime reads this file
    model.data_files.add(path)
    return model


def _parse(data: Any, what: str) -> tuple[onnx.ModelProto, dict[str, tuple[int, int]]]:
    if data[4:8] == _ORT_FORMAT:
        raise DivergenceError(
            f"{what} is in ORT format, whose nodes cannot be cut out. Pass the .onnx file that it "
            "was converted from. To compare its results with that, pass them as a recording."
        )
    head = data[:64].lstrip(b"\xef\xbb\xbf")
    for signature, problem in _NOT_ONNX.items():
        if head.startswith(signature):
            raise DivergenceError(f"{what} is {problem}.")
    try:
        return read_skeleton(data)
    except (ValueError, IndexError, DecodeError) as error:
        if head.startswith(b"\x08"):  # ir_version, the field that every writer puts first
            problem = f"is truncated, corrupt, or has subgraphs nested over {MAX_NESTING} deep"
        else:
            problem = "is not an ONNX model"
        raise DivergenceError(f"{what} {problem}. Export or download it again.") from error


def _from_proto(proto: onnx.ModelProto, origin: Path | None = None) -> Model:
    skeleton = copy_without(proto, "graph")
    skeleton.graph.CopyFrom(copy_without(proto.graph, "initializer"))
    weights: dict[str, Weight] = {}
    for tensor in proto.graph.initializer:
        if tensor.HasField("raw_data") and (size := _stored_bytes(tensor)) > SMALL:
            weights[tensor.name] = InMemory(tensor, size)
            tensor = copy_without(tensor, "raw_data")
        skeleton.graph.initializer.append(tensor)
    return _finish(skeleton, weights, origin)


def _stored_bytes(tensor: onnx.TensorProto) -> int:
    """Work out the size where possible: asking protobuf for it copies the data."""
    packed = tensor.data_type > onnx.TensorProto.FLOAT8E5M2FNUZ or tensor.data_type < 1
    return len(tensor.raw_data) if packed else nominal_bytes(tensor)


def _finish(
    skeleton: onnx.ModelProto, weights: dict[str, Weight], origin: Path | bytes | None
) -> Model:
    what = origin if isinstance(origin, Path) else "The model"
    if not skeleton.graph.output or not skeleton.opset_import:
        raise DivergenceError(
            f"{what} has no outputs or no opset, so it is empty, truncated or not an ONNX model. "
            "Export it again."
        )
    if len(skeleton.graph.node) > MAX_NODES:
        raise DivergenceError(f"{what} has over {MAX_NODES:,} nodes. Compare a part of it.")
    if not all(isinstance(name, str) for name in _names(skeleton.graph)):  # protobuf gives bytes
        raise DivergenceError(
            f"{what} has a name that is not UTF-8, as ONNX requires. Export it again."
        )
    data_files = set()
    for tensor, is_main in _tensors(skeleton):
        known = tensor.data_type in onnx.helper.get_all_tensor_dtypes()
        if not known or not 0 <= nominal_bytes(tensor) <= MAX_TENSOR_BYTES:
            raise DivergenceError(
                f"Tensor {tensor.name!r} has an unknown type or claims over 64 GiB. "
                "Upgrade onnx if the model is newer than it; otherwise export the model again."
            )
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            weight = external_weight(tensor, origin)
            data_files.add(weight.file)
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
            if is_main and weight.length > SMALL:
                weights[tensor.name] = weight
            else:
                tensor.raw_data = weight.read().tobytes()
    model = Model(skeleton, weights, origin)
    model.data_files = data_files
    model.nodes  # noqa: B018 - sorting is what finds cycles and dangling inputs
    return model


def _names(graph: onnx.GraphProto) -> Iterator[str | bytes]:
    for node in graph.node:
        yield from (node.name, *node.output)
    yield from (value.name for value in graph.input)
    yield from (tensor.name for tensor in graph.initializer)


def _tensors(model: onnx.ModelProto) -> Iterator[tuple[onnx.TensorProto, bool]]:
    """Yield every tensor, and whether it is an initializer of the main graph."""
    yield from ((tensor, True) for tensor in model.graph.initializer)
    pending = [(model.graph.node, 0), *((function.node, 0) for function in model.functions)]
    while pending:
        nodes, depth = pending.pop()
        if depth > MAX_NESTING:
            raise DivergenceError(f"Subgraphs nest over {MAX_NESTING} deep. Flatten the model.")
        for node in nodes:
            yield from ((a.t, False) for a in node.attribute if a.HasField("t"))
            for _, graph in subgraphs(node):
                yield from ((tensor, False) for tensor in graph.initializer)
                pending.append((graph.node, depth + 1))


def external_weight(tensor: onnx.TensorProto, origin: Path | bytes | None) -> OnDisk:
    """Find a tensor's external data, and refuse any that lies outside the model's folder."""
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
