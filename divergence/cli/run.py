"""Carries out a command. Results go to stdout; everything else goes to stderr."""

import argparse
import logging
import os
import sys
import traceback
from pathlib import Path

from divergence.cli import compare, demo, samples
from divergence.cli.main import BAD_INPUT, CHILD_OFFSET, EXIT_CODES, INTERRUPTED
from divergence.cli.options import parser
from divergence.cli.programs import are_programs
from divergence.cli.user_module import what_went_wrong
from divergence.dialect import on_command_line
from divergence.errors import DivergenceError
from divergence.files import refuse_existing, refuse_folder, refuse_same
from divergence.progress import log
from divergence.report.data import Suspect
from divergence.report.text import safe
from divergence.safety import is_users_error

_PLAN_FORMATS = ".html", ".onnx"
_REPORT_FORMATS = ".html", ".md", ".json", ".onnx"


def run(options: argparse.Namespace) -> int:
    # Exporters, drivers and the user's own code print as they please; none of it is a result.
    results = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    if options.verbose:
        log.setLevel(logging.DEBUG)
        log.addHandler(logging.StreamHandler())
        log.handlers[-1].setFormatter(
            logging.Formatter("%(relativeCreated)6d ms %(module)s: %(message)s")
        )
    _check_destinations(options)
    if options.command == "record":
        lines = [*compare.run_and_record(options), f"Wrote {options.recording}."]
        print(*lines, sep="\n", file=results, flush=True)
        return 0
    if options.command == "plan":
        print(plan := compare.plan(options), file=results, flush=True)
        for path in options.save:
            plan.save(path)
            print(f"Wrote {path}.", file=results, flush=True)
        return EXIT_CODES["match" if plan.meets_target else "diverged"]
    report = demo.run() if options.command == "demo" else compare.run(options)
    print(report, file=results, flush=True)
    for path in options.save:
        report.save(path)
    if options.save_inputs and report.verdict == "match":
        _tell("the sides match, so --save-inputs wrote nothing.")
    elif options.save_inputs:
        samples.save(report.inputs, Path(options.save_inputs))
    _save_extras(options, report.first)
    if options.command == "demo":
        return 0 if report.first and report.first.fix else EXIT_CODES["inconclusive"]
    return EXIT_CODES[report.verdict]


def _save_extras(options: argparse.Namespace, first: Suspect | None) -> None:
    if options.save_fix and first and first.fix and first.fix.is_patch:
        first.fix.save(options.save_fix)
    elif options.save_fix:
        _tell("there is no checked patch, so --save-fix wrote nothing.")
    if options.reproducer and first:
        first.save_reproducer(options.reproducer)
    elif options.reproducer:
        _tell("there is no suspect, so --reproducer wrote nothing.")


def _tell(message: str) -> None:
    print(f"divergence: {safe(message)}", file=sys.stderr)


def _check_destinations(options: argparse.Namespace) -> None:
    """Refuse a bad path now, rather than after minutes of work."""
    formats = _PLAN_FORMATS if options.command == "plan" else _REPORT_FORMATS
    for path in map(Path, options.save):
        suffix = path.suffix.lower()
        if suffix not in (*formats, ".htm"):
            raise DivergenceError(
                f"--save {path} names no format. End it in {', '.join(formats[:-1])} or .onnx."
            )
        _check_path(path, must_be_new=suffix == ".onnx")
        refuse_same(path, (Path(each).expanduser() for each in vars(options).get("inputs") or ()))
    if options.save_fix:
        _check_path(Path(options.save_fix), must_be_new=True)
    if saved := vars(options).get("save_inputs"):
        if Path(saved).suffix != ".npz":
            raise DivergenceError(f"--save-inputs {saved} names no format. End it in .npz.")
        _check_path(Path(saved), must_be_new=True)


def _check_path(path: Path, *, must_be_new: bool) -> None:
    if not path.absolute().parent.is_dir():
        raise DivergenceError(f"The folder of {path} does not exist. Create it first.")
    refuse_folder(path)
    if must_be_new:
        refuse_existing(path)


def _main() -> int:
    options = parser().parse_args()
    has_programs = options.command == "compare" and are_programs(options)
    try:
        with on_command_line(makes_sessions=not has_programs):
            return CHILD_OFFSET + run(options)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        pass
    except DivergenceError as error:
        _tell(f"error: {error}")
    except (Exception, SystemExit) as error:
        if is_users_error(error) or isinstance(error, SystemExit):
            _tell(f"error: your code {what_went_wrong(error)}")
        else:
            traceback.print_exc()
            _tell("error: that was not expected. Please report it, with this traceback.")
    return CHILD_OFFSET + BAD_INPUT


if __name__ == "__main__":
    sys.exit(_main())
