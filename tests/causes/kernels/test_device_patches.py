"""A wrong kernel's trigger, its patch, and the option that keeps it on the CPU."""

import numpy as np
import onnx
import pytest
from bisector.test_runtime_faults import shows_in_fresh_process
from graphs import normal, parse, run
from kernel_cases import CASES, H100
from providers import against, gap, left_to_cpu, pasted, run_on

import divergence as dv
from divergence.backends.ort import backend
from divergence.backends.ort.assignment import cpu_rules

WITH_NAN = np.where(np.arange(24).reshape(4, 6) == 8, np.nan, normal(4, 6)).astype(np.float32)


def rectified(*names):
    """WebGPU's Relu gives 0 for NaN. Its Neg and Tanh hand NaN on."""
    model = parse(
        """g (float[n,6] x) => (float[n,6] y, float[n,6] z) {
            a = Relu(x)  y = Tanh(a)  b = Neg(x)  z = Relu(b) }"""
    )
    for node, name in zip(model.graph.node, names, strict=False):
        node.name = name
    return model


def agrees(provider, model, original, x, entries=None):
    results = zip(run(original, [x]), run_on(provider, model, [x], entries), strict=True)
    return all(np.allclose(a, b, atol=1e-5, equal_nan=True) for a, b in results)


def test_one_patch_holds_every_place_and_stays_on_the_device(webgpu):
    model = rectified()
    report = against(webgpu, model, WITH_NAN)
    assert {s.node for s in report.suspects} == {"a", "z"}
    for suspect in report.suspects:
        assert "in both places" in suspect.fix.description
        assert agrees(webgpu, suspect.fix.model, model, np.tile(-WITH_NAN, (3, 1)))
    assert not left_to_cpu(webgpu, report.first.fix.model)


@pytest.mark.parametrize(
    "names",
    [
        ("act", "act_1", "pre_act", "other act"),
        ("relu(x), 1", "other", "g;h", "key=2"),
        ("n_1", "n_10", "n_11", "n_100"),
    ],
)
def test_pasted_option_moves_only_the_suspects(webgpu, names):
    model = rectified(*names)
    report = against(webgpu, model, WITH_NAN)
    assert left_to_cpu(webgpu, model, pasted(report)) == {names[0], names[3]}
    assert agrees(webgpu, model, model, WITH_NAN, pasted(report))


def test_option_that_would_move_another_node_is_not_offered(webgpu):
    """No pattern can hold a bracket, so none tells the first node from the second."""
    fix = against(webgpu, rectified("act(1)", "act"), WITH_NAN).first.fix
    assert fix.is_patch and "session_options" not in fix.description


def test_rules_hold_back_names_that_look_alike():
    names = ["Add_1", "Add_10", "Add_11", "Add_110", "Add_2", "pre/Add_1"]
    assert cpu_rules(["Add_1", "Add_2"], names) == "cpu(Add_1, Add_2);gpu(Add_10, Add_11, /Add_1)"


def test_option_that_moves_nothing_is_neither_offered_nor_called_useless(webgpu, monkeypatch):
    case = CASES["attention_causal_longer_keys"]()
    monkeypatch.setattr(backend, "ASSIGNMENT", "session.a_key_that_the_runtime_ignores")
    report = against(webgpu, case.model, case.feeds)
    assert report.first.fix is None and "No patch was found" in report.first.explanation
    assert "session_options" not in str(report) and "did not help" not in report.first.explanation


def test_release_without_the_option_is_not_offered_it(webgpu, monkeypatch):
    monkeypatch.setattr("onnxruntime.__version__", "1.27.0")
    fix = against(webgpu, rectified(), WITH_NAN).first.fix
    assert fix.is_patch and "session_options" not in fix.description


def test_patch_that_runs_on_the_cpu_is_no_patch(webgpu):
    """In float64 the pool would agree, since WebGPU would leave it to the CPU."""
    case = CASES["max_pool_indices_nhwc"]()
    first = against(webgpu, case.model, case.feeds).first
    assert "ran on the CPU" in first.explanation and not first.fix.is_patch


def test_patch_inside_a_loop(webgpu):
    model = parse(
        """g (float[4,8] x) => (float[4,8] y) {
            y = Loop(turns, "", x) <body = b (int64 i, bool c, float[4,8] v)
                => (bool c2, float[4,8] v2) {
                c2 = Identity(c)  raised = Add(v, step)
                total = ReduceLogSumExp(raised, axes)  v2 = Add(x, total) }>
        }""",
        turns=np.int64(4),
        step=np.float32(35),
        axes=np.array([1]),
    )
    patched = against(webgpu, model, normal(4, 8)).first.fix.model
    assert agrees(webgpu, patched, model, normal(4, 8, seed=1))


def test_patch_and_the_cpu_together_where_only_one_fault_has_a_patch(webgpu):
    case = CASES["attention_causal_longer_keys"]()
    case.model.graph.node.append(onnx.helper.make_node("Relu", ["holes"], ["kept"], "kept"))
    for values, name in ((case.model.graph.input, "holes"), (case.model.graph.output, "kept")):
        values.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [4, 6]))
    report = against(webgpu, case.model, {**case.feeds, "holes": WITH_NAN})
    assert {s.node: s.fix.is_patch for s in report.suspects} == {"suspect": False, "kept": True}


def test_sum_past_the_range_is_named_and_every_mean_is_widened(provider):
    model = parse(
        """g (float16[2,n] x) => (float16[2,1] y, float16[2,1] z) {
            y = ReduceMean(x, axes)  small = Tanh(x)  z = ReduceMean(small, axes) }""",
        axes=np.array([1]),
    )
    x = (60 + normal(2, 2000, scale=10)).astype(np.float16)
    first = against(provider, model, x).first
    assert "a sum (up to 1.2e+05) past float16's range" in first.explanation
    assert "in both places" in first.fix.description
    longer = [np.tile(x, 40)]
    assert np.allclose(run(model, longer), run_on(provider, first.fix.model, longer), rtol=2e-3)


def test_reproducer_has_the_smallest_input_with_the_trigger(webgpu, tmp_path):
    model = parse("g (float[4,6] x) => (float[4,6] y) { a = Neg(x)  y = Relu(a) }")
    folder = against(webgpu, model, WITH_NAN).first.save_reproducer(tmp_path / "bug")
    smallest = np.load(folder / "data.npz")["input_0"]
    assert smallest.shape == (1, 1) and np.isnan(smallest).all()
    assert shows_in_fresh_process(folder)


def test_position_of_a_value_is_no_size(webgpu):
    """The fault needs the one NaN, wherever it lies."""
    x = normal(1, 300)
    x[0, 200] = np.nan
    model = parse("g (float[1,300] x) => (float[1,300] y) { y = Relu(x) }")
    assert "a size of" not in against(webgpu, model, x).first.explanation


def test_overflows_get_one_patch_and_a_harmless_one_is_passed_over(provider):
    model = parse(
        """g (float16[2,8] x) => (float16[2,8] y) {
            low = Add(x, mask)  lower = Add(low, mask)  shares = Softmax(lower)
            first = Mul(x, x)  back = Sqrt(first)
            grown = Mul(back, big)  shrunk = Div(grown, big)  y = Mul(shrunk, shares) }""",
        mask=np.float16([0] * 6 + [-60000] * 2),
        big=np.float16(500),
    )
    x = (300 + normal(2, 8)).astype(np.float16)
    report = against(provider, model, x)
    assert [(s.node, s.cause) for s in report.suspects] == [
        ("first", "non-finite"),
        ("grown", "non-finite"),
    ]
    assert gap(run(model, [x]), run_on(provider, report.first.fix.model, [x])) < 5e-3


def test_overflow_that_the_cpu_has_too_is_no_suspect(webgpu):
    """The CPU has a float16 kernel for Concat, and so rounds before it."""
    model = parse(
        """g (float16[4] x, float[4,6] holes) => (float16[4] y, float[4,6] z) {
            grown = Exp(x)  twice = Concat<axis=0>(grown, grown)
            once, other = Split<num_outputs=2>(twice)  y = Log(once)  z = Relu(holes) }"""
    )
    feeds = {"x": np.float16([12, 13, 1, 2]), "holes": WITH_NAN}
    assert np.isinf(run(model, feeds)[0]).any()
    assert [s.node for s in against(webgpu, model, feeds).suspects] == ["z"]


def test_third_opinion_does_not_back_a_side_against_the_reference():
    """onnx.reference multiplies the step, as the H100 does. The CPU adds it up."""
    case = CASES["range_float_drifts"]()
    recording = dv.Recording(case.model, H100 / "range_float_drifts.npz")
    explanation = dv.find_first_divergence(case.model, recording).first.explanation
    assert "sides with" not in explanation and "faults of its own" in explanation


def test_function_that_is_called_twice_is_patched_once(webgpu):
    model = parse(
        """g (float[4,6] x) => (float[4,6] y) { a = local.F(x)  b = Neg(a)  y = local.F(b) }
        <domain: "local", opset_import: ["" : 18]>
        F (v) => (w) { total = ReduceLogSumExp(v)  w = Sub(v, total) }"""
    )
    x = normal(4, 6, scale=200)
    assert agrees(webgpu, against(webgpu, model, x).first.fix.model, model, x)


def test_branch_that_did_not_run_is_said_to_be_unpatched(webgpu):
    model = parse(
        """g (float[4,6] x, bool flag) => (float[4,6] y) {
            y = If(flag) <then_branch = t () => (float[4,6] a) { a = Relu(x) },
                else_branch = e () => (float[4,6] c) { b = Neg(x)  c = Relu(b) }> }"""
    )
    fix = against(webgpu, model, {"x": WITH_NAN, "flag": np.array(True)}).first.fix
    assert "not the 1 Relu in other branches" in fix.description


def test_patched_model_holds_a_fusions_patch_and_a_kernels(webgpu):
    model = parse(
        """g (float[2,5,16] x, float[4,6] holes) => (float[2,5,16] y, float[4,6] z) {
            mean = ReduceMean<axes=[-1]>(x)  centred = Sub(x, mean)  squares = Pow(centred, two)
            variance = ReduceMean<axes=[-1]>(squares)  safe = Add(variance, tiny)
            spread = Sqrt(safe)  unit = Div(centred, spread)  scaled = Mul(unit, gain)
            y = Add(scaled, gain)  z = Relu(holes) }""",
        opset=13,
        two=np.float32(2),
        tiny=np.float32(1e-5),
        gain=normal(16),
    )
    feeds = {"x": normal(2, 5, 16) + 1000, "holes": WITH_NAN}
    report = against(webgpu, model, feeds)
    assert {s.cause for s in report.suspects} == {"rewrite", "kernel"}
    for suspect in report.suspects:
        results = zip(run(model, feeds), run_on(webgpu, suspect.fix.model, feeds), strict=True)
        assert all(np.allclose(a, b, atol=1e-3, equal_nan=True) for a, b in results)


def test_third_opinion_stands_where_the_float_file_is_no_witness(webgpu):
    """WebGPU's float16 Erf is off by less than a whole model's rounding could be."""
    wide = parse("g (float[n] x) => (float[n] y) { y = Erf(x) }")
    half = parse(
        "g (float[n] x) => (float[n] y) { a = Cast<to=10>(x) e = Erf(a) y = Cast<to=1>(e) }"
    )
    report = dv.find_first_divergence(wide, dv.OnnxRuntime(half, webgpu), normal(1500, scale=0.08))
    assert "sides with CPU" in report.first.explanation


def spoilt(model, before=lambda feeds: feeds, after=lambda results: results):
    def load(path):
        return lambda feeds: after(run(path, before(feeds)))

    return dv.CustomRuntime(model, load)


def test_values_are_no_trigger_if_scaling_them_only_leaves_nothing_to_get_wrong():
    model = parse("g (float[3,4] x) => (int32[3,4] y) { y = Cast<to=6>(x) }")
    x = normal(3, 4, scale=10)
    x[0, 0] = 1e12
    rounding = spoilt(model, before=lambda feeds: {n: np.rint(v) for n, v in feeds.items()})
    first = dv.find_first_divergence(model, rounding, x).first
    assert first.cause == "kernel" and "needs" not in first.explanation


@pytest.mark.parametrize(("turned", "cause"), [((0, 1), "unspecified"), ((1,), "kernel")])
def test_unsorted_indices_must_still_belong_to_their_values(turned, cause):
    model = parse(
        "g (float[2,50] x) => (float[2,8] v, int64[2,8] i) { v, i = TopK<sorted=0>(x, k) }",
        k=np.array([8]),
    )

    def turn(results):
        return [e[:, ::-1].copy() if int(e.dtype == np.int64) in turned else e for e in results]

    report = dv.find_first_divergence(model, spoilt(model, after=turn), normal(2, 50))
    assert report.first.cause == cause
