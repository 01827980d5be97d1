"""Optimum's exports of pretrained models match in `generate()`, and planted faults are named."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("optimum_steps.py")


@pytest.mark.parametrize("model", ["t5", "whisper", "smollm2"])
def test_every_step_of_generate_matches(model):
    # An export takes up to a gigabyte, which `tmp_path` would keep for three runs.
    with tempfile.TemporaryDirectory() as folder:
        finished = subprocess.run([sys.executable, SCRIPT, model, folder], check=False)
    assert finished.returncode == 0, "the script's reports are in the captured output"
