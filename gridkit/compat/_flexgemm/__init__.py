"""FlexGEMM, as of its commit 6dd94a8."""

from gridkit.compat._flexgemm import convolution, curves, options, sampling
from gridkit.compat._flexgemm.caches import NeighborCache
from gridkit.compat._names import by_name

Names = dict[str, object]

GENERAL_ADVICE = "Use the functions of flex_gemm.ops, or gridkit.sparse"
ALTERNATIVES = {
    "NeighborCache": "its neighbor_map, or pass the cache on to a convolution",
    "Function": "its apply, which for a convolution also returns the cache",
    "hashmap": 'grid_sample_3d with mode="nearest" to look up sites, or a cache\'s neighbor_map',
    "_encode": "flex_gemm.ops.serialize.encode_seq",
    "_decode": "flex_gemm.ops.serialize.decode_seq",
    "autotune": "triton.autotune for kernels of your own. gridkit's need no tuning",
}


def modules() -> dict[str, Names]:
    submanifold = by_name(convolution.SubMConv3dFunction, convolution.sparse_submanifold_conv3d)
    strided = by_name(convolution.SparseConv3dFunction, convolution.sparse_conv3d)
    sample = by_name(sampling.GridSample3dFunction, sampling.grid_sample_3d)
    sample_in_torch = by_name(sampling.grid_sample_3d_torch)
    return {
        "flex_gemm": {"USE_AUTOTUNE_CACHE": False, "AUTOSAVE_AUTOTUNE_CACHE": False},
        "flex_gemm.ops": {},
        "flex_gemm.ops.spconv": submanifold | strided | options.of_convolutions(),
        "flex_gemm.ops.spconv.submanifold_conv3d": submanifold
        | {"SubMConv3dNeighborCache": NeighborCache},
        "flex_gemm.ops.spconv.sparse_conv3d": strided
        | {"SparseConv3dNeighborCache": NeighborCache},
        "flex_gemm.ops.grid_sample": sample | sample_in_torch | options.of_sampling(),
        "flex_gemm.ops.grid_sample.grid_sample": sample,
        "flex_gemm.ops.grid_sample.grid_sample_torch": sample_in_torch,
        "flex_gemm.ops.serialize": by_name(curves.encode_seq, curves.decode_seq),
        "flex_gemm.ops.utils": {},
        "flex_gemm.utils": by_name(
            options.get_autotune_cache, options.load_autotune_cache, options.save_autotune_cache
        ),
        "flex_gemm.kernels": {},
        "flex_gemm.kernels.cuda": {},
        "flex_gemm.kernels.triton": {},
        "flex_gemm.kernels.triton.spconv": {},
        "flex_gemm.kernels.triton.spconv.config": {"allow_tf32": False},
    }
