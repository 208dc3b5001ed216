"""The coordinate manager, which names the sets of sites that its tensors share."""

import enum
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gridkit.compat import _settings
from gridkit.compat._minkowski.regions import KernelGenerator, RegionType, checked_dimension
from gridkit.compat._names import Explains, refuse
from gridkit.native import arguments, streams
from gridkit.sparse import engine
from gridkit.sparse.engine import Integers, Rule, Sites, Window

_NAME = "CoordinateManager"


@dataclass(frozen=True)
class CoordinateMapKey(Explains):
    _LIBRARY = "MinkowskiEngine"

    _stride: Integers
    _name: str = ""

    def __post_init__(self) -> None:
        if isinstance(self._stride, int):
            refuse("CoordinateMapKey", "a key that is not yet set", "Take one from insert_and_map.")
        object.__setattr__(self, "_stride", tuple(map(int, self._stride)))

    def get_tensor_stride(self) -> list[int]:
        return list(self._stride)

    def get_key(self) -> tuple[list[int], str]:
        return list(self._stride), self._name

    def get_coordinate_size(self) -> int:
        return len(self._stride) + 1

    def is_key_set(self) -> bool:
        return True


def floored(where: str, coordinates: Tensor) -> Tensor:
    arguments.tensor(where, "coordinates", coordinates)
    if not coordinates.is_floating_point():
        return coordinates
    distances = coordinates.detach().abs()
    if not (distances <= engine.resolved_cells(coordinates.dtype)).all():
        if not (distances < 2**31).all():
            raise ValueError(
                f"{where}: expected finite coordinates within int32, found "
                f"{coordinates[~(distances < 2**31)][0].item()}.\nDrop such points."
            )
        if coordinates.dtype != torch.float64:
            engine.warn_of_rounding(where, coordinates.dtype)
    return coordinates.detach().floor().int()


def _scale(stride: Integers, like: Tensor) -> Tensor:
    """The origin's stride is 0."""
    return engine.integers([1, *(max(step, 1) for step in stride)], like)


class CoordinateManager(Explains):
    """Its other arguments choose MinkowskiEngine's hash tables, and cannot change a result."""

    _LIBRARY = "MinkowskiEngine"

    def __init__(
        self,
        D: int = 0,
        num_threads: int = -1,
        coordinate_map_type: object = None,
        allocator_type: object = None,
        minkowski_algorithm: object = None,
    ) -> None:
        self.D = checked_dimension(_NAME, D)
        # On each device where they were needed: in 0.4, a tensor moves and its manager does not.
        self._maps: dict[CoordinateMapKey, dict[torch.device, Sites]] = {}
        self._fields: dict[CoordinateMapKey, Tensor] = {}
        self._given: list[Tensor] = []  # Coordinates whose clouds the origin may still lack.
        self._origin: CoordinateMapKey | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Without the maps, which hold weak references."""
        cells = {key: self._sites(key).coords for key in self._maps}
        for kept in (*self._fields.values(), *self._given):
            streams.acquire(kept)
        return vars(self) | {"_maps": cells}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _maps={})
        for kept in (*self._fields.values(), *self._given):
            streams.publish(kept)
        for key, cells in state["_maps"].items():
            self._maps[key] = {cells.device: engine.new_sites(cells, key._stride)}

    def _sites(self, key: CoordinateMapKey, device: torch.device | None = None) -> Sites:
        copies = self._maps.get(key) if isinstance(key, CoordinateMapKey) else None
        if copies is None:
            raise ValueError(
                f"{_NAME}: expected one of its own keys, found {key!r}.\n"
                "Take the key and the manager from the same tensor."
            )
        if device is None:
            return next(iter(copies.values()))
        if device not in copies:
            first = self._sites(key)
            cells = engine.cacheable(first.coords.to)(device)
            copies[device] = engine.new_sites(cells, first.stride)
        return copies[device]

    def _add(self, sites: Sites, name: str = "") -> CoordinateMapKey:
        key = CoordinateMapKey(sites.stride, name)
        if key in self._maps:
            key = CoordinateMapKey(sites.stride, f"{name}-{len(self._maps)}")
        self._maps[key] = {sites.coords.device: sites}
        return key

    def _add_cells(
        self, cells: Tensor, stride: Integers, name: str = ""
    ) -> tuple[CoordinateMapKey, Tensor, Tensor]:
        """The key, each site's first row, and each row's site."""
        cells = engine.checked_coords(cells)
        coords, rows, firsts = engine.distinct(cells)
        self._given.append(coords)
        return self._add(engine.new_sites(coords, stride), name), firsts, rows

    def _check_axes(self, where: str, coordinates: Tensor) -> None:
        if engine.check_coords(where, "coordinates", coordinates) != self.D:
            raise ValueError(
                f"{where}: expected coordinates with a batch index and {self.D} axes, found "
                f"{list(coordinates.shape)}."
            )

    def insert_and_map(
        self, coordinates: Tensor, tensor_stride: Any = 1, string_id: str = ""
    ) -> tuple[CoordinateMapKey, tuple[Tensor, Tensor]]:
        where = "SparseTensor"
        cells = floored(where, coordinates)
        self._check_axes(where, cells)
        stride = tuple(engine.sizes(where, "tensor_stride", tensor_stride, self.D))
        if max(stride) > 1:
            scale = _scale(stride, cells)
            off = (cells % scale).any(1)
            if off.any():
                raise ValueError(
                    f"{where}: expected multiples of the tensor_stride {list(stride)}, found "
                    f"{cells[off][0].tolist()}.\nCoordinates stay in the finest level's units."
                )
            cells = cells // scale
        key, firsts, rows = self._add_cells(cells, stride, string_id)
        return key, (firsts, rows)

    def _coordinates(self, sites: Sites) -> Tensor:
        """Always a copy, as programs change it in place."""
        return sites.coords * _scale(sites.stride, sites.coords)

    def get_coordinates(self, key: Any) -> Tensor:
        if not isinstance(key, CoordinateMapKey):
            key = CoordinateMapKey(tuple(engine.sizes(_NAME, "tensor_stride", key, self.D)))
        return self._coordinates(self._sites(key))

    def size(self, coordinate_map_key: CoordinateMapKey) -> int:
        return len(self._sites(coordinate_map_key).coords)

    def stride(
        self, coordinate_map_key: CoordinateMapKey, stride: Any, string_id: str = ""
    ) -> CoordinateMapKey:
        step = tuple(engine.sizes(_NAME, "stride", stride, self.D))
        return self._strided(coordinate_map_key, self._sites(coordinate_map_key), step, string_id)

    def _strided(
        self, key: CoordinateMapKey, sites: Sites, step: Integers, name: str = ""
    ) -> CoordinateMapKey:
        if max(step) == 1 and not name:
            return key
        coarse = coarser_stride(key._stride, step)
        wanted = CoordinateMapKey(coarse, name or key._name)
        if wanted not in self._maps:
            reached = sites.reach(int(Rule.FLOOR), (0,) * self.D, step, coarse, None)
            self._add(reached, wanted._name)
        return wanted

    def _expanded(self, sites: Sites, window: Window) -> CoordinateMapKey:
        """MinkowskiEngine adds the offsets to the inputs, where a window would subtract them."""
        coarse = coarser_stride(sites.stride, window.stride)
        opposite = tuple(-offset for offset in window.offsets)
        return self._add(sites.reach(int(Rule.WINDOW), opposite, window.stride, coarse, None))

    def _finer(self, where: str, sites: Sites, window: Window, new: bool) -> CoordinateMapKey:
        """The level that the manager already has, unless there is none or a new one is wanted."""
        fine = finer_stride(where, sites.stride, window.stride)
        known = CoordinateMapKey(fine)
        if not new and known in self._maps:
            return known
        return self._add(sites.reach(int(Rule.GENERATE), window.offsets, window.stride, fine, None))

    def origin(self) -> CoordinateMapKey:
        """One site for each cloud, in the order of their batch indices."""
        if self._given or self._origin is None:
            known = [] if self._origin is None else [self._sites(self._origin).coords]
            parts, self._given = [*known, *self._given], []
            columns = [streams.acquire(part)[:, 0].to(parts[0].device) for part in parts]
            items = torch.cat(columns).unique()
            if self._origin is None or len(items) > len(known[0]):
                coords = engine.cacheable(_at_origin)(items, self.D)
                self._origin = self._add(engine.new_sites(coords, (0,) * self.D))
        return self._origin

    def number_of_unique_batch_indices(self) -> int:
        return self.size(self.origin())

    def kernel_map(
        self,
        in_key: CoordinateMapKey,
        out_key: CoordinateMapKey,
        stride: Any = 1,
        kernel_size: Any = 3,
        dilation: Any = 1,
        region_type: RegionType | int = RegionType.HYPER_CUBE,
        region_offset: Tensor | None = None,
        is_transpose: bool = False,
        is_pool: bool = False,
    ) -> dict[int, Tensor]:
        """The input and output rows `[2, P]` of each offset that has some.

        The keys' own strides decide the pairs. `stride` only tells whether a pooling takes cells.
        """
        region = KernelGenerator(
            kernel_size,
            dilation=dilation,
            region_type=region_type,
            region_offsets=region_offset,
            dimension=self.D,
        )
        fine_key, coarse_key = (out_key, in_key) if is_transpose else (in_key, out_key)
        fine = self._sites(fine_key)
        coarse = self._sites(coarse_key, fine.coords.device)
        step = finer_stride("kernel_map", coarse.stride, fine.stride)
        whole = (
            is_pool and engine.sizes("kernel_map", "stride", stride, self.D) == region.kernel_size
        )
        offsets = region._window(step, region.dilation, whole).offsets
        table = engine.neighbor_table(fine.coords, coarse.coords, list(offsets), list(step))
        pairs = {}
        for offset, rows in enumerate(table):
            coarse_rows = (rows >= 0).nonzero()[:, 0]
            if len(coarse_rows) == 0:
                continue
            fine_rows = rows[coarse_rows]
            if is_transpose:
                pairs[offset] = torch.stack([coarse_rows.int(), fine_rows])
            else:
                pairs[offset] = torch.stack([fine_rows, coarse_rows.int()])
        if whole and pairs:  # MinkowskiEngine lists the pairs of whole cells under one offset.
            return {0: torch.cat(list(pairs.values()), 1)}
        return pairs

    def get_kernel_map(self, *args: Any, **options: Any) -> dict[int, Tensor]:
        if _settings.minkowski_version == "0.4":
            refuse(_NAME, "the get_kernel_map of 0.4", "Use kernel_map, which returns a dict.")
        return self.kernel_map(*args, **options)


def _at_origin(items: Tensor, axes: int) -> Tensor:
    return torch.nn.functional.pad(items[:, None], (0, axes))


def coarser_stride(stride: Integers, step: Integers) -> Integers:
    return tuple(map(operator.mul, stride, step))


def finer_stride(where: str, stride: Integers, step: Integers) -> Integers:
    if 0 in stride or 0 in step or any(map(operator.mod, stride, step)):
        raise ValueError(
            f"{where}: expected a tensor_stride that is a multiple of {list(step)}, found "
            f"{list(stride)}.\nSay how coarse the input is, with SparseTensor(..., tensor_stride=)."
        )
    return tuple(map(operator.floordiv, stride, step))


class SparseTensorOperationMode(enum.Enum):
    SEPARATE_COORDINATE_MANAGER = SEPARATE_COORDS_MANAGER = 0
    SHARE_COORDINATE_MANAGER = SHARE_COORDS_MANAGER = 1


_mode = SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER
_shared: CoordinateManager | None = None


def set_sparse_tensor_operation_mode(operation_mode: SparseTensorOperationMode) -> None:
    global _mode
    _mode = SparseTensorOperationMode(operation_mode)


def sparse_tensor_operation_mode() -> SparseTensorOperationMode:
    return _mode


def clear_global_coordinate_manager() -> None:
    global _shared
    _shared = None


def manager_for(axes: int) -> CoordinateManager:
    global _shared
    if _mode is SparseTensorOperationMode.SEPARATE_COORDINATE_MANAGER:
        return CoordinateManager(axes)
    _shared = _shared or CoordinateManager(axes)
    return _shared
