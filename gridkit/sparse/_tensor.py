"""The sparse tensor."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Union

import torch
from torch import Tensor

from gridkit.native import arguments, memory
from gridkit.sparse import _arithmetic, _checks, _tracing
from gridkit.sparse._holder import FeatureHolder
from gridkit.sparse._ops.levels import sparse_distinct
from gridkit.sparse._ops.segments import merge_rows
from gridkit.sparse._ops.sites import COORDINATE_LIMIT, sparse_checked
from gridkit.sparse._reentrant import guarded
from gridkit.sparse._sites import Batch, Integers, Sites

_NAME = "SparseTensor"
_FORMAT = 1

Operand = Union["SparseTensor", Tensor, float]


def check_coords(where: str, name: str, coords: Tensor) -> int:
    """Returns the number of axes."""
    _checks.whole_numbers(where, name, coords, "For points in space, use voxelize.")
    if coords.dim() != 2 or not 2 <= coords.shape[1] <= 5:
        raise ValueError(
            f"{where}: expected {name} of shape [N, 1 + D] with D from 1 to 4, found "
            f"{list(coords.shape)}.\nThe first column is the batch index."
        )
    return coords.shape[1] - 1


class SparseTensor(FeatureHolder, is_a_pytree=True):
    """Features at distinct sites of a grid. Tensors derived from one another share sites and maps.

    All arguments but `duplicates` can be read back as attributes, as can `dtype` and `device`.

    `+`, `-`, `*` and `/` take a sparse tensor on either side, and `-x` negates one:

    - A number, or a tensor that broadcasts to `[N, C]`, applies to the features. So `x + 1` fills
      no empty cell.
    - A sparse tensor on the same sites, in any order, goes site by site, in the left one's order.
    - On other sites, the result has the left one's and then the right one's new ones. A missing
      site counts as zeros, so `/` raises ValueError.

    Two sparse operands need the same stride and channels, but in `*` and `/` one channel serves for
    all. Outside autocast, mixed float dtypes raise TypeError. A tensor without axes counts as a
    number.

    Args:
        features: `[N, C]` in float32, float64, float16 or bfloat16, with any strides.
        coords: Integers `[N, 1 + D]`, the batch index and then 1 to 4 axes. They count cells of
            this level, from -2^30 to 2^30, with no limit on the span.
        stride: The size of a cell, in cells of the finest level.
        shape: Confines the sites to `0 <= c < shape`, here and in the layers that follow.
        batch_size: Needed only if the last clouds may be empty.
        duplicates: Merges rows with equal coordinates by "mean", "sum", "max" or "first".

    Raises:
        ValueError: Rows have equal coordinates, and `duplicates` is not given.

    Examples:
        >>> coords = torch.tensor([[0, 5, 5, 5], [0, -3, 0, 9]])
        >>> x = sparse.SparseTensor(torch.tensor([[1.0], [2.0]]), coords)
        >>> (2 * x + 1).features.tolist()
        [[3.0], [5.0]]
    """

    _FEATURES = "_features"
    _features: Tensor
    _sites: Sites
    _earlier: tuple[Sites, ...]  # The levels that strided layers left, for the way back.

    def __init__(
        self,
        features: Tensor,
        coords: Tensor,
        *,
        stride: int | Sequence[int] = 1,
        shape: int | Sequence[int] | None = None,
        batch_size: int | None = None,
        duplicates: str | None = None,
    ) -> None:
        axes = check_coords(_NAME, "coords", coords)
        _checks.features(_NAME, features, coords, "coordinates")
        stride = arguments.integers(_NAME, "stride", stride, axes)
        if shape is not None:
            shape = arguments.integers(_NAME, "shape", shape, axes, high=COORDINATE_LIMIT)
        if batch_size is not None:
            batch_size = arguments.integer(_NAME, "batch_size", batch_size, 0, COORDINATE_LIMIT)
        coords = sparse_checked(coords, shape, batch_size, duplicates is None)
        if duplicates is not None:
            _checks.reduction(_NAME, "duplicates", duplicates)
            coords, rows, firsts = sparse_distinct(coords)
            features = merge_rows(features, rows, firsts, duplicates)
        self._features, self._earlier = guarded(features), ()
        self._sites = Sites(coords, stride, shape, Batch(coords, batch_size))

    @property
    def features(self) -> Tensor:
        return self._features

    @property
    def coords(self) -> Tensor:
        """The sites `[N, 1 + D]`, as an int32 copy of those that were given.

        After a change in place, the next layer checks them and builds new maps, for every tensor on
        these sites. To see a change through `.data` or `.numpy()` too, layers compare them with a
        copy for as long as you hold them. Compiled code cannot build a map again, and raises
        ValueError: there, make a new SparseTensor.
        """
        return self._sites.hand_out()

    @property
    def _first_coords(self) -> Tensor:
        return self._sites.batch.coords

    @property
    def stride(self) -> Integers:
        return self._sites.stride

    @property
    def shape(self) -> Integers | None:
        return self._sites.shape

    @property
    def batch_size(self) -> int:
        self._sites.follow_changes()
        return self._sites.batch.size

    @property
    def dtype(self) -> torch.dtype:
        return self._features.dtype

    @property
    def device(self) -> torch.device:
        return self._features.device

    def __repr__(self) -> str:
        rows, channels = self._features.shape
        shape = "" if self.shape is None else f", shape={self.shape}"
        return (
            f"SparseTensor({rows} sites, {channels} channels, stride={self.stride}{shape}, "
            f"dtype={self.dtype}, device={self.device})"
        )

    def with_features(self, features: Tensor) -> "SparseTensor":
        """Puts other features on the same sites.

        Args:
            features: `[N, C]`, with any number of channels.

        Returns:
            A tensor that shares this one's sites and maps.

        Examples:
            >>> x, _ = sparse.voxelize(torch.eye(3), 1.0)
            >>> x.with_features(torch.zeros(3, 8)).features.shape
            torch.Size([3, 8])
        """
        _checks.features("with_features", features, self._sites._coords, "sites")
        return assemble(features, self._sites, self._earlier)

    def detach(self) -> "SparseTensor":
        """Leaves autograd's graph.

        Returns:
            The same features and sites, without a gradient.

        Examples:
            >>> x, _ = sparse.voxelize(torch.eye(3), 1.0)
            >>> sparse.Conv3d(1, 2, 3)(x).detach().features.requires_grad
            False
        """
        return self.with_features(self._features.detach())

    def unbatch(self) -> list["SparseTensor"]:
        """Splits the batch into its clouds.

        Returns:
            A copy of each cloud, empty ones too. Each has the batch index 0, and keeps its row
            order, stride, shape and earlier levels.

        Examples:
            >>> x, _ = sparse.voxelize(torch.eye(3), 1.0, batch=torch.tensor([0, 1, 1]))
            >>> [len(cloud.features) for cloud in x.unbatch()]
            [1, 2]
        """
        # A graph cannot return a list whose length it computes, so it ends here.
        if torch.compiler.is_dynamo_compiling() and self._sites.batch.given is None:
            untraced: list[SparseTensor] = torch.compiler.disable(SparseTensor.unbatch)(self)
            return untraced
        count = self.batch_size
        if isinstance(count, torch.SymInt):
            _tracing.refuse_export("unbatch", "Give the tensor a batch_size.")
        clouds, rows = self._sites.unbatch(count)
        earlier = [level.unbatch(count)[0] for level in self._earlier]
        # One gather for all, as the gradient of each would be as large as the whole batch.
        parts = self._features.index_select(0, torch.cat(rows)) if rows else self._features
        return [
            assemble(part.clone(), clouds[item], tuple(level[item] for level in earlier))
            for item, part in enumerate(parts.split([own.shape[0] for own in rows]))
        ]

    def to(self, *args: Any, **options: Any) -> "SparseTensor":
        """Moves or converts the tensor. A dtype applies to the features alone.

        Args:
            *args: As for `Tensor.to`.
            **options: As for `Tensor.to`.

        Returns:
            The tensor on that device and in that dtype.

        Examples:
            >>> x, _ = sparse.voxelize(torch.eye(3), 1.0)
            >>> x.to("cpu", torch.float16).dtype
            torch.float16
        """
        features = self._features.to(*args, **options)
        if features.device == self.device:
            return self.with_features(features)
        quick = options.get("non_blocking", False)
        return self._moved(features, lambda coords: coords.to(features.device, non_blocking=quick))

    def cpu(self) -> "SparseTensor":
        """Short for `to("cpu")`.

        Returns:
            The tensor on the CPU.

        Examples:
            >>> sparse.voxelize(torch.eye(3), 1.0)[0].cpu().device
            device(type='cpu')
        """
        return self.to("cpu")

    def cuda(self, device: int | torch.device | None = None) -> "SparseTensor":
        """Moves the features and the sites to a GPU.

        Args:
            device: The GPU, by default the current one.

        Returns:
            The tensor on that GPU.

        Examples:
            >>> x, _ = sparse.voxelize(torch.eye(3), 1.0)
            >>> x = x.cuda() if torch.cuda.is_available() else x
        """
        return self.to("cuda" if device is None else device)

    def pin_memory(self) -> "SparseTensor":
        """As for a tensor. A DataLoader with `pin_memory=True` calls it.

        Returns:
            The tensor in page-locked memory.

        Examples:
            >>> x, _ = sparse.voxelize(torch.eye(3), 1.0)
            >>> x = x.pin_memory() if torch.cuda.is_available() else x
        """
        return self._moved(self._features.pin_memory(), Tensor.pin_memory)

    def _moved(self, features: Tensor, move: Any) -> "SparseTensor":
        state = self.__getstate__()
        state["levels"] = [(move(coords), *rest) for coords, *rest in state["levels"]]
        moved = SparseTensor.__new__(SparseTensor)
        moved.__setstate__(state | {"features": features})
        return moved

    def __copy__(self) -> "SparseTensor":
        return assemble(self._features, self._sites, self._earlier)

    def __getstate__(self) -> dict[str, Any]:
        """Tensors and plain values only, so that it opens in later releases. Maps are left out."""
        for sites in (*self._earlier, self._sites):
            sites.follow_changes()
        levels = [(s.coords, s.stride, s.shape) for s in (*self._earlier, self._sites)]
        batch = self._sites.batch
        # Counting may wait for the GPU, so it is left to the copy if the first level can tell.
        size = batch.given if batch.coords is levels[0][0] else batch.size
        return {"format": _FORMAT, "features": self._features, "levels": levels, "batch_size": size}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > _FORMAT:
            raise ValueError(
                f"{_NAME}: expected format {_FORMAT} or older, found {state['format']}.\n"
                "Upgrade gridkit to open it."
            )
        batch = Batch(state["levels"][0][0], state["batch_size"])
        levels = [Sites(coords, stride, shape, batch) for coords, stride, shape in state["levels"]]
        self._features = state["features"]
        self._sites = levels[-1]
        self._earlier = tuple(levels[:-1])

    # NumPy would otherwise answer `array * x` with an array of sparse tensors.
    __array_ufunc__ = None

    def __add__(self, other: Operand) -> "SparseTensor":
        """On different sites, the result has this tensor's, and then the other's new ones."""
        return _combine("addition", operator.add, self, other)

    def __sub__(self, other: Operand) -> "SparseTensor":
        return _combine("subtraction", operator.sub, self, other)

    def __mul__(self, other: Operand) -> "SparseTensor":
        return _combine("multiplication", operator.mul, self, other)

    def __truediv__(self, other: Operand) -> "SparseTensor":
        return _combine("division", operator.truediv, self, other)

    def __radd__(self, other: Tensor | float) -> "SparseTensor":
        return self.__add__(other)

    def __rsub__(self, other: Tensor | float) -> "SparseTensor":
        return _combine("subtraction", lambda own, left: left - own, self, other)

    def __rmul__(self, other: Tensor | float) -> "SparseTensor":
        return self.__mul__(other)

    def __rtruediv__(self, other: Tensor | float) -> "SparseTensor":
        return _combine("division", lambda own, left: left / own, self, other)

    def __neg__(self) -> "SparseTensor":
        return self.with_features(-self._features)

    def dense(
        self, shape: int | Sequence[int] | None = None, origin: int | Sequence[int] = 0
    ) -> Tensor:
        """Writes the features into a grid of zeros.

        Args:
            shape: By default the tensor's own, or else one that just holds all the sites.
            origin: The site of the first cell.

        Returns:
            `[B, C, *shape]`.

        Raises:
            ValueError: A site lies outside the grid.

        Examples:
            >>> sparse.voxelize(torch.eye(3), 1.0)[0].dense().shape
            torch.Size([1, 1, 2, 2, 2])
        """
        self._sites.follow_changes()
        axes, limit = len(self.stride), COORDINATE_LIMIT
        origin = arguments.integers("dense", "origin", origin, axes, -limit, limit - 1)
        if shape is None:
            shape = self.shape or self._extent(origin)
        shape = arguments.integers("dense", "shape", shape, axes, 0, limit)
        index = torch.ops.gridkit.sparse_dense_index(self._sites.coords, origin, shape)
        size = (self.batch_size, *shape, self._features.shape[1])
        if not torch.compiler.is_compiling():
            memory.check_size("dense", size, self._features)
        cells = self._features.new_zeros(size).index_put_(index.unbind(), self._features)
        return cells.movedim(-1, 1).contiguous()

    def _extent(self, origin: Integers) -> Integers:
        ends = (-_tracing.least(-self._sites.coords[:, 1:], COORDINATE_LIMIT + 1)).tolist()
        sides = (end - start + 1 for start, end in zip(origin, ends, strict=True))
        return tuple(torch.sym_max(0, side) for side in sides)

    @staticmethod
    def from_dense(dense: Tensor) -> "SparseTensor":
        """Keeps the cells in which any channel is not zero.

        Args:
            dense: `[B, C, *shape]`.

        Returns:
            A sparse tensor with that shape and batch size.

        Examples:
            >>> sparse.SparseTensor.from_dense(torch.eye(2)[None, None]).coords.tolist()
            [[0, 0, 0], [0, 1, 1]]
        """
        arguments.tensor("from_dense", "dense", dense)
        axis_names = ["X", "Y", "Z", "T"][: max(1, dense.dim() - 2)]
        arguments.floats("from_dense", "dense", dense, "B", "C", *axis_names)
        cells = dense.movedim(1, -1)
        coords = (cells != 0).any(-1).nonzero()
        shape, batch_size = tuple(dense.shape[2:]), dense.shape[0]
        return on_new_sites(
            cells[coords.unbind(1)], coords.int().contiguous(), None, shape, batch_size
        )


def assemble(features: Tensor, sites: Sites, earlier: tuple[Sites, ...]) -> SparseTensor:
    """From parts that are known to be right."""
    made = object.__new__(SparseTensor)
    made._features, made._sites, made._earlier = guarded(features), sites, earlier
    return made


def on_new_sites(
    features: Tensor,
    coords: Tensor,
    stride: Integers | None,
    shape: Integers | None,
    batch_size: int | None,
) -> SparseTensor:
    stride = stride or (1,) * (coords.shape[1] - 1)
    return assemble(features, Sites(coords, stride, shape, Batch(coords, batch_size)), ())


def check_sparse(where: str, x: object) -> None:
    """Everything that reads a tensor's sites begins with this."""
    if not isinstance(x, SparseTensor):
        raise TypeError(
            f"{where}: expected a SparseTensor, found {type(x).__name__}.\n"
            "Make one with SparseTensor(features, coords), or with: x, rows = voxelize(...)."
        )
    x._sites.follow_changes()


def _check_together(where: str, one: SparseTensor, other: SparseTensor) -> None:
    if one.stride != other.stride:
        raise ValueError(f"{where}: expected one stride, found {one.stride} and {other.stride}.")
    arguments.same_device(where, one=one.features, another=other.features)
    if not _checks.autocasting(one.features):
        _checks.same_dtype(where, "one tensor", one.features, "another", other.features)


def _aligned(where: str, x: SparseTensor, like: SparseTensor) -> Tensor:
    """The features of `x` in the row order of `like`, whose sites must be the same."""
    if x._sites is like._sites:
        return x.features
    return x.features.index_select(
        0, torch.ops.gridkit.sparse_align(x._sites.coords, like._sites.coords, where)
    )


def _combine(
    where: str, operation: Callable[[Tensor, Any], Tensor], x: SparseTensor, other: Operand
) -> SparseTensor:
    """A site that only one of two sparse tensors has counts as zeros in the other."""
    x._sites.follow_changes()
    if not isinstance(other, SparseTensor):
        if isinstance(other, Tensor):
            _arithmetic.check_plain(where, x.features, other)
        elif not isinstance(other, _arithmetic.NUMBERS):
            declined: SparseTensor = _arithmetic.declined(where, other)
            return declined
        return x.with_features(operation(x.features, other))
    other._sites.follow_changes()
    _check_together(where, x, other)
    channels = x.features.shape[1], other.features.shape[1]
    if not (operation in (operator.mul, operator.truediv) and 1 in channels):  # As by a gate.
        arguments.shaped(where, "features", other.features, "N", channels[0])
    # A quotient on other sites would divide by those zeros.
    if other._sites is x._sites or operation is operator.truediv:
        return x.with_features(operation(x.features, _aligned(where, other, x)))
    sites, own_rows, other_rows = _arithmetic.union(x._sites, other._sites)
    left = x.features if sites is x._sites else _arithmetic.spread(x.features, own_rows, sites)
    right = _arithmetic.spread(other.features, other_rows, sites)
    return assemble(operation(left, right), sites, x._earlier)


def cat(tensors: Sequence[SparseTensor]) -> SparseTensor:
    """Puts the channels of several tensors side by side.

    Args:
        tensors: They must have the same sites, in any order.

    Returns:
        A tensor in the row order of the first.

    Examples:
        >>> x, _ = sparse.voxelize(torch.eye(3), 1.0)
        >>> sparse.cat([x, 2 * x]).features[0]
        tensor([1., 2.])
    """
    if not isinstance(tensors, (list, tuple)) or not tensors:
        raise TypeError(f"cat: expected a list of sparse tensors, found {tensors!r}.")
    first: SparseTensor = tensors[0]
    parts = []
    for x in tensors:
        check_sparse("cat", x)
        _check_together("cat", first, x)
        parts.append(_aligned("cat", x, first))
    return first.with_features(torch.cat(parts, 1))


def prune(x: SparseTensor, keep: Tensor) -> SparseTensor:
    """Drops sites.

    Args:
        x: A sparse tensor.
        keep: Booleans `[N]`.

    Returns:
        The rows for which `keep` is true, in their order.

    Examples:
        >>> x, _ = sparse.voxelize(torch.eye(3), 1.0)
        >>> sparse.prune(x, torch.tensor([False, True, False])).coords.tolist()
        [[0, 0, 1, 0]]
    """
    check_sparse("prune", x)
    arguments.tensor("prune", "keep", keep)
    if keep.dtype != torch.bool:
        raise TypeError(f"prune: expected a boolean mask, found {keep.dtype}.\nPass scores > 0.")
    arguments.shaped("prune", "keep", keep, "N")
    _checks.rows("prune", "keep", keep, x._sites.coords.shape[0], "sites")
    rows = keep.to(x.device).nonzero()[:, 0]
    sites = x._sites.with_coords(x._sites.coords.index_select(0, rows))
    return assemble(x.features.index_select(0, rows), sites, x._earlier)
