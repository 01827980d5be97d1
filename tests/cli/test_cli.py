"""The command line, in real processes."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from graphs import change_weight, normal, parse
from onnx import numpy_helper

from divergence.backends.draw import draw
from divergence.graph.load import load_model

MODEL = parse(
    """g (int64[n,t] ids, float[n,t] mask) => (float[n,t,4] y) {
        rows = Gather(table, ids)
        column = Unsqueeze(mask, last)
        y = Mul(rows, column)
    }""",
    table=normal(50, 4),
    last=np.array([-1]),
)
IDS, MASK = np.array([[1, 49, 7]]), np.ones((1, 3), np.float32)


@pytest.fixture
def command(tmp_path):
    onnx.save(MODEL, tmp_path / "good é.onnx")
    onnx.save(
        change_weight(MODEL, "table", lambda t: t + (np.arange(50) == 49)[:, None]),
        tmp_path / "bad.onnx",
    )

    def run(*arguments):
        done = subprocess.run(
            [sys.executable, "-m", "divergence", "compare", "good é.onnx", *arguments],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert "Traceback" not in done.stderr
        return done

    return run


def test_exit_codes_and_streams(command, tmp_path):
    done = command()
    assert (done.returncode, done.stdout[:5], done.stderr) == (0, "MATCH", "")
    done = command(
        "bad.onnx",
        "--shape",
        "t=500",
        "--save",
        "r.json",
        "--save-fix",
        "f.onnx",
        "--reproducer",
        "bug",
    )
    assert done.returncode == 1 and "Gather 'rows'" in done.stdout
    assert json.loads((tmp_path / "r.json").read_text())["verdict"] == "diverged"
    assert (tmp_path / "bug" / "model.onnx").exists()
    assert command("f.onnx", "--shape", "ids=2x500").returncode == 0
    done = command("absent.onnx")
    assert (done.returncode, done.stdout) == (2, "") and "does not exist" in done.stderr


def test_inconclusive(command, tmp_path):
    onnx.save(
        change_weight(MODEL, "table", lambda t: t * np.float32(1 + 2e-7)), tmp_path / "near.onnx"
    )
    assert command("near.onnx", "--atol", "0").returncode == 3


def save_test_data(folder):
    (folder / "test_data_set_0").mkdir()
    for at, value in enumerate((IDS, MASK)):
        onnx.save_tensor(
            numpy_helper.from_array(value), folder / "test_data_set_0" / f"input_{at}.pb"
        )


FORMS = {
    "a.npz": lambda f: np.savez(f / "a.npz", mask=MASK.astype(float), ids=IDS.astype(np.int32)),
    "b.npz": lambda f: np.savez(f / "b.npz", IDS, MASK),
    "i.npy m.npy": lambda f: (np.save(f / "i.npy", IDS), np.save(f / "m.npy", MASK)),
    "mask=m.npy ids=i.npy": lambda f: (np.save(f / "i.npy", IDS), np.save(f / "m.npy", MASK)),
    "a.pt": lambda f: torch.save(
        (torch.tensor(IDS), torch.ones(1, 3, requires_grad=True)), f / "a.pt"
    ),
    "a.safetensors": lambda f: safetensors.numpy.save_file(
        {"ids": IDS, "mask": MASK}, f / "a.safetensors"
    ),
    "test_data_set_0": save_test_data,
}


@pytest.mark.parametrize("form", FORMS)
def test_inputs_as_people_save_them(form, command, tmp_path):
    FORMS[form](tmp_path)
    done = command("bad.onnx", "--inputs", *form.split())
    assert done.returncode == 1 and "4 of 12 values differ" in done.stdout


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_loading_never_unpickles(command, tmp_path):
    trap = Trap(tmp_path / "sprung")
    torch.save({"ids": trap}, tmp_path / "a.pt")
    np.save(tmp_path / "a.npy", np.array([trap]))
    for name in ("a.pt", "a.npy"):
        done = command("--inputs", name)
        assert done.returncode == 2 and "can run code" in done.stderr
    assert not (tmp_path / "sprung").exists()


def test_crash_and_error_in_the_users_code(command, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os\ndef crash(): os.abort()\ndef quits(): os._exit(1)\ndef fail(): raise "
        "ValueError('mine')\n"
    )
    for factory, words in [
        ("crash", "crashed (SIGABRT)"),
        ("quits", "crashed"),
        ("fail", "mine.py:4"),
        ("absent", "Cannot load"),
    ]:
        done = command("--module", f"mine:{factory}")
        assert done.returncode == 2 and words in done.stderr


def test_drawn_inputs_are_valid_and_seeded():
    feeds = draw(load_model(MODEL), {"t": [400]})
    assert feeds["ids"].shape == (1, 400) and (feeds["ids"].min(), feeds["ids"].max()) == (0, 49)
    assert (feeds["mask"] == 1).all()
    assert np.array_equal(feeds["ids"], draw(load_model(MODEL), {"ids": [1, 400]})["ids"])


def test_verbose_logs_the_search_to_stderr():
    command = [sys.executable, "-m", "divergence", "demo", "--verbose"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.startswith("DIVERGED") and "matched:" not in done.stdout
    assert "lockstep: matched:" in done.stderr and "cause attribute on" in done.stderr


def test_name_that_is_given_twice_makes_two_samples(command, tmp_path):
    for name, value in {"bad": IDS, "fine": IDS % 7, "mask": MASK}.items():
        np.save(tmp_path / f"{name}.npy", value)
    first = ["bad.onnx", "--inputs", "ids=bad.npy", "mask=mask.npy", "ids=fine.npy"]
    done = command(*first, "mask=mask.npy")
    assert done.returncode == 1 and "1 of 2 samples diverged" in done.stdout
    assert "more often than others" in command(*first).stderr


SCRIPTS = {
    "config.py": "def build(config): ...",
    "flags.py": "import argparse\nargparse.ArgumentParser().error('no data')",
    "typo.py": "def build(:",
    "lacks.py": "import no_such_package",
}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--module", "config:build"], "without arguments"),
        (["--module", "flags.py:build"], "tried to exit at"),
        (["--module", "typo:build"], "raised SyntaxError"),
        (["--module", "lacks:build"], "lacks.py:1"),
        (["--python", "'my python"], "Check its quotes"),
    ],
)
def test_users_mistake_is_named(command, tmp_path, flags, words):
    for name, text in SCRIPTS.items():
        (tmp_path / name).write_text(text)
    done = command(*flags)
    assert done.returncode == 2 and words in done.stderr and "crashed" not in done.stderr


def test_folder_of_samples(command, tmp_path):
    (tmp_path / "samples").mkdir()
    for at, ids in {2: IDS % 7, 10: IDS}.items():
        np.savez(tmp_path / "samples" / f"{at}.npz", ids=ids, mask=MASK)
    done = command("bad.onnx", "--inputs", "samples")
    assert done.returncode == 1 and "for the worst, at index 1" in done.stdout


def test_what_polygraphy_saves(command, tmp_path):
    from polygraphy.comparator import IterationResult, RunResults
    from polygraphy.json import save_json

    (tmp_path / "outputs").mkdir()
    save_json([{"ids": IDS, "mask": MASK}] * 2, str(tmp_path / "inputs.json"))
    for at in range(2):
        results = RunResults()
        results.append(("trt", [IterationResult({"y": normal(50, 4)[IDS]}, runner_name="trt")]))
        results.save(str(tmp_path / "outputs" / f"{at:010}.json"))
    done = command("outputs", "--inputs", "inputs.json", "--save", "inputs.json")
    assert done.returncode == 2 and "one of the files under test" in done.stderr
    done = command("outputs", "--inputs", "inputs.json")
    assert done.returncode == 0 and "the first was used" in done.stdout


PROGRAM = """
import numpy, onnxruntime
from settings import SKIPPED

def predict(text):
    ids = numpy.int64([[ord(each) % 50 for each in text[SKIPPED:]]])
    session = onnxruntime.InferenceSession("bad.onnx")
    return session.run(None, {"ids": ids, "mask": numpy.ones(ids.shape, "f")})[0].sum(1)
"""


def test_two_programs_whose_files_have_the_same_names(command, tmp_path):
    for skipped, folder in enumerate(("train", "serve")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "app.py").write_text(PROGRAM)
        (tmp_path / folder / "settings.py").write_text(f"SKIPPED = {skipped}")

    def compare(*arguments):
        line = [sys.executable, "-m", "divergence", "compare", "train/app.py:predict", *arguments]
        return subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)

    done = compare("serve/app.py:predict", "--inputs", "a sentence")
    assert done.returncode == 1 and "is missing [47] at the start" in done.stdout
    assert compare("train/app.py:predict", "--inputs", "one", "two").returncode == 0
    for arguments, words in {
        ("bad.onnx",): "Give two",
        ("nowhere/app.py:predict",): "there is no nowhere/app.py",
        ("serve/app.py:predict", "--provider", "cuda"): "--provider is for a model's file",
    }.items():
        done = compare(*arguments)
        assert done.returncode == 2 and words in done.stderr


def test_exploring_hands_over_the_input_that_fails(command, tmp_path):
    cut = parse(
        """g (int64[n,t] ids, float[n,t] mask) => (float[n,t,4] y) {
            rows = Gather(table, ids)
            y = Slice(rows, zero, nine, one)
        }""",
        table=normal(50, 4),
        **{name: np.array([at]) for name, at in {"zero": 0, "one": 1, "nine": 9}.items()},
    )
    onnx.save(cut, tmp_path / "cut.onnx")
    np.savez(tmp_path / "sample.npz", ids=IDS, mask=MASK)
    done = command("cut.onnx", "--inputs", "sample.npz", "--explore", "--save-inputs", "found.npz")
    assert done.returncode == 1 and "from 10 along 't'" in " ".join(done.stdout.split())
    assert np.load(tmp_path / "found.npz")["ids"].shape == (1, 10)
    assert command("cut.onnx", "--inputs", "found.npz").returncode == 1


def test_a_match_saves_no_inputs_so_a_gate_can_run_again(command, tmp_path):
    np.savez(tmp_path / "sample.npz", ids=IDS, mask=MASK)
    done = command("--inputs", "sample.npz", "--save-inputs", "found.npz")
    assert done.returncode == 0 and "--save-inputs wrote nothing" in done.stderr
    assert not (tmp_path / "found.npz").exists()


@pytest.mark.slow
def test_both_sides_get_a_custom_op_library(command, tmp_path):
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--target",
        tmp_path / "x",
    ]
    subprocess.run([*install, "onnxruntime-extensions"], check=True)
    (library,) = tmp_path.glob("x/onnxruntime_extensions/*.so")
    text = """g (float[8] x) => (float[8] y) {
        low, high = ai.onnx.contrib.NegPos(x)  scaled = Mul(high, w)  y = Add(scaled, low) }"""
    for name, factor in (("good é.onnx", 1), ("bad.onnx", 2)):
        model = parse(text, w=factor * normal(8))
        model.opset_import.add(domain="ai.onnx.contrib", version=1)
        onnx.save(model, tmp_path / name)
    refused = command("bad.onnx")
    assert refused.returncode == 2 and "--custom-op-library" in refused.stderr
    done = command("bad.onnx", "--custom-op-library", library)
    assert done.returncode == 1 and "Mul 'scaled'" in done.stdout and "(weights)" in done.stdout
