"""Two processes against one on the joined batch."""

import pytest
import torch
import torch.distributed as dist

# Import this before a process group exists. DDP would import it later, and its default arguments
# would then keep the group alive. Gloo's leftover threads can abort Python's exit.
import torch.distributed.nn
from torch import nn

from gridkit import sparse
from tests.support.helpers import assert_agree

SIZES = [(300, 40), (200, 0), (0, 1), (0, 0)]


def network():
    torch.manual_seed(0)
    return sparse.Sequential(
        sparse.Conv3d(2, 8, 3),
        sparse.BatchNorm(8),
        nn.ReLU(inplace=True),
        sparse.Conv3d(8, 8, 2, 2),
        nn.BatchNorm1d(8, affine=False, momentum=None),
        nn.ReLU(inplace=True),
        sparse.MaxPool(3, 1),
        sparse.ConvTranspose3d(8, 3, 2, 2, bias=True),
    ).double()


def clouds(sizes):
    torch.manual_seed(1)
    points = [torch.rand(size, 3, dtype=torch.float64) for size in sizes]
    return [sparse.voxelize(p, 0.1, p[:, :2] + 5)[0] for p in points]


def step(model, x, factor):
    model.zero_grad()
    (model(x).features.sin().sum() * factor).backward()
    inner = getattr(model, "module", model)
    found = {name: parameter.grad for name, parameter in inner.named_parameters()}
    return {name: value.clone() for name, value in (found | dict(inner.named_buffers())).items()}


def penalised(model, x):
    """The gradients of a gradient penalty. Each rank's are a part of those of the joined batch."""
    features = x.features.requires_grad_()
    (slope,) = torch.autograd.grad(model(x).features.sin().sum(), features, create_graph=True)
    found = torch.autograd.grad(slope.square().sum(), list(model.parameters()))
    return torch.cat([gradient.flatten() for gradient in found])


def train(rank, folder):
    model = sparse.SyncBatchNorm.convert_sync_batchnorm(network())
    model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    # DDP averages the ranks' gradients.
    torch.save([step(model, clouds(sizes)[rank], 2) for sizes in SIZES], folder / f"{rank}.pt")
    parts = [penalised(model.module, clouds(sizes)[rank]) for sizes in SIZES[:2]]
    torch.save(torch.stack(parts), folder / f"penalty{rank}.pt")


def run_rank(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    train(rank, folder)  # Its model holds the group too, so it must be gone first.
    dist.destroy_process_group()


def test_gradients_and_statistics_are_those_of_the_joined_batch(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (tmp_path,), 2)
    model = network()
    expected = [step(model, sparse.collate(clouds(sizes)), 1) for sizes in SIZES[:2]]
    for rank in (0, 1):
        found = torch.load(tmp_path / f"{rank}.pt")
        for ours, theirs in zip(found, expected, strict=False):
            assert_agree(ours, theirs)
        # torch's own refuses a single row.
        assert all(value.isfinite().all() for later in found[2:] for value in later.values())
        assert torch.equal(found[3]["1.bn.running_var"], found[2]["1.bn.running_var"])
    joined = torch.stack([penalised(model, sparse.collate(clouds(sizes))) for sizes in SIZES[:2]])
    assert_agree(sum(torch.load(tmp_path / f"penalty{rank}.pt") for rank in (0, 1)), joined)


@pytest.mark.parametrize("training", [True, False])
def test_without_a_process_group_it_is_an_ordinary_one(training):
    x, plain = clouds([100])[0], sparse.BatchNorm(2).double().train(training)
    synced = sparse.SyncBatchNorm(2, dtype=torch.float64).train(training)
    synced.load_state_dict(plain.state_dict())
    assert torch.equal(synced(x).features, plain(x).features)
