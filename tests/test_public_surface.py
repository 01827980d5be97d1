"""Every public name, argument, field and flag. A release may add to these, and nothing else."""

import dataclasses
import inspect
import re
import typing

import pytest

import divergence as dv
from divergence.cli.options import parser

COMPARE = (
    "reference candidate inputs=None *samples=None *outputs=None *thorough=False *rtol=None "
    "*atol=None *progress=None *where=None *time_limit=None *metric='rms' *target=None"
)
CALLABLES = {
    "find_first_divergence": f"{COMPARE} *explore=False",
    "assert_consistent": f"{COMPARE} *explore=True",
    "plan_precision": (
        "reference candidate inputs=None *samples=None *metric='rms' *target *outputs=None "
        "*where=None *time_limit=None *progress=None"
    ),
    "promote_outputs": "model names=None",
    "map_modules": "module model inputs",
    "diagnose_export": "module inputs *options=None",
    "Eager": "module *device=None *dtype=None *autocast=None",
    "OnnxReference": "model",
    "OnnxRuntime": (
        "model provider='cpu' *optimize=True *provider_options=None *session_options=None "
        "*disabled_optimizers=() *custom_op_libraries=() *python=None"
    ),
    "CustomRuntime": "model load *name='custom runtime' *precision=None",
    "Recording": "model values *precision=None *runner=None",
    "Pipeline": "function *name=None",
    "RowByRow": "side",
    "record": "side inputs path *values=None",
    "capture": "target *max_bytes=1073741824",
}
# In their order, since they can be given by position.
FIELDS = {
    "Report": (
        "verdict reference candidate first suspects outputs steps unchecked notes fallback "
        "environment sample samples samples_diverged sessions figures caveats diverged_at "
        "metric score target calls explored models input_shapes"
    ),
    "Suspect": (
        "node op_type path nodes module source stage cause explanation error impact optimizers "
        "fix estimated context observation picture remedy sample call"
    ),
    "CallPair": "reference candidate agrees summary error reference_source source",
    "Fix": "description is_patch",
    "Source": "file line text",
    "Output": "agrees error worst index summary cosine snr",
    "PlanStep": "nodes score size",
    "PrecisionPlan": (
        "nodes metric target score held_out_score samples held_out size float_size quantised "
        "total steps notes left_out"
    ),
    "Step": "stage verdict reference candidate error",
    "Unchecked": "node reason",
    "Row": "step stage node op_type path module error accumulated inputs",
    "Picture": "shape histogram heat sampled images",
    "ExportDiagnosis": "module explanation source worked",
    "Values": "inputs reference candidate",
    "ModuleMap": "",
}
MEMBERS = {  # a method's arguments, or None for a property
    "Report": {
        "inputs": None,
        "rows": "self",
        "save": "self path",
        "save_node_data": "self path",
        "load": "path",
    },
    "Suspect": {"label": None, "values": "self", "save_reproducer": "self folder"},
    "Fix": {"model": None, "save": "self path"},
    "PrecisionPlan": {"meets_target": None, "model": None, "save": "self path"},
    "ModuleMap": {"module_of": "self node", "nodes_of": "self module"},
}
LITERALS = {
    "Verdict": "match diverged inconclusive",
    "StageName": "export post-export provider optimizer model inputs between-calls outputs",
    "Precision": "tf32 float16 bfloat16",
    "CauseName": (
        "training-mode attribute weights frozen-value missing-op extra-op translation tie "
        "amplified precision non-finite rewrite kernel unspecified nondeterministic stored-type "
        "batch preprocessing handover postprocessing unknown"
    ),
}
FLAGS = (
    "command model other module provider provider_option optimize inputs shape seed outputs "
    "thorough rtol atol save_fix reproducer save verbose time_limit python precision runner "
    "metric target explore save_inputs where where_not session_option disable_optimizers "
    "custom_op_library"
)


def shape(function):
    parameters = inspect.signature(function).parameters.values()
    return " ".join(
        "*" * (p.kind == p.KEYWORD_ONLY)
        + p.name
        + ("" if p.default is p.empty else f"={p.default!r}")
        for p in parameters
    )


def public_fields(kind):
    names = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    return [name for name in getattr(kind, "_fields", names) if not name.startswith("_")]


def test_names():
    others = {"Calls", "DivergenceError", "Metric", "PathLike", "Selection", "Where"}
    assert set(dv.__all__) == {*CALLABLES, *FIELDS, *LITERALS, *others}
    assert {name: shape(getattr(dv, name)) for name in CALLABLES} == CALLABLES
    assert {name: " ".join(typing.get_args(getattr(dv, name))) for name in LITERALS} == LITERALS
    assert set(vars(parser().parse_args(["compare", "m"]))) == set(FLAGS.split())


@pytest.mark.parametrize("name", FIELDS)
def test_fields_and_methods(name):
    kind = getattr(dv, name)
    assert public_fields(kind) == FIELDS[name].split()
    members = {each for each in dir(kind) if not each.startswith("_")}
    members -= {*public_fields(kind), *(dir(tuple) if name == "Values" else ())}
    found = {each: getattr(kind, each) for each in members}
    assert {k: shape(v) if callable(v) else None for k, v in found.items()} == MEMBERS.get(name, {})


def own_types(hint):
    if getattr(hint, "__module__", "").startswith("divergence"):
        yield hint
    for each in typing.get_args(hint):
        yield from own_types(each)


def test_every_type_that_is_named_can_be_imported():
    public = [getattr(dv, name) for name in (*CALLABLES, *FIELDS)]
    public += [
        getattr(getattr(dv, k), m) for k in MEMBERS for m, args in MEMBERS[k].items() if args
    ]
    hints = [h for each in public for n, h in typing.get_type_hints(each).items() if n[0] != "_"]
    named = {kind.__name__ for hint in hints for kind in own_types(hint)}
    assert {"Fix", "Source", "ModuleMap"} <= named <= set(dv.__all__)


@pytest.mark.parametrize("name", CALLABLES)
def test_help_covers_every_argument(name):
    text = getattr(dv, name).__doc__
    described = " ".join(re.findall(r"^ +([\w, ]+): ", text.partition("Args:")[2], re.MULTILINE))
    assert set(inspect.signature(getattr(dv, name)).parameters) <= set(
        re.findall(r"\w+", described)
    )
    assert "Example:" in text
