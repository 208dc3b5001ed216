"""Finds the first operator of a program whose result is wrong."""

import contextlib
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from gridkit.testing import _runs
from gridkit.testing._call import Call, is_plain
from gridkit.testing._where import users_line

# Their results are uninitialised or depend on the layout by design, or they act on the world.
_NOT_COMPARABLE = re.compile(
    r"aten::(.*empty.*|.*as_strided.*|resize.*|set_.*|_unsafe_view|is_.*|record_stream|_pin_memory)"
    r"|(c10d|_c10d_functional|profiler)::.*"
)


class CrossCheckError(AssertionError):
    """`operator` disagreed with itself at `location`. Its inputs are saved in `path`."""

    operator: str
    location: str
    path: Path


def _describe(x: Tensor) -> str:
    layout = f"shape {list(x.shape)}, strides {list(x.stride())}, offset {x.storage_offset()}"
    return f"{x.dtype} on {x.device}, {layout}"


def _as_given(original: Any, values: Any) -> Any:
    """The values from before the call, on the CPU and in the original's strides and offset."""
    if not isinstance(original, Tensor):
        return values
    sides = zip(original.shape, original.stride(), strict=True)
    span = original.storage_offset() + 1 + sum(max(0, n - 1) * step for n, step in sides)
    layout = original.shape, original.stride(), original.storage_offset()
    storage = values.new_zeros(span)
    if values.shape == original.shape:
        positions = torch.arange(int(span), device="cpu").as_strided(*layout)
        storage[positions] = values
    return storage.as_strided(*layout)


class _CrossCheck(TorchDispatchMode):
    def __init__(self, folder: str | os.PathLike[str] | None, tolerance: float | None) -> None:
        super().__init__()
        self._folder, self._tolerance = folder, tolerance
        self.checked = 0
        self.unchecked: Counter[str] = Counter()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, operator._schema.name
        inputs = _runs.tensors_in((args, kwargs))
        if operator.is_view or torch.Tag.inplace_view in operator.tags or not inputs:
            return operator(*args, **kwargs)
        random = torch.Tag.nondeterministic_seeded in operator.tags
        if random or _NOT_COMPARABLE.fullmatch(name) or not all(map(is_plain, inputs)):
            self.unchecked[name] += 1
            return operator(*args, **kwargs)

        call = Call(operator, args, kwargs)
        result = operator(*args, **kwargs)
        worst = call.disagreement(result, self._tolerance)
        if worst is None:
            self.unchecked[name] += 1
            return result
        self.checked += 1
        if worst:
            raise self._error(operator, worst, call.given, call.before)
        return result

    def _error(self, operator: Any, worst: str, given: Any, before: Any) -> CrossCheckError:
        if self._folder is not None:
            os.makedirs(self._folder, exist_ok=True)
        handle, path = tempfile.mkstemp(".pt", "cross-check-", self._folder)
        args, kwargs = pytree.tree_map(_as_given, given, before)
        tensors = _runs.tensors_in(given)
        devices = [str(x.device) for x in tensors]
        with os.fdopen(handle, "wb") as file:
            saved = {"operator": str(operator), "args": args, "kwargs": kwargs, "devices": devices}
            torch.save({"format": 1, **saved}, file)
        location = users_line()
        lines = [
            f"{operator} disagrees with itself on contiguous CPU copies: {worst}",
            f"at {location}",
            *(f"input {n}: {_describe(x)}" for n, x in enumerate(tensors)),
            f"Its inputs are saved in {path}",
        ]
        error = CrossCheckError("\n  ".join(lines))
        error.operator, error.location, error.path = str(operator), location, Path(path)
        return error


@contextlib.contextmanager
def cross_check(
    folder: str | os.PathLike[str] | None = None, *, tolerance: float | None = None
) -> Iterator[Any]:
    """Runs each operator again on contiguous CPU copies, and raises at the first that disagrees.

    Its inputs are saved in `folder`, or in the temporary one. The object that this yields counts
    the calls that were `checked`, and by name those that stayed `unchecked`.
    """
    with _CrossCheck(folder, tolerance) as mode:
        yield mode
