"""Tuples, and the order of a kernel's offsets."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gridkit.native import arguments
from gridkit.sparse.engine import Integers, Offset, sizes

Size = int | Sequence[int] | Tensor
ONES = (1, 1, 1)


def make_ntuple(x: Any, ndim: int) -> tuple[Any, ...]:
    if hasattr(x, "tolist"):  # A tensor, an array or one of NumPy's numbers.
        x = x.reshape(-1).tolist() if x.ndim else x.item()
    values = (x,) * ndim if isinstance(x, int) else x
    if not isinstance(values, (list, tuple)) or len(values) != ndim:
        raise ValueError(f"make_ntuple: expected an integer or {ndim} values, found {x!r}.")
    return tuple(values)


def make_tensor(x: Sequence[Any], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    return torch.tensor(x, dtype=dtype, device=device)


def make_divisible(x: int, divisor: int) -> int:
    return -(-x // divisor) * divisor


def triple(where: str, name: str, value: Size, low: int = 1) -> Integers:
    return tuple(sizes(where, name, value, 3, low))


def times(left: Sequence[int], right: Sequence[int]) -> Integers:
    return tuple(a * b for a, b in zip(left, right, strict=True))


def centred(size: Integers) -> Integers:
    """Where a window starts: size 2 at 0, and sizes 3 and 4 at -1."""
    return tuple(-((side - 1) // 2) for side in size)


def offsets(size: Integers, start: Integers, spacing: Integers = ONES) -> list[Offset]:
    """In the order of the weight's rows: x is fastest if their number is odd, and else z."""
    xs, ys, zs = (
        [(first + n) * gap for n in range(side)]
        for side, first, gap in zip(size, start, spacing, strict=True)
    )
    if math.prod(size) % 2:
        return [(x, y, z) for z, y, x in itertools.product(zs, ys, xs)]
    return list(itertools.product(xs, ys, zs))


def flattened(window: Sequence[Offset]) -> Integers:
    return tuple(itertools.chain.from_iterable(window))


def get_kernel_offsets(
    size: Size, stride: Size = 1, dilation: Size = 1, device: torch.device | str = "cpu"
) -> Tensor:
    where = "get_kernel_offsets"
    sides = triple(where, "size", size)
    spacing = times(triple(where, "stride", stride), triple(where, "dilation", dilation))
    return torch.tensor(offsets(sides, centred(sides), spacing), dtype=torch.int32, device=device)


def check_integers(where: str, name: str, value: Tensor, *axes: int | str) -> None:
    """The shape is checked only if `axes` are given."""
    arguments.tensor(where, name, value)
    if value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        raise TypeError(
            f"{where}: expected {name} as integers, found {value.dtype}.\n"
            "Convert them with .floor().int()."
        )
    if axes:
        arguments.shaped(where, name, value, *axes)
