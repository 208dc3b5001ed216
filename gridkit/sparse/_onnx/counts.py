"""The operators that check counts and values as the graph runs."""

from gridkit.sparse._onnx.exporter import translates
from gridkit.sparse._onnx.graph import Array, Size, checked, full, size


@translates("sparse_only_cloud")
def _only_cloud(points: Array, clouds: Size) -> Array:
    message = "devoxelize expected `batch` for a tensor of several clouds"
    return checked(full([points.size()], 0), size(clouds) <= 1, message)


@translates("sparse_rows_for_statistics")
def _rows_for_statistics(values: Array, updates: bool = False) -> Array:
    if updates:
        raise NotImplementedError(
            "gridkit.sparse: expected batch normalisation in eval mode, found one in training "
            "mode, whose statistics an ONNX file cannot update.\nCall model.eval() first."
        )
    rows = values.size()
    message = "batch normalisation expected more than 1 row for its statistics"
    return checked(rows, ~rows.equals(1), message).reshape().to(values.dtype)


@translates("sparse_unless")
def _unless(value: Array, wrong: Array, expected: str) -> Array:
    return checked(value, ~wrong, expected)
