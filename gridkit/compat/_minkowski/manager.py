"""The coordinate manager, which names the sets of sites that its tensors share."""

import enum
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gridkit.compat import _settings
from gridkit.compat._minkowski.keys import CoordinateMapKey, coarser_stride, finer_stride
from gridkit.compat._minkowski.points import cells_of, column_scales, floored, linear_weights
from gridkit.compat._minkowski.regions import (
    KernelGenerator,
    RegionType,
    checked_dimension,
    custom_offsets,
)
from gridkit.compat._names import Explains, refuse
from gridkit.native import streams
from gridkit.sparse import engine
from gridkit.sparse.engine import Integers, Rule, Sites, Window

_NAME = "CoordinateManager"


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
            cells = _moved(first.coords, device)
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
            scale = column_scales(stride, cells)
            off = (cells % scale != 0).any(1)
            expected = f"{where}: expected multiples of the tensor_stride {list(stride)}"
            advice = "Coordinates stay in the finest level's units."
            cells = engine.unless(
                off, cells // scale, expected, lambda: f"{coordinates[off][0].tolist()}.\n{advice}"
            )
        key, firsts, rows = self._add_cells(cells, stride, string_id)
        return key, (firsts, rows)

    def _coordinates(self, sites: Sites) -> Tensor:
        """Always a copy, as programs change it in place."""
        return sites.coords * column_scales(sites.stride, sites.coords)

    def _get_coordinate_map_key(self, key: Any) -> CoordinateMapKey:
        """A tensor stride stands for the first key that has it."""
        if isinstance(key, CoordinateMapKey):
            return key
        plain = CoordinateMapKey(tuple(engine.sizes(_NAME, "tensor_stride", key, self.D)))
        named = (known for known in self._maps if known._stride == plain._stride)
        return plain if plain in self._maps else next(named, plain)

    def get_coordinates(self, key: Any) -> Tensor:
        return self._coordinates(self._sites(self._get_coordinate_map_key(key)))

    def insert_field(
        self, coordinates: Tensor, tensor_stride: Any = 1, string_id: str = ""
    ) -> CoordinateMapKey:
        where = "TensorField"
        cells = floored(where, coordinates)
        self._check_axes(where, cells)
        stride = tuple(engine.sizes(where, "tensor_stride", tensor_stride, self.D))
        key = CoordinateMapKey(stride, f"{string_id}field-{len(self._fields)}")
        self._given.append(engine.checked_coords(cells))
        self._fields[key] = coordinates if coordinates.is_floating_point() else cells.float()
        streams.publish(self._fields[key])
        return key

    def get_coordinate_field(self, key: CoordinateMapKey) -> Tensor:
        if key not in self._fields:
            raise ValueError(
                f"{_NAME}: expected the key of one of its fields, found {key}.\n"
                "Take coordinate_field_map_key and the manager from the same TensorField."
            )
        return streams.acquire(self._fields[key])

    def field_to_sparse_insert_and_map(
        self,
        field_map_key: CoordinateMapKey,
        sparse_tensor_stride: Any,
        sparse_tensor_string_id: str = "",
    ) -> tuple[CoordinateMapKey, tuple[Tensor, Tensor]]:
        stride = tuple(engine.sizes(_NAME, "tensor_stride", sparse_tensor_stride, self.D))
        cells = cells_of(_NAME, self.get_coordinate_field(field_map_key), stride)
        key, firsts, rows = self._add_cells(cells, stride, sparse_tensor_string_id)
        return key, (firsts, rows)

    def size(self, coordinate_map_key: CoordinateMapKey) -> int:
        return self._sites(coordinate_map_key).coords.shape[0]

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
            if self._origin is None or not engine.is_known(items.shape[0] == known[0].shape[0]):
                coords = _at_origin(items, self.D)
                self._origin = self._add(engine.new_sites(coords, (0,) * self.D))
        return self._origin

    origin_field = origin

    def _rows_by_cloud(self, items: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The batch indices, and the places in `items` of each index up to the last."""
        engine.refuse_export(
            "A decomposition", "Return F and C, and split them by C[:, 0] outside."
        )
        known = self._sites(self.origin()).coords[:, 0].long()
        clouds = int(known[-1]) + 1 if len(known) else 0
        counts = items.long().bincount(minlength=clouds).tolist()
        return known, list(items.argsort(stable=True).split(counts)) if counts else []

    def origin_map(self, key: CoordinateMapKey) -> tuple[Tensor, list[Tensor]]:
        return self._rows_by_cloud(self._sites(key).coords[:, 0])

    def origin_field_map(self, key: CoordinateMapKey) -> tuple[Tensor, list[Tensor]]:
        return self._rows_by_cloud(self.get_coordinate_field(key)[:, 0])

    def stride_map(
        self, in_key: CoordinateMapKey, stride_key: CoordinateMapKey
    ) -> tuple[Tensor, Tensor]:
        """The fine rows, and the coarse row that holds each."""
        fine = self._sites(in_key)
        coarse = self._sites(stride_key, fine.coords.device)
        step = finer_stride("stride_map", coarse.stride, fine.stride)
        return _pairs(engine.find_rows(coarse, cells_of("stride_map", fine.coords, step)))

    def field_to_sparse_map(
        self, field_map_key: CoordinateMapKey, sparse_map_key: CoordinateMapKey
    ) -> tuple[Tensor, Tensor]:
        """The rows of sites, and of the points that lie in them."""
        points = self.get_coordinate_field(field_map_key)
        sites = self._sites(sparse_map_key, points.device)
        point_rows, rows = _pairs(engine.find_rows(sites, cells_of(_NAME, points, sites.stride)))
        return rows.int(), point_rows.int()

    def interpolation_map_weight(
        self, key: CoordinateMapKey, samples: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        sites = self._sites(key, getattr(samples, "device", None))
        return linear_weights("interpolation_map_weight", sites, samples)

    def _union(
        self, keys: Sequence[CoordinateMapKey], device: torch.device
    ) -> tuple[CoordinateMapKey, Tensor]:
        """The union's key, and the row there of each of the keys' rows, one key after another."""
        parts = [self._sites(key, device) for key in keys]
        finest = tuple(map(min, zip(*(part.stride for part in parts), strict=True)))
        cells = []
        for part in parts:
            if part.stride == finest:
                cells.append(part.coords)
            else:
                scales = column_scales(finer_stride("union", part.stride, finest), part.coords)
                cells.append(engine.checked_coords(part.coords.long() * scales))
        coords, rows, _ = engine.distinct(torch.cat(cells))
        # A name that no stride has yet, as a coarser level is looked up by its source's name.
        return self._add(engine.new_sites(coords, finest), f"merged-{len(self._maps)}"), rows

    def union_map(
        self, in_keys: Sequence[CoordinateMapKey], out_key: CoordinateMapKey
    ) -> list[Tensor]:
        """Sets the blank `out_key`. For each key, its rows over those in the union: `[2, N]`."""
        key, rows = self._union(in_keys, self._sites(in_keys[0]).coords.device)
        out_key.set_key(key.get_key())
        parts = rows.long().split([self.size(each) for each in in_keys])
        return [torch.stack([torch.ones_like(part).cumsum(0) - 1, part]) for part in parts]

    def number_of_unique_batch_indices(self) -> int:
        return self.size(self.origin())

    def kernel_map(
        self,
        in_key: Any,
        out_key: Any,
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
        is_custom = region_type == RegionType.CUSTOM
        region = KernelGenerator(
            kernel_size,
            dilation=dilation,
            region_type=RegionType.HYPER_CUBE if is_custom else region_type,
            region_offsets=None if is_custom else region_offset,
            dimension=self.D,
        )
        in_key, out_key = map(self._get_coordinate_map_key, (in_key, out_key))
        fine_key, coarse_key = (out_key, in_key) if is_transpose else (in_key, out_key)
        fine = self._sites(fine_key)
        coarse = self._sites(coarse_key, fine.coords.device)
        step = finer_stride("kernel_map", coarse.stride, fine.stride)
        whole = (
            is_pool and engine.sizes("kernel_map", "stride", stride, self.D) == region.kernel_size
        )
        offsets = region._window(step, region.dilation, whole).offsets
        if is_custom and not whole:
            offsets = custom_offsets("kernel_map", region_offset, fine.stride)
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


@engine.cacheable
def _moved(coords: Tensor, device: torch.device) -> Tensor:
    return coords.to(device)


@engine.cacheable
def _at_origin(items: Tensor, axes: int) -> Tensor:
    return torch.nn.functional.pad(items[:, None], (0, axes))


def _pairs(found: Tensor) -> tuple[Tensor, Tensor]:
    """The places in `found` that hold a row and not -1, and those rows."""
    places = (found >= 0).nonzero()[:, 0]
    return places, found[places].long()


class SparseTensorOperationMode(enum.Enum):
    SEPARATE_COORDINATE_MANAGER = SEPARATE_COORDS_MANAGER = 0
    SHARE_COORDINATE_MANAGER = SHARE_COORDS_MANAGER = 1
