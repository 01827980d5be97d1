"""What comparing two programs costs, beside running both.

`python benchmarks/two_programs.py [FOLDER]` fills its section of docs/benchmarks.md. The
exports are kept in FOLDER, and reused.
"""

import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.path.append(str(Path(__file__).parents[1] / "tests"))

import numpy as np
import onnx
import onnxruntime as ort
import torch
from optimum_programs import tuned_since_the_export
from optimum_steps import export, install_optimum

import divergence as dv

ROOT, REPEATS = Path(__file__).parents[1], 5
STAGES = {
    "inputs": "Inputs",
    "export": "Model",
    "between-calls": "Between calls",
    "outputs": "Outputs",
}


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def cost(reference, candidate, sample, stage=None, repeats=REPEATS):
    """Return the median time of running both, and of comparing them. The two take turns."""

    def compare():
        report = dv.find_first_divergence(reference, candidate, sample, progress=False)
        found = None if report.verdict == "match" else report.first.stage
        assert found == stage, str(report)

    def run_both():
        reference(sample), candidate(sample)

    run_both()
    times = [(seconds(run_both), seconds(compare)) for _ in range(repeats)]
    return [statistics.median(each) for each in zip(*times, strict=True)]


def row(label, healthy, faults):
    ratios = [f"{ours / floor:.1f}x" for floor, ours in (healthy, *map(faults.get, STAGES))]
    print(label, healthy, faults, ratios, flush=True)
    return [label, f"{healthy[0]:.2f} s", *ratios]


def classifier(folder):
    import photo_programs as programs
    from applications import photo
    from graphs import change_weight

    model, session = programs.load("resnet50.a1_in1k")
    photo((1280, 960)).save(path := folder / "photo.jpg")
    reference, deployed = programs.with_timm(model), partial(programs.with_opencv, session)
    graph = onnx.load_from_string(session._model_bytes)
    weight = [each for each in graph.graph.node if each.op_type == "Conv"][25].input[1]
    onnx.save(change_weight(graph, weight, lambda each: each * 1.05), folder / "stale.onnx")
    stale = programs.with_opencv(ort.InferenceSession(folder / "stale.onnx"))
    zooming = programs.with_timm(model, zooms=True), deployed(zooms=True, margin=3)
    faults = {
        "inputs": cost(reference, deployed(resize=programs.cv2.INTER_CUBIC), path, "inputs"),
        "export": cost(reference, stale, path, "export"),
        "between-calls": cost(*zooming, path, "between-calls"),
        "outputs": cost(reference, deployed(has_softmax=False), path, "outputs"),
    }
    return row("ResNet-50, one photograph", cost(reference, deployed(), path), faults)


def generation(label, generate, module, deployed, sample, spoiled, weight):
    """`generate(model, sample, steps)` returns a list of tokens."""
    reference, candidate = partial(generate, module), partial(generate, deployed)
    banned = [[reference(sample)[-10]]]
    faults = {
        "inputs": cost(reference, lambda _: candidate(spoiled), sample, "inputs", 3),
        "between-calls": cost(
            reference, partial(candidate, bad_words_ids=banned), sample, "between-calls", 3
        ),
        "outputs": cost(reference, lambda each: candidate(each)[::-1], sample, "outputs", 3),
    }
    with tuned_since_the_export(weight):
        faults["export"] = cost(reference, candidate, sample, "export", 3)
    return row(label, cost(reference, candidate, sample), faults)


def whisper(folder):
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoFeatureExtractor, AutoModelForSpeechSeq2Seq

    name = "openai/whisper-tiny"
    export(name, "automatic-speech-recognition", folder / "whisper")
    module = AutoModelForSpeechSeq2Seq.from_pretrained(name).eval()
    deployed = ORTModelForSpeechSeq2Seq.from_pretrained(folder / "whisper")
    extractor = AutoFeatureExtractor.from_pretrained(name)

    def generate(model, sound, **settings):
        features = extractor(sound, sampling_rate=16_000, return_tensors="pt").input_features
        return model.generate(features, language="en", **lengths(20), **settings)[0].tolist()

    t = np.arange(16_000, dtype=np.float32) / 16_000
    chirp = 0.3 * np.sin(2 * np.pi * 220 * t * (1 + t))
    weight = module.model.encoder.layers[1].fc2.weight
    return generation(
        "whisper-tiny, 20 tokens", generate, module, deployed, chirp, chirp * 32768, weight
    )


def smollm2(folder):
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    export(name, "text-generation", folder / "smollm2")
    module = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    deployed = ORTModelForCausalLM.from_pretrained(folder / "smollm2")
    tokenizer = AutoTokenizer.from_pretrained(name)

    def generate(model, text, steps=20, **settings):
        prompt = tokenizer(text, return_tensors="pt")
        return model.generate(**prompt, **lengths(steps), **settings)[0].tolist()

    text, weight = "The capital of France is", module.model.layers[2].mlp.down_proj.weight
    found = generation(
        "SmolLM2-135M, 20 tokens", generate, module, deployed, text, text.lower(), weight
    )
    growth = []
    for label, stage, settings in (
        ("Healthy", None, {}),
        ("A repetition penalty", "between-calls", {"repetition_penalty": 1.5}),
    ):
        short, long = (
            cost(
                partial(generate, module, steps=steps),
                partial(generate, deployed, steps=steps, **settings),
                text,
                stage,
                repeats,
            )
            for steps, repeats in ((20, REPEATS), (200, 1 if stage else 3))
        )
        growth.append([label, *(f"{b / a:.1f}x" for a, b in zip(short, long, strict=True))])
    print(growth, flush=True)
    return found, growth


def lengths(steps):
    return {"min_new_tokens": steps, "max_new_tokens": steps, "do_sample": False}


def main():
    sys.path.insert(0, str(install_optimum()))
    sys.modules["kernels"] = None
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if sys.argv[1:] else scratch)
        rows = [classifier(folder), whisper(folder)]
        found, growth = smollm2(folder)
    from page import fill, table  # only now, since it would import the newer transformers

    sections = {
        "programs": table(["", "Running both", "Healthy", *STAGES.values()], [*rows, found]),
        "tokens": table(
            ["SmolLM2, 200 tokens against 20", "Running both", "Comparing them"], growth
        ),
    }
    fill(ROOT / "docs" / "benchmarks.md", sections)


if __name__ == "__main__":
    main()
