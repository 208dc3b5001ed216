"""MinkowskiEngine 0.5, with the spellings of 0.4."""

import inspect

from gridkit.compat import _settings
from gridkit.compat._libraries import MINKOWSKI_FILES
from gridkit.compat._minkowski import (
    blocks,
    clouds,
    data,
    dense,
    features,
    functions,
    joining,
    layers,
    manager,
    matrices,
    options,
    regions,
    rows,
    sharing,
    tensor,
)
from gridkit.compat._minkowski.keys import CoordinateMapKey
from gridkit.compat._minkowski.options import ConvolutionMode, MinkowskiAlgorithm
from gridkit.compat._names import by_name

Names = dict[str, object]

GENERAL_ADVICE = "Use the Minkowski layers, or gridkit.sparse"
ALTERNATIVES = {
    "Unpooling": "MinkowskiPoolingTranspose",
    "features_at_coords": "features_at_coordinates",
    "create_coords_key": "insert_and_map",
    "get_coords_map": "stride_map",
    "get_coords": "get_coordinates",
    "get_row_indices_per_batch": "SparseTensor.decomposition_permutations",
    "field_to_sparse": "field_to_sparse_map",
    "diagnostics": "the command gridkit doctor",
    "summary": "print(model)",
    "senet_block": "MinkowskiGlobalAvgPooling and MinkowskiBroadcastMultiplication",
    "Backend": "the Function of the same name, such as MinkowskiConvolutionFunction.apply",
    "get_minkowski_function": "a Function, such as MinkowskiConvolutionFunction.apply",
}


def _backend_names() -> Names:
    """What the package takes from its binary."""
    return by_name(
        CoordinateMapKey,
        ConvolutionMode,
        MinkowskiAlgorithm,
        options.BroadcastMode,
        options.CoordinateMapType,
        options.GPUMemoryAllocatorType,
        options.PoolingMode,
        options.cuda_version,
        options.get_gpu_memory_info,
        options.is_cuda_available,
        regions.RegionType,
    ) | {"cudart_version": options.cuda_version}


def _shared_names() -> Names:
    """What the package and each of its files have.

    Programs import a name from any file that happens to import it, so the files do not differ.
    """
    names = _backend_names() | by_name(
        tensor.SparseTensor,
        tensor.TensorField,
        rows.SparseTensorQuantizationMode,
        regions.KernelGenerator,
        regions.convert_region_type,
        regions.convert_to_int_list,
        regions.convert_to_int_tensor,
        regions.get_kernel_volume,
        manager.CoordinateManager,
        manager.SparseTensorOperationMode,
        sharing.set_sparse_tensor_operation_mode,
        sharing.sparse_tensor_operation_mode,
        sharing.global_coordinate_manager,
        sharing.set_global_coordinate_manager,
        sharing.clear_global_coordinate_manager,
        options.set_gpu_allocator,
        options.set_coordinate_map_type,
        dense.dense_coordinates,
        dense.to_sparse,
        dense.to_sparse_all,
        matrices.spmm,
        layers._get_coordinate_map_key,
    )
    for module in (blocks, clouds, dense, features, functions, joining, layers, matrices):
        classes = inspect.getmembers(module, inspect.isclass)
        names |= {name: member for name, member in classes if name.startswith("Minkowski")}
    return names | {
        "clear_global_coords_man": sharing.clear_global_coordinate_manager,
        "set_memory_manager_backend": options.set_gpu_allocator,
    }


def _utils(older: bool) -> dict[str, Names]:
    collation = by_name(
        data.batched_coordinates,
        data.sparse_collate,
        data.batch_sparse_collate,
        data.SparseCollation,
    )
    quantization = by_name(data.fnv_hash_vec, data.ravel_hash_vec, data.unique_coordinate_map)
    quantization["sparse_quantize"] = data.older_sparse_quantize if older else data.sparse_quantize
    init = by_name(data.kaiming_normal_)
    return {
        "MinkowskiEngine.utils": collation | quantization | init,
        "MinkowskiEngine.utils.collation": collation,
        "MinkowskiEngine.utils.quantization": quantization,
        "MinkowskiEngine.utils.init": init,
    }


def modules() -> dict[str, Names]:
    older = _settings.minkowski_version == "0.4"
    shared = _shared_names()
    # Only where MinkowskiEngine has them, as `import *` would put them over a program's own names.
    joins = by_name(joining.cat, joining.mean, joining.var, joining._sum)
    files: dict[str, Names] = dict.fromkeys(MINKOWSKI_FILES, shared) | {
        "MinkowskiOps": shared | joins,
        "MinkowskiTensor": shared | {"Tensor": rows.Rows},
        "MinkowskiFunctional": dict(features.FUNCTIONS),
    }
    top = shared | joins | {"sum": joining._sum, "__version__": "0.4.3" if older else "0.5.4"}
    quantizers = {
        "quantize_np": data.quantize,
        "quantize_th": data.quantize,
        "quantize_label_np": data.quantize_label,
        "quantize_label_th": data.quantize_label,
    }
    return {
        "MinkowskiEngine": top,
        **files,
        **{f"MinkowskiEngine.{name}": names for name, names in files.items()},
        **_utils(older),
        "MinkowskiEngine.modules": {},
        "MinkowskiEngine.modules.resnet_block": by_name(blocks.BasicBlock, blocks.Bottleneck),
        "MinkowskiEngineBackend": {},
        "MinkowskiEngineBackend._C": _backend_names() | quantizers,
    }
