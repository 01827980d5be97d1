"""The work that a call does is counted here. Its time is in the benchmarks."""

import ctypes
import gc
import zipfile

import numpy as np
import psutil
import pytest
import torch
from graphs import change_weight, mlp, normal, parse
from modules import export
from torch import nn

import divergence as dv
from divergence import budgets
from divergence.backends.ort.backend import PLAIN_CPU
from divergence.backends.program import OnnxProgram
from divergence.comparison.pairing import by_value
from divergence.graph.load import load_model
from divergence.mapper.matcher import Matcher
from divergence.program.evaluator import Evaluator
from divergence.pytorch.tracing.program import EagerProgram
from divergence.search import state
from divergence.search.group_testing import Harm, measure_in_groups


def calls_of(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)

    def counting(*args, **kwargs):
        calls.append(args)
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, counting)
    return calls


def faulty_layers():
    layers = [nn.Sequential(nn.Linear(32, 32), nn.ReLU(inplace=True)) for _ in range(12)]
    module, x = nn.Sequential(*layers).eval(), torch.randn(4, 32)
    return module, change_weight(export(module, (x,)), "6.0.weight", lambda w: w * 1.5), x


@pytest.mark.parametrize(("room", "replayed"), [(budgets.KEPT_TRACE_BYTES, 1), (0, 12)])
def test_kept_layers_are_not_replayed(monkeypatch, room, replayed):
    monkeypatch.setattr(budgets, "KEPT_TRACE_BYTES", room)
    calls = calls_of(monkeypatch, EagerProgram, "execute")
    report = dv.find_first_divergence(*faulty_layers())
    assert [(each.module, each.cause) for each in report.suspects] == [("6.0", "weights")]
    assert len({op for _, op, _ in calls if op.op_type == "addmm"}) == replayed


def test_graph_that_is_one_window_is_not_run_again(monkeypatch):
    _, model, x = faulty_layers()
    calls = calls_of(monkeypatch, OnnxProgram, "run_part")
    plain = dv.OnnxRuntime(model, optimize=False)
    report = dv.find_first_divergence(plain, model, x.numpy(), thorough=True)
    assert (report.verdict, len(report.unchecked), calls) == ("match", 0, [])


def test_region_of_an_output_is_not_run_for_each_value_that_it_reads(monkeypatch):
    monkeypatch.setattr(state, "_TENSOR_BYTES", 0)
    calls = calls_of(monkeypatch, state.Search, "run_region")

    def runs_with(count):
        branches = " ".join(f"b{at} = MatMul(h, w{at})" for at in range(count))
        names = ", ".join(f"b{at}" for at in range(count))
        weights = {f"w{at}": normal(8, 8, seed=at + 1) for at in range(count)}
        head = f"g (float[4,8] x) => (float[4,8] y) {{ h = MatMul(x, w) {branches}"
        right, wrong = (
            parse(f"{head} y = {op}({names}) }}", w=normal(8, 8) * gain, **weights)
            for op, gain in (("Sum", 1), ("Max", 2))
        )
        calls.clear()
        report = dv.find_first_divergence(right, wrong, normal(4, 8))
        assert {each.op_type for each in report.suspects} == {"MatMul", "Max"}
        return len(calls)

    assert runs_with(24) <= runs_with(3) + 10


class WritesUnseen(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        hidden = self.first(x)
        if not torch.jit.is_tracing():
            ctypes.memset(hidden.data_ptr(), 0, hidden.nbytes // 2)
        return self.second(hidden).tanh()


def test_no_node_is_blamed_for_a_write_that_torch_did_not_see():
    module, x = WritesUnseen().eval(), torch.randn(4, 8)
    report = dv.find_first_divergence(module, export(module, (x,)), x)
    assert (report.verdict, list(report.suspects)) == ("inconclusive", [])


def test_large_outputs_are_let_go_without_changing_the_report(monkeypatch):
    sides = faulty_layers()
    usual = str(dv.find_first_divergence(*sides))
    monkeypatch.setattr(budgets, "LARGE_OUTPUT_BYTES", 0)
    assert str(dv.find_first_divergence(*sides)) == usual


def test_no_full_collection_is_set_off():
    sides, before, full = faulty_layers(), gc.get_threshold(), []

    def samples():
        gc.collect()
        gc.callbacks.append(lambda _, facts: full.extend([1] * (facts["generation"] == 2)))
        yield [[] for _ in range(len(gc.get_objects()) // 2)] and sides[2]
        gc.callbacks.pop()

    assert dv.find_first_divergence(*sides[:2], samples=samples()).verdict == "diverged"
    assert not full and gc.get_threshold() == before


@pytest.mark.parametrize("suffix", ["recording", "npz"])
def test_a_recording_is_opened_a_few_times_and_closed(suffix, tmp_path, monkeypatch):
    body = " ".join(f"h{at + 1} = Sin(h{at})" for at in range(50))
    model, path = parse(f"g (float[4] h0) => (float[4] h50) {{ {body} }}"), tmp_path / f"a.{suffix}"
    values = [normal(4)]
    for _ in range(50):
        values.append(np.sin(values[-1]))
    if suffix == "npz":
        np.savez(path, **{f"h{at}": value for at, value in enumerate(values)})
    else:
        dv.record(model, values[0], path)
    opened = calls_of(monkeypatch, zipfile.ZipFile, "__init__")
    report = dv.find_first_divergence(model, dv.Recording(model, path), thorough=True)
    assert report.verdict == "match" and 0 < len(opened) <= 2
    assert str(path) not in [each.path for each in psutil.Process().open_files()]


@pytest.mark.parametrize("are_equal", [False, True])
def test_unnamed_outputs_are_not_compared_each_with_each(monkeypatch, are_equal):
    first = {f"a{at}": normal(5, seed=0 if are_equal else at) for at in range(200)}
    second = {f"b{at}": first[f"a{at}"] * 1.01 for at in reversed(range(0, 200, 2))}
    compared = calls_of(monkeypatch, by_value, "compare")
    pairs = by_value.nearest_pairs(first, second)
    assert set(pairs.values()) == set(second)
    assert are_equal or all(a[1:] == b[1:] for a, b in pairs.items())
    assert len(compared) <= 200 * budgets.OUTPUT_PARTNERS


def test_work_on_a_narrow_recurrence_grows_with_its_steps(monkeypatch):
    module, work = nn.GRU(8, 16).eval(), []
    counted = calls_of(monkeypatch, Evaluator, "_start"), calls_of(monkeypatch, Matcher, "position")
    for steps in (8, 32):
        narrow = dv.Eager(module, autocast=torch.bfloat16)
        assert dv.find_first_divergence(module, narrow, torch.randn(steps, 2, 8)).verdict == "match"
        work.append([len(each) for each in counted])
        for each in counted:
            each.clear()
    assert work[1][0] < 3 * work[0][0] and work[1][1] < 6 * work[0][1]


def test_lesser_groups_stay_whole_only_where_they_may():
    harms = np.full(240, 0.01)
    harms[[17, 100, 101, 230]] = 0.5, 0.3, 0.9, 0.2

    def singles(may_stay_whole):
        def measure(group):
            return Harm(0.0, float(np.linalg.norm(harms[list(group)])))

        found = measure_in_groups(
            range(240), measure, lambda _: True, may_stay_whole=may_stay_whole
        )
        return {group[0] for group, _ in found if len(group) == 1}

    assert len(singles(lambda group: False)) == 240
    assert {17, 100, 101} <= singles(lambda group: True) and len(singles(lambda group: True)) < 60
    assert 55 in singles(lambda group: 55 not in group)


def test_a_second_pass_costs_one_run(monkeypatch):
    model, _ = mlp(layers=10)
    model = load_model(model)
    program = OnnxProgram(model, PLAIN_CPU, {"x": normal(64, 32)}, model.outputs)
    values, runs = Evaluator(program, keep=0), calls_of(monkeypatch, OnnxProgram, "execute")
    for _ in range(2):
        values.rewind()
        for op in program.live:
            values.get(op.outputs[0])
    assert len(runs) == 2 * len(program.live)
