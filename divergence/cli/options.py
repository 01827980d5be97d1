"""The command line's flags."""

from __future__ import annotations

import argparse

from divergence import __version__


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
        help="compare a model with a module, another file, or itself on the plain CPU",
        description="With one file and no --module, the reference is that file on the CPU, "
        "unoptimised.",
    )
    for add_flags in (_sides, _inputs, _checks, _results):
        add_flags(compare)
    demo = commands.add_parser(
        "demo", help="diagnose a built-in example; exits with 0 if it finds the fault"
    )
    demo.set_defaults(save_fix=None, reproducer=None)
    _save(demo)
    return top


def _sides(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", help="an .onnx file")
    add("other", nargs="?", help="a second file; the first is then the reference")
    add(
        "--module",
        metavar="PACKAGE.FILE:FACTORY",
        help="the reference nn.Module, or a function that returns it",
    )
    add(
        "--provider",
        default="cpu",
        help="the candidate's provider: cpu, cuda, tensorrt, webgpu, ...",
    )
    add(
        "--provider-option",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an option of that provider",
    )
    add(
        "--optimize",
        default="all",
        metavar="LEVEL",
        help="the candidate's level: none, basic, extended or all",
    )


def _inputs(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add(
        "--inputs",
        action="extend",
        nargs="+",
        default=[],
        metavar="PATH",
        help=".npz, .npy, .pt, .safetensors or a test_data_set folder; "
        "NAME=FILE.npy names an input",
    )
    add(
        "--shape",
        action="append",
        default=[],
        metavar="NAME=1x3x8x8",
        help="for drawn inputs: an input's shape, or an axis's size",
    )
    add("--seed", type=int, default=0, help="for drawn inputs")


def _checks(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add(
        "--outputs",
        nargs="+",
        metavar="NAME",
        help="outputs to compare; REFERENCE=CANDIDATE pairs two",
    )
    add("--thorough", action="store_true", help="check every node even if the outputs agree")
    add("--rtol", type=float, help="the relative output difference to accept")
    add("--atol", type=float, help="the absolute one")


def _results(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--save-fix", metavar="PATH", help="write the first suspect's patched model")
    add("--reproducer", metavar="FOLDER", help="write the first suspect's reproducer")
    _save(command)


def _save(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--save",
        action="append",
        default=[],
        metavar="PATH",
        help="write the report as .html or .json, or an annotated .onnx",
    )
