"""Convolution through a map, and its two gradients."""

from typing import Any

import torch
from torch import Tensor

from gridkit.native import library, memory
from gridkit.native.launch import launch, runs_cuda_code
from gridkit.sparse._ops.maps import MAP_ARGUMENTS, inverse_of
from gridkit.sparse._ops.sites import integers


def _allow_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    # Since torch 2.9, reading allow_tf32 raises if the newer setting was used.
    precision = getattr(matmul, "fp32_precision", None)
    return bool(matmul.allow_tf32) if precision is None else precision == "tf32"


def _forward(
    features: Tensor, weight: Tensor, bias: Tensor | None, table: Tensor, order: Tensor, *_: object
) -> Tensor:
    out = memory.empty("convolution", [table.shape[1], weight.shape[2]], features)
    launch("conv_forward", features, weight, bias, table, order, _allow_tf32(), out)
    return out


def _input_gradient(
    grad_out: Tensor, weight: Tensor, table: Tensor, order: Tensor, mirror: list[int], groups: int
) -> Tensor:
    """The same convolution on the inverse map, with each group's weights transposed."""
    transposed = weight.unflatten(2, (groups, -1)).permute(0, 3, 2, 1)
    if mirror:
        transposed = transposed.index_select(0, integers(mirror, weight))
    return _forward(grad_out, transposed.flatten(2), None, table, order)


def _splits(features: Tensor, columns: int, shape: list[int]) -> int:
    """How many runs of rows are summed apart. Only shapes decide, so that the bits repeat."""
    offsets, group_in, channels_out = shape
    if not runs_cuda_code(features.device):
        return max(1, min(columns // 8192, 32, 2**22 // (offsets * group_in * channels_out)))
    group_out = channels_out * group_in // features.shape[1]
    blocks = offsets * -(-features.shape[1] // 64) * -(-group_out // 64)
    return max(1, min(-(-columns // 1024), 2048 // blocks))


def _weight_gradient(
    features: Tensor, grad_out: Tensor, table: Tensor, order: Tensor, groups: int
) -> Tensor:
    shape = [len(table), features.shape[1] // groups, grad_out.shape[1]]
    splits, wide = _splits(features, table.shape[1], shape), memory.wide(features.dtype)
    partials = memory.empty("convolution", [splits, *shape], features, wide)
    launch("conv_weight_gradient", features, grad_out, table, order, _allow_tf32(), partials)
    return (partials.sum(0) if splits > 1 else partials.view(shape)).to(features.dtype)


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, weight, _, *tables, ctx.mirror = inputs
    ctx.save_for_backward(features, weight, *tables)


def _backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    features, weight, table, order, *back = ctx.saved_tensors
    groups = features.shape[1] // weight.shape[1]
    grad_out = grad_out.contiguous()
    grad_features = grad_weight = grad_bias = None
    if ctx.needs_input_grad[0]:
        inverse = inverse_of(table, order, back[0], back[1], features.shape[0])
        grad_features = torch.ops.gridkit.sparse_conv_input_gradient(
            grad_out, weight, *inverse, ctx.mirror or [], groups
        )
    if ctx.needs_input_grad[1]:
        grad_weight = torch.ops.gridkit.sparse_conv_weight_gradient(
            features, grad_out, table, order, groups
        )
    if ctx.needs_input_grad[2]:
        grad_bias = grad_out.sum(0)
    return grad_features, grad_weight, grad_bias, None, None, None, None, None


# With a mirror, the inverse map is the map itself, and holds offset k in row mirror[k].
library.define(
    f"sparse_conv(Tensor features, Tensor weight, Tensor? bias, {MAP_ARGUMENTS}, int[]? mirror) "
    "-> Tensor",
    _forward,
    lambda features, weight, bias, table, *_: features.new_empty(table.shape[1], weight.shape[2]),
    _backward,
    _setup,
)
library.define(
    "sparse_conv_input_gradient(Tensor grad_out, Tensor weight, Tensor table, Tensor order, "
    "int[] mirror, SymInt groups) -> Tensor",
    _input_gradient,
    lambda grad, weight, table, order, mirror, groups: grad.new_empty(
        table.shape[1], weight.shape[1] * groups
    ),
)
library.define(
    "sparse_conv_weight_gradient(Tensor features, Tensor grad_out, Tensor table, Tensor order, "
    "SymInt groups) -> Tensor",
    _weight_gradient,
    lambda features, grad, table, order, groups: features.new_empty(
        table.shape[0], features.shape[1] // groups, grad.shape[1]
    ),
)
