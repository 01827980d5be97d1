"""Plain runs on a provider, to judge what a report says of it."""

import ast
import re

import numpy as np
import onnxruntime as ort
from graphs import run

import divergence as dv

PLAIN = {
    "webgpu": ("WebGpuExecutionProvider", {}),
    "cuda": ("CUDAExecutionProvider", {"use_tf32": "0"}),
}


def run_on(provider, model, feeds, entries=None, **options):
    name, defaults = PLAIN[provider]
    return run(model, feeds, entries=entries, providers=[(name, defaults | options)])


def left_to_cpu(provider, model, entries=None):
    options = ort.SessionOptions()
    for key, value in {"session.record_ep_graph_assignment_info": "1", **(entries or {})}.items():
        options.add_session_config_entry(key, value)
    session = ort.InferenceSession(model.SerializeToString(), options, [PLAIN[provider]])
    groups = session.get_provider_graph_assignment_info()
    return {n.name for g in groups if g.ep_name == "CPUExecutionProvider" for n in g.get_nodes()}


def gap(expected, actual):
    """Return the largest difference between two runs' first outputs, over the largest value."""
    expected, actual = expected[0].astype(float), actual[0].astype(float)
    finite = np.isfinite(expected)
    if expected.shape != actual.shape or (finite != np.isfinite(actual)).any():
        return np.inf
    largest = np.abs(expected[finite]).max(initial=1e-30)
    return np.abs(expected[finite] - actual[finite]).max(initial=0) / largest


def against(provider, model, feeds, **arguments):
    return dv.find_first_divergence(model, dv.OnnxRuntime(model, provider), feeds, **arguments)


def pasted(report):
    """Return the session options in a printed report, as Python reads them."""
    return ast.literal_eval(re.search(r"session_options=(\{.*\})", str(report))[1])
