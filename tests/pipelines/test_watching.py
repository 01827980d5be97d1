"""Every call of a program is seen, nobody else's is, and nothing stays behind."""

import asyncio
import multiprocessing
import queue
import threading
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache, partial

import numpy as np
import onnxruntime as ort
import pytest
import torch
from applications import (
    PROMPT,
    WIDTH,
    decoder,
    dense,
    eager,
    generator,
    only_suspect,
    session_of,
    step_with_binding,
    step_with_module,
    step_with_ort_values,
    step_with_run,
)
from torch import nn

import divergence as dv
from divergence import budgets

X = np.random.default_rng(0).normal(size=(2, 8)).astype(np.float32)


def reference(x):
    return eager(dense()[0], x)


def deployed(x):
    return dense()[1].run(None, {"x": x})[0]


def is_seen(program):
    """Check a program, healthy and with its input doubled."""
    report = dv.find_first_divergence(reference, program, X)
    assert (report.verdict, len(report.calls)) == ("match", 1)
    found = only_suspect(reference, lambda x: program(x * 2), X)
    assert found.cause == "preprocessing" and "result agrees" in found.explanation
    assert found.source.file == __file__


def in_new_thread(x):
    results = []
    thread = threading.Thread(target=lambda: results.append(deployed(x)))
    thread.start()
    thread.join()
    return results[0]


def test_thread_that_the_program_starts():
    is_seen(in_new_thread)


def test_pool_that_was_there_before():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        is_seen(lambda x: pool.submit(dense()[1].run, None, {"x": x}).result()[0])


def test_worker_that_waits_on_a_queue():
    jobs = queue.Queue()

    def work():
        for x, reply in iter(jobs.get, None):
            reply.put(deployed(x))

    def program(x):
        jobs.put((x, reply := queue.Queue()))
        return reply.get()

    worker = threading.Thread(target=work)
    worker.start()
    try:
        is_seen(program)
    finally:
        jobs.put(None)
        worker.join()


def test_asyncio():
    async def serve(x):
        return await asyncio.to_thread(deployed, x)

    is_seen(lambda x: asyncio.run(serve(x)))
    is_seen(serve)


def test_method_that_was_bound_before_and_session_that_is_made_inside():
    run = partial(dense()[1].run, None)
    is_seen(lambda x: run({"x": x})[0])
    is_seen(lambda x: ort.InferenceSession(dense()[1]._model_bytes).run(["y"], {"x": x})[0])


def test_program_that_exports_its_model_itself():
    is_seen(lambda x: session_of(dense()[0], torch.from_numpy(x)).run(None, {"x": x})[0])


def test_binding_that_the_program_makes_once_and_refills():
    session, made = dense()[1], []

    def program(x):
        if not made:
            buffer, binding = np.empty_like(x), session.io_binding()
            binding.bind_input("x", "cpu", 0, np.float32, x.shape, buffer.ctypes.data)
            binding.bind_output("y")
            made.extend([buffer, binding])
        made[0][...] = x
        session.run_with_iobinding(made[1])
        return made[1].copy_outputs_to_cpu()[0]

    assert only_suspect(reference, lambda x: program(x * 2), X).cause == "preprocessing"
    report = dv.find_first_divergence(reference, lambda x: program(x * 2), X)
    assert report.verdict == "inconclusive" and "bound by its address before" in report.notes[0]


def test_other_threads_are_not_taken_for_the_program():
    asked, done, results = threading.Semaphore(0), threading.Semaphore(0), []

    def serve_somebody_else():
        while asked.acquire() and len(results) < 100:
            results.append((deployed(X * 3), reference(X * 3)))
            done.release()

    def program(x):
        asked.release()
        done.acquire()
        return deployed(x)

    other = threading.Thread(target=serve_somebody_else, daemon=True)
    other.start()
    try:
        is_seen(program)
    finally:
        expected = list(results)
        results.extend([None] * 100)
        asked.release()
        other.join()
    assert all(np.array_equal(each, expected[0]) for each in expected)


def test_calls_that_come_in_any_order():
    rows = list(np.random.default_rng(1).normal(size=(6, 1, 8)).astype(np.float32))

    def backwards(rows, gain=1):
        return [deployed(each * gain) for each in rows[::-1]][::-1]

    def forwards(rows):
        return [reference(each) for each in rows]

    report = dv.find_first_divergence(forwards, backwards, rows)
    assert report.verdict == "match" and all(each.agrees for each in report.calls)
    found = only_suspect(forwards, partial(backwards, gain=1.05), rows)
    assert found.stage == "inputs" and "scale of 1.05" in found.explanation


def patched():
    native = type(dense()[1]._sess)
    classes = nn.Module, ort.InferenceSession, ort.IOBinding, threading.Thread, queue.Queue
    return [dict(vars(each)) for each in (*classes, native, ThreadPoolExecutor)]


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_nothing_stays_after_an_error(error):
    before = patched()

    def failing(x):
        deployed(x)
        raise error

    with pytest.raises(error):
        dv.find_first_divergence(reference, failing, X)
    assert patched() == before


def test_error_of_a_model_that_nothing_explains_comes_through():
    with pytest.raises(Exception, match="INVALID_ARGUMENT") as raised:
        dv.find_first_divergence(reference, lambda x: deployed(x.astype(np.float64)), X)
    assert not isinstance(raised.value, dv.DivergenceError)


def test_program_runs_as_it_does_unwatched():
    seen = []

    def program(x):
        seen.append((np.geterr(), torch.is_grad_enabled(), x.copy()))
        x *= 2  # in place
        return deployed(x)

    sample = X.copy()
    only_suspect(reference, program, sample)
    assert np.array_equal(sample, X) and len(seen) > 1
    for errors, has_grad, x in seen:
        assert (errors, has_grad) == (np.geterr(), True) and np.array_equal(x, X)


def test_module_in_training_mode_is_named_and_keeps_its_statistics():
    module = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()).eval()
    session = session_of(module, torch.rand(2, 8))
    module.train()
    report = dv.find_first_divergence(
        partial(eager, module), lambda x: session.run(None, {"x": x}), X
    )
    assert {each.cause for each in report.suspects} == {"training-mode"}
    assert module.training and not module[1].running_mean.any()


def test_calls_past_the_budget_are_left_out_and_said_to_be(monkeypatch):
    monkeypatch.setattr(budgets, "KEPT_CALL_BYTES", 1 << 20)
    x = np.ones((2048, 8), np.float32)

    def many(model, wrong_from):
        return lambda x: sum(model(x + at + (at >= wrong_from)) for at in range(200))

    tracemalloc.start()
    try:
        report = dv.find_first_divergence(many(reference, 200), many(deployed, 100), x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert report.verdict == "inconclusive" and len(report.calls) == 8 and peak < 10 << 20
    assert "192 left out" in " ".join(report.notes)
    assert only_suspect(many(reference, 200), many(deployed, 3), x).call == 3


def test_a_cache_is_kept_once_however_many_steps(monkeypatch):
    steps = 150
    monkeypatch.setattr(budgets, "KEPT_CALL_BYTES", steps * WIDTH * 4 * 16)
    module, session = decoder()
    programs = (
        generator(each, steps=steps) for each in (step_with_module(module), step_with_run(session))
    )
    assert len(dv.find_first_divergence(*programs, PROMPT).calls) == steps


@pytest.mark.parametrize("way", [step_with_binding, step_with_ort_values])
def test_capture_sees_every_way_to_call_a_session(way):
    session = decoder()[1]
    with dv.capture(session) as plain:
        generator(step_with_run(session))(PROMPT)
    with dv.capture(session) as calls:
        generator(way(session))(PROMPT)
    assert len(calls) == 6
    np.testing.assert_equal(list(calls), list(plain))


def test_buffers_on_a_device(webgpu):
    """In a process of its own, since other tests fork this one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(keep_the_output_on_a_device).result()


def keep_the_output_on_a_device():
    import onnxruntime_ep_webgpu

    ort.register_execution_provider_library("webgpu", onnxruntime_ep_webgpu.get_library_path())
    options = ort.SessionOptions()
    devices = [
        each for each in ort.get_ep_devices() if each.ep_name == onnxruntime_ep_webgpu.get_ep_name()
    ]
    options.add_provider_for_devices(devices[:1], {})
    session = ort.InferenceSession(dense()[1]._model_bytes, options)

    def program(x):
        binding = session.io_binding()
        binding.bind_cpu_input("x", x)
        binding.bind_output("y", "webgpu")
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()[0]

    is_seen(program)


def test_large_transform_does_not_take_the_models_room(monkeypatch):
    for name in ("KEPT_CALL_BYTES", "KEPT_TRANSFORM_BYTES"):
        monkeypatch.setattr(budgets, name, 1 << 12)

    def with_transform(x):
        return reference(nn.Identity()(torch.from_numpy(x).repeat(999, 1))[: len(x)].numpy())

    assert only_suspect(with_transform, lambda x: deployed(x * 2), X).cause == "preprocessing"


def test_program_that_remembers_its_result():
    remembered = cache(lambda: deployed(X * 1.001))
    report = dv.find_first_divergence(partial(reference, X), remembered)
    assert report.verdict == "inconclusive" and "cache of results" in report.notes[0]
