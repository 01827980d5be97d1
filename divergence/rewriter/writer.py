"""Writes a few new nodes, in the way that a model's opset spells them."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper

from divergence.graph.arrays import element_type_of, tensor_of
from divergence.rewriter.patch import with_attributes

END = np.iinfo(np.int64).max  # of an axis, in a Slice


class Writer:
    """Each method adds nodes, and returns the name of their result. All names have the prefix."""

    def __init__(self, prefix: str, opset: int) -> None:
        self.prefix, self.opset = prefix, opset
        self.nodes: list[onnx.NodeProto] = []

    def add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self.prefix}{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def copy(self, node: onnx.NodeProto, inputs: Sequence[str], **changes: Any) -> list[str]:
        """Add a node again, on other inputs. An attribute that is changed to None is left out."""
        new, name = deepcopy(node), f"{self.prefix}{node.op_type}_{len(self.nodes)}"
        new.name, new.input[:] = name, inputs
        new.output[:] = [old and f"{name}_{at}" for at, old in enumerate(node.output)]
        self.nodes += with_attributes(changes)(new)
        return list(new.output)

    def constant(self, value: Any, dtype: DTypeLike = np.int64) -> str:
        return self.add("Constant", value=tensor_of(np.asarray(value, dtype)))

    def cast(self, x: str, dtype: DTypeLike) -> str:
        return self.add("Cast", x, to=element_type_of(np.dtype(dtype)))

    def filled(self, shape: str, value: float, dtype: DTypeLike) -> str:
        return self.add("ConstantOfShape", shape, value=tensor_of(np.full(1, value, dtype)))

    def lengths(self, x: str, axes: Sequence[int]) -> str:
        """Return the sizes of some axes of a tensor, as they are when the model runs."""
        return self.add("Gather", self.add("Shape", x), self.constant(axes))

    def along(self, op_type: str, x: str, axes: Sequence[int], **attributes: Any) -> str:
        """Add a reduction, a Squeeze or an Unsqueeze. Later opsets take the axes as an input."""
        if "axes" in onnx.defs.get_schema(op_type, self.opset).attributes:
            return self.add(op_type, x, axes=list(axes), **attributes)
        return self.add(op_type, x, self.constant(axes), **attributes)

    def slice(self, x: str, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int]) -> str:
        return self.add("Slice", x, *map(self.constant, (starts, ends, axes)))

    def swapped(self, x: str, rank: int, axis: int, other: int = -1) -> str:
        """Exchange two axes. Doing it again puts them back."""
        order = list(range(rank))
        order[axis], order[other] = order[other], order[axis]
        return self.add("Transpose", x, perm=order)
