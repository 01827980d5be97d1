"""Pictures, sound and tokens that two sides prepare differently."""

import numpy as np
import pytest
import torch
from applications import DEVIATION, MEAN, batch_of, cropped, normalised, photo
from PIL import Image, ImageOps

from divergence.processing.inputs import Inputs, explain_input

PHOTO = photo()


def explained(ours, theirs, sample=None, masks=None):
    sides = [{"x": np.asarray(each)} for each in (ours, theirs)]
    for side, mask in zip(sides, masks or (), strict=False):
        side["attention_mask"] = np.asarray(mask)
    return explain_input("x", Inputs(*sides, sample)).words


def with_torch(image, **options):
    small = torch.nn.functional.interpolate(torch.from_numpy(batch_of(image)), (40, 60), **options)
    return normalised(small[0, :, :, 10:50].permute(1, 2, 0).round().clamp(0, 255))


def bilinear(image, size):
    return image.resize(size, Image.BILINEAR)


# Each with the words for it given the photograph, and those given only the two inputs.
PICTURES = {
    "antialias": (
        lambda i: with_torch(i, mode="bilinear"),
        "without antialiasing, and",
        "antialias",
    ),
    "cubic": (
        lambda i: with_torch(i, mode="bicubic"),
        "(bicubic without antialiasing",
        "fine detail",
    ),
    "corners": (lambda i: with_torch(i, mode="bilinear", align_corners=True), "align_corners", ""),
    "nearest": (lambda i: with_torch(i, mode="nearest"), "the nearest filter", ""),
    "area": (lambda i: with_torch(i, mode="area"), "the area filter", "fine detail"),
    "lanczos": (
        lambda i: normalised(cropped(i, Image.LANCZOS)),
        "the Lanczos filter",
        "fine detail",
    ),
    "stretch": (lambda i: normalised(bilinear(i, (40, 40))), "candidate stretches", "stretches"),
    "letterbox": (
        lambda i: normalised(ImageOps.pad(i, (40, 40), Image.BILINEAR, (114,) * 3)),
        "candidate letterboxes",
        "candidate letterboxes",
    ),
    "shift": (
        lambda i: normalised(bilinear(i, (60, 40)).crop((7, 0, 47, 40))),
        "shifted, by -3 across and 0 down",
        "shifted, by -3 across and 0 down",
    ),
    "corner": (
        lambda i: normalised(bilinear(i, (60, 40)).crop((0, 0, 40, 40))),
        "shifted, by -10 across",
        "shifted, by -10 across",
    ),
    "crop": (
        lambda i: normalised(bilinear(i, (69, 46)).crop((14, 3, 54, 43))),
        "to 69x46 (bilinear, as in Pillow), then cuts out 40x40 at (14, 3)",
        "crop differs",
    ),
    "crop first": (
        lambda i: normalised(bilinear(i.crop((50, 20, 150, 120)), (40, 40))),
        "crops it to 47.6% of its width",
        "crop differs",
    ),
    "rotated": (lambda i: normalised(cropped(i).rotate(-90)), "90 degrees clockwise", ""),
    "bgr": (lambda i: normalised(np.asarray(cropped(i))[..., ::-1]), "BGR", "BGR"),
    "bytes": (lambda i: batch_of(cropped(i)), "from 0 to 255 (scale 1, offset 0)", "255"),
    "halves": (
        lambda i: batch_of(cropped(i)) / 127.5 - 1,
        "mean 0.5 and deviation 0.5 (scale 0.007843, offset -1)",
        "scale of [0.458, 0.448, 0.45]",
    ),
    "own": (
        lambda i: normalised(cropped(i)) * np.float32([2, 3, 4])[:, None, None] + 1,
        "normalises by mean",
        "a scale of [2, 3, 4] and an offset of 1",
    ),
}
FAMILIES = ["antialias", "stretch", "letterbox", "shift", "BGR", "normalis"]


@pytest.mark.parametrize("name", PICTURES)
def test_picture(name):
    prepare, with_photo, without = PICTURES[name]
    words = explained(normalised(cropped(PHOTO)), prepare(PHOTO), PHOTO)
    assert with_photo in words and "unexplained" not in words
    related = {"cubic": "antialias", "corners": "antialias", "corner": "shift", "bgr": "BGR"}
    related |= dict.fromkeys(["bytes", "halves", "own"], "normalis")
    assert [each for each in FAMILIES if each in words] in ([], [related.get(name, name)])
    assert without in explained(normalised(cropped(PHOTO)), prepare(PHOTO))


@pytest.mark.parametrize(
    "form",
    [np.asarray, lambda i: torch.from_numpy(batch_of(i)) / 255, lambda i: [photo(seed=1), i]],
)
def test_all_mistakes_at_once_from_any_form_of_sample(form):
    theirs = batch_of(PHOTO.resize((40, 40), Image.NEAREST))[:, ::-1] / 255
    words = explained(normalised(cropped(PHOTO)), theirs, form(PHOTO))
    assert all(each in words for each in ("stretches", "nearest", "BGR", "scale"))


def test_another_picture_gets_no_name():
    other = normalised(cropped(photo(seed=5)))
    for sample in (PHOTO, None):
        assert explained(normalised(cropped(PHOTO)), other, sample).startswith("No usual mistake")


def test_same_mean_and_deviation_are_not_called_different():
    fitted = explained(
        normalised(cropped(PHOTO)), with_torch(PHOTO, mode="bilinear", antialias=True), PHOTO
    )
    assert "a grey level here and there" in fitted
    assert f"{1 / 255 / DEVIATION[0]:.4g}" in explained(
        normalised(cropped(PHOTO)), batch_of(cropped(PHOTO)), PHOTO
    )
    assert f"{-MEAN[0] / DEVIATION[0]:.4g}" in explained(
        normalised(cropped(PHOTO)), batch_of(cropped(PHOTO)), PHOTO
    )


def voice(rate, seconds=0.5):
    t = np.arange(int(rate * seconds)) / rate
    wave = np.sin(2 * np.pi * 200 * t * (1 + t)) + 0.5 * np.sin(2 * np.pi * 730 * t)
    return (wave * np.sin(9 * t) ** 2).astype(np.float32)[None]


def padded(wave, length=16000):
    return np.pad(wave, [(0, 0), (0, length)])[:, :length]


def spectrogram(wave):
    frames = torch.stft(
        torch.from_numpy(padded(wave, 32000)),
        400,
        160,
        window=torch.hann_window(400),
        return_complex=True,
    )
    return frames.abs().clamp(min=1e-4).log10().numpy()


@pytest.mark.parametrize(
    "ours, theirs, words",
    [
        (voice(16000), voice(16000) / 2, "a scale of 0.5 (a gain of -6.0 dB)"),
        (voice(16000), voice(16000) * 32768, "16-bit samples"),
        (voice(16000), voice(8000), "as 8000 Hz for 16000 Hz"),
        (voice(16000), voice(44100) * 3, "as 44100 Hz for 16000 Hz; and a gain of about 3"),
        (padded(voice(16000)), padded(voice(22050)), "as 22050 Hz for 16000 Hz"),
        (voice(16000), np.roll(voice(16000), 160), "160 samples later"),
        (
            voice(16000),
            voice(16000)[:, 37:] * 2,
            "37 samples earlier than that of the reference; and",
        ),
        (voice(16000), voice(16000)[:, :5000], "truncated or padded"),
        (
            spectrogram(voice(16000)),
            np.roll(spectrogram(voice(16000)), 3, -1),
            "3 steps along axis 2 later",
        ),
        (spectrogram(voice(16000)), spectrogram(voice(16000)) + 2, "another gain"),
        (spectrogram(voice(16000)), spectrogram(voice(16000) * 4), "another gain"),
        (spectrogram(voice(16000)), spectrogram(voice(32000)), "another sample rate"),
        (
            voice(16000),
            np.random.default_rng(0).normal(size=(1, 8000)).astype("f"),
            "No usual mistake",
        ),
    ],
)
def test_sound(ours, theirs, words):
    assert words in explained(ours, theirs)


IDS = [101, 7, 8, 9, 10, 11, 12, 102]


@pytest.mark.parametrize(
    "ours, theirs, words",
    [
        (IDS, IDS[1:], "missing [101] at the start, as with a special token"),
        (IDS, IDS[1:-1], "missing [102] at the end"),
        (IDS, [101, *IDS], "an added [101] at the start"),
        (IDS, [*IDS, 2], "an added [2] at the end"),
        (IDS, IDS[:5], "candidate is truncated to 5 tokens"),
        ([*IDS[:4], 102], IDS, "reference is truncated to 5 tokens"),
        ([*IDS, 0, 0], [0, 0, *IDS], "candidate has its padding on the left"),
        ([0, *IDS], [*IDS, 0], "reference has its padding on the left"),
        ([*IDS, 0, 0], [*IDS, 1, 1], "pads with id 1"),
        ([*IDS, 0, 0], [*IDS[1:], 0, 0, 0], "missing [101] at the start"),
        (IDS, [101, 7, 50, 51, 10, 11, 12, 102], "From position 2 on it has [50, 51"),
    ],
)
def test_tokens(ours, theirs, words):
    assert words in explained([ours], [theirs])


def test_picture_that_moves_within_its_bars():
    middle, top = (ImageOps.pad(PHOTO, (60, 60), centering=(0.5, at)) for at in (0.5, 0))
    assert "by 0 across and -10 down" in explained(normalised(middle), normalised(top), PHOTO)
