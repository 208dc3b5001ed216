"""Lets cross_check compare sparse maps, which a GPU sorts and the CPU packs.

The CPU's kernels read a GPU's form too, so only the operators that make a map need this.
"""

from typing import Any

from torch import Tensor

# With the place of the argument `packs`.
_MAKERS = {
    "gridkit::sparse_neighbors": 5,
    "gridkit::sparse_parent_map": 4,
    "gridkit::sparse_invert": 3,
}


def is_made_on_a_gpu(name: str, inputs: list[Tensor]) -> bool:
    return name in _MAKERS and inputs[0].is_cuda


def without_packing(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return *args[: _MAKERS[name]], False


def in_row_order(table: Tensor, order: Tensor) -> list[Tensor]:
    """The order stays in the result, so that a row that is missing or repeated shows."""
    rows, columns = order.cpu().sort(stable=True)
    return [table.cpu()[:, columns], rows]
