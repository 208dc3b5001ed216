"""The same values, laid out differently in memory."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

Layout = Callable[[Tensor], Tensor]
Layouts = Layout | Mapping[int, Layout]  # For all tensors, or by number. The rest are contiguous.


def contiguous(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def permuted(tensor: Tensor) -> Tensor:
    axes = list(reversed(range(tensor.dim())))
    return contiguous(tensor.permute(axes)).permute(axes)


def sliced(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(*tensor.shape, 2)[..., 0].copy_(tensor)


def padded(tensor: Tensor) -> Tensor:
    """Dense rows with a gap after each, as some of a wider tensor's columns are."""
    if tensor.dim() < 2:
        return contiguous(tensor)
    *rows, width = tensor.shape
    return tensor.new_zeros(*rows, width + 3)[..., :width].copy_(tensor)


def offset(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def channels_last(tensor: Tensor) -> Tensor:
    if tensor.dim() <= 2:
        return contiguous(tensor)
    return contiguous(tensor.movedim(1, -1)).movedim(-1, 1)


def strided(tensor: Tensor) -> Tensor:
    """Permuted, sliced and offset at once."""
    axes = list(reversed(range(tensor.dim())))
    storage = tensor.new_zeros(*tensor.permute(axes).shape, 2)
    return storage[..., 1].permute(axes).copy_(tensor)


def expanded(tensor: Tensor) -> Tensor:
    """This one changes the values: every item becomes the first. Indices are left as they are."""
    if tensor.dim() == 0 or not tensor.is_floating_point():
        return contiguous(tensor)
    # The whole storage stays, so that a kernel that ignores strides reads wrong values and lives.
    return contiguous(tensor)[:1].expand_as(tensor)


def repeated(tensor: Tensor) -> Tensor:
    """The values of `expanded`, contiguous."""
    return contiguous(expanded(tensor))


def with_strides(tensor: Tensor, strides: Sequence[int], start: int = 0) -> Tensor:
    """Along a stride of 0, every item becomes the first.

    The storage has room for a kernel that ignores the strides, so that it reads zeros and lives.
    """
    sides = list(zip(tensor.shape, strides, strict=True))
    span = 1 + sum(max(0, size - 1) * step for size, step in sides)
    laid_out = tensor.new_zeros(start + max(span, tensor.numel()))
    distinct = tuple(slice(None) if step else slice(1) for _, step in sides)
    laid_out.as_strided(tensor.shape, strides, start)[distinct].copy_(tensor[distinct])
    return laid_out.as_strided(tensor.shape, strides, start)


def in_turn(layouts: Layouts) -> Layout:
    """For one run, whose tensors it must be given in their order."""
    if callable(layouts):
        return layouts
    numbers = itertools.count()
    return lambda tensor: layouts.get(next(numbers), contiguous)(tensor)


# Each with the contiguous layout that has the same values.
LAYOUTS: tuple[tuple[Layout, Layout], ...] = (
    (permuted, contiguous),
    (sliced, contiguous),
    (padded, contiguous),
    (offset, contiguous),
    (channels_last, contiguous),
    (expanded, repeated),
)
