"""Modules as they come, their inputs and outputs, and leaving all of them unchanged."""

import copy
import random
import traceback
from collections import namedtuple

import numpy as np
import pytest
import torch
from graphs import anonymise, change_weight, run
from modules import Op, conv_net, dense, export
from torch import nn
from torch.nn import functional as F

import divergence as dv


def weights_of(model, *op_types):
    stored = {tensor.name for tensor in model.graph.initializer}
    return [
        (n.name, n.input[1])
        for n in model.graph.node
        if n.op_type in op_types and n.input[1] in stored
    ]


def check(module, model, inputs, op_types=("Gemm", "MatMul", "Conv"), cause="weights"):
    """The healthy export is silent, and a fault in each weight is pinned on its node."""
    report = dv.find_first_divergence(module, model, inputs, thorough=True)
    assert (report.verdict, report.suspects, report.unchecked) == ("match", (), ())
    firsts = []
    for node, weight in weights_of(model, *op_types):
        report = dv.find_first_divergence(
            module, change_weight(model, weight, lambda w: w * 1.05), inputs
        )
        assert [(s.node, s.cause) for s in report.suspects] == [(node, cause)]
        firsts.append(report.first)
    assert firsts
    return firsts


@pytest.mark.parametrize("dynamo", [False, True])
def test_conv_that_absorbed_its_batch_norm(dynamo):
    module, x = conv_net()
    model = export(module, x, dynamo)
    for each in (model, anonymise(model)[0]):
        firsts = check(module, each, x)
        assert [first.module for first in firsts] == ["0", "3", "6"]
        assert np.allclose(run(firsts[0].fix.model, [x])[0], module(x).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (torch.jit.script, "3"),
        (lambda m: torch.compile(m, backend="eager"), "_orig_mod.3"),
        (nn.DataParallel, "module.3"),
        (lambda m: torch.export.export(m, (torch.randn(2, 3, 10, 10),)), "3"),
    ],
    ids=["script", "compile", "parallel", "exported"],
)
def test_wrapped_modules(wrap, name):
    module, x = conv_net()
    assert check(wrap(module), export(module, x), x)[1].module == name


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(kind):
    module, x = kind(4, 6, num_layers=2, bidirectional=True).eval(), torch.randn(5, 2, 4)
    assert all(first.fix for first in check(module, export(module, x), x, ("LSTM", "GRU")))


@pytest.mark.parametrize("dynamo", [False, True])
def test_fused_transformer_encoder(dynamo):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    module, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 16)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.3)
    firsts = check(module, export(module, x, dynamo), x)
    assert firsts[-1].module == "layers.1.linear2"


def test_fused_path_that_computes_something_else_is_named():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1)
    module = Op(lambda x, pad: encoder(x, src_key_padding_mask=pad))
    module.encoder = encoder
    args = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    report = dv.find_first_divergence(module.eval(), export(module, args), args)
    assert report.verdict == "diverged"
    assert report.first.module.startswith("encoder")
    assert "fused attention path" in report.first.explanation
    assert "set_fastpath_enabled(False)" in report.first.fix.description
    assert torch.backends.mha.get_fastpath_enabled()


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.act, self.last = nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)

    def forward(self, x):
        x = self.act(self.layer(x))
        x += 1
        return self.last(F.gelu(self.act(self.layer(x))))


@pytest.mark.parametrize("dynamo", [False, True])
def test_map_modules(dynamo):
    module, x = Twice().eval(), torch.randn(3, 8)
    model = anonymise(export(module, x, dynamo))[0]
    found = dv.map_modules(module, model, x)
    kinds = {node.name: node.op_type for node in model.graph.node}
    assert [kinds[name] for name in found.nodes_of("act")] == ["Tanh", "Tanh"]
    gemms = tuple(name for name in kinds if kinds[name] == "Gemm")
    assert found.nodes_of(module.layer) == found.nodes_of("layer") == gemms[:2]
    owners = [found.module_of(name) for name in kinds if kinds[name] in ("Gemm", "Add", "Gelu")]
    assert owners == ["layer", "", "layer", "", "last"]
    assert "proved by" in str(found)
    with pytest.raises(dv.DivergenceError, match="no node"):
        found.module_of("absent")


def test_map_finds_an_absorbed_batch_norm():
    module, x = conv_net()
    found = dv.map_modules(module, export(module, x), x)
    assert found.nodes_of("1") == found.nodes_of("0") == ("/0/Conv",)


def test_shared_weight_is_blamed_at_each_use():
    module, x = Twice().eval(), torch.randn(3, 8)
    model = change_weight(export(module, x), "layer.weight", lambda w: w.T)
    report = dv.find_first_divergence(module, model, x)
    assert {s.node for s in report.suspects} == {"/layer/Gemm", "/layer_1/Gemm"}
    assert "transposed" in report.first.explanation


@pytest.mark.parametrize("dynamo", [False, True])
def test_every_weight_stale(dynamo):
    module = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3)), nn.Tanh(), nn.Linear(8, 8)).eval()
    x = torch.randn(2, 5, 8)
    model = export(module, x, dynamo)
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            layer.reset_parameters()
    report = dv.find_first_divergence(module, model, x)
    assert sorted((s.module, s.cause) for s in report.suspects) == [(n, "weights") for n in "0124"]
    assert np.allclose(run(report.first.fix.model, [x])[0], module(x).detach(), atol=1e-5)


def test_faults_on_two_branches_that_meet():
    left, right = nn.Linear(8, 8), nn.Linear(8, 8)
    module = dense(lambda x: left(x) + right(x))
    module.left, module.right = left, right
    x = torch.randn(6, 8)
    model = change_weight(export(module, x), "left.weight", lambda w: w * 1.001)
    report = dv.find_first_divergence(
        module, change_weight(model, "right.weight", lambda w: w * 1.2), x
    )
    assert [s.module for s in report.suspects] == ["right", "left"]
    assert report.first.module == "left"
    assert report.suspects[0].impact > 0.9 > report.suspects[1].impact > 0


def test_thorough_finds_a_fault_that_reaches_no_output():
    side = nn.Linear(8, 8)
    module = dense(lambda x, gate: x + side(x) * gate)
    module.side, args = side, (torch.randn(6, 8), torch.zeros(1))
    model = change_weight(export(module, args), "side.weight", lambda w: w * 2)
    assert dv.find_first_divergence(module, model, args).suspects == ()
    report = dv.find_first_divergence(module, model, args, thorough=True)
    assert (report.verdict, [(s.module, s.impact) for s in report.suspects]) == (
        "match",
        [("side", 0)],
    )


class Nested(nn.Module):
    Result = namedtuple("Result", "total extra")

    def forward(self, unused, pair, named, scale=1.0, nothing=None, flag=False):
        total = (pair[0] - pair[1]) * scale + named["b"] / named["a"]
        return {
            "result": self.Result(total, [total.sum(), None]),
            "other": -total if flag else total * 2,
        }


@pytest.mark.parametrize("dynamo", [False, True])
def test_nested_inputs_and_outputs(dynamo):
    a, b, c, d, e = torch.randn(5, 2, 3)
    args = (a, [b, c], {"a": d, "b": e}, 2.5, None, True)
    model = export(Nested(), args, dynamo)
    by_keyword = {
        "named": args[2],
        "flag": True,
        "scale": 2.5,
        "pair": args[1],
        "unused": a.numpy(),
    }
    for inputs in (args, by_keyword):
        report = dv.find_first_divergence(Nested(), model, inputs, thorough=True)
        assert (report.verdict, report.suspects) == ("match", ())
        assert list(report.outputs) == ["result.total", "result.extra.0", "other"]


def test_renamed_inputs_with_one_dropped():
    module = Op(lambda a, b, c: a - 2 * c)
    args = tuple(torch.randn(3, 4))
    model = export(module, args)
    for value, name in zip(model.graph.input, "pq", strict=True):
        for node in model.graph.node:
            node.input[:] = [name if each == value.name else each for each in node.input]
        value.name = name
    assert dv.find_first_divergence(module, model, args).verdict == "match"


def test_inputs_by_onnx_name_drawn_inputs_and_either_order():
    module, x = conv_net()
    model = export(module, x, input_names=["image"])
    assert dv.find_first_divergence(module, model, {"image": x.numpy()}).verdict == "match"
    broken = change_weight(model, "6.weight", lambda w: w * 2)
    report = dv.find_first_divergence(broken, module)
    assert (report.first.module, report.first.stage) == ("6", "export")
    assert any("drawn" in note for note in report.notes)
    forward = dv.find_first_divergence(module, broken).first.values()
    assert np.array_equal(report.first.values().candidate, forward.reference)
    (given,) = forward.inputs.values()
    assert np.allclose(forward.reference, module[6](torch.tensor(given)).detach(), atol=1e-5)


def test_outputs_selects_and_pairs():
    layer = nn.Linear(4, 4)
    module = Op(lambda x: {"good": x.tanh(), "bad": layer(x)})
    module.layer, x = layer, torch.randn(2, 4)
    model = change_weight(export(module, x, output_names=["p", "q"]), "layer.weight", lambda w: -w)
    report = dv.find_first_divergence(module, model, x)
    assert {name: out.agrees for name, out in report.outputs.items()} == {
        "good": True,
        "bad": False,
    }
    for outputs in (["good"], "p", {"good": "p"}):
        assert dv.find_first_divergence(module, model, x, outputs=outputs).verdict == "match"
    with pytest.raises(dv.DivergenceError, match="absent"):
        dv.find_first_divergence(module, model, x, outputs=["absent"])


def test_cache_written_in_place():
    def attend(x, keys):
        keys[:, -1] = x
        return (keys @ x[:, :, None]).softmax(1), keys

    module = dense(lambda x, keys: attend(x, keys)[0].flatten(1))
    args = torch.randn(2, 8), torch.randn(2, 8, 8)
    before = args[1].clone()
    check(module, export(module, (args[0], before.clone())), args)
    assert torch.equal(args[1], before)


def test_samples_from_a_data_loader():
    class Loud(nn.Module):
        def forward(self, x, gain):
            return (x * gain).tanh() if gain.sum() > 5 else (x * gain).relu()

    module = Loud()
    model = export(module, (torch.randn(1, 8), torch.ones(1, 1)))
    gains = torch.tensor([[1.0], [9.0], [2.0], [30.0]])
    data = torch.utils.data.TensorDataset(torch.randn(4, 8), gains, torch.arange(4))
    state = torch.get_rng_state()
    report = dv.find_first_divergence(module, model, samples=torch.utils.data.DataLoader(data))
    assert (report.samples, report.samples_diverged, report.first.op_type) == (4, 2, "Relu")
    assert report.sample in (1, 3) and "2 of 4 samples" in str(report)
    assert torch.equal(state, torch.get_rng_state())


class Messy(nn.Module):
    """Changes all that a forward pass can."""

    def __init__(self, width):
        super().__init__()
        self.layer, self.norm, self.drop = nn.Linear(4, width), nn.BatchNorm1d(width), nn.Dropout()
        self.calls, self.seen, self.error = 0, [], None

    def forward(self, x):
        self.calls += 1
        self.seen.append(random.random() + np.random.rand())
        self.layer.weight.data.mul_(1.5)
        x = self.drop(self.norm(self.layer(x.add_(1))))
        if self.error:
            raise self.error
        return x[:, :4]


@pytest.mark.parametrize("width", [4, 2_200_000], ids=["copied", "watched"])
@pytest.mark.parametrize("error", [None, ValueError("mine"), KeyboardInterrupt()])
def test_nothing_of_the_users_changes(error, width):
    module, x = Messy(width), torch.randn(3, 4)
    model = export(Op(lambda x: x * 2), x)
    module.error = error
    before = copy.deepcopy(module.state_dict()), x.clone(), model.SerializeToString()
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    if error:
        with pytest.raises(type(error)) as caught:
            dv.find_first_divergence(module, model, x)
        assert "forward" in [frame.name for frame in traceback.extract_tb(caught.tb)]
    else:
        assert dv.find_first_divergence(module, model, x).verdict == "diverged"
    assert all(torch.equal(value, before[0][key]) for key, value in module.state_dict().items())
    assert torch.equal(x, before[1]) and model.SerializeToString() == before[2]
    assert (module.calls, module.seen) == (0, [])
    assert all(each.training and not each._forward_hooks for each in module.modules())
    assert not nn.modules.module._global_forward_hooks
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()
    assert np.array_equal(states[2], np.random.get_state()[1])


def test_works_under_inference_mode():
    module, x = conv_net()
    model = change_weight(export(module, x), "6.weight", lambda w: w * 2)
    with torch.inference_mode():
        assert dv.find_first_divergence(module, model, x * 1).first.module == "6"


def test_slips_are_mended_and_noted():
    module, x = conv_net()
    model = export(module, x)
    for given, words in [
        (x.double().numpy(), "float64"),
        (x.clone().requires_grad_(), "requires grad"),
        (x.transpose(2, 3), "contiguous"),
    ]:
        for reference in (module, dv.OnnxRuntime(model, optimize=False)):
            report = dv.find_first_divergence(reference, dv.OnnxRuntime(model, "CPU"), given)
            assert report.verdict == "match"
            assert any(words in note for note in report.notes)


def test_label_is_dropped_where_forward_takes_one_argument():
    module, x = conv_net()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, torch.arange(2)), 2)
    for candidate in (export(module, x), copy.deepcopy(module)):
        assert dv.find_first_divergence(module, candidate, samples=loader).verdict == "match"


def test_crossed_names_are_no_match_and_no_op_is_blamed():
    class Pair(nn.Module):
        def forward(self, a, b):
            return {"sum": a + 2 * b, "gap": a - b}

    a, b = torch.randn(2, 3)
    for options in ({"input_names": ["b", "a"]}, {"output_names": ["gap", "sum"]}):
        report = dv.find_first_divergence(
            Pair(), export(Pair(), (a, b), **options), {"a": a, "b": b}
        )
        assert (report.verdict, report.suspects) == ("inconclusive", ())
        said = "No op is at fault" if "input_names" in options else "values in another order"
        assert said in str(report)


def test_equal_values_on_two_paths_are_not_confused():
    table, left, right = nn.Embedding(20, 8), nn.Linear(8, 8), nn.Linear(8, 8)
    module = Op(lambda a, b: left(table(a)).tanh() * right(table(b)).sigmoid())
    module.table, module.left, module.right = table, left, right
    ids = torch.arange(6)
    for args in ((ids, ids), (ids, ids.clone())):
        firsts = check(module, export(module, args), args)
        assert [first.module for first in firsts] == ["left", "right"]


def test_surplus_op_is_blamed_and_not_the_layer_after_it():
    module, x = dense(nn.Identity()), torch.randn(6, 8)
    other = copy.deepcopy(module)
    other.block = nn.Tanh()
    for pair in (
        (module, other),
        (module, export(other, x)),
        (export(module, x), export(other, x)),
    ):
        report = dv.find_first_divergence(*pair, x)
        assert [(s.op_type.lower(), s.module, s.cause) for s in report.suspects] == [
            ("tanh", "block", "extra-op")
        ]


def test_agreeing_on_nan_is_noted():
    report = dv.find_first_divergence(
        nn.Linear(2, 2), nn.Linear(2, 2), torch.full((1, 2), torch.nan)
    )
    assert any("all NaN" in note for note in report.notes)


def test_assertion_that_passes_on_nan_warns():
    module, x = dense(torch.relu), torch.full((2, 8), torch.nan)
    with pytest.warns(UserWarning, match="all NaN"):
        dv.assert_consistent(module, export(module, x), x)


@pytest.mark.parametrize("handle", [lambda t: t, torch.Tensor.detach, lambda t: t[:]])
def test_output_in_memory_that_the_next_run_overwrites(handle):
    shared = torch.zeros(3)
    one, other = (Op(lambda x, k=k: handle(shared.copy_(x * k))) for k in (1, 2))
    assert dv.find_first_divergence(one, other, torch.ones(3)).verdict == "diverged"


def test_lone_fault_that_is_masked_is_not_credited_with_an_amplifier():
    def block(x):
        masked = (layer(x).tanh() - 2).relu()
        return masked + torch.log(torch.sigmoid(40 * x - 10)).clamp(min=-40) / 10

    layer, x = nn.Linear(8, 8).requires_grad_(False), torch.randn(16, 8)
    module = dense(block)
    model = export(module, x)
    layer.weight *= 2
    report = dv.find_first_divergence(module, model, x)
    assert report.first.op_type == "Sigmoid"
    suspects = dv.find_first_divergence(module, model, x, thorough=True).suspects
    assert ("Gemm", 0) in [(s.op_type, s.impact) for s in suspects]
