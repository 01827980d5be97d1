"""ONNX's recurrent ops, one step at a time, to measure what rounding every step does to them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from divergence.numerics.dtypes import Array

Rounding = Callable[[Array], Array]
State = list[Array]  # the hidden state, and an LSTM's cell
_INPUTS = 7  # X, W, R, B, sequence_lens, initial_h, initial_c


def run_stepwise(
    op_type: str, attributes: Mapping[str, Any], inputs: Sequence[Any], rounded: Rounding
) -> list[Array]:
    """Return Y and the last states, with each gate and each state `rounded` at every step.

    It knows the usual activations only, so check that it gives the op's result before trusting it.
    """
    given: list[Any] = [
        each if each is None else each.astype(np.float32) for each in inputs[:_INPUTS]
    ]
    given += [None] * (_INPUTS - len(given))
    x, weights, recurrent, biases, lengths, *first = given
    steps, batch, size = len(x), x.shape[1], recurrent.shape[-1]
    lengths = np.full(batch, steps) if lengths is None else lengths
    if biases is None:
        biases = np.zeros((len(weights), 2 * weights.shape[1]), np.float32)
    zeros = np.zeros((len(weights), batch, size), np.float32)
    states = [(zeros if each is None else each).copy() for each in first[: 1 + (op_type == "LSTM")]]
    results = np.zeros((steps, *zeros.shape), np.float32)
    for way in range(len(weights)):
        cell = _Cell(attributes, recurrent[way], np.split(biases[way], 2)[1], rounded)
        step = {"LSTM": cell.lstm, "GRU": cell.gru, "RNN": cell.rnn}[op_type]
        projected = rounded(x @ weights[way].T + np.split(biases[way], 2)[0])
        is_reversed = way == 1 or attributes.get("direction") == b"reverse"
        for at in reversed(range(steps)) if is_reversed else range(steps):
            running = at < lengths
            new = step(projected[at], [each[way] for each in states])
            for state, value in zip(states, new, strict=True):
                state[way, running] = rounded(value)[running]
            results[at, way, running] = states[0][way, running]
    return [results, *states]


class _Cell:
    def __init__(
        self, attributes: Mapping[str, Any], weights: Array, bias: Array, rounded: Rounding
    ) -> None:
        self._attributes, self._rounded = attributes, rounded
        self._weights, self._bias = weights, bias

    def rnn(self, projected: Array, state: State) -> State:
        total = projected + self._recur(state[0])
        is_relu = b"Relu" in self._attributes.get("activations", ())
        return [np.maximum(total, 0) if is_relu else np.tanh(total)]

    def gru(self, projected: Array, state: State) -> State:
        (hidden,) = state
        from_input, from_state = np.split(projected, 3, 1), np.split(self._recur(hidden), 3, 1)
        update, reset = (self._gate(from_input[at] + from_state[at]) for at in (0, 1))
        if self._attributes.get("linear_before_reset"):
            carried = reset * from_state[2]
        else:
            carried = np.split(self._recur(self._rounded(reset * hidden)), 3, 1)[2]
        candidate = self._rounded(np.tanh(from_input[2] + carried))
        return [(1 - update) * candidate + update * hidden]

    def lstm(self, projected: Array, state: State) -> State:
        *gates, candidate = np.split(projected + self._recur(state[0]), 4, 1)
        enter, leave, keep = map(self._gate, gates)
        cell = self._rounded(keep * state[1] + enter * self._rounded(np.tanh(candidate)))
        return [leave * np.tanh(cell), cell]

    def _recur(self, hidden: Array) -> Array:
        return self._rounded(hidden @ self._weights.T + self._bias)

    def _gate(self, total: Array) -> Array:
        return self._rounded(0.5 + 0.5 * np.tanh(total / 2))
