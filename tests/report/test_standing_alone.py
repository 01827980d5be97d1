"""A report can be understood by someone who has only the report."""

import importlib.metadata
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from graphs import change_weight, mlp, normal, parse
from markdown_it import MarkdownIt
from modules import Op, export
from PIL import Image
from report.test_report import diverged

import divergence as dv
from divergence.assemble.subjects import input_forms
from divergence.errors import exit_reason
from divergence.report.text import percent


def saved(report, path):
    report.save(path)
    return path.read_text()


def rendered(markdown):
    return MarkdownIt().enable(["table", "strikethrough"]).render(markdown)


@pytest.fixture
def two_files(tmp_path):
    model, feeds = mlp()
    for folder, each in (("old", model), ("new", change_weight(model, "w1", lambda w: w * 2))):
        (tmp_path / folder).mkdir()
        onnx.save(each, tmp_path / folder / "m.onnx")
    return dv.find_first_divergence(tmp_path / "old/m.onnx", tmp_path / "new/m.onnx", feeds)


def test_every_form_names_models_inputs_and_versions(two_files, tmp_path):
    two_files.save(tmp_path / "r.json")
    loaded = dv.Report.load(tmp_path / "r.json")
    assert (loaded.models, loaded.input_shapes) == (
        ("old/m.onnx", "new/m.onnx"),
        {"x": "float32[4, 32]"},
    )
    page = saved(loaded, tmp_path / "r.html")
    for form in (str(loaded), saved(loaded, tmp_path / "r.md"), page):
        wanted = "old/m.onnx", "new/m.onnx", "float32[4, 32]", onnxruntime.__version__
        assert [each for each in wanted if each not in form] == []
        assert str(tmp_path) not in form
    assert "<title>old/m.onnx vs new/m.onnx: diverged" in page


@pytest.mark.parametrize("name", ["report-v1.json", "report-v2.json"])
def test_older_report_saves_as_markdown(name, tmp_path):
    report = dv.Report.load(Path(__file__).parents[1] / "data" / name)
    markdown = saved(report, tmp_path / "r.md")
    assert report.first.op_type in markdown and report.candidate in markdown


def test_module_goes_by_its_class_and_its_arguments():
    class Scale(torch.nn.Module):
        def forward(self, x: torch.Tensor, extra: dict[str, torch.Tensor]):
            return x * extra["gain"]

    sample = torch.ones(2, 3), {"gain": torch.ones(3, dtype=torch.int64)}
    report = dv.find_first_divergence(Scale(), torch.jit.script(Scale()), sample)
    assert report.models == ("Scale", "Scale")
    assert report.input_shapes == {"x": "float32[2, 3]", "extra.gain": "int64[3]"}


def test_a_programs_sample_is_described_and_its_text_is_not_shown(tmp_path):
    (path := tmp_path / "photo.jpg").touch()
    sample = "my secret", str(path), Image.new("RGB", (4, 3)), [1, 2], 0.5
    report = dv.find_first_divergence(lambda *_: 1.0, lambda *_: 1.0, sample)
    assert report.models == ("no model that was seen",) * 2  # it may have called another runtime
    assert list(report.input_shapes.values()) == [
        "a text of 9 characters",
        "photo.jpg",
        "RGB image of 4x3",
        "list[2]",
        "0.5",
    ]


@pytest.mark.parametrize(
    "name", ["a | <b>x</b> [y](z) ![i](j) *k*", "```\n# x\n````", "`", "~~~ @user #12 http://a.b"]
)
def test_names_in_markdown_are_only_ever_code(name, tmp_path):
    plain = diverged()
    report = replace(diverged(name), models=(name, name), input_shapes={name: name}, notes=(name,))
    pages = [rendered(saved(each, tmp_path / "r.md")) for each in (plain, report)]
    outside_code = [re.sub(r"<code.*?</code>", "", page, flags=re.DOTALL) for page in pages]
    assert outside_code[0] == outside_code[1]


def test_first_suspect_is_marked_wherever_it_ranks(tmp_path):
    report = diverged()
    first = replace(report.first, impact=0.001, remedy="")
    others = [replace(first, node=f"n{at}", path=(9 + at,), impact=0.1) for at in range(9)]
    report = replace(report, first=first, suspects=(*others, first))
    (row,) = [line for line in str(report).splitlines() if "<- first" in line]
    assert row.split()[:2] == ["10", "mm1"]
    assert "and 3 more" in str(report)
    assert row in saved(report, tmp_path / "r.md")
    assert re.search(
        r"<td>10 \(first\)(</td><td>[^<]*){3}</td><td>mm1<", saved(report, tmp_path / "r.html")
    )


def test_node_that_gives_an_image_shows_both(tmp_path):
    text = "g (float[1,{0},20,20] x) => (float[1,{0},20,20] y) {{ y = {1}(x) }}"
    for channels, count in ((3, 2), (8, 0)):
        models = [parse(text.format(channels, op)) for op in ("Relu", "Abs")]
        report = dv.find_first_divergence(*models, normal(1, channels, 20, 20))
        page = saved(report, tmp_path / "r.html")
        assert page.count("<img") == count and "Heat map" in page


def test_ops_go_by_the_names_that_the_user_wrote():
    def overwrite(x):
        y = x.sin()
        y.narrow(1, 0, 2).copy_(x[:, 2:].exp())
        return y.cumsum(1)

    x = torch.randn(3, 4)
    report = dv.find_first_divergence(Op(overwrite), export(Op(lambda x: x.cos().abs()), x), x)
    assert "copy_" in str(report)
    assert "write_through_view" not in str(report) and "92233720" not in str(report)


def test_swapped_inputs_are_called_that():
    model = parse("g (float[2,3] a, float[3,4] b) => (float[2,4] y) { y = MatMul(a, b) }")
    with pytest.raises(dv.DivergenceError, match="'a' and 'b' seem to be swapped"):
        dv.find_first_divergence(model, model, (normal(3, 4), normal(2, 3)))
    with pytest.raises(dv.DivergenceError, match="'a' has shape"):
        dv.find_first_divergence(model, model, (np.ones((3, 4), "f"), normal(3, 4)))


def test_any_signal_has_a_name():
    assert [exit_reason(code) for code in (-11, -35, 3)] == ["SIGSEGV", "signal 35", "exit code 3"]


def test_line_in_a_notebook_has_no_file_name():
    assert str(dv.Source("/tmp/ipykernel_71/3842402986.py", 8, "")) == "a notebook cell, line 8"
    assert str(dv.Source("/home/me/model.py", 8, "")) == "model.py:8"


def test_any_sample_gets_a_short_description():
    class Shy:
        shape = dtype = property(lambda self: 1 / 0)

    loop = []
    loop.append(loop)
    forms = input_forms({"shy": Shy(), "loop": loop, "rows": [np.ones(2)] * 1000})
    assert forms == {"shy": "Shy", "loop.0.0": "list[1]", "rows": "list[1000]"}


def test_markdown_names_the_op_and_the_graphs_origin_and_explains_only_its_own_terms(tmp_path):
    model, feeds = mlp()
    other = change_weight(model, "w1", lambda w: w * 2)
    other.producer_name, other.producer_version = "converter", "1.2"
    report = dv.find_first_divergence(model, other, feeds)
    markdown = saved(report, tmp_path / "r.md")
    assert markdown.splitlines()[0].endswith("diverged at `MatMul`")
    assert f"opset {model.opset_import[0].version}, written by converter 1.2" in markdown
    assert "eager" not in markdown and "checked fix" in markdown


def test_webgpus_own_release_is_named(webgpu, tmp_path):
    model, feeds = mlp()
    report = dv.find_first_divergence(model, dv.OnnxRuntime(model, webgpu), feeds)
    release = importlib.metadata.version("onnxruntime-ep-webgpu")
    assert re.search(f"onnxruntime-ep-webgpu +{release}", saved(report, tmp_path / "r.md"))


def test_pictures_give_a_folded_layer_the_suspects_error(tmp_path):
    nn, x = torch.nn, torch.rand(2, 3, 16, 16)
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
    report = dv.find_first_divergence(module, export(module, x), x)
    page, figure = saved(report, tmp_path / "r.html"), percent(report.first.error)
    assert (report.first.module, report.first.cause) == ("1", "training-mode")
    assert f"Conv, off by {figure}" in page and f"{figure}, 1 suspect" in page
