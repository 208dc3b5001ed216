"""The refusal of points whose dtype cannot tell neighbouring cells apart."""

import torch

from gridkit.sparse import engine


def check_resolved(where: str, dtype: torch.dtype, farthest: float) -> None:
    """`farthest` is the largest distance from the origin on any axis, in cells."""
    limit = engine.resolved_cells(dtype)
    if dtype != torch.float64 and farthest > limit:
        raise ValueError(
            f"{where}: expected points in {dtype} within {limit:,} cells of the origin, found "
            f"{farthest:,.0f} cells. That dtype is too coarse there, so cells would merge.\n"
            "Subtract the cloud's centre while the points are still in float64."
        )
