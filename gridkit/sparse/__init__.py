"""Sparse tensors, and the layers of a network that works on them."""

import torch

from gridkit._stored import publish
from gridkit.sparse import (
    _onnx,
    _pytree,  # noqa: F401  It registers SparseTensor.
    engine,  # noqa: F401  It names the classes that a pickled layer holds.
)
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
from gridkit.sparse._graphed import graphed
from gridkit.sparse._init import kaiming_normal_
from gridkit.sparse._module import Module, Residual, Sequential
from gridkit.sparse._norm import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, SyncBatchNorm
from gridkit.sparse._pool import (
    AvgPool,
    GlobalAvgPool,
    GlobalMaxPool,
    GlobalSumPool,
    MaxPool,
    SumPool,
    Unpool,
)
from gridkit.sparse._tensor import SparseTensor, cat, prune
from gridkit.sparse._voxels import devoxelize, voxel_labels, voxelize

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
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "MaxPool",
    "Module",
    "Residual",
    "RowsOf",
    "Sequential",
    "SparseTensor",
    "SumPool",
    "SyncBatchNorm",
    "Unpool",
    "cat",
    "collate",
    "devoxelize",
    "graphed",
    "kaiming_normal_",
    "prune",
    "voxel_labels",
    "voxelize",
]
publish(__name__, map(globals().get, __all__))
torch.serialization.add_safe_globals([SparseTensor])  # For torch.load with weights_only=True.
_onnx.register_when_needed()
