"""Runs `device_cases.py`, whose device cannot be taken out of a process again."""

import subprocess
import sys
from pathlib import Path


def test_cases_on_the_counting_device():
    cases = Path(__file__).with_name("device_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(cases)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:]
