"""spconv 2.3, 2.1 and 1.2."""

from typing import Any

from gridkit.compat import _settings
from gridkit.compat._names import by_name
from gridkit.compat._spconv import (
    algorithms,
    boxes,
    containers,
    functional,
    layers,
    tensorview,
    v1,
    voxels,
)
from gridkit.compat._spconv.tensor import SparseConvTensor

Modules = dict[str, dict[str, object]]

_OWN_LAYERS = "the layers, or gridkit.sparse for a window of your own"
_VERSION_1 = 'install(spconv_version="1.2") or --spconv-version 1.2 for a program written for 1.x'
_VERSION_2 = 'install(spconv_version="2") or --spconv-version 2 for a program written for spconv 2'
_ONLY_IN_1 = "Sparse SubM ToDense Identity AddTable ConcatTable JoinTable RemoveGrid scatter_nd"
_MODULES_OF_1 = "conv modules pool ops functional tables identity"
_UTILS_OF_1 = "VoxelGenerator points_to_voxel rbbox non_max rotate_non_max"
_ADVICE: dict[str, dict[str, Any]] = {
    "1.2": {
        "GENERAL_ADVICE": "Use the layers of spconv, or gridkit.sparse",
        "ALTERNATIVES": {
            **dict.fromkeys(["pytorch", "Point2Voxel", "spconv.core", "constants"], _VERSION_2),
            "indice_": _OWN_LAYERS,
        },
    },
    "2": {
        "GENERAL_ADVICE": "Use the layers of spconv.pytorch, or gridkit.sparse",
        "ALTERNATIVES": {
            "cumm": "NumPy or torch, or install cumm itself, which gridkit then leaves alone",
            "Point2Voxel": "spconv.pytorch.utils.PointToVoxel",
            "quantization": "float16 or bfloat16, through torch.autocast",
            "select_by_index": "a new SparseConvTensor of those features and indices",
            "Step.pair_": "indice_pairs",
            **{f"spconv.{name}": _VERSION_1 for name in f"{_ONLY_IN_1} {_MODULES_OF_1}".split()},
            **{f"spconv.utils.{name}": _VERSION_1 for name in _UTILS_OF_1.split()},
        },
    },
}
_SHAPES = by_name(functional.get_conv_output_size, functional.get_deconv_output_size)
_TABLES = by_name(containers.AddTable, containers.ConcatTable, containers.JoinTable)


def __getattr__(name: str) -> Any:
    """GENERAL_ADVICE and ALTERNATIVES, which depend on the version."""
    advice = _ADVICE["1.2" if _settings.spconv_version == "1.2" else "2"]
    if name not in advice:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return advice[name]


def modules() -> Modules:
    return _modules_of_1() if _settings.spconv_version == "1.2" else _modules_of_2()


def _together(inside: Modules) -> dict[str, object]:
    return {name: member for members in inside.values() for name, member in members.items()}


def _modules_of_1() -> Modules:
    inside = {
        "conv": by_name(v1.SparseConvolution) | v1.CONVOLUTIONS,
        "pool": by_name(v1.SparseMaxPool) | v1.POOLS,
        "identity": by_name(containers.Identity),
        "tables": _TABLES,
        "modules": by_name(
            containers.SparseModule,
            v1.SparseSequential,
            containers.is_spconv_module,
            v1.is_sparse_conv,
        ),
    }
    at_the_top = by_name(
        v1.SparseConvTensor,
        v1.ConvAlgo,
        containers.ToDense,
        containers.RemoveGrid,
        functional.scatter_nd,
    )
    return {
        "spconv": {"__version__": "1.2.1"} | _together(inside) | at_the_top,
        "spconv.ops": by_name(v1.ConvAlgo, v1.get_indice_pairs) | _SHAPES,
        "spconv.functional": {},
        "spconv.utils": by_name(
            voxels.VoxelGenerator,
            voxels.VoxelGeneratorV2,
            voxels.points_to_voxel,
            boxes.rbbox_iou,
            boxes.rbbox_intersection,
            boxes.non_max_suppression,
            boxes.non_max_suppression_cpu,
            boxes.rotate_non_max_suppression_cpu,
        ),
        **{f"spconv.{name}": members for name, members in inside.items()},
    }


def _modules_of_2() -> Modules:
    algo = by_name(algorithms.ConvAlgo)
    inside = {
        "core": by_name(SparseConvTensor, functional.scatter_nd) | algo,
        "conv": by_name(layers.SparseConvolution) | layers.CONVOLUTIONS,
        "pool": by_name(containers.SparseGlobalAvgPool, containers.SparseGlobalMaxPool)
        | layers.POOLS,
        "identity": by_name(containers.Identity),
        "tables": _TABLES,
        "modules": by_name(
            containers.SparseModule,
            containers.SparseSequential,
            containers.SparseBatchNorm,
            containers.SparseSyncBatchNorm,
            containers.SparseReLU,
            containers.SparseIdentity,
            containers.is_spconv_module,
            layers.is_sparse_conv,
        ),
    }
    sums = ["sparse_add", "sparse_add_hash_based"]
    numbers = [2, 1, 25] if _settings.spconv_version == "2.1" else [2, 3, 8]
    version = {"__version__": ".".join(map(str, numbers)), "SPCONV_VERSION_NUMBERS": numbers}
    return {
        "spconv": algo | version,
        "spconv.constants": algorithms.default_constants(),
        "spconv.core": algo,
        "spconv.utils": by_name(
            voxels.VoxelGeneratorV2,  # spconv 1's, which OpenPCDet tries first.
            voxels.Point2VoxelCPU1d,
            voxels.Point2VoxelCPU2d,
            voxels.Point2VoxelCPU3d,
            voxels.Point2VoxelCPU4d,
        ),
        "spconv.pytorch": _together(inside) | by_name(containers.ToDense),
        "spconv.pytorch.utils": by_name(voxels.PointToVoxel, voxels.gather_features_by_pc_voxel_id),
        "spconv.pytorch.ops": algo | _SHAPES,
        "spconv.pytorch.functional": dict.fromkeys(sums, functional.sparse_add),
        **{f"spconv.pytorch.{name}": members for name, members in inside.items()},
        "spconv.pytorch.tables": _TABLES | by_name(containers.AddTableMisaligned),
        "cumm": {"__version__": "0.7.11"},
        "cumm.tensorview": by_name(tensorview.Tensor, tensorview.from_numpy),
    }
