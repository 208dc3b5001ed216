"""Sums, means and maxima of rows, along pairs of rows that the program lists itself.

`is_sorted` and `cuda_spmm_alg` choose among MinkowskiEngine's algorithms, and have no effect.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gridkit.native import arguments, memory
from gridkit.sparse import engine


def _flat(where: str, name: str, values: Tensor) -> Tensor:
    """MinkowskiEngine's CUDA code reads the memory, so a column `[P, 1]` does for `[P]`."""
    arguments.tensor(where, name, values)
    return values[:, 0] if values.shape[1:] == (1,) else values


def _row_numbers(where: str, name: str, rows: Tensor, count: int) -> Tensor:
    """Checked, as the engine would skip a row that does not exist."""
    rows = _flat(where, name, rows)
    arguments.shaped(where, name, rows, "P")
    numbers = rows.long()
    wrong = (numbers < 0) | (numbers >= count) | (numbers != rows)
    return engine.unless(
        wrong,
        numbers,
        f"{where}: expected {name} that exist",
        lambda: (
            f"{rows[wrong][0].item()}, which is not from 0 to {count - 1}.\n"
            "Leave out the pairs that have no such row."
        ),
    )


def _reduced(
    where: str,
    rows: Tensor,
    cols: Tensor,
    vals: Tensor | None,
    size: Sequence[int],
    mat: Tensor,
    how: str,
) -> Tensor:
    # A limit on a traced number of rows would have to be stated in the export's `Dim`.
    is_traced = torch.compiler.is_compiling()
    count, sources = size if is_traced else arguments.integers(where, "size", size, 2, 0, 2**31 - 1)
    arguments.tensor(where, "the features", mat)
    arguments.floats(where, "features", mat, sources, "C")
    rows = _row_numbers(where, "output rows", rows, count)
    cols = _row_numbers(where, "input rows", cols, sources)
    engine.check_row_count(where, "input rows", cols, rows.shape[0], "output rows")
    arguments.same_device(where, output_rows=rows, input_rows=cols, features=mat)
    if vals is None:
        return engine.reduce_rows(engine.take_rows(mat, cols), rows, count, how).to(mat.dtype)
    vals = _flat(where, "vals", vals)
    arguments.shaped(where, "vals", vals, rows.shape[0])
    arguments.same_device(where, vals=vals, features=mat)
    weights = vals.detach().to(memory.wide(mat.dtype))
    return engine.weighted_rows(mat, cols, rows, weights, count).to(mat.dtype)


def spmm(
    rows: Tensor,
    cols: Tensor,
    vals: Tensor,
    size: Sequence[int],
    mat: Tensor,
    is_sorted: bool = False,
    cuda_spmm_alg: int = 1,
) -> Tensor:
    """A sparse matrix of `size` times `mat`. As in MinkowskiEngine, `vals` get no gradient."""
    return _reduced("spmm", rows, cols, vals, size, mat, "sum")


class MinkowskiSPMMFunction:
    @staticmethod
    def apply(
        rows: Tensor,
        cols: Tensor,
        vals: Tensor,
        size: Sequence[int],
        mat: Tensor,
        cuda_spmm_alg: int = 1,
    ) -> Tensor:
        return _reduced("MinkowskiSPMMFunction", rows, cols, vals, size, mat, "sum")


class MinkowskiSPMMAverageFunction:
    @staticmethod
    def apply(
        rows: Tensor, cols: Tensor, size: Sequence[int], mat: Tensor, cuda_spmm_alg: int = 1
    ) -> Tensor:
        return _reduced("MinkowskiSPMMAverageFunction", rows, cols, None, size, mat, "mean")


class MinkowskiDirectMaxPoolingFunction:
    @staticmethod
    def apply(
        in_map: Tensor, out_map: Tensor, in_feat: Tensor, out_nrows: int, is_sorted: bool = False
    ) -> Tensor:
        size = torch.Size([out_nrows, in_feat.shape[0]])
        where = "MinkowskiDirectMaxPoolingFunction"
        return _reduced(where, out_map, in_map, None, size, in_feat, "max")
