"""The names of ONNX Runtime's graph optimisers, which it has no call to list."""

import re
from functools import cache
from typing import Any

import numpy as np

from divergence.backends.ort.providers import CPU
from divergence.backends.ort.settings import Settings
from divergence.backends.ort.worker import program
from divergence.backends.ort.worker.host import Host
from divergence.backends.ort.worker.pool import pool, workers
from divergence.errors import DivergenceError
from divergence.graph.one_node import one_node

# Rules are logged only under the name of their group, yet each can be disabled singly.
_RULES = (
    "EliminateIdentity EliminateSlice UnsqueezeElimination EliminateDropout ExpandElimination "
    "CastElimination CastChainElimination PreShapeNodeElimination NoopElimination DivMulFusion "
    "FuseReluClip GemmSumFusion GemmTransposeFusion NotWhereFusion ConvAddFusion ConvMulFusion "
    "ConvBNFusion Pad_Fusion MatMul_BatchNormalization_Fusion LabelEncoderFusion ClipQuantRewrite "
    "ReluQuantRewrite"
)

_OPTIONAL = ("optimization.enable_gelu_approximation", "session.enable_quant_qdq_cleanup")


def optimizer_names(python: tuple[str, ...] = ()) -> tuple[str, ...]:
    """Return single rules, and then passes from the last that the runtime applies to the first.

    That is the order to try them in: an early pass often only prepares what a later one breaks.
    """
    return _from_log(python) if python else _here()


@cache
def _here() -> tuple[str, ...]:
    with workers():
        return _from_log(())


def _from_log(python: tuple[str, ...]) -> tuple[str, ...]:
    """Return the known rules, and the passes that the runtime logs while it loads a tiny model.

    A worker loads it, because the log is process-wide and cannot be released once captured.
    """
    config = Settings(options={"log_severity_level": 1, **dict.fromkeys(_OPTIONAL, "1")}).config({})
    data, blobs = one_node("Relu", [1]).skeleton.SerializeToString(), list[Any]()
    model = {"value": program.encode(np.frombuffer(data, np.uint8), blobs)}
    request = {"do": "log_of", "model": model, "config": config}
    try:
        log = pool().attempt(Host(CPU, python), lambda worker: worker.request(request, blobs))[0][
            "log"
        ]
    except DivergenceError:
        log = ""
    passes = dict.fromkeys(re.findall(r"GraphTransformer (\S+) modified", log))
    return tuple(dict.fromkeys([*_RULES.split(), *reversed(passes)]))
