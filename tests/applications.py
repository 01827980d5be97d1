"""Small programs around real exports: a classifier of photographs, a decoder and a stream."""

from functools import cache

import numpy as np
import onnxruntime as ort
import torch
from modules import export
from PIL import Image
from torch import nn

import divergence as dv

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
VOCABULARY, WIDTH = 40, 16


def session_of(module, args, inputs=("x",), outputs=("y",), axes=None):
    names = {"input_names": list(inputs), "output_names": list(outputs)}
    model = export(module, args, dynamic_axes=axes, **names)
    return ort.InferenceSession(model.SerializeToString())


def eager(module, *arrays):
    with torch.no_grad():
        return module(*map(torch.from_numpy, arrays)).numpy()


def only_suspect(reference, candidate, sample, **options):
    report = dv.find_first_divergence(reference, candidate, sample, **options)
    print(report)
    assert report.verdict == "diverged"
    (suspect,) = report.suspects
    return suspect


def photo(size=(210, 140), seed=0):
    """Shapes of several sizes, and grain."""
    draw = np.random.default_rng(seed)
    pixels = draw.uniform(0, 30, (size[1], size[0], 3))
    for cells, strength in ((5, 130), (17, 80)):
        layer = Image.fromarray(draw.integers(0, strength, (cells, cells, 3), np.uint8))
        pixels += np.asarray(layer.resize(size, Image.BICUBIC))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def batch_of(pixels):
    return np.ascontiguousarray(np.asarray(pixels, np.float32).transpose(2, 0, 1)[None])


def normalised(pixels):
    return batch_of((np.asarray(pixels, np.float32) / 255 - MEAN) / DEVIATION)


def cropped(image, resample=Image.BILINEAR):
    return image.resize((60, 40), resample).crop((10, 0, 50, 40))


@cache
def classifier(seed=0, slope=0.1):
    """Return a module and its session, for pictures of any size."""
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 6, 3), nn.LeakyReLU(slope), nn.Conv2d(6, 12, 5, 3), Peak()
    module = nn.Sequential(*layers, nn.Flatten(), nn.Linear(12, 9)).eval()
    axes = {"x": {0: "batch", 2: "height", 3: "width"}}
    return module, session_of(module, torch.rand(1, 3, 40, 40), axes=axes)


class Peak(nn.Module):
    def forward(self, x):
        return x.amax((2, 3))


@cache
def dense(seed=0, slope=0.1):
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU(slope), nn.Linear(8, 8)).eval()
    return module, session_of(module, torch.rand(2, 8), axes={"x": {0: "batch"}})


class Decoder(nn.Module):
    """One layer of attention, with Hugging Face's names for its arguments."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(400, WIDTH)
        self.project, self.head = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.slope = nn.LeakyReLU(0.1)

    def forward(self, input_ids, attention_mask, position_ids, past_key_values):
        x = self.tokens(input_ids) + self.positions(position_ids)
        query, key, value = self.project(x)[:, None].chunk(3, -1)
        ((keys, values),) = past_key_values
        keys, values = torch.cat([keys, key], 2), torch.cat([values, value], 2)
        seen = torch.arange(keys.shape[2])
        is_visible = (seen <= seen[-x.shape[1] :, None]) & (attention_mask[:, None, None] > 0)
        weights = (query @ keys.transpose(2, 3)).masked_fill(~is_visible, -1e4).softmax(-1)
        logits = self.head(self.slope(x + 3 * (weights @ values)[:, 0]))
        return {"logits": logits, "past_key_values": ((keys, values),)}


CACHE = ["past_key_values.0.key", "past_key_values.0.value"]
PRESENT = ["present.0.key", "present.0.value"]


@cache
def decoder(slope=0.1):
    torch.manual_seed(1)
    module, ids = Decoder().eval(), torch.ones(1, 3, dtype=torch.int64)
    module.slope.negative_slope = slope
    past = ((torch.zeros(1, 1, 2, WIDTH), torch.zeros(1, 1, 2, WIDTH)),)
    args = ids, torch.ones(1, 5, dtype=torch.int64), ids.clone(), past
    names = ["input_ids", "attention_mask", "position_ids", *CACHE]
    axes = {
        name: {0: "batch", 1 + (name in CACHE): f"length_{at}"} for at, name in enumerate(names)
    }
    return module, session_of(module, args, names, ["logits", *PRESENT], axes)


def step_with_module(module):
    def step(feeds):
        given = {name: torch.from_numpy(value) for name, value in feeds.items()}
        past = ((given.pop(CACHE[0]), given.pop(CACHE[1])),)
        with torch.no_grad():
            result = module(**given, past_key_values=past)
        return [each.numpy() for each in (result["logits"], *result["past_key_values"][0])]

    return step


def step_with_run(session):
    return lambda feeds: session.run(None, feeds)


def step_with_ort_values(session):
    def step(feeds):
        values = {name: ort.OrtValue.ortvalue_from_numpy(each) for name, each in feeds.items()}
        return [each.numpy() for each in session.run_with_ort_values(None, values)]

    return step


def step_with_binding(session):
    """Bind by address, as Optimum does."""

    def step(feeds):
        binding, held = session.io_binding(), {n: v.copy() for n, v in feeds.items()}
        for name, each in held.items():
            binding.bind_input(name, "cpu", 0, each.dtype.type, each.shape, each.ctypes.data)
        logits = np.empty((*feeds["input_ids"].shape, VOCABULARY), np.float32)
        binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        for name in PRESENT:
            binding.bind_output(name)
        session.run_with_iobinding(binding)
        return [logits, *binding.copy_outputs_to_cpu()[1:]]

    return step


def generator(step, mistakes=(), steps=6, choose=lambda scores, at: scores.argmax(-1)):
    """Return a program that decodes greedily, and makes those mistakes."""

    def generate(ids):
        new, cached = ids, [np.zeros((len(ids), 1, 0, WIDTH), np.float32)] * 2
        for at in range(steps):
            positions = np.arange(ids.shape[1] - new.shape[1], ids.shape[1])
            mask = np.ones((len(ids), cached[0].shape[2] + new.shape[1]), np.int64)
            if "positions" in mistakes:
                positions = np.arange(new.shape[1])
            if "mask" in mistakes and at:
                mask = mask[:, :-1]
            feeds = {"input_ids": new, "attention_mask": mask, "position_ids": positions[None]}
            logits, *present = step(feeds | dict(zip(CACHE, cached, strict=True)))
            new = choose(logits[:, -1], at)[:, None]
            ids = np.concatenate([ids, new], 1)
            if "recompute" in mistakes:  # which is none
                new = ids
            elif "cache" not in mistakes:
                cached = present
        return ids

    return generate


PROMPT = np.int64([[1, 17, 5, 30, 9]])
