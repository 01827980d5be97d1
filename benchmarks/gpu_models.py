"""Full-size architectures that need no download: random weights, with measured statistics."""

import torch
import torchvision.models as vision
import transformers
from models import First, UNet
from torch import nn


def calibrated(model, size, batch=2):
    """Damp the residual branches and measure BatchNorm's statistics, as training would."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.constant_(layer.weight, 0.2 if name.endswith("bn3") else 1.0)
    with torch.no_grad():
        getattr(model, "backbone", model).train()(torch.randn(4, 3, size, size))
    return model, torch.randn(batch, 3, size, size)


def images(model):
    return model, torch.randn(2, 3, 224, 224)


def text(model, shape=(2, 128), **options):
    return First(model, **options), torch.randint(1000, 9000, shape)


def vit():
    model = vision.vit_b_16()
    nn.init.normal_(model.heads.head.weight, std=0.02)  # it starts as zeros
    return images(model)


def llama(width, layers, length):
    config = transformers.LlamaConfig(
        vocab_size=32000,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=4,
    )
    return text(transformers.LlamaForCausalLM(config), (1, length), use_cache=False)


def detector():
    model = vision.detection.fasterrcnn_resnet50_fpn(
        weights_backbone=None, num_classes=5, min_size=480
    )
    return calibrated(model, 480)[0], torch.rand(1, 3, 480, 480)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Conv1d(40, 128, 5)
        self.lstm = nn.LSTM(128, 256, 2, bidirectional=True)
        self.gru = nn.GRU(512, 256)
        self.head = nn.Linear(256, 30)

    def forward(self, x):
        x = self.front(x).relu().permute(2, 0, 1)
        return self.head(self.gru(self.lstm(x)[0])[0]).log_softmax(-1)


MODELS = {
    "faster_rcnn": detector,
    "unet": lambda: (UNet(), torch.randn(1, 3, 768, 768)),
    "llama": lambda: llama(512, 6, 128),
    "swin": lambda: images(vision.swin_t()),
    "vit": vit,
    "bert": lambda: text(transformers.BertModel(transformers.BertConfig(num_hidden_layers=6))),
    "resnet50": lambda: calibrated(vision.resnet50(), 224),
    "mobilenet": lambda: calibrated(vision.mobilenet_v3_large(), 224),
    "convnext": lambda: images(vision.convnext_tiny(layer_scale=0.3)),
    "recurrent": lambda: (Recurrent(), torch.randn(4, 40, 200)),
}
LARGE = {  # run only when named
    "resnet50_batch64": lambda: calibrated(vision.resnet50(), 224, batch=64),
    "llama_1b": lambda: llama(2048, 16, 512),
}
NEED_DYNAMO = {"llama", "llama_1b", "vit"}
