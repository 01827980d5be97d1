"""`translation`: two files hold the same node, and their opsets give it another meaning."""

from onnx import defs

from divergence.causes.case import Case
from divergence.causes.cause import TWO_PROGRAMS, Diagnosis, Need, cause
from divergence.causes.messages import Evidence
from divergence.graph.dataflow import Node
from divergence.graph.model import Model
from divergence.program.program import boundary

_TWO_FILES = Need(lambda case: case.graph and case.baseline.can_be_cut, "a side is no graph")


@cause(TWO_PROGRAMS, _TWO_FILES)
def opset(case: Case) -> Diagnosis | None:
    baseline, subject = case.search.graphs
    versions = {
        node: [_version(each.model, node) for each in (baseline, subject)] for node in case.nodes
    }
    changed = [node for node, (theirs, ours) in versions.items() if theirs != ours]
    if not changed:
        return None
    # The baseline's program loads whatever nodes it is given under its own opsets.
    inputs = {name: case.subject_value(name) for name in boundary(case.nodes)}
    if not case.agrees(
        baseline.with_nodes(case.nodes).result(case.nodes, inputs, case.region.value)
    ):
        return None
    node = case.region.node if case.region.node in changed else changed[0]
    theirs, ours = (each.model.opset(changed[0].proto.domain) for each in (baseline, subject))
    template = (
        "{op} means something else in opset {ours}, which {subject} declares, than in {baseline}'s "
        "opset {theirs}. Under that opset the same node agrees."
    )
    advice = (
        "Change the opset with onnx.version_converter.convert_version, which rewrites such nodes."
    )
    words = Evidence(template, op=node.op_type, ours=ours, theirs=theirs)
    return Diagnosis("translation", words, advice=advice, node=node)


def _version(model: Model, node: Node) -> int | None:
    """Return the opset in which a node's op last changed."""
    domain = node.proto.domain
    try:
        return defs.get_schema(node.op_type, model.opset(domain), domain).since_version
    except defs.SchemaError:
        return None
