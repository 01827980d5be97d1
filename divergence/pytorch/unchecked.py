"""The ops whose kernels trust their arguments, on the CPU too, and what each takes for granted.

Given anything else, such a kernel reads or writes outside a tensor. That gives arbitrary results
or ends the process, so an input that we made up is checked first.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

_Named = Mapping[str, Any]


def preconditions(func: Any, args: Sequence[Any], kwargs: _Named) -> list[bool]:
    """Return one bool for each precondition that an op's kernel assumes. Most ops have none."""
    name = getattr(func, "overloadpacket", func).__name__
    tensors = [each for each in args if isinstance(each, torch.Tensor)]
    found = [_is_whole(each) for each in tensors if each.layout in _SPARSE]
    is_torchs_own = getattr(func, "namespace", "") in ("aten", "torchvision")
    if is_torchs_own and name in _CHECKS:
        found.append(_CHECKS[name](args, kwargs))
    # Most models have this one, and few can break it: so it is listed only if it does not hold.
    if name == _ATTENTION and args[1].shape[:-1] != args[2].shape[:-1]:
        found.append(False)
    return found


def check_call(name: str, args: Sequence[Any]) -> None:
    """Raise for invalid arguments that a torch function accepts and its ops do not reveal."""
    is_packed_lstm = name == "lstm" and len(args) == 9 and isinstance(args[1], torch.Tensor)
    if is_packed_lstm:
        states, layers, directions = args[2], args[5], 1 + args[8]
        if any(len(state) != layers * directions for state in states):
            raise IndexError("lstm has a state that does not fit its layers")


def _within(indices: torch.Tensor, size: int) -> bool:
    return bool(((indices >= 0) & (indices < size)).all())


def _are_offsets(offsets: torch.Tensor, size: int) -> bool:
    return _within(offsets, size + 1) and bool((offsets.diff() >= 0).all())


def _is_whole(sparse: torch.Tensor) -> bool:
    """Tell whether a sparse tensor's indices are consistent and in range."""
    if sparse.layout == torch.sparse_coo:
        return all(map(_within, sparse._indices(), sparse.shape))
    rows, columns = sparse.crow_indices(), sparse.col_indices()
    counts_fit = columns.shape == sparse.values().shape[: columns.ndim]
    width = sparse.shape[columns.ndim]
    return counts_fit and _are_offsets(rows, columns.shape[-1]) and _within(columns, width)


def _boxes_name_images(args: Sequence[Any], kwargs: _Named) -> bool:
    images, boxes = args[:2]
    boxes = boxes.dequantize() if boxes.is_quantized else boxes
    return boxes.shape[1:] == (5,) and _within(boxes[:, 0].long(), len(images))


def _state_fits_the_input(args: Sequence[Any], kwargs: _Named) -> bool:
    """Tell whether an LSTM layer's state and weights fit its input.

    An LSTM checks that itself, unless its input is a packed sequence.
    """
    steps, input_weight, state_weight = args[:3]
    state = steps.shape[1], state_weight.shape[1]
    return bool(steps.shape[2] == input_weight.shape[1] and args[5].shape == args[6].shape == state)


def _lengths_fit_the_rows(args: Sequence[Any], kwargs: _Named) -> bool:
    padded, lengths, batch_first = args[:3]
    rows, steps = padded.shape[:2] if batch_first else padded.shape[1::-1]
    return lengths.numel() == rows and _within(lengths, steps + 1)


def _bags_fit_the_indices(args: Sequence[Any], kwargs: _Named) -> bool:
    return _are_offsets(args[2], len(args[1]))


def _segments_fit_the_data(args: Sequence[Any], kwargs: _Named) -> bool:
    offsets = kwargs.get("offsets")
    return offsets is None or _are_offsets(offsets, args[0].shape[kwargs.get("axis", 0)])


def _targets_are_classes(args: Sequence[Any], kwargs: _Named) -> bool:
    scores, targets, _, lengths = args[:4]
    if targets.ndim == 2:  # what pads a row is never read
        targets = torch.cat([row[:length] for row, length in zip(targets, lengths, strict=False)])
    return _within(targets, scores.shape[-1])


_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_SPARSE = (torch.sparse_coo, torch.sparse_csr)
_CHECKS: dict[str, Callable[[Sequence[Any], _Named], bool]] = {
    "roi_align": _boxes_name_images,
    "roi_pool": _boxes_name_images,
    "ps_roi_align": _boxes_name_images,
    "ps_roi_pool": _boxes_name_images,
    "mkldnn_rnn_layer": _state_fits_the_input,
    "_pack_padded_sequence": _lengths_fit_the_rows,
    "_embedding_bag": _bags_fit_the_indices,
    "_embedding_bag_forward_only": _bags_fit_the_indices,
    "segment_reduce": _segments_fit_the_data,
    "_ctc_loss": _targets_are_classes,
}
