"""The offsets and the stride with which a layer reads its input."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from gridkit.native import arguments
from gridkit.sparse._link import Link
from gridkit.sparse._regions import LIMIT, Offset, mirror_of
from gridkit.sparse._sites import Sites


@dataclass(frozen=True)
class Window:
    """`fine = coarse * stride + offset`, with the offsets in the order of the weight's rows."""

    offsets: Offset  # Flattened: all axes of the first offset, then those of the second.
    stride: Offset
    mirror: Offset  # At stride 1, the row of each offset's opposite. Empty if one has none.

    @staticmethod
    def of(
        where: str,
        steps: Sequence[Offset],
        stride: Sequence[int],
        dilation: Sequence[int],
        start: Sequence[int] | None = None,
    ) -> "Window":
        """The window whose offsets are `start + step * dilation`, one for each of `steps`."""
        # The drop-ins' lists may have been changed in place since they were checked.
        stride = sizes(where, "stride", stride, len(steps[0]))
        dilation = sizes(where, "dilation", dilation, len(stride))
        start = start or [0] * len(stride)
        offsets = []
        for step in steps:
            axes = zip(start, step, dilation, strict=True)
            offsets.append(tuple(first + n * gap for first, n, gap in axes))
        mirror = mirror_of(offsets) if max(stride) == 1 else ()
        return Window(_flattened(where, offsets), tuple(stride), mirror)

    @property
    def volume(self) -> int:
        return len(self.offsets) // len(self.stride)

    def link(self, fine: Sites, coarse: Sites) -> Link:
        return coarse.link(fine, self.offsets, self.stride, self.mirror)


def _flattened(where: str, offsets: Sequence[Offset]) -> Offset:
    """The offsets one after another, each checked against the limit."""
    numbers = tuple(itertools.chain.from_iterable(offsets))
    for extreme in (max(numbers), min(numbers)):
        arguments.integer(where, "an offset", extreme, -LIMIT, LIMIT)
    return numbers


def sizes(where: str, name: str, value: object, axes: int, low: int = 1) -> list[int]:
    """An argument such as a kernel size or a stride, checked and with a value for each axis."""
    return list(arguments.integers(where, name, value, axes, low, LIMIT))
