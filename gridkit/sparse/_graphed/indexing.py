"""torch's operators that take indices or masks, in a padded run.

A spare row's index may be anything, and one that is out of range would abort the GPU. So all are
clamped, and the replay counts only if that changed none that is in use.
"""

from typing import Any

import torch
from torch import Tensor

from gridkit.sparse._graphed.refusals import Refusal
from gridkit.sparse._graphed.rows import Ledger, Rows
from gridkit.sparse._graphed.rowwise import Named


class Indexing:
    """Each method with an operator's name takes the operator and its arguments by name."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._chosen: dict[tuple[int, int], tuple[Tensor, Rows, Tensor]] = {}

    def _safe(self, index: Tensor, size: int, wraps: bool = False) -> Tensor:
        """For an axis of this size."""
        length = self._ledger.length(size)
        index = torch.where(index < 0, index + length, index) if wraps else index
        is_outside = (index < 0) | (index >= length)
        self._ledger.expect(self._ledger.filled(is_outside, False).any(), 0)
        return index.masked_fill(is_outside, 0)

    def _as_the_first_row(self, tensor: Tensor) -> Tensor:
        """Spare rows that repeat a write do no harm. There must be a first row to repeat."""
        for axis in self._ledger.row_axes(tensor):
            if rows := self._ledger.of_size(tensor.shape[axis]):
                self._ledger.expect_count(rows, bool)
            spare = self._ledger.spare(tensor, [axis])
            assert spare is not None
            tensor = torch.where(spare, tensor.narrow(axis, 0, 1), tensor)
        return tensor

    def _rows_of(self, mask: Tensor) -> Tensor:
        """Where it is set, as new rows. The same mask gives the same ones."""
        if mask.dim() != 1:
            raise Refusal(
                "a selection by a mask of several axes", "Select whole rows, or use where."
            )
        if known := self._chosen.get((id(mask), mask._version)):
            self._ledger.repeat_rows("a mask", known[1])
            return known[2]
        capacity = self._ledger.next_capacity("a mask")
        chosen = self._ledger.filled(mask != 0, False)
        # One more place takes all that are not chosen, or for which there is no room.
        places = (chosen.cumsum(0) - 1).masked_fill(~chosen, capacity).clamp(max=capacity)
        numbers = torch.arange(len(mask), device=mask.device)
        index = places.new_zeros(capacity + 1).scatter_(0, places, numbers)[:capacity]
        rows = self._ledger.add_rows("a mask", chosen.sum())
        self._chosen[id(mask), mask._version] = mask, rows, index
        return index

    def nonzero(self, _: Any, given: Named) -> Tensor:
        return self._rows_of(given["self"])[:, None].clone()

    def index(self, op: Any, given: Named) -> Any:
        values, indices = given["self"], list(given["indices"])
        for axis, index in enumerate(indices):
            if index is not None and index.dtype == torch.bool:
                if index.shape[:1] != values.shape[axis : axis + 1]:
                    raise Refusal("a mask that comes from other rows than those it selects")
                indices[axis] = self._rows_of(index)
            elif index is not None:
                indices[axis] = self._safe(index, values.shape[axis], wraps=True)
        return op(values, indices)

    def _spread(self, values: Tensor, target: Tensor, mask: Tensor, axis: int) -> Tensor:
        """One row of values for each set entry of the mask, moved to where that entry is."""
        values = values.reshape(*[1] * (target.dim() - values.dim()), *values.shape)
        if (size := values.shape[axis]) == 1:
            return values
        chosen = self._ledger.filled(mask, False)
        self._ledger.expect(chosen.sum() == self._ledger.length(size), True)
        if size == 0:
            return target
        return values.index_select(axis, (chosen.cumsum(0) - 1).clamp(0, size - 1))

    def _put_through_a_mask(self, target: Tensor, indices: list[Any], values: Tensor) -> Tensor:
        axis, mask = next((at, one) for at, one in enumerate(indices) if one is not None)
        is_alone = sum(index is not None for index in indices) == 1
        if not is_alone or (mask.dim() > 1 and values.numel() != 1):
            raise Refusal("an assignment through a mask of several axes", "Use where.")
        if mask.shape != target.shape[axis : axis + mask.dim()]:
            raise Refusal("a mask that comes from other rows than those it selects")
        is_one = values.numel() == 1
        values = values.reshape(()) if is_one else self._spread(values, target, mask, axis)
        mask = mask.reshape(*mask.shape, *[1] * (target.dim() - axis - mask.dim()))
        return torch.where(mask, values, target)

    def index_put(self, op: Any, given: Named) -> Any:
        target, indices, values = given["self"], list(given["indices"]), given["values"]
        if not values.is_cuda:  # One number, which torch would copy from the host.
            values = target.new_full((), values.item())
        if any(index is not None and index.dtype == torch.bool for index in indices):
            if given["accumulate"]:
                raise Refusal("index_put with a mask and accumulate=True", "Use where.")
            filled = self._put_through_a_mask(target, indices, values)
            return target.copy_(filled) if op._schema.is_mutable else filled
        for axis, index in enumerate(indices):
            if index is not None:
                indices[axis] = self._safe(index, target.shape[axis], wraps=True)
        if given["accumulate"]:
            shapes = [None if index is None else index.to("meta") for index in indices]
            shape = torch.ops.aten.index(target.to("meta"), shapes).shape
            return op(target, indices, self._ledger.filled(values.expand(shape), 0), True)
        indices = [None if index is None else self._as_the_first_row(index) for index in indices]
        return op(target, indices, self._as_the_first_row(values))

    def embedding(self, op: Any, given: Named) -> Any:
        return op(given["weight"], self._safe(given["indices"], len(given["weight"])))

    def index_select(self, op: Any, given: Named) -> Any:
        values, axis = given["self"], given["dim"]
        return op(values, axis, self._safe(given["index"], values.shape[axis]))

    def _along(self, given: Named) -> Tensor:
        """The index of a gather or a scatter, whose other axes pair with the tensor's."""
        values, index, axis = given["self"], given["index"], given["dim"] % given["self"].dim()
        for other, sizes in enumerate(zip(values.shape, index.shape, strict=True)):
            if other != axis and sizes[0] != sizes[1] and any(map(self._ledger.of_size, sizes)):
                raise Refusal("an index whose rows are not those of its tensor")
        return self._safe(index, values.shape[axis])

    def gather(self, op: Any, given: Named) -> Any:
        return op(given["self"], given["dim"], self._along(given))

    def _written(self, op: Any, given: Named, index: Tensor, key: str, adds: bool) -> Any:
        """`key` names the values, which are a tensor or one number."""
        axis, values = given["dim"] % given["self"].dim(), given.get(key)
        if given.get("reduce") not in (None, "sum", "amax", "amin"):
            raise Refusal(f'a scatter with reduce="{given["reduce"]}"', "Divide a sum by a count.")
        changed = {"index": self._as_the_first_row(index)}
        if isinstance(values, Tensor):
            filled = self._ledger.filled(values, 0, [axis]) if adds else values
            changed[key] = filled if adds else self._as_the_first_row(values)
        rest = {name: value for name, value in (given | changed).items() if name != "self"}
        return op(given["self"], **rest)

    def scatter(self, op: Any, given: Named) -> Any:
        adds = "add" in op._schema.name or given.get("reduce") == "sum"
        return self._written(op, given, self._along(given), "src", adds)

    scatter_add = scatter_reduce = scatter

    def index_add(self, op: Any, given: Named) -> Any:
        index = self._safe(given["index"], given["self"].shape[given["dim"]])
        return self._written(op, given, index, "source", "add" in op._schema.name)

    index_copy = index_add
