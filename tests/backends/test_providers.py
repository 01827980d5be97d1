"""The provider suite. It runs on WebGPU, and with `-m cuda` on CUDA."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from bisector.test_runtime_faults import shows_in_fresh_process, unoptimised
from graphs import change_weight, mlp, normal, parse, run
from modules import conv_net, export

import divergence as dv


def test_healthy_model_climbs_the_whole_ladder(provider):
    module, x = conv_net()
    report = dv.find_first_divergence(
        module, dv.OnnxRuntime(export(module, x), provider.upper()), x, thorough=True
    )
    assert [(s.stage, s.verdict) for s in report.steps] == [
        (stage, "match") for stage in ("export", "provider", "optimizer")
    ]
    assert (report.verdict, report.suspects) == ("match", ())
    assert provider in report.environment["candidate"].lower()


def test_export_fault_is_not_blamed_on_the_provider(provider):
    module, x = conv_net()
    model = change_weight(export(module, x), "6.weight", lambda w: w * 1.1)
    report = dv.find_first_divergence(module, dv.OnnxRuntime(model, provider), x)
    assert [step.verdict for step in report.steps] == ["diverged", "match", "match"]
    assert [(s.module, s.stage) for s in report.suspects] == [("6", "export")]


def test_near_ties_are_blamed_on_top_k_and_not_on_expand(provider, tmp_path):
    model = parse(
        """g (float[4096,256] x, float[4096,4] boxes) => (float[2000,4] y) {
            scores = MatMul(x, w)
            best, order = TopK<axis = 0>(scores, k)
            spread = Expand(order, shape)
            y = GatherElements(boxes, spread)
        }""",
        w=1 + normal(256, 1, scale=0.1, seed=1),
        k=np.array([2000]),
        shape=np.array([2000, 4]),
    )
    feeds = {"x": 1 + normal(4096, 256, scale=2e-3), "boxes": normal(4096, 4)}
    options = {"use_tf32": 0} if provider == "cuda" else {}
    device = dv.OnnxRuntime(model, provider, provider_options=options)
    report = dv.find_first_divergence(unoptimised(model), device, feeds)
    assert {(s.op_type, s.cause) for s in report.suspects} == {("TopK", "tie")}
    assert "Expand" in report.first.explanation
    assert "The final result" in report.first.explanation
    assert "no help: keeping it on the CPU; ranking equal" in report.first.explanation
    assert report.first.fix is None
    assert shows_in_fresh_process(report.first.save_reproducer(tmp_path / "bug"))


def test_provider_that_takes_no_node_is_refused(provider):
    model = parse("g (string[2] x) => (string[2] y) { y = StringConcat(x, x) }", opset=20)
    with pytest.raises(dv.DivergenceError, match="none of the model's nodes"):
        dv.find_first_divergence(model, dv.OnnxRuntime(model, provider), np.array(["a", "b"]))


def test_nodes_left_to_the_cpu_are_listed(provider):
    model = parse("g (float[3,3] x) => (float[3,3] y) { a = Tanh(x) y = Hardmax(a) }")
    report = dv.find_first_divergence(model, dv.OnnxRuntime(model, provider), normal(3, 3))
    assert report.fallback == ("y",) and "fell back" in str(report)


def test_session_on_a_provider(provider):
    model, feeds = mlp()
    name = {"webgpu": "WebGpuExecutionProvider", "cuda": "CUDAExecutionProvider"}[provider]
    dv.find_first_divergence(model, dv.OnnxRuntime(model, provider), feeds)  # loads its libraries
    session = ort.InferenceSession(model.SerializeToString(), providers=[name])
    report = dv.find_first_divergence(model, session, feeds, thorough=True)
    assert (report.verdict, report.suspects) == ("match", ())
    assert "provider" in [step.stage for step in report.steps]


def test_expand_that_is_itself_wrong(webgpu, tmp_path):
    model = parse(
        "g (int64[6,1] ids) => (int64[6,4] y) { spread = Expand(ids, shape) y = Mod(spread, "
        "buckets) }",
        shape=np.array([6, 4]),
        buckets=np.int64(31),
    )
    feeds, options = {"ids": np.arange(6)[:, None] + 2**40}, {"enableInt64": "1"}
    report = dv.find_first_divergence(
        model, dv.OnnxRuntime(model, webgpu, provider_options=options), feeds
    )
    assert [(s.node, s.stage, s.cause) for s in report.suspects] == [
        ("spread", "provider", "kernel")
    ]
    assert "sides with CPU" in report.first.explanation
    entry = {"session.name_based_layer_assignment": "cpu(spread)"}
    assert str(entry) in report.first.fix.description
    cured = run(model, feeds, entries=entry, providers=[("WebGpuExecutionProvider", options)])
    assert np.array_equal(cured[0], run(model, feeds)[0])
    folder = report.first.save_reproducer(tmp_path / "bug")
    assert len(onnx.load(folder / "model.onnx").graph.node) == 1


def test_overflow_inside_a_loop(webgpu):
    model = parse(
        """g (float[4,8] x) => (float[4,8] y) {
            y = Loop(turns, "", x) <body = b (int64 i, bool c, float[4,8] v)
                => (bool c2, float[4,8] v2) {
                c2 = Identity(c)
                raised = Add(v, step)
                total = ReduceLogSumExp(raised, axes)
                v2 = Add(x, total)
            }>
        }""",
        turns=np.int64(4),
        step=np.float32(35),
        axes=np.array([1]),
    )
    report = dv.find_first_divergence(
        unoptimised(model), dv.OnnxRuntime(model, webgpu), normal(4, 8)
    )
    assert [s.node for s in report.suspects] == ["total"]
    assert "iteration 2" in report.first.context


def test_fault_of_an_if_itself_is_not_lost_beside_another(webgpu):
    """WebGPU gives zeros for indices that a branch computes on the CPU."""
    model = parse(
        """g (float[1,8,4] boxes, float[1,1,8] scores) => (float[n] best, float[1,1,1] total) {
            top = ReduceMax <keepdims = 0> (scores)
            any = Greater(top, zero)
            kept = If(any) <
                then_branch = some () => (int64[n] indices) {
                    chosen = NonMaxSuppression(boxes, scores, most)
                    column = Gather <axis = 1> (chosen, last)
                    indices = Squeeze(column, one)
                },
                else_branch = none () => (int64[1] first) { first = Identity(one) }
            >
            flat = Squeeze(scores)
            best = Gather(flat, kept)
            raised = Add(scores, step)
            total = ReduceLogSumExp(raised, last)
        }""",
        zero=np.float32(0),
        step=np.float32(100),
        most=np.array([8]),
        one=np.array([1]),
        last=np.array([2]),
    )
    corners = np.arange(8, dtype=np.float32)[None, :, None] * 2
    feeds = {
        "boxes": corners + np.float32([0, 0, 1, 1]),
        "scores": np.arange(1, 9, dtype=np.float32).reshape(1, 1, 8),
    }
    on_gpu = run(model, feeds, providers=["WebGpuExecutionProvider"])
    if np.array_equal(on_gpu[0], run(model, feeds)[0]):
        pytest.skip("this release of the provider gets the If right")
    report = dv.find_first_divergence(unoptimised(model), dv.OnnxRuntime(model, webgpu), feeds)
    assert {s.node for s in report.suspects} == {"kept", "total"}


def test_missing_provider_is_an_error():
    model, feeds = mlp()
    absent = (
        "tensorrt" if "TensorrtExecutionProvider" not in ort.get_available_providers() else "dml"
    )
    with pytest.raises(dv.DivergenceError, match=r"not available.*onnxruntime-"):
        dv.find_first_divergence(model, dv.OnnxRuntime(model, absent), feeds)
    with pytest.raises(dv.DivergenceError, match="Did you mean 'cuda'"):
        dv.find_first_divergence(model, dv.OnnxRuntime(model, "cudaa"), feeds)


@pytest.mark.gpu
def test_module_on_two_devices():
    module, x = conv_net()
    on_gpu = dv.Eager(module, device="cuda")
    report = dv.find_first_divergence(module, on_gpu, x, thorough=True)
    assert (report.verdict, report.suspects) == ("match", ())
    model = change_weight(export(module, x), "6.weight", lambda w: w * 1.1)
    assert dv.find_first_divergence(on_gpu, model, x).first.module == "6"
    assert module[0].weight.device == torch.device("cpu")


@pytest.mark.gpu
def test_module_on_a_gpu_is_left_as_it_was():
    module, x = conv_net()
    module = torch.nn.Sequential(module, torch.nn.Dropout()).cuda()
    before = torch.cuda.get_rng_state()
    report = dv.find_first_divergence(dv.Eager(module, device="cpu"), module, x)
    assert report.first.cause == "training-mode"
    assert torch.equal(torch.cuda.get_rng_state(), before)
    assert torch.backends.cudnn.allow_tf32
    assert dv.diagnose_export(module.eval(), x.cuda()).module is None


@pytest.mark.cuda
def test_without_tf32_cuda_fits_the_float32_budget():
    model, feeds = mlp(width=256)
    exact = dv.OnnxRuntime(model, "cuda", provider_options={"use_tf32": False})
    assert dv.find_first_divergence(model, exact, feeds).outputs["y"].agrees
    assert dv.find_first_divergence(model, dv.OnnxRuntime(model, "cuda"), feeds).suspects == ()


def test_float16_overflow_that_the_cpu_hides(provider):
    model = parse("g (float16[4] x) => (float16[4] y) { grown = Exp(x) y = Log(grown) }")
    x = np.float16([12, 13, 1, 2])
    report = dv.find_first_divergence(model, dv.OnnxRuntime(model, provider), x)
    assert report.verdict == "diverged"
    assert [(s.node, s.cause) for s in report.suspects] == [("grown", "non-finite")]


def test_node_that_raises_only_on_the_cpu(provider):
    model = parse("g (float[4] x, int32[1] at) => (float[1] y) { a = Tanh(x) y = Gather(a, at) }")
    feeds = {"x": normal(4), "at": np.int32([7])}
    report = dv.find_first_divergence(model, dv.OnnxRuntime(model, provider), feeds)
    assert report.first.node == "y" and "idx=7" in report.first.observation
