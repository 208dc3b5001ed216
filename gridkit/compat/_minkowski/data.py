"""MinkowskiEngine.utils: quantising, hashing and batching clouds, and initialising kernels."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gridkit.compat import _settings
from gridkit.compat._minkowski.manager import CoordinateManager
from gridkit.compat._minkowski.points import floored
from gridkit.compat._names import renamed
from gridkit.native import arguments, memory
from gridkit.sparse import engine


def _tensor(values: Any) -> Tensor:
    """torch cannot share an array that is reversed or read-only."""
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, order="C"))


def _distinct(cells: Tensor) -> tuple[Tensor, Tensor]:
    """Each voxel's first point and each point's voxel, for any number of columns."""
    rows = cells.new_zeros(len(cells))
    # The engine takes 4 axes at a time. The voxel found so far goes in its batch column.
    for columns in cells.split(4, 1):
        both = torch.cat([rows.int()[:, None], columns], 1)
        _, rows, firsts = engine.distinct(both)
    return firsts, rows


def _quantized(
    points: Any, features: Any, labels: Any, ignore_label: int, size: Any, device: Any
) -> dict[str, Any]:
    """Each result has the type of the input that it is taken from, or else that of the points."""
    where = "sparse_quantize"
    points = points if isinstance(points, Tensor) else np.asarray(points)
    if size is not None:
        sizes = np.array(size.cpu() if isinstance(size, Tensor) else size)
        if sizes.shape not in ((), points.shape[1:]) or not (sizes > 0).all():
            raise ValueError(
                f"{where}: expected quantization_size above 0, for all axes or each, found {size}."
            )
        # In the points' own library, whose rounding decides the voxel.
        if isinstance(points, Tensor) and sizes.ndim:
            size = memory.constant(sizes.tolist(), torch.float32, points.device)
        points = points / size
    cells = _tensor(points)
    arguments.shaped(where, "coordinates", cells, "N", "D")
    cells = floored(where, cells.double() if cells.dtype == torch.int64 else cells).int().to(device)
    firsts, rows = _distinct(cells)

    def like(values: Tensor, model: Any) -> Any:
        return values if isinstance(model, Tensor) else values.cpu().numpy()

    found = {"coords": cells[firsts], "index": firsts, "inverse": rows}
    found = {name: like(values, points) for name, values in found.items()}
    if features is not None:
        values = _tensor(features)
        engine.check_row_count(where, "features", values, len(cells), "points")
        found["features"] = like(values[firsts.to(values.device)], features)
    if labels is not None:
        values = _tensor(labels).to(cells.device)
        engine.check_row_count(where, "labels", values, len(cells), "points")
        if values.shape[1:].numel() == 1:  # A column [M, 1] would broadcast against predictions.
            values = values.reshape(len(values))
        # Widened if need be, or -100 would become a label of its own among unsigned ones.
        signed = values.dtype.is_signed and (values.itemsize > 1 or -128 <= ignore_label < 128)
        values = values if signed else values.long()
        agreed = values[firsts]
        differs = (values != agreed[rows]).reshape(len(rows), values[:1].numel()).any(1)
        disputed = torch.zeros_like(firsts).index_add_(0, rows, differs.long()) > 0
        agreed.masked_fill_(disputed.view(-1, *[1] * (agreed.dim() - 1)), ignore_label)
        found["labels"] = like(agreed, labels)
    return found


def _picked(found: dict[str, Any], names: list[str]) -> Any:
    """Those of the named results that exist: a tuple, or the only one by itself."""
    values = tuple(found[name] for name in names if name in found)
    return values[0] if len(values) == 1 else values


def sparse_quantize(
    coordinates: Any = None,
    features: Any = None,
    labels: Any = None,
    ignore_label: int = -100,
    return_index: bool = False,
    return_inverse: bool = False,
    return_maps_only: bool = False,
    quantization_size: Any = None,
    device: torch.device | str = "cpu",
    **older: Any,
) -> Any:
    """As in 0.5, where the coordinates and maps are tensors unless there are labels."""
    points, features = renamed("sparse_quantize", older, coords=coordinates, feats=features)
    found = _quantized(points, features, labels, ignore_label, quantization_size, device)
    index = ["index"] if return_index else []
    inverse = ["inverse"] if return_inverse else []
    if labels is None:
        found |= {name: _tensor(found[name]).to(device) for name in ("coords", "index", "inverse")}
        if return_maps_only:
            return _picked(found, ["index", *inverse])
    return _picked(found, ["coords", "features", "labels", *index, *inverse])


def older_sparse_quantize(
    coords: Any,
    feats: Any = None,
    labels: Any = None,
    ignore_label: int = -100,
    return_index: bool = False,
    return_inverse: bool = False,
    quantization_size: Any = None,
) -> Any:
    """As in 0.4, where `return_index` gives the indices in place of coordinates and features."""
    found = _quantized(coords, feats, labels, ignore_label, quantization_size, "cpu")
    first = ["index"] if return_index else ["coords", "features"]
    inverse = ["inverse"] if return_inverse else []
    return _picked(found, [*first, "labels", *inverse])


def quantize(coords: Any) -> Any:
    """Each voxel's first point, and each point's voxel."""
    return _picked(_quantized(coords, None, None, 0, None, "cpu"), ["index", "inverse"])


def quantize_label(coords: Any, labels: Any, invalid_label: int) -> Any:
    found = _quantized(coords, None, labels, invalid_label, None, "cpu")
    return _picked(found, ["index", "inverse", "labels"])


def unique_coordinate_map(coordinates: Tensor, tensor_stride: Any = 1) -> tuple[Tensor, Tensor]:
    """As `quantize`, for coordinates with a batch index, and on their device."""
    axes = engine.check_coords("unique_coordinate_map", "coordinates", coordinates)
    return CoordinateManager(axes).insert_and_map(coordinates, tensor_stride)[1]


def batched_coordinates(
    coords: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None
) -> Tensor:
    where = "batched_coordinates"
    if (isinstance(coords, (Tensor, np.ndarray)) and coords.ndim != 3) or len(coords) == 0:
        raise ValueError(f"{where}: expected a list of clouds [N, D].\nFor one, pass [coords].")
    parts: list[Tensor] = []
    for item, cloud in enumerate(map(_tensor, coords)):
        axes = parts[0].shape[1] - 1 if parts else "D"  # As many as the first cloud has.
        arguments.shaped(where, "coordinates", cloud, "N", axes)
        if not dtype.is_floating_point:
            cloud = floored(where, cloud)
        cloud = cloud.to(device or "cpu", dtype)
        parts.append(torch.nn.functional.pad(cloud, (1, 0), value=item))
    return torch.cat(parts)


def sparse_collate(
    coords: Sequence[Any],
    feats: Sequence[Any],
    labels: Sequence[Any] | None = None,
    dtype: torch.dtype = torch.int32,
    device: Any = None,
) -> tuple[Any, ...]:
    """Labels that are no arrays, such as a class for each cloud, stay a list."""
    if device is None and len(coords) and isinstance(coords[0], Tensor):
        device = coords[0].device
    if _settings.minkowski_version == "0.4":  # It rounds towards zero here, and only here.
        coords = [_tensor(cloud).double().trunc() for cloud in coords]
    batched = batched_coordinates(coords, dtype, device)
    expected = [len(cloud) for cloud in coords]
    counts = [len(part) for part in feats]
    if counts != expected:
        raise ValueError(f"sparse_collate: expected features with {expected} rows, found {counts}.")
    joined = batched, torch.cat([_tensor(part) for part in feats])
    if labels is None:
        return joined
    if not isinstance(labels[0], (Tensor, np.ndarray)):
        return *joined, list(labels)
    return *joined, torch.cat([torch.atleast_1d(_tensor(part)) for part in labels])


def batch_sparse_collate(
    data: Sequence[Any], dtype: torch.dtype = torch.int32, device: Any = None
) -> tuple[Any, ...]:
    columns: list[Any] = list(zip(*data, strict=True))
    return sparse_collate(*columns, **{"dtype": dtype, "device": device})


class SparseCollation:
    """A `collate_fn` that leaves out the clouds beyond `limit_numpoints` points."""

    def __init__(
        self, limit_numpoints: int = -1, dtype: torch.dtype = torch.int32, device: Any = None
    ) -> None:
        self.limit_numpoints, self.dtype, self.device = limit_numpoints, dtype, device

    def __call__(self, list_data: Sequence[Any]) -> tuple[Any, ...]:
        totals = itertools.accumulate(len(sample[0]) for sample in list_data)
        count = sum(self.limit_numpoints <= 0 or n <= self.limit_numpoints for n in totals)
        if count == 0:
            raise ValueError(
                f"SparseCollation: expected a first cloud of at most {self.limit_numpoints} points."
                "\nRaise limit_numpoints, or crop the clouds."
            )
        if count < len(list_data):
            warnings.warn(
                f"Only {count} of {len(list_data)} clouds fit in {self.limit_numpoints} points.",
                stacklevel=2,
            )
        return batch_sparse_collate(list_data[:count], self.dtype, self.device)


def fnv_hash_vec(arr: Any) -> NDArray[np.uint64]:
    """64-bit FNV-1 over the columns of each row."""
    columns = np.asarray(arr).astype(np.int64).astype(np.uint64).T
    hashes = np.full(columns.shape[1], 0xCBF29CE484222325, np.uint64)
    for column in columns:
        hashes = hashes * np.uint64(0x100000001B3) ^ column
    return hashes


def ravel_hash_vec(arr: Any) -> NDArray[np.uint64]:
    """Each row's place in the box around all rows."""
    cells = (np.asarray(arr) - np.min(arr, 0)).astype(np.int64)
    return np.asarray(np.ravel_multi_index(tuple(cells.T), cells.max(0) + 1), np.uint64)


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: Any = "fan_in", nonlinearity: Any = "leaky_relu"
) -> Tensor:
    """For a kernel `[K, Cin, Cout]`. One of two axes is read as torch reads it, as in 0.5."""
    as_in_torch = tensor.detach().permute(2, 1, 0) if tensor.dim() == 3 else tensor.detach()
    drawn = torch.nn.init.kaiming_normal_(torch.empty_like(as_in_torch), a, mode, nonlinearity)
    as_in_torch.copy_(drawn)
    return tensor
