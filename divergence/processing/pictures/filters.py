"""The usual ways to resample a picture, each as a function of one channel."""

from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
from PIL import Image

from divergence.numerics.dtypes import Array

Size = tuple[int, int]  # width and height


class Filter(NamedTuple):
    name: str
    is_antialiased: bool
    used_by: str
    resize: Callable[[Array, Size], Array]


@cache
def filters() -> tuple[Filter, ...]:
    """Return them, the commonest first. Without torch, three are missing."""
    how, both = Image.Resampling, "as in OpenCV and torch's interpolate"
    found = [
        Filter("bilinear", True, "as in Pillow", partial(with_pillow, how.BILINEAR)),
        Filter("bicubic", True, "as in Pillow", partial(with_pillow, how.BICUBIC)),
        Filter("bilinear", False, both, _bilinear_unfiltered),
        Filter("nearest", False, "as in Pillow", partial(with_pillow, how.NEAREST)),
        Filter("nearest", False, "as in OpenCV", _nearest_from_corner),
        Filter("area", True, "as in OpenCV", _area),
        Filter("Lanczos", True, "as in Pillow", partial(with_pillow, how.LANCZOS)),
        Filter("box", True, "as in Pillow", partial(with_pillow, how.BOX)),
        Filter("Hamming", True, "as in Pillow", partial(with_pillow, how.HAMMING)),
        Filter(
            "bilinear", False, "with align_corners", partial(_bilinear_unfiltered, corners=True)
        ),
    ]
    if find_spec("torch"):
        found.append(Filter("bicubic", False, both, partial(_with_torch, "bicubic")))
        found.append(Filter("nearest", False, "as in torch", partial(_with_torch, "nearest")))
        found.append(Filter("area", True, "as in torch", partial(_with_torch, "area")))
    return tuple(found)


def with_pillow(resample: Image.Resampling, plane: Array, size: Size) -> Array:
    return np.asarray(Image.fromarray(np.ascontiguousarray(plane)).resize(size, resample))


def _with_torch(mode: str, plane: Array, size: Size) -> Array:
    from divergence.pytorch.tensors import interpolated

    return interpolated(plane, size[::-1], mode)


def _bilinear_unfiltered(plane: Array, size: Size, *, corners: bool = False) -> Array:
    """Pillow's affine transform reads only the four nearest pixels, whatever the scale."""
    sizes = list(zip(plane.shape[::-1], size, strict=True))
    x, y = ((old - 1) / max(new - 1, 1) if corners else old / new for old, new in sizes)
    start = ((1 - x) / 2, (1 - y) / 2) if corners else (0, 0)
    image, matrix = Image.fromarray(plane.astype(np.float32, "C")), (x, 0, start[0], 0, y, start[1])
    return np.asarray(
        image.transform(size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
    )


def _nearest_from_corner(plane: Array, size: Size) -> Array:
    steps = [1 / (new / old) for old, new in zip(plane.shape[::-1], size, strict=True)]
    columns, rows = (
        (np.arange(count) * step).astype(int) for count, step in zip(size, steps, strict=True)
    )
    return np.asarray(plane[np.ix_(rows, columns)])


def _area(plane: Array, size: Size) -> Array:
    """Average exactly the area that each new pixel covers, parts of pixels included."""
    for count in size[::-1]:
        sums = np.concatenate([np.zeros((1, plane.shape[1])), np.cumsum(plane, 0, np.float64)])
        edges = np.linspace(0, len(plane), count + 1)
        below = np.minimum(edges.astype(int), len(plane) - 1)
        covered = sums[below] + (edges - below)[:, None] * plane[below]
        plane = (np.diff(covered, axis=0) * count / len(plane)).T
    return plane
