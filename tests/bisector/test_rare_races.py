"""A race that shows in only some runs is never given another cause, or another node."""

import random

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from graphs import normal, parse

import divergence as dv

UPDATES = 64
REPEATED = np.arange(UPDATES)[:, None] % 5
SCATTERS = {
    "ScatterND": ("ScatterND", REPEATED),
    "ScatterElements": ("ScatterElements<axis=-2>", np.tile(REPEATED, 16)),
}


def scattering(op="ScatterND", places=6):
    call, at = SCATTERS[op]
    model = parse(
        f"""g (float[64,16] x, int64[64,{at.shape[1]}] at) => (float[{places},4] y) {{
            rows = MatMul(x, w)  canvas = {call}(empty, at, rows)  y = MatMul(canvas, v) }}""",
        w=normal(16, 16, seed=1),
        v=normal(16, 4, seed=2),
        empty=np.zeros((places, 16), np.float32),
    )
    return model, {"x": normal(UPDATES, 16), "at": at}


def with_first_update_winning(model_bytes):
    """Return a model whose scatters take their indices and updates backwards, or None."""
    model = onnx.load_from_string(model_bytes)
    nodes = []
    for node in model.graph.node:
        for slot in (1, 2) if node.op_type in SCATTERS else ():
            name = f"{node.output[0]}_backwards{slot}"
            bounds = ["race_step", "race_end", "race_axis", "race_step"]
            nodes.append(onnx.helper.make_node("Slice", [node.input[slot], *bounds], [name]))
            node.input[slot] = name
        nodes.append(node)
    if len(nodes) == len(model.graph.node):
        return None
    for name, value in {"race_step": -1, "race_end": -(2**62), "race_axis": 0}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([value]), name))
    graph = model.graph
    model.graph.CopyFrom(
        onnx.helper.make_graph(nodes, "raced", graph.input, graph.output, graph.initializer)
    )
    return model.SerializeToString()


@pytest.fixture
def race(monkeypatch):
    """No kernel races on demand. So the first run does, and later ones with some probability."""
    real, options = ort.InferenceSession.run, ort.SessionOptions()
    options.intra_op_num_threads = 1

    def start(probability, seed=0):
        chance, runs, twins = random.Random(seed), [], {}

        def racing(session, *arguments):
            source = session._model_bytes
            if source not in twins:
                raced = with_first_update_winning(source)
                twins[source] = raced and ort.InferenceSession(raced, options)
            if twins[source] is None:
                return real(session, *arguments)
            runs.append(session)
            is_raced = len(runs) == 1 or (len(runs) > 2 and chance.random() < probability)
            return real(twins[source] if is_raced else session, *arguments)

        monkeypatch.setattr(ort.InferenceSession, "run", racing)

    return start


def is_optimised_sine(session):
    level = session.get_session_options().graph_optimization_level
    return level != ort.GraphOptimizationLevel.ORT_DISABLE_ALL and b"Sin" in session._model_bytes


def compare(model, feeds):
    return dv.find_first_divergence(dv.OnnxRuntime(model, optimize=False), model, feeds)


@pytest.mark.parametrize(("op", "probability"), [("ScatterND", 0.3), ("ScatterElements", 0.6)])
def test_scatter_is_named_whichever_runs_race(race, op, probability):
    for seed in range(12):
        race(probability, seed)
        report = compare(*scattering(op))
        assert [(s.node, s.cause) for s in report.suspects] == [("canvas", "unspecified")], seed
        assert report.first.fix.is_patch, seed


def test_two_runs_of_one_side_are_not_credited_to_two_sides(race):
    race(0.3)
    report = compare(*scattering())
    assert "Between two runs" in str(report) and "unoptimised" not in report.first.explanation


@pytest.mark.parametrize("op", SCATTERS)
def test_race_that_never_recurs_is_inconclusive_and_points_at_the_scatter(race, op):
    race(0)
    report = compare(*scattering(op))
    assert (report.verdict, report.suspects) == ("inconclusive", ())
    assert "is nondeterministic" in report.notes[0]
    assert f"Different updates go to one place in {op} 'canvas'" in report.notes[1]


def test_scatter_whose_indices_differ_is_not_pointed_at(monkeypatch):
    model, feeds = scattering(places=UPDATES)
    real, runs = ort.InferenceSession.run, []

    def wrong_once(session, *arguments):
        runs.append(session)
        return [each * (2 if len(runs) == 1 else 1) for each in real(session, *arguments)]

    monkeypatch.setattr(ort.InferenceSession, "run", wrong_once)
    report = compare(model, {**feeds, "at": np.arange(UPDATES)[:, None]})
    assert report.verdict == "inconclusive" and "canvas" not in str(report)


def test_race_in_a_row_that_nothing_reads_takes_no_blame_for_another_fault(race, monkeypatch):
    model = parse(
        """g (float[64,16] x, int64[64,1] at) => (float[5,16] y) {
            canvas = ScatterND(empty, at, x)  kept = Gather(canvas, rows)  y = Sin(kept) }""",
        empty=np.zeros((6, 16), np.float32),
        rows=np.arange(5),
    )
    race(0.5)
    racing = ort.InferenceSession.run

    def wrong_if_optimised(session, *arguments):
        factor = 2 if is_optimised_sine(session) else 1
        return [each * factor for each in racing(session, *arguments)]

    monkeypatch.setattr(ort.InferenceSession, "run", wrong_if_optimised)
    padded = np.minimum(np.arange(UPDATES), 5)[:, None]
    report = compare(model, {"x": normal(UPDATES, 16), "at": padded})
    assert [s.node for s in report.suspects] == ["y"]


@pytest.mark.parametrize("is_cured", [False, True])
def test_deterministic_setting_is_a_fix_only_if_it_ends_the_race(monkeypatch, is_cured):
    """Where it is not cured, the race is lucky for the first 40 runs under the setting."""
    model = parse("g (float[4,8] x) => (float[4,8] y) { t = Neg(x)  y = Sin(t) }")
    real, runs = ort.InferenceSession.run, {False: 0, True: 0}

    def racing(session, *arguments):
        results = real(session, *arguments)
        if is_optimised_sine(session):
            is_set = session.get_session_options().use_deterministic_compute
            runs[is_set] += 1
            is_quiet = is_set and (is_cured or runs[is_set] <= 40)
            if runs[is_set] % 2 and not is_quiet:
                results[0].flat[0] = runs[is_set] + 5
        return results

    monkeypatch.setattr(ort.InferenceSession, "run", racing)
    first = compare(model, normal(4, 8)).first
    assert (first.node, first.cause, bool(first.fix)) == ("y", "nondeterministic", is_cured)
    assert ("use_deterministic_compute" in str(first.fix)) == is_cured


@pytest.mark.parametrize("comes_and_goes", [False, True])
def test_no_memory_reuse_is_no_cure_for_a_fault_that_comes_and_goes(monkeypatch, comes_and_goes):
    """Only the whole model is wrong, and never without reuse. It may then stop by itself."""
    model = parse("g (float[4,8] x) => (float[4,8] y) { t = Neg(x)  y = Sin(t) }")
    model.producer_name = "the whole model"
    real, spared = ort.InferenceSession.run, []

    def stale(session, *arguments):
        if not session.get_session_options().enable_mem_reuse:
            spared.append(session)
            return real(session, *arguments)
        is_whole = is_optimised_sine(session) and b"the whole model" in session._model_bytes
        is_wrong = is_whole and not (comes_and_goes and spared)
        return [each * (2 if is_wrong else 1) for each in real(session, *arguments)]

    monkeypatch.setattr(ort.InferenceSession, "run", stale)
    report = compare(model, normal(4, 8))
    assert report.verdict == "inconclusive"
    assert any("cures it" in note for note in report.notes) != comes_and_goes


def test_buffer_that_only_a_whole_session_reuses_is_no_race():
    """Two axes of one name have other lengths, so the runtime reuses a buffer of the wrong size."""
    model = parse(
        """g (float[n,8] a, float[n,8] b) => (float[n,8] y) {
            a1 = MatMul(a, w)  a2 = Tanh(a1)  mean = ReduceMean(a2)
            b1 = Add(b, mean)  b2 = MatMul(b1, w)  b3 = Tanh(b2)  y = MatMul(b3, w) }""",
        w=normal(8, 8),
    )
    spared = dv.OnnxRuntime(model, session_options={"enable_mem_reuse": False})
    report = dv.find_first_divergence(spared, model, {"a": normal(5, 8), "b": normal(9, 8)})
    assert "re-use buffer" in " ".join(str(report).split())
    assert any(note.endswith("cures it.") for note in report.notes)
