import torch
from torch import nn

from gridkit import sparse

COORDS = torch.tensor([[0, 0, 0, 0], [0, 1, 0, 0], [0, 3, 3, 3]])


def three_sites(device="cpu", dtype=torch.float32, **options):
    """A 3x3x3 convolution of ones gives [3, 3, 4]."""
    features = torch.tensor([[1], [2], [4]], dtype=dtype, device=device)
    return sparse.SparseTensor(features, COORDS.to(device), **options)


def ones(layer, device="cpu"):
    nn.init.ones_(layer.weight)
    return layer.to(device)


def values(x):
    return x.features.flatten().tolist()


def random_coords(count, axes=3, side=6, items=2, low=0):
    coords = torch.cat(
        [torch.randint(items, (count, 1)), torch.randint(side, (count, axes)) + low], 1
    )
    coords = coords.unique(dim=0) if count else coords
    return coords[torch.randperm(len(coords))]


def random_tensor(count, channels, device="cpu", dtype=torch.float32, **options):
    coords = random_coords(count, **options).to(device)
    features = torch.randn(len(coords), channels).to(device, dtype)
    return sparse.SparseTensor(features.requires_grad_(), coords)


class Residual(nn.Module):
    def __init__(self, channels, norm):
        super().__init__()
        conv = sparse.Conv3d(channels, channels, 3, region="hybrid")
        self.body = sparse.Sequential(conv, norm(channels), nn.GELU())

    def forward(self, x):
        return x + self.body(x)


class UNet(nn.Module):
    """Two levels down and up, with every kind of layer."""

    def __init__(self):
        super().__init__()
        self.stem = sparse.Sequential(sparse.Conv3d(3, 8, 3), sparse.BatchNorm(8), nn.GELU())
        self.down = sparse.Sequential(sparse.Conv3d(8, 16, 2, 2), Residual(16, sparse.BatchNorm))
        self.bottom = sparse.Sequential(
            sparse.MaxPool(2),
            Residual(16, sparse.InstanceNorm),
            sparse.AvgPool(3, 1),
            nn.BatchNorm1d(16),
            sparse.ConvTranspose3d(16, 16, 2, 2, groups=4),
            sparse.LayerNorm(16),
        )
        self.up = sparse.ConvTranspose3d(32, 8, 2, 2, bias=True)
        self.head = sparse.Sequential(sparse.Conv3d(8, 8, 1), nn.Linear(8, 2))

    def forward(self, x):
        fine = self.stem(x)
        coarse = self.down(fine)
        return self.head(self.up(sparse.cat([coarse, self.bottom(coarse)])) + fine)
