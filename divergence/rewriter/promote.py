"""Makes inner values into outputs."""

import difflib
import shlex
from collections.abc import Iterable, Sequence

import onnx

from divergence.dialect import either
from divergence.errors import DivergenceError
from divergence.graph.model import Model
from divergence.program.program import Op

_SUGGESTED = 8  # values; each round of recording then leaves a ninth of the nodes


def promote(model: Model, names: Iterable[str] | None = None) -> Model:
    """Append values to the graph's outputs, and change nothing else."""
    made = [name for node in model.nodes for name in node.outputs]
    wanted = made if names is None else [names] if isinstance(names, str) else list(names)
    known = {*made, *model.initializers, *(value.name for value in model.inputs)}
    skeleton = onnx.ModelProto()
    skeleton.CopyFrom(model.skeleton)
    present = set(model.outputs)
    for name in wanted:
        if name not in known:
            close = difflib.get_close_matches(str(name), made)
            raise DivergenceError(
                f"The main graph has no value {name!r}. Pass the names of node outputs"
                + (f", such as {close}." if close else "; those in subgraphs cannot be promoted.")
            )
        if name not in present:
            present.add(name)
            skeleton.graph.output.append(_typed(model, name))
    return Model(skeleton, model.weights)


def with_typed_outputs(model: Model) -> Model:
    """Declare the types of a part's outputs. Only ONNX Runtime accepts untyped outputs."""
    skeleton = onnx.ModelProto()
    skeleton.CopyFrom(model.skeleton)
    for output in (each for each in skeleton.graph.output if not each.type.WhichOneof("value")):
        output.CopyFrom(_typed(model, output.name))
    return Model(skeleton, model.weights)


def _typed(model: Model, name: str) -> onnx.ValueInfoProto:
    if (tensor := model.initializers.get(name)) is not None:
        return onnx.helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
    # With no type, a runtime infers one; a guessed type would make it refuse the model.
    return model.types.get(name, onnx.ValueInfoProto(name=name))


def spread_over(nodes: Sequence[Op], count: int) -> list[str]:
    """Return the results of a few nodes that cut a stretch into about equal pieces."""
    positions = {len(nodes) * (at + 1) // (count + 1) - 1 for at in range(count)}
    return [nodes[at].outputs[0] for at in sorted(positions) if 0 <= at < len(nodes) - 1]


def how_to_promote(nodes: Sequence[Op]) -> str:
    names = spread_over(nodes, _SUGGESTED)
    python = (
        f"Run promote_outputs(model, {names}) there, and record its inputs and all its outputs. "
        "With no names it promotes every value"
    )
    command = (
        "Record some inner values there too, with `divergence record MODEL RECORDING --inputs "
        f"FILE --values {shlex.join(names)}`. Without --values it records every value"
    )
    return f"{either(python, command)}, which finds the node in one go unless a fusion is at fault."
