"""The axes of a model's inputs whose sizes are left open."""

from __future__ import annotations

from divergence.graph.model import Model

Axis = tuple[str, int]  # an input's name, and a position in its shape


def dynamic_axes(model: Model) -> list[list[Axis]]:
    """Return the open axes, grouped by the name that says they have one size."""
    groups: dict[str | Axis, list[Axis]] = {}
    for value in model.inputs:
        for at, axis in enumerate(value.type.tensor_type.shape.dim):
            if not axis.HasField("dim_value"):
                groups.setdefault(axis.dim_param or (value.name, at), []).append((value.name, at))
    return list(groups.values())
