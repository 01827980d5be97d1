"""Runs a command in a child process that is free to crash."""

from __future__ import annotations

import signal
import subprocess
import sys
from collections.abc import Sequence

from divergence.cli.options import parser
from divergence.errors import exit_reason

BAD_INPUT = 2
EXIT_CODES = {"match": 0, "diverged": 1, "inconclusive": 3}
# The child adds this to its code, so that a native library's own exit(1) is not read as a verdict.
CHILD_OFFSET = 40
INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser().parse_args(arguments)
    # -P keeps a stray onnx.py in the working folder from shadowing the real package.
    with subprocess.Popen([sys.executable, "-P", "-m", "divergence.cli.run", *arguments]) as child:
        previous = signal.signal(signal.SIGTERM, lambda *_: child.terminate())
        try:
            code = child.wait()
        except KeyboardInterrupt:
            child.send_signal(signal.SIGINT)
            child.wait()
            return INTERRUPTED
        finally:
            signal.signal(signal.SIGTERM, previous)
    if code - CHILD_OFFSET in (*EXIT_CODES.values(), BAD_INPUT):
        return code - CHILD_OFFSET
    if code in (INTERRUPTED, -signal.SIGINT, -signal.SIGTERM):
        return 128 - code if code < 0 else code
    print(
        f"divergence: error: the process that ran the models crashed ({exit_reason(code)}). A "
        "provider, a custom op or a lack of memory can do that. Try --optimize none, --provider "
        "cpu or smaller inputs.",
        file=sys.stderr,
    )
    return BAD_INPUT
