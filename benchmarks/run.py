"""Runs every benchmark, and writes docs/benchmarks.md and its chart. Linux only.

`python benchmarks/run.py` takes hours on two cores, most of them in the other tools.
Results are cached for each job, so `python benchmarks/run.py fault chain` measures only those.
"""

import compileall
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import models
import psutil
from page import COUNTED, GROWN, OURS, PEERS, WAYS, write
from published import KINDS

HERE = Path(__file__).parent
REPEATS, STARTS, SECONDS, BYTES = 3, 21, 600, 14e9
SHORT_CHAINS = "1000:1:8:32 10000:1:8:32 1000:1:256:256 1000:50:256:256"
LONG_CHAINS = "100:1:8192:256 1000:1:8192:256"


def once(job, argument):
    """Run a job in a fresh process, and stop it at the limits."""
    command = [sys.executable, HERE / "jobs.py", job, argument]
    log = models.CACHE / "job.log"
    with (
        log.open("w") as out,
        subprocess.Popen(command, stdout=out, stderr=out, start_new_session=True) as child,
    ):
        start, process = time.monotonic(), psutil.Process(child.pid)
        while child.poll() is None:
            if "clock started" not in log.read_text():
                start = time.monotonic()
            late = job in PEERS and time.monotonic() - start > SECONDS
            if late or resident(process) > BYTES:
                os.killpg(child.pid, signal.SIGKILL)
                return {
                    "stopped": f"stopped at {SECONDS} s"
                    if late
                    else f"stopped at {BYTES / 1e9:.0f} GB"
                }
            time.sleep(0.5)
    lines = log.read_text().splitlines()
    if child.returncode:
        print(*lines[-5:], sep="\n", file=sys.stderr)
        return {"stopped": "raised"}
    return json.loads(next(line for line in reversed(lines) if line.startswith('{"seconds"')))


def resident(process):
    try:
        return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)])
    except psutil.NoSuchProcess:
        return 0


def beyond_onnx(statement):
    """The clock starts after `import onnx`, whose time varies by more than what is measured."""
    code = (
        "import atexit, runpy, time, onnx; start = time.perf_counter();"
        f"atexit.register(lambda: print(time.perf_counter() - start)); {statement}"
    )
    command = [sys.executable, "-c", code, "--help"]
    printed = (subprocess.check_output(command) for _ in range(STARTS))
    return statistics.median(float(each.split()[-1]) for each in printed)


def start_up():
    compileall.compile_dir(HERE.parent / "divergence", quiet=1)  # as pip does on install
    return {
        "import": beyond_onnx("import divergence"),
        "help": beyond_onnx("runpy.run_module('divergence', run_name='__main__')"),
    }


def plan():
    """Groups of jobs whose results are compared, each with its number of runs."""
    for name in models.NAMES:
        yield [(job, name) for job in ("floor", *OURS, "every_node", "dump")], REPEATS
        yield [("float16", name)], 1
    yield [("agreeing_arrays", "100"), *(("downloads", name) for name in COUNTED)], 1
    for kind in KINDS:
        yield [("published", f"{kind}:{job}") for job in ("floor", "default")], REPEATS
    for way in WAYS:
        yield [("grown", f"{way}:{count}") for count in GROWN], REPEATS
    yield [("chain", spec) for spec in SHORT_CHAINS.split()], REPEATS
    yield [("chain", spec) for spec in LONG_CHAINS.split()], 1
    yield [("on_webgpu", where) for where in ("here", "worker")], REPEATS
    yield [("large", "floor"), ("large", "diagnose")], 2
    yield [("repeated", "100"), ("real_faults", "all")], 1
    yield from (([(job, name)], 1) for name in models.NAMES for job in PEERS if job != "dump")


def medians(jobs, repeats):
    """The jobs take turns, so that a drift in the machine's speed meets them all alike."""
    rounds = [[once(*job) for job in jobs] for _ in range(repeats)]
    for job, runs in zip(jobs, zip(*rounds, strict=True), strict=True):
        by_time = sorted(runs, key=lambda run: run.get("seconds", 0))
        yield " ".join(job), by_time[(repeats - 1) // 2]


def main(only):
    for name in models.NAMES:
        models.prepare(name)
        models.halved(name)
    cache = models.CACHE / "results.json"
    results = json.loads(cache.read_text()) if only and cache.exists() else {}
    for group, repeats in plan():
        jobs = [(job, argument) for job, argument in group if not only or job in only]
        for key, result in medians(jobs, repeats):
            results[key] = result
            print(key, result, flush=True)
            cache.write_text(json.dumps(results))
    if not only or "start_up" in only:
        results["start_up"] = start_up()
        cache.write_text(json.dumps(results))
    write(results, HERE.parent / "docs")


if __name__ == "__main__":
    main(sys.argv[1:])
