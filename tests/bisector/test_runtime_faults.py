"""One graph on two backends: optimisers, kernels, control flow and unusual types."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from graphs import change_weight, mlp, normal, parse, run
from modules import dense, export

import divergence as dv


def unoptimised(model):
    return dv.OnnxRuntime(model, optimize=False)


def norm(name, source, power):
    return f"""
        {name}_mean = ReduceMean<axes = [-1]>({source})
        {name}_centred = Sub({source}, {name}_mean)
        {name}_power = Pow({name}_centred, {power})
        {name}_moment = ReduceMean<axes = [-1]>({name}_power)
        {name}_padded = Add({name}_moment, eps)
        {name}_root = Sqrt({name}_padded)
        {name}_unit = Div({name}_centred, {name}_root)
        {name}_scaled = Mul({name}_unit, gamma)
        {name} = Add({name}_scaled, beta)"""


def wrong_fusions():
    """A layer norm with a fourth power, a healthy one, and an integer (1 / n) * m."""
    model = parse(
        f"""g (float[6,16] x, int64[6,1] n) => (float[6,16] y) {{
            a = MatMul(x, w) {norm("good", "a", "two")}
            b = MatMul(good, w) {norm("bad", "b", "four")}
            inverse = Div(one, n)
            product = Mul(inverse, m)
            offset = Cast<to = 1>(product)
            c = Tanh(bad)
            y = Add(c, offset)
        }}""",
        opset=17,
        w=normal(16, 16, scale=0.3),
        gamma=1 + normal(16, scale=0.1),
        beta=normal(16),
        **{k: np.float32(v) for k, v in {"eps": 1e-5, "two": 2, "four": 4}.items()},
        one=np.int64(1),
        m=np.full((6, 1), 7),
    )
    return model, {"x": normal(6, 16), "n": np.arange(1, 7)[:, None]}


def shows_in_fresh_process(folder):
    done = subprocess.run([sys.executable, folder / "reproduce.py"], capture_output=True, text=True)
    onnx.checker.check_model(folder / "model.onnx")
    return done.returncode == 1 and "FAULT SHOWN" in done.stdout


def test_reproducer_that_cannot_load_does_not_exit_as_if_the_fault_showed(tmp_path):
    model, feeds = wrong_fusions()
    dv.find_first_divergence(unoptimised(model), model, feeds).first.save_reproducer(tmp_path)
    (tmp_path / "onnxruntime.py").write_text("raise ImportError('not installed')")
    done = subprocess.run(
        [sys.executable, tmp_path / "reproduce.py"], capture_output=True, text=True
    )
    assert done.returncode == 2 and "not installed" in done.stdout


def test_each_wrong_fusion_is_found_with_its_pass(tmp_path):
    model, feeds = wrong_fusions()
    report = dv.find_first_divergence(unoptimised(model), model, feeds)
    found = {s.optimizers: s for s in report.suspects}
    assert set(found) == {("LayerNormFusionL1",), ("DivMulFusion",)}
    assert {(s.stage, s.cause) for s in report.suspects} == {("optimizer", "rewrite")}
    assert {name.split("_")[0] for name in report.first.nodes} == {"bad"}
    assert found["DivMulFusion",].nodes == ("inverse", "product")
    cured = run(model, feeds, disabled_optimizers=[name for (name,) in found])[0]
    assert np.allclose(cured, run(model, feeds, optimize=False)[0], atol=1e-5)
    assert "=['LayerNormFusionL1', 'DivMulFusion']" in report.first.fix.description
    folder = report.first.save_reproducer(tmp_path / "bug")
    assert len(onnx.load(folder / "model.onnx").graph.node) <= 9
    assert shows_in_fresh_process(folder)
    assert (folder / "test_data_set_0" / "input_0.pb").exists()
    with pytest.raises(dv.DivergenceError, match="not empty"):
        report.first.save_reproducer(folder)


def test_optimiser_of_the_reference_is_a_step_too():
    model, feeds = wrong_fusions()
    report = dv.find_first_divergence(model, dv.OnnxReference(model), feeds)
    assert [(s.stage, s.verdict) for s in report.steps] == [
        ("optimizer", "diverged"),
        ("provider", "match"),
    ]


def test_session_is_a_side_with_its_own_settings():
    model, feeds = wrong_fusions()
    options = ort.SessionOptions()
    options.add_session_config_entry("optimization.disable_specified_optimizers", "DivMulFusion")
    session = ort.InferenceSession(model.SerializeToString(), options)
    report = dv.find_first_divergence(unoptimised(model), session, feeds)
    assert [s.optimizers for s in report.suspects] == [("LayerNormFusionL1",)]


def test_faults_in_two_stages_are_found_by_one_call():
    def fourth_moment(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.pow(4).mean(-1, keepdim=True) + 1e-5).sqrt() * gamma + beta

    gamma, beta = torch.rand(8) + 0.5, torch.rand(8)
    module, x = dense(fourth_moment), torch.randn(2, 6, 8)
    model = change_weight(export(module, x, opset_version=17), "before.0.bias", lambda b: b + 1)
    report = dv.find_first_divergence(module, model, x)
    assert [(s.stage, s.verdict) for s in report.steps] == [
        ("export", "diverged"),
        ("optimizer", "diverged"),
    ]
    assert {(s.stage, s.module) for s in report.suspects} == {
        ("export", "before.0"),
        ("optimizer", "block"),
    }
    assert all("fixes too, the outputs then agree" in s.fix.description for s in report.suspects)
    passes = [name for s in report.suspects for name in s.optimizers]
    fixed = run(report.first.fix.model, [x], disabled_optimizers=passes)[0]
    assert np.allclose(fixed, module(x).detach(), atol=1e-5)
    assert report.first.stage == "export"


# ONNX Runtime's ReduceMax skips a NaN in some positions.
BODIES = {
    "Loop": """y = Loop(turns, flag, x) <body = b (int64 i, bool c, float[6,5] v)
        => (bool c2, float[6,5] v2) {
        c2 = Identity(c)
        turn = Cast<to = 1>(i)
        lowered = Sub(v, turn)
        root = Sqrt(lowered)
        peak = ReduceMax(root, axes)
        lost = IsNaN(peak)
        v2 = Where(lost, nine, v)
    }>""",
    "If": """y = If(flag) <else_branch = e () => (float[6,5] same) { same = Identity(x) },
        then_branch = t () => (float[6,5] v2) {
        lowered = Sub(x, one)
        root = Sqrt(lowered)
        peak = ReduceMax(root, axes)
        lost = IsNaN(peak)
        v2 = Where(lost, nine, x)
    }>""",
    "Scan": """y, all = Scan(x, steps) <num_scan_inputs = 1,
        body = b (float[6,5] v, float[1] turn)
        => (float[6,5] v2, bool[6,1] seen) {
        lowered = Sub(v, turn)
        root = Sqrt(lowered)
        peak = ReduceMax(root, axes)
        lost = IsNaN(peak)
        seen = Identity(lost)
        v2 = Where(lost, nine, v)
    }>""",
    "function": "y = local.guard(x, one, nine, axes)",
}
FUNCTION = """<domain: "local", opset_import: ["" : 18]>
guard (v, shift, fill, over) => (v2) {
    lowered = Sub(v, shift)
    root = Sqrt(lowered)
    peak = ReduceMax(root, over)
    lost = IsNaN(peak)
    v2 = Where(lost, fill, v)
}"""


@pytest.mark.parametrize(
    ("kind", "context"),
    [
        ("Loop", "iteration 1"),
        ("If", "then_branch"),
        ("Scan", "iteration 1"),
        ("function", "guard"),
    ],
)
def test_fault_inside_control_flow(kind, context, tmp_path):
    constants = {
        "turns": np.int64(3),
        "axes": np.array([1]),
        "one": np.float32(1),
        "nine": np.float32(9),
    }
    constants |= {"flag": np.array(True), "steps": np.float32([[0], [1], [2]])}
    used = {name: value for name, value in constants.items() if name in BODIES[kind]}
    text = f"g (float[6,5] x) => (float[6,5] y) {{ {BODIES[kind]} }}"
    model = parse(text + FUNCTION * (kind == "function"), **used)
    x = np.full((6, 5), 5, np.float32)
    x[[0, 2, 3], [1, 4, 2]] = 0.5
    report = dv.find_first_divergence(dv.OnnxReference(model), unoptimised(model), x)
    assert [(s.node, s.stage, s.cause) for s in report.suspects] == [("peak", "provider", "kernel")]
    assert context in report.first.context
    assert report.first.path[0] == 0 and len(report.first.path) == 3
    assert shows_in_fresh_process(report.first.save_reproducer(tmp_path / "bug"))


def test_shapes_that_differ_are_a_finding():
    model = parse(
        """g (float[1,2,8,8] x) => (float[1,2,1,1] y) {
            pool = MaxPool<kernel_shape = [3, 3], dilations = [2, 2], auto_pad = "SAME_UPPER">(x)
            y = GlobalAveragePool(pool)
        }"""
    )
    report = dv.find_first_divergence(
        unoptimised(model), dv.OnnxReference(model), normal(1, 2, 8, 8)
    )
    assert [s.node for s in report.suspects] == ["pool"]
    assert report.first.values().reference.shape == (1, 2, 6, 6)


def test_float16_chain_that_is_not_rounded():
    model = parse(
        """g (float16[64] x) => (float16[64] y) { shifted = Add(x, big) y = Sub(shifted, big) }""",
        big=np.float16(1000),
    )
    report = dv.find_first_divergence(
        dv.OnnxReference(model), unoptimised(model), normal(64).astype(np.float16)
    )
    assert (report.verdict, report.first.node, report.first.cause) == ("diverged", "y", "precision")


def test_reproducer_keeps_the_context_that_a_fault_needs(tmp_path):
    text = "g (float16[64] x) => (float16[64] z) { a = Add(x, big) y = Floor(a) z = Sub(y, big) }"
    model, x = parse(text, big=np.float16(1000)), normal(64).astype(np.float16)
    first = dv.find_first_divergence(dv.OnnxReference(model), unoptimised(model), x).first
    assert first.node == "y" and shows_in_fresh_process(first.save_reproducer(tmp_path / "bug"))


def test_random_op_is_nondeterministic():
    model = parse(
        "g (float[9] x) => (float[9] y) { noise = RandomNormalLike(x) y = Add(x, noise) }"
    )
    first = dv.find_first_divergence(dv.OnnxReference(model), model, normal(9)).first
    assert (first.node, first.cause) == ("noise", "nondeterministic")


VALUES = {
    "bfloat16": (
        "bfloat16[3] x",
        "bfloat16[3] y",
        "a = Cast<to = 1>(x) b = Neg(a) y = Cast<to = 16>(b)",
        normal(3).astype(ml_dtypes.bfloat16),
    ),
    "float8": (
        "float8e5m2[3] x",
        "float8e4m3fn[3] y",
        "a = Cast<to = 1>(x) y = Cast<to = 17>(a)",
        normal(3).astype(ml_dtypes.float8_e5m2),
    ),
    "int4": (
        "int4[5] x",
        "int4[5] y",
        "s = Constant<value_float = 0.5>() a = DequantizeLinear(x, s) y = "
        "QuantizeLinear<output_dtype = 22>(a, s)",
        np.arange(-2, 3).astype(ml_dtypes.int4),
    ),
    "string": (
        "string[2] x",
        "string[4] y",
        "a = Identity(x) y = Concat<axis = 0>(a, x)",
        np.array(["é", "b"]),
    ),
    "sequence": (
        "seq(float[2]) x",
        "seq(float[2]) y",
        "a = ConcatFromSequence<axis = 0>(x) y = SplitToSequence(a)",
        [normal(2), normal(2)],
    ),
    "optional": ("optional(float[2]) x", "bool y", "y = OptionalHasElement(x)", None),
    "filled optional": (
        "float[2] x",
        "float[2] y",
        "a = Optional(x) y = OptionalGetElement(a)",
        normal(2),
    ),
    "empty": ("float[0,3] x", "float[0,3] y", "a = Relu(x) y = Neg(a)", normal(0, 3)),
    "0-d": ("float x", "float y", "a = Exp(x) y = Neg(a)", 1.5),
}


@pytest.mark.parametrize("name", VALUES)
def test_every_value_type(name):
    given, result, body, value = VALUES[name]
    model = parse(f"g ({given}) => ({result}) {{ {body} }}", opset=21)
    reference = unoptimised(model) if "optional" in name else dv.OnnxReference(model)
    threaded = dv.OnnxRuntime(model, session_options={"intra_op_num_threads": 1})
    report = dv.find_first_divergence(reference, threaded, {"x": value}, thorough=True)
    assert (report.verdict, report.suspects, report.unchecked) == ("match", (), ())
    assert any(row["error"] == 0 for row in report.rows())


def test_tolerance_of_the_user():
    model, feeds = mlp()
    broken = change_weight(model, "w1", lambda w: w * 1.001)
    assert dv.find_first_divergence(model, broken, feeds).verdict == "diverged"
    assert dv.find_first_divergence(model, broken, feeds, atol=0.01).verdict == "match"
    strict = dv.find_first_divergence(dv.OnnxReference(model), model, feeds, rtol=0, atol=0)
    assert (strict.verdict, strict.first) == ("inconclusive", None)
    assert "rtol and atol" in str(strict)


def test_fusion_that_only_rounds_differently_is_not_blamed_for_a_tie():
    """The first TopK's reordering is harmless, since the second sorts again."""
    model = parse(
        """g (float[1,64,64,64] x, float[4096] boxes) => (float[3000] y) {
            conv = Conv(x, w)
            normed = BatchNormalization(conv, gain, shift, shift, gain)
            flat = Reshape(normed, line)
            scores = Add(flat, offset)
            best, order = TopK(scores, many)
            kept = Gather(boxes, order)
            ranked = Gather(scores, order)
            again, second = TopK(ranked, fewer)
            y = Gather(kept, second)
        }""",
        w=normal(1, 64, 1, 1, scale=1e-2),
        **{k: np.float32([v]) for k, v in {"gain": 1.3, "shift": 0.7, "offset": 0.1}.items()},
        **{k: np.array([v]) for k, v in {"line": -1, "many": 3500, "fewer": 3000}.items()},
    )
    feeds = {"x": normal(1, 64, 64, 64) * 1e-4 + 1, "boxes": normal(4096)}
    report = dv.find_first_divergence(unoptimised(model), model, feeds)
    assert report.verdict == "diverged"
    assert {(s.op_type, s.cause) for s in report.suspects} == {("TopK", "tie")}
