"""The command line names its own flags, and what it advises can be pasted back."""

import re
import shlex

import numpy as np
import onnx
import pytest
from bisector.test_runtime_faults import wrong_fusions
from graphs import change_weight, mlp, normal, parse, run
from narrowing import narrow

import divergence as dv
from divergence.cli import compare
from divergence.cli.options import parser
from divergence.dialect import entries, on_command_line

PYTHON = (
    r"\b(report|plan|fix|suspect)\.[a-z]+\b(?<!json)|\w\(\)|OnnxRuntime|CustomRuntime|\w=(\W|$)"
)
TOKENS = parse(
    """g (float[2,6,3] x, float[2,1,6] keep) => (float[2,6,3] y, float[2,1,6] z) {
        y = Mul(x, gain)  z = Neg(keep) }""",
    gain=np.ones((2, 6, 1), np.float32),
)
KEEP = np.ones((2, 1, 6), np.float32)
KEEP[0, 0, 4:] = 0


def said(line):
    """Return what a command prints, or its error."""
    options = parser().parse_args(shlex.split(line))
    with on_command_line():
        try:
            return str(compare.plan(options) if options.command == "plan" else compare.run(options))
        except dv.DivergenceError as error:
            return f"error: {error}"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, feeds = mlp()
    onnx.save(model, "a.onnx")
    onnx.save(change_weight(model, "w1", lambda w: w * 2), "b.onnx")
    onnx.save(narrow("QDQ", model, [feeds]), "int8.onnx")
    onnx.save(dv.promote_outputs(model), "more.onnx")
    np.savez("in.npz", **feeds)
    np.savez("theirs.npz", y=run(onnx.load("b.onnx"), feeds)[0], **feeds)
    onnx.save(TOKENS, "t.onnx")
    onnx.save(change_weight(TOKENS, "gain", lambda _: 2 - KEEP.reshape(2, 6, 1)), "padded.onnx")
    np.savez("t.npz", x=normal(2, 6, 3), keep=KEEP)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("compare a.onnx", "--thorough"),
        ("compare a.onnx b.onnx", "--save-fix"),
        ("compare a.onnx more.onnx", "--outputs REFERENCE=CANDIDATE"),
        ("compare a.onnx theirs.npz", "divergence record MODEL RECORDING"),
        ("compare a.onnx theirs.npz --inputs in.npz in.npz", "Give --inputs only"),
        ("compare a.onnx theirs.npz --optimize none", "Leave out --optimize"),
        ("compare a.onnx --outputs nope", "--outputs names 'nope'"),
        ("compare a.onnx --metric nope", "--metric nope is not"),
        ("compare a.onnx --target 1 --atol 1", "--target and --rtol or --atol"),
        ("compare a.onnx --time-limit 0", "--time-limit 0.0 is not"),
        ("compare a.onnx --optimize some", "Use none, basic"),
        ("compare a.onnx --python ''", "--python '' is not"),
        ("compare a.onnx --session-option nope=1", "refused --session-option"),
        ("plan a.onnx int8.onnx --inputs in.npz --target 0.001", "that --save writes"),
        ("compare t.onnx --where keep", "Write --where OUTPUT=keep"),
        ("compare t.onnx --where y=nope", "has no input 'nope'"),
        ("compare t.onnx --where nope=keep", "--where names 'nope'"),
        ("compare t.onnx --where z=x", "The mask for 'z' has shape"),
        ("compare t.onnx --where y=keep --where-not y=keep", "has two masks"),
        ("compare t.onnx --where y=absent.npy", "absent.npy"),
    ],
)
def test_messages_name_flags(line, words):
    message = " ".join(said(line).split()).partition("nodes_to_exclude")[0]  # the quantiser's own
    assert words in message
    assert not re.search(PYTHON, message), message


@pytest.mark.parametrize("mask", [KEEP, 1 - KEEP, (KEEP - 1) * 1e4])
def test_note_on_padding_can_be_pasted(mask):
    np.savez("t.npz", x=normal(2, 6, 3), keep=mask)
    line = "compare t.onnx padded.onnx --inputs t.npz"
    flag = re.search(r"(--where\S* \S+)\.", said(line))[1]
    assert said(f"{line} {flag}").startswith("MATCH")
    opposite = flag.replace("-not", "") if "-not" in flag else flag.replace(" ", "-not ")
    assert said(f"{line} {opposite}").startswith("DIVERGED")


def test_mask_follows_each_sample_or_comes_from_a_file():
    np.save("x.npy", normal(2, 6, 3))
    np.save("keep.npy", KEEP)
    np.savez("unpadded.npz", x=normal(2, 6, 3), keep=np.ones_like(KEEP))
    line = "compare t.onnx padded.onnx --inputs"
    assert said(f"{line} x.npy keep.npy --outputs y --where keep").startswith("MATCH")
    assert "1 of 2 samples diverged" in said(f"{line} t.npz unpadded.npz --where y=keep")
    assert said(f"{line} t.npz unpadded.npz --where y=keep.npy").startswith("MATCH")


def test_fix_for_a_wrong_fusion_can_be_pasted():
    model, feeds = wrong_fusions()
    onnx.save(model, "fused.onnx")
    np.savez("fused.npz", **feeds)
    line = "compare fused.onnx --inputs fused.npz"
    flag = re.search(r"--disable-optimizers [\w ]+", said(line))[0]
    assert said(f"{line} {flag}").startswith("MATCH")


def test_session_options_can_be_pasted():
    given = {"enable_mem_reuse": False, "intra_op_num_threads": 1, "session.some_key": "a(b);1"}
    with on_command_line():
        flags = entries("session_options", given)
    report = compare.run(parser().parse_args(shlex.split(f"compare a.onnx {flags}")))
    expected = dv.find_first_divergence("a.onnx", dv.OnnxRuntime("a.onnx", session_options=given))
    assert report.environment["candidate"] == expected.environment["candidate"]
    with on_command_line(makes_sessions=False):
        assert entries("session_options", given) == f"session_options={given}"
