"""Classifies ONNX Runtime's errors: a fault in the graph, a crashed device, or a machine fault."""

import re
import shlex

from divergence.backends.ort.providers import CPU, cuda_requirement, short_name
from divergence.backends.ort.worker.host import Host
from divergence.backends.ort.worker.program import TOO_OLD
from divergence.dialect import either, option
from divergence.errors import CrashError, MachineError, RunError, TooOldError, first_line

_NODE_NAME = r"Non-zero status code returned while running \w+ node. Name:'.*?' Status Message: "
# Status codes, C++ signatures, source paths and terminal colours.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : "
    r"|/\S+\.(?:cc|h):\d+ (?:.*?\) (?:const )?(?:\[with .*?\] )?)?"
    rf"|{_NODE_NAME}"
    r"|\w+\.(?:cc|h):\d+ \S+ | ; GPU=.*|\x1b\[[\d;]*m"
)
# After these, CUDA fails every call until the process ends; a lost device is as final.
# DirectML gives only Windows' codes for a lost device, and for running out of memory.
_LASTING = re.compile(
    r"illegal (?:memory access|instruction)|misaligned address|launch (?:failure|timed out)"
    r"|device-side assert|hardware stack error|invalid program counter|shared address space"
    r"|tensor memory not|CUDA failure (?:226|70[02]|710|71[4-9]|721|810|911):"
    r"|_STATUS_EXECUTION_FAILED|context enqueue failed|device.{0,10} lost|887A000[56]",
    re.IGNORECASE,
)
_ABSURD_SIZE = re.compile(r"(?:buffer of size|requested bytes of) \d{14}")  # ten terabytes
_INSTALL = "`pip install 'onnxruntime-gpu[cuda,cudnn]'`"
# What the runtime or a library says; what that means; and what to do.
_MACHINE_FAULTS = (
    (
        r"out of (?:device )?memory|Failed to allocate memory|Available memory of|std::bad_alloc"
        r"|Memory allocation failed|_ALLOC(?:ATION)?_FAILED|OutOfMemory"
        r"|OUT_OF_(?:DEVICE|HOST)_MEMORY|8007000E",
        "ran out of memory",
        "Free the device (nvidia-smi shows what holds it), raise gpu_mem_limit if it is set, or "
        "use smaller inputs.",
    ),
    (
        r"Invalid device ID|invalid device ordinal",
        "has no such device",
        "Pass a device_id that nvidia-smi lists, counting only those in CUDA_VISIBLE_DEVICES.",
    ),
    (
        r"cuDNN is (?:unavailable|not available)|load.{0,40}(?:libcudnn|cudnn\w*64|symbol cudnn)"
        r"|libcudnn\S*: cannot open|CUDNN_STATUS_\w*(?:NOT_INITIALIZED|SUBLIBRARY|VERSION_MISM)",
        "cannot use cuDNN",
        f"Install the cuDNN that this wheel needs with {_INSTALL}, and leave enable_cudnn on.",
    ),
    (
        r"(?:nvinfer|nvonnxparser)\S*: cannot open|install TensorRT libraries",
        "cannot load TensorRT",
        "Install the TensorRT release that this wheel was built for, on the library path.",
    ),
    (
        r"cannot open shared object|Failed to load library|Error loading .*\.dll"
        r"|cuFFT is (?:unavailable|not available)|CUBLAS_STATUS_NOT_INITIALIZED",
        "cannot load a library",
        f"{{requirement}} Install its libraries with {_INSTALL} (TensorRT's come separately), or "
        "a wheel for your CUDA.",
    ),
    (
        r"driver version is insufficient|unsupported toolchain|unsupported display driver"
        r"|forward compatibility was attempted|no kernel image|ARCH_MISMATCH",
        "does not fit this GPU or its driver",
        "{requirement} Update the driver, or install a wheel that was built for this GPU and CUDA.",
    ),
    (
        r"no CUDA-capable device|busy or unavailable|uncorrectable (?:ECC|NVLink)"
        r"|system not yet initialized|cudaErrorUnknown|CUDA failure (?:3|999):",
        "has no working device",
        "Check nvidia-smi and CUDA_VISIBLE_DEVICES.",
    ),
)


def plain_message(text: str) -> str:
    return first_line(_NOISE.sub("", " ".join(text.split())))


def run_error(provider: str, text: str) -> RunError:
    """Return the error for what a session raised, or raise if the machine is at fault."""
    check_machine(provider, text)
    if TOO_OLD in text:
        raise TooOldError(f"{text[text.index(TOO_OLD) :]}. Use a newer one.")
    is_lasting = provider != CPU and _LASTING.search(text)
    return (CrashError if is_lasting else RunError)(plain_message(text))


def check_machine(provider: str, text: str) -> None:
    """Raise if a device's message or log tells of a fault of the machine.

    A failed allocation on the CPU, or of more than any device has, comes from a wrong shape. That
    is a finding.
    """
    if provider == CPU or _ABSURD_SIZE.search(text):
        return
    for pattern, problem, advice in _MACHINE_FAULTS:
        for line in re.sub(_NODE_NAME, "", text).splitlines():
            if re.search(pattern, line, re.IGNORECASE):
                said = plain_message(re.sub(r"^.*?\[[EW]:onnxruntime:.*?\] ", "", line)).rstrip(".")
                raise MachineError(
                    f"{short_name(provider)} {problem}: {said}. "
                    + advice.format(requirement=cuda_requirement()).strip()
                )


def killed() -> MachineError:
    return MachineError(
        "The worker process was killed twice, as the system does when it runs out of memory. Free "
        "some memory, or use smaller inputs."
    )


def cannot_start(host: Host, said: str) -> MachineError:
    if not host.python:
        return MachineError(f"a worker could not start ({said})")
    command = either("a command as a list", "a command in quotes")
    return MachineError(
        f"`{shlex.join(host.python)}` did not start a worker: {said.rstrip('.')}. "
        f"{option('python')} takes an interpreter's path, or {command}. It needs Python 3.8 or "
        "later with numpy and ONNX Runtime, and must pass its input on, as `docker exec -i` does."
    )


def link_lost(host: Host, said: str) -> MachineError:
    return MachineError(
        f"The link to `{shlex.join(host.python)}` was lost: {said.rstrip('.')}. Check that machine "
        "and the network, and compare again."
    )
