"""Takes arguments and results apart into the tensors on a GPU and a pickle of all the rest.

pickle looks into whatever a program may pass: containers, dataclasses, and every kind of sparse
tensor with its levels. These bytes never leave the process.
"""

import contextlib
import io
import pickle
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from gridkit.sparse._graphed.counts import Count

_KEPT_AS_THEY_ARE = (type, types.FunctionType, types.ModuleType, nn.Module)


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

    def unpack(self) -> Any:
        return _Unpickler(self).load()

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
        if isinstance(value, _KEPT_AS_THEY_ARE) and not is_helper:
            self.objects.append(value)
            return _part, ("object", len(self.objects) - 1)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, packed: Packed) -> None:
        super().__init__(io.BytesIO(packed.skeleton))
        self._answer = packed._answer

    def find_class(self, module: str, name: str) -> Any:
        is_part = (module, name) == (__name__, _part.__name__)
        return self._answer if is_part else super().find_class(module, name)


def pack(value: object) -> Packed:
    pickler = _Pickler(file := io.BytesIO())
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


def _dicts(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[dict[Any, Any]]:
    return [value for value in (*args, *kwargs.values()) if isinstance(value, dict)]


class _Outcome(NamedTuple):
    """Detectors put their results into the dict that they were given, and return that."""

    returned: object
    returned_dict: int | None  # Its place among those given, if it is one of them.
    changes: list[tuple[dict[Any, Any], list[Any]]]  # For each: what was set, and what removed.


def call(function: Callable[..., Any], given: Packed) -> Packed:
    """On a copy of the arguments, which shares their tensors."""
    with _for_inference():
        args, kwargs = given.unpack()
        dicts = _dicts(args, kwargs)
        before = list(map(dict, dicts))
        returned = function(*args, **kwargs)
        changes = []
        for old, new in zip(before, dicts, strict=True):
            put = {key: v for key, v in new.items() if key not in old or old[key] is not v}
            changes.append((put, [key for key in old if key not in new]))
        place = next((place for place, one in enumerate(dicts) if one is returned), None)
        return pack(_Outcome(returned if place is None else None, place, changes))


def deliver(result: Packed, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What the function returned in `call`. The caller's dicts change as their copies did."""
    outcome: _Outcome = result.unpack()
    dicts = _dicts(args, kwargs)
    for one, (put, removed) in zip(dicts, outcome.changes, strict=True):
        one.update(put)
        for key in removed:
            del one[key]
    return outcome.returned if outcome.returned_dict is None else dicts[outcome.returned_dict]
