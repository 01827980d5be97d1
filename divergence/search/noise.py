"""Measures how far rounding moves this model's outputs, and where it is magnified.

No fixed tolerance can say that: a deep or ill-conditioned model grows one ulp a millionfold.
"""

from functools import partial
from typing import Any

import numpy as np

from divergence.comparison.agreement import Agreement
from divergence.numerics.compare import compare
from divergence.numerics.dtypes import Array, epsilon, is_whole
from divergence.numerics.handle import Handle, holds_floats, on_host
from divergence.numerics.tolerances import NOISE_MARGIN, perturb_one_ulp, random_signs, ulp_of
from divergence.numerics.values import scale_of
from divergence.program.evaluator import Evaluator
from divergence.program.op_types import CHOOSING, FOURIER, GATED, LAYOUT, RECURRENT, SATURATING
from divergence.progress import log, tracker
from divergence.search.drift import Drift
from divergence.search.finding import Finding, Kind, LocalError
from divergence.search.state import Search

_ULPS = 4  # a healthy op is off by a few
_ULPS_OF_ONE = dict.fromkeys(SATURATING, 1) | dict.fromkeys(GATED, _ULPS)


def measure_noise(search: Search, tolerance: float) -> Agreement:
    """Compare the baseline's outputs with those of a run in which each result is perturbed."""
    tracker().begin("Measuring rounding")
    names = search.baseline.outputs
    clean, noisy = search.values.many(names), _noisy(search, tolerance).many(names)
    noise = Agreement(
        [clean[n] for n in names], [noisy[n] for n in names], search.acceptance.default
    )
    log.debug("rounding alone moves the outputs by %.1e", noise.error)
    return noise


def explains(noise: Agreement | None, seen: Agreement) -> bool:
    """Tell whether the measured rounding noise is large enough to account for an error."""
    return noise is not None and seen.error <= NOISE_MARGIN * noise.error


def find_magnifier(search: Search, tolerance: float) -> Finding | None:
    """Return the region that multiplies the rounding in its inputs most."""
    baseline, noisy = search.baseline, _noisy(search, tolerance)
    paired = {
        pair.target: name
        for name, pair in reversed(search.pairs.items())
        if name in search.subject.producer
    }
    drift, least = Drift(search), _ULPS * ulp_of(tolerance)
    best, most = None, 0.0
    for op in baseline.live:
        for target, value in noisy.advance(op).items():
            if drift.note(target, search.values.handle(target), value) and target in paired:
                region = search.region(paired[target], target)
                gain = drift.gain(region, least)
                if gain > most:
                    best, most = region, gain
    if best is None:
        return None
    tensors = search.run_region(best)
    seen = compare(tensors.expected, tensors.actual)
    return Finding(best, LocalError(seen, tolerance, Kind.AMPLIFIES, most), tensors)


def _noisy(search: Search, tolerance: float) -> Evaluator:
    """Return a run of the baseline in which each result is perturbed.

    A result moves by a few ulps, or by as much as the subject's own was seen to be off.
    """
    program, producer = search.baseline, search.subject.producer
    errors = {
        pair.target: search.local_errors.get(producer[n], 0.0)
        for n, pair in search.pairs.items()
        if n in producer
    }
    # A recurrent op that is no finding may be past the tolerance, by the rounding of its steps.
    recurrent = {op for op in search.subject.ops if op.op_type in RECURRENT} - search.faulty_nodes
    stepwise = {pair.target for n, pair in search.pairs.items() if producer.get(n) in recurrent}

    def perturb(name: str, value: Any) -> Any:
        op = program.producer.get(name)
        has_floats = holds_floats(value) and value.size
        if not has_floats or (op and (op.op_type in LAYOUT or op.op_type in CHOOSING)):
            return value
        seen = errors.get(name, 0.0)
        is_rounding = seen <= tolerance or name in stepwise
        size = max(_ULPS * ulp_of(0.0), ulp_of(tolerance), seen if is_rounding else 0.0)
        if op and op.op_type in FOURIER:
            return _with_error_of_the_whole(on_host(value), op.index, size)
        if name not in program.input_dependent:
            return value
        if op is None:
            return _moved(value, 0, size)
        return _moved(value, op.index, size, _ULPS_OF_ONE.get(op.op_type, 0))

    pins = {name: partial(perturb, name, value) for name, value in program.feeds.items()}
    drawn = (name for op in program.live if program.draws(op) for name in op.outputs)
    pins |= {name: partial(search.values.handle, name) for name in drawn}
    return Evaluator(program, pins, keep=0, observe=perturb)


def _moved(value: Array | Handle, seed: int, size: float, ulps_of_one: int = 0) -> Array | Handle:
    """Perturb a value by a relative `size`. Whole numbers, such as counts, stay as they are.

    The result of an op such as Sigmoid is also moved by some `ulps_of_one`, however small it is.
    """
    if isinstance(value, Handle):
        ulp = epsilon(value.dtype)
        return value.perturbed(random_signs(value.size, seed), max(size, ulp), ulp * ulps_of_one)
    moved = perturb_one_ulp(value, seed, size)
    if ulps_of_one:
        moved = moved + ulps_of_one * (perturb_one_ulp(np.ones_like(value), seed) - 1)
    return np.where(is_whole(value), value, moved)


def _with_error_of_the_whole(value: Array, seed: int, size: float) -> Any:
    """Perturb a Fourier transform, each element of which is off by a share of the whole's scale."""
    whole = np.full_like(value, scale_of(value))
    return perturb_one_ulp(value, seed, size) + (perturb_one_ulp(whole, seed, size) - whole)
