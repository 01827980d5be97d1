"""The public side for a whole program, and how a sample is passed to one."""

import asyncio
import copy
import inspect
import io
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from divergence.backends.ort.side import is_session
from divergence.dialect import either
from divergence.errors import DivergenceError
from divergence.graph.load import is_model
from divergence.pytorch.side import is_module
from divergence.safety import attempt


@dataclass(frozen=True, eq=False)
class Pipeline:
    """A function that prepares a sample, calls one or more models, and returns a result.

    It is called several times if the results differ. A bare function means `Pipeline(function)`.

    Args:
        function: Takes the sample: a tuple is spread, and a mapping gives keywords. It returns any
            nest of arrays, numbers and strings.
        name: What the report calls it; by default, the function's name.

    Example:
        >>> training = Pipeline(lambda x: module(x), name="training")
        >>> find_first_divergence(training, lambda x: module(x / 255), x).first.cause
        'preprocessing'
    """

    function: Callable[..., Any] = field(repr=False)
    name: str | None = field(default=None, kw_only=True)


def is_program(side: Any) -> bool:
    is_function = callable(side) and not (isinstance(side, type) or is_module(side))
    return isinstance(side, Pipeline) or (is_function and not is_model(side))


def resolve_pipelines(reference: Any, candidate: Any) -> tuple[Pipeline, Pipeline]:
    """Return both sides with distinct names. Beside a program, a bare module is one too."""
    first, second = _as_pipeline(reference, "reference"), _as_pipeline(candidate, "candidate")
    if first.name != second.name:
        return first, second
    return (
        Pipeline(first.function, name=f"{first.name} (reference)"),
        Pipeline(second.function, name=f"{second.name} (candidate)"),
    )


def _as_pipeline(side: Any, role: str) -> Pipeline:
    given = side if isinstance(side, Pipeline) else Pipeline(side)
    if not callable(given.function):
        raise DivergenceError(
            f"The {role} is a {type(given.function).__name__}, and a program can only be compared "
            "with another function. Wrap it in one that takes the sample, such as "
            'lambda x: session.run(None, {"x": x}).'
        )
    function = given.function.func if isinstance(given.function, partial) else given.function
    name = getattr(function, "__name__", type(function).__name__)
    return Pipeline(given.function, name=str(given.name or (role if name == "<lambda>" else name)))


def call_of(pipeline: Pipeline, sample: Any) -> Callable[[], Any]:
    """Return the program's call on a copy of a sample, which it may then change or use up."""
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    if isinstance(sample, Mapping):
        kwargs = {name: _copied(value) for name, value in sample.items()}
    elif sample is not None:
        args = tuple(map(_copied, sample if isinstance(sample, tuple) else [sample]))
    _refuse_misfit(pipeline, sample, args, kwargs)
    return lambda: _finished(pipeline.function(*args, **kwargs))


def _finished(result: Any) -> Any:
    """Run an `async` function or a generator to its end."""
    if inspect.iscoroutine(result):
        with ThreadPoolExecutor(1) as pool:  # a notebook's own thread has a loop running already
            return pool.submit(asyncio.run, result).result()
    return list(result) if inspect.isgenerator(result) else result


def kept(sample: Any) -> Any:
    """Return a copy of a sample to run again later: a loader may refill its buffer."""
    if isinstance(sample, Mapping):
        return {name: _copied(value) for name, value in sample.items()}
    return tuple(map(_copied, sample)) if isinstance(sample, tuple) else _copied(sample)


def _copied(value: Any) -> Any:
    if isinstance(value, Iterator) and not isinstance(value, io.BytesIO | io.StringIO):
        raise DivergenceError(
            f"The sample is or holds a {type(value).__name__}, which the first run would use up. "
            "Pass a list, the bytes or the path."
        )
    if callable(value) or is_session(value):
        return value
    copied = attempt(lambda: copy.deepcopy(value))
    return value if copied is None else copied


def _refuse_misfit(
    pipeline: Pipeline, sample: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    function = pipeline.function
    called = getattr(function, "forward", function) if is_module(function) else function
    signature = attempt(lambda: inspect.signature(called, follow_wrapped=False))
    try:
        if signature:
            signature.bind(*args, **kwargs)
    except TypeError as error:
        advice = either(
            "A tuple is spread and a mapping gives keywords; (sample,) passes either whole.",
            "Each --inputs argument is one sample, and a file's named arrays are its keywords.",
        )
        if sample is None:
            advice = either("Pass one as the third argument.", "Give one with --inputs.")
        raise DivergenceError(
            f"The sample does not fit {pipeline.name}{signature}: {error}. {advice}"
        ) from None
