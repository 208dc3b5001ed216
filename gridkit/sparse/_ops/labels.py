"""The operator that lets the points of each voxel vote for its label."""

import torch
from torch import Tensor

from gridkit.native import library, memory
from gridkit.sparse._ops.levels import SITES_OF_ROWS
from gridkit.sparse._ops.sites import unknown_size

_NAME = "voxel_labels"


def _vote(labels: Tensor, rows: Tensor, ignore_index: int) -> Tensor:
    """Only the pairs of a voxel and a label that occur are counted, so a label may be any size."""
    if labels.dim() != 1 or rows.shape != labels.shape:
        raise ValueError(
            f"{_NAME}: expected labels and rows of one shape [N], found {list(labels.shape)} and "
            f"{list(rows.shape)}."
        )
    values, rows = labels.long(), rows.long()
    voxels = max(0, int(rows.max()) + 1) if len(rows) else 0
    out = memory.empty(_NAME, [voxels], values).fill_(ignore_index)
    voters = ((values != ignore_index) & (rows >= 0)).nonzero()[:, 0]
    if len(voters):
        # A label's rank among the distinct ones is small enough to share an integer with a row.
        distinct, ranks = values[voters].unique(return_inverse=True)
        kinds = len(distinct)
        pairs, votes = (rows[voters] * kinds + ranks).unique(return_counts=True)
        # The most votes give the lowest score, and among equals the smallest label does.
        scores = pairs % kinds - votes * kinds
        best = torch.zeros_like(out).scatter_reduce_(0, pairs // kinds, scores, "amin")
        out = torch.where(best < 0, distinct[best % kinds], out)
    limits = torch.iinfo(labels.dtype)
    if not limits.min <= ignore_index <= limits.max and (out == ignore_index).any():
        raise ValueError(
            f"{_NAME}: expected an ignore_index that {labels.dtype} can hold, for the voxels that "
            f"have no point, found {ignore_index}.\n"
            "Pass another, or convert the labels with .long()."
        )
    return out.to(labels.dtype)


def _vote_fake(labels: Tensor, rows: Tensor, ignore_index: int) -> Tensor:
    # Before 2.13, torch traces a loss only if it knows that voxels and labels are equally many.
    is_known = torch.__version__ < "2.13" and hasattr(rows, SITES_OF_ROWS) and rows._version == 0
    return labels.new_empty(getattr(rows, SITES_OF_ROWS) if is_known else unknown_size(rows))


library.define(
    "sparse_vote(Tensor labels, Tensor rows, SymInt ignore_index) -> Tensor",
    _vote,
    _vote_fake,
    waits=True,
)
