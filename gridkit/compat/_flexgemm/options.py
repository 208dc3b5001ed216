"""FlexGEMM's settings. They choose among its kernels, but for `SERIALIZATION_MODE`.

Programs read them from their modules and assign to them there, so that is where they are kept.
"""

import functools
import sys

from gridkit.compat._names import by_name

_CONVOLUTIONS, _SAMPLING = "flex_gemm.ops.spconv", "flex_gemm.ops.grid_sample"


class Algorithm:
    EXPLICIT_GEMM = "explicit_gemm"
    IMPLICIT_GEMM = "implicit_gemm"
    IMPLICIT_GEMM_SPLITK = "implicit_gemm_splitk"
    MASKED_IMPLICIT_GEMM = "masked_implicit_gemm"
    MASKED_IMPLICIT_GEMM_SPLITK = "masked_implicit_gemm_splitk"


class SerializationMode:
    BXYZ = 0
    Z_ORDER = 1
    HILBERT = 2


class SparseConv3dOutCoordAlgorithm:
    HASHMAP = 0
    EXPAND_UNIQUE = 1


_ALGORITHMS = [value for name, value in vars(Algorithm).items() if name.isupper()]
_CURVES = {
    SerializationMode.BXYZ: None,
    SerializationMode.Z_ORDER: "z_order",
    SerializationMode.HILBERT: "hilbert",
}


def set_algorithm(algorithm: str) -> None:
    if algorithm not in _ALGORITHMS:
        raise ValueError(f"set_algorithm: expected one of {_ALGORITHMS}, found {algorithm!r}.")
    setattr(sys.modules[_CONVOLUTIONS], "ALGORITHM", algorithm)  # noqa: B010


def _set_hashmap_ratio(module: str, ratio: float) -> None:
    setattr(sys.modules[module], "HASHMAP_RATIO", ratio)  # noqa: B010


def _hashmap_options(module: str) -> dict[str, object]:
    setter = functools.partial(_set_hashmap_ratio, module)
    return {"HASHMAP_RATIO": 2.0, "set_hashmap_ratio": setter}


def of_convolutions() -> dict[str, object]:
    return {
        **by_name(Algorithm, SerializationMode, SparseConv3dOutCoordAlgorithm, set_algorithm),
        **_hashmap_options(_CONVOLUTIONS),
        "ALGORITHM": Algorithm.MASKED_IMPLICIT_GEMM_SPLITK,
        "OUT_COORD_ALGO": SparseConv3dOutCoordAlgorithm.HASHMAP,
        "OUT_COORD_HASHMAP_RATIO": 1.1,
        "SERIALIZATION_MODE": SerializationMode.BXYZ,
    }


def of_sampling() -> dict[str, object]:
    return _hashmap_options(_SAMPLING)


def curve_of_new_rows() -> str | None:
    """None if they are sorted by their coordinates."""
    mode = sys.modules[_CONVOLUTIONS].SERIALIZATION_MODE
    if mode not in _CURVES:
        raise ValueError(
            f"sparse_conv3d: expected a SERIALIZATION_MODE among {list(_CURVES)}, found {mode!r}."
            "\nAssign a member of SerializationMode."
        )
    return _CURVES[mode]


def get_autotune_cache() -> dict[str, object]:
    return {}


def load_autotune_cache(path_or_cache: object = None) -> None:
    """gridkit's kernels are not tuned."""


def save_autotune_cache(path: object = None) -> None:
    """It writes nothing, so that the real library's file stays as it is."""
