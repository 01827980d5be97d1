"""The report's text, HTML, JSON and overlays."""

import json
import math
import re
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import onnx
import pandas
import pytest
from graphs import change_weight, mlp, run

import divergence as dv
from divergence.report.modules import by_module
from divergence.report.text import shortened

HOSTILE = "<script>alert(1)</script>[bold]\x1b[31m\"'../../x\n"


def diverged(name="mm1", change=lambda w: w * 2):
    model, feeds = mlp()
    broken = change_weight(change_weight(model, "w1", change), "w2", lambda w: w * 1.01)
    next(node for node in broken.graph.node if node.name == "mm1").name = name
    return dv.find_first_divergence(model, broken, feeds)


def test_text_fits_one_screen_and_leads_with_the_answer():
    lines = str(diverged()).splitlines()
    assert lines[0].startswith("DIVERGED") and "'y'" in lines[0]
    assert lines[lines.index("") + 1].startswith("First divergence: MatMul 'mm1'")
    assert len(lines) <= 24 and max(map(len, lines)) <= 100


def test_sides_and_steps_have_names_of_their_own():
    report = diverged()
    assert report.reference != report.candidate
    assert "reference's optimizer match, model diverged, candidate's optimizer match" in str(report)


def test_the_op_has_one_figure_and_it_is_explained():
    report = diverged()
    _, expected, actual = report.first.values()
    gap, times = re.findall(r"(?:up to|That is) ([\d.,]*\d)", report.first.observation)
    assert float(gap) == pytest.approx(abs(actual - expected).max(), rel=0.05)
    assert float(times.replace(",", "")) == pytest.approx(report.first.error / 3e-5, rel=0.05)
    other = replace(report.suspects[1], cause="unknown")
    assert "share of the error in the outputs" in str(
        replace(report, suspects=(report.first, other))
    )


def test_names_are_never_cut_where_they_differ():
    names = [f"/model/encoder/stages.{at}/layers.0/shortcut/convolution/Conv" for at in (1, 2)]
    assert shortened([*names, "head"], 20) == [
        "...1/layers.0/shortcut/convolution/Conv",
        "...2/layers.0/shortcut/convolution/Conv",
        "head",
    ]
    assert shortened(["/a/long/path/to/LayerNormalization"], 25) == ["...to/LayerNormalization"]
    assert shortened(["DynamicQuantizeLinear"], 9) == ["DynamicQuantizeLinear"]


def test_error_by_module_opens_at_the_suspect_and_stays_small():
    names = [f"blocks.{block}.part{part}" for block in range(200) for part in range(10)]
    rows = [dv.Row(0, "export", n, "Add", (), n, 1e-7, None, ()) for n in names]
    rows[1234] = replace(rows[1234], error=0.25)
    tree = by_module(rows, [replace(diverged().first, module=names[1234])])
    opened = re.findall(r"<details open><summary><span class=dv-line><span>(\w+)", tree)
    assert opened == ["blocks", "123"] and "25%, 1 suspect" in tree
    assert "and 160 more" in tree and tree.count("dv-line") < 200


def test_report_is_neither_true_nor_false():
    with pytest.raises(dv.DivergenceError, match="verdict"):
        bool(diverged())


def test_assert_consistent():
    model, feeds = mlp()
    assert dv.assert_consistent(dv.OnnxReference(model), model, feeds).verdict == "match"
    with pytest.raises(AssertionError, match="First divergence: MatMul 'mm1'"):
        dv.assert_consistent(model, change_weight(model, "w1", lambda w: -w), feeds)


def test_progress_goes_to_stderr_and_only_when_asked(capfd, monkeypatch):
    model, feeds = mlp()
    dv.find_first_divergence(model, model, feeds)
    assert capfd.readouterr() == ("", "")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    dv.find_first_divergence(model, model, feeds, progress=True)
    out, err = capfd.readouterr()
    assert not out and "Running both sides" in err


def test_values_and_rows():
    report = diverged()
    inputs, reference, candidate = report.first.values()
    assert list(inputs) == ["h1"] and np.allclose(candidate, 2 * reference)
    (weight,) = (each for each in mlp()[0].graph.initializer if each.name == "w1")
    assert np.allclose(reference, inputs["h1"] @ onnx.numpy_helper.to_array(weight), atol=1e-5)
    frame = pandas.DataFrame(report.rows()).set_index("node")
    assert frame.error.idxmax() == "mm1"
    assert frame.error["h2"] < 1e-6 < frame.accumulated["h2"]


def test_json_is_strict_and_round_trips(tmp_path):
    def refuse(word):
        raise AssertionError(word)

    report, path = diverged(HOSTILE, lambda w: w * np.inf), tmp_path / "r.json"
    assert report.first.error == math.inf
    report.save(path)
    assert json.loads(path.read_text(), parse_constant=refuse)["version"] == 3
    loaded = dv.Report.load(path)
    assert loaded == report and loaded._repr_html_() == report._repr_html_()
    for live in (
        loaded.first.values,
        lambda: loaded.first.fix.model,
        lambda: loaded.save(tmp_path / "a.onnx"),
    ):
        with pytest.raises(dv.DivergenceError, match="loaded report"):
            live()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{", "not a saved report"),
        ("[]", "lacks"),
        ('{"format": "divergence-report", "version": 9}', "Upgrade"),
    ],
)
def test_loading_something_else(text, words, tmp_path):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(dv.DivergenceError, match=words):
        dv.Report.load(tmp_path / "r.json")


def test_names_stay_text(tmp_path):
    report, tags = diverged(HOSTILE), []
    assert "\x1b" not in str(report) and "[bold]" in str(report)
    report.save(tmp_path / "r.html")
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.feed((tmp_path / "r.html").read_text())
    assert "script" not in tags and tags.count("svg") == 6
    folder = report.first.save_reproducer(tmp_path / "bug")
    assert "alert" not in (folder / "reproduce.py").read_text()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bug", "r.html"]


def test_overlays(tmp_path):
    report = diverged()
    report.save(tmp_path / "a.onnx")
    nodes = {node.name: node for node in onnx.load(tmp_path / "a.onnx").graph.node}
    assert nodes["mm1"].doc_string.startswith("SUSPECT 1 (weights")
    assert "divergence.model.error" in [entry.key for entry in nodes["mm0"].metadata_props]
    assert run(tmp_path / "a.onnx", mlp()[1])[0].shape == (4, 32)
    report.save_node_data(tmp_path / "n.json")
    data = json.loads((tmp_path / "n.json").read_text())
    assert data["results"]["mm1"] == {"value": report.first.error}
    assert set(data["thresholds"][0]) == {"value", "bgColor"}
    with pytest.raises(dv.DivergenceError, match="End it in"):
        report.save(tmp_path / "r.txt")
