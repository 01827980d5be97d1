"""Measures how far a 16-bit recurrent op moves when it rounds at every step.

The CPU runs the whole op in float32 and rounds once. A device rounds its state after each step.
"""

from functools import partial

import numpy as np

from divergence.graph.dataflow import Node
from divergence.numerics.compare import Difference, compare, errors, is_close
from divergence.numerics.dtypes import Array, is_float
from divergence.numerics.recurrence import run_stepwise
from divergence.numerics.tolerances import is_narrow
from divergence.safety import attempt
from divergence.search.arithmetic import is_as_far
from divergence.search.finding import Region, Tensors
from divergence.search.state import Search

_OP_TYPES = ("LSTM", "GRU", "RNN")
_RANK_OF_EVERY_STEP = 4  # step, direction, batch, channel


def is_step_rounding(search: Search, region: Region, tensors: Tensors, seen: Difference) -> bool:
    """Tell whether rounding at every step of a 16-bit recurrent op explains a region's error."""
    nodes = [n for n in region.nodes if isinstance(n, Node) and n.op_type in _OP_TYPES]
    measured = (attempt(partial(_moved, search, region, tensors, node)) for node in nodes)
    return any(is_as_far(seen, each) for each in measured if each)


def is_off_from_the_start(region: Region, tensors: Tensors, tolerance: float) -> bool:
    """Tell whether a recurrent op is wrong in its first step, before anything could add up."""
    node = region.node
    is_every_step = isinstance(node, Node) and region.value == node.proto.output[0]
    if node.op_type not in _OP_TYPES or not is_every_step:
        return False
    shapes = {np.shape(tensors.expected), np.shape(tensors.actual)}
    if len(shapes) > 1 or np.ndim(tensors.expected) != _RANK_OF_EVERY_STEP:
        return False
    ends = errors(tensors.expected, tensors.actual)[[0, -1]]  # it may run either way
    return bool((ends.max(axis=(2, 3), initial=0).min(axis=0) > tolerance).any())


def _moved(search: Search, region: Region, tensors: Tensors, node: Node) -> Difference | None:
    """Return the error from rounding at every step, or None if that cannot be simulated."""
    # In one graph the subject may be a recording, which cannot be run.
    program = search.baseline if region.ops is region.nodes else search.subject
    values = {n: program.result(region.nodes, tensors.subject_inputs, n) for n in node.inputs}
    x = values[node.inputs[0]]
    if not (is_float(x) and is_narrow(x.dtype)):
        return None

    def rounded(value: Array) -> Array:
        return value.astype(x.dtype).astype(np.float32)

    inputs = [values.get(name) for name in node.proto.input]
    name = region.value if region.value in node.outputs else node.outputs[0]
    at = list(node.proto.output).index(name)
    exact = run_stepwise(node.op_type, node.attributes, inputs, np.asarray)[at]
    own = program.run(node, list(values.values()))[node.outputs.index(name)]
    if not is_close(exact, own):
        return None  # it has settings that were not modelled
    return compare(exact, run_stepwise(node.op_type, node.attributes, inputs, rounded)[at])
