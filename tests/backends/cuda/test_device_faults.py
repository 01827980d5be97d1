"""A fault of the machine is an error. A kernel that ends its process is blamed, and no other."""

import numpy as np
import onnxruntime as ort
import pytest
from device_graphs import against_cuda, best_boxes, blamed, small_network
from graphs import mlp, normal, parse, run
from onnx import helper

import divergence as dv

pytestmark = [pytest.mark.simulated, pytest.mark.usefixtures("device")]

CUDA = "CUDAExecutionProvider"


@pytest.mark.parametrize(
    ("settings", "options", "advice"),
    [
        ({"memory": 2000}, {}, "out of memory.*Free the device"),
        ({}, {"gpu_mem_limit": 40_000}, "out of memory.*gpu_mem_limit"),
        ({"cudnn": "missing"}, {}, "cuDNN.*pip install"),
        ({}, {"device_id": 7}, "no such device.*device_id"),
        ({}, {"devce_id": 0}, "refused provider_options.*devce_id"),
    ],
)
def test_fault_of_the_machine(device, settings, options, advice):
    device.set(**settings)
    with pytest.raises(dv.DivergenceError, match=advice):
        against_cuda(*small_network(), options=options)


def test_wheel_whose_libraries_are_missing(monkeypatch):
    monkeypatch.delenv("SIMCUDA_BUILD")  # the worker gets the real wheel, without the stubs
    with pytest.raises(dv.DivergenceError, match=r"cannot load a library.*needs CUDA 13"):
        against_cuda(*small_network())


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("illegal_access", "illegal memory access"),
        ("crash", "SIGSEGV"),
        ("hang", "no result after"),
    ],
)
def test_node_that_ends_the_worker(device, monkeypatch, fault, said):
    device.set(arch=75, **{fault: "Tanh"})
    monkeypatch.setenv("DIVERGENCE_RUN_TIMEOUT", "2")
    report = against_cuda(*small_network())
    assert blamed(report) == [("active", "kernel")] and said in report.first.observation
    assert "cpu(active)" in report.first.fix.description


def test_users_own_session_is_spared_an_illegal_access(device):
    device.set(illegal_access="Tanh")
    model, x = small_network()
    session = ort.InferenceSession(model.SerializeToString(), providers=[CUDA])
    assert blamed(dv.find_first_divergence(model, session, x)) == [("active", "kernel")]
    negation = parse("g (float[4] x) => (float[4] y) { y = Neg(x) }")
    assert run(negation, [np.ones(4, np.float32)], providers=[CUDA])[0].tolist() == [-1] * 4


def test_crowd_of_crashing_nodes_is_cut_short(device, monkeypatch):
    monkeypatch.setattr("divergence.budgets.CRASHES", 2)
    device.set(arch=75, illegal_access="Tanh")
    report = against_cuda(*mlp(layers=4))
    assert sorted(blamed(report)) == [("h1", "kernel"), ("h2", "kernel")]
    assert [each.node for each in report.unchecked] == ["h3", "h4"]


def test_fusion_that_replaces_a_wrong_kernel_is_not_blamed(device):
    """Optimised, each Add goes into a Gemm, except the last."""
    device.set(wrong_kernel="Add:1e-2")
    model, feeds = mlp(layers=12)
    model.graph.node[-1].CopyFrom(helper.make_node("Add", ["h12", "x"], ["y"], "y"))
    report = against_cuda(model, feeds)
    assert {(s.op_type, s.stage, s.cause) for s in report.suspects} == {
        ("Add", "provider", "kernel")
    }
    assert [step.verdict for step in report.steps] == ["match", "diverged", "match"]


def test_one_line_keeps_several_suspects_on_the_cpu(device):
    device.set(wrong_kernel="Tanh:1e-2")
    model, feeds = mlp()
    entry = {"session.name_based_layer_assignment": "cpu(h1, h2, h3)"}
    assert str(entry) in against_cuda(model, feeds).first.fix.description
    cured = run(model, feeds, entries=entry, providers=[(CUDA, {"use_tf32": 0})])[0]
    assert np.allclose(cured, run(model, feeds)[0], atol=1e-5)


def test_wrong_expand_is_not_taken_for_a_tie(device):
    device.set(wrong_kernel="Expand")
    report = against_cuda(best_boxes(), {"x": normal(200, 1), "boxes": normal(200, 4, seed=1)})
    assert blamed(report) == [("grid", "kernel")]


@pytest.mark.parametrize(("levels", "final"), [(4, "same set in another order"), (3, "not the")])
def test_tie_gets_remedies_that_work(device, levels, final):
    """The best 150 of 200 are three whole levels of four, but end within one of three."""
    device.set(topk_ties="last")
    model = best_boxes()
    scores = np.float32([-np.inf, -1e-40, 0, 3e38])[np.arange(200) % levels, None]
    feeds = {"x": scores, "boxes": normal(200, 4)}
    first = against_cuda(model, feeds).first
    assert (first.node, first.cause) == ("best", "tie") and final in first.explanation
    entry = {"session.name_based_layer_assignment": "cpu(best)"}
    assert str(entry) in first.fix.description
    expected = run(model, feeds)[0]
    assert np.array_equal(run(model, feeds, entries=entry, providers=[CUDA])[0], expected)
    assert np.array_equal(run(first.fix.model, feeds, providers=[CUDA])[0], expected)
