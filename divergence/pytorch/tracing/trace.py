"""Records a forward pass as a list of ops that can be run again, and keeps few of their results.

A dispatch mode sees every op, also in functional calls and scripted functions. Hooks give the
module, and a function mode gives the call as the user wrote it.
"""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.modules import module as hooks
from torch.overrides import TorchFunctionMode

from divergence import budgets
from divergence.errors import RunError
from divergence.numerics.dtypes import Array
from divergence.numerics.fingerprint import Fingerprint
from divergence.program.program import Call, Place, Program, Read
from divergence.progress import tracker
from divergence.pytorch import private, tree
from divergence.pytorch.backup import Backup, written
from divergence.pytorch.decisions.counts import is_size_query
from divergence.pytorch.decisions.numbers import WatchedNumber, plain
from divergence.pytorch.handles import held
from divergence.pytorch.indices import IndexCheck
from divergence.pytorch.module import Module
from divergence.pytorch.signature import Arguments
from divergence.pytorch.tensors import as_compared, as_exported, is_plain, is_scaled, to_numpy
from divergence.pytorch.tracing.counted import CountReads
from divergence.pytorch.tracing.frames import user_line
from divergence.pytorch.tracing.kept import KeptResults
from divergence.pytorch.tracing.ops import EagerOp, Geometry, Slot, flat, mapped, own_generators
from divergence.pytorch.tracing.program import EagerProgram
from divergence.pytorch.tracing.rerun import write_through_view
from divergence.pytorch.unchecked import check_call
from divergence.random_state import RandomStates, torch_generators
from divergence.safety import ignoring_warnings, users_code

_READS = ("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose")
_CONVERSIONS = ("item", "__int__", "__float__", "__bool__", "__index__")
_LOOPS = frozenset({"__iter__", "unbind"})
_DATA = frozenset({"tolist", "numpy", "__array__"})
_QUERIES = frozenset({"__get__", "dim", "is_contiguous"})
# An op that torch tags as random draws nothing if one of these arguments is False or zero.
_RANDOM_SWITCHES = ("train", "training", "dropout", "dropout_p", "p")
_TAGGED_BUT_FIXED = ("_nested_tensor_softmax_with_shape",)  # has the tag, and never draws


def trace(
    module: Module,
    call: Arguments,
    wanted: Sequence[str],
    *,
    fused: bool = False,
    keeps: bool = False,
    answers: Mapping[int, Any] | None = None,
    original: Program | None = None,
) -> EagerProgram:
    """Record one run, as a program that ends in the `wanted` outputs.

    Unless `fused`, attention layers take their plain path, whose ops an export also has. With
    `keeps`, the program has some of the results at hand.
    `answers` overrides, by position, what `item()` and `if tensor:` return. If those or the input
    are made up, `original` is the user's run: then each op is checked, and an endless loop ends.
    """
    again = partial(trace, module, call, wanted, fused=fused, answers=answers, original=original)
    with module.running(call, again) as (fresh, snapshot), ExitStack() as stack:
        recorder = _Recorder(module, fresh, snapshot.backup, answers or {}, original)
        recorder.kept = KeptResults() if keeps else None
        stack.enter_context(recorder.tracking_modules())
        stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        stack.enter_context(private.running_uncompiled())
        with ExitStack() as modes:
            if not fused:
                counted = CountReads(partial(recorder.read, is_count=True))
                modes.callback(counted.finish)
                modes.enter_context(_Calls(recorder, counted))
            modes.enter_context(recorder)
            with users_code():
                result = module.target(*fresh.args, **fresh.kwargs)
            leaves = {
                n: as_exported(v) if torch.is_tensor(v) else v
                for n, v in tree.output_leaves(result)
            }
        return recorder.finish(leaves, wanted)


def _draws(op: EagerOp) -> bool:
    """Tell whether an op draws random numbers with the arguments that it was given.

    Torch tags every op that can. Attention, RNNs and RReLU have the tag in eval mode too.
    """
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(op.func, "tags", ())
    if not is_tagged or op.op_type in _TAGGED_BUT_FIXED:
        return False
    return all(op.argument(name) != 0 for name in _RANDOM_SWITCHES)


@dataclass
class _Storage:
    """What is known of one block of memory."""

    anchor: object
    views: dict[Geometry, tuple[str, int]] = field(default_factory=dict)  # value, writes before it
    writes: list[tuple[str, Geometry]] = field(default_factory=list)
    constants: list[str] = field(default_factory=list)
    computed: bool = False


class _Recorder(private.DispatchMode):
    """Gives each state of each tensor a name of its own, so that in-place ops become pure ones."""

    def __init__(
        self,
        module: Module,
        call: Arguments,
        backup: Backup,
        answers: Mapping[int, Any],
        original: Program | None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._module, self._backup, self._answers = module, backup, answers
        self._original, self._check = original, IndexCheck(module.device)
        self._ops: list[EagerOp] = []
        self._fingerprints: dict[str, Fingerprint] = {}
        self._constants: dict[str, Any] = {}
        self._labels: dict[str, str] = {}
        self._storages: dict[int, _Storage] = {}
        self._opaque: dict[int, tuple[str, torch.Tensor]] = {}
        self._producers: dict[str, EagerOp] = {}
        self._reads: list[Read] = []
        self._of_parameters: set[str] = set()  # the values that are made from parameters alone
        self._stack: list[str] = []
        self._count = 0
        self._is_naming = False  # the ops that run meanwhile are our own
        self.call: Call | None = None
        self.kept: KeptResults | None = None
        self.reads_sizes = self.reads_data = False
        root = module.root
        self._owned = {
            (private.storage_key(tensor), Geometry.of(tensor)): name
            for name, tensor in [*root.named_parameters(), *root.named_buffers()]
            if is_plain(tensor)
        }
        self._parameters = {name for name, _ in root.named_parameters()}
        self._feeds = {}
        for path, leaf in call.leaves().items():
            if isinstance(leaf, torch.Tensor):
                self._feeds[path] = to_numpy(leaf.clone())
                self._define(leaf, path)

    @contextmanager
    def tracking_modules(self) -> Iterator[None]:
        """Track which submodule is running during this block.

        It uses global hooks, which leave the module's own alone and also fire for scripted modules.
        """
        names = {id(each): name for name, each in self._module.root.named_modules()}
        thread = threading.get_ident()

        def enter(each: Any, args: Any) -> None:
            if id(each) in names and threading.get_ident() == thread:
                self._stack.append(names[id(each)])

        def leave(each: Any, args: Any, result: Any) -> None:
            if id(each) in names and threading.get_ident() == thread and self._stack:
                self._stack.pop()

        with (
            hooks.register_module_forward_pre_hook(enter),
            hooks.register_module_forward_hook(leave, always_call=True),
            ignoring_warnings("Using `torch.compile.* global hooks"),
        ):
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_naming:
            with private.without_function_modes():
                return func(*args, **(kwargs or {}))
        tracker().check_time()
        kwargs, name = kwargs or {}, getattr(func, "overloadpacket", func).__name__
        if name == "cond":  # the branch that it takes is traced like any other code
            with private.without_function_modes():
                branch = args[1] if args[0] else args[2]
            with self:
                return branch(*args[3])
        with private.without_function_modes(), private.outside_transforms():
            template = mapped((args, kwargs), torch.Tensor, self._slot)
            targets = written(func, args, kwargs)
            changed = frozenset(self._slot(tensor).name for tensor in targets)
            self._check_if_made_up(func, args, kwargs)
            self._backup.before_op(func, args, kwargs)
            for tensor in targets:
                self._before_write(tensor)
            op = self._new_op(name, func, template, changed)
            op.is_random = _draws(op)
            is_custom = getattr(func, "namespace", "aten") != "aten"  # and so may draw untagged
            if op.is_random or is_custom:
                op.random_state = RandomStates(torch_generators())
                op.template = own_generators(template)
            result = func(*args, **kwargs)
            if is_custom and op.random_state:
                op.is_random |= op.random_state.have_moved
            is_read = isinstance(result, bool | int | float) and op.op_type in _READS
            if is_read and not self._is_of_parameters(op):  # which no input can change
                result = self.read(result)
            else:
                self._record(op, flat(result, torch.Tensor), targets)
        return result

    def read(self, value: Any, *, is_count: bool = False) -> Any:
        """Record a value that Python took from a tensor, and return it or its override."""
        value = self._answers.get(len(self._reads), value)
        explicit = self.call is not None and self.call.name in _CONVERSIONS
        self._reads.append(Read(len(self._ops), value, self._place(), explicit or is_count))
        return value

    def check_call_if_made_up(self, name: str, args: Any) -> None:
        if self._original is not None:
            check_call(name, args)

    def _check_if_made_up(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if self._original is not None:
            if budgets.seems_endless(len(self._ops), len(self._original.ops)):
                raise RunError("a loop does not seem to end")
            self._check.before_op(func, args, kwargs)

    def known(self, tensor: torch.Tensor) -> Slot:
        """Return a tensor's slot, without recording the ops that naming it runs.

        A flag does that, since turning all dispatch off would strip a tensor subclass of its type.
        """
        self._is_naming = True
        try:
            with private.without_function_modes(), private.outside_transforms():
                return self._slot(private.unwrapped(tensor))
        finally:
            self._is_naming = False

    def finish(self, leaves: Mapping[str, Any], wanted: Sequence[str]) -> EagerProgram:
        texts = {
            path: np.array(leaf, object) for path, leaf in leaves.items() if isinstance(leaf, str)
        }
        values = {path: leaves.get(path, math.nan) if path not in texts else 0 for path in wanted}
        tensors = {path: torch.as_tensor(value) for path, value in values.items()}
        outputs = [self._slot(tensors[path]).name for path in wanted]
        program = EagerProgram(self._ops, self._feeds, outputs, self._constants, self._fingerprints)
        program.returned = {
            path: self._returned(tensor) for path, tensor in tensors.items()
        } | texts
        program.labels, program.reads = self._labels, self._reads
        program.reads_sizes, program.arithmetic = self.reads_sizes, self._module.arithmetic
        program.reads_data = self.reads_data
        if self.kept and not self.reads_data:  # what is handed to numpy may be written to unseen
            program.kept = self.kept.handles()
        kinds = torch.jit.ScriptModule | torch.fx.GraphModule
        modules = self._module.root.named_modules()
        program.opaque = {name for name, each in modules if isinstance(each, kinds)}
        return program

    def _returned(self, tensor: torch.Tensor) -> Array:
        """Copy an output that this run did not make, such as a buffer that will be restored."""
        is_new = is_plain(tensor) and self._storage(tensor, computed=False).computed
        return np.asarray(to_numpy(tensor)) if is_new else np.array(to_numpy(tensor))

    def _new_op(self, kind: str, func: Any, template: Any, changed: frozenset[str]) -> EagerOp:
        inputs = tuple(dict.fromkeys(slot.name for slot in flat(template, Slot)))
        place = self._place()
        return EagerOp(
            len(self._ops), kind, inputs, (), func, template, changed, place, call=self.call
        )

    def _place(self) -> Place:
        return Place(self._stack[-1] if self._stack else "", user_line(trace.__code__))

    def _record(self, op: EagerOp, results: list[Any], targets: list[torch.Tensor]) -> None:
        if not results:
            return
        op.outputs = tuple(self._name() for _ in results)
        self._ops.append(op)
        if self._is_of_parameters(op) and not (op.is_random or targets):
            self._of_parameters.update(op.outputs)
        for name, tensor in zip(op.outputs, results, strict=True):
            self._producers[name] = op
            if self.kept and is_plain(tensor) and private.storage_key(tensor) not in self._storages:
                self.kept.offer(op.op_type, name, tensor)
            self._define(tensor, name, wrote=any(tensor is target for target in targets))

    def _is_of_parameters(self, op: EagerOp) -> bool:
        return bool(op.inputs) and self._of_parameters.issuperset(op.inputs)

    def _name(self) -> str:
        self._count += 1
        return f"%{self._count}"

    def _storage(self, tensor: torch.Tensor, *, computed: bool) -> _Storage:
        key = private.storage_key(tensor)
        if key not in self._storages:
            self._storages[key] = _Storage(private.storage_anchor(tensor), computed=computed)
        return self._storages[key]

    def _define(self, tensor: torch.Tensor, name: str, *, wrote: bool = False) -> None:
        if found := Fingerprint.of(held(as_compared(tensor))):
            self._fingerprints[name] = found
        if not is_plain(tensor):
            self._opaque[id(tensor)] = name, tensor
            return
        storage, geometry = self._storage(tensor, computed=True), Geometry.of(tensor)
        if wrote:
            storage.writes.append((name, geometry))
        storage.views[geometry] = name, len(storage.writes)

    def _slot(self, tensor: torch.Tensor) -> Slot:
        """Return the slot for a tensor's current contents, naming them first if they are new."""
        if not is_plain(tensor):
            if id(tensor) not in self._opaque:
                self._opaque[id(tensor)] = self._constant(tensor), tensor
            scaling = (
                (tensor.q_scale(), tensor.q_zero_point(), tensor.dtype)
                if is_scaled(tensor)
                else None
            )
            return Slot(self._opaque[id(tensor)][0], tensor.device, None, scaling)
        storage, geometry = self._storage(tensor, computed=False), Geometry.of(tensor)
        name, seen = storage.views.get(geometry, ("", 0))
        if not name and not storage.computed and not storage.writes:
            name = self._constant(tensor.detach())
            storage.views[geometry] = name, 0
            storage.constants.append(name)
            if label := self._owned.get((private.storage_key(tensor), geometry)):
                self._labels[name] = label
            if label in self._parameters:
                self._of_parameters.add(name)
        elif not name or seen < len(storage.writes):
            name = self._refresh(tensor, storage, geometry)
        return Slot(name, tensor.device, geometry)

    def _constant(self, tensor: torch.Tensor) -> str:
        name = self._name()
        self._constants[name] = tensor
        return name

    def _refresh(self, tensor: torch.Tensor, storage: _Storage, geometry: Geometry) -> str:
        """Record, as an op, that a tensor changed through another view of its memory."""
        base = geometry if geometry in storage.views else next(iter(storage.views))
        name, seen = storage.views[base]
        layers = [Slot(n, tensor.device, g) for n, g in [(name, base), *storage.writes[seen:]]]
        template: Any = ((layers, geometry), {})
        op = self._new_op(write_through_view.__name__, write_through_view, template, frozenset())
        if writer := self._producers.get(layers[-1].name):
            op.place, op.call = writer.place, writer.call
        self._record(op, [tensor], [])
        return op.outputs[0]

    def _before_write(self, tensor: torch.Tensor) -> None:
        storage = self._storage(tensor, computed=False)
        for name in storage.constants:
            self._constants[name] = self._constants[name].clone()
        storage.constants.clear()
        if self.kept:
            self.kept.before_write(tensor)


class _Calls(TorchFunctionMode):
    """Tells the recorder which torch function the ops that it sees belong to."""

    def __init__(self, recorder: _Recorder, counted: CountReads) -> None:
        super().__init__()
        self._recorder, self._counted = recorder, counted

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        recorder = self._recorder
        asks_for_size = is_size_query(func, name)
        recorder.reads_sizes |= name in _LOOPS or asks_for_size
        recorder.reads_data |= name in _DATA
        if asks_for_size:
            result = func(*args, **kwargs)
            return self._counted.sizes(name, flat((args, kwargs), torch.Tensor)[0], result)
        if name in _QUERIES:
            return func(*args, **kwargs)
        recorder.check_call_if_made_up(name, args)
        template = mapped((args, kwargs), torch.Tensor, recorder.known)
        recorder.call = call = Call(name, func, mapped(template, WatchedNumber, plain))
        try:
            result = func(*args, **kwargs)
        finally:
            recorder.call = None
        results = flat(result, torch.Tensor)
        call.results = tuple(recorder.known(tensor).name for tensor in results)
        self._counted.note_call(name, args, kwargs, results)
        return result
