"""Every file recorded from the other libraries, replayed through their own names."""

from pathlib import Path

import numpy as np
import pytest
import torch

from tests.sparse.test_golden import LAYERS, load, row_of
from tests.support.helpers import assert_agree

GRNET = Path(__file__).parents[1] / "grid" / "golden"


def replay(layer, x, z, features_of, stored):
    parameters = {stored: "weight", "bias": "bias"}
    layer.to(z["in_feats"].device).load_state_dict(
        {key: z[name] for key, name in parameters.items() if name in z}, strict=True
    )
    out = layer(x)
    coords, features = features_of(out)
    features = features[row_of(coords, z["out_coords"])]
    features.backward(z["grad_out"])
    found = {"out_feats": features, "grad_in": z["in_feats"].grad}
    found |= {f"grad_{parameters[key]}": p.grad for key, p in layer.named_parameters()}
    assert_agree(found, {key: z[key] for key in found})
    return out


@pytest.mark.parametrize("name", [name for name in LAYERS if name.startswith("spconv")])
def test_spconv_layers(spconv, device, name):
    meta, z = load(name, device)
    z["in_feats"].requires_grad_()
    window = {key: meta[key] for key in ("kernel_size", "stride", "padding", "dilation")}
    kind, channels = getattr(spconv, meta["op"]), (z["in_feats"].shape[1], z["out_feats"].shape[1])
    x = spconv.SparseConvTensor(z["in_feats"], z["in_coords"], z["in_shape"], meta["batch_size"])
    if "inverse" in name:
        ones = z["in_feats"].new_ones(len(z["fine_coords"]), 1)
        fine = spconv.SparseConvTensor(ones, z["fine_coords"], z["out_shape"], meta["batch_size"])
        coarse = spconv.SparseConv3d(1, 1, **window, indice_key="k").to(device)(fine)
        x = coarse.replace_feature(z["in_feats"][row_of(z["in_coords"], coarse.indices)])
        layer = kind(*channels, meta["kernel_size"], "k", bias=False)
    else:
        layer = kind(**window) if "pool" in name else kind(*channels, **window, bias="bias" in z)
    out = replay(layer, x, z, lambda y: (y.indices, y.features), "weight")
    assert torch.equal(out.indices, z["out_coords"])
    assert out.spatial_shape == z["out_shape"].tolist()


@pytest.mark.parametrize("name", [name for name in LAYERS if name.startswith("me")])
def test_minkowski_layers(me, device, name):
    meta, z = load(name, device)
    z["in_feats"].requires_grad_()
    window = {key: meta[key] for key in ("kernel_size", "stride", "dilation")}
    window["dimension"] = len(meta["stride"])
    if meta["region"] != "HYPER_CUBE":
        region = me.RegionType[meta["region"]]
        window["kernel_generator"] = me.KernelGenerator(**window, region_type=region)
    kind, channels = getattr(me, meta["op"]), (z["in_feats"].shape[1], z["out_feats"].shape[1])
    layer = kind(**window) if "pool" in name else kind(*channels, **window, bias="bias" in z)
    x = me.SparseTensor(z["in_feats"], z["in_coords"], meta["in_tensor_stride"])
    if "fine_coords" in z:
        fine = me.SparseTensor(z["out_feats"], z["fine_coords"])
        coarse = me.MinkowskiSumPooling(**window)(fine)
        x = me.SparseTensor(
            z["in_feats"][row_of(z["in_coords"], coarse.C)],
            coordinate_map_key=coarse.coordinate_map_key,
            coordinate_manager=coarse.coordinate_manager,
        )
    out = replay(layer, x, z, lambda y: (y.C, y.F), "kernel")
    assert out.tensor_stride == meta["out_tensor_stride"]
    assert "fine_coords" not in z or torch.equal(out.C, z["fine_coords"])


@pytest.mark.parametrize("name", ["spconv_point_to_voxel", "spconv_point_to_voxel_capped"])
def test_spconvs_voxelisers(library, device, name):
    meta, z = load(name, device)
    box = meta["vsize_xyz"], meta["coors_range_xyz"]
    room = meta["max_num_voxels"], meta["max_num_points_per_voxel"]
    newer = library("spconv.pytorch.utils").PointToVoxel(*box, 4, *room, device)
    older = library("spconv.utils").VoxelGeneratorV2(*map(np.array, box), *room[::-1])
    for cloud in (0, 1):
        points = z[f"points_{cloud}"]
        wanted = [
            z[f"{key}_{cloud}"] for key in ("voxels", "coords", "num_points", "point_voxel_id")
        ]
        torch.testing.assert_close(newer.generate_voxel_with_id(points), wanted, rtol=0, atol=0)
        arrays = older.generate(points.cpu().numpy())
        for key, values in zip(
            ("voxels", "coordinates", "num_points_per_voxel"), wanted, strict=False
        ):
            assert np.array_equal(arrays[key], values.cpu().numpy())


@pytest.mark.parametrize("cloud", [0, 1])
@pytest.mark.parametrize("as_given", [torch.clone, torch.Tensor.numpy])
def test_minkowskis_quantisation(me, cloud, as_given):
    meta, z = load("me_sparse_quantize", "cpu")
    z = {key[:-2]: value for key, value in z.items() if key.endswith(f"_{cloud}")}
    points, feats, labels = (as_given(z[key]) for key in ("points", "feats", "labels"))
    size = {"quantization_size": meta["quantization_size"]}
    found = me.utils.sparse_quantize(points, feats, return_index=True, return_inverse=True, **size)
    for values, key in zip(found, ("coords", "out_feats", "index", "inverse"), strict=True):
        assert np.array_equal(values.tolist(), z[key].tolist())
    # The recorded labels hold a bug, so these follow the rule itself.
    seen = [set(z["labels"][z["inverse"] == voxel].tolist()) for voxel in range(len(z["index"]))]
    wanted = [min(among) if len(among) == 1 else -100 for among in seen]
    assert me.utils.sparse_quantize(points, feats, labels, **size)[2].tolist() == wanted
    assert wanted != z["out_labels"].tolist()


@pytest.mark.parametrize("file", sorted(path.stem for path in GRNET.glob("*.npz")))
def test_grnet(library, device, file):
    with np.load(GRNET / f"{file}.npz") as arrays:
        z = {key: torch.from_numpy(value).to(device) for key, value in arrays.items()}
    leaves = {key: z[key].requires_grad_() for key in z if key != "out" and f"grad_{key}" in z}
    if file == "grnet_gridding":
        out = library("extensions.gridding").Gridding(scale=int(z["scale"]))(z["points"])
    elif file == "grnet_gridding_reverse":
        out = library("extensions.gridding").GriddingReverse(scale=int(z["scale"]))(z["grid"])
    elif file == "grnet_chamfer":
        out = library("extensions.chamfer_dist").ChamferDistance()(z["a"], z["b"])
    elif file == "grnet_gridding_loss":
        module, clouds = library("extensions.gridding_loss"), (z["pred"], z["target"])
        scales, alphas = z["scales"].tolist(), z["alphas"].tolist()
        out = module.GriddingLoss(scales=scales, alphas=alphas)(*clouds)
        dense = [
            torch.dist(*(g := module.GriddingDistance(s)(*clouds)), 1) / g[0].numel()
            for s in scales
        ]
        assert_agree(sum(alpha * term for alpha, term in zip(alphas, dense, strict=True)), z["out"])
    else:
        layer = library("extensions.cubic_feature_sampling").CubicFeatureSampling()
        out = layer(z["points"], z["features"], int(z["neighborhood_size"]))
    out.backward(z.get("grad_out"))
    found = {"out": out} | {f"grad_{key}": leaf.grad for key, leaf in leaves.items()}
    assert len(found) > 1
    assert_agree(found, {key: z[key] for key in found})
