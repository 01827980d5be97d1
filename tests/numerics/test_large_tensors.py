"""Tensors of many blocks give what the measure's formula gives on the whole."""

import threading

import numpy as np
import pytest
from graphs import normal

from divergence.numerics import blocks, host_gaps
from divergence.numerics.compare import compare
from divergence.numerics.tolerances import perturb_one_ulp

SHAPE = 24, 50, 60


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 1000)


def uneven(values):
    return values * np.logspace(-4, 2, SHAPE[0], dtype=np.float32)[:, None, None]


def half_zero(values):
    values[: SHAPE[0] // 2] = 0
    return values


FORMS = {"even": np.copy, "uneven": uneven, "half zero": half_zero, "transposed": np.asfortranarray}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("noise", [1e-6, 2e-5, 1e-2])
def test_measure_is_that_of_the_whole(form, noise):
    expected = FORMS[form](normal(*SHAPE))
    actual = np.ascontiguousarray(expected + noise * normal(*SHAPE, seed=1))
    gap, rms = np.abs(expected - actual), np.sqrt(np.mean(np.float64(expected) ** 2))
    ratio = gap / (np.abs(expected) + rms)
    seen = compare(expected, actual, 3e-5)
    figures = ratio.max(), gap.max(), np.sqrt(np.mean(gap**2)) / rms
    assert (seen.error, seen.worst, seen.relative_rms) == pytest.approx(figures, rel=1e-4)
    assert seen.index == np.unravel_index(ratio.argmax(), SHAPE)
    assert seen.count == (ratio > 3e-5).sum()


@pytest.mark.parametrize("at", [(0, 0, 0), (11, 49, 59), (23, 49, 59)])
@pytest.mark.parametrize("fill", [0, -1e4, -np.inf])
def test_one_wrong_element_is_found_anywhere(at, fill):
    expected = normal(*SHAPE)
    expected[5, :20] = fill
    actual = expected.copy()
    actual[at] += 1e-3
    seen = compare(expected, actual)
    assert (seen.index, seen.count) == (at, 1)
    actual[at] = np.nan
    assert compare(expected, actual).kind == "non-finite"


def test_small_slice_keeps_its_own_scale():
    expected = 100 * normal(*SHAPE)
    expected[:, :, 7] /= 1000
    actual = expected.copy()
    actual[20, 3, 7] += 1e-3
    assert compare(expected, actual).count == 0
    assert compare(expected, actual, by_parts=True).index == (20, 3, 7)


def test_agreeing_values_are_read_about_once(monkeypatch):
    read, measure = [], host_gaps._measure
    monkeypatch.setattr(host_gaps, "_measure", lambda *args: read.append(1) or measure(*args))
    expected, threads = normal(*SHAPE), threading.active_count()
    assert 0 < compare(expected, expected + 1e-6 * normal(*SHAPE, seed=1)).error < 3e-5
    assert len(read) < 1.2 * len(blocks.blocks_of(expected))
    assert threading.active_count() == threads


def test_conversion_and_perturbation_do_not_depend_on_the_blocks(monkeypatch):
    values = np.asfortranarray(1e4 * normal(*SHAPE))
    with np.errstate(over="ignore"):
        halved = values.astype(np.float16)
    np.testing.assert_array_equal(blocks.converted(values, halved.dtype), halved)
    moved = perturb_one_ulp(values)
    monkeypatch.undo()
    np.testing.assert_array_equal(moved, perturb_one_ulp(values))
