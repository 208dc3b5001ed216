"""Takes arguments and results apart into the tensors on a GPU and a pickle of all the rest.

pickle looks into whatever a program may pass: containers, dataclasses, and every kind of sparse
tensor with its levels. These bytes never leave the process.
"""

import contextlib
import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from gridkit.sparse._graphed import writes
from gridkit.sparse._graphed.counts import Count


def _part(kind: str, *details: Any) -> NoReturn:
    """Stands in the pickle for what was taken out. `Packed.unpack` answers in its place."""
    raise NotImplementedError


class Packed(NamedTuple):
    skeleton: bytes
    tensors: list[Tensor]
    objects: tuple[object, ...]
    counts: Sequence[int] = ()  # For results that hold numbers of rows.

    def signature(self) -> tuple[object, ...]:
        """All but the tensors' values and sizes."""
        kinds = [(tensor.dtype, tensor.dim(), tensor.get_device()) for tensor in self.tensors]
        return self.skeleton, self.objects, *kinds

    def unpack(self, arguments: object = None) -> Any:
        """A result needs the `arguments`, as it may hold parts of them."""
        return _Unpickler(self, arguments).load()

    def _answer(self, kind: str, *details: Any) -> Any:
        if kind == "on the host":
            values, dtype, shape = details
            return torch.tensor(values, dtype=dtype, device="cpu").view(shape)
        if kind == "count":
            return self.counts[details[0]] * details[1]
        return (self.tensors if kind == "tensor" else self.objects)[details[0]]


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Tensor] = []
        self.objects: list[object] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_cuda:
            self.tensors.append(value)
            return _part, ("tensor", len(self.tensors) - 1)
        if isinstance(value, Tensor):  # torch's own pickle of it would hold its address.
            return _part, ("on the host", value.tolist(), value.dtype, tuple(value.shape))
        if isinstance(value, Count):
            return _part, ("count", value.rows.number, value.factor)
        # pickle knows its own helpers by their names.
        is_helper = value is _part or getattr(value, "__module__", "") == "copyreg"
        if isinstance(value, writes.KEPT_AS_THEY_ARE) and not is_helper:
            self.objects.append(value)
            return _part, ("object", len(self.objects) - 1)
        return NotImplemented


class _ResultPickler(_Pickler):
    """Names a part of the arguments by its path, so that the caller gets their own object back."""

    def __init__(self, file: io.BytesIO, paths: dict[int, writes.Path]) -> None:
        super().__init__(file)
        self._paths = paths

    def persistent_id(self, value: Any) -> writes.Path | None:
        # A path is made of tuples, which would have paths in turn.
        return None if type(value) is tuple else self._paths.get(id(value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, packed: Packed, arguments: object) -> None:
        super().__init__(io.BytesIO(packed.skeleton))
        self._answer, self._arguments = packed._answer, arguments

    def persistent_load(self, path: writes.Path) -> Any:
        return writes.follow(self._arguments, path)

    def find_class(self, module: str, name: str) -> Any:
        is_part = (module, name) == (__name__, _part.__name__)
        return self._answer if is_part else super().find_class(module, name)


def pack(value: object, paths: dict[int, writes.Path] | None = None) -> Packed:
    file = io.BytesIO()
    pickler = _Pickler(file) if paths is None else _ResultPickler(file, paths)
    try:
        pickler.dump(value)
    except (TypeError, pickle.PicklingError) as error:
        raise TypeError(
            f"graphed: expected arguments and results that can be copied, found this: {error}.\n"
            "Pass and return tensors, sparse tensors, numbers and containers of them."
        ) from None
    return Packed(file.getvalue(), pickler.tensors, tuple(pickler.objects))


@contextlib.contextmanager
def _for_inference() -> Iterator[None]:
    """Inference mode hides what torch's operators consist of. A cached cast would go stale."""
    caches = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        torch.set_autocast_cache_enabled(caches)


def call(function: Callable[..., Any], given: Packed) -> Packed:
    """On a copy of the arguments, which shares their tensors."""
    with _for_inference():
        args, kwargs = given.unpack()
        before = writes.Before(args, kwargs)
        returned = function(*args, **kwargs)
        return pack((returned, list(before.writes())), before.paths)


def deliver(result: Packed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What the function returned in `call`. The caller's arguments change as their copies did."""
    returned, changes = result.unpack((args, kwargs))
    for write in changes:
        write.apply()
    return returned
