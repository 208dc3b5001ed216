"""What SparseTensor and TensorField share: features with a row for each coordinate."""

import enum
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from gridkit.compat._minkowski.keys import CoordinateMapKey
from gridkit.compat._minkowski.manager import CoordinateManager
from gridkit.compat._names import Explains, refuse
from gridkit.native import arguments
from gridkit.sparse import engine

Same = TypeVar("Same", bound="Rows")
Operation = Callable[[Any, Any], Any]


class SparseTensorQuantizationMode(enum.Enum):
    RANDOM_SUBSAMPLE = 0
    UNWEIGHTED_AVERAGE = 1
    UNWEIGHTED_SUM = 2
    NO_QUANTIZATION = 3
    MAX_POOL = 4
    SPLAT_LINEAR_INTERPOLATION = 5


Mode = SparseTensorQuantizationMode
_REDUCTIONS = {Mode.UNWEIGHTED_AVERAGE: "mean", Mode.UNWEIGHTED_SUM: "sum", Mode.MAX_POOL: "max"}


def _refuse_splatting(where: str, mode: Mode) -> None:
    if mode == Mode.SPLAT_LINEAR_INTERPOLATION:
        refuse(where, mode.name, "Use TensorField(features, coordinates).splat().")


def quantized(where: str, features: Tensor, firsts: Tensor, rows: Tensor, mode: Mode) -> Tensor:
    """One row for each site."""
    _refuse_splatting(where, mode)
    count, points = firsts.shape[0], rows.shape[0]
    # In `graphed`, sites and points have different numbers of spare rows, even if none repeats.
    if not isinstance(count, torch.SymInt) and engine.is_known(count == points):
        return features
    if mode == Mode.NO_QUANTIZATION and not arguments.holds(count == points):
        raise ValueError(
            f"{where}: expected distinct coordinates for NO_QUANTIZATION, found {count} in "
            f"{points} rows.\nChoose another quantization_mode."
        )
    if mode not in _REDUCTIONS:
        return features.index_select(0, firsts)
    return engine.reduce_rows(features, rows, count, _REDUCTIONS[mode])


def quantized_onto(where: str, features: Tensor, rows: Tensor, count: int, mode: Mode) -> Tensor:
    """For sites that exist already. One with no point gets zeros, and a row of -1 is dropped."""
    _refuse_splatting(where, mode)
    # The dropped points go to one more site, which is cut off at the end.
    rows = torch.where(rows < 0, count, rows).long()
    if mode in _REDUCTIONS:
        return engine.reduce_rows(features, rows, count + 1, _REDUCTIONS[mode])[:count]
    if mode == Mode.NO_QUANTIZATION:
        sizes = rows.new_zeros(count + 1).scatter_add(0, rows, torch.ones_like(rows))
        expected = f"{where}: expected at most one point in a site for NO_QUANTIZATION"
        found = "more.\nChoose another quantization_mode."
        rows = engine.unless(sizes[:count] > 1, rows, expected, lambda: found)
    points = torch.arange(rows.shape[0], device=rows.device)
    firsts = rows.new_full([count + 1], -1)
    firsts.scatter_reduce_(0, rows, points, "amin", include_self=False)
    return engine.take_rows(features, firsts[:count]).to(features.dtype)


class Rows(Explains, engine.FeatureHolder):
    _FEATURES = "_F"
    _LIBRARY = "MinkowskiEngine"
    _OTHER_SOURCE = ", or with TensorField.sparse()"  # Ends the advice of check_rows.
    _F: Tensor
    _manager: CoordinateManager
    _key: CoordinateMapKey
    quantization_mode: Mode

    def _with(self: Same, features: Tensor) -> Same:
        """Other features on the same rows."""
        engine.check_row_count(
            type(self).__name__, "features", features, self._F.shape[0], "coordinates"
        )
        made = object.__new__(type(self))
        made._F, made._manager, made._key = engine.guarded(features), self._manager, self._key
        made.quantization_mode = self.quantization_mode
        return made

    def _items(self) -> Tensor:
        """Each row's batch index."""
        raise NotImplementedError

    @property
    def C(self) -> Tensor:
        raise NotImplementedError

    F = features = feats = property(lambda self: self._F)
    coordinates = property(lambda self: self.C)
    coordinate_manager = coords_man = property(lambda self: self._manager)
    coordinate_key = property(lambda self: self._key)
    D = dimension = property(lambda self: self._manager.D)
    shape = property(lambda self: self._F.shape)
    dtype = property(lambda self: self._F.dtype)
    device = property(lambda self: self._F.device)
    requires_grad = property(lambda self: self._F.requires_grad)

    @property
    def tensor_stride(self) -> list[int]:
        return self._key.get_tensor_stride()

    def __len__(self) -> int:
        return len(self._F)

    def __repr__(self) -> str:
        size = f"{list(self.shape)}, tensor_stride={self.tensor_stride}"
        return f"{type(self).__name__}({size}, dtype={self.dtype}, device={self.device})"

    def size(self, *axis: int) -> Any:
        return self._F.size(*axis)

    def get_device(self) -> int:
        return self._F.get_device()

    # As in MinkowskiEngine, these change the tensor itself.

    def to(self: Same, *args: Any, **options: Any) -> Same:
        self._F = self._F.to(*args, **options)
        return self

    def cpu(self: Same) -> Same:
        return self.to("cpu")

    def cuda(self: Same, device: int | torch.device | None = None) -> Same:
        return self.to("cuda" if device is None else device)

    def float(self: Same) -> Same:
        return self.to(torch.float32)

    def double(self: Same) -> Same:
        return self.to(torch.float64)

    def detach(self: Same) -> Same:
        self._F = self._F.detach()
        return self

    def requires_grad_(self: Same, requires_grad: bool = True) -> Same:
        self._F.requires_grad_(requires_grad)
        return self

    def _clouds(self) -> tuple[Tensor, int]:
        """Each row's place among the manager's clouds, and their number."""
        origin = self._manager._sites(self._manager.origin(), self.device)
        at_origin = torch.nn.functional.pad(self._items()[:, None], (0, self.D))
        return engine.find_rows(origin, at_origin), origin.coords.shape[0]

    @property
    def decomposition_permutations(self) -> list[Tensor]:
        """The rows of each batch index, up to the manager's last."""
        return self._manager._rows_by_cloud(self._items())[1]

    _batchwise_row_indices = _sorted_batchwise_row_indices = decomposition_permutations

    @property
    def decomposed_coordinates(self) -> list[Tensor]:
        return [self.C[rows.to(self.C.device), 1:] for rows in self.decomposition_permutations]

    @property
    def decomposed_features(self) -> list[Tensor]:
        return [self._F[rows] for rows in self.decomposition_permutations]

    @property
    def decomposed_coordinates_and_features(self) -> tuple[list[Tensor], list[Tensor]]:
        return self.decomposed_coordinates, self.decomposed_features

    def coordinates_at(self, batch_index: int) -> Tensor:
        return self.C[self.decomposition_permutations[batch_index].to(self.C.device), 1:]

    def features_at(self, batch_index: int) -> Tensor:
        return self._F[self.decomposition_permutations[batch_index]]

    def coordinates_and_features_at(self, batch_index: int) -> tuple[Tensor, Tensor]:
        return self.coordinates_at(batch_index), self.features_at(batch_index)

    def _check_manager(self, where: str, other: "Rows") -> None:
        if not isinstance(other, type(self)) and not isinstance(self, type(other)):
            raise TypeError(
                f"{where}: expected a {type(self).__name__}, found {type(other).__name__}."
            )
        if other._manager is not self._manager:
            raise ValueError(
                f"{where}: expected tensors with one coordinate manager, found two.\n"
                "Make the second with coordinate_manager=first.coordinate_manager."
            )

    def _check_key(self, where: str, other: "Rows") -> None:
        self._check_manager(where, other)
        if other._key == self._key:
            return
        if self._key in self._manager._fields:
            advice = "Make both fields from one, or give the second the first one's key."
        elif other.tensor_stride != self.tensor_stride:
            advice = "Bring them to one tensor_stride first."
        else:
            advice = (
                f"MinkowskiSumPooling(1, dimension={self.D})(b, a) puts b on the sites of a, with "
                "zeros where it has none. a + b adds on the sites of both."
            )
        raise ValueError(
            f"{where}: expected one coordinate map key, found {self._key.get_key()} and "
            f"{other._key.get_key()}.\n{advice}"
        )

    def _combined(self: Same, other: Any, operation: Operation) -> Same:
        if isinstance(other, Rows):
            self._check_key(operation.__name__, other)
            arguments.same_device(operation.__name__, one=self._F, another=other._F)
            other = other._F
        return self._with(operation(self._F, other))

    def _updated(self: Same, other: Any, operation: Operation) -> Same:
        self._F = Rows._combined(self, other, operation)._F
        return self

    def __add__(self: Same, other: Any) -> Same:
        return self._combined(other, operator.add)

    def __sub__(self: Same, other: Any) -> Same:
        return self._combined(other, operator.sub)

    def __mul__(self: Same, other: Any) -> Same:
        return self._combined(other, operator.mul)

    def __truediv__(self: Same, other: Any) -> Same:
        return self._combined(other, operator.truediv)

    def __iadd__(self: Same, other: Any) -> Same:
        return self._updated(other, operator.iadd)

    def __isub__(self: Same, other: Any) -> Same:
        return self._updated(other, operator.isub)

    def __imul__(self: Same, other: Any) -> Same:
        return self._updated(other, operator.imul)


def check_rows(where: str, x: object, kind: type[Rows] = Rows) -> None:
    if not isinstance(x, kind):
        name = "SparseTensor" if kind is Rows else kind.__name__
        advice = f"Make one with MinkowskiEngine.{name}(features, coordinates){kind._OTHER_SOURCE}."
        raise TypeError(f"{where}: expected a {name}, found {type(x).__name__}.\n{advice}")
