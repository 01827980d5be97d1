"""A mask of ones, an equal tolerance or another way to store the same values changes nothing."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from graphs import copy, parse, run
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from law_cases import (
    METRICS,
    about,
    claims,
    pairs,
    plain_gap,
    plain_metric,
    plain_score,
    samples,
    seeds,
)
from onnx import TensorProto, helper, numpy_helper

import divergence as dv

# Masks


@pytest.mark.parametrize("acceptance", ["default", "tolerance", *METRICS])
@settings(max_examples=2)
@given(pairs(), samples(), st.sampled_from([0.5, 2]), st.sampled_from([bool, np.int64]))
def test_a_mask_of_ones_of_any_rank(acceptance, pair, sample, margin, dtype):
    reference, candidate = (network.graph() for network in pair)
    options = {}
    if acceptance == "tolerance":
        options = {"atol": 1e-5 + margin * plain_gap(reference, candidate, sample)}
    elif acceptance in METRICS:
        score = plain_score(acceptance, reference, candidate, sample)
        options = {"metric": acceptance, "target": 1e-5 + margin * score}

    unmasked = dv.find_first_divergence(reference, candidate, sample, **options)
    if acceptance in METRICS:
        assert unmasked.score == about(score)
    shape = sample["x"].shape
    for rank in range(len(shape) + 1):
        where = dict.fromkeys(["total", "last"], np.ones(shape[:rank], dtype))
        masked = dv.find_first_divergence(reference, candidate, sample, where=where, **options)
        assert claims(masked) == about(claims(unmasked)), f"with a mask of rank {rank}"


# Types of output

CLASSES = 5
# Each form's type, and the node that makes it from the float matrix `scores`.
FORMS = {
    "tensor": ("float[rows,classes]", "Identity(scores)"),
    "sequence": ("seq(float[rows,classes])", "SequenceConstruct(scores, scores)"),
    "ZipMap": (
        "seq(map(int64, float))",
        f"ai.onnx.ml.ZipMap<classlabels_int64s={list(range(CLASSES))}>(scores)",
    ),
    "int64": ("int64[rows,classes]", f"Cast<to={TensorProto.INT64}>(scores)"),
    "uint8": ("uint8[rows,classes]", f"Cast<to={TensorProto.UINT8}>(scores)"),
}


def scorer(form, offsets):
    output_type, node = FORMS[form]
    model = parse(
        f"""g (float[rows,{CLASSES}] x) => ({output_type} y) {{
        scores = Add(x, offsets)
        y = {node} }}""",
        offsets=np.float32(offsets),
    )
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    return model


def plain_matrix(form, model, x):
    (output,) = run(model, {"x": x})
    if form == "ZipMap":
        output = [[row[label] for label in range(CLASSES)] for row in output]
    elif form == "sequence":
        output = output[0]
    return np.array(output, float)


@st.composite
def scorings(draw):
    """Draw an input and both sides' offsets, as whole numbers whose sums every form can hold."""
    random = np.random.default_rng(draw(seeds))
    x = draw(st.sampled_from([10, 230])) + random.integers(0, 8, (6, CLASSES))
    offsets = random.integers(-4, 5, (2, CLASSES))
    assume(np.ptp(offsets[0] - offsets[1]) > 0)  # "kl" cannot see an offset that all classes share
    return x.astype(np.float32), *offsets


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=5)
@given(scorings(), st.sampled_from([(0, 1), (1, 0), (0.5, 0.5)]))
def test_a_tolerance_means_numpy_allclose_for_every_type_of_output(form, scoring, shares):
    x, *offsets = scoring
    reference, candidate = (scorer(form, each) for each in offsets)
    expected, actual = (plain_matrix(form, model, x) for model in (reference, candidate))
    gaps = np.abs(actual - expected)

    for margin in (0.9, 1.3):
        rtol = margin * shares[0] * np.max(gaps / expected)
        atol = margin * shares[1] * np.max(gaps)
        report = dv.find_first_divergence(reference, candidate, x, rtol=rtol, atol=atol)
        is_close = np.allclose(actual, expected, rtol, atol)
        assert report.verdict == ("match" if is_close else "diverged")


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=2)
@given(scorings())
def test_a_metric_is_the_same_for_every_type_of_output(form, scoring):
    x, *offsets = scoring
    reference, candidate = (scorer(form, each) for each in offsets)
    expected, actual = (plain_matrix(form, model, x) for model in (reference, candidate))

    # Integers are no class scores, so "kl" and "top1" have no meaning as floats for them.
    for metric in ["rms", "cosine"] if "int" in form else METRICS:
        score = plain_metric(metric, expected, actual)
        for target in (0.5 * score, 2 * score + 1e-6):
            report = dv.find_first_divergence(reference, candidate, x, metric=metric, target=target)
            assert report.score == about(score), metric
            assert report.verdict == ("match" if score <= target else "diverged"), metric


# Ways to store a model


def as_file(model, path):
    onnx.save(model, path)
    return path


def as_file_name(model, path):
    return str(as_file(model, path))


def as_bytes(model, path):
    return model.SerializeToString()


def with_external_data(model, path):
    onnx.save(copy(model), path, save_as_external_data=True, size_threshold=0)
    return path


def with_constant_nodes(model, path):
    stored = copy(model)
    del stored.graph.initializer[:]
    for tensor in model.graph.initializer:
        node = helper.make_node("Constant", [], [tensor.name], tensor.name, value=tensor)
        stored.graph.node.insert(0, node)
    return stored


def with_lists_of_floats(model, path):
    stored = copy(model)
    for tensor in stored.graph.initializer:
        values = numpy_helper.to_array(tensor).ravel().tolist()
        tensor.CopyFrom(helper.make_tensor(tensor.name, tensor.data_type, tensor.dims, values))
    return stored


def with_inferred_shapes(model, path):
    return onnx.shape_inference.infer_shapes(model)


@pytest.mark.parametrize(
    "store",
    [
        as_file,
        as_file_name,
        as_bytes,
        with_external_data,
        with_constant_nodes,
        with_lists_of_floats,
        with_inferred_shapes,
    ],
)
@settings(max_examples=3)
@given(pairs(), samples(), st.sampled_from([(0, 1), (0,), (1,)]))
def test_another_way_to_store_a_model(store, pair, sample, changed_sides):
    models = [network.graph() for network in pair]
    expected = dv.find_first_divergence(*models, sample)

    with tempfile.TemporaryDirectory() as folder:
        sides = list(models)
        for at in changed_sides:
            sides[at] = store(models[at], Path(folder, f"{at}.onnx"))
            stored = onnx.load_from_string(sides[at]) if store is as_bytes else sides[at]
            np.testing.assert_array_equal(run(stored, sample), run(models[at], sample))
        assert claims(dv.find_first_divergence(*sides, sample)) == about(claims(expected))


# Ways to store the inputs


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


LAYOUTS = {
    "column-major": np.asfortranarray,
    "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "negative strides": lambda array: array[::-1].copy()[::-1],
    "read-only": read_only,
    "float64": lambda array: array.astype(np.float64),
    "tensor": torch.from_numpy,
    "column-major tensor": lambda array: torch.from_numpy(np.asfortranarray(array)),
    "tensor that requires grad": lambda array: torch.tensor(array, requires_grad=True),
}
CONTAINERS = {
    "tuple": lambda x, z: {"inputs": (x, z)},
    "mapping": lambda x, z: {"inputs": {"x": x, "z": z}},
    "reversed mapping": lambda x, z: {"inputs": {"z": z, "x": x}},
    "list of one sample": lambda x, z: {"samples": [(x, z)]},
    "iterator of one sample": lambda x, z: {"samples": iter([{"x": x, "z": z}])},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=3)
@given(pairs(), samples(), st.sampled_from(list(CONTAINERS)), st.booleans())
def test_another_way_to_store_the_inputs(layout, pair, sample, container, as_module):
    healthy, faulty = pair
    reference = healthy.module() if as_module else healthy.graph()
    expected = dv.find_first_divergence(reference, faulty.graph(), sample)

    x, z = (LAYOUTS[layout](sample[name]) for name in "xz")
    assert (x.tolist(), z.tolist()) == (sample["x"].tolist(), sample["z"].tolist())
    report = dv.find_first_divergence(reference, faulty.graph(), **CONTAINERS[container](x, z))
    assert claims(report) == about(claims(expected))
