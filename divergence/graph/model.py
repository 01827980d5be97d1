"""An ONNX model held apart from its weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from onnx.serialization import registry

from divergence.errors import cannot_write
from divergence.files import atomically, refuse_existing
from divergence.graph.arrays import dtype_of
from divergence.graph.dataflow import Node, sorted_nodes, subgraphs
from divergence.graph.weights import InMemory, OnDisk, Weight, point_at, to_array
from divergence.graph.wire import initializer_prefix
from divergence.numerics.dtypes import Array
from divergence.program.op_types import COUNTING, HALF_TYPES
from divergence.program.program import Dataflow, results_of

PROTOBUF_LIMIT = 2**31 - 2**24  # leaves room for the graph beside the weights
_PAGE = 4096

Piece = bytes | Weight  # joined in order, pieces make a serialised model
Axis = tuple[str, int]  # an input's name, and a position in its shape


class Model:
    """An ONNX model whose large weights are read only when they are needed.

    `skeleton` is a private copy of the graph, in which the large initializers are empty. `origin`
    is the user's own file or bytes. A model that was cut or patched has none.
    """

    def __init__(
        self,
        skeleton: onnx.ModelProto,
        weights: dict[str, Weight],
        origin: Path | bytes | None = None,
    ) -> None:
        self.skeleton = skeleton
        self.origin = origin
        self.path = origin if isinstance(origin, Path) else None  # what a report calls it
        self.data_files: set[Path] = set()  # the user's other files that hold it
        graph = skeleton.graph
        self.initializers = {tensor.name: tensor for tensor in graph.initializer}
        self.sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        self.weights = {name: weights[name] for name in self.initializers if name in weights}
        self.inputs = [value for value in graph.input if not self.is_stored(value.name)]
        self.outputs = [value.name for value in graph.output]

    @cached_property
    def nodes(self) -> list[Node]:
        return sorted_nodes(self.skeleton.graph)

    @cached_property
    def types(self) -> dict[str, onnx.ValueInfoProto]:
        """The declared or inferred type of each value that has one."""
        ordered = self.in_order(self._filled(()))
        try:
            graph = onnx.shape_inference.infer_shapes(ordered).graph
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            graph = ordered.graph  # the runtime may know ops that onnx does not
        values = [*graph.value_info, *graph.input, *graph.output]
        return {value.name: value for value in values if value.type.WhichOneof("value")}

    @cached_property
    def has_optionals(self) -> bool:
        return any(node.op_type.startswith("Optional") for node in self.nodes)

    @cached_property
    def has_16bit_floats(self) -> bool:
        """Tell whether any input, weight or cast brings in a 16-bit float."""
        types = {value.type.tensor_type.elem_type for value in self.inputs}
        types.update(tensor.data_type for tensor in self.initializers.values())
        types.update(
            a.i for node in self.nodes if node.op_type == "Cast" for a in node.proto.attribute
        )
        return not types.isdisjoint(HALF_TYPES)

    @cached_property
    def has_loops(self) -> bool:
        """Tell whether a run might never end. Any subgraph or function may hold a Loop."""
        graph = self.skeleton.graph
        return bool(self.skeleton.functions) or any(any(subgraphs(node)) for node in graph.node)

    @cached_property
    def repeats_names(self) -> bool:
        names = [node.name for node in self.skeleton.graph.node if node.name]
        return len(set(names)) < len(names)

    def in_order(self, proto: onnx.ModelProto) -> onnx.ModelProto:
        """Sort the nodes of a copy of this model, as onnx's own tools need them."""
        del proto.graph.node[:]
        proto.graph.node.extend(node.proto for node in self.nodes)
        return proto

    def opset(self, domain: str = "") -> int:
        names = ("", "ai.onnx") if domain in ("", "ai.onnx") else (domain,)
        return next((o.version for o in self.skeleton.opset_import if o.domain in names), 1)

    def is_stored(self, name: str) -> bool:
        return name in self.initializers or name in self.sparse

    def array(self, name: str) -> Array:
        """Read an initializer."""
        if name in self.initializers:
            return to_array(self.initializers[name], self.weights.get(name))
        sparse = self.sparse[name]
        values, indices = to_array(sparse.values, None), to_array(sparse.indices, None)
        dense = np.zeros(sparse.dims, values.dtype)
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)
        dense.flat[flat] = values
        return dense

    def same_as(self, other: Model) -> bool:
        if other is self:
            return True
        return self.skeleton == other.skeleton and all(
            weight is other.weights[name]
            or (isinstance(weight, OnDisk) and weight == other.weights[name])
            or np.array_equal(weight.read(), other.weights[name].read())
            for name, weight in self.weights.items()
        )

    def proto(self) -> onnx.ModelProto:
        """Return a new ModelProto with all its weights in memory."""
        return self._filled(self.weights)

    def for_runtime(
        self, scratch: Callable[[], Path], *, point: bool = True
    ) -> tuple[list[Piece] | Path, Path | None]:
        """Serialise the model; also return the folder that its external data is relative to.

        With `point`, weights on disk are pointed at where they lie, even inside the .onnx file, so
        that no session costs another copy of them. The others are pieces of their own, so that a
        worker is sent each only once. Past protobuf's limit, it all goes to a file in `scratch`.
        """
        on_disk = {name: w for name, w in self.weights.items() if point and isinstance(w, OnDisk)}
        folder = next((weight.file.parent for weight in on_disk.values()), None)
        on_disk = {name: w for name, w in on_disk.items() if w.file.parent == folder}
        if self._bytes(self.weights.keys() - on_disk.keys()) > PROTOBUF_LIMIT:
            path = scratch() / "model.onnx"
            proto = _named_once(self._with_data_file(path.with_name("weights")))
            path.write_bytes(proto.SerializeToString())
            return path, None
        for weight in {weight.file: weight for weight in on_disk.values()}.values():
            weight.check()
        return self._pieces(on_disk), folder

    def for_elsewhere(self) -> tuple[list[Piece], dict[str, Weight]]:
        """Serialise the model for a remote runtime, which cannot read our files.

        Past protobuf's limit, the weights that numpy has a type for are returned apart.
        """
        apart = {
            name: weight
            for name, weight in self.weights.items()
            if dtype_of(self.initializers[name].data_type).isbuiltin == 1
        }
        apart = apart if self._bytes(self.weights) > PROTOBUF_LIMIT else {}
        return self._pieces(
            {n: OnDisk(Path("apart"), 0, w.length, 0) for n, w in apart.items()}
        ), apart

    def _pieces(self, external: Mapping[str, OnDisk]) -> list[Piece]:
        proto, pieces = _named_once(self._filled(())), list[Piece]()
        for at, tensor in reversed(list(enumerate(proto.graph.initializer))):
            if place := external.get(tensor.name):
                point_at(tensor, place.file.name, place.offset, place.length)
            elif held := self.weights.get(tensor.name):
                pieces += [held, initializer_prefix(tensor, held.length)]
                del proto.graph.initializer[at]
        return [proto.SerializeToString(), *reversed(pieces)]

    def save(self, path: Path) -> None:
        """Write the model to a new file, with `<path>.data` beside it if it is too big for one."""
        large = self._bytes(self.weights) > PROTOBUF_LIMIT
        with atomically(path) as draft:
            data = draft.with_name(draft.name + ".data")
            refuse_existing(path)
            if large:
                refuse_existing(path.with_name(data.name))
            form = registry.get_format_from_file_extension(path.suffix.lower()) or "protobuf"
            proto = self._with_data_file(data) if large else self.proto()
            draft.write_bytes(registry.get(form).serialize_proto(proto))

    @property
    def files(self) -> set[Path]:
        """The user's files that hold this model."""
        return self.data_files | ({self.origin} if isinstance(self.origin, Path) else set())

    @property
    def size(self) -> int:
        """The approximate size of its file, in bytes."""
        return self.skeleton.ByteSize() + self._bytes(self.weights)

    def in_memory(self) -> Model:
        """Return a model that outlives changes to its files, unless it is too large for that."""
        if self.size > PROTOBUF_LIMIT:
            return self
        held = {n: InMemory(w.read().data, w.length) for n, w in self.weights.items()}
        return Model(self.skeleton, dict(held))

    def _bytes(self, names: Iterable[str]) -> int:
        return sum(self.weights[name].length for name in names)

    def _filled(self, names: Iterable[str]) -> onnx.ModelProto:
        proto, wanted = onnx.ModelProto(), set(names)
        proto.CopyFrom(self.skeleton)
        for tensor in proto.graph.initializer:
            if tensor.name in wanted:
                tensor.raw_data = self.weights[tensor.name].read().tobytes()
        return proto

    def _with_data_file(self, path: Path) -> onnx.ModelProto:
        proto = self._filled(())
        try:
            with path.open("wb") as file:
                for tensor in proto.graph.initializer:
                    if weight := self.weights.get(tensor.name):
                        file.write(bytes(-file.tell() % _PAGE))
                        point_at(tensor, path.name, file.tell(), weight.length)
                        file.write(weight.read().data)
        except OSError as error:
            raise cannot_write(path, error) from error
        return proto


def _named_once(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Rename nodes in place so that no two share a name, which ONNX Runtime would refuse."""
    seen = set()
    for at, node in enumerate(proto.graph.node):
        if node.name and node.name in seen:
            node.name = f"{node.name}#{at}"
        seen.add(node.name)
    return proto


def open_sized(model: Model) -> set[str]:
    """Return the values whose size depends on the inputs' data, as a detector's boxes do."""
    flow = Dataflow(model.nodes)
    counting = [node for node in model.nodes if node.op_type in COUNTING]
    return set(results_of([*counting, *flow.descendants(results_of(counting))]))


def dynamic_axes(model: Model) -> list[list[Axis]]:
    """Return the inputs' open axes, grouped by the name that says they have one size."""
    groups: dict[str | Axis, list[Axis]] = {}
    for value in model.inputs:
        for at, axis in enumerate(value.type.tensor_type.shape.dim):
            if not axis.HasField("dim_value"):
                groups.setdefault(axis.dim_param or (value.name, at), []).append((value.name, at))
    return list(groups.values())


def axis_name(model: Model, axes: list[Axis]) -> str:
    """Name a group of dynamic axes by the file's name for it, and by its first place."""
    name, at = axes[0]
    value = next(each for each in model.inputs if each.name == name)
    place, label = f"axis {at} of {name!r}", value.type.tensor_type.shape.dim[at].dim_param
    return f"{label!r} ({place})" if label else place
