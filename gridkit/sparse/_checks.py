"""Checks of the sparse layers' arguments that also hold while a graph is traced."""

import torch
from torch import Tensor, nn

from gridkit.native import arguments
from gridkit.sparse._ops.segments import REDUCTIONS

# LiDAR files hold x, y, z and an intensity, and every column of the points counts as an axis.
EXTRA_COLUMNS = (
    "If the columns after x, y and z are features, such as intensity, use "
    "voxelize(points[:, :3], voxel_size, features=points)."
)


def rows(where: str, name: str, value: Tensor, count: int, of: str) -> None:
    # While tracing, a number of rows may be unknown, and can be asserted but not compared.
    if torch.compiler.is_compiling():
        torch._check(value.shape[0] == count)
    elif value.shape[0] != count:
        raise ValueError(
            f"{where}: expected {name} with one row for each of {count} {of}, found "
            f"{list(value.shape)}."
        )


def features(where: str, value: Tensor, owners: Tensor, of: str) -> None:
    arguments.tensor(where, "features", value)
    if value.dtype not in arguments.FLOATS or value.dim() != 2:
        arguments.floats(where, "features", value, "N", "C")
    if torch.compiler.is_compiling() or value.shape[0] != owners.shape[0]:
        rows(where, "features", value, owners.shape[0], of)
    if value.device != owners.device:
        arguments.same_device(where, **{"features": value, f"the {of}": owners})


def beside_layer(where: str, features: Tensor, layer: nn.Module) -> None:
    """That a normalisation's or a linear layer's tensors are on the device of the features."""
    names = "weight", "bias", "running_mean", "running_var"
    found = {name: getattr(layer, name, None) for name in names}
    tensors = {name: value for name, value in found.items() if isinstance(value, Tensor)}
    arguments.same_device(where, features=features, **tensors)


def call_layer(layer: nn.Module, features: Tensor) -> Tensor:
    """Devices are checked only after a failure, as the layer's hooks may move its weights."""
    try:
        out: Tensor = layer(features)
    except RuntimeError:
        beside_layer(type(layer).__name__, features, layer)
        raise
    return out


def whole_numbers(where: str, name: str, value: Tensor, advice: str) -> None:
    arguments.tensor(where, name, value)
    if value.dtype.is_floating_point or value.dtype.is_complex or value.dtype == torch.bool:
        raise TypeError(f"{where}: expected {name} as integers, found {value.dtype}.\n{advice}")


def reduction(where: str, name: str, how: str) -> None:
    if how not in REDUCTIONS:
        raise ValueError(f"{where}: expected {name} to be one of {REDUCTIONS}, found {how!r}.")


def autocasting(tensor: Tensor) -> bool:
    # Reading a device's type is slow.
    kind = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)


def same_dtype(where: str, first: str, one: Tensor, second: str, other: Tensor) -> None:
    if one.dtype != other.dtype:
        raise TypeError(
            f"{where}: expected one dtype, found {first} in {one.dtype} and {second} in "
            f"{other.dtype}.\nConvert one of them with .to(), or use torch.autocast."
        )
