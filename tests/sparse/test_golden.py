import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from gridkit import sparse
from tests.support.helpers import assert_agree

FOLDER = Path(__file__).parent / "golden"
LAYERS = sorted(
    p.stem for p in FOLDER.glob("*.npz") if "quantize" not in p.stem and "voxel" not in p.stem
)


def load(name, device):
    with np.load(FOLDER / f"{name}.npz") as z:
        arrays = {key: torch.from_numpy(z[key]).to(device) for key in z if key != "meta"}
        return json.loads(str(z["meta"])), arrays


def row_of(coords, wanted):
    rows = {tuple(site): row for row, site in enumerate(coords.tolist())}
    assert len(rows) == len(wanted)
    return [rows[tuple(site)] for site in wanted.tolist()]


def make(name, meta, z, **window):
    axes = len(meta["kernel_size"])
    window |= {"stride": meta["stride"], "dilation": meta["dilation"]}
    if "pool" in name:
        return (sparse.MaxPool if "max" in name else sparse.AvgPool)(**window)
    back = any(word in name for word in ("transpose", "inverse", "generative"))
    kind = getattr(sparse, f"Conv{'Transpose' * back}{axes}d")
    return kind(z["in_feats"].shape[1], z["out_feats"].shape[1], bias="bias" in z, **window)


def from_spconv(name, meta, z):
    """Its weight is [Cout, *kernel, Cin], but a kernel of 1 is read as [Cin, Cout]."""
    rule = {"expand": True, "padding": meta["padding"]}
    if "subm" in name:
        rule = {}
    elif "transpose" in name or "inverse" in name:
        rule = {"generative": "transpose" in name, "padding": meta["padding"]}
    layer = make(name, meta, z, kernel_size=meta["kernel_size"], **rule)

    def convert(weight):
        if name.endswith("_k1"):
            return weight.reshape(layer.weight.shape)
        return weight.flatten(1, -2).permute(1, 2, 0)

    stride = meta["stride"] if "generative" in rule else 1
    x = sparse.SparseTensor(z["in_feats"], z["in_coords"], shape=z["in_shape"], stride=stride)
    return layer, convert, x, z["out_coords"]


def from_minkowski(name, meta, z):
    """Its cube has the first axis fastest, and its coordinates stay in the finest units."""
    window = {"kernel_size": meta["kernel_size"], "region": "cross"}
    if "cross" not in name:
        steps = [range(-(k // 2), k // 2 + 1) if k % 2 else range(k) for k in meta["kernel_size"]]
        window = {"offsets": [offset[::-1] for offset in itertools.product(*steps[::-1])]}
    layer = make(name, meta, z, **window, **({"generative": True} if "generative" in name else {}))

    def cells(side):
        return z[f"{side}_coords"] // z["in_coords"].new_tensor([1, *meta[f"{side}_tensor_stride"]])

    x = sparse.SparseTensor(z["in_feats"], cells("in"), stride=meta["in_tensor_stride"])
    return layer, lambda weight: weight.reshape(layer.weight.shape), x, cells("out")


@pytest.mark.parametrize("name", LAYERS)
def test_recorded_layers(device, name):
    meta, z = load(name, device)
    z["in_feats"].requires_grad_()
    is_spconv = name.startswith("spconv")
    layer, convert, x, sites = (from_spconv if is_spconv else from_minkowski)(name, meta, z)
    layouts = {"weight": convert, "bias": torch.flatten}
    layer.to(device).load_state_dict({key: to(z[key]) for key, to in layouts.items() if key in z})
    target = sparse.SparseTensor(z["out_feats"], z["fine_coords"]) if "fine_coords" in z else None
    out = layer(x, target)
    features = out.features[row_of(out.coords, sites)]
    if is_spconv:
        assert torch.equal(out.coords, sites)
        assert target is not None or list(out.shape) == z["out_shape"].tolist()
        features = features.relu() if "pool" in name else features  # Its maximum starts from 0.
    features.backward(z["grad_out"])
    found = {"out": features, "in": x.features.grad} | {
        k: p.grad for k, p in layer.named_parameters()
    }
    expected = {key: to(z[f"grad_{key}"]) for key, to in layouts.items() if key in z}
    assert_agree(found, expected | {"out": z["out_feats"], "in": z["grad_in"]})


@pytest.mark.parametrize("cloud", [0, 1])
def test_minkowskis_quantisation(device, cloud):
    meta, z = load("me_sparse_quantize", device)
    size = meta["quantization_size"]
    x, rows = sparse.voxelize(z[f"points_{cloud}"], size, z[f"feats_{cloud}"], reduce="first")
    assert torch.equal(x.coords[:, 1:], z[f"coords_{cloud}"].int())
    assert torch.equal(x.features, z[f"out_feats_{cloud}"])
    assert torch.equal(rows, z[f"inverse_{cloud}"].long())


@pytest.mark.parametrize("cloud", [0, 1])
def test_spconvs_voxels(device, cloud):
    meta, z = load("spconv_point_to_voxel", device)
    ids, points = z[f"point_voxel_id_{cloud}"], z[f"points_{cloud}"]
    inside = points[ids >= 0, :3] - points.new_tensor(meta["coors_range_xyz"][:3])
    x, rows = sparse.voxelize(inside, meta["vsize_xyz"])
    assert torch.equal(x.coords[:, 1:].flip(1), z[f"coords_{cloud}"].int())
    assert torch.equal(rows, ids[ids >= 0].long())
