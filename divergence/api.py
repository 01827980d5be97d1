"""The public functions. Each checks its arguments, and hands the work to the layers below."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from divergence.assemble.report import assemble
from divergence.backends.ort.side import OnnxRuntime, is_session
from divergence.backends.ort.user_session import FALLBACK
from divergence.backends.ort.worker.pool import workers
from divergence.comparison.agreement import Acceptance
from divergence.comparison.capture import Calls, calls_of_session
from divergence.comparison.pairing.masks import Where
from divergence.comparison.pairing.output_pairing import Selection
from divergence.comparison.recorder import record_side
from divergence.comparison.screen import Screen
from divergence.comparison.sides import (
    check_samples,
    one_sample,
    resolve_side,
    resolve_sides,
    samples_for,
)
from divergence.errors import DivergenceError
from divergence.explore import explorer
from divergence.graph.load import load_model
from divergence.inquiry import inquire
from divergence.mapper.align import align
from divergence.mapper.module_map import ModuleMap
from divergence.numerics.metrics import Metric
from divergence.pipelines.compare import Request, compare_programs
from divergence.pipelines.run import Program
from divergence.pipelines.side import is_program, resolve_pipelines
from divergence.planner.plan import make_plan
from divergence.progress import tracking
from divergence.pytorch.side import Eager, is_module
from divergence.report.data import PathLike, is_chosen
from divergence.report.plan import PrecisionPlan
from divergence.report.report import ExportDiagnosis, Report
from divergence.rewriter.promote import promote
from divergence.rows.compare import RowComparison
from divergence.rows.side import RowByRow
from divergence.safety import public_call
from divergence.search.state import Search


def find_first_divergence(
    reference: Any,
    candidate: Any,
    inputs: Any = None,
    *,
    samples: Iterable[Any] | None = None,
    outputs: Selection = None,
    thorough: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    progress: bool | None = None,
    where: Where = None,
    time_limit: float | None = None,
    metric: Metric = "rms",
    target: float | None = None,
    explore: bool = False,
) -> Report:
    """Compare two ways to run a model, and name the op that makes them differ.

    Args:
        reference: A side: Eager, OnnxRuntime, OnnxReference, CustomRuntime, Recording, Pipeline,
            RowByRow or an InferenceSession. A bare module means Eager; a path, bytes, ModelProto
            or ONNXProgram means OnnxRuntime; a function means Pipeline.
        candidate: The other side.
        inputs: One sample: a tensor, a tuple of arguments, or a mapping by name. With None, a
            recording's own are used, or else seeded ones are drawn from the graph's signature.
            For two programs it is their argument, of any type.
        samples: Several samples, in place of `inputs`. Each that differs is explained.
        outputs: Names to compare, or a mapping from the reference's names to the candidate's.
        thorough: Check every node even if the outputs agree.
        rtol, atol: The output difference that you accept, as in `numpy.allclose`; the one left out
            is 0. With neither, the outputs must agree up to rounding.
        progress: Whether to show a bar; None shows it only on a terminal or in a notebook.
        where: The elements that count, such as those that are not padding: a mapping from output
            names to boolean arrays over their leading axes, or a function of the sample that
            returns one.
        time_limit: Seconds, after which the report says what was found and what was not reached.
        metric: What suspects are ranked by, and `target` is for: "rms" (relative), "cosine" (one
            minus it), "kl", "top1" (the share that differ), or a function of the reference's and
            the candidate's outputs, each a mapping by name, and of the sample if it takes a third.
        target: The sides match if the metric's mean over the samples is at most this.
        explore: If your samples agree, look for an input that does not: other sizes, padding, and
            the other side of each branch in `forward`. `report.inputs` is then that input.

    Returns:
        A Report. Print it, test its `verdict`, or look at `first`, the first op at fault.

    Raises:
        DivergenceError: A side or the inputs cannot be used, or the machine lacks something. An
            error inside your `forward` or your program comes through as it is.

    Example:
        >>> report = find_first_divergence(module, "model.onnx", x)
        >>> report.verdict, report.first.op_type, report.first.cause
        ('diverged', 'Resize', 'attribute')
    """
    acceptance = Acceptance(rtol, atol, metric, target)
    if explore not in (True, False):
        raise DivergenceError(
            f"explore={explore!r} is not usable. Give True or False, and other sizes as samples=."
        )
    several, notes = samples is not None, list[str]()
    are_programs = is_program(reference) or is_program(candidate)
    check_samples(inputs, samples, takes_paths=are_programs)
    if isinstance(reference, RowByRow) or isinstance(candidate, RowByRow):
        with public_call(), tracking(progress, time_limit), workers(), np.errstate(all="ignore"):
            comparison = RowComparison(reference, candidate, acceptance, outputs, where)
            notes += ["RowByRow is not explored: only your own batches were compared."] * explore
            return comparison.report(inputs, samples, notes, thorough=thorough)
    if are_programs:
        first, second = map(Program, resolve_pipelines(reference, candidate))
        request = Request(acceptance, outputs, where, thorough, explore)
        with public_call(), tracking(progress, time_limit), workers(), np.errstate(all="ignore"):
            return compare_programs(
                (first, second), [inputs] if samples is None else samples, request
            )
    with public_call(), tracking(progress, time_limit), workers(), np.errstate(all="ignore"):
        sides = resolve_sides(reference, candidate)
        samples = samples_for(sides, inputs, samples, notes)
        screen = Screen(sides, acceptance, outputs, where, several=several, explores=explore)
        conclusion = inquire(screen, samples, thorough=thorough)
        if explore:
            return explorer.explore(screen, conclusion, where, notes)
        return assemble(conclusion, screen.fallback, notes)


def assert_consistent(
    reference: Any,
    candidate: Any,
    inputs: Any = None,
    *,
    samples: Iterable[Any] | None = None,
    outputs: Selection = None,
    thorough: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    progress: bool | None = None,
    where: Where = None,
    time_limit: float | None = None,
    metric: Metric = "rms",
    target: float | None = None,
    explore: bool = True,
) -> Report:
    """Check, in a test, that two ways to run a model agree.

    Args:
        reference, candidate, inputs, samples, outputs, thorough, rtol, atol: As for
            `find_first_divergence`.
        progress, where, time_limit, metric, target: Likewise.
        explore: Likewise, but on by default: an export is often right only on its own example.

    Returns:
        The Report, whose verdict is "match". If that shows less than it seems to, as when an output
        is empty or a session fell back to the CPU, there is also a warning.

    Raises:
        AssertionError: The verdict is another. The message is the report.
        DivergenceError: As for `find_first_divergence`.

    Example:
        >>> assert_consistent(module, "healthy.onnx", x).verdict
        'match'
    """
    __tracebackhide__ = True
    options: dict[str, Any] = {"samples": samples, "outputs": outputs, "thorough": thorough}
    options |= {"rtol": rtol, "atol": atol, "progress": progress, "explore": explore}
    options |= {"where": where, "time_limit": time_limit, "metric": metric, "target": target}
    report = find_first_divergence(reference, candidate, inputs, **options)
    if report.verdict != "match":
        raise AssertionError(report)
    # Nobody reads the report of a test that passes.
    warned = [f"The outputs agree, but {each}." for each in report.caveats if not is_chosen(each)]
    for message in warned + [note for note in report.notes if note.startswith(FALLBACK)]:
        warnings.warn(message, stacklevel=2)
    return report


def plan_precision(
    reference: Any,
    candidate: Any,
    inputs: Any = None,
    *,
    samples: Iterable[Any] | None = None,
    metric: Metric = "rms",
    target: float,
    outputs: Selection = None,
    where: Where = None,
    time_limit: float | None = None,
    progress: bool | None = None,
) -> PrecisionPlan:
    """Find few nodes to keep in float, so that a quantised or float16 model meets a target.

    Args:
        reference: The float ONNX model that the quantiser or converter read.
        candidate: The model that it wrote, or an `OnnxRuntime` or `CustomRuntime` side with it.
        inputs: One sample.
        samples: Several, in place of `inputs`. From 8 on, a quarter is held out of the search.
        metric: As for `find_first_divergence`.
        target: The largest mean of that metric that you accept.
        outputs, where, progress: As for `find_first_divergence`.
        time_limit: Seconds, after which the best plan so far is checked and returned.

    Returns:
        A PrecisionPlan, with the nodes, the mixed model and its measured score. If the target
        cannot be met, `meets_target` is false and the plan is the best that was found.

    Raises:
        DivergenceError: The models are not a float file and its narrow version, or do not run.

    Example:
        >>> plan = plan_precision("float.onnx", "int8.onnx", x, metric="cosine", target=1e-4)
        >>> find_first_divergence("float.onnx", plan.model, x, metric="cosine", target=1e-4).verdict
        'match'
    """
    if target is None:
        raise DivergenceError("target=None is not usable. Give the largest score that you accept.")
    acceptance = Acceptance(metric=metric, target=target)
    several, notes = samples is not None, list[str]()
    check_samples(inputs, samples)
    with public_call(), tracking(progress, time_limit), workers(), np.errstate(all="ignore"):
        sides = resolve_sides(reference, candidate)
        if not all(side.is_graph and not side.backend.recorded for side in sides):
            raise DivergenceError(
                "plan_precision takes two ONNX models that can be run: the file that the quantiser "
                "read, and the one that it wrote. For other sides, find_first_divergence() ranks "
                "the layers."
            )
        samples = samples_for(sides, inputs, samples, notes)
        screen = Screen(sides, acceptance, outputs, where, several=several)
        return make_plan(screen, samples, float(target), notes)


def record(side: Any, inputs: Any, path: PathLike, *, values: Iterable[str] | None = None) -> Path:
    """Run a graph once, and save its values to be compared elsewhere as a `Recording`.

    Args:
        side: A model, OnnxRuntime, CustomRuntime, OnnxReference or an InferenceSession.
        inputs: One sample. With None, seeded inputs are drawn.
        path: The file to write.
        values: The inner values to save, beside the inputs and outputs; None for all.

    Returns:
        That path.

    Raises:
        DivergenceError: The side is a module or does not run, or the file cannot be written.

    Example:
        >>> record(OnnxRuntime("healthy.onnx", "cpu"), x, "cpu.recording").name
        'cpu.recording'
    """
    check_samples(inputs, None)
    with public_call(), tracking(None), workers(), np.errstate(all="ignore"):
        resolved, notes = resolve_side(side), list[str]()
        if not resolved.is_graph or resolved.backend.recorded:
            raise DivergenceError(
                "record() takes a graph that can be run, such as OnnxRuntime(model)."
            )
        record_side(resolved, one_sample([resolved], inputs, notes)[0], Path(path), values, notes)
    return Path(path)


@contextmanager
def capture(target: Any, *, max_bytes: float = 2**30) -> Iterator[Calls]:
    """Copy the arguments of each call of a module or a session that is made inside a `with` block.

    Args:
        target: An `nn.Module`, or an InferenceSession. It is as it was afterwards.
        max_bytes: How much to keep. Calls after that are counted, and left out.

    Returns:
        The calls, to pass as `samples=`. `report.diverged_at` then says which of them differ.

    Raises:
        DivergenceError: The target is neither.

    Example:
        >>> with capture(module) as calls:
        ...     results = [module(x * n) for n in range(3)]
        >>> len(calls)
        3
    """
    if not isinstance(max_bytes, int | float) or not max_bytes > 0:
        raise DivergenceError(f"max_bytes={max_bytes!r} is not usable. Give a number of bytes.")
    calls = Calls(max_bytes)
    if is_session(target):
        watching = calls_of_session(target, calls)
    elif is_module(target):
        from divergence.pytorch.capture import calls_of_module

        watching = calls_of_module(target, calls._add)
    else:
        raise DivergenceError(
            f"capture takes an nn.Module or an InferenceSession, not {type(target).__name__}."
        )
    with watching:
        yield calls


def promote_outputs(model: Any, names: Iterable[str] | None = None) -> onnx.ModelProto:
    """Make a model's inner values into outputs. That blocks the fusions which would consume them.

    Args:
        model: A path, bytes, a ModelProto or an ONNXProgram. It is not changed.
        names: The values to promote; None for every node's results.

    Returns:
        A copy, with those values after its own outputs and any external data read in.

    Raises:
        DivergenceError: The model does not load, or a name is not in its main graph.

    Example:
        >>> len(promote_outputs("healthy.onnx").graph.output) > 1
        True
    """
    with public_call():
        return promote(load_model(model), names).proto()


def map_modules(module: Any, model: Any, inputs: Any) -> ModuleMap:
    """Pair an export's nodes with the module's submodules, and prove each pair by value.

    Args:
        module: An `nn.Module`, or an `Eager`.
        model: Its export. The file needs no names or metadata.
        inputs: One sample, as for `find_first_divergence`.

    Returns:
        A ModuleMap, which prints as a table and can be asked in both directions.

    Raises:
        DivergenceError: The module, the model or the inputs cannot be used.

    Example:
        >>> found = map_modules(module, "healthy.onnx", x)
        >>> found.module_of(found.nodes_of("head")[0])
        'head'
    """
    if not isinstance(module, Eager) and not is_module(module):
        raise DivergenceError(
            f"Expected an nn.Module first, got {type(module).__name__}. Pass (module, model, "
            "inputs)."
        )
    with public_call(), tracking(None), workers(), np.errstate(all="ignore"):
        sides = resolve_sides(module, OnnxRuntime(model, optimize=False))
        (run,) = Screen(sides, Acceptance()).run_all(one_sample(sides, inputs, []))
        search = Search(run.reference.program([]), run.candidate.program([]))
        align(search, {name: path for path, name in run.links if path in search.baseline.feeds})
        assert not sides[0].is_graph
        return ModuleMap(search, sides[0].root.named_modules())


def diagnose_export(
    module: Any, inputs: Any, *, options: Mapping[str, Any] | None = None
) -> ExportDiagnosis:
    """Find the smallest module that `torch.onnx.export(module, inputs, **options)` fails on.

    No file is left behind, and an exporter that crashes does so in another process.

    Args:
        module: An `nn.Module`, or an `Eager`.
        inputs: The example to export with.
        options: Other arguments of `torch.onnx.export`.

    Returns:
        An ExportDiagnosis, whose `module` is None if the export works.

    Raises:
        DivergenceError: The inputs do not fit `forward`, or the exporter has no such option.

    Example:
        >>> print(diagnose_export(module, x, options={"dynamo": False}))
        The export works with these options.
    """
    if not isinstance(module, Eager) and not is_module(module):
        raise DivergenceError(f"diagnose_export takes an nn.Module, not {type(module).__name__}.")
    from divergence.pytorch.export.diagnose import diagnose

    with public_call(), tracking(None):
        return diagnose(module, inputs, dict(options or {}))
