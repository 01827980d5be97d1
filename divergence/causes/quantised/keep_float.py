"""The remedy for too few bits: the model as it would be with some nodes left in float."""

from collections.abc import Iterable, Sequence

from divergence.causes.case import Case, once_per_search
from divergence.causes.cause import Remedy
from divergence.dialect import planning
from divergence.numerics.values import peak
from divergence.program.op_types import MATMUL_LIKE
from divergence.rewriter.mixed.layers import Layer, Layers
from divergence.rewriter.mixed.links import Graph, pairs_by_name
from divergence.rewriter.mixed.mixer import Mixer, names_of
from divergence.rewriter.patch import Patch

_MOST_LAYERS = 48  # keeping more would no longer be a fix for one place


def keep_unquantised(case: Case, rounded: Sequence[str], *, with_own: bool) -> Remedy | None:
    """Return the remedy that keeps in float the layers which quantise the `rounded` values.

    The region's own layers are kept too if `with_own` is set, or if there are no others.
    """
    if (layers := _layers(case)) is None:
        return None
    kept = [each for name in rounded for each in layers.rounders(name, onward=True)]
    if with_own or not kept:
        for layer in _own(case, layers):
            kept += [layer, *layers.guards(layer, [layer, *kept])]
    return _remedy(layers, kept)


def keep_in_float32(case: Case, largest: float) -> Remedy | None:
    """Return the remedy that keeps the region in float32, and later layers until values fit."""
    if (layers := _layers(case)) is None:
        return None
    kept = _own(case, layers)
    for layer in kept:
        if len(kept) > _MOST_LAYERS:
            return None
        too_large = {name for name in layer.outputs if peak(case.search.values.get(name)) > largest}
        kept += [e for e in layers.choices if e not in kept and too_large.intersection(e.inputs)]
    return _remedy(layers, kept)


def unchecked_advice(case: Case) -> str:
    """Advise which nodes to keep in float, where no patch can be tried.

    Without the float file, only the quantiser's own naming tells what a node was called.
    """
    names = [
        node.name.removesuffix("_quant").removesuffix("_Q4").removesuffix("_Q8")
        for node in case.nodes
        if node.name and node.op_type in MATMUL_LIKE
    ]
    keep = f"Keep it in float, with nodes_to_exclude={names}." if names else "Keep it in float."
    return f"{keep} {planning()} on the float file finds all the nodes to keep."


def _layers(case: Case) -> Layers | None:
    """Return the layers that can be swapped: only between two graphs, and outside subgraphs."""
    is_nested = len(case.region.node.path) > 1
    return _all_layers(case) if case.baseline.can_be_cut and case.graph and not is_nested else None


@once_per_search
def _all_layers(case: Case) -> Layers:
    baseline, subject = case.search.graphs
    wide, narrow = Graph(baseline.model), Graph(subject.model)
    by_value = case.search.pairs_in_shape()
    ends = {name: by_value[name] for name in (*subject.feeds, *subject.outputs) if name in by_value}
    return Layers(wide, narrow, (pairs_by_name(wide, narrow) or by_value) | ends)


def _own(case: Case, layers: Layers) -> list[Layer]:
    paths = {op.path for op in case.region.ops}  # a search that opened a subgraph holds copies
    return [layer for layer in layers.choices if any(node.path in paths for node in layer.nodes)]


def _remedy(layers: Layers, kept: Iterable[Layer]) -> Remedy | None:
    chosen = sorted(set(kept), key=lambda each: each.position)
    if not chosen or len(chosen) > _MOST_LAYERS:
        return None
    names = list(names_of(chosen))
    how = f"nodes_to_exclude={names}" if layers.is_quantised else f"node_block_list={names}"
    patch = Patch(whole=lambda: Mixer(layers).model(chosen))
    return Remedy(f"keep it in float, with {how}", patch, is_general=True)
