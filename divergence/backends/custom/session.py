"""One model, loaded by the user's function from a file that lasts as long as it is in use."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from divergence.backends.custom.child import in_order, loaded
from divergence.backends.ort import failures
from divergence.backends.ort.session import from_runtime, to_runtime
from divergence.backends.ort.worker import program
from divergence.backends.ort.worker.host import Host
from divergence.backends.ort.worker.pool import pool
from divergence.backends.ort.worker.process import Process
from divergence.errors import CrashError, LoadError, RunError
from divergence.files import temporary_folder
from divergence.graph.model import Model
from divergence.rewriter.promote import with_typed_outputs


class CustomSession:
    """Runs a model on the user's runtime: in a worker, or here if `host` has no loader."""

    def __init__(self, model: Model, load: Callable[[str], Any], host: Host) -> None:
        self._model, self._host = model, host
        self._path = str(model.origin if isinstance(model.origin, Path) else self._saved())
        try:
            if host.loader:
                pool().attempt(host, self._open)
            else:
                self._run = self._here(partial(loaded, load, self._path))
        except CrashError:
            raise
        except RunError as error:
            raise LoadError(str(error)) from error

    def __call__(self, feeds: Mapping[str, Any]) -> list[Any]:
        given, names = {n: v for n, v in feeds.items() if v is not None}, self._model.outputs
        if self._host.loader:
            limit = pool().time_limit(self._host, narrowing=not self._model.origin)
            results = pool().attempt(self._host, partial(self._call, given, limit), limit)
        else:
            results = self._here(lambda: in_order(self._run(copy.deepcopy(given)), names))
        return results

    def _saved(self) -> Path:
        self._folder = temporary_folder()
        pool().on_close(self._folder.cleanup)
        with_typed_outputs(self._model).save(path := Path(self._folder.name, "model.onnx"))
        return path

    def _here(self, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except Exception as error:
            raise failures.run_error(self._host.name, str(error) or repr(error)) from error

    def _open(self, process: Process) -> int:
        if (number := process.number_of(self)) is None:
            pool().flush()
            process.request(
                {"do": "load", "number": (number := process.new_number()), "path": self._path}, []
            )
            process.keep(number, self)
        return number

    def _call(self, feeds: Mapping[str, Any], limit: float, process: Process) -> list[Any]:
        session, blobs = self._open(process), list[Any]()
        forms = {name: program.encode(to_runtime(value), blobs) for name, value in feeds.items()}
        process.runs += 1
        header = {"do": "call", "session": session, "feeds": forms, "names": self._model.outputs}
        reply, blobs = process.request(header, blobs, limit)
        return [from_runtime(program.decode(form, blobs)) for form in reply["results"]]
