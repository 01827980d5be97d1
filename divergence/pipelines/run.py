"""Runs one program while it is watched."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from divergence.pipelines.calls import Run
from divergence.pipelines.models_seen import Habits
from divergence.pipelines.recorder import Recorder, Steering
from divergence.pipelines.results import parts_of
from divergence.pipelines.side import Pipeline, call_of
from divergence.progress import log, tracker
from divergence.random_state import RandomStates
from divergence.safety import undoing, users_code
from divergence.watching import threads
from divergence.watching.sessions import watching_sessions


class Program:
    """One side, over all its runs."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self.label, self.habits = pipeline, str(pipeline.name), Habits()
        self._errors = np.geterr()  # the user's, since the library itself ignores all
        self._has_run = False

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Watch sessions between runs too, so that an IO binding from one is known in the next."""
        with (
            undoing(lambda: threads.forget(self.habits)),
            watching_sessions(lambda call: call.run()),
        ):
            yield

    def run(self, sample: Any, steering: Steering | None = None) -> Run:
        """Run once; or twice, if the first run shows that some calls could not be seen."""
        if self._has_run:  # the first run ignores the time limit, since a verdict needs it
            tracker().check_time()
        self._has_run = True
        known = self._what_can_be_seen()
        run = self._run(sample, steering or Steering())
        if steering is None and self._what_can_be_seen() != known:
            return self._run(sample, Steering())
        return run

    def _what_can_be_seen(self) -> tuple[bool, int]:
        return "torch" in sys.modules, self.habits.hidden_calls()

    def _run(self, sample: Any, steering: Steering) -> Run:
        log.debug("running %s with %s", self.label, type(steering).__name__)
        call, recorder = call_of(self._pipeline, sample), Recorder(self.habits, steering)
        states, run = RandomStates(), Run([], {})
        try:
            with recorder.watching(), users_code(), np.errstate(**self._errors):
                result = threads.run_as(self.habits, call)
        except Exception as error:
            run.error = error
        else:
            run.parts = parts_of(result)
        run.drew_random_numbers = states.have_moved
        return recorder.finished(run, self.label)
