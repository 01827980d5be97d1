"""`--where` and `--where-not`: the elements of an output that count."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from divergence.backends.feeds import as_array
from divergence.cli.samples import read_array
from divergence.comparison.pairing.binder import named
from divergence.comparison.pairing.masks import Where
from divergence.errors import DivergenceError
from divergence.graph.model import Model
from divergence.numerics.dtypes import Array, family


@dataclass(frozen=True)
class _Mask:
    """One flag. `source` is an input's name, or an `.npy` file whose values are in `stored`."""

    flag: str
    output: str
    source: str
    stored: Array | None

    def kept(self, values: Array) -> Array:
        if family(values.dtype) == "text":
            raise DivergenceError(f"{self.flag}: {self.source} holds text. Name a mask.")
        return np.asarray(values != 0 if self.flag == "--where" else values == 0)


def read_masks(options: argparse.Namespace, model: Model | None) -> Where:
    """Return the flags as a `where` argument. Two programs have no `model`."""
    outputs = options.outputs or (model.outputs if model else ["result"])
    masks = [_parsed("--where", each, outputs) for each in options.where]
    masks += [_parsed("--where-not", each, outputs) for each in options.where_not]
    if all(each.stored is not None for each in masks):
        return _for_sample(masks, {}) or None
    return lambda sample: _for_sample(masks, _by_name(sample, model))


def _parsed(flag: str, text: str, outputs: Sequence[str]) -> _Mask:
    output, has_output, source = text.partition("=")
    if not has_output:
        if len(outputs) > 1:
            raise DivergenceError(
                f"{flag} {text} names no output. Write {flag} OUTPUT={text}, for each of "
                f"{list(outputs)} that it is for."
            )
        output, source = outputs[0].partition("=")[0], text
    is_file = source.lower().endswith(".npy")
    return _Mask(flag, output, source, read_array(Path(source).expanduser()) if is_file else None)


def _by_name(sample: Any, model: Model | None) -> Mapping[str, Any]:
    if isinstance(sample, Mapping):
        return sample
    return named(model, sample) if model else {}


def _for_sample(masks: Sequence[_Mask], inputs: Mapping[str, Any]) -> dict[str, Array]:
    found: dict[str, Array] = {}
    for mask in masks:
        if mask.output in found:
            raise DivergenceError(f"Output {mask.output!r} has two masks. Give it one.")
        if mask.stored is not None:
            found[mask.output] = mask.kept(mask.stored)
        elif mask.source in inputs:
            found[mask.output] = mask.kept(as_array(mask.source, inputs[mask.source], []))
        else:
            raise DivergenceError(
                f"{mask.flag}: the sample has no input {mask.source!r}. Name one of "
                f"{list(inputs)}, or an .npy file."
            )
    return found
