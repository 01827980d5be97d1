"""One measurement a process: `python jobs.py JOB MODEL` prints its figures as JSON.

A job sets up, then returns the function to time. That returns a remark for the table.
"""

import json
import resource
import sys
import time
from collections import Counter
from itertools import pairwise

import models
import onnxruntime as ort
import peers
import published
import scale
import torch
import values

import divergence as dv
from divergence.backends.ort.worker import pool
from divergence.progress import Tracker


def floor(name):
    module, x = models.build(name)

    def run():
        with torch.no_grad():
            expected = module(x)
        session = ort.InferenceSession(models.path(name))
        (actual,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
        assert actual.shape == expected.shape

    return run


def healthy(name):
    module, x = models.build(name)
    return lambda: len(dv.find_first_divergence(module, models.path(name), x).suspects)


def fault(name):
    module, x = models.build(name)

    def run():
        report = dv.find_first_divergence(module, models.path(name, faulty=True), x)
        return [s.node for s in report.suspects] == [models.culprit(name)] and bool(
            report.first.fix
        )

    return run


def thorough(name):
    (module, x), path = models.build(name), models.path(name)

    def run(module=module):  # held, as the floor holds it
        plain = dv.OnnxRuntime(path, optimize=False)
        return len(dv.find_first_divergence(plain, path, x, thorough=True).suspects)

    return run


def float16(name):
    (module, x), narrow = models.build(name), models.halved(name)

    def run(module=module):
        return len(dv.find_first_divergence(models.path(name), narrow, x).suspects)

    return run


def every_node(name):
    module, x = models.build(name)
    return lambda: len(
        dv.find_first_divergence(module, models.path(name), x, thorough=True).suspects
    )


def on_webgpu(where):
    """The same diagnosis with its sessions in the worker, or in this process."""
    if where == "here":
        pool.Pool.can_host = lambda *_: False
        pool.Pool.start_early = lambda *_: None
    module, x = models.build("resnet50")

    def run():
        device = dv.OnnxRuntime(models.path("resnet50", faulty=True), "webgpu")
        report = dv.find_first_divergence(module, device, x, thorough=True)
        return [s.node for s in report.suspects] == [models.culprit("resnet50")]

    return run


def peak_bytes():
    """Linux alone. ru_maxrss would also count the parent that this process was forked from."""
    with open("/proc/self/status") as status:
        own = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    return 1024 * max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)


def measure(timed):
    """Time a job, and each step that the progress bar would name."""
    marks, begin = [("Loading both sides", time.perf_counter())], Tracker.begin

    def marking(tracker, description, total=None):
        marks.append((description, time.perf_counter()))
        begin(tracker, description, total)

    Tracker.begin = marking
    remark = timed()
    marks.append(("", time.perf_counter()))
    steps = Counter()
    for (step, start), (_, end) in pairwise(marks):
        steps[step] += end - start
    return {"seconds": steps.total(), "bytes": peak_bytes(), "remark": remark, "steps": steps}


if __name__ == "__main__":
    job, argument = sys.argv[1:]
    timed = {**vars(peers), **vars(scale), **vars(values), **globals(), **vars(published)}[job](
        argument
    )
    print("clock started", flush=True)
    print(json.dumps(measure(timed)))
