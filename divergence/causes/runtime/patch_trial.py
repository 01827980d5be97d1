"""Tries another way to write a node, on that node cut out of the model.

It cures the fault only if all of these hold:

1. On the baseline it gives what the node gives, on these inputs and on others.
2. On the subject it gives the same.
3. The subject's device takes every new node that handles the data.
"""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum

from divergence.causes.case import Case
from divergence.causes.other_values import is_usable, other_inputs
from divergence.numerics.compare import Failure, compare
from divergence.numerics.dtypes import is_float
from divergence.numerics.tolerances import MUCH_OF, NOISE_MARGIN, accumulated_rounding
from divergence.rewriter.equivalents.site import Replacement
from divergence.search.local_error import run_perturbed
from divergence.search.specimen import Specimen
from divergence.search.state import Search


class Outcome(Enum):
    CURES = "cures it"
    DIFFERS = "went wrong too"
    ON_THE_CPU = "ran on the CPU"
    NOT_THE_SAME = "gave another result on the reference"
    CANNOT_RUN = "could not run"


def cut_out(case: Case) -> Specimen:
    """Cut a finding's nodes out as a specimen, with a wider tolerance if they magnify rounding.

    Equivalent ops round differently, and that difference is magnified as much.
    """
    specimen = Specimen.of(case.search, case.finding)
    local, tensors = specimen.local, case.tensors
    if local.difference.kind != "values" or not is_float(tensors.expected):
        return specimen
    moved = run_perturbed(case.search, case.region, tensors)
    noise = compare(tensors.expected, moved, by_parts=local.by_parts).error
    allowed = min(NOISE_MARGIN * noise, local.difference.share(MUCH_OF), accumulated_rounding(0.0))
    return replace(specimen, local=replace(local, tolerance=max(local.tolerance, allowed)))


def try_patch(case: Case, specimen: Specimen, replacements: Sequence[Replacement]) -> Outcome:
    patched = specimen.edited({each.node: each.edit for each in replacements})
    if not patched.is_valid:
        return Outcome.CANNOT_RUN
    if not _computes_the_same(case, specimen, patched):
        return Outcome.NOT_THE_SAME
    is_right = specimen.are_alike(specimen.expected, patched.actual)
    if isinstance(patched.actual[0], Failure):
        return Outcome.DIFFERS
    new = {node.name for each in replacements for node in each.nodes}
    on_shapes = new - working_nodes(case.search, replacements)
    old = {node.label for node in case.nodes}
    if not (on_shapes | old).issuperset(patched.left_to_cpu):
        return Outcome.ON_THE_CPU
    return Outcome.CURES if is_right else Outcome.DIFFERS


def _computes_the_same(case: Case, specimen: Specimen, patched: Specimen) -> bool:
    """Compare both on the baseline, also on the first other inputs that the node takes."""
    if not specimen.are_alike(specimen.expected, patched.expected):
        return False
    for inputs in other_inputs(case):
        changes = {name: value for name, value in inputs.subject.items() if name in specimen.feeds}
        other = specimen.fed(changes)
        if other.is_valid and all(map(is_usable, other.expected)):
            return specimen.are_alike(other.expected, patched.fed(changes).expected)
    return True


def working_nodes(search: Search, replacements: Sequence[Replacement]) -> set[str]:
    """Return the names of the new nodes that handle the input's data."""
    data, found = set(search.subject.input_dependent), set[str]()
    for each in replacements:
        found |= each.working_on(data)
        data.update(name for node in each.nodes if node.name in found for name in node.output)
    return found
