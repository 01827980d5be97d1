"""`plan_precision`, judged by plain runs of what the real quantisers make from its names."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from graphs import change_weight, copy, normal, parse, run
from narrowing import narrow
from onnx.reference import ReferenceEvaluator
from onnxruntime.transformers.float16 import convert_float_to_float16

import divergence as dv

SAMPLES = [{"h0": normal(8, 32, seed=100 + at)} for at in range(16)]
SEEN, UNSEEN = SAMPLES[:8], SAMPLES[8:]


def tower(fragile=(2, 6), layers=9):
    """In each fragile layer, an unused channel has an outlier that takes the weights' range."""
    lines, weights = [], {}
    for at in range(layers):
        lines += [f"in{at} = Mul(h{at}, used)", f"dense{at} = MatMul(in{at}, w{at})"]
        lines += [f"act{at} = Tanh(dense{at})", f"h{at + 1} = Sum(h{at}, act{at})"]
        weights[f"w{at}"] = normal(32, 32, seed=at, scale=0.04)
        weights[f"w{at}"][0] = 30 * (at in fragile)
    text = f"g (float[n,32] h0) => (float[n,32] h{layers}) {{ {' '.join(lines)} }}"
    return parse(text, used=np.float32(np.arange(32) > 0), **weights)


def error(model, other, samples):
    pairs = ((run(model, each)[0], run(other, each)[0]) for each in samples)
    return np.mean([np.linalg.norm(a - b) / np.linalg.norm(a) for a, b in pairs])


@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator", "int4"])
def test_the_fragile_layers_are_kept_and_no_others(form):
    model, best = tower(), ["dense2", "dense6"]
    target = 1.3 * error(model, narrow(form, model, SEEN, best), SAMPLES)
    plan = dv.plan_precision(model, small := narrow(form, model, SEEN), samples=SEEN, target=target)
    assert sorted(plan.nodes) == best and plan.meets_target
    assert plan.score == pytest.approx(error(model, plan.model, SEEN), rel=1e-3)
    assert plan.held_out_score == pytest.approx(error(model, plan.model, SEEN[3::4]), rel=1e-3)
    assert plan.steps[0].score == pytest.approx(error(model, small, SEEN), rel=1e-3)
    assert plan.steps[0].size < plan.size < plan.float_size
    assert error(model, narrow(form, model, SEEN, plan.nodes), UNSEEN) <= target
    assert f"nodes_to_exclude={list(plan.nodes)}" in str(plan) and "<svg" in plan._repr_html_()


@pytest.mark.parametrize("form", ["float16", "float16 by the runtime"])
def test_an_overflow_that_the_cpu_hides(form):
    text = """g (float[n,32] h0) => (float[n,32] y) {
        a = MatMul(h0, w)  square = Mul(a, a)  mean = ReduceMean(square, last)
        size = Sqrt(mean)  normed = Div(a, size)  y = Tanh(normed) }"""
    model = parse(text, w=normal(32, 32, scale=80), last=np.array([-1]))

    def in_real_halves(keep):
        found = ReferenceEvaluator(narrow(form, model, keep=keep)).run(None, UNSEEN[0])[0]
        return np.abs(found - run(model, UNSEEN[0])[0]).max()

    plan = dv.plan_precision(model, narrow(form, model), samples=SEEN, target=0.01)
    assert sorted(plan.nodes) == ["mean", "size", "square"]
    with np.errstate(all="ignore"):
        assert in_real_halves(plan.nodes) < 0.01 and not in_real_halves([]) < 0.5
    assert "node_block_list=" in str(plan) and "on a GPU" in " ".join(plan.notes)


def test_a_value_that_only_just_fits_is_kept_too():
    text = """g (float[n,32] h0) => (float[n,32] y) {
        over = Mul(h0, huge)  a = Div(over, huge)  near = Mul(a, large)  y = Div(near, large) }"""
    size = max(np.abs(each["h0"]).max() for each in SEEN[:3])
    model = parse(text, huge=np.float32(6e4), large=np.float32(6.3e4 / size))
    half = narrow("float16 by the runtime", model)
    plan = dv.plan_precision(model, half, samples=SEEN[:3], target=0.01)
    assert sorted(plan.nodes) == ["a", "near", "over", "y"] and "come close" in " ".join(plan.notes)


def test_casts_that_a_converter_left_between_kept_nodes():
    text = """g (float[n,32] h0) => (float[n,32] y) {
        a = MatMul(h0, w)  square = Mul(a, a)  y = Sqrt(square) }"""
    model = parse(text, w=normal(32, 32, scale=80))
    half = convert_float_to_float16(
        copy(model), keep_io_types=True, node_block_list=["square", "y"]
    )
    plan = dv.plan_precision(model, half, samples=SEEN, target=0.01)
    again = narrow("float16 by the runtime", model, keep=plan.nodes)
    assert max(error(model, each, UNSEEN) for each in (plan.model, again)) < 0.01


def test_a_table_in_four_bits():
    text = "g (int64[n] ids) => (float[n,32] y) { rows = Gather(table, ids)  y = MatMul(rows, w) }"
    table = normal(50, 32) * np.float32([30] + [1] * 31)
    model = parse(text, 21, table=table, w=normal(32, 32) * np.float32([[0]] + [[1]] * 31))
    small, ids = narrow("int4", model, op_types_to_quantize=("MatMul", "Gather")), np.arange(50)
    assert dv.plan_precision(model, small, ids, target=0.2).nodes == ("rows",)
    assert dv.find_first_divergence(model, small, ids).first.cause == "precision"


@pytest.mark.parametrize("score", [np.nan, np.inf])
def test_a_metric_that_is_never_finite(score):
    small = narrow("dynamic", model := tower(layers=2))
    plan = dv.plan_precision(model, small, samples=SEEN, metric=lambda a, b: score, target=1)
    assert not plan.meets_target and "Check the metric" in str(plan)


def test_a_kept_conv_is_not_quantised_again_at_load():
    lines = " ".join(f"h{at + 1} = Conv(h{at}, w{at})" for at in range(5))
    weights = {f"w{at}": normal(8, 8, 1, 1, seed=at, scale=0.3) for at in range(5)}
    weights["w1"][0], weights["w2"][:, 0] = 0, 90
    model = parse(f"g (float[1,8,6,6] h0) => (float[1,8,6,6] h5) {{ {lines} }}", **weights)
    samples = [{"h0": normal(1, 8, 6, 6, seed=at)} for at in range(4)]
    plan = dv.plan_precision(model, narrow("QDQ", model, samples), samples=samples, target=0.06)
    assert "h3" in plan.nodes and len(plan.nodes) <= 2
    assert error(model, narrow("QDQ", model, samples, plan.nodes), samples) <= 0.06


def test_a_model_that_passes_is_left_as_it_is():
    small = narrow("dynamic", model := tower(fragile=()))
    plan = dv.plan_precision(model, small, SEEN[0], metric="cosine", target=0.01)
    assert plan.nodes == () and plan.meets_target and plan.held_out_score is None
    assert error(small, plan.model, SEEN) == 0


def test_a_target_out_of_reach():
    stale = change_weight(model := tower(), "used", lambda w: w * 1.5)
    plan = dv.plan_precision(model, narrow("dynamic", stale), samples=SEEN, target=1e-3)
    assert not plan.meets_target and "TARGET NOT MET" in str(plan)
    assert "more than precision" in " ".join(plan.notes)
    assert plan.score == pytest.approx(error(model, plan.model, SEEN), rel=1e-3)


def test_out_of_time_gives_a_plan_that_was_measured():
    small = narrow("dynamic", model := tower())
    plan = dv.plan_precision(model, small, SEEN[0], target=0.02, time_limit=1e-6)
    assert "time limit" in " ".join(plan.notes) and plan.meets_target
    assert error(model, plan.model, SEEN[:1]) <= 0.02


def test_a_function_as_the_metric():
    def largest_gap(reference, candidate):
        return np.abs(reference["h9"] - candidate["h9"]).max()

    small = narrow("dynamic", model := tower())
    best = run(narrow("dynamic", model, keep=["dense2", "dense6"]), SEEN[0])[0]
    target = 1.1 * float(np.abs(best - run(model, SEEN[0])[0]).max())
    plan = dv.plan_precision(model, small, SEEN[0], metric=largest_gap, target=target)
    assert sorted(plan.nodes) == ["dense2", "dense6"]


def test_a_file_whose_values_were_renamed():
    """Layers are then paired by value, and one whose result is ruined joins the next."""
    small = narrow("dynamic", model := tower())
    renamed = onnx.compose.add_prefix(small, "t", rename_inputs=False, rename_outputs=False)
    plan = dv.plan_precision(model, renamed, SEEN[0], target=0.02)
    assert {"dense2", "dense6"} <= set(plan.nodes) <= {"dense2", "dense3", "dense6", "dense7"}
    assert error(model, narrow("dynamic", model, keep=plan.nodes), SEEN[:1]) <= 0.02


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda a, b: {"reference": b, "candidate": a}, "Pass the float one first"),
        (lambda a, b: {"candidate": copy(a)}, "no quantised or 16-bit layer"),
        (lambda a, b: {"target": -1}, "number >= 0"),
        (lambda a, b: {"target": None}, "largest score"),
        (lambda a, b: {"metric": "snr"}, "Choose from"),
        (lambda a, b: {"samples": []}, "empty"),
    ],
)
def test_bad_input(change, words):
    small = narrow("dynamic", model := tower(layers=2))
    given = {"reference": model, "candidate": small, "samples": SEEN, "target": 0.1}
    with pytest.raises(dv.DivergenceError, match=words):
        dv.plan_precision(**given | change(model, small))


def test_on_the_command_line(tmp_path):
    onnx.save(model := tower(), tmp_path / "float.onnx")
    onnx.save(narrow("dynamic", model), tmp_path / "int8.onnx")
    np.savez(tmp_path / "x.npz", **SEEN[0])

    def command(name, other, *flags):
        given = [name, "float.onnx", other, "--inputs", "x.npz", "--metric", "cosine", *flags]
        line = [sys.executable, "-m", "divergence", *given, "--target", "1e-4"]
        return subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)

    assert command("compare", "int8.onnx").returncode == 1
    done = command("plan", "int8.onnx", "--save", "mixed.onnx", "--save", "plan.html")
    assert done.returncode == 0 and "'dense6'" in done.stdout
    assert "<svg" in (tmp_path / "plan.html").read_text()
    assert command("compare", "mixed.onnx").returncode == 0
    assert command("plan", "int8.onnx", "--save", "mixed.onnx").returncode == 2


def test_samples_that_show_nothing_do_not_help_a_plan():
    small = narrow("dynamic", model := tower())
    empty = [{"h0": normal(0, 32)}] * 30
    plan = dv.plan_precision(model, small, samples=[*SEEN, *empty], target=0.02)
    assert plan.meets_target and error(model, plan.model, SEEN) <= 0.02


def test_plan_for_only_some_samples_does_not_meet_its_target(monkeypatch):
    monkeypatch.setattr("divergence.budgets.PLANNED_BYTES", 1)
    plan = dv.plan_precision(model := tower(), narrow("dynamic", model), samples=SEEN, target=0.02)
    assert plan.left_out and not plan.meets_target
