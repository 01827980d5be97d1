"""Measures what exploring a healthy model costs, and fills in that section of the page.

    python benchmarks/exploring.py

Each measurement is a fresh process, which this script starts as `exploring.py JOB MODEL`.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import jobs
import models
import onnxruntime as ort
import page
import torch

import divergence as dv
from divergence.pytorch.module import Module
from divergence.pytorch.tracing.trace import trace
from divergence.safety import ignoring_warnings

NAMES = {"resnet50": "ResNet-50", "vit": "ViT", "minilm": "MiniLM"}
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "An export that is right on its own example can be wrong at every other size. " * 4,
    "So the test tries other sizes, too. " * 4,
]
REPEATS = 5


class Encoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask)[0]


def build(name):
    if name != "minilm":
        module, x = models.build(name)
        return module, {"x": x}
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    tokens = tokenizer(SENTENCES, padding=True, return_tensors="pt", return_token_type_ids=False)
    return Encoder(transformers.AutoModel.from_pretrained(MINILM)).eval(), dict(tokens)


def path(name, dynamic=True):
    return models.CACHE / f"{name}-{'dynamic' if dynamic else 'static'}.onnx"


def prepare(name, dynamic):
    """Declare every axis dynamic that the model could take another size of."""
    if path(name, dynamic).exists():
        return
    module, inputs = build(name)
    image = {0: "batch", 2: "height", 3: "width"}
    axes = {key: image if key == "x" else {0: "batch", 1: "length"} for key in inputs}
    models.CACHE.mkdir(exist_ok=True)
    options = {"input_names": list(inputs), "dynamic_axes": axes if dynamic else None}
    with ignoring_warnings():
        torch.onnx.export(module, (*inputs.values(),), path(name, dynamic), dynamo=False, **options)


def floor(name):
    module, inputs = build(name)

    def run():
        with torch.no_grad():
            module(**inputs)
        ort.InferenceSession(path(name)).run(None, {k: v.numpy() for k, v in inputs.items()})

    return run


def comparing(name, dynamic, explore):
    module, inputs = build(name)
    return lambda: (
        dv.assert_consistent(module, path(name, dynamic), inputs, explore=explore).samples
    )


def traced(name):
    module, inputs = build(name)
    side = Module(module)
    call = side.bind(inputs, [])
    names = list(side.run(call))
    return lambda: len(trace(side, call, names).ops)


JOBS = {
    "floor": floor,
    "dynamic": lambda name: comparing(name, dynamic=True, explore=True),
    "static": lambda name: comparing(name, dynamic=False, explore=True),
    "unexplored": lambda name: comparing(name, dynamic=False, explore=False),
    "traced": traced,
}


def medians(name, wanted):
    """The jobs take turns, so that a drift in the machine's speed meets them all alike."""
    runs = {job: [] for job in wanted}
    for _ in range(REPEATS):
        for job in wanted:
            printed = subprocess.check_output([sys.executable, __file__, job, name])
            runs[job].append(json.loads(printed.splitlines()[-1]))
    return {job: sorted(runs[job], key=lambda run: run["seconds"])[REPEATS // 2] for job in wanted}


def main():
    rows = []
    for name, label in NAMES.items():
        is_static_too = name != "minilm"  # which has a mask
        prepare(name, dynamic=True)
        if is_static_too:
            prepare(name, dynamic=False)
        found = medians(name, list(JOBS) if is_static_too else ["floor", "dynamic"])
        static = ["", ""]
        if is_static_too:
            more = found["static"]["seconds"] - found["unexplored"]["seconds"]
            static = [f"{more:+.2f} s", f"{found['traced']['seconds']:.2f} s"]
        explored = page.relative(found["dynamic"], found["floor"])
        count = str(found["dynamic"]["remark"])
        rows.append([label, page.absolute(found["floor"]), explored, count, *static])
        print(*rows[-1], sep=" | ", flush=True)
    header = [
        "Model",
        "Floor",
        "Dynamic axes (limit 15x, 2x)",
        "Inputs",
        "Added with no dynamic axis",
        "One traced run",
    ]
    page.fill(
        Path(__file__).parents[1] / "docs/benchmarks.md", {"exploring": page.table(header, rows)}
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(jobs.measure(JOBS[sys.argv[1]](sys.argv[2]))))
    else:
        main()
