"""MinkowskiEngine's enumerations of modes, and what it says of the machine."""

import enum

import torch


class MinkowskiAlgorithm(enum.Enum):
    """Has no effect."""

    DEFAULT = 0
    MEMORY_EFFICIENT = 1
    SPEED_OPTIMIZED = 2


class ConvolutionMode(enum.Enum):
    """Has no effect."""

    DEFAULT = 0
    DIRECT_GEMM = 1
    COPY_GEMM = 2


class CoordinateMapType(enum.Enum):
    """Has no effect: sites are on the device of their features."""

    CPU = 0
    CUDA = 1


class GPUMemoryAllocatorType(enum.Enum):
    """Has no effect: torch allocates everything."""

    PYTORCH = 0
    CUDA = 1


class BroadcastMode(enum.Enum):
    ELEMENTWISE_ADDITON = 0  # MinkowskiEngine's spelling.
    ELEMENTWISE_MULTIPLICATION = 1


class PoolingMode(enum.Enum):
    """What follows POOLING in a name chooses an algorithm, and has no effect."""

    LOCAL_SUM_POOLING = 0
    LOCAL_AVG_POOLING = 1
    LOCAL_MAX_POOLING = 2
    GLOBAL_SUM_POOLING_DEFAULT = 3
    GLOBAL_AVG_POOLING_DEFAULT = 4
    GLOBAL_MAX_POOLING_DEFAULT = 5
    GLOBAL_SUM_POOLING_KERNEL = 6
    GLOBAL_AVG_POOLING_KERNEL = 7
    GLOBAL_MAX_POOLING_KERNEL = 8
    GLOBAL_SUM_POOLING_PYTORCH_INDEX = 9
    GLOBAL_AVG_POOLING_PYTORCH_INDEX = 10
    GLOBAL_MAX_POOLING_PYTORCH_INDEX = 11


def _modes(scope: str) -> dict[PoolingMode, str]:
    """The "LOCAL" or "GLOBAL" modes, each with the engine's name for its reduction."""
    reductions = {"SUM": "sum", "AVG": "mean", "MAX": "max"}
    fitting = [mode for mode in PoolingMode if mode.name.startswith(scope)]
    return {mode: reductions[mode.name.split("_")[1]] for mode in fitting}


def reduction_of(where: str, mode: object, scope: str) -> str:
    modes = _modes(scope)
    if not isinstance(mode, PoolingMode) or mode not in modes:
        raise ValueError(
            f"{where}: expected a {scope} PoolingMode, found {mode!r}.\n"
            f"Pass one such as {next(iter(modes))}."
        )
    return modes[mode]


def mode_of(reduction: str, scope: str) -> PoolingMode:
    """The last that fits, which is MinkowskiEngine's default."""
    return {how: mode for mode, how in _modes(scope).items()}[reduction]


def set_gpu_allocator(backend: GPUMemoryAllocatorType) -> None:
    """Has no effect."""


def set_coordinate_map_type(coordinate_map_type: CoordinateMapType) -> None:
    """Has no effect."""


def is_cuda_available() -> bool:
    return torch.cuda.is_available()


def cuda_version() -> int:
    """That of torch, such as 12040 for 12.4, or -1 if it has none."""
    if torch.version.cuda is None:
        return -1
    major, minor = torch.version.cuda.split(".")[:2]
    return 1000 * int(major) + 10 * int(minor)


def get_gpu_memory_info() -> tuple[int, int]:
    """The free bytes, and all."""
    return torch.cuda.mem_get_info() if is_cuda_available() else (0, 0)
