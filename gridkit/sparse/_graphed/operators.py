"""gridkit's operators in a padded run. None waits: each leaves its verdict in the ledger.

The kernels need no count. They take coordinates with a batch index of -1 for no site, so a spare
row is in no map, and no other row ever reads it.
"""

from typing import Any

import torch
from torch import Tensor

from gridkit.native import memory
from gridkit.sparse._graphed.refusals import Refusal
from gridkit.sparse._graphed.rows import Ledger
from gridkit.sparse._ops import levels, sites, voxels
from gridkit.sparse._ops.levels import Reach
from gridkit.sparse._ops.sites import Integers, new_verdict

IN_TRAINING = "a batch normalisation that takes its statistics from the batch", "Call eval() first."

# These read a row only through a map, or not at all.
_UNCHANGED = {"conv", "conv_with_tail", "pool_sum", "pool_max", "parent_map", "invert"}
_UNCHANGED |= {"cell_size", "only_cloud"}


class Operators:
    """Each method with an operator's name takes the operator and its arguments."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        # Coordinates as they were given, their version, and the same with -1 in the spare rows.
        self._marked: dict[int, tuple[Tensor, int, Tensor]] = {}

    def run(self, op: Any, args: Any) -> Any:
        name = op._schema.name.removeprefix("gridkit::sparse_")
        if name in _UNCHANGED:
            return op(*args)
        if not hasattr(self, name):
            raise Refusal(f"{op._schema.name}, which waits for the GPU or reads all rows")
        return getattr(self, name)(op, *args)

    def holds_sites(self, address: int) -> bool:
        given = (entry[0] for entry in self._marked.values())
        return any(coords.untyped_storage().data_ptr() == address for coords in given)

    def _own(self, coords: Tensor) -> Tensor:
        self._marked[id(coords)] = coords, coords._version, coords
        return coords

    def _sites(self, coords: Tensor) -> Tensor:
        known = self._marked.get(id(coords))
        if known is None or known[1] != coords._version:
            known = coords, coords._version, self._ledger.filled(coords, -1)
            self._marked[id(coords)] = known
        return known[2]

    def _accept(self, verdict: Tensor, rows: int) -> None:
        for row in verdict:
            self._ledger.expect_no_row(row, rows)

    def quantize(
        self, _: Any, points: Tensor, sizes: Tensor, batch: Any, where: str, clouds: Any = None
    ) -> Tensor:
        cells = voxels.cells_of(points, sizes, batch, where, verdict := new_verdict(points), clouds)
        self._accept(verdict, len(points))
        return cells

    def voxels(self, op: Any, points: Tensor, sizes: Tensor, batch: Any, clouds: Any) -> Any:
        return self.distinct(op, self.quantize(op, points, sizes, batch, "voxelize", clouds))

    def checked(
        self, _: Any, coords: Tensor, shape: Any, batch_size: Any, distinct: bool
    ) -> Tensor:
        coords = self._ledger.filled(coords if coords.dtype == torch.int32 else coords.long(), -1)
        verdict = new_verdict(coords)
        copy = sites.checked_copy(coords, shape, batch_size, distinct, verdict)
        self._accept(verdict, len(coords))
        return self._own(copy)

    def _level(self, op: Any, coords: Tensor, reach: Reach, **outputs: Tensor) -> Tensor:
        capacity, verdict = self._ledger.next_capacity(op._schema.name), new_verdict(coords)
        made = levels.find_sites(self._sites(coords), reach, verdict, capacity, **outputs)
        self._accept(verdict[:1], len(coords))
        self._ledger.add_rows(op._schema.name, verdict[1])
        return self._own(made)

    def distinct(self, op: Any, coords: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows = memory.empty("graphed", [len(coords)], coords, torch.int64)
        capacity = self._ledger.next_capacity(op._schema.name)
        firsts = memory.empty("graphed", [capacity], coords, torch.int64)
        made = self._level(op, coords, Reach.of_itself(coords), rows=rows, firsts=firsts)
        return made, rows, firsts

    def reach(self, op: Any, coords: Tensor, *reach: Any) -> Tensor:
        return self._level(op, coords, Reach(*reach))

    def parents(self, op: Any, coords: Tensor, *reach: Any) -> tuple[Tensor, Tensor]:
        parents = memory.empty("graphed", [len(coords), 2], coords)
        return self._level(op, coords, Reach(*reach), parents=parents), parents

    def sorted(self, op: Any, coords: Tensor) -> Any:
        return op(self._ledger.filled(coords, torch.iinfo(torch.int32).max))

    def neighbors(self, op: Any, fine: Tensor, coarse: Tensor, *rest: Any) -> Any:
        return op(self._sites(fine), self._sites(coarse), *rest)

    def find(self, op: Any, coords: Tensor, *rest: Any) -> Any:
        return op(self._sites(coords), *rest)

    corners = find

    def batch(self, _: Any, coords: Tensor) -> Tensor:
        """The graph is for the number of clouds that the eager call had."""
        clouds = self._ledger.next_answer()
        if len(coords):
            self._ledger.expect(self._sites(coords)[:, 0].amax() + 1, clouds)
        return coords.new_empty(clouds, 0)

    def dense_index(self, _: Any, coords: Tensor, origin: Integers, shape: Integers) -> Tensor:
        verdict = sites.check_bounds(coords, *sites.bounds_of(origin, shape), new_verdict(coords))
        self._accept(verdict[:1], len(coords))
        return sites.index_from(coords, origin)

    def sum_rows(self, op: Any, values: Tensor, source: Any, target: Any, *rest: Any) -> Any:
        return op(
            values, source, None if target is None else self._ledger.filled(target, -1), *rest
        )

    def mean_rows(self, op: Any, values: Tensor, target: Tensor, *rest: Any) -> Any:
        return op(values, self._ledger.filled(target, -1), *rest)

    max_rows = mean_rows

    def cloud_norm(self, op: Any, features: Tensor, items: Tensor | None, *rest: Any) -> Any:
        if items is None:
            items = features.new_zeros(len(features), dtype=torch.int64)
        return op(features, self._ledger.filled(items, -1), *rest)

    def batch_norm(self, op: Any, *args: Any) -> Any:
        if args[6]:  # from_batch
            raise Refusal(*IN_TRAINING)
        return op(*args)
