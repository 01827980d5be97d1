"""A pretrained timm classifier with its own transform, and an OpenCV program for its export."""

import cv2
import numpy as np
import timm
import torch
from applications import DEVIATION, MEAN, session_of
from PIL import Image


def load(name="resnet18.a1_in1k"):
    model = timm.create_model(name, pretrained=True).eval()
    return model, session_of(model, torch.rand(1, 3, 224, 224))


def with_timm(model, zooms=False):
    """With `zooms`, it looks again at a part that its first answer picks."""
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    @torch.no_grad()
    def predict(path):
        x = transform(Image.open(path).convert("RGB"))[None]
        scores = model(x).softmax(-1)
        if zooms:
            left = _left_edge(scores.numpy())
            scores = model(x[..., left : left + 112].repeat_interleave(2, -1)).softmax(-1)
        return scores[0]

    return predict


def with_opencv(session, resize=None, to_rgb=True, has_softmax=True, zooms=False, margin=0):
    def scores_of(x):
        logits = session.run(None, {"x": x})[0]
        return np.exp(logits) / np.exp(logits).sum() if has_softmax else logits

    def predict(path):
        image = cv2.imread(str(path))
        image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB) if to_rgb else image
        height, width = image.shape[:2]
        size = int(235 * width / height), 235
        image = cv2.resize(image, size, interpolation=resize) if resize else _as_pillow(image, size)
        top, left = round((size[1] - 224) / 2), round((size[0] - 224) / 2)
        pixels = image[top : top + 224, left : left + 224].astype(np.float32)
        x = cv2.dnn.blobFromImage((pixels / 255 - MEAN) / DEVIATION)
        scores = scores_of(x)
        if zooms:
            left = _left_edge(scores) + margin
            scores = scores_of(x[..., left : left + 112].repeat(2, -1))
        return scores[0]

    return predict


def _as_pillow(image, size):
    """None of OpenCV's filters is the antialiased bicubic one that timm uses."""
    return np.asarray(Image.fromarray(image).resize(size, Image.BICUBIC))


def _left_edge(scores):
    return int(scores.argmax()) % 50 + int(50 * scores.max())
