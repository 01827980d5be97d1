"""The examples in the manual and in the docstrings run."""

import copy
import doctest
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from applications import photo
from graphs import normal, parse, run, set_attribute
from modules import export
from narrowing import narrow

import divergence as dv
from divergence.causes import registry
from divergence.pytorch.example import exported_example

ROOT = Path(__file__).parents[1]


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The names and files that the manual's examples take for granted."""
    x = torch.rand(1, 3, 10, 10)
    module, model = exported_example(x.numpy())
    onnx.save(model, tmp_path / "healthy.onnx")
    onnx.save(model, tmp_path / "float.onnx")
    onnx.save(
        narrow("QDQ", model, [{model.graph.input[0].name: x.numpy()}]), tmp_path / "int8.onnx"
    )
    broken, _ = set_attribute(
        model, "Resize", "coordinate_transformation_mode", "pytorch_half_pixel", 1
    )
    onnx.save(broken, tmp_path / "model.onnx")
    np.savez(tmp_path / "sample.npz", x.numpy())
    (tmp_path / "mymodel.py").write_text(
        "import numpy\nfrom divergence.pytorch.example import exported_example\n"
        "def build(): return exported_example(numpy.zeros((1, 3, 10, 10), 'f'))[0]\n"
    )
    monkeypatch.chdir(tmp_path)
    return {"module": module, "rewritten": copy.deepcopy(module), "x": x}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{name}.md" for name in ("report", "api", "causes", "precision"))]
)
def test_python_examples_run(page, workspace):
    assert blocks(page, "python")
    for block in blocks(page, "python"):
        exec(block, workspace)


def test_two_programs_print_what_their_page_shows(workspace, capsys):
    axes = {"x": {2: "height", 3: "width"}}
    onnx.save(
        export(workspace["module"], workspace["x"], input_names=["x"], dynamic_axes=axes),
        "healthy.onnx",
    )
    photo((240, 160)).save("photo.jpg")
    Path("example.py").write_text(code := blocks("docs/programs.md", "python")[0])
    exec(compile(code, "example.py", "exec"), workspace)
    shown = blocks("docs/programs.md", "text")[0]
    assert without_figures(capsys.readouterr().out) == without_figures(shown)


def test_exploring_prints_what_its_page_shows(workspace, capsys):
    for block in blocks("docs/exploring.md", "python"):
        exec(compile(block, "example.py", "exec"), workspace)
    assert capsys.readouterr().out.split() == blocks("docs/exploring.md", "text")[0].split()


def without_figures(text):  # the last digits depend on the processor
    return re.sub(r"\d[\d.e+-]*", "0", text).split()


@pytest.mark.slow
def test_examples_of_sides_that_are_elsewhere(workspace, old_python, openvino, capsys):
    workspace["old_python"] = old_python
    for block in blocks("docs/elsewhere.md", "python"):
        exec(block, workspace)
    printed = capsys.readouterr().out
    assert printed.count("MATCH") == 3 and "1.17.3" in printed and printed.endswith("(1, 2)\n")


def test_command_examples_run(workspace):
    lines = [
        shlex.split(line, comments=True) for line in blocks("docs/cli.md", "sh")[0].splitlines()
    ]
    done = [
        subprocess.run([sys.executable, "-m", *line], capture_output=True, text=True)
        for line in lines
    ]
    assert [each.returncode for each in done] == [0, 0, 1, 1, 0, 0, 0]
    assert Path("fixed.onnx").exists() and Path("report.html").exists()
    assert without_figures(done[0].stdout) == without_figures(blocks("README.md", "text")[0])


def test_docstring_examples_run(workspace):
    public = {name: getattr(dv, name) for name in dv.__all__}
    runner, parser = doctest.DocTestRunner(), doctest.DocTestParser()
    for name, each in public.items():
        runner.run(parser.get_doctest(each.__doc__ or "", public | workspace, name, None, 0))
    assert runner.failures == 0 and runner.tries >= 20


def test_example_of_a_cause_finds_its_fault(monkeypatch):
    names = {}
    exec(blocks("docs/contributing.md", "py")[0], names)
    monkeypatch.setattr(registry, "CAUSES", (names["swapped_operands"],))
    text = "g (float[8] x) => (float[8] y) {{ t = Tanh(x)  y = Sub({}) }}"
    right, wrong = parse(text.format("x, t")), parse(text.format("t, x"))
    fix = dv.find_first_divergence(right, wrong, normal(8)).first.fix
    assert fix.description.startswith("swap them")
    assert np.array_equal(run(fix.model, [normal(8, seed=1)]), run(right, [normal(8, seed=1)]))
