"""A kept call as an operator on its tensors alone, which is what the trials of `check_op` take."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gridkit.base.difference import Difference
from gridkit.check.call import Pattern, strides_of
from gridkit.check.case import Case
from gridkit.testing import _layouts, _parcel, _runs
from gridkit.testing._layouts import Layout
from gridkit.testing._subject import Run, Subject


def as_given(case: Case, number: int) -> Layout:
    packed = case.parcel.tensors[number]
    return partial(_layouts.with_strides, strides=packed["strides"], start=packed["offset"])


def in_pattern(pattern: Pattern) -> Layout:
    return lambda x: _layouts.with_strides(x, strides_of(tuple(x.shape), pattern))


@dataclass
class Replay(Subject):
    case: Case = field(kw_only=True)
    pinned: set[int] = field(default_factory=set)  # Tensors that keep their odd layout.
    unsteady: frozenset[str] = frozenset()  # Results that differ between equal runs.

    @staticmethod
    def of(case: Case) -> "Replay":
        case.parcel.settle()
        tensors = list(map(_parcel.unpacked, case.parcel.tensors))
        # A backward pass that the program never runs may not exist, or be meant to.
        inputs = tensors if case.call.gradients else [x.detach() for x in tensors]
        replay = Replay(print, inputs, case=case)
        replay.op = replay._call
        unguarded = {each.number for each in case.call.arguments if not each.is_guarded}
        replay.pinned = set(replay.odd) - unguarded
        if case.call.is_on_gpu:
            replay.gpu = replay.device
            torch.cuda.set_device(replay.gpu)
        return replay

    @property
    def odd(self) -> list[int]:
        """The tensors that were not contiguous."""
        return [number for number, x in enumerate(self.inputs) if not x.is_contiguous()]

    @property
    def differentiated(self) -> list[int]:
        """The outputs that had a gradient in the program."""
        return sorted({number for number, _ in self.case.call.gradients})

    def _call(self, *given: Tensor) -> list[Tensor]:
        tensors = [
            as_given(self.case, n)(x) if n in self.pinned else x for n, x in enumerate(given)
        ]
        function, args, kwargs = self.case.parcel.with_tensors(tensors)
        with contextlib.ExitStack() as modes:
            for kind, dtype in self.case.call.autocast.items():
                modes.enter_context(torch.autocast(kind, getattr(torch, dtype)))
            result = (function.apply if hasattr(function, "_backward_cls") else function)(
                *args, **kwargs
            )
        for number in self.pinned:  # It may be an output.
            given[number].data.copy_(tensors[number].detach())
        outputs = _runs.outputs_in(result).values()
        return [x if n in self.differentiated else x.detach() for n, x in enumerate(outputs)]

    def written(self) -> tuple[int, ...]:
        """The tensors that it changes, which are outputs that are passed in."""
        before = self.detached_inputs()
        after = [as_given(self.case, n)(x) for n, x in enumerate(before)]
        self.protected(self.op)(*after)
        pairs = enumerate(zip(before, after, strict=True))
        return tuple(n for n, (a, b) in pairs if not ((a == b) | ((a != a) & (b != b))).all())

    def compare(self, found: Run, expected: Run, precision: Any = None) -> Iterator[Difference]:
        steady = {name: x for name, x in expected.items() if name not in self.unsteady}
        return super().compare(found, Run(steady, expected.noise), precision)
