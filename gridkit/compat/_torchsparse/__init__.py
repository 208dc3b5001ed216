"""TorchSparse 1.4, 2.0 and 2.1."""

from gridkit.compat import _settings
from gridkit.compat._names import by_name
from gridkit.compat._torchsparse import (
    backbones,
    config,
    data,
    helpers,
    points,
    rows,
    tensor,
    tensor_cache,
    version1,
    version2,
)

GENERAL_ADVICE = "If another version has it, change torchsparse_version"
_QUERY = "F.sphashquery(F.sphash(coords, offsets), F.sphash(coords)) for each site's neighbours"
_GRID = "grid.index_put_(tuple(x.C.long().T), x.F, accumulate=True), and reduce that grid"
ALTERNATIVES = {
    "ToBEV": _GRID,
    "ToDenseBEV": _GRID,
    "kernel_map": _QUERY,
    "backend.": "the functions of torchsparse.nn.functional",
    # The names of 1.2 and earlier.
    "kernel_region": "torchsparse.nn.utils.get_kernel_offsets",
    "KernelRegion": "torchsparse.nn.utils.get_kernel_offsets",
    "sparse_tensor": "torchsparse.tensor",
    "point_tensor": "torchsparse.tensor",
    "utils.helpers": "torchsparse.utils.collate and torchsparse.utils.quantize",
    "utils.sparse_collate": "torchsparse.utils.collate",
    "utils.sparse_quantize": "torchsparse.utils.quantize",
    "coord_maps": "cmaps",
    "kernel_maps": "kmaps",
}

Modules = dict[str, dict[str, object]]


def _together(files: Modules) -> dict[str, object]:
    return {key: member for members in files.values() for key, member in members.items()}


def _package(name: str, files: Modules) -> Modules:
    """Each file as a module, and the package with the names of all of them."""
    return {name: _together(files)} | {f"{name}.{file}": members for file, members in files.items()}


def _common(release: str) -> Modules:
    version = version2 if release == "2.1" else version1
    tensors = by_name(version.SparseTensor, tensor.PointTensor)
    quantize = data.sparse_quantize_from_zero if release == "1.4" else data.sparse_quantize
    layers = {
        "activation": by_name(rows.ReLU, rows.LeakyReLU),
        "conv": by_name(version.Conv3d),
        "crop": by_name(rows.SparseCrop),
        "norm": by_name(rows.BatchNorm, rows.GroupNorm),
        "pooling": by_name(rows.GlobalAvgPool, rows.GlobalMaxPool),
    }
    functions = {
        "activation": by_name(rows.relu, rows.leaky_relu),
        "conv": by_name(version.conv3d),
        "count": by_name(points.spcount),
        "crop": by_name(rows.spcrop),
        "devoxelize": by_name(points.spdevoxelize, version.calc_ti_weights),
        "downsample": by_name(version.spdownsample),
        "hash": by_name(version.sphash),
        "pooling": by_name(rows.global_avg_pool, rows.global_max_pool),
        "query": by_name(points.sphashquery),
        "voxelize": by_name(points.spvoxelize),
    }
    blocks = backbones.SparseConvBlock, backbones.SparseConvTransposeBlock, backbones.SparseResBlock
    networks = {
        "resnet": by_name(backbones.SparseResNet, backbones.SparseResNet21D),
        "unet": by_name(backbones.SparseResUNet, backbones.SparseResUNet42),
    }
    helping = {"apply": by_name(tensor.fapply), "kernel": by_name(helpers.get_kernel_offsets)}
    number = {"__version__": f"{release}.0"}
    return {
        "torchsparse": tensors | by_name(tensor.cat, config.tune) | number,
        "torchsparse.backend": {},
        "torchsparse.backends": {"benchmark": False},
        "torchsparse.operators": by_name(tensor.cat),
        "torchsparse.tensor": tensors,
        "torchsparse.version": dict(number),
        "torchsparse.nn": _together(layers),
        **_package("torchsparse.nn.modules", layers),
        **_package("torchsparse.nn.functional", functions),
        **_package("torchsparse.nn.utils", helping),
        **_package("torchsparse.utils", {"utils": by_name(helpers.make_ntuple)}),
        "torchsparse.utils.collate": by_name(data.sparse_collate, data.sparse_collate_fn),
        "torchsparse.utils.quantize": {"sparse_quantize": quantize, "ravel_hash": data.ravel_hash},
        "torchsparse.utils.tune": by_name(config.tune),
        **_package("torchsparse.backbones", networks),
        **_package("torchsparse.backbones.modules", {"blocks": by_name(*blocks)}),
    }


def _added_in_second() -> Modules:
    modes = by_name(
        config.ConvMode,
        config.Dataflow,
        config.get_conv_mode,
        config.set_conv_mode,
        config.get_kmap_mode,
        config.set_kmap_mode,
        config.get_downsample_mode,
        config.set_downsample_mode,
    )
    configs = by_name(
        config.ConvMode,
        config.Dataflow,
        config.get_default_conv_config,
        config.get_global_conv_config,
        config.set_global_conv_config,
        config.clear_global_conv_config,
    )
    tuples = by_name(helpers.make_tensor, helpers.make_divisible)
    return {
        "torchsparse": by_name(version2.generative_add),
        "torchsparse.backend": by_name(points.GPUHashTable),
        "torchsparse.backends": {"allow_tf32": False, "allow_fp16": True, "hash_rsv_ratio": 2},
        "torchsparse.operators": by_name(version2.generative_add),
        "torchsparse.tensor": by_name(
            config.get_allow_negative_coordinates, config.set_allow_negative_coordinates
        ),
        "torchsparse.nn": by_name(rows.SiLU, rows.InstanceNorm),
        "torchsparse.nn.modules": by_name(rows.SiLU, rows.InstanceNorm),
        "torchsparse.nn.modules.activation": by_name(rows.SiLU),
        "torchsparse.nn.modules.norm": by_name(rows.InstanceNorm),
        "torchsparse.nn.functional": by_name(rows.silu) | modes,
        "torchsparse.nn.functional.activation": by_name(rows.silu),
        "torchsparse.nn.functional.conv": modes,
        "torchsparse.nn.functional.conv.conv_config": configs,
        "torchsparse.nn.functional.conv.conv_mode": modes,
        "torchsparse.nn.functional.conv.utils": by_name(config.AttributeDict),
        "torchsparse.nn.functional.conv_config": configs,
        "torchsparse.utils": tuples | by_name(version2.to_dense),
        "torchsparse.utils.utils": tuples,
        "torchsparse.utils.tensor_cache": by_name(
            tensor_cache.TensorCache,
            tensor_cache.TensorCacheMode,
            tensor_cache.get_tensor_cache_mode,
            tensor_cache.set_tensor_cache_mode,
            tensor_cache.get_global_tensor_cache,
            tensor_cache.set_global_tensor_cache,
            tensor_cache.clear_global_tensor_cache,
        ),
    }


def modules() -> Modules:
    release = _settings.torchsparse_version
    assert release is not None
    found = _common(release)
    if release == "2.1":
        for name, members in _added_in_second().items():
            found[name] = found.get(name, {}) | members
    return found
