"""`plan_precision` on pretrained models, beside the tools that it replaces.

`python benchmarks/precision.py` fills its sections of docs/benchmarks.md, in about half an hour.
`python benchmarks/precision.py minilm ranking` measures only those again.
"""

import json
import os
import sys
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.path.append(str(Path(__file__).parents[1] / "tests"))

import models
import narrow_models
import numpy as np
import onnxruntime as ort
import precision_peers
from narrowing import narrow
from page import fill, table

import divergence as dv
from divergence.numerics.metrics import measure

TOP = 10
# The prompt, and each call: its label, whether the reference is the module, and its options.
RANKINGS = {
    "ranking": (
        narrow_models.prose(),
        [("the default call", False, {}), ('`metric="kl"`', False, {"metric": "kl"})],
    ),
    "short-ranking": (
        "The capital of France is a city that",
        [("file against file", False, {}), ("module against file", True, {})],
    ),
}


def planned(job):
    plan = dv.plan_precision(
        job.model, job.narrow(), samples=job.seen, metric=job.metric, target=job.target
    )
    print(plan)
    return plan.nodes


def contest(name):
    """Give each tool's names to the real quantiser, and score that on samples that none saw."""
    job = narrow_models.JOBS[name]()
    title = f"{job.title}: {job.metric} {job.score((), job.unseen):.2g}, target {job.target:g}"
    rows = []
    for tool, search in {"`plan_precision`": planned, **precision_peers.BY_FORM[job.form]}.items():
        start = time.perf_counter()
        try:
            nodes = search(job)
        except TimeoutError:
            rows.append(["", tool, "no result", "", "", f"stopped at {precision_peers.SECONDS} s"])
            continue
        seconds, scores = time.perf_counter() - start, (job.seen, job.unseen)
        is_named = search is planned and job.form == "float16"  # the plan says which converter
        form = "float16 by the runtime" if is_named else job.form
        figures = [f"{job.score(nodes, samples, form):.3g}" for samples in scores]
        rows.append([title * (not rows), tool, str(len(nodes)), *figures, f"{seconds:.0f} s"])
    return rows


def ranking(name):
    """The truth comes from quantising each of SmolLM2's layers alone."""
    text, calls = RANKINGS[name]
    module, model, feeds = narrow_models.smol_lm(text)
    paths = [models.CACHE / file for file in ("smol.onnx", "smol-int4.onnx")]
    for path, each in zip(paths, (model, small := narrow("int4", model)), strict=True):
        path.write_bytes(each.SerializeToString())
    start = time.perf_counter()
    exact, before = (ort.InferenceSession(path).run(None, feeds)[0] for path in paths)
    plain = time.perf_counter() - start

    def recovery(names):
        """Return the KL divergence with these layers in float."""
        session = ort.InferenceSession(narrow("int4", model, keep=names).SerializeToString())
        return f"{measure('kl', exact, session.run(None, feeds)[0]):.3f}"

    rows = [["None", f"{measure('kl', exact, before):.3f}", ""]]
    for label, is_module, options in calls:
        start, reference = time.perf_counter(), module if is_module else paths[0]
        report = dv.find_first_divergence(reference, paths[1], feeds["x"], **options)
        cost = f"{(time.perf_counter() - start) / plain:.0f} plain loads and runs"
        names = [each.node.removesuffix("_Q4") for each in report.suspects[:TOP]]
        rows.append([f"The top ten of {label}", recovery(names), cost])
    harms = narrow_models.harm_of_each_layer(model, small, feeds, exact)
    true = sorted(harms, key=harms.get, reverse=True)[:TOP]
    assert np.isfinite(list(harms.values())).all()
    return [*rows, [f"The true top ten of {len(harms)}", recovery(true), ""]]


def main(only):
    models.CACHE.mkdir(exist_ok=True)
    cache = models.CACHE / "precision.json"
    jobs = dict.fromkeys(narrow_models.JOBS, contest) | dict.fromkeys(RANKINGS, ranking)
    for name in only or jobs:
        print(*(rows := jobs[name](name)), sep="\n", flush=True)
        results = json.loads(cache.read_text()) if cache.exists() else {}
        cache.write_text(json.dumps(results := results | {name: rows}))
    header = ["Model", "Tool", "Nodes kept", "Score, seen", "Score, unseen", "Time"]
    sections = {}
    if plans := [row for name in narrow_models.JOBS for row in results.get(name, ())]:
        sections["plans"] = table(header, plans)
    for name in RANKINGS.keys() & results.keys():
        sections[name] = table(["Kept in float", "KL divergence", "Cost"], results[name])
    fill(Path(__file__).parents[1] / "docs" / "benchmarks.md", sections)


if __name__ == "__main__":
    main(sys.argv[1:])
