"""The versions and settings that a report records."""

import platform
import sys
from importlib import metadata

from divergence.comparison.sample_run import SampleRun
from divergence.graph.model import Model
from divergence.safety import attempt


def versions() -> dict[str, str]:
    names = "divergence", "numpy", "onnx", "onnxruntime", "torch"
    loaded = {name: str(module.__version__) for name in names if (module := sys.modules.get(name))}
    if plugin := sys.modules.get("onnxruntime_ep_webgpu"):  # it has its own kernels and releases
        loaded["onnxruntime-ep-webgpu"] = attempt(lambda: metadata.version(plugin.__name__)) or "?"
    machine = f"{platform.system()} {platform.machine()}"
    return {"python": platform.python_version(), "platform": machine, **loaded}


def environment(run: SampleRun) -> dict[str, str]:
    found = versions()
    for role, variant in zip(("reference", "candidate"), run.variants, strict=True):
        found[role] = variant.description
        if variant.is_graph:
            found[f"{role}_graph"] = _origin(variant.model)
    return found


def _origin(model: Model) -> str:
    """Return a graph's opset, and the tool that wrote it if the file names one."""
    tool = f"{model.skeleton.producer_name} {model.skeleton.producer_version}".strip()
    return f"opset {model.opset()}, written by {tool}" if tool else f"opset {model.opset()}"
