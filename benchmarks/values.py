"""What comparing values costs: its time on the host, and its copies from a device."""

import copy
import sys
import timeit
from pathlib import Path

import models
import numpy as np
import torch

import divergence as dv
from divergence.numerics.compare import compare

BATCH = 16


def agreeing_arrays(_):
    """Return how long comparing two 100 MB arrays takes, over summing both."""
    draw = np.random.default_rng(0).standard_normal
    expected = draw(25_000_000, np.float32)
    actual = expected + 1e-6 * draw(expected.size, np.float32)

    def run():
        jobs = lambda: compare(expected, actual), lambda: (expected.sum(), actual.sum())
        comparing, summing = (min(timeit.repeat(job, number=1, repeat=9)) for job in jobs)
        return comparing / summing

    return run


def downloads(name):
    """Return the share of a module's values that one fault's diagnosis copies from its device."""
    module, x = models.build(name)
    x = x.expand(BATCH, *x.shape[1:]) + torch.randn(BATCH, *x.shape[1:])
    model = models.export(module, x).model_proto
    culprit = models.plant(model)
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from counting_device import BYTES, DEVICE

    module, x = copy.deepcopy(module)._apply(lambda each: each.to(DEVICE)), x.to(DEVICE)

    def run():
        BYTES.clear()
        with torch.no_grad():
            module(x)
        made = BYTES["made"]
        first = dv.find_first_divergence(module, model, x).first
        assert first.node == culprit and first.fix
        return BYTES["downloaded"] / made

    return run
