"""Copies the arguments of a module's calls, before the module can change them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from divergence.pytorch import tree
from divergence.pytorch.private import is_wrapped, uncompiled
from divergence.pytorch.signature import CapturedCall, NamedCall, Signature, UnnamedCall
from divergence.pytorch.tensors import is_plain
from divergence.pytorch.watching import watching_calls

Add = Callable[[Callable[[], int], Callable[[], Any]], None]


@contextmanager
def calls_of_module(module: torch.nn.Module, add: Add) -> Iterator[None]:
    """`add` gets two functions for each call: one gives its size in bytes, and one copies it."""
    signature = Signature(module)

    def before(called: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if called is module or uncompiled(called) is module:
            add(
                lambda: sum(_bytes(leaf) for _, leaf in tree.leaves((args, kwargs))),
                lambda: _sample(signature, *tree.rebuild((args, kwargs), _copied)),
            )

    with watching_calls(before):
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


def _bytes(leaf: Any) -> int:
    if not torch.is_tensor(leaf) or is_plain(leaf):
        return getattr(leaf, "nbytes", 0)
    is_sparse = leaf.layout not in (torch.strided, torch.jagged)
    stored = leaf.detach().to_sparse_coo().coalesce().values() if is_sparse else leaf
    return stored.numel() * stored.element_size()


def _copied(leaf: Any) -> Any:
    if not torch.is_tensor(leaf):
        return leaf.copy()
    if is_wrapped(leaf):
        raise ValueError("a tensor inside vmap or grad has no values of its own")
    with torch.inference_mode(False):  # such a tensor could not be used outside of that mode
        return leaf.detach().clone()
