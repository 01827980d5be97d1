"""An op as the simpler ops that ONNX defines it by."""

import onnx
from onnx import FunctionProto, defs

from divergence.graph.dataflow import subgraphs
from divergence.rewriter.equivalents.site import Site, form
from divergence.rewriter.extract import type_of
from divergence.rewriter.writer import Writer


@form("write it as the ops that ONNX defines it by")
def function_body(site: Site, writer: Writer) -> list[str] | None:
    node = site.node.proto
    if not defs.has(node.op_type, node.domain):
        return None
    schema = defs.get_schema(node.op_type, site.opset, node.domain)
    body = _body(site, schema)
    if body is None or not body.node or any(any(subgraphs(inner)) for inner in body.node):
        return None
    given = {name: each.default_value for name, each in schema.attributes.items()}
    given |= {each.name: each for each in node.attribute}
    names = {name: site.input(at) for at, name in enumerate(body.input)} | {"": ""}
    for inner in body.node:
        inputs = [names[name] for name in inner.input]
        if inner.op_type == "CastLike" and inputs[1] in site.values:
            results = [writer.cast(inputs[0], site.values[inputs[1]].dtype)]
        else:
            results = writer.copy(_with_attributes_of(inner, given), inputs)
        names.update(zip(inner.output, results, strict=True))
    return [names.get(name, "") for name in body.output]


def _body(site: Site, schema: defs.OpSchema) -> FunctionProto | None:
    """Return the body for the model's opset. One that was written for a later opset often fits."""
    depends = schema.has_context_dependent_function  # type: ignore[attr-defined]
    opsets = schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    opsets = opsets if depends else schema.function_opset_versions  # type: ignore[attr-defined]
    if not opsets:
        return None
    opset = max((each for each in opsets if each <= site.opset), default=min(opsets))
    if not depends:
        return FunctionProto.FromString(schema.get_function_with_opset_version(opset))  # type: ignore[attr-defined]
    types = [type_of(site.values.get(name), shaped=False) for name in site.inputs]
    described = [(each or onnx.TypeProto()).SerializeToString() for each in types]
    build = schema.get_context_dependent_function_with_opset_version  # type: ignore[attr-defined]
    return FunctionProto.FromString(build(opset, site.node.proto.SerializeToString(), described))


def _with_attributes_of(
    inner: onnx.NodeProto, given: dict[str, onnx.AttributeProto]
) -> onnx.NodeProto:
    """Fill in the attributes that a node of the body takes from the op."""
    node = onnx.NodeProto(op_type=inner.op_type, domain=inner.domain, output=inner.output)
    for attribute in inner.attribute:
        source = given[attribute.ref_attr_name] if attribute.ref_attr_name else attribute
        if source.type:
            node.attribute.append(source)
            node.attribute[-1].name = attribute.name
    return node
