"""What convolution and pooling share: a window, and the sites that it leads to."""

import operator
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from gridkit.native import arguments
from gridkit.sparse import _checks, _regions
from gridkit.sparse._link import Link
from gridkit.sparse._module import Module
from gridkit.sparse._ops.levels import Rule
from gridkit.sparse._ops.sites import COORDINATE_LIMIT
from gridkit.sparse._regions import LIMIT, Offset, Region
from gridkit.sparse._sites import Sites
from gridkit.sparse._tensor import SparseTensor, check_sparse
from gridkit.sparse._window import Window

Sizes = int | Sequence[int]
Destination = tuple[Sites, tuple[Sites, ...]]  # The output's sites, and its earlier levels.

# Plain integers, which torch.compile can use as keys.
_FLOOR, _WINDOW, _GENERATE = map(int, Rule)


def _others(earlier: tuple[Sites, ...], stride: Offset) -> tuple[Sites, ...]:
    """Without the level of this stride, whose place a newer one takes."""
    return tuple(level for level in earlier if level.stride != stride)


def _relies_on_neighbours(offsets: Sequence[Offset], stride: Offset) -> bool:
    """Whether some place in a cell lies only in other cells' windows, whose sites may not exist."""
    return not {tuple(map(operator.mod, offset, stride)) for offset in offsets} <= set(offsets)


class SlidingLayer(Module):
    """The base of the layers that slide a window over the sites."""

    _GOES_UP: ClassVar[bool] = False
    kernel_size: Offset | None
    stride: Offset
    dilation: Offset
    padding: Offset | None
    # Whether its skips are meant. A pickled layer that lacks this was trained with them.
    _may_skip = True
    _would_skip = False

    def __init__(
        self,
        axes: int,
        kernel_size: Sizes | None,
        stride: Sizes,
        dilation: Sizes,
        region: Region,
        offsets: Any,
        padding: Sizes | None,
        may_skip: bool,
    ) -> None:
        super().__init__()
        self._may_skip = may_skip or offsets is not None
        name = type(self).__name__
        stride = arguments.integers(name, "stride", stride, axes, high=LIMIT)
        dilation = arguments.integers(name, "dilation", dilation, axes, high=LIMIT)
        by_size = kernel_size is not None and offsets is None
        by_offsets = offsets is not None and kernel_size is None and region == "cube"
        if not (by_size or by_offsets):
            raise ValueError(f"{name}: expected either kernel_size, with any region, or offsets.")
        if offsets is None:
            kernel_size = arguments.integers(name, "kernel_size", kernel_size, axes, high=LIMIT)
            steps = _regions.of_region(name, region, kernel_size)
        else:
            steps = _regions.of_list(name, offsets, axes)
        if padding is not None:
            padding = arguments.integers(name, "padding", padding, axes, 0, LIMIT)
        vars(self).update(kernel_size=kernel_size)
        self._set_window(steps, stride, dilation, padding)

    def _set_window(
        self, steps: Sequence[Offset], stride: Offset, dilation: Offset, padding: Offset | None
    ) -> None:
        """`steps` are the offsets before dilation and padding. An error changes nothing."""
        columns = list(zip(*steps, strict=True))
        start = None
        if padding is not None:  # So that each axis starts at -padding.
            axes = zip(columns, dilation, padding, strict=True)
            start = [-min(column) * gap - pad for column, gap, pad in axes]
        window = Window.of(type(self).__name__, steps, stride, dilation, start)
        columns = [window.offsets[axis :: len(stride)] for axis in range(len(stride))]
        rows: list[Offset] = list(zip(*columns, strict=True))
        would_skip = not self._may_skip and padding is None and _relies_on_neighbours(rows, stride)
        if would_skip and not self._GOES_UP:
            raise self._refusal(stride)
        # Python integers and no buffer: no .half() or division can make them anything else.
        self._offsets, self._mirror = window.offsets, window.mirror
        # How much further the window reaches forwards than backwards, which sets an output's shape.
        self._overhang = tuple(min(column) + max(column) for column in columns)
        self._would_skip = would_skip
        self._unstrided = all(step == 1 for step in stride)
        vars(self).update(stride=stride, dilation=dilation, padding=padding)

    def _refusal(self, stride: Offset) -> ValueError:
        if self._GOES_UP:
            harm, whole_cells = "leave some sites without any input", "padding=0"
            padding = tuple(-min(self._offsets[a :: len(stride)]) for a in range(len(stride)))
            centred = f"To undo a centred window with expand=True, pass padding={padding}. "
        else:
            harm, whole_cells = "never read some inputs", "expand=True, padding=0"
            centred = "Pass expand=True alone for a centred window that reads them all. "
        return ValueError(
            f"{type(self).__name__}: expected a window that covers its own cell, found "
            f"kernel_size={self.kernel_size} with stride={stride}, which reaches into other cells "
            f"and would {harm}.\n{centred}For windows that start at their cell, as in torch, pass "
            f"{whole_cells}. To keep this window and its skips, as a checkpoint that was trained "
            "with it needs, pass allow_skips=True."
        )

    def _steps(self) -> list[Offset]:
        """With padding, only their differences are known, and only those matter."""
        shifted = self.offsets + torch.tensor(self.padding or 0, device="cpu")
        return list(map(tuple, (shifted // torch.tensor(self.dilation, device="cpu")).tolist()))

    def __setattr__(self, name: str, value: Any) -> None:
        """The window follows its stride, dilation and padding, as in torch's layers."""
        if name not in ("kernel_size", "stride", "dilation", "padding"):
            super().__setattr__(name, value)
            return
        where, least = type(self).__name__, 0 if name == "padding" else 1
        if value is not None:
            value = arguments.integers(where, name, value, len(self.stride), least, LIMIT)
        if value == getattr(self, name):
            return
        if name == "kernel_size" or value is None:
            raise AttributeError(
                f"{where}: {name} cannot change from {getattr(self, name)} to {value}.\n"
                "Make a new layer."
            )
        if name == "padding":
            self._check_padding(value, getattr(self, "expand", True))
        window = {key: getattr(self, key) for key in ("stride", "dilation", "padding")}
        self._set_window(self._steps(), **window | {name: value})

    @property
    def offsets(self) -> Tensor:
        """`[K, D]` integers on the CPU, with the dilation and any padding in them."""
        return torch.tensor(self._offsets, device="cpu").view(-1, len(self.stride))

    def extra_repr(self) -> str:
        count = len(self._offsets) // len(self.stride)
        padding = "" if self.padding is None else f", padding={self.padding}"
        window = f"kernel_size={self.kernel_size}, offsets={count}"
        return f"{window}, stride={self.stride}, dilation={self.dilation}{padding}"

    def _for_axes(self, axes: int) -> str:
        return f"Use the layer for {axes} axes."

    def _check_axes(self, x: SparseTensor) -> None:
        name, axes = type(self).__name__, len(self.stride)
        check_sparse(name, x)
        if len(x._sites.stride) != axes:
            advice = self._for_axes(len(x.stride))
            if len(x.stride) == axes - 1:
                advice += " Or is the batch column missing? For one cloud, put zeros first."
            if (axes, len(x.stride)) == (3, 4):
                advice += f" {_checks.EXTRA_COLUMNS}"
            raise ValueError(
                f"{name}: expected coordinates with a batch index and {axes} axes, found "
                f"{len(x.stride) + 1} columns.\n{advice}"
            )

    def _link(self, fine: Sites, coarse: Sites) -> Link:
        return coarse.link(fine, self._offsets, self.stride, self._mirror)

    def _given(self, x: SparseTensor, target: SparseTensor, stride: Offset) -> Destination:
        name = type(self).__name__
        check_sparse(name, target)
        arguments.same_device(name, input=x._sites.coords, target=target._sites.coords)
        if target.stride != stride:
            raise ValueError(
                f"{name}: expected a target of stride {stride}, found {target.stride}."
            )
        return target._sites, target._earlier

    def _coarser(self, x: SparseTensor, target: SparseTensor | None, expand: bool) -> Destination:
        if self._unstrided and not expand and target is None:
            return x._sites, x._earlier
        stride = tuple(map(operator.mul, x.stride, self.stride))
        if target is not None:
            return self._given(x, target, stride)
        rule, offsets, shape = _FLOOR, (0,) * len(stride), x.shape
        if expand:
            rule, offsets = _WINDOW, self._offsets
        if shape is not None:
            overhang = self._overhang if expand else (0,) * len(stride)
            sides = zip(shape, overhang, self.stride, strict=True)
            shape = self._fitting(x, tuple((n - over - 1) // step + 1 for n, over, step in sides))
        earlier = x._earlier if self._unstrided else (*_others(x._earlier, x.stride), x._sites)
        return x._sites.reach(rule, offsets, self.stride, stride, shape), earlier

    def _finer(self, x: SparseTensor, target: SparseTensor | None, generative: bool) -> Destination:
        name = type(self).__name__
        if any(map(operator.mod, x.stride, self.stride)):
            raise ValueError(
                f"{name}: expected an input whose stride is a multiple of {self.stride}, found "
                f"{x.stride}.\nGive it the output of a layer of that stride. For a tensor "
                f"that you make yourself, pass SparseTensor(..., stride={self.stride}), and call "
                "the layer with a target or make it generative."
            )
        if self._would_skip and x._sites.windows != (self._offsets, self.stride):
            raise self._refusal(self.stride)
        stride = tuple(map(operator.floordiv, x.stride, self.stride))
        if target is not None:
            return self._given(x, target, stride)
        if generative:
            shape = x.shape
            if shape is not None:
                sides = zip(shape, self._overhang, self.stride, strict=True)
                shape = self._fitting(
                    x, tuple((n - 1) * step + over + 1 for n, over, step in sides)
                )
            generated = x._sites.reach(_GENERATE, self._offsets, self.stride, stride, shape)
            return generated, _others(x._earlier, stride)
        if self._unstrided:
            return x._sites, x._earlier
        for level in reversed(range(len(x._earlier))):
            if x._earlier[level].stride == stride:
                x._earlier[level].follow_changes()
                return x._earlier[level], x._earlier[:level]
        raise ValueError(
            f"{name}: expected an input that comes from a level of stride {stride}, found none.\n"
            "Pass that level as `target`, or make new sites with generative=True."
        )

    def _fitting(self, x: SparseTensor, shape: Offset) -> Offset:
        if any(side < 1 or side > COORDINATE_LIMIT for side in shape):
            raise ValueError(
                f"{type(self).__name__}: expected an output shape from 1 to 2^30, but the input's "
                f"{x.shape} gives {shape}.\nChange the shape, the kernel or the padding."
            )
        return shape

    def _check_padding(self, padding: Offset | None, expand: bool) -> None:
        if padding is not None and not expand:
            raise ValueError(
                f"{type(self).__name__}: padding has a meaning only with expand=True.\n"
                "Leave it out: an odd kernel is centred without it."
            )
