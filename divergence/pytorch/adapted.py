"""A module as a program uses it beside a graph that takes and gives a little more or less."""

from collections.abc import Collection, Mapping
from typing import Any

from divergence.pytorch import tree
from divergence.pytorch.module import Module


def adapt(module: Module, ignored: Collection[str], outputs: Mapping[str, tuple[str, Any]]) -> None:
    """Have a side accept and ignore some keywords, and give the graph's `outputs`.

    For each of those names there is the path of one of the module's own, and an index into that.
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
