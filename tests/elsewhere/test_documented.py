"""The page on remote sides: its snippets run, on the real components."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import change_weight, mlp, run

import divergence as dv

PAGE = (Path(__file__).parents[2] / "docs" / "reference" / "remote.md").read_text()
DRIVER = """
import * as ort from "onnxruntime-web";
import { readFileSync } from "node:fs";
import { record } from "./record.mjs";

ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create(readFileSync("promoted.onnx"));
const data = Float32Array.from({ length: 128 }, (_, at) => Math.sin(at));
await record(session, { x: new ort.Tensor("float32", data, [4, 32]) }, "values");
"""


@pytest.mark.slow
@pytest.mark.parametrize("stale", [None, "w1"])
def test_raw_files_from_the_web_runtime(node_modules, tmp_path, stale):
    model, _ = mlp()
    deployed = change_weight(model, stale, lambda w: w * 1.1) if stale else model
    onnx.save(dv.promote_outputs(deployed), tmp_path / "promoted.onnx")
    (tmp_path / "node_modules").symlink_to(node_modules)
    (tmp_path / "record.mjs").write_text(re.search(r"```js\n(.*?)```", PAGE, re.DOTALL)[1])
    (tmp_path / "driver.mjs").write_text(DRIVER)
    subprocess.run(["node", "driver.mjs"], cwd=tmp_path, check=True)
    report = dv.find_first_divergence(
        model, dv.Recording(model, tmp_path / "values"), thorough=True
    )
    assert [suspect.node for suspect in report.suspects] == ["mm1"] * bool(stale)
    assert not report.unchecked


def test_command_line(tmp_path):
    def command(*arguments):
        line = [sys.executable, "-m", "divergence", *arguments]
        return subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)

    model, feeds = mlp()
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", **feeds)
    np.savez(tmp_path / "theirs.npz", y=run(model, {"x": feeds["x"] * 255})[0])
    python = f"env NAME='two words' {sys.executable}"
    assert (
        command("record", "m.onnx", "gpu", "--inputs", "in.npz", "--python", python).returncode == 0
    )
    assert command("compare", "m.onnx", "gpu", "--thorough").returncode == 0
    done = command("compare", "m.onnx", "theirs.npz", "--inputs", "in.npz", "--precision", "tf32")
    assert done.returncode == 1 and "255" in done.stdout
    done = command("compare", "m.onnx", "--python", "/no/such/python")
    assert done.returncode == 2 and "did not start" in done.stderr
