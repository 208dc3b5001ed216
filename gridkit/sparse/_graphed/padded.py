"""Runs a function on tensors with spare rows, so that its result is right or it is refused."""

import builtins
import contextlib
import gc
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from gridkit.sparse import _link
from gridkit.sparse._graphed import packing, refusals, rowwise
from gridkit.sparse._graphed.counts import Count, counted, is_asked_by_a_program, used_as_a_number
from gridkit.sparse._graphed.indexing import Indexing
from gridkit.sparse._graphed.learning import is_a_question
from gridkit.sparse._graphed.operators import IN_TRAINING, Operators
from gridkit.sparse._graphed.packing import Packed
from gridkit.sparse._graphed.reach import Trace
from gridkit.sparse._graphed.refusals import Refusal
from gridkit.sparse._graphed.rows import Ledger
from gridkit.sparse._holder import FeatureHolder

_OWN = refusals.GRIDKIT + "sparse/_graphed/"
# These may make rows on the CPU, to be copied to the GPU: the true rows get what they should.
_FILLS = "zeros", "ones", "full", "arange", "_to_copy"
_ON_THE_CPU = "a tensor with rows on the CPU", "Make it on the GPU, with device=."
_FROM_THE_CPU = "values from the CPU that change", "Pass them as a tensor on the GPU."
_FROM_DATA = torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor
_WAITS = torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _tensors_in(*values: object) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor)]


class Surroundings:
    """What a run reads that it did not make. A graph needs all of it to stay as it is."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tensors: dict[int, Tensor] = {}
        self.trace = Trace()
        self.is_rehearsed = self.is_in_a_programs_operator = False
        self._addresses: set[int] = set()
        self._constants: dict[object, Tensor] = {}
        self._padded: list[tuple[StorageWeakRef, str]] = []  # With the line that made each.

    def note_read(self, tensor: Tensor) -> None:
        if self.is_rehearsed and _address(tensor) not in self._addresses:
            raise Refusal("a tensor that an earlier call left behind", "Pass it as an argument.")
        self.tensors[id(tensor)] = tensor

    def note_padded(self, tensor: Tensor) -> None:
        if not self.is_rehearsed:
            self._padded.append((StorageWeakRef(tensor.untyped_storage()), refusals.current_line()))

    def end_rehearsal(self) -> None:
        """Once its result has been dropped, nothing should hold a tensor with spare rows."""
        gc.collect()
        self.is_rehearsed, self._addresses = True, set(map(_address, self.tensors.values()))
        for memory, line in reversed(self._padded):
            if not memory.expired():
                found = "a tensor with spare rows that a hook, a module or a list keeps"
                raise RuntimeError(*Refusal(found, "Return it instead.", line).args)

    def constant(self, values: Tensor) -> Tensor:
        """On the GPU. A graph cannot copy from the host, so the rehearsal has done that."""
        key = values.dtype, values.shape, repr(values.tolist())
        if key not in self._constants:
            if self.is_rehearsed:
                raise Refusal(*_FROM_THE_CPU)
            self._constants[key] = values.to(self.device)
        return self._constants[key]


class _Operators(TorchDispatchMode):
    """Sees every operator, after autocast and after torch has broken it into basic ones."""

    def __init__(self, ledger: Ledger, surroundings: Surroundings) -> None:
        super().__init__()
        self.ledger, self.surroundings = ledger, surroundings
        self.own, self.indexing = Operators(ledger), Indexing(ledger)
        self.made = {0}  # The addresses of the memory that this run has allocated.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.has_kernel_for_dispatch_key(_COMPOSITE) and op.namespace == "aten":
            with self:  # Only tensors from inference mode come here whole.
                return op.decompose(*args, **kwargs)
        on_gpu = [tensor for tensor in _tensors_in(args, kwargs) if tensor.is_cuda]
        for tensor in on_gpu:
            if _address(tensor) not in self.made:
                self.surroundings.note_read(tensor)
        self.surroundings.is_in_a_programs_operator = op.namespace not in ("aten", "gridkit")
        if op.namespace == "gridkit" and "sparse_" in op._schema.name and on_gpu:
            result = self.own.run(op, args)
        else:
            result = self._run_torchs(op, args, kwargs, bool(on_gpu))
        given = set(map(_address, on_gpu))
        for tensor in _tensors_in(result):
            if tensor.is_cuda and tensor.device != self.surroundings.device:
                raise Refusal(f"work on {tensor.device} as well as {self.surroundings.device}")
            if tensor.is_cuda and _address(tensor) not in given:
                self.made.add(_address(tensor))
                if self.ledger.row_axes(tensor):
                    self.surroundings.note_padded(tensor)
            elif tensor.is_cpu and torch.Tag.nondeterministic_seeded in op.tags and not on_gpu:
                raise Refusal(*_FROM_THE_CPU)
        return result

    def _refuse_lasting_changes(self, op: Any, name: str, given: rowwise.Named) -> None:
        """The function runs several times for one call, so it must leave nothing behind."""
        if "batch_norm" in name and (given.get("training") or "with_update" in name):
            raise Refusal(*IN_TRAINING)
        for argument in op._schema.arguments:
            if argument.alias_info is None or not argument.alias_info.is_write:
                continue
            for tensor in _tensors_in(given[argument.name]):
                if tensor.is_cuda and _address(tensor) not in self.made:
                    advice = "Call eval() on the model, and clone an argument before you change it."
                    raise Refusal("a change in place to an argument or a module's state", advice)
                if tensor.is_cuda and self.own.holds_sites(_address(tensor)):
                    raise Refusal("coordinates that are changed in place", "Make a new tensor.")

    def _run_torchs(self, op: Any, args: Any, kwargs: Any, reads_the_gpu: bool) -> Any:
        name = op._schema.name.removeprefix("aten::")
        name = name if name.endswith("__") else name.removesuffix("_")
        schema = op._schema.arguments
        given = {a.name: a.default_value for a in schema if a.has_default_value()}
        given |= {a.name: value for a, value in zip(schema, args, strict=False)} | kwargs
        self._refuse_lasting_changes(op, name, given)
        if name in ("_to_copy", "copy"):
            source = args[0] if name == "_to_copy" else args[1]
            to = (given["device"] or source.device) if name == "_to_copy" else args[0].device
            if source.is_cuda and to.type != "cuda":
                raise Refusal("a copy to the CPU, which waits for the GPU")
            if to.type == "cuda" and not source.is_cuda:
                source = self.surroundings.constant(source)
                return op(source, **kwargs) if name == "_to_copy" else op(args[0], source)
        if is_a_question(op._schema.name, args):
            return self._answer(*args)
        if reads_the_gpu and not name.startswith("_") and hasattr(self.indexing, name):
            return getattr(self.indexing, name)(op, given)
        if reads_the_gpu and (name == "_linalg_check_errors" or set(_WAITS) & set(op.tags)):
            raise Refusal(f"{name.lstrip('_')}, for which Python waits for a value from the GPU")
        leaves = pytree.tree_leaves((args, kwargs))
        sizes = [size for leaf in leaves if isinstance(leaf, Tensor) for size in leaf.shape]
        sizes += [abs(leaf) for leaf in leaves if isinstance(leaf, int) and abs(leaf) < 2**62]
        if not any(map(self.ledger.of_size, sizes)):
            return op(*args, **kwargs)
        on_cpu = [t for t in _tensors_in(args, kwargs) if not t.is_cuda and t.numel()]
        if name not in _FILLS and any(map(self.ledger.row_axes, on_cpu)):
            raise Refusal(*_ON_THE_CPU)
        result = rowwise.run(self.ledger, op, name, given, args, kwargs)
        for tensor in _tensors_in(result):
            if not tensor.is_cuda and tensor.numel():
                if name not in _FILLS:
                    raise Refusal(*_ON_THE_CPU)
                self.surroundings.note_padded(tensor)
        return result

    def _answer(self, one: Tensor, other: Tensor | None = None) -> bool:
        """Whether it is true, or equals `other`: the eager call's answer, which replays check."""
        if other is not None and one.shape != other.shape:
            raise Refusal("a comparison of tensors on different rows")
        answer: bool = self.ledger.next_answer()
        truth = one if other is None else one == other
        self.ledger.expect(self.ledger.filled(truth, True).all(), answer)
        return answer


class _Functions(TorchFunctionMode):
    """Sees what no operator shows: sizes that Python reads, and data that it hands to torch."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.ledger = ledger

    def _read(self, function: Any, tensor: Tensor, result: Any) -> Any:
        """What a program may see of a tensor with rows."""
        if function in (Tensor.data_ptr, Tensor.untyped_storage, Tensor.__dlpack__):
            raise Refusal("the address of a tensor with spare rows, as for a kernel of its own")
        if function is Tensor.stride:  # torch takes an empty axis for one of length 1.
            for rows in filter(None, map(self.ledger.of_size, tensor.shape)):
                self.ledger.expect_count(rows, bool)
        if isinstance(result, tuple) and all(type(size) is int for size in result):
            return type(result)(counted(self.ledger, size) for size in result)
        return counted(self.ledger, result) if type(result) is int else result

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        counts: list[Count] = []

        def padded(value: Any) -> Any:
            if isinstance(value, slice):
                return slice(*map(padded, (value.start, value.stop, value.step)))
            if type(value) in (list, tuple, torch.Size):
                return type(value)(map(padded, value))
            if isinstance(value, Count):
                counts.append(value)
                return value.padded
            return value

        is_indexing = function in (Tensor.__getitem__, Tensor.__setitem__)
        if is_indexing:
            _refuse_a_count_beyond_its_axis(args[0], args[1])
        args, kwargs = padded(tuple(args)), {k: padded(v) for k, v in (kwargs or {}).items()}
        if function in _FROM_DATA:
            return used_as_a_number() if counts else _through_the_cpu(function, args, kwargs)
        if is_indexing and args[0].is_cuda:
            args = args[0], _on_device(args[1], args[0].device), *args[2:]
        result = function(*args, **kwargs)
        if counts and not any(map(self.ledger.row_axes, _tensors_in(result, args[:1]))):
            used_as_a_number()
        is_of_rows = args and isinstance(args[0], Tensor) and self.ledger.row_axes(args[0])
        if is_of_rows and function in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            raise Refusal(*_ON_THE_CPU)  # No operator shows that these read it.
        if not is_of_rows or isinstance(result, Tensor) or not is_asked_by_a_program():
            return result
        return self._read(function, args[0], result)


def _refuse_a_count_beyond_its_axis(tensor: Tensor, index: Any) -> None:
    """torch drops a slice that ends beyond its axis, so no operator would show it."""
    parts = [part for part in (index if isinstance(index, tuple) else [index]) if part is not None]
    for at, part in enumerate(parts):
        axis = at - len(parts) if any(before is ... for before in parts[:at]) else at
        stop = part.stop if isinstance(part, slice) else None
        if isinstance(stop, Count) and stop.padded > tensor.shape[axis]:
            used_as_a_number()


def _through_the_cpu(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """torch would copy the data to the GPU where no mode sees it."""
    is_method = function is Tensor.new_tensor
    device = kwargs.get("device") or (args[0].device if is_method else torch.get_default_device())
    if any(tensor.is_cuda for tensor in _tensors_in(args[is_method:])):
        return function(*args, **kwargs)
    return function(*args, **kwargs | {"device": "cpu"}).to(device)


def _on_device(index: Any, device: torch.device) -> Any:
    """The same goes for an index such as `[:, [2, 1, 0]]`."""
    if isinstance(index, tuple):
        return tuple(_on_device(part, device) for part in index)
    is_list = isinstance(index, list) and index and all(isinstance(n, int) for n in index)
    if is_list or isinstance(index, np.ndarray) or (isinstance(index, Tensor) and index.dim()):
        return torch.as_tensor(index).to(device)
    return index


@contextlib.contextmanager
def _len_giving_counts() -> Iterator[None]:
    """Python's own `len` can return nothing but an int. Other threads get what it returns."""
    plain, thread = builtins.len, threading.get_ident()

    def length(value: Any, /) -> Any:
        has_rows = isinstance(value, Tensor | FeatureHolder) and hasattr(value, "__len__")
        is_ours = has_rows and threading.get_ident() == thread
        return value.__len__() if is_ours else plain(value)

    builtins.len = length
    try:
        yield
    finally:
        builtins.len = plain


def _is_between_operators() -> bool:
    return bool(torch._C._len_torch_dispatch_stack())  # A mode steps aside while it runs one.


@contextlib.contextmanager
def _watching_calls(surroundings: Surroundings) -> Iterator[None]:
    """Finds the code that runs, without a hook that would change how, and other extensions."""

    def watch(frame: FrameType, event: str, called: Any) -> None:
        if event == "call" and not frame.f_code.co_filename.startswith(_OWN):
            if _is_between_operators() or surroundings.is_in_a_programs_operator:
                surroundings.trace.note(frame)
        elif event == "c_call" and refusals.is_the_programs(frame) and _is_between_operators():
            record = type(getattr(called, "__self__", None)).__name__
            is_bound = record == "PyCapsule" or "pybind11" in record
            if is_bound and (called.__module__ or "").partition(".")[0] != "torch":
                raise Refusal(f"{called.__name__}, a compiled function that torch cannot see into")

    before, collects = sys.getprofile(), gc.isenabled()
    gc.disable()  # A collection runs callbacks and destructors, which are not the function's code.
    sys.setprofile(watch)
    try:
        yield
    finally:
        # cProfile's own hook is no function, and goes on with `enable`.
        sys.setprofile(before) if before is None or callable(before) else before.enable()
        if collects:
            gc.enable()


_one_at_a_time = threading.Lock()  # For `len`, and as a process has one capture at a time.


def run(
    function: Callable[..., Any], given: Packed, ledger: Ledger, surroundings: Surroundings
) -> Packed:
    _link.capture.is_private = True
    try:
        with (
            _one_at_a_time,
            _len_giving_counts(),
            _Functions(ledger),
            _Operators(ledger, surroundings),
            _watching_calls(surroundings),
        ):
            return packing.call(function, given)
    except Refusal as refusal:
        raise RuntimeError(*refusal.args) from None
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # It has just run without spare rows, so they are the cause.
        own = [
            at for at in traceback.walk_tb(error.__traceback__) if refusals.is_the_programs(at[0])
        ]
        advice = "Sizes that are equal only by chance differ in a graph. Derive one from the other."
        where = refusals.place(*own[-1]) if own else ""
        found = f"this error with spare rows: {error}"
        raise RuntimeError(*Refusal(found, advice, where).args) from error
    finally:
        _link.capture.is_private = False
