"""Codes of sites along the Z curve or Hilbert's, with the batch index in the highest bits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gridkit.compat._flexgemm.inputs import check_coords, checked_shape
from gridkit.native import arguments
from gridkit.sparse import engine

_CURVES = ("z_order", "hilbert")


def _bits(where: str, shape: Sequence[int], mode: str) -> tuple[int, int]:
    """Those of one axis, and of a whole code."""
    if mode not in _CURVES:
        raise ValueError(f"{where}: expected a mode among {_CURVES}, found {mode!r}.")
    clouds, sides = checked_shape(where, shape)
    bits = (max(1, *sides) - 1).bit_length()
    total = 3 * bits + (max(1, clouds) - 1).bit_length()
    if total > 64:
        raise ValueError(
            f"{where}: expected a shape whose codes fit in 64 bits, found {list(shape)}, which "
            f"needs {total}.\nUse a smaller batch or larger voxels."
        )
    return bits, total


def _interleaved(axes: list[Tensor], bits: int) -> Tensor:
    """The first axis has the highest bit of each three."""
    code = torch.zeros_like(axes[0])
    for level in reversed(range(bits)):
        for values in axes:
            code = (code << 1) | ((values >> level) & 1)
    return code


def _separated(code: Tensor, bits: int) -> list[Tensor]:
    axes = [torch.zeros_like(code)] * 3
    for place in reversed(range(3 * bits)):
        axis = 2 - place % 3
        axes[axis] = (axes[axis] << 1) | ((code >> place) & 1)
    return axes


def _turned(axes: list[Tensor], bits: int, back: bool = False) -> list[Tensor]:
    """Orients each octant as Hilbert's curve does, by Skilling's method. Each step undoes itself.

    The turned axes, interleaved, are the Gray code of the place on the curve.
    """
    axes = list(axes)
    steps = [(level, axis) for level in reversed(range(1, bits)) for axis in range(3)]
    for level, axis in reversed(steps) if back else steps:
        lower = (1 << level) - 1
        mirrors = ((axes[axis] >> level) & 1).bool()
        swapped = torch.where(mirrors, 0, (axes[0] ^ axes[axis]) & lower)
        axes[axis] = axes[axis] ^ swapped
        axes[0] = axes[0] ^ torch.where(mirrors, lower, swapped)
    return axes


def places(coords: Tensor, bits: int, mode: str) -> Tensor:
    """Each site's place on the curve through its own cloud, in int64."""
    axes = list(coords[:, 1:].long().unbind(1))
    if mode == "z_order":
        return _interleaved(axes, bits)
    code = _interleaved(_turned(axes, bits), bits)
    for shift in (1, 2, 4, 8, 16, 32):  # From the Gray code to its number.
        code = code ^ (code >> shift)
    return code


def encode_seq(coords: Tensor, shape: Sequence[int], mode: str = "z_order") -> Tensor:
    """In int32 if they fit. As in FlexGEMM, the sign's bit is used too."""
    bits, total = _bits("encode_seq", shape, mode)
    check_coords("encode_seq", "coords", coords)
    cells = engine.checked_coords(coords, shape=[1 << bits] * 3, batch_size=shape[0])
    codes = (cells[:, 0].long() << 3 * bits) | places(cells, bits, mode)
    return codes.int() if total <= 32 else codes


def decode_seq(code: Tensor, shape: Sequence[int], mode: str = "z_order") -> Tensor:
    bits, total = _bits("decode_seq", shape, mode)
    arguments.tensor("decode_seq", "code", code)
    arguments.shaped("decode_seq", "code", code, "N")
    if code.dtype not in (torch.int32, torch.int64) or 8 * code.itemsize < total:
        raise TypeError(
            f"decode_seq: expected int32 or int64 codes of {total} bits, found {code.dtype}.\n"
            "Pass what encode_seq returned for this shape."
        )
    code = code.long()
    # A shift repeats the sign, which the mask removes.
    items = (code >> 3 * bits) & ((1 << total - 3 * bits) - 1)
    place = code & ((1 << 3 * bits) - 1)
    if mode == "z_order":
        axes = _separated(place, bits)
    else:
        axes = _turned(_separated(place ^ (place >> 1), bits), bits, back=True)
    return torch.stack([items, *axes], 1).int()
