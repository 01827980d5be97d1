"""Adapts a module to a graph whose inputs and outputs differ slightly from the module's."""

from collections.abc import Collection, Mapping
from typing import Any

from divergence.pytorch import tree
from divergence.pytorch.module import Module


def adapt(module: Module, ignored: Collection[str], outputs: Mapping[str, tuple[str, Any]]) -> None:
    """Wrap a module so that it accepts and ignores some keywords, and returns the graph's outputs.

    `outputs` maps each graph output's name to the path of a module output, and an index into it.
    """
    target = module.target

    def adapted(*args: Any, **kwargs: Any) -> dict[str, Any]:
        own = {name: value for name, value in kwargs.items() if name not in ignored}
        results = dict(tree.output_leaves(target(*args, **own)))
        return {
            name: results[path] if index == (...,) else results[path][index]
            for name, (path, index) in outputs.items()
        }

    module.target = adapted
    module.signature.take_any_keyword()
