"""Compares one call of an operator with the same call on contiguous CPU copies."""

import contextlib
import re
import threading
import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from gridkit.testing import _counterparts, _defined, _maps, _rounding, _runs
from gridkit.testing._rounding import Allowance, Noise, Nudge
from gridkit.testing._runs import Results

_POISONING = threading.RLock()  # It changes a global setting, and each GPU has an autograd thread.


def _copies(arguments: Any, change: Nudge = lambda x: x) -> Any:
    """Contiguous and on the CPU. A tensor that is given twice stays one tensor."""
    made: dict[int, Tensor] = {}

    def copy(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return torch.device("cpu") if isinstance(value, torch.device) else value
        if id(value) not in made:
            plain = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            made[id(value)] = change(plain)
        return made[id(value)]

    return pytree.tree_map(copy, arguments)


def is_plain(x: Tensor) -> bool:
    kind = type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided
    return kind and not (x.is_meta or x.is_nested or x.is_quantized)


def _by_name(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    schema = operator._schema.arguments
    defaults = {a.name: a.default_value for a in schema if a.has_default_value()}
    return defaults | {a.name: value for a, value in zip(schema, args, strict=False)} | kwargs


def _same_bits(ours: Tensor, theirs: Tensor) -> bool:
    """The usual case, and quick. As bytes, because torch.equal lacks some dtypes."""
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return False
    first, second = (
        _copies(x).as_strided([x.numel()], [1]).view(torch.uint8) for x in (ours, theirs)
    )
    return torch.equal(first, second)


def _memory(x: Tensor) -> int:
    return int(x.untyped_storage()._cdata)


@contextlib.contextmanager
def _new_memory_as_nan() -> Iterator[None]:
    """Or two runs that leave an element unwritten could both find the same bytes in it."""
    with _POISONING, _runs.deterministic(warn_only=True), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def is_random(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Attention and RNNs are only with dropout, though torch tags them whatever its rate."""
    named = _by_name(operator, args, kwargs)
    if _counterparts.of(operator._schema.name):
        return bool(named.get("dropout_p") or (named.get("dropout") and named.get("train")))
    return torch.Tag.nondeterministic_seeded in operator.tags


class Call:
    """Made before the operator runs, as it keeps the values that the arguments have then."""

    def __init__(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.operator, self.name = operator, operator._schema.name
        self.given, self.before = (args, kwargs), _copies((args, kwargs))
        self.inputs = _runs.tensors_in(self.given)
        self.is_torchs = self.name.startswith("aten::")
        self.on_gpu = any(x.device.type != "cpu" for x in self.inputs)
        self._makes_map = _maps.is_made_on_a_gpu(self.name, self.inputs)

    def _arguments_to_compare(self, result: Any) -> list[int]:
        """All, as many extensions write to arguments without declaring it.

        Left out are those that are returned, and those that change as views of a written one.
        """
        named = _by_name(self.operator, *self.given)
        schema = self.operator._schema.arguments
        declared = [named.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
        written = _runs.tensors_in(declared)
        returned = {id(x) for x in _runs.tensors_in(result)}
        returned.add(id(named.get("reserve")))  # cuDNN's workspace, which its RNNs write to.
        numbers = []
        for n, x in enumerate(self.inputs):
            is_written = any(x is other for other in written)
            is_view = not is_written and any(_memory(x) == _memory(other) for other in written)
            if not is_view and id(x) not in returned:
                numbers.append(n)
        return numbers

    def _outcome(self, result: Any, arguments: Any, before: Any, compared: list[int]) -> Results:
        """What every right run has in common: its results, and its arguments afterwards."""
        results = list(_runs.outputs_in(result).values())
        if self._makes_map:
            results = _maps.in_row_order(*results)
        elif rule := _defined.rule_for(self.name, self.on_gpu):
            results = rule(_by_name(self.operator, *before), _copies(results))
        tensors = _runs.tensors_in(arguments)
        outcome = {f"result {n}": x for n, x in enumerate(results) if is_plain(x)}
        return outcome | {f"input {n} afterwards": tensors[n] for n in compared}

    def _on_copies(self, nudge: Nudge = lambda x: x) -> tuple[Any, Any]:
        args, kwargs = copies = _copies(self.before, nudge)
        with contextlib.nullcontext() if self.is_torchs else _new_memory_as_nan():
            args = _maps.without_packing(self.name, args) if self._makes_map else args
            if counterpart := _counterparts.of(self.name):
                named = _by_name(self.operator, args, kwargs)
                return counterpart(SimpleNamespace(**named)), copies
            return self.operator(*args, **kwargs), copies

    def disagreement(self, result: Any, tolerance: float | None) -> str | None:
        """In words, or "" if there is none. None if the copies were refused."""
        try:
            repeated = self._on_copies()
        except (RuntimeError, ValueError, TypeError, AssertionError):
            return None  # It has no CPU kernel, or none for this dtype.
        compared = self._arguments_to_compare(result)
        found = self._outcome(result, self.given, self.before, compared)
        expected = self._outcome(*repeated, self.before, compared)

        def again(nudge: Nudge) -> Results:
            return self._outcome(*self._on_copies(nudge), _copies(self.before, nudge), compared)

        # Torch's own kernels for a GPU leave out, add or widen what only the backward pass reads.
        same_form = not (self.is_torchs and self.on_gpu)
        if not self.is_torchs and found.keys() != expected.keys():
            return f"it has the outputs {list(found)}, not {list(expected)}"
        noise = Noise(expected, again)
        for name in filter(expected.__contains__, found):
            ours, theirs = found[name], expected[name]
            if same_form and ours.dtype != theirs.dtype:
                return f"{name} is {ours.dtype}, not {theirs.dtype}"
            if _same_bits(ours, theirs):
                continue
            allowance = Allowance(self._precision(ours), tolerance)
            difference = _rounding.difference(name, ours, theirs, allowance, noise)
            if not difference.ok:
                return difference.worst
        return ""

    def _precision(self, result: Tensor) -> str:
        precision = _rounding.least_precise(result, *self.inputs)
        # cuDNN and cuBLAS may compute float32 in TF32, which has float16's digits.
        if self.on_gpu and precision == "float32" and re.search("conv|mm|rnn|attention", self.name):
            return "tf32"
        return precision
