"""The tiles and the scratch memory of the CUDA convolutions."""

from typing import NamedTuple

import torch
from torch import Tensor

from gridkit.native import memory
from gridkit.native.launch import launch
from gridkit.sparse._ops import tiles


class Plan(NamedTuple):
    """The arguments of `conv_forward` that only a GPU reads."""

    allow_tf32: bool
    tile: int
    partials: Tensor | None


NO_PLAN = Plan(allow_tf32=False, tile=0, partials=None)


def _allow_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    # Since torch 2.9, reading allow_tf32 raises if the newer setting was used.
    precision = getattr(matmul, "fp32_precision", None)
    return bool(matmul.allow_tf32) if precision is None else precision == "tf32"


def plan_forward(features: Tensor, weight: Tensor, out: Tensor) -> Plan:
    offsets, group_in, channels = weight.shape
    groups, tf32, partials = features.shape[1] // group_in, _allow_tf32(), None
    width, shares = tiles.forward(len(out), offsets, group_in, channels // groups, groups)
    if shares > 1 and (features.itemsize == 2 or tf32):
        partials = memory.empty("convolution", [shares, *out.shape], out, torch.float32)
    return Plan(tf32, width, partials)


def weight_gradient(
    features: Tensor, grad_out: Tensor, table: Tensor, order: Tensor, shape: list[int]
) -> Tensor:
    offsets, group_in, channels = shape
    groups = features.shape[1] // group_in
    side, runs = tiles.gradient(len(order), offsets, group_in, channels // groups, groups)
    partials = memory.empty("convolution", [runs, *shape], features, memory.wide(features.dtype))
    launch(
        "conv_weight_gradient",
        features=features,
        grad_out=grad_out,
        table=table,
        order=order,
        allow_tf32=_allow_tf32(),
        tile=side,
        partials=partials,
    )
    if runs == 1 and partials.dtype == features.dtype:
        return partials.view(shape)
    gradient = memory.empty("convolution", shape, features)
    launch("sum_partials", partials=partials, out=gradient)
    return gradient
