"""Runs every benchmark, and writes docs/benchmarks.md and its chart. Linux only.

`python benchmarks/run.py` takes 25 to 35 minutes on two cores. Results are cached for each job, so
`python benchmarks/run.py fault chain` measures only those jobs again.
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
from page import OURS, PEERS, write

HERE = Path(__file__).parent
REPEATS, STARTS, SECONDS, BYTES = 3, 21, 30, 14e9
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
    for name in models.NAMES:
        yield from ((job, name, REPEATS) for job in ("floor", *OURS))
        yield from ((job, name, 1) for job in ("every_node", *PEERS))
    yield from (("chain", spec, REPEATS) for spec in SHORT_CHAINS.split())
    yield from (("chain", spec, 1) for spec in LONG_CHAINS.split())
    yield from [
        ("large", "floor", 2),
        ("large", "diagnose", 1),
        ("repeated", "100", 1),
        ("real_faults", "all", 1),
    ]


def main(only):
    for name in models.NAMES:
        models.prepare(name)
    cache = models.CACHE / "results.json"
    results = json.loads(cache.read_text()) if only and cache.exists() else {}
    for job, argument, repeats in plan():
        if not only or job in only:
            runs = sorted(
                (once(job, argument) for _ in range(repeats)), key=lambda r: r.get("seconds", 0)
            )
            results[f"{job} {argument}"] = runs[(repeats - 1) // 2]
            print(job, argument, results[f"{job} {argument}"], flush=True)
            cache.write_text(json.dumps(results))
    write(results, start_up(), HERE.parent / "docs")


if __name__ == "__main__":
    main(sys.argv[1:])
