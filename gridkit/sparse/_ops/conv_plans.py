"""The tiles and the scratch memory of the convolutions, most of which only a GPU needs."""

import functools
from math import ceil
from typing import Any

import torch
from torch import Tensor

from gridkit.native import memory
from gridkit.sparse._ops import tiles

_CHUNK = 16  # The kernels copy this many bytes at a time, and need rows of whole chunks.
_EMULATED_PROCESSORS = 108  # The emulator runs CUDA code on CPU tensors, planned for an A100.
# A block adds up its legs in its output. Whole offsets have no wider one than the gradient itself,
# so they get one leg of 16-bit values at most: kLeg in csrc/sparse/conv_gradient_cuda.cu.
_LONGEST_WHOLE_OFFSET = 32768
_LONGEST_SHARE = 2**19  # In entries of the map, so that a share has at most about 500 legs.

NO_FORWARD_PLAN: dict[str, Any] = {
    "allow_tf32": False,
    "tile": 0,
    "padded_features": None,
    "padded_weight": None,
    "partials": None,
}


@functools.cache
def processors(device: torch.device) -> int:
    if device.type != "cuda":
        return _EMULATED_PROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def _allow_tf32(features: Tensor) -> bool:
    if features.dtype != torch.float32:
        return False
    matmul = torch.backends.cuda.matmul
    # Since torch 2.9, reading allow_tf32 raises if the newer setting was used.
    precision = getattr(matmul, "fp32_precision", None)
    return bool(matmul.allow_tf32) if precision is None else precision == "tf32"


def _padded(like: Tensor, leading: list[int], length: int, groups: int) -> Tensor:
    """Room for rows in which each group's `length` channels are filled up to whole chunks."""
    chunk = _CHUNK // like.itemsize
    return memory.empty("convolution", [*leading, ceil(length / chunk) * chunk * groups], like)


def _room_for_rows(rows: Tensor, length: int, groups: int) -> Tensor | None:
    if (rows.data_ptr() | length * rows.itemsize) % _CHUNK == 0:
        return None
    return _padded(rows, [rows.shape[0]], length, groups)


def _room_for_weight(weight: Tensor, strides: list[int], layer: tiles.Layer) -> Tensor | None:
    offset, depth, column = strides
    along, across = (layer.group_out, depth) if column == 1 else (layer.group_in, column)
    if (weight.data_ptr() | (offset | along | across) * weight.itemsize) % _CHUNK == 0:
        return None
    return _padded(weight, [layer.offsets, layer.group_in], layer.group_out, layer.groups)


def _partials(like: Tensor, *shape: int) -> Tensor:
    return memory.empty("convolution", shape, like, memory.wide(like.dtype))


def _layer(features: Tensor, weight: Tensor, columns: int) -> tiles.Layer:
    offsets, group_in, channels = weight.shape
    groups = features.shape[1] // group_in
    return tiles.Layer(columns, offsets, group_in, channels // groups, groups)


def plan_forward(
    features: Tensor, weight: Tensor, strides: list[int], out: Tensor
) -> dict[str, Any]:
    """The arguments of `conv_forward` that only a GPU reads."""
    layer, tf32 = _layer(features, weight, out.shape[0]), _allow_tf32(features)
    if layer.group_in == layer.group_out == 1:
        return NO_FORWARD_PLAN
    widest = 128 if tf32 else 256 // features.itemsize
    width, shares, rows = tiles.forward(layer, processors(features.device), widest)
    return {
        "allow_tf32": tf32,
        "tile": width,
        "padded_features": _room_for_rows(features, layer.group_in, layer.groups),
        "padded_weight": _room_for_weight(weight, strides, layer),
        "partials": _partials(out, shares, rows, out.shape[1]) if shares > 1 else None,
    }


def plan_gradient(features: Tensor, grad_out: Tensor, out: Tensor) -> dict[str, Any]:
    """The same for `conv_weight_gradient`."""
    layer, count = _layer(features, out, grad_out.shape[0]), processors(features.device)
    if layer.group_in == layer.group_out == 1:
        return plan_runs(out, tiles.depthwise_runs(layer, count))
    side, shares = tiles.gradient(layer, count, 256 // features.itemsize)
    if layer.columns > _LONGEST_WHOLE_OFFSET:
        shares = shares or layer.offsets
        # A multiple fills the SMs as evenly.
        shares *= ceil(layer.columns * layer.offsets / (shares * _LONGEST_SHARE))
    counts = partials = None
    if shares > 0:
        stretches = ceil(layer.columns / tiles.STRETCH)
        counts = memory.empty("convolution", [layer.offsets, stretches + 1], out, torch.int32)
        partials = _partials(out, shares + layer.offsets - 1, *out.shape[1:])
    return {
        "allow_tf32": _allow_tf32(features),
        "tile": side,
        "padded_features": _room_for_rows(features, layer.group_in, layer.groups),
        "padded_gradients": _room_for_rows(grad_out, layer.group_out, layer.groups),
        "counts": counts,
        "partials": partials,
    }


def plan_runs(out: Tensor, runs: int) -> dict[str, Any]:
    """For a weight gradient that sums runs of columns apart: the CPU's, or a depthwise one."""
    partials = None
    if runs > 1 or out.itemsize == 2:
        offsets, group_in, channels = out.shape
        partials = _partials(out, runs * offsets, group_in, channels)
    return {
        "allow_tf32": False,
        "tile": 0,
        "padded_features": None,
        "padded_gradients": None,
        "counts": None,
        "partials": partials,
    }
