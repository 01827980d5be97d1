"""Keeps the outermost module calls and the session calls of one run."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from divergence import budgets
from divergence.pipelines.calls import Call, Model, Run
from divergence.pipelines.models_seen import Habits, ModelsSeen
from divergence.progress import log
from divergence.safety import describe_error, undoing
from divergence.watching import threads
from divergence.watching.call import Arrays, Donor, LiveCall
from divergence.watching.sessions import watching_sessions
from divergence.watching.store import Kept, NoRoomError, Store

_T = TypeVar("_T")
_FULL = "the memory that is set aside for them was full"


class Steering:
    """Changes what goes into a run's calls, or what comes out. This one changes nothing."""

    def inputs_for(self, call: Call) -> tuple[Arrays, Donor | None]:
        return {}, None

    def outputs_for(self, call: Call) -> Arrays:
        return {}


class Recorder:
    """Records the calls of the program that `habits` belongs to.

    If recording fails, the program's calls are still made.
    """

    def __init__(self, habits: Habits, steering: Steering) -> None:
        self._habits, self._steering, self._models = habits, steering, ModelsSeen(habits)
        self._lock = threading.RLock()
        # Transforms have their own budget: a whole photograph must not use up the models'.
        self._store, self._transforms = (
            Store(budgets.KEPT_CALL_BYTES),
            Store(budgets.KEPT_TRANSFORM_BYTES),
        )
        self._calls: list[Call] = []
        self._why_stopped = ""
        self._left_out = self._transforms_left_out = self._foreign = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        with undoing(self._models.put_back), ExitStack() as stack:
            stack.enter_context(watching_sessions(self._on_session))
            if "torch" in sys.modules:
                from divergence.pytorch.watching import watching_forward, watching_modules

                stack.enter_context(watching_modules(self._on_module))
                stack.enter_context(watching_forward(self._habits.bypassed, self._on_forward))
            yield

    def finished(self, run: Run, label: str) -> Run:
        with self._lock:
            ended = [each for each in self._calls if each.outputs or each.error]
        calls = [each for each in ended if each.model.target not in self._habits.wrappers]
        missed = self._left_out
        if not any(each.model.has_weights for each in calls):  # so the transforms are its models
            missed += self._transforms_left_out
        left_out = (
            f"Only the first {len(calls)} calls of {label} were kept, and {missed} left out, since "
            f"{self._why_stopped or _FULL}."
        )
        return replace(
            run, calls=calls, left_out=left_out if missed else "", in_other_threads=self._foreign
        )

    def _on_session(self, live: LiveCall) -> Any:
        work = threads.current_work()
        if work.owner is not self._habits:
            self._foreign += 1
            return live.run()
        self._habits.wrappers.update(work.inside or ())
        return self._record(live, work)

    def _on_module(self, live: LiveCall) -> Any:
        work = threads.current_work()
        if work.owner is not self._habits:
            self._foreign += 1
            return live.run()
        if work.inside is not None:
            work.inside.append(live.model)
            try:
                return live.run()
            finally:
                work.inside.pop()
        if self._guarded(lambda: self._is_part_of_the_program(live)):
            with threads.doing(replace(work, within=(*work.within, live.model))):
                return live.run()
        self._guarded(lambda: self._note_direct_calls(work))
        with threads.doing(replace(work, inside=[live.model])):
            return self._record(live, work)

    def _on_forward(self, live: LiveCall) -> Any:
        """Treat a direct call of `forward` as a call of its module."""
        work = threads.current_work()
        is_through_its_call = work.inside or work.is_within(live.model)
        return live.run() if is_through_its_call else self._on_module(live)

    def _note_direct_calls(self, work: threads.Work) -> None:
        from divergence.pytorch.watching import running_forward

        for module, defining_class in running_forward(work.start):
            if not work.is_within(module):
                self._habits.bypassed.add(defining_class)

    def _is_part_of_the_program(self, live: LiveCall) -> bool:
        """Tell whether a module counts as the program's own code rather than as a model.

        It does if it wraps a session, takes no tensors (a file's name, say), or has been opened.
        """
        if live.model in self._habits.wrappers:
            return True
        takes_tensors = live.unread() or any(each.ndim for each in live.inputs().values())
        return not takes_tensors or self._models.model_of(live) in self._habits.opened

    def _record(self, live: LiveCall, work: threads.Work) -> Any:
        call = self._guarded(lambda: self._begin(live, work))
        if call is None:
            self._left_out += bool(self._why_stopped)
            return live.run()
        changed, donor = self._guarded(lambda: self._steering.inputs_for(call)) or ({}, None)
        try:
            result = live.run(changed, donor)
        except Exception as error:
            call.error = error
            raise
        steered = self._guarded(lambda: [self._end(call, live, result)])
        if steered is None:
            self._left_out += 1
            return result
        return steered[0]

    def _begin(self, live: LiveCall, work: threads.Work) -> Call | None:
        if len(self._calls) >= budgets.KEPT_CALLS:
            raise NoRoomError
        model = self._models.model_of(live)
        inputs = self._keep(model, "inputs", live.inputs())
        if inputs is None:
            return None
        saved = live.saved_arguments()
        self._store.spend(saved.nbytes if saved else 0)
        call = Call(model, inputs, work.line(), threading.get_ident(), saved, live.unread())
        self._calls.append(call)
        return call

    def _end(self, call: Call, live: LiveCall, result: Any) -> Any:
        if call.model.target in self._habits.wrappers:
            return result
        outputs = self._keep(call.model, "outputs", live.outputs(result))
        if not outputs:
            return result
        call.outputs = outputs
        changed = self._steering.outputs_for(call)
        return live.with_outputs(result, changed) if changed else result

    def _keep(self, model: Model, kind: str, values: Arrays) -> Kept | None:
        if model.has_weights:
            return self._store.keep((model, kind), values)
        try:
            return self._transforms.keep((model, kind), values)
        except NoRoomError:
            self._transforms_left_out += 1
            return None

    def _guarded(self, step: Callable[[], _T]) -> _T | None:
        """Do one step of recording. After one has failed, no later call is kept."""
        with self._lock, np.errstate(all="ignore"):
            try:
                return None if self._why_stopped else step()
            except NoRoomError:
                self._why_stopped = _FULL
            except Exception as error:
                log.debug("a call could not be kept", exc_info=True)
                self._why_stopped = f"one could not be read ({describe_error(error)})"
        return None
