"""Turns the flags of `divergence compare`, `plan` and `record` into calls."""

import argparse
import os
import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from divergence.api import find_first_divergence, plan_precision, record
from divergence.backends.draw import draw
from divergence.backends.ort.side import OnnxRuntime
from divergence.backends.recording.archive import is_archive
from divergence.backends.recording.side import Recording
from divergence.cli import samples
from divergence.cli.masks import read_masks
from divergence.cli.options import RUNTIME_FLAGS, changed_flag
from divergence.cli.programs import are_programs, load_programs
from divergence.cli.user_module import load_module
from divergence.errors import DivergenceError
from divergence.graph.load import load_model
from divergence.graph.model import Model
from divergence.graph.polygraphy import is_polygraphy
from divergence.report.plan import PrecisionPlan
from divergence.report.report import Report


def run(options: argparse.Namespace) -> Report:
    if are_programs(options):
        return _compare(*load_programs(options), options, None)
    is_recording = options.other and _is_recording(Path(options.other))
    if options.module and options.other and not is_recording:
        raise DivergenceError("That is three models. Give two files, or one file and --module.")
    if (options.precision or options.runner) and not is_recording:
        raise DivergenceError(
            "--precision and --runner are for a recording. Give one after the model."
        )
    if is_recording and (flag := changed_flag(options, RUNTIME_FLAGS)):
        raise DivergenceError(f"A recording has been run already. Leave out {flag}.")
    model, notes = load_model(options.model), list[str]()
    candidate: Any
    if is_recording:
        candidate = Recording(
            model, options.other, precision=options.precision, runner=options.runner
        )
    else:
        candidate = _runtime(load_model(options.other) if options.other else model, options)
    is_second_file = options.other and not is_recording
    reference: Any = OnnxRuntime(
        model, optimize=bool(is_second_file), custom_op_libraries=_local_libraries(options)
    )
    given = [None] if is_recording and not options.inputs else _samples(model, options, notes)
    if is_recording and len(given) > 1 and all(is_polygraphy(Path(p)) for p in options.inputs):
        notes.append(f"--inputs holds {len(given)} iterations; the first was used.")
        given = given[:1]
    if options.module:
        reference = load_module(options.module)
    report = _compare(reference, candidate, given, options, model)
    return replace(report, notes=(*notes, *report.notes))


def _compare(
    reference: Any,
    candidate: Any,
    given: list[Any],
    options: argparse.Namespace,
    model: Model | None,
) -> Report:
    return find_first_divergence(
        reference,
        candidate,
        thorough=options.thorough,
        explore=options.explore,
        rtol=options.rtol,
        atol=options.atol,
        **_shared_arguments(options, given, model),
    )


def plan(options: argparse.Namespace) -> PrecisionPlan:
    model, notes = load_model(options.model), list[str]()
    candidate = _runtime(load_model(options.other), options)
    given = _samples(model, options, notes)
    reference = OnnxRuntime(model, custom_op_libraries=_local_libraries(options))
    found = plan_precision(reference, candidate, **_shared_arguments(options, given, model))
    return replace(found, notes=(*notes, *found.notes))


def _shared_arguments(
    options: argparse.Namespace, samples: list[Any], model: Model | None
) -> dict[str, Any]:
    return {
        "inputs": samples[0] if len(samples) == 1 else None,
        "samples": samples if len(samples) > 1 else None,
        "outputs": _outputs(options.outputs),
        "where": read_masks(options, model),
        "metric": options.metric,
        "target": options.target,
        "time_limit": options.time_limit,
        "progress": False if options.verbose else None,
    }


def run_and_record(options: argparse.Namespace) -> list[str]:
    """Return what the user should know about the inputs."""
    model, notes = load_model(options.model), list[str]()
    if len(given := _samples(model, options, notes)) > 1:
        raise DivergenceError("A recording is of one run. Give --inputs one sample.")
    record(_runtime(model, options), given[0], options.recording, values=options.values)
    return notes


def _is_recording(path: Path) -> bool:
    """A .json may as well be a model in that text form."""
    by_name = path.is_dir() or path.suffix.lower() in (".recording", ".npz", ".safetensors")
    return by_name or is_polygraphy(path) or (path.is_file() and is_archive(path))


def _runtime(model: Model, options: argparse.Namespace) -> OnnxRuntime:
    return OnnxRuntime(
        model,
        options.provider,
        optimize=options.optimize,
        provider_options=dict(
            _split(each, "--provider-option") for each in options.provider_option
        ),
        session_options=dict(map(_session_option, options.session_option)),
        disabled_optimizers=options.disable_optimizers,
        custom_op_libraries=options.custom_op_library,
        python=_command(options.python),
    )


def _session_option(text: str) -> tuple[str, Any]:
    """Read `KEY=VALUE`. A config entry has a dot in its key, and is always text."""
    key, value = _split(text, "--session-option")
    if "." in key:
        return key, value
    if value.lower() in ("true", "false"):
        return key, value.lower() == "true"
    return key, int(value) if value.isdecimal() else value


def _local_libraries(options: argparse.Namespace) -> list[str]:
    """Return the custom-op libraries for the reference. With --python, some are not here."""
    return [each for each in options.custom_op_library if os.path.exists(each)]


def _command(text: str | None) -> str | list[str] | None:
    """Return --python as an interpreter's path, or as the words of a command."""
    if not text or os.path.exists(os.path.expanduser(text)):
        return text
    try:
        return shlex.split(text)
    except ValueError as error:
        raise DivergenceError(
            f"--python {text!r} is neither a path nor a command: {error}. Check its quotes."
        ) from error


def _samples(model: Model, options: argparse.Namespace, notes: list[str]) -> list[Any]:
    if options.inputs and options.shape:
        raise DivergenceError("--shape is for drawn inputs. Leave out either it or --inputs.")
    if options.inputs:
        return samples.load(options.inputs, model, notes)
    notes.append(
        f"No inputs were given, so random ones were drawn (seed {options.seed}). Real data may "
        "differ."
    )
    return [draw(model, dict(map(_shape, options.shape)), options.seed)]


def _split(text: str, flag: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key:
        raise DivergenceError(f"{flag} {text!r} has no name. Write it as NAME=VALUE.")
    return key.strip(), value.strip()


def _shape(text: str) -> tuple[str, list[int]]:
    name, sizes = _split(text if "=" in text else "=".join(text.rsplit(":", 1)), "--shape")
    parts = re.split(r"\s*[xX\u00d7, ]\s*", sizes.strip("[]() ,"))
    if not all(part.isascii() and part.isdigit() for part in parts):
        raise DivergenceError(f"--shape {text!r} is not a shape. Write it as {name}=1x3x224x224.")
    return name, list(map(int, parts))


def _outputs(names: list[str] | None) -> Any:
    if names and any("=" in name for name in names):
        return dict(_split(name, "--outputs") if "=" in name else (name, name) for name in names)
    return names
