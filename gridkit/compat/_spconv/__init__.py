"""spconv 2."""

from gridkit.compat._names import by_name
from gridkit.compat._spconv import containers, layers, voxels
from gridkit.compat._spconv.tensor import SparseConvTensor

GENERAL_ADVICE = "Use the layers of spconv.pytorch, or gridkit.sparse"
ALTERNATIVES = {
    "Point2Voxel": "spconv.pytorch.utils.PointToVoxel",
    "sparse_add": "the + of gridkit.sparse.SparseTensor, which joins different sites",
    "Misaligned": "the + of gridkit.sparse.SparseTensor, which joins different sites",
    "quantization": "float16 or bfloat16, through torch.autocast",
    "select_by_index": "a new SparseConvTensor of those features and indices",
}


def modules() -> dict[str, dict[str, object]]:
    algo = by_name(layers.ConvAlgo)
    inside = {
        "core": by_name(SparseConvTensor) | algo,
        "conv": by_name(layers.SparseConvolution) | layers.CONVOLUTIONS,
        "pool": by_name(containers.SparseGlobalAvgPool, containers.SparseGlobalMaxPool)
        | layers.POOLS,
        "identity": by_name(containers.Identity),
        "tables": by_name(containers.AddTable, containers.ConcatTable, containers.JoinTable),
        "modules": by_name(
            containers.SparseModule,
            containers.SparseSequential,
            containers.SparseBatchNorm,
            containers.SparseSyncBatchNorm,
            containers.SparseReLU,
            containers.SparseIdentity,
            containers.is_spconv_module,
        ),
    }
    together = {name: member for members in inside.values() for name, member in members.items()}
    return {
        "spconv": {"__version__": "2.3.8"} | algo,
        "spconv.constants": {"SPCONV_USE_DIRECT_TABLE": True, "ALL_WEIGHT_IS_KRSC": True},
        "spconv.core": algo,
        "spconv.utils": by_name(voxels.VoxelGeneratorV2),
        "spconv.pytorch": together | by_name(containers.ToDense),
        "spconv.pytorch.utils": by_name(voxels.PointToVoxel, voxels.gather_features_by_pc_voxel_id),
        "spconv.pytorch.ops": algo,
        "spconv.pytorch.functional": {},
        **{f"spconv.pytorch.{name}": members for name, members in inside.items()},
    }
