"""The versions and settings that a report records."""

import platform
import sys
from collections.abc import Iterable
from importlib import metadata

from divergence.backends.ort.providers import WEBGPU
from divergence.comparison.sample_run import SampleRun
from divergence.comparison.variants import Variant
from divergence.graph.model import Model
from divergence.safety import attempt

_PLUGIN = "onnxruntime-ep-webgpu"  # its kernels are released apart from the runtime


def versions(sides: Iterable[Variant] = ()) -> dict[str, str]:
    """Return this process's libraries, with the WebGPU plugin if one of the `sides` runs on it."""
    names = "divergence", "numpy", "onnx", "onnxruntime", "torch"
    loaded = {name: str(module.__version__) for name in names if (module := sys.modules.get(name))}
    local = [each for each in sides if each.is_graph and not each.backend.is_elsewhere]
    uses_webgpu = any(WEBGPU in each.description for each in local)
    if uses_webgpu and (release := attempt(lambda: metadata.version(_PLUGIN))):
        loaded[_PLUGIN] = release
    machine = f"{platform.system()} {platform.machine()}"
    return {"python": platform.python_version(), "platform": machine, **loaded}


def environment(run: SampleRun) -> dict[str, str]:
    found = versions(run.variants)
    for role, variant in zip(("reference", "candidate"), run.variants, strict=True):
        found[role] = variant.description
        if variant.is_graph:
            found[f"{role}_graph"] = _origin(variant.model)
    return found


def _origin(model: Model) -> str:
    """Return a graph's opset, and the tool that wrote it if the file names one."""
    tool = f"{model.skeleton.producer_name} {model.skeleton.producer_version}".strip()
    return f"opset {model.opset()}, written by {tool}" if tool else f"opset {model.opset()}"
