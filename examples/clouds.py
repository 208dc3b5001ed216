"""Making and drawing point clouds, for the examples. They need nothing but gridkit."""

import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

_SIDE = 480


def name_of(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return str(device)


def ring(count: int) -> Tensor:
    around, across = torch.rand(2, count) * 2 * torch.pi
    radius = 1 + 0.35 * across.cos()
    return torch.stack([radius * around.cos(), 0.35 * across.sin(), radius * around.sin()], 1)


def _panel(view: Tensor, colours: Tensor, dot: int) -> np.ndarray:
    image = np.full((_SIDE, _SIDE, 3), 255, np.uint8)
    far_first = view[:, 2].argsort()
    pixels = ((view[far_first, :2] + 1) / 2 * (_SIDE - dot)).long().clamp(0, _SIDE - dot).numpy()
    shaded = (colours * (0.75 + 0.25 * view[:, 2:].clamp(-1, 1)))[far_first].byte().numpy()
    for right, up in np.ndindex(dot, dot):
        image[_SIDE - 1 - pixels[:, 1] - up, pixels[:, 0] + right] = shaded
    return image


def draw(path: Path, panels: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Saves (points, RGB colours) side by side as a PNG, all from one oblique view."""
    turn = torch.linalg.matrix_exp(torch.tensor([[0, -0.15, 0.6], [0.15, 0, -0.5], [-0.6, 0.5, 0]]))
    views = [points.cpu() @ turn.T for points, _ in panels]
    low, high = views[0].aminmax(dim=0)
    centre, reach = (low + high) / 2, (high - low)[:2].max().clamp(min=1e-9) * 0.55
    dot = 3 if len(views[0]) < 10_000 else 2
    colours = (colour.cpu() for _, colour in panels)
    image = np.hstack([_panel((view - centre) / reach, next(colours), dot) for view in views])

    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">IIBBBBB", image.shape[1], image.shape[0], 8, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in image))
    parts = (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts)))
