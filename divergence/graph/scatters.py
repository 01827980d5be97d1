"""Where a scatter writes. If it writes twice to one place, the spec lets either update win."""

from typing import Any

import numpy as np

from divergence.graph.dataflow import Node
from divergence.numerics.compare import agree
from divergence.numerics.dtypes import Array


def overwrites(node: Node) -> bool:
    """Tell whether a node is a scatter that has no reduction to combine its updates with."""
    is_scatter = node.op_type in ("ScatterND", "ScatterElements")
    return is_scatter and node.attributes.get("reduction", b"none") == b"none"


def places_written(node: Node, indices: Array) -> tuple[Any, ...]:
    """Return the numpy index into a scatter's data that lines up with its updates."""
    if node.op_type == "ScatterND":
        return tuple(np.moveaxis(indices, -1, 0))
    places: list[Any] = list(np.indices(indices.shape, sparse=True))
    places[node.attributes.get("axis", 0)] = indices
    return tuple(places)


def updates_collide(node: Node, values: dict[str, Any]) -> bool:
    """Tell whether a scatter writes different updates to one place, so that their order counts."""
    data, indices, updates = (values[name] for name in node.proto.input)
    places, written = places_written(node, indices), np.empty_like(data)
    written[places] = updates
    return not agree(updates, written[places])
