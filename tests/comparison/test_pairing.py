"""Both sides get the same inputs, or the report says that they may not have."""

import onnxruntime as ort
import pytest
import torch
from modules import Op, export
from torch import nn

import divergence as dv
from divergence.comparison.pairing.hugging_face import Slot, slot_of


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(8, 8)

    def forward(self, value, gate, **options):
        scale, keep = options.get("scale", 1.0), options.get("keep", 0)
        return (self.dense(value).tanh() * gate.sigmoid() * scale)[:, -keep:]


class Decoder(nn.Module):
    """Takes its cache as tuples, the way Hugging Face's models long did."""

    def __init__(self):
        super().__init__()
        self.embed, self.layers = nn.Embedding(20, 8), nn.ModuleList(nn.Linear(8, 16) for _ in "ab")

    def forward(self, input_ids, past_key_values):
        hidden = self.embed(input_ids)[:, None]
        for layer, (keys, values) in zip(self.layers, past_key_values, strict=True):
            key, value = layer(hidden).chunk(2, -1)
            keys, values = torch.cat([keys, key], 2), torch.cat([values, value], 2)
            hidden = hidden + (hidden @ keys.transpose(2, 3) / 8).softmax(-1) @ values
        return hidden


@pytest.fixture
def gate():
    return Gate().eval(), (torch.randn(2, 5, 8), torch.randn(2, 5, 8))


def test_names_that_cross_the_order_blame_no_node(gate):
    module, (value, other) = gate
    model = export(module, (value, other), input_names=["gate", "value"])
    report = dv.find_first_divergence(module, model, {"value": value, "gate": other})
    assert (report.verdict, report.suspects) == ("inconclusive", ())
    assert "'gate' = 'value' (by value)" in " ".join(report.notes)


def test_one_pairing_holds_for_all_samples(gate):
    module, (value, other) = gate
    model = export(module, (value, other), input_names=["a", "b"])
    model.graph.input.reverse()
    report = dv.find_first_divergence(module, model, samples=[(value, value), (value, other)])
    assert (report.verdict, report.suspects) == ("inconclusive", ())
    assert "may not have had the same inputs" in " ".join(report.notes)


def test_argument_that_the_graph_lacks_is_named(gate):
    module, (value, other) = gate
    model = export(module, (value, other))
    inputs = {"value": value, "gate": other}
    same = dv.find_first_divergence(module, model, inputs | {"scale": 1.0})
    assert same.verdict == "match" and "no input for 'scale'" in " ".join(same.notes)
    frozen = dv.find_first_divergence(module, model, inputs | {"scale": 3.0})
    assert frozen.first.cause == "frozen-value" and "scale" in frozen.first.explanation


def test_argument_that_only_trims_is_no_fault_and_hides_none(gate):
    module, (value, other) = gate
    model = export(module, (value, other), dynamo=True)
    inputs = {"value": value, "gate": other, "keep": 1}
    report = dv.find_first_divergence(module, model, inputs)
    assert report.verdict == "match" and "'keep' only trims" in " ".join(report.notes)
    module.dense.bias.data += 1
    assert dv.find_first_divergence(module, model, inputs).first.cause == "weights"


@pytest.mark.parametrize(
    ("name", "slot"),
    [
        ("past_key_values.3.key", Slot(False, False, 3)),
        ("past_key_values.3.decoder.value", Slot(False, True, 3)),
        ("present.11.encoder.key", Slot(True, False, 11)),
        ("past_key_values_value_cache_2", Slot(False, True, 2)),
        ("past_key_values.1.3", Slot(True, True, 1)),
        ("past_key_values.cross.0.value", Slot(True, True, 0)),
        ("cache_position", None),
        ("layers.0.key", None),
    ],
)
def test_names_of_a_cache(name, slot):
    assert slot_of(name) == slot


def test_cache_pairs_by_its_names_whatever_their_order():
    module = Decoder().eval()
    cache = tuple((torch.randn(1, 1, 3, 8) / 9, torch.randn(1, 1, 3, 8)) for _ in module.layers)
    names = [f"past_key_values.{layer}.{part}" for layer in (0, 1) for part in ("key", "value")]
    model = export(module, (torch.tensor([[4]]), cache), input_names=["input_ids", *names])
    model.graph.input.reverse()
    with dv.capture(module) as calls:
        module(torch.tensor([[7]]), past_key_values=cache)
    session = ort.InferenceSession(model.SerializeToString())
    assert dv.find_first_divergence(module, session, samples=calls).verdict == "match"
    module.layers[1].weight.data *= 2
    first = dv.find_first_divergence(module, session, samples=calls).first
    assert (first.module, first.cause) == ("layers.1", "weights")


def test_captured_call_replays_as_it_was_made():
    class Lookup(nn.Module):
        def forward(self, batch):
            return batch["x"] - batch["batch"]

    module = Lookup().eval()
    with dv.capture(module) as calls:
        module({"x": torch.randn(3), "batch": torch.randn(3)})
    assert dv.find_first_divergence(module, Lookup().eval(), samples=calls).verdict == "match"


def test_outputs_with_other_names_and_shapes_are_not_partners():
    one = Op(lambda x: {"logits": x.tanh(), "hidden": x.sum(0)})
    other = Op(lambda x: {"logits": x.tanh(), "keys": x.T, "values": x.sum(1)})
    report = dv.find_first_divergence(one, other, torch.randn(3, 4))
    assert report.verdict == "match"
    assert "only the reference has output 'hidden'" in report.caveats


def test_output_of_an_unknown_type_is_refused():
    one, x = Op(lambda x: (x.tanh(), iter(x))), torch.randn(3, 4)
    with pytest.raises(dv.DivergenceError, match="cannot be compared"):
        dv.find_first_divergence(one, one, x)
    assert dv.find_first_divergence(one, one, x, outputs="0").verdict == "match"


def test_default_that_became_an_input():
    class Scaled(nn.Module):
        def forward(self, x, scale=2.0, mask=None):
            return x.sin() * scale - mask

    module, x, mask = Scaled().eval(), torch.randn(3, 4), torch.randn(3, 4)
    model = export(module, x, kwargs={"mask": mask})
    report = dv.find_first_divergence(module, model, {"mask": mask, "x": x})
    assert report.verdict == "match" and "left out scale=2.0" in " ".join(report.notes)


def test_sample_that_does_not_fit_is_named(gate):
    module, (value, other) = gate
    samples = [(value, other), (value, other[:1])]
    with pytest.raises(dv.DivergenceError, match="sample at index 1"):
        dv.find_first_divergence(module, export(module, samples[0]), samples=samples)
