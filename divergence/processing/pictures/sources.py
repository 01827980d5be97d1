"""Finds the pictures in a program's sample."""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from divergence.backends.feeds import as_array
from divergence.errors import DivergenceError
from divergence.numerics.dtypes import Array
from divergence.numerics.picture import as_planes, is_image

_DEEPEST = 3  # levels of tuples, lists and mappings


def pictures_in(sample: Any, depth: int = 0) -> Iterator[Array]:
    """Yield each picture with its channels first, as bytes or as float32."""
    if isinstance(sample, Image.Image):
        yield _planes_of(sample)
    elif isinstance(sample, str | os.PathLike | bytes | io.BytesIO):
        yield from _decoded(sample)
    elif isinstance(sample, Mapping | list | tuple):
        items = sample.values() if isinstance(sample, Mapping) else sample
        for item in items if depth < _DEEPEST else ():
            yield from pictures_in(item, depth + 1)
    elif hasattr(sample, "shape"):
        with suppress(DivergenceError):
            array = as_array("", sample, [])
            array = array[None, None] if array.ndim == 2 else array
            for planes in as_planes(array) if is_image(array) else ():
                yield planes if planes.dtype == np.uint8 else planes.astype(np.float32)


def _decoded(source: Any) -> Iterator[Array]:
    if isinstance(source, bytes | io.BytesIO):
        source = io.BytesIO(source if isinstance(source, bytes) else source.getvalue())
    elif not os.path.isfile(source):
        return
    try:
        with Image.open(source) as image:
            planes = _planes_of(image)
    except (OSError, ValueError, Image.DecompressionBombError):
        return  # a file of another kind
    yield planes


def _planes_of(image: Image.Image) -> Array:
    return np.stack([np.asarray(band) for band in image.convert("RGB").split()])
