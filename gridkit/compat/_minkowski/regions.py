"""MinkowskiEngine's kernel regions, and the order of their offsets."""

import enum
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gridkit.compat._names import Explains, refuse
from gridkit.native import arguments
from gridkit.sparse import engine
from gridkit.sparse.engine import Offset, Window


class RegionType(enum.IntEnum):
    HYPER_CUBE = HYPERCUBE = 0
    HYPER_CROSS = HYPERCROSS = 1
    CUSTOM = 2
    HYBRID = 3


_KINDS = {RegionType.HYPER_CUBE: "cube", RegionType.HYPER_CROSS: "cross"}


def checked_dimension(where: str, dimension: Any) -> int:
    if dimension is None or dimension == -1:
        raise ValueError(f"{where}: expected the number of axes, found none.\nPass dimension=3.")
    return arguments.integer(where, "dimension", dimension, high=4)


def _steps(where: str, region: RegionType, size: Offset, axis_types: Any) -> list[Offset]:
    if region == RegionType.HYBRID:
        kinds = "hybrid" if axis_types is None else [_KINDS.get(k, str(k)) for k in axis_types]
        return engine.region_offsets(where, kinds, size)
    if axis_types is not None:
        raise ValueError(f"{where}: expected axis_types only with HYBRID, found {region.name}.")
    if region == RegionType.HYPER_CROSS:
        return engine.region_offsets(where, "cross", size)
    # The first axis is the fastest.
    return [step[::-1] for step in engine.region_offsets(where, "cube", size[::-1])]


class KernelGenerator(Explains):
    """`is_transpose` is the layer's to decide, as in MinkowskiEngine."""

    _LIBRARY = "MinkowskiEngine"

    def __init__(
        self,
        kernel_size: Any = -1,
        stride: Any = 1,
        dilation: Any = 1,
        is_transpose: bool = False,
        region_type: RegionType | int = RegionType.HYPER_CUBE,
        region_offsets: Tensor | None = None,
        expand_coordinates: bool = False,
        axis_types: Sequence[RegionType] | None = None,
        dimension: int | None = -1,
        *,
        _where: str = "KernelGenerator",
    ) -> None:
        if isinstance(is_transpose, RegionType):
            refuse(_where, "a region as the fourth argument", "Pass region_type by keyword.")
        self.region_type = RegionType(region_type)
        has_offsets = region_offsets is not None and len(region_offsets) > 0
        if self.region_type == RegionType.CUSTOM or has_offsets:
            refuse(_where, "a CUSTOM region", "Use gridkit.sparse.Conv3d(..., offsets=...).")
        self.dimension = axes = checked_dimension(_where, dimension)
        self.kernel_size = engine.sizes(_where, "kernel_size", kernel_size, axes)
        self.kernel_stride = self.stride = engine.sizes(_where, "stride", stride, axes)
        self.kernel_dilation = self.dilation = engine.sizes(_where, "dilation", dilation, axes)
        self.axis_types, self.expand_coordinates = axis_types, expand_coordinates
        self._steps = _steps(_where, self.region_type, tuple(self.kernel_size), axis_types)
        self.kernel_volume = len(self._steps)

    def __setattr__(self, name: str, value: Any) -> None:
        where, is_set = "KernelGenerator", name in vars(self)
        if is_set and name.removeprefix("kernel_") in ("stride", "dilation"):
            # In place, as both names share the list, and in 0.5 so do the layers.
            vars(self)[name][:] = engine.sizes(where, name, value, self.dimension)
        elif is_set and name in ("kernel_size", "region_type", "axis_types"):
            if name == "kernel_size":
                value = engine.sizes(where, name, value, self.dimension)
            if value != vars(self)[name]:
                refuse(where, f"changing {name}", "Make a new generator and a new layer.")
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        return (
            f"KernelGenerator(kernel_size={self.kernel_size}, kernel_stride={self.stride}, "
            f"kernel_dilation={self.dilation}, region_type={self.region_type.name}, "
            f"expand_coordinates={self.expand_coordinates}, dimension={self.dimension})"
        )

    @property
    def region_offsets(self) -> Tensor:
        """Those that it was given, which only a CUSTOM region has."""
        return torch.IntTensor()

    @property
    def requires_strided_coordinates(self) -> bool:
        """Despite its name, it tells that no axis has a stride."""
        return max(self.stride) == 1

    def get_kernel(self, tensor_stride: Any, is_transpose: bool) -> tuple[RegionType, Tensor, int]:
        """The region, offsets and volume that `kernel_map` takes for an input of that stride."""
        return convert_region_type(
            self.region_type,
            engine.sizes("get_kernel", "tensor_stride", tensor_stride, self.dimension, low=0),
            self.kernel_size,
            self.stride if is_transpose else 1,
            self.dilation,
            None,
            self.axis_types,
            self.dimension,
        )

    def _window(
        self, stride: Sequence[int], dilation: Sequence[int], pools: bool = False
    ) -> Window:
        """Pooling with a size equal to its stride takes whole cells, whatever the region."""
        if pools and list(stride) == self.kernel_size:
            # Reversed and back again, so that the first axis is the fastest.
            ranges = [range(size) for size in reversed(stride)]
            cell = [step[::-1] for step in itertools.product(*ranges)]
            return Window.of("KernelGenerator", cell, stride, [1] * self.dimension)
        return Window.of("KernelGenerator", self._steps, stride, dilation)


def custom_offsets(where: str, listed: Any, tensor_stride: Offset) -> Offset:
    """A CUSTOM region's offsets `[K, D]` count the finest level's cells. These count a level's."""
    arguments.tensor(where, "region_offset", listed)
    arguments.shaped(where, "region_offset", listed, "K", len(tensor_stride))
    offsets, cell = listed.cpu(), torch.tensor(tensor_stride, device="cpu").clamp(min=1)
    if len(offsets) == 0 or (offsets % cell).any():
        raise ValueError(
            f"{where}: expected a region_offset of one or more multiples of {list(tensor_stride)}, "
            f"found {offsets.tolist()}.\nCall get_kernel with the input's tensor_stride."
        )
    return tuple((offsets // cell).long().flatten().tolist())


def convert_to_int_list(arg: Any, dimension: int) -> list[int]:
    return list(arguments.integers("convert_to_int", "arg", arg, dimension, -(2**31), 2**31 - 1))


def convert_to_int_tensor(arg: Any, dimension: int) -> Tensor:
    return torch.tensor(convert_to_int_list(arg, dimension), dtype=torch.int32, device="cpu")


def get_kernel_volume(
    region_type: RegionType,
    kernel_size: Any,
    region_offset: Tensor | None,
    axis_types: Sequence[RegionType] | None,
    dimension: int,
) -> int:
    return KernelGenerator(
        kernel_size,
        region_type=region_type,
        region_offsets=region_offset,
        axis_types=axis_types,
        dimension=dimension,
        _where="get_kernel_volume",
    ).kernel_volume


def convert_region_type(
    region_type: RegionType,
    tensor_stride: Any,
    kernel_size: Any,
    up_stride: Any,
    dilation: Any,
    region_offset: Tensor | None,
    axis_types: Sequence[RegionType] | None,
    dimension: int,
    center: bool = True,
) -> tuple[RegionType, Tensor, int]:
    """A HYBRID region becomes a CUSTOM one, with its offsets in the finest level's units."""
    where = "convert_region_type"
    if not center:
        refuse(where, "center=False", "Use gridkit.sparse.Conv3d(..., offsets=...).")
    made = KernelGenerator(
        kernel_size,
        dilation=dilation,
        region_type=region_type,
        region_offsets=region_offset,
        axis_types=axis_types,
        dimension=dimension,
    )
    if made.region_type != RegionType.HYBRID:
        return made.region_type, torch.IntTensor(), made.kernel_volume
    coarse, up, gaps = (
        torch.as_tensor(n, device="cpu").int().expand(dimension)
        for n in (tensor_stride, up_stride, dilation)
    )
    if (coarse % up).any():
        raise ValueError(
            f"{where}: expected a tensor_stride that is a multiple of {up.tolist()}, found "
            f"{coarse.tolist()}.\nGive that of the transposed layer's input."
        )
    steps = torch.tensor(made._steps, dtype=torch.int32, device="cpu")
    offsets = steps * gaps * (coarse // up)
    return RegionType.CUSTOM, offsets, made.kernel_volume
