"""Runs model.onnx on the inputs in data.npz, and compares the result with the expected one.

Needs numpy, and onnxruntime with the provider that config.json names. For another runtime, name the
function that loads a file in it: `python reproduce.py package.module:load`.
Exits with 1 if the fault shows, with 0 if it does not, and with 2 if the model cannot be loaded.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

HERE = Path(__file__).parent


def open_other(config: dict[str, Any]) -> Any:
    module, _, name = " ".join(sys.argv[1:]).partition(":")
    if not name:
        print(f"Name the function that loads a file in {config['runtime']}: package.module:load")
        sys.exit(2)
    sys.path.append(os.getcwd())
    return getattr(importlib.import_module(module), name)(str(HERE / "model.onnx"))


def open_session(config: dict[str, Any], disabled: list[str]) -> Any:
    import onnxruntime as ort

    os.environ.update(config.get("environment", {}))
    print(f"onnxruntime {ort.__version__}")
    provider = config["providers"][0][0]
    if provider == "WebGpuExecutionProvider" and provider not in ort.get_available_providers():
        import onnxruntime_ep_webgpu as plugin

        ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    if provider in ("CUDAExecutionProvider", "TensorrtExecutionProvider") and hasattr(
        ort, "preload_dlls"
    ):
        ort.preload_dlls()
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = getattr(
        ort.GraphOptimizationLevel, config["optimization_level"]
    )
    for key, value in config["session_options"].items():
        if "." in key:
            options.add_session_config_entry(key, value)
        else:
            now = getattr(options, key)
            setattr(options, key, getattr(type(now), value) if hasattr(now, "name") else value)
    for library in config["custom_op_libraries"]:
        options.register_custom_ops_library(library)
    providers = [tuple(each) for each in config["providers"]]
    session = ort.InferenceSession(
        HERE / "model.onnx", options, providers, disabled_optimizers=disabled
    )
    if provider not in session.get_providers():
        print(f"{provider} is not available here.")
        sys.exit(2)
    return lambda feeds: session.run(None, feeds)


def difference(config: dict[str, Any], disabled: list[str]) -> str:
    """Describe how the result differs from the expected one, or return an empty string."""
    data = np.load(HERE / "data.npz")
    try:
        run = open_other(config) if "runtime" in config else open_session(config, disabled)
    except Exception as error:
        print(f"The model cannot be loaded here: {error!r}")
        sys.exit(2)
    expected = data["output_0"]
    try:
        results = run({name: data[f"input_{at}"] for at, name in enumerate(config["inputs"])})
        (actual,) = map(np.asarray, results.values() if hasattr(results, "values") else results)
    except Exception as error:
        return f"the run raised {error!r}"
    if actual.shape != expected.shape:
        return f"the shape is {actual.shape}, not {expected.shape}"
    wrong = actual != expected
    if expected.dtype.kind == "f":
        allowed = config["allowed_error"]
        wrong = ~np.isclose(
            actual.astype(float),
            expected.astype(float),
            allowed,
            allowed * config["scale"],
            equal_nan=True,
        )
    if not wrong.any():
        return ""
    at = np.unravel_index(np.argmax(wrong), wrong.shape)
    return (
        f"{wrong.sum()} of {wrong.size} values differ; at {list(map(int, at))}: {actual[at]!r}, "
        f"expected {expected[at]!r}"
    )


def main() -> int:
    config = json.loads((HERE / "config.json").read_text())
    found = difference(config, config.get("disabled_optimizers", []))
    print(f"FAULT SHOWN: {found}" if found else "The result is as expected.")
    if found and (cure := config["cured_by_disabling"]):
        after = difference(config, config["disabled_optimizers"] + cure)
        print(f"With disabled_optimizers={cure}: {after or 'the result is as expected'}.")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
