"""Exports that are built unlike their modules: the blame still lands on the faulty part."""

import pytest
import torch
import torchvision
from graphs import set_attribute
from modules import Op, conv_net, dense, export
from torch import nn

import divergence as dv


class LastStep(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.rnn = kind(8, 8, num_layers=2, batch_first=True, **options)
        self.head = nn.Linear(8 * (1 + self.rnn.bidirectional), 3)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("layer", [0, 1])
def test_stale_layer_of_a_long_recurrence(kind, bidirectional, layer):
    module, x = LastStep(kind, bidirectional=bidirectional).eval(), torch.randn(2, 40, 8)
    model = export(module, x)
    getattr(module.rnn, f"weight_hh_l{layer}").data *= 1.2
    name = [node.name for node in model.graph.node if node.op_type == kind.__name__][layer]
    report = dv.find_first_divergence(module, model, x)
    assert [(s.node, s.cause) for s in report.suspects] == [(name, "weights")]


def test_attribute_of_a_recurrent_layer():
    module, x = LastStep(nn.GRU).eval(), torch.randn(2, 6, 8)
    model, name = set_attribute(export(module, x), "GRU", "linear_before_reset", 0)
    report = dv.find_first_divergence(module, model, x)
    assert [(s.node, s.cause) for s in report.suspects] == [(name, "attribute")]


@pytest.mark.parametrize(
    ("prepare", "op_type"), [(lambda x: x / 255, "Div"), (lambda x: x.flip(1), "Slice")]
)
def test_preprocessing_that_only_the_file_has(prepare, op_type):
    module, x = conv_net()
    model = export(nn.Sequential(Op(prepare), module).eval(), x)
    report = dv.find_first_divergence(module, model, x)
    assert [(s.op_type, s.cause) for s in report.suspects] == [(op_type, "extra-op")]


class Unrolled(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        state = x[:, 0] * 0
        for at in range(x.shape[1]):
            state = self.cell(x[:, at], state)
        return self.head(state)


@pytest.mark.parametrize(("steps", "owner", "words"), [(5, "cell", "5 times"), (2, "", "size 3")])
def test_unrolled_cell_does_not_blame_the_head(steps, owner, words):
    module, axes = Unrolled().eval(), {"x": {1: "t"}}
    model = export(module, torch.randn(2, 3, 4), input_names=["x"], dynamic_axes=axes)
    first = dv.find_first_divergence(module, model, torch.randn(2, steps, 4)).first
    assert (first.module, first.cause) == (owner, "frozen-value")
    assert words in first.explanation


@pytest.mark.parametrize("dynamo", [False, True])
def test_another_checkpoint_behind_folded_batch_norms(dynamo):
    (module, x), (other, _) = conv_net(), conv_net()
    report = dv.find_first_divergence(module, export(other, x, dynamo), x)
    assert [(s.cause, bool(s.fix)) for s in report.suspects] == [("weights", True)] * 3


def test_table_that_the_exporter_rounds_its_own_way_is_healthy():
    def encode(x):
        return x + torch.sin(torch.arange(2000, 2064)[:, None] * torch.exp(-torch.arange(16) * 0.3))

    module, x = Op(encode).eval(), torch.randn(64, 16)
    report = dv.find_first_divergence(module, export(module, x, dynamo=True), x)
    (output,) = report.outputs.values()
    assert output.error > 0
    assert (report.verdict, report.suspects) == ("match", ())


def test_source_is_the_call_of_a_library_function():
    def align(x):
        boxes = torch.tensor([[0.0, 1, 1, 5, 6]])
        return torchvision.ops.roi_align(x[None, None], boxes, 8, sampling_ratio=2)[0, 0]

    module, x = dense(align), torch.randn(8, 8)
    model, _ = set_attribute(export(module, x), "RoiAlign", "sampling_ratio", 1)
    source = dv.find_first_divergence(module, model, x).first.source
    assert source.file == __file__ and "roi_align" in source.text


def test_nodes_that_pass_the_right_value_on_belong_to_the_suspect():
    module, x = dense(lambda x: torch.atan2(x.relu(), x.flip(0).relu())), torch.randn(6, 8)
    model = export(module, x)
    last_of_call = [node.name for node in model.graph.node if node.op_type == "Where"][-1]
    (suspect,) = dv.find_first_divergence(module, model, x).suspects
    assert suspect.nodes[-1] == last_of_call


class Masked(nn.Module):
    """Reads its mask by an index that changes nothing, as the models of `transformers` do."""

    def __init__(self):
        super().__init__()
        self.layer, self.shift = nn.Linear(6, 6), 0

    def forward(self, x, mask):
        kept = mask.bool()[:, torch.arange(6) - self.shift]
        return torch.where(kept, self.layer(x), -5.0).tanh()


class TwiceMasked(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Masked(), Masked()

    def forward(self, x, mask):
        return self.decoder(self.encoder(x, mask), mask)


@pytest.mark.parametrize("wrong", ["encoder", "decoder"])
def test_node_for_an_op_that_changes_nothing_is_not_extra(wrong):
    module, inputs = TwiceMasked().eval(), (torch.randn(2, 6), torch.ones(2, 6).tril(3).long())
    getattr(module, wrong).shift = 1
    model = export(module, inputs)
    getattr(module, wrong).shift = 0
    first = dv.find_first_divergence(module, model, inputs).first
    assert first.module == wrong and first.cause != "extra-op"
    assert "self.shift" in first.source.text
