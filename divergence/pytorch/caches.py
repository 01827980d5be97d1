"""Builds a Hugging Face model's cache and encoder outputs from a graph's flat arrays."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch

from divergence.numerics.dtypes import Array
from divergence.pytorch.private import uncompiled
from divergence.pytorch.tensors import to_torch

Layers = Sequence[tuple[Array, Array]]  # each layer's keys and values


def build_cache(module: torch.nn.Module, own: Layers, cross: Layers | None) -> Any:
    """Return a cache object, or nested tuples for a module that is not of `transformers`."""
    classes = type(uncompiled(module)).__mro__
    if not any(each.__module__.startswith("transformers.") for each in classes):
        return tuple(a + b for a, b in zip(own, cross, strict=True)) if cross else tuple(own)
    if cross is None:
        return _dynamic_cache(own)
    both = import_module("transformers").EncoderDecoderCache
    return both(_dynamic_cache(own), _dynamic_cache(cross))


def _dynamic_cache(layers: Layers) -> Any:
    cache = import_module("transformers").DynamicCache()
    for at, (keys, values) in enumerate(layers):
        if keys.size:
            cache.update(to_torch(keys), to_torch(values), at)
    return cache


def encoder_outputs(hidden_states: Array) -> Any:
    """Return an encoder's result as the `encoder_outputs` argument."""
    return (to_torch(hidden_states),)


def unread_encoder_outputs(module: Any, cross_keys: Array) -> Any:
    """Return zeros in the shape of the `encoder_outputs` argument.

    A decoder does not read their values when its cache holds the cross-attention keys.
    """
    batch, _, length, _ = cross_keys.shape
    dtype = to_torch(cross_keys).dtype
    return (torch.zeros(batch, length, module.config.hidden_size, dtype=dtype),)
