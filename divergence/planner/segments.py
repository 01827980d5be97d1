"""Runs mixed models in segments, and reloads and reruns only what differs from the last."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from divergence.backends.backend import Runner
from divergence.graph.dataflow import Node
from divergence.graph.model import Model
from divergence.numerics.values import size_of
from divergence.program.program import boundary, constant_values
from divergence.progress import tracker
from divergence.rewriter.extract import extract
from divergence.rewriter.mixed.layers import Layer
from divergence.rewriter.mixed.mixer import Mixer

_MOST_SEGMENTS, _FEWEST_LAYERS = 24, 3  # in a segment; each one costs a call on every run
_VARIANTS = 2  # sessions of a segment: the one that the search comes back to, and a trial
_KEPT_BYTES = 512 << 20  # of the values between segments


class Segment(NamedTuple):
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]


class Segments:
    """Cuts mixed models into segments, and caches their sessions and results.

    `load` makes a session of a segment. No cut separates ops that a runtime would fuse.
    """

    def __init__(self, mixer: Mixer, load: Callable[[Model], Runner]) -> None:
        self._mixer, self._load = mixer, load
        places = [layer.position for layer in mixer.layers.choices]
        size = max(_FEWEST_LAYERS, -(-len(places) // _MOST_SEGMENTS))
        self._ends = places[size - 1 : -1 : size]
        self._sessions: list[dict[Segment, Runner]] = [{} for _ in range(len(self._ends) + 1)]
        self._last: dict[int, list[tuple[Segment, dict[str, Any]]]] = {}  # by sample
        self._bytes: dict[int, int] = {}

    def cut(self, kept: Collection[Layer]) -> list[Segment]:
        nodes, outputs = self._mixer.nodes(kept), self._mixer.outputs
        members: list[list[Node]] = [[] for _ in self._sessions]
        for node, homes in self._homes(nodes):
            for at in homes:
                members[at].insert(0, node)
        crossing = {name for each in members for name in boundary(each)}.union(outputs)
        return [
            Segment(tuple(each), tuple(n for node in each for n in node.outputs if n in crossing))
            for each in members
        ]

    def run(self, segments: Sequence[Segment], sample: int, feeds: Mapping[str, Any]) -> list[Any]:
        """Return the model's outputs, or raise RunError."""
        values, last, now = dict(feeds), self._last.pop(sample, []), []
        for at, segment in enumerate(segments):
            if at < len(last) and last[at][0] == segment:
                results = last[at][1]
            else:
                last, results = [], self._run_one(at, segment, values)
            values.update(results)
            now.append((segment, results))
        self._bytes[sample] = size_of(list(values.values()))
        if sum(self._bytes[each] for each in (*self._last, sample)) <= _KEPT_BYTES:
            self._last[sample] = now
        stored, outputs = self._mixer.stored, self._mixer.outputs
        return [values[name] if name in values else stored.array(name) for name in outputs]

    def _homes(self, nodes: list[Node]) -> Iterator[tuple[Node, set[int]]]:
        """Yield each node with the segments that it goes in, last node first.

        A constant or a DequantizeLinear is copied into every segment that reads it.
        """
        stored = self._mixer.stored
        constants = constant_values(nodes, [*stored.initializers, *stored.sparse])
        read_in: dict[str, set[int]] = {}
        for node in reversed(nodes):
            readers = set[int]().union(*(read_in.get(name, ()) for name in node.outputs))
            is_copied = node.op_type == "DequantizeLinear" or constants.issuperset(node.outputs)
            own = bisect_left(self._ends, self._mixer.place(node))
            homes = readers if is_copied and readers else {min([own, *readers])}
            for name in node.inputs:
                read_in.setdefault(name, set()).update(homes)
            yield node, homes

    def _run_one(self, at: int, segment: Segment, values: dict[str, Any]) -> dict[str, Any]:
        tracker().check_time()
        if not segment.outputs:
            return {}
        stored, read, sessions = self._mixer.stored, boundary(segment.nodes), self._sessions[at]
        feeds = {name: values[name] for name in read if not stored.is_stored(name)}
        if (session := sessions.pop(segment, None)) is None:
            protos, weights = (node.proto for node in segment.nodes), filter(stored.is_stored, read)
            session = self._load(
                extract(stored, protos, feeds, segment.outputs, weights, shaped=False)
            )
        sessions[segment] = session
        if len(sessions) > _VARIANTS:
            del sessions[next(iter(sessions))]
        return dict(zip(segment.outputs, session(feeds), strict=True))
