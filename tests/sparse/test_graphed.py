"""sparse.graphed on clouds of changing size, against the CPU and against eager calls."""

import copy
import dataclasses
import gc
import math
import numbers
import pickle
import threading
from types import SimpleNamespace

import backbones
import numpy as np
import pytest
import torch
from torch import nn

from gridkit import sparse
from gridkit.compat import _spconv
from gridkit.sparse._graphed import learning
from tests.sparse.networks import UNet
from tests.support.streams import waits_in

gpu = pytest.mark.gpu
SIZES = 90, 120, 70, 110, 100


def cloud(count, device="cuda", side=1.0):
    return (torch.nn.functional.normalize(torch.randn(count, 3)) * side).to(device)


def voxels(points):
    return sparse.voxelize(points, 0.25, points)[0]


def trained(network):
    """In eval mode, with statistics that are not the defaults."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm1d):
            module.running_mean.normal_(0, 0.1), module.running_var.uniform_(0.8, 1.2)
            nn.init.normal_(module.bias, 0, 0.1)
    return network.eval().requires_grad_(False)


def small():
    layers = sparse.Conv3d(3, 8, 3, bias=True), sparse.BatchNorm(8), nn.ReLU()
    return trained(sparse.Sequential(*layers, sparse.Conv3d(8, 4, 2, 2, bias=True))).cuda()


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, check_device=False)


def assert_replays(function, sizes=SIZES, make=cloud):
    """All calls agree with eager ones, and all but the first two come from a graph."""
    fast = sparse.graphed(function)
    inputs = [make(size) for size in sizes]
    # The results are compared last, as they must outlive the later calls.
    for found, given in zip([fast(given) for given in inputs], inputs, strict=True):
        assert_same(found, function(given))
    assert fast.replays == len(sizes) - 2
    return fast


def test_on_a_cpu_it_calls_the_function():
    seen, points = [], cloud(5, "cpu").requires_grad_()
    fast = sparse.graphed(lambda points: seen.append(points) or points.var())
    for _ in range(3):
        fast(points).backward()
    assert [given is points for given in seen] == [True] * 3 and fast.replays == 0


def test_it_needs_something_to_call():
    with pytest.raises(TypeError, match="expected a module or a function, found Tensor"):
        sparse.graphed(torch.ones(1))


@gpu
@pytest.mark.parametrize("kind", [backbones.Detector, backbones.Segmenter])
@pytest.mark.parametrize("as_spconv", [False, True])
def test_whole_networks_agree_with_the_cpu(kind, as_spconv):
    spconv = SimpleNamespace(**_spconv.modules()["spconv.pytorch"])
    library = backbones.LikeSpconv(spconv) if as_spconv else backbones.Native()
    on_cpu = trained(kind(library))
    on_gpu = copy.deepcopy(on_cpu).half().cuda()

    def run(network, features, coords):
        return network(library.tensor(features, coords, [16, 16, 16], 1))

    fast = sparse.graphed(run)
    for count in (20, 30, 25) if kind is backbones.Segmenter else SIZES:
        coords = voxels(cloud(count, "cpu") + 2).coords
        features = torch.randn(len(coords), backbones.INPUT_CHANNELS).half()
        found = fast(on_gpu, features.cuda(), coords.cuda()).float().cpu()
        expected = run(on_cpu, features.float(), coords)
        assert found.shape == expected.shape
        assert (found - expected).norm() < 0.01 * expected.norm()
    assert fast.replays > 0


@gpu
@pytest.mark.parametrize("mode", ["nearest", "trilinear"])
def test_every_kind_of_layer_from_points_to_points(mode):
    network = trained(UNet()).cuda()

    def run(points):
        x, rows = sparse.voxelize(points, 0.25, points, reduce="max")
        y = network(x)
        pooled = sparse.GlobalAvgPool()(y) + sparse.GlobalMaxPool()(y)
        return y.features[rows], sparse.devoxelize(y, points, 0.25, mode=mode), pooled, y.coords

    assert_replays(run)


@gpu
def test_a_replay_waits_once_and_repeats_its_bits(simulated):
    network, points = small(), cloud(95)
    fast = assert_replays(lambda points: network(voxels(points)).features)
    first, before = fast(points), simulated.launches()
    fast(cloud(120))
    assert waits_in(fast, points) == 1 and simulated.launches() == before
    assert torch.equal(fast(points), first)


@gpu
def test_sparse_tensors_go_in_and_come_out_with_their_levels():
    network, up = small(), sparse.ConvTranspose3d(4, 2, 2, 2).cuda().requires_grad_(False)
    down, back = sparse.graphed(network), sparse.graphed(up)
    for x in map(voxels, map(cloud, SIZES)):
        found, expected = down(x), network(x)
        assert found.stride == (2, 2, 2) and torch.equal(found.coords, expected.coords)
        assert_same([up(found).features, back(found).features], [up(expected).features] * 2)
    assert down.replays == back.replays == 3


@gpu
def test_a_cloud_that_outgrows_a_level_or_the_input_gets_more_room():
    network = small()

    def run(points):
        return network(voxels(points)).features

    fast = sparse.graphed(run)
    # Few voxels at first; then as many points in far more voxels; then far more points.
    for count, side, replays in [(300, 0.2, 0), (310, 0.2, 0), (305, 0.2, 1), (305, 9, 1)]:
        assert_same(fast(points := cloud(count, side=side)), run(points))
        assert fast.replays == replays
    for count, replays in [(300, 2), (900, 2), (950, 3), (0, 4), (1, 5)]:
        assert_same(fast(points := cloud(count, side=9)), run(points))
        assert fast.replays == replays


@gpu
def test_memory_is_bounded_over_many_sizes_and_returns_after_a_huge_cloud(monkeypatch):
    monkeypatch.setattr(learning, "_REVIEW_AFTER", 20)
    fast, held = sparse.graphed(lambda points: voxels(points).features.sum(0)), []
    for sizes in (range(100, 200), range(200, 100, -1), [5000], range(100, 200)):
        for size in sizes:
            fast(cloud(size))
        gc.collect()
        held.append(torch.cuda.memory_allocated())
    assert held[1] <= held[0] < held[2] and held[3] < (held[0] + held[2]) / 2
    assert fast.replays >= 292


BAD = {
    "not finite": lambda points: points.index_fill(0, points.new_tensor([40]).long(), math.nan),
    "too far": lambda points: points + 1e7,
    "outside the dense shape": lambda points: points * 9,
}


@gpu
@pytest.mark.parametrize("spoil", BAD.values(), ids=BAD)
def test_bad_points_raise_what_they_raise_eagerly(spoil):
    def run(points):
        return voxels(points).dense(12, origin=-6)

    fast, bad = assert_replays(run), spoil(cloud(100))
    with pytest.raises(ValueError, match="row") as eager:
        run(bad)
    with pytest.raises(ValueError, match="row") as replayed:
        fast(bad)
    assert str(replayed.value) == str(eager.value)
    # The bad rows are still there, among the spare ones.
    assert_same(fast(points := cloud(30)), run(points))
    assert fast.replays == 4


@gpu
@pytest.mark.parametrize(
    ("row", "words"), [([0, 1, 1, 1], "repeats row 0"), ([0, 9, 9, 200], "outside the shape")]
)
def test_bad_coordinates_do_too(row, words):
    def run(coords):
        return sparse.SparseTensor(coords[:, 1:].float(), coords, shape=200).coords

    def line(count):
        return nn.functional.pad(torch.arange(1, count + 1)[:, None].expand(-1, 3), (1, 0)).cuda()

    fast, bad = assert_replays(run, make=line), line(50)
    bad[-1] = torch.tensor(row)
    with pytest.raises(ValueError, match=words):
        fast(bad)


def with_a_pose(points, f, x):
    return points @ torch.tensor([[0.0, 1, 0], [1, 0, 0], [0, 0, 1]], device=points.device)


def assigned(points, f, x):
    f = f.clone()
    f[:, 0], f[f > 0.5] = 2, -1
    f[f[:, 1] > 0] = 0
    return f


def scattered(points, f, x):
    canvas = f.new_zeros(4, 8, 8, 8)
    canvas[:, x.coords[:, 1] + 4, x.coords[:, 2] + 4, x.coords[:, 3] + 4] = f.T
    index = x.coords[:, 1].long() + 4
    sums = f.new_zeros(8, 4).index_add(0, index, f)
    largest = sums.scatter_reduce(0, index[:, None].expand_as(f), f, "amax")
    return canvas, largest, sums.scatter_add(0, index[:, None].expand_as(f), f)


def masked(points, f, x):
    keep = points[:, 2] > 0
    return sparse.voxelize(points[keep], 0.3, (points * 2)[keep])[0].features


def put_back(points, f, x):
    keep, out = points[:, 2] > 0, points.new_full((len(points), 3), -1)
    out[keep] = points[keep] * 2
    out[points[:, 0] > 0, 1] = points[points[:, 0] > 0].sum(1)
    out[points[:, 1] > 0.5] = points.amax(0)
    columns = points.T.clone()
    columns[:, keep] = points[keep][:, 0]
    return out, columns


def accumulated(points, f, x):
    one, other = x.coords[:, 1].long(), x.coords[:, 2].long()
    counts = f.new_zeros(8, 8).index_put_((one, other), f.new_ones(()), accumulate=True)
    return counts, f.new_ones(8, 4).index_put((one,), f, accumulate=True)


def looked_up(points, f, x):
    edges, wanted = f.new_tensor([-0.5, 0, 0.5]), x.coords.new_tensor([1, -2])
    members = torch.isin(x.coords, wanted), torch.isin(x.coords, 1, invert=True)
    return torch.bucketize(points, edges), torch.searchsorted(edges, points), members


def sampled(points, f, x):
    image = torch.arange(32.0, device=f.device).view(1, 2, 4, 4)
    return nn.functional.grid_sample(image, points[None, None, :, :2], align_corners=False)


def flags(points, f, x):
    is_zero = points.norm(dim=1) < 0.5  # As only spare rows are.
    return is_zero.any(), (~is_zero).all(0), (points > 0.99).any(0, keepdim=True)


RIGHT = {
    "put back": put_back,
    "accumulated": accumulated,
    "looked up": looked_up,
    "sampled": sampled,
    "flags": flags,
    "both ends": lambda points, f, x: (points.norm(dim=1).aminmax(), f.aminmax(dim=0)),
    "distances": lambda points, f, x: [
        torch.cdist(points, 2 * torch.eye(3, device=f.device), p) for p in (1, 2)
    ],
    "sorted": lambda points, f, x: [
        x.coords.sort(dim=0, stable=True, descending=down) for down in (False, True)
    ],
    "from the CPU": lambda points, f, x: (
        torch.ones(len(f), 2).type_as(f).sum(0),
        f[torch.arange(len(f)), f.argmax(1)],
    ),
    "an int": lambda points, f, x: (
        f * isinstance(f.shape[0], int) * isinstance(len(f), numbers.Integral)
    ),
    "strides": lambda points, f, x: points.T.contiguous().stride(),
    "a question": lambda points, f, x: f if (points.norm(dim=1) > 0.5).all() else -f,
    "activations": lambda points, f, x: nn.functional.gelu(f).softmax(1).log().clamp(min=-2),
    "channels": lambda points, f, x: (f.mean(1), f.argmax(1), f.topk(2).values, f.norm(dim=1)),
    "layers": lambda points, f, x: nn.functional.layer_norm(f @ torch.eye(4).to(f), [4]),
    "joined": lambda points, f, x: torch.cat([f, x.coords[:, [3, 2, 1]], f[:, :1]], 1),
    "views": lambda points, f, x: f.view(-1, 2, 2).transpose(1, 2).reshape(f.shape[0] * 2, 2),
    "transposed": lambda points, f, x: nn.functional.conv1d(f.T[None], f.new_ones(2, 4, 1)),
    "sized": lambda points, f, x: f * torch.ones(len(f), 1, device=f.device) + f.new_zeros(f.shape),
    "a table": lambda points, f, x: f + torch.ones(900, 4, device=f.device).cumsum(0)[: len(f)],
    "numbered": lambda points, f, x: torch.arange(f.size(0), device=f.device),
    "the count": lambda points, f, x: (len(f), f.shape, points.shape[0] * 3),
    "compared": lambda points, f, x: f if len(f) > 0 and len(f) <= len(points) else -f,
    "a pose": with_a_pose,
    "a mean": lambda points, f, x: (f - f.mean(0), f.mean(), f.sum(), points.half().mean(0)),
    "extremes": lambda points, f, x: (f.max(0), f.amin(0), x.coords.max(), (f > 0).sum(0)),
    "by cloud": lambda points, f, x: f.mean(0, keepdim=True).index_select(0, x.coords[:, 0]),
    "one hot": lambda points, f, x: nn.functional.embedding(f.argmax(1), torch.eye(4).to(f)),
    "gathered": lambda points, f, x: (f.gather(1, f.argmin(1, True)), f[[0, -1]]),
    "assigned": assigned,
    "scattered": scattered,
    "masked": masked,
    "pruned": lambda points, f, x: sparse.SumPool(3, 1)(sparse.prune(x, f[:, 0] > 0)).features,
    "arithmetic": lambda points, f, x: (2 * x - x / (x * x + 1)).features,
}


def after_a_network(step):
    network = small()

    def run(points):
        x = network(voxels(points))
        return step(points, x.features, x)

    return run


@gpu
@pytest.mark.parametrize("step", RIGHT.values(), ids=RIGHT)
def test_the_programs_own_code_is_right(step):
    assert_replays(after_a_network(step))


def changed_sites(points, f, x):
    x.coords.data[:, 1] += 1


def hidden(points, f, x):
    try:
        return f.cumsum(0)
    except Exception:
        return f


REFUSED = {
    "var across": lambda points, f, x: f.var(0),
    "softmax across": lambda points, f, x: f.softmax(0),
    "topk across": lambda points, f, x: f[:, 0].topk(3),
    "slice across": lambda points, f, x: f[:10],
    "found arithmetic": lambda points, f, x: f[:, : len(f)],
    "select across": lambda points, f, x: f[-1],
    "flip across": lambda points, f, x: f.flip(0),
    "cat across": lambda points, f, x: torch.cat([f, f]),
    "mm across": lambda points, f, x: f.T @ f,
    "view across": lambda points, f, x: f.T.reshape(-1, 4),
    "sort across": lambda points, f, x: f.sort(0),
    "isin across": lambda points, f, x: torch.isin(x.coords[:, 0], x.coords[:, 1]),
    "bucketize across": lambda points, f, x: torch.bucketize(f, f.sum(1) * 0),
    "text with": lambda points, f, x: f"{len(f):,} voxels",
    "text with a number": lambda points, f, x: str(f.shape),
    "rows, which only": lambda points, f, x: np.ones(len(f)),
    "values from the CPU": lambda points, f, x: f * torch.rand(1).item(),
    "rows on the CPU": lambda points, f, x: f * torch.ones(len(f)).sum(),
    "with rows on the": lambda points, f, x: f * sum(torch.ones(len(f)).tolist()),
    "argmax across": lambda points, f, x: f.argmax(),
    "arithmetic with a number": lambda points, f, x: f.sum(0) * (1.0 / len(f)),
    "a number of rows": lambda points, f, x: f / f.shape[0],
    "only the GPU knows": lambda points, f, x: f * math.sqrt(points.numel()),
    "which only the GPU": lambda points, f, x: torch.tensor(len(f), device=f.device),
    "waits for a value": lambda points, f, x: f * f.max().item(),
    "a copy to the CPU": lambda points, f, x: f.cpu(),
    "waits for the GPU": lambda points, f, x: x.dense(origin=-9),
    "unique": lambda points, f, x: x.coords.unique(dim=0),
    "the address": lambda points, f, x: f.data_ptr(),
    "to an argument": lambda points, f, x: points.mul_(1),
    "from the batch": lambda points, f, x: nn.functional.batch_norm(f, None, None, training=True),
    "the CPU that change": lambda points, f, x: f + torch.randn(4).to(f.device),
    "only by chance": lambda points, f, x: points[points[:, 0] > 0] + points[points[:, 0] > 0],
    "changed in place": changed_sites,
    "cumsum across": hidden,
}


@gpu
@pytest.mark.parametrize(("words", "step"), REFUSED.items(), ids=REFUSED)
def test_code_that_would_see_spare_rows_is_refused_with_its_line(words, step):
    fast = sparse.graphed(after_a_network(step))
    fast(cloud(90))
    for _ in range(2):
        with pytest.raises(RuntimeError, match=words) as caught:
            fast(cloud(100))
        line = int(str(caught.value).partition(f"{__file__}, line ")[2].partition(":")[0])
        assert 0 <= line - step.__code__.co_firstlineno <= 2
    assert len(torch.ones(3)) == 3 and len.__module__ == "builtins"


class Remembering(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.calls, self.last = kind, 0, 0

    def forward(self, points):
        if self.kind == "a number that each call changes":
            self.calls += 1
        elif self.kind == "an earlier call left behind":
            self.last = self.last + points.sum()
        else:
            self.last = points * 2
        return points * self.calls


@gpu
@pytest.mark.parametrize(
    "words", ["a number that each call changes", "an earlier call left behind", "or a list keeps"]
)
def test_what_python_keeps_between_calls_is_refused(words):
    fast = sparse.graphed(Remembering(words))
    fast(cloud(90))
    with pytest.raises(RuntimeError, match=words):
        fast(cloud(100))


@gpu
def test_a_branch_on_the_count_is_followed():
    def run(points):
        return points * 2 if len(points) > 50 else points[:, :1]

    fast = assert_replays(run)
    for count in (10, 100, 20, 30, 40, 45, 100):
        assert_same(fast(points := cloud(count)), run(points))
    assert fast.replays == 5  # One of each way more.


@gpu
def test_a_branch_on_a_tensor_is_followed():
    def run(points):
        return points * 2 if (points > 5).any() else -points

    fast = assert_replays(run)
    for side in (9, 1, 9):
        assert_same(fast(points := cloud(100, side=side)), run(points))
    assert fast.replays == 4


@gpu
def test_too_few_values_for_a_mask_raise_what_they_raise_eagerly(simulated):
    def run(points):
        out = points.clone()
        out[points[:, 0] > -2] = points[points[:, 1] > -2] * 2
        return out

    fast, bad = assert_replays(run), cloud(100)
    bad[7, 1] = -3
    with pytest.raises(RuntimeError, match="shape mismatch"):
        fast(bad)


@gpu
def test_rows_on_the_cpu_are_no_result():
    fast = sparse.graphed(lambda points: torch.ones(len(points)))
    fast(cloud(90))
    with pytest.raises(RuntimeError, match="rows on the CPU"):
        fast(cloud(100))


@gpu
def test_an_index_beyond_the_count_is_not_hidden_by_spare_rows(simulated):
    fast = assert_replays(lambda points: points[[60]])
    with pytest.raises(IndexError):
        fast(cloud(50))


@gpu
def test_another_number_of_clouds_is_noticed():
    def run(points, batch):
        return sparse.GlobalSumPool()(sparse.voxelize(points, 0.25, batch=batch)[0])

    fast = sparse.graphed(run)
    for count, clouds in zip(SIZES, (2, 2, 2, 3, 1), strict=True):
        given = cloud(count), (torch.arange(count) % clouds).cuda()
        assert_same(fast(*given), run(*given))
    assert fast.replays == 1


@gpu
def test_a_graph_with_global_max_pooling_can_be_recorded_on_an_empty_scan():
    def run(points):
        batch = points.new_zeros(len(points), dtype=torch.int64)
        return sparse.GlobalMaxPool()(sparse.voxelize(points, 0.25, points, batch=batch)[0])

    fast = sparse.graphed(run)
    for count in (90, 0, 0, 100):
        assert_same(fast(points := cloud(count)), run(points))
    assert fast.replays == 1


COLLECTIONS = []


@gpu
def test_the_garbage_collectors_callbacks_are_not_the_functions_state():
    def run(points):
        cycles = [[] for _ in range(5000)]
        return points * len(cycles)

    gc.callbacks.append(callback := lambda *_: COLLECTIONS.append(None))
    try:
        fast = sparse.graphed(run)
        for count in (90, 100, 95):
            assert_same(fast(points := cloud(count)), run(points))
    finally:
        gc.callbacks.remove(callback)
    assert fast.replays == 1 and COLLECTIONS and gc.isenabled()


def new_statistics(network):
    network[1].bn.running_mean = torch.randn(8, device="cuda")


CHANGES = {
    "load_state_dict": lambda network: network.load_state_dict(small().state_dict()),
    "data": lambda network: setattr(network[0].weight, "data", network[0].weight * 2),
    "a buffer": new_statistics,
    "a setting": lambda network: setattr(network[1], "eps", 1.0),
    "a layer": lambda network: network.__setitem__(2, nn.Tanh()),
    "a hook": lambda network: network[2].register_forward_hook(lambda _, __, out: -out),
}


@gpu
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_to_the_model_is_followed(change):
    network = small()

    def run(points):
        return network(voxels(points)).features

    fast = assert_replays(run)
    change(network)
    for count in (80, 85):
        assert_same(fast(points := cloud(count)), run(points))
    assert fast.replays >= 4


@gpu
def test_it_is_for_inference():
    network = small().requires_grad_()
    fast = sparse.graphed(lambda points: network(voxels(points)).features)
    for count in SIZES:
        with pytest.raises(RuntimeError, match="expected inference, found a backward pass"):
            fast(cloud(count)).sum().backward()
    with pytest.raises(RuntimeError, match="expected inference, found an argument that requires"):
        fast(cloud(80).requires_grad_())
    with torch.inference_mode():
        assert not fast(cloud(80)).requires_grad and fast.replays == 4
    network.train()
    with pytest.raises(RuntimeError, match=r"Call eval\(\)"):
        fast(cloud(80))


@gpu
def test_autocast_has_a_graph_of_its_own_that_follows_the_weights():
    network, head = small(), nn.Linear(4, 2).cuda()

    def run(points):
        return head(network(voxels(points)).features)

    fast = assert_replays(run)
    with torch.no_grad():
        for count in SIZES:
            head.weight.mul_(-1)
            with torch.autocast("cuda"):
                torch.testing.assert_close(fast(points := cloud(count)), run(points))
    assert fast.replays == 6


@dataclasses.dataclass
class Frame:
    points: torch.Tensor
    pose: torch.Tensor


@gpu
def test_containers_and_arguments_that_keep_their_size():
    def moved(batch, *, scale):
        frame = batch.pop("frame")
        batch["moved"] = frame.points @ frame.pose[:3, :3].T * scale + frame.pose.var(0)[:3]
        return batch

    fast = sparse.graphed(moved)
    for count in SIZES:
        batch = {"frame": Frame(cloud(count), torch.randn(4, 4).cuda()), "kept": cloud(7)}
        expected, kept = moved(dict(batch), scale=2), batch["kept"]
        assert fast(batch, scale=2) is batch and batch["kept"] is kept
        assert_same(batch, expected)
    assert fast.replays == 3


@gpu
def test_arguments_that_never_repeat_are_reported():
    fast = sparse.graphed(lambda points, name: points * 2)
    for name in "abcd":
        fast(cloud(9), name)
    with pytest.warns(UserWarning, match="without a graph"):
        fast(cloud(9), "e")
    with pytest.raises(TypeError, match="that can be copied"):
        fast(cloud(9), threading.Lock())


@gpu
def test_a_copy_starts_anew():
    fast = assert_replays(torch.sin)
    assert pickle.loads(pickle.dumps(fast)).replays == copy.deepcopy(fast).replays == 0


@gpu
def test_a_call_on_another_stream_waits_for_the_last_ones_results(simulated):
    fast, first, other = assert_replays(torch.sin), torch.cuda.current_stream(), torch.cuda.Stream()
    points = cloud(80)
    with torch.cuda.stream(other):
        fast(points)
    assert simulated.is_ordered_after(other, first) and fast.replays == 4


@gpu
def test_spconv_with_sorted_rows_and_its_keys(monkeypatch):
    spconv = SimpleNamespace(**_spconv.modules()["spconv.pytorch"])
    monkeypatch.setattr("gridkit.compat._spconv.algorithms.sorts_rows", lambda *_: True)
    down = spconv.SparseConv3d(3, 4, 3, 2, 1, indice_key="down")
    network = trained(spconv.SparseSequential(down, nn.BatchNorm1d(4), nn.ReLU())).cuda()
    up = spconv.SparseInverseConv3d(4, 2, 3, indice_key="down").cuda()

    def run(x):
        y = network(x)
        return y, y.dense()

    fast = sparse.graphed(run)
    for x in map(voxels, (cloud(count) + 2 for count in SIZES)):
        given = spconv.SparseConvTensor(x.features, x.coords.clone(), [16] * 3, 1)
        (found, dense), (expected, expected_dense) = fast(given), run(given)
        assert_same(
            [found.features, found.indices, dense],
            [expected.features, expected.indices, expected_dense],
        )
        assert_same(up(found).features, up(expected).features)
    assert fast.replays == 3
