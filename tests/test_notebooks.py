"""The notebooks run, and show what their text says."""

import os
import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parents[1] / "notebooks"
SHOWN = {
    "cpu_vs_cuda": ["final result", "reproduce.py", "past float16", "fix.model: match"],
    "pytorch_vs_onnx": ["(training-mode)", "MATCH", "'half_pixel'", "'up.0'", "correction=1"],
    "two_releases": ["1.17.3", "LayerNormalization", "FAULT SHOWN", "MATCH"],
    "two_programs": ["stretches", "BGR", "applies a softmax", "MATCH", "not the top one"],
    "precision": ["over your target", "Quantisation moves", "TARGET MET", "within your target"],
}


def test_provider_notebook(provider):
    kind = "simulated CUDA" if "SIMCUDA_BUILD" in os.environ else "CUDA"
    check("cpu_vs_cuda", f"Running on {kind if provider == 'cuda' else 'WebGPU'}")


@pytest.mark.parametrize("name", ["pytorch_vs_onnx", "precision", "two_releases", "two_programs"])
def test_notebook(name):
    check(name)


def check(name, *more):
    notebook = runpy.run_path(FOLDER / "refresh.py")["execute"](FOLDER / f"{name}.ipynb")
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    text = " ".join(each.get("text") or each["data"]["text/plain"] for each in outputs)
    assert [words for words in [*SHOWN[name], *more] if words not in text] == []
    pages = " ".join(each.get("data", {}).get("text/html", "") for each in outputs)
    assert ("<img" if name == "two_programs" else "<svg") in pages
