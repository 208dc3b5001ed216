"""What the tensors of both versions have in common, and the functions that need no more."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from gridkit.compat._names import Explains
from gridkit.compat._torchsparse.helpers import Size, check_integers, make_ntuple
from gridkit.native import arguments
from gridkit.sparse.engine import (
    COORDINATE_LIMIT,
    FeatureHolder,
    check_row_count,
    checked_coords,
    guarded,
)

Same = TypeVar("Same", bound="Holder")


class Holder(Explains, FeatureHolder):
    """Features and coordinates. Datasets put arrays and labels here, so only layers check them."""

    _LIBRARY = "torchsparse"
    _FEATURES = "feats"
    feats: Any
    coords: Any

    @property
    def F(self) -> Any:
        return self.feats

    @F.setter
    def F(self, feats: Any) -> None:
        self.feats = feats

    @property
    def C(self) -> Any:
        return self.coords

    @C.setter
    def C(self, coords: Any) -> None:
        self.coords = coords

    def _change(self: Same, change: Callable[[Tensor], Tensor]) -> Same:
        """In place, unlike torch's own methods: programs drop the result."""
        self.feats, self.coords = change(self.feats), change(self.coords)
        return self

    def cpu(self: Same) -> Same:
        return self._change(lambda tensor: tensor.cpu())

    def cuda(self: Same) -> Same:
        return self._change(lambda tensor: tensor.cuda())

    def detach(self: Same) -> Same:
        return self._change(lambda tensor: tensor.detach())

    def half(self: Same) -> Same:
        self.feats = self.feats.half()
        return self

    def to(self: Same, device: Any, non_blocking: bool = True) -> Same:
        if isinstance(device, torch.dtype) and not self.coords.is_floating_point():
            raise TypeError(
                f"to: expected a device, found {device}, which would convert the coordinates too."
                f"\nWrite x.F = x.F.to({device})."
            )
        # A copy to the CPU that does not block could be read before it has arrived.
        to_cpu = isinstance(device, (str, torch.device)) and torch.device(device).type == "cpu"
        return self._change(lambda one: one.to(device, non_blocking=non_blocking and not to_cpu))


class PointTensor(Holder):
    def __init__(
        self,
        feats: Any,
        coords: Any,
        idx_query: dict[Any, Tensor] | None = None,
        weights: dict[Any, Tensor] | None = None,
    ) -> None:
        self.feats, self.coords = guarded(feats), coords
        self.idx_query = {} if idx_query is None else idx_query
        self.weights = {} if weights is None else weights
        self.additional_features: dict[str, Any] = {"idx_query": {}, "counts": {}}

    def __add__(self, other: Holder) -> "PointTensor":
        total = PointTensor(self.feats + other.feats, self.coords, self.idx_query, self.weights)
        total.additional_features = self.additional_features
        return total


class Sparse(Holder):
    """The base of each version's SparseTensor."""

    _BATCH_IS_LAST: ClassVar[bool]

    def __init__(self, feats: Any, coords: Any, stride: Size = 1) -> None:
        self.feats, self.coords = guarded(feats), coords
        self.stride = make_ntuple(stride, 3)

    @property
    def s(self) -> tuple[int, ...]:
        return self.stride

    @s.setter
    def s(self, stride: Size) -> None:
        self.stride = make_ntuple(stride, 3)

    def _with(self, feats: Tensor) -> "Sparse":
        """Other features on the same sites, with the same caches."""
        raise NotImplementedError

    def _joined(self, feats: Tensor) -> "Sparse":
        """What `cat` returns, if this is its first tensor."""
        return self._with(feats)

    @staticmethod
    def _fresh(feats: Tensor, coords: Tensor, stride: Size) -> "Sparse":
        """A tensor of this version that shares nothing. Models' subclasses take other arguments."""
        raise NotImplementedError

    def __add__(self, other: Holder) -> "Sparse":
        return self._with(self.feats + other.feats)


def check_sparse(where: str, x: object) -> None:
    if not isinstance(x, Sparse):
        raise TypeError(
            f"{where}: expected a torchsparse.SparseTensor, found {type(x).__name__}.\n"
            "Make one with SparseTensor(feats, coords)."
        )


def check_rows(where: str, x: Sparse) -> None:
    """That `x` is fit for a layer that reads its coordinates."""
    check_sparse(where, x)
    arguments.tensor(where, "feats", x.feats)
    arguments.floats(where, "feats", x.feats, "N", "C")
    check_integers(where, "coords", x.coords)
    if x.coords.dim() != 2 or x.coords.shape[1] != 4:
        raise ValueError(
            f"{where}: expected coords of shape [N, 4], found {list(x.coords.shape)}.\n"
            "torchsparse.utils.collate.sparse_collate adds the batch index."
        )
    check_row_count(where, "feats", x.feats, x.coords.shape[0], "coordinates")
    arguments.same_device(where, feats=x.feats, coords=x.coords)


def rolled(coords: Tensor, columns: int) -> Tensor:
    """As `coords.roll(columns, 1)`, which cannot be traced with an unknown number of rows."""
    return torch.cat([coords[:, -columns:], coords[:, :-columns]], 1)


def batch_first(where: str, coords: Tensor, batch_is_last: bool) -> Tensor:
    """A checked copy with the engine's order of columns."""
    try:
        return checked_coords(rolled(coords, 1) if batch_is_last else coords)
    except ValueError:
        raise ValueError(
            f"{where}: expected a batch index of 0 or more in the "
            f"{'last' if batch_is_last else 'first'} column and no value beyond "
            f"{COORDINATE_LIMIT:,}, found columns from {coords.amin(0).tolist()} to "
            f"{coords.amax(0).tolist()}.\nCheck torchsparse_version: 2.1 has the batch index "
            "first, and the others have it last."
        ) from None


def fapply(input: Sparse, fn: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Sparse:
    check_sparse("fapply", input)
    return input._with(fn(input.feats, *args, **kwargs))


def cat(inputs: Sequence[Sparse]) -> Sparse:
    """Row by row, whatever the coordinates are."""
    if not isinstance(inputs, Sequence) or not inputs:
        raise TypeError(f"cat: expected a list of one or more sparse tensors, found {inputs!r}.")
    check_sparse("cat", inputs[0])
    for x in inputs[1:]:
        check_row_count("cat", "feats", x.feats, inputs[0].feats.shape[0], "sites")
    return inputs[0]._joined(torch.cat([x.feats for x in inputs], 1))
