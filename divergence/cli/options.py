"""The command line's flags."""

import argparse
from collections.abc import Mapping
from functools import partial

from divergence import __version__
from divergence.numerics.arithmetic import PRECISIONS

# The flags that say how to run a model's file, with their defaults.
RUNTIME_FLAGS: dict[str, object] = {
    "python": None,
    "provider": "cpu",
    "provider_option": [],
    "optimize": "all",
    "session_option": [],
    "disable_optimizers": [],
    "custom_op_library": [],
    "shape": [],
}


def changed_flag(options: argparse.Namespace, defaults: Mapping[str, object]) -> str:
    """Return the first of these flags that was given, or ""."""
    for name, default in defaults.items():
        if getattr(options, name) != default:
            return "--" + name.replace("_", "-")
    return ""


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="divergence",
        description="Find the first op where PyTorch, ONNX and its providers disagree, and why.",
        epilog="Exit codes: 0 match, 1 diverged, 2 bad input, 3 inconclusive.",
    )
    top.add_argument("--version", action="version", version=__version__)
    commands = top.add_subparsers(dest="command", required=True)
    compare = commands.add_parser(
        "compare",
        help="compare two programs, or a model with a module, another file or itself",
        description="With one file and no --module, the reference is that file on the CPU, "
        "unoptimised.",
    )
    for add_flags in (_sides, _runtime, _inputs, _checks, _results):
        add_flags(compare)
    plan = commands.add_parser(
        "plan",
        help="find the nodes to keep in float, so that a quantised model meets a target",
        epilog="Exit codes: 0 the target is met, 1 it is not, 2 bad input.",
    )
    for add_flags in (_plan, _runtime, _inputs):
        add_flags(plan)
    record = commands.add_parser(
        "record", help="run a model, and save its values to compare elsewhere"
    )
    record.add_argument("model", help="an .onnx file")
    record.add_argument("recording", help="the file to write")
    record.add_argument(
        "--values", nargs="*", metavar="NAME", help="the inner values to save; by default all"
    )
    record.add_argument("--verbose", action="store_true", help="log to stderr")
    record.set_defaults(save=[], save_fix=None)
    for add_flags in (_runtime, _inputs):
        add_flags(record)
    demo = commands.add_parser(
        "demo", help="diagnose a built-in example; exits with 0 if it finds the fault"
    )
    _results(demo)
    return top


def _sides(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", help="an .onnx file, or a program as FILE.py:FUNCTION")
    other = "a second file or program, or a recording; the first is then the reference"
    add("other", nargs="?", help=other)
    module = "the reference nn.Module, or a function that returns it"
    add("--module", metavar="PACKAGE.FILE:FACTORY", help=module)
    add("--precision", choices=PRECISIONS, help="the arithmetic of a recorded run")
    add("--runner", help="the one to take from Polygraphy's saved results")


def _runtime(command: argparse.ArgumentParser) -> None:
    add, repeated = command.add_argument, partial(command.add_argument, action="append", default=[])
    python = "another interpreter for the candidate: a path, or a command such as 'ssh box python3'"
    add("--python", metavar="COMMAND", help=python)
    provider = "the candidate's provider: cpu, cuda, tensorrt, webgpu, ..."
    add("--provider", default="cpu", help=provider)
    repeated("--provider-option", metavar="KEY=VALUE", help="an option of that provider")
    level = "the candidate's level: none, basic, extended or all"
    add("--optimize", default="all", metavar="LEVEL", help=level)
    session = "an attribute or a config entry of the candidate's SessionOptions"
    repeated("--session-option", metavar="KEY=VALUE", help=session)
    passes = "graph optimisers to switch off"
    add("--disable-optimizers", action="extend", nargs="+", default=[], metavar="NAME", help=passes)
    repeated("--custom-op-library", metavar="PATH", help="a shared library with custom ops")


def _inputs(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    files = (
        ".npz, .npy, .pt, .safetensors, Polygraphy's .json, a test_data_set, or a folder of those; "
        "NAME=FILE.npy names an input; two programs get any other path or text as it is"
    )
    add("--inputs", action="extend", nargs="+", default=[], metavar="PATH", help=files)
    shape = "for drawn inputs: an input's shape, or an axis's size"
    add("--shape", action="append", default=[], metavar="NAME=1x3x8x8", help=shape)
    add("--seed", type=int, default=0, help="for drawn inputs")


def _checks(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--thorough", action="store_true", help="check every node even if the outputs agree")
    explore = "if the inputs agree, try other sizes, padding, and each branch's other side"
    add("--explore", action="store_true", help=explore)
    add("--rtol", type=float, help="the relative output difference to accept")
    add("--atol", type=float, help="the absolute one")
    _acceptance(command, needs_target=False)


def _acceptance(command: argparse.ArgumentParser, *, needs_target: bool) -> None:
    add = command.add_argument
    outputs = "outputs to compare; REFERENCE=CANDIDATE pairs two"
    add("--outputs", nargs="+", metavar="NAME", help=outputs)
    kept = "compare only where MASK is not zero; it is an input's name, or an .npy file"
    add("--where", action="append", default=[], metavar="OUTPUT=MASK", help=kept)
    dropped = "compare only where MASK is zero, as for a mask that marks the padding"
    add("--where-not", action="append", default=[], metavar="OUTPUT=MASK", help=dropped)
    add("--metric", default="rms", help="rms (the default), cosine, kl or top1")
    target = "the largest mean of that metric to accept"
    add("--target", type=float, required=needs_target, help=target)
    add("--time-limit", type=float, metavar="SECONDS", help="then report what was found so far")


def _plan(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", help="the float .onnx file that the quantiser or converter read")
    add("other", help="the file that it wrote")
    _acceptance(command, needs_target=True)
    forms = "write the mixed model as .onnx, or the plan as .html"
    add("--save", action="append", default=[], metavar="PATH", help=forms)
    add("--verbose", action="store_true", help="log the search to stderr")
    command.set_defaults(save_fix=None)


def _results(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--save-fix", metavar="PATH", help="write the first suspect's patched model")
    add("--save-inputs", metavar="PATH", help="write the input that was diagnosed, as .npz")
    add("--reproducer", metavar="FOLDER", help="write the first suspect's reproducer")
    forms = "write the report as .html, .md or .json, or an annotated .onnx"
    add("--save", action="append", default=[], metavar="PATH", help=forms)
    add("--verbose", action="store_true", help="log the search to stderr")
