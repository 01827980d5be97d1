"""Find the first op where PyTorch, ONNX and its providers disagree, and why.

Start with `find_first_divergence`. To watch it search, set the `divergence` logger to DEBUG.
"""

from divergence.api import (
    assert_consistent,
    capture,
    diagnose_export,
    find_first_divergence,
    map_modules,
    plan_precision,
    promote_outputs,
    record,
)
from divergence.backends.custom.side import CustomRuntime
from divergence.backends.ort.side import OnnxRuntime
from divergence.backends.recording.side import Recording
from divergence.backends.reference import OnnxReference
from divergence.comparison.capture import Calls
from divergence.comparison.pairing.masks import Where
from divergence.comparison.pairing.output_pairing import Selection
from divergence.errors import DivergenceError
from divergence.mapper.module_map import ModuleMap
from divergence.numerics.arithmetic import Precision
from divergence.numerics.metrics import Metric
from divergence.numerics.picture import Picture
from divergence.pipelines.side import Pipeline
from divergence.program.program import Source
from divergence.pytorch.side import Eager
from divergence.report.data import (
    CallPair,
    CauseName,
    Fix,
    Output,
    PathLike,
    Row,
    StageName,
    Step,
    Suspect,
    Unchecked,
    Values,
    Verdict,
)
from divergence.report.plan import PlanStep, PrecisionPlan
from divergence.report.report import ExportDiagnosis, Report
from divergence.rows.side import RowByRow

__version__ = "0.1.0"
__all__ = [
    "CallPair",
    "Calls",
    "CauseName",
    "CustomRuntime",
    "DivergenceError",
    "Eager",
    "ExportDiagnosis",
    "Fix",
    "Metric",
    "ModuleMap",
    "OnnxReference",
    "OnnxRuntime",
    "Output",
    "PathLike",
    "Picture",
    "Pipeline",
    "PlanStep",
    "Precision",
    "PrecisionPlan",
    "Recording",
    "Report",
    "Row",
    "RowByRow",
    "Selection",
    "Source",
    "StageName",
    "Step",
    "Suspect",
    "Unchecked",
    "Values",
    "Verdict",
    "Where",
    "assert_consistent",
    "capture",
    "diagnose_export",
    "find_first_divergence",
    "map_modules",
    "plan_precision",
    "promote_outputs",
    "record",
]
