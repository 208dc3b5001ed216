import copy
import gc
import io
import pickle
import weakref

import pytest
import torch

from gridkit import sparse
from tests.sparse.networks import COORDS, UNet, ones, random_tensor, three_sites, values

FEATURES = torch.ones(3, 1)


def sites(*rows, **options):
    features = torch.arange(1.0, len(rows) + 1)[:, None]
    return sparse.SparseTensor(features, torch.tensor([[0, row] for row in rows]), **options)


@pytest.mark.parametrize(("rule", "merged"), [("sum", 6), ("mean", 3), ("first", 1), ("max", 5)])
def test_duplicates_need_a_rule(device, dtype, rule, merged):
    features = torch.tensor([[1], [7], [5]], dtype=dtype, device=device)
    coords = COORDS[[2, 0, 2]].to(device)
    with pytest.raises(ValueError, match=r"row 2, \(0, 3, 3, 3\), repeats row 0"):
        sparse.SparseTensor(features, coords)
    x = sparse.SparseTensor(features, coords, duplicates=rule)
    assert (values(x), x.dtype, x.coords.tolist()) == ([merged, 7], dtype, COORDS[[2, 0]].tolist())


@pytest.mark.parametrize("kind", [torch.uint8, torch.int16, torch.int32, torch.uint32, torch.int64])
def test_coordinates_of_any_integer_type_are_copied(kind):
    coords = COORDS.to(kind, copy=True)
    x = sparse.SparseTensor(FEATURES, coords)
    coords.zero_()
    assert (x.coords.tolist(), x.coords.dtype) == (COORDS.tolist(), torch.int32)


def test_dense_and_back(device):
    x = three_sites(device)
    volume = x.dense()
    assert (volume.shape, volume.sum(), volume[0, 0, 1, 0, 0]) == ((1, 1, 4, 4, 4), 7, 2)
    back = sparse.SparseTensor.from_dense(volume)
    assert (values(back), back.coords.tolist(), back.shape) == (
        [1, 2, 4],
        COORDS.tolist(),
        (4, 4, 4),
    )
    with pytest.raises(
        ValueError, match=r"row 2, \(0, 3, 3, 3\), lies outside the shape \(2, 2, 2\)"
    ):
        x.dense((2, 2, 2))


def test_dense_never_wraps_a_negative_coordinate():
    with pytest.raises(ValueError, match=r"row 1, \(0, -2\)"):
        sites(0, -2).dense()
    assert sites(0, -2).dense(origin=-2).tolist() == [[[2, 0, 1]]]
    assert sites(0, batch_size=2, shape=2).dense().tolist() == [[[1, 0]], [[0, 0]]]
    assert random_tensor(0, 5).dense().shape == (0, 5, 0, 0, 0)


def test_addition_takes_the_union_and_cat_aligns_rows(device):
    one, reordered, other = (sites(*rows).to(device) for rows in ((5, 7), (7, 5), (9, 5)))
    assert values(one + one) == [2, 4]
    assert (values(one + reordered), (one + reordered).coords is one.coords) == ([3, 3], True)
    assert (values(one + other), (one + other).coords[:, 1].tolist()) == ([3, 2, 1], [5, 7, 9])
    assert sparse.cat([one, reordered, one]).features.tolist() == [[1, 2, 1], [2, 1, 2]]
    with pytest.raises(ValueError, match=r"row 1, \(0, 7\), in the first only"):
        sparse.cat([one, other])


def test_pruning_keeps_the_order_and_the_batch_size(device):
    x = random_tensor(30, 2, device)
    kept = sparse.prune(x, keep := x.coords[:, 0] == 0)
    assert torch.equal(kept.coords, x.coords[keep])
    assert pickle.loads(pickle.dumps(kept)).batch_size == kept.batch_size == 2
    kept.features.sum().backward()
    assert torch.equal(x.features.grad[:, 0], keep.float())


def test_a_dtype_applies_to_the_features_and_keeps_the_cache():
    x = three_sites()
    half = x.to(torch.float16)
    assert (half.dtype, half.coords is x.coords) == (torch.float16, True)
    moved = sparse.MaxPool(2)(x).to("meta", torch.float64)
    assert (moved.dtype, moved.coords.device.type, moved.stride) == (
        torch.float64,
        "meta",
        (2, 2, 2),
    )


def test_derived_tensors_share_maps_and_free_them_without_the_collector():
    x = random_tensor(200, 3)
    assert sparse.Conv3d(3, 3, 1, 2)(x).coords is sparse.MaxPool(2)(x).coords
    net = UNet()
    net(x).features.sum().backward()
    with torch.profiler.profile() as profile:
        out = net(x.with_features(x.features * 2))
        out.features.sum().backward()
    called = {event.name for event in profile.events()}
    assert "gridkit::sparse_conv" in called
    makers = "neighbors", "parent_map", "invert", "reach", "parents"
    assert not called & {f"gridkit::sparse_{name}" for name in makers}
    levels = [x._sites, *x._sites._reached.values()]
    tables = [weakref.ref(k.map()[0]) for s in levels for links in s._links.values() for k in links]
    gc.disable()
    try:
        del x, out, levels, profile
        assert [table() for table in tables] == [None] * 4
    finally:
        gc.enable()


def test_a_lasting_target_does_not_keep_the_maps_of_past_inputs():
    target, layer, x = random_tensor(50, 1), sparse.SumPool(3, 1), three_sites()
    layer(x, target)
    ((link,),) = target._sites._links.values()
    table = weakref.ref(link.map()[0])
    del x, link
    assert table() is None


def test_a_sum_has_the_larger_batch_in_either_order():
    one, three = three_sites(), three_sites(batch_size=3)
    assert (one + three).batch_size == (three + one).batch_size == 3


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(
        io.BytesIO(file.getvalue()), weights_only=isinstance(value, sparse.SparseTensor)
    )


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda v: pickle.loads(pickle.dumps(v)), saved_and_loaded]
)
def test_copies_before_and_after_a_forward_pass(clone):
    x, layer = three_sites(), ones(sparse.Conv3d(1, 1, 3))
    for _ in range(2):
        assert values(clone(layer)(clone(x))) == values(layer(x)) == [3, 3, 4]
    coarse = clone(sparse.SumPool(2)(x))
    assert values(ones(sparse.ConvTranspose3d(1, 1, 2, 2))(coarse) + x) == [4, 5, 8]


def test_the_first_saved_format_opens_and_a_later_one_is_refused():
    state = {"format": 1, "features": FEATURES, "levels": [(COORDS.int(), (2, 2, 2), None)]}
    x = sparse.SparseTensor.__new__(sparse.SparseTensor)
    x.__setstate__(state | {"batch_size": 4})
    assert (x.stride, x.batch_size, values(x)) == ((2, 2, 2), 4, [1, 1, 1])
    assert b"gridkit.sparse._" not in pickle.dumps(x)
    with pytest.raises(ValueError, match="Upgrade gridkit"):
        x.__setstate__(state | {"format": 2})


def test_a_state_dict_has_only_weights_and_restores_the_function():
    net, other, x = UNet().eval(), UNet().eval(), random_tensor(100, 3)
    assert list(sparse.Conv3d(1, 1, 3, bias=True).state_dict()) == ["weight", "bias"]
    other.load_state_dict(net.state_dict())
    assert torch.equal(net(x).features, other(x).features)


class Clouds(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        x, rows = sparse.voxelize(COORDS[:, 1:].float(), 1, three_sites().features)
        return {"x": x, "labels": rows.numpy() + index, "class": index, "name": str(index)}


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_data_loader_workers(start):
    options = {"num_workers": 1, "multiprocessing_context": start, "timeout": 120}
    (batch,) = torch.utils.data.DataLoader(Clouds(), 2, collate_fn=sparse.collate, **options)
    assert values(ones(sparse.Conv3d(1, 1, 3))(batch["x"])) == [3, 3, 4] * 2
    assert batch["x"].coords[:, 0].tolist() == [0, 0, 0, 1, 1, 1]
    assert (batch["labels"].tolist(), batch["class"].tolist()) == ([0, 1, 2, 1, 2, 3], [0, 1])
    assert batch["name"] == ["0", "1"]


def test_an_empty_sample_keeps_its_place_in_the_batch():
    joined = sparse.collate([random_tensor(0, 1), three_sites(), random_tensor(0, 1)])
    assert sparse.GlobalSumPool()(joined).tolist() == [[0], [7], [0]]
