"""One small call of every layer class. Only public names are used, so any release can run it.

Each function returns `{name: (layer, arguments)}`. The drop-ins need `gridkit.compat.install()`.
"""

import torch
from torch import nn

import gridkit
from gridkit import sparse


def coordinates(axes):
    """Distinct sites of two clouds, with 6 cells on each axis."""
    cells = torch.randint(6, (20, axes))
    clouds = torch.arange(20)[:, None] % 2
    return torch.cat([clouds, cells], 1).unique(dim=0).int()


def features_for(coords):
    return torch.randn(len(coords), 2)


def points():
    return torch.rand(2, 10, 3) - 0.5


def grid():
    return {
        "Gridding": (gridkit.Gridding(4, "drop"), [points()]),
        "GriddingReverse": (gridkit.GriddingReverse(), [torch.rand(1, 4, 4, 4)]),
        "CubicFeatureSampling": (
            gridkit.CubicFeatureSampling(1),
            [points(), torch.rand(2, 1, 4, 4, 4)],
        ),
        "Splat": (gridkit.Splat((2, 3, 4), True), [points(), torch.rand(2, 10, 2)]),
        "ChamferDistance": (gridkit.ChamferDistance(), [points(), points()]),
        "GriddingLoss": (gridkit.GriddingLoss([4, 8], [0.1, 0.5]), [points(), points()]),
    }


def grnet():
    from extensions import chamfer_dist, cubic_feature_sampling, gridding, gridding_loss

    return {
        "Gridding": (gridding.Gridding(4), [points()]),
        "GriddingReverse": (gridding.GriddingReverse(4), [torch.rand(1, 4, 4, 4)]),
        "CubicFeatureSampling": (
            cubic_feature_sampling.CubicFeatureSampling(),
            [points(), torch.rand(2, 1, 4, 4, 4)],
        ),
        "GriddingDistance": (gridding_loss.GriddingDistance(2), [points(), points()]),
        "GriddingLoss": (gridding_loss.GriddingLoss([4, 8], [0.1, 0.5]), [points(), points()]),
        "ChamferDistance": (chamfer_dist.ChamferDistance(True), [points(), points()]),
    }


def native():
    cases = {}
    inputs = {}
    for axes in range(1, 5):
        coords = coordinates(axes)
        x = inputs[axes] = sparse.SparseTensor(features_for(coords), coords, shape=6, batch_size=3)
        down = getattr(sparse, f"Conv{axes}d")(2, 2, 2, stride=2, bias=True)
        up = getattr(sparse, f"ConvTranspose{axes}d")(2, 2, 2, stride=2)
        cases[f"Conv{axes}d"] = (down, [x])
        # Its input has been through a strided layer, and must remember the level before that.
        cases[f"ConvTranspose{axes}d"] = (up, [down(x)])
    layers = {
        "cross": sparse.Conv3d(2, 2, 3, region="cross", groups=2),
        "offsets": sparse.Conv3d(2, 2, offsets=[[0, 0, 0], [1, 0, -1]]),
        "expand": sparse.Conv3d(2, 2, 3, stride=2, expand=True, padding=1),
        "generative": sparse.ConvTranspose3d(2, 2, 2, generative=True),
        "MaxPool": sparse.MaxPool(2),
        "AvgPool": sparse.AvgPool(2),
        "SumPool": sparse.SumPool(3, stride=1),
        "GlobalMaxPool": sparse.GlobalMaxPool(),
        "GlobalAvgPool": sparse.GlobalAvgPool(),
        "GlobalSumPool": sparse.GlobalSumPool(),
        "BatchNorm": sparse.BatchNorm(2),
        "SyncBatchNorm": sparse.SyncBatchNorm(2),
        "InstanceNorm": sparse.InstanceNorm(2),
        "LayerNorm": sparse.LayerNorm(2),
        "Sequential": sparse.Sequential(sparse.Conv3d(2, 2, 3), nn.ReLU(), sparse.MaxPool(2)),
    }
    cases |= {name: (layer, [inputs[3]]) for name, layer in layers.items()}
    cases["hybrid"] = (sparse.Conv4d(2, 2, 3, region="hybrid"), [inputs[4]])
    return cases


def spconv():
    import spconv.pytorch as sp

    cases = {}
    inputs = {}
    for axes in range(1, 5):
        coords = coordinates(axes)
        x = inputs[axes] = sp.SparseConvTensor(features_for(coords), coords, [6] * axes, 2)
        down = getattr(sp, f"SparseConv{axes}d")(2, 2, 2, 2, indice_key="down")
        cases[f"SparseConv{axes}d"] = (down, [x])
        # Its input carries the indice key, with the sites and the offsets of the layer to undo.
        inverse = getattr(sp, f"SparseInverseConv{axes}d")(2, 2, 2, "down")
        cases[f"SparseInverseConv{axes}d"] = (inverse, [down(x)])
        for name, arguments in [
            (f"SubMConv{axes}d", (2, 2, 3)),
            (f"SparseConvTranspose{axes}d", (2, 2, 2, 2)),
            (f"SparseMaxPool{axes}d", (2,)),
            (f"SparseAvgPool{axes}d", (2,)),
        ]:
            cases[name] = (getattr(sp, name)(*arguments), [x])
    x = inputs[3]
    layers = {
        "SparseConvolution": sp.SparseConvolution(3, 2, 3, 1, algo=sp.ConvAlgo.Native),
        "SparseBatchNorm": sp.SparseBatchNorm(2),
        "SparseSyncBatchNorm": sp.SparseSyncBatchNorm(2),
        "SparseSequential": sp.SparseSequential(sp.SubMConv3d(2, 2, 3), nn.BatchNorm1d(2)),
        "ConcatTable": sp.ConcatTable().add(sp.SparseReLU()).add(sp.Identity()),
    }
    for name in ["SparseReLU", "SparseIdentity", "Identity", "ToDense"]:
        layers[name] = getattr(sp, name)()
    for name in ["SparseGlobalAvgPool", "SparseGlobalMaxPool"]:
        layers[name] = getattr(sp, name)()
    cases |= {name: (layer, [x]) for name, layer in layers.items()}
    cases["JoinTable"] = (sp.JoinTable(), [[x, x]])
    cases["AddTable"] = (sp.AddTable(), [[x, x]])
    voxeliser = sp.utils.PointToVoxel([0.5] * 3, [-1, -1, -1, 1, 1, 1], 3, 6, 2)
    cases["PointToVoxel"] = (voxeliser, [points()[0]])
    return cases


_WITHOUT_ARGUMENTS = """
    AlphaDropout CELU Dropout ELU GELU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU
    LogSigmoid PReLU RReLU ReLU ReLU6 SELU SiLU Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink
    ToFeature GlobalPooling GlobalAvgPooling GlobalSumPooling GlobalMaxPooling
"""


def minkowski():
    import MinkowskiEngine as ME
    from MinkowskiEngine.modules.resnet_block import BasicBlock, Bottleneck

    coords = coordinates(3)
    x = ME.SparseTensor(features_for(coords), coords)
    field = ME.TensorField(
        features_for(coords), coords.float(), coordinate_manager=x.coordinate_manager
    )
    cross = ME.KernelGenerator(3, region_type=ME.RegionType.HYPER_CROSS, dimension=3)
    halving = {"kernel_size": 2, "stride": 2, "dimension": 3}
    layers = {
        "Convolution": ME.MinkowskiConvolution(2, 2, bias=True, **halving),
        "cross": ME.MinkowskiConvolution(2, 2, kernel_generator=cross, dimension=3),
        "ChannelwiseConvolution": ME.MinkowskiChannelwiseConvolution(2, 3, dimension=3),
        "MaxPooling": ME.MinkowskiMaxPooling(**halving),
        "SumPooling": ME.MinkowskiSumPooling(**halving),
        "AvgPooling": ME.MinkowskiAvgPooling(**halving),
        "Linear": ME.MinkowskiLinear(2, 3),
        "BatchNorm": ME.MinkowskiBatchNorm(2),
        "SyncBatchNorm": ME.MinkowskiSyncBatchNorm(2),
        "InstanceNorm": ME.MinkowskiInstanceNorm(2),
        "Threshold": ME.MinkowskiThreshold(0.1, -1.0),
        "Softmax": ME.MinkowskiSoftmax(dim=1),
        "Softmin": ME.MinkowskiSoftmin(dim=1),
        "LogSoftmax": ME.MinkowskiLogSoftmax(dim=1),
        "BasicBlock": BasicBlock(2, 2, dimension=3),
        "Bottleneck": Bottleneck(2, 1, downsample=ME.MinkowskiLinear(2, 4), dimension=3),
    }
    for name in _WITHOUT_ARGUMENTS.split():
        layers[name] = getattr(ME, f"Minkowski{name}")()
    cases = {name: (layer, [x]) for name, layer in layers.items()}

    # The manager of this input holds the finer level that the transposed layers return to.
    coarse = layers["Convolution"](x)
    for name in ["ConvolutionTranspose", "GenerativeConvolutionTranspose"]:
        cases[name] = (getattr(ME, f"Minkowski{name}")(2, 2, **halving), [coarse])
    cases["PoolingTranspose"] = (ME.MinkowskiPoolingTranspose(**halving), [coarse])

    pooled = layers["GlobalPooling"](x)
    for kind in ["", "Addition", "Multiplication", "Concatenation"]:
        cases[f"Broadcast{kind}"] = (getattr(ME, f"MinkowskiBroadcast{kind}")(), [x, pooled])
    cases["Pruning"] = (ME.MinkowskiPruning(), [x, x.F[:, 0] > 0])
    cases["TensorField"] = (ME.MinkowskiGlobalMaxPooling(), [field])
    return cases


FAMILIES = {family.__name__: family for family in (grid, grnet, native, spconv, minkowski)}


def as_plain_values(result):
    """What any of the layers returns, as tensors, numbers and lists of them."""
    if isinstance(result, torch.Tensor):
        return result
    if isinstance(result, (list, tuple)):
        return [as_plain_values(part) for part in result]
    if isinstance(result, sparse.SparseTensor):
        return [result.features, result.coords, result.stride, result.shape, result.batch_size]
    if hasattr(result, "spatial_shape"):
        return [result.features, result.indices, result.spatial_shape, result.batch_size]
    return [result.F, result.C, result.tensor_stride]
