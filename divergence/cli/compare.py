"""Turns the flags of `divergence compare` into a comparison."""

from __future__ import annotations

import argparse
import importlib
import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from divergence.api import find_first_divergence
from divergence.cli import samples
from divergence.eager.side import Eager, is_module
from divergence.errors import DivergenceError, first_line
from divergence.graph.load import load_model
from divergence.report.data import Report
from divergence.runtime.draw import draw
from divergence.runtime.sides import OnnxRuntime


def run(options: argparse.Namespace) -> Report:
    if options.module and options.other:
        raise DivergenceError("That is three models. Give two files, or one file and --module.")
    if options.inputs and options.shape:
        raise DivergenceError("--shape is for drawn inputs. Leave out either it or --inputs.")
    model = load_model(options.model)
    candidate = OnnxRuntime(
        load_model(options.other) if options.other else model,
        options.provider,
        optimize=options.optimize,
        provider_options=dict(
            _split(each, "--provider-option") for each in options.provider_option
        ),
    )
    reference: Any = model if options.other else OnnxRuntime(model, optimize=False)
    notes: list[str] = []
    if options.inputs:
        given = samples.load(options.inputs, model, notes)
    else:
        given = [draw(model, dict(map(_shape, options.shape)), options.seed)]
        notes.append(
            f"No inputs were given, so random ones were drawn (seed {options.seed}). Real data "
            "may differ."
        )
    report = find_first_divergence(
        _module(options.module) if options.module else reference,
        candidate,
        given[0] if len(given) == 1 else None,
        samples=given if len(given) > 1 else None,
        outputs=_outputs(options.outputs),
        thorough=options.thorough,
        rtol=options.rtol,
        atol=options.atol,
    )
    return replace(report, notes=(*notes, *report.notes))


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


def _module(spec: str) -> Any:
    where, colon, name = spec.rpartition(":")
    if not colon or not where:
        raise DivergenceError(f"--module {spec!r} names no factory. Write package.file:factory.")
    sys.path.insert(0, os.getcwd())
    if where.endswith(".py"):
        sys.path.insert(0, str(Path(where).absolute().parent))
        where = Path(where).stem
    try:
        found = getattr(importlib.import_module(where), name)
    except (ImportError, AttributeError) as error:
        raise DivergenceError(
            f"Cannot load --module {spec}: {first_line(error)}. Run from the folder that holds it."
        ) from error
    module = found() if callable(found) and not is_module(found) else found
    if not is_module(module) and not isinstance(module, Eager):
        raise DivergenceError(
            f"{spec} gave a {type(module).__name__}. It should return an nn.Module."
        )
    return module
