"""Keeps a made-up input from crashing the user's process, or making their GPU unusable."""

from typing import Any

from divergence.backends.backend import Runner, try_loading
from divergence.backends.validation import divides_by_a_size
from divergence.comparison.variants import Variant
from divergence.errors import RunError
from divergence.program.decisions import Watched


class Guard:
    """Tries an input first where a failure is harmless, if it could crash or hang a side.

    A GPU asserts on a wrong index, some of torch's CPU kernels trust theirs, and older ones of
    ONNX Runtime divide integers by zero unchecked. A `while` loop may never end. `watched` is a
    module's run of the example.
    """

    def __init__(self, side: Variant, watched: Watched | None, *, is_first: bool) -> None:
        self._side, self._example = side, watched
        may_go_wrong = watched is not None and (watched.needs_checks or watched.has_while)
        self._needs_checks = may_go_wrong or not side.is_on_cpu
        self._runner: Runner | None = None
        self._isolated = None
        # An input that the first side accepts is valid, so only that side needs isolating.
        if side.is_graph and is_first and not side.on_device:
            is_at_risk = divides_by_a_size(side.bare_program())
            self._isolated = side.backend.switched("isolated") if is_at_risk else None

    def check(self, given: Any) -> None:
        """Raise if the side does not take an input."""
        side = self._side
        if not side.is_graph and self._needs_checks:
            from divergence.pytorch.decisions.watch import watch

            watch(side.module, given, self._example, sizes=False)  # which checks each op
        elif side.is_graph and self._isolated:
            self._runner = self._runner or try_loading(side.model, self._isolated)
            try:
                self._runner(given)
            except RunError:
                self._runner = None  # the child process may have died
                raise
