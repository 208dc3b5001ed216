"""MinkowskiEngine 0.5, with the spellings of 0.4."""

import enum
import inspect
from types import ModuleType

from gridkit.compat import _settings
from gridkit.compat._minkowski import blocks, clouds, data, features, layers, manager, regions, rows
from gridkit.compat._minkowski.tensor import SparseTensor, TensorField
from gridkit.compat._names import by_name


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


GENERAL_ADVICE = "Use the Minkowski layers, or gridkit.sparse"
ALTERNATIVES = {
    "Interpolation": "SparseTensor.features_at_coordinates",
    "Unpooling": "MinkowskiPoolingTranspose",
    "StableInstanceNorm": "MinkowskiInstanceNorm",
    "MinkowskiStack": "MinkowskiEngine.cat, or +",
    "MinkowskiUnion": "the + of SparseTensor",
    "to_sparse": "gridkit.sparse.SparseTensor.from_dense",
    "ToSparse": "TensorField.sparse, or gridkit.sparse.SparseTensor.from_dense",
    "ToDense": "SparseTensor.dense",
    "features_at_coords": "features_at_coordinates",
    "create_coords_key": "insert_and_map",
    "get_coords": "get_coordinates",
    "get_row_indices_per_batch": "SparseTensor.decomposition_permutations",
    "origin_map": "SparseTensor.decomposition_permutations",
    "Function": "the layer of the same name",
}


def _layers_of(module: ModuleType) -> dict[str, object]:
    found = inspect.getmembers(module, inspect.isclass)
    return {name: member for name, member in found if name.startswith("Minkowski")}


def modules() -> dict[str, dict[str, object]]:
    older = _settings.minkowski_version == "0.4"
    top = by_name(
        SparseTensor,
        TensorField,
        MinkowskiAlgorithm,
        ConvolutionMode,
        blocks.MinkowskiNetwork,
        rows.cat,
        rows.SparseTensorQuantizationMode,
        regions.KernelGenerator,
        regions.RegionType,
        regions.convert_region_type,
        regions.convert_to_int_tensor,
        manager.CoordinateManager,
        manager.CoordinateMapKey,
        manager.SparseTensorOperationMode,
        manager.set_sparse_tensor_operation_mode,
        manager.sparse_tensor_operation_mode,
        manager.clear_global_coordinate_manager,
    )
    top |= _layers_of(layers) | _layers_of(clouds) | _layers_of(features)
    top["clear_global_coords_man"] = manager.clear_global_coordinate_manager
    top["__version__"] = "0.4.3" if older else "0.5.4"
    utils = by_name(
        data.batched_coordinates,
        data.sparse_collate,
        data.batch_sparse_collate,
        data.SparseCollation,
        data.fnv_hash_vec,
        data.ravel_hash_vec,
        data.kaiming_normal_,
    )
    utils["sparse_quantize"] = data.older_sparse_quantize if older else data.sparse_quantize
    return {
        "MinkowskiEngine": top,
        "MinkowskiEngine.utils": utils,
        "MinkowskiEngine.MinkowskiOps": by_name(rows.cat, features.MinkowskiLinear),
        "MinkowskiEngine.MinkowskiFunctional": dict(features.FUNCTIONS),
        "MinkowskiEngine.modules": {},
        "MinkowskiEngine.modules.resnet_block": by_name(blocks.BasicBlock, blocks.Bottleneck),
    }
