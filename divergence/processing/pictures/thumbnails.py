"""Draws two images for the HTML report."""

import base64
import io
from dataclasses import replace

import numpy as np
from PIL import Image

from divergence.numerics.dtypes import Array
from divergence.numerics.picture import Picture, is_image, most_unlike, picture

_LONGEST = 256  # pixels


def picture_of_values(ours: Array, theirs: Array) -> Picture | None:
    """Return where two inputs differ, with both of them if they are images."""
    found = picture(ours, theirs)
    if not (is_image(ours) and is_image(theirs)):
        return found
    return replace(found or Picture(ours.shape, (), (), False), images=thumbnails(ours, theirs))


def thumbnails(ours: Array, theirs: Array) -> tuple[str, ...]:
    """Return the two images of a batch that differ most, as PNG files in base64."""
    return tuple(map(_png, most_unlike(ours, theirs)))


def _png(planes: Array) -> str:
    """Encode an image as PNG in base64.

    Each channel is spread over the whole range, which undoes any normalisation.
    """
    planes = np.nan_to_num(planes[:3], posinf=0, neginf=0).astype(np.float64)
    low, high = planes.min((1, 2), keepdims=True), planes.max((1, 2), keepdims=True)
    pixels = np.rint(255 * (planes - low) / np.maximum(high - low, 1e-30)).astype(np.uint8)
    image = Image.fromarray(np.moveaxis(pixels, 0, -1) if len(pixels) == 3 else pixels[0])
    image.thumbnail((_LONGEST, _LONGEST))
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=3)
    return base64.b64encode(file.getvalue()).decode()
