"""MinkowskiEngine's SparseTensor and TensorField."""

from typing import Any

import torch
from torch import Tensor

from gridkit.compat import _settings, _trees
from gridkit.compat._minkowski.keys import CoordinateMapKey
from gridkit.compat._minkowski.manager import CoordinateManager
from gridkit.compat._minkowski.matrices import spmm
from gridkit.compat._minkowski.points import cells_of, corner_steps, floored
from gridkit.compat._minkowski.rows import (
    Mode,
    Operation,
    Rows,
    check_rows,
    quantized,
    quantized_onto,
)
from gridkit.compat._minkowski.sharing import manager_for
from gridkit.compat._names import refuse, renamed
from gridkit.native import arguments, memory, streams
from gridkit.sparse import engine
from gridkit.sparse.engine import Sites


def _placed(
    where: str, features: Tensor, coordinates: Any, key: Any, manager: Any, device: Any
) -> tuple[Tensor, Tensor | None]:
    arguments.tensor(where, "features", features)
    arguments.shaped(where, "features", features, "N", "C")
    by_coordinates = coordinates is not None and key is None
    by_key = key is not None and manager is not None and coordinates is None
    if not (by_coordinates or by_key):
        raise ValueError(f"{where}: expected either coordinates, or a key with its manager.")
    features = features if device is None else features.to(device)
    if coordinates is None:
        return features, None
    arguments.tensor(where, "coordinates", coordinates)
    engine.check_row_count(where, "features", features, coordinates.shape[0], "coordinates")
    return features, coordinates.to(features.device)


def _on_cpu(values: Any) -> Tensor:
    return torch.as_tensor(values, device="cpu")


class SparseTensor(Rows, is_a_pytree=True):
    """`allocator_type` and `minkowski_algorithm` cannot change a result, and have no effect."""

    _C: Tensor | None = None

    def __init__(
        self,
        features: Any = None,
        coordinates: Tensor | None = None,
        tensor_stride: Any = 1,
        coordinate_map_key: Any = None,
        coordinate_manager: CoordinateManager | None = None,
        quantization_mode: Mode = Mode.RANDOM_SUBSAMPLE,
        allocator_type: object = None,
        minkowski_algorithm: object = None,
        requires_grad: bool | None = None,
        device: torch.device | str | None = None,
        **older: Any,
    ) -> None:
        where = "SparseTensor"
        # New sites are always made, and duplicates always merged.
        for name in ("force_creation", "allow_duplicate_coords", "memory_manager_backend"):
            older.pop(name, None)
        # In 0.4 the third argument is the key, and the fourth is the manager.
        if tensor_stride is None or isinstance(tensor_stride, CoordinateMapKey):
            older.setdefault("coords_key", tensor_stride)
            coordinate_manager = coordinate_manager or coordinate_map_key
            tensor_stride = 1
        by_key = older.get("coords_key") is not None  # In 0.4, coordinates may come beside it.
        features, coordinates, key, manager = renamed(
            where,
            older,
            feats=features,
            coords=coordinates,
            coords_key=coordinate_map_key,
            coords_manager=coordinate_manager,
        )
        coordinates = None if by_key else coordinates
        features, coordinates = _placed(where, features, coordinates, key, manager, device)
        self.quantization_mode = Mode(quantization_mode)
        if coordinates is None:
            engine.check_row_count(where, "features", features, manager.size(key), "coordinates")
        else:
            coordinates = floored(where, coordinates)
            manager = manager or manager_for(engine.check_coords(where, "coordinates", coordinates))
            key, (firsts, rows) = manager.insert_and_map(coordinates, tensor_stride)
            self.unique_index: Tensor = firsts
            self.inverse_mapping: Tensor = rows
            features = quantized(where, features, firsts, rows, self.quantization_mode)
        self._F, self._key, self._manager = engine.guarded(features), key, manager
        if requires_grad is not None:
            features.requires_grad_(requires_grad)

    def __getattr__(self, name: str) -> Any:
        """torch.export makes its arguments before it traces, so their sites are made only now."""
        if _trees.LOOSE in vars(self) and name in ("_F", "_key", "_manager", "quantization_mode"):
            vars(self).update(vars(_of_parts(*vars(self).pop(_trees.LOOSE))))
            return vars(self)[name]
        return super().__getattr__(name)  # type: ignore[misc]

    coordinate_map_key = coords_key = property(lambda self: self._key)

    @property
    def _sites(self) -> Sites:
        return self._manager._sites(self._key, self._F.device)

    def _items(self) -> Tensor:
        return self._sites.coords[:, 0]

    def _own_coordinates(self, device: torch.device) -> Tensor:
        if self._C is None:
            self._C = self._manager._coordinates(self._sites)
        self._C = streams.acquire(self._C).to(device)
        streams.publish(self._C)
        return self._C

    @property
    def coords(self) -> Tensor:
        """On the CPU, as in 0.4."""
        return self._own_coordinates(torch.device("cpu"))

    @property
    def C(self) -> Tensor:
        older = _settings.minkowski_version == "0.4"
        return self.coords if older else self._own_coordinates(self.device)

    def _combined(self, other: Any, operation: Operation) -> "SparseTensor":
        """On other sites, `other` acts on this tensor's rows, or on zeros where it has none."""
        if not isinstance(other, SparseTensor) or other._key == self._key:
            return super()._combined(other, operation)
        self._check_manager(operation.__name__, other)
        if other.tensor_stride != self.tensor_stride:
            raise ValueError(
                f"{operation.__name__}: expected one tensor_stride, found {self.tensor_stride} "
                f"and {other.tensor_stride}."
            )
        arguments.same_device(operation.__name__, one=self._F, another=other._F)
        key, rows = self._manager._union([self._key, other._key], self.device)
        count = self._F.shape[0]
        ours = torch.nn.functional.pad(self._F, (0, 0, 0, self._manager.size(key) - count))
        rows = rows.narrow(0, count, other._F.shape[0])
        theirs = operation(ours.index_select(0, rows), other._F)
        return on_key(ours.to(theirs.dtype).index_copy(0, rows, theirs), key, self._manager)

    def dense(self, *args: Any, **options: Any) -> tuple[Tensor, Tensor, Tensor]:
        """`[B, C, *shape]`, the least coordinate and the stride. 0.4 has other arguments."""
        older = {"min_coords", "max_coords", "contract_coords"} & set(options)
        if older or (_settings.minkowski_version == "0.4" and not options):
            return self._dense_between(*args, **options)
        return self._dense(*args, **options)

    def _least(self) -> Tensor:
        """Zeros if there are no rows."""
        most = torch.iinfo(torch.int32).max
        least = engine.least(self.C[:, 1:], most)
        return least.masked_fill(least == most, 0)[None]

    def _dense_between(
        self, min_coords: Any = None, max_coords: Any = None, contract_coords: bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        low = _on_cpu(self._least() if min_coords is None else min_coords)
        step = _on_cpu(self.tensor_stride).clamp(min=1) if contract_coords else 1
        shape = None
        if max_coords is not None:
            sides = (_on_cpu(max_coords) - low) // step + 1
            shape = [len(self.decomposition_permutations), 0, *sides.flatten().tolist()]
        cells, _, stride = self._dense(shape, low, contract_coords)
        return cells, low.int().flatten().expand(1, self.D) // step, stride

    def _dense(
        self, shape: Any = None, min_coordinate: Any = None, contract_stride: bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        if min_coordinate is None:
            low = engine.integers([0] * self.D, self._F)
        else:
            given = _on_cpu(min_coordinate).int().flatten().expand(self.D)
            low = engine.integers(given.tolist(), self._F)
        step = engine.integers([max(1, n) for n in self.tensor_stride], self._F)
        coords = self._manager._coordinates(self._sites)
        moved = coords[:, 1:] - low
        moved = engine.unless(
            (moved < 0).any() | (low % step != 0).any(),
            moved,
            f"dense: expected a min_coordinate that is a multiple of {self.tensor_stride} and at "
            "most the least coordinate",
            lambda: f"{low.tolist()}, where the least is {self._least()[0].tolist()}.",
        )
        if shape is not None and len(shape) != self.D + 2:
            raise ValueError(f"dense: expected a shape [B, C] and {self.D} sides, found {shape}.")
        coords = torch.cat([coords[:, :1], moved // step if contract_stride else moved], 1)
        batch = None if shape is None else int(shape[0])
        sides = None if shape is None else list(shape[2:])
        coords = engine.checked_coords(coords, batch_size=batch)
        sites = engine.new_sites(coords, (1,) * self.D, batch_size=batch)
        cells = engine.as_native(self._F, sites).dense(sides)
        least = self._least() if min_coordinate is None else low[None]
        return cells, least, _on_cpu(self.tensor_stride).int()

    def sparse(self, *args: object, **options: object) -> None:
        refuse("SparseTensor", "sparse()", "Use torch.sparse_coo_tensor(x.C.T, x.F), or dense().")

    def features_at_coordinates(self, query_coordinates: Tensor) -> Tensor:
        """Linear interpolation at `[N, 1 + D]`, in which missing sites count as zeros."""
        where = "features_at_coordinates"
        arguments.tensor(where, "the coordinates", query_coordinates)
        arguments.shaped(where, "coordinates", query_coordinates, "N", 1 + self.D)
        dtype = torch.promote_types(query_coordinates.dtype, memory.wide(self.dtype))
        queries = query_coordinates.detach().to(self.device, dtype)
        position = queries[:, 1:] / memory.constant(self.tensor_stride, dtype, self.device)
        native = engine.as_native(self._F, self._sites)
        return engine.interpolate(where, native, position, queries[:, 0].long(), False)

    def interpolate(self, X: "TensorField") -> "TensorField":
        check_rows("interpolate", X, TensorField)
        return X._with(self.features_at_coordinates(X.C))

    def slice(self, X: "TensorField | SparseTensor") -> Any:
        """The features of the site in which each of the points that made `X` lies."""
        check_rows("slice", X)
        if isinstance(X, TensorField):
            arguments.same_device("slice", features=self._F, field=X.F)
            return X._with(engine.take_rows(self._F, X._rows_in(self._sites)).to(self.dtype))
        self._check_key("slice", X)
        if (rows := getattr(X, "inverse_mapping", None)) is None:
            raise ValueError("slice: expected the tensor that was made from the coordinates.")
        features = engine.take_rows(self._F, rows.to(self.device)).to(self.dtype)
        if _settings.minkowski_version == "0.4":
            return features
        coordinates = self.C[rows.to(self.C.device)]
        return TensorField(features, coordinates, coordinate_manager=self._manager)

    def cat_slice(self, X: "TensorField") -> "TensorField":
        check_rows("cat_slice", X, TensorField)
        return X._with(torch.cat([self.slice(X).F, X.F], 1))


def on_key(features: Tensor, key: CoordinateMapKey, manager: CoordinateManager) -> SparseTensor:
    """From parts that are known to be right."""
    made = object.__new__(SparseTensor)
    made._F, made._key, made._manager = engine.guarded(features), key, manager
    made.quantization_mode = Mode.RANDOM_SUBSAMPLE
    return made


def _of_parts(features: Tensor, coordinates: Tensor, stride: list[int]) -> SparseTensor:
    manager = CoordinateManager(len(stride))
    if any(stride):
        return SparseTensor(features, coordinates, stride, coordinate_manager=manager)
    return on_key(features, manager._add_cells(coordinates, tuple(stride))[0], manager)  # Pooled.


def _put_together(*parts: Any) -> Any:
    return _of_parts(*parts) if type(parts[1]) is Tensor else _trees.loose(SparseTensor, *parts)


_trees.register(
    SparseTensor,
    "MinkowskiEngine.SparseTensor",
    ("F", "C"),
    lambda x: (x._own_coordinates(x.device), x.tensor_stride),
    _put_together,
    keeps_coords=False,
)


class TensorField(Rows):
    """Features at points, with continuous coordinates."""

    _OTHER_SOURCE = ""

    def __init__(
        self,
        features: Tensor,
        coordinates: Tensor | None = None,
        tensor_stride: Any = 1,
        coordinate_field_map_key: Any = None,
        coordinate_manager: Any = None,
        quantization_mode: Mode = Mode.UNWEIGHTED_AVERAGE,
        allocator_type: object = None,
        minkowski_algorithm: object = None,
        requires_grad: bool | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        where, key, manager = "TensorField", coordinate_field_map_key, coordinate_manager
        features, coordinates = _placed(where, features, coordinates, key, manager, device)
        if coordinates is not None:
            arguments.shaped(where, "coordinates", coordinates, "N", "1 + D")
            manager = manager or manager_for(coordinates.shape[1] - 1)
            key = manager.insert_field(coordinates, tensor_stride)
        points = manager.get_coordinate_field(key)
        engine.check_row_count(where, "features", features, points.shape[0], "coordinates")
        self._F, self._key, self._manager = features, key, manager
        self.quantization_mode = Mode(quantization_mode)
        if requires_grad is not None:
            features.requires_grad_(requires_grad)

    coordinate_field_map_key = property(lambda self: self._key)

    @property
    def C(self) -> Tensor:
        return self._manager.get_coordinate_field(self._key).to(self.device)

    def _items(self) -> Tensor:
        return self.C[:, 0].int()

    def _rows_in(self, sites: Sites) -> Tensor:
        rows = engine.find_rows(sites, cells_of("TensorField", self.C, sites.stride))
        return engine.unless(
            rows < 0,
            rows,
            "TensorField: expected a site for each point",
            lambda: (
                f"none for {self.C[rows < 0][0].tolist()}.\n"
                "For zeros at such points, use interpolate."
            ),
        )

    def inverse_mapping(self, sparse_tensor_map_key: CoordinateMapKey) -> Tensor:
        return self._rows_in(self._manager._sites(sparse_tensor_map_key, self.device))

    def sparse(
        self, tensor_stride: Any = 1, coordinate_map_key: Any = None, quantization_mode: Any = None
    ) -> SparseTensor:
        """With a key, the result is on its sites and has its stride."""
        where, manager, key = "TensorField.sparse", self._manager, coordinate_map_key
        mode = Mode(self.quantization_mode if quantization_mode is None else quantization_mode)
        stride = tuple(engine.sizes(where, "tensor_stride", tensor_stride, self.D))
        if key is None:
            key, firsts, rows = manager._add_cells(cells_of(where, self.C, stride), stride)
            return on_key(quantized(where, self._F, firsts, rows, mode), key, manager)
        sites = manager._sites(key, self.device)
        rows = engine.find_rows(sites, cells_of(where, self.C, sites.stride))
        return on_key(
            quantized_onto(where, self._F, rows, sites.coords.shape[0], mode), key, manager
        )

    def splat(self) -> SparseTensor:
        """Spreads each point linearly over the 2^D corners of its cell."""
        manager, cells = self._manager, floored("splat", self.C)
        corners = (cells[:, None] + corner_steps(cells)).flatten(0, 1)
        key, _, _ = manager._add_cells(corners, (1,) * self.D)
        rows, point_rows, weights = manager.interpolation_map_weight(key, self.C)
        size = manager.size(key), self._F.shape[0]
        return on_key(spmm(rows, point_rows, weights, size, self._F), key, manager)
