"""Where a worker runs, and how it is started there."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from divergence.backends.ort.worker import program

# The worker reads its program from stdin, so it needs no file where it runs. An empty entry in
# sys.path is the working folder, where a stray json.py would shadow the real one.
_BOOTSTRAP = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "exec(eval(sys.stdin.buffer.raw.readline()))"  # a buffer would swallow the first request
)
# At a prompt, an error would only print, and leave the interpreter waiting for the next line.
_GUARDED = """try: exec({source!a})
except BaseException: import os, traceback; traceback.print_exc(); sys.stderr.flush(); os._exit(1)
"""
_CUSTOM = "divergence.backends.custom.child"
_OURS = ("PYTHONPATH", "PYTHONHOME", "PYTHONSTARTUP", "PYTHONUSERBASE")


@dataclass(frozen=True)
class Host:
    """Where a worker runs, and what it runs.

    `name` is the provider's or the runtime's. With no `python`, it is this interpreter.
    """

    name: str
    python: tuple[str, ...] = ()
    environment: tuple[tuple[str, str], ...] = ()
    loader: bytes = b""  # a user's function, pickled, which stands in for ONNX Runtime

    def command(self) -> list[str]:
        """Return the command that starts the worker.

        A remote command gets only plain flags, so it needs no extra quoting over ssh.
        """
        return [*self.python, "-i", "-B"] if self.python else [sys.executable, "-c", _BOOTSTRAP]

    def variables(self) -> dict[str, str]:
        """Return the worker's environment.

        Another interpreter does not get our PYTHONPATH and similar variables. With them it could
        import our ONNX Runtime instead of its own, and give a false match.
        """
        kept = {k: v for k, v in os.environ.items() if not (self.python and k in _OURS)}
        return kept | dict(self.environment)

    def first_line(self) -> bytes:
        """Return the line of input that makes the interpreter a worker."""
        source = Path(program.__file__).read_text(encoding="utf-8")
        if self.loader:
            source = f"sys.path[:] = {search_path()!a}; from {_CUSTOM} import main; main()"
        if not self.python:
            return f"{source!a}\n".encode()
        guarded = _GUARDED.format(source=source)
        return f"import sys; sys.path[:] = filter(None, sys.path); exec({guarded!a})\n".encode()


def search_path() -> list[str]:
    return [os.path.abspath(each) for each in sys.path if isinstance(each, str)]
