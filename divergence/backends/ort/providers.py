"""Finding ONNX Runtime and its providers, and saying what to install when one is missing."""

import difflib
import importlib
import io
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import Any

from divergence.errors import DivergenceError, MachineError, first_line

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
WEBGPU = "WebGpuExecutionProvider"

OPENVINO = "OpenVINOExecutionProvider"
MIGRAPHX = "MIGraphXExecutionProvider"
AZURE = "AzureExecutionProvider"  # the CPU wheel lists it first, and it takes no node
NVIDIA = (CUDA, TENSORRT)

_SUFFIX = "ExecutionProvider"
_RETIRED = ("ROCMExecutionProvider", "ArmNNExecutionProvider")  # an older release may have them
_ALIASES = {"trt": "tensorrt", "gpu": "cuda", "directml": "dml"}
_GPU_ADVICE = (
    "It needs an NVIDIA GPU, its driver, and `pip install 'onnxruntime-gpu[cuda,cudnn]'` with no "
    "other onnxruntime package beside it"
)
_ADVICE = {
    CUDA: f"{_GPU_ADVICE}.",
    TENSORRT: f"{_GPU_ADVICE}, as well as the TensorRT libraries.",
    WEBGPU: "It needs `pip install onnxruntime-ep-webgpu` and a Vulkan, Metal or Direct3D device.",
    OPENVINO: "Install onnxruntime-openvino in place of onnxruntime.",
    "DmlExecutionProvider": "Install onnxruntime-directml in place of onnxruntime.",
}


def runtime() -> Any:
    """Import onnxruntime, which is optional because its builds overwrite each other."""
    try:
        return importlib.import_module("onnxruntime")
    except ImportError as error:
        raise DivergenceError(
            f"ONNX Runtime is not installed ({first_line(error)}). Run `pip install onnxruntime`, "
            "or `pip install onnxruntime-gpu` for CUDA."
        ) from error


def is_before(major: int, minor: int, *, version: str = "") -> bool:
    """Tell whether a version of ONNX Runtime, or else this interpreter's, is older than that."""
    return tuple(map(int, (version or runtime().__version__).split(".")[:2])) < (major, minor)


def short_name(provider: str) -> str:
    return provider.removesuffix(_SUFFIX)


def full_name(provider: str) -> str:
    """Return a provider's full name, given a short or full one in any case."""
    ort = runtime()
    key = str(provider).strip().lower().removesuffix(_SUFFIX.lower())
    key = _ALIASES.get(key, key)
    known = [*ort.get_all_providers(), *ort.get_available_providers(), WEBGPU, *_RETIRED]
    names = {short_name(name).lower(): str(name) for name in known}
    if key not in names:
        close = difflib.get_close_matches(key, names, n=1)
        raise DivergenceError(
            f"There is no provider {provider!r}. "
            + (f"Did you mean {close[0]!r}? " if close else "")
            + f"Available here: {_available()}. Register a plugin with onnxruntime before use."
        )
    return names[key]


def name_elsewhere(provider: str) -> str:
    """Return a provider's full name for a remote interpreter; it may be unknown here."""
    try:
        return full_name(provider)
    except DivergenceError:
        if str(provider).endswith(_SUFFIX):
            return provider
        raise


def resolve(provider: str) -> str:
    """Return the full name of a provider that is available here."""
    _prepare(name := full_name(provider))
    if name not in runtime().get_available_providers():
        raise unusable(name, f"is not available (this build has {_available()})")
    return name


def unusable(provider: str, problem: str) -> MachineError:
    from importlib.metadata import packages_distributions

    advice = _ADVICE.get(provider, "Install a build of ONNX Runtime that includes it.")
    wheels = sorted(set(packages_distributions().get("onnxruntime", ())))
    if len(wheels) > 1:
        advice += f" {' and '.join(wheels)} overwrite each other: uninstall both, then install one."
    return MachineError(f"{provider} {problem.rstrip('.')}. {advice}")


def cuda_requirement() -> str:
    """Say which CUDA this wheel was built for, if it is one for CUDA."""
    ort = runtime()
    major = str(getattr(ort, "cuda_version", "") or "").partition(".")[0]
    return f"onnxruntime-gpu {ort.__version__} needs CUDA {major}." if major else ""


def webgpu_library() -> str | None:
    """Return the path of the WebGPU plugin, if its package is installed."""
    try:
        import onnxruntime_ep_webgpu as plugin
    except ImportError:
        return None
    return str(plugin.get_library_path())


def _available() -> str:
    names = list(runtime().get_available_providers())
    if find_spec("onnxruntime_ep_webgpu"):
        names.append(WEBGPU)
    return ", ".join(dict.fromkeys(short_name(name).lower() for name in names))


def _prepare(provider: str) -> None:
    ort = runtime()
    available = provider in ort.get_available_providers()
    if provider in NVIDIA and available and hasattr(ort, "preload_dlls"):  # from 1.21 on
        with redirect_stdout(io.StringIO()):  # a missing library is reported when it is needed
            ort.preload_dlls()
    # Registering a plugin twice makes the next session segfault.
    if provider == WEBGPU and not available:
        try:
            import onnxruntime_ep_webgpu as plugin

            ort.register_execution_provider_library("webgpu", plugin.get_library_path())
        except Exception as error:
            raise unusable(provider, f"could not be loaded ({first_line(error)})") from error
