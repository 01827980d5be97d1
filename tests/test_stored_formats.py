"""What a release stored must open, whole. The files in `data/` are never written again."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import set_attribute

import divergence as dv

DATA = Path(__file__).parent / "data"
STORED_REPRODUCER = DATA / "reproducer-v1"


def kept_in(old, new):
    """Tell whether every stored value is still there. A later release may store more."""
    if isinstance(old, dict):
        return all(key in new and kept_in(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(kept_in, old, new))
    return old == new


@pytest.mark.parametrize("name", ["report-v1.json", "report-v1-export.json", "report-v2.json"])
def test_report_loses_nothing(name, tmp_path):
    report = dv.Report.load(DATA / name)
    report.save(tmp_path / "again.json")
    old = json.loads((DATA / name).read_text())
    del old["version"]
    assert kept_in(old, json.loads((tmp_path / "again.json").read_text()))
    assert report.first.node in str(report) and report.first.node in report._repr_html_()


def test_report_has_its_types():
    report = dv.Report.load(DATA / "report-v1-export.json")
    first = report.first
    assert (first.op_type, first.cause, first.fix.is_patch) == ("LeakyRelu", "attribute", True)
    assert (first.source.file, first.source.line, first.picture.shape) == ("model.py", 11, (2, 4))
    assert (report.sample, report.samples, report.outputs["scores"].agrees) == (1, 2, False)


def test_report_of_version_2_has_its_types():
    report = dv.Report.load(DATA / "report-v2.json")
    assert (report.caveats, report.diverged_at) == (("where= left elements out",), (1, 2))
    assert (report.metric, report.target, report.first.remedy) == ("rms", 0.01, "set alpha to 0.1")


def test_recording_still_opens():
    model = STORED_REPRODUCER / "model.onnx"
    right, _ = set_attribute(onnx.load(model), "LeakyRelu", "alpha", 0.1)
    recording = dv.Recording(model, DATA / "v1.recording")
    assert dv.find_first_divergence(model, recording, thorough=True).verdict == "match"
    assert dv.find_first_divergence(right, recording).first.cause == "attribute"


@pytest.fixture(scope="module")
def new_reproducer(tmp_path_factory):
    """A folder that this release writes for the fault in the stored one."""
    model = STORED_REPRODUCER / "model.onnx"
    right, _ = set_attribute(onnx.load(model), "LeakyRelu", "alpha", 0.1)
    x = np.load(STORED_REPRODUCER / "data.npz")["input_0"]
    suspect = dv.find_first_divergence(right, model, x).first
    return suspect.save_reproducer(tmp_path_factory.mktemp("new") / "bug")


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*")}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def assert_script_judges(script, source, folder):
    """Run a script in a copy of another folder: first with its fault, and then without."""
    shutil.copytree(source, folder)
    shutil.copyfile(script, folder / "reproduce.py")
    command = [sys.executable, folder / "reproduce.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "FAULT SHOWN" in done.stdout, done.stderr
    right, _ = set_attribute(onnx.load(folder / "model.onnx"), "LeakyRelu", "alpha", 0.1)
    onnx.save(right, folder / "model.onnx")
    assert subprocess.run(command, capture_output=True).returncode == 0


def test_new_reproducer_has_the_stored_files_and_keys(new_reproducer):
    assert files_in(new_reproducer) >= files_in(STORED_REPRODUCER)
    new, stored = config_of(new_reproducer), config_of(STORED_REPRODUCER)
    assert new["format"] == stored["format"]
    for key, value in stored.items():
        assert type(new[key]) is type(value), key


def test_stored_script_runs_a_new_reproducer(new_reproducer, tmp_path):
    assert_script_judges(STORED_REPRODUCER / "reproduce.py", new_reproducer, tmp_path / "bug")


def test_new_script_runs_the_stored_reproducer(new_reproducer, tmp_path):
    assert_script_judges(new_reproducer / "reproduce.py", STORED_REPRODUCER, tmp_path / "bug")


@pytest.mark.parametrize("inputs", ["data.npz", "test_data_set_0"])
def test_reproducer_opens_on_the_command_line(inputs, tmp_path):
    folder = STORED_REPRODUCER
    right, _ = set_attribute(onnx.load(folder / "model.onnx"), "LeakyRelu", "alpha", 0.1)
    onnx.save(right, tmp_path / "right.onnx")
    command = [
        "compare",
        tmp_path / "right.onnx",
        folder / "model.onnx",
        "--inputs",
        folder / inputs,
    ]
    done = subprocess.run(
        [sys.executable, "-m", "divergence", *command], capture_output=True, text=True
    )
    assert done.returncode == 1 and "alpha is 0.3" in done.stdout
