"""The layers, the public surface, and the manual's examples."""

import ast
import contextlib
import copy
import dataclasses
import inspect
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from graphs import set_attribute

import divergence as dv
from divergence.cli.options import parser
from divergence.eager.example import exported_example

ROOT = Path(__file__).parents[1]
LAYERS = [
    "errors",
    "progress",
    "numerics",
    "report",
    "graph",
    "runtime",
    "eager",
    "bisector",
    "causes",
    "assemble",
    "api",
    "__init__",
    "cli",
    "__main__",
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            yield node.module


def test_imports_point_down():
    for path in (ROOT / "divergence").rglob("*.py"):
        layer = path.relative_to(ROOT / "divergence").parts[0].removesuffix(".py")
        for name in imports(path):
            top, inner, *_ = [*name.split("."), "__init__"]
            assert top != "torch" or layer == "eager", path
            assert top != "divergence" or LAYERS.index(inner) <= LAYERS.index(layer), (path, name)


def test_import_is_light():
    code = (
        "import sys, divergence; print({'torch', 'onnxruntime', 'networkx', 'rich'} & "
        "set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def shape(function):
    parameters = inspect.signature(function).parameters.values()
    return " ".join(
        "*" * (p.kind == p.KEYWORD_ONLY)
        + p.name
        + ("" if p.default is p.empty else f"={p.default!r}")
        for p in parameters
    )


def test_public_surface():
    compare = (
        "reference candidate inputs=None *samples=None *outputs=None *thorough=False *rtol=None "
        "*atol=None *progress=None"
    )
    callables = {
        "find_first_divergence": compare,
        "assert_consistent": compare,
        "promote_outputs": "model names=None",
        "map_modules": "module model inputs",
        "diagnose_export": "module inputs *options=None",
        "Eager": "module *device=None *dtype=None",
        "OnnxReference": "model",
        "OnnxRuntime": (
            "model provider='cpu' *optimize=True *provider_options=None *session_options=None "
            "*disabled_optimizers=() *custom_op_libraries=()"
        ),
    }
    assert set(dv.__all__) == {*callables, "DivergenceError", "Report", "Suspect"}
    assert {name: shape(getattr(dv, name)) for name in callables} == callables
    members = {
        dv.Report: (
            "verdict reference candidate first suspects outputs steps unchecked notes fallback "
            "environment sample samples samples_diverged sessions figures rows save "
            "save_node_data load"
        ),
        dv.Suspect: (
            "node op_type path nodes module source stage cause explanation error impact "
            "optimizers fix estimated context observation picture label values save_reproducer"
        ),
    }
    for kind, names in members.items():
        found = {*dir(kind), *(field.name for field in dataclasses.fields(kind))}
        assert {name for name in found if not name.startswith("_")} == set(names.split())
    flags = (
        "command model other module provider provider_option optimize inputs shape seed outputs "
        "thorough rtol atol save_fix reproducer save"
    )
    assert set(vars(parser().parse_args(["compare", "m"]))) == set(flags.split())


@pytest.fixture
def workspace(tmp_path):
    """The names and files that the manual's examples take for granted."""
    x = torch.rand(1, 3, 10, 10)
    module, model = exported_example(x.numpy())
    onnx.save(model, tmp_path / "healthy.onnx")
    broken, _ = set_attribute(
        model, "Resize", "coordinate_transformation_mode", "pytorch_half_pixel", 1
    )
    onnx.save(broken, tmp_path / "model.onnx")
    np.savez(tmp_path / "sample.npz", x.numpy())
    (tmp_path / "mymodel.py").write_text(
        "import numpy\nfrom divergence.eager.example import exported_example\n"
        "def build(): return exported_example(numpy.zeros((1, 3, 10, 10), 'f'))[0]\n"
    )
    with contextlib.chdir(tmp_path):
        yield {"module": module, "rewritten": copy.deepcopy(module), "x": x}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/report.md", "docs/api.md", "docs/causes.md"])
def test_python_examples_run(page, workspace):
    assert blocks(page, "python")
    for block in blocks(page, "python"):
        exec(block, workspace)


def test_command_examples_run(workspace):
    lines = [
        shlex.split(line, comments=True) for line in blocks("docs/cli.md", "sh")[0].splitlines()
    ]
    done = [
        subprocess.run([sys.executable, "-m", *line], capture_output=True, text=True)
        for line in lines
    ]
    assert [each.returncode for each in done] == [0, 0, 1, 1]
    assert Path("fixed.onnx").exists() and Path("report.html").exists()

    def without_figures(text):  # the last digits depend on the processor
        return re.sub(r"\d[\d.e+-]*", "0", text).split()

    assert without_figures(done[0].stdout) == without_figures(blocks("README.md", "text")[0])
