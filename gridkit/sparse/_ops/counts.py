"""Checks of counts and values that a traced graph knows only when it runs.

Each returns a tensor that its caller needs, so that no compiler drops it.
"""

import torch
from torch import Tensor

from gridkit.native import library


def _only_cloud(points: Tensor, clouds: int) -> Tensor:
    """The batch index of points that were given none."""
    if clouds > 1:
        raise ValueError(
            f"devoxelize: expected `batch` for a tensor of {clouds} clouds, found none.\n"
            "Pass each point's batch index."
        )
    return points.new_zeros(points.shape[:1], dtype=torch.int64)


library.define(
    "sparse_only_cloud(Tensor points, SymInt clouds) -> Tensor",
    _only_cloud,
    lambda points, clouds: points.new_empty(points.shape[:1], dtype=torch.int64),
)


def _rows_for_statistics(values: Tensor, updates: bool = False) -> Tensor:
    """Their number. torch's batch normalisation refuses a single row with these words.

    `updates` tells an export to ONNX that running statistics will change.
    """
    if len(values) == 1:
        raise ValueError(
            "Expected more than 1 value per channel when training, got input size "
            f"{values.shape}.\nUse a larger batch, or call eval()."
        )
    return values.new_full((), len(values))


library.define(
    "sparse_rows_for_statistics(Tensor values, bool updates=False) -> Tensor",
    _rows_for_statistics,
    lambda values, *_: values.new_empty(()),
)


def _unless(value: Tensor, wrong: Tensor, expected: str) -> Tensor:
    if wrong:
        raise ValueError(f"{expected}.\nRun the model without tracing to see what was found.")
    return value.clone()


library.define(
    "sparse_unless(Tensor value, Tensor wrong, str expected) -> Tensor",
    _unless,
    lambda value, *_: torch.empty_like(value),
    lambda ctx, gradient: (gradient, None, None),
    waits=True,
)
