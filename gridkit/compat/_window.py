"""A layer's offsets in the form that `Sites` takes."""

from collections.abc import Sequence
from dataclasses import dataclass

from gridkit.native import arguments
from gridkit.sparse._regions import LIMIT, Offset, mirror_of
from gridkit.sparse._sites import Link, Sites


@dataclass(frozen=True)
class Window:
    """`fine = coarse * stride + offset`, with the offsets in the order of the weight's rows."""

    offsets: Offset
    stride: Offset
    mirror: Offset

    @staticmethod
    def of(
        where: str,
        steps: Sequence[Offset],
        stride: Sequence[int],
        dilation: Sequence[int],
        start: Sequence[int] | None = None,
    ) -> "Window":
        start = start or [0] * len(stride)
        rows = [
            tuple(first + n * gap for n, gap, first in zip(step, dilation, start, strict=True))
            for step in steps
        ]
        flat = tuple(
            arguments.integer(where, "an offset", n, -LIMIT, LIMIT) for r in rows for n in r
        )
        return Window(flat, tuple(stride), mirror_of(rows) if max(stride) == 1 else ())

    @property
    def volume(self) -> int:
        return len(self.offsets) // len(self.stride)

    def link(self, fine: Sites, coarse: Sites) -> Link:
        return coarse.link(fine, self.offsets, self.stride, self.mirror)


def sizes(where: str, name: str, value: object, axes: int, low: int = 1) -> list[int]:
    return list(arguments.integers(where, name, value, axes, low, LIMIT))
