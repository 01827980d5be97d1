"""Works out what the candidate should feed a model.

That is the reference's inputs, converted to the candidate's names, types and shapes.
"""

from dataclasses import dataclass, field

import numpy as np

from divergence.comparison.pairing import hugging_face
from divergence.numerics.dtypes import Array, family, is_float
from divergence.pipelines.calls import Call
from divergence.pipelines.forms import Padding
from divergence.pipelines.links import is_alike, is_reshaped
from divergence.pipelines.pair import Pair


@dataclass
class Wanted:
    """Values by the candidate's names.

    The `guessed` ones have no partner in the reference's call, so they count only if the outputs
    agree with them. `is_recast` says that one side keeps a cache, and the other computes all anew.
    """

    values: dict[str, Array]
    guessed: set[str] = field(default_factory=set)
    is_recast: bool = False
    is_repadded: bool = False

    def guess(self, name: str, value: Array | None) -> None:
        if value is not None:
            self.values[name] = value
            self.guessed.add(name)


def wanted_inputs(pair: Pair, *, may_guess: bool) -> Wanted:
    ours, theirs = pair.reference.inputs, pair.candidate.inputs
    wanted = Wanted({})
    for name, source in pair.input_links.items():
        value, own = ours[source], theirs[name]
        if value.ndim != own.ndim and is_reshaped(value, own):
            value = value.reshape(own.shape)
        is_convertible = is_float(value) == is_float(own) and family(own.dtype) != "text"
        wanted.values[name] = value.astype(own.dtype, copy=False) if is_convertible else value
    for name in filter(theirs.__contains__, pair.stale_inputs):
        wanted.values[name] = np.zeros_like(theirs[name])
    tokens = pair.tokens
    if pair.padding:
        _repad(pair, pair.padding, wanted, may_guess)
    past = _recast(pair, tokens, wanted) if tokens else 0
    if may_guess:
        _guess_defaults(pair, past, wanted)
        _guess_state(pair, wanted)
        _guess_arguments(pair, wanted)
    return wanted


def differing_inputs(pair: Pair, wanted: Wanted) -> list[str]:
    own = pair.candidate.inputs
    names = [*filter(wanted.values.__contains__, own), *sorted(wanted.values.keys() - own.keys())]
    return [
        name for name in names if name not in own or not is_alike(wanted.values[name], own[name])
    ]


def can_take(call: Call, name: str, value: Array) -> bool:
    """Tell whether a call's model accepts a value for one input."""
    if name in call.inputs and is_float(value) != is_float(call.inputs[name]):
        return False
    if not call.model.is_session:
        return True
    declared: list[int | str | None] = next(
        (each.shape for each in call.model.target.get_inputs() if each.name == name), []
    )
    if not declared:  # the runtime says the same of a scalar and of an unknown rank
        return True
    sizes = zip(declared, value.shape, strict=False)
    return len(declared) == value.ndim and all(a == b for a, b in sizes if isinstance(a, int))


def _repad(pair: Pair, padding: Padding, wanted: Wanted, may_guess: bool) -> None:
    """Pad or cut the reference's values to the candidate's length, and mask what is added.

    A model may not ignore padding, so this is only a guess, unless the candidate's model cannot
    take the reference's length.
    """
    if not may_guess and can_take(pair.candidate, pair.tokens, wanted.values[pair.tokens]):
        return
    shared, wanted.is_repadded = min(padding), True
    for name, value in wanted.values.items():
        own = pair.candidate.inputs[name]
        if value.shape[1:2] != (padding.ours,) or own.shape[1:2] != (padding.theirs,):
            continue
        padded = np.zeros_like(own) if "mask" in name.lower() else own.copy()
        padded[:, :shared] = value[:, :shared]
        wanted.values[name] = padded


def _recast(pair: Pair, tokens: str, wanted: Wanted) -> int:
    """Adapt the values if only one side keeps a cache. Return how many tokens come before them."""
    ours, theirs = wanted.values[tokens], pair.candidate.inputs[tokens]
    cached = [hugging_face.cached_length(each.inputs) for each in (pair.reference, pair.candidate)]
    if pair.previous is None or len(ours) != len(theirs) or ours.shape == theirs.shape:
        return cached[0]
    new = ours.shape[1]
    along = [
        name
        for name, each in wanted.values.items()
        if each.shape[-1:] == (new,) and not is_float(each)
    ]
    along = [name for name in along if "mask" not in name.lower()]
    if theirs.shape[1] > new and not cached[1] and not feeds_its_tokens_again(pair):
        for name in [*along, *hugging_face.slots(wanted.values).values()]:
            del wanted.values[name]
        wanted.values[tokens], wanted.is_recast = _history(pair, theirs), True
        return 0
    has_memory = any(is_float(each) and each.size for each in pair.candidate.inputs.values())
    if theirs.shape[1] < new and has_memory and feeds_its_tokens_again(pair):
        for name in along:
            wanted.values[name] = wanted.values[name][..., -theirs.shape[1] :]
        for name in hugging_face.slots(wanted.values).values():
            del wanted.values[name]
        wanted.is_recast = True
        return int(new - theirs.shape[1])
    return cached[0]


def _reference_tokens(pair: Pair) -> Array | None:
    name = pair.tokens
    return pair.reference.inputs[pair.input_links[name]] if name else None


def feeds_its_tokens_again(pair: Pair) -> bool:
    """Tell whether the reference feeds all its earlier tokens again."""
    now, before = _reference_tokens(pair), _reference_tokens(pair.previous or pair)
    if now is None or before is None or now.shape[1] <= before.shape[1]:
        return False
    return np.array_equal(now[:, : before.shape[1]], before)


def _history(pair: Pair, own: Array) -> Array:
    """Return the candidate's whole sequence, with the reference's tokens of each step in it."""
    whole, end = own.copy(), own.shape[1]
    for each in (pair, *pair.earlier()):
        step = _reference_tokens(each)
        if step is None or len(step) != len(own) or step.shape[1] > end:
            break
        whole[:, end - step.shape[1] : end] = step
        end -= step.shape[1]
    return whole


def _guess_defaults(pair: Pair, past: int, wanted: Wanted) -> None:
    """Guess the default for a mask or positions that only the candidate passes."""
    theirs, tokens = pair.candidate.inputs, pair.tokens
    for name in theirs.keys() - wanted.values.keys() if tokens else ():
        default = hugging_face.default_for(
            name, wanted.values[tokens].shape, past, theirs[name].ndim
        )
        if default is not None and wanted.is_repadded and pair.padding and "mask" in name:
            default[:, pair.padding.ours :] = 0
        wanted.guess(name, None if default is None else default.astype(theirs[name].dtype))


def _guess_state(pair: Pair, wanted: Wanted) -> None:
    """Guess that a state which only the candidate passes is an output of its previous call."""
    if pair.previous is None:
        return
    theirs, returned = pair.candidate.inputs, pair.previous.candidate.outputs
    free = [name for name in returned if name not in pair.previous.output_links]
    lone = [name for name in theirs if name not in wanted.values and is_float(theirs[name])]
    cached = hugging_face.same_slots(lone, returned)
    for name in lone:
        fitting = [each for each in free if returned[each].shape == theirs[name].shape]
        if hugging_face.slot_of(name):
            fitting = (
                [cached[name]] if name in cached and wanted.is_recast and theirs[name].size else []
            )
        source = next((each for each in fitting if is_alike(returned[each], theirs[name])), None)
        if source := source or next(iter(fitting), None):
            wanted.guess(name, returned[source] if returned[source].size else None)
            free = [each for each in free if each != source]


def _guess_arguments(pair: Pair, wanted: Wanted) -> None:
    """Between two modules of one class, add the tensors that only the reference passes."""
    ours, theirs = pair.reference, pair.candidate
    if ours.arguments and theirs.arguments and ours.model.name == theirs.model.name:
        lone = ours.inputs.keys() - pair.input_links.values() - theirs.inputs.keys()
        for name in () if wanted.is_recast else lone:
            wanted.guess(name, ours.inputs[name] if ours.inputs[name].ndim else None)
