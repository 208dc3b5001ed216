"""Sparse tensors, and the layers of a network that works on them."""

from gridkit.sparse._collate import RowsOf, collate
from gridkit.sparse._conv import (
    Conv1d,
    Conv2d,
    Conv3d,
    Conv4d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    ConvTranspose4d,
)
from gridkit.sparse._module import Module, Sequential
from gridkit.sparse._norm import BatchNorm, InstanceNorm, LayerNorm, SyncBatchNorm
from gridkit.sparse._pool import (
    AvgPool,
    GlobalAvgPool,
    GlobalMaxPool,
    GlobalSumPool,
    MaxPool,
    SumPool,
)
from gridkit.sparse._tensor import SparseTensor, cat, prune
from gridkit.sparse._voxels import devoxelize, voxelize

__all__ = [
    "AvgPool",
    "BatchNorm",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "Conv4d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "ConvTranspose4d",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GlobalSumPool",
    "InstanceNorm",
    "LayerNorm",
    "MaxPool",
    "Module",
    "RowsOf",
    "Sequential",
    "SparseTensor",
    "SumPool",
    "SyncBatchNorm",
    "cat",
    "collate",
    "devoxelize",
    "prune",
    "voxelize",
]
