"""The remedies that are settings of the subject's backend. Several causes offer each."""

from divergence.backends.backend import Backend, Switch
from divergence.causes.case import Case
from divergence.causes.cause import Remedy
from divergence.dialect import disabled_optimizers
from divergence.search.finding import Kind

_LISTED = 32  # nodes, past which one line with all their names would fill the screen


def switching(case: Case, switch: Switch, leaves: float = 0.0) -> Remedy:
    """Return the remedy that is one of the backend's switches."""
    how = case.graph_backend.how_to(switch) + case.for_reference
    return Remedy(how, setting=lambda backend: backend.switched(switch) or backend, leaves=leaves)


def without_passes(case: Case) -> Remedy:
    """Return the remedy that disables the passes behind a suspect, or else the whole optimiser."""
    named, impacts = case.result.passes, case.result.impacts
    if not named.get(case.region):
        return switching(case, "no optimizer")
    # The line to paste should resolve the model, not just this pattern.
    names: list[str] = []
    for finding in impacts:
        if impacts[finding].matters or finding is case.finding:
            names += [each for each in named.get(finding.region, ()) if each not in names]
    how = f"pass {disabled_optimizers(names)}{case.for_reference}"
    return Remedy(how, setting=lambda backend: backend.without_passes(names))


def keep_on_cpu(case: Case) -> tuple[Remedy, ...]:
    """Return the remedy that moves the suspect to the CPU, if one line of options can do that."""
    graph, impacts = case.search.graphs[1], case.result.impacts
    # A session takes one such entry, so the line to paste must name every suspect.
    faults = [f for f in impacts if impacts[f].matters and f.local.kind is not Kind.AMPLIFIES]
    together = faults if case.finding in faults else [case.finding]
    nodes = graph.without_constants(node for each in together for node in each.region.nodes)
    names = list(dict.fromkeys(graph.ops[node.index].name for node in nodes))
    can_be_named = all(names) and len(names) <= _LISTED
    moved = graph.backend.keeping_on_cpu(names, graph.model) if can_be_named else None
    if not moved:
        return ()

    def setting(backend: Backend) -> Backend:
        return (backend.keeping_on_cpu(names, graph.model) or (backend,))[0]

    them = "it" if len(together) == 1 else f"these {len(together)} suspects"
    words = f"keep {them} on the CPU with {moved[1]}"
    gist = "keep it on the CPU"
    return (Remedy(words, setting=setting, gist=gist, moved_to_cpu=frozenset(names)),)
