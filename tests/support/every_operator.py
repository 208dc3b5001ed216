"""A call of each of gridkit's operators, recorded from programs that between them use all."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gridkit
from gridkit import sparse
from gridkit.sparse._batch_norm import spelled_out
from tests.grid.operators import on, sample
from tests.sparse.networks import UNet, random_tensor


def run_everything(device):
    """Forward and backward."""
    for name in ("gridding", "reverse", "sampling", "splat"):
        case = sample(name)
        case.native(*on(device, case.inputs)).sum().backward()
    points, other = (torch.rand(1, 60, 3).to(device).requires_grad_() for _ in range(2))
    gridkit.gridding(points, 4).sum().backward()
    gridkit.chamfer_distance(points, other).backward()
    gridkit.gridding_loss(points, other, [4, 8]).backward()

    cloud = points[0]
    out = UNet().to(device)(sparse.voxelize(cloud, 0.1, cloud)[0])
    results = [sparse.devoxelize(out, cloud, 0.1, mode=mode) for mode in ("nearest", "trilinear")]
    x = random_tensor(20, 2, device)
    sparse.voxel_labels(x.coords[:, 1], x.coords[:, 0])
    torch.ops.gridkit.sparse_unchanged(x.coords, x.coords.clone())  # As when compiled.
    torch.ops.gridkit.sparse_unless(x.coords, (x.coords < 0).any(), "expected no negative site")
    torch.ops.gridkit.sparse_mark(x.coords)
    x._sites.in_row_order()  # As for spconv.
    torch.ops.gridkit.sparse_pairs(x.coords[:2], x.coords[0].argsort().int())  # As on a GPU.
    with torch.no_grad():
        block = sparse.Residual(sparse.Conv3d(2, 2, 3), sparse.BatchNorm(2))
        block.to(device).eval()(x)
    results += [
        sparse.GlobalMaxPool()(x),
        sparse.GroupNorm(1, 2, device=device)(x).features,
        sparse.SparseTensor(x.features, x.coords // 2, duplicates="mean").features,
        spelled_out(torch.nn.BatchNorm1d(2, device=device), x.features),  # As when compiled.
        sparse.Residual(sparse.BatchNorm(2, device=device))(x).features,
        sparse.cat([x, sparse.SparseTensor(x.features, x.coords)]).dense(),
        sparse.Conv3d(2, 2, 3, region="cross", device=device)(x).features,
        sparse.Conv3d(2, 2, 3, 2, expand=True, device=device)(x).features,
        sparse.SumPool(2, expand=True)(x).features,
    ]
    sum(result.sum() for result in results).backward()


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "gridkit":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


def recorded_calls(device):
    """Pairs of an operator and its arguments. It fails if an operator is missing."""
    with _Recorder() as recorder:
        run_everything(device)
    names = torch._C._dispatch_get_all_op_names()
    expected = {name for name in names if name.startswith("gridkit::")}
    assert {operator.name() for operator, _ in recorder.calls} == expected
    return recorder.calls
