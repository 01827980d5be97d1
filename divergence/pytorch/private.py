"""Every use of torch's private interfaces. A new torch release is likeliest to break these."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

# What a function mode is called with when Python reads `tensor.shape`.
SHAPE_GETTER = vars(torch._C.TensorBase)["shape"].__get__
MODULE_CALL = "_call_impl"  # the name of the frame in which any module's `forward` is called
COMPILED_CALL = "_compiled_call_impl"  # if not None, a module runs this instead of `_call_impl`
EXPORTERS_WRAPPER = "ONNXTracedModule"  # which the TorchScript exporter calls before it traces
# Slow to import, and needed by each export with `dynamo=True`.
DYNAMO_MODULES = "torch._dynamo", "torch.onnx._internal.exporter._compat"
without_function_modes = torch._C.DisableTorchFunction


class DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True  # such as torch.cond

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first op imports torch._dynamo, which takes seconds


def modes_stop_compiled_code() -> bool:
    """In old releases, compiled code runs uncompiled under any dispatch mode."""
    return "torch._dynamo" in sys.modules and not hasattr(
        TorchDispatchMode, "ignore_compile_internals"
    )


def running_uncompiled() -> AbstractContextManager[Any]:
    """Return a block in which compiled code runs as Python. Asking for that imports dynamo."""
    if DYNAMO_MODULES[0] in sys.modules:
        return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]
    return nullcontext()


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return the tensor that this one is a view of, if it is one."""
    return tensor._base


def is_wrapped(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor is one of vmap's or grad's stand-ins, which have no memory."""
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Return the real tensor inside vmap's or grad's wrappers, with all its batch axes."""
    while is_wrapped(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def outside_transforms() -> AbstractContextManager[Any]:
    """Return a block with vmap and grad off, or even reading a plain tensor would use them."""
    return torch._C._DisableFuncTorch()


def mode_restorer() -> Callable[[], None]:
    """Return a function that ends every mode which is entered from now on."""
    dispatch, function = torch._C._len_torch_dispatch_stack, torch._C._len_torch_function_stack
    depths = dispatch(), function()

    def restore() -> None:
        while dispatch() > depths[0]:
            torch._C._pop_torch_dispatch_stack(None)
        while function() > depths[1]:
            torch._C._pop_torch_function_stack()

    return restore


@contextmanager
def cudnn_reading_as_without_tf32() -> Iterator[None]:
    """Have `cudnn.allow_tf32` read as False, and leave the switch itself as it is."""
    switch, real = vars(type(torch.backends.cudnn))["allow_tf32"], torch._C._get_cudnn_allow_tf32
    try:
        switch.getter = torch._C._get_cudnn_allow_tf32 = lambda: False
        yield
    finally:
        switch.getter = torch._C._get_cudnn_allow_tf32 = real


def storage_key(tensor: torch.Tensor) -> int:
    """Return a number that tensors share if they share their memory."""
    return int(tensor.untyped_storage()._cdata)


def storage_anchor(tensor: torch.Tensor) -> object:
    """Return a weak reference that keeps `storage_key` from being reused, but not the memory."""
    return StorageWeakRef(tensor.untyped_storage())


def storage_holders(tensor: torch.Tensor) -> int:
    return int(torch._C._storage_Use_Count(storage_key(tensor)))


def schema_of(func: Any) -> Any:
    """Return an op's declared arguments and effects, or None if it is no op of torch's."""
    return getattr(func, "_schema", None)


def has_compiled_parts(root: torch.nn.Module) -> bool:
    """Tell whether a module is compiled: wrapped, in place, or in a function that it holds."""
    return any(
        uncompiled(each) is not each
        or vars(each).get(COMPILED_CALL)
        or any(map(_is_compiled_function, [getattr(each, "forward", None), *vars(each).values()]))
        for each in root.modules()
    )


def _is_compiled_function(value: Any) -> bool:
    return callable(value) and hasattr(value, "_torchdynamo_orig_callable")


def uncompiled(module: Any) -> Any:
    """Return the module that `torch.compile` wrapped, or else this one."""
    return getattr(module, "_orig_mod", module)
