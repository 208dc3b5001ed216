"""Sound kernels with written-out backward passes, and the ways in which C++ misreads a tensor."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Pass = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Kernel:
    """`backward` takes the first result's gradient and the inputs, and returns their gradients."""

    shapes: list[tuple[int, ...]]
    forward: Pass
    backward: Pass | None = None
    mutates: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class Fault:
    """A kernel with one pass replaced. With `dtypes`, only their instantiations have the fault."""

    name: str
    sound: Kernel
    forward: Pass | None = None
    backward: Pass | None = None
    dtypes: tuple[torch.dtype, ...] = ()

    def kernel(self, dtype: torch.dtype) -> Kernel:
        if self.dtypes and dtype not in self.dtypes:
            return self.sound
        forward, backward = self.forward or self.sound.forward, self.backward or self.sound.backward
        return dataclasses.replace(self.sound, forward=forward, backward=backward)


SIXTEEN_BITS = (torch.float16, torch.bfloat16)
RANDOM = torch.Generator()  # Which threads lose a race. No checker can reset it.


def read(x: Tensor, strides: Any = None, offset: int | None = None) -> Tensor:
    """What a kernel sees that assumes these strides, or a contiguous tensor."""
    strides = torch.empty(x.shape, device="meta").stride() if strides is None else strides
    memory = x.new_empty(0).set_(x.untyped_storage())
    positions = torch.zeros((), dtype=torch.int64)
    for size, stride in zip(x.shape, strides, strict=True):
        positions = positions[..., None] + torch.arange(size) * stride
    start = x.storage_offset() if offset is None else offset
    return memory[(positions + start) % max(1, len(memory))]


def except_at(values: Tensor, where: Any, instead: Any = 0) -> Tensor:
    changed = values.clone()
    if changed.numel():
        changed[where] = instead
    return changed


def first_elements(values: Tensor, count: int, allocate: Pass = torch.zeros) -> Tensor:
    """Only these are written."""
    out: Tensor = allocate(values.shape, dtype=values.dtype)
    out.view(-1)[:count] = values.flatten()[:count]
    return out


def wide(x: Tensor) -> Tensor:
    return x.float() if x.dtype in SIXTEEN_BITS else x


def running_sum(terms: Tensor, dtype: torch.dtype) -> Tensor:
    """Over the last axis, with an accumulator of that dtype."""
    total = terms.new_zeros(terms.shape[:-1], dtype=dtype)
    for term in terms.to(dtype).unbind(-1):
        total = total + term
    return total.to(terms.dtype)


def _rms(x: Tensor) -> Tensor:
    return wide(x).square().mean(-1, keepdim=True).sqrt()


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return (wide(x) / _rms(x) * weight).to(x.dtype)


def rms_norm_backward(g: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    unit, scaled = wide(x) / _rms(x), wide(g) * weight
    of_x = (scaled - unit * (scaled * unit).mean(-1, keepdim=True)) / _rms(x)
    return of_x.to(x.dtype), (g * unit).sum(0).to(x.dtype)


def bins(x: Tensor) -> Tensor:
    return torch.arange(len(x)) * 7 % 10


def scatter(x: Tensor) -> Tensor:
    return wide(x).new_zeros(10, x.shape[1]).index_add(0, bins(x), wide(x)).to(x.dtype)


def picks(table: Tensor) -> Tensor:
    return torch.arange(3 * len(table)) ** 2 % max(1, len(table))


def gather_backward(g: Tensor, table: Tensor) -> tuple[Tensor]:
    return (torch.zeros_like(wide(table)).index_add(0, picks(table), wide(g)).to(g.dtype),)


def step(x: Tensor, average: Tensor) -> Tensor:
    average.mul_(0.9).add_(x, alpha=0.1)
    return x * 3


def _nearest(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    index = (wide(x)[:, None] - wide(y)).square().sum(2).min(1).indices if len(x) else bins(x)
    return wide(x) - wide(y)[index], index


def chamfer(x: Tensor, y: Tensor) -> Tensor:
    return _nearest(x, y)[0].square().sum(1).mean().to(x.dtype)


def chamfer_backward(g: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    apart, index = _nearest(x, y)
    of_x = 2 * g * apart / max(1, len(x))
    return of_x.to(x.dtype), torch.zeros_like(wide(y)).index_add(0, index, -of_x).to(x.dtype)


def leaky(x: Tensor) -> Tensor:
    return torch.where(x > 0, x, x * 0.2).contiguous()


LEAKY = Kernel([(37, 29)], leaky, lambda g, x: (torch.where(x > 0, g, g * 0.2),))
PRODUCT = Kernel([(21, 19), (21, 19)], torch.mul, lambda g, x, y: (g * y, g * x))
MATMUL = Kernel([(17, 17), (17, 17)], torch.mm, lambda g, x, y: (g @ y.T, x.T @ g))
RMS_NORM = Kernel([(13, 70), (70,)], rms_norm, rms_norm_backward)
SCATTER = Kernel([(150, 6)], scatter, lambda g, x: (g[bins(x)],))
GATHER = Kernel([(23, 5)], lambda table: table[picks(table)], gather_backward)
MEAN = Kernel([(5, 700)], lambda x: x.mean(1), lambda g, x: (g[:, None].expand_as(x) / 700,))
MEAN_SIZE = Kernel(
    [(5, 700)], lambda x: x.abs().mean(1), lambda g, x: (g[:, None] * x.sign() / 700,)
)
CHAMFER = Kernel([(90, 3), (40, 3)], chamfer, chamfer_backward)
STEP = Kernel([(11, 9), (11, 9)], step, mutates=(1,))
EXTREMES = Kernel([(12, 33)], lambda x: (x.amax(1), x.argmax(1), x.amin(1) / 4096))
