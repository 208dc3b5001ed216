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

from gridkit.testing import _maps, _runs
from gridkit.testing._where import users_line

# Their results are uninitialised or depend on the layout by design, or they act on the world.
_NOT_COMPARABLE = re.compile(
    r"aten::(.*empty.*|.*as_strided.*|resize.*|set_.*|_unsafe_view|is_.*|record_stream|_pin_memory)"
    r"|(c10d|_c10d_functional|profiler)::.*"
)
# Only the first result is defined: the rest break ties, or are kept for the backward pass.
_FIRST_RESULT_ONLY = re.compile(
    r"aten::(sort|topk|kthvalue|mode|(nan)?median|max|min|cumm..|.*max_pool.*"
    r"|.*batch_norm(?!.*backward).*"
    r"|.*attention(?!.*backward).*|.*rnn(?!.*backward).*|log_sigmoid_forward"
    r"|_embedding_bag(_forward_only)?|_ctc_loss)"
)


class CrossCheckError(AssertionError):
    """`operator` disagreed with itself at `location`. Its inputs are saved in `path`."""

    operator: str
    location: str
    path: Path


def _copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return torch.device("cpu") if isinstance(value, torch.device) else value


def _is_plain(x: Tensor) -> bool:
    kind = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided
    return kind and not (x.is_meta or x.is_nested or x.is_quantized)


def _written(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    written = []
    for n, argument in enumerate(operator._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            written.append(args[n] if n < len(args) else kwargs.get(argument.name))
    return _runs.tensors_in(written)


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
        if random or _NOT_COMPARABLE.fullmatch(name) or not all(map(_is_plain, inputs)):
            self.unchecked[name] += 1
            return operator(*args, **kwargs)

        copies = pytree.tree_map(_copy, (args, kwargs))
        writes = operator._schema.is_mutable
        before = pytree.tree_map(_copy, copies) if writes else copies
        result = operator(*args, **kwargs)
        makes_map = _maps.is_made_on_a_gpu(name, inputs)
        cpu_args = _maps.without_packing(copies[0]) if makes_map else copies[0]
        try:
            again = operator(*cpu_args, **copies[1])
        except (RuntimeError, ValueError):  # It has no CPU kernel, or none for this dtype.
            self.unchecked[name] += 1
            return result
        self.checked += 1
        found, expected = _runs.tensors_in(result), _runs.tensors_in(again)
        if makes_map:
            found, expected = _maps.in_row_order(*found), _maps.in_row_order(*expected)
        elif _FIRST_RESULT_ONLY.fullmatch(name):
            found, expected = found[:1], expected[:1]
        elif writes and not found:
            found, expected = _written(operator, args, kwargs), _written(operator, *copies)
        if worst := self._disagreement(found, expected, _runs.tensors_in(before), name):
            raise self._error(operator, worst, (args, kwargs), before)
        return result

    def _disagreement(
        self, found: list[Tensor], expected: list[Tensor], inputs: list[Tensor], name: str
    ) -> str:
        for n, (ours, theirs) in enumerate(zip(found, expected, strict=False)):
            if not _is_plain(ours):
                continue
            tolerance = _runs.rounding_of(ours, *inputs)
            # cuDNN and cuBLAS may compute float32 in TF32.
            if ours.is_cuda and ours.dtype == torch.float32 and re.search("conv|mm", name):
                tolerance = max(tolerance, _runs.ROUNDING["float16"])
            tolerance = tolerance if self._tolerance is None else self._tolerance
            difference = _runs.beyond_rounding(f"result {n}", ours, theirs, tolerance)
            if not difference.ok and ours.shape == theirs.shape and ours.is_floating_point():
                # A sum that cancels is only as precise as its terms, of which the smallest count.
                sizes = [_runs.largest(x) for x in inputs if x.is_floating_point() and x.numel()]
                scale = min(filter(None, sizes), default=0.0)
                difference = _runs.beyond_rounding(f"result {n}", ours, theirs, tolerance, scale)
            if not difference.ok:
                return difference.worst
        return ""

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
