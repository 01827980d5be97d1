"""`attribute`: a fusion absorbed a scaling, but did not set the attribute that stands for it."""

from functools import cache, partial

from onnx import AttributeProto

from divergence.causes.case import Case
from divergence.causes.cause import A_GRAPH, Need, Proposals, proposes
from divergence.causes.model.attribute import (
    changed_attributes,
    declared_attributes,
    implied_values,
)
from divergence.causes.runner import Edit
from divergence.program.op_types import kind_of
from divergence.program.program import boundary
from divergence.rewriter.patch import edited, with_attributes


def _lacks_a_scaling(case: Case) -> bool:
    kinds = {kind_of(op.op_type) for op in case.baseline.working(case.region.missing)}
    return bool(kinds) and kinds <= {"mul", "div"}


@proposes(A_GRAPH, Need(_lacks_a_scaling, "no scaling is missing"))
def absent_factor(case: Case) -> Proposals:
    """Try the missing scale factor in each unset float attribute of the node before the gap."""
    graph = case.search.graphs[1]
    factors = [each for each in implied_values(case) if isinstance(each, float)]
    for name in [*boundary(case.nodes), case.region.value]:
        maker = graph.producer.get(graph.origin(name))
        if maker is None or not graph.depends_on_input(maker):
            continue
        node, clean = graph.ops[maker.index], cache(case.search.all_clean)
        reshapes = graph.descendants(node.outputs, set(graph.ancestors([name])))
        for attribute in declared_attributes(case, node):
            if attribute.type != AttributeProto.FLOAT or attribute.name in node.attributes:
                continue
            for changes in ({attribute.name: factor} for factor in factors):
                result = graph.run_ops(
                    [edited(node, with_attributes(changes)), *reshapes], clean, [name]
                )
                wording = partial(changed_attributes, case, [node], changes)
                yield Edit(wording, values=result, is_guess=False)
