"""A model call that is about to be made, whatever kind of model it is of."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from divergence.numerics.dtypes import Array

Arrays = Mapping[str, Array]


class SavedArguments(Protocol):
    """A module call's arguments without their tensors' values, which are stored separately."""

    nbytes: int  # of the tensors that had to be copied even so

    def side(self) -> Any:
        """Return the module as a side that runs as it did in that call."""

    def sample(self, values: Arrays, keywords: Arrays | None = None) -> Any:
        """Return the call with those values and any more keywords, as a sample to compare on."""

    def changed(self, values: Arrays, changed: Arrays, donor: "Donor | None") -> Any:
        """Return such a sample with some inputs changed."""

    def run(self, sample: Any) -> dict[str, Array]:
        """Run the module on such a sample, and leave it as it was."""


# Another module's call and its values, from which whole arguments can be taken.
Donor = tuple[SavedArguments, Arrays]


class LiveCall(ABC):
    """An intercepted call of a module or a session, which has not been made yet.

    A watcher must return the result of `run`, changed by `with_outputs` if it wishes.
    """

    model: Any  # a module or an InferenceSession
    is_session = False

    @abstractmethod
    def inputs(self) -> dict[str, Array]:
        """Return the inputs by name. They may share the program's memory."""

    @abstractmethod
    def run(self, changed: Arrays | None = None, donor: Donor | None = None) -> Any:
        """Make the call, with other values for some inputs, and return what its caller gets."""

    @abstractmethod
    def outputs(self, result: Any) -> dict[str, Array]:
        """Return the outputs by name. They may share the program's memory."""

    @abstractmethod
    def with_outputs(self, result: Any, changed: Arrays) -> Any:
        """Return the result with other values for some outputs."""

    def saved_arguments(self) -> SavedArguments | None:
        """Return what else it takes to repeat the call. A session needs only its inputs."""
        return None

    def unread(self) -> tuple[str, ...]:
        """Name the inputs whose values cannot be read."""
        return ()


Watcher = Callable[[LiveCall], Any]
