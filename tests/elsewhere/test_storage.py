"""How values were stored changes no report, and what cannot be read names its file."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from graphs import normal, parse
from runtimes import runtime

import divergence as dv

MODEL = parse(
    """g (float[n,6,8] x) => (float[n,6,4] y, int64[n,6] label, bool[n,6,4] is_high) {
    dense = MatMul(x, w1)  act = Tanh(dense)  shifted = Add(act, offset)
    back = Sub(shifted, offset)  y = MatMul(back, w2)
    label = ArgMax<axis = 2, keepdims = 0>(dense)
    is_high = Greater(w3, offset) }""",
    w1=normal(8, 8, seed=1, scale=0.3),
    w2=normal(8, 4, seed=2),
    w3=normal(1, 6, 4, seed=3, scale=50),
    offset=np.float32(30),
)
X = normal(1, 6, 8)


def floats_as(dtype):
    return lambda value: value.astype(dtype) if value.dtype == np.float32 else value


FORMS = {
    "flat": np.ravel,
    "no batch axis": lambda value: value[0],
    "more axes": lambda value: value[..., None, None],
    "float64": floats_as(np.float64),
    "float16": floats_as(np.float16),
    "int32 and bytes": lambda v: v.astype(
        {"i": np.int32, "b": np.uint8}.get(v.dtype.kind, v.dtype)
    ),
    "all floats": lambda value: value.astype(np.float32),
}


@pytest.fixture(scope="module", params=[None, "act"], ids=["healthy", "faulty"])
def run(request, tmp_path_factory):
    """The node that is off, if any, and every value of that run."""
    promoted, path = dv.promote_outputs(MODEL), tmp_path_factory.mktemp("m") / "m.onnx"
    onnx.save(promoted, path)
    results = runtime(off=request.param)(path)({"x": X})
    names = [each.name for each in promoted.graph.output]
    return request.param, {"x": X, **dict(zip(names, results, strict=True))}


def check(report, faulty):
    assert report.verdict == ("diverged" if faulty else "match"), report
    assert [(s.node, s.cause) for s in report.suspects] == [(faulty, "kernel")] * bool(faulty)


@pytest.mark.parametrize("inputs", [None, X], ids=["own inputs", "given inputs"])
@pytest.mark.parametrize("form", FORMS)
def test_recorded_arrays(run, form, inputs):
    faulty, values = run
    stored = {name: FORMS[form](value) for name, value in values.items()}
    check(dv.find_first_divergence(MODEL, dv.Recording(MODEL, stored), inputs), faulty)


@pytest.mark.parametrize("inputs", [None, X], ids=["own inputs", "given inputs"])
@pytest.mark.parametrize("form", ["flat", "float64", "float16", "int32 and bytes"])
def test_raw_files(run, form, inputs, tmp_path):
    faulty, values = run
    for name, value in values.items():
        FORMS[form](value).tofile(tmp_path / f"{name}.bin")
    check(dv.find_first_divergence(MODEL, dv.Recording(MODEL, tmp_path), inputs), faulty)


@pytest.mark.parametrize("inputs", [None, X], ids=["own inputs", "given inputs"])
@pytest.mark.parametrize("names", ["all", "all but x", "x", "y", "act", "label"])
def test_big_endian_file_is_named_as_that(run, names, inputs, tmp_path):
    for name, value in run[1].items():
        is_big = names in ("all", name) or (names == "all but x" and name != "x")
        (value.byteswap() if is_big else value).tofile(tmp_path / f"{name}.bin")
    with pytest.raises(dv.DivergenceError, match=r"\.bin is big-endian"):
        dv.find_first_divergence(MODEL, dv.Recording(MODEL, tmp_path), inputs, thorough=True)


@pytest.mark.parametrize(("x", "y"), [(-1, 1), (1, 0)])
def test_wrong_round_numbers_are_not_taken_for_reversed_zeros(x, y, tmp_path):
    model = parse("g (float[8] x) => (float[8] y) { y = Relu(x) }")
    for name, value in {"x": x, "y": y}.items():
        np.full(8, value, np.float32).tofile(tmp_path / f"{name}.bin")
    assert dv.find_first_divergence(model, dv.Recording(model, tmp_path)).first.node == "y"


def test_loop_count_is_not_run_with_its_bytes_reversed(tmp_path):
    model = parse(
        """g (float[8] x, int64[1] turns) => (float[8] y) {
        y = Loop(turns, "", x) <body = t (int64 i, bool go, float[8] a) => (bool on, float[8] b) {
            on = Identity(go)  b = Sin(a) }> }"""
    )
    for name, value in {"x": normal(8), "turns": np.array([3]), "y": normal(8, seed=1)}.items():
        value.tofile(tmp_path / f"{name}.bin")
    assert dv.find_first_divergence(model, dv.Recording(model, tmp_path)).verdict == "diverged"


def test_rounded_to_the_stated_precision(run):
    faulty, values = run
    stored = {n: floats_as(np.float16)(v).astype(v.dtype) for n, v in values.items()}
    recording = dv.Recording(MODEL, stored, precision="float16")
    check(dv.find_first_divergence(MODEL, recording, X), faulty)


@pytest.mark.parametrize("form", FORMS)
def test_custom_runtime(run, form):
    faulty, store, inner = run[0], FORMS[form], runtime(off=run[0])

    def load(path):
        session = inner(path)
        return lambda feeds: [store(each) if each.ndim else each for each in session(feeds)]

    load.cannot_be_pickled = (each for each in ())  # so that it needs no worker
    check(dv.find_first_divergence(MODEL, dv.CustomRuntime(MODEL, load), X), faulty)


@pytest.mark.parametrize("name", ["act", "y"])
@pytest.mark.parametrize("suffix", [".bin", ".npy"])
def test_value_that_is_cut_short_names_its_file(run, name, suffix, tmp_path):
    for each, value in run[1].items():
        value = value.ravel()[: 16 if each == name else None] + (each == "y") * np.float32(1)
        value = value.astype(run[1][each].dtype)
        path = tmp_path / f"{each}{suffix}"
        np.save(path, value) if suffix == ".npy" else value.tofile(path)
    with pytest.raises(dv.DivergenceError, match=f"{name}{suffix} has"):
        dv.find_first_divergence(MODEL, dv.Recording(MODEL, tmp_path))


@pytest.mark.parametrize("inputs", [None, X], ids=["own inputs", "given inputs"])
@pytest.mark.parametrize("length", [0.5, 2])
def test_input_of_the_wrong_length_is_not_read_as_another_type(length, inputs, tmp_path):
    model = parse("g (float[1,6,8] x) => (float[1,6,8] y) { t = Tanh(x)  y = Mul(t, t) }")
    np.resize(X, int(length * X.size)).tofile(tmp_path / "x.bin")
    (1.2 * np.tanh(X) ** 2).tofile(tmp_path / "y.bin")
    with pytest.raises(dv.DivergenceError, match=r"x\.bin"):
        dv.find_first_divergence(model, dv.Recording(model, tmp_path), inputs)


def test_only_the_input_in_16_bits(run):
    faulty, values = run
    recording = dv.Recording(MODEL, values | {"x": X.astype(np.float16)})
    check(dv.find_first_divergence(MODEL, recording), faulty)


@pytest.mark.parametrize(
    "store", [lambda y: y.astype(str), lambda y: y.astype(np.float16).view(np.uint16)]
)
def test_type_that_cannot_hold_a_value_names_its_file(run, store, tmp_path):
    np.savez(path := tmp_path / "run.npz", **run[1] | {"y": store(run[1]["y"])})
    with pytest.raises(dv.DivergenceError, match=r"'y' in .*run\.npz holds"):
        dv.find_first_divergence(MODEL, dv.Recording(MODEL, path), X)


@pytest.mark.parametrize("stray", ["y.raw", "y_.bin", "y.npy", "output_0.pb"])
def test_two_files_for_one_value(stray, tmp_path):
    normal(1, 6, 4).tofile(tmp_path / "y.bin")
    (tmp_path / stray).touch()
    with pytest.raises(dv.DivergenceError, match=f"(?=.*y.bin)(?=.*{stray}).*stand for"):
        dv.find_first_divergence(MODEL, dv.Recording(MODEL, tmp_path), X)


def test_detector_may_keep_another_number_of_rows(tmp_path):
    model = parse("g (float[5] x) => (int64[k,1] y) { at = NonZero(x)  y = Transpose(at) }")
    x = np.float32([1, 0, 2, 3, 4])
    for name, value in {"x": x, "at": np.int64([0, 2, 3]), "y": np.int64([0, 2, 3])}.items():
        value.tofile(tmp_path / f"{name}.bin")
    report = dv.find_first_divergence(model, dv.Recording(model, tmp_path))
    assert [s.node for s in report.suspects] == ["at"]


def test_float8_in_safetensors(tmp_path):
    import torch
    from safetensors.torch import save_file

    from divergence.graph.tensor_files import safetensors_readers

    names = "float8_e4m3fn float8_e5m2 bfloat16 float16 float64 int64 uint8 bool".split()  # noqa: SIM905
    values = torch.tensor([[0.0, 1.0], [1.0, 0.0]])
    save_file({n: values.to(getattr(torch, n)) for n in names}, tmp_path / "v.safetensors")
    for name, read in safetensors_readers(tmp_path / "v.safetensors").items():
        assert read().dtype == getattr(ml_dtypes, name, name)
        assert read().astype(np.float32).tolist() == values.tolist()


def test_advice_suits_the_input():
    text = "g (int64[1,4] ids) => (float[1,4,8] y) { e = Gather(table, ids)  y = Tanh(e) }"
    model, theirs = parse(text, table=normal(9, 8)), np.int64([[1, 2, 3, 4]])
    recording = dv.Recording(model, {"ids": theirs, "y": np.tanh(normal(9, 8)[theirs])})
    explanation = dv.find_first_divergence(model, recording, theirs - 1).first.explanation
    assert "ids, positions" in explanation and "resized" not in explanation


@pytest.mark.parametrize("inputs", [None, X], ids=["own inputs", "given inputs"])
def test_few_decimals_are_named_and_hide_no_fault(run, inputs):
    faulty, values = run
    rounded = {n: v.round(3) if v.dtype == np.float32 else v for n, v in values.items()}
    report = dv.find_first_divergence(MODEL, dv.Recording(MODEL, rounded), inputs)
    others = [(s.node, s.cause) for s in report.suspects if "only 3 decimal" not in s.explanation]
    assert others == [(faulty, "kernel")] * bool(faulty)
