"""Provider options: in the spelling that each parser takes, and safe for experiments."""

import os
import re
from collections.abc import Mapping
from typing import Any

from divergence.backends.ort.providers import MIGRAPHX, OPENVINO, TENSORRT

Options = Mapping[str, str]

_BOUNDS = ("min", "max", "opt")
# Options that hold addresses in the caller's process, and the flags and sizes that go with them.
_POINTERS = (
    "user_compute_stream",
    "has_user_compute_stream",
    "gpu_external_alloc",
    "gpu_external_free",
    "gpu_external_empty_cache",
    "trt_onnx_bytestream",
    "trt_onnx_bytestream_size",
    "trt_external_data_bytestream",
    "trt_external_data_bytestream_size",
    "webgpuInstance",
    "webgpuDevice",
    "dawnProcTable",
    "context",
)
_TENSORRT_SWITCHES = (
    "_enable",
    "trt_dump_subgraphs",
    "trt_dump_ep_context_model",
    "trt_int8_use_native_calibration_table",
    "trt_force_sequential_engine_build",
    "trt_layer_norm_fp32_fallback",
    "trt_force_timing_cache",
    "trt_detailed_build_log",
    "trt_engine_hw_compatible",
)
# TensorRT's parser does not know the first option. The second is dropped because, unlike CUDA's,
# TensorRT's graph capture cannot be skipped for one run.
_NOT_FOR_TENSORRT = ("trt_load_user_initializer", "trt_cuda_graph_enable")
# TensorRT reads these environment variables only if it is given no option at all.
_TENSORRT_VARIABLES = {
    "ORT_TENSORRT_ENGINE_CACHE_ENABLE": "trt_engine_cache_enable",
    "ORT_TENSORRT_TIMING_CACHE_ENABLE": "trt_timing_cache_enable",
    "ORT_TENSORRT_DUMP_SUBGRAPHS": "trt_dump_subgraphs",
    "ORT_TENSORRT_CUDA_GRAPH_ENABLE": "trt_cuda_graph_enable",
    "ORT_TENSORRT_FP16_ENABLE": "trt_fp16_enable",
    "ORT_TENSORRT_BF16_ENABLE": "trt_bf16_enable",
    **{f"ORT_TENSORRT_PROFILE_{n.upper()}_SHAPES": f"trt_profile_{n}_shapes" for n in _BOUNDS},
}
_CAPTURE = ("enable_cuda_graph", "trt_cuda_graph_enable", "enableGraphCapture")
_ENGINE_CACHES = (
    "trt_engine_cache_enable",
    "trt_dump_ep_context_model",
    "migraphx_load_compiled_model",
    "migraphx_model_cache_dir",
    "ModelCacheDirectory",
)
# Options and variables that read or write the user's files. An engine is cached under its graph's
# names, or under one fixed path, so a changed graph would get the user's engine, or replace it.
# WebGPU's cache modes are about memory.
_FILES = re.compile(
    r"cache(?!Mode)|dump|compiled?_(model|path)|(save|load)_model_name|ep_context|ep_ctx"
    r"|trt_(engine_decryption|weight_stripped|onnx_model_folder)",
    re.IGNORECASE,
)
_OPENVINO_CACHE = re.compile(r'(?<="CACHE_DIR")\s*:\s*"[^"]*"')  # within `load_config`
_CALIBRATION = "ORT_MIGRAPHX_CACHE_PATH"  # not a cache: the folder of MIGraphX's int8 table
_TABLE_FOLDER = "trt_engine_cache_path"  # where TensorRT also looks for its int8 table
_PROFILES = tuple(f"trt_profile_{bound}_shapes" for bound in _BOUNDS)


def option_text(value: Any) -> str:
    return str(int(value)) if isinstance(value, bool) else str(value)


def is_on(options: Options, key: str, default: str = "0") -> bool:
    return options.get(key, default).lower() not in ("0", "false", "")


def spelled(provider: str, given: Mapping[str, Any]) -> dict[str, str]:
    """Return options as the provider's parser takes them, without those that are pointers.

    OpenVINO's and TensorRT's take a switch only as True or False. TensorRT's also refuses the empty
    strings and the pointers that its own `get_provider_options()` returns.
    """
    if provider == OPENVINO:
        return {key: str(value) for key, value in given.items() if key not in _POINTERS}
    options = {key: option_text(value) for key, value in given.items() if key not in _POINTERS}
    if provider != TENSORRT:
        return options
    words = {"0": "False", "1": "True"}
    return {
        key: words.get(text, text) if key.endswith(_TENSORRT_SWITCHES) else text
        for key, text in options.items()
        if text and key not in _NOT_FOR_TENSORRT
    }


def pointers(given: Mapping[str, Any]) -> list[str]:
    texts = {key: option_text(value) for key, value in given.items()}
    return [key for key in texts if key in _POINTERS and is_on(texts, key) and "has_" not in key]


def graph_capture(given: Mapping[str, Any]) -> str | None:
    """Return the option that turns graph capture on, if one does."""
    texts = {key: option_text(value) for key, value in given.items()}
    return next((key for key in _CAPTURE if is_on(texts, key)), None)


def in_effect(provider: str, options: Options) -> Options:
    """Return the options, or the environment variables that stand for them."""
    if provider != TENSORRT or options:
        return options
    variables = _TENSORRT_VARIABLES.items()
    return {key: os.environ[name] for name, key in variables if name in os.environ}


def reads_engine_cache(provider: str, options: Options) -> bool:
    return any(is_on(in_effect(provider, options), key) for key in _ENGINE_CACHES)


def for_experiment(
    provider: str, options: Options, *, part: bool
) -> tuple[dict[str, str], dict[str, str]]:
    """Return the options for an experiment's session, and the environment variables to blank.

    Both keep the session off the user's files, and let it run any piece of the graph.
    """
    dropped = {*_CAPTURE, *(_PROFILES if part else ())}
    kept = {key: text for key, text in without_caches(options).items() if key not in dropped}
    if is_on(options, "trt_int8_enable") and _TABLE_FOLDER in options:
        kept[_TABLE_FOLDER] = options[_TABLE_FOLDER]
    if provider == MIGRAPHX:
        own = (name for name in os.environ if name.startswith("ORT_MIGRAPHX_"))
        return kept, {name: "" for name in own if _FILES.search(name) and name != _CALIBRATION}
    if provider != TENSORRT:
        return kept, {}
    if options:  # with no option left, TensorRT would read the environment variables
        return kept or {"device_id": "0"}, {}
    blanked = {}
    for name, key in _TENSORRT_VARIABLES.items():
        if name in os.environ and (key in dropped or _FILES.search(key)):
            blanked[name] = ""
    return kept, blanked


def without_caches(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a provider's or a session's options without those that name the user's caches."""
    kept = {key: value for key, value in options.items() if not _FILES.search(key)}
    if "load_config" in kept:
        kept["load_config"] = _OPENVINO_CACHE.sub(': ""', kept["load_config"])
    return kept
