"""Runs a program, and keeps its outermost module calls and its session calls."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from divergence import budgets
from divergence.backends.ort.providers import NVIDIA
from divergence.pipelines.calls import Call, Model, Run
from divergence.pipelines.results import parts_of
from divergence.pipelines.side import Pipeline, call_of
from divergence.progress import log, tracker
from divergence.random_state import RandomStates
from divergence.safety import describe_error, undoing, users_code
from divergence.watching import threads
from divergence.watching.call import Arrays, Donor, LiveCall
from divergence.watching.sessions import watching_sessions
from divergence.watching.store import NoRoomError, Store

_T = TypeVar("_T")


class Steering:
    """Changes what goes into a run's calls, or what comes out. This one changes nothing."""

    def inputs_for(self, call: Call) -> tuple[Arrays, Donor | None]:
        return {}, None

    def outputs_for(self, call: Call) -> Arrays:
        return {}


class Program:
    """One side, over all its runs. An `opened` module's inner calls count in place of its own."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.label = pipeline, str(pipeline.name)
        self.opened: set[Model] = set()
        self.wrappers: WeakSet[Any] = WeakSet()  # the modules that a session runs inside
        self.bypassed: set[type] = set()  # the classes whose `forward` it calls directly
        self._has_run = False
        self.numbers: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._errors = np.geterr()  # the user's, since the library itself ignores all

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Watch all along, so that an IO binding which one run makes is known in the next."""
        with undoing(lambda: threads.forget(self)), watching_sessions(lambda call: call.run()):
            yield

    def run(self, sample: Any, steering: Steering | None = None) -> Run:
        """Run once; or twice, if the first run shows that some calls could not be seen."""
        had_torch, wrappers, bypassed = (
            "torch" in sys.modules,
            set(self.wrappers),
            len(self.bypassed),
        )
        run = self._run(sample, steering or Steering())
        hid_calls = any(map(_has_weights, set(self.wrappers) - wrappers))
        saw_too_little = (
            hid_calls or len(self.bypassed) > bypassed or had_torch != ("torch" in sys.modules)
        )
        return self._run(sample, Steering()) if saw_too_little and steering is None else run

    def _run(self, sample: Any, steering: Steering) -> Run:
        if self._has_run:  # without one run of each there would be no verdict
            tracker().check_time()
        self._has_run = True
        log.debug("running %s with %s", self.label, type(steering).__name__)
        call, recorder = call_of(self.pipeline, sample), _Recorder(self, steering)
        states, run = RandomStates(), Run([], {})
        try:
            with recorder.watching(), users_code(), np.errstate(**self._errors):
                result = threads.run_as(self, call)
        except Exception as error:
            run.error = error
        else:
            run.parts = parts_of(result)
        run.drew_random_numbers = states.have_moved
        return recorder.finished(run)


class _Recorder:
    """Watches one run. Whatever goes wrong in here, the program's call is still made."""

    def __init__(self, program: Program, steering: Steering) -> None:
        self._program, self._steering = program, steering
        self._store, self._lock = Store(budgets.KEPT_CALL_BYTES), threading.RLock()
        self._models: dict[int, Model] = {}
        self._calls: list[Call] = []
        self._undo: list[Callable[[], object]] = []
        self._left_out, self._why_left_out, self._foreign = 0, "", 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        with undoing(self._put_back), ExitStack() as stack:
            stack.enter_context(watching_sessions(self._on_session))
            if "torch" in sys.modules:
                from divergence.pytorch.watching import watching_forward, watching_modules

                stack.enter_context(watching_modules(self._on_module))
                stack.enter_context(watching_forward(self._program.bypassed, self._on_forward))
            yield

    def finished(self, run: Run) -> Run:
        with self._lock:
            calls = [
                each
                for each in self._calls
                if (each.outputs or each.error) and each.model.target not in self._program.wrappers
            ]
        left_out = ""
        if self._left_out:
            left_out = (
                f"only the first {len(calls)} calls of {self._program.label} were kept, and "
                f"{self._left_out} left out, since {self._why_left_out}"
            )
        return replace(run, calls=calls, left_out=left_out, in_other_threads=self._foreign)

    def _put_back(self) -> None:
        while self._undo:
            self._undo[-1]()
            self._undo.pop()

    def _on_session(self, live: LiveCall) -> Any:
        work = threads.current_work()
        if work.owner is not self._program:
            self._foreign += 1
            return live.run()
        self._program.wrappers.update(work.inside or ())
        return self._record(live, work)

    def _on_module(self, live: LiveCall) -> Any:
        work = threads.current_work()
        if work.owner is not self._program:
            self._foreign += 1
            return live.run()
        if work.inside is not None:
            work.inside.append(live.model)
            try:
                return live.run()
            finally:
                work.inside.pop()
        if self._is_transparent(live):
            with threads.doing(replace(work, within=(*work.within, live.model))):
                return live.run()
        self._guarded(lambda: self._program.bypassed.update(_bypassed_classes(work)))
        with threads.doing(replace(work, inside=[live.model])):
            return self._record(live, work)

    def _on_forward(self, live: LiveCall) -> Any:
        """Take a direct call of `forward` for a call of its module."""
        work = threads.current_work()
        is_through_its_call = work.inside or any(each is live.model for each in work.within)
        return live.run() if is_through_its_call else self._on_module(live)

    def _is_transparent(self, live: LiveCall) -> bool:
        """Tell whether a module is only part of the program, as one that takes a file's name is."""
        if live.model in self._program.wrappers:
            return True
        inputs = self._guarded(live.inputs)
        if inputs is not None and not any(each.ndim for each in inputs.values()):
            return not live.unread()
        return self._guarded(lambda: self._model_of(live)) in self._program.opened

    def _record(self, live: LiveCall, work: threads.Work) -> Any:
        call = self._guarded(lambda: self._begin(live, work))
        if call is None:
            self._left_out += 1
            return live.run()
        changed, donor = self._guarded(lambda: self._steering.inputs_for(call)) or ({}, None)
        try:
            result = live.run(changed, donor)
        except Exception as error:
            call.error = error
            raise
        steered = self._guarded(lambda: [self._end(call, live, result)])
        self._left_out += steered is None
        return result if steered is None else steered[0]

    def _begin(self, live: LiveCall, work: threads.Work) -> Call:
        if len(self._calls) >= budgets.KEPT_CALLS:
            raise NoRoomError
        model = self._model_of(live)
        inputs = self._store.keep((model, "inputs"), live.inputs())
        saved, thread = live.saved_arguments(), threading.get_ident()
        self._store.spend(saved.nbytes if saved else 0)
        self._calls.append(Call(model, inputs, work.line(), thread, saved, live.unread()))
        return self._calls[-1]

    def _end(self, call: Call, live: LiveCall, result: Any) -> Any:
        if call.model.target in self._program.wrappers:
            return result
        call.outputs = self._store.keep((call.model, "outputs"), live.outputs(result))
        changed = self._steering.outputs_for(call)
        return live.with_outputs(result, changed) if changed else result

    def _guarded(self, step: Callable[[], _T]) -> _T | None:
        """Do one step of recording. After one has failed, no later call is kept."""
        with self._lock, np.errstate(all="ignore"):
            try:
                return None if self._why_left_out else step()
            except NoRoomError:
                self._why_left_out = "the memory that is set aside for them was full"
            except Exception as error:
                log.debug("a call could not be kept", exc_info=True)
                self._why_left_out = f"one could not be read ({describe_error(error)})"
        return None

    def _model_of(self, live: LiveCall) -> Model:
        target = live.model
        if id(target) in self._models:
            return self._models[id(target)]
        if live.is_session:
            name, has_weights = _session_name(target), True
            may_use_tf32 = not set(NVIDIA).isdisjoint(target.get_providers())
        else:
            from divergence.pytorch import calls

            name, has_weights = calls.label_of(target), calls.has_weights(target)
            may_use_tf32 = calls.is_on_cuda(target)
            calls.keep_statistics(target, self._undo)
        known = self._models.values()
        if has_weights and sum(each.has_weights for each in known) >= budgets.KEPT_MODELS:
            raise NoRoomError
        taken = {each.number for each in known if each.name == name}
        number = self._program.numbers.get(target)
        if number is None or number in taken:
            number = next(each for each in count() if each not in taken)
        self._program.numbers[target] = number
        self._models[id(target)] = Model(
            name, number, live.is_session, has_weights, may_use_tf32, target
        )
        return self._models[id(target)]


def _session_name(session: Any) -> str:
    path = getattr(session, "_model_path", None)
    is_lasting = path and not Path(path).name.startswith("tmp")  # else another in each run
    return Path(str(path)).name if is_lasting else "session"


def _bypassed_classes(work: threads.Work) -> list[type]:
    from divergence.pytorch.watching import running_forward

    return [
        owner
        for module, owner in running_forward(work.start)
        if not any(module is each for each in work.within)
    ]


def _has_weights(module: Any) -> bool:
    from divergence.pytorch.calls import has_weights

    return has_weights(module)
