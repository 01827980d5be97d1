"""No call changes or loses anything of the user's, ends their process, or raises a stray error."""

import collections
import contextlib
import copy
import os
import signal
import subprocess
import sys
import threading
import types
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
from graphs import change_weight, mlp, normal, parse
from hypothesis import given, settings
from hypothesis import strategies as st
from modules import Op, dense, export
from torch import nn

import divergence as dv
from divergence import progress


class Restless(nn.Module):
    """Changes all that it can reach."""

    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("unset", torch.tensor(torch.nan).expand(4))
        self.memory = types.SimpleNamespace(seen=[], latest=collections.deque([0], 2))
        self.generator, self.counts = torch.Generator().manual_seed(1), np.zeros(2)

    def forward(self, x, cache):
        self.total += x.mul_(2).mean(0) + torch.rand(4, generator=self.generator)
        self.memory.seen.append(x)
        self.memory.latest.append(1)
        self.counts += 1
        self.added = True
        cache.items.append(x)
        return self.norm(self.layer(x)) + self.total


def state_of(module, x, cache):
    tensors = {name: value.tolist() for name, value in module.state_dict().items()}
    return repr(
        [
            *(tensors, x.tolist(), cache, module.memory, module.counts, list(vars(module))),
            *(module.generator.get_state().tolist(), torch.get_rng_state().tolist()),
            *([each.training for each in module.modules()], torch.is_grad_enabled()),
        ]
    )


def interrupted(call, at):
    """Raise KeyboardInterrupt where Python could deliver it; return how many such places passed."""
    count = 0

    def maybe_interrupt(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_return")
        if count == at and event in ("call", "c_return"):
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        try:
            sys.setprofile(maybe_interrupt)
            call()
        finally:
            sys.setprofile(None)
    return count


@pytest.fixture(scope="module")
def restless():
    module, inputs = Restless(), (torch.randn(3, 4), types.SimpleNamespace(items=[]))
    other = Restless().eval()

    def call():
        return dv.find_first_divergence(module, other, inputs)

    assert call().verdict == "diverged"
    return module, inputs, call, interrupted(call, 0)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@settings(max_examples=60)
@given(seed=st.integers(0, 2**32))
def test_interrupt_at_any_moment_changes_nothing(restless, seed):
    module, inputs, call, places = restless
    before = state_of(module, *inputs)
    interrupted(call, np.random.default_rng(seed).integers(1, places))
    assert state_of(module, *inputs) == before
    assert not torch.overrides.has_torch_function([inputs[0]])


def test_module_is_whole_to_another_thread():
    module, x = dense(torch.relu), torch.randn(6, 8)
    model, expected, seen, done = export(module, x), module(x), [], threading.Event()

    def use():
        while not done.is_set():
            try:
                seen.append(torch.equal(module(x), expected))
            except Exception:
                seen.append(False)

    thread = threading.Thread(target=use)
    thread.start()
    try:
        for _ in range(5):
            dv.assert_consistent(module, model, x, thorough=True)
    finally:
        done.set()
        thread.join()
    assert seen and all(seen)


def test_kernel_that_crashes_on_another_argument_does_so_elsewhere():
    @torch.library.custom_op("tests::fragile", mutates_args=())
    def fragile(x: torch.Tensor, mode: int = 0) -> torch.Tensor:
        if mode != 7:
            os.kill(os.getpid(), signal.SIGFPE)
        return x.sin()

    report = dv.find_first_divergence(Op(torch.cos), Op(lambda x: fragile(x, 7)), torch.randn(4))
    assert (report.verdict, report.first.op_type) == ("diverged", "fragile")


ENDLESS = """g (float[2] x) => (float[2] y) {
    y = Loop("", "", x) <body = b (int64 i, bool c, float[2] s) => (bool d, float[2] t) {
        d = Identity(c)  t = Tanh(s) }> }"""


def test_ctrl_c_ends_a_loop_that_never_does():
    model = parse(ENDLESS)
    threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            dv.find_first_divergence(model, model, normal(2))
    finally:
        signal.signal(signal.SIGINT, previous)


def test_ctrl_c_that_a_finaliser_swallows_ends_the_call():
    class Garbage:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    def forward(x):
        Garbage()
        return x

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with (
            pytest.raises(KeyboardInterrupt),
            mock.patch.object(sys, "unraisablehook", lambda _: None),
        ):
            dv.find_first_divergence(Op(forward), Op(torch.clone), torch.ones(2))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)


def test_time_limit_stops_a_worker():
    there = dv.OnnxRuntime(parse(ENDLESS), python=sys.executable)
    plain = parse("g (float[2] x) => (float[2] y) { y = Tanh(x) }")
    with pytest.raises(dv.DivergenceError, match="time limit"):
        dv.find_first_divergence(plain, there, normal(2), time_limit=2)


def test_time_limit_ends_it_too(tmp_path):
    onnx.save(parse(ENDLESS), tmp_path / "m.onnx")
    command = [
        sys.executable,
        "-m",
        "divergence",
        "compare",
        tmp_path / "m.onnx",
        "--time-limit",
        "0.5",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2 and "no verdict" in done.stderr


@pytest.fixture
def clock(monkeypatch):
    """A clock that goes on by one second each time that it is read."""
    now = iter(range(10**9))
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: next(now)))


def test_report_is_true_whenever_the_time_runs_out(clock):
    module, x = dense(torch.relu), torch.randn(6, 8)
    model = change_weight(export(module, x), "after.0.weight", lambda w: w * 2)
    stages = set()
    for limit in range(1, 200, 3):
        report = dv.find_first_divergence(module, model, x, time_limit=limit)
        first = report.first
        assert report.verdict == ("diverged" if first else "inconclusive")
        assert not first or (first.module == "after.0" and first.cause in ("weights", "unknown"))
        assert (first and first.fix) or "Not finished: " in report.notes[-1]
        stages.add(first and (first.cause, bool(first.fix)))
    assert stages >= {None, ("unknown", False), ("weights", True)}


def test_samples_that_were_not_reached_are_no_match(clock):
    model, feeds = mlp()
    report = dv.find_first_divergence(model, model, samples=[feeds] * 50, time_limit=5)
    assert report.verdict == "inconclusive" and "the samples after" in report.notes[-1]


@pytest.mark.parametrize("limit", [0, -1, "5", float("nan")])
def test_bad_time_limit(limit):
    with pytest.raises(dv.DivergenceError, match="time_limit"):
        dv.find_first_divergence(*[mlp()[0]] * 2, time_limit=limit)


@pytest.fixture
def saved(tmp_path):
    """A report on a file whose weights are in a file with a report's name."""
    model, feeds = mlp()
    path, broken = tmp_path / "m.onnx", change_weight(model, "w1", lambda w: w * 2)
    onnx.save(broken, path, save_as_external_data=True, location="weights.json")
    return dv.find_first_divergence(model, path, feeds)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["m.onnx", "weights.json", "link.json"])
def test_no_save_overwrites_the_model(saved, tmp_path, name):
    (tmp_path / "link.json").symlink_to("m.onnx")
    before = contents(tmp_path)
    for save in (
        saved.save,
        saved.save_node_data,
        saved.first.fix.save,
        saved.first.save_reproducer,
    ):
        with pytest.raises(dv.DivergenceError):
            save(tmp_path / name)
    assert contents(tmp_path) == before


def test_recording_replaces_only_a_recording(tmp_path):
    model, feeds = mlp()
    onnx.save(model, tmp_path / "other.onnx")
    before = contents(tmp_path)
    with pytest.raises(dv.DivergenceError, match="no recording"):
        dv.record(model, feeds, tmp_path / "other.onnx")
    assert contents(tmp_path) == before
    assert dv.record(model, feeds, dv.record(model, feeds, tmp_path / "run")).exists()


def test_reproducer_holds_only_its_own_functions_and_no_source(tmp_path):
    def with_op(op):
        model = parse(f"""g (float[4] x) => (float[4] y) {{ a = local.Act(x)  y = local.Head(a) }}
            <domain: "local", opset_import: ["" : 18]> Act (i) => (o) {{ o = {op}(i) }}
            <domain: "local", opset_import: ["" : 18]> Head (i) => (o) {{
                secret = Constant<value = float[4] {{1, 2, 3, 4}}>()  o = Mul(i, secret) }}""")
        for each in [*model.functions, *(node for f in model.functions for node in f.node)]:
            each.doc_string = "private.py:7"
        return model

    first = dv.find_first_divergence(with_op("Relu"), with_op("Abs"), normal(4)).first
    first.save_reproducer(tmp_path / "bug")
    shared = (tmp_path / "bug/model.onnx").read_bytes()
    assert b"Abs" in shared and b"secret" not in shared and b"private" not in shared


@pytest.mark.parametrize("name", ["r.json", "r.html", "fix.onnx", "bug"])
def test_save_on_a_full_disk_leaves_everything_as_it_was(saved, tmp_path, name):
    resource = pytest.importorskip("resource")
    saved.save(tmp_path / "r.json")
    save = {"fix.onnx": saved.first.fix.save, "bug": saved.first.save_reproducer}.get(
        name, saved.save
    )
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]))
    try:
        with pytest.raises(dv.DivergenceError, match="Could not write"):
            save(tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


def test_only_the_users_own_errors_come_through(monkeypatch):
    model, feeds = mlp()

    def samples():
        yield feeds
        raise KeyError("theirs")

    with pytest.raises(KeyError, match="theirs"):
        dv.find_first_divergence(model, model, samples=samples())
    with pytest.raises(AttributeError, match="no_such"):
        dv.find_first_divergence(
            *[Op(lambda batch: batch["a"].no_such())] * 2, ({"a": torch.ones(1)},)
        )
    monkeypatch.setattr("divergence.comparison.screen.by_position", lambda *_: {}["ours"])
    with pytest.raises(dv.DivergenceError, match="KeyError: 'ours'"):
        dv.find_first_divergence(model, model, feeds)


def test_search_that_breaks_still_gives_the_outputs(monkeypatch):
    monkeypatch.setattr("divergence.bisector.cross_model.align", lambda *_, **__: 1 / 0)
    report = dv.find_first_divergence(Op(torch.sin), Op(torch.cos), torch.ones(2))
    assert report.verdict == "inconclusive" and "ZeroDivisionError" in report.notes[0]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: lambda x: torch.cond(x.sum() > -99, lambda x: f(x), lambda x: x.neg(), (x,)),
        lambda f: torch.vmap(f),
    ],
    ids=["cond", "vmap"],
)
def test_fault_inside_a_higher_order_op_is_located(wrap):
    module = dense(wrap(torch.sin))
    other = copy.deepcopy(module)
    other.block.function = wrap(torch.cos)
    report = dv.find_first_divergence(module, other, torch.randn(6, 8))
    assert [s.module for s in report.suspects] == ["block"], report


@pytest.mark.parametrize("total", ["past + new", "total", "past + 1", "new"])
def test_drawn_mask_spans_the_cache_and_the_new_tokens(total):
    text = """g (float[b,new] inputs_embeds, float[b,t] attention_mask, float[b,past,1] past_key)
        => (float[b,all] y) {
        old = Squeeze(past_key, last)  keys = Concat<axis = 1>(old, inputs_embeds)
        y = Mul(keys, attention_mask) }"""
    model = parse(text, last=np.int64([2]))
    model.graph.input[1].type.tensor_type.shape.dim[1].dim_param = total
    report = dv.find_first_divergence(model, model)
    assert (report.verdict, report.caveats) == ("match", ())
