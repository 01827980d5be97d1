"""Stock architectures with dynamic axes. Some of their exports really are wrong at other sizes."""

import onnxruntime as ort
import pytest
import torch
from modules import export
from torch import nn

import divergence as dv

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

TEXT = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1}
ATTENTION = {**TEXT, "num_attention_heads": 4, "intermediate_size": 48}


class First(nn.Module):
    def __init__(self, model, **options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x, mask=None):
        masked = {} if mask is None else {"attention_mask": mask}
        return self.model(x, **masked, **self.options)[0]


def build(name):
    import transformers

    ids = torch.randint(3, 60, (2, 5))
    if name == "gru":
        layers = (
            nn.LSTM(4, 3, 2, batch_first=True, bidirectional=True),
            nn.GRU(6, 4, batch_first=True),
        )
        return nn.Sequential(*map(First, layers)), (torch.randn(2, 5, 4),)
    if name == "mamba":
        model = transformers.MambaModel(transformers.MambaConfig(**TEXT, state_size=4))
        return First(model, use_cache=False), (ids,)
    if name == "mobilevit":
        widths = {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [4, 4, 8, 8, 8, 8, 8]}
        model = transformers.MobileViTModel(transformers.MobileViTConfig(**widths))
        return First(model), (torch.randn(2, 3, 64, 64),)
    kind = {"bert": transformers.BertConfig, "llama": transformers.LlamaConfig}[name]
    model = transformers.AutoModel.from_config(kind(**ATTENTION))
    return First(model, use_cache=False), (ids, torch.ones_like(ids))


def exported(name, dynamo):
    module, example = build(name)
    axes = (0, 2, 3) if example[0].ndim == 4 else (0, 1)
    names = ["x", "mask"][: len(example)]
    if dynamo:
        open_axes = dict.fromkeys(axes, torch.export.Dim.AUTO)
        options = {"dynamic_shapes": (open_axes,) * len(example)}
    else:
        options = {"dynamic_axes": {name: list(axes) for name in names}, "opset_version": 17}
    return module.eval(), export(module, example, dynamo, input_names=names, **options), example


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", ["bert", "llama"])
def test_a_healthy_export_passes(name, dynamo):
    report = dv.assert_consistent(*exported(name, dynamo))
    assert report.samples > 15 and "right and the left" in report.explored


@pytest.mark.parametrize(
    ("name", "dynamo"), [("mobilevit", False), ("mobilevit", True), ("mamba", True), ("gru", True)]
)
def test_an_export_that_takes_fewer_sizes_than_it_declares(name, dynamo):
    module, model, example = exported(name, dynamo)
    report = dv.find_first_divergence(module, model, example, explore=True)
    assert (report.verdict, report.first.cause) == ("diverged", "frozen-value") and report.sample
    (x,) = report.inputs.values()
    assert module(x).isfinite().all()
    session = ort.InferenceSession(model.SerializeToString())
    with pytest.raises(Exception, match="Non-zero status code"):
        session.run(None, {"x": x.numpy()})
