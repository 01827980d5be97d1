"""Finds the nodes that compute in float32, where the other side computes in float64.

No tolerance can tell those from a scalar that an exporter stored as float32, since both cause the
same error. So the types decide, and the error only has to be past float64's rounding.
"""

from dataclasses import replace

import numpy as np

from divergence.numerics.compare import compare
from divergence.numerics.dtypes import is_whole
from divergence.numerics.tolerances import (
    FLOAT32_TOLERANCE,
    FLOAT64_ACCUMULATED,
    accumulated_rounding,
)
from divergence.program.op_types import CASTS, SELECTING
from divergence.program.program import Op, Program
from divergence.search.finding import Finding, Kind, LocalError, Region, representative_op
from divergence.search.state import Search


def add_float32_nodes(search: Search) -> None:
    """Add a finding for each region whose only error is from computing in float32."""
    subject, faulty = search.subject, search.faulty_nodes
    if not any(has_type(subject, name, np.float64) for name in subject.outputs):
        return
    paired = [name for name in search.pairs if name in subject.producer]
    for name in sorted(paired, key=lambda each: subject.producer[each].index):
        region = search.region(name, search.pairs[name].target)
        narrow = float32_ops(subject, region.nodes)
        is_new = faulty.isdisjoint(narrow) and any(_loses_bits(subject, op) for op in narrow)
        if not is_new or not _keeps_to_float64(search.baseline, region):
            continue
        working = [op for op in narrow if op.op_type not in CASTS]
        readers = float32_ops(subject, subject.consumers[name])
        if not working and any(_loses_bits(subject, op) for op in readers):
            continue  # the finding names the node that reads this cast
        tensors = search.run_region(region)
        seen = compare(tensors.expected, tensors.actual, FLOAT64_ACCUMULATED)
        if FLOAT64_ACCUMULATED < seen.error <= accumulated_rounding(FLOAT32_TOLERANCE):
            node = representative_op(subject, working) or narrow[0]
            local = LocalError(seen, FLOAT64_ACCUMULATED, Kind.NARROWS)
            search.add(Finding(replace(region, node=node), local, tensors))
            faulty.update(narrow)


def float32_ops(program: Program, ops: list[Op]) -> list[Op]:
    """Return the ops that work on the input's data, and give float32."""
    return [op for op in program.working(ops) if has_type(program, op.outputs[0], np.float32)]


def has_type(program: Program, name: str, dtype: type) -> bool:
    found = program.fingerprints.get(name)
    return found is not None and found.dtype == dtype


def _loses_bits(program: Program, op: Op) -> bool:
    """Tell whether an op that gives float32 rounds. A mask or a count is exact in it."""
    if op.op_type in SELECTING or is_whole(program.fingerprints[op.outputs[0]].sample).all():
        return False
    return op.op_type not in CASTS or has_type(program, op.inputs[0], np.float64)


def _keeps_to_float64(baseline: Program, region: Region) -> bool:
    rounds_too = any(_loses_bits(baseline, op) for op in float32_ops(baseline, region.ops))
    return has_type(baseline, region.target, np.float64) and not rounds_too
