"""A PyTorch device that computes on the CPU, and counts the bytes that are copied to the host.

Like a GPU it refuses to mix its tensors with the CPU's. Importing this registers it for good, and
torch then takes it for the machine's accelerator. So it is for a process of its own.
"""

from collections import Counter

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("counting")
aten = torch.ops.aten
DEVICE = torch.device("counting:0")
BYTES = Counter()  # "made" on the device, and "downloaded" from it
_CROSSING = (aten._to_copy.default, aten.copy_.default, aten.index.Tensor)


class OnDevice(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        made = cls._make_wrapper_subclass(
            cls, inner.shape, dtype=inner.dtype, device=DEVICE, **layout
        )
        made.inner = inner
        return made

    __torch_function__ = torch._C._disabled_torch_function_impl

    def numpy(self, *, force=False):
        assert force, "a device's tensor is no array"
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is aten.is_set_to.default:
            return func(*map(_inner, args))
        on_cpu = [each for each in tree_leaves(args) if type(each) is torch.Tensor and each.ndim]
        if on_cpu and func not in _CROSSING:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
        result = func(*tree_map(_inner, args), **tree_map(_inner, kwargs))
        is_copy_to_host = func is aten.copy_.default and not isinstance(args[0], cls)
        if is_copy_to_host or (kwargs.get("device") or DEVICE).type == "cpu":
            BYTES["downloaded"] += result.nbytes
            return result
        result = tree_map(_on_device, result)
        if not func.is_view:
            BYTES["made"] += sum(e.nbytes for e in tree_leaves(result) if torch.is_tensor(e))
        return return_and_correct_aliasing(func, args, kwargs, result)


def _inner(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.inner if isinstance(value, OnDevice) else value


def _on_device(value):
    return OnDevice(value) if torch.is_tensor(value) else value


def _on_the_cpu(func):
    return lambda *args, **kwargs: OnDevice(func(*args, **{**kwargs, "device": "cpu"}))


@torch.library.impl("aten::convolution_overrideable", "PrivateUse1")
def _convolution(*args):
    return OnDevice(aten.convolution(*tree_map(_inner, args)))


for _name, _func in {
    "empty.memory_format": aten.empty.memory_format,
    "empty_strided": aten.empty_strided.default,
}.items():
    torch.library.impl(f"aten::{_name}", "PrivateUse1")(_on_the_cpu(_func))
