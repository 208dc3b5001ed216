"""Trains a small sparse U-Net to tell level, upright and slanted surfaces apart in one cloud."""

import argparse
import itertools
from pathlib import Path

import clouds
import scan_files
import torch
from rich.progress import track
from torch import Tensor, nn

from gridkit import sparse

CLASSES = {"level": (70, 140, 235), "upright": (240, 150, 40), "slanted": (70, 180, 100)}


def block(convolution: nn.Module, channels: int) -> sparse.Sequential:
    return sparse.Sequential(convolution, sparse.BatchNorm(channels), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 48)) -> None:
        super().__init__()
        pairs = list(itertools.pairwise(widths))
        self.stem = block(sparse.Conv3d(1, widths[0], 3), widths[0])
        self.down = nn.ModuleList(
            sparse.Sequential(block(sparse.Conv3d(a, b, 2, 2), b), block(sparse.Conv3d(b, b, 3), b))
            for a, b in pairs
        )
        self.up = nn.ModuleList(
            block(sparse.ConvTranspose3d(b, a, 2, 2), a) for a, b in pairs[::-1]
        )
        self.merge = nn.ModuleList(block(sparse.Conv3d(2 * a, a, 3), a) for a, _ in pairs[::-1])
        self.head = nn.Linear(widths[0], len(CLASSES))

    def forward(self, x: sparse.SparseTensor) -> Tensor:
        x, skipped = self.stem(x), []
        for down in self.down:
            skipped.append(x)
            x = down(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(sparse.cat([up(x), skipped.pop()]))
        scores: Tensor = self.head(x.features)
        return scores


def label(x: sparse.SparseTensor) -> Tensor:
    """By the angle between the y axis and the normal of the sites around each site."""
    cells = x.coords[:, 1:].double()
    moments = torch.cat([cells, (cells[:, :, None] * cells[:, None]).flatten(1)], 1)
    mean, second = sparse.AvgPool(7, 1)(x.with_features(moments)).features.cpu().split([3, 9], 1)
    covariance = second.view(-1, 3, 3) - mean[:, :, None] * mean[:, None]
    upward = torch.linalg.eigh(covariance).eigenvectors[:, 1, 0].abs()
    return torch.where(upward > 0.85, 0, torch.where(upward < 0.35, 1, 2)).to(x.device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cloud", nargs="?", type=Path, help=f"a scan: {scan_files.KINDS}")
    parser.add_argument("--voxel", type=float, help="its size (1/200 of the cloud's extent)")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--output", type=Path, default=Path("segment.png"))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--half", action="store_true", help="autocast to float16, which uses a GPU's tensor cores"
    )
    args = parser.parse_args()
    if args.steps < 1 or not (args.voxel is None or args.voxel > 0):
        parser.error("expected --steps and --voxel above 0")
    torch.manual_seed(0)
    points = (scan_files.load(args.cloud) if args.cloud else clouds.ring(150_000)).to(args.device)
    size = args.voxel or float((points.amax(0) - points.amin(0)).max()) / 200 or 1.0

    # The network sees only which voxels are occupied.
    x, _ = sparse.voxelize(points, size)
    if len(sparse.MaxPool(4)(x).coords) < 2:
        raise SystemExit(f"Expected a cloud of many voxels, found {len(x.coords)}. Lower --voxel.")
    labels = label(x)
    device = clouds.name_of(x.device)
    print(f"{len(points):,} points in {len(labels):,} voxels of {size:.3g}, on {device}")

    net = UNet().to(args.device)
    optimiser = torch.optim.Adam(net.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler(x.device.type, init_scale=1024, enabled=args.half)
    losses = []
    for step in track(range(1, args.steps + 1), "Training", transient=True):
        with torch.autocast(x.device.type, torch.float16, enabled=args.half):
            scores = net(x)
        loss = nn.functional.cross_entropy(scores.float(), labels)
        optimiser.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        losses.append(loss.item())
        if step == 1 or step % 10 == 0:
            right = (scores.argmax(1) == labels).float().mean()
            print(
                f"step {step:4d}  loss {losses[-1]:.3f}  training accuracy {right:.1%}", flush=True
            )

    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}")
    colours, centres = torch.tensor(list(CLASSES.values())), x.coords[:, 1:].float()
    clouds.draw(args.output, [(centres, colours[c.cpu()]) for c in (labels, scores.argmax(1))])
    print(f"Saved {args.output}: labels on the left, predictions on the right")
    print("Level surfaces are blue, upright ones orange and slanted ones green")


if __name__ == "__main__":
    main()
