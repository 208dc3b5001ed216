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

from gridkit.testing import _layouts, _runs
from gridkit.testing._call import Call, is_plain, is_random
from gridkit.testing._where import users_line

# Their results are uninitialised or depend on the layout by design, or they act on the world.
_NOT_COMPARABLE = re.compile(
    r"aten::(.*empty.*|.*as_strided.*|resize.*|set_.*|_unsafe_view|is_.*|record_stream|_pin_memory)"
    r"|aten::(_cudnn_rnn_flatten_weight|_use_cudnn_.*)"
    r"|(c10d|_c10d_functional|profiler)::.*"
)


class CrossCheckError(AssertionError):
    """An operator disagreed with itself under `cross_check`.

    The text has the worst element, and each input's dtype, device, shape and strides.

    Attributes:
        operator: Its name.
        location: Your line.
        path: A file for `torch.load`. It holds a dictionary with `format` (1), `operator`,
            `devices`, and `args` and `kwargs` on the CPU, with the values from before the call in
            their original strides.

    Examples:
        >>> try:
        ...     with gridkit.testing.cross_check():
        ...         y = torch.ones(3).cumsum(0)
        ... except gridkit.testing.CrossCheckError as error:
        ...     inputs = torch.load(error.path)["args"]
    """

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
    if values.shape != original.shape:  # The operator has resized it.
        values = values.new_zeros(original.shape)
    return _layouts.with_strides(values, original.stride(), int(original.storage_offset()))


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
        random = is_random(operator, args, kwargs)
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

    Every output is compared, and every argument after the call, whether or not the schema says that
    it is written. The second run of an operator that is not torch's finds NaN in new memory.

    - Float32 convolutions, products and RNNs on a GPU get float16's tolerance, for TF32.
    - The maps of `gridkit.sparse` are compared by the pairs of rows that they hold.
    - cuDNN's operators and fused attention are compared with their counterparts on the CPU.
    - Where torch may rightly answer in several ways, what the answers share is compared: the values
      that the indices of `sort` or max pooling point at, the product of a matrix's factors, and the
      elements that a scatter writes once.
    - Random and uninitialised results, torch's sparse layouts, operators with no CPU kernel, and
      what is only kept for the backward pass are not compared.
    - An extension that bypasses the dispatcher is not seen. One that is registered with it runs
      twice, and up to 18 more times to measure its noise.

    Args:
        folder: Where a failure's inputs are saved, by default in the temporary folder.
        tolerance: As in `check_op`.

    Yields:
        An object that counts the calls that were `checked`, and by name those that stayed
        `unchecked`.

    Raises:
        CrossCheckError: An operator disagreed with itself.

    Examples:
        >>> x = torch.randn(3, 4)
        >>> with gridkit.testing.cross_check() as counts:
        ...     y = torch.cat([x.T, x.T])
        >>> counts.checked > 0
        True
    """
    with _CrossCheck(folder, tolerance) as mode:
        yield mode
