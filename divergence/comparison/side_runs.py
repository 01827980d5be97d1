"""Runs the user's two sides whole, with at most one of our sessions on a device at a time."""

from __future__ import annotations

import time
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from divergence import budgets
from divergence.backends.backend import Backend, run_model
from divergence.backends.ort.worker.pool import pool
from divergence.backends.probes import check_device
from divergence.backends.side import GraphSide, Loaded
from divergence.comparison.variants import GraphVariant, ModuleVariant, Variant
from divergence.numerics.values import size_of

if TYPE_CHECKING:
    from divergence.pytorch.module import Module

Side: TypeAlias = "GraphSide | Module"


class SideRuns:
    """Runs each side, and decides which sessions stay loaded.

    `fallback` holds the nodes that a provider left to the CPU.
    """

    def __init__(self, sides: tuple[Side, Side]) -> None:
        self._sides = sides
        self._kept: dict[int, tuple[GraphSide, Loaded]] = {}
        self._have_run: set[int] = set()
        self._checked: list[Backend] = []
        self._attached: GraphVariant | None = None  # its results lie in its session's memory
        self.share_device = all(side.on_device for side in sides)
        self.fallback: tuple[str, ...] = ()
        self.notes: list[str] = []
        for side, other in (sides, sides[::-1]):
            if side.is_graph:
                self.notes += side.prepare(other if other.is_graph else None)

    @cached_property
    def without_tf32(self) -> list[Side | None]:
        """Each side with TF32 off, or None if it does not use it."""
        return [side.without_tf32() for side in self._sides]

    def run(self, at: int, given: Any, keep: bool, *, exact: bool = False) -> Variant:
        """Run a side as it is, or if `exact` with TF32 off. With `keep`, its session stays."""
        side = self.without_tf32[at] if exact else None
        return self._run(side or self._sides[at], given, keep)

    def run_both(self, given: tuple[Any, Any], keep: bool) -> tuple[Variant, Variant]:
        """Run both sides. A device goes last, so that the other's time sets its hang timeout."""
        order = (1, 0) if self._sides[0].on_device else (0, 1)
        variants = {at: self.run(at, given[at], keep) for at in order}
        return variants[0], variants[1]

    def add_run_without_tf32(self, at: int, variant: Variant, keep: bool) -> None:
        """Set `variant.without_tf32` to a run with TF32 off, if its side uses TF32."""
        if side := self.without_tf32[at]:
            variant.without_tf32 = self._run(side, variant.given, keep)
            variant.without_tf32.names = variant.names

    def close(self) -> None:
        self._kept.clear()
        pool().flush()

    def make_room(self) -> None:
        """Free the last run's memory. Large outputs are copied out only if more work follows."""
        if self._attached:
            self._attached.detach()
        self._attached = None

    def _run(self, side: Side, given: Any, keep: bool) -> Variant:
        self.make_room()
        start = time.monotonic()
        variant = (
            self._run_graph(side, given, keep) if side.is_graph else ModuleVariant(side, given)
        )
        if not (side.is_graph and side.on_device):
            pool().cpu_seconds = max(pool().cpu_seconds, time.monotonic() - start)
        elif variant.raised and side.backend not in self._checked:
            self._checked.append(side.backend)
            check_device(side.backend)
        return variant

    def _run_graph(self, side: GraphSide, feeds: Any, keep: bool) -> GraphVariant:
        if id(side) not in self._have_run:
            self._have_run.add(id(side))
            side.check_on(feeds)
        loaded = self._kept[id(side)][1] if id(side) in self._kept else self._load(side)
        if keep:  # otherwise it is freed at once, so that two sessions never compete for memory
            self._kept[id(side)] = side, loaded
        results = run_model(side, loaded.runner, feeds)
        self._attached = variant = GraphVariant(side.model, side.backend, feeds, results)
        if size_of(list(results.values())) <= budgets.LARGE_OUTPUT_BYTES:
            self.make_room()
        variant.unlike_rebuilt, variant.twin_results = side.unlike_rebuilt(), loaded.twin_results()
        return variant

    def _load(self, side: GraphSide) -> Loaded:
        if side.on_device:
            self._kept = {key: kept for key, kept in self._kept.items() if not kept[0].on_device}
        loaded = side.load()
        self.fallback = loaded.left_to_cpu or self.fallback
        self.notes += loaded.notes
        return loaded
