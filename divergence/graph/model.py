"""An ONNX model held apart from its weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx

from divergence.errors import cannot_write, refuse_existing
from divergence.graph.dataflow import Node, sorted_nodes
from divergence.graph.weights import OnDisk, Weight, point_at, to_array
from divergence.numerics.dtypes import Array

PROTOBUF_LIMIT = 2**31 - 2**24  # leaves room for the graph beside the weights
_PAGE = 4096


class Model:
    """`skeleton` is a private copy of the graph, in which the large initializers are empty.

    `origin` is the user's own file or bytes. A model that was cut or patched has none.
    """

    def __init__(
        self,
        skeleton: onnx.ModelProto,
        weights: dict[str, Weight],
        origin: Path | bytes | None = None,
    ) -> None:
        self.skeleton = skeleton
        self.origin = origin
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
        return any(node.kind.startswith("Optional") for node in self.nodes)

    @cached_property
    def has_halves(self) -> bool:
        """Tell whether any input, weight or cast brings in a 16-bit float."""
        types = {value.type.tensor_type.elem_type for value in self.inputs}
        types.update(tensor.data_type for tensor in self.initializers.values())
        types.update(
            a.i for node in self.nodes if node.kind == "Cast" for a in node.proto.attribute
        )
        return not types.isdisjoint((onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16))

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

    def for_runtime(self, scratch: Callable[[], Path]) -> tuple[bytes, Path | None]:
        """Serialise the model; also return the folder that its external data is relative to.

        Weights on disk are pointed at where they lie, even inside the .onnx file, so that no
        session costs another copy of them. Past protobuf's limit, the others go to `scratch`.
        """
        on_disk = {name: w for name, w in self.weights.items() if isinstance(w, OnDisk)}
        folder = next((weight.file.parent for weight in on_disk.values()), None)
        on_disk = {name: w for name, w in on_disk.items() if w.file.parent == folder}
        rest = self.weights.keys() - on_disk.keys()
        if self._bytes(rest) > PROTOBUF_LIMIT:
            folder = scratch()
            return _named_once(self._with_data_file(folder / "weights")).SerializeToString(), folder
        for weight in {weight.file: weight for weight in on_disk.values()}.values():
            weight.check()
        proto = _named_once(self._filled(rest))
        for tensor in proto.graph.initializer:
            if place := on_disk.get(tensor.name):
                point_at(tensor, place.file.name, place.offset, place.length)
        return proto.SerializeToString(), folder

    def save(self, path: Path) -> None:
        """Write the model to a new file, with `<path>.data` beside it if it is too big for one."""
        large = self._bytes(self.weights) > PROTOBUF_LIMIT
        files = [path, path.with_name(path.name + ".data")] if large else [path]
        for file in files:
            refuse_existing(file)
        try:
            proto = self._with_data_file(files[1]) if large else self.proto()
            path.write_bytes(proto.SerializeToString())
        except BaseException as error:
            for file in files:
                file.unlink(missing_ok=True)
            if isinstance(error, OSError):
                raise cannot_write(path, error) from error
            raise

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
    """ONNX Runtime refuses a graph in which two nodes share a name."""
    seen = set()
    for at, node in enumerate(proto.graph.node):
        if node.name and node.name in seen:
            node.name = f"{node.name}#{at}"
        seen.add(node.name)
    return proto
