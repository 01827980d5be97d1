"""Checks that a remedy took effect: that the whole model's nodes run where it says they do."""

from collections.abc import Mapping, Sequence

from divergence.backends.backend import try_loading
from divergence.causes.cause import Remedy
from divergence.comparison.variants import GraphVariant


class MisplacedError(Exception):
    """A remedy's nodes ran elsewhere, so that run shows neither that it helps nor that it fails."""


def check_placement(
    remedies: Sequence[Remedy], side: GraphVariant, placement: Mapping[str, bool] | None
) -> None:
    """Raise MisplacedError unless the nodes run where the remedies say that they do.

    `placement` tells whether each node is on the device, with the remedies applied to `side`.
    """
    on_cpu = {name for name, is_on_device in (placement or {}).items() if not is_on_device}
    if left := on_cpu.intersection(name for remedy in remedies for name in remedy.on_device):
        raise MisplacedError(f"the device did not take {sorted(left)}")
    named = {name for remedy in remedies for name in remedy.moved_to_cpu}
    if not named:
        return
    # A node that is not listed has been fused with another, or replaced by a patch.
    if placement is None or any(placement.get(name) for name in named):
        raise MisplacedError(f"{sorted(named)} did not all move to the CPU")
    others = on_cpu - named
    if others and (before := side.backend.placement(try_loading(side.model, side.backend))):
        others = {name for name in others if before.get(name, True)}
        if others.intersection(node.name for node in side.model.nodes):
            raise MisplacedError(f"{sorted(others)} moved to the CPU too")
    if not others and named.isdisjoint(on_cpu):
        raise MisplacedError("no node moved to the CPU")
