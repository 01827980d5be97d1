"""Divides a float model and its narrow version into the layers that can be kept in float.

The rules are those of ONNX Runtime's quantiser and of the float16 converters. So keeping a layer
here gives the same result as telling those tools to exclude its `names`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from divergence.graph.arrays import array_of
from divergence.graph.dataflow import Node, subgraphs
from divergence.program.op_types import MATMUL_LIKE, QDQ, SHAPE_ONLY, quantises
from divergence.rewriter.mixed.links import Graph, find_links

# The quantiser takes these only if their input is quantised already.
_FOLLOWING = frozenset(
    """Relu Clip Reshape Transpose Squeeze Unsqueeze Flatten Resize MaxPool AveragePool Slice Pad
    TopK Gather GatherElements Where""".split()  # noqa: SIM905
)
# In the QDQ format these round their inputs and results. Other ops may only lie between two such.
_ROUNDING = frozenset(
    """MatMul Gemm Conv ConvTranspose Add Mul LeakyRelu Sigmoid GlobalAveragePool Split Concat
    Softmax ArgMax CumSum InstanceNormalization LayerNormalization
    BatchNormalization""".split()  # noqa: SIM905
)
_MERGED = ("Relu", "Clip")  # the quantiser folds these into the previous layer's range
# ONNX Runtime quantises these ops' float weights at load, if their input and result are quantised.
REQUANTISING_PASS, _REQUANTISED = "WeightBiasQuantization", ("Conv", "ConvTranspose", "Gemm")
_LOST = 0.01  # a constant that moves by this part of itself was clamped, and not only rounded


@dataclass(eq=False)
class Layer:
    """Nodes of the float model. `inputs` and `outputs` are their values that have a link.

    `names` are what the quantiser or converter must be told to leave out.
    """

    nodes: list[Node]
    inputs: list[str]
    outputs: list[str]
    names: tuple[str, ...] = ()
    follows: bool = False  # it is narrow only if its input is

    @property
    def position(self) -> int:
        return self.nodes[-1].index


class Layers:
    """The layers of a float model and its narrow version.

    `choices` are the layers that are narrow and could be kept, in the graph's order.
    """

    def __init__(self, wide: Graph, narrow: Graph, pairs: Mapping[str, str]) -> None:
        self.wide, self.narrow = wide, narrow
        self.links = find_links(wide, narrow, pairs)
        self.is_quantised = any(quantises(each.op_type) for each in _nested(narrow.model.nodes))
        self._forms = self._all_forms()
        self._named = {each.name: each for each in _nested(narrow.model.nodes)}
        made: dict[Node, list[str]] = defaultdict(list)
        for name in filter(wide.producer.__contains__, self.links):
            made[wide.producer[name]].append(name)
        layers = (self._layer(last, made[last]) for last in sorted(made, key=lambda n: n.index))
        self._narrow = [layer for layer in layers if layer]
        self.choices = [layer for layer in self._narrow if not layer.follows]
        self.maker = {name: layer for layer in self._narrow for name in layer.outputs}
        self._rounders = self._find_rounders()

    def outcome(self, kept: Collection[Layer]) -> tuple[set[Layer], set[str]]:
        """Return the layers that are float once these are kept, and the values that are rounded."""
        floats, rounded = set(kept), set[str]()
        rounded.update(
            name
            for name, layers in self._rounders.items()
            if not layers or any(not (each.follows or each in floats) for each in layers)
        )
        for layer in (each for each in self._narrow if each.follows):
            sources = [self.maker.get(name) for name in layer.inputs if self.links[name].scaling]
            if rounded.isdisjoint(layer.inputs) and floats.issuperset(filter(None, sources)):
                floats.add(layer)
            else:
                rounded.update(name for name in layer.outputs if self.links[name].rounded)
        return floats, rounded

    def rounders(self, name: str, *, onward: bool = False) -> list[Layer]:
        """Return the layers to keep so that a float value is not quantised.

        With `onward`, nor are the values that are only rearranged from it.
        """
        found, pending = set[Layer](), [name]
        while pending:
            name = pending.pop()
            readers = [each for each in self._narrow if name in each.inputs]
            for layer in {*filter(None, [self.maker.get(name)]), *readers} - found:
                if not layer.follows or onward or name in layer.outputs:
                    found.add(layer)
                    if layer.follows:
                        pending += layer.inputs + layer.outputs if onward else layer.inputs
        return sorted((each for each in found if not each.follows), key=lambda e: e.position)

    def guards(self, layer: Layer, kept: Collection[Layer]) -> list[Layer]:
        """Return the neighbours to keep too, or the runtime would quantise a kept layer again."""
        if not layer.inputs or layer.nodes[0].op_type not in _REQUANTISED:
            return []
        ends = layer.outputs[0], layer.inputs[0]
        if not all(self.links[end].rounded for end in ends):
            return []
        return min(([e for e in self.rounders(end) if e not in kept] for end in ends), key=len)

    def _all_forms(self) -> set[str]:
        forms = {link.root for link in self.links.values()}
        for node in self.narrow.model.nodes:
            if node.op_type in QDQ and node.inputs[0] in forms:
                forms.update(node.outputs)
        return forms.union(*(link.floats for link in self.links.values()))

    def _layer(self, last: Node, outputs: list[str]) -> Layer | None:
        """Return the layer that ends at `last`, or None if both models compute it alike."""
        wide, narrow = self.wide, self.narrow
        maker = narrow.producer.get(self.links[outputs[0]].root)
        if maker is None or last.op_type in SHAPE_ONLY:
            return None
        everything = wide.ancestors(last.outputs, self.links.__contains__)
        nodes = [node for node in everything if not wide.constants.issuperset(node.outputs)]
        inputs = [n for node in nodes for n in node.inputs if n in self.links]
        layer = Layer(nodes, list(dict.fromkeys(inputs)), outputs)
        theirs = narrow.ancestors(maker.outputs, self._forms.__contains__)
        links = (self.links[name] for name in [*inputs, *outputs])
        if not self.is_quantised and any(link.half or link.rounded for link in links):
            layer.names = tuple(n.label for n in everything if n in nodes or self._was_clamped(n))
            return layer
        has_integers = any(quantises(each.op_type) for each in _nested(theirs))
        ends = [self.links[name] for name in outputs]
        reads_table = last.op_type == "Gather" and last.inputs[0] in wide.constants
        if not (has_integers or reads_table) and all(n.op_type in _FOLLOWING for n in nodes):
            layer.follows = True
            return layer if any(link.rounded or link.scaling for link in ends) else None
        if has_integers or any(link.scaling for link in ends) or self._rounds(layer):
            layer.names = tuple(dict.fromkeys(self._quantised_names(everything)))
            return layer
        return None

    def _rounds(self, layer: Layer) -> bool:
        """Tell whether a layer with no weights is one that the QDQ quantiser took."""
        is_known = any(node.op_type in _ROUNDING for node in layer.nodes)
        gives_indices = layer.nodes[-1].op_type == "ArgMax"
        ends = layer.inputs if gives_indices else layer.inputs + layer.outputs
        return is_known and all(self.links[name].rounded for name in ends)

    def _find_rounders(self) -> dict[str, list[Layer]]:
        """Return, for each value of the QDQ format, the layers that have it rounded."""
        found: dict[str, list[Layer]] = {n: [] for n, link in self.links.items() if link.rounded}
        for layer in self._narrow:
            for name in layer.outputs if layer.follows else layer.outputs + layer.inputs:
                found.get(name, []).append(layer)
        return found

    def _quantised_names(self, nodes: list[Node]) -> Iterator[str]:
        changed = [each for each in _nested(nodes) if self._was_quantised(each)]
        leading = [each for each in changed if each.op_type in (*MATMUL_LIKE, "Gather")]
        for node in leading or changed[-1:]:
            # The dynamic quantiser first turns a Gemm into a MatMul, and knows only that name.
            as_matmul = f"{node.name}_MatMul"
            is_split = not self._named.keys().isdisjoint((as_matmul, f"{as_matmul}_quant"))
            label = node.name or nodes[-1].label
            yield as_matmul if node.op_type == "Gemm" and is_split else label

    def _was_quantised(self, node: onnx.NodeProto) -> bool:
        theirs = self._named.get(node.name) if node.name else None
        if theirs is not None and (theirs.op_type, theirs.input) == (node.op_type, node.input):
            return False
        return node.op_type not in (*_MERGED, "Constant")

    def _was_clamped(self, node: Node) -> bool:
        """Tell whether conversion to 16 bits clamped a Constant, rather than only rounding it.

        A converter spares a blocked node's weights, but not the Constants that it reads.
        """
        theirs = self._named.get(node.name)
        if (
            node.op_type != "Constant"
            or theirs is None
            or not node.proto.attribute[0].HasField("t")
        ):
            return False
        a, b = (array_of(each.attribute[0].t) for each in (node.proto, theirs))
        return a.dtype != b.dtype and not np.allclose(b.astype(a.dtype), a, _LOST, 0)


def _nested(nodes: Iterable[Node]) -> Iterator[onnx.NodeProto]:
    """Yield nodes, and those in their subgraphs."""
    pending = [node.proto for node in nodes]
    for proto in pending:
        yield proto
        pending += [inner for _, graph in subgraphs(proto) for inner in graph.node]
