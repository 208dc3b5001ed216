"""The libraries that have a drop-in."""

import importlib
from types import ModuleType
from typing import NamedTuple


class Library(NamedTuple):
    packages: list[str]  # The imports that it answers, with everything below them.
    # The module that has their contents in modules(). For a name that is not supported, it has
    # ALTERNATIVES by a part of the name, of which the first that fits counts, and GENERAL_ADVICE.
    provider: str
    versions: tuple[str, ...] = ()  # Those that read the same calls differently.
    spare: tuple[str, ...] = ()  # Those of `packages` that a program's own module takes over.
    gives_way: bool = False  # All of them are spare, unless the library was asked for by name.

    def load(self) -> ModuleType:
        return importlib.import_module(self.provider)


_GRNET = ("gridding", "cubic_feature_sampling", "gridding_loss", "chamfer_dist")
# MinkowskiEngine puts its own folder on sys.path, so its files are also modules at the top.
MINKOWSKI_FILES = (
    "MinkowskiBroadcast",
    "MinkowskiChannelwiseConvolution",
    "MinkowskiCommon",
    "MinkowskiConvolution",
    "MinkowskiCoordinateManager",
    "MinkowskiFunctional",
    "MinkowskiInterpolation",
    "MinkowskiKernelGenerator",
    "MinkowskiNetwork",
    "MinkowskiNonlinearity",
    "MinkowskiNormalization",
    "MinkowskiOps",
    "MinkowskiPooling",
    "MinkowskiPruning",
    "MinkowskiSparseTensor",
    "MinkowskiTensor",
    "MinkowskiTensorField",
    "MinkowskiUnion",
    "sparse_matrix_functions",
)
LIBRARIES = {
    "grnet": Library([f"extensions.{name}" for name in _GRNET], "gridkit.compat._grnet"),
    "spconv": Library(
        ["spconv", "cumm"], "gridkit.compat._spconv", ("1.2", "2.1", "2"), spare=("cumm",)
    ),
    "MinkowskiEngine": Library(
        ["MinkowskiEngine", "MinkowskiEngineBackend", *MINKOWSKI_FILES],
        "gridkit.compat._minkowski",
        ("0.4", "0.5"),
        spare=MINKOWSKI_FILES,
    ),
    "torchsparse": Library(["torchsparse"], "gridkit.compat._torchsparse", ("1.4", "2.0", "2.1")),
    "flexgemm": Library(["flex_gemm"], "gridkit.compat._flexgemm", gives_way=True),
}
