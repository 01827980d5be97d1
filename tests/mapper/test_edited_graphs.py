"""One edit to a healthy export or module gives one suspect, and no cause that is not true."""

import copy

import pytest
import torch
from graphs import change_weight, rewired, run, with_factor, with_input, without
from modules import dense, export, vision
from torch import nn
from torch.nn import functional as F

import divergence as dv


class Block(nn.Module):
    """An RMS norm whose result has three readers, then attention and a residual."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(8, 8) for _ in range(3))
        self.norm = Norm()

    def forward(self, x):
        normed = self.norm(x)
        q, k, v = self.q(normed), self.k(normed), self.v(normed)
        return x + F.scaled_dot_product_attention(q, k, v, scale=0.5)


class Norm(nn.Module):
    def forward(self, x):
        x = x.float()
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


@pytest.fixture
def block():
    module, x = dense(Block()), torch.randn(2, 5, 8)
    return module, export(module, x), x


def only_suspect(reference, candidate, x):
    (suspect,) = dv.find_first_divergence(reference, candidate, x).suspects
    return suspect


def test_lost_norm_with_several_readers(block):
    module, model, x = block
    suspect = only_suspect(module, without(model, "/block/norm/Mul"), x)
    assert (suspect.module, suspect.cause) == ("block.norm", "missing-op")


@pytest.mark.parametrize("name", ["norm", "q"])
def test_layer_lost_from_a_module_is_named_and_not_the_next(block, name):
    module, _, x = block
    other = copy.deepcopy(module)
    setattr(other.block, name, nn.Identity())
    suspect = only_suspect(module, other, x)
    assert (suspect.module, suspect.cause) == (f"block.{name}", "missing-op")


def test_lost_bias(block):
    module, model, x = block
    suspect = only_suspect(module, without(model, "/block/v/Add", kept=1), x)
    assert (suspect.module, suspect.cause) == ("block.v", "missing-op")
    assert "block.v.bias" in suspect.explanation


def test_key_weight_although_softmax_ignores_the_key_bias(block):
    module, model, x = block
    weight = next(n.input[1] for n in model.graph.node if n.name == "/block/k/MatMul")
    suspect = only_suspect(module, change_weight(model, weight, lambda w: w + 0.1 * w**2), x)
    assert (suspect.node, suspect.cause) == ("/block/k/MatMul", "weights")


def test_bias_under_the_tolerance_is_not_blamed_for_the_op_lost_after_it():
    module = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)).eval()
    nn.init.constant_(module[0].bias, 1e-5)
    x = torch.randn(2, 5, 8)
    suspect = only_suspect(module, without(export(module, x), "/1/Tanh"), x)
    assert (suspect.module, suspect.cause) == ("1", "missing-op")


def test_lost_half_of_the_attention_scale_is_not_called_frozen(block):
    module, model, x = block
    suspect = only_suspect(module, without(model, "/block/Mul_1"), x)
    assert (suspect.module, suspect.cause) == ("block", "translation")


@pytest.mark.parametrize("after", ["/block/norm/ReduceMean", "/block/q/MatMul", "/block/Add"])
def test_surplus_node_is_taken_out_for_any_input(block, after):
    module, model, x = block
    suspect = only_suspect(module, with_factor(model, after, 1.3), x)
    assert suspect.node == "surplus"
    with torch.no_grad():
        assert abs(run(suspect.fix.model, [9 * x])[0] - module(9 * x).numpy()).max() < 1e-5


def test_wrong_shape_is_not_blamed_on_the_values():
    module, x = nn.Sequential(nn.Linear(8, 8), nn.Unflatten(1, (2, 4))).eval(), torch.randn(6, 8)
    model = with_input(export(module, x), "/1/Reshape", 1, [6, 4, 2])
    suspect = only_suspect(module, model, x)
    assert suspect.op_type == "Reshape" and "without them" not in suspect.explanation


def test_slice_that_repeats_its_sibling():
    module, x = dense(lambda x: torch.cat([x[:, ::2], x[:, 1::2]], 1)), torch.randn(6, 8)
    model = with_input(export(module, x), "/block/Slice_1", 1, [0])
    assert only_suspect(module, model, x).node == "/block/Slice_1"


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        norm = nn.BatchNorm2d(4)
        norm.running_var.uniform_(0.3, 3)
        self.branch = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), norm, nn.Hardswish())

    def forward(self, x):
        return x + self.branch(x)


def test_lost_block_is_not_blamed_on_the_folded_weights_of_the_next():
    module, x = vision(nn.Sequential(Residual(), Residual())), torch.randn(1, 4, 8, 8)
    model = without(export(module, x), "/block/block.0/Add")
    assert only_suspect(module, model, x).cause == "missing-op"


def test_hidden_argument_is_not_offered():
    module, x = dense(nn.ReLU()), torch.randn(6, 8)
    other = copy.deepcopy(module)
    other.block = nn.ELU()
    assert only_suspect(module, other, x).cause == "translation"


class Heads(nn.Module):
    def __init__(self, is_packed):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(8, 8) for _ in range(3))
        self.qkv, self.is_packed = nn.Linear(8, 24), is_packed

    def forward(self, x):
        if self.is_packed:
            q, k, v = self.qkv(x).view(2, 5, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)
        else:
            q, k, v = (f(x).view(2, 5, 2, 4).transpose(1, 2) for f in (self.q, self.k, self.v))
        return (q @ k.transpose(2, 3)).softmax(-1) @ v


@pytest.mark.parametrize(
    ("is_packed", "reader", "source"),
    [(False, "/Reshape_1", "/q/MatMul_output_0"), (True, "/Squeeze_1", "/Split_output_2")],
)
def test_value_that_is_right_for_one_reader_is_not_blamed_for_another(is_packed, reader, source):
    module, x = Heads(is_packed).eval(), torch.randn(2, 5, 8)
    assert only_suspect(module, rewired(export(module, x), reader, source), x).node == reader


def test_bias_that_is_lost_with_the_op_after_it():
    module = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)).eval()
    x = torch.randn(2, 5, 8)
    suspect = only_suspect(module, rewired(export(module, x), "/2/MatMul", "/0/MatMul_output_0"), x)
    assert (suspect.cause, suspect.nodes) == ("missing-op", ("/0/MatMul", "/2/MatMul"))
    assert "0.bias, or stands for tanh" in suspect.explanation


class Joined(nn.Module):
    def forward(self, x):
        return torch.cat([x], 1)


def test_node_that_a_lost_op_leaves_idle_is_in_the_group():
    norm = nn.BatchNorm2d(4)
    norm.running_mean += 0.5
    layers = [nn.Conv2d(3, 4, 1), nn.ReLU(), Joined(), norm, nn.ReLU(), nn.Conv2d(4, 2, 1)]
    module, x = nn.Sequential(*layers).eval(), torch.randn(2, 3, 6, 6)
    suspect = only_suspect(module, rewired(export(module, x), "/4/Relu", "/1/Relu_output_0"), x)
    assert (suspect.module, suspect.cause) == ("3", "missing-op") and "/4/Relu" in suspect.nodes


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 10, num_layers=2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(20, 14, batch_first=True)

    def forward(self, x):
        return self.gru(self.lstm(x)[0])[0]


def test_lost_layer_before_one_with_other_gates():
    module, x = Recurrent().eval(), torch.randn(2, 9, 8)
    model = rewired(export(module, x), "/lstm/Transpose_2", "/lstm/Transpose_1_output_0")
    assert "probe failed" not in only_suspect(module, model, x).explanation
