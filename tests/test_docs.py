"""The examples in the manual and in the docstrings run, and print what is shown."""

import doctest
import re
import runpy
import shlex
import subprocess
import sys
import typing
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from graphs import normal, parse, run, set_attribute
from narrowing import narrow

import divergence as dv
from divergence.causes import registry
from divergence.pytorch.example import exported_example

ROOT = Path(__file__).parents[1]
WITH_OUTPUT = [ROOT / "README.md", *sorted(ROOT.glob("docs/guides/*.md"))]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
FIGURE = r"\d+(?:,\d{3})*(?:\.\d+)?(?:e[+-]\d+)?"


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
    return {"module": module, "x": x}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("name", ["report", "api", "causes", "precision", "exploring"])
def test_python_examples_run(name, workspace):
    examples = blocks(f"docs/reference/{name}.md", "python")
    assert examples
    for block in examples:
        exec(block, workspace)


@pytest.mark.slow
def test_examples_of_remote_sides(workspace, openvino, capsys):
    for block in blocks("docs/reference/remote.md", "python"):
        exec(block, workspace)
    printed = capsys.readouterr().out
    assert printed.count("MATCH") == 2 and printed.endswith("(1, 2)\n")


def test_command_examples_run(workspace):
    examples = blocks("docs/reference/cli.md", "sh")[0].splitlines()
    done = [
        subprocess.run(
            [sys.executable, "-m", *shlex.split(line, comments=True)], capture_output=True
        )
        for line in examples
    ]
    assert [each.returncode for each in done] == [0, 0, 1, 1, 0, 0, 0]
    assert Path("fixed.onnx").exists() and Path("report.md").exists()


def marks_for(page):
    return pytest.mark.cuda if page.stem in ("README", "cuda") else pytest.mark.slow


@pytest.mark.parametrize(
    "page", [pytest.param(each, marks=marks_for(each), id=each.stem) for each in WITH_OUTPUT]
)
@pytest.mark.filterwarnings("ignore")
def test_examples_print_what_their_page_shows(page, tmp_path, monkeypatch):
    """If this fails after a change of wording, run docs/refresh.py on the page."""
    monkeypatch.chdir(tmp_path)
    shown = page.read_text()
    printed = runpy.run_path(ROOT / "docs" / "refresh.py")["Example"]().refreshed(shown)
    assert "DIVERGED" in printed
    assert words_of(printed) == words_of(shown)
    for ours, theirs in zip(figures_of(printed), figures_of(shown), strict=True):
        is_rounding = max(ours, theirs) < 2e-3  # such figures depend on the processor
        assert is_rounding or ours == pytest.approx(theirs, rel=0.5)


def stable_part(page):
    """Leave out versions, pytest's time, and the element that happens to be the worst."""
    changing = r"\d+\.\d+\.\d+[\w+]*|\d+ warnings? in \S+|At\s+\[[^`]*?(?=onnx\.reference)"
    return re.sub(changing, "", page, flags=re.DOTALL)


def words_of(page):
    text = re.sub(r"agree\s+exactly|agree\s+\(largest\s+gap\s+\S+\)", "agree", stable_part(page))
    return re.sub(FIGURE, "0", re.sub(r"^E\b", "", text, flags=re.MULTILINE)).split()


def figures_of(page):
    text = re.sub(r"\(largest\s+gap\s+\S+\)", "", stable_part(page))
    return [float(each.replace(",", "")) for each in re.findall(FIGURE, text)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text()):
        name, _, anchor = target.partition("#")
        file = page.parent / name if name else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in anchors, target


def test_reference_names_every_flag_and_cause():
    flags = re.findall(r'"(--[a-z-]+)"', (ROOT / "divergence/cli/options.py").read_text())
    page = (ROOT / "docs/reference/cli.md").read_text()
    assert [flag for flag in flags if f"`{flag}" not in page] == ["--version"]
    page = (ROOT / "docs/reference/causes.md").read_text()
    assert [name for name in typing.get_args(dv.CauseName) if f"`{name}`" not in page] == []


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
