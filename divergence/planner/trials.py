"""Scores a mixture of a float model and its narrow version, on the user's samples."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from divergence.backends.backend import Backend, Runner, run_model, try_loading
from divergence.comparison.sample_run import SampleRun
from divergence.comparison.variants import GraphVariant
from divergence.errors import RunError
from divergence.graph.model import Model
from divergence.planner.segments import Segments
from divergence.progress import log
from divergence.rewriter.mixed.layers import Layer
from divergence.rewriter.mixed.mixer import Mixer
from divergence.rewriter.stored_results import with_every_result_stored
from divergence.search.group_testing import Harm

Kept = Collection[Layer]


class Trials:
    """Scores mixed models. Samples are given by their positions in `runs`.

    The CPU runs chains of float16 ops in float32, which hides an overflow that a GPU would have. So
    on the CPU `is_strict` is set, and the result of each op is really rounded.
    """

    def __init__(self, mixer: Mixer, runs: Sequence[SampleRun], candidate: GraphVariant) -> None:
        self.mixer, self.runs, self._candidate = mixer, runs, candidate
        backend, layers = candidate.backend, mixer.layers
        is_cpu = backend.switched("plain cpu") is not None and not backend.on_device
        self.is_strict = is_cpu and any(link.half for link in layers.links.values())
        self._segments: Segments | None = None
        if self.is_strict:
            self._segments = Segments(
                mixer, partial(_load_strictly, backend.switched("unoptimised") or backend)
            )
        elif backend.exposes_values and not (backend.on_device or backend.compiles):
            self._segments = Segments(mixer, partial(backend.load, part=True))
        self._known: dict[tuple[frozenset[Layer], int], float] = {}

    def scores(self, kept: Kept, samples: Sequence[int]) -> list[float]:
        key = frozenset(kept)
        missing = [at for at in samples if (key, at) not in self._known]
        for at, outputs in zip(missing, self._outputs(key, missing), strict=True):
            run = self.runs[at]
            self._known[key, at] = run.acceptance.score(run.reference.outputs, outputs)
        found = [self._known[key, at] for at in samples]
        log.debug("keeping %d layers: %.3g", len(key), fmean(found))
        return found

    def harm(self, kept: Kept, samples: Sequence[int]) -> Harm:
        found = []
        for at, outputs in zip(samples, self._outputs(kept, samples), strict=True):
            run = self.runs[at]
            measures = run.acceptance.smooth, replace(run.acceptance, metric="rms")
            found.append([each.score(run.reference.outputs, outputs) for each in measures])
        return Harm(*map(fmean, zip(*found, strict=True)))

    def on_users_side(self, kept: Kept) -> list[float]:
        """Score the whole mixed model on every sample, loaded as the candidate is."""
        if kept:
            outputs = self._whole(kept, range(len(self.runs)))
        else:
            outputs = (run.candidate.outputs for run in self.runs)
        pairs = zip(self.runs, outputs, strict=True)
        return [run.acceptance.score(run.reference.outputs, each) for run, each in pairs]

    def _outputs(self, kept: Kept, samples: Sequence[int]) -> Iterator[list[Any]]:
        if self._segments and samples:
            try:
                return iter(self._in_segments(self._segments, kept, samples))
            except RunError as error:  # some ops load only where their inputs' shapes are known
                log.debug("a segment failed, so whole models are loaded from now on: %s", error)
                self._segments, self.is_strict = None, False
        return self._whole(kept, samples)

    def _in_segments(self, segments: Segments, kept: Kept, samples: Sequence[int]) -> list[Any]:
        cut, names = segments.cut(kept), self.mixer.outputs
        results = (segments.run(cut, at, self.runs[at].candidate.inputs) for at in samples)
        return [self._compared(dict(zip(names, each, strict=True))) for each in results]

    def _whole(self, kept: Kept, samples: Sequence[int]) -> Iterator[list[Any]]:
        if samples:
            model = self.mixer.model(kept)
            runner = try_loading(model, self._candidate.backend)
            for at in samples:
                yield self._compared(run_model(model, runner, self.runs[at].candidate.inputs))

    def _compared(self, results: Mapping[str, Any]) -> list[Any]:
        return [results[name] for name in self._candidate.names]


def _load_strictly(backend: Backend, model: Model) -> Runner:
    return backend.load(with_every_result_stored(model), part=True)
