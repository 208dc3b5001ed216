"""Small models, written as each library's users write theirs. Each takes features and coordinates.

The coordinates have the batch index first, and lie in two clouds of side 16.
"""

import numpy as np
import torch
from torch import nn

SIDE = 16
MODELS = {}


def cloud(share, seed=0):
    random = torch.Generator().manual_seed(seed)
    cells = (torch.rand(2, SIDE, SIDE, SIDE, generator=random) < share).nonzero().int()
    cells = cells[torch.randperm(len(cells), generator=random)]
    return torch.randn(len(cells), 3, generator=random), cells


class Model(nn.Module):
    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, features, coords):
        return self.run(self, features, coords)


def model(module, **options):
    def register(function):
        MODELS[function.__name__] = function, module, options
        return function

    return register


def make(name, library):
    function, module, options = MODELS[name]
    torch.manual_seed(0)
    made = function(library(module, **options))
    for buffer in made.buffers():
        if buffer.is_floating_point():
            buffer += torch.rand_like(buffer)
    return made.eval()


def _spconv_unet(sp, shape):
    def run(self, features, coords):
        x = self.stem(sp.SparseConvTensor(features, coords, shape, 2))
        y = self.down(x)
        z = self.conv(y)
        y = y.replace_feature(torch.relu(self.norm(z.features) + y.features))
        x = x.replace_feature(torch.cat([x.features, self.up(y).features], 1))
        return self.head(x).features, y.indices, self.pool(y).dense()

    return Model(
        run,
        stem=sp.SparseSequential(sp.SubMConv3d(3, 4, 3, indice_key="a"), nn.BatchNorm1d(4)),
        down=sp.SparseSequential(
            sp.SparseConv3d(4, 6, 3, 2, 1, indice_key="b"), nn.BatchNorm1d(6), nn.ReLU()
        ),
        conv=sp.SubMConv3d(6, 6, 3, indice_key="c"),
        norm=nn.BatchNorm1d(6),
        up=sp.SparseInverseConv3d(6, 4, 3, indice_key="b"),
        head=sp.SparseSequential(sp.SubMConv3d(8, 4, 3, indice_key="a"), sp.SubMConv3d(4, 2, 1)),
        pool=sp.SparseMaxPool3d(2),
    )


@model("spconv.pytorch")
def spconv_unet(sp):
    return _spconv_unet(sp, [SIDE] * 3)


@model("spconv", spconv_version="1.2")
def spconv_1_unet(sp):
    return _spconv_unet(sp, np.array([SIDE] * 3))


@model("spconv.pytorch", duplicates="mean")
def spconv_with_repeats_and_sizes_from_the_data(sp):
    def run(self, features, coords):
        coords = torch.cat([coords[:, :1], coords[:, 1:] // 2], 1)
        sizes = nn.functional.pad(coords, (0, 0, 0, 1)).amax(0) + 9
        x = sp.SparseConvTensor(features, coords, sizes[1:].tolist(), sizes[0])
        return self.layers(x).features

    down = [sp.SparseConv3d(4, 4, 2, 2, indice_key=key) for key in "ab"]
    up = [sp.SparseInverseConv3d(4, 4, 2, indice_key=key) for key in "ba"]
    return Model(run, layers=sp.SparseSequential(sp.SubMConv3d(3, 4, 3), *down, *up))


@model("spconv.pytorch")
def spconv_tables(sp):
    def run(self, features, coords):
        x = sp.SparseConvTensor(features, coords, [SIDE] * 3, 2)
        one, other = self.one(x), self.other(x)
        joined = self.join([one, one + other])
        merged = self.add([self.grow(self.shrink(joined)), x])
        return merged.features, merged.indices, self.mean(merged), self.most(joined)

    return Model(
        run,
        one=sp.SparseConv3d(3, 4, 2, 2),
        other=sp.SparseConv3d(3, 4, 2, 2),
        join=sp.JoinTable(),
        shrink=sp.SparseSequential(sp.SparseAvgPool3d(2, 2), sp.SparseBatchNorm(8)),
        grow=sp.SparseConvTranspose3d(8, 3, 4, 4),
        add=sp.tables.AddTableMisaligned(),
        mean=sp.SparseGlobalAvgPool(),
        most=sp.SparseGlobalMaxPool(),
    )


@model("spconv.pytorch")
def spconv_with_indices_changed_in_place(sp):
    def run(self, features, coords):
        x = self.first(sp.SparseConvTensor(features, coords.clone(), [SIDE * 2] * 3, 2))
        x.indices[:, 1] *= 2
        return self.second(x).features

    return Model(run, first=sp.SubMConv3d(3, 4, 3), second=sp.SubMConv3d(4, 4, 3))


@model("MinkowskiEngine")
def minkowski_unet(me):
    def run(self, features, coords):
        x = self.stem(me.SparseTensor(features, coords - torch.tensor([0, 5, 0, 9]).int()))
        y = self.down(x)
        out = self.conv(y)
        out += y
        x = self.head(me.cat(self.up(me.MinkowskiFunctional.relu(out)), x))
        return x.F, x.C, out.C

    conv, norm = me.MinkowskiConvolution, me.MinkowskiBatchNorm
    return Model(
        run,
        stem=nn.Sequential(conv(3, 4, 5, dimension=3), norm(4), me.MinkowskiReLU(inplace=True)),
        down=nn.Sequential(conv(4, 6, 2, 2, dimension=3), norm(6)),
        conv=conv(6, 6, 3, dimension=3),
        up=me.MinkowskiConvolutionTranspose(6, 4, 2, 2, dimension=3),
        head=nn.Sequential(conv(8, 4, 1, bias=True, dimension=3), me.MinkowskiLinear(4, 2)),
    )


@model("MinkowskiEngine")
def minkowski_field(me):
    def run(self, features, coords):
        field = me.TensorField(features, coords * torch.tensor([1, 0.7, 0.7, 0.7]))
        x = self.layers(field.sparse())
        pooled = self.pool(x)
        x = self.gate(x, pooled)
        return x.slice(field).F, x.interpolate(field).F, pooled.F, field.splat().F

    layers = (
        me.MinkowskiChannelwiseConvolution(3, 3, dimension=3),
        me.MinkowskiMaxPooling(2, 2, dimension=3),
        me.MinkowskiInstanceNorm(3),
        me.MinkowskiAvgPooling(3, 2, dimension=3),
        me.MinkowskiPoolingTranspose(2, 2, dimension=3),
    )
    return Model(
        run,
        layers=nn.Sequential(*layers),
        pool=me.MinkowskiGlobalMaxPooling(),
        gate=me.MinkowskiBroadcastMultiplication(),
    )


@model("MinkowskiEngine")
def minkowski_generator(me):
    def run(self, features, coords):
        x = me.SparseTensor(features, coords * torch.tensor([1, 2, 2, 2]).int(), tensor_stride=2)
        y = self.grow(x)
        kept = self.prune(y, y.C[:, 1:].sum(1) % 3 == 0)
        other = self.prune(y, y.C[:, 1] > 9)
        total = self.union(kept + other, kept)
        return total.F, total.C, x.dense(shape=torch.Size([2, 3, SIDE, SIDE, SIDE]))[0]

    grow = me.MinkowskiGenerativeConvolutionTranspose(3, 2, 2, 2, dimension=3)
    return Model(run, grow=grow, prune=me.MinkowskiPruning(), union=me.MinkowskiUnion())


def _torchsparse_unet(ts, batch_is_last):
    def run(self, features, coords):
        x = self.stem(ts.SparseTensor(features, coords.roll(-batch_is_last, 1)))
        y = self.down(x)
        y = self.inner(y) + y
        x = self.head(ts.cat([self.up(y), x]))
        return x.F, y.C, self.pool(y), self.norm(y).F

    tn = ts.nn
    inner = tn.Conv3d(6, 4, 3, 2), tn.GroupNorm(2, 4), tn.Conv3d(4, 6, 3, 2, transposed=True)
    return Model(
        run,
        stem=nn.Sequential(tn.Conv3d(3, 4, 3), tn.BatchNorm(4), tn.ReLU(True)),
        down=nn.Sequential(tn.Conv3d(4, 6, 2, 2), tn.BatchNorm(6), tn.Conv3d(6, 6, 3)),
        norm=nn.Identity() if batch_is_last else tn.InstanceNorm(6),  # 1.4 has none.
        inner=nn.Sequential(*inner),
        up=tn.Conv3d(6, 4, 2, 2, transposed=True, bias=True),
        head=nn.Sequential(tn.Conv3d(8, 4, 3), tn.Conv3d(4, 2, 1)),
        pool=tn.GlobalAvgPool(),
    )


@model("torchsparse", torchsparse_version="2.1")
def torchsparse_unet(ts):
    return _torchsparse_unet(ts, batch_is_last=False)


@model("torchsparse", torchsparse_version="1.4")
def torchsparse_1_unet(ts):
    return _torchsparse_unet(ts, batch_is_last=True)


@model("torchsparse", torchsparse_version="1.4")
def torchsparse_points_and_voxels(ts):
    def run(self, features, coords):
        functional = ts.nn.functional
        points = coords.roll(-1, 1) * torch.tensor([0.7, 0.7, 0.7, 1])
        cells = points.floor().int()
        hashes = functional.sphash(cells)
        voxels = torch.unique(hashes)
        rows = functional.sphashquery(hashes, voxels)
        counts = functional.spcount(rows.int(), voxels.shape[0])
        sites = functional.spvoxelize(cells.float(), rows, counts).round().int()
        x = self.conv(ts.SparseTensor(functional.spvoxelize(features, rows, counts), sites))
        corners = functional.sphash(cells, ts.nn.utils.get_kernel_offsets(2))
        rows = functional.sphashquery(corners, functional.sphash(x.C))
        weights = functional.calc_ti_weights(points, rows)
        return functional.spdevoxelize(x.F, rows.T.contiguous(), weights.T.contiguous())

    return Model(run, conv=ts.nn.Conv3d(3, 4, 3))


@model("flex_gemm.ops", libraries="flexgemm")
def flexgemm_sampler(ops):
    def run(self, features, coords):
        given = coords, torch.Size([2, 3, SIDE, SIDE, SIDE])
        out = ops.spconv.sparse_submanifold_conv3d(features, *given, self.weight)[0]
        grid = (coords[:, 1:] + features).expand(2, -1, -1)
        sample = ops.grid_sample.grid_sample_3d
        return sample(out, *given, grid, "nearest"), sample(out, *given, grid)

    made = Model(run)
    made.weight = nn.Parameter(torch.randn(3, 3, 3, 3, 3))
    return made
