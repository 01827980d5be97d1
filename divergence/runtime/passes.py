"""The names of ONNX Runtime's graph optimisers, which it has no call to list."""

from __future__ import annotations

import re
import subprocess
import sys
from functools import cache

from onnx import TensorProto, helper

# Rules are logged only under the name of their group, yet each can be disabled singly.
_RULES = (
    "EliminateIdentity EliminateSlice UnsqueezeElimination EliminateDropout ExpandElimination "
    "CastElimination CastChainElimination PreShapeNodeElimination NoopElimination DivMulFusion "
    "FuseReluClip GemmSumFusion GemmTransposeFusion NotWhereFusion ConvAddFusion ConvMulFusion "
    "ConvBNFusion Pad_Fusion MatMul_BatchNormalization_Fusion LabelEncoderFusion ClipQuantRewrite "
    "ReluQuantRewrite"
)

# The log is process-wide and cannot be given back once captured, so another process writes it.
_SCRIPT = """
import sys, onnxruntime as ort
options = ort.SessionOptions()
options.log_severity_level = 1
for key in ("optimization.enable_gelu_approximation", "session.enable_quant_qdq_cleanup"):
    options.add_session_config_entry(key, "1")
ort.InferenceSession(sys.stdin.buffer.read(), options, providers=["CPUExecutionProvider"])
"""


@cache
def optimizer_names() -> tuple[str, ...]:
    """Return single rules, and then passes from the last that the runtime applies to the first.

    That is the order to try them in: an early pass often only prepares what a later one breaks.
    """
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "probe", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    try:
        command = [sys.executable, "-c", _SCRIPT]
        done = subprocess.run(command, input=model.SerializeToString(), capture_output=True)
        log = done.stderr.replace(b"\0", b"").decode(errors="replace")  # UTF-16 on Windows
    except OSError:
        log = ""
    passes = dict.fromkeys(re.findall(r"GraphTransformer (\S+) modified", log))
    return tuple(dict.fromkeys([*_RULES.split(), *reversed(passes)]))
