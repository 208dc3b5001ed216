"""FSDP2 over two processes against one, and what happens to a tensor whose memory is freed."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn  # Before there is a group: see test_distributed.py.

import gridkit.compat
from gridkit import sparse
from tests.sparse.networks import UNet, random_tensor
from tests.support.every_operator import recorded_calls
from tests.support.helpers import assert_agree

PLANS = {"whole": [], "by_block": ["stem", "down", "bottom.1", "bottom", "up", "head"]}


def cloud(rank):
    torch.manual_seed(rank)
    points = torch.rand(300, 3, dtype=torch.float64)
    return sparse.voxelize(points, 0.05, points)[0]


def network():
    torch.manual_seed(0)
    return UNet().double()


def sharded_gradients(rank, blocks):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh, net = dist.init_device_mesh("cpu", (2,)), network()
    policy = MixedPrecisionPolicy(param_dtype=torch.float64)
    for name in [*blocks, ""]:
        fully_shard(net.get_submodule(name), mesh=mesh, mp_policy=policy)
    held = dict(net.named_parameters())  # What an optimiser holds.
    net(cloud(rank)).features.sin().sum().backward()
    return {name: parameter.grad.full_tensor() for name, parameter in held.items()}


def check_the_drop_ins():
    from torch.distributed.fsdp import fully_shard

    gridkit.compat.install(torchsparse_version="2.1")
    import MinkowskiEngine as me
    import spconv.pytorch as spconv
    import torchsparse

    torch.manual_seed(0)  # Both ranks have the same cloud.
    x = random_tensor(80, 2)
    parts = x.features, x.coords
    for given, layer in (
        (spconv.SparseConvTensor(*parts, [6] * 3, 2), spconv.SubMConv3d(2, 2, 3)),
        (me.SparseTensor(*parts), me.MinkowskiConvolution(2, 2, 3, dimension=3)),
        (torchsparse.SparseTensor(*parts), torchsparse.nn.Conv3d(2, 2, 3)),
    ):
        (expected,) = torch.autograd.grad(layer(given)._held.sin().sum(), next(layer.parameters()))
        fully_shard(layer, mesh=dist.init_device_mesh("cpu", (2,)), reshard_after_forward=True)
        weight = next(layer.parameters())
        layer(given)._held.sin().sum().backward()
        torch.testing.assert_close(weight.grad.full_tensor(), expected)


def run_rank(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    found = {plan: sharded_gradients(rank, blocks) for plan, blocks in PLANS.items()}
    torch.save(found, folder / f"{rank}.pt")
    check_the_drop_ins()
    dist.barrier()
    os._exit(0)  # FSDP keeps the group alive, and Gloo's threads may then abort Python's exit.


@pytest.mark.skipif(torch.__version__ < "2.11", reason="needs FSDP2 on the CPU")
def test_gradients_are_the_mean_of_the_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (tmp_path,), 2)
    net = network()
    for rank in (0, 1):
        (net(cloud(rank)).features.sin().sum() / 2).backward()
    for found in torch.load(tmp_path / "0.pt").values():
        assert_agree(found, {name: parameter.grad for name, parameter in net.named_parameters()})


@pytest.mark.hardware_on_cuda  # The simulated GPU cannot free a storage.
def test_no_operator_reads_freed_memory(real_device):
    for operator, args in dict(recorded_calls(real_device)).items():
        for place, value in enumerate(args):
            if isinstance(value, torch.Tensor) and value.numel():
                freed = torch.cat([value.detach()[None]] * 2)[1]  # It has an offset.
                freed.untyped_storage().resize_(0)
                with pytest.raises(RuntimeError, match="storage was freed"), torch.no_grad():
                    operator(*args[:place], freed, *args[place + 1 :])


@pytest.mark.parametrize(
    "make",
    [
        lambda: sparse.BatchNorm(8),
        lambda: sparse.Conv3d(8, 8, 3),
        lambda: sparse.Conv3d(8, 8, 3, groups=8),
    ],
)
def test_nor_does_a_backward_pass(make):
    layer = make()
    loss = layer(random_tensor(50, 8)).features.square().sum()
    for parameter in layer.parameters():
        parameter.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"(?i)storage"):
        loss.backward()
