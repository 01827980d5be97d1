"""Copies the arguments of a module's calls, before the module can change them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from divergence.pytorch import tree
from divergence.pytorch.signature import CapturedCall, NamedCall, Signature, UnnamedCall


@contextmanager
def calls_of_module(
    module: torch.nn.Module, add: Callable[[int, Callable[[], Any]], None]
) -> Iterator[None]:
    """`add` gets each call's size in bytes, and a function that copies it."""
    signature = Signature(module)

    def before(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        size = sum(getattr(leaf, "nbytes", 0) for _, leaf in tree.leaves((args, kwargs)))
        add(size, lambda: _sample(signature, *tree.rebuild((args, kwargs), _copied)))

    with module.register_forward_pre_hook(before, with_kwargs=True, prepend=True):
        yield


def _sample(signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CapturedCall:
    """Return a call as a mapping by name, or as a tuple if some argument has no name."""
    names = signature.positional[: len(args)]
    if len(names) == len(args) and kwargs.keys().isdisjoint(names):
        named = NamedCall(dict(zip(names, args, strict=True)) | kwargs)
        named.positional = tuple(names)
        return named
    unnamed = UnnamedCall((*args, kwargs) if kwargs else args)
    unnamed.has_keywords = bool(kwargs)
    return unnamed


def _copied(leaf: Any) -> Any:
    if not torch.is_tensor(leaf):
        return leaf.copy()
    with torch.inference_mode(False):  # such a tensor could not be used outside of that mode
        return leaf.detach().clone()
